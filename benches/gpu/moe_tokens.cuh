// The tokens of moe.cuh: their routes, their bytes, and what the experts make of them. All values are small integers,
// so every step is exact.
#pragma once
#include "../../examples/support/check.cuh"

#include <vector>

constexpr uint32_t MOE_RANKS = 2, MOST_TOP_K = 8, UNROUTED = ~0u;

struct Shape {
    // `tokens` is the most that a rank sends, and `experts`, of all ranks, is a power of two.
    uint32_t tokens, hidden, top_k, experts;

    // A dispatched token is a header, a byte for each column, and a float that scales each group of columns.
    static constexpr uint32_t HEADER_WORDS = 4, GROUP = 128;
    __host__ __device__ uint32_t first_scale() const { return HEADER_WORDS + hidden / 4; }
    __host__ __device__ uint32_t token_words() const { return first_scale() + hidden / GROUP; }
    __host__ __device__ uint32_t token_bytes() const { return token_words() * 4; }

    // An expert's result is a bfloat16 for each column, eight to a vector.
    __host__ __device__ uint32_t result_vectors() const { return hidden / 8; }
    __host__ __device__ uint32_t result_bytes() const { return hidden * 2; }
};

constexpr Shape REAL{128, 7168, 8, 64};

class Token {
  public:
    __host__ __device__ Token(uint32_t iteration, uint32_t rank, uint32_t number)
        : iteration_(iteration), rank_(rank), number_(number), seed_(hash(hash(iteration, rank), number)) {}

    // Its k-th choice. An odd step makes them all differ, and one in 32 is left out.
    __host__ __device__ uint32_t expert(Shape shape, uint32_t k) const {
        if (k >= shape.top_k || hash(~seed_, k) % 32 == 0) return UNROUTED;
        return (seed_ + k * (seed_ >> 16 | 1)) & (shape.experts - 1);
    }

    __host__ __device__ static float weight(uint32_t k) { return (k + 1) / 64.f; }

    // Four columns, each under 64.
    __host__ __device__ uint32_t values(uint32_t quad) const { return hash(seed_, quad) & 0x3f3f'3f3f; }
    __host__ __device__ float scale(uint32_t group) const { return 1 + hash(seed_ + 1, group) % 2; }

    // One word of its message.
    __device__ uint32_t word(Shape shape, uint32_t index) const {
        if (index < Shape::HEADER_WORDS) return index == 0 ? number_ : index == 1 ? iteration_ : rank_;
        if (index < shape.first_scale()) return values(index - Shape::HEADER_WORDS);
        return __float_as_uint(scale(index - shape.first_scale()));
    }

    // What combining must give, worked out with no message and no bfloat16.
    std::vector<float> reference(Shape shape) const {
        std::vector<float> sums(shape.hidden);
        for (uint32_t k = 0; k < shape.top_k; k++) {
            uint32_t chosen = expert(shape, k);
            for (uint32_t column = 0; chosen != UNROUTED && column < shape.hidden; column++) {
                uint8_t value = values(column / 4) >> column % 4 * 8;
                sums[column] += weight(k) * (value * scale(column / Shape::GROUP) + chosen);
            }
        }
        return sums;
    }

  private:
    uint32_t iteration_, rank_, number_, seed_;
};

// An expert's work on eight columns: it adds its number to each. A bfloat16 is the upper half of a float.
__device__ inline uint4 apply_expert(uint2 values, float scale, uint32_t expert) {
    auto one = [=](uint32_t bits) { return __float_as_uint((bits & 0xff) * scale + expert); };
    auto two = [=](uint32_t bits) { return one(bits) >> 16 | one(bits >> 8); };
    return make_uint4(two(values.x), two(values.x >> 16), two(values.y), two(values.y >> 16));
}

// Adds four bfloat16, weighted, to their sums.
__device__ inline void accumulate(float4 &sums, uint32_t first_two, uint32_t last_two, float weight) {
    sums.x += weight * __uint_as_float(first_two << 16);
    sums.y += weight * __uint_as_float(first_two & 0xffff'0000);
    sums.z += weight * __uint_as_float(last_two << 16);
    sums.w += weight * __uint_as_float(last_two & 0xffff'0000);
}
