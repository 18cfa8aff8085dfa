// Runs a method of convolution (see tiles.h) over blocks of tiles that fit the cache, and chooses the method.
#pragma once

#include "direct.h"
#include "packing.h"
#include "patches.h"
#include "winograd.h"

namespace fastfill::ISA {

// Sizes in floats, tuned on an Ice Lake Xeon (48 KB of L1, 1.25 MB of L2).
constexpr i64 CACHED_WEIGHTS = 160 << 10;  // packed weights up to this size stay in L2 from block to block
constexpr i64 LARGE_WEIGHTS = 2 << 20;     // past this they come from memory, and must serve more tiles each time
constexpr i64 WINOGRAD_BLOCK = 64 << 10, DIRECT_BLOCK = 16 << 10;
constexpr int TILES = 24;  // a multiple of the rows of every register block

// The largest multiple of FEWEST_ROWS up to about `most` that cuts `tiles` into equal blocks, as many for each team.
inline int even_block(i64 tiles, i64 most, int teams) {
    const i64 blocks = round_up(ceil_div(tiles, int(most)), teams);
    return int(round_up((tiles + blocks - 1) / blocks, FEWEST_ROWS));
}

// Odd multiples of a cache line spread a matrix's rows over the cache's sets.
inline i64 spread(i64 floats) { return (floats + 15) / 32 * 32 + 16; }

inline int threads_for(const Tiling& t) {
    return threads_for(t.points * ((t.tiles() + 16) * t.depth * t.padded_width() / 16));
}

// Some of the results of each point, and the weights that make them.
struct Panel {
    const float* weights;
    i64 per_matrix;
    int depth, column, width;
};

// The first method gathers for all of them, so the others must read the leading channels of its input.
template <class Method>
void convolve_by(std::initializer_list<Method> methods) {
    const Method& method = *methods.begin();
    std::vector<std::shared_ptr<const WeightCache::Packed>> packed;
    std::vector<Panel> panels;
    int width = 0;
    i64 weights = 0;
    for (const Method& each : methods) {
        const float* values = packed.emplace_back(packed_weights(each))->values.get();
        for (int i = 0; i < each.panels(); ++i)
            panels.push_back({values + i64(each.first_column(i)) * each.depth, each.weights_per_matrix(), each.depth,
                              width + each.first_column(i), each.panel_width(i)});
        width += each.padded_width(), weights += each.weights();
    }
    const int threads = threads_for(method), points = method.points, count = int(panels.size());
    const int per_tile = std::max(round_up(method.depth, L), width);
    const i64 tiles = method.tiles();

    const i64 fitting = (points > 1 ? WINOGRAD_BLOCK : DIRECT_BLOCK) / (i64(points) * per_tile) / TILES;
    const i64 most = TILES * std::max<i64>(fitting, points == 1 || weights > LARGE_WEIGHTS ? 2 : 1);
    // With too few tiles for a block each, the threads share every block, and each reads only part of the weights.
    const bool shared = threads > 1 && weights > CACHED_WEIGHTS && tiles < most * ranks(threads);
    const int block = even_block(tiles, shared ? most * ranks(threads) : most, shared ? 1 : ranks(threads));
    const i64 blocks = ceil_div(tiles, block), slot = spread(i64(block) * per_tile);

    // A thread on its own writes each point's results over the values of the point before, which halves its cache use.
    const i64 lead = shared ? points * slot : slot;
    const Scratch memory(shared ? 1 : threads, lead + points * slot), scratch(threads, method.gather_scratch());
    const auto weights_of = [&](int product) {
        return panels[product % count].weights +
               Method::matrix_of(product / count) * panels[product % count].per_matrix;
    };
    std::atomic<i64> tickets{0};
    parallel(threads, [&](Team everyone) {
        const Team team = shared ? everyone : Team{};
        float* const base = memory[shared ? 0 : everyone.rank];
        const Slots values{base + lead, L, slot, i64(block) * L}, results{base, width, slot, L};
        const auto range = [&](i64 i) { return Range{std::min(i * block, tiles), std::min((i + 1) * block, tiles)}; };
        const Range products = team.share({0, i64(points) * count});
        for (i64 current = shared ? 0 : tickets++, next; current < blocks; current = next) {
            // The last blocks are not claimed early, or one thread could take them all.
            const bool early = shared || current + 2 * everyone.size < blocks;
            next = shared ? current + 1 : early ? tickets++ : blocks;
            const Range all = range(current), mine = team.share(all);
            const int rows = int(all.size());
            method.for_each_run(
                mine, [&](Run run, i64 t) { method.gather(run, values.from(t - all.begin), scratch[everyone.rank]); });
            team.wait();

            Lookahead activations;
            for (const Method& each : methods)
                method.for_each_run(mine, [&](Run run, i64) { each.look_at_output(run, activations); });
            method.for_each_run(team.share(range(next)), [&](Run run, i64) { method.look_at_input(run, activations); });
            activations.divide(products.size() * ceil_div(rows, block_rows(panels[0].width)), method.depth);
            for (int i = int(products.begin); i < products.end; ++i) {
                const int point = i / count, following = i + 1 < products.end ? i + 1 : int(products.begin);
                const Panel& panel = panels[i % count];
                const Product product{values.at(0, point, 0),
                                      weights_of(i),
                                      results.at(0, point, panel.column),
                                      values.vector,
                                      0,
                                      width,
                                      panel.depth,
                                      false};
                const int groups = ceil_div(rows, block_rows(panel.width));
                const i64 pace = std::min(ceil_div(4 * panels[following % count].width, groups), 64);
                const char* ahead = reinterpret_cast<const char*>(weights_of(following)) - pace * panel.depth;
                multiply<Order::BLOCKED>(product, rows, panel.width, [&] {
                    return Prefetches{activations(), {ahead += pace * panel.depth, pace}};
                });
            }
            team.wait();
            Slots from = results;
            for (const Method& each : methods) {
                method.for_each_run(mine, [&](Run run, i64 t) { each.scatter(run, from.from(t - all.begin)); });
                from.data += each.padded_width();
            }
            if (!early) next = tickets++;
        }
    });
}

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
        const Range part = dealer.share({0, tiles}), products = team.share({0, i64(points) * panels});
        const auto range = [&](i64 first) {
            return Range{std::min(first, part.end), std::min(first + block, part.end)};
        };
        for (i64 first = part.begin; first == part.begin || first < part.end; first += block) {
            const Range all = range(first);
            method.for_each_run(team.share(all), [&](Run run, i64 t) {
                method.gather(run, x.from(t - first), scratch[everyone.rank]);
                method.gather_gradient(run, g.from(t - first));
            });
            team.wait();
            Lookahead activations;
            method.for_each_run(team.share(range(first + block)), [&](Run run, i64) {
                method.look_at_input(run, activations), method.look_at_output(run, activations);
            });
            activations.divide(products.size() * ceil_div(depth, block_rows(method.panel_width(0))), block);
            for (i64 i = products.begin; i < products.end; ++i) {
                const int point = int(i / panels), column = method.first_column(int(i % panels));
                const Product product{
                    x.at(0, point, 0), g.at(0, point, column), sums.at(0, point, column), x_row, g_row, width,
                    int(all.size()),   first > part.begin};
                multiply<Order::TRANSPOSED>(product, depth, method.panel_width(int(i % panels)),
                                            [&] { return Prefetches{activations(), {}}; });
            }
            team.wait();
        }
        dealer.wait();
        const Range mine = dealer.share({0, points * per_point / L});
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

inline void weight_grad(const Convolution& p) {
    if (!p.x.n) return void(std::fill_n(p.weight.data, p.weight.size(), 0.f));
    choose<false>(p, [](const auto& method) { weight_grad_by(method); });
}

}  // namespace fastfill::ISA
