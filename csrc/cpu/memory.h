// Memory for results, scratch space and packed weights.
//
// malloc hands large blocks back to the system, and faulting them in again costs more than most kernels do. These
// come from arenas of huge pages that stay mapped.
#pragma once

#include <cstddef>
#include <memory>

namespace fastfill {

// Packed weights live long. They have arenas of their own, so that they do not fragment those of the activations.
enum class Lifetime { BRIEF, LONG };

struct Release {
    std::size_t bytes = 0;
    Lifetime lifetime = Lifetime::BRIEF;
    void operator()(float* block) const;
};

using Buffer = std::unique_ptr<float[], Release>;

// Uninitialised, and aligned to a cache line.
Buffer allocate(std::size_t floats, Lifetime lifetime = Lifetime::BRIEF);

// What the arenas have handed out.
std::size_t bytes_in_use(Lifetime lifetime);

}  // namespace fastfill
