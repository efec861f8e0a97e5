/* Bad input gives a status and a message, writes nothing, and leaves the objects usable. */
#include "support.h"

#include <pthread.h>

#define NULL_IS_REFUSED(call, argument) FAILS(call, PEAL_INVALID_ARGUMENT, "`" argument "` is null")

static void null_objects(pair_t pair) {
    peal_region_t *region = pair.ours;
    peal_connection_t *connection = pair.connection;
    peal_import_t *imported = pair.imported;
    peal_path_t path;
    size_t size;
    uint64_t word = 0;
    int32_t gpu;
    void *pointer;

    NULL_IS_REFUSED(peal_alloc(NULL, 8, &region), "context");
    NULL_IS_REFUSED(peal_connect(NULL, "x", 1, &connection), "context");
    NULL_IS_REFUSED(peal_import(NULL, "x", 1, &imported), "connection");
    ASSERT(!region && !connection && !imported);
    NULL_IS_REFUSED(peal_alloc_host(NULL, 8, &region), "context");
    NULL_IS_REFUSED(peal_register(NULL, &word, 8, &region), "context");
    NULL_IS_REFUSED(peal_config_set(NULL, "peers", "2"), "config");
    NULL_IS_REFUSED(peal_config_get(NULL, "peers", NULL, 0, &size), "config");
    NULL_IS_REFUSED(peal_context_gpu_ordinal(NULL, &gpu), "context");
    NULL_IS_REFUSED(peal_context_address(NULL, NULL, 0, &size), "context");
    NULL_IS_REFUSED(peal_context_abort_waits(NULL), "context");
    NULL_IS_REFUSED(peal_context_resume_waits(NULL), "context");
    NULL_IS_REFUSED(peal_deregister(NULL), "region");
    NULL_IS_REFUSED(peal_region_key(NULL, NULL, 0, &size), "region");
    NULL_IS_REFUSED(peal_region_write(NULL, 0, &word, 8), "region");
    NULL_IS_REFUSED(peal_region_read(NULL, 0, &word, 8), "region");
    NULL_IS_REFUSED(peal_connection_path(NULL, &path), "connection");
    NULL_IS_REFUSED(peal_connection_check(NULL, NULL), "connection");
    NULL_IS_REFUSED(peal_import_path(NULL, &path), "imported");
    NULL_IS_REFUSED(peal_host_put(NULL, 0, pair.ours, 0, 8, 0, 0), "dst");
    NULL_IS_REFUSED(peal_host_put(pair.imported, 0, NULL, 0, 8, 0, 0), "src");
    NULL_IS_REFUSED(peal_host_get(NULL, 0, pair.imported, 0, 8, 0, 0), "dst");
    NULL_IS_REFUSED(peal_host_get(pair.ours, 0, NULL, 0, 8, 0, 0), "src");
    NULL_IS_REFUSED(peal_host_put_signal(pair.imported, 0, pair.ours, 0, 8, NULL, 8, 0, 1, 0, 0), "signal");
    NULL_IS_REFUSED(peal_host_put_value(NULL, 0, 1, 8, 0, 0), "dst");
    NULL_IS_REFUSED(peal_host_signal_add(NULL, 0, 1, 0, 0), "dst");
    NULL_IS_REFUSED(peal_host_signal_set(NULL, 0, 1, 0, 0), "dst");
    NULL_IS_REFUSED(peal_host_fetch_add(NULL, 0, 1, 0, NULL), "dst");
    NULL_IS_REFUSED(peal_host_compare_swap(NULL, 0, 0, 1, 0, NULL), "dst");
    NULL_IS_REFUSED(peal_host_flush(NULL, 0, 0), "connection");
    NULL_IS_REFUSED(peal_host_wait_signal(NULL, 0, PEAL_CMP_EQ, 0, 0, NULL), "signal");
    NULL_IS_REFUSED(peal_host_signal_read(NULL, 0, &word), "signal");
    NULL_IS_REFUSED(peal_host_signal_reset(NULL, 0), "signal");
    NULL_IS_REFUSED(peal_fault_pause(NULL), "connection");
    NULL_IS_REFUSED(peal_pool_alloc(NULL, 8, NULL, &pointer), "pool");
    NULL_IS_REFUSED(peal_pool_free(NULL, NULL, NULL), "pool");
    NULL_IS_REFUSED(peal_pool_grant(NULL, 0), "pool");
    NULL_IS_REFUSED(peal_pool_revoke(NULL, 0), "pool");
    NULL_IS_REFUSED(peal_pool_set_release_threshold(NULL, 0), "pool");

    ASSERT(!peal_region_handle(NULL).descriptor && !peal_region_pointer(NULL) && !peal_region_size(NULL));
    ASSERT(!peal_import_handle(NULL).descriptor && !peal_import_why_not_mapped(NULL) && !peal_import_size(NULL));
    ASSERT(!peal_connection_handle(NULL).descriptor && !peal_region_backing(NULL) && !peal_region_why_no_gdrcopy(NULL));
    ASSERT(!peal_pool_cuda_pool(NULL) && !peal_pool_sharing(NULL) && !peal_pool_why_fallback(NULL));
    pair_destroy((pair_t){0});
    OK(peal_config_destroy(NULL));
    OK(peal_pool_destroy(NULL));
}

