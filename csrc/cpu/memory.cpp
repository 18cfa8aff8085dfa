#include "memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <list>
#include <map>
#include <mutex>
#include <new>

namespace fastfill {
namespace {

constexpr std::size_t LINE = 64;
constexpr std::size_t ARENA = std::size_t(512) << 20;  // of address space; only what is touched takes memory
#ifdef __SANITIZE_ADDRESS__
constexpr std::size_t POOLED = ~std::size_t(0);  // the sanitizer must see the ends of every block
#else
constexpr std::size_t POOLED = 32 << 10;  // malloc does well with less than this
#endif

// First fit in address order, which keeps the touched part of an arena small and warm in the cache.
class Pool {
public:
    char* take(std::size_t bytes) {
        const std::lock_guard<std::mutex> lock(mutex_);
        for (Arena& arena : arenas_)
            if (char* block = arena.take(bytes)) return block;
        const std::size_t size = std::max(bytes, ARENA);
        void* base = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (base == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
        madvise(base, size, MADV_HUGEPAGE);
#endif
        char* start = static_cast<char*>(base);
        return arenas_.emplace_back(Arena{start, size, 0, {{start, size}}}).take(bytes);
    }

    void give(char* block, std::size_t bytes) {
        const std::lock_guard<std::mutex> lock(mutex_);
        const auto arena = std::find_if(arenas_.begin(), arenas_.end(), [&](const Arena& each) {
            return block >= each.base && block < each.base + each.size;
        });
        arena->give(block, bytes);
        // One idle arena stays for the next call.
        const auto idle = std::count_if(arenas_.begin(), arenas_.end(), [](const Arena& each) { return !each.used; });
        if (!arena->used && (idle > 1 || arena->size > ARENA)) {
            munmap(arena->base, arena->size);
            arenas_.erase(arena);
        }
    }

    std::size_t used() {
        const std::lock_guard<std::mutex> lock(mutex_);
        std::size_t total = 0;
        for (const Arena& arena : arenas_) total += arena.used;
        return total;
    }

    std::mutex& mutex() { return mutex_; }

private:
    struct Arena {
        char* base;
        std::size_t size, used;
        std::map<char*, std::size_t> gaps;

        char* take(std::size_t bytes) {
            const auto gap = std::find_if(gaps.begin(), gaps.end(), [&](auto& each) { return each.second >= bytes; });
            if (gap == gaps.end()) return nullptr;
            char* block = gap->first;
            if (gap->second > bytes) gaps.emplace(block + bytes, gap->second - bytes);
            gaps.erase(gap);
            used += bytes;
            return block;
        }

        void give(char* block, std::size_t bytes) {
            used -= bytes;
            const auto gap = gaps.emplace(block, bytes).first;
            merge_with_next(gap);
            if (gap != gaps.begin()) merge_with_next(std::prev(gap));
        }

        void merge_with_next(std::map<char*, std::size_t>::iterator gap) {
            const auto next = std::next(gap);
            if (next == gaps.end() || gap->first + gap->second != next->first) return;
            gap->second += next->second;
            gaps.erase(next);
        }
    };

    std::mutex mutex_;
    std::list<Arena> arenas_;
};

// Never destroyed, because tensors can outlive this library's static objects.
Pool& pool(Lifetime lifetime) {
    static Pool* const pools = new Pool[2];
    return pools[int(lifetime)];
}

void lock_pools() {
    pool(Lifetime::BRIEF).mutex().lock();
    pool(Lifetime::LONG).mutex().lock();
}

void unlock_pools() {
    pool(Lifetime::LONG).mutex().unlock();
    pool(Lifetime::BRIEF).mutex().unlock();
}

// Any thread may be freeing a tensor during a fork, and the child must not inherit a pool that it has locked.
[[maybe_unused]] const int at_fork = pthread_atfork(lock_pools, unlock_pools, unlock_pools);

}  // namespace

Buffer allocate(std::size_t floats, Lifetime lifetime) {
    if (floats > std::size_t(1) << 46) throw std::bad_alloc();
    std::size_t bytes = floats * sizeof(float);
    if (bytes < POOLED) return {static_cast<float*>(operator new(bytes, std::align_val_t(LINE))), {bytes, lifetime}};
    bytes = (bytes + LINE - 1) / LINE * LINE;
    return {reinterpret_cast<float*>(pool(lifetime).take(bytes)), {bytes, lifetime}};
}

std::size_t bytes_in_use(Lifetime lifetime) { return pool(lifetime).used(); }

void Release::operator()(float* block) const {
    if (bytes < POOLED)
        operator delete(block, std::align_val_t(LINE));
    else
        pool(lifetime).give(reinterpret_cast<char*>(block), bytes);
}

}  // namespace fastfill
