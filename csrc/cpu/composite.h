// The image with the generator's output in its hole, as fastfill/ops/composite.py defines it.
#pragma once

#include "threads.h"

namespace fastfill::ISA {

inline void composite(const Composite& problem) {
    for_each_row(problem.out, [p = problem](int n, int y) {
        const int shift = p.patch - 1, row = y - p.top;
        const int reach = inside(row, p.detail.h * p.patch) ? p.detail.w * p.patch : 0;
        const float *image = p.image.at(n, y, 0), *hole = p.hole.at(n, y, 0);
        const float* detail = p.detail.at(n, row >> shift, 0, (row & shift) * p.patch);
        const float *coarse = p.coarse ? p.coarse.at(n, row, 0) : nullptr,
                    *guess = p.guess ? p.guess.at(n, y, 0) : nullptr;
        float* out = p.out.at(n, y, 0);
        for (int x = 0; x < p.out.w; ++x, image += p.image.sw, hole += p.hole.sw, out += 3) {
            const float missing = *hole, keep = 1 - missing;
            const int column = x - p.left;
            float fill[3] = {};
            const auto add = [&](const float* colours, i64 step) FF_INLINE {
                FF_UNROLL
                for (int c = 0; c < 3; ++c) fill[c] += colours[c * step];
            };
            if (missing != 0) {
                if (inside(column, reach)) {
                    add(detail + (column >> shift) * p.detail.sw + (column & shift) * p.detail.sc,
                        p.detail.sc << 2 * shift);
                    if (coarse) add(coarse + column * p.coarse.sw, p.coarse.sc);
                }
                if (guess) add(guess + x * p.guess.sw, p.guess.sc);
            }
            FF_UNROLL
            for (int c = 0; c < 3; ++c) out[c] = image[c * p.image.sc] * keep * keep + fill[c] * missing;
        }
    });
}

}  // namespace fastfill::ISA
