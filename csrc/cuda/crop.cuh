// The object crop and its adjoint, as a banded matrix along each axis. Both gather, so there are no atomics.
#pragma once

#include "lanes.cuh"

namespace fastfill::cuda {

// Weight i of output j; the channel chooses the axis, so that one launch does both.
struct Weigh {
    Bands rows, columns;
    View<float> boxes;

    FF_BODY void operator()(int n, int j, int i, int is_columns) const {
        const Bands& b = is_columns ? columns : rows;
        if (i >= b.pitch) return;
        const CropAxis axis(*boxes.at(0, n, 1 - is_columns), *boxes.at(0, n, 3 - is_columns), b.length, b.size);
        int start = b.length - b.pitch;  // so that every band lies within the image
        axis.terms(j, [&](int pixel, float) { start = pixel < start ? pixel : start; });
        float weight = 0;
        axis.terms(j, [&](int pixel, float w) { weight += pixel == start + i ? w : 0; });
        const i64 output = i64(n) * b.size + j;
        b.weights[output * b.pitch + i] = weight;
        if (i == 0) b.starts[output] = start;
    }
};

struct Reach {
    Bands rows, columns;

    FF_BODY void operator()(int n, int, int pixel, int is_columns) const {
        const Bands& b = is_columns ? columns : rows;
        if (pixel >= b.length) return;
        int first = b.size, last = 0;
        for (int j = 0; j < b.size; ++j)
            if (inside(pixel - b.starts[i64(n) * b.size + j], b.pitch)) first = j < first ? j : first, last = j + 1;
        int* reach = b.reach + 2 * (i64(n) * b.length + pixel);
        reach[0] = first, reach[1] = last;
    }
};

// One element of `out`, from the same row or column of `in`.
template <class In, class Out>
struct Resample {
    View<In> in;
    View<Out> out;
    Bands b;
    bool across, adjoint;

    FF_BODY void operator()(int n, int y, int x, int c) const {
        const In* line = across ? in.at(n, y, 0, c) : in.at(n, 0, x, c);
        const i64 step = across ? in.sw : in.sh;
        const int place = across ? x : y, *starts = b.starts + i64(n) * b.size;
        const float* weights = b.weights + i64(n) * b.size * b.pitch;
        float sum = 0;
        if (adjoint) {
            const int* reach = b.reach + 2 * (i64(n) * b.length + place);
            for (int j = reach[0]; j < reach[1]; ++j)
                if (const int i = place - starts[j]; inside(i, b.pitch))
                    sum += weights[i64(j) * b.pitch + i] * widen(line[j * step]);
        } else {
            line += starts[place] * step, weights += i64(place) * b.pitch;
            for (int i = 0; i < b.pitch; ++i) sum += weights[i] * widen(line[i * step]);
        }
        narrow(sum, *out.at(n, y, x, c));
    }
};

}  // namespace fastfill::cuda
