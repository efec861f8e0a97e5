// `copy`: gigabytes of payload a second, by mapped warp puts of one token each. The buffers dwarf the GPU's cache.
#pragma once

#include "payload.cuh"

// An H100 has 132 multiprocessors.
constexpr unsigned COPY_THREADS = 1024, COPY_BLOCKS[] = {1, 8, 132};
constexpr unsigned COPY_TOKENS = 132 * (COPY_THREADS / WARP) * 32;
constexpr size_t COPY_BYTES = size_t(COPY_TOKENS) * TOKEN_BYTES;

template <class Device>
__global__ void __launch_bounds__(COPY_THREADS) put_tokens(Device link, unsigned skipped, Outcome *outcome) {
    const unsigned warps = gridDim.x * COPY_THREADS / WARP;
#pragma unroll 1
    for (unsigned token = (blockIdx.x * COPY_THREADS + threadIdx.x) / WARP; token < COPY_TOKENS; token += warps) {
        uint64_t offset = uint64_t(token) * TOKEN_BYTES;
        if (!outcome->check(link.put_warp(offset, offset + skipped, TOKEN_BYTES, 0))) return;
    }
}

// Times `copy`, which queues work on the default stream, with events.
template <class Copy>
void measure_copy(Harness &harness, const std::string &name, const char *impl, const Buffers &buffers, unsigned skipped,
                  Copy copy, size_t period = SIZE_MAX) {
    DeviceArray<Outcome> outcome(1);
    cudaEvent_t start, end;
    CUDA(cudaEventCreate(&start));
    CUDA(cudaEventCreate(&end));
    harness.measure({"copy", name, "", impl, "GB/s"}, [&] {
        // The GPU is still clearing when the copy is queued, so the time holds none of the host's.
        outcome.clear();
        buffers.clear_receiver();
        CUDA(cudaEventRecord(start));
        copy(outcome.get());
        CUDA(cudaEventRecord(end));
        buffers.check_destination(skipped, period, outcome.get());
        std::string fault = outcome.front().fault();
        float ms;
        CUDA(cudaEventElapsedTime(&ms, start, end));
        return Sample{buffers.bytes / (ms * 1e6), fault};
    });
    CUDA(cudaEventDestroy(start));
    CUDA(cudaEventDestroy(end));
}

// `offsets` are the source's distances from alignment.
template <class Link>
void measure_copies(Harness &harness, const char *impl, const Link &link, std::vector<unsigned> offsets = {0, 1}) {
    for (unsigned blocks : COPY_BLOCKS) {
        for (unsigned skipped : offsets) {
            std::string name = std::to_string(blocks) + (skipped == 0 ? "b-aligned" : "b-off1");
            measure_copy(harness, name, impl, link.buffers, skipped, [&](Outcome *outcome) {
                put_tokens<<<blocks, COPY_THREADS>>>(link.device, skipped, outcome);
            });
        }
    }
}
