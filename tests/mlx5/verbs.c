// Completion queues and queue pairs that libmlx5 makes through the kernel's own commands, in memory that it lays out.
#include "model.h"

#include <infiniband/verbs.h>
#include <rdma/mlx5-abi.h>

struct object *verbs_create_cq(struct context *context, const void *in, const void *driver_in) {
    const struct mlx5_ib_create_cq *buffers = driver_in;
    uint32_t size = ((const struct ib_uverbs_create_cq *)in)->cqe + 1;
    REQUIRE(buffers->cqe_size == SLOT && !(size & (size - 1)), "only 64-byte entries in a power of two are modelled");
    struct object *made = object_make(context, COMPLETION_QUEUE);
    made->cq = (struct completion_queue){{HOST_MEMORY, buffers->buf_addr}, (void *)buffers->db_addr, size, 0};
    object_pin(made, (struct memory){buffers->buf_addr, size * SLOT, HOST_MEMORY});
    return made;
}

struct object *verbs_create_qp(struct context *context, const void *in, const void *driver_in) {
    const struct ib_uverbs_ex_create_qp *wanted = in;
    const struct mlx5_ib_create_qp *buffers = driver_in;
    REQUIRE(wanted->qp_type == IBV_QPT_RC && !wanted->is_srq, "only reliable connections are modelled");
    REQUIRE(buffers->flags & MLX5_QP_FLAG_UAR_PAGE_INDEX, "a queue pair has no doorbell page");
    struct object *made =
        qp_make(context, wanted->pd_handle, buffers->bfreg_index, wanted->send_cq_handle, buffers->sq_wqe_count);
    // The receive queue comes first. No request that the model takes uses it.
    uint64_t receive_bytes = (uint64_t)buffers->rq_wqe_count << buffers->rq_wqe_shift;
    made->qp.ring = (struct spot){HOST_MEMORY, buffers->buf_addr + receive_bytes};
    made->qp.records = (struct spot){HOST_MEMORY, buffers->db_addr};
    made->qp.is_verbs = true;
    object_pin(made, (struct memory){buffers->buf_addr, receive_bytes + made->qp.depth * SLOT, HOST_MEMORY});
    model_options.verbs_queue_pairs++;
    return made;
}

static uint32_t follow(const struct queue_pair *qp, const struct ib_uverbs_qp_dest *path) {
    model_options.service_level = path->sl;
    model_options.traffic_class = path->is_global ? path->traffic_class : 0;
    model_options.has_global_route = path->is_global;
    if (model_options.is_infiniband) return qp_follow_lid(qp, path->dlid);
    return path->is_global && path->sgid_index == GID_INDEX && path->hop_limit ? host_of_gid(path->dgid) : 0;
}

bool verbs_modify_qp(struct context *context, const void *in) {
    // What the specification requires for each transition.
    static const uint32_t required[] = {[STATE_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
                                        [STATE_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                                      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                                        [STATE_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                                      IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
                                        [STATE_ERR] = 0};
    const struct ib_uverbs_modify_qp *change = in;
    struct object *object = object_owned(context, change->qp_handle, QUEUE_PAIR);
    struct queue_pair *qp = &object->qp;
    if (change->qp_state > STATE_ERR || change->attr_mask != (required[change->qp_state] | IBV_QP_STATE)) return false;
    switch (change->qp_state) {
    case STATE_RESET:
        qp_reset(object);
        return true;
    case STATE_INIT:
        if (change->port_num != PORT) return false;
        qp_advance(qp, STATE_RESET, STATE_INIT);
        qp->pkey_index = change->pkey_index;
        qp->allows_write = change->qp_access_flags & IBV_ACCESS_REMOTE_WRITE;
        qp->allows_read = change->qp_access_flags & IBV_ACCESS_REMOTE_READ;
        qp->allows_atomics = change->qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC;
        return true;
    case STATE_RTR:
        if (change->max_dest_rd_atomic > READ_DEPTH) return false;
        qp_advance(qp, STATE_INIT, STATE_RTR);
        qp->peer = change->dest_qp_num;
        qp->receive_psn = change->rq_psn;
        qp->mtu = change->path_mtu;
        qp->max_bytes = 1u << 30;
        qp->peer_host = follow(qp, &change->dest);
        qp->is_out_of_order = model_options.routes_adaptively;
        nic_watch(object);
        return true;
    case STATE_RTS:
        if (change->max_rd_atomic > READ_DEPTH) return false;
        qp_start(object, change->timeout, change->retry_cnt, change->sq_psn);
        return true;
    case STATE_ERR:
        qp_fail(object);
        return true;
    }
    return false;
}
