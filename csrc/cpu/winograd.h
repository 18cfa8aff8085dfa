// 3x3 convolutions by Winograd's minimal filtering: stride 1, stride 2 and transposed stride 2.
// With a dilation d, an image is d x d interleaved ones, each convolved without dilation.
#pragma once

#include "tiles.h"
#include "writer.h"

namespace fastfill::ISA {

// Along one axis: outputs = out * ((tap * taps) ⊙ (in * inputs)).
template <int INPUTS, int POINTS, int OUTPUTS>
struct Scheme {
    static constexpr int IN = INPUTS, P = POINTS, OUT = OUTPUTS;
    float in[P][IN] = {}, tap[P][3] = {}, out[OUT][P] = {};
    int step = 0;      // between the inputs of neighbouring tiles
    int distinct = P;  // rows of `tap`; later ones repeat the last of these
};

// M outputs of a correlation with R taps, by evaluating polynomials at 0, ±1, ±2 and infinity.
template <int M, int R>
constexpr auto toom_cook() {
    constexpr int P = M + R - 1;
    constexpr double at[] = {0, 1, -1, 2, -2};
    Scheme<P, P, M> s;
    s.step = M;
    for (int p = 0; p < P; ++p) {
        // The polynomial that vanishes at every other finite point, and its value at this one.
        double polynomial[P] = {1}, value = 1, power = 1;
        for (int other = 0; other < P - 1; ++other) {
            if (other == p) continue;
            for (int i = P - 1; i >= 0; --i) polynomial[i] = (i ? polynomial[i - 1] : 0) - at[other] * polynomial[i];
            if (p < P - 1) value *= at[p] - at[other];
        }
        for (int i = 0; i < P; ++i) s.in[p][i] = float(polynomial[i]);
        for (int i = 0; p < P - 1 && i < std::max(M, R); power *= at[p], ++i) {
            if (i < R) s.tap[p][i] = float(power / value);
            if (i < M) s.out[i][p] = float(power);
        }
    }
    s.tap[P - 1][R - 1] = s.out[M - 1][P - 1] = 1;
    return s;
}

// With a stride of 2 the outer taps meet one phase as a two-tap filter, and the middle tap meets the other alone.
template <int M, bool UP>
constexpr auto by_phases() {
    constexpr auto outer = toom_cook<M, 2>();
    constexpr int IN_GAP = UP ? 1 : 2, OUT_GAP = UP ? 2 : 1;
    Scheme<M * IN_GAP + 1, 2 * M + 1, M * OUT_GAP> s;
    s.step = M * IN_GAP, s.distinct = M + 2;
    for (int p = 0; p <= M; ++p) {
        for (int i = 0; i <= M; ++i) s.in[p][i * IN_GAP] = outer.in[p][i];
        for (int i = 0; i < M; ++i) s.out[i * OUT_GAP][p] = outer.out[i][p];
        s.tap[p][0] = outer.tap[p][UP], s.tap[p][2] = outer.tap[p][!UP];
    }
    for (int i = 0; i < M; ++i)
        s.in[M + 1 + i][i * IN_GAP + 1] = s.tap[M + 1 + i][1] = s.out[i * OUT_GAP + UP][M + 1 + i] = 1;
    return s;
}

// Larger tiles save multiplications, but their transforms and weights overflow the cache and give the gain back.
inline constexpr auto LARGE = toom_cook<4, 3>();
inline constexpr auto SMALL = toom_cook<2, 3>();
inline constexpr auto LARGE_DOWN = by_phases<3, false>();
inline constexpr auto SMALL_DOWN = by_phases<2, false>();
inline constexpr auto LARGE_UP = by_phases<3, true>();
inline constexpr auto SMALL_UP = by_phases<2, true>();

// y = matrix * x, or its transpose. Unrolled over a constant matrix, the zeros and ones cost nothing.
template <bool TRANSPOSE, int A, int B, int TO, int FROM>
FF_BODY void apply(const float (&matrix)[A][B], const Vec (&x)[FROM], Vec (&y)[TO]) {
    FF_UNROLL
    for (int i = 0; i < TO; ++i) {
        bool first = true;
        FF_UNROLL
        for (int j = FROM - 1; j >= 0; --j) {
            const float factor = TRANSPOSE ? matrix[j][i] : matrix[i][j];
            if (factor == 0) continue;
            y[i] = first ? x[j] * factor : y[i] + x[j] * factor;
            first = false;
        }
    }
}

// The same along both axes, from read(y, x) to write(y, row).
template <bool TRANSPOSE, bool UNROLL_WRITES, int A, int B, class Read, class Write>
FF_BODY void apply_twice(const float (&matrix)[A][B], Read&& read, Write&& write) {
    constexpr int FROM = TRANSPOSE ? A : B, TO = TRANSPOSE ? B : A;
    Vec half[TO][FROM];
    FF_UNROLL
    for (int x = 0; x < FROM; ++x) {
        Vec column[FROM], result[TO];
        FF_UNROLL
        for (int y = 0; y < FROM; ++y) column[y] = read(y, x);
        apply<TRANSPOSE>(matrix, column, result);
        FF_UNROLL
        for (int y = 0; y < TO; ++y) half[y][x] = result[y];
    }
    const auto finish = [&](int y) FF_INLINE {
        Vec row[TO];
        apply<TRANSPOSE>(matrix, half[y], row);
        write(y, row);
    };
    if constexpr (UNROLL_WRITES) {
        FF_UNROLL
        for (int y = 0; y < TO; ++y) finish(y);
    } else {
#pragma GCC unroll 1
        for (int y = 0; y < TO; ++y) finish(y);
    }
}

template <const auto& S>
class Winograd : public Tiling {
    static constexpr int IN = S.IN, P = S.P, OUT = S.OUT, DISTINCT = S.distinct;
    static constexpr bool UPWARD = OUT > S.step;

public:
    using Packer = Winograd;

