// `copy` and `pingpong` over peal's mapped path, through views and through handles; and their floors.
#include "copy.cuh"
#include "pages.cuh"
#include "pingpong.cuh"
#include "raw.cuh"

// With `BY_VALUE`, a round trip's word comes from a register.
template <uint32_t FLAGS, bool BY_VALUE = false> struct ViewLink : PealLink {
    struct Device : Views {
        __device__ int put_warp(uint64_t dst_offset, uint64_t src_offset, uint64_t bytes, unsigned channel) const {
            return peal_put_warp(dst, dst_offset, src, src_offset, bytes, channel, FLAGS);
        }

        template <Level> __device__ int put_signal(uint64_t offset) const {
            if constexpr (BY_VALUE)
                return peal_put_value_signal(dst, offset, pattern(offset / 8), 8, signal, 0, PEAL_SIGNAL_OP_ADD, 1, 0,
                                             0);
            else
                return peal_put_signal(dst, offset, src, offset, 8, signal, 0, PEAL_SIGNAL_OP_ADD, 1, 0, 0);
        }

        template <Level> __device__ int wait(uint64_t count) const {
            return peal_wait_signal(arrived, 0, PEAL_CMP_GE, count, TIMEOUT_NS, nullptr);
        }
    };

    ViewLink(Ranks &ranks, unsigned sender, size_t bytes)
        : PealLink(ranks, sender, bytes), device{views_of(PealLink::device)} {}

    Device device;
};

template <Scope scope, bool BY_VALUE> struct RawLink : PealLink {
    struct Device : Buffers {
        template <Level> __device__ int put_signal(uint64_t offset) const {
            dst[offset / 8] = BY_VALUE ? pattern(offset / 8) : src[offset / 8];
            raw::add<scope>(signal, 1);
            return 0;
        }

        template <Level> __device__ int wait(uint64_t count) const { return raw::wait<scope>(signal, count) < count; }
    };

    RawLink(Ranks &ranks, unsigned sender, size_t bytes) : PealLink(ranks, sender, bytes), device{buffers} {
        require_no_spill("pingpong", bounce<Level::THREAD, Device>);
    }

    Device device;
};

// Each thread has a packet. A block answers only when it has read all of the other's, and adds 1 to each.
__global__ void bounce_packets(peal_remote_view_t there, peal_local_view_t at_second, peal_remote_view_t back,
                               peal_local_view_t at_first, Outcome *outcome) {
    const peal_remote_view_t out = blockIdx.x == 0 ? there : back;
    const peal_local_view_t in = blockIdx.x == 0 ? at_first : at_second;
    const uint64_t offset = threadIdx.x * 16;
    uint64_t value = pattern(threadIdx.x);
    int status = 0;
    cooperative_groups::this_grid().sync();
    if (threadIdx.x == 0) outcome->started();
#pragma unroll 1
    for (unsigned sent = 0, due = blockIdx.x; due <= ROUND_TRIPS; sent++, due++) {
        if (due != 0) status |= peal_wait_packet(in, offset, due, TIMEOUT_NS, &value);
        if (blockDim.x > 1 ? __syncthreads_or(status) : status) break;
        if (sent < ROUND_TRIPS) status = peal_put_packet(out, offset, value + 1, sent + 1, 0, 0);
    }
    outcome->ended();
    outcome->check(status);
    if (value != pattern(threadIdx.x) + 2 * ROUND_TRIPS - blockIdx.x) atomicAdd(&outcome->wrong, 1);
}

void measure_packets(Harness &harness, const Label &label, PealLink::Ranks &ranks, unsigned packets) {
    auto views = [](const PealLink &link) {
        return views_of({link.landing, link.landing, link.device.dst, link.device.dst});
    };
    measure_at_places<PealLink>(
        harness, label, ranks, packets * 16, [&](const PealLink &there, const PealLink &back, Outcome *outcome) {
            const Views first = views(there), second = views(back);
            run_together(bounce_packets, 2, packets, first.dst, first.arrived, second.dst, second.arrived, outcome);
        });
}

template <Scope scope> void measure_round_trips(Harness &harness) {
    PealLink::Ranks ranks(PEAL_PATH_MAPPED, "system_scope", scope == Scope::SYSTEM ? "yes" : "no");
    auto label = [](const char *name, const char *impl) {
        return Label{"pingpong", name, scope == Scope::SYSTEM ? "system" : "", impl, "us"};
    };
    measure_round_trip<Level::THREAD, ViewLink<0>>(harness, label("8B", "peal"), ranks);
    measure_round_trip<Level::THREAD, PealLink>(harness, label("8B", "peal-handle"), ranks);
    measure_round_trip<Level::THREAD, RawLink<scope, false>>(harness, label("8B", "raw"), ranks);
    measure_round_trip<Level::THREAD, ViewLink<0, true>>(harness, label("value", "peal"), ranks);
    measure_round_trip<Level::THREAD, RawLink<scope, true>>(harness, label("value", "raw"), ranks);
    measure_packets(harness, label("packet", "peal"), ranks, 1);
    measure_packets(harness, label("packet-1KiB", "peal"), ranks, 128);
}

// Every token is the same one, in shared memory.
__global__ void __launch_bounds__(COPY_THREADS) put_shared_tokens(Views link, Outcome *outcome) {
    __shared__ alignas(128) uint64_t token[TOKEN_BYTES / 8];
    if (threadIdx.x < TOKEN_BYTES / 8) token[threadIdx.x] = pattern(threadIdx.x);
    __syncthreads();
#pragma unroll 1
    for (unsigned nth = (blockIdx.x * COPY_THREADS + threadIdx.x) / WARP; nth < COPY_TOKENS;
         nth += gridDim.x * COPY_THREADS / WARP) {
        const uint64_t offset = uint64_t(nth) * TOKEN_BYTES;
        if (!outcome->check(peal_put_shared_warp(link.dst, offset, token, link.src, offset, TOKEN_BYTES, 0, 0))) return;
    }
}

int main(int argc, char **argv) {
    Harness harness(argc, argv);
    measure_round_trips<Scope::GPU>(harness);
    measure_round_trips<Scope::SYSTEM>(harness);

    PealLink::Ranks ranks(PEAL_PATH_MAPPED);
    measure_copies(harness, "peal", ViewLink<0>(ranks, 0, COPY_BYTES), {1});
    const ViewLink<PEAL_ALIGNED> link(ranks, 0, COPY_BYTES);
    const Buffers &buffers = link.buffers;
    measure_copies(harness, "peal", link, {0});
    measure_copies<PealLink>(harness, "peal-handle", link);
    measure_copy(harness, "132b-aligned", "memcpy", buffers, 0, [&](Outcome *) {
        CUDA(cudaMemcpyAsync(buffers.dst, buffers.src, buffers.bytes, cudaMemcpyDeviceToDevice));
    });
    measure_pages(harness, "peal-all", link);
    measure_copy(
        harness, "8b-shared", "peal", buffers, 0,
        [&](Outcome *outcome) { put_shared_tokens<<<8, COPY_THREADS>>>(link.device, outcome); }, TOKEN_BYTES / 8);
    return harness.exit_code();
}
