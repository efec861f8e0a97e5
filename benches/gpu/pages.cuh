// `copy/1b-block-32KiB`: one block puts a page at a time, through views.
#pragma once

#include "copy.cuh"
#include "peal_link.cuh"

constexpr unsigned PAGE_BYTES = 32 << 10;
static_assert(COPY_BYTES % PAGE_BYTES == 0);

__global__ void __launch_bounds__(COPY_THREADS) put_pages(Views link, Outcome *outcome) {
#pragma unroll 1
    for (uint64_t offset = 0; offset < COPY_BYTES; offset += PAGE_BYTES) {
        if (!outcome->check(peal_put_block(link.dst, offset, link.src, offset, PAGE_BYTES, 0, PEAL_ALIGNED))) return;
    }
}

void measure_pages(Harness &harness, const char *impl, const PealLink &link) {
    const Views views = views_of(link.device);
    measure_copy(harness, "1b-block-32KiB", impl, link.buffers, 0,
                 [&](Outcome *outcome) { put_pages<<<1, COPY_THREADS>>>(views, outcome); });
}
