// The CPU kernels, as one table for each instruction set. Their arguments are checked, and channels-last unless noted.
#pragma once

#include <array>
#include <map>
#include <mutex>

#include "../bodies/upfirdn.h"
#include "memory.h"

namespace fastfill {

using Floats = View<float>;

// The packed forms of the weights in one storage. Each is used only while the weight's hash is what it was.
struct WeightCache {
    struct Packed {
        std::uint64_t hash;
        Buffer values;
    };
    using Key = std::array<i64, 16>;

    std::mutex mutex;
    std::map<Key, std::shared_ptr<const Packed>> forms;
};

struct Geometry {
    int k, stride, dilation, padding;
    bool transposed;
};

// out = epilogue(conv(styles * x)). The weight is [out, in, k, k] with any strides, even if transposed.
// For the weight's gradient, `weight` is the result and `out`, times `epilogue.scale`, is the output's gradient.
struct Convolution {
    Floats x, styles, weight, out;
    Geometry geometry;
    float weight_gain;
    Epilogue<float> epilogue;
    WeightCache* cache = nullptr;
    Floats centre;  // none, or a 1x1 weight that is added to the middle tap
    float centre_gain = 0;
};

struct EpilogueGrad {
    Floats dy, y, g;
    Floats over_pixels, weighted, over_channels;  // all three or none
    Epilogue<float> epilogue;
};

// See `composite` in fastfill/ops/composite.py. The inputs have any strides.
struct Composite {
    Floats image, hole, detail, coarse, guess, out;
    int patch, top, left;
};

struct Kernels {
    const char* name;
    void (*copy)(Floats from, Floats to);          // `from` has any strides
    void (*join)(Floats a, Floats b, Floats out);  // so have `a` and `b`; `out` is dense
    void (*pointwise)(Floats x, Floats out, const Epilogue<float>&);
    void (*gate)(Floats x, bool elu, Floats out);
    void (*epilogue_grad)(const EpilogueGrad&);
    void (*pixel_dot)(Floats a, Floats b, Floats out);
    void (*upfirdn)(const Upfirdn<float>&);
    void (*upfirdn_planes)(const Upfirdn<float>&);                                     // rows are dense; no epilogue
    void (*demodulation)(Floats weight, Floats power, float weight_gain, Floats out);  // the weight is contiguous
    void (*linear)(Floats x, Floats weight, float weight_gain, Floats bias, float bias_gain, const Epilogue<float>&,
                   Floats out);  // matrices with dense rows
    void (*convolve)(const Convolution&);
    void (*convolve_pair)(const Convolution&, const Convolution&);  // of one geometry and size, without styles
    void (*upconvolve)(const Convolution&);  // transposed with a stride of 2, then filtered into `out`
    void (*weight_grad)(const Convolution&);
    void (*analyse)(Floats x, float interior, Floats spectrum);
    void (*synthesise)(Floats spectrum, float interior, Floats x);
    void (*crop)(Floats image, Floats boxes, Floats patches, bool adjoint);  // rows are dense
    void (*prefill)(Floats image, Floats hole, int levels, Floats out);      // the inputs have any strides
    void (*composite)(const Composite&);
};

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

}  // namespace fastfill
