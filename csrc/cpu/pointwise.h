// The epilogue by itself, its gradient, the gate, the fully connected layer, and the sums that modulation needs.
#pragma once

#include <cmath>

#include "threads.h"
#include "writer.h"

namespace fastfill::ISA {

inline void pointwise(Floats x, Floats out, const Epilogue<float>& epilogue) {
    constexpr int RUN = 8;  // pixels that share one set-up of the epilogue
    const bool streams = suits_streaming(out);
    for_each_row(x, [=, e = epilogue](int n, int y) {
        if (streams) {  // in the order of memory, so that each cache line is written at once
            for (int i = 0; i < x.w; ++i)
                for (int c = 0; c < x.c; c += L)
                    stream(out.at(n, y, i, c), Tail<float, Lanes>(e, Lanes(L), n, c)(load(x.at(n, y, i, c)), y, i));
            return;
        }
        for (int first = 0; first < x.w; first += RUN)
            for (int c = 0; c < x.c; c += L) {
                const Lanes lanes(x.c - c);
                const Tail<float, Lanes> tail(e, lanes, n, c);
                for (int i = first; i < std::min(first + RUN, x.w); ++i)
                    lanes.store(out.at(n, y, i, c), tail(lanes.load(x.at(n, y, i, c)), y, i));
            }
    });
}

inline void gate(Floats x, bool elu, Floats out) {
    for_each_row(x, [=](int n, int y) {
        for (int i = 0; i < x.w; ++i)
            for (int c = 0; c < out.c; c += L) {
                const Lanes lanes(out.c - c);
                const Vec a = lanes.load(x.at(n, y, i, c)), b = lanes.load(x.at(n, y, i, out.c + c));
                const Vec active = a <= 0 ? (elu ? exponential(a) - 1 : Vec{}) : a;
                lanes.store(out.at(n, y, i, c), active / (1 + exponential(-b)));
            }
    });
}

// Calls add(n, y, sums) for each row of `like`, where sums[i] gathers a value per channel for results[i].
// Bands of rows are summed apart and then in order, so the result is accurate and the same for any thread count.
template <int COUNT, class Add>
void sum_over_pixels(Floats like, const std::array<Floats, COUNT>& results, Add&& add) {
    const int rows = std::max(1024 / like.w, 1), bands = ceil_div(like.h, rows), width = round_up(like.c, 16);
    const Buffer partial = allocate(i64(like.n) * bands * COUNT * width);
    for_each(i64(like.n) * bands, threads_for(like.size()), [&](i64 task, int) {
        std::array<float*, COUNT> sums;
        for (int i = 0; i < COUNT; ++i) sums[i] = partial.get() + (task * COUNT + i) * width;
        std::fill_n(sums[0], COUNT * width, 0.f);
        const int first = int(task % bands) * rows;
        for (int y = first; y < std::min(first + rows, like.h); ++y) add(int(task / bands), y, sums);
    });
    for (int i = 0; i < COUNT; ++i)
        for (int n = 0; results[i] && n < like.n; ++n)
            for (int c = 0; c < like.c; c += L) {
                Vec sum{};
                for (int band = 0; band < bands; ++band)
                    sum += load(&partial[((i64(n) * bands + band) * COUNT + i) * width + c]);
                Lanes(like.c - c).store(results[i].at(n, 0, 0, c), sum);
            }
}

inline void pixel_dot(Floats a, Floats b, Floats out) {
    sum_over_pixels<1>(a, {out}, [=](int n, int y, std::array<float*, 1> sums) {
        constexpr int RUN = 8;  // pixels whose sum stays in a register
        for (int first = 0; first < a.w; first += RUN)
            for (int c = 0; c < a.c; c += L) {
                const Lanes lanes(a.c - c);
                const float *left = a.at(n, y, first, c), *right = b.at(n, y, first, c);
                Vec sum{};
                for (int i = 0; i < std::min(RUN, a.w - first); ++i)
                    sum += lanes.load(left + i * a.sw) * lanes.load(right + i * b.sw);
                store(sums[0] + c, load(sums[0] + c) + sum);
            }
    });
}

inline void epilogue_grad(const EpilogueGrad& p) {
    sum_over_pixels<2>(p.g, {p.over_pixels, p.weighted}, [&](int n, int y, std::array<float*, 2> sums) {
        const Epilogue<float>& e = p.epilogue;
        const Vec above = splat(e.gain), below = splat(e.gain * e.slope), clamp = splat(e.clamp);
        const Vec undo_above = 1 / above, undo_below = e.slope ? 1 / below : Vec{};
        const int channels = p.g.c;
        for (int x = 0; x < p.g.w; ++x) {
            const float *dy = p.dy.at(n, y, x), *output = p.y.at(n, y, x), *add = e.add ? e.add.at(n, y, x) : nullptr;
            float* result = p.g.at(n, y, x);
            const Vec noise = e.noise ? splat(*e.noise.at(n, y, x)) : Vec{};
            Vec across{};
            for (int c = 0; c < channels; c += L) {
                const Lanes lanes(channels - c);
                const Vec v = lanes.load(output + c);
                const Vec g = Lanes::larger(v, -v) >= clamp ? Vec{} : lanes.load(dy + c) * (v > 0 ? above : below);
                lanes.store(result + c, g);
                if (!p.weighted) continue;
                const Vec inner = v * (v > 0 ? undo_above : undo_below) - noise - (add ? lanes.load(add + c) : Vec{});
                store(sums[0] + c, load(sums[0] + c) + g);
                store(sums[1] + c, load(sums[1] + c) + g * inner);
                across += g;
            }
            if (p.weighted) *p.over_channels.at(n, y, x) = total(across);
        }
    });
}

// The sum of term(i, lanes) over the vectors of a row.
template <class Term>
FF_BODY float row_sum(i64 length, Term&& term) {
    Vec sums[4] = {};
    i64 i = 0;
    for (; i + 4 * L <= length; i += 4 * L) {
        FF_UNROLL
        for (int j = 0; j < 4; ++j) sums[j] += term(i + j * L, Lanes(L));
    }
    for (; i < length; i += L) sums[0] += term(i, Lanes(length - i));
    return total(sums[0] + sums[1] + sums[2] + sums[3]);
}

inline void linear(Floats x, Floats weight, float weight_gain, Floats bias, float bias_gain,
                   const Epilogue<float>& epilogue, Floats out) {
    for_each(ceil_div(out.w, L), threads_for(weight.size() * x.h), [&](i64 vector, int) {
        const int first = int(vector) * L;
        const Lanes outputs(out.w - first);
        for (int n = 0; n < x.h; ++n) {
            float sums[L] = {};
            for (int o = first; o < std::min(first + L, out.w); ++o) {
                const float *row = weight.at(0, o, 0), *code = x.at(0, n, 0);
                sums[o - first] = row_sum(
                    x.w, [=](i64 i, Lanes lanes) FF_INLINE { return lanes.load(row + i) * lanes.load(code + i); });
            }
            const Vec v = load(sums) * weight_gain + outputs.load(bias.data + first) * bias_gain;
            outputs.store(out.at(0, n, first), Tail<float, Lanes>(epilogue, outputs, 0, 0)(v, 0, 0));
        }
    });
}

inline void demodulation(Floats weight, Floats power, float weight_gain, Floats out) {
    // With each power repeated for every tap, a filter's variance is one dot product.
    const i64 taps = i64(weight.h) * weight.w, length = taps * weight.c;
    const Buffer repeated = allocate(power.n * length);
    for (int n = 0; n < power.n; ++n)
        for (int c = 0; c < weight.c; ++c) std::fill_n(&repeated[n * length + c * taps], taps, *power.at(n, 0, 0, c));
    for_each(weight.n, threads_for(weight.size() * power.n), [&](i64 o, int) {
        const float* filter = weight.data + o * length;
        for (int n = 0; n < power.n; ++n) {
            const float* powers = &repeated[n * length];
            const float sum = row_sum(length, [=](i64 i, Lanes lanes) FF_INLINE {
                const Vec w = lanes.load(filter + i);
                return w * w * lanes.load(powers + i);
            });
            *out.at(n, 0, 0, int(o)) = 1 / std::sqrt(sum * weight_gain * weight_gain + 1e-8f);
        }
    });
}

}  // namespace fastfill::ISA
