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
        if (plain_) return activate(v * scale_ + bias_);
        if (e_.map) v = v * lanes_.load(e_.map.at(n_, y, x, c_));
        v = v * scale_ + bias_;
        if (e_.noise) v = v + Lanes::splat(*e_.noise.at(n_, y, x));
        if (e_.add) v = v + lanes_.load(e_.add.at(n_, y, x, c_));
        v = activate(v);
        return e_.skip ? v + lanes_.load(e_.skip.at(n_, y, x, c_)) : v;
    }

    // The same in place on N pixels of a row from (y, x). They share the tests and the address arithmetic, which on a
    // CPU cost more than the sums; a GPU has no registers to spare for it.
    template <int N>
    FF_BODY void operator()(V (&v)[N], int y, int x) const {
        const auto each = [&](auto&& change) FF_INLINE {
            FF_UNROLL
            for (int i = 0; i < N; ++i) v[i] = change(v[i], i);
        };
        const auto term = [&](const View<T>& t) FF_INLINE {
            return [first = t.at(n_, y, x, c_), step = t.sw, this](int i)
                       FF_INLINE { return lanes_.load(first + i * step); };
        };
        if (!plain_ && e_.map) each([map = term(e_.map)](V u, int i) FF_INLINE { return u * map(i); });
        each([&](V u, int) FF_INLINE { return u * scale_ + bias_; });
        if (!plain_ && e_.noise)
            each([noise = e_.noise.at(n_, y, x), this](V u, int i)
                     FF_INLINE { return u + Lanes::splat(noise[i * e_.noise.sw]); });
        if (!plain_ && e_.add) each([add = term(e_.add)](V u, int i) FF_INLINE { return u + add(i); });
        if (!e_.linear) each([&](V u, int) FF_INLINE { return activate(u); });
        if (!plain_ && e_.skip) each([skip = term(e_.skip)](V u, int i) FF_INLINE { return u + skip(i); });
    }

private:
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
