/* Checks, and two CPU ranks of which one has imported the other's region. */
#include <peal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PATIENCE_NS UINT64_C(60000000000)
#define REGION_BYTES 65536

#define ASSERT(condition)                                                                                              \
    do {                                                                                                               \
        if (!(condition)) {                                                                                            \
            fprintf(stderr, "%s:%d: not so: %s\nlast error: %s\n", __FILE__, __LINE__, #condition, peal_last_error()); \
            exit(1);                                                                                                   \
        }                                                                                                              \
    } while (0)
#define OK(call) ASSERT((call) == PEAL_OK)
#define FAILS(call, status, words) ASSERT((call) == (status) && strstr(peal_last_error(), words))

typedef struct {
    unsigned char *data;
    size_t size;
} bytes_t;

static inline bytes_t address_of(const peal_context_t *context) {
    bytes_t address;
    OK(peal_context_address(context, NULL, 0, &address.size));
    address.data = malloc(address.size);
    OK(peal_context_address(context, address.data, address.size, &address.size));
    return address;
}

static inline bytes_t key_of(const peal_region_t *region) {
    bytes_t key;
    OK(peal_region_key(region, NULL, 0, &key.size));
    key.data = malloc(key.size);
    OK(peal_region_key(region, key.data, key.size, &key.size));
    return key;
}

static inline peal_import_t *import_of(const peal_connection_t *connection, const peal_region_t *region) {
    bytes_t key = key_of(region);
    peal_import_t *imported;
    OK(peal_import(connection, key.data, key.size, &imported));
    free(key.data);
    return imported;
}

typedef struct {
    peal_context_t *origin, *target;
    peal_connection_t *connection;
    peal_region_t *ours, *theirs;
    peal_import_t *imported;
} pair_t;

static inline pair_t pair_over(peal_path_t path) {
    pair_t pair;
    peal_config_t *config;
    OK(peal_config_create(&config));
    OK(peal_config_set(config, "peers", "2"));
    OK(peal_config_set(config, "channels", "4"));
    OK(peal_config_set(config, "connect_timeout", "60 s"));
    OK(peal_config_set(config, "mapped", path == PEAL_PATH_MAPPED ? "yes" : "no"));
    OK(peal_config_set(config, "loopback", path == PEAL_PATH_TCP ? "no" : "yes"));
    OK(peal_config_set(config, "mlx5", "no"));
    OK(peal_context_create(config, &pair.origin));
    OK(peal_context_create(config, &pair.target));
    OK(peal_config_destroy(config));

    bytes_t address = address_of(pair.target);
    OK(peal_connect(pair.origin, address.data, address.size, &pair.connection));
    free(address.data);
    OK(peal_alloc(pair.origin, REGION_BYTES, &pair.ours));
    OK(peal_alloc(pair.target, REGION_BYTES, &pair.theirs));
    pair.imported = import_of(pair.connection, pair.theirs);

    peal_path_t taken;
    OK(peal_import_path(pair.imported, &taken));
    ASSERT(taken == path);
    return pair;
}

static inline void pair_destroy(pair_t pair) {
    OK(peal_import_destroy(pair.imported));
    OK(peal_connection_destroy(pair.connection));
    OK(peal_region_destroy(pair.ours));
    OK(peal_region_destroy(pair.theirs));
    OK(peal_context_destroy(pair.origin));
    OK(peal_context_destroy(pair.target));
}

/* A word of a CPU rank's region, read without peal. */
static inline uint64_t word_at(const peal_region_t *region, size_t offset) {
    uint64_t word;
    memcpy(&word, (char *)peal_region_pointer(region) + offset, sizeof word);
    return word;
}
