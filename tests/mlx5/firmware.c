// Firmware commands: they alone make the NIC's queues, and move a queue pair from state to state.
#include "model.h"

#include <string.h>

// In Linux's header a byte stands for a bit.
typedef uint8_t u8;
#define BIT(n) (1ull << (n))
#define BIT_ULL BIT
#define DECLARE_FLEX_ARRAY(type, name) type name[0]
#include <mlx5_ifc.h>

static uint64_t get_bits(const uint8_t *bytes, size_t offset, size_t width) {
    uint64_t value = 0;
    for (size_t bit = offset; bit < offset + width; bit++) value = value << 1 | (bytes[bit / 8] >> (7 - bit % 8) & 1);
    return value;
}

static void set_bits(uint8_t *zeros, size_t offset, size_t width, uint64_t value) {
    for (size_t bit = offset + width; bit-- > offset; value >>= 1) zeros[bit / 8] |= (value & 1) << (7 - bit % 8);
}

#define BITS(type) struct mlx5_ifc_##type##_bits
#define FIELD(type, field) offsetof(BITS(type), field), sizeof(((BITS(type) *)0)->field)
#define GET(type, bytes, field) get_bits(bytes, FIELD(type, field))
#define SET(type, bytes, field, value) set_bits(bytes, FIELD(type, field), value)
#define PART(type, bytes, field) ((bytes) + offsetof(BITS(type), field) / 8)
#define LENGTH(type) (sizeof(BITS(type)) / 8)

// Linux calls these bits reserved. An id lies just before its valid bit, and an offset of 64 bits before the id.
#define UMEM_ID(type, bytes, valid) get_bits(bytes, offsetof(BITS(type), valid) - 32, 32)
#define UMEM_OFFSET(type, bytes, valid) get_bits(bytes, offsetof(BITS(type), valid) - 96, 64)
// The id of a record's umem is the second word of a completion queue's context, and the last of a queue pair's.
#define CQ_RECORD_UMEM(context) get_bits(context, 32, 32)
#define QP_RECORD_UMEM(context) get_bits(context, sizeof(BITS(qpc)) - 32, 32)
// Linux 6.1 has no names for the bits of ordering. These are the places that UCX's header gives them.
#define OUT_OF_ORDER_WRITES offsetof(BITS(qpc), pd) - 2, 1
#define CAN_TAKE_OUT_OF_ORDER offsetof(BITS(cmd_hca_cap), max_tc) - 2, 1
#define HAS_ONLY_RELAXED_KEYS 0x3a9, 1
#define OOO_SL_MASK offsetof(BITS(hca_vport_context), lid) - 16, 16

enum { OPTION_LAG_AFFINITY = 1 << 15 };
enum { NO_RECEIVE_QUEUE = 3, BAD_PARAMETER = 3, LOG_MOST_BYTES = 30 };

void firmware_refuse(uint8_t *out) {
    SET(create_qp_out, out, status, BAD_PARAMETER);
    SET(create_qp_out, out, syndrome, 0xbad5eed);
}

void firmware_query(const uint8_t *in, uint8_t *out, size_t out_length) {
    if (GET(query_lag_in, in, opcode) == MLX5_CMD_OP_QUERY_LAG && out_length == LENGTH(query_lag_out)) {
        SET(lagc, PART(query_lag_out, out, ctx), lag_state, model_options.is_bonded);
        return;
    }
    if (GET(query_lag_in, in, opcode) == MLX5_CMD_OP_QUERY_HCA_VPORT_CONTEXT) {
        REQUIRE(model_options.is_infiniband && GET(query_hca_vport_context_in, in, port_num) == PORT &&
                    out_length == LENGTH(query_hca_vport_context_out),
                "a malformed query of a port");
        set_bits(PART(query_hca_vport_context_out, out, hca_vport_context), OOO_SL_MASK,
                 model_options.routes_adaptively ? ADAPTIVE_LEVELS : 0);
        return;
    }
    REQUIRE(GET(query_hca_cap_in, in, opcode) == MLX5_CMD_OP_QUERY_HCA_CAP, "an unknown general command");
    REQUIRE(out_length == LENGTH(query_hca_cap_out), "a reply of the wrong length");
    uint8_t *page = PART(query_hca_cap_out, out, capability);
    uint32_t mode = GET(query_hca_cap_in, in, op_mod);
    REQUIRE(mode & 1, "a query asks what the NIC could do, and not what it is set to");
    uint32_t stamps = model_options.has_only_real_time_stamps ? MLX5_TIMESTAMP_FORMAT_CAP_REAL_TIME : 0;
    if (mode >> 1 == MLX5_SET_HCA_CAP_OP_MOD_GENERAL_DEVICE) {
        SET(cmd_hca_cap, page, log_max_qp_sz, LOG_MOST_SLOTS);
        SET(cmd_hca_cap, page, log_max_msg, LOG_MOST_BYTES);
        SET(cmd_hca_cap, page, atomic, 1);
        set_bits(page, CAN_TAKE_OUT_OF_ORDER, model_options.has_out_of_order);
        set_bits(page, HAS_ONLY_RELAXED_KEYS, model_options.has_only_relaxed_keys);
        SET(cmd_hca_cap, page, lag_tx_port_affinity, model_options.is_bonded);
        SET(cmd_hca_cap, page, num_lag_ports, BOND_LINKS);
        SET(cmd_hca_cap, page, roce, !model_options.is_infiniband);
        // With RoCE, queue pairs go by its page alone.
        SET(cmd_hca_cap, page, sq_ts_format, model_options.is_infiniband ? stamps : 0);
    } else if (mode >> 1 == MLX5_SET_HCA_CAP_OP_MOD_ROCE && !model_options.is_infiniband) {
        SET(roce_cap, page, qp_ts_format, stamps);
    } else if (mode >> 1 == MLX5_SET_HCA_CAP_OP_MOD_ATOMIC) {
        SET(atomic_caps, page, atomic_req_8B_endianness_mode, !model_options.has_big_endian_atomics);
        SET(atomic_caps, page, atomic_operations, 0xf);
        SET(atomic_caps, page, atomic_size_qp, MLX5_ATOMIC_CAPS_ATOMIC_SIZE_QP_8_BYTES);
    } else {
        misuse("the NIC has no page %#x of capabilities", mode >> 1);
    }
}

