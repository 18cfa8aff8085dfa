// Upsample, filter, downsample and the epilogue, on channels-last tensors.
#pragma once

#include "epilogue.h"

namespace fastfill {

struct Filter {
    const float* data;
    int h, w;
    i64 sh, sw;
    bool separable, flip;
    float gain;

    // The weight of the sample at (y, x) of the window.
    FF_BODY float tap(int y, int x) const {
        if (!flip) y = h - 1 - y, x = w - 1 - x;
        return gain * (separable ? data[y * sw] * data[x * sw] : data[y * sh + x * sw]);
    }
};

template <class T>
struct Upfirdn {
    View<T> x, out;
    Filter filter;
    int up_x, up_y, down_x, down_y, pad_x, pad_y;  // the padding before the first sample
    Epilogue<T> epilogue;

    // Whether `upfirdn_patch<up, down>` applies.
    FF_BODY bool resamples(int up, int down) const {
        return filter.h == 4 && filter.w == 4 && up_x == up && up_y == up && down_x == down && down_y == down;
    }
};

// One output pixel, for any filter. `taps` holds `filter.tap` row by row.
template <class T, class Lanes>
FF_BODY void upfirdn_pixel(const Upfirdn<T>& p, const float* taps, Lanes lanes, int n, int y, int x, int c) {
    const int top = y * p.down_y - p.pad_y, left = x * p.down_x - p.pad_x;
    const int first_y = top > 0 ? ceil_div(top, p.up_y) : 0, first_x = left > 0 ? ceil_div(left, p.up_x) : 0;
    typename Lanes::V sum{};
    for (int iy = first_y, ty = iy * p.up_y - top; ty < p.filter.h && iy < p.x.h; ++iy, ty += p.up_y)
        for (int ix = first_x, tx = ix * p.up_x - left; tx < p.filter.w && ix < p.x.w; ++ix, tx += p.up_x)
            sum = sum + Lanes::splat(taps[i64(ty) * p.filter.w + tx]) * lanes.load(p.x.at(n, iy, ix, c));
    lanes.store(p.out.at(n, y, x, c), Tail<T, Lanes>(p.epilogue, lanes, n, c)(sum, y, x));
}

// Where the first patch starts along an axis: at -1 if that puts its window on a sample and not on a stuffed zero.
FF_BODY constexpr int patch_origin(int up, int pad) { return -modulo(pad, up); }

// H x W output pixels from (y0, x0), for a 4x4 filter, reading each input once. Patches tile from `patch_origin`.
// With `MASKED`, samples outside the image come from `lanes.load_if` as zeros: a GPU does not load ahead past a branch.
template <int UP, int DOWN, int H, int W, bool MASKED = false, class T, class Lanes>
FF_BODY void upfirdn_patch(const Upfirdn<T>& p, const float* taps, Lanes lanes, int n, int y0, int x0, int c) {
    static_assert((UP == 1 || (UP == 2 && DOWN == 1)) && H % UP == 0 && W % UP == 0);
    const int top = (y0 * DOWN - p.pad_y) / UP, left = (x0 * DOWN - p.pad_x) / UP;
    typename Lanes::V sums[H][W] = {};
    FF_UNROLL
    for (int r = 0; r <= ((H - 1) * DOWN + 3) / UP; ++r) {
        if (!MASKED && !inside(top + r, p.x.h)) continue;
        const T* row = p.x.at(n, top + r, 0, c);
        FF_UNROLL
        for (int s = 0; s <= ((W - 1) * DOWN + 3) / UP; ++s) {
            if (!MASKED && !inside(left + s, p.x.w)) continue;
            typename Lanes::V v;
            if constexpr (MASKED)
                v = lanes.load_if(inside(top + r, p.x.h) & inside(left + s, p.x.w), row + (left + s) * p.x.sw);
            else
                v = lanes.load(row + (left + s) * p.x.sw);
            FF_UNROLL
            for (int i = 0; i < H; ++i) {
                FF_UNROLL
                for (int j = 0; j < W; ++j) {
                    const int ty = r * UP - i * DOWN, tx = s * UP - j * DOWN;
                    if (inside(ty, 4) && inside(tx, 4)) sums[i][j] = sums[i][j] + Lanes::splat(taps[ty * 4 + tx]) * v;
                }
            }
        }
    }
    const Tail<T, Lanes> tail(p.epilogue, lanes, n, c);
    FF_UNROLL
    for (int i = 0; i < H; ++i) {
        if (!inside(y0 + i, p.out.h)) continue;
        T* row = p.out.at(n, y0 + i, 0, c);
        FF_UNROLL
        for (int j = 0; j < W; ++j)
            if (inside(x0 + j, p.out.w)) lanes.store(row + (x0 + j) * p.out.sw, tail(sums[i][j], y0 + i, x0 + j));
    }
}

// W columns of `rows` output rows from (first, x0), for a separable filter of four taps with no resampling. This takes
// half a patch's arithmetic: each row is filtered across once, then added to the four outputs that it reaches.
// prefetch(y, x) is told which input pixels are being read.
template <int W, class T, class Lanes, class Prefetch>
FF_BODY void upfirdn_strip(const Upfirdn<T>& p, Lanes lanes, int n, int first, int rows, int x0, int c,
                           const Prefetch& prefetch) {
    using V = typename Lanes::V;
    const int left = x0 - p.pad_x, end = first + rows < p.out.h ? first + rows : p.out.h;
    V across[4], down[4], partial[W][3] = {};
    FF_UNROLL
    for (int i = 0; i < 4; ++i) {
        const float tap = p.filter.data[(p.filter.flip ? i : 3 - i) * p.filter.sw];
        across[i] = Lanes::splat(tap), down[i] = Lanes::splat(tap * p.filter.gain);
    }
    const Tail<T, Lanes> tail(p.epilogue, lanes, n, c);
    const T* row = p.x.at(n, first - p.pad_y, left, c);
    for (int y = first - 3; y < end; ++y, row += p.x.sh) {  // this row of input completes row y of the output
        V v[W + 3];
        FF_UNROLL
        for (int s = 0; s < W + 3; ++s)
            v[s] = lanes.load_if(inside(y + 3 - p.pad_y, p.x.h) & inside(left + s, p.x.w), row + s * p.x.sw);
        FF_UNROLL
        for (int j = 0; j < W; ++j) {
            prefetch(y + 3 - p.pad_y, left + j);
            const V h = across[0] * v[j] + across[1] * v[j + 1] + across[2] * v[j + 2] + across[3] * v[j + 3];
            const V sum = partial[j][2] + down[3] * h;
            partial[j][2] = partial[j][1] + down[2] * h;
            partial[j][1] = partial[j][0] + down[1] * h;
            partial[j][0] = down[0] * h;
            if (y >= first && x0 + j < p.out.w) lanes.store(p.out.at(n, y, x0 + j, c), tail(sum, y, x0 + j));
        }
    }
}

}  // namespace fastfill
