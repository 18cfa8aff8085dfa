// Writes runs of pixels through the epilogue.
#pragma once

#include "simd.h"

namespace fastfill::ISA {

// Whether `out` is too large for the cache, and in aligned vectors.
FF_BODY bool suits_streaming(const Floats& out) {
    return out.sn * (out.n - 1) + out.sh * out.h >= UNCACHED && (out.c | out.sw | i64(out.data) / 4) % L == 0;
}

// Whether a `Writer` writes past the cache, which takes vectors that are whole cache lines.
FF_BODY bool is_streamed(const Floats& out) { return L == 16 && suits_streaming(out); }

// For one vector of channels of one image.
class Writer {
public:
    FF_BODY Writer(const Floats& out, const Epilogue<float>& epilogue, int n, int c)
        : out_(out),
          epilogue_(epilogue),
          n_(n),
          c_(c),
          streamed_(is_streamed(out)),
          lanes_(out.c - c),
          tail_(epilogue, lanes_, n, c) {}

    // N pixels of a row from (y, x), all of which exist.
    template <int N>
    FF_BODY void whole(Vec (&v)[N], int y, int x) const {
        tail_(v, y, x);
        float* target = out_.at(n_, y, x, c_);
        const i64 step = out_.sw;
        if (streamed_) {
            FF_UNROLL
            for (int i = 0; i < N; ++i, target += step) stream(target, v[i]);
        } else {
            FF_UNROLL
            for (int i = 0; i < N; ++i, target += step) lanes_.store(target, v[i]);
        }
    }

    // Those of them that exist.
    template <int N>
    FF_BODY void operator()(Vec (&v)[N], int y, int x) const {
        if (!inside(y, out_.h)) return;
        if (__builtin_expect(x >= 0 && x + N <= out_.w, 1)) return whole(v, y, x);
        Vec copy[N];  // so that `v` can stay in registers
        FF_UNROLL
        for (int i = 0; i < N; ++i) copy[i] = v[i];
        some(out_, epilogue_, n_, c_, copy, N, y, x);
    }

private:
    __attribute__((noinline)) static void some(const Floats& out, const Epilogue<float>& epilogue, int n, int c,
                                               const Vec* v, int count, int y, int x) {
        const Writer writer(out, epilogue, n, c);
        for (int i = std::max(-x, 0); i < std::min(count, out.w - x); ++i) {
            Vec one[1] = {v[i]};
            writer.whole(one, y, x + i);
        }
    }

    const Floats& out_;
    const Epilogue<float>& epilogue_;
    int n_, c_;
    bool streamed_;
    Lanes lanes_;
    Tail<float, Lanes> tail_;
};

}  // namespace fastfill::ISA
