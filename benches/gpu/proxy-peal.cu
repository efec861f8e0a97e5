// `proxy`: GPU threads post to queues in host memory, and a proxy thread carries the puts over the in-process link.
#include "peal_link.cuh"
#include "pingpong.cuh"

// Each sending block has a channel to itself.
constexpr unsigned SENDERS = 8, SENDER_THREADS = 512;

// Checks in the kernel that saw the signals, and the last words first: those are what a signal could have overtaken.
__device__ void check_arrivals(const uint64_t *words, size_t count, Outcome *outcome) {
    unsigned wrong = 0;
    for (size_t from_end = threadIdx.x; from_end < count; from_end += blockDim.x) {
        size_t word = count - 1 - from_end;
        wrong += words[word] != pattern(word);
    }
    if (wrong != 0) atomicAdd(&outcome->wrong, wrong);
}

// The connections that the senders take in turn, each with its own buffers.
template <unsigned COUNT> struct Links {
    PealLink::Device device[COUNT];
    uint64_t *arrivals[COUNT];
};

// The last block receives. The time runs from the first put until it has seen every sender's signal.
template <Level level, unsigned BYTES, unsigned LINKS, unsigned THREADS>
__global__ void __launch_bounds__(THREADS)
    stream(const __grid_constant__ Links<LINKS> links, unsigned puts_per_link, Outcome *outcome) {
    cooperative_groups::this_grid().sync();
    constexpr unsigned TEAM = unsigned(level), CHANNELS = SENDERS / LINKS;
    if (blockIdx.x == SENDERS) {
        int status = 0;
#pragma unroll 1
        for (unsigned link = 0; link < LINKS && status == 0; link++)
            status = peal_wait_signal_block(links.device[link].arrived, 0, PEAL_CMP_GE, CHANNELS, TIMEOUT_NS, nullptr);
        if (threadIdx.x == 0 && outcome->check(status)) outcome->ended();
        __syncthreads();
        for (unsigned link = LINKS; link-- > 0;)
            check_arrivals(links.arrivals[link], size_t(puts_per_link) * BYTES / sizeof(uint64_t), outcome);
        return;
    }
    if (threadIdx.x >= SENDER_THREADS) return;
    if (threadIdx.x % WARP == 0) outcome->started();
    const PealLink::Device link = links.device[blockIdx.x % LINKS];
    const unsigned channel = blockIdx.x / LINKS;
    int status = 0;
#pragma unroll 1
    for (unsigned put = (channel * SENDER_THREADS + threadIdx.x) / TEAM; put < puts_per_link;
         put += CHANNELS * SENDER_THREADS / TEAM) {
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
template <Level level, unsigned BYTES, unsigned PUTS, unsigned LINKS = 1, unsigned THREADS = SENDER_THREADS>
void measure_stream(Harness &harness, const Label &label, PealLink::Ranks &ranks, double per_put) {
    static_assert(PUTS % (SENDERS * SENDER_THREADS) == 0, "the lanes of a warp must make equally many calls");
    if (!harness.wants(label)) return;
    std::vector<PealLink> owners;
    Links<LINKS> links;
    for (unsigned link = 0; link < LINKS; link++) {
        owners.emplace_back(ranks, 0, size_t(PUTS / LINKS) * BYTES);
        links.device[link] = owners[link].device, links.arrivals[link] = owners[link].buffers.dst;
    }
    DeviceArray<Outcome> outcome(1);
    harness.measure(label, [&] {
        outcome.clear();
        for (PealLink &link : owners) link.buffers.clear_receiver();
        run_together(stream<level, BYTES, LINKS, THREADS>, SENDERS + 1, THREADS, links, PUTS / LINKS, outcome.get());
        Outcome seen = outcome.front();
        return Sample{per_put * PUTS / seen.ns(), seen.fault()};
    });
}

int main(int argc, char **argv) {
    Harness harness(argc, argv);
    auto label = [](const char *name, const char *unit) { return Label{"proxy", name, "", "peal", unit}; };
    {
        PealLink::Ranks ranks(PEAL_PATH_LOOPBACK);
        measure_stream<Level::THREAD, 8, 1 << 21>(harness, label("8B", "Mops/s"), ranks, 1e3);
        measure_stream<Level::WHOLE_WARP, TOKEN_BYTES, 1 << 15>(harness, label("7168B", "GB/s"), ranks, TOKEN_BYTES);
        measure_round_trip<Level::WHOLE_WARP, PealLink>(harness, label("rtt", "us"), ranks);
    }
    // A connection is served by one proxy thread, so four threads need four connections. One block applies all that
    // they bring, so it is as wide as can be.
    PealLink::Ranks ranks(PEAL_PATH_LOOPBACK, "proxy_threads", "4");
    measure_stream<Level::WHOLE_WARP, TOKEN_BYTES, 1 << 15, 4, 1024>(harness, label("7168B-4threads", "GB/s"), ranks,
                                                                     TOKEN_BYTES);
    return harness.exit_code();
}
