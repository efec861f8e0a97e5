// `post` through UCX's GDAKI transport, called directly: that spares it the lookups of its protocol layer.
#include "post.cuh"

#include <uct/api/device/uct_device_impl.h>

#include <cstring>

static_assert(UCT_RC_MLX5_GDA_SUPPORTED, "UCX's GDAKI transport needs infiniband/mlx5dv.h");

struct UcxPoster {
    // An endpoint is followed by its queue pairs.
    struct Memory {
        alignas(128) char endpoint[sizeof(uct_rc_gdaki_dev_ep_t) + sizeof(uct_rc_gdaki_dev_qp_t)];
        alignas(128) uct_device_mem_elem_t keys;
        alignas(128) uint64_t doorbell;
        alignas(128) char slots[DEPTH * SLOT_BYTES];
    };

    Memory *memory;
    uint64_t remote_base, local_base;

    // A full queue is left to the caller, who tries again.
    __device__ int put(uint64_t offset, bool prompt) const {
        ucs_status_t status;
        uint64_t deadline = 0;
        do {
            status = uct_rc_mlx5_gda_ep_put<UCS_DEVICE_LEVEL_THREAD>(
                reinterpret_cast<uct_device_ep_h>(memory->endpoint), &memory->keys, &memory->keys,
                reinterpret_cast<const void *>(local_base + offset), remote_base + offset, PUT_BYTES, 0,
                prompt ? UCT_DEVICE_FLAG_NODELAY : 0, nullptr);
            if (status == UCS_INPROGRESS) return 0;
            if (deadline == 0) deadline = now_ns() + TIMEOUT_NS;
        } while (status == UCS_ERR_NO_RESOURCE && now_ns() < deadline);
        return status;
    }

    static size_t queue_bytes() { return sizeof(Memory); }

    static UcxPoster create(char *image, char *base, Port &port) {
        auto memory = reinterpret_cast<Memory *>(base);
        const Names &names = port.names;

        uct_rc_gdaki_dev_ep_t endpoint{};
        endpoint.super.uct_tl_id = UCT_DEVICE_TL_RC_MLX5_GDA;
        endpoint.sq_wqe_daddr = reinterpret_cast<uint8_t *>(memory->slots);
        endpoint.sq_wqe_num = DEPTH;
        endpoint.sq_fc_mask = DEPTH / 2 - 1;

        uct_rc_gdaki_dev_qp_t qp{};
        qp.sq_num = names.qp_number;
        qp.qpn_ds = __builtin_bswap32(names.qp_number << 8);
        qp.sq_db = &memory->doorbell;
        reset_completion(qp.cq_buff);

        uct_device_mem_elem_t keys{};
        keys.ib_md_mem_element = {__builtin_bswap32(names.local_key), __builtin_bswap32(names.remote_key)};

        memcpy(image + offsetof(Memory, endpoint), &endpoint, sizeof endpoint);
        memcpy(image + offsetof(Memory, endpoint) + offsetof(uct_rc_gdaki_dev_ep_t, qps), &qp, sizeof qp);
        memcpy(image + offsetof(Memory, keys), &keys, sizeof keys);

        uct_rc_gdaki_dev_qp_t *device_qp = reinterpret_cast<uct_rc_gdaki_dev_ep_t *>(memory->endpoint)->qps;
        port.slots = memory->slots;
        port.record = &device_qp->qp_dbrec[MLX5_SND_DBR];
        port.completion = device_qp->cq_buff;
        return {memory, names.remote_base, names.local_base};
    }
};

int main(int argc, char **argv) {
    Harness harness(argc, argv);
    measure_posts<UcxPoster, Mode::PROMPT>(harness, "ucx");
    measure_posts<UcxPoster, Mode::DEFERRED>(harness, "ucx");
    return harness.exit_code();
}
