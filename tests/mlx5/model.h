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
enum { LOG_MOST_SLOTS = 15, MOST_FDS = 1 << 16, DEVICES = 2, BOND_LINKS = 2, ADAPTIVE_LEVELS = 0x5 };
// On InfiniBand the first entry of the partition table is a limited membership, and this is the full one.
enum { FULL_PKEY_INDEX = 1 };
// A real NIC gives a region one key for both uses. These differ, to show a mix-up.
enum { LOCAL_TAG = 0x11, REMOTE_TAG = 0x22 };
// Verbs and firmware commands number the states alike.
enum { STATE_RESET, STATE_INIT, STATE_RTR, STATE_RTS, STATE_ERR = 6 };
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

// What a test may change and read, by `model_option` or with PEAL_TEST_MODEL=name,name=number.
// clang-format off
#define MODEL_OPTIONS(X) \
    X(is_infiniband) X(needs_global_route) X(is_bonded) \
    X(has_big_endian_atomics) X(has_only_real_time_stamps) X(lacks_dma_buf) X(lacks_uars) \
    /* Every queue pair takes reads and writes out of order; or those that ask for it do. */ \
    X(routes_adaptively) X(has_out_of_order) \
    /* Writes through a key with relaxed ordering pass earlier ones on PCIe; and every key is such a key. */ \
    X(relaxes) X(has_only_relaxed_keys) \
    /* A fault that no NIC should have: a strongly ordered request passes others like any. */ \
    X(ignores_strong_order) \
    /* A completion in a GPU's memory passes the writes that are on their way there. */ \
    X(gpu_keeps_no_order) \
    /* The NIC takes no notice of doorbells. */ \
    X(is_silent) \
    /* A bit for each device whose link is down. */ \
    X(is_cut) \
    /* A device reaches only those of its own number; and it reaches no other process. */ \
    X(has_rails_apart) X(is_isolated) \
    /* How long each packet from another process holds up the NIC. */ \
    X(delay_ns) \
    /* If not 0, it carries out nothing while `requests` is at least this. */ \
    X(last_request) \
    /* If not 0, the opcode of a command for changing a queue pair that always fails. */ \
    X(refused_command) \
    /* The longest that acknowledged data stays on its way to memory, unless a read pushes it. */ \
    X(placement_ns) \
    /* If not 0, it counts down the calls that make or change something, and the one that reaches 0 fails. */ \
    X(failing_call) \
    /* How long each call of the kernel takes. */ \
    X(command_ns) \
    /* A function that says what an address is. Without it the CUDA driver is asked, if there is one. */ \
    X(classify) \
    /* What the last connection asked of the network. Without a global route it has no traffic class. */ \
    X(service_level) X(traffic_class) X(has_global_route) \
    /* Counts for tests. */ \
    X(live_objects) X(requests) X(second_device_requests) X(fenced_requests) X(relaxed_writes) \
    X(verbs_queue_pairs) X(out_of_order_queue_pairs) X(bond_links_used) \
    /* Calls of the kernel that make, change or query something; queue pairs made; the most host memory pinned. */ \
    X(commands) X(queue_pairs) X(pinned_bytes) \
    /* It prints those three when the process ends. */ \
    X(reports)
// clang-format on

#define DECLARE(name) uint64_t name;
extern volatile struct options {
    MODEL_OPTIONS(DECLARE)
} model_options;
// It is null if there is no such option.
EXPORTED volatile uint64_t *model_option(const char *name);
// Gives every option its default, and leaves the count of live objects.
EXPORTED void model_reset(void);
typedef enum memory_kind (*classifier)(uint64_t address, bool for_firmware);

struct arrival;

// One opening of a device.
struct context {
    // The process that opened it.
    int pid;
    struct context *next;
    int fd;
    uint32_t device;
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
    bool is_relaxed;
};

// What goes from one queue pair to another, besides data. A host is one device of a process.
struct packet {
    // Everything that its queue pair sent before has arrived; or it is not to pass those packets.
    bool follows_pause, is_strong;
    uint32_t from_host, to_host, from_qp, to_qp, psn, mtu, opcode, key, length;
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
    // libmlx5 made it, and writes its requests.
    bool is_verbs;
    // Writes that have been admitted, and that later packets are passing. The newest is first.
    struct arrival *passed;
    uint16_t pkey_index;
    // The host is 0 if the path leads nowhere.
    uint32_t peer_host, peer, send_psn, receive_psn, mtu, max_bytes;
    // A request that gets no answer is sent again after each timeout, `retries` times.
    uint64_t timeout_ns, retry_at;
    uint32_t retries, retried;
    bool allows_write, allows_read, allows_atomics, is_out_of_order;
    // In slots, requests below `rung` were covered by a doorbell, those below `next` carried out, and below `freed`
    // reported.
    uint16_t rung, next, freed;
};

