// The bytes that the benchmarks move, and their check.
//
// A `Link` is one direction between two `Ranks` on one GPU, with
//     Link(Ranks &, unsigned sender, size_t bytes);
//     Buffers buffers;
//     Device device;  // what kernels call; each call returns 0 for success
#pragma once

#include "harness.cuh"

// The size of a token in expert dispatch.
constexpr unsigned TOKEN_BYTES = 7168;

// Who makes each call: a lone thread, or a warp.
enum class Level { THREAD = 1, WHOLE_WARP = WARP };

// Differs from word to word, and has no zero byte, since destinations start as zeros.
__device__ inline uint64_t pattern(uint64_t word) { return (word + 1) * 0x9e37'79b9'7f4a'7c15 | 0x0101'0101'0101'0101; }

__global__ void fill_with_pattern(uint64_t *words, size_t count) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        words[i] = pattern(i);
}

// Counts the words that differ from the pattern less its first `skipped` bytes, which are under 8. The pattern
// starts again after each `period` of words.
__global__ void count_wrong(const uint64_t *words, size_t count, unsigned skipped, size_t period, Outcome *outcome) {
    unsigned wrong = 0;
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        uint64_t next = skipped == 0 ? 0 : pattern(i + 1) << (64 - 8 * skipped);
        wrong += words[i] != (pattern(i < period ? i : i % period) >> 8 * skipped | next);
    }
    if (wrong != 0) atomicAdd(&outcome->wrong, wrong);
}

// A source at the sender, and a destination and a signal at the receiver.
struct Buffers {
    // The source is longer, for transfers that skip its first bytes.
    static constexpr size_t SOURCE_EXTRA = 16;
    static constexpr unsigned BLOCKS = 1024, THREADS = 256;

    uint64_t *src, *dst, *signal;
    size_t bytes;

    void fill_source() const {
        fill_with_pattern<<<BLOCKS, THREADS>>>(src, (bytes + SOURCE_EXTRA) / sizeof *src);
        CUDA(cudaDeviceSynchronize());
    }

    void clear_receiver() const {
        CUDA(cudaMemset(dst, 0, bytes));
        CUDA(cudaMemset(signal, 0, sizeof *signal));
    }

    void check_destination(unsigned skipped, size_t period, Outcome *outcome) const {
        count_wrong<<<BLOCKS, THREADS>>>(dst, bytes / sizeof *dst, skipped, period, outcome);
        CUDA(cudaGetLastError());
    }
};
