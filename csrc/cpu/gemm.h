// The matrix products inside every convolution: the sums of a few rows of a panel stay in registers.
#pragma once

#include "simd.h"

namespace fastfill::ISA {

constexpr int FEWEST_ROWS = REGISTERS / 8;  // row counts are rounded up to this

// The rows of a block, in a panel of one to three vectors.
constexpr int block_rows(int columns) { return (columns > 2 * L ? 2 : 3) * FEWEST_ROWS; }

// Memory that a product draws into the cache while it computes, `pace` bytes for each step of its depth.
struct Prefetch {
    const char* from = nullptr;
    i64 pace = 0;

    FF_BODY void step() { __builtin_prefetch(from, 0, 2), from += pace; }
};

struct Prefetches {
    Prefetch activations, weights, values;  // the last takes a step for every four of depth
};

// c[r][j] = sum over k of a(r, k) * b[k][j].
struct Product {
    const float *a, *b;
    float* c;
    i64 a_stride, b_stride, c_stride;
    int depth;
    bool accumulate;
};

// How `a` is stored, such that a block's rows are at offsets known when compiling.
enum class Order {
    BLOCKED,     // a(r, k) = a[k / L * a_stride + r * L + k % L]
    TRANSPOSED,  // a(r, k) = a[k * a_stride + r]
};

template <Order ORDER, int R, int VECTORS>
__attribute__((noinline)) void multiply_block(const Product& p, const float* a, float* c, Prefetches ahead) {
    constexpr bool BLOCKED = ORDER == Order::BLOCKED;
    const i64 a_stride = p.a_stride, b_stride = BLOCKED ? VECTORS * L : p.b_stride, c_stride = p.c_stride;
    const float* b = p.b;
    Vec sums[R][VECTORS] = {};
    const auto step = [&]() FF_INLINE {
        Vec row[VECTORS];
        FF_UNROLL
        for (int j = 0; j < VECTORS; ++j) row[j] = load(b + j * L);
        FF_UNROLL
        for (int r = 0; r < R; ++r) {
            const Vec factor = splat(a[BLOCKED ? r * L : r]);
            FF_UNROLL
            for (int j = 0; j < VECTORS; ++j) sums[r][j] = add_product(sums[r][j], factor, row[j]);
        }
        a += BLOCKED ? 1 : a_stride, b += b_stride;
        ahead.activations.step();
        if constexpr (BLOCKED) ahead.weights.step();
    };
    int left = p.depth;
    for (; BLOCKED && left >= L; left -= L, a += a_stride - L) {
#pragma GCC unroll 1
        for (int k = 0; k < L; k += 4) step(), step(), ahead.values.step(), step(), step();
    }
    for (; left > 0; --left) step();
    const bool accumulate = !BLOCKED && p.accumulate;
    FF_UNROLL
    for (int r = 0; r < R; ++r, c += c_stride) {
        FF_UNROLL
        for (int j = 0; j < VECTORS; ++j) store(c + j * L, accumulate ? sums[r][j] + load(c + j * L) : sums[r][j]);
    }
}

// `rows` rows, rounded up to FEWEST_ROWS, of one panel. next() gives each block something to prefetch.
template <Order ORDER, class Next>
FF_BODY void multiply(const Product& p, int rows, int columns, Next&& next) {
    constexpr int F = FEWEST_ROWS;
    static constexpr decltype(&multiply_block<ORDER, F, 1>) blocks[3][3] = {
        {multiply_block<ORDER, F, 1>, multiply_block<ORDER, 2 * F, 1>, multiply_block<ORDER, 3 * F, 1>},
        {multiply_block<ORDER, F, 2>, multiply_block<ORDER, 2 * F, 2>, multiply_block<ORDER, 3 * F, 2>},
        {multiply_block<ORDER, F, 3>, multiply_block<ORDER, 2 * F, 3>},
    };
    for (int r = 0; r < rows;) {
        // Four thirds of a block go as two and two: one third alone has too few sums to hide their latency.
        const int left = ceil_div(rows - r, F), thirds = std::min(left, left == 4 ? 2 : block_rows(columns) / F);
        blocks[columns / L - 1][thirds - 1](p, p.a + (ORDER == Order::BLOCKED ? r * L : r), p.c + r * p.c_stride,
                                            next());
        r += thirds * F;
    }
}

}  // namespace fastfill::ISA
