// The kernel's methods that libibverbs and libmlx5 call on the way to a queue pair.
#include "model.h"

#include <errno.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/mlx5_user_ioctl_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PORT_ACTIVE = 4, LINK_UP = 5, MTU_4096 = 5, INFINIBAND = 1, ETHERNET = 2, DOORBELL_OFFSET = 0x800 };

// The call in hand. The lock makes it the only one.
static struct ib_uverbs_ioctl_hdr *call;
static struct context *caller;

static struct ib_uverbs_attr *optional(int id) {
    for (int i = 0; i < call->num_attrs; i++)
        if (call->attrs[i].attr_id == id) return &call->attrs[i];
    return NULL;
}

static struct ib_uverbs_attr *attribute(int id) {
    REQUIRE(optional(id), "method %#x of object %#x lacks attribute %#x", call->method_id, call->object_id, id);
    return optional(id);
}

static uint64_t number(int id) { return attribute(id)->data; }

// Up to eight bytes are passed in place.
static void *input(int id) { return attribute(id)->len <= 8 ? (void *)&attribute(id)->data : (void *)number(id); }

static void *output(int id) {
    attribute(id)->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
    return memset((void *)number(id), 0, attribute(id)->len);
}

static int answer(int id, const void *value, size_t length) {
    if (optional(id)) memcpy(output(id), value, length < attribute(id)->len ? length : attribute(id)->len);
    return 0;
}
#define ANSWER(id, type, ...) answer(id, &(type){__VA_ARGS__}, sizeof(type))

static bool is_made_to_fail(void) { return model_options.failing_call && !--model_options.failing_call; }

static int destroy(uint64_t handle, enum kind kind) {
    // The count is of what it takes to start.
    model_options.commands--;
    object_destroy(object_owned(caller, handle, kind));
    return 0;
}

static struct memory by_address(uint64_t address, uint64_t length, bool for_firmware) {
    enum memory_kind kind = model_options.classify ? ((classifier)model_options.classify)(address, for_firmware)
                            : gpu_is_real()        ? gpu_classify(address)
                                                   : HOST_MEMORY;
    return (struct memory){address, length, kind};
}

// The fake CUDA driver's dma-buf is a file that holds the address and the length of what it stands for.
static struct memory by_dma_buf(int fd, uint64_t offset, uint64_t length, bool for_firmware) {
    uint64_t range[2];
    bool is_known = gpu_is_real() ? gpu_find_dma_buf(fd, range) : pread(fd, range, sizeof range, 0) == sizeof range;
    if (model_options.lacks_dma_buf || getenv("PEAL_TEST_PEER_MEMORY") || !is_known)
        return (struct memory){.kind = REFUSED};
    REQUIRE(offset + length <= range[1], "a registration leaves its dma-buf");
    struct memory memory = by_address(range[0] + offset, length, for_firmware);
    if (memory.kind != REFUSED) memory.kind = GPU_MEMORY;
    return memory;
}

static struct object *make_region(uint32_t domain, struct memory memory, uint32_t access) {
    if (memory.kind == REFUSED || is_made_to_fail()) return NULL;
    if (model_options.has_only_relaxed_keys && !(access & IB_UVERBS_ACCESS_RELAXED_ORDERING)) return NULL;
    struct object *object = object_make(caller, REGION);
    object_use(object, object_owned(caller, domain, DOMAIN));
    object->region = (struct region){memory, domain, access};
    object_pin(object, memory);
    return object;
}

