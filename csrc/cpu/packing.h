// Packed weights, kept for as long as the weight's values stay the same.
#pragma once

#include <vector>

#include "threads.h"

namespace fastfill::ISA {

// A hash of all the memory that `weight` spans. PyTorch's version counter would be cheaper, but it misses writes
// through `.data`, NumPy and the fused optimisers. Every step is invertible, so a lone change always shows.
inline std::uint64_t hash_of(const Floats& weight) {
    typedef unsigned Words __attribute__((vector_size(4 * L)));
    constexpr int CHUNK = 1 << 15, STREAMS = 4;
    const i64 span = weight.at(weight.n - 1, weight.h - 1, weight.w - 1, weight.c - 1) + 1 - weight.data;
    const auto mix = [](std::uint64_t hash, std::uint64_t word) {
        hash = (hash ^ word) * 0x9e3779b97f4a7c15;
        return hash ^ hash >> 32;
    };
    std::vector<std::uint64_t> chunks(ceil_div(span, CHUNK));
    for_each(i64(chunks.size()), threads_for(span / 4), [&](i64 chunk, int) {
        const i64 end = std::min((chunk + 1) * CHUNK, span);
        Words states[STREAMS] = {};
        for (i64 first = chunk * CHUNK; first < end; first += STREAMS * L) {
            FF_UNROLL
            for (int s = 0; s < STREAMS; ++s) {
                const i64 i = first + s * L;
                if (i >= end) continue;
                const Words state = (states[s] ^ Words(Lanes(end - i).load(weight.data + i))) * 0x85ebca6bu + 1;
                states[s] = state ^ state >> 15;
            }
        }
        std::uint64_t words[STREAMS * L / 2], hash = 0;
        std::memcpy(words, states, sizeof words);
        for (const std::uint64_t word : words) hash = mix(hash, word);
        chunks[chunk] = hash;
    });
    std::uint64_t hash = 0;
    for (const std::uint64_t chunk : chunks) hash = mix(hash, chunk);
    return hash;
}

template <class Method>
void pack(const Method& method, float* packed) {
    Convolution p = method.problem();
    if (!p.centre) return method.pack(packed);
    const Floats w = p.weight;
    const Buffer sum = allocate(w.size());
    p.weight = {sum.get(), w.n, w.c, w.h, w.w, i64(w.c) * w.h * w.w, i64(w.h) * w.w, w.w, 1};
    float* target = sum.get();
    for (int o = 0; o < w.n; ++o)
        for (int i = 0; i < w.c; ++i) {
            for (int y = 0; y < w.h; ++y)
                for (int x = 0; x < w.w; ++x) *target++ = *w.at(o, y, x, i) * p.weight_gain;
            *p.weight.at(o, w.h / 2, w.w / 2, i) += *p.centre.at(o, 0, 0, i) * p.centre_gain;
        }
    p.weight_gain = 1;
    typename Method::Packer(p).pack(packed);
}

template <class Method>
std::shared_ptr<const WeightCache::Packed> packed_weights(const Method& method) {
    const Convolution& p = method.problem();
    WeightCache& cache = *p.cache;
    const Floats& w = p.weight;
    const Geometry& g = p.geometry;
    const WeightCache::Key key{reinterpret_cast<i64>(w.data),
                               w.n,
                               w.c,
                               w.h,
                               w.sn,
                               w.sc,
                               w.sh,
                               w.sw,
                               g.stride,
                               g.dilation,
                               g.transposed,
                               method.points,
                               L};
    const float gains[] = {p.weight_gain, p.centre_gain};
    std::uint64_t hash;
    std::memcpy(&hash, gains, sizeof hash);
    hash ^= hash_of(w) + (p.centre ? 3 * hash_of(p.centre) : 0);
    const std::lock_guard<std::mutex> lock(cache.mutex);
    auto& form = cache.forms[key];
    if (!form || form->hash != hash) {
        form.reset();
        Buffer values = allocate(method.weights(), Lifetime::LONG);
        pack(method, values.get());
        form = std::make_shared<const WeightCache::Packed>(WeightCache::Packed{hash, std::move(values)});
    }
    return form;
}

}  // namespace fastfill::ISA
