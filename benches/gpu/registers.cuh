// `registers`: what a kernel of one call takes, with every argument known only at run time.
#pragma once

#include "harness.cuh"

#include <peal.h>

template <class Remote, class Local, bool IS_ALIGNED>
__global__ void put(Remote dst, uint64_t dst_offset, Local src, uint64_t src_offset, uint64_t bytes, uint32_t channel,
                    uint32_t flags, peal_status_t *status) {
    *status = peal_put_warp(dst, dst_offset, src, src_offset, bytes, channel, IS_ALIGNED ? PEAL_ALIGNED : flags);
}

__global__ void wait_for_signal(peal_local_t signal, uint64_t offset, peal_cmp_t compare, uint64_t value,
                                uint64_t timeout_ns, uint64_t *seen, peal_status_t *status) {
    *status = peal_wait_signal(signal, offset, compare, value, timeout_ns, seen);
}

template <class Kernel> void measure_registers(Harness &harness, const char *name, Kernel *kernel) {
    harness.measure({"registers", name, "", "peal", "registers"}, [&] {
        cudaFuncAttributes attributes;
        CUDA(cudaFuncGetAttributes(&attributes, kernel));
        return Sample{double(attributes.numRegs), attributes.localSizeBytes != 0 ? "it spills" : ""};
    });
}