// The older commands, which come wrapped in one method.
static int invoke_write(void) {
    bool is_extended = number(UVERBS_ATTR_WRITE_CMD) & IB_USER_VERBS_CMD_FLAG_EXTENDED;
    switch (number(UVERBS_ATTR_WRITE_CMD) & IB_USER_VERBS_CMD_COMMAND_MASK) {
    case IB_USER_VERBS_CMD_QUERY_DEVICE:
        // This is how libibverbs asks whether the method exists.
        if (!optional(UVERBS_ATTR_CORE_OUT)) return ENOSPC;
        return ANSWER(UVERBS_ATTR_CORE_OUT, struct ib_uverbs_ex_query_device_resp,
                      .response_length = sizeof(struct ib_uverbs_ex_query_device_resp),
                      .base = {.vendor_id = 0x2c9,
                               .vendor_part_id = 4129,
                               .atomic_cap = 1,
                               .max_qp = 1 << 17,
                               .max_qp_wr = 1 << LOG_MOST_SLOTS,
                               .max_sge = 1,
                               .max_cq = 1 << 24,
                               .max_cqe = (1 << 22) - 1,
                               .phys_port_cnt = 1,
                               .max_qp_rd_atom = READ_DEPTH,
                               .max_qp_init_rd_atom = READ_DEPTH});
    case IB_USER_VERBS_CMD_ALLOC_PD: {
        if (is_made_to_fail()) return ENOMEM;
        uint32_t domain = object_make(caller, DOMAIN)->number;
        ANSWER(UVERBS_ATTR_UHW_OUT, struct mlx5_ib_alloc_pd_resp, domain);
        return ANSWER(UVERBS_ATTR_CORE_OUT, struct ib_uverbs_alloc_pd_resp, domain);
    }
    case IB_USER_VERBS_CMD_REG_MR: {
        struct ib_uverbs_reg_mr *in = input(UVERBS_ATTR_CORE_IN);
        REQUIRE(in->hca_va == in->start, "a region is named by another address than its own");
        struct object *made = make_region(in->pd_handle, by_address(in->start, in->length, false), in->access_flags);
        if (!made) return EFAULT;
        return ANSWER(UVERBS_ATTR_CORE_OUT, struct ib_uverbs_reg_mr_resp, made->number, made->number << 8 | LOCAL_TAG,
                      made->number << 8 | REMOTE_TAG);
    }
    case IB_USER_VERBS_CMD_CREATE_CQ: {
        if (is_made_to_fail()) return ENOMEM;
        // The extended command has no address for its answer, so its fields start that much sooner.
        const uint8_t *in = (uint8_t *)input(UVERBS_ATTR_CORE_IN) - (is_extended ? sizeof(uint64_t) : 0);
        struct object *made = verbs_create_cq(caller, in, input(UVERBS_ATTR_UHW_IN));
        ANSWER(UVERBS_ATTR_UHW_OUT, struct mlx5_ib_create_cq_resp, .cqn = made->number);
        return ANSWER(UVERBS_ATTR_CORE_OUT, struct ib_uverbs_ex_create_cq_resp,
                      .base = {made->number, made->cq.size - 1},
                      .response_length = sizeof(struct ib_uverbs_ex_create_cq_resp));
    }
    case IB_USER_VERBS_CMD_CREATE_QP: {
        if (is_made_to_fail()) return ENOMEM;
        const struct ib_uverbs_ex_create_qp *in =
            (void *)((uint8_t *)input(UVERBS_ATTR_CORE_IN) + (is_extended ? 0 : sizeof(uint64_t)));
        uint32_t made = verbs_create_qp(caller, in, input(UVERBS_ATTR_UHW_IN))->number;
        ANSWER(UVERBS_ATTR_UHW_OUT, struct mlx5_ib_create_qp_resp, .bfreg_index = 0);
        return ANSWER(UVERBS_ATTR_CORE_OUT, struct ib_uverbs_ex_create_qp_resp,
                      .base = {made, made, in->max_send_wr, in->max_recv_wr, in->max_send_sge, in->max_recv_sge,
                               in->max_inline_data},
                      .response_length = sizeof(struct ib_uverbs_ex_create_qp_resp));
    }
    case IB_USER_VERBS_CMD_MODIFY_QP:
        if (is_made_to_fail() || !verbs_modify_qp(caller, input(UVERBS_ATTR_CORE_IN))) return EINVAL;
        ANSWER(UVERBS_ATTR_UHW_OUT, struct mlx5_ib_modify_qp_resp, .response_length = 0);
        return ANSWER(UVERBS_ATTR_CORE_OUT, struct ib_uverbs_ex_modify_qp_resp, .response_length = 0);
    case IB_USER_VERBS_CMD_CREATE_AH: {
        struct ib_uverbs_create_ah *in = input(UVERBS_ATTR_CORE_IN);
        if (!host_of_gid(in->attr.grh.dgid) || is_made_to_fail()) return EHOSTUNREACH;
        struct mlx5_ib_create_ah_resp found = {.response_length = sizeof found};
        memcpy(found.dmac, port_mac, sizeof port_mac);
        answer(UVERBS_ATTR_UHW_OUT, &found, sizeof found);
        return ANSWER(UVERBS_ATTR_CORE_OUT, struct ib_uverbs_create_ah_resp,
                      object_make(caller, ADDRESS_HANDLE)->number);
    }
    }
    return EOPNOTSUPP;
}

