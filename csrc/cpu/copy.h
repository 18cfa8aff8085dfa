// Copies into channels-last memory or into dense rows.
#pragma once

#include "threads.h"
#include "writer.h"

namespace fastfill::ISA {

// to[j * to_stride + i] = from[i * from_stride + j], for i < rows and j < columns.
inline void transpose(const float* from, i64 from_stride, float* to, i64 to_stride, int rows, int columns) {
    for (int i = 0; i < rows; i += L)
        for (int j = 0; j < columns; j += L) {
            const Lanes across(columns - j), down(rows - i);
            Vec block[L];
            FF_UNROLL
            for (int r = 0; r < L; ++r) block[r] = i + r < rows ? across.load(from + (i + r) * from_stride + j) : Vec{};
            transpose(block);
            FF_UNROLL
            for (int r = 0; r < L; ++r)
                if (j + r < columns) down.store(to + (j + r) * to_stride + i, block[r]);
        }
}

inline void copy_row(const Floats from, const Floats to, int n, int y) {
    const float* source = from.at(n, y, 0);
    float* target = to.at(n, y, 0);
    if (from.sc == 1 && to.sc == 1) {
        for (int x = 0; x < to.w; ++x)
            for (int c = 0; c < to.c; c += L) {
                const Lanes lanes(to.c - c);
                lanes.store(target + x * to.sw + c, lanes.load(source + x * from.sw + c));
            }
    } else if (from.sw == 1 && to.sc == 1) {
        transpose(source, from.sc, target, to.sw, to.c, to.w);
    } else if (from.sc == 1 && to.sw == 1) {
        transpose(source, from.sw, target, to.sc, to.w, to.c);
    } else {
        for (int x = 0; x < to.w; ++x)
            for (int c = 0; c < to.c; ++c) target[x * to.sw + c * to.sc] = source[x * from.sw + c * from.sc];
    }
}

inline void copy(Floats from, Floats to) {
    for_each_row(to, [&](int n, int y) { copy_row(from, to, n, y); });
}

inline void join(Floats a, Floats b, Floats out) {
    Floats first = out, second = out;
    first.c = a.c, second.c = b.c, second.data += a.c;
    const bool streams = suits_streaming(out) && a.sc == 1 && b.sc == 1 && a.c % L == 0;
    for_each_row(out, [=](int n, int y) {
        if (!streams) return copy_row(a, first, n, y), copy_row(b, second, n, y);
        float* target = out.at(n, y, 0);
        for (int x = 0; x < out.w; ++x)
            for (const Floats* part : {&a, &b})
                for (const float *source = part->at(n, y, x), *end = source + part->c; source < end;
                     source += L, target += L)
                    stream(target, load(source));
    });
}

}  // namespace fastfill::ISA
