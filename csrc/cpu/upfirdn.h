// upfirdn with vectors along the channels.
#pragma once

#include <vector>

#include "threads.h"

namespace fastfill::ISA {

inline std::vector<float> taps_of(const Filter& filter) {
    std::vector<float> taps;
    for (int y = 0; y < filter.h; ++y)
        for (int x = 0; x < filter.w; ++x) taps.push_back(filter.tap(y, x));
    return taps;
}

template <int UP, int DOWN>
void upfirdn_patches(const Upfirdn<float>& problem, const float* taps) {
    constexpr int H = DOWN == 1 ? 4 : 2, W = REGISTERS / 8;
    const int top = patch_origin(UP, problem.pad_y), left = patch_origin(UP, problem.pad_x);
    const int bands = ceil_div(problem.out.h - top, H);
    for_each(i64(problem.out.n) * bands, threads_for(problem.x.size() + problem.out.size()), [&](i64 task, int) {
        const Upfirdn<float> p = problem;  // a copy that no store can alias
        const int n = int(task / bands), y = top + int(task % bands) * H;
        for (int x = left; x < p.out.w; x += W)
            for (int c = 0; c < p.out.c; c += L) upfirdn_patch<UP, DOWN, H, W>(p, taps, Lanes(p.out.c - c), n, y, x, c);
    });
}

inline void upfirdn_strips(const Upfirdn<float>& problem) {
    constexpr int W = REGISTERS / 8;
    // Tall strips read fewer rows twice, but with many channels their columns no longer stay in L1.
    const int rows = problem.out.c > 128 ? 8 : 16, bands = ceil_div(problem.out.h, rows);
    for_each(i64(problem.out.n) * bands, threads_for(2 * problem.out.size()), [&](i64 task, int) {
        const Upfirdn<float> p = problem;
        const int n = int(task / bands), y = int(task % bands) * rows;
        for (int x = 0; x < p.out.w; x += W)
            for (int c = 0; c < p.out.c; c += L) {
                const float* ahead = p.x.at(n, 0, 2 * W + 3, c);
                upfirdn_strip<W>(p, Lanes(p.out.c - c), n, y, rows, x, c, [&](int row, int column) FF_INLINE {
                    __builtin_prefetch(ahead + row * p.x.sh + column * p.x.sw);
                });
            }
    });
}

inline void upfirdn(const Upfirdn<float>& p) {
    if (p.filter.separable && p.resamples(1, 1)) return upfirdn_strips(p);
    const std::vector<float> taps = taps_of(p.filter);
    if (p.resamples(1, 1)) return upfirdn_patches<1, 1>(p, taps.data());
    if (p.resamples(2, 1)) return upfirdn_patches<2, 1>(p, taps.data());
    if (p.resamples(1, 2)) return upfirdn_patches<1, 2>(p, taps.data());
    for_each(i64(p.out.n) * p.out.h, threads_for(p.out.size()), [&](i64 row, int) {
        for (int x = 0; x < p.out.w; ++x)
            for (int c = 0; c < p.out.c; c += L)
                upfirdn_pixel(p, taps.data(), Lanes(p.out.c - c), int(row / p.out.h), int(row % p.out.h), x, c);
    });
}

}  // namespace fastfill::ISA
