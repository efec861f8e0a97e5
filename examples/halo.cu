// Halo exchange: a Jacobi solver on 4,096 x 4,096 floats, cut into 2 x 2 tiles. Each rank runs all the steps in one
// kernel, and after each step puts a row to one neighbour and, by a strided put, a column to the other.
//
//   nvcc -arch=native examples/halo.cu -Iinclude -Ltarget/release -lpeal -o halo
//   ./halo --path tcp --ranks processes --iterations 50
#include "support/rank.cuh"

constexpr uint32_t RANKS = 4, SIDE = 4096, TILE = SIDE / 2;

// A square of cells in a frame that is one cell wide. The frame holds the neighbours' edges, or stays 0.
template <uint32_t CELLS> struct Grid {
    static constexpr uint32_t PITCH = CELLS + 2;
    float at[PITCH][PITCH];

    // Sets the cells, and the frame where it lies inside the whole. The grid starts at `top`, `left` of the whole.
    __device__ void start(uint32_t top, uint32_t left) {
        for (uint32_t y = blockIdx.x; y < PITCH; y += gridDim.x) {
            for (uint32_t x = threadIdx.x; x < PITCH; x += blockDim.x) {
                const uint32_t row = top + y - 1, column = left + x - 1;
                if (row < SIDE && column < SIDE) at[y][x] = hash(0, row * SIDE + column) % 65536 / 65536.f;
            }
        }
    }

    __device__ void relax(const Grid &last) {
        for (uint32_t y = 1 + blockIdx.x; y <= CELLS; y += gridDim.x) {
            for (uint32_t x = 1 + threadIdx.x; x <= CELLS; x += blockDim.x)
                at[y][x] = ((last.at[y - 1][x] + last.at[y + 1][x]) + (last.at[y][x - 1] + last.at[y][x + 1])) / 4;
        }
    }
};

using Tile = Grid<TILE>;
using Whole = Grid<SIDE>;

template <class G> __global__ void start(G *grid, uint32_t top, uint32_t left) { grid->start(top, left); }
__global__ void relax_whole(Whole *next, const Whole *last) { next->relax(*last); }

struct Signals {
    unsigned long long blocks_done; // By this rank's own blocks, over all steps.
    uint64_t edges[2];              // From both neighbours, over even steps and over odd ones.
};

// Rank r has the tile in row `r / 2` and column `r % 2`. Steps alternate between its two copies.
struct Solver {
    peal_window_t tiles, signals;
    uint32_t rank, steps;
    Fault *fault;
    uint64_t *ended_ns;
};

__device__ uint64_t cell(uint32_t copy, uint32_t y, uint32_t x) {
    return copy * sizeof(Tile) + (y * Tile::PITCH + x) * sizeof(float);
}

// An edge goes into the frame on the neighbour's opposite side.
__device__ uint32_t edge_of(bool is_first) { return is_first ? TILE : 1; }
__device__ uint32_t frame_beyond(bool is_first) { return is_first ? 0 : TILE + 1; }

__device__ peal_status_t put_row(const Solver &solver, uint32_t copy, uint64_t signal) {
    const uint32_t neighbour = solver.rank ^ 2;
    const bool is_top = solver.rank < 2;
    return peal_put_signal_block(peal_window_at(solver.tiles, neighbour), cell(copy, frame_beyond(is_top), 1),
                                 peal_window_local(solver.tiles), cell(copy, edge_of(is_top), 1), TILE * sizeof(float),
                                 peal_window_at(solver.signals, neighbour), signal, PEAL_SIGNAL_OP_ADD, 1, 0, 0);
}

__device__ peal_status_t put_column(const Solver &solver, uint32_t copy, uint64_t signal) {
    const uint32_t neighbour = solver.rank ^ 1, stride = Tile::PITCH * sizeof(float);
    const bool is_left = solver.rank % 2 == 0;
    return peal_put_strided_signal_block(peal_window_at(solver.tiles, neighbour), cell(copy, 1, frame_beyond(is_left)),
                                         stride, peal_window_local(solver.tiles), cell(copy, 1, edge_of(is_left)),
                                         stride, sizeof(float), TILE, peal_window_at(solver.signals, neighbour), signal,
                                         PEAL_SIGNAL_OP_ADD, 1, 0, 0);
}

