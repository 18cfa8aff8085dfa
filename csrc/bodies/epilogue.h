// skip + act(scale * x + noise + bias + add), on a vector of channels.
//
// Bodies are written against a `Lanes` object, which stands for the next few channels of a pixel:
//   Lanes::V                       their values in fp32, with + and *; V{} is zero
//   lanes.load(p), store(p, v)     from and to adjacent elements, touching only channels that exist
//   lanes.load_if(there, p)        zeros unless `there`
//   Lanes::splat(s)                s in every lane
//   Lanes::larger, smaller(a, b)   by lane; b where either is NaN
#pragma once

#include <cmath>

#include "view.h"

namespace fastfill {

template <class T>
struct Epilogue {
    View<float> scale, bias;  // per channel
    View<float> noise;        // per pixel
    View<T> map, add, skip;   // per element; `map` is a scale
    float slope = 1, gain = 1, clamp = INFINITY;
    bool linear = true;  // the activation changes nothing
};

// The epilogue for one vector of channels of one image.
template <class T, class Lanes>
class Tail {
    using V = typename Lanes::V;

public:
    FF_BODY Tail(const Epilogue<T>& e, Lanes lanes, int n, int c)
        : e_(e),
          lanes_(lanes),
          n_(n),
          c_(c),
          plain_(!e.map && !e.noise && !e.add && !e.skip),
          scale_(e.scale ? lanes.load(e.scale.at(n, 0, 0, c)) : Lanes::splat(1)),
          bias_(e.bias ? lanes.load(e.bias.at(n, 0, 0, c)) : V{}),
          slope_(Lanes::splat(e.slope)),
          gain_(Lanes::splat(e.gain)),
          low_(Lanes::splat(-e.clamp)),
          high_(Lanes::splat(e.clamp)) {}

    FF_BODY V operator()(V v, int y, int x) const {
        V one[1] = {v};
        return (*this)(one, y, x), one[0];
    }

    // In place on N pixels of a row from (y, x), which share the tests and the address arithmetic.
    template <int N>
    FF_BODY void operator()(V (&v)[N], int y, int x) const {
        if (!plain_ && e_.map) {
            const T* map = e_.map.at(n_, y, x, c_);
            FF_UNROLL
            for (int i = 0; i < N; ++i) v[i] = v[i] * lanes_.load(map + i * e_.map.sw);
        }
        FF_UNROLL
        for (int i = 0; i < N; ++i) v[i] = v[i] * scale_ + bias_;
        if (!plain_ && e_.noise) {
            const float* noise = e_.noise.at(n_, y, x);
            FF_UNROLL
            for (int i = 0; i < N; ++i) v[i] = v[i] + Lanes::splat(noise[i * e_.noise.sw]);
        }
        if (!plain_) add(e_.add, v, y, x);
        if (N == 1 || !e_.linear) {
            FF_UNROLL
            for (int i = 0; i < N; ++i) v[i] = activate(v[i]);
        }
        if (!plain_) add(e_.skip, v, y, x);
    }

private:
    template <int N>
    FF_BODY void add(const View<T>& term, V (&v)[N], int y, int x) const {
        if (!term) return;
        const T* first = term.at(n_, y, x, c_);
        FF_UNROLL
        for (int i = 0; i < N; ++i) v[i] = v[i] + lanes_.load(first + i * term.sw);
    }

    FF_BODY V activate(V v) const {
        return Lanes::smaller(high_, Lanes::larger(low_, Lanes::larger(v * slope_, v) * gain_));
    }

    const Epilogue<T>& e_;
    Lanes lanes_;
    int n_, c_;
    bool plain_;
    V scale_, bias_, slope_, gain_, low_, high_;
};

}  // namespace fastfill
