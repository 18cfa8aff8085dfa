// Chooses the method of a convolution and of its weights' gradient.
#pragma once

#include "blocks.h"
#include "blurred.h"
#include "direct.h"
#include "patches.h"
#include "upfirdn.h"
#include "winograd.h"

namespace fastfill::ISA {

// The packed weights' gradient is the product of what `gather` and `gather_gradient` give, summed over all tiles.
template <class Method>
void weight_grad_by(const Method& method) {
    const int threads = threads_for(method), points = method.points, panels = method.panels();
    const int depth = round_up(method.depth, L), width = method.padded_width();
    const i64 tiles = method.tiles(), per_point = i64(depth) * width + 16;

    // Small sums are private to each thread and added up at the end. Tiles are dealt in a fixed way, so that the
    // result does not vary from run to run.
    const bool shared = threads > 1 && points * per_point > CACHED_WEIGHTS;
    const int teams = shared ? 1 : ranks(threads);
    const int block = even_block(tiles, points == 1 ? 96 : shared ? 64 : 32, teams);
    const i64 x_row = spread(depth), g_row = spread(width), x_slot = spread(block * x_row),
              g_slot = spread(block * g_row);
    const Scratch memory(shared ? 1 : threads, points * (x_slot + g_slot + per_point));
    const Scratch scratch(threads, method.gather_scratch());
    parallel(threads, [&](Team everyone) {
        const Team team = shared ? everyone : Team{}, dealer = shared ? Team{} : everyone;
        float* const base = memory[dealer.rank];
        const Slots sums{base, width, per_point, L}, x{base + points * per_point, x_row, x_slot, L};
        const Slots g{x.data + points * x_slot, g_row, g_slot, L};
        const Range part = dealer.shard({0, tiles}), products = team.shard({0, i64(points) * panels});
        const auto range = [&](i64 first) {
            return Range{std::min(first, part.end), std::min(first + block, part.end)};
        };
        for (i64 first = part.begin; first == part.begin || first < part.end; first += block) {
            const Range all = range(first);
            method.for_each_run(team.shard(all), [&](Run run, i64 t) {
                method.gather(run, x.from(t - first), scratch[everyone.rank]);
                method.gather_gradient(run, g.from(t - first));
            });
            team.wait();
            Lookahead activations;
            method.for_each_run(team.shard(range(first + block)), [&](Run run, i64) {
                method.look_at_input(run, activations), method.look_at_output(run, activations);
            });
            activations.divide(products.size() * ceil_div(depth, block_rows(method.panel_width(0))), block);
            for (i64 i = products.begin; i < products.end; ++i) {
                const int point = int(i / panels), column = method.first_column(int(i % panels));
                const Product product{
                    x.at(0, point, 0), g.at(0, point, column), sums.at(0, point, column), x_row, g_row, width,
                    int(all.size()),   first > part.begin};
                multiply<Order::TRANSPOSED>(product, depth, method.panel_width(int(i % panels)),
                                            [&] { return Prefetches{activations(), {}, {}}; });
            }
            team.wait();
        }
        dealer.wait();
        const Range mine = dealer.shard({0, points * per_point / L});
        for (int other = 1; other < dealer.size; ++other)
            for (i64 i = mine.begin * L; i < mine.end * L; i += L)
                store(memory[0] + i, load(memory[0] + i) + load(memory[other] + i));
    });
    method.unpack({memory[0], width, per_point, L});
}

// In multiply-adds. Reading a weight from memory takes as long as using it for some 24 tiles, and gathering or
// scattering a value as long as some 12 multiply-adds.
inline i64 cost(const Tiling& t) {
    const i64 tiles = round_up(t.tiles(), FEWEST_ROWS), width = t.padded_width();
    return (t.points * tiles + 24 * t.matrices) * t.depth * width +
           12 * t.points * tiles * (round_up(t.depth, L) + width);
}

// Calls run(method) with the cheapest of the methods.
template <class Run, class... Methods>
void cheapest(Run&& run, const Methods&... methods) {
    const i64 least = std::min({cost(methods)...});
    (void)((cost(methods) <= least && (run(methods), true)) || ...);
}

// The gradient of the weights has no use for transposed methods, nor room in the cache for the large strided one.
template <bool FORWARD, class Run>
void choose(const Convolution& p, Run&& run) {
    const Geometry& g = p.geometry;
    const Direct direct(p);
    const bool interleaved = g.stride == 1 && g.padding % g.dilation == 0 && g.dilation <= std::min(p.out.h, p.out.w) &&
                             i64(p.x.n) * g.dilation * g.dilation < 1 << 30;
    if (g.k != 3 || g.stride > 2 || (g.dilation > 1 && !interleaved)) return run(direct);
    if (g.stride == 1) return cheapest(run, direct, Winograd<SMALL>(p), Winograd<LARGE>(p));
    if constexpr (!FORWARD)
        cheapest(run, direct, Winograd<SMALL_DOWN>(p));
    else if (g.transposed)
        cheapest(run, direct, Winograd<SMALL_UP>(p), Winograd<LARGE_UP>(p));
    else
        cheapest(run, direct, Winograd<SMALL_DOWN>(p), Winograd<LARGE_DOWN>(p));
}

inline void convolve(const Convolution& p) {
    if (!p.x.n) return;
    if (!reads_patches(p)) return choose<true>(p, [](const auto& method) { convolve_by({method}); });
    const Direct direct(p);
    convolve_patches(direct, p, packed_weights(direct)->values.get(), threads_for(direct));
}

// Where the second input is the leading channels of the first, Winograd's method transforms them once for both.
inline void convolve_pair(const Convolution& a, const Convolution& b) {
    const bool nested =
        a.x.data == b.x.data && a.x.c >= b.x.c && a.x.sn == b.x.sn && a.x.sh == b.x.sh && a.x.sw == b.x.sw;
    if (!a.x.n) return;
    choose<true>(a, [&](const auto& method) {
        using Method = std::decay_t<decltype(method)>;
        if (nested && method.points > 1) return convolve_by({method, Method(b)});
        convolve(a), convolve(b);
    });
}

// `p` is the transposed convolution, with `out` and `epilogue` those of the filter that follows it.
inline void upconvolve(const Convolution& p) {
    if (!p.x.n) return;
    const int k = p.geometry.k, h = p.out.h + k - 2, w = p.out.w + k - 2, c = p.out.c;
    Convolution plain = p;
    plain.out = {nullptr, p.out.n, c, h, w, i64(h) * w * c, 1, i64(w) * c, c}, plain.epilogue = {};
    if (k == 3 && BlurredUp::pays(plain)) return convolve_blurred(plain, p.out, p.epilogue);
    const Buffer memory = allocate(plain.out.size());
    plain.out.data = memory.get();
    convolve(plain);
    static constexpr float taps[] = {0.125f, 0.375f, 0.375f, 0.125f};
    upfirdn({plain.out, p.out, {taps, 4, 4, 0, 1, true, false, 4}, 1, 1, 1, 1, (5 - k) / 2, (5 - k) / 2, p.epilogue});
}

inline void weight_grad(const Convolution& p) {
    if (!p.x.n) return void(std::fill_n(p.weight.data, p.weight.size(), 0.f));
    choose<false>(p, [](const auto& method) { weight_grad_by(method); });
}

}  // namespace fastfill::ISA
