// What kernel bodies see of a tensor. Everything in this folder compiles for both the host and a CUDA device.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FF_BODY __host__ __device__ __forceinline__
#else
#define FF_BODY inline __attribute__((always_inline))
#endif

#define FF_INLINE __attribute__((always_inline))  // for lambdas

#if defined(__CUDA_ARCH__) || defined(__clang__)
#define FF_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define FF_UNROLL
#else
#define FF_UNROLL _Pragma("GCC unroll 16")
#endif

namespace fastfill {

using i64 = std::int64_t;

// [n, c, h, w], with strides in elements. A dimension of size 1 has stride 0, so it broadcasts.
template <class T>
struct View {
    T* data = nullptr;
    int n = 0, c = 0, h = 0, w = 0;
    i64 sn = 0, sc = 0, sh = 0, sw = 0;

    FF_BODY explicit operator bool() const { return data != nullptr; }
    FF_BODY i64 size() const { return i64(n) * c * h * w; }
    FF_BODY T* at(int image, int y, int x, int channel = 0) const {
        return data + image * sn + y * sh + x * sw + channel * sc;
    }
};

template <class I>
FF_BODY constexpr I ceil_div(I a, int b) {
    return (a + b - 1) / b;
}

template <class I>
FF_BODY constexpr I round_up(I a, int b) {
    return ceil_div(a, b) * b;
}

// The remainder that is never negative, and the quotient that goes with it.
FF_BODY constexpr int modulo(int a, int b) { return (a % b + b) % b; }
FF_BODY constexpr int floor_div(int a, int b) { return (a - modulo(a, b)) / b; }

FF_BODY constexpr bool inside(int i, int size) { return unsigned(i) < unsigned(size); }

}  // namespace fastfill
