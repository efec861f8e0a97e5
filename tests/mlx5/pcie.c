// The ways from a NIC to memory. Each keeps its order, but for writes with relaxed ordering. A write takes its time
// there unless something pushes it.
#include "model.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

// Only the end of a longer write is held back.
enum { MOST_HELD = 64 << 10 };

struct arrival {
    struct arrival *next;
    uint64_t made, delay, to;
    size_t length;
    enum memory_kind kind;
    bool is_relaxed;
    _Alignas(8) uint8_t bytes[];
};

uint64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

// An aligned word is loaded and stored once and whole, which memmove does not promise.
void pcie_move(struct spot to, struct spot from, size_t length) {
    bool is_aligned = (to.address | from.address) % length == 0;
    void *there = (void *)to.address, *here = (void *)from.address;
    if (gpu_is_real() && (to.kind == GPU_MEMORY || from.kind == GPU_MEMORY))
        gpu_move(to, from, length);
    else if (length == 8 && is_aligned)
        __atomic_store_n((uint64_t *)there, __atomic_load_n((uint64_t *)here, __ATOMIC_ACQUIRE), __ATOMIC_RELEASE);
    else if (length == 4 && is_aligned)
        __atomic_store_n((uint32_t *)there, __atomic_load_n((uint32_t *)here, __ATOMIC_ACQUIRE), __ATOMIC_RELEASE);
    else
        memmove(there, here, length);
}

void pcie_place(struct context *context, enum memory_kind kind, bool all) {
    uint64_t now = context->first[kind] && !all ? now_ns() : 0;
    for (struct arrival *first; (first = context->first[kind]) && (all || now - first->made >= first->delay);) {
        pcie_move((struct spot){kind, first->to}, in_host(first->bytes), first->length);
        context->first[kind] = first->next;
        free(first);
    }
}

void pcie_hold(struct arrival **list, struct range range, struct spot from, size_t length) {
    struct spot to = range.start;
    size_t early = length > MOST_HELD ? length - MOST_HELD : 0;
    if (early) {
        pcie_push(range.context, to.kind);
        pcie_move(to, from, early);
    }
    struct arrival *arrival = malloc(sizeof *arrival + length - early);
    REQUIRE(arrival, "out of memory");
    // Delays differ, so that either way can overtake the other.
    static unsigned seed;
    uint64_t delay = model_options.placement_ns / 4 * (1 + rand_r(&seed) % 4);
    *arrival = (struct arrival){*list, now_ns(), delay, to.address + early, length - early, to.kind, range.is_relaxed};
    pcie_move(in_host(arrival->bytes), past(from, early), length - early);
    *list = arrival;
}

void pcie_release(struct context *context, struct arrival **list, bool all) {
    if (!*list || (!all && now_ns() - (*list)->made < (*list)->delay)) return;
    for (struct arrival *arrival; (arrival = *list);) {
        struct arrival **first = &context->first[arrival->kind], **last = &context->last[arrival->kind];
        *list = arrival->next;
        arrival->made = now_ns();
        // A write that passes others is due when they are. Otherwise a stream of such writes would stall them for ever.
        if (arrival->is_relaxed && *first) arrival->made = (*first)->made, arrival->delay = (*first)->delay;
        model_options.relaxed_writes += arrival->is_relaxed;
        arrival->next = arrival->is_relaxed ? *first : NULL;
        *(*first && !arrival->is_relaxed ? &(*last)->next : first) = arrival;
        if (!arrival->next) *last = arrival;
    }
}

void pcie_write(struct range range, struct spot from, size_t length) {
    struct arrival *one = NULL;
    pcie_hold(&one, range, from, length);
    pcie_release(range.context, &one, true);
}
