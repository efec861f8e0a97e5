// The NIC's thread: it watches doorbells, carries out requests and reports them.
//
// It takes the liberties that a NIC may. A read within a process is made as late as it can be, so unfenced writes and
// atomics pass it; a write, and the new value of an atomic, is reported before it is placed; and the errors of later
// requests overwrite the first one's.
#include "model.h"

#include <infiniband/mlx5dv.h>
#include <sched.h>
#include <string.h>
#include <unistd.h>

enum { BATCH = 64, SEGMENT = 16, EAGER_NS = 100000, NAP_NS = 20000 };

static uint32_t own_host;
static bool has_remote_peers;
static struct object *watched;
static pthread_cond_t has_watched = PTHREAD_COND_INITIALIZER;

// The reads of the batch in hand that have yet to be made.
static struct {
    struct range local, remote;
    uint32_t length;
} reads[BATCH];
static int read_count;

void nic_watch(struct object *object) {
    object->next_watched = watched;
    watched = object;
    if (object->kind == QUEUE_PAIR) {
        // The register may still hold a doorbell of its last connection, which a real NIC would have dropped.
        struct object *uar = object_find(object->qp.uar, UAR);
        uar->has_missed |= __atomic_exchange_n(uar->doorbell, 0, __ATOMIC_ACQUIRE) != 0;
    }
    has_remote_peers |= object->kind == QUEUE_PAIR && object->qp.peer_host != own_host;
    pthread_cond_signal(&has_watched);
}

void nic_forget(struct object *object) {
    struct object **link = &watched;
    while (*link && *link != object) link = &(*link)->next_watched;
    if (*link) *link = object->next_watched;
}

static bool check_local(struct object *qp, const struct mlx5_wqe_data_seg *data, uint32_t access, struct range *range) {
    return check_key(qp, be32toh(data->lkey), LOCAL_TAG, be64toh(data->addr), be32toh(data->byte_count), access, range);
}

static void finish_reads(void) {
    for (int i = 0; i < read_count; i++) pcie_write(reads[i].local, pcie_reach(reads[i].remote), reads[i].length);
    read_count = 0;
}

// Sends a request on its way, and returns its syndrome or 0.
static uint8_t send_packet(uint32_t host, struct packet packet, struct range local) {
    if (!host || model_options.is_cut) return MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
    if (host != own_host) return wire_carry(host, packet, local);
    struct range remote;
    uint8_t syndrome = responder_admit(&packet, &remote);
    if (syndrome) return syndrome;
    bool is_write = packet.opcode == MLX5_OPCODE_RDMA_WRITE;
    if (is_write && packet.length <= sizeof(uint64_t) && object_find(packet.to_qp, QUEUE_PAIR)->qp.is_out_of_order)
        // It has found a shorter route than those before it.
        pcie_move(remote.start, local.start, packet.length);
    else if (is_write)
        pcie_write(remote, local.start, packet.length);
    else if (packet.opcode == MLX5_OPCODE_RDMA_READ)
        reads[read_count].local = local, reads[read_count].remote = remote, reads[read_count++].length = packet.length;
    else
        pcie_write(local, in_host(&(uint64_t){responder_update(&packet, remote)}), packet.length);
    return 0;
}

