// The real 2-D Fourier transform. A lane is a channel, so the butterflies need no shuffles.
#pragma once

#include <cmath>
#include <complex>
#include <vector>

#include "threads.h"

namespace fastfill::ISA {

struct Complex {
    Vec re, im;

    // GCC's own copy for AVX2 goes through the stack in halves, and the whole vector's load then stalls.
    FF_BODY Complex(Vec real = Vec{}, Vec imaginary = Vec{}) : re(real), im(imaginary) {}
    FF_BODY Complex(const Complex& z) : re(z.re), im(z.im) {}
    FF_BODY Complex& operator=(const Complex& z) { return re = z.re, im = z.im, *this; }

    FF_BODY Complex operator+(Complex b) const { return {re + b.re, im + b.im}; }
    FF_BODY Complex operator-(Complex b) const { return {re - b.re, im - b.im}; }
    FF_BODY Complex operator*(float s) const { return {re * s, im * s}; }
    FF_BODY Complex over_i() const { return {im, -re}; }
    FF_BODY Complex operator*(std::complex<float> w) const {
        return {re * w.real() - im * w.imag(), re * w.imag() + im * w.real()};
    }
};

// A transform of any length, in place, so that a long line stays in L1. With real and imaginary parts swapped before
// and after, it is the inverse.
class Fourier {
public:
    explicit Fourier(int length) : length_(length), places_{0} {
        for (int i = 0; i < length; ++i)
            roots_.push_back(2 * i > length ? std::conj(roots_[length - i])
                                            : std::complex<float>(std::polar(1.0, -2 * M_PI * i / length)));
        for (int left = length; left > 1;) {
            int radix = left % 4 ? 2 : 4;
            while (left % radix) ++radix;
            radices_.push_back(radix), left /= radix;
            for (std::size_t known = places_.size(), i = known; i < known * radix; ++i)
                places_.push_back(places_[i - known] + left);
        }
    }

    // Where frequency k ends up.
    FF_BODY int place(int k) const { return places_[k]; }

    // `x` has room for twice the length.
    void operator()(Complex* x) const {
        int span = length_;
        for (const int radix : radices_) {
            const int gap = span / radix, twiddle = length_ / span;
            for (int p = 0; p < gap; ++p)
                if (radix == 4)
                    p ? fours<true>(x + p, gap, p * twiddle) : fours<false>(x, gap, 0);
                else
                    for (int q = p; q < length_; q += span) butterfly(x + q, x + length_, radix, gap, p * twiddle);
            span = gap;
        }
    }

private:
    template <bool TURNED>
    FF_BODY void fours(Complex* x, int gap, int twiddle) const {
        const auto w1 = roots_[twiddle], w2 = roots_[2 * twiddle], w3 = roots_[3 * twiddle];
        for (const Complex* end = x + length_; x < end; x += 4 * gap) {
            const Complex a = x[0] + x[2 * gap], b = x[0] - x[2 * gap];
            const Complex c = x[gap] + x[3 * gap], d = (x[gap] - x[3 * gap]).over_i();
            x[0] = a + c;
            x[gap] = TURNED ? (b + d) * w1 : b + d;
            x[2 * gap] = TURNED ? (a - c) * w2 : a - c;
            x[3 * gap] = TURNED ? (b - d) * w3 : b - d;
        }
    }

    // Of two or of an odd radix, whose inputs and outputs come in mirrored pairs.
    FF_BODY void butterfly(Complex* x, Complex* pairs, int radix, int gap, int twiddle) const {
        const Complex first = x[0];
        if (radix == 2) return void((x[0] = first + x[gap], x[gap] = (first - x[gap]) * roots_[twiddle]));
        Complex sum = first;
        for (int j = 1; 2 * j < radix; ++j) {
            const Complex a = x[j * gap], b = x[(radix - j) * gap];
            pairs[j] = a + b, pairs[radix - j] = a - b, sum = sum + pairs[j];
        }
        x[0] = sum;
        for (int k = 1, step = length_ / radix; 2 * k < radix; ++k) {
            Complex even = first, odd{};
            for (int j = 1, root = 0; 2 * j < radix; ++j) {
                root += root + k * step < length_ ? k * step : k * step - length_;
                even = even + pairs[j] * roots_[root].real(), odd = odd - pairs[radix - j] * roots_[root].imag();
            }
            x[k * gap] = (even + odd.over_i()) * roots_[k * twiddle];
            x[(radix - k) * gap] = (even - odd.over_i()) * roots_[(radix - k) * twiddle];
        }
    }

    int length_;
    std::vector<std::complex<float>> roots_;
    std::vector<int> radices_, places_;
};

// Up to a vector of channels of one line or, if they fill only half of it, of TWO.
template <bool TWO>
struct Lines {
    int n, c, first, second;
    Lanes lanes;

    struct LowerHalves {
        static constexpr int from(int i) { return i < L / 2 ? i : i + L / 2; }
    };

    // Puts together the lines' values of get(line).
    template <class Get>
    FF_BODY Vec each(Get&& get) const {
        return TWO ? shuffle<LowerHalves>(get(first), get(second)) : get(first);
    }

    // At at(line).
    template <class At>
    FF_BODY Vec load(At&& at) const {
        return each([&](int line) FF_INLINE { return TWO ? lanes.load_low(at(line) + c) : lanes.load(at(line) + c); });
    }

