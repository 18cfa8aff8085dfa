// upfirdn with vectors along the channels, or along the rows of contiguous tensors.
#pragma once

#include <vector>

#include "threads.h"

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
        for (int x = left; x < p.out.w; x += W)
            for (int c = 0; c < p.out.c; c += L)
                upfirdn_patch<UP, DOWN, H, W>(p, taps, Lanes(p.out.c - c), int(task / bands),
                                              top + int(task % bands) * H, x, c);
    });
}

inline void upfirdn(const Upfirdn<float>& p) {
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

// Filters rows by phases: the outputs m * up + phase, for consecutive m, read consecutive elements of an input row
// once that row is padded and dealt into `down` strands.
class RowFilter {
public:
    explicit RowFilter(const Upfirdn<float>& p)
        : p_(p),
          taps_(taps_of(p.filter)),
          phases_(std::min(p.up_x, p.out.w)),
          outputs_(round_up(ceil_div(p.out.w, p.up_x), L)),
          first_(floor_div(-p.pad_x, p.up_x)),
          strand_(round_up(outputs_ + ceil_div(p.filter.w, p.up_x) / p.down_x + 2, L)),
          ring_(ceil_div(p.filter.h, p.up_y)) {
        for (int phase = 0; phase < int(phases_.size()); ++phase)
            for (int tx = 0; tx < p.filter.w; ++tx) {
                const int stuffed = phase * p.down_x + tx - p.pad_x, i = floor_div(stuffed, p.up_x) - first_;
                if (stuffed % p.up_x == 0) phases_[phase].push_back({tx, i64(i % p.down_x) * strand_ + i / p.down_x});
            }
    }

    i64 scratch() const { return ring_ * pitch() + i64(phases_.size()) * outputs_; }

    // Rows `begin` to `end` of one plane. `scratch` starts as zeros, and keeps them as the padding.
    void run(const float* plane, float* result, int begin, int end, float* scratch) const {
        float* sums = scratch + ring_ * pitch();
        for (int y = begin, dealt = 0; y < end; ++y) {
            const int top = y * p_.down_y - p_.pad_y, first = top > 0 ? ceil_div(top, p_.up_y) : 0;
            const int last = std::min(floor_div(top + p_.filter.h - 1, p_.up_y), p_.x.h - 1);
            for (dealt = std::max(dealt, first); dealt <= last; ++dealt)
                deal(plane + dealt * p_.x.sh, scratch + dealt % ring_ * pitch());
            float* row = result + y * p_.out.sh;
            const Window window{scratch, first % ring_, last + 1 - first, first * p_.up_y - top};
            if (p_.up_x == 1) {
                filter(window, phases_[0], row, p_.out.w);
                continue;
            }
            for (int i = 0; i < int(phases_.size()); ++i) filter(window, phases_[i], sums + i * outputs_, outputs_);
            weave(sums, row);
        }
    }

private:
    struct Term {
        int tap;
        i64 offset;
    };
    struct Window {
        const float* ring;
        int slot, rows, tap;
    };

    i64 pitch() const { return i64(strand_) * p_.down_x; }

    void deal(const float* row, float* strands) const {
        const int down = p_.down_x, end = int(std::min<i64>(p_.x.w, first_ + pitch()));
        int x = std::max(first_, 0);
        const auto one = [&] { strands[i64((x - first_) % down) * strand_ + (x - first_) / down] = row[x], ++x; };
        if (down == 1)
            for (; x < end; x += L) Lanes(end - x).store(strands + x - first_, Lanes(end - x).load(row + x));
        if (down == 2) {
            if (x < end && (x - first_) % 2) one();
            for (; x < end; x += 2 * L) {
                const Vec a = Lanes(end - x).load(row + x),
                          b = x + L < end ? Lanes(end - x - L).load(row + x + L) : Vec{};
                const Lanes lanes((end - x + 1) / 2);
                lanes.store(strands + (x - first_) / 2, shuffle<Unzip<0>>(a, b));
                lanes.store(strands + strand_ + (x - first_) / 2, shuffle<Unzip<1>>(a, b));
            }
        }
        while (x < end) one();
    }

    void filter(Window window, const std::vector<Term>& terms, float* out, int count) const {
        int m = 0;
        for (; m + 7 * L < count; m += 8 * L) filter<8>(window, terms, m, out, count);
        for (; m + 3 * L < count; m += 4 * L) filter<4>(window, terms, m, out, count);
        for (; m + L < count; m += 2 * L) filter<2>(window, terms, m, out, count);
        if (m < count) filter<1>(window, terms, m, out, count);
    }

    template <int N>
    FF_BODY void filter(Window window, const std::vector<Term>& terms, int m, float* out, int count) const {
        Vec sums[N] = {};
        for (int r = 0, slot = window.slot; r < window.rows; ++r, slot = slot + 1 < ring_ ? slot + 1 : 0) {
            const float* taps = &taps_[i64(window.tap + r * p_.up_y) * p_.filter.w];
            const float* row = window.ring + slot * pitch() + m;
            for (const Term& term : terms) {
                FF_UNROLL
                for (int i = 0; i < N; ++i) sums[i] += taps[term.tap] * load(row + term.offset + i * L);
            }
        }
        FF_UNROLL
        for (int i = 0; i < N; ++i) Lanes(count - m - i * L).store(out + m + i * L, sums[i]);
    }

    void weave(const float* sums, float* row) const {
        const int width = p_.out.w;
        if (p_.up_x != 2 || width == 1) {
            for (int x = 0; x < width; ++x) row[x] = sums[i64(x % p_.up_x) * outputs_ + x / p_.up_x];
            return;
        }
        for (int x = 0; x < width; x += 2 * L) {
            const Vec even = load(sums + x / 2), odd = load(sums + outputs_ + x / 2);
            Lanes(width - x).store(row + x, shuffle<Zip<0>>(even, odd));
            if (x + L < width) Lanes(width - x - L).store(row + x + L, shuffle<Zip<1>>(even, odd));
        }
    }

    const Upfirdn<float>& p_;
    std::vector<float> taps_;
    std::vector<std::vector<Term>> phases_;
    int outputs_;  // of one phase
    int first_;    // the input column at the start of the first strand
    int strand_;   // a strand's length
    int ring_;     // how many dealt rows are kept
};

inline void upfirdn_planes(const Upfirdn<float>& p) {
    constexpr int BAND = 128;
    const RowFilter filter(p);
    const int threads = threads_for(p.x.size() + p.out.size()), bands = ceil_div(p.out.h, BAND);
    const Scratch scratch(threads, filter.scratch());
    for (int rank = 0; rank < ranks(threads); ++rank) std::fill_n(scratch[rank], filter.scratch(), 0.f);
    for_each(i64(p.x.n) * p.x.c * bands, threads, [&](i64 task, int rank) {
        const int n = int(task / bands / p.x.c), c = int(task / bands % p.x.c), y = int(task % bands) * BAND;
        filter.run(p.x.at(n, 0, 0, c), p.out.at(n, 0, 0, c), y, std::min(y + BAND, p.out.h), scratch[rank]);
    });
}

}  // namespace fastfill::ISA