static void null_buffers_and_outputs(pair_t pair) {
    peal_connection_t *connection;
    peal_import_t *imported;
    peal_region_t *region;
    size_t size;
    NULL_IS_REFUSED(peal_config_create(NULL), "config");
    NULL_IS_REFUSED(peal_context_create(NULL, NULL), "context");
    NULL_IS_REFUSED(peal_alloc(pair.origin, 8, NULL), "region");
    NULL_IS_REFUSED(peal_pool_create(0, PEAL_SHARING_NONE, PEAL_MODE_TRY, NULL), "pool");
    NULL_IS_REFUSED(peal_connect(pair.origin, NULL, 8, &connection), "address");
    NULL_IS_REFUSED(peal_import(pair.connection, NULL, 8, &imported), "key");
    NULL_IS_REFUSED(peal_context_gpu_ordinal(pair.origin, NULL), "ordinal");
    NULL_IS_REFUSED(peal_context_address(pair.origin, NULL, 0, NULL), "size");
    NULL_IS_REFUSED(peal_region_key(pair.ours, NULL, 4096, &size), "buffer");
    NULL_IS_REFUSED(peal_region_write(pair.ours, 0, NULL, 8), "src");
    NULL_IS_REFUSED(peal_region_read(pair.ours, 0, NULL, 8), "dst");
    NULL_IS_REFUSED(peal_region_kind(pair.ours, NULL), "kind");
    NULL_IS_REFUSED(peal_import_path(pair.imported, NULL), "path");
    NULL_IS_REFUSED(peal_connection_path(pair.connection, NULL), "path");
    NULL_IS_REFUSED(peal_host_signal_read(pair.ours, 0, NULL), "value");
    FAILS(peal_register(pair.origin, NULL, 8, &region), PEAL_INVALID_ARGUMENT, "null");
    FAILS(peal_region_read(pair.ours, 0, &size, SIZE_MAX), PEAL_INVALID_ARGUMENT, "cannot hold");
    OK(peal_region_write(pair.ours, 0, NULL, 0));
}

static void wrong_numbers(pair_t pair) {
    peal_pool_t *pool;
    peal_import_t *to = pair.imported;
    FAILS(peal_host_put_value(to, 0, 1, 9, 0, 0), PEAL_INVALID_ARGUMENT, "1 to 8 bytes, not 9");

    FAILS(peal_host_put(to, 0, pair.ours, 0, 8, 0, 24), PEAL_INVALID_ARGUMENT, "`flags` cannot be 24");
    FAILS(peal_host_put_signal(to, 0, pair.ours, 0, 8, to, 8, 2, 1, 0, 0), PEAL_INVALID_ARGUMENT, "`op` cannot be 2");
    FAILS(peal_host_wait_signal(pair.ours, 0, 6, 0, 0, NULL), PEAL_INVALID_ARGUMENT, "`compare` cannot be 6");
    FAILS(peal_pool_create(0, 3, PEAL_MODE_TRY, &pool), PEAL_INVALID_ARGUMENT, "`sharing` cannot be 3");
    FAILS(peal_pool_create(0, PEAL_SHARING_FD, 3, &pool), PEAL_INVALID_ARGUMENT, "`mode` cannot be 3");
    FAILS(peal_set_log(6, NULL, NULL), PEAL_INVALID_ARGUMENT, "`level` cannot be 6");
    ASSERT(strcmp(peal_status_string(PEAL_TIMED_OUT), "timed out") == 0);
    ASSERT(strcmp(peal_status_string(1000), "unknown status") == 0);
    ASSERT(strcmp(peal_path_string(200), "unknown path") == 0);

    ASSERT(peal_host_put(to, REGION_BYTES - 7, pair.ours, 0, 8, 0, 0) == PEAL_OUT_OF_RANGE);
    ASSERT(peal_host_put(to, 8, pair.ours, 8, UINT64_MAX, 0, 0) == PEAL_OUT_OF_RANGE);
    ASSERT(peal_region_write(pair.theirs, REGION_BYTES - 1, "xx", 2) == PEAL_OUT_OF_RANGE);
    ASSERT(peal_host_put(to, 0, pair.ours, 0, 8, 4, 0) == PEAL_BAD_CHANNEL);
    ASSERT(peal_host_put(to, 0, pair.theirs, 0, 8, 0, 0) == PEAL_INVALID_ARGUMENT);
    ASSERT(peal_host_put_value(to, 0, 1, 9, 0, 0) == PEAL_INVALID_ARGUMENT);
    ASSERT(peal_host_signal_add(to, 4, 1, 0, 0) == PEAL_MISALIGNED);
}

