// The workload of `moe`: kernels in the shape of expert dispatch and combine, as a user would write them with views.
//
// Nothing flushes, and no rank waits at a barrier. A rank starts an iteration only when every expert has answered its
// last, and an expert answers only when every rank has sent it a count. So by the time a buffer is written again, its
// last contents have arrived and been used.
#pragma once
#include "../../examples/support/rank.cuh"
#include "moe_tokens.cuh"

// As many as a context has by default. The floor has no channels, so a division for them would be charged to peal.
constexpr uint32_t MOE_CHANNELS = 8;

// All that the kernels ask of peal. The floor puts raw pointers in its place.
struct PealWire {
    peal_local_view_t local;
    peal_remote_view_t at[MOE_RANKS];

    __device__ static PealWire of(peal_window_t window) {
        PealWire wire{peal_view(peal_window_local(window)), {}};
        for (uint32_t rank = 0; rank < MOE_RANKS; rank++) wire.at[rank] = peal_view(peal_window_at(window, rank));
        return wire;
    }
    __device__ peal_status_t put_warp(uint32_t rank, uint64_t to, uint64_t from, uint32_t bytes, uint32_t channel,
                                      bool defers) const {
        return peal_put_warp(at[rank], to, local, from, bytes, channel, PEAL_ALIGNED | (defers ? PEAL_DEFER : 0));
    }
    // A warp writes where `place` says, and then commits.
    __device__ peal_status_t place(uint32_t rank, uint64_t to, uint64_t from, uint32_t bytes, void **pointer) const {
        return peal_put_pointer(at[rank], to, local, from, bytes, pointer);
    }
    __device__ peal_status_t commit_warp(uint32_t rank, uint64_t to, uint64_t from, uint32_t bytes, uint32_t channel,
                                         bool defers) const {
        return peal_put_warp(at[rank], to, local, from, bytes, channel, PEAL_IN_PLACE | (defers ? PEAL_DEFER : 0));
    }
    __device__ peal_status_t add(uint32_t rank, uint64_t signal, uint64_t value, uint32_t channel) const {
        return peal_signal_add(at[rank], signal, value, channel, 0);
    }
    // As in the floor, only thread 0 learns the outcome.
    __device__ peal_status_t wait_block(uint64_t signal, uint64_t least, uint64_t *seen) const {
        const peal_status_t status =
            threadIdx.x == 0 ? peal_wait_signal(local, signal, PEAL_CMP_GE, least, PATIENCE_NS, seen) : PEAL_OK;
        __syncthreads();
        return status;
    }
};

// Offsets into a rank's window. Iterations alternate between two copies of what peers write. A `lane` is one local
// expert's traffic with one rank: `local expert * MOE_RANKS + rank`.
class Layout {
  public:
    explicit Layout(Shape shape) : shape_(shape) {
        const uint64_t slots = shape.experts * shape.tokens;
        send_ = COUNTS + 2 * shape.experts * sizeof(uint64_t);
        recv_ = send_ + shape.tokens * shape.token_bytes();
        results_ = recv_ + 2 * slots * shape.token_bytes();
        back_ = results_ + slots * shape.result_bytes();
        bytes = back_ + 2 * slots * shape.result_bytes();
    }

    uint64_t bytes;

    // Signals: how many experts have answered so far, and one more than the tokens in a lane.
    __device__ uint64_t answers(uint32_t iteration) const { return iteration % 2 * sizeof(uint64_t); }
    __device__ uint64_t count(uint32_t iteration, uint32_t lane) const {
        return COUNTS + row(iteration, lane) * sizeof(uint64_t);
    }

    __device__ uint64_t send(uint32_t token) const { return send_ + token * shape_.token_bytes(); }
    __device__ uint64_t recv(uint32_t iteration, uint32_t lane, uint32_t slot) const {
        return recv_ + uint64_t(row(iteration, lane) * shape_.tokens + slot) * shape_.token_bytes();
    }
    __device__ uint64_t result(uint32_t lane, uint32_t slot) const {
        return results_ + uint64_t(lane * shape_.tokens + slot) * shape_.result_bytes();
    }
    __device__ uint64_t back(uint32_t iteration, uint32_t expert, uint32_t token) const {
        return back_ + uint64_t(row(iteration, expert) * shape_.tokens + token) * shape_.result_bytes();
    }

  private:
    static constexpr uint64_t COUNTS = 128;
    __device__ uint32_t row(uint32_t iteration, uint32_t nth) const { return iteration % 2 * shape_.experts + nth; }

    Shape shape_;
    uint64_t send_, recv_, results_, back_;
};

// One rank's side of the exchange. Expert e lives on rank `e % MOE_RANKS`, as its local expert `e / MOE_RANKS`.
struct Moe {
    Moe(Rank &self, char *window, Shape shape, uint32_t tokens, uint32_t iterations)
        : shape(shape), layout(shape), rank(self.number), tokens(tokens), blocks(self.blocks(shape.experts)),
          window(window), fault(self.fault), iteration_of_block(self.allocate<uint32_t>(blocks)),
          blocks_done(self.allocate<uint32_t>(1)), slots_taken(self.upload(std::vector<uint32_t>(shape.experts, 1))),
          received(self.allocate<uint32_t>(shape.experts)), combined(self.allocate<float>(shape.tokens * shape.hidden)),
          ended_ns(self.allocate<uint64_t>(iterations)) {}

