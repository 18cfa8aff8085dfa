// The `Lanes` of bodies/epilogue.h for a CUDA thread: one channel, or as many as a 16-byte load holds.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <stdexcept>

#include "kernels.h"

namespace fastfill::cuda {

FF_BODY float widen(float v) { return v; }
FF_BODY float widen(Half v) { return __half2float(__half(__half_raw{v.bits})); }
FF_BODY float widen(BFloat v) { return __bfloat162float(__nv_bfloat16(__nv_bfloat16_raw{v.bits})); }

FF_BODY void narrow(float v, float& out) { out = v; }
FF_BODY void narrow(float v, Half& out) { out.bits = __half_raw(__float2half_rn(v)).x; }
FF_BODY void narrow(float v, BFloat& out) { out.bits = __nv_bfloat16_raw(__float2bfloat16_rn(v)).x; }

// The larger or the smaller, and NaN if `b` is.
template <bool LARGER>
FF_BODY float extreme(float a, float b) {
#ifdef __CUDA_ARCH__
    if (LARGER)
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    else
        asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return (LARGER ? a > b : a < b) ? a : b;
#endif
}

template <class T>
constexpr int WIDEST = 16 / sizeof(T);

template <int N>
struct Lanes {
    struct V {
        float lane[N];

        FF_BODY V operator+(const V& b) const {
            return each([&](int i) { return lane[i] + b.lane[i]; });
        }
        FF_BODY V operator*(const V& b) const {
            return each([&](int i) { return lane[i] * b.lane[i]; });
        }
    };

    FF_BODY static V splat(float s) {
        return each([&](int) { return s; });
    }

    FF_BODY static V larger(const V& a, const V& b) {
        return each([&](int i) { return extreme<true>(a.lane[i], b.lane[i]); });
    }

    FF_BODY static V smaller(const V& a, const V& b) {
        return each([&](int i) { return extreme<false>(a.lane[i], b.lane[i]); });
    }

    // Zeros unless `wanted`.
    template <class T>
    FF_BODY V load_if(bool wanted, const T* p) const {
        Packet<T> packet{};
        if (wanted) packet = *as_packet(p);
        T elements[N];
        memcpy(elements, &packet, sizeof packet);
        return each([&](int i) { return widen(elements[i]); });
    }

    template <class T>
    FF_BODY V load(const T* p) const {
        return load_if(true, p);
    }

    template <class T>
    FF_BODY void store(T* p, const V& v) const {
        T elements[N];
        FF_UNROLL
        for (int i = 0; i < N; ++i) narrow(v.lane[i], elements[i]);
        Packet<T> packet;
        memcpy(&packet, elements, sizeof packet);
#ifdef __CUDA_ARCH__
        if constexpr (N > 1) return __stwb(as_packet(p)->parts, packet.parts[0]);  // nvcc splits some plain stores
#endif
        *as_packet(p) = packet;
    }

    FF_BODY void prefetch([[maybe_unused]] const void* p) const {
#ifdef __CUDA_ARCH__
        asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(p)));
#endif
    }

private:
    template <class T>
    struct Vectors {
        uint4 parts[N / WIDEST<T>];
    };

    template <class T>
    using Packet = std::conditional_t<N == 1, T, Vectors<T>>;

    template <class T>
    FF_BODY static Packet<T>* as_packet(const T* p) {
#ifndef __CUDACC__
        if (reinterpret_cast<std::uintptr_t>(p) % alignof(Packet<T>)) throw std::logic_error("misaligned address");
#endif
        return reinterpret_cast<Packet<T>*>(const_cast<T*>(p));
    }

    template <class Lane>
    FF_BODY static V each(Lane lane) {
        V v;
        FF_UNROLL
        for (int i = 0; i < N; ++i) v.lane[i] = lane(i);
        return v;
    }
};

}  // namespace fastfill::cuda