static void damaged_bytes(pair_t pair) {
    peal_connection_t *connection;
    peal_import_t *imported;
    bytes_t address = address_of(pair.target), key = key_of(pair.theirs);
    ASSERT(peal_connect(pair.origin, address.data, address.size - 1, &connection) == PEAL_BAD_ADDRESS);
    ASSERT(peal_connect(pair.origin, NULL, 0, &connection) == PEAL_BAD_ADDRESS);
    char text[1024], pasted[1100];
    size_t text_size;
    OK(peal_context_address_text(pair.target, text, sizeof text, &text_size));
    ASSERT(text_size == strlen(text) + 1 && strncmp(text, "peal:", 5) == 0);
    FAILS(peal_connect(pair.origin, text, text_size - 9, &connection), PEAL_BAD_ADDRESS, "truncated");
    snprintf(pasted, sizeof pasted, " \"%.80s\r\n  %s\"\r\n", text, text + 80);
    OK(peal_connect(pair.origin, pasted, strlen(pasted) + 1, &connection));
    OK(peal_connection_destroy(connection));
    ASSERT(peal_import(pair.connection, key.data, key.size - 1, &imported) == PEAL_BAD_KEY);
    ASSERT(peal_import(pair.connection, address.data, address.size, &imported) == PEAL_BAD_KEY);
    key.data[key.size / 2] ^= 1;
    ASSERT(peal_import(pair.connection, key.data, key.size, &imported) == PEAL_BAD_KEY);
    free(address.data);
    free(key.data);
}

static void settings(void) {
    peal_config_t *config;
    char text[8] = "unused";
    size_t size;
    OK(peal_config_create(&config));
    OK(peal_config_set(config, "PEAL_STAGING", "2048k"));
    FAILS(peal_config_set(config, "staging", "lots"), PEAL_BAD_SETTING, "PEAL_STAGING cannot be \"lots\"");
    FAILS(peal_config_set(config, "stageing", "1M"), PEAL_BAD_SETTING, "the nearest is PEAL_STAGING");
    FAILS(peal_config_set(config, "staging", "\xff"), PEAL_INVALID_ARGUMENT, "UTF-8");
    NULL_IS_REFUSED(peal_config_set(config, NULL, "1M"), "name");
    NULL_IS_REFUSED(peal_config_set(config, "staging", NULL), "value");
    FAILS(peal_config_get(config, "staging", text, 5, &size), PEAL_OUT_OF_RANGE, "holds 5 bytes");
    ASSERT(size == 6 && strcmp(text, "unused") == 0);
    OK(peal_config_get(config, "staging", text, size, &size));
    ASSERT(strcmp(text, "2 MiB") == 0);
    OK(peal_config_destroy(config));
}

static void *fail_in_another_thread(void *unused) {
    ASSERT(strcmp(peal_last_error(), "") == 0);
    NULL_IS_REFUSED(peal_deregister(NULL), "region");
    return unused;
}

static void each_thread_has_its_own_message(void) {
    pthread_t thread;
    NULL_IS_REFUSED(peal_config_create(NULL), "config");
    ASSERT(pthread_create(&thread, NULL, fail_in_another_thread, NULL) == 0 && pthread_join(thread, NULL) == 0);
    OK(peal_config_destroy(NULL));
    ASSERT(strstr(peal_last_error(), "`config`"));
}

static void over(peal_path_t path) {
    pair_t pair = pair_over(path);
    memset(peal_region_pointer(pair.ours), 0xff, REGION_BYTES);
    null_objects(pair);
    null_buffers_and_outputs(pair);
    wrong_numbers(pair);
    damaged_bytes(pair);

    OK(peal_host_put(pair.imported, 64, pair.ours, 0, 8, 0, 0));
    OK(peal_host_flush(pair.connection, PEAL_ALL_CHANNELS, PATIENCE_NS));
    for (size_t at = 0; at < REGION_BYTES; at += 8) ASSERT(word_at(pair.theirs, at) == (at == 64 ? UINT64_MAX : 0));
    pair_destroy(pair);
}

int main(void) {
    over(PEAL_PATH_MAPPED);
    over(PEAL_PATH_LOOPBACK);
    settings();
    each_thread_has_its_own_message();
    puts("passed");
}
