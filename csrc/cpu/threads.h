// Threads, from the OpenMP pool that PyTorch uses. Nothing may throw inside `parallel`, so allocate before it.
#pragma once

#include <atomic>

#include "simd.h"

// Declared here because Apple's compiler has OpenMP but not its header.
extern "C" int omp_get_max_threads() noexcept;
extern "C" int omp_get_num_threads() noexcept;
extern "C" int omp_get_thread_num() noexcept;

namespace fastfill::ISA {

struct Range {
    i64 begin, end;
    i64 size() const { return end - begin; }
};

// One of `size` threads that work together.
struct Team {
    int rank = 0, size = 1;

    Range shard(Range all) const {
        return {all.begin + all.size() * rank / size, all.begin + all.size() * (rank + 1) / size};
    }

    void wait() const {
        if (size > 1) {
#pragma omp barrier
        }
    }
};

// Waking a thread costs as much as moving some thousands of floats.
inline int threads_for(i64 floats) { return int(std::clamp<i64>(floats >> 14, 1, omp_get_max_threads())); }

// Subnormal numbers, which vanishing gradients produce, take x86 a hundred times longer.
class FlushSubnormals {
#if defined(__x86_64__)
public:
    FlushSubnormals() { _mm_setcsr(before_ | 0x8040); }
    ~FlushSubnormals() { _mm_setcsr(before_); }

private:
    unsigned before_ = _mm_getcsr();
#endif
};

template <class Work>
void parallel(int threads, Work&& work) {
    // Always the whole pool: OpenMP ends the threads that a smaller team leaves out.
#pragma omp parallel if (threads > 1)
    {
        [[maybe_unused]] const FlushSubnormals flush;
        work(Team{omp_get_thread_num(), omp_get_num_threads()});
#if defined(__AVX2__)
        _mm_sfence();  // for `stream`
#endif
    }
}

// How many ranks `parallel(threads, ...)` may use.
inline int ranks(int threads) { return threads > 1 ? omp_get_max_threads() : 1; }

// Calls work(task, rank) for each task. Threads take runs of them as they come free.
template <class Work>
void for_each(i64 tasks, int threads, Work&& work) {
    std::atomic<i64> next{0};
    parallel(tasks > 1 ? threads : 1, [&](Team team) {
        const i64 run = std::max<i64>(tasks / (8 * team.size), 1);
        for (i64 first; (first = next.fetch_add(run, std::memory_order_relaxed)) < tasks;)
            for (i64 task = first; task < std::min(first + run, tasks); ++task) work(task, team.rank);
    });
}

// Calls work(n, y) for each row.
template <class Work>
void for_each_row(const Floats& image, Work&& work) {
    for_each(i64(image.n) * image.h, threads_for(image.size()),
             [&](i64 row, int) { work(int(row / image.h), int(row % image.h)); });
}

// A block of floats for each rank.
class Scratch {
public:
    Scratch() = default;
    Scratch(int threads, i64 floats) : each_(round_up(floats, 16)), all_(allocate(each_ * ranks(threads))) {}
    float* operator[](int rank) const { return all_.get() + rank * each_; }

private:
    i64 each_ = 0;
    Buffer all_;
};

}  // namespace fastfill::ISA
