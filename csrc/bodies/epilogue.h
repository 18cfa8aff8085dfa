// skip + act(scale * x + noise + bias + add), on a vector of channels.
//
// Bodies are written against a `Lanes` object, which stands for the next few channels of a pixel:
//   Lanes::V                       their values in fp32, with + and *; V{} is zero
//   lanes.load(p), store(p, v)     from and to adjacent elements, touching only channels that exist
//   lanes.load_if(there, p)        zeros unless `there`
//   Lanes::splat(s)                s in every lane
//   Lanes::larger, smaller(a, b)   by lane; b where either is NaN
#pragma once

#include "view.h"

namespace fastfill {

template <class T>
struct Epilogue {
    View<float> scale, bias;  // per channel
    View<float> noise;        // per pixel
    View<T> map, add, skip;   // per element; `map` is a scale
    float slope = 1, gain = 1, clamp = 0;
};

// The epilogue for one vector of channels of one image.
template <class T, class Lanes>
class Tail {
    using V = typename Lanes::V;

public:
    FF_BODY Tail(const Epilogue<T>& e, Lanes lanes, int n, int c)
        : e_(e), lanes_(lanes), n_(n), c_(c), plain_(!e.map && !e.noise && !e.add && !e.skip),
          scale_(e.scale ? lanes.load(e.scale.at(n, 0, 0, c)) : Lanes::splat(1)),
          bias_(e.bias ? lanes.load(e.bias.at(n, 0, 0, c)) : V{}), slope_(Lanes::splat(e.slope)),
          gain_(Lanes::splat(e.gain)), low_(Lanes::splat(-e.clamp)), high_(Lanes::splat(e.clamp)) {}

    FF_BODY V operator()(V v, int y, int x) const {
        if (plain_) return activate(v * scale_ + bias_);
        if (e_.map) v = v * lanes_.load(e_.map.at(n_, y, x, c_));
        v = v * scale_ + bias_;
        if (e_.noise) v = v + Lanes::splat(*e_.noise.at(n_, y, x));
        if (e_.add) v = v + lanes_.load(e_.add.at(n_, y, x, c_));
        v = activate(v);
        return e_.skip ? v + lanes_.load(e_.skip.at(n_, y, x, c_)) : v;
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
