/* What an inference engine calls: list gets, prepared lists, notifications, peers, owners and diagnosis. */
#include "support.h"

#include <stdatomic.h>
#include <threads.h>

static void nap(void) { thrd_sleep(&(struct timespec){.tv_nsec = 1000000}, NULL); }

static void transfers(pair_t pair) {
    char *ours = peal_region_pointer(pair.ours), *theirs = peal_region_pointer(pair.theirs), text[16];
    memcpy(theirs, "abcdefgh", 8);
    peal_host_get_element_t gets[] = {{pair.ours, 4, pair.imported, 0, 4}, {pair.ours, 0, pair.imported, 4, 4}};
    peal_list_options_t options = {.flags = PEAL_NO_IMMEDIATE_COMPLETION, .notification = "hi", .notification_size = 2};
    peal_posted_t posted;
    OK(peal_host_get_list(pair.connection, gets, 2, &options, &posted));
    peal_request_t requests[3] = {{0}};
    requests[1] = posted.request;
    size_t index;
    OK(peal_request_wait_any(requests, 3, PATIENCE_NS, &index));
    peal_request_stats_t stats;
    OK(peal_request_stats(&requests[1], &stats));
    ASSERT(index == 1 && memcmp(ours, "efghabcd", 8) == 0 && stats.bytes == 8 && stats.elements == 2);
    ASSERT(stats.posted_ns > 0 && stats.completed_ns > stats.posted_ns);
    OK(peal_request_release(&requests[1]));
    FAILS(peal_request_wait_any(requests, 3, 0, &index), PEAL_INVALID_ARGUMENT, "no request");
    FAILS(peal_request_stats(&requests[1], &stats), PEAL_INVALID_ARGUMENT, "no request");

    peal_notification_t taken;
    FAILS(peal_take_notification(pair.target, text, 1, &taken), PEAL_OUT_OF_RANGE, "has 2");
    OK(peal_take_notification(pair.target, text, sizeof text, &taken));
    ASSERT(taken.size == 2 && memcmp(text, "hi", 2) == 0 && taken.sender_id == peal_context_id(pair.origin));
    ASSERT(strcmp(taken.sender, peal_context_name(pair.origin)) == 0);
    ASSERT(index == 3 && peal_take_notification(pair.target, text, sizeof text, &taken) == PEAL_BUSY);
    FAILS(peal_notify(pair.connection, NULL, 1), PEAL_INVALID_ARGUMENT, "`data`");

    peal_local_page_t near[] = {{pair.ours, 0, 4}, {pair.ours, 4, 4}, {NULL, 0, 0}};
    peal_remote_page_t far[] = {{pair.imported, 100, 4}, {pair.imported, 104, 4}};
    peal_prepared_t *local, *remote;
    FAILS(peal_prepare_local(pair.origin, near, 3, &local), PEAL_INVALID_ARGUMENT, "page 2: ");
    OK(peal_prepare_local(pair.origin, near, 2, &local));
    OK(peal_prepare_remote(pair.connection, far, 2, &remote));
    const uint32_t up[] = {0, 1, 2}, down[] = {1, 0, 0};
    FAILS(peal_host_transfer(remote, up, local, down, 3, NULL, NULL), PEAL_OUT_OF_RANGE, "element 2: ");
    FAILS(peal_host_transfer(remote, NULL, local, down, 2, NULL, NULL), PEAL_INVALID_ARGUMENT, "`dst_indices`");
    FAILS(peal_stream_transfer(remote, up, local, down, 2, NULL, NULL), PEAL_UNSUPPORTED, "a GPU");
    OK(peal_host_transfer(remote, up, local, down, 2, NULL, NULL));
    OK(peal_prepared_destroy(local));
    OK(peal_prepared_destroy(remote));
    OK(peal_host_flush(pair.connection, 0, PATIENCE_NS));
    ASSERT(memcmp(theirs + 100, "abcdefgh", 8) == 0);
}

static void diagnosis(pair_t pair) {
    FAILS(peal_host_wait_signal(pair.ours, 16, PEAL_CMP_EQ, 3, 1000, NULL), PEAL_TIMED_OUT, "wanted == 3 and saw 0");
    peal_failed_wait_t wait;
    size_t size;
    OK(peal_context_failed_waits(pair.origin, &wait, 1, &size));
    ASSERT(size == 1 && wait.operation == PEAL_WAIT_KIND_SIGNAL && wait.block == -1 && wait.rank == -1);
    ASSERT(wait.region == peal_region_pointer(pair.ours) && wait.offset == 16 && wait.wanted == 3 && !wait.peer[0]);
    char text[4096];
    OK(peal_context_diagnose(pair.origin, text, sizeof text, &size));
    ASSERT(strstr(text, "at offset 16") && size == strlen(text) + 1);
    peal_counters_t counters;
    OK(peal_connection_counters(pair.connection, 0, &counters));
    OK(peal_context_counters_json(pair.origin, text, sizeof text, &size));
    ASSERT(counters.bytes == 16 && counters.posted == counters.completed && strstr(text, "\"bytes\":16"));
}

static void count_release(void *releases) { ++*(atomic_int *)releases; }

static void owners(pair_t pair) {
    static uint64_t memory[8];
    atomic_int releases = 0;
    peal_region_t *region, *found;
    FAILS(peal_register_owned(NULL, memory, 64, count_release, &releases, &region), PEAL_INVALID_ARGUMENT, "`context`");
    FAILS(peal_register_owned(pair.target, memory, 64, NULL, NULL, &region), PEAL_INVALID_ARGUMENT, "`release`");
    OK(peal_register_owned(pair.target, memory, 64, count_release, &releases, &region));
    uint64_t offset;
    OK(peal_find_region(pair.target, &memory[2], 48, &found, &offset));
    ASSERT(found == region && offset == 16);
    FAILS(peal_find_region(pair.target, &memory[2], 49, &found, NULL), PEAL_OUT_OF_RANGE, "no region holds");
    peal_import_t *imported = import_of(pair.connection, region);
    OK(peal_region_destroy(region));
    ASSERT(releases == 1 && found == NULL);
    OK(peal_import_destroy(imported));
    while (releases != 2) nap();
}

static void eviction(pair_t pair) {
    peal_peer_info_t peer;
    size_t count;
    OK(peal_context_peers(pair.target, &peer, 1, &count));
    ASSERT(count == 1 && !peer.evicted && strcmp(peer.name, peal_context_name(pair.origin)) == 0);
    ASSERT(peal_connection_peer_id(pair.connection) == peal_context_id(pair.target));
    ASSERT(strcmp(peal_connection_peer_name(pair.connection), peal_context_name(pair.target)) == 0);
    OK(peal_context_evict(pair.target, peer.id));
    while (peal_connection_check(pair.connection, NULL) == PEAL_OK) nap();
    // The reason comes by the control connection, which the end of the data path can overtake.
    while (peal_notify(pair.connection, "", 0) == PEAL_OK) nap();
    FAILS(peal_notify(pair.connection, "", 0), PEAL_PEER_LOST, "evicted");
}

int main(void) {
    peal_path_t paths[] = {PEAL_PATH_MAPPED, PEAL_PATH_LOOPBACK, PEAL_PATH_TCP};
    for (int i = 0; i < 3; i++) {
        pair_t pair = pair_over(paths[i]);
        transfers(pair);
        diagnosis(pair);
        owners(pair);
        eviction(pair);
        pair_destroy(pair);
    }
    puts("passed");
}
