// upfirdn with vectors along the rows, for contiguous tensors.
#pragma once

#include <cmath>
#include <vector>

#include "upfirdn.h"

namespace fastfill::ISA {

// A filter as a sum of products of a column and a row: one product if it is separable, and else one for each row.
struct Factors {
    int top;  // the tap at which `down` starts
    std::vector<float> down, across;

    static std::vector<Factors> of(const Filter& f) {
        const std::vector<float> taps = taps_of(f);
        const auto row = [&](i64 y) { return std::vector<float>(&taps[y * f.w], &taps[y * f.w] + f.w); };
        const auto peak = std::max_element(taps.begin(), taps.end(), [](float a, float b) { return a * a < b * b; });
        Factors whole{0, {}, row((peak - taps.begin()) / f.w)};
        bool separable = true;
        for (int y = 0; y < f.h; ++y) {
            whole.down.push_back(taps[y * f.w + (peak - taps.begin()) % f.w] / *peak);
            for (int x = 0; x < f.w; ++x)
                separable &= std::abs(whole.down[y] * whole.across[x] - taps[y * f.w + x]) <= 4e-7f * std::abs(*peak);
        }
        if (separable) return {whole};
        std::vector<Factors> rows;
        for (int y = 0; y < f.h; ++y) rows.push_back({y, {1}, row(y)});
        return rows;
    }
};

// Each output row is filtered down the columns into a padded row, which is dealt into `down_x` strands. The outputs
// m * up_x + phase, for consecutive m, then read consecutive elements of the strands.
class RowFilter {
public:
    explicit RowFilter(const Upfirdn<float>& p)
        : p_(p),
          factors_(Factors::of(p.filter)),
          phases_(std::min(p.up_x, p.out.w)),
          outputs_(round_up(ceil_div(p.out.w, p.up_x), RUN * L)),
          first_(floor_div(floor_div(-p.pad_x, p.up_x), 2 * L) * 2 * L),
          strand_(round_up(outputs_ + (ceil_div(p.filter.w, p.up_x) + 2 * L) / p.down_x + 2 * L, L)) {
        for (int phase = 0; phase < int(phases_.size()); ++phase)
            for (int i = 0; i < int(factors_.size()); ++i)
                for (int tx = 0; tx < p.filter.w; ++tx) {
                    const int stuffed = phase * p.down_x + tx - p.pad_x, x = floor_div(stuffed, p.up_x) - first_;
                    if (stuffed % p.up_x == 0)
                        phases_[phase].push_back({factors_[i].across[tx], i * pitch() + place(x)});
                }
    }

    i64 scratch() const { return i64(factors_.size()) * pitch(); }

    // One row of one plane. `strands` starts as zeros, and keeps them as the padding.
    void run(const float* plane, float* row, int y, float* strands) const {
        for (int i = 0; i < int(factors_.size()); ++i) deal(plane, y, factors_[i], strands + i * pitch());
        const int width = p_.out.w, up = p_.up_x;
        const auto put = [&](int x, Vec v) FF_INLINE {
            if (x < width) Lanes(width - x).store(row + x, v);
        };
        for (int m = 0; i64(m) * up < width; m += RUN * L) {
            Vec even[RUN], odd[RUN];
            if (up == 1) {
                across(0, strands + m, even);
                FF_UNROLL
                for (int i = 0; i < RUN; ++i) put(m + i * L, even[i]);
            } else if (up == 2 && width > 1) {
                across(0, strands + m, even), across(1, strands + m, odd);
                FF_UNROLL
                for (int i = 0; i < RUN; ++i) {
                    put(2 * (m + i * L), shuffle<Zip<0>>(even[i], odd[i]));
                    put(2 * (m + i * L) + L, shuffle<Zip<1>>(even[i], odd[i]));
                }
            } else {
                for (int phase = 0; phase < int(phases_.size()); ++phase) {
                    Vec sums[RUN];
                    across(phase, strands + m, sums);
                    for (i64 i = 0, x = i64(m) * up + phase; i < RUN * L && x < width; ++i, x += up)
                        row[x] = sums[i / L][i % L];
                }
            }
        }
    }

private:
    static constexpr int RUN = 4;  // vectors whose sums advance together

    struct Term {
        float tap;
        i64 offset;
    };

