// `proxy`: GPU threads post to queues in host memory, and a proxy thread carries the puts over the in-process link.
#include "peal_link.cuh"
#include "pingpong.cuh"

// Each sending block has a channel to itself.
constexpr unsigned SENDERS = 8, THREADS = 512;

// Checks in the kernel that saw the signals, and the last words first: those are what a signal could have overtaken.
__device__ void check_arrivals(const uint64_t *words, size_t count, Outcome *outcome) {
    unsigned wrong = 0;
    for (size_t from_end = threadIdx.x; from_end < count; from_end += THREADS) {
        size_t word = count - 1 - from_end;
        wrong += words[word] != pattern(word);
    }
    if (wrong != 0) atomicAdd(&outcome->wrong, wrong);
}

// The last block receives. The time runs from the first put until it has seen every sender's signal.
template <Level level, unsigned BYTES>
__global__ void __launch_bounds__(THREADS)
    stream(PealLink::Device link, uint64_t *arrivals, unsigned puts, Outcome *outcome) {
    cooperative_groups::this_grid().sync();
    if (blockIdx.x == SENDERS) {
        peal_status_t status = peal_wait_signal_block(link.arrived, 0, PEAL_CMP_GE, SENDERS, TIMEOUT_NS, nullptr);
        if (threadIdx.x == 0 && outcome->check(status)) outcome->ended();
        __syncthreads();
        check_arrivals(arrivals, size_t(puts) * BYTES / sizeof *arrivals, outcome);
        return;
    }
    if (threadIdx.x % WARP == 0) outcome->started();
    constexpr unsigned TEAM = unsigned(level);
    const unsigned channel = blockIdx.x;
    int status = 0;
#pragma unroll 1
    for (unsigned put = (blockIdx.x * THREADS + threadIdx.x) / TEAM; put < puts; put += SENDERS * THREADS / TEAM) {
        uint64_t offset = uint64_t(put) * BYTES;
        if constexpr (level == Level::THREAD)
            status = peal_put(link.dst, offset, link.src, offset, BYTES, channel, 0);
        else
            status = link.put_warp(offset, offset, BYTES, channel);
        if (__any_sync(~0u, status != 0)) break;
    }
    outcome->check(status);
    __syncthreads();
    if (threadIdx.x == 0) outcome->check(peal_signal_add(link.signal, 0, 1, channel, 0));
}

// `per_put` is what one put a nanosecond comes to in the label's unit.
template <Level level, unsigned BYTES, unsigned PUTS>
void measure_stream(Harness &harness, const Label &label, PealLink::Ranks &ranks, double per_put) {
    static_assert(PUTS % (SENDERS * THREADS) == 0, "the lanes of a warp must make equally many calls");
    if (!harness.wants(label)) return;
    PealLink link(ranks, 0, size_t(PUTS) * BYTES);
    DeviceArray<Outcome> outcome(1);
    harness.measure(label, [&] {
        outcome.clear();
        link.buffers.clear_receiver();
        run_together(stream<level, BYTES>, SENDERS + 1, THREADS, link.device, link.buffers.dst, PUTS, outcome.get());
        Outcome seen = outcome.front();
        return Sample{per_put * PUTS / seen.ns(), seen.fault()};
    });
}

int main(int argc, char **argv) {
    Harness harness(argc, argv);
    PealLink::Ranks ranks(PEAL_PATH_LOOPBACK);
    auto label = [](const char *name, const char *unit) { return Label{"proxy", name, "", "peal", unit}; };
    measure_stream<Level::THREAD, 8, 1 << 21>(harness, label("8B", "Mops/s"), ranks, 1e3);
    measure_stream<Level::WHOLE_WARP, TOKEN_BYTES, 1 << 15>(harness, label("7168B", "GB/s"), ranks, TOKEN_BYTES);
    measure_round_trip<Level::WHOLE_WARP, PealLink>(harness, label("rtt", "us"), ranks);
    return harness.exit_code();
}
