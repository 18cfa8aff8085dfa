// Any convolution as one matrix product. A tile is an output pixel, and its values are the inputs under the taps.
//
// A transposed convolution is not stuffed with zeros. Its tile is a square of stride x stride outputs, which all read
// the same few inputs, and the phases within that square lie side by side as more output channels.
#pragma once

#include <vector>

#include "tiles.h"

namespace fastfill::ISA {

class Direct : public Tiling {
public:
    using Packer = Direct;

    explicit Direct(const Convolution& p) : p_(p), taps_(p.geometry.k) {
        const Geometry& g = p.geometry;
        step_ = g.transposed ? 1 : g.stride, side_ = g.transposed ? g.stride : 1;
        before_output_ = g.transposed ? g.padding % g.stride : 0;
        // A transposed convolution meets its taps in reverse.
        for (int i = 0; i < g.k; ++i) {
            const int tap = g.transposed ? g.k - 1 - i : i, reach = tap * g.dilation;
            const int offset = g.transposed ? g.padding / side_ - reach / side_ : reach - g.padding;
            if (offsets_.empty() || offsets_.back() != offset) offsets_.push_back(offset);
            taps_[tap] = {reads() - 1, reach % side_};
            phases_ = std::max(phases_, reach % side_ + 1);
        }
        images = p.x.n, points = matrices = 1;
        rows = ceil_div(p.out.h + before_output_, side_), columns = ceil_div(p.out.w + before_output_, side_);
        const double values = double(reads()) * reads() * p.x.c, results = double(phases_) * phases_ * p.out.c;
        if (std::max(values, results) > 1 << 30) throw std::bad_alloc();
        depth = int(values), width = int(results);
    }

    const Convolution& problem() const { return p_; }

    static int matrix_of(int) { return 0; }

    i64 gather_scratch() const { return depth + L; }

    void gather(Run run, Slots to, float* scratch) const {
        const Floats x = p_.x, styles = p_.styles;
        // Where taps would start in the middle of a vector, a tile's values are first strung together in `scratch`.
        const bool ragged = x.c % L && reads() > 1;
        if (reads() == 1 && step_ == 1 && offsets_[0] == 0 && run.row < x.h && run.column + run.count <= x.w)
            return copy(x, styles, run, to);
        const bool joined = !styles && x.sw == x.c && offsets_.back() - offsets_[0] == reads() - 1;
        for (int t = 0; t < run.count; ++t) {
            const int column = (run.column + t) * step_;
            // The pixels under a row of taps are read as one where they follow each other in memory.
            const int group = joined && column + offsets_[0] >= 0 && column + offsets_.back() < x.w ? reads() : 1;
            const int length = group * x.c;
            int value = 0;
            for (const int dy : offsets_)
                for (int i = 0; i < reads(); i += group, value += length) {
                    const int iy = run.row * step_ + dy, ix = column + offsets_[i];
                    const float* source = inside(iy, x.h) && inside(ix, x.w) ? x.at(run.n, iy, ix) : nullptr;
                    const float* factors = source && styles ? styles.at(run.n, iy, ix) : nullptr;
                    float* target = ragged ? scratch + value : to.at(t, 0, value);
                    for (int c = 0; c < length; c += L, target += ragged ? L : to.vector) {
                        const Lanes lanes(length - c);
                        const Vec v = source ? lanes.load(source + c) : Vec{};
                        store(target, factors ? v * lanes.load(factors + c) : v);
                    }
                }
            for (int i = 0; ragged && i < depth; i += L) store(to.at(t, 0, i), Lanes(depth - i).load(scratch + i));
        }
    }

    void gather_gradient(Run run, Slots to) const { copy(p_.out, p_.epilogue.scale, run, to); }