    i64 pitch() const { return i64(strand_) * p_.down_x; }
    i64 place(int x) const { return i64(x % p_.down_x) * strand_ + x / p_.down_x; }

    FF_BODY void across(int phase, const float* strands, Vec (&sums)[RUN]) const {
        FF_UNROLL
        for (Vec& sum : sums) sum = Vec{};
        for (const Term term : phases_[phase]) {
            FF_UNROLL
            for (int i = 0; i < RUN; ++i) sums[i] += term.tap * load(strands + term.offset + i * L);
        }
    }

    FF_BODY void deal(const float* plane, int y, const Factors& factors, float* strands) const {
        const int top = y * p_.down_y - p_.pad_y + factors.top, up = p_.up_y, down = p_.down_x;
        const int first = top > 0 ? ceil_div(top, up) : 0;
        const int rows = std::min(floor_div(top + int(factors.down.size()) - 1, up) + 1, p_.x.h) - first;
        const int end = int(std::min<i64>(p_.x.w, first_ + pitch()));
        const i64 stride = p_.x.sh;
        const float *const source = plane + first * stride, *const taps = factors.down.data() + first * up - top;
        const float* const later = source + (rows + 1) * stride;
        const int origin = first_, strand = strand_;
        const auto put = [&](int x, Vec a, Vec b) FF_INLINE {
            __builtin_prefetch(later + x), __builtin_prefetch(later + x + L);
            const unsigned at = x - origin;
            if (down == 1) {
                store(strands + at, a);
                if (x + L < end) store(strands + at + L, b);
            } else if (down == 2) {
                store(strands + at / 2, shuffle<Unzip<0>>(a, b));
                store(strands + at / 2 + strand, shuffle<Unzip<1>>(a, b));
            } else {
                const Vec both[2] = {a, b};
                for (int i = 0; i < std::min(2 * L, end - x); ++i) strands[place(at + i)] = both[i / L][i % L];
            }
        };
        int x = std::max(origin, 0);
        if (rows == 4) {  // the usual filter, with its taps in registers
            const Vec four[] = {splat(taps[0]), splat(taps[up]), splat(taps[2 * up]), splat(taps[3 * up])};
            const auto column = [&](const float* p) FF_INLINE {
                const Vec v[] = {load(p), load(p + stride), load(p + 2 * stride), load(p + 3 * stride)};
                return filter_four(four, v);
            };
            for (; x + 2 * L <= end; x += 2 * L) put(x, column(source + x), column(source + x + L));
        }
        for (; x < end; x += 2 * L) {
            const Lanes left(end - x), right(std::max(end - x - L, 1));
            const int second = x + L < end ? L : 0;
            Vec a{}, b{};
            const float *row = source + x, *tap = taps;
            for (int r = 0; r < rows; ++r, row += stride, tap += up)
                a += *tap * left.load(row), b += *tap * right.load(row + second);
            put(x, a, second ? b : Vec{});
        }
    }

    const Upfirdn<float>& p_;
    std::vector<Factors> factors_;
    std::vector<std::vector<Term>> phases_;
    int outputs_;  // of one phase
    int first_;    // the input column at the start of the first strand; aligned, as the stores into strands then are
    int strand_;   // a strand's length
};

inline void upfirdn_planes(const Upfirdn<float>& p) {
    constexpr int BAND = 64;
    const RowFilter filter(p);
    const int threads = threads_for(p.x.size() + p.out.size()), bands = ceil_div(p.out.h, BAND);
    const Scratch scratch(threads, filter.scratch());
    for (int rank = 0; rank < ranks(threads); ++rank) std::fill_n(scratch[rank], filter.scratch(), 0.f);
    for_each(i64(p.x.n) * p.x.c * bands, threads, [&](i64 task, int rank) {
        const int n = int(task / bands / p.x.c), c = int(task / bands % p.x.c), first = int(task % bands) * BAND;
        for (int y = first; y < std::min(first + BAND, p.out.h); ++y) {
            float* row = p.out.at(n, y, 0, c);
            for (int x = 0; x < p.out.w; x += 16) __builtin_prefetch(row + 2 * p.out.sh + x, 1);
            filter.run(p.x.at(n, 0, 0, c), row, y, scratch[rank]);
        }
    });
}

}  // namespace fastfill::ISA
