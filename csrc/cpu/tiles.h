// What the methods of convolution have in common.
//
// A method cuts the output into tiles. For each tile and each of its `points` it gathers `depth` values from the
// input; a matrix product with the packed weights turns those into `width` values; and it scatters those to the
// output. Modulation happens while gathering and the epilogue while scattering, so neither costs a pass over memory.
#pragma once

#include "gemm.h"
#include "threads.h"
#include "writer.h"

namespace fastfill::ISA {

// Tiles that are neighbours in one row of one image.
struct Run {
    int n, row, column, count;
};

// Where the values of a run of tiles are: value i of point p of tile t is in the vector at(t, p, i / L * L).
struct Slots {
    float* data;
    i64 tile, point, vector;

    FF_BODY float* at(int t, int p, int i) const { return data + t * tile + p * point + i / L * vector; }
    Slots from(i64 t) const { return {data + t * tile, tile, point, vector}; }
};

struct Tiling {
    int images, rows, columns;
    int points, depth, width;
    int matrices;  // of weights; some points share one

    i64 tiles() const { return i64(images) * rows * columns; }
    int padded_width() const { return round_up(width, L); }

    // Panels are three vectors wide, which takes the fewest loads. The last one or two may be narrower.
    int panels() const { return ceil_div(width, 3 * L); }
    int wide_panels() const { return std::max(padded_width() / L - 2 * panels(), 0); }
    int first_column(int panel) const { return (2 * panel + std::min(panel, wide_panels())) * L; }
    int panel_width(int panel) const { return std::min(first_column(panel + 1), padded_width()) - first_column(panel); }

    // The packed weights are [matrix][panel][depth][the panel's columns].
    i64 weights_per_matrix() const { return i64(depth) * padded_width() + 16; }
    i64 weights() const { return matrices * weights_per_matrix(); }
    i64 packed_at(i64 k, int column) const {
        const int panel = std::max(column / L / 3, (column / L - wide_panels()) / 2);
        return i64(first_column(panel)) * (depth - 1) + k * panel_width(panel) + column;
    }

    // Calls work(run, index of its first tile) for the runs that make up `range`.
    template <class Work>
    FF_BODY void for_each_run(Range range, Work&& work) const {
        for (i64 t = range.begin; t < range.end;) {
            const i64 line = t / columns;
            const int column = int(t % columns), count = int(std::min<i64>(columns - column, range.end - t));
            work(Run{int(line / rows), int(line % rows), column, count}, t);
            t += count;
        }
    }
};

// Stretches of memory that will be needed soon, handed out in equal parts to the products that run until then.
class Lookahead {
public:
    // The pixels of image n from (y, x) on, as far as they exist.
    void add(const Floats& image, int n, int y, int x, int height, int width) {
        const int left = std::max(x, 0), right = std::min(x + width, image.w);
        if (!image || !image.sw || left >= right) return;
        for (int row = std::max(y, 0); row < std::min(y + height, image.h); ++row)
            add(image.at(n, row, left), (right - left) * image.sw);
    }

    void add(const float* start, i64 floats) {
        const char* from = reinterpret_cast<const char*>(start);
        if (count_ && spans_[count_ - 1].end == from)
            spans_[count_ - 1].end += 4 * floats;
        else if (count_ < MOST)
            spans_[count_++] = {from, from + 4 * floats};
        bytes_ += 4 * floats;
    }

    void divide(i64 products, int depth) {
        const i64 steps = std::max<i64>(products - count_ / 2, 1) * depth;
        pace_ = std::min<i64>((bytes_ + steps - 1) / steps, 64), part_ = pace_ * depth;
    }

    FF_BODY Prefetch operator()() {
        if (next_ == count_) return {reinterpret_cast<const char*>(this), 0};
        Span& span = spans_[next_];
        const Prefetch result{span.begin, pace_};
        if ((span.begin += part_) >= span.end) ++next_;
        return result;
    }

private:
    static constexpr int MOST = 96;
    struct Span {
        const char *begin, *end;
    } spans_[MOST];
    int count_ = 0, next_ = 0;
    i64 bytes_ = 0, pace_ = 0, part_ = 0;
};

// The output pixels from (y, x) on, and what the epilogue reads for them.
inline void look_at_output(const Floats& out, const Epilogue<float>& epilogue, Lookahead& ahead, int n, int y, int x,
                           int height, int width) {
    if (!is_streamed(out)) ahead.add(out, n, y, x, height, width);
    for (const Floats* term : {&epilogue.add, &epilogue.skip}) ahead.add(*term, n, y, x, height, width);
}

}  // namespace fastfill::ISA
