// `strided`: microseconds for a GEMM on each of two ranks, whose blocks send their tiles to the other and wait for its.
#include "replay.cuh"

// C = A * B is `SIDE` squared, and a thread has 8 x 8 of a block's tile.
constexpr uint32_t RANKS = 2, SIDE = 1024, DEPTH = 512, TILE = 128, TILES = SIDE / TILE * (SIDE / TILE);
constexpr uint32_t THREADS = 256, STEP = 8, PITCH = SIDE * sizeof(float), ROW_BYTES = TILE * sizeof(float);

struct Part {
    // A is kept transposed.
    float a[DEPTH][SIDE], b[DEPTH][SIDE], c[SIDE][SIDE], received[SIDE][SIDE];
    uint64_t arrived[TILES], launches[TILES];
};

struct PealTiles {
    peal_local_t local;
    peal_remote_t other;

    __device__ peal_status_t exchange(uint64_t to, uint64_t from, uint64_t signal, uint64_t count) const {
        peal_status_t sent = peal_put_strided_signal_block(other, to, PITCH, local, from, PITCH, ROW_BYTES, TILE, other,
                                                           signal, PEAL_SIGNAL_OP_ADD, 1, 0, 0);
        return sent != PEAL_OK ? sent : peal_wait_signal_block(local, signal, PEAL_CMP_GE, count, TIMEOUT_NS, nullptr);
    }
};

struct RawTiles {
    char *local, *other;

    __device__ peal_status_t exchange(uint64_t to, uint64_t from, uint64_t signal, uint64_t count) const {
        constexpr uint32_t WARPS = THREADS / WARP, ROWS = TILE / WARPS;
        const uint32_t first = threadIdx.x / WARP * PITCH + threadIdx.x % WARP * sizeof(uint4);
        uint4 rows[ROWS];
        __syncthreads();
#pragma unroll
        for (uint32_t i = 0; i < ROWS; i++)
            rows[i] = *reinterpret_cast<uint4 *>(local + from + first + i * WARPS * PITCH);
#pragma unroll
        for (uint32_t i = 0; i < ROWS; i++)
            *reinterpret_cast<uint4 *>(other + to + first + i * WARPS * PITCH) = rows[i];
        __syncthreads();
        if (threadIdx.x == 0) {
            raw::add(other + signal, 1);
            raw::wait(local + signal, count);
        }
        __syncthreads();
        return PEAL_OK;
    }
};

// Small whole numbers, so that sums are exact.
__device__ float entry(uint32_t rank, uint32_t matrix, uint32_t k, uint32_t i) {
    return hash(2 * rank + matrix, k * SIDE + i) % 8;
}

__global__ void fill(Part *part, uint32_t rank) {
    part->a[blockIdx.x][threadIdx.x] = entry(rank, 0, blockIdx.x, threadIdx.x);
    part->b[blockIdx.x][threadIdx.x] = entry(rank, 1, blockIdx.x, threadIdx.x);
}

// Without the second bound, ptxas spills the sums to leave room for more blocks.
template <class Tiles> __global__ void __launch_bounds__(THREADS, 1) gemm(Part *part, Tiles tiles, Fault *fault) {
    __shared__ float4 a[STEP][TILE / 4], b[STEP][TILE / 4];
    const uint32_t top = blockIdx.x / (SIDE / TILE) * TILE, left = blockIdx.x % (SIDE / TILE) * TILE;
    const uint32_t y = threadIdx.x / 16, x = threadIdx.x % 16, row = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const uint64_t count = part->launches[blockIdx.x] + 1;
    float sums[8][8] = {};
    for (uint32_t first = 0; first < DEPTH; first += STEP) {
        a[row][lane] = reinterpret_cast<float4 *>(&part->a[first + row][top])[lane];
        b[row][lane] = reinterpret_cast<float4 *>(&part->b[first + row][left])[lane];
        __syncthreads();
#pragma unroll
        for (uint32_t k = 0; k < STEP; k++) {
            const float4 of_a[] = {a[k][2 * y], a[k][2 * y + 1]}, of_b[] = {b[k][2 * x], b[k][2 * x + 1]};
#pragma unroll
            for (uint32_t i = 0; i < 64; i++)
                sums[i / 8][i % 8] +=
                    reinterpret_cast<const float *>(of_a)[i / 8] * reinterpret_cast<const float *>(of_b)[i % 8];
        }
        __syncthreads();
    }
#pragma unroll
    for (uint32_t i = 0; i < 16; i++) {
        const float *four = &sums[i / 2][i % 2 * 4];
        reinterpret_cast<float4 *>(&part->c[top + 8 * y + i / 2][left + 8 * x])[i % 2] =
            make_float4(four[0], four[1], four[2], four[3]);
    }
    const uint64_t corner = top * PITCH + left * sizeof(float);
    fault->check(tiles.exchange(offsetof(Part, received) + corner, offsetof(Part, c) + corner,
                                offsetof(Part, arrived) + blockIdx.x * sizeof(uint64_t), count),
                 count);
    if (threadIdx.x == 0) part->launches[blockIdx.x] = count;
}

// Checks what the other rank sent, and clears it for the next run.
__global__ void check_product(Part *part, uint32_t other, Fault *fault) {
    float wanted = 0;
    for (uint32_t k = 0; k < DEPTH; k++) wanted += entry(other, 0, k, blockIdx.x) * entry(other, 1, k, threadIdx.x);
    fault->check_data(part->received[blockIdx.x][threadIdx.x] == wanted, 0);
    part->received[blockIdx.x][threadIdx.x] = 0;
}

int main(int argc, char **argv) {
    Harness harness(argc, argv);
    const peal_win_t *wins[RANKS];
    auto prepare = [&](Rank &rank) {
        wins[rank.number] = rank.share(sizeof(Part));
        fill<<<DEPTH, SIDE, 0, rank.stream>>>(part_of<Part>(wins[rank.number]), rank.number);
    };
    with_ranks({RANKS}, prepare, [&](const std::vector<Rank *> &ranks) {
        Rank::load(check_product);
        auto verify = [&](Rank &rank) {
            check_product<<<SIDE, SIDE, 0, rank.stream>>>(part_of<Part>(wins[rank.number]), 1 - rank.number,
                                                          rank.fault);
        };
        auto measure = [&](const char *impl, auto make) {
            Rank::load(gemm<decltype(make(wins[0], 0))>);
            auto launch = [&](Rank &rank) {
                const peal_win_t *win = wins[rank.number];
                gemm<<<TILES, THREADS, 0, rank.stream>>>(part_of<Part>(win), make(win, 1 - rank.number), rank.fault);
            };
            measure_replays(harness, {"strided", "gemm", "", impl, "us"}, ranks, launch, verify);
        };
        require_no_spill("gemm", gemm<RawTiles>);
        measure("peal", [](const peal_win_t *win, uint32_t other) {
            return PealTiles{peal_region_handle(peal_win_region(win)), peal_import_handle(peal_win_import(win, other))};
        });
        measure("raw", [](const peal_win_t *win, uint32_t other) {
            return RawTiles{part_of<char>(win), static_cast<char *>(peal_import_pointer(peal_win_import(win, other)))};
        });
    });
    return harness.exit_code();
}
