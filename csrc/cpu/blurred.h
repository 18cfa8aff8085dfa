// A 3x3 transposed convolution of stride 2 and the [1, 3, 3, 1] filter after it, with no image in between.
//
// A thread takes a slab of whole rows of tiles, in order. Each tile leaves its last three columns and rows to its
// neighbours, and so finishes a square of outputs two pixels above and left of itself. The three rows of output that
// straddle two slabs are finished last.
#pragma once

#include <numeric>

#include "blocks.h"
#include "winograd.h"

namespace fastfill::ISA {

class BlurredUp : public Winograd<LARGE_UP> {
    static constexpr int P = LARGE_UP.P, OUT = LARGE_UP.OUT, KEPT = 3, LAG = 2;
    static constexpr int FEWEST = 4;  // rows of tiles in a slab

    // Rows that are filtered across; or columns that are not yet.
    using Edge = Vec[KEPT][OUT];

public:
    // Whether the slabs are tall enough to make up for the coarser shards.
    static bool pays(const Convolution& p) {
        const Winograd<LARGE_UP> method(p);
        return method.rows >= FEWEST * std::max(cuts_for(method), 2);
    }

    BlurredUp(const Convolution& p, const Floats& out, const Epilogue<float>& epilogue)
        : Winograd(p),
          out_(out),
          epilogue_(epilogue),
          vectors_(ceil_div(out.c, L)),
          cuts_(cuts_for(*this)),
          edges_(allocate(slabs() * (2 * i64(columns) + 1) * vectors_ * KEPT * OUT * L)) {}

    i64 slabs() const { return i64(images) * cuts_; }
    Range tiles_of(i64 slab) const {
        const auto start = [&](i64 i) { return (i / cuts_ * rows + first_row(int(i % cuts_))) * columns; };
        return {start(slab), start(slab + 1)};
    }

    void look_at_output(Run run, Lookahead& ahead) const {
        ISA::look_at_output(out_, epilogue_, ahead, run.n, run.row * OUT - LAG, run.column * OUT - LAG, OUT,
                            run.count * OUT);
    }

    void scatter(Run run, Slots from) const {
        const int cut = int((i64(run.row + 1) * cuts_ - 1) / rows);
        const i64 slab = i64(run.n) * cuts_ + cut;
        const bool starts = run.row == first_row(cut);
        for (int t = 0, column = run.column; t < run.count; ++t, ++column)
            for (int c = 0; c < out_.c; c += L) {
                Edge &beside = edge(slab, 2 * columns, c), &above = edge(slab, column, c);
                if (!column) std::memset(beside, 0, sizeof(Edge));
                if (starts) std::memset(above, 0, sizeof(Edge));
                const float* source = from.at(t, 0, c);
                Vec across[OUT][OUT];
                apply_twice<false, false>(
                    LARGE_UP.out, [&](int y, int x) FF_INLINE { return load(source + (y * P + x) * from.point); },
                    [&](int y, const Vec(&row)[OUT]) FF_INLINE {
                        const auto at = [&](int x) FF_INLINE { return x < 0 ? beside[x + KEPT][y] : row[x]; };
                        FF_UNROLL
                        for (int x = 0; x < OUT; ++x) across[y][x] = filter(at, x);
                        FF_UNROLL
                        for (int x = 0; x < KEPT; ++x) beside[x][y] = row[OUT - KEPT + x];
                    });
                const bool seam = starts && cut;
                if (seam) std::memcpy(edge(slab, columns + column, c), across, sizeof(Edge));
                finish(above, across, seam ? KEPT : 0, OUT, run.n, run.row, column, c);
                FF_UNROLL
                for (int i = 0; i < KEPT * OUT; ++i) above[i / OUT][i % OUT] = across[OUT - KEPT + i / OUT][i % OUT];
            }
    }

    // Once all the tiles are done.
    void mend_seam(i64 slab, int column) const {
        for (int c = 0; slab % cuts_ && c < out_.c; c += L)
            finish(edge(slab - 1, column, c), edge(slab, columns + column, c), 0, KEPT, int(slab / cuts_),
                   first_row(int(slab % cuts_)), column, c);
    }

private:
    // The fewest slabs in an image that give each thread as many.
    static int cuts_for(const Tiling& t) {
        const int threads = ranks(threads_for(t));
        return threads / std::gcd(t.images, threads);
    }

    int first_row(int cut) const { return int(i64(rows) * cut / cuts_); }

    // A slab has the last rows of each column of tiles, then the first rows of each, then the last tile's columns.
    FF_BODY Edge& edge(i64 slab, int index, int c) const {
        return reinterpret_cast<Edge*>(edges_.get())[(slab * (2 * columns + 1) + index) * vectors_ + c / L];
    }

    template <class At>
    FF_BODY static Vec filter(At&& at, int last) {
        return at(last - 3) + at(last) + 3 * (at(last - 2) + at(last - 1));
    }

    // Filters down, and writes the tile's outputs from row `begin` to `end`.
    FF_BODY void finish(const Edge& above, const Vec (*across)[OUT], int begin, int end, int n, int row, int column,
                        int c) const {
        const Writer write(out_, epilogue_, n, c);
#pragma GCC unroll 1
        for (int y = begin; y < end; ++y) {
            const Vec* lines[4];
            FF_UNROLL
            for (int i = 0; i < 4; ++i) lines[i] = y + i < KEPT ? above[y + i] : across[y + i - KEPT];
            Vec sums[OUT];
            FF_UNROLL
            for (int x = 0; x < OUT; ++x)
                sums[x] = filter([&](int i) FF_INLINE { return lines[i][x]; }, 3) * (1.f / 16);
            write(sums, row * OUT - LAG + y, column * OUT - LAG);
        }
    }

    const Floats& out_;
    const Epilogue<float>& epilogue_;
    int vectors_, cuts_;
    std::shared_ptr<float[]> edges_;
};

inline void convolve_blurred(const Convolution& p, const Floats& out, const Epilogue<float>& epilogue) {
    const BlurredUp method(p, out, epilogue);
    const Blocks<BlurredUp> blocks({method}, false);
    std::atomic<i64> tickets{0};
    parallel(blocks.threads, [&](Team everyone) {
        for (i64 slab; (slab = tickets++) < method.slabs();) {
            const auto [begin, end] = method.tiles_of(slab);
            for (i64 first = begin; first < end; first += blocks.size)
                blocks.run(everyone, blocks.from(first, end), blocks.from(first + blocks.size, end));
        }
        everyone.wait();
        const Range mine = everyone.shard({0, method.columns});
        for (i64 slab = 0; slab < method.slabs(); ++slab)
            for (i64 column = mine.begin; column < mine.end; ++column) method.mend_seam(slab, int(column));
    });
}

}  // namespace fastfill::ISA
