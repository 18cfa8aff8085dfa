// The generator's first guess at the hole, as fastfill/ops/prefill.py defines it.
#pragma once

#include <cmath>
#include <vector>

#include "upfirdn.h"

namespace fastfill::ISA {

// A weight, and three colours times that weight.
typedef float Sample __attribute__((vector_size(16)));

FF_BODY Sample& sample(const Floats& image, int n, int y, int x) {
    return *reinterpret_cast<Sample*>(image.data + n * image.sn + y * image.sh + 4 * x);
}

// A pixel of `upsample2d(coarse)`.
FF_BODY Sample upsampled(const Floats& coarse, int n, int y, int x) {
    const int other_y = y / 2 + y % 2 * 2 - 1, other_x = x / 2 + x % 2 * 2 - 1;
    const auto across = [&](int row) FF_INLINE {
        const Sample near = 0.75f * sample(coarse, n, row, x / 2);
        return inside(other_x, coarse.w) ? near + 0.25f * sample(coarse, n, row, other_x) : near;
    };
    return inside(other_y, coarse.h) ? 0.75f * across(y / 2) + 0.25f * across(other_y) : 0.75f * across(y / 2);
}

inline void prefill(const Floats image, const Floats hole, int levels, const Floats out) {
    for_each_row(out, [=](int n, int y) {
        const float *colour = image.at(n, y, 0), *missing = hole.at(n, y, 0);
        for (int x = 0; x < out.w; ++x, colour += image.sw, missing += hole.sw)
            sample(out, n, y, x) = Sample{1, colour[0], colour[image.sc], colour[2 * image.sc]} * (1 - *missing);
    });
    std::vector<Buffer> memory;
    const auto filtered = [&](Floats x, const std::vector<float>& taps, int down) {
        const int size = int(taps.size()), h = x.h / down, w = x.w / down, pad = (size - 1) / 2;
        const Floats y{
            memory.emplace_back(allocate(i64(x.n) * h * w * 4)).get(), x.n, 4, h, w, i64(h) * w * 4, 1, w * 4, 4};
        upfirdn({x, y, {taps.data(), size, size, 0, 1, true, false, 1}, 1, 1, down, down, pad, pad, {}});
        return y;
    };
    std::vector<Floats> pyramid{out};
    for (int i = 0; i < levels; ++i) pyramid.push_back(filtered(pyramid.back(), {0.125f, 0.375f, 0.375f, 0.125f}, 2));

    std::vector<float> decay;
    for (int i = -8; i <= 8; ++i) decay.push_back(std::exp(-1.5f * std::abs(i)));
    const Floats top = pyramid.back(), spread = filtered(top, decay, 1);
    std::vector<Sample> floors(top.n);
    for (int n = 0; n < top.n; ++n)
        for (i64 i = 0; i < i64(top.h) * top.w; ++i)
            floors[n] += sample(top, n, int(i / top.w), int(i % top.w)) * (1e-6f / top.h / top.w);

    for (int i = levels; i > 0; --i)
        for_each_row(pyramid[i], [&, level = pyramid[i], coarse = pyramid[std::min(i + 1, levels)]](int n, int y) {
            for (int x = 0; x < level.w; ++x) {
                Sample& own = sample(level, n, y, x);
                own /= std::max(own[0], 0.25f);
                if (own[0] == 1) continue;
                const Sample around = i < levels ? upsampled(coarse, n, y, x) : sample(spread, n, y, x) + floors[n];
                own += (1 - own[0]) * (i < levels ? around : around / std::max(around[0], 1e-20f));
            }
        });
    for_each_row(out, [=, coarse = pyramid[1]](int n, int y) {
        for (int x = 0; x < out.w; ++x) {
            Sample& own = sample(out, n, y, x);
            if (own[0] != 1) {
                const Sample around = upsampled(coarse, n, y, x);
                own += (1 - own[0]) / std::max(around[0], 1e-8f) * around * Sample{0, 1, 1, 1};
            }
            own -= Sample{0.5f, 0, 0, 0};
        }
    });
}

}  // namespace fastfill::ISA
