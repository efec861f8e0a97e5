// A model NIC: one block for each queue polls the doorbell record, checks every request, and writes the collapsed
// completion entry at once. It moves no data, so a rate against it is the GPU's cost of posting, not a network's.
//
// Like a NIC it reads through no multiprocessor's cache. So it needs no fence, which would empty the cache of the
// posters beside it.
#pragma once

#include "harness.cuh"

constexpr unsigned DEPTH = 1024, SLOT_BYTES = 64, PUT_BYTES = 8;
constexpr unsigned BLOCK = 256;

// What the requests of one queue must carry. Put number n has the offset n * PUT_BYTES at both ends.
// `benches/src/lib.rs` has the same structure.
struct Names {
    uint64_t remote_base, local_base;
    uint32_t remote_key, local_key, qp_number;
};

inline Names names_of(unsigned queue) {
    uint64_t apart = uint64_t(queue) << 32;
    return {0x7100'0000'1000 + apart, 0x7200'0000'2000 + apart, 0x1a2b00 + queue, 0x3c4d00 + queue, 0x5100 + queue};
}

// Where the NIC finds one queue. `benches/src/lib.rs` has the same structure.
struct Port {
    Names names;
    const void *slots;
    const uint32_t *record;
    void *completion;
};

// A completion entry ends with `[index of the newest finished request:16][signature:8][opcode:4][owner:4]`.
constexpr unsigned COMPLETION_BYTES = 64, COMPLETION_LAST_WORD = 15;

// Sets up, for a peer, the entry of a queue that has finished nothing.
inline void reset_completion(void *entry) {
    static_cast<uint32_t *>(entry)[COMPLETION_LAST_WORD] = __builtin_bswap32(0xffff'00f0);
}

namespace nic {

constexpr uint32_t OPCODE_WRITE = 0x08, SEGMENTS = 3;

__device__ inline uint32_t swap_bytes(uint32_t word) { return __byte_perm(word, 0, 0x0123); }

__device__ inline uint64_t address(uint32_t high, uint32_t low) {
    return uint64_t(swap_bytes(high)) << 32 | swap_bytes(low);
}

__device__ inline uint4 load_segment(const uint4 *segment) {
    uint4 words;
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(segment)
                 : "memory");
    return words;
}

struct Request {
    uint4 control, remote, local;

    __device__ void load(const Port &port, uint32_t index) {
        auto slot = static_cast<const uint4 *>(port.slots) + index % DEPTH * (SLOT_BYTES / sizeof(uint4));
        control = load_segment(slot), remote = load_segment(slot + 1), local = load_segment(slot + 2);
    }

    // Ticks off the put, unless anything about the request is wrong.
    __device__ bool accept(const Names &names, uint32_t index, uint8_t *seen, uint32_t puts) const {
        uint64_t offset = address(remote.x, remote.y) - names.remote_base;
        bool right = (swap_bytes(control.x) == ((index & 0xffff) << 8 | OPCODE_WRITE)) &
                     (swap_bytes(control.y) == (names.qp_number << 8 | SEGMENTS)) &
                     (swap_bytes(remote.z) == names.remote_key) & (swap_bytes(local.x) == PUT_BYTES) &
                     (swap_bytes(local.y) == names.local_key) &
                     (address(local.z, local.w) == names.local_base + offset) & (offset % PUT_BYTES == 0) &
                     (offset / PUT_BYTES < puts);
        if (right) seen[offset / PUT_BYTES] = 1;
        return right;
    }
};

// How many requests the record shows beyond `done`; 0 if none come in time.
__device__ inline uint32_t await_requests(const Port &port, uint32_t done) {
    uint64_t deadline = now_ns() + TIMEOUT_NS;
    uint32_t record;
    do {
        asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(record) : "l"(port.record) : "memory");
    } while (uint16_t(swap_bytes(record) - done) == 0 && now_ns() < deadline);
    return uint16_t(swap_bytes(record) - done);
}

__device__ inline void complete(const Port &port, uint32_t done) {
    auto word = static_cast<uint32_t *>(port.completion) + COMPLETION_LAST_WORD;
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(word), "r"(swap_bytes((done - 1) << 16)) : "memory");
}

// Serves `requests` on one queue, with a whole block. `seen` has a byte for each of the `puts` of all queues.
__device__ inline void serve(Port port, uint32_t requests, uint8_t *seen, uint32_t puts, Outcome *outcome) {
    __shared__ uint32_t announced;
    uint32_t done = 0;
    while (done < requests) {
        if (threadIdx.x == 0) announced = await_requests(port, done);
        __syncthreads();
        uint32_t end = done + announced;
        if (end == done || end - done > DEPTH) break;
        while (done != end) {
            // With two requests a thread in flight, half the ring takes one trip to memory.
            uint32_t first = done + threadIdx.x, second = first + BLOCK;
            Request one, two;
            if (first < end) one.load(port, first);
            if (second < end) two.load(port, second);
            bool right = first >= end || one.accept(port.names, first, seen, puts);
            right &= second >= end || two.accept(port.names, second, seen, puts);
            // The barrier takes a value made from the slots, so they have been read before they are given back.
            int wrong = __syncthreads_count(!right);
            done = min(end, done + 2 * BLOCK);
            if (threadIdx.x == 0) complete(port, done);
            if (threadIdx.x == 0 && wrong != 0) atomicAdd(&outcome->wrong, wrong);
        }
    }
    if (threadIdx.x != 0) return;
    outcome->ended();
    if (done != requests) atomicAdd(&outcome->wrong, 1);
}

// There were as many requests as puts, so if none is missing, each came exactly once.
__global__ void count_missing(const uint8_t *seen, uint32_t puts, Outcome *outcome) {
    for (uint32_t put = blockIdx.x * blockDim.x + threadIdx.x; put < puts; put += gridDim.x * blockDim.x)
        if (seen[put] == 0) atomicAdd(&outcome->wrong, 1);
}

} // namespace nic
