/* A stand-in for GDRCopy, for tests. Device addresses are host addresses.
 * MAJOR, MINOR and DMA_BUF say what it pretends to be; OMIT_<symbol> leaves a symbol out. */
#include <errno.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A mapping lies this far above its memory, where nothing can be read, so only the copy calls can use it. */
#define BIAS (1ul << 62)
#define PAGE (DMA_BUF ? (unsigned long)sysconf(_SC_PAGESIZE) : 65536ul)

typedef struct {
    unsigned long address, size;
    int mapped;
} pin_t;
typedef struct {
    pin_t *pin;
} handle_t;
typedef struct {
    uint64_t va, size;
    uint32_t page;
    uint64_t cycles;
    uint32_t rate, flags;
} info_v1_t;
typedef struct {
    info_v1_t v1;
    int type;
} info_v2_t;

static char calls[1 << 16], failing[64];
static int failing_code, failing_times;
static atomic_int inside, live, copies, skew;
static const char *_Atomic misuse;

char *stand_in_calls(void) { return calls; }
const char *stand_in_misuse(void) { return misuse; }
int stand_in_live(void) { return live; }
int stand_in_copies(void) { return copies; }
void stand_in_skew(int bytes) { skew = bytes; }
void stand_in_fail(const char *call, int code, int times) {
    snprintf(failing, sizeof failing, "%s", call);
    failing_code = code;
    failing_times = times;
}

static int refuse(const char *why) {
    misuse = why;
    return EINVAL;
}

/* Records a call that must be serialised, and returns its injected error. */
static int enter(const char *call, const char *arguments) {
    if (inside++) refuse("two calls at once");
    sched_yield();
    size_t used = strlen(calls);
    snprintf(calls + used, sizeof calls - used, "%s%s\n", call, arguments);
    int code = failing_times > 0 && !strcmp(call, failing) ? (failing_times--, failing_code) : 0;
    inside--;
    return code;
}

static int pin(unsigned long address, size_t size, uint32_t flags, handle_t *out) {
    char arguments[64];
    snprintf(arguments, sizeof arguments, " %#lx %zu %u", address, size, flags);
    int code = enter("pin", arguments);
    if (code) return code;
    out->pin = malloc(sizeof(pin_t));
    *out->pin = (pin_t){address, size, 0};
    live++;
    return 0;
}

static int info(const char *call, handle_t h, info_v1_t *out) {
    *out = (info_v1_t){.va = h.pin->address + skew, .size = h.pin->size, .page = PAGE, .flags = h.pin->mapped};
    return enter(call, "");
}

/* The memory behind part of a mapping, or null. */
static void *behind(handle_t h, const void *mapped, size_t size) {
    unsigned long address = (unsigned long)mapped - BIAS, offset = address - h.pin->address;
    copies++;
    return h.pin->mapped && offset <= h.pin->size && size <= h.pin->size - offset ? (void *)address : NULL;
}

void *gdr_open(void) {
    if (enter("open", "")) return NULL;
    live++;
    return &live;
}

int gdr_close(void *g) {
    live--;
    return enter("close", "");
}

int gdr_pin_buffer(void *g, unsigned long address, size_t size, uint64_t token, uint32_t space, handle_t *out) {
    return token || space ? refuse("a token or address space") : pin(address, size, 0, out);
}

int gdr_unpin_buffer(void *g, handle_t h) {
    if (h.pin->mapped) refuse("unpinned before unmapping");
    free(h.pin);
    live--;
    return enter("unpin", "");
}

#ifndef OMIT_gdr_map
int gdr_map(void *g, handle_t h, void **out, size_t size) {
    if (h.pin->address % PAGE || size != h.pin->size || h.pin->mapped) return refuse("a bad map");
    int code = enter("map", "");
    if (code) return code;
    h.pin->mapped = 1;
    *out = (void *)(h.pin->address + BIAS);
    return 0;
}
#endif

int gdr_unmap(void *g, handle_t h, void *mapping, size_t size) {
    if (!h.pin->mapped || (unsigned long)mapping != h.pin->address + BIAS || size != h.pin->size)
        return refuse("a bad unmap");
    h.pin->mapped = 0;
    return enter("unmap", "");
}

int gdr_copy_to_mapping(handle_t h, void *mapped, const void *host, size_t size) {
    void *memory = behind(h, mapped, size);
    return memory ? (memmove(memory, host, size), 0) : refuse("a write outside the mapping");
}

int gdr_copy_from_mapping(handle_t h, void *host, const void *mapped, size_t size) {
    void *memory = behind(h, mapped, size);
    return memory ? (memmove(host, memory, size), 0) : refuse("a read outside the mapping");
}

int gdr_driver_get_version(void *g, int *major, int *minor) {
    *major = MAJOR, *minor = MINOR;
    return DMA_BUF ? refuse("gdr_driver_get_version on the dma-buf back end") : 0;
}

#ifndef OMIT_gdr_runtime_get_version
void gdr_runtime_get_version(int *major, int *minor) { *major = MAJOR, *minor = MINOR; }
#endif

#ifndef OMIT_gdr_pin_buffer_v2
int gdr_pin_buffer_v2(void *g, unsigned long address, size_t size, uint32_t flags, handle_t *out) {
    return pin(address, size, flags, out);
}
#endif

#ifndef OMIT_gdr_get_info
int gdr_get_info(void *g, handle_t h, info_v1_t *out) {
    return DMA_BUF ? refuse("gdr_get_info on the dma-buf back end") : info("info_v1", h, out);
}
#endif

#ifndef OMIT_gdr_get_info_v2
int gdr_get_info_v2(void *g, handle_t h, info_v2_t *out) {
    out->type = h.pin->mapped;
    return info("info", h, &out->v1);
}
#endif

#ifndef OMIT_gdr_get_attribute
int gdr_get_attribute(void *g, int attribute, int *out) {
    *out = DMA_BUF;
    if (attribute != 3 || MAJOR * 100 + MINOR < 206) return EINVAL;
    return enter("attribute", "");
}
#endif
