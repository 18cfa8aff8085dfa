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

// What a separable filter of four taps needs for H output rows of image n from y on.
template <int H, int DOWN>
struct Band {
    static constexpr int READ = (H - 1) * DOWN + 4;

    FF_BODY Band(const Upfirdn<float>& p, const float* zeros, int n, int y) {
        const int top = y * DOWN - p.pad_y;
        FF_UNROLL
        for (int r = 0; r < READ; ++r) rows[r] = inside(top + r, p.x.h) ? p.x.at(n, top + r, 0) : zeros;
        FF_UNROLL
        for (int i = 0; i < 4; ++i) {
            const float tap = p.filter.data[(p.filter.flip ? i : 3 - i) * p.filter.sw];
            across[i] = splat(tap), down[i] = splat(tap * p.filter.gain);
        }
    }

    const float* rows[READ];
    Vec across[4], down[4];
};

FF_BODY Vec filter_four(const Vec* taps, const Vec* v) {
    return taps[0] * v[0] + taps[1] * v[1] + taps[2] * v[2] + taps[3] * v[3];
}

// A patch at a time, in the order of memory. Each column is filtered down once, and stays in registers for as long as
// the filter across reaches it.
inline void blur(const Upfirdn<float>& p) {
    constexpr int H = REGISTERS / 8, W = 4;
    const int bands = ceil_div(p.out.h, H);
    const std::vector<float> zeros((p.x.w - 1) * p.x.sw + p.x.c);
    for_each(i64(p.out.n) * bands, threads_for(p.x.size() + p.out.size()), [&](i64 task, int) {
        const int n = int(task / bands), y = int(task % bands) * H, width = p.x.w;
        const i64 step = p.x.sw;
        const Band<H, 1> band(p, zeros.data(), n, y);
        for (int x = 0; x < p.out.w; x += W)
            for (int c = 0; c < p.out.c; c += L) {
                Vec sums[H][W];
                with_lanes(p.out.c - c, [&](Lanes lanes) FF_INLINE {
                    Vec columns[H][W + 3];
                    FF_UNROLL
                    for (int s = 0; s < W + 3; ++s) {
                        const int column = x - p.pad_x + s;
                        Vec v[H + 3] = {};
                        if (__builtin_expect(inside(column, width), 1)) {
                            FF_UNROLL
                            for (int r = 0; r < H + 3; ++r) v[r] = lanes.load(band.rows[r] + column * step + c);
                        }
                        FF_UNROLL
                        for (int i = 0; i < H; ++i) {
                            columns[i][s] = filter_four(band.down, v + i);
                            if (s >= 3) sums[i][s - 3] = filter_four(band.across, columns[i] + s - 3);
                        }
                    }
                });
                const Writer write(p.out, p.epilogue, n, c);
                FF_UNROLL
                for (int i = 0; i < H; ++i) write(sums[i], y + i, x);
            }
    });
}

// Halving mostly reads, which is fastest straight along the rows. So whole rows are filtered down, and then across.
inline void halve(const Upfirdn<float>& p) {
    constexpr int H = 2, W = 4;
    const int bands = ceil_div(p.out.h, H), threads = threads_for(p.x.size() + p.out.size());
    const int columns = 2 * round_up(p.out.w, W) + 2;
    const i64 pixel = round_up(p.x.c, L), line = columns * pixel;
    const std::vector<float> zeros((p.x.w - 1) * p.x.sw + p.x.c);
    const Scratch scratch(threads, H * line);
    for_each(i64(p.out.n) * bands, threads, [&, pixel, line](i64 task, int rank) {
        const int n = int(task / bands), y = int(task % bands) * H, channels = p.x.c;
        const Band<H, 2> band(p, zeros.data(), n, y);
        float* const lines = scratch[rank];
        for (int s = 0; s < columns; ++s) {
            const bool there = inside(s - p.pad_x, p.x.w);
            const i64 at = (s - p.pad_x) * p.x.sw;
            for (int c = 0; c < channels; c += L)
                with_lanes(channels - c, [&](Lanes lanes) FF_INLINE {
                    Vec v[2 * H + 2];
                    FF_UNROLL
                    for (int r = 0; r < 2 * H + 2; ++r) v[r] = lanes.load_if(there, band.rows[r] + at + c);
                    FF_UNROLL
                    for (int i = 0; i < H; ++i)
                        store(lines + i * line + s * pixel + c, filter_four(band.down, v + 2 * i));
                });
        }
        for (int x = 0; x < p.out.w; x += W)
            for (int c = 0; c < channels; c += L) {
                const Writer write(p.out, p.epilogue, n, c);
                FF_UNROLL
                for (int i = 0; i < H; ++i) {
                    Vec v[2 * W + 2], sums[W];
                    FF_UNROLL
                    for (int s = 0; s < 2 * W + 2; ++s) v[s] = load(lines + i * line + (2 * x + s) * pixel + c);
                    FF_UNROLL
                    for (int j = 0; j < W; ++j) sums[j] = filter_four(band.across, v + 2 * j);
                    write(sums, y + i, x);
                }
            }
    });
}

inline void upfirdn(const Upfirdn<float>& p) {
    if (p.filter.separable && p.resamples(1, 1)) return blur(p);
    if (p.filter.separable && p.resamples(1, 2)) return halve(p);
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
