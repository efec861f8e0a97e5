// `ops`: nanoseconds for each mapped operation that has no benchmark of its own, by handles, at each level. The floor
// does the same with raw pointers, and synchronises the same threads.
#define PEAL_PATHS PEAL_PATHS_MAPPED
#include "peal_link.cuh"
#include "raw.cuh"

constexpr unsigned CALLS = 256, ELEMENTS = 32, ELEMENT_BYTES = 256;
constexpr size_t BYTES = size_t(CALLS) * ELEMENTS * ELEMENT_BYTES;

// Calls a function of peal's at the level of `THREADS`.
#define AT_LEVEL(function, ...)                                                                                        \
    (THREADS == 1      ? function(__VA_ARGS__)                                                                         \
     : THREADS == WARP ? function##_warp(__VA_ARGS__)                                                                  \
     : THREADS == 128  ? function##_warpgroup(__VA_ARGS__)                                                             \
                       : function##_block(__VA_ARGS__))

struct Plan : Buffers {
    PealLink::Device link;
    peal_peer_t peer;
    const peal_list_element_t *list;
};

// What the calls must leave: so many words of the pattern at the destination, and the signal's value.
struct Result {
    size_t words;
    uint64_t signal;
};

template <unsigned THREADS> __device__ void meet() {
    if constexpr (THREADS == WARP) __syncwarp();
    if constexpr (THREADS > WARP) __syncthreads();
}

// Each operation has peal's call, and the floor's part of the first thread, or with `BY_ALL` of each thread.
struct Operation {
    static constexpr bool BY_ALL = false;
};

struct Put : Operation {
    static constexpr Result RESULT{CALLS, 0};
    template <unsigned THREADS> __device__ static bool call(const Plan &p, unsigned i) {
        return AT_LEVEL(peal_put, p.link.dst, 8 * i, p.link.src, 8 * i, 8, 0, 0) == PEAL_OK;
    }
    __device__ static void floor(const Plan &p, unsigned i) { p.dst[i] = __ldcg(&p.src[i]); }
};

// The first thread moves a word from the source to the peer, and the get brings it back.
struct Get : Operation {
    static constexpr Result RESULT{CALLS, 0};
    template <unsigned THREADS> __device__ static bool call(const Plan &p, unsigned i) {
        if (threadIdx.x == 0) p.dst[i] = pattern(i), p.src[i] = 0;
        return AT_LEVEL(peal_get, p.link.src, 8 * i, p.link.dst, 8 * i, 8, 0, 0) == PEAL_OK;
    }
    __device__ static void floor(const Plan &p, unsigned i) {
        p.dst[i] = pattern(i), p.src[i] = 0;
        p.src[i] = __ldcg(&p.dst[i]);
    }
};

struct PutValue : Operation {
    static constexpr Result RESULT{CALLS, 0};
    template <unsigned THREADS> __device__ static bool call(const Plan &p, unsigned i) {
        return AT_LEVEL(peal_put_value, p.link.dst, 8 * i, pattern(i), 8, 0, 0) == PEAL_OK;
    }
    __device__ static void floor(const Plan &p, unsigned i) { p.dst[i] = pattern(i); }
};

struct SignalAdd : Operation {
    static constexpr Result RESULT{0, CALLS};
    template <unsigned THREADS> __device__ static bool call(const Plan &p, unsigned) {
        return AT_LEVEL(peal_signal_add, p.link.signal, 0, 1, 0, 0) == PEAL_OK;
    }
    __device__ static void floor(const Plan &p, unsigned) { raw::add(p.signal, 1); }
};

struct SignalSet : Operation {
    static constexpr Result RESULT{0, CALLS};
    template <unsigned THREADS> __device__ static bool call(const Plan &p, unsigned i) {
        return AT_LEVEL(peal_signal_set, p.link.signal, 0, i + 1, 0, 0) == PEAL_OK;
    }
    __device__ static void floor(const Plan &p, unsigned i) { raw::set(p.signal, i + 1); }
};

struct FetchAdd : Operation {
    static constexpr Result RESULT{0, CALLS};
    template <unsigned THREADS> __device__ static bool call(const Plan &p, unsigned i) {
        uint64_t old;
        return AT_LEVEL(peal_fetch_add, p.link.signal, 0, 1, 0, &old) == PEAL_OK && old == i;
    }
    __device__ static void floor(const Plan &p, unsigned) {
        asm volatile("{ .reg .u64 old; atom.acq_rel.gpu.global.add.u64 old, [%0], 1; }" ::"l"(p.signal) : "memory");
    }
};

struct CompareSwap : Operation {
    static constexpr Result RESULT{0, CALLS};
    template <unsigned THREADS> __device__ static bool call(const Plan &p, unsigned i) {
        uint64_t old;
        return AT_LEVEL(peal_compare_swap, p.link.signal, 0, i, i + 1, 0, &old) == PEAL_OK && old == i;
    }
    __device__ static void floor(const Plan &p, uint64_t i) {
        asm volatile("{ .reg .u64 old; atom.acq_rel.gpu.global.cas.b64 old, [%0], %1, %2; }" ::"l"(p.signal), "l"(i),
                     "l"(i + 1)
                     : "memory");
    }
};

struct Flush : Operation {
    static constexpr Result RESULT{0, 0};
    template <unsigned THREADS> __device__ static bool call(const Plan &p, unsigned) {
        return AT_LEVEL(peal_flush, p.peer, PEAL_ALL_CHANNELS, TIMEOUT_NS) == PEAL_OK;
    }
    __device__ static void floor(const Plan &, unsigned) { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
};

// The waits find their signal there.
struct Wait : Operation {
    static constexpr Result RESULT{0, 0};
    template <unsigned THREADS> __device__ static bool call(const Plan &p, unsigned i) {
        uint64_t seen;
        return AT_LEVEL(peal_wait_signal, p.link.src, 8 * i, PEAL_CMP_GE, 1, 0, &seen) == PEAL_OK && seen == pattern(i);
    }
    __device__ static void floor(const Plan &p, unsigned i) { raw::wait(&p.src[i], 1); }
};

struct WaitAny : Wait {
    template <unsigned THREADS> __device__ static bool call(const Plan &p, unsigned i) {
        uint64_t index;
        return AT_LEVEL(peal_wait_any, p.link.src, 8 * i, 0xf0, PEAL_CMP_GE, 1, 0, &index) == PEAL_OK && index == 4;
    }
};

struct PutList {
    static constexpr bool BY_ALL = true;
    static constexpr Result RESULT{BYTES / 8, 0};
    template <unsigned THREADS> __device__ static bool call(const Plan &p, unsigned i) {
        return AT_LEVEL(peal_put_list, p.list + i * ELEMENTS, ELEMENTS, 0, 0) == PEAL_OK;
    }
    __device__ static void floor(const Plan &p, unsigned i) {
        const unsigned tile = min(blockDim.x, ELEMENT_BYTES / 16);
        for (unsigned nth = threadIdx.x / tile; nth < ELEMENTS; nth += blockDim.x / tile) {
            const peal_list_element_t &element = p.list[i * ELEMENTS + nth];
            raw::copy<4>(p.dst + element.dst_offset / 8, p.src + element.src_offset / 8, element.bytes,
                         threadIdx.x % tile, tile);
        }
    }
};

template <class Op, unsigned THREADS, bool IS_FLOOR>
__global__ void __launch_bounds__(THREADS, 1) repeat(const __grid_constant__ Plan plan, Outcome *outcome) {
    bool is_right = true;
    if (threadIdx.x == 0) outcome->started();
#pragma unroll 1
    for (unsigned i = 0; i < CALLS; i++) {
        if constexpr (IS_FLOOR) {
            meet<THREADS>();
            if (Op::BY_ALL || threadIdx.x == 0) Op::floor(plan, i);
            meet<THREADS>();
        } else {
            is_right &= Op::template call<THREADS>(plan, i);
        }
    }
    if (threadIdx.x == 0) outcome->ended();
    if (!is_right) atomicAdd(&outcome->wrong, 1);
}

template <class Op, unsigned THREADS>
void measure_at(Harness &harness, const char *name, const char *level, const Plan &plan) {
    DeviceArray<Outcome> outcome(1);
    require_no_spill(name, repeat<Op, THREADS, true>);
    for (bool is_floor : {false, true}) {
        harness.measure({"ops", name, level, is_floor ? "raw" : "peal", "ns"}, [&] {
            outcome.clear();
            plan.clear_receiver();
            (is_floor ? repeat<Op, THREADS, true> : repeat<Op, THREADS, false>)<<<1, THREADS>>>(plan, outcome.get());
            count_wrong<<<1, 1024>>>(plan.dst, Op::RESULT.words, 0, SIZE_MAX, outcome.get());
            count_wrong<<<1, 1024>>>(plan.src, CALLS, 0, SIZE_MAX, outcome.get());
            uint64_t signal;
            CUDA(cudaMemcpy(&signal, plan.signal, sizeof signal, cudaMemcpyDeviceToHost));
            const Outcome seen = outcome.front();
            return Sample{seen.ns() / CALLS, signal == Op::RESULT.signal ? seen.fault() : "the signal is wrong"};
        });
    }
}

template <class Op> void measure(Harness &harness, const char *name, const Plan &plan) {
    measure_at<Op, 1>(harness, name, "thread", plan);
    measure_at<Op, WARP>(harness, name, "warp", plan);
    measure_at<Op, 128>(harness, name, "warpgroup", plan);
    measure_at<Op, 256>(harness, name, "block", plan);
}

int main(int argc, char **argv) {
    Harness harness(argc, argv);
    PealLink::Ranks ranks(PEAL_PATH_MAPPED);
    const PealLink link(ranks, 0, BYTES);
    std::vector<peal_list_element_t> elements;
    for (uint64_t offset = 0; offset < BYTES; offset += ELEMENT_BYTES)
        elements.push_back({link.device.dst, offset, link.device.src, offset, ELEMENT_BYTES});
    DeviceArray<peal_list_element_t> list(elements.size());
    list.write(elements);
    const Plan plan{link.buffers, link.device, link.peer(), list.get()};

    measure<Put>(harness, "put", plan);
    measure<Get>(harness, "get", plan);
    measure<PutValue>(harness, "put_value", plan);
    measure<SignalAdd>(harness, "signal_add", plan);
    measure<SignalSet>(harness, "signal_set", plan);
    measure<FetchAdd>(harness, "fetch_add", plan);
    measure<CompareSwap>(harness, "compare_swap", plan);
    measure<Flush>(harness, "flush", plan);
    measure<Wait>(harness, "wait_signal", plan);
    measure<WaitAny>(harness, "wait_any", plan);
    measure<PutList>(harness, "put_list", plan);
    return harness.exit_code();
}
