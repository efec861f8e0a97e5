/* Three CPU ranks, each a thread, form a group and exchange a word around a barrier. */
#define RANKS 3
#include "threads.h"

static int broken_gather(const void *mine, void *all, size_t size, void *argument) {
    (void)mine, (void)all, (void)size, (void)argument;
    return 7;
}

static void use_windows(peal_communicator_t *group, uint32_t rank) {
    peal_win_t *win;
    FAILS(peal_win_alloc(group, rank == 1 ? 0 : 8, &win), PEAL_INVALID_ARGUMENT, "making a window");
    FAILS(peal_win_alloc(group, 8, rank == 2 ? NULL : &win), PEAL_INVALID_ARGUMENT, "`win` is null");
    FAILS(peal_win_register(group, NULL, 8, &win), PEAL_INVALID_ARGUMENT, "making a window");
    ASSERT(win == NULL && peal_win_region(win) == NULL && peal_win_import(win, 0) == NULL);

    uint64_t words[RANKS + RANKS] = {0};
    for (int is_registered = 0; is_registered < 2; is_registered++) {
        const uint64_t bytes = 8 * (RANKS + rank);
        OK(is_registered ? peal_win_register(group, words, bytes, &win) : peal_win_alloc(group, bytes, &win));
        uint64_t *mine = peal_region_pointer(peal_win_region(win));
        ASSERT((mine == words) == is_registered && peal_win_import(win, RANKS) == NULL);
        ASSERT(peal_win_handle(win).rank == rank && peal_win_handle(win).size == RANKS);
        for (uint32_t other = 0; other < RANKS; other++) {
            const peal_import_t *theirs = peal_win_import(win, other);
            ASSERT(peal_import_size(theirs) == 8 * (RANKS + other));
            ((uint64_t *)peal_import_pointer(theirs))[rank] = 20 + rank;
        }
        OK(peal_host_barrier(group, PATIENCE_NS));
        for (size_t other = 0; other < RANKS; other++) ASSERT(mine[other] == 20 + other);
        OK(peal_win_destroy(win));
    }
}

static void *run(void *argument) {
    uint32_t rank = *(uint32_t *)argument;
    peal_context_t *context;
    peal_communicator_t *group;
    peal_connection_t *connection;
    peal_region_t *region;
    peal_import_t *imports[RANKS];
    OK(peal_context_create(NULL, &context));
    FAILS(peal_communicator_create(context, rank, RANKS, NULL, NULL, &group), PEAL_INVALID_ARGUMENT, "all_gather");
    FAILS(peal_communicator_create(context, rank, RANKS, broken_gather, NULL, &group), PEAL_SYSTEM, "returned 7");
    /* One rank's bad argument fails them all. */
    FAILS(peal_communicator_create(rank == 1 ? NULL : context, rank, RANKS, all_gather, argument, &group),
          PEAL_INVALID_ARGUMENT, "`context` is null");
    FAILS(peal_communicator_create(context, rank, RANKS, all_gather, argument, rank == 2 ? NULL : &group),
          PEAL_INVALID_ARGUMENT, "`communicator` is null");
    OK(peal_communicator_create(context, rank, RANKS, all_gather, argument, &group));
    OK(peal_alloc(context, 8 * RANKS, &region));
    FAILS(peal_communicator_import_all(group, rank == 0 ? NULL : region, imports), PEAL_INVALID_ARGUMENT, "`region`");
    FAILS(peal_communicator_import_all(group, region, rank == 1 ? NULL : imports), PEAL_INVALID_ARGUMENT, "`imports`");
    OK(peal_communicator_import_all(group, region, imports));

    for (size_t other = 0; other < RANKS; other++)
        OK(peal_host_put_value(imports[other], 8 * rank, 10 + rank, 8, 1, 0));
    FAILS(peal_communicator_connection(group, RANKS, &connection), PEAL_INVALID_ARGUMENT, "no rank 3");
    OK(peal_communicator_connection(group, (rank + 1) % RANKS, &connection));
    OK(peal_host_flush(connection, 1, PATIENCE_NS));
    OK(peal_connection_destroy(connection));
    OK(peal_host_barrier(group, PATIENCE_NS));
    for (size_t other = 0; other < RANKS; other++) ASSERT(word_at(region, 8 * other) == 10 + other);
    use_windows(group, rank);
    FAILS(peal_stream_wait_signal(region, 0, PEAL_CMP_GE, 1, 0, NULL), PEAL_UNSUPPORTED, "with a GPU");

    for (size_t other = 0; other < RANKS; other++) OK(peal_import_destroy(imports[other]));
    OK(peal_host_barrier(group, PATIENCE_NS));
    OK(peal_region_destroy(region));
    OK(peal_communicator_destroy(group));
    OK(peal_context_destroy(context));
    return NULL;
}
