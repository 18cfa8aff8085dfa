// The real 2-D Fourier transform. A lane is a channel, so the butterflies need no shuffles.
#pragma once

#include <cmath>
#include <complex>
#include <vector>

#include "threads.h"

namespace fastfill::ISA {

struct Complex {
    Vec re, im;

    FF_BODY Complex operator+(Complex b) const { return {re + b.re, im + b.im}; }
    FF_BODY Complex operator-(Complex b) const { return {re - b.re, im - b.im}; }
    FF_BODY Complex operator*(std::complex<float> w) const {
        return {re * w.real() - im * w.imag(), re * w.imag() + im * w.real()};
    }
};

// Stockham's transform, of any length. With real and imaginary parts swapped before and after, it is the inverse.
class Fourier {
public:
    explicit Fourier(int length) : length_(length) {
        for (int i = 0; i < length; ++i) roots_.emplace_back(std::polar(1.0, -2 * M_PI * i / length));
    }

    // `x` has room for twice the length. Returns whichever half holds the result.
    const Complex* operator()(Complex* x) const {
        Complex* y = x + length_;
        for (int left = length_, s = 1; left > 1; std::swap(x, y)) {
            int radix = left % 4 ? 2 : 4;
            while (left % radix) ++radix;
            left /= radix;
            for (int p = 0; p < left; ++p) butterflies(x + s * p, y + s * p * radix, radix, s, p * s);
            s *= radix;
        }
        return x;
    }

private:
    FF_BODY void butterflies(const Complex* x, Complex* y, int radix, int s, int turn) const {
        const int gap = length_ / radix;
        if (radix == 4) {
            const auto w1 = roots_[turn], w2 = roots_[2 * turn], w3 = roots_[3 * turn];
            for (int q = 0; q < s; ++q) {
                const Complex a = x[q] + x[q + 2 * gap], b = x[q] - x[q + 2 * gap];
                const Complex c = x[q + gap] + x[q + 3 * gap], d = x[q + gap] - x[q + 3 * gap], turned{d.im, -d.re};
                y[q] = a + c;
                y[q + s] = (b + turned) * w1;
                y[q + 2 * s] = (a - c) * w2;
                y[q + 3 * s] = (b - turned) * w3;
            }
            return;
        }
        for (int q = 0; q < s; ++q)
            for (int k = 0; k < radix; ++k) {
                Complex sum = x[q];
                for (int j = 1, root = 0; j < radix; ++j) {
                    root += root + k * gap < length_ ? k * gap : k * gap - length_;
                    sum = sum + x[q + j * gap] * roots_[root];
                }
                y[q + k * s] = sum * roots_[k * turn];
            }
    }

    int length_;
    std::vector<std::complex<float>> roots_;
};

// Calls work(n, line, c, lanes, buffer) for `lines` transforms of `length` in each image and vector of channels.
template <class Work>
void for_each_line(Floats image, int lines, int length, Work&& work) {
    const int threads = threads_for(4 * image.size());
    const Scratch scratch(threads, i64(4) * L * length);
    for_each(i64(image.n) * lines, threads, [&](i64 task, int rank) {
        for (int c = 0; c < image.c; c += L)
            work(int(task / lines), int(task % lines), c, Lanes(image.c - c),
                 reinterpret_cast<Complex*>(scratch[rank]));
    });
}

// Transforms the columns of the half spectrum of `image`, and weighs them.
inline void transform_columns(Floats image, Floats from, Floats to, float interior, bool inverse) {
    const Fourier fourier(image.h);
    const int re = inverse ? image.c : 0, im = image.c - re;
    for_each_line(image, from.w, image.h, [&](int n, int x, int c, Lanes lanes, Complex* z) {
        const float gain = (x == 0 || 2 * x == image.w ? 1 : interior) / std::sqrt(float(image.h) * image.w);
        for (int y = 0; y < image.h; ++y)
            z[y] = {lanes.load(from.at(n, y, x, c + re)), lanes.load(from.at(n, y, x, c + im))};
        const Complex* result = fourier(z);
        for (int y = 0; y < image.h; ++y) {
            lanes.store(to.at(n, y, x, c + re), result[y].re * gain);
            lanes.store(to.at(n, y, x, c + im), result[y].im * gain);
        }
    });
}

// In both directions, two real rows travel as the two parts of one complex row.
inline void analyse(Floats image, float interior, Floats spectrum) {
    const Fourier fourier(image.w);
    for_each_line(image, ceil_div(image.h, 2), image.w, [&](int n, int pair, int c, Lanes lanes, Complex* z) {
        const int y = 2 * pair;
        const bool both = y + 1 < image.h;
        for (int x = 0; x < image.w; ++x)
            z[x] = {lanes.load(image.at(n, y, x, c)), both ? lanes.load(image.at(n, y + 1, x, c)) : Vec{}};
        const Complex* result = fourier(z);
        for (int x = 0; x < spectrum.w; ++x) {
            const Complex mirror = result[x ? image.w - x : 0], sum = result[x] + mirror, gap = result[x] - mirror;
            lanes.store(spectrum.at(n, y, x, c), sum.re * 0.5f);
            lanes.store(spectrum.at(n, y, x, c + image.c), gap.im * 0.5f);
            if (!both) continue;
            lanes.store(spectrum.at(n, y + 1, x, c), sum.im * 0.5f);
            lanes.store(spectrum.at(n, y + 1, x, c + image.c), gap.re * -0.5f);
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
    for_each_line(image, ceil_div(image.h, 2), image.w, [&](int n, int pair, int c, Lanes lanes, Complex* z) {
        const int y = 2 * pair;
        const bool both = y + 1 < image.h;
        for (int x = 0; x < rows.w; ++x) {
            const bool real = x == 0 || 2 * x == image.w;
            const auto read = [&](int at) {
                return Complex{lanes.load(rows.at(n, at, x, c)),
                               real ? Vec{} : lanes.load(rows.at(n, at, x, c + image.c))};
            };
            const Complex a = read(y), b = both ? read(y + 1) : Complex{};
            z[x] = {a.im + b.re, a.re - b.im};
            if (!real) z[image.w - x] = {b.re - a.im, a.re + b.im};
        }
        const Complex* result = fourier(z);
        for (int x = 0; x < image.w; ++x) {
            lanes.store(image.at(n, y, x, c), result[x].im);
            if (both) lanes.store(image.at(n, y + 1, x, c), result[x].re);
        }
    });
}

}  // namespace fastfill::ISA
