// The kernel of a one-shot all-reduce: each rank puts its whole input to every rank, and each sums what it gets.
//
// Steps alternate between two sets of buffers. A rank starts a step only when every rank has sent it the one before,
// and so has done with the one before that. So nothing flushes, and no rank waits at a barrier.
#pragma once
#include "support/rank.cuh"

// 32 KiB of floats. A block has a slice of them, and a warp for each rank.
constexpr uint32_t REDUCE_RANKS = 4, SLICES = 32, SLICE_VECTORS = 64, REDUCE_THREADS = REDUCE_RANKS * LANES;

struct Slice {
    float4 vectors[SLICE_VECTORS];
};

// Each rank's part of the window.
struct ReducePart {
    Slice input[2][SLICES], received[2][REDUCE_RANKS][SLICES], sums[SLICES];
    uint64_t steps_of[SLICES][REDUCE_RANKS]; // Signals: how many steps each rank has sent.
    uint32_t steps_done[SLICES];             // The kernel counts for itself, so that a graph can replay it.
};

// All that the kernel asks of peal. The benchmark puts raw pointers in its place.
struct ReduceViews {
    peal_local_view_t local;
    peal_remote_view_t at[REDUCE_RANKS];

    __device__ static ReduceViews of(peal_window_t window) {
        ReduceViews views{peal_view(peal_window_local(window)), {}};
        for (uint32_t rank = 0; rank < REDUCE_RANKS; rank++) views.at[rank] = peal_view(peal_window_at(window, rank));
        return views;
    }
    __device__ peal_status_t send_warp(uint32_t rank, uint64_t to, uint64_t from, uint64_t signal,
                                       uint64_t step) const {
        return peal_put_signal_warp(at[rank], to, local, from, sizeof(Slice), at[rank], signal, PEAL_SIGNAL_OP_SET,
                                    step, 0, PEAL_ALIGNED);
    }
    __device__ peal_status_t wait_warp(uint64_t signal, uint64_t step) const {
        return peal_wait_signal_warp(local, signal, PEAL_CMP_GE, step, PATIENCE_NS, nullptr);
    }
};

// Small whole numbers, so that sums are exact in any order.
__device__ inline float4 input_of(uint32_t rank, uint32_t step, uint32_t vector) {
    const float value = (step * 7 + vector) % 4096 * (rank + 1);
    return make_float4(value, value + 1, value + 2, value + 3);
}

template <class Wire>
__global__ void __launch_bounds__(REDUCE_THREADS, 1)
    all_reduce(ReducePart *part, const __grid_constant__ Wire wire, uint32_t me, Fault *fault) {
    const uint32_t slice = blockIdx.x, peer = threadIdx.x / LANES, i = threadIdx.x, step = part->steps_done[slice] + 1;
    auto offset = [&](const void *member) {
        return static_cast<const char *>(member) - reinterpret_cast<char *>(part);
    };
    if (i < SLICE_VECTORS) part->input[step % 2][slice].vectors[i] = input_of(me, step, slice * SLICE_VECTORS + i);
    __syncthreads();

    fault->check(wire.send_warp(peer, offset(&part->received[step % 2][me][slice]),
                                offset(&part->input[step % 2][slice]), offset(&part->steps_of[slice][me]), step),
                 step);
    fault->check(wire.wait_warp(offset(&part->steps_of[slice][peer]), step), step);
    __syncthreads();

    if (i >= SLICE_VECTORS) return;
    float4 sum = {};
#pragma unroll
    for (uint32_t rank = 0; rank < REDUCE_RANKS; rank++) {
        const float4 value = part->received[step % 2][rank][slice].vectors[i];
        sum = make_float4(sum.x + value.x, sum.y + value.y, sum.z + value.z, sum.w + value.w);
    }
    part->sums[slice].vectors[i] = sum;
    const float wanted = input_of(0, step, slice * SLICE_VECTORS + i).x * (REDUCE_RANKS * (REDUCE_RANKS + 1) / 2);
    fault->check_data(sum.x == wanted && sum.y == wanted + REDUCE_RANKS && sum.z == wanted + 2 * REDUCE_RANKS &&
                          sum.w == wanted + 3 * REDUCE_RANKS,
                      step);
    if (i == 0) part->steps_done[slice] = step;
}
