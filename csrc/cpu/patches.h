// Convolutions whose taps lie side by side in memory, such as 1x1 ones. The products read the image itself and the
// epilogue takes the sums from their registers, so nothing is gathered or scattered. The weights are `Direct`'s.
#pragma once

#include <vector>

#include "tiles.h"
#include "writer.h"

namespace fastfill::ISA {

constexpr int PIXELS = 2 * FEWEST_ROWS;

inline bool reads_patches(const Convolution& p) {
    const Geometry& g = p.geometry;
    const bool adjacent = g.k == 1 || (g.dilation == 1 && p.x.sw == p.x.c);
    return adjacent && g.k == g.stride && (!g.transposed || g.k == 1) && !g.padding && !p.styles.sh && !p.styles.sw &&
           p.out.w >= PIXELS;
}

// What the blocks of one panel share along a row.
struct Stretch {
    int n, y, begin, end, c;
    const float* weights;
    Prefetch in, out;  // which take turns, a step of depth each
};

// VECTORS of the channels from c, for PIXELS outputs at a time. The last of a row overlap those before them.
template <int VECTORS>
__attribute__((noinline)) void convolve_pixels(const Convolution& p, const Stretch& s) {
    const int k = p.geometry.k, length = k * p.x.c;
    const i64 step = k * p.x.sw;
    const float* const first = p.x.at(s.n, s.y * k, 0);
    const Writer writers[] = {{p.out, p.epilogue, s.n, s.c},
                              {p.out, p.epilogue, s.n, s.c + std::min(1, VECTORS - 1) * L},
                              {p.out, p.epilogue, s.n, s.c + (VECTORS - 1) * L}};
    Prefetch in = s.in, out = s.out;
    for (int from = s.begin; from < s.end; from += PIXELS) {
        const int x = std::min(from, p.out.w - PIXELS);
        const float* weights = s.weights;
        Vec sums[VECTORS][PIXELS] = {};
        for (int tap = 0; tap < k; ++tap) {
            const float *source = first + tap * p.x.sh + x * step, *const end = source + length;
            const auto advance = [&]() FF_INLINE {
                Vec row[VECTORS];
                FF_UNROLL
                for (int j = 0; j < VECTORS; ++j) row[j] = load(weights + j * L);
                FF_UNROLL
                for (int r = 0; r < PIXELS; ++r) {
                    const Vec factor = splat(source[r * step]);
                    FF_UNROLL
                    for (int j = 0; j < VECTORS; ++j) sums[j][r] = add_product(sums[j][r], factor, row[j]);
                }
                ++source, weights += VECTORS * L;
            };
            if (length % 2) advance();
            while (source != end) in.step(), advance(), out.step(), advance();
        }
        FF_UNROLL
        for (int j = 0; j < VECTORS; ++j) writers[j].whole(sums[j], s.y, x);
    }
}

inline void convolve_patches(const Tiling& tiling, const Convolution& p, const float* packed, int threads) {
    static constexpr decltype(&convolve_pixels<1>) blocks[] = {convolve_pixels<1>, convolve_pixels<2>,
                                                               convolve_pixels<3>};
    // Styles go into a thread's own copy of the weights, which are far fewer than the pixels.
    const Scratch scratch(threads, p.styles ? tiling.weights_per_matrix() : 0);
    std::vector<int> styled(ranks(threads), -1);
    const int panels = tiling.panels(), k = p.geometry.k, steps = panels * tiling.depth;
    const int span = panels == 1 ? p.out.w : PIXELS * std::max(4096 / (PIXELS * tiling.depth), 1);
    // The pixels that come `span` or a page later are fetched at the pace of the products.
    const auto ahead = [&](const float* pixel, i64 step, int panel) {
        const i64 pace = ceil_div(4 * PIXELS * step, steps), part = span / PIXELS * tiling.depth * pace;
        return Prefetch{reinterpret_cast<const char*>(pixel) + (panels > 1) * (panels + panel) * part + 4096, 2 * pace};
    };
    for_each(i64(p.out.n) * p.out.h, threads, [&](i64 task, int rank) {
        const int n = int(task / p.out.h), y = int(task % p.out.h);
        const float* weights = p.styles ? scratch[rank] : packed;
        if (p.styles && std::exchange(styled[rank], n) != n)
            for (int k = 0; k < tiling.depth; ++k)
                for (int c = 0; c < tiling.width; c += L) {
                    const i64 at = tiling.packed_at(k, c);
                    store(scratch[rank] + at, load(packed + at) * *p.styles.at(n, 0, 0, k % p.x.c));
                }
        for (int x = 0; x < p.out.w; x += span)
            for (int panel = 0; panel < panels; ++panel)
                blocks[tiling.panel_width(panel) / L - 1](
                    p, {n, y, x, std::min(x + span, p.out.w), tiling.first_column(panel),
                        weights + i64(tiling.first_column(panel)) * tiling.depth,
                        ahead(p.x.at(n, y * k, x * k), k * p.x.sw, panel),
                        is_streamed(p.out) ? Prefetch{reinterpret_cast<const char*>(weights), 0}
                                           : ahead(p.out.at(n, y, x), p.out.sw, panel)});
    });
}

}  // namespace fastfill::ISA
