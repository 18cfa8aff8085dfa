// upfirdn with vectors along the channels.
#pragma once

#include <vector>

#include "threads.h"
#include "writer.h"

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

// A separable filter of four taps, a patch at a time in the order of memory. Each column is filtered down once, and
// stays in registers for as long as the filter across reaches it.
template <int DOWN>
void upfirdn_separable(const Upfirdn<float>& p) {
    constexpr int H = DOWN == 1 ? REGISTERS / 8 : 2, W = 4, READ = (H - 1) * DOWN + 4;
    const int bands = ceil_div(p.out.h, H);
    const std::vector<float> zeros((p.x.w - 1) * p.x.sw + p.x.c);
    for_each(i64(p.out.n) * bands, threads_for(p.x.size() + p.out.size()), [&](i64 task, int) {
        const int n = int(task / bands), y = int(task % bands) * H, top = y * DOWN - p.pad_y, width = p.x.w;
        const i64 step = p.x.sw;
        const float* rows[READ];
        FF_UNROLL
        for (int r = 0; r < READ; ++r) rows[r] = inside(top + r, p.x.h) ? p.x.at(n, top + r, 0) : zeros.data();
        Vec across[4], down[4];
        FF_UNROLL
        for (int i = 0; i < 4; ++i) {
            const float tap = p.filter.data[(p.filter.flip ? i : 3 - i) * p.filter.sw];
            across[i] = splat(tap), down[i] = splat(tap * p.filter.gain);
        }
        const auto filter = [](const Vec* taps, const Vec* v)
                                FF_INLINE { return taps[0] * v[0] + taps[1] * v[1] + taps[2] * v[2] + taps[3] * v[3]; };
        for (int x = 0; x < p.out.w; x += W)
            for (int c = 0; c < p.out.c; c += L) {
                // Halving mostly reads, and a wide patch's loads are too far apart for the hardware to foresee.
                if (DOWN == 2 && p.out.c >= 64 && c % 16 == 0)
                    for (int r = 2; r < READ; ++r)
                        for (int s = 2; s < 2 * W + 2; ++s) __builtin_prefetch(rows[r] + (2 * (x + W) + s) * step + c);
                Vec sums[H][W];
                with_lanes(p.out.c - c, [&](Lanes lanes) FF_INLINE {
                    Vec columns[H][(W - 1) * DOWN + 4];
                    FF_UNROLL
                    for (int s = 0; s < (W - 1) * DOWN + 4; ++s) {
                        const int column = x * DOWN - p.pad_x + s, first = s - 3;
                        Vec v[READ] = {};
                        if (__builtin_expect(inside(column, width), 1)) {
                            FF_UNROLL
                            for (int r = 0; r < READ; ++r) v[r] = lanes.load(rows[r] + column * step + c);
                        }
                        FF_UNROLL
                        for (int i = 0; i < H; ++i) {
                            columns[i][s] = filter(down, v + i * DOWN);
                            if (first >= 0 && first % DOWN == 0)
                                sums[i][first / DOWN] = filter(across, columns[i] + first);
                        }
                    }
                });
                const Writer write(p.out, p.epilogue, n, c);
                FF_UNROLL
                for (int i = 0; i < H; ++i) write(sums[i], y + i, x);
            }
    });
}

inline void upfirdn(const Upfirdn<float>& p) {
    if (p.filter.separable && p.resamples(1, 1)) return upfirdn_separable<1>(p);
    if (p.filter.separable && p.resamples(1, 2)) return upfirdn_separable<2>(p);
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
