/* In code built with --default-stream per-thread, a null stream is the thread's own. It needs a GPU. */
#define CUDA_API_PER_THREAD_DEFAULT_STREAM 1
#include <pthread.h>

#include "support.h"

static pair_t pair;

static void add_to(uint64_t offset) {
    OK(peal_stream_put_signal(pair.imported, 0, pair.ours, 0, 0, pair.imported, offset, PEAL_SIGNAL_OP_ADD, 1, 0,
                              NULL));
}

static void *release_the_wait(void *unused) {
    add_to(0);
    OK(peal_host_wait_signal(pair.theirs, 8, PEAL_CMP_EQ, 1, PATIENCE_NS, NULL));
    return unused;
}

int main(void) {
    pair = pair_over(PEAL_PATH_MAPPED);
    int32_t ordinal;
    OK(peal_context_gpu_ordinal(pair.origin, &ordinal));
    if (ordinal < 0) return puts("SKIP[hardware] per_thread_stream: there is no GPU") < 0;

    /* On one stream for both threads, the other's signal would queue behind this wait until it timed out. */
    OK(peal_stream_wait_signal(pair.theirs, 0, PEAL_CMP_EQ, 1, 3000000000, NULL));
    add_to(8);
    pthread_t other;
    ASSERT(pthread_create(&other, NULL, release_the_wait, NULL) == 0 && pthread_join(other, NULL) == 0);
    OK(peal_stream_take_failure(pair.target));
    pair_destroy(pair);
    puts("passed");
}
