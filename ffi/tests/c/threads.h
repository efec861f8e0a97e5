/* Runs `run` on RANKS threads, each with a pointer to its number, which `all_gather` takes too. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>

#include "support.h"

static pthread_barrier_t step;
static const void *parts[RANKS];

static int all_gather(const void *mine, void *all, size_t size, void *rank) {
    parts[*(uint32_t *)rank] = mine;
    pthread_barrier_wait(&step);
    for (size_t other = 0; other < RANKS; other++) memcpy((char *)all + other * size, parts[other], size);
    pthread_barrier_wait(&step);
    return 0;
}

static void *run(void *rank);

int main(void) {
    pthread_t threads[RANKS];
    uint32_t ranks[RANKS];
    pthread_barrier_init(&step, NULL, RANKS);
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        ranks[rank] = rank;
        ASSERT(pthread_create(&threads[rank], NULL, run, &ranks[rank]) == 0);
    }
    for (size_t rank = 0; rank < RANKS; rank++) pthread_join(threads[rank], NULL);
    puts("passed");
    return 0;
}