// Carries out one request, and returns its syndrome or 0.
static uint8_t execute(struct object *self, const uint8_t *slot) {
    const struct mlx5_wqe_ctrl_seg *control = (const void *)slot;
    const struct mlx5_wqe_raddr_seg *target = (const void *)(control + 1);
    const struct mlx5_wqe_atomic_seg *operands = (const void *)(target + 1);
    uint8_t opcode = be32toh(control->opmod_idx_opcode), segments = be32toh(control->qpn_ds) & 0x3f;
    bool is_write = opcode == MLX5_OPCODE_RDMA_WRITE, is_read = opcode == MLX5_OPCODE_RDMA_READ;
    bool is_atomic = opcode == MLX5_OPCODE_ATOMIC_FA || opcode == MLX5_OPCODE_ATOMIC_CS;
    REQUIRE(is_write || is_read || is_atomic, "opcode %#x is not modelled", opcode);

    const struct mlx5_wqe_data_seg *data = is_atomic ? (const void *)(operands + 1) : (const void *)operands;
    uint32_t length = be32toh(data->byte_count) & ~MLX5_INLINE_SEG;
    bool is_inline = is_write && be32toh(data->byte_count) & MLX5_INLINE_SEG;
    size_t end = (const uint8_t *)data - slot + (is_inline ? sizeof(struct mlx5_wqe_inl_data_seg) + length : SEGMENT);
    REQUIRE(end <= SLOT && segments == (end + SEGMENT - 1) / SEGMENT, "a request's size contradicts its segments");
    REQUIRE(length && (!is_atomic || length == 8), "a request has a length of %u", length);

    if (control->fm_ce_se & MLX5_WQE_CTRL_FENCE) finish_reads(), model_options.fenced_requests++;
    struct queue_pair *qp = &self->qp;
    struct range local = {.start = past(in_host(data), sizeof(struct mlx5_wqe_inl_data_seg))};
    if (length > qp->max_bytes) return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
    if (!is_inline && !check_local(self, data, is_write ? 0 : IBV_ACCESS_LOCAL_WRITE, &local))
        return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    if (is_write && !is_inline) pcie_reach(local);
    struct packet packet = {.from_host = own_host,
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
    return send_packet(qp->peer_host, packet, local);
}

// Copies a run of slots to the same places in a copy of the ring.
static void fetch(const struct queue_pair *qp, uint8_t *copy, uint16_t first, uint16_t count) {
    for (uint32_t run; count; first += run, count -= run) {
        uint32_t place = first % qp->depth;
        run = count < qp->depth - place ? count : qp->depth - place;
        pcie_move(in_host(copy + place * SLOT), past(qp->ring, place * SLOT), run * SLOT);
    }
}

uint32_t nic_read_record(const struct queue_pair *qp) {
    uint32_t record;
    pcie_move(in_host(&record), past(qp->records, MLX5_SND_DBR * sizeof record), sizeof record);
    return be32toh(record);
}

// Reports every request up to `last`, whose slots the poster may then reuse.
static void report(struct object *self, uint16_t last, uint8_t syndrome) {
    struct queue_pair *qp = &self->qp;
    static uint8_t ring[SLOT << LOG_MOST_SLOTS];
    finish_reads();
    fetch(qp, ring, qp->freed, last + 1 - qp->freed);
    for (; qp->freed != (uint16_t)(last + 1); qp->freed++) {
        size_t at = qp->freed % qp->depth * SLOT;
        REQUIRE(!memcmp(ring + at, qp->fetched + at, SLOT), "request %u was overwritten too early", qp->freed);
    }
    struct spot place = object_find(qp->cq, COMPLETION_QUEUE)->cq_entry;
    if (place.kind != GPU_MEMORY || !model_options.gpu_keeps_no_order) pcie_push(self->context, place.kind);
    struct mlx5_err_cqe entry = {.syndrome = syndrome,
                                 .s_wqe_opcode_qpn = htobe32(self->number),
                                 .wqe_counter = htobe16(last),
                                 .op_own = (syndrome ? MLX5_CQE_REQ_ERR : MLX5_CQE_REQ) << 4};
    // The word that posters poll comes last.
    size_t polled = offsetof(struct mlx5_err_cqe, wqe_counter);
    pcie_move(place, in_host(&entry), polled);
    pcie_move(past(place, polled), past(in_host(&entry), polled), sizeof entry - polled);
}

static bool is_held(void) { return model_options.last_request && model_options.requests >= model_options.last_request; }

static void serve(struct object *self) {
    struct queue_pair *qp = &self->qp;
    int signalled = -1, flushed = -1;
    uint16_t waiting = qp->rung - qp->next, count = waiting < BATCH ? waiting : BATCH;
    fetch(qp, qp->fetched, qp->next, count);
    while (count-- && !is_held()) {
        uint16_t index = qp->next++;
        size_t at = index % qp->depth * SLOT;
        const struct mlx5_wqe_ctrl_seg *control = (const void *)(qp->fetched + at);
        REQUIRE(be32toh(control->opmod_idx_opcode) >> 8 == index && be32toh(control->qpn_ds) >> 8 == self->number,
                "the slot of request %u is unwritten or overwritten", index);
        // Each flush error would overwrite the last, so a batch has one. A report into a real GPU takes three copies.
        if (qp->state == STATE_ERR) {
            flushed = index;
            continue;
        }
        uint8_t syndrome = execute(self, qp->fetched + at);
        if (syndrome == MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR && qp->retried++ < qp->retries) {
            qp->retry_at = now_ns() + qp->timeout_ns;
            qp->next = index;
            break;
        }
        qp->retried = 0;
        if (syndrome) {
            qp->state = STATE_ERR;
            signalled = -1;
            report(self, index, syndrome);
        } else if (control->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE) {
            signalled = index;
        }
    }
    finish_reads();
    if (signalled >= 0) report(self, signalled, 0);
    if (flushed >= 0) report(self, flushed, MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
}

// A doorbell covers its queue pair's requests up to its index, which the record must have reached. But the register is
// plain memory here, where one doorbell can overwrite another. So at each the NIC also goes by the records of the other
// queue pairs on its page. With no doorbell it reads none.
static void hear(struct object *uar) {
    union {
        uint64_t word;
        struct mlx5_wqe_ctrl_seg control;
    } bell = {__atomic_exchange_n(uar->doorbell, 0, __ATOMIC_ACQUIRE)};
    if (!bell.word && !uar->has_missed) return;
    uint32_t number = be32toh(bell.control.qpn_ds) >> 8;
    uint16_t index = be32toh(bell.control.opmod_idx_opcode) >> 8;
    struct object *named = object_find(number, QUEUE_PAIR);
    REQUIRE(named ? named->qp.uar == uar->number : !bell.word || number > uar->number,
            "a doorbell names no queue pair of its page");
    uar->has_missed = false;
    for (struct object *object = watched; object; object = object->next_watched) {
        struct queue_pair *qp = &object->qp;
        if (object->kind != QUEUE_PAIR || qp->uar != uar->number) continue;
        uint16_t head = nic_read_record(qp), raised = head - qp->rung;
        REQUIRE((uint16_t)(head - qp->freed) <= qp->depth && raised <= qp->depth,
                "a record went from %u to %u, with %u reported", qp->rung, head, qp->freed);
        if (object != named)
            qp->rung = head;
        else if ((uint16_t)(index - qp->rung) <= raised)
            qp->rung = index;
        else
            // It may only be late, for requests that another's doorbell has covered.
            REQUIRE((uint16_t)(index - head) > qp->depth, "a doorbell for %u came before its record, at %u", index,
                    head);
    }
}

static bool pass(void) {
    bool is_busy = wire_serve();
    for (struct object *object = watched; object && !model_options.is_silent; object = object->next_watched) {
        if (object->kind == UAR) hear(object);
    }
    for (struct object *object = watched; object; object = object->next_watched) {
        struct queue_pair *qp = &object->qp;
        if (object->kind == QUEUE_PAIR && qp->next != qp->rung && qp->retry_at <= now_ns() && !is_held())
            serve(object), is_busy = true;
    }
    for (struct context *context = contexts; context; context = context->next)
        for (int kind = 0; kind < MEMORY_KINDS; kind++) pcie_place(context, kind, false);
    return is_busy;
}

static _Atomic unsigned wanting_lock;

void lock_ahead_of_nic(void) {
    wanting_lock++;
    pthread_mutex_lock(&lock);
    wanting_lock--;
}

static void *run(void *unused) {
    for (uint64_t last_busy = 0;;) {
        while (wanting_lock) sched_yield();
        pthread_mutex_lock(&lock);
        while (!watched) pthread_cond_wait(&has_watched, &lock);
        bool is_busy = pass(), may_spin = !has_remote_peers;
        pthread_mutex_unlock(&lock);
        if (is_busy) last_busy = now_ns();
        // A thread that yields is not woken by a packet, and on a crowded machine each would wait for its next turn.
        if (may_spin && now_ns() - last_busy < EAGER_NS)
            sched_yield();
        else
            wire_wait(NAP_NS);
    }
    return unused;
}

void nic_start(void) {
    static pthread_t thread;
    if (thread) return;
    own_host = getpid();
    wire_open();
    REQUIRE(!pthread_create(&thread, NULL, run, NULL), "cannot start the NIC's thread");
}