    Shape shape;
    Layout layout;
    uint32_t rank, tokens, blocks;
    char *window;
    Fault *fault;
    // The kernels count the iterations themselves, so that a graph can replay them.
    uint32_t *iteration_of_block;
    // An expert's slots are counted from 1, so that the count is its signal's value.
    uint32_t *blocks_done, *slots_taken, *received;
    float *combined;
    uint64_t *ended_ns;

    template <class T> __device__ T *at(uint64_t offset) const { return reinterpret_cast<T *>(window + offset); }
    __device__ uint32_t channel(uint32_t expert) const { return expert / MOE_RANKS % MOE_CHANNELS; }
    // This rank's lane at an expert, and the expert that serves one of this rank's lanes.
    __device__ uint32_t lane_at(uint32_t expert) const { return expert / MOE_RANKS * MOE_RANKS + rank; }
    __device__ uint32_t expert_of(uint32_t lane) const { return lane / MOE_RANKS * MOE_RANKS + rank; }

    // Whether the last iteration's sums are the CPU's, bit for bit.
    bool equals_reference(Rank &self, uint32_t iteration) const {
        std::vector<float> found = self.download(combined, shape.tokens * shape.hidden);
        for (uint32_t token = 0; token < tokens; token++) {
            std::vector<float> wanted = Token(iteration, rank, token).reference(shape);
            if (std::memcmp(&found[token * shape.hidden], wanted.data(), shape.hidden * sizeof(float))) return false;
        }
        return true;
    }
};

// The block makes its tokens, and then a warp puts each to each expert that it chose.
template <class Wire> __device__ void send_tokens(const Moe &moe, const Wire &wire, uint32_t iteration) {
    const Shape shape = moe.shape;
    for (uint32_t number = blockIdx.x; number < moe.tokens; number += gridDim.x) {
        const Token token(iteration, moe.rank, number);
        for (uint32_t i = threadIdx.x; i < shape.token_words(); i += blockDim.x)
            moe.at<uint32_t>(moe.layout.send(number))[i] = token.word(shape, i);
    }
    __syncthreads();
    for (uint32_t choice = threadIdx.x / LANES;; choice += blockDim.x / LANES) {
        const uint32_t number = blockIdx.x + choice / MOST_TOP_K * gridDim.x;
        if (number >= moe.tokens) return;
        const uint32_t expert = Token(iteration, moe.rank, number).expert(shape, choice % MOST_TOP_K);
        if (expert == UNROUTED) continue;
        const uint32_t slot =
            __shfl_sync(~0u, threadIdx.x % LANES == 0 ? atomicAdd(&moe.slots_taken[expert], 1) : 0, 0) - 1;
        const uint64_t to = moe.layout.recv(iteration, moe.lane_at(expert), slot), from = moe.layout.send(number);
        const bool defers = slot % 4 != 3;
        moe.fault->check(wire.put_warp(expert % MOE_RANKS, to, from, shape.token_bytes(), moe.channel(expert), defers),
                         iteration);
    }
}

// The block that finishes last tells each expert its count. A signal follows all that was put on its channel before
// it, by any block.
template <class Wire> __device__ void send_counts(const Moe &moe, const Wire &wire, uint32_t iteration) {
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
        // These order every block's puts before the last block's signals.
        __threadfence();
        is_last = atomicInc(moe.blocks_done, gridDim.x - 1) == gridDim.x - 1;
        __threadfence();
    }
    const uint32_t expert = threadIdx.x;
    if (!__syncthreads_or(is_last) || expert >= moe.shape.experts) return;
    const uint32_t count_plus_one = atomicExch(&moe.slots_taken[expert], 1);
    const uint64_t signal = moe.layout.count(iteration, moe.lane_at(expert));
    moe.fault->check(wire.add(expert % MOE_RANKS, signal, count_plus_one, moe.channel(expert)), iteration);
}

template <class Wire> __device__ void receive_tokens(const Moe &moe, const Wire &wire, uint32_t iteration) {
    for (uint32_t lane = blockIdx.x; lane < moe.shape.experts; lane += gridDim.x) {
        uint64_t count_plus_one = 1;
        moe.fault->check(wire.wait_block(moe.layout.count(iteration, lane), 1, &count_plus_one), iteration);
        if (threadIdx.x == 0) {
            moe.received[lane] = count_plus_one - 1;
            // No peer adds to it again before this rank has answered.
            *moe.at<uint64_t>(moe.layout.count(iteration, lane)) = 0;
        }
    }
}

