// The NIC's thread: it watches doorbells, carries out requests and reports them.
//
// It takes the liberties that a NIC may. A read within a process is made as late as it can be, so unfenced writes and
// atomics pass it; a write, and the new value of an atomic, is reported before it is placed; and in a collapsed queue
// the errors of later requests overwrite the first one's.
#include "model.h"

#include <infiniband/mlx5dv.h>
#include <sched.h>
#include <string.h>

enum { BATCH = 64, EAGER_NS = 100000, NAP_NS = 20000, LONGEST_NAP_NS = 2000000 };
// libmlx5 rings by turns at so many registers of a page, so far apart.
enum { REGISTERS = 8, REGISTER_BYTES = 0x100 };

static bool has_remote_peers;
// Whether a queue pair may have requests to carry out, or writes that were passed.
static bool has_work;
static struct object *pages, *pairs;
static pthread_cond_t has_watched = PTHREAD_COND_INITIALIZER;

void nic_watch(struct object *object) {
    struct object **list = object->kind == UAR ? &pages : &pairs;
    object->next_watched = *list;
    *list = object;
    if (object->kind == QUEUE_PAIR) {
        // The register may still hold a doorbell of its last connection, which a real NIC would have dropped.
        struct object *uar = object_find(object->qp.uar, UAR);
        uar->has_missed |= __atomic_exchange_n(uar->doorbell, 0, __ATOMIC_ACQUIRE) != 0;
        has_remote_peers |= process_of(object->qp.peer_host) != (uint32_t)object->context->pid;
    }
    pthread_cond_signal(&has_watched);
}

void nic_forget(struct object *object) {
    struct object **link = object->kind == UAR ? &pages : &pairs;
    while (*link && *link != object) link = &(*link)->next_watched;
    if (*link) *link = object->next_watched;
}

