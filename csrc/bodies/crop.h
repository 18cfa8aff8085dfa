// The object crop along one axis. Upsampling, sampling and downsampling are all linear, so together they give each
// output a short band of weights on the source, and the 2x image is never built.
#pragma once

#include <cmath>

#include "view.h"

namespace fastfill {

// `size` outputs that cover `start` to `stop` of a source of `length` pixels.
class CropAxis {
public:
    FF_BODY CropAxis(float start, float stop, int length, int size)
        : start_(clip(start, length)), extent_(clip(stop, length) - start_), length_(length), size_(size) {}

    // No band is longer than this.
    FF_BODY static int longest_band(int length, int size) {
        const i64 most = 11 * i64(length) / (2 * size) + 9;
        return most < length ? int(most) : length;
    }

    // Calls emit(pixel, weight) for each term of output `j`. A pixel comes up several times.
    template <class Emit>
    FF_BODY void terms(int j, Emit&& emit) const {
        // The low-pass filter of the sym6 wavelet. It sums to √2, and the two passes need a gain of 2 and of 1.
        constexpr float taps[12] = {0.015404109327f,  0.003490712084f, -0.117990111148f, -0.048311742586f,
                                    0.491055941927f,  0.787641141030f, 0.337929421728f,  -0.072637522786f,
                                    -0.021060292512f, 0.044724901771f, 0.001767711864f,  -0.007800708325f};
        FF_UNROLL
        for (int k = 0; k < 12; ++k) {
            const float position = 2 * start_ - 1 + float(2 * j + k - 4) / size_ * extent_;
            const float below = floorf(position), fraction = position - below;
            // The samples of the 2x image on either side: an even one at 2 * half, and an odd one just before or after.
            const int half = (int(below) + 1) >> 1;
            const bool odd_first = int(below) & 1;
            const float even = taps[k] * (odd_first ? fraction : 1 - fraction), odd = taps[k] - even;
            FF_UNROLL
            for (int i = 0; i < 6; ++i) emit(reflect(half - 3 + i), even * taps[11 - 2 * i]);
            FF_UNROLL
            for (int i = 0; i < 6; ++i) emit(reflect(half - 2 - odd_first + i), odd * taps[10 - 2 * i]);
        }
    }

    // The pixel that output `j` takes by nearest neighbour.
    FF_BODY int nearest(int j) const {
        const int pixel = int(start_ + float(2 * j + 1) * extent_ / float(2 * size_));
        return pixel < 0 ? 0 : pixel < length_ ? pixel : length_ - 1;
    }

private:
    FF_BODY static float clip(float edge, int length) { return edge > 0 ? (edge < length ? edge : length) : 0; }

    FF_BODY int reflect(int i) const {
        if (inside(i, length_)) return i;
        if (length_ == 1) return 0;
        i = modulo(i, 2 * length_ - 2);
        return i < length_ ? i : 2 * length_ - 2 - i;
    }

    float start_, extent_;
    int length_, size_;
};

}  // namespace fastfill
