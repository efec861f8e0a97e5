/* A group of one rank, which sends to itself. */
#include <peal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORDS 64
#define MINUTE_NS 60000000000ull

#define EXPECT(condition)                                                                                              \
    do {                                                                                                               \
        if (!(condition)) {                                                                                            \
            fprintf(stderr, "%s:%d: not so: %s (%s)\n", __FILE__, __LINE__, #condition, peal_last_error());            \
            exit(1);                                                                                                   \
        }                                                                                                              \
    } while (0)
#define DO(call) EXPECT((call) == PEAL_OK)

typedef struct {
    peal_context_t *context;
    peal_communicator_t *communicator;
    peal_connection_t *connection;
    /* Word n of the source is 100 + n. The others start as zeros. */
    peal_region_t *source, *target, *signals;
    peal_import_t *to_target, *to_signals;
} alone_t;

static int gather_from_one(const void *mine, void *all, size_t size, void *argument) {
    memcpy(all, mine, size);
    return argument != NULL;
}

static alone_t alone_begin(const char *device, peal_path_t path) {
    alone_t rank;
    peal_config_t *config;
    peal_all_gather_t all_gather = gather_from_one;
    DO(peal_config_create(&config));
    DO(peal_config_set(config, "device", device));
    DO(peal_config_set(config, "mapped", path == PEAL_PATH_MAPPED ? "yes" : "no"));
    DO(peal_config_set(config, "mlx5", "no"));
    DO(peal_config_set(config, "verbs", "no"));
    DO(peal_context_create(config, &rank.context));
    DO(peal_config_destroy(config));
    DO(peal_communicator_create(rank.context, 0, 1, all_gather, NULL, &rank.communicator));
    DO(peal_communicator_connection(rank.communicator, 0, &rank.connection));

    uint64_t words[WORDS];
    for (int n = 0; n < WORDS; n++) words[n] = 100 + n;
    DO(peal_alloc(rank.context, sizeof words, &rank.source));
    DO(peal_alloc(rank.context, sizeof words, &rank.target));
    DO(peal_alloc(rank.context, sizeof words, &rank.signals));
    DO(peal_region_write(rank.source, 0, words, sizeof words));
    DO(peal_communicator_import_all(rank.communicator, rank.target, &rank.to_target));
    DO(peal_communicator_import_all(rank.communicator, rank.signals, &rank.to_signals));
    peal_path_t taken;
    DO(peal_import_path(rank.to_target, &taken));
    EXPECT(taken == path);
    return rank;
}

static uint64_t word_of(const peal_region_t *region, uint64_t n) {
    uint64_t word;
    DO(peal_region_read(region, 8 * n, &word, sizeof word));
    return word;
}

static void alone_end(alone_t rank) {
    DO(peal_host_barrier(rank.communicator, MINUTE_NS));
    DO(peal_import_destroy(rank.to_target));
    DO(peal_import_destroy(rank.to_signals));
    DO(peal_connection_destroy(rank.connection));
    DO(peal_communicator_destroy(rank.communicator));
    DO(peal_region_destroy(rank.source));
    DO(peal_region_destroy(rank.target));
    DO(peal_region_destroy(rank.signals));
    DO(peal_context_destroy(rank.context));
}
