// The ways from a NIC to memory. Each keeps its order, but a write takes its time there unless something pushes it.
#include "model.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

// Only the end of a longer write is held back.
enum { MOST_HELD = 64 << 10 };

struct arrival {
    struct arrival *next;
    uint64_t time, to;
    size_t length;
    _Alignas(8) uint8_t bytes[];
};

uint64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

// An aligned word is stored once and whole, which memcpy does not promise.
static void place(const struct arrival *arrival) {
    const void *bytes = arrival->bytes;
    if (arrival->length == 8 && arrival->to % 8 == 0)
        __atomic_store_n((uint64_t *)arrival->to, *(const uint64_t *)bytes, __ATOMIC_RELEASE);
    else if (arrival->length == 4 && arrival->to % 4 == 0)
        __atomic_store_n((uint32_t *)arrival->to, *(const uint32_t *)bytes, __ATOMIC_RELEASE);
    else
        memcpy((void *)arrival->to, bytes, arrival->length);
}

bool pcie_place(struct context *context, enum memory_kind kind, uint64_t time) {
    for (struct arrival *first; (first = context->first[kind]) && first->time <= time; free(first)) {
        place(first);
        context->first[kind] = first->next;
    }
    return context->first[kind];
}

void pcie_write(struct context *context, enum memory_kind kind, uint64_t to, const void *from, size_t length) {
    size_t early = length > MOST_HELD ? length - MOST_HELD : 0;
    if (early) {
        pcie_push(context, kind);
        memmove((void *)to, from, early);
    }
    struct arrival *arrival = malloc(sizeof *arrival + length - early);
    REQUIRE(arrival, "out of memory");
    *arrival = (struct arrival){.time = now_ns(), .to = to + early, .length = length - early};
    memcpy(arrival->bytes, (const uint8_t *)from + early, length - early);
    *(context->first[kind] ? &context->last[kind]->next : &context->first[kind]) = arrival;
    context->last[kind] = arrival;
}
