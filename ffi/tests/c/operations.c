/* Each host operation, on each path. No two arguments are equal, so that a swap shows. */
#include "support.h"

#include <threads.h>

static void transfers(pair_t pair) {
    const char *ours = peal_region_pointer(pair.ours), *theirs = peal_region_pointer(pair.theirs);
    OK(peal_region_write(pair.ours, 100, "a peal of bells", 15));
    OK(peal_host_put(pair.imported, 301, pair.ours, 102, 4, 1, PEAL_DEFER));
    OK(peal_host_put_value(pair.imported, 305, 0x7e7e21676e69, 3, 1, PEAL_ONLY_SETS));
    OK(peal_host_flush(pair.connection, 1, PATIENCE_NS));
    ASSERT(memcmp(theirs + 300, "\0pealing\0", 9) == 0);

    OK(peal_host_get(pair.ours, 501, pair.imported, 302, 6, 2, 0));
    OK(peal_host_flush(pair.connection, PEAL_ALL_CHANNELS, PEAL_FOREVER));
    ASSERT(memcmp(ours + 500, "\0ealing\0", 8) == 0);

    uint64_t seen = 0;
    char arrived[7];
    OK(peal_host_put_signal(pair.imported, 701, pair.ours, 110, 5, pair.imported, 16, PEAL_SIGNAL_OP_SET, 9, 3, 0));
    OK(peal_host_wait_signal(pair.theirs, 16, PEAL_CMP_GT, 8, PATIENCE_NS, &seen));
    OK(peal_region_read(pair.theirs, 700, arrived, sizeof arrived));
    ASSERT(seen == 9 && memcmp(arrived, "\0bells\0", 7) == 0);
}

static void atomics(pair_t pair) {
    uint64_t value = 0;
    OK(peal_host_signal_set(pair.imported, 24, 40, 1, 0));
    OK(peal_host_flush(pair.connection, 1, PATIENCE_NS));
    OK(peal_host_signal_add(pair.imported, 24, 2, 1, 0));
    OK(peal_host_wait_signal(pair.theirs, 24, PEAL_CMP_EQ, 42, PATIENCE_NS, NULL));
    OK(peal_host_fetch_add(pair.imported, 24, 8, 1, &value));
    ASSERT(value == 42);
    OK(peal_host_compare_swap(pair.imported, 24, 49, 60, 1, NULL));
    OK(peal_host_compare_swap(pair.imported, 24, 50, 70, 1, &value));
    ASSERT(value == 50 && word_at(pair.theirs, 24) == 70);
    OK(peal_host_signal_read(pair.theirs, 24, &value));
    ASSERT(value == 70);
    OK(peal_host_signal_reset(pair.theirs, 24));
    ASSERT(word_at(pair.theirs, 24) == 0);
}

static void registered_memory(pair_t pair) {
    uint64_t *words = calloc(4, sizeof *words);
    peal_region_t *region;
    OK(peal_register(pair.target, words + 1, 16, &region));
    ASSERT(peal_region_pointer(region) == words + 1 && peal_region_size(region) == 16);
    peal_memory_kind_t kind;
    OK(peal_region_kind(region, &kind));
    ASSERT(kind == PEAL_MEMORY_KIND_HOST && !peal_region_backing(region) && !peal_region_why_no_gdrcopy(region));
    ASSERT(strcmp(peal_region_backing(pair.ours), "shared host memory") == 0);
    peal_import_t *imported = import_of(pair.connection, region);
    ASSERT(peal_import_size(imported) == 16);
    OK(peal_host_put_value(imported, 8, 77, 8, 0, 0));
    OK(peal_host_flush(pair.connection, 0, PATIENCE_NS));
    ASSERT(words[1] == 0 && words[2] == 77 && words[3] == 0);

    ASSERT(peal_deregister(region) == PEAL_BUSY);
    OK(peal_import_destroy(imported));
    for (int tries = 0; tries < 60000; tries++) {
        if (peal_deregister(region) != PEAL_BUSY) break;
        thrd_sleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    }
    OK(peal_deregister(region));
    OK(peal_region_destroy(region));
    free(words);
}

static void reports(pair_t pair, peal_path_t path, const char *name) {
    peal_path_t queued;
    int32_t gpu;
    uint32_t channel;
    ASSERT(strcmp(peal_path_string(path), name) == 0);
    ASSERT((peal_import_why_not_mapped(pair.imported) == NULL) == (path == PEAL_PATH_MAPPED));
    OK(peal_connection_path(pair.connection, &queued));
    ASSERT(queued == (path == PEAL_PATH_TCP ? PEAL_PATH_TCP : PEAL_PATH_LOOPBACK));
    ASSERT(strcmp(peal_connection_why_not(pair.connection, PEAL_PATH_MLX5), "mlx5 is turned off here") == 0);
    ASSERT((peal_connection_why_not(pair.connection, PEAL_PATH_LOOPBACK) != NULL) == (queued == PEAL_PATH_TCP));
    ASSERT(!peal_connection_why_not(pair.connection, 200) && !peal_connection_why_not(NULL, PEAL_PATH_MLX5));
    OK(peal_context_gpu_ordinal(pair.origin, &gpu));
    OK(peal_connection_check(pair.connection, &channel));
    ASSERT(gpu == -1 && channel == PEAL_ALL_CHANNELS);
    ASSERT(peal_region_handle(pair.ours).descriptor && peal_import_handle(pair.imported).descriptor);
    ASSERT(peal_connection_handle(pair.connection).descriptor);
}

static void over(peal_path_t path, const char *name) {
    pair_t pair = pair_over(path);
    transfers(pair);
    atomics(pair);
    registered_memory(pair);
    reports(pair, path, name);
    pair_destroy(pair);
}

static void objects_end_in_any_order(void) {
    pair_t pair = pair_over(PEAL_PATH_MAPPED);
    peal_region_t *host;
    OK(peal_alloc_host(pair.origin, 8, &host));
    OK(peal_context_destroy(pair.target));
    OK(peal_context_destroy(pair.origin));
    OK(peal_region_destroy(pair.theirs));
    OK(peal_connection_destroy(pair.connection));
    ASSERT(peal_host_put(pair.imported, 0, pair.ours, 0, 8, 0, 0) == PEAL_STALE_HANDLE);
    OK(peal_import_destroy(pair.imported));
    OK(peal_region_destroy(pair.ours));
    ASSERT(word_at(host, 0) == 0);
    OK(peal_region_destroy(host));
}

int main(void) {
    unsigned major, minor, patch;
    ASSERT(sscanf(peal_version(), "%u.%u.%u", &major, &minor, &patch) == 3);
    over(PEAL_PATH_MAPPED, "mapped");
    over(PEAL_PATH_LOOPBACK, "loopback");
    over(PEAL_PATH_TCP, "tcp");
    objects_end_in_any_order();
    puts("passed");
}
