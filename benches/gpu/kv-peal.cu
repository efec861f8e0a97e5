// `kv`: microseconds for the sending kernel of examples/kv.cuh on the mapped path, which makes the lists, puts them and
// signals; and for one contiguous cudaMemcpy of as many bytes.
#define PEAL_PATHS PEAL_PATHS_MAPPED
#include "../../examples/kv.cuh"
#include "harness.cuh"

constexpr uint32_t MOST_TRANSFERS = 64, MOVED_VECTORS = MOVED_BYTES / sizeof(uint4);

__global__ void check_copy(const uint4 *copy, Fault *fault) {
    bool is_right = true;
    for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < MOVED_VECTORS; i += gridDim.x * blockDim.x)
        is_right &= equal(copy[i], content(i));
    fault->check_data(is_right, 0);
}

// All runs on the stream of one rank, whose `finish` ends the program if a kernel finds wrong data.
void measure_kv(Harness &harness, Rank &rank, Kv prefill, Kv decode) {
    prefill.fault = decode.fault = rank.fault;
    uint4 *copy = rank.allocate<uint4>(MOVED_VECTORS);
    cudaEvent_t start, end;
    CUDA(cudaEventCreate(&start));
    CUDA(cudaEventCreate(&end));
    auto time = [&](auto move, auto verify) {
        // The GPU is still clearing when the move is queued, so the time holds none of the host's.
        CUDA(cudaMemsetAsync(copy, 0, MOVED_BYTES, rank.stream));
        CUDA(cudaEventRecord(start, rank.stream));
        move();
        CUDA(cudaEventRecord(end, rank.stream));
        verify();
        rank.finish();
        float ms;
        CUDA(cudaEventElapsedTime(&ms, start, end));
        return Sample{ms * 1e3, ""};
    };

    uint32_t transfers = 0;
    harness.measure({"kv", "256MiB", "", "peal", "us"}, [&] {
        const uint32_t transfer = transfers++;
        if (transfers > MOST_TRANSFERS) die("kv", "there are no tables for more runs");
        request_pages<<<1, LANES, 0, rank.stream>>>(decode, transfer);
        return time([&] { launch_send_layers(prefill, transfer, rank.stream); },
                    [&] { receive_layers<<<decode.blocks, BLOCK_THREADS, 0, rank.stream>>>(decode, transfer); });
    });
    harness.measure({"kv", "256MiB", "", "memcpy", "us"}, [&] {
        return time(
            [&] { CUDA(cudaMemcpyAsync(copy, prefill.pages, MOVED_BYTES, cudaMemcpyDeviceToDevice, rank.stream)); },
            [&] { check_copy<<<decode.blocks, BLOCK_THREADS, 0, rank.stream>>>(copy, rank.fault); });
    });
    CUDA(cudaEventDestroy(start));
    CUDA(cudaEventDestroy(end));
}

int main(int argc, char **argv) {
    Harness harness(argc, argv);
    const Kv *sides[KV_RANKS];
    Rank::run({KV_RANKS}, [&](Rank &rank) {
        const Kv kv(rank, MOST_TRANSFERS);
        sides[rank.number] = &kv;
        rank.meet();
        if (rank.number == PREFILL) measure_kv(harness, rank, *sides[PREFILL], *sides[DECODE]);
        rank.barrier();
    });
    return harness.exit_code();
}
