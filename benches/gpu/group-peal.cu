// `barrier` and `allreduce`: microseconds for a whole kernel, with every rank on this GPU, beside raw pointers.
#include "../../examples/allreduce.cuh"
#include "replay.cuh"

constexpr uint32_t MOST_RANKS = 8, BARRIER_THREADS = 128;

struct BarrierPart {
    uint64_t arrivals[MOST_RANKS], count, stamps[MOST_RANKS];
};

struct Parts {
    BarrierPart *at[MOST_RANKS];
    uint32_t me, size;
};

struct PealBarrier {
    peal_group_t group;

    __device__ peal_status_t pass(const Parts &) const { return peal_barrier_block(group, TIMEOUT_NS); }
};

template <Scope scope> struct RawBarrier {
    __device__ peal_status_t pass(const Parts &parts) const {
        BarrierPart *mine = parts.at[parts.me];
        const uint64_t count = mine->count + 1;
        __syncthreads();
        if (threadIdx.x < parts.size) {
            raw::set<scope>(&parts.at[threadIdx.x]->arrivals[parts.me], count);
            raw::wait<scope>(&mine->arrivals[threadIdx.x], count);
        }
        if (threadIdx.x == 0) mine->count = count;
        __syncthreads();
        return PEAL_OK;
    }
};

template <class Barrier> __global__ void pass(const __grid_constant__ Parts parts, Barrier barrier, Fault *fault) {
    fault->check(barrier.pass(parts), 0);
}

// Each rank in turn is late, and every rank must see its stamp after the barrier.
template <class Barrier>
__global__ void check_passes(const __grid_constant__ Parts parts, Barrier barrier, Fault *fault) {
    const uint64_t first = parts.at[parts.me]->stamps[parts.me] + 1;
#pragma unroll 1
    for (uint32_t half = 0; half < 2 * parts.size; half++) {
        const uint64_t stamp = first + half / 2;
        if (half == 2 * parts.me) __nanosleep(50'000);
        __syncthreads();
        if (threadIdx.x < parts.size && half % 2 == 0) parts.at[threadIdx.x]->stamps[parts.me] = stamp;
        if (threadIdx.x < parts.size && half % 2 == 1)
            fault->check_data(parts.at[parts.me]->stamps[threadIdx.x] == stamp, half);
        fault->check(barrier.pass(parts), half);
    }
}

template <Scope scope> void measure_barriers(Harness &harness, uint32_t size) {
    const std::string name = std::to_string(size) + "r", mode = scope == Scope::SYSTEM ? "system" : "";
    if (!harness.wants({"barrier", name, mode, "peal"}) && !harness.wants({"barrier", name, mode, "raw"})) return;
    Parts parts{{}, 0, size};
    auto prepare = [&](Rank &rank) { parts.at[rank.number] = part_of<BarrierPart>(rank.share(sizeof(BarrierPart))); };
    Job job{size};
    job.settings = {{"system_scope", scope == Scope::SYSTEM ? "yes" : "no"}};
    with_ranks(job, prepare, [&](const std::vector<Rank *> &ranks) {
        auto measure = [&](const char *impl, auto make) {
            using Barrier = decltype(make(*ranks[0]));
            auto launcher = [&](auto kernel) {
                Rank::load(kernel);
                return [&, kernel](Rank &rank) {
                    parts.me = rank.number;
                    kernel<<<1, BARRIER_THREADS, 0, rank.stream>>>(parts, make(rank), rank.fault);
                };
            };
            measure_replays(harness, {"barrier", name, mode, impl, "us"}, ranks, launcher(pass<Barrier>),
                            launcher(check_passes<Barrier>));
        };
        require_no_spill("barrier", pass<RawBarrier<scope>>);
        measure("peal", [](Rank &rank) { return PealBarrier{rank.group()}; });
        measure("raw", [](Rank &) { return RawBarrier<scope>{}; });
    });
}

struct RawReduce {
    char *here, *at[REDUCE_RANKS];

    __device__ peal_status_t send_warp(uint32_t rank, uint64_t to, uint64_t from, uint64_t signal,
                                       uint64_t step) const {
        raw::copy<2>(at[rank] + to, here + from, sizeof(Slice), threadIdx.x % WARP, WARP);
        __syncwarp();
        if (threadIdx.x % WARP == 0) raw::set(at[rank] + signal, step);
        return PEAL_OK;
    }

    // The kernel's barrier passes the acquire on.
    __device__ peal_status_t wait_warp(uint64_t signal, uint64_t step) const {
        if (threadIdx.x % WARP == 0) raw::wait(here + signal, step);
        return PEAL_OK;
    }
};

void measure_all_reduce(Harness &harness) {
    ReduceViews views[REDUCE_RANKS];
    RawReduce pointers;
    auto prepare = [&](Rank &rank) {
        const peal_win_t *win = rank.share(sizeof(ReducePart));
        views[rank.number] = rank.open<ReduceViews>(win);
        pointers.at[rank.number] = part_of<char>(win);
    };
    with_ranks({REDUCE_RANKS}, prepare, [&](const std::vector<Rank *> &ranks) {
        auto measure = [&](const char *impl, auto make) {
            Rank::load(all_reduce<decltype(make(0))>);
            auto launch = [&](Rank &rank) {
                auto part = reinterpret_cast<ReducePart *>(pointers.here = pointers.at[rank.number]);
                all_reduce<<<SLICES, REDUCE_THREADS, 0, rank.stream>>>(part, make(rank.number), rank.number,
                                                                       rank.fault);
            };
            // The kernel checks every sum itself.
            measure_replays(harness, {"allreduce", "32KiB", "", impl, "us"}, ranks, launch, [](Rank &) {});
        };
        require_no_spill("all_reduce", all_reduce<RawReduce>);
        measure("peal", [&](uint32_t rank) { return views[rank]; });
        measure("raw", [&](uint32_t) { return pointers; });
    });
}

int main(int argc, char **argv) {
    Harness harness(argc, argv);
    for (uint32_t size : {4u, MOST_RANKS}) {
        measure_barriers<Scope::GPU>(harness, size);
        measure_barriers<Scope::SYSTEM>(harness, size);
    }
    measure_all_reduce(harness);
    return harness.exit_code();
}
