// A stand-in for the kernel's RDMA interface, and a model of a ConnectX NIC behind it. It is preloaded under the real
// libibverbs and libmlx5, reads formats with Linux's and rdma-core's headers only, and aborts when it is misused.
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

enum { PAGE = 4096, SLOT = 64, PORT = 1, LID = 0x2a, GID_INDEX = 1, EVENT_QUEUE = 7, READ_DEPTH = 16 };
enum { LOG_MOST_SLOTS = 15, MOST_FDS = 1 << 16 };
// A real NIC gives a region one key for both uses. These differ, to show a mix-up.
enum { LOCAL_TAG = 0x11, REMOTE_TAG = 0x22 };
enum { STATE_RTR = 2, STATE_ERR = 6 };
extern const uint8_t port_mac[6];

enum memory_kind { REFUSED = -1, HOST_MEMORY, GPU_MEMORY, MEMORY_KINDS };

// An address, which the model can follow itself unless it is of a real GPU's memory.
struct spot {
    enum memory_kind kind;
    uint64_t address;
};
static inline struct spot in_host(const void *pointer) { return (struct spot){HOST_MEMORY, (uint64_t)pointer}; }
static inline struct spot past(struct spot spot, uint64_t bytes) {
    return (struct spot){spot.kind, spot.address + bytes};
}

// What a test may change and read.
struct options {
    uint64_t is_infiniband, needs_global_route, has_big_endian_atomics, lacks_dma_buf;
    uint64_t has_only_real_time_stamps, lacks_uars;
    // The firmware lets queue pairs place data out of order; and it can be told not to.
    uint64_t routes_adaptively, can_force_order;
    // A completion in a GPU's memory passes the writes that are on their way there.
    uint64_t gpu_keeps_no_order;
    // The NIC takes no notice of doorbells.
    uint64_t is_silent;
    // No packet gets through.
    uint64_t is_cut;
    // If not 0, it carries out nothing while `requests` is at least this.
    uint64_t last_request;
    // If not 0, the opcode of a command for changing a queue pair that always fails.
    uint64_t refused_command;
    // The longest that acknowledged data stays on its way to memory, unless a read pushes it.
    uint64_t placement_ns;
    // If not 0, it counts down the calls that make or change something, and the one that reaches 0 fails.
    uint64_t failing_call;
    uint64_t live_objects, requests, fenced_requests;
    // What the last connection asked of the network. Without a global route it has no traffic class.
    uint64_t service_level, traffic_class, has_global_route;
    // Says what an address is, or that it cannot be pinned. Without it the CUDA driver is asked, if there is one.
    enum memory_kind (*classify)(uint64_t address, bool for_firmware);
};
EXPORTED extern volatile struct options model_options;

struct arrival;

// One opening of the device.
struct context {
    // The process that opened it.
    int pid;
    struct context *next;
    int fd;
    uint64_t uar_pages;
    // Writes that are on their way to each kind of memory, oldest first.
    struct arrival *first[MEMORY_KINDS], *last[MEMORY_KINDS];
};

struct memory {
    uint64_t address, length;
    enum memory_kind kind;
};

// The start of a checked range of a region.
struct range {
    struct context *context;
    struct spot start;
};

// What goes from one queue pair to another, besides data. A host is a process.
struct packet {
    uint32_t from_host, from_qp, to_qp, psn, mtu, opcode, key, length;
    uint64_t address, operand, compare;
};

struct region {
    struct memory memory;
    uint32_t domain, access;
};

struct queue_pair {
    uint32_t state, domain, uar, cq, depth;
    struct spot ring, records;
    uint8_t *fetched;
    // The host is 0 if the path leads nowhere.
    uint32_t peer_host, peer, send_psn, receive_psn, mtu, max_bytes;
    // A request that gets no answer is sent again after each timeout, `retries` times.
    uint64_t timeout_ns, retry_at;
    uint32_t retries, retried;
    bool allows_write, allows_read, allows_atomics, is_out_of_order;
    // Requests below `rung` were covered by a doorbell, those below `next` carried out, and below `freed` reported.
    uint16_t rung, next, freed;
};

