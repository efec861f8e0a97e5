// The near end of a request: what a NIC checks of it, and the packet that it sends.
#include "model.h"

#include <infiniband/mlx5dv.h>
#include <string.h>

enum { SEGMENT = 16, MOST_SLOTS = 16, MOST_READS = 64, ORDER_BITS = 0xe0, STRONG_ORDER = 0x60 };

// The reads that have yet to be made.
static struct {
    struct range local, remote;
    uint32_t length;
} reads[MOST_READS];
static int read_count;

void request_finish_reads(void) {
    for (int i = 0; i < read_count; i++) pcie_write(reads[i].local, pcie_reach(reads[i].remote), reads[i].length);
    read_count = 0;
}

static const uint8_t *slot_at(const struct queue_pair *qp, uint16_t index) {
    return qp->fetched + index % qp->depth * SLOT;
}

static uint8_t segments_of(const struct mlx5_wqe_ctrl_seg *control) { return be32toh(control->qpn_ds) & 0x3f; }

uint16_t request_slots(const struct queue_pair *qp, uint16_t index) {
    return (segments_of((const void *)slot_at(qp, index)) * SEGMENT + SLOT - 1) / SLOT ?: 1;
}

// Sends a request on its way, and returns its syndrome or 0.
static uint8_t send_packet(struct packet packet, struct range local) {
    bool is_own = process_of(packet.to_host) == process_of(packet.from_host);
    if (!packet.to_host || model_options.is_cut >> device_of(packet.from_host) & 1 ||
        (model_options.is_isolated && !is_own) ||
        (model_options.has_rails_apart && device_of(packet.from_host) != device_of(packet.to_host)))
        return MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
    if (!is_own) return wire_carry(packet, local);
    struct range remote;
    uint8_t syndrome = responder_admit(&packet, &remote);
    if (syndrome) return syndrome;
    if (packet.opcode == MLX5_OPCODE_RDMA_WRITE) {
        responder_write(&packet, remote, local.start);
    } else if (packet.opcode == MLX5_OPCODE_RDMA_READ) {
        if (read_count == MOST_READS) request_finish_reads();
        reads[read_count].local = local, reads[read_count].remote = remote, reads[read_count++].length = packet.length;
    } else {
        // The value of an atomic keeps its order whatever its key.
        local.is_relaxed = false;
        pcie_write(local, in_host(&(uint64_t){responder_update(&packet, remote)}), packet.length);
    }
    return 0;
}

uint8_t request_execute(struct object *self, uint16_t index, bool follows_pause) {
    struct queue_pair *qp = &self->qp;
    // A request may run round the end of the ring.
    _Alignas(8) uint8_t whole[MOST_SLOTS][SLOT];
    for (int nth = 0; nth < request_slots(qp, index); nth++) memcpy(whole[nth], slot_at(qp, index + nth), SLOT);
    const struct mlx5_wqe_ctrl_seg *control = (const void *)whole;
    const struct mlx5_wqe_raddr_seg *target = (const void *)(control + 1);
    const struct mlx5_wqe_atomic_seg *operands = (const void *)(target + 1);
    uint8_t opcode = be32toh(control->opmod_idx_opcode), order = control->fm_ce_se & ORDER_BITS;
    bool is_write = opcode == MLX5_OPCODE_RDMA_WRITE, is_read = opcode == MLX5_OPCODE_RDMA_READ;
    bool is_atomic = opcode == MLX5_OPCODE_ATOMIC_FA || opcode == MLX5_OPCODE_ATOMIC_CS;
    REQUIRE(is_write || is_read || is_atomic, "opcode %#x is not modelled", opcode);
    REQUIRE(!order || order == MLX5_WQE_CTRL_FENCE || order == STRONG_ORDER, "fence mode %#x is not modelled", order);

    const struct mlx5_wqe_data_seg *data = is_atomic ? (const void *)(operands + 1) : (const void *)operands;
    uint32_t length = be32toh(data->byte_count) & ~MLX5_INLINE_SEG;
    bool is_inline = is_write && be32toh(data->byte_count) & MLX5_INLINE_SEG;
    size_t end =
        (const uint8_t *)data - whole[0] + (is_inline ? sizeof(struct mlx5_wqe_inl_data_seg) + length : SEGMENT);
    REQUIRE(segments_of(control) == (end + SEGMENT - 1) / SEGMENT, "a request's size contradicts its segments");
    REQUIRE(length && (!is_atomic || length == 8), "a request has a length of %u", length);

    if (order) request_finish_reads();
    model_options.fenced_requests += order == MLX5_WQE_CTRL_FENCE;
    struct range local = {.start = past(in_host(data), sizeof(struct mlx5_wqe_inl_data_seg))};
    if (length > qp->max_bytes) return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
    if (!is_inline && !check_key(self, be32toh(data->lkey), LOCAL_TAG, be64toh(data->addr), length,
                                 is_write ? 0 : IBV_ACCESS_LOCAL_WRITE, &local))
        return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    if (is_write && !is_inline) pcie_reach(local);
    struct packet packet = {.follows_pause = follows_pause,
                            .is_strong = order == STRONG_ORDER,
                            .from_host = host_of(self->context),
                            .to_host = qp->peer_host,
                            .from_qp = self->number,
                            .to_qp = qp->peer,
                            .psn = qp->send_psn,
                            .mtu = qp->mtu,
                            .opcode = opcode,
                            .key = be32toh(target->rkey),
                            .length = length,
                            .address = be64toh(target->raddr),
                            .operand = be64toh(operands->swap_add),
                            .compare = be64toh(operands->compare)};
    model_options.requests++;
    model_options.second_device_requests += self->context->device;
    return send_packet(packet, local);
}