// With no record it is collapsed, and has one entry.
struct completion_queue {
    struct spot entries;
    const uint32_t *record;
    uint32_t size, written;
};

enum kind { DOMAIN, REGION, ADDRESS_HANDLE, UAR, UMEM, COMPLETION_QUEUE, QUEUE_PAIR };

// Its number serves as the kernel's handle and as the firmware's.
struct object {
    enum kind kind;
    uint32_t number, users;
    struct context *context;
    struct object *uses[5];
    // The host memory that it pins.
    uint64_t pinned;
    // In the NIC's list of doorbell pages, or in that of connected queue pairs.
    struct object *next_watched;
    union {
        struct region region;
        struct {
            uint64_t *doorbell;
            // One was taken from the register and not heard.
            bool has_missed;
        };
        struct memory umem;
        struct completion_queue cq;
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
void object_pin(struct object *object, struct memory memory);
void object_destroy(struct object *object);
void objects_require_none(struct context *context);
uint32_t host_of(const struct context *context);
static inline uint32_t process_of(uint32_t host) { return host & 0xffffff; }
static inline uint32_t device_of(uint32_t host) { return host >> 24; }
void gid_of_host(uint32_t host, uint8_t gid[16]);
// It is 0 if that is no GID of the model's.
uint32_t host_of_gid(const uint8_t gid[16]);

// uverbs.c
int uverbs_ioctl(struct context *context, void *header);

// queue_pair.c: what firmware commands and verbs both do to a queue pair.
struct object *qp_make(struct context *context, uint32_t domain, uint32_t uar, uint32_t cq, uint32_t depth);
void qp_advance(struct queue_pair *qp, uint32_t from, uint32_t to);
// The host that an InfiniBand path leads to, or 0. Only this process's devices are on that network.
uint32_t qp_follow_lid(const struct queue_pair *qp, uint16_t lid);
void qp_start(struct object *object, uint32_t ack_timeout, uint32_t retries, uint32_t psn);
void qp_fail(struct object *object);
void qp_reset(struct object *object);

// verbs.c: the older commands for completion queues and queue pairs, given their core and their driver's structures.
struct object *verbs_create_cq(struct context *context, const void *in, const void *driver_in);
struct object *verbs_create_qp(struct context *context, const void *in, const void *driver_in);
// Says whether it takes the command.
bool verbs_modify_qp(struct context *context, const void *in);

// firmware.c
struct object *firmware_create(struct context *context, const uint8_t *in, size_t in_length, uint8_t *out);
// Says whether it takes the command.
bool firmware_modify(struct object *object, const uint8_t *in, size_t in_length);
void firmware_query(const uint8_t *in, uint8_t *out, size_t out_length);
void firmware_refuse(uint8_t *out);

// nic.c
void nic_start(void);
void nic_watch(struct object *object);
void nic_forget(struct object *object);
// Lets every write that was passed on its way to this context arrive.
void nic_drain(struct context *context);
uint32_t nic_read_record(const struct queue_pair *qp);

// request.c
// How many slots the request at this index takes.
uint16_t request_slots(const struct queue_pair *qp, uint16_t index);
// Carries out a request that has been fetched, and returns its syndrome or 0.
uint8_t request_execute(struct object *qp, uint16_t index, bool follows_pause);
// Makes the reads that are still to be made.
void request_finish_reads(void);

// responder.c
bool check_key(struct object *qp, uint32_t key, uint8_t tag, uint64_t address, uint64_t length, uint32_t access,
               struct range *range);
// Gives a syndrome, or 0 and the range that the packet names.
uint8_t responder_admit(const struct packet *packet, struct range *range);
// Takes the data of a write that has been admitted.
void responder_write(const struct packet *packet, struct range range, struct spot from);
// Lets the writes that were passed arrive: all of them, or those that are due.
void responder_drain(struct object *qp, bool all);
// Carries out an atomic, and gives the old value.
uint64_t responder_update(const struct packet *packet, struct range word);

// wire.c
void wire_open(void);
// Says whether something arrived in that time, which is under a second.
bool wire_wait(uint64_t ns);
// Takes one message if there is one, and answers it if it is a request.
bool wire_serve(void);
// Has another process's NIC carry out a request, and gives its syndrome or 0.
uint8_t wire_carry(struct packet packet, struct range local);

// pcie.c
uint64_t now_ns(void);
// Copies at once.
void pcie_move(struct spot to, struct spot from, size_t length);
void pcie_write(struct range to, struct spot from, size_t length);
// Holds a write back before PCIe, at the head of a list. Of a long one it holds only the end.
void pcie_hold(struct arrival **list, struct range to, struct spot from, size_t length);
// Sends a list of those on their way: all of them, or only if the newest is due.
void pcie_release(struct context *context, struct arrival **list, bool all);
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
