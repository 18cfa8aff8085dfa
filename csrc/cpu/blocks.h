// Runs a method of convolution (see tiles.h) over blocks of tiles that fit the cache.
#pragma once

#include <vector>

#include "packing.h"
#include "tiles.h"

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

// The first method gathers for all of them, so the others must read the leading channels of its input.
template <class Method>
class Blocks {
public:
    explicit Blocks(std::initializer_list<Method> methods, bool may_share = true)
        : methods_(methods), first_(methods_[0]) {
        i64 weights = 0;
        for (const Method& each : methods_) {
            const float* values = packed_.emplace_back(packed_weights(each))->values.get();
            for (int i = 0; i < each.panels(); ++i)
                panels_.push_back({values + i64(each.first_column(i)) * each.depth, each.weights_per_matrix(),
                                   each.depth, width_ + each.first_column(i), each.panel_width(i)});
            width_ += each.padded_width(), weights += each.weights();
        }
        const int points = first_.points, per_tile = std::max(round_up(first_.depth, L), width_);
        const i64 fitting = (points > 1 ? WINOGRAD_BLOCK : DIRECT_BLOCK) / (i64(points) * per_tile) / TILES;
        const i64 most = TILES * std::max<i64>(fitting, points == 1 || weights > LARGE_WEIGHTS ? 2 : 1);
        threads = threads_for(first_);
        shared = may_share && threads > 1 && weights > CACHED_WEIGHTS && first_.tiles() < most * ranks(threads);
        size = even_block(first_.tiles(), shared ? most * ranks(threads) : most, shared ? 1 : ranks(threads));
        slot_ = spread(i64(size) * per_tile);
        // A thread on its own writes each point's results over the values of the point before, which halves its cache
        // use.
        lead_ = shared ? points * slot_ : slot_;
        memory_ = {shared ? 1 : threads, lead_ + points * slot_}, scratch_ = {threads, first_.gather_scratch()};
    }

    // The block of tiles from `first`, as far as `end`.
    Range from(i64 first, i64 end) const { return {std::min(first, end), std::min(first + size, end)}; }

    // Convolves the tiles of `all`, and meanwhile fetches the input of those that are `next`.
    void run(Team everyone, Range all, Range next) const {
        const Team team = shared ? everyone : Team{};
        float* const base = memory_[shared ? 0 : everyone.rank];
        const Slots values{base + lead_, L, slot_, i64(size) * L};
        Slots results{base, width_, slot_, L};
        const int rows = int(all.size()), count = int(panels_.size());
        const Range mine = team.shard(all), products = team.shard({0, i64(first_.points) * count});
        first_.for_each_run(
            mine, [&](Run run, i64 t) { first_.gather(run, values.from(t - all.begin), scratch_[everyone.rank]); });
        team.wait();

        Lookahead activations;
        for (const Method& each : methods_)
            first_.for_each_run(mine, [&](Run run, i64) { each.look_at_output(run, activations); });
        first_.for_each_run(team.shard(next), [&](Run run, i64) { first_.look_at_input(run, activations); });
        activations.divide(products.size() * ceil_div(rows, block_rows(panels_[0].width)), first_.depth);
        // A wide layer's values do not all stay in L2, so each point's products fetch those of the next.
        const char* later = nullptr;
        const i64 stride = std::min(ceil_div(16 * size, count * ceil_div(rows, block_rows(panels_[0].width))), 64);
        for (int i = int(products.begin); i < products.end; ++i) {
            const int point = i / count, following = i + 1 < products.end ? i + 1 : int(products.begin);
            const Panel& panel = panels_[i % count];
            const float* a = values.at(0, point, 0);
            float* c = results.at(0, point, panel.column);
            const int groups = ceil_div(rows, block_rows(panel.width));
            const i64 pace = std::min(ceil_div(4 * panels_[following % count].width, groups), 64);
            const char* ahead = reinterpret_cast<const char*>(weights_of(following)) - pace * panel.depth;
            if (i % count == 0 || i == products.begin)
                later = reinterpret_cast<const char*>(values.at(0, point + 1, 0));
            multiply<Order::BLOCKED>(
                {a, weights_of(i), c, values.vector, 0, width_, panel.depth, false}, rows, panel.width, [&] {
                    return Prefetches{activations(),
                                      {ahead += pace * panel.depth, pace},
                                      {std::exchange(later, later + stride * panel.depth / 4), stride}};
                });
        }
        team.wait();
        for (const Method& each : methods_) {
            first_.for_each_run(mine, [&](Run run, i64 t) { each.scatter(run, results.from(t - all.begin)); });
            results.data += each.padded_width();
        }
    }

    int threads;
    int size;     // in tiles
    bool shared;  // with too few tiles for a block each, the threads share every block and each reads part of the
                  // weights

private:
    // Some of the results of each point, and the weights that make them.
    struct Panel {
        const float* weights;
        i64 per_matrix;
        int depth, column, width;
    };

    const float* weights_of(int product) const {
        const int count = int(panels_.size());
        return panels_[product % count].weights +
               Method::matrix_of(product / count) * panels_[product % count].per_matrix;
    }

    const std::vector<Method> methods_;
    const Method& first_;
    std::vector<std::shared_ptr<const WeightCache::Packed>> packed_;
    std::vector<Panel> panels_;
    int width_ = 0;
    i64 slot_, lead_;
    Scratch memory_, scratch_;
};

template <class Method>
void convolve_by(std::initializer_list<Method> methods) {
    const Blocks<Method> blocks(methods);
    const i64 tiles = methods.begin()->tiles(), count = ceil_div(tiles, blocks.size);
    std::atomic<i64> tickets{0};
    parallel(blocks.threads, [&](Team everyone) {
        for (i64 current = blocks.shared ? 0 : tickets++, next; current < count; current = next) {
            // The last blocks are not claimed early, or one thread could take them all.
            const bool early = blocks.shared || current + 2 * everyone.size < count;
            next = blocks.shared ? current + 1 : early ? tickets++ : count;
            blocks.run(everyone, blocks.from(current * blocks.size, tiles), blocks.from(next * blocks.size, tiles));
            if (!early) next = tickets++;
        }
    });
}

}  // namespace fastfill::ISA