// By a warp. Each lane starts several loads before it needs the first.
__device__ inline void run_expert(Shape shape, uint32_t expert, const uint32_t *message, uint4 *result) {
    constexpr uint32_t LOADS = 7;
    for (uint32_t first = threadIdx.x % LANES; first < shape.result_vectors(); first += LOADS * LANES) {
        uint2 values[LOADS];
        float scales[LOADS];
#pragma unroll
        for (uint32_t nth = 0; nth < LOADS; nth++) {
            const uint32_t i = min(first + nth * LANES, shape.result_vectors() - 1);
            values[nth] = reinterpret_cast<const uint2 *>(message + Shape::HEADER_WORDS)[i];
            scales[nth] = __uint_as_float(message[shape.first_scale() + i * 8 / Shape::GROUP]);
        }
#pragma unroll
        for (uint32_t nth = 0; nth < LOADS; nth++) {
            const uint32_t i = first + nth * LANES;
            if (i < shape.result_vectors()) result[i] = apply_expert(values[nth], scales[nth], expert);
        }
    }
}

// A warp works on each token of a lane and writes the result in place; then the block says that this expert has
// answered.
template <class Wire> __device__ void send_results(const Moe &moe, const Wire &wire, uint32_t iteration) {
    for (uint32_t lane = blockIdx.x; lane < moe.shape.experts; lane += gridDim.x) {
        const uint32_t expert = moe.expert_of(lane), owner = lane % MOE_RANKS, count = moe.received[lane];
        for (uint32_t slot = threadIdx.x / LANES; slot < count; slot += blockDim.x / LANES) {
            const uint32_t *message = moe.at<uint32_t>(moe.layout.recv(iteration, lane, slot));
            const uint64_t to = moe.layout.back(iteration, expert, message[0]), from = moe.layout.result(lane, slot);
            const uint32_t bytes = moe.shape.result_bytes();
            void *result;
            peal_status_t status = wire.place(owner, to, from, bytes, &result);
            if (status == PEAL_OK) {
                run_expert(moe.shape, expert, message, static_cast<uint4 *>(result));
                status = wire.commit_warp(owner, to, from, bytes, moe.channel(expert), /*defers*/ slot % 4 != 3);
            }
            moe.fault->check(status, iteration);
        }
        __syncthreads();
        if (threadIdx.x == 0)
            moe.fault->check(wire.add(owner, moe.layout.answers(iteration), 1, moe.channel(expert)), iteration);
    }
}

// A thread sums eight columns of a token over the experts that it chose.
template <class Wire> __device__ void sum_results(const Moe &moe, const Wire &wire, uint32_t iteration) {
    const Shape shape = moe.shape;
    uint64_t seen;
    moe.fault->check(wire.wait_block(moe.layout.answers(iteration), (iteration / 2 + 1) * shape.experts, &seen),
                     iteration);
    const uint32_t vectors = shape.result_vectors();
    for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < moe.tokens * vectors; i += gridDim.x * blockDim.x) {
        const uint32_t number = i / vectors, vector = i % vectors;
        const Token token(iteration, moe.rank, number);
        uint4 results[MOST_TOP_K] = {};
#pragma unroll
        for (uint32_t k = 0; k < MOST_TOP_K; k++) {
            const uint32_t expert = token.expert(shape, k);
            if (expert == UNROUTED) continue;
            results[k] = moe.at<uint4>(moe.layout.back(iteration, expert, number))[vector];
        }
        float4 low = {}, high = {};
#pragma unroll
        for (uint32_t k = 0; k < MOST_TOP_K; k++) {
            accumulate(low, results[k].x, results[k].y, Token::weight(k));
            accumulate(high, results[k].z, results[k].w, Token::weight(k));
        }
        reinterpret_cast<float4 *>(moe.combined)[2 * i] = low;
        reinterpret_cast<float4 *>(moe.combined)[2 * i + 1] = high;
    }
}

template <class Wire>
__global__ void __launch_bounds__(BLOCK_THREADS)
    dispatch(const __grid_constant__ Moe moe, const __grid_constant__ Wire wire) {
    const uint32_t iteration = moe.iteration_of_block[blockIdx.x];
    send_tokens(moe, wire, iteration);
    send_counts(moe, wire, iteration);
    receive_tokens(moe, wire, iteration);
}

template <class Wire>
__global__ void __launch_bounds__(BLOCK_THREADS)
    combine(const __grid_constant__ Moe moe, const __grid_constant__ Wire wire) {
    const uint32_t iteration = moe.iteration_of_block[blockIdx.x];
    send_results(moe, wire, iteration);
    sum_results(moe, wire, iteration);
    if (threadIdx.x == 0) moe.iteration_of_block[blockIdx.x] = iteration + 1;
    if (threadIdx.x == 0 && blockIdx.x == 0) moe.ended_ns[iteration] = clock_ns();
}

// Puts one iteration on the stream.
template <class Wire> void launch_iteration(const Moe &moe, const Wire &wire, cudaStream_t stream) {
    for (auto kernel : {dispatch<Wire>, combine<Wire>}) kernel<<<moe.blocks, BLOCK_THREADS, 0, stream>>>(moe, wire);
}
