// The table of objects, and what each depends on.
#include "model.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

const uint8_t port_mac[6] = {2, 0x11, 0x22, 0x33, 0x44, 0x55};
pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// Numbers are never reused, so a stale one is always noticed.
enum { FIRST = 0x100, LIMIT = 1 << 22 };
static struct object *table[LIMIT];
static uint32_t next_number = FIRST;

void misuse(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("model NIC: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    abort();
}

uint32_t host_of(const struct context *context) { return context->device << 24 | context->pid; }

// An IPv4 address in 10.0.0.0/8. It ends with the id of the process, which has 22 bits, under the device's number. No
// packet of a real network carries it.
void gid_of_host(uint32_t host, uint8_t gid[16]) {
    memcpy(gid, (uint8_t[16]){[10] = 0xff, 0xff, 10, device_of(host) << 7 | (uint8_t)(host >> 16), host >> 8, host},
           16);
}

uint32_t host_of_gid(const uint8_t gid[16]) {
    uint32_t host = gid[13] >> 7 << 24 | (gid[13] & 0x7f) << 16 | gid[14] << 8 | gid[15];
    uint8_t wanted[16];
    gid_of_host(host, wanted);
    return memcmp(gid, wanted, sizeof wanted) ? 0 : host;
}

struct object *object_make(struct context *context, enum kind kind) {
    struct object *object = calloc(1, sizeof *object);
    REQUIRE(object && next_number < LIMIT, "out of objects");
    object->kind = kind;
    object->context = context;
    object->number = next_number++;
    model_options.live_objects++;
    return table[object->number] = object;
}

struct object *object_find(uint64_t number, enum kind kind) {
    return number < LIMIT && table[number] && table[number]->kind == kind ? table[number] : NULL;
}

struct object *object_owned(struct context *context, uint64_t number, enum kind kind) {
    struct object *object = object_find(number, kind);
    REQUIRE(object && object->context == context, "the context has no object %#lx of kind %d", number, kind);
    return object;
}

void object_use(struct object *user, struct object *used) {
    struct object **place = user->uses;
    while (*place) place++;
    *place = used;
    used->users++;
}

static uint64_t pinned;

void object_pin(struct object *object, struct memory memory) {
    if (memory.kind != HOST_MEMORY) return;
    object->pinned = (memory.address + memory.length + PAGE - 1) / PAGE * PAGE - memory.address / PAGE * PAGE;
    pinned += object->pinned;
    if (pinned > model_options.pinned_bytes) model_options.pinned_bytes = pinned;
}

void object_destroy(struct object *object) {
    REQUIRE(!object->users, "object %#x of kind %d is destroyed while in use", object->number, object->kind);
    for (size_t i = 0; i < sizeof object->uses / sizeof *object->uses; i++)
        if (object->uses[i]) object->uses[i]->users--;
    if (object->kind == QUEUE_PAIR) qp_reset(object);
    if (object->kind == UAR) nic_forget(object);
    if (object->kind == REGION) nic_drain(object->context), pcie_push(object->context, object->region.memory.kind);
    pinned -= object->pinned;
    if (object->kind == UAR) munmap((void *)((uintptr_t)object->doorbell / PAGE * PAGE), PAGE);
    if (object->kind == QUEUE_PAIR) free(object->qp.fetched);
    table[object->number] = NULL;
    model_options.live_objects--;
    free(object);
}

void objects_require_none(struct context *context) {
    for (uint32_t number = FIRST; number < next_number; number++)
        REQUIRE(!table[number] || table[number]->context != context, "an object of kind %d outlives its device",
                table[number]->kind);
}