static struct object *depend(struct object *user, uint64_t number, enum kind kind) {
    struct object *used = object_owned(user->context, number, kind);
    object_use(user, used);
    return used;
}

static struct spot locate(struct object *user, uint64_t umem, uint64_t offset, uint64_t length, uint64_t alignment) {
    struct memory memory = depend(user, umem, UMEM)->umem;
    REQUIRE(offset + length <= memory.length, "a queue or a record leaves its umem");
    REQUIRE((memory.address + offset) % alignment == 0, "a queue or a record is not aligned to %lu", alignment);
    return (struct spot){memory.kind, memory.address + offset};
}

static struct object *create_cq(struct context *context, const uint8_t *in) {
    const uint8_t *cqc = PART(create_cq_in, in, cq_context);
    REQUIRE(GET(cqc, cqc, cc) && GET(cqc, cqc, oi) && !GET(cqc, cqc, cqe_sz), "only collapsed queues are modelled");
    REQUIRE(GET(create_cq_in, in, cq_umem_valid) && GET(cqc, cqc, dbr_umem_valid), "a completion queue has no umem");
    REQUIRE(GET(cqc, cqc, c_eqn_or_apu_element) == EVENT_QUEUE, "no such event queue");
    struct object *made = object_make(context, COMPLETION_QUEUE);
    uint64_t umem = UMEM_ID(create_cq_in, in, cq_umem_valid), length = SLOT << GET(cqc, cqc, log_cq_size);
    made->cq.entries = locate(made, umem, UMEM_OFFSET(create_cq_in, in, cq_umem_valid), length, PAGE);
    locate(made, CQ_RECORD_UMEM(cqc), GET(cqc, cqc, dbr_addr), 8, 8);
    depend(made, GET(cqc, cqc, uar_page), UAR);
    return made;
}

static struct object *create_qp(struct context *context, const uint8_t *in) {
    const uint8_t *qpc = PART(create_qp_in, in, qpc);
    REQUIRE(GET(qpc, qpc, st) == MLX5_QPC_ST_RC && GET(qpc, qpc, rq_type) == NO_RECEIVE_QUEUE && !GET(qpc, qpc, no_sq),
            "only reliable connections with a send queue alone are modelled");
    REQUIRE(GET(create_qp_in, in, wq_umem_valid) && GET(qpc, qpc, dbr_umem_valid), "a queue pair has no umem");
    REQUIRE((GET(qpc, qpc, ts_format) == MLX5_TIMESTAMP_FORMAT_FREE_RUNNING) ==
                !model_options.has_only_real_time_stamps,
            "a queue pair asks for time stamps that the NIC lacks");
    struct object *made = qp_make(context, GET(qpc, qpc, pd), GET(qpc, qpc, uar_page), GET(qpc, qpc, cqn_snd),
                                  1u << GET(qpc, qpc, log_sq_size));
    struct queue_pair *qp = &made->qp;
    qp->ring = locate(made, UMEM_ID(create_qp_in, in, wq_umem_valid), UMEM_OFFSET(create_qp_in, in, wq_umem_valid),
                      qp->depth * SLOT, PAGE);
    qp->records = locate(made, QP_RECORD_UMEM(qpc), GET(qpc, qpc, dbr_addr), 8, 8);
    return made;
}