static int register_dma_buf(void) {
    struct memory memory =
        by_dma_buf((int)number(UVERBS_ATTR_REG_DMABUF_MR_FD), number(UVERBS_ATTR_REG_DMABUF_MR_OFFSET),
                   number(UVERBS_ATTR_REG_DMABUF_MR_LENGTH), false);
    struct object *made = make_region(number(UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE), memory,
                                      number(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS));
    if (!made) return EOPNOTSUPP;
    REQUIRE(memory.address == number(UVERBS_ATTR_REG_DMABUF_MR_IOVA), "a dma-buf is named by another address");
    attribute(UVERBS_ATTR_REG_DMABUF_MR_HANDLE)->data = made->number;
    ANSWER(UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, uint32_t, made->number << 8 | LOCAL_TAG);
    return ANSWER(UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, uint32_t, made->number << 8 | REMOTE_TAG);
}

static int register_umem(void) {
    uint64_t address = number(MLX5_IB_ATTR_DEVX_UMEM_REG_ADDR), length = number(MLX5_IB_ATTR_DEVX_UMEM_REG_LEN);
    struct ib_uverbs_attr *fd = optional(MLX5_IB_ATTR_DEVX_UMEM_REG_DMABUF_FD);
    struct memory memory = fd ? by_dma_buf((int)fd->data, address, length, true) : by_address(address, length, true);
    if (memory.kind == REFUSED || is_made_to_fail()) return EFAULT;
    REQUIRE(number(MLX5_IB_ATTR_DEVX_UMEM_REG_PGSZ_BITMAP) == PAGE, "queues may not start on the umem's pages");
    REQUIRE(number(MLX5_IB_ATTR_DEVX_UMEM_REG_ACCESS) & IB_UVERBS_ACCESS_LOCAL_WRITE, "a umem is not writable");
    struct object *made = object_make(caller, UMEM);
    made->umem = memory;
    object_pin(made, memory);
    attribute(MLX5_IB_ATTR_DEVX_UMEM_REG_HANDLE)->data = made->number;
    return ANSWER(MLX5_IB_ATTR_DEVX_UMEM_REG_OUT_ID, uint32_t, made->number);
}

static int allocate_uar(void) {
    if (model_options.lacks_uars || is_made_to_fail()) return ENOMEM;
    uint64_t offset = ++caller->uar_pages * PAGE;
    uint8_t *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, caller->fd, offset);
    REQUIRE(page != MAP_FAILED, "cannot map a page of registers");
    struct object *made = object_make(caller, UAR);
    made->doorbell = (uint64_t *)(page + DOORBELL_OFFSET);
    nic_watch(made);
    attribute(MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE)->data = made->number;
    ANSWER(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, uint64_t, offset);
    ANSWER(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, uint32_t, PAGE);
    return ANSWER(MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, uint32_t, made->number);
}

static int query_gid(void) {
    uint32_t index = number(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX);
    if (index != (model_options.is_infiniband ? 0 : GID_INDEX)) return ENODATA;
    struct ib_uverbs_gid_entry entry = {.gid_index = index, .port_num = PORT};
    entry.gid_type = model_options.is_infiniband ? IB_UVERBS_GID_TYPE_IB : IB_UVERBS_GID_TYPE_ROCE_V2;
    gid_of_host(host_of(caller), (uint8_t *)entry.gid);
    return answer(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, &entry, sizeof entry);
}

static int refuse_command(int out) {
    firmware_refuse(output(out));
    return EREMOTEIO;
}

#define METHOD(object, method) ((object) << 16 | (method))

