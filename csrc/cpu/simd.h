// Vectors of the instruction set being compiled for.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "kernels.h"

namespace fastfill::ISA {

#if defined(__AVX512F__)
constexpr int L = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int L = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int L = 4, REGISTERS = 32;
#else
constexpr int L = 4, REGISTERS = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * L)));
typedef int Ints __attribute__((vector_size(4 * L)));
typedef float Unaligned __attribute__((vector_size(4 * L), aligned(4)));

FF_BODY Vec load(const float* p) { return *reinterpret_cast<const Unaligned*>(p); }
FF_BODY void store(float* p, Vec v) { *reinterpret_cast<Unaligned*>(p) = v; }
// A result of this many floats will have left the cache before it is read.
constexpr i64 UNCACHED = 4 << 20;

// An aligned store that does not first read what it replaces. It is slow unless a cache line is written at once.
FF_BODY void stream(float* p, Vec v) {
#if defined(__AVX512F__)
    _mm512_stream_ps(p, v);
#elif defined(__AVX2__)
    _mm256_stream_ps(p, v);
#else
    store(p, v);
#endif
}

FF_BODY Vec splat(float s) { return s - Vec{}; }

// sum + a * b, in the sum's register and in the order written. Left to itself, GCC gathers each sum's steps from an
// unrolled loop and runs out of registers.
FF_BODY Vec add_product(Vec sum, Vec a, Vec b) {
#if defined(__FMA__)
    asm volatile("vfmadd231ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

// The first `left` lanes, or all of them. See bodies/epilogue.h.
class Lanes {
public:
    using V = Vec;

    FF_BODY static V splat(float s) { return ISA::splat(s); }
    FF_BODY V load_if(bool there, const float* p) const { return __builtin_expect(there, 1) ? load(p) : V{}; }

#if defined(__AVX512F__)
    FF_BODY explicit Lanes(i64 left) : mask_(left >= L ? 0xffff : (1u << left) - 1) {}
    FF_BODY V load(const float* p) const { return _mm512_maskz_loadu_ps(mask_, p); }
    FF_BODY void store(float* p, V v) const { _mm512_mask_storeu_ps(p, mask_, v); }
    // For half of the lanes or fewer. A full-width access would often span two cache lines, masked or not.
    FF_BODY V load_low(const float* p) const {
        return _mm512_castps256_ps512(_mm256_maskz_loadu_ps(__mmask8(mask_), p));
    }
    FF_BODY void store_low(float* p, V v) const {
        _mm256_mask_storeu_ps(p, __mmask8(mask_), _mm512_maskz_extractf32x8_ps(0xff, v, 0));
    }
    FF_BODY static V larger(V a, V b) { return _mm512_maskz_max_ps(0xffff, a, b); }
    FF_BODY static V smaller(V a, V b) { return _mm512_maskz_min_ps(0xffff, a, b); }

private:
    __mmask16 mask_;
#else
    FF_BODY explicit Lanes(i64 left) : count_(int(std::min<i64>(left, L))) {}
    FF_BODY V load(const float* p) const { return __builtin_expect(count_ == L, 1) ? ISA::load(p) : load_some(p); }
    FF_BODY void store(float* p, V v) const { __builtin_expect(count_ == L, 1) ? ISA::store(p, v) : store_some(p, v); }
    FF_BODY V load_low(const float* p) const { return load_some(p); }
    FF_BODY void store_low(float* p, V v) const { store_some(p, v); }

#if defined(__AVX2__)
    FF_BODY static V larger(V a, V b) { return _mm256_max_ps(a, b); }
    FF_BODY static V smaller(V a, V b) { return _mm256_min_ps(a, b); }

private:
    FF_BODY __m256i mask() const { return __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count_); }
    FF_BODY V load_some(const float* p) const { return _mm256_maskload_ps(p, mask()); }
    FF_BODY void store_some(float* p, V v) const { _mm256_maskstore_ps(p, mask(), v); }
#else
    FF_BODY static V larger(V a, V b) { return a > b ? a : b; }
    FF_BODY static V smaller(V a, V b) { return a < b ? a : b; }

private:
    __attribute__((noinline)) V load_some(const float* p) const {
        return V{p[0], count_ > 1 ? p[1] : 0, count_ > 2 ? p[2] : 0, 0};
    }
    __attribute__((noinline)) void store_some(float* p, V v) const { std::memcpy(p, &v, count_ * sizeof(float)); }
#endif
    int count_;
#endif
};

// Calls work(Lanes(left)). Without masks in the instruction set, whole vectors get a copy of it that tests nothing.
template <class Work>
FF_BODY void with_lanes(int left, Work&& work) {
    if (L < 16 && left >= L) return work(Lanes(L));
    work(Lanes(left));
}

// e^x = 2^n e^r, with |r| under 0.35. Arguments are held within ±87, where the result is a normal number.
FF_BODY Vec exponential(Vec x) {
    constexpr float ROUNDER = 3 << 22;  // adding it leaves the nearest integer in the lowest bits
    x = Lanes::smaller(splat(87), Lanes::larger(splat(-87), x));
    const Vec rounded = x * 1.44269504f + ROUNDER, n = rounded - ROUNDER;
    const Vec r = x - n * 0.693145752f - n * 1.42860677e-6f;  // ln 2 in two parts, the first with few digits
    Vec series = splat(1);
    FF_UNROLL
    for (int i = 7; i > 0; --i) series = series * (r * (1.f / i)) + 1;
    return series * Vec(((Ints(rounded) + 127) & 255) << 23);
}

// Lane i of the result is lane Pick::from(i) of a followed by b.
template <class Pick, int... I>
FF_BODY Vec shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick::from(I)...);
#else
    return __builtin_shuffle(a, b, Ints{Pick::from(I)...});
#endif
}

template <class Pick>
FF_BODY Vec shuffle(Vec a, Vec b) {
    return shuffle<Pick>(a, b, std::make_integer_sequence<int, L>());
}

// The first or second half of a0 b0 a1 b1 ...
template <int HALF>
struct Zip {
    static constexpr int from(int i) { return HALF * L / 2 + i / 2 + i % 2 * L; }
};

// The even or odd lanes.
template <int PARITY>
struct Unzip {
    static constexpr int from(int i) { return 2 * i + PARITY; }
};

template <int BY>
struct Rotate {
    static constexpr int from(int i) { return (i + BY) % L; }
};

template <int WIDTH = L>
FF_BODY float total(Vec v) {
    if constexpr (WIDTH == 1)
        return v[0];
    else
        return total<WIDTH / 2>(v + shuffle<Rotate<WIDTH / 2>>(v, v));
}

FF_BODY void transpose(Vec (&rows)[L]) {
    FF_UNROLL
    for (int round = 0; round < (L == 16 ? 4 : L == 8 ? 3 : 2); ++round) {
        Vec next[L];
        FF_UNROLL
        for (int i = 0; i < L / 2; ++i) {
            next[2 * i] = shuffle<Zip<0>>(rows[i], rows[i + L / 2]);
            next[2 * i + 1] = shuffle<Zip<1>>(rows[i], rows[i + L / 2]);
        }
        FF_UNROLL
        for (int i = 0; i < L; ++i) rows[i] = next[i];
    }
}

}  // namespace fastfill::ISA