struct object *firmware_create(struct context *context, const uint8_t *in, size_t in_length, uint8_t *out) {
    uint32_t opcode = GET(create_qp_in, in, opcode);
    if (opcode == MLX5_CMD_OP_CREATE_CQ && in_length == LENGTH(create_cq_in)) {
        struct object *made = create_cq(context, in);
        SET(create_cq_out, out, cqn, made->number);
        return made;
    }
    REQUIRE(opcode == MLX5_CMD_OP_CREATE_QP && in_length == LENGTH(create_qp_in), "an unknown command %#x", opcode);
    struct object *made = create_qp(context, in);
    SET(create_qp_out, out, qpn, made->number);
    return made;
}

static void note_route(const uint8_t *path) {
    bool is_infiniband = model_options.is_infiniband;
    model_options.service_level = is_infiniband ? GET(ads, path, sl) : GET(ads, path, eth_prio);
    model_options.traffic_class = is_infiniband ? GET(ads, path, tclass) : GET(ads, path, dscp) << 2;
    model_options.has_global_route = !is_infiniband || GET(ads, path, grh);
}

// The host that a path leads to, or 0.
static uint32_t follow(const struct queue_pair *qp, const uint8_t *path) {
    if (model_options.is_infiniband) return qp_follow_lid(qp, GET(ads, path, rlid));
    bool is_routed = !memcmp(PART(ads, path, rmac_47_32), port_mac, sizeof port_mac) &&
                     GET(ads, path, src_addr_index) == GID_INDEX && GET(ads, path, hop_limit) &&
                     GET(ads, path, udp_sport) >= 0xc000;
    return is_routed ? host_of_gid(PART(ads, path, rgid_rip)) : 0;
}

bool firmware_modify(struct object *object, const uint8_t *in, size_t in_length) {
    struct queue_pair *qp = &object->qp;
    uint32_t opcode = GET(qp_2rst_in, in, opcode);
    REQUIRE(GET(qp_2rst_in, in, qpn) == object->number, "a command names another queue pair than its handle");
    if (opcode == model_options.refused_command) return false;
    if (opcode == MLX5_CMD_OP_2ERR_QP && in_length == LENGTH(qp_2err_in)) {
        qp_fail(object);
        return true;
    }
    if (opcode == MLX5_CMD_OP_2RST_QP && in_length == LENGTH(qp_2rst_in)) {
        qp_reset(object);
        return true;
    }
    REQUIRE(in_length == LENGTH(init2rtr_qp_in), "command %#x has the wrong length", opcode);
    const uint8_t *qpc = PART(init2rtr_qp_in, in, qpc), *path = PART(qpc, qpc, primary_address_path);
    switch (opcode) {
    case MLX5_CMD_OP_RST2INIT_QP:
        qp_advance(qp, STATE_RESET, STATE_INIT);
        qp->pkey_index = GET(ads, path, pkey_index);
        REQUIRE(GET(ads, path, vhca_port_num) == PORT, "no such port");
        REQUIRE(GET(qpc, qpc, pm_state) == MLX5_QPC_PM_STATE_MIGRATED, "a queue pair has no second path to migrate to");
        qp->allows_write = GET(qpc, qpc, rwe);
        qp->allows_read = GET(qpc, qpc, rre);
        qp->allows_atomics = GET(qpc, qpc, rae) && GET(qpc, qpc, atomic_mode);
        return true;
    case MLX5_CMD_OP_INIT2RTR_QP:
        qp_advance(qp, STATE_INIT, STATE_RTR);
        REQUIRE(GET(qpc, qpc, log_msg_max) <= LOG_MOST_BYTES && 1 << GET(qpc, qpc, log_rra_max) <= READ_DEPTH,
                "a queue pair asks for more than the NIC has");
        qp->peer = GET(qpc, qpc, remote_qpn);
        qp->receive_psn = GET(qpc, qpc, next_rcv_psn);
        qp->mtu = GET(qpc, qpc, mtu);
        qp->max_bytes = 1u << GET(qpc, qpc, log_msg_max);
        qp->peer_host = follow(qp, path);
        note_route(path);
        bool asks_for_disorder = get_bits(qpc, OUT_OF_ORDER_WRITES);
        REQUIRE(!asks_for_disorder || model_options.has_out_of_order, "the NIC cannot take data out of order");
        qp->is_out_of_order = model_options.routes_adaptively || asks_for_disorder;
        model_options.out_of_order_queue_pairs += qp->is_out_of_order;
        if (GET(init2rtr_qp_in, in, opt_param_mask) & OPTION_LAG_AFFINITY) {
            uint32_t link = GET(qpc, qpc, lag_tx_port_affinity);
            REQUIRE(model_options.is_bonded && link >= 1 && link <= BOND_LINKS, "the NIC has no bonded link %u", link);
            model_options.bond_links_used |= 1 << link;
        }
        nic_watch(object);
        return true;
    case MLX5_CMD_OP_RTR2RTS_QP:
        qp_start(object, GET(ads, path, ack_timeout), GET(qpc, qpc, retry_count), GET(qpc, qpc, next_send_psn));
        return true;
    }
    misuse("an unknown command %#x", opcode);
}
