// Keys, and the far end of a request: what a NIC checks of a packet, and what it does to memory.
#include "model.h"

#include <infiniband/mlx5dv.h>

bool check_key(struct object *qp, uint32_t key, uint8_t tag, uint64_t address, uint64_t length, uint32_t access,
               struct range *range) {
    struct object *found = (uint8_t)key == tag ? object_find(key >> 8, REGION) : NULL;
    if (!found || found->region.domain != qp->qp.domain || (found->region.access & access) != access) return false;
    struct memory memory = found->region.memory;
    *range = (struct range){found->context,
                            {memory.kind, address},
                            model_options.relaxes && found->region.access & IBV_ACCESS_RELAXED_ORDERING};
    return address - memory.address <= memory.length && length <= memory.length - (address - memory.address);
}

static uint8_t refuse(struct object *self, uint8_t syndrome) {
    self->qp.state = STATE_ERR;
    return syndrome;
}

uint8_t responder_admit(const struct packet *packet, struct range *range) {
    struct object *self = object_find(packet->to_qp, QUEUE_PAIR);
    struct queue_pair *qp = self ? &self->qp : NULL;
    bool answers = qp && qp->state >= STATE_RTR && qp->state != STATE_ERR && qp->peer_host == packet->from_host &&
                   host_of(self->context) == packet->to_host && !(model_options.is_cut >> self->context->device & 1) &&
                   qp->peer == packet->from_qp && qp->receive_psn == packet->psn && qp->mtu == packet->mtu;
    if (!answers) return MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
    bool is_write = packet->opcode == MLX5_OPCODE_RDMA_WRITE, is_read = packet->opcode == MLX5_OPCODE_RDMA_READ;
    // Only reads and writes pass earlier writes.
    bool is_strong = packet->is_strong && !model_options.ignores_strong_order;
    if (packet->follows_pause || is_strong || !(is_write || is_read)) responder_drain(self, true);
    if (!(is_write ? qp->allows_write : is_read ? qp->allows_read : qp->allows_atomics && packet->address % 8 == 0))
        return refuse(self, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR);
    uint32_t access = is_write ? IBV_ACCESS_REMOTE_WRITE : is_read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_ATOMIC;
    bool is_granted = check_key(self, packet->key, REMOTE_TAG, packet->address, packet->length, access, range);
    return is_granted ? 0 : refuse(self, MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR);
}

void responder_drain(struct object *qp, bool all) { pcie_release(qp->context, &qp->qp.passed, all); }

// Out of order, a write arrives late, and after those that follow it in its batch. A short one of those has
// found a faster route, and is in memory at once.
void responder_write(const struct packet *packet, struct range range, struct spot from) {
    struct queue_pair *qp = &object_find(packet->to_qp, QUEUE_PAIR)->qp;
    if (!qp->is_out_of_order || (packet->is_strong && !model_options.ignores_strong_order)) {
        pcie_write(range, from, packet->length);
    } else if (qp->passed && packet->length <= sizeof(uint64_t)) {
        pcie_write(range, from, packet->length);
        pcie_push(range.context, range.start.kind);
    } else {
        pcie_hold(&qp->passed, range, from, packet->length);
    }
}

// A read and then a write, so it is not atomic against a CPU or another NIC.
uint64_t responder_update(const struct packet *packet, struct range word) {
    uint64_t old;
    pcie_move(in_host(&old), pcie_reach(word), sizeof old);
    word.is_relaxed = false;
    bool is_add = packet->opcode == MLX5_OPCODE_ATOMIC_FA;
    uint64_t new = is_add ? old + packet->operand : packet->operand;
    if (is_add || old == packet->compare) pcie_write(word, in_host(&new), sizeof new);
    return old;
}
