// fastfill._cuda: checks each call, then enqueues its kernels. PyTorch allocates every result and all scratch memory.
#include <pybind11/stl.h>

#include "../checks.h"
#include "kernels.h"

namespace fastfill::cuda {
namespace {

const int DEVICE = ON_HOST ? Managed::CPU : Managed::CUDA;

// Turns tensors of `T` that are on the stream's device into views.
template <class T>
struct Viewer {
    using Element = T;
    Stream stream;

    View<T> operator()(const char* name, const Tensor& t) const {
        t.of(name, DEVICE, std::is_same_v<T, BFloat> ? Managed::BFLOAT : Managed::FLOAT, 8 * sizeof(T));
        expect(t.device_index == stream.device, "the tensors are on different devices");
        return t.view<T>();
    }
};

// Calls run(elements, floats, stream), with viewers for the type of `x` and for fp32.
template <class Run>
void typed(const Tensor& x, std::uintptr_t handle, Run run) {
    expect(bool(x), "x must be a tensor");
    const Stream stream{x.device_index, handle};
    const Viewer<float> floats{stream};
    if (x.code == Managed::BFLOAT) return run(Viewer<BFloat>{stream}, floats, stream);
    if (x.bits == 16) return run(Viewer<Half>{stream}, floats, stream);
    run(floats, floats, stream);
}

float* room(const Viewer<float>& floats, const Tensor& scratch, i64 count) {
    const View<float> v = floats("scratch", scratch);
    const bool dense = (v.w == 1 || v.sw == 1) && (v.h == 1 || v.sh == v.w);
    expect(dense && i64(v.h) * v.w >= count, "scratch must be contiguous, and large enough");
    return v.data;
}

void pointwise(Tensor x, Tensor out, EpilogueArguments tail, std::uintptr_t handle) {
    typed(x, handle, [&](auto elements, auto floats, Stream stream) {
        using T = typename decltype(elements)::Element;
        Kernels<T>::pointwise(elements("x", x), elements("out", out.shaped("out", x.shape)),
                              checked_epilogue<T>(tail, x.shape, floats, elements), stream);
    });
}

void upfirdn(Tensor x, Tensor f, Tensor out, Tensor scratch, std::array<int, 2> up, std::array<int, 2> down,
             std::array<int, 4> pad, bool flip, float gain, EpilogueArguments tail, std::uintptr_t handle) {
    typed(x, handle, [&](auto elements, auto floats, Stream stream) {
        using T = typename decltype(elements)::Element;
        floats("f", f);
        const Filter filter = checked_filter(f, DEVICE, flip, gain);
        const Shape shape = upfirdn_shape(x.shape, filter, up, down, pad);
        Kernels<T>::upfirdn({elements("x", x), elements("out", out.shaped("out", shape)), filter, up[0], up[1], down[0],
                             down[1], pad[0], pad[2], checked_epilogue<T>(tail, shape, floats, elements)},
                            room(floats, scratch, i64(filter.h) * filter.w), stream);
    });
}

// Floats of scratch for each image.
i64 crop_scratch(int height, int width, int size) {
    expect(height > 0 && width > 0 && size > 0, "sizes must be positive");
    return Bands(1, height, size).scratch() + Bands(1, width, size).scratch();
}

// Writes `patches` or, in the adjoint, `image`.
void crop(Tensor image, Tensor boxes, Tensor patches, Tensor between, Tensor scratch, bool adjoint,
          std::uintptr_t handle) {
    typed(image, handle, [&](auto elements, auto floats, Stream stream) {
        using T = typename decltype(elements)::Element;
        const auto [n, c, h, w] = image.shape;
        const i64 size = patches.shape[2];
        floats("boxes", boxes);
        const View<float> corners = checked_boxes(boxes, DEVICE, image.shape, size);
        Crop<T> p{elements("image", image),
                  elements("patches", patches.shaped("patches", {n, c, size, size})),
                  corners,
                  floats("between", between.shaped("between", {n, c, size, w})),
                  Bands(n, h, size),
                  Bands(n, w, size)};
        p.columns.place(p.rows.place(room(floats, scratch, n * crop_scratch(h, w, size))));
        Kernels<T>::crop(p, adjoint, stream);
    });
}

}  // namespace
}  // namespace fastfill::cuda

PYBIND11_MODULE(_cuda, m) {
    using namespace fastfill::cuda;
    const pybind11::call_guard<pybind11::gil_scoped_release> unlocked;
    m.def("pointwise", pointwise, unlocked);
    m.def("upfirdn", upfirdn, unlocked);
    m.def("crop_scratch", crop_scratch);
    m.def("crop", crop, unlocked);
}
