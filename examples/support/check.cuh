// Ending the program when a call fails or data is wrong, on the host or in a kernel.
#pragma once
#include <peal.h>

#include <cstdio>
#include <cstdlib>
#include <string>

[[noreturn]] inline void fail(const std::string &what, const std::string &why) {
    std::fprintf(stderr, "%s: %s\n", what.c_str(), why.c_str());
    // Kernels may still be waiting, and the exit handlers would wait for them.
    std::_Exit(EXIT_FAILURE);
}

inline void check(peal_status_t status, const char *call) {
    if (status != PEAL_OK) fail(call, peal_last_error());
}

inline void check(cudaError_t error, const char *call) {
    if (error != cudaSuccess) fail(call, cudaGetErrorString(error));
}

#define CHECK(call) check(call, #call)

// Where a kernel says what went wrong. It is in pinned memory, so the host hears of it while the kernel runs.
struct alignas(16) Fault {
    uint32_t line; // 0 while all is well.
    peal_status_t status;
    uint32_t iteration, block;

    __device__ void check(peal_status_t returned, uint32_t when, uint32_t where = __builtin_LINE()) {
        if (returned != PEAL_OK) report(returned, when, where);
    }

    __device__ void check_data(bool is_right, uint32_t when, uint32_t where = __builtin_LINE()) {
        if (!is_right) report(PEAL_OK, when, where);
    }

    std::string describe() const {
        return std::string(status == PEAL_OK ? "wrong data" : peal_status_string(status)) + " at line " +
               std::to_string(line) + ", in iteration " + std::to_string(iteration) + " of block " +
               std::to_string(block);
    }

  private:
    __device__ void report(peal_status_t returned, uint32_t when, uint32_t where) {
        // One store, so that the reports of several threads do not mix.
        *reinterpret_cast<uint4 *>(this) = make_uint4(where, returned, when, blockIdx.x);
        __threadfence_system();
    }
};

// Test data: each bit of the result depends on every bit of both arguments.
__host__ __device__ inline uint32_t hash(uint32_t seed, uint32_t index) {
    uint32_t bits = seed + (index + 1) * 0x9e37'79b9;
    bits = (bits ^ bits >> 16) * 0x85eb'ca6b;
    bits = (bits ^ bits >> 13) * 0xc2b2'ae35;
    return bits ^ bits >> 16;
}