    void scatter(Run run, Slots from) const {
        const Floats out = p_.out;
        const Epilogue<float> epilogue = p_.epilogue;
        for (int py = 0; py < side_; ++py) {
            const int y = run.row * side_ + py - before_output_;
            for (int px = 0; px < side_ && inside(y, out.h); ++px) {
                const bool reached = py < phases_ && px < phases_;
                for (int c = 0; c < out.c; c += L) {
                    const Lanes lanes(out.c - c);
                    const Tail<float, Lanes> tail(epilogue, lanes, run.n, c);
                    const float* source = from.data + (reached ? (py * phases_ + px) * out.c + c : 0);
                    float* target = out.at(run.n, y, 0, c);
                    for (int t = 0, x = run.column * side_ + px - before_output_; t < run.count; ++t, x += side_)
                        if (inside(x, out.w))
                            lanes.store(target + x * out.sw,
                                        tail(reached ? lanes.load(source + t * from.tile) : Vec{}, y, x));
                }
            }
        }
    }

    void look_at_input(Run run, Lookahead& ahead) const {
        for (const Floats* image : {&p_.x, &p_.styles})
            ahead.add(*image, run.n, run.row * step_ + offsets_.back(), run.column * step_, 1, run.count * step_);
    }

    void look_at_output(Run run, Lookahead& ahead) const {
        ISA::look_at_output(p_.out, p_.epilogue, ahead, run.n, run.row * side_ - before_output_,
                            run.column * side_ - before_output_, side_, run.count * side_);
    }

    void pack(float* packed) const {
        std::fill_n(packed, weights_per_matrix(), 0.f);
        for_each_tap([&](const float* weights, int value, int column) {
            float* target = packed + packed_at(value, column);
            const i64 stride = packed_at(1, column) - packed_at(0, column), from = p_.weight.sc;
            for (int k = 0; k < p_.x.c; ++k) target[k * stride] = weights[k * from] * p_.weight_gain;
        });
    }

    // The adjoint of `pack`. The "tiles" of `sums` are the gathered values.
    void unpack(Slots sums) const {
        for_each_tap([&](float* weights, int value, int column) {
            const float* source = sums.at(value, 0, 0) + column;
            for (int k = 0; k < p_.x.c; ++k) weights[k * p_.weight.sc] = source[k * sums.tile] * p_.weight_gain;
        });
    }

private:
    int reads() const { return int(offsets_.size()); }

    static void copy(Floats image, Floats scale, Run run, Slots to) {
        for (int t = 0; t < run.count; ++t) {
            const float* source = image.at(run.n, run.row, run.column + t);
            const float* factors = scale ? scale.at(run.n, run.row, run.column + t) : nullptr;
            float* target = to.at(t, 0, 0);
            for (int c = 0; c < image.c; c += L, target += to.vector) {
                const Lanes lanes(image.c - c);
                store(target, factors ? lanes.load(source + c) * lanes.load(factors + c) : lanes.load(source + c));
            }
        }
    }

    // Calls work(the tap's weight for input channel 0, its row, its column) for each tap of each filter.
    template <class Work>
    void for_each_tap(Work&& work) const {
        const int k = p_.geometry.k, filters = p_.out.c;
        for_each(ceil_div(filters, 16), threads_for(p_.weight.size()), [&](i64 group, int) {
            for (int y = 0; y < k; ++y)
                for (int x = 0; x < k; ++x)
                    for (int o = int(group) * 16; o < std::min<i64>(group * 16 + 16, filters); ++o)
                        work(p_.weight.at(o, y, x), (taps_[y].read * reads() + taps_[x].read) * p_.x.c,
                             (taps_[y].phase * phases_ + taps_[x].phase) * filters + o);
        });
    }

    struct Tap {
        int read, phase;
    };

    const Convolution& p_;
    std::vector<int> offsets_;  // of the inputs that a tile reads, along either axis
    std::vector<Tap> taps_;
    int step_, side_;  // between neighbouring tiles, in the input and in the output
    int before_output_, phases_ = 1;
};

}  // namespace fastfill::ISA
