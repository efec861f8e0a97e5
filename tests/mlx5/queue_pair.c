// The states of a queue pair.
#include "model.h"

#include <stdlib.h>
#include <unistd.h>

struct object *qp_make(struct context *context, uint32_t domain, uint32_t uar, uint32_t cq, uint32_t depth) {
    struct object *made = object_make(context, QUEUE_PAIR);
    object_use(made, object_owned(context, domain, DOMAIN));
    object_use(made, object_owned(context, uar, UAR));
    object_use(made, object_owned(context, cq, COMPLETION_QUEUE));
    made->qp =
        (struct queue_pair){.domain = domain, .uar = uar, .cq = cq, .depth = depth, .fetched = malloc(depth * SLOT)};
    model_options.queue_pairs++;
    return made;
}

void qp_advance(struct queue_pair *qp, uint32_t from, uint32_t to) {
    REQUIRE(qp->state == from, "a queue pair in state %u is taken to state %u", qp->state, to);
    qp->state = to;
}

uint32_t qp_follow_lid(const struct queue_pair *qp, uint16_t lid) {
    uint32_t device = lid - LID;
    return device < DEVICES && qp->pkey_index == FULL_PKEY_INDEX ? device << 24 | getpid() : 0;
}

void qp_start(struct object *object, uint32_t ack_timeout, uint32_t retries, uint32_t psn) {
    struct queue_pair *qp = &object->qp;
    qp_advance(qp, STATE_RTR, STATE_RTS);
    REQUIRE(ack_timeout, "a queue pair would wait for an answer for ever");
    REQUIRE(!nic_read_record(qp), "a new connection's record is not 0");
    qp->timeout_ns = 4096ull << ack_timeout;
    qp->retries = retries;
    qp->retry_at = qp->retried = 0;
    qp->send_psn = psn;
}

void qp_fail(struct object *object) {
    REQUIRE(object->qp.state != STATE_RESET, "a queue pair that is reset is taken to the error state");
    object->qp.state = STATE_ERR;
    object->qp.retry_at = 0;
}

void qp_reset(struct object *object) {
    struct queue_pair *qp = &object->qp;
    nic_forget(object);
    // A firmware command takes far longer than a write that is on its way.
    responder_drain(object, true);
    for (int kind = 0; kind < MEMORY_KINDS; kind++) pcie_push(object->context, kind);
    qp->state = STATE_RESET;
    qp->rung = qp->next = qp->freed = 0;
}
