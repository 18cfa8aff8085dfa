// What the bindings see of the CUDA kernels. Nothing here needs the CUDA toolkit.
#pragma once

#include "../bodies/crop.h"
#include "../bodies/upfirdn.h"

namespace fastfill::cuda {

struct Half {
    std::uint16_t bits;
};
struct BFloat {
    std::uint16_t bits;
};

struct Stream {
    int device;
    std::uintptr_t handle;
};

// True in the build for tests, whose launches are loops over host memory.
extern const bool ON_HOST;

// The crop's weights along one axis, for each of `images`: output j has `pitch` of them, on the pixels from starts[j].
struct Bands {
    int images, length, size, pitch;
    float* weights;  // [images, size, pitch]
    int* starts;     // [images, size]
    int* reach;      // [images, length, 2]: the range of outputs that each pixel has a weight in

    Bands(int n, int pixels, int outputs)
        : images(n), length(pixels), size(outputs), pitch(CropAxis::longest_band(length, size)) {}

    i64 scratch() const { return images * (i64(size) * (pitch + 1) + 2 * i64(length)); }

    // Takes its `scratch` from `memory`, and returns what follows.
    float* place(float* memory) {
        weights = memory, starts = reinterpret_cast<int*>(weights + i64(images) * size * pitch);
        reach = starts + i64(images) * size;
        return memory + scratch();
    }
};

// `between` is [N, C, size, W]: the rows are resampled and the columns are not.
template <class T>
struct Crop {
    View<T> image, patches;
    View<float> boxes, between;
    Bands rows, columns;
};

// Each only enqueues work. `taps` is room for the filter's.
template <class T>
struct Kernels {
    static void pointwise(View<T> x, View<T> out, const Epilogue<T>& epilogue, Stream stream);
    static void upfirdn(const Upfirdn<T>& problem, float* taps, Stream stream);
    static void crop(const Crop<T>& problem, bool adjoint, Stream stream);
};

}  // namespace fastfill::cuda
