// What the floors are made of: raw pointers and flags, with no check and no deadline.
#pragma once

#include "harness.cuh"

// How far a fence reaches. Ranks on two GPUs need the wider scope.
enum class Scope { GPU, SYSTEM };

namespace raw {

// By `threads` threads, of which the caller is number `rank`. It starts `LOADS` loads before the first store.
template <int LOADS> __device__ void copy(void *to, const void *from, unsigned bytes, unsigned rank, unsigned threads) {
    uint4 *dst = static_cast<uint4 *>(to) + rank;
    const uint4 *src = static_cast<const uint4 *>(from) + rank;
#pragma unroll 1
    for (int left = int(bytes / sizeof(uint4)) - int(rank); left > 0; left -= LOADS * threads) {
        // Every element is set. One that is set only under a predicate would hold its registers from the kernel's
        // start.
        uint4 loaded[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++) loaded[i] = int(i * threads) < left ? src[i * threads] : uint4{};
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            if (int(i * threads) < left) dst[i * threads] = loaded[i];
        }
        src += LOADS * threads;
        dst += LOADS * threads;
    }
}

// These two pair with the acquire in `wait`.
template <Scope scope = Scope::GPU> __device__ void add(void *flag, uint64_t value) {
    if constexpr (scope == Scope::GPU)
        asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
    else
        asm volatile("red.release.sys.global.add.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

template <Scope scope = Scope::GPU> __device__ void set(void *flag, uint64_t value) {
    if constexpr (scope == Scope::GPU)
        asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
    else
        asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

// One acquire after the last poll is faster than one in each.
template <Scope scope = Scope::GPU> __device__ uint64_t wait(const void *flag, uint64_t least) {
    uint64_t seen;
    do {
        if constexpr (scope == Scope::GPU)
            asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
        else
            asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
    } while (seen < least);
    if constexpr (scope == Scope::GPU)
        asm volatile("fence.acquire.gpu;" ::: "memory");
    else
        asm volatile("fence.acquire.sys;" ::: "memory");
    return seen;
}

} // namespace raw