    explicit Winograd(const Convolution& p) : p_(p) {
        const Geometry& g = p.geometry;
        const int d = g.dilation, padding = g.padding / d;
        before_input_ = UPWARD ? 1 : g.transposed ? 2 - padding : padding;
        before_output_ = UPWARD ? g.padding : 0;
        flip_ = g.transposed && !UPWARD;
        images = p.x.n * d * d;
        rows = ceil_div(p.out.h + before_output_, OUT * d), columns = ceil_div(p.out.w + before_output_, OUT * d);
        points = P * P, matrices = DISTINCT * DISTINCT, depth = p.x.c, width = p.out.c;
    }

    const Convolution& problem() const { return p_; }

    static int matrix_of(int point) {
        return std::min(point / P, DISTINCT - 1) * DISTINCT + std::min(point % P, DISTINCT - 1);
    }

    i64 gather_scratch() const { return 0; }

    void gather(Run run, Slots to, float*) const {
        transform<false>(S.in, part(p_.x, run), part(p_.styles, run), whole(run), S.step, before_input_, to);
    }

    // The adjoint of `scatter`, on the output's gradient.
    void gather_gradient(Run run, Slots to) const {
        transform<true>(S.out, part(p_.out, run), part(p_.epilogue.scale, run), whole(run), OUT, before_output_, to);
    }

    void scatter(Run run, Slots from) const {
        const Floats out = part(p_.out, run);
        Epilogue<float> epilogue = p_.epilogue;
        for (Floats* map : {&epilogue.noise, &epilogue.map, &epilogue.add, &epilogue.skip}) *map = part(*map, run);
        run = whole(run);
        const int top = run.row * OUT - before_output_;
        for (int t = 0; t < run.count; ++t) {
            const int left = (run.column + t) * OUT - before_output_;
            for (int c = 0; c < out.c; c += L) {
                const Writer write(out, epilogue, run.n, c);
                const float* source = from.at(t, 0, c);
                apply_twice<false, false>(
                    S.out, [&](int y, int x) FF_INLINE { return load(source + (y * P + x) * from.point); },
                    [&](int y, Vec(&row)[OUT]) FF_INLINE { write(row, top + y, left); });
            }
        }
    }

    void look_at_input(Run run, Lookahead& ahead) const {
        if (p_.geometry.dilation > 1) return;
        for (const Floats* image : {&p_.x, &p_.styles})
            ahead.add(*image, run.n, run.row * S.step - before_input_, run.column * S.step - before_input_, IN,
                      (run.count - 1) * S.step + IN);
    }

    void look_at_output(Run run, Lookahead& ahead) const {
        if (p_.geometry.dilation > 1) return;
        ISA::look_at_output(p_.out, p_.epilogue, ahead, run.n, run.row * OUT - before_output_,
                            run.column * OUT - before_output_, OUT, run.count * OUT);
    }

    void pack(float* packed) const {
        const i64 stride = weights_per_matrix();
        for_each_filter([&](int o, int k, int count) {
            alignas(Vec) float taps[3][3][L] = {};
            for (int i = 0; i < count; ++i)
                for_each_tap(o + i, k, [&](int y, int x, float& weight) FF_INLINE { taps[y][x][i] = weight; });
            float* target = packed + packed_at(k, o);
            apply_twice<false, true>(
                S.tap, [&](int y, int x) FF_INLINE { return load(taps[y][x]) * p_.weight_gain; },
                [&](int y, const Vec(&row)[P]) FF_INLINE {
                    if (y >= DISTINCT) return;
                    FF_UNROLL
                    for (int x = 0; x < DISTINCT; ++x) store(target + (y * DISTINCT + x) * stride, row[x]);
                });
        });
    }

