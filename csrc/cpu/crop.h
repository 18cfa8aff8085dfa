// The object crop and its adjoint: patch = R * image * C', where R and C are banded matrices.
#pragma once

#include "../bodies/crop.h"
#include "copy.h"

namespace fastfill::ISA {

// One axis of one box. Output j has `counts[j]` weights, on the pixels from `low + starts[j]`.
struct Bands {
    int size, pitch, low = 0, span = 0;
    float* weights;
    int *starts, *counts;

    static i64 scratch(int length, int size) { return i64(size) * (CropAxis::longest_band(length, size) + 2); }

    Bands(float start, float stop, int length, int outputs, float* memory)
        : size(outputs),
          pitch(CropAxis::longest_band(length, size)),
          weights(memory + 2 * size),
          starts(reinterpret_cast<int*>(memory)),
          counts(starts + size) {
        const CropAxis axis(start, stop, length, size);
        std::fill_n(weights, i64(size) * pitch, 0.f);
        int high = 0;
        low = length;
        for (int j = 0; j < size; ++j) {
            int first = length, last = 0;
            axis.terms(j, [&](int pixel, float) { first = std::min(first, pixel), last = std::max(last, pixel); });
            last = std::min(last, first + pitch - 1);  // rounding can stretch a band on sides past 2^23
            axis.terms(j, [&](int pixel, float w) { weights[i64(j) * pitch + std::min(pixel, last) - first] += w; });
            starts[j] = first, counts[j] = last + 1 - first;
            low = std::min(low, first), high = std::max(high, last);
        }
        for (int j = 0; j < size; ++j) starts[j] -= low;
        span = high + 1 - low;
    }

    // `size` rows from `span` rows, or in the adjoint the reverse, added to what is there.
    void apply(float* pixels, i64 pixel_stride, float* outputs, i64 output_stride, int width, bool adjoint) const {
        for (int j = 0; j < size; ++j) {
            const float* band = weights + i64(j) * pitch;
            for (int x = 0; x < width; x += L) {
                const Lanes lanes(width - x);
                float *source = pixels + starts[j] * pixel_stride + x, *output = outputs + j * output_stride + x;
                Vec v = adjoint ? lanes.load(output) : Vec{};
                for (int i = 0; i < counts[j]; ++i, source += pixel_stride) {
                    if (adjoint)
                        lanes.store(source, lanes.load(source) + band[i] * v);
                    else
                        v += band[i] * lanes.load(source);
                }
                if (!adjoint) lanes.store(output, v);
            }
        }
    }
};

// Both passes run down the rows, with a transposition between them and another after.
inline void crop(Floats image, Floats boxes, Floats patches, bool adjoint) {
    const int size = patches.h, threads = threads_for(16 * patches.size());
    const i64 tall = round_up(size, 16), wide = round_up(image.w, 16);
    const i64 down = round_up(Bands::scratch(image.h, size), 16), across = round_up(Bands::scratch(image.w, size), 16);
    const Scratch scratch(threads, down + across + tall * (2 * wide + tall));
    // An image is split by channels only if there are too few images to go round.
    const int parts = image.n < threads ? image.c : 1;
    for_each(i64(image.n) * parts, threads, [&](i64 task, int rank) {
        const int n = int(task / parts);
        const auto edge = [&](int i) { return *boxes.at(0, n, i); };
        const Bands rows(edge(1), edge(3), image.h, size, scratch[rank]);
        const Bands columns(edge(0), edge(2), image.w, size, scratch[rank] + down);
        float *half = scratch[rank] + down + across, *turned = half + tall * wide, *whole = turned + tall * wide;
        for (int c = int(task % parts); c < image.c; c += parts) {
            float *corner = image.at(n, rows.low, columns.low, c), *patch = patches.at(n, 0, 0, c);
            if (adjoint) {
                transpose(patch, patches.sh, whole, tall, size, size);
                std::fill_n(turned, columns.span * tall, 0.f);
                columns.apply(turned, tall, whole, tall, size, true);
                transpose(turned, tall, half, wide, columns.span, size);
                std::fill_n(image.at(n, 0, 0, c), i64(image.h) * image.w, 0.f);
                rows.apply(corner, image.sh, half, wide, columns.span, true);
            } else {
                rows.apply(corner, image.sh, half, wide, columns.span, false);
                transpose(half, wide, turned, tall, size, columns.span);
                columns.apply(turned, tall, whole, tall, size, false);
                transpose(whole, tall, patch, patches.sh, size, size);
            }
        }
    });
}

}  // namespace fastfill::ISA
