/* The loopback link's faults, and aborted waits. */
#include "support.h"

#include <pthread.h>

#define MILLISECOND_NS 1000000

static void held_back(pair_t pair) {
    OK(peal_fault_pause(pair.connection));
    OK(peal_host_signal_add(pair.imported, 0, 5, 0, 0));
    ASSERT(peal_host_flush(pair.connection, 0, 20 * MILLISECOND_NS) == PEAL_TIMED_OUT);
    ASSERT(word_at(pair.theirs, 0) == 0);
    OK(peal_fault_resume(pair.connection));
    OK(peal_host_flush(pair.connection, 0, PATIENCE_NS));
    ASSERT(word_at(pair.theirs, 0) == 5);

    OK(peal_fault_delay(pair.connection, PATIENCE_NS));
    OK(peal_host_signal_add(pair.imported, 0, 1, 0, 0));
    ASSERT(peal_host_wait_signal(pair.theirs, 0, PEAL_CMP_EQ, 6, 20 * MILLISECOND_NS, NULL) == PEAL_TIMED_OUT);
    /* Otherwise disconnecting would report the add that is still on its way. */
    OK(peal_fault_cut(pair.connection));
    ASSERT(peal_host_flush(pair.connection, 0, PATIENCE_NS) == PEAL_PEER_LOST);
}

static void refused(pair_t pair) {
    uint32_t channel;
    OK(peal_fault_fail_request(pair.connection, 2));
    OK(peal_host_put_value(pair.imported, 0, 1, 8, 2, 0));
    OK(peal_host_flush(pair.connection, 2, PATIENCE_NS));
    OK(peal_host_put_value(pair.imported, 0, 2, 8, 2, 0));
    ASSERT(peal_host_flush(pair.connection, 2, PATIENCE_NS) == PEAL_REMOTE_ACCESS);
    ASSERT(peal_connection_check(pair.connection, &channel) == PEAL_REMOTE_ACCESS);
    ASSERT(channel == 2 && word_at(pair.theirs, 0) == 1);
}

static void cut(pair_t pair) {
    OK(peal_fault_pause(pair.connection));
    OK(peal_host_put_value(pair.imported, 0, 1, 8, 0, 0));
    OK(peal_fault_cut(pair.connection));
    ASSERT(peal_host_flush(pair.connection, 0, PATIENCE_NS) == PEAL_PEER_LOST);
    ASSERT(peal_connection_check(pair.connection, NULL) == PEAL_PEER_LOST);
}

static void *wait_in_vain(void *region) {
    ASSERT(peal_host_wait_signal(region, 0, PEAL_CMP_NE, 0, PATIENCE_NS, NULL) == PEAL_ABORTED);
    return NULL;
}

static void aborted(pair_t pair) {
    pthread_t waiter;
    ASSERT(pthread_create(&waiter, NULL, wait_in_vain, pair.theirs) == 0);
    OK(peal_context_abort_waits(pair.target));
    ASSERT(pthread_join(waiter, NULL) == 0);
    OK(peal_context_resume_waits(pair.target));
    ASSERT(peal_host_wait_signal(pair.theirs, 0, PEAL_CMP_NE, 0, MILLISECOND_NS, NULL) == PEAL_TIMED_OUT);
}

static void with_pair(peal_path_t path, void (*test)(pair_t)) {
    pair_t pair = pair_over(path);
    test(pair);
    pair_destroy(pair);
}

int main(void) {
    for (peal_path_t path = PEAL_PATH_LOOPBACK; path <= PEAL_PATH_TCP; path++) {
        with_pair(path, held_back);
        with_pair(path, refused);
        with_pair(path, cut);
    }
    with_pair(PEAL_PATH_LOOPBACK, aborted);
    puts("passed");
}