    template <class At>
    FF_BODY void store(At&& at, Vec v) const {
        if (!TWO) return lanes.store(at(first) + c, v);
        lanes.store_low(at(first) + c, v), lanes.store_low(at(second) + c, shuffle<Rotate<L / 2>>(v, v));
    }
};

// Calls work(lines, buffer) for `count` transforms of `length` in each image and channel.
template <class Work>
void for_each_line(Floats image, int count, int length, Work&& work) {
    const int threads = threads_for(4 * image.size()), pairs = ceil_div(count, 2);
    const Scratch scratch(threads, i64(4) * L * length);
    for_each(i64(image.n) * pairs, threads, [&](i64 task, int rank) {
        const int n = int(task / pairs), first = int(task % pairs) * 2, second = std::min(first + 1, count - 1);
        Complex* buffer = reinterpret_cast<Complex*>(scratch[rank]);
        for (int c = 0; c < image.c; c += L)
            if (const Lanes lanes(image.c - c); image.c - c <= L / 2)
                work(Lines<true>{n, c, first, second, lanes}, buffer);
            else
                for (int line = first; line <= second; ++line) work(Lines<false>{n, c, line, line, lanes}, buffer);
    });
}

// Transforms the columns of the half spectrum of `image`, and weighs them. The inverse drops the imaginary parts that
// real rows cannot have.
inline void transform_columns(Floats image, Floats from, Floats to, float interior, bool inverse) {
    const Fourier fourier(image.h);
    const int re = inverse ? image.c : 0, im = image.c - re;
    const float norm = 1 / std::sqrt(float(image.h) * image.w);
    for_each_line(image, from.w, image.h, [=, &fourier](auto lines, Complex* z) {
        const auto gains = [&](float edge) {
            return lines.each([&](int x) { return splat((x == 0 || 2 * x == image.w ? edge : interior) * norm); });
        };
        const Vec re_gain = gains(!inverse), im_gain = gains(1);
        const auto at = [&](const Floats& v, int y, int part) FF_INLINE {
            return [row = v.at(lines.n, y, 0) + part, step = v.sw](int x) FF_INLINE { return row + x * step; };
        };
        for (int y = 0; y < image.h; ++y) {
            z[y] = {lines.load(at(from, y, re)), lines.load(at(from, y, im))};
            __builtin_prefetch(at(from, y, lines.c)(lines.first + 2), 0, 2);
            __builtin_prefetch(at(from, y, lines.c + image.c)(lines.second + 2), 0, 2);
        }
        fourier(z);
        for (int y = 0; y < image.h; ++y) {
            const Complex result = z[fourier.place(y)];
            lines.store(at(to, y, re), result.re * re_gain), lines.store(at(to, y, im), result.im * im_gain);
        }
    });
}

// In both directions, two real rows travel as the two parts of one complex row. An odd last row is its own partner.
FF_BODY auto in_row(const Floats& v, int n, int partner, int x, int part = 0) {
    return [column = v.at(n, 0, x) + part, step = v.sh, last = v.h - 1, partner](int pair)
               FF_INLINE { return column + std::min(2 * pair + partner, last) * step; };
}

inline void analyse(Floats image, float interior, Floats spectrum) {
    const Fourier fourier(image.w);
    for_each_line(image, ceil_div(image.h, 2), image.w, [=, &fourier](auto lines, Complex* z) {
        const int n = lines.n;
        for (int x = 0; x < image.w; ++x)
            z[x] = {lines.load(in_row(image, n, 0, x)), lines.load(in_row(image, n, 1, x))};
        fourier(z);
        for (int x = 0; x < spectrum.w; ++x) {
            const Complex own = z[fourier.place(x)], mirror = z[fourier.place(x ? image.w - x : 0)];
            const Complex sum = (own + mirror) * 0.5f, gap = (own - mirror) * 0.5f;
            lines.store(in_row(spectrum, n, 0, x), sum.re), lines.store(in_row(spectrum, n, 0, x, image.c), gap.im);
            lines.store(in_row(spectrum, n, 1, x), sum.im), lines.store(in_row(spectrum, n, 1, x, image.c), -gap.re);
        }
    });
    transform_columns(image, spectrum, spectrum, interior, false);
}

inline void synthesise(Floats spectrum, float interior, Floats image) {
    const Buffer memory = allocate(spectrum.size());
    const i64 pixel = spectrum.c, row = pixel * spectrum.w;
    const Floats rows{memory.get(), spectrum.n, spectrum.c, spectrum.h, spectrum.w, row * spectrum.h, 1, row, pixel};
    transform_columns(image, spectrum, rows, interior / 2, true);
    const Fourier fourier(image.w);
    for_each_line(image, ceil_div(image.h, 2), image.w, [=, &fourier](auto lines, Complex* z) {
        const int n = lines.n;
        for (int x = 0; x < rows.w; ++x) {
            const Complex a{lines.load(in_row(rows, n, 0, x)), lines.load(in_row(rows, n, 0, x, image.c))};
            const Complex b{lines.load(in_row(rows, n, 1, x)), lines.load(in_row(rows, n, 1, x, image.c))};
            z[x] = {a.im + b.re, a.re - b.im};
            z[x ? image.w - x : 0] = {b.re - a.im, a.re + b.im};
        }
        fourier(z);
        for (int x = 0; x < image.w; ++x) {
            const Complex result = z[fourier.place(x)];
            lines.store(in_row(image, n, 0, x), result.im), lines.store(in_row(image, n, 1, x), result.re);
        }
    });
}

}  // namespace fastfill::ISA
