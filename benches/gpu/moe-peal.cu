// `moe`: microseconds for one dispatch and combine of moe.cuh, with both ranks on this GPU.
// The same kernels run through peal's mapped path and through raw pointers.
#define PEAL_PATHS PEAL_PATHS_MAPPED
#include "moe.cuh"
#include "raw.cuh"

// What one would write for two ranks on one GPU with no library: no checks, no deadline, and fences of GPU scope.
struct RawWire {
    char *here, *at[MOE_RANKS];

    __device__ peal_status_t put_warp(uint32_t rank, uint64_t to, uint64_t from, uint32_t bytes, uint32_t, bool) const {
        __syncwarp();
        raw::copy<7>(at[rank] + to, here + from, bytes, threadIdx.x % WARP, WARP);
        __syncwarp();
        return PEAL_OK;
    }

    __device__ peal_status_t place(uint32_t rank, uint64_t to, uint64_t, uint32_t, void **pointer) const {
        *pointer = at[rank] + to;
        return PEAL_OK;
    }

    __device__ peal_status_t commit_warp(uint32_t, uint64_t, uint64_t, uint32_t, uint32_t, bool) const {
        return PEAL_OK;
    }

    __device__ peal_status_t add(uint32_t rank, uint64_t signal, uint64_t value, uint32_t) const {
        raw::add(at[rank] + signal, value);
        return PEAL_OK;
    }

    // Only thread 0 learns the value, which is all that the kernels need.
    __device__ peal_status_t wait_block(uint64_t signal, uint64_t least, uint64_t *seen) const {
        if (threadIdx.x == 0) *seen = raw::wait(here + signal, least);
        __syncthreads();
        return PEAL_OK;
    }
};

// A run replays a graph several times, and its first replay is not timed: the ranks start apart.
constexpr uint32_t ITERATIONS_OF_GRAPH = 20, REPLAYS = 11, ITERATIONS_OF_RUN = ITERATIONS_OF_GRAPH * REPLAYS;
constexpr uint32_t MOST_RUNS = 64;

struct Side {
    Rank *rank;
    const Moe *moe;
    PealWire peal;
};

// `iterations` is how many the sides have run so far.
template <class MakeWire>
void measure_moe(Harness &harness, const char *impl, const Side (&sides)[MOE_RANKS], uint32_t &iterations,
                 MakeWire make_wire) {
    std::vector<cudaGraphExec_t> graphs;
    for (const Side &side : sides) {
        const auto wire = make_wire(side);
        Rank::load(dispatch<decltype(make_wire(side))>);
        Rank::load(combine<decltype(make_wire(side))>);
        graphs.push_back(side.rank->capture([&] {
            for (uint32_t i = 0; i < ITERATIONS_OF_GRAPH; i++) launch_iteration(*side.moe, wire, side.rank->stream);
        }));
    }
    harness.measure({"moe", "real", "", impl, "us"}, [&] {
        const uint32_t first = iterations + ITERATIONS_OF_GRAPH - 1;
        iterations += ITERATIONS_OF_RUN;
        if (iterations > MOST_RUNS * ITERATIONS_OF_RUN) die("moe", "there is no room for the times of more runs");
        for (uint32_t replay = 0; replay < REPLAYS; replay++) {
            for (const Side &side : sides) CUDA(cudaGraphLaunch(graphs[side.rank->number], side.rank->stream));
        }
        for (const Side &side : sides) side.rank->finish();
        bool is_exact = true;
        for (const Side &side : sides) is_exact &= side.moe->equals_reference(*side.rank, iterations - 1);
        const std::vector<uint64_t> ns = sides[0].rank->download(sides[0].moe->ended_ns + first, iterations - first);
        return Sample{(ns.back() - ns.front()) / 1e3 / (ns.size() - 1), is_exact ? "" : "the sums are not the CPU's"};
    });
}

int main(int argc, char **argv) {
    Harness harness(argc, argv);
    Side sides[MOE_RANKS];
    Rank::run({MOE_RANKS}, [&](Rank &rank) {
        const peal_win_t *win = rank.share(Layout(REAL).bytes);
        const PealWire wire = rank.open<PealWire>(win);
        const Moe moe(rank, part_of<char>(win), REAL, REAL.tokens, MOST_RUNS * ITERATIONS_OF_RUN);
        sides[rank.number] = {&rank, &moe, wire};
        rank.meet();
        // One thread drives both ranks, while the other stands still.
        if (rank.number == 0) {
            uint32_t iterations = 0;
            require_no_spill("dispatch", dispatch<RawWire>);
            require_no_spill("combine", combine<RawWire>);
            measure_moe(harness, "peal", sides, iterations, [](const Side &side) { return side.peal; });
            measure_moe(harness, "raw", sides, iterations, [&](const Side &side) {
                return RawWire{side.moe->window, {sides[0].moe->window, sides[1].moe->window}};
            });
        }
        rank.barrier();
    });
    return harness.exit_code();
}