// Nothing flushes: a neighbour's next edge shows that it has received this one, and has done with the one before.
__global__ void __launch_bounds__(BLOCK_THREADS) solve(const __grid_constant__ Solver solver) {
    auto wait = [&](uint64_t signal, uint64_t least) {
        return peal_wait_signal_block(solver.signals, signal, PEAL_CMP_GE, least, PATIENCE_NS, nullptr);
    };
    for (uint32_t step = 0; step < solver.steps; step++) {
        const uint32_t next = (step + 1) % 2;
        part_of<Tile>(solver.tiles)[next].relax(part_of<Tile>(solver.tiles)[step % 2]);

        // A barrier among this rank's blocks. Unlike a loop of our own, peal's wait has a deadline and applies
        // arrivals.
        __syncthreads();
        if (threadIdx.x == 0) {
            __threadfence();
            atomicAdd(&part_of<Signals>(solver.signals)->blocks_done, 1);
        }
        solver.fault->check(wait(offsetof(Signals, blocks_done), uint64_t(step + 1) * gridDim.x), step);

        const uint64_t edges = offsetof(Signals, edges) + next * sizeof(uint64_t);
        if (blockIdx.x == 0) solver.fault->check(put_row(solver, next, edges), step);
        if (blockIdx.x == gridDim.x - 1) solver.fault->check(put_column(solver, next, edges), step);
        solver.fault->check(wait(edges, 2 * (step / 2 + 1)), step);
        if (blockIdx.x == 0 && threadIdx.x == 0) solver.ended_ns[step] = clock_ns();
    }
}

// Solves the whole on this rank alone, a launch for each step, and compares the tile with its part of that.
bool equals_one_rank_run(Rank &rank, const Tile *tile, uint32_t top, uint32_t left, uint32_t steps) {
    Whole *wholes = rank.allocate<Whole>(2);
    start<<<rank.blocks(SIDE), BLOCK_THREADS, 0, rank.stream>>>(wholes, 0, 0);
    for (uint32_t step = 0; step < steps; step++)
        relax_whole<<<rank.blocks(SIDE), BLOCK_THREADS, 0, rank.stream>>>(wholes + (step + 1) % 2, wholes + step % 2);
    const std::vector<float> wanted = rank.download(wholes[steps % 2].at[top + 1], TILE * Whole::PITCH);
    const std::vector<float> found = rank.download(tile->at[1], TILE * Tile::PITCH);
    for (uint32_t y = 0; y < TILE; y++) {
        if (std::memcmp(&found[y * Tile::PITCH + 1], &wanted[y * Whole::PITCH + left + 1], TILE * sizeof(float)))
            return false;
    }
    return true;
}

int main(int argc, char **argv) {
    Options options(argc, argv);
    Job job = Job::from(options, RANKS);
    const uint32_t steps = options.iterations(1000);
    options.refuse_the_rest();
    // On a queued path a column is a request for each cell.
    job.settings = {{"channels", "1"}, {"queue_depth", std::to_string(4 * TILE)}};

    Rank::run(job, [&](Rank &rank) {
        const uint32_t top = rank.number / 2 * TILE, left = rank.number % 2 * TILE;
        const peal_win_t *tiles = rank.share(2 * sizeof(Tile)), *signals = rank.share(sizeof(Signals));
        const Solver solver{peal_win_handle(tiles),        peal_win_handle(signals), rank.number, steps, rank.fault,
                            rank.allocate<uint64_t>(steps)};
        start<<<rank.blocks(TILE), BLOCK_THREADS, 0, rank.stream>>>(part_of<Tile>(tiles), top, left);
        Rank::load(solve);
        rank.meet();

        solve<<<rank.blocks(TILE), BLOCK_THREADS, 0, rank.stream>>>(solver);
        rank.meet();

        if (!equals_one_rank_run(rank, part_of<Tile>(tiles) + steps % 2, top, left, steps))
            fail("the tile of rank " + std::to_string(rank.number), "it differs from the one-rank run");
        rank.meet();
        if (rank.number == 0)
            rank.print_times("halo, " + std::to_string(steps) + " steps", rank.periods(solver.ended_ns, steps));
    });
}
