/* The host's list and strided puts, their requests and their callbacks. */
#include "support.h"

#define SIGNAL_AT (REGION_BYTES - 8)

static void count_call(peal_status_t status, void *calls) { *(int *)calls += status == PEAL_OK ? 1 : 1000; }

static void lists(pair_t pair, peal_list_protocol_t protocol) {
    char *ours = peal_region_pointer(pair.ours), *theirs = peal_region_pointer(pair.theirs);
    memcpy(ours, "abcdefgh", 8);
    peal_host_element_t list[] = {{pair.imported, 5, pair.ours, 0, 3}, {pair.imported, 1, pair.ours, 6, 2}};
    int calls = 0;
    peal_list_options_t options = {.channel = 1,
                                   .flags = PEAL_NO_IMMEDIATE_COMPLETION,
                                   .signal = pair.imported,
                                   .signal_offset = SIGNAL_AT,
                                   .signal_op = PEAL_SIGNAL_OP_ADD,
                                   .signal_value = 7,
                                   .callback = count_call,
                                   .argument = &calls};
    peal_posted_t posted;
    OK(peal_host_put_list(pair.connection, list, 2, &options, &posted));
    ASSERT(posted.protocol == protocol && posted.pending);
    OK(peal_host_wait_signal(pair.theirs, SIGNAL_AT, PEAL_CMP_EQ, 7, PATIENCE_NS, NULL));
    ASSERT(memcmp(theirs, "\0gh\0\0abc\0", 9) == 0);
    ASSERT(peal_request_test(&posted.request) == PEAL_BUSY && calls == 0);
    OK(peal_request_wait(&posted.request, PATIENCE_NS));
    ASSERT(peal_request_test(&posted.request) == PEAL_OK && calls == 1);
    OK(peal_request_release(&posted.request));
    OK(peal_request_release(&posted.request));

    size_t completed;
    options.protocol = PEAL_LIST_PROTOCOL_EMULATION;
    OK(peal_host_put_strided(pair.imported, 100, 3, pair.ours, 1, 2, 1, 4, &options, NULL));
    OK(peal_host_flush(pair.connection, 1, PATIENCE_NS));
    ASSERT(memcmp(theirs + 100, "b\0\0d\0\0f\0\0h\0", 11) == 0 && word_at(pair.theirs, SIGNAL_AT) == 14);
    OK(peal_progress(pair.origin, &completed));
    ASSERT(completed == 1 && calls == 2);

    OK(peal_host_put_list(pair.connection, NULL, 0, NULL, &posted));
    ASSERT(!posted.pending && peal_request_wait(&posted.request, 0) == PEAL_OK);
}

static void refusals(pair_t pair) {
    memset(peal_region_pointer(pair.ours), 1, 8);
    peal_host_element_t list[] = {{pair.imported, 1000, pair.ours, 0, 8}, {pair.imported, 0, NULL, 0, 8}};
    peal_posted_t posted;
    memset(&posted, 0xff, sizeof posted);
    FAILS(peal_host_put_list(pair.connection, list, 2, NULL, &posted), PEAL_INVALID_ARGUMENT, "element 1: ");
    ASSERT(!posted.pending && peal_request_release(&posted.request) == PEAL_OK);
    FAILS(peal_host_put_list(pair.connection, NULL, 1, NULL, NULL), PEAL_INVALID_ARGUMENT, "`elements`");
    FAILS(peal_host_put_list(NULL, list, 1, NULL, NULL), PEAL_INVALID_ARGUMENT, "`connection`");
    peal_list_options_t bad[] = {{.flags = PEAL_DEFER}, {.protocol = 9}, {.signal = pair.imported, .signal_op = 9}};
    for (int i = 0; i < 3; i++) {
        FAILS(peal_host_put_list(pair.connection, list, 1, &bad[i], NULL), PEAL_INVALID_ARGUMENT, "cannot be");
    }
    peal_list_options_t of_a_later_release = {.reserved = {0, 1}};
    FAILS(peal_host_put_list(pair.connection, list, 1, &of_a_later_release, NULL), PEAL_INVALID_ARGUMENT, "`reserved`");
    FAILS(peal_host_put_strided(pair.imported, 1000, 1, pair.ours, 0, 2, 2, 2, NULL, NULL), PEAL_INVALID_ARGUMENT,
          "overlap");
    FAILS(peal_progress(NULL, NULL), PEAL_INVALID_ARGUMENT, "`context`");
    FAILS(peal_request_test(NULL), PEAL_INVALID_ARGUMENT, "`request`");
    OK(peal_host_flush(pair.connection, PEAL_ALL_CHANNELS, PATIENCE_NS));
    ASSERT(word_at(pair.theirs, 1000) == 0);
}

int main(void) {
    peal_path_t paths[] = {PEAL_PATH_MAPPED, PEAL_PATH_LOOPBACK, PEAL_PATH_TCP};
    for (int i = 0; i < 3; i++) {
        pair_t pair = pair_over(paths[i]);
        lists(pair, paths[i] == PEAL_PATH_MAPPED ? PEAL_LIST_PROTOCOL_BATCH : PEAL_LIST_PROTOCOL_EMULATION);
        refusals(pair);
        pair_destroy(pair);
    }
    puts("passed");
}
