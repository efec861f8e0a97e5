// Two ranks in this process, through UCX's CUDA IPC transport. It is called directly, which spares it the lookups of
// its protocol layer, and the mapping is the identity, as peal's is between ranks of one process.
#pragma once

#include "payload.cuh"

#include <uct/api/device/uct_device_impl.h>

class UcxLink {
  public:
    struct Ranks {};

    // The transport looks at no endpoint.
    struct Device {
        const uct_device_mem_elem_t *mapping;
        const char *src;
        uint64_t dst, signal;

        __device__ int put_warp(uint64_t dst_offset, uint64_t src_offset, uint64_t bytes, unsigned) const {
            return uct_cuda_ipc_ep_put<UCS_DEVICE_LEVEL_WARP>(nullptr, mapping, src + src_offset, dst + dst_offset,
                                                              bytes, UCT_DEVICE_FLAG_NODELAY, nullptr);
        }

        template <Level level> __device__ int put_signal(uint64_t offset) const {
            static_assert(level == Level::THREAD);
            ucs_status_t status = uct_cuda_ipc_ep_put<UCS_DEVICE_LEVEL_THREAD>(nullptr, mapping, src + offset,
                                                                               dst + offset, 8, 0, nullptr);
            if (status != UCS_OK) return status;
            return uct_cuda_ipc_ep_atomic_add<UCS_DEVICE_LEVEL_THREAD>(nullptr, mapping, 1, signal,
                                                                       UCT_DEVICE_FLAG_NODELAY, nullptr);
        }

        // UCX has no wait, only this read. Polls are counted, since reading the clock would slow them.
        template <Level> __device__ int wait(uint64_t count) const {
            constexpr unsigned MOST_POLLS = 10'000'000;
#pragma unroll 1
            for (unsigned polls = 0; polls < MOST_POLLS; polls++)
                if (ucs_device_atomic64_read(reinterpret_cast<const uint64_t *>(signal)) >= count) return UCS_OK;
            return UCS_ERR_TIMED_OUT;
        }
    };

    UcxLink(Ranks &, unsigned, size_t bytes)
        : src_((bytes + Buffers::SOURCE_EXTRA) / 8), dst_(bytes / 8), signal_(1), mapping_(1) {
        buffers = {src_.get(), dst_.get(), signal_.get(), bytes};
        device = {mapping_.get(), reinterpret_cast<const char *>(src_.get()), uint64_t(dst_.get()),
                  uint64_t(signal_.get())};
        buffers.fill_source();
    }

    Buffers buffers;
    Device device;

  private:
    DeviceArray<uint64_t> src_, dst_, signal_;
    DeviceArray<uct_device_mem_elem_t> mapping_;
};
