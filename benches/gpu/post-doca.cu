// `post` through DOCA GPUNetIO, with every choice that it can make at compile time made.
#include "post.cuh"

#include <nccl_device/gin/gdaki/doca_gpunetio/doca_gpunetio_device.h>

#include <cstring>

static_assert(DOCA_GPUNETIO_VERBS_MKEY_SWAPPED == 1, "the keys below are big-endian");

template <doca_gpu_dev_verbs_resource_sharing_mode sharing, doca_gpu_dev_verbs_exec_scope scope> struct DocaPoster {
    struct Memory {
        alignas(128) doca_gpu_dev_verbs_qp qp;
        alignas(128) uint32_t record;
        alignas(128) uint64_t doorbell;
        alignas(128) uint8_t completion[COMPLETION_BYTES];
        alignas(128) uint8_t slots[DEPTH * SLOT_BYTES];
    };

    doca_gpu_dev_verbs_qp *qp;
    doca_gpu_dev_verbs_addr remote, local;

    __device__ int put(uint64_t offset, bool) const {
        doca_gpu_dev_verbs_put<sharing, DOCA_GPUNETIO_VERBS_NIC_HANDLER_GPU_SM_DB, scope,
                               DOCA_GPUNETIO_VERBS_CQ_64B_COLLAPSED>(qp, {remote.addr + offset, remote.key},
                                                                     {local.addr + offset, local.key}, PUT_BYTES);
        return 0;
    }

    static size_t queue_bytes() { return sizeof(Memory); }

    static DocaPoster create(char *image, char *base, Port &port) {
        auto memory = reinterpret_cast<Memory *>(base);
        const Names &names = port.names;

        doca_gpu_dev_verbs_qp qp{};
        qp.sq_num = names.qp_number;
        qp.sq_num_shift8 = names.qp_number << 8;
        qp.sq_num_shift8_be = __builtin_bswap32(qp.sq_num_shift8);
        qp.sq_num_shift8_be_3ds = __builtin_bswap32(qp.sq_num_shift8 | nic::SEGMENTS);
        // With a collapsed entry, its wait for a slot ends once the request before that slot's has finished. One
        // slot fewer keeps it from overwriting a request that the NIC has yet to read.
        qp.sq_wqe_num = DEPTH - 1;
        qp.sq_wqe_mask = DEPTH - 1;
        qp.sq_wqe_daddr = memory->slots;
        qp.sq_dbrec = &memory->record;
        qp.sq_db = &memory->doorbell;
        qp.nic_handler = DOCA_GPUNETIO_VERBS_NIC_HANDLER_GPU_SM_DB;
        qp.cq_sq.cqe_daddr = memory->completion;
        qp.cq_sq.cqe_num = DEPTH;
        qp.cq_sq.cq_type = DOCA_GPUNETIO_VERBS_CQ_64B_COLLAPSED;

        memcpy(image + offsetof(Memory, qp), &qp, sizeof qp);
        reset_completion(image + offsetof(Memory, completion));

        port.slots = memory->slots;
        port.record = &memory->record;
        port.completion = memory->completion;
        return {&memory->qp,
                {names.remote_base, __builtin_bswap32(names.remote_key)},
                {names.local_base, __builtin_bswap32(names.local_key)}};
    }
};

int main(int argc, char **argv) {
    constexpr auto ANY_THREAD = DOCA_GPUNETIO_VERBS_RESOURCE_SHARING_MODE_GPU;
    constexpr auto ONE_BLOCK = DOCA_GPUNETIO_VERBS_RESOURCE_SHARING_MODE_CTA;
    constexpr auto THREAD_CALL = DOCA_GPUNETIO_VERBS_EXEC_SCOPE_THREAD, WARP_CALL = DOCA_GPUNETIO_VERBS_EXEC_SCOPE_WARP;
    auto whole_warps = [](Shape shape) { return shape.lanes == WARP; };
    auto own_queues = [](Shape shape) { return shape.blocks == shape.queues; };
    auto both = [](Shape shape) { return shape.lanes == WARP && shape.blocks == shape.queues; };

    Harness harness(argc, argv);
    measure_posts<DocaPoster<ANY_THREAD, THREAD_CALL>, Mode::PROMPT>(harness, "doca");
    measure_posts<DocaPoster<ANY_THREAD, WARP_CALL>, Mode::PROMPT>(harness, "doca-warp", whole_warps);
    measure_posts<DocaPoster<ONE_BLOCK, THREAD_CALL>, Mode::PROMPT>(harness, "doca-block", own_queues);
    measure_posts<DocaPoster<ONE_BLOCK, WARP_CALL>, Mode::PROMPT>(harness, "doca-block-warp", both);
    return harness.exit_code();
}