enum kind { DOMAIN, REGION, ADDRESS_HANDLE, UAR, UMEM, COMPLETION_QUEUE, QUEUE_PAIR };

// Its number serves as the kernel's handle and as the firmware's.
struct object {
    enum kind kind;
    uint32_t number, users;
    struct context *context;
    struct object *uses[5];
    // In the list of doorbells and queue pairs that the NIC watches.
    struct object *next_watched;
    union {
        struct region region;
        struct {
            uint64_t *doorbell;
            // One was taken from the register and not heard.
            bool has_missed;
        };
        struct memory umem;
        struct spot cq_entry;
        struct queue_pair qp;
    };
};

// It guards all of the model.
extern pthread_mutex_t lock;
// The mutex is not fair, so a NIC that is always busy would keep the program's commands out for good.
void lock_ahead_of_nic(void);
extern struct context *contexts;

_Noreturn void misuse(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define REQUIRE(condition, ...) ((condition) ? (void)0 : misuse(__VA_ARGS__))

// objects.c
struct object *object_make(struct context *context, enum kind kind);
struct object *object_find(uint64_t number, enum kind kind);
struct object *object_owned(struct context *context, uint64_t number, enum kind kind);
void object_use(struct object *user, struct object *used);
void object_destroy(struct object *object);
void objects_require_none(struct context *context);
void gid_of_host(uint32_t host, uint8_t gid[16]);
// It is 0 if that is no GID of the model's.
uint32_t host_of_gid(const uint8_t gid[16]);

// uverbs.c
int uverbs_ioctl(struct context *context, void *header);

// firmware.c
struct object *firmware_create(struct context *context, const uint8_t *in, size_t in_length, uint8_t *out);
// Says whether it takes the command.
bool firmware_modify(struct object *object, const uint8_t *in, size_t in_length);
void firmware_describe(struct object *object, const uint8_t *in, uint8_t *out, size_t out_length);
void firmware_query(const uint8_t *in, uint8_t *out, size_t out_length);
void firmware_refuse(uint8_t *out);

// nic.c
void nic_start(void);
void nic_watch(struct object *object);
void nic_forget(struct object *object);
uint32_t nic_read_record(const struct queue_pair *qp);

// responder.c
bool check_key(struct object *qp, uint32_t key, uint8_t tag, uint64_t address, uint64_t length, uint32_t access,
               struct range *range);
// Gives a syndrome, or 0 and the range that the packet names.
uint8_t responder_admit(const struct packet *packet, struct range *range);
// Carries out an atomic, and gives the old value.
uint64_t responder_update(const struct packet *packet, struct range word);

// wire.c
void wire_open(void);
// Says whether something arrived in that time, which is under a second.
bool wire_wait(uint64_t ns);
// Takes one message if there is one, and answers it if it is a request.
bool wire_serve(void);
// Has another process's NIC carry out a request, and gives its syndrome or 0.
uint8_t wire_carry(uint32_t host, struct packet packet, struct range local);

// pcie.c
uint64_t now_ns(void);
// Copies at once.
void pcie_move(struct spot to, struct spot from, size_t length);
void pcie_write(struct range to, struct spot from, size_t length);
// Places the writes that are due, or all of them.
void pcie_place(struct context *context, enum memory_kind kind, bool all);
static inline void pcie_push(struct context *context, enum memory_kind kind) { pcie_place(context, kind, true); }
// A read of memory pushes the writes that are on their way to it.
static inline struct spot pcie_reach(struct range range) {
    pcie_push(range.context, range.start.kind);
    return range.start;
}

// gpu.c
bool gpu_is_real(void);
// The address and the length of what a dma-buf stands for.
bool gpu_find_dma_buf(int fd, uint64_t range[2]);
enum memory_kind gpu_classify(uint64_t address);
void gpu_move(struct spot to, struct spot from, size_t length);