    // The adjoint of `pack`. The "tiles" of `sums` are input channels.
    void unpack(Slots sums) const {
        for_each_filter([&](int o, int k, int count) {
            alignas(Vec) float taps[3][3][L];
            apply_twice<true, true>(
                S.tap, [&](int y, int x) FF_INLINE { return load(sums.at(k, y * P + x, o)); },
                [&](int y, const Vec(&row)[3]) FF_INLINE {
                    for (int x = 0; x < 3; ++x) store(taps[y][x], row[x] * p_.weight_gain);
                });
            for (int i = 0; i < count; ++i)
                for_each_tap(o + i, k, [&](int y, int x, float& weight) FF_INLINE { weight = taps[y][x][i]; });
        });
    }

private:
    // The interleaved part of `v` that a run lies in.
    FF_BODY Floats part(Floats v, Run run) const {
        const int d = p_.geometry.dilation;
        if (d == 1 || !v) return v;
        const int y = run.n / d % d, x = run.n % d;
        v.data = v.at(0, y, x), v.h = (v.h - y + d - 1) / d, v.w = (v.w - x + d - 1) / d, v.sh *= d, v.sw *= d;
        return v;
    }

    // The same run, numbered by the image that its part belongs to.
    FF_BODY Run whole(Run run) const {
        if (const int d = p_.geometry.dilation; d > 1) run.n /= d * d;
        return run;
    }

    // Calls work(o, k, count) for each input channel and each vector of `count` output channels.
    template <class Work>
    void for_each_filter(Work&& work) const {
        for_each(panels(), threads_for(weights()), [&](i64 panel, int) {
            const int first = first_column(int(panel)), end = first + panel_width(int(panel));
            for (int k = 0; k < depth; ++k)
                for (int o = first; o < end; o += L) work(o, k, std::min(L, width - o));
        });
    }

    template <class Work>
    FF_BODY void for_each_tap(int o, int k, Work&& work) const {
        const Floats& w = p_.weight;
        float* first = flip_ ? w.at(o, 2, 2, k) : w.at(o, 0, 0, k);
        const i64 down = flip_ ? -w.sh : w.sh, across = flip_ ? -w.sw : w.sw;
        FF_UNROLL
        for (int i = 0; i < 9; ++i) work(i / 3, i % 3, first[i / 3 * down + i % 3 * across]);
    }

    // Takes the tiles of scale * image, which start `step` apart and `before` early, to the points.
    template <bool TRANSPOSE, class Matrix>
    FF_BODY static void transform(const Matrix& matrix, Floats image, Floats scale, Run run, int step, int before,
                                  Slots to) {
        constexpr int SIDE = TRANSPOSE ? OUT : IN;
        const bool spatial = scale.sh || scale.sw;
        const int top = run.row * step - before;
        for (int t = 0; t < run.count; ++t) {
            const int left = (run.column + t) * step - before;
            const bool whole = top >= 0 && left >= 0 && top + SIDE <= image.h && left + SIDE <= image.w;
            for (int c = 0; c < image.c; c += L) {
                const Lanes lanes(image.c - c);
                const float* source = image.at(run.n, top, left, c);
                i64 down = image.sh, across = image.sw;
                alignas(Vec) float staged[SIDE][SIDE][L];
                if (whole && spatial) {
                    const float* factors = scale.at(run.n, top, left, c);
                    for (int y = 0; y < SIDE; ++y, source += down, factors += scale.sh) {
                        FF_UNROLL
                        for (int x = 0; x < SIDE; ++x)
                            store(staged[y][x], lanes.load(source + x * across) * lanes.load(factors + x * scale.sw));
                    }
                } else if (!whole) {
#pragma GCC unroll 1
                    for (int y = 0; y < SIDE; ++y)
                        for (int x = 0; x < SIDE; ++x) {
                            Vec v{};
                            if (inside(top + y, image.h) && inside(left + x, image.w)) {
                                v = lanes.load(source + y * down + x * across);
                                if (spatial) v *= lanes.load(scale.at(run.n, top + y, left + x, c));
                            }
                            store(staged[y][x], v);
                        }
                }
                if (spatial || !whole) source = staged[0][0], down = SIDE * L, across = L;
                const Vec factor = scale && !spatial ? lanes.load(scale.at(run.n, 0, 0, c)) : splat(1);
                float* target = to.at(t, 0, c);
                // Stores that miss L1 wait for each other, so the lines of the next vector are fetched beforehand.
                const i64 next = (c + L < image.c ? to.at(t, 0, c + L) : to.at(t + 1, 0, 0)) - target;
                apply_twice<TRANSPOSE, true>(
                    matrix, [&](int y, int x) FF_INLINE { return lanes.load(source + y * down + x * across) * factor; },
                    [&](int, const Vec(&row)[P]) FF_INLINE {
                        FF_UNROLL
                        for (int x = 0; x < P; ++x, target += to.point)
                            store(target, row[x]), __builtin_prefetch(target + next, 1);
                    });
            }
        }
    }

    const Convolution& p_;
    int before_input_, before_output_;
    bool flip_;
};

}  // namespace fastfill::ISA
