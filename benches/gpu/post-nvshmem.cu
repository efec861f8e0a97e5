// `post` through NVSHMEM's IBGDA transport, called directly: that spares it the choice of a transport. Each queue is
// the one reliable connection to a PE of its own, and what nvshmem_init would set up is filled in here.

// Its fastest build: no assertions, everything inlined, and the lighter fences that queues in GPU memory allow.
#define NDEBUG
#define NVSHMEM_ENABLE_ALL_DEVICE_INLINING
#define NVSHMEM_IBGDA_SUPPORT_GPUMEM_ONLY

#include "post.cuh"

#include <non_abi/device/pt-to-pt/ibgda_device.cuh>

#include <cstring>

struct NvshmemQueue {
    alignas(128) uint32_t record;
    alignas(128) uint64_t doorbell;
    alignas(128) uint8_t completion[COMPLETION_BYTES];
    alignas(128) uint8_t slots[DEPTH * SLOT_BYTES];
};

// `batch` is NVSHMEM_IBGDA_NUM_REQUESTS_IN_BATCH. A put rings if it ends a batch or if no later put has reserved a
// slot, so with any batch every put is rung without a further call.
template <uint32_t batch> struct NvshmemPoster {
    NvshmemQueue *queue;
    char *heap;
    int pe;

    // This is where nvshmem_putmem_nbi arrives. It finds by itself when a whole warp can post together.
    __device__ int put(uint64_t offset, bool) const {
#ifdef __CUDA_ARCH__
        nvshmemi_ibgda_rma_nbi<NVSHMEMI_THREADGROUP_THREAD, NVSHMEMI_OP_PUT>(heap + offset, heap + offset, PUT_BYTES,
                                                                             pe, NVSHMEMX_QP_DEFAULT, nullptr);
#endif
        return 0;
    }

    static size_t queue_bytes() { return sizeof(NvshmemQueue); }

    static NvshmemPoster create(char *image, char *base, Port &port) {
        auto queue = reinterpret_cast<NvshmemQueue *>(base);
        reset_completion(image + offsetof(NvshmemQueue, completion));

        // A PE has one heap with one local key, whichever peer it puts to.
        const Names first = names_of(0);
        port.names.local_base = first.local_base;
        port.names.local_key = first.local_key;

        port.slots = queue->slots;
        port.record = &queue->record;
        port.completion = queue->completion;
        return {queue, reinterpret_cast<char *>(first.local_base), int(port.names.qp_number - first.qp_number)};
    }
};

template <uint32_t batch> struct PostTables<NvshmemPoster<batch>> {
    static constexpr unsigned MOST_PEERS = 128, CONSTANT_KEYS = NVSHMEMI_IBGDA_MAX_CONST_RKEYS;
    // The heap is one chunk, so it has one key at each end, and no put is split.
    static constexpr unsigned LOG2_HEAP_BYTES = 29;
    static constexpr uint64_t HEAP_BYTES = uint64_t(1) << LOG2_HEAP_BYTES;
    static_assert(uint64_t(MOST_PUTS) * PUT_BYTES <= HEAP_BYTES);

    struct Memory {
        alignas(128) nvshmemi_ibgda_device_qp_t qps[MOST_PEERS];
        alignas(128) nvshmemi_ibgda_device_cq_t cqs[MOST_PEERS];
        alignas(128) nvshmemi_ibgda_device_key_t further_keys[MOST_PEERS - CONSTANT_KEYS];
        alignas(128) void *heaps[MOST_PEERS];
    };

    static constexpr size_t BYTES = sizeof(Memory);

    static void create(char *image, char *base, const std::vector<NvshmemPoster<batch>> &posters,
                       const std::vector<Port> &ports) {
        if (posters.size() > MOST_PEERS) die("NVSHMEM's tables", "too many queues");
        auto memory = reinterpret_cast<Memory *>(base);
        const Names &local = ports[0].names;

        // This PE comes after its peers, because a put to itself would take another kind of queue.
        nvshmemi_device_host_state_t job{};
        job.mype = posters.size();
        job.npes = posters.size() + 1;
        job.node_npes = 1;
        job.heap_base = posters[0].heap;
        job.heap_size = HEAP_BYTES;
        job.peer_heap_base_remote = memory->heaps;

        nvshmemi_ibgda_device_state_t transport{};
        transport.num_devices_initialized = 1;
        transport.ndcts_per_pe = 1;
        transport.num_rc_per_pe = transport.num_default_rc_per_pe = 1;
        // With one queue for each PE, this mapping takes neither a division nor an atomic.
        transport.rc_map_type = NVSHMEMI_IBGDA_DEVICE_QP_MAP_TYPE_NONE;
        transport.num_requests_in_batch = batch;
        transport.log2_cumem_granularity = LOG2_HEAP_BYTES;
        transport.nic_buf_on_gpumem = transport.support_half_av_seg = true;
        // A local key's range ends at an address, and a remote key's at an offset.
        transport.constmem.lkeys[0] = {__builtin_bswap32(local.local_key), local.local_base + HEAP_BYTES};
        transport.globalmem.rcs = memory->qps;
        transport.globalmem.rkeys = memory->further_keys;

        Memory tables{};
        for (const auto &[queue, heap, pe] : posters) {
            const Names &names = ports[pe].names;
            auto &key = pe < CONSTANT_KEYS ? transport.constmem.rkeys[pe] : tables.further_keys[pe - CONSTANT_KEYS];
            key = {__builtin_bswap32(names.remote_key), HEAP_BYTES};
            tables.heaps[pe] = reinterpret_cast<void *>(names.remote_base);

            auto &qp = tables.qps[pe];
            qp.qp_type = NVSHMEMI_IBGDA_DEVICE_QP_TYPE_RC;
            qp.qpn = names.qp_number;
            qp.tx_wq.nwqes = DEPTH;
            qp.tx_wq.wqe = queue->slots;
            qp.tx_wq.dbrec = &queue->record;
            qp.tx_wq.bf = &queue->doorbell;
            qp.tx_wq.cq = &memory->cqs[pe];

            auto &cq = tables.cqs[pe];
            cq.qp_type = NVSHMEMI_IBGDA_DEVICE_QP_TYPE_RC;
            cq.cqe = queue->completion;
            cq.ncqes = DEPTH;
            cq.prod_idx = &memory->qps[pe].mvars.tx_wq.prod_idx;
            cq.cons_idx = &memory->qps[pe].mvars.tx_wq.cons_idx;
        }

        memcpy(image, &tables, sizeof tables);
        CUDA(cudaMemcpyToSymbol(nvshmemi_device_state_d, &job, sizeof job));
        CUDA(cudaMemcpyToSymbol(nvshmemi_ibgda_device_state_d, &transport, sizeof transport));
    }
};

int main(int argc, char **argv) {
    constexpr uint32_t DEFAULT_BATCH = 32;

    Harness harness(argc, argv);
    measure_posts<NvshmemPoster<DEFAULT_BATCH>, Mode::PROMPT>(harness, "nvshmem");
    measure_posts<NvshmemPoster<1>, Mode::PROMPT>(harness, "nvshmem-unbatched");
    return harness.exit_code();
}
