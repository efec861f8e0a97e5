// A real GPU beside the model. The NIC reaches its memory by the driver's copies, and so, unlike a real NIC, it stalls
// while another thread is blocked in the driver.
//
// Three of the driver's functions are wrapped as the program looks them up. Until it does, all memory is addressable.
#include "model.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

// From cuda.h, which a machine without the toolkit lacks.
enum { NOT_PERMITTED = 800, IO_MEMORY = 4, NON_BLOCKING = 1, MEMORY_TYPE = 2, DEVICE_MEMORY = 2 };
enum { BOUNCE_BYTES = 8 << 20, SLOW_COPY_NS = 1000000000 };

static void *library, *cuda_context, *stream, *bounce;
static _Atomic bool is_initialised;

static void *look_up(void *handle, const char *name) {
    static void *(*_Atomic next)(void *, const char *);
    if (!next) next = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    return next(handle, name);
}

// Calls a function of the driver, given the types of its parameters, and gives its code.
#define TRY(name, types, ...) ((int(*) types)look_up(library, #name))(__VA_ARGS__)
#define CALL(name, types, ...)                                                                                         \
    do {                                                                                                               \
        int code = TRY(name, types, __VA_ARGS__);                                                                      \
        REQUIRE(!code, #name " gave %d", code);                                                                        \
    } while (0)

static int initialise(unsigned flags) {
    int code = TRY(cuInit, (unsigned), flags);
    if (!code) is_initialised = true;
    return code;
}

// The model's registers are ordinary memory, and are mapped as such.
static int register_host(void *address, size_t length, unsigned flags) {
    if (flags & IO_MEMORY) {
        const char *ringer = getenv("PEAL_TEST_DOORBELL");
        if (ringer && !strcmp(ringer, "cpu")) return NOT_PERMITTED;
        // libmlx5 maps them for writing alone.
        REQUIRE(!mprotect(address, length, PROT_READ | PROT_WRITE), "a doorbell is not mapped by whole pages");
    }
    return TRY(cuMemHostRegister_v2, (void *, size_t, unsigned), address, length, flags & ~IO_MEMORY);
}

// What each dma-buf stands for, which only a real kernel could find out from the file.
static struct {
    ino_t inode;
    uint64_t address, length;
} exports[MOST_FDS];

static int export_range(int *fd, uint64_t address, size_t length, int type, uint64_t flags) {
    int code =
        TRY(cuMemGetHandleForAddressRange, (int *, uint64_t, size_t, int, uint64_t), fd, address, length, type, flags);
    if (code) {
        fprintf(stderr, "model NIC: the driver gave %d for a dma-buf of %#zx bytes at %#lx\n", code, length, address);
        return code;
    }
    struct stat status;
    REQUIRE(*fd < MOST_FDS && !fstat(*fd, &status), "cannot keep track of a dma-buf");
    exports[*fd].inode = status.st_ino, exports[*fd].address = address, exports[*fd].length = length;
    return 0;
}

// Other lookups must stay tail calls, since what they find depends on their caller.
EXPORTED void *dlsym(void *handle, const char *name) {
    void *wrapper = !strcmp(name, "cuInit")                          ? (void *)initialise
                    : !strcmp(name, "cuMemHostRegister_v2")          ? (void *)register_host
                    : !strcmp(name, "cuMemGetHandleForAddressRange") ? (void *)export_range
                                                                     : NULL;
    if (!wrapper || handle == RTLD_DEFAULT || handle == RTLD_NEXT || (library && handle != library))
        return look_up(handle, name);
    library = handle;
    return look_up(handle, name) ? wrapper : NULL;
}

bool gpu_is_real(void) { return is_initialised; }

bool gpu_find_dma_buf(int fd, uint64_t range[2]) {
    struct stat status;
    if (fd < 0 || fd >= MOST_FDS || fstat(fd, &status) || exports[fd].inode != status.st_ino) return false;
    range[0] = exports[fd].address, range[1] = exports[fd].length;
    return true;
}

// The first call comes with the first registration, before any kernel can be waiting for the NIC.
static void enter(void) {
    if (!cuda_context) CALL(cuDevicePrimaryCtxRetain, (void **, int), &cuda_context, 0);
    CALL(cuCtxPushCurrent_v2, (void *), cuda_context);
    if (bounce) return;
    CALL(cuStreamCreate, (void **, unsigned), &stream, NON_BLOCKING);
    CALL(cuMemHostAlloc, (void **, size_t, unsigned), &bounce, BOUNCE_BYTES, 0);
}

static void leave(void) { CALL(cuCtxPopCurrent_v2, (void **), &(void *){0}); }

enum memory_kind gpu_classify(uint64_t address) {
    unsigned type = 0;
    enter();
    CALL(cuPointerGetAttributes, (unsigned, int *, void **, uint64_t), 1, &(int){MEMORY_TYPE}, &(void *){&type},
         address);
    leave();
    return type == DEVICE_MEMORY ? GPU_MEMORY : HOST_MEMORY;
}

static void copy(uint64_t to, uint64_t from, size_t length) {
    uint64_t started = now_ns();
    CALL(cuMemcpyAsync, (uint64_t, uint64_t, size_t, void *), to, from, length, stream);
    CALL(cuStreamSynchronize, (void *), stream);
    uint64_t taken = now_ns() - started;
    if (taken > SLOW_COPY_NS)
        fprintf(stderr, "model NIC: a copy of %zu bytes to %#lx from %#lx took %lu ms\n", length, to, from,
                taken / 1000000);
}

// All goes by way of pinned memory: the driver may copy within a GPU by a kernel, for which there may be no room.
void gpu_move(struct spot to, struct spot from, size_t length) {
    enter();
    for (size_t done = 0, part; done < length; done += part) {
        part = length - done < BOUNCE_BYTES ? length - done : BOUNCE_BYTES;
        if (from.kind == GPU_MEMORY)
            copy((uint64_t)bounce, from.address + done, part);
        else
            memcpy(bounce, (void *)(from.address + done), part);
        if (to.kind == GPU_MEMORY)
            copy(to.address + done, (uint64_t)bounce, part);
        else
            memcpy((void *)(to.address + done), bounce, part);
    }
    leave();
}
