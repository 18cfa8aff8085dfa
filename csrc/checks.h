// Argument checks that the CPU and CUDA modules share.
#pragma once

#include <algorithm>
#include <cmath>
#include <tuple>

#include "bodies/upfirdn.h"
#include "tensor.h"

namespace fastfill {

// The epilogue's arguments: scale, noise, bias, add, skip, slope, gain, clamp.
using EpilogueArguments = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, float, float, float>;

// The epilogue of an output of `shape`. `floats` and `elements` turn a name and a tensor into a view.
template <class T, class Floats, class Elements>
Epilogue<T> checked_epilogue(const EpilogueArguments& arguments, const Shape& shape, Floats floats, Elements elements) {
    const auto operand = [](auto& view, const char* name, const Tensor& t, const Shape& wanted) {
        return t ? view(name, t.shaped(name, wanted, true)) : decltype(view(name, t)){};
    };
    const auto& [scale, noise, bias, add, skip, slope, gain, clamp] = arguments;
    Epilogue<T> e;
    if (scale.per_channel())
        e.scale = operand(floats, "scale", scale, shape);
    else
        e.map = operand(elements, "scale", scale, shape);
    e.noise = operand(floats, "noise", noise, {shape[0], 1, shape[2], shape[3]});
    e.bias = operand(floats, "bias", bias, {shape[0], shape[1], 1, 1});
    e.add = operand(elements, "add", add, shape), e.skip = operand(elements, "skip", skip, shape);
    e.slope = slope, e.gain = gain, e.clamp = clamp;
    e.linear = slope == 1 && gain == 1 && std::isinf(clamp);
    return e;
}

inline Filter checked_filter(const Tensor& f, int device, bool flip, float gain) {
    const View<float> taps = f.of("f", device, Managed::FLOAT, 32).view<float>();
    const bool separable = f.ndim == 1;
    expect(taps.n == 1 && taps.c == 1, "f must have one or two dimensions");
    const Filter filter{taps.data, separable ? taps.w : taps.h, taps.w, taps.sh, taps.sw, separable, flip, gain};
    expect(i64(filter.h) * filter.w <= 1 << 24, "f may have at most 2^24 taps");
    return filter;
}

inline Shape upfirdn_shape(Shape shape, const Filter& filter, std::array<int, 2> up, std::array<int, 2> down,
                           std::array<int, 4> pad) {
    for (int axis = 0; axis < 2; ++axis) {
        const i64 stuffed = shape[3 - axis] * up[axis], before = pad[2 * axis], after = pad[2 * axis + 1];
        const i64 room = stuffed + before + after - (axis ? filter.h : filter.w);
        expect(up[axis] > 0 && down[axis] > 0 && room >= 0, "up and down must be positive, and f must fit the input");
        expect(std::max({stuffed, std::abs(before), std::abs(after), i64(up[axis]) * down[axis]}) <= LONGEST_SIDE,
               "the upsampled input may be at most 2^28 long");
        shape[3 - axis] = room / down[axis] + 1;
    }
    return shape;
}

inline View<float> checked_boxes(const Tensor& boxes, int device, const Shape& image, i64 size) {
    expect(size > 0 && size < 1 << 16 && image[2] > 0 && image[3] > 0,
           "sizes must be positive, and a patch's under 2^16");
    boxes.shaped("boxes", {1, 1, image[0], 4});
    return image[0] ? boxes.of("boxes", device, Managed::FLOAT, 32).view<float>() : View<float>{};
}

}  // namespace fastfill
