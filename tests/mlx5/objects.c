// The table of objects, and what each depends on.
#include "model.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

const uint8_t port_mac[6] = {2, 0x11, 0x22, 0x33, 0x44, 0x55};
volatile struct options model_options = {.placement_ns = 200000};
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

// An IPv4 address in 10.0.0.0/8, which ends with the id of the process. No packet of a real network carries it.
void gid_of_host(uint32_t host, uint8_t gid[16]) {
    memcpy(gid, (uint8_t[16]){[10] = 0xff, 0xff, 10, host >> 16, host >> 8, host}, 16);
}

uint32_t host_of_gid(const uint8_t gid[16]) {
    uint32_t host = gid[13] << 16 | gid[14] << 8 | gid[15];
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

void object_destroy(struct object *object) {
    REQUIRE(!object->users, "object %#x of kind %d is destroyed while in use", object->number, object->kind);
    for (size_t i = 0; i < sizeof object->uses / sizeof *object->uses; i++)
        if (object->uses[i]) object->uses[i]->users--;
    nic_forget(object);
    if (object->kind == REGION) pcie_push(object->context, object->region.memory.kind);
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