void nic_drain(struct context *context) {
    for (struct object *object = pairs; object; object = object->next_watched)
        if (object->context == context) responder_drain(object, true);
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

// Writes the entry for the request at `index`. The poster may then reuse its slots, and all earlier ones.
static void report(struct object *self, uint16_t index, uint8_t syndrome) {
    struct queue_pair *qp = &self->qp;
    struct completion_queue *cq = &object_find(qp->cq, COMPLETION_QUEUE)->cq;
    static uint8_t ring[SLOT << LOG_MOST_SLOTS];
    uint16_t end = index + request_slots(qp, index);
    request_finish_reads();
    fetch(qp, ring, qp->freed, end - qp->freed);
    for (; qp->freed != end; qp->freed++) {
        size_t at = qp->freed % qp->depth * SLOT;
        REQUIRE(!memcmp(ring + at, qp->fetched + at, SLOT), "request %u was overwritten too early", qp->freed);
    }
    struct spot place = cq->entries;
    uint8_t owner = 0,
            opcode =
                be32toh(((const struct mlx5_wqe_ctrl_seg *)(qp->fetched + index % qp->depth * SLOT))->opmod_idx_opcode);
    if (cq->record) {
        uint32_t taken = be32toh(__atomic_load_n(cq->record, __ATOMIC_ACQUIRE));
        REQUIRE(((cq->written - taken) & 0xffffff) < cq->size, "a completion queue is overrun");
        place = past(place, cq->written % cq->size * SLOT);
        owner = cq->written++ / cq->size % 2;
    }
    if (place.kind != GPU_MEMORY || !model_options.gpu_keeps_no_order) pcie_push(self->context, place.kind);
    struct mlx5_err_cqe entry = {.syndrome = syndrome,
                                 .s_wqe_opcode_qpn = htobe32(opcode << 24 | self->number),
                                 .wqe_counter = htobe16(index),
                                 .op_own = (syndrome ? MLX5_CQE_REQ_ERR : MLX5_CQE_REQ) << 4 | owner};
    // The word that posters poll comes last.
    size_t polled = offsetof(struct mlx5_err_cqe, wqe_counter);
    pcie_move(place, in_host(&entry), polled);
    pcie_move(past(place, polled), past(in_host(&entry), polled), sizeof entry - polled);
}

static bool is_held(void) { return model_options.last_request && model_options.requests >= model_options.last_request; }

static void serve(struct object *self) {
    struct queue_pair *qp = &self->qp;
    // Successes are reported after the batch, so that they say nothing of the order within it. Each entry of a
    // collapsed queue would overwrite the last, and a report into a real GPU takes three copies, so there only the last
    // is made.
    uint16_t signalled[BATCH];
    int signalled_count = 0, flushed = -1;
    uint16_t waiting = qp->rung - qp->next, count = waiting < BATCH ? waiting : BATCH, first = qp->next;
    fetch(qp, qp->fetched, first, count);
    for (uint16_t index; index = qp->next, (uint16_t)(index - first) < count && !is_held();) {
        const struct mlx5_wqe_ctrl_seg *control = (const void *)(qp->fetched + index % qp->depth * SLOT);
        REQUIRE((uint16_t)(be32toh(control->opmod_idx_opcode) >> 8) == index &&
                    be32toh(control->qpn_ds) >> 8 == self->number,
                "the slot of request %u is unwritten or overwritten", index);
        qp->next += request_slots(qp, index);
        if ((uint16_t)(qp->next - first) > count) fetch(qp, qp->fetched, index, qp->next - index);
        uint8_t syndrome = MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
        if (qp->state != STATE_ERR) {
            // The last try has its timeout too.
            bool has_given_up = qp->retried > qp->retries;
            syndrome =
                has_given_up ? MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR : request_execute(self, index, index == first);
            if (syndrome == MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR && !has_given_up) {
                qp->retried++;
                qp->retry_at = now_ns() + qp->timeout_ns;
                qp->next = index;
                break;
            }
        } else if (!qp->is_verbs) {
            flushed = index;
            continue;
        }
        qp->retried = 0;
        if (syndrome) {
            for (int nth = 0; nth < signalled_count && qp->is_verbs; nth++) report(self, signalled[nth], 0);
            qp->state = STATE_ERR;
            signalled_count = 0;
            report(self, index, syndrome);
        } else if (control->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE) {
            if (!qp->is_verbs) signalled_count = 0;
            signalled[signalled_count++] = index;
        }
    }
    request_finish_reads();
    for (int nth = 0; nth < signalled_count; nth++) report(self, signalled[nth], 0);
    if (flushed >= 0) report(self, flushed, MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
}

// A doorbell covers its queue pair's requests up to its index, which the record must have reached. But the register is
// plain memory here, where one doorbell can overwrite another. So at each the NIC also goes by the records of the other
// queue pairs on its page. With no doorbell it reads none.
//
// libmlx5's doorbell is the start of a request, or all of it, so for its queue pairs the NIC goes by the record alone.
static void hear(struct object *uar) {
    union {
        uint64_t word;
        struct mlx5_wqe_ctrl_seg control;
    } bell = {__atomic_exchange_n(uar->doorbell, 0, __ATOMIC_ACQUIRE)};
    for (int nth = 1; nth < REGISTERS; nth++) {
        uint64_t *other = uar->doorbell + nth * REGISTER_BYTES / sizeof *other;
        uar->has_missed |= __atomic_load_n(other, __ATOMIC_RELAXED) && __atomic_exchange_n(other, 0, __ATOMIC_ACQUIRE);
    }
    if (!bell.word && !uar->has_missed) return;
    uint32_t number = be32toh(bell.control.qpn_ds) >> 8;
    uint16_t index = be32toh(bell.control.opmod_idx_opcode) >> 8;
    struct object *named = object_find(number, QUEUE_PAIR);
    REQUIRE(named ? named->qp.uar == uar->number : !bell.word || number > uar->number,
            "a doorbell names no queue pair of its page");
    uar->has_missed = false;
    has_work = true;
    for (struct object *object = pairs; object; object = object->next_watched) {
        struct queue_pair *qp = &object->qp;
        if (qp->uar != uar->number || qp->state == STATE_RTR) continue;
        uint16_t head = nic_read_record(qp), raised = head - qp->rung;
        REQUIRE((uint16_t)(head - qp->freed) <= qp->depth && raised <= qp->depth,
                "a record went from %u to %u, with %u reported", qp->rung, head, qp->freed);
        if (object != named || qp->is_verbs)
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
    bool is_busy = wire_serve(), had_work;
    for (struct object *uar = pages; uar && !model_options.is_silent; uar = uar->next_watched) hear(uar);
    had_work = has_work || is_busy, has_work = false;
    for (struct object *object = pairs; object && had_work; object = object->next_watched) {
        struct queue_pair *qp = &object->qp;
        if (qp->next != qp->rung && qp->retry_at <= now_ns() && !is_held()) serve(object), is_busy = true;
        responder_drain(object, false);
        has_work |= is_busy || qp->next != qp->rung || qp->passed;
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
        // Another process's NIC waits for an answer even to a packet for a queue pair that is gone.
        while (!pairs && !has_remote_peers) pthread_cond_wait(&has_watched, &lock);
        bool is_busy = pass(), may_spin = !has_remote_peers;
        pthread_mutex_unlock(&lock);
        if (is_busy) last_busy = now_ns();
        // A thread that yields is not woken by a packet, and on a crowded machine each would wait for its next turn.
        // Naps grow with the quiet, so that many idle processes leave the cores to those that work.
        uint64_t quiet = now_ns() - last_busy, nap = NAP_NS + quiet / 16;
        if (may_spin && quiet < EAGER_NS)
            sched_yield();
        else if (!is_busy)
            wire_wait(may_spin ? NAP_NS : nap < LONGEST_NAP_NS ? nap : LONGEST_NAP_NS);
    }
    return unused;
}

void nic_start(void) {
    static pthread_t thread;
    if (thread) return;
    wire_open();
    REQUIRE(!pthread_create(&thread, NULL, run, NULL), "cannot start the NIC's thread");
}