int uverbs_ioctl(struct context *context, void *header) {
    call = header;
    caller = context;
    model_options.commands++;
    switch (METHOD(call->object_id, call->method_id)) {
    case METHOD(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE):
        return invoke_write();
    case METHOD(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT):
        ANSWER(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, uint32_t, 1);
        ANSWER(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, uint64_t, IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS);
        return ANSWER(UVERBS_ATTR_UHW_OUT, struct mlx5_ib_alloc_ucontext_resp, .qp_tab_size = 1 << 18,
                      .bf_reg_size = 512, .cache_line_size = 64, .max_sq_desc_sz = 512, .max_rq_desc_sz = 512,
                      .max_send_wqebb = 1 << 15, .max_recv_wr = 1 << 15, .num_ports = 1, .log_uar_size = 12,
                      .num_uars_per_page = 1, .response_length = sizeof(struct mlx5_ib_alloc_ucontext_resp),
                      .cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH);
    case METHOD(UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC):
        attribute(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE)->data = memfd_create("events", MFD_CLOEXEC);
        return 0;
    case METHOD(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT):
        return ANSWER(UVERBS_ATTR_QUERY_PORT_RESP, struct ib_uverbs_query_port_resp_ex,
                      .legacy_resp = {.state = PORT_ACTIVE,
                                      .phys_state = LINK_UP,
                                      .max_mtu = MTU_4096,
                                      .active_mtu = MTU_4096,
                                      .gid_tbl_len = 4,
                                      .max_msg_sz = 1 << 30,
                                      .pkey_tbl_len = FULL_PKEY_INDEX + 1,
                                      .active_width = 2,
                                      .active_speed = 64,
                                      .lid = model_options.is_infiniband ? LID + caller->device : 0,
                                      .flags = model_options.needs_global_route ? IB_UVERBS_QPF_GRH_REQUIRED : 0,
                                      .link_layer = model_options.is_infiniband ? INFINIBAND : ETHERNET});
    case METHOD(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY):
        return query_gid();
    case METHOD(UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR):
        return register_dma_buf();
    case METHOD(MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_REG):
        return register_umem();
    case METHOD(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC):
        return allocate_uar();
    case METHOD(MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_QUERY_EQN):
        return is_made_to_fail() ? EINVAL : ANSWER(MLX5_IB_ATTR_DEVX_QUERY_EQN_DEV_EQN, uint32_t, EVENT_QUEUE);
    case METHOD(MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_OTHER):
        if (is_made_to_fail()) return refuse_command(MLX5_IB_ATTR_DEVX_OTHER_CMD_OUT);
        firmware_query(input(MLX5_IB_ATTR_DEVX_OTHER_CMD_IN), output(MLX5_IB_ATTR_DEVX_OTHER_CMD_OUT),
                       attribute(MLX5_IB_ATTR_DEVX_OTHER_CMD_OUT)->len);
        return 0;
    case METHOD(MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_CREATE): {
        int in = MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_IN, out = MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_OUT;
        if (is_made_to_fail()) return refuse_command(out);
        struct object *made = firmware_create(caller, input(in), attribute(in)->len, output(out));
        attribute(MLX5_IB_ATTR_DEVX_OBJ_CREATE_HANDLE)->data = made->number;
        return 0;
    }
    case METHOD(MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_MODIFY): {
        int in = MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_IN, out = MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_OUT;
        struct object *qp = object_owned(caller, number(MLX5_IB_ATTR_DEVX_OBJ_MODIFY_HANDLE), QUEUE_PAIR);
        if (is_made_to_fail() || !firmware_modify(qp, input(in), attribute(in)->len)) return refuse_command(out);
        output(out);
        return 0;
    }
    case METHOD(UVERBS_OBJECT_QP, UVERBS_METHOD_QP_DESTROY):
        output(UVERBS_ATTR_DESTROY_QP_RESP);
        return destroy(number(UVERBS_ATTR_DESTROY_QP_HANDLE), QUEUE_PAIR);
    case METHOD(UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_DESTROY):
        output(UVERBS_ATTR_DESTROY_CQ_RESP);
        return destroy(number(UVERBS_ATTR_DESTROY_CQ_HANDLE), COMPLETION_QUEUE);
    case METHOD(MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_DESTROY): {
        uint64_t handle = number(MLX5_IB_ATTR_DEVX_OBJ_DESTROY_HANDLE);
        return destroy(handle, object_find(handle, QUEUE_PAIR) ? QUEUE_PAIR : COMPLETION_QUEUE);
    }
    case METHOD(MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_DEREG):
        return destroy(number(MLX5_IB_ATTR_DEVX_UMEM_DEREG_HANDLE), UMEM);
    case METHOD(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY):
        return destroy(number(MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE), UAR);
    case METHOD(UVERBS_OBJECT_AH, UVERBS_METHOD_AH_DESTROY):
        return destroy(number(UVERBS_ATTR_DESTROY_AH_HANDLE), ADDRESS_HANDLE);
    case METHOD(UVERBS_OBJECT_MR, UVERBS_METHOD_MR_DESTROY):
        return destroy(number(UVERBS_ATTR_DESTROY_MR_HANDLE), REGION);
    case METHOD(UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY):
        return destroy(number(UVERBS_ATTR_DESTROY_PD_HANDLE), DOMAIN);
    }
    return EPROTONOSUPPORT;
}
