/* Each host function and setting that needs no GPU. */
#include "alone.h"
#include "numbers.h"

static const char *const SETTINGS[][2] = {
    {"device", "gpu:1"},
    {"peers", "4096"},
    {"channels", "256"},
    {"queue_depth", "4"},
    {"regions", "100"},
    {"imports", "100"},
    {"requests", "100"},
    {"list_length", "100"},
    {"staging", "2 MiB"},
    {"inbox", "256K"},
    {"timeout", "1 ms"},
    {"connect_timeout", "5 s"},
    {"peer_timeout", "1 s"},
    {"proxy_spin", "50 us"},
    {"mapped", "on"},
    {"loopback", "off"},
    {"mlx5", "yes"},
    {"gpu_doorbell", "no"},
    {"verbs", "1"},
    {"tcp", "false"},
    {"list_emulation", "no"},
    {"fabric", "yes"},
    {"gdrcopy", "no"},
    {"gdrcopy_pcie", "try"},
    {"quiet_registration", "on"},
    {"cache", "off"},
    {"cache_entries", "10"},
    {"cache_bytes", "1 GiB"},
    {"nic", "mlx5_0"},
    {"nic_port", "2"},
    {"gid_index", "3"},
    {"service_level", "15"},
    {"traffic_class", "255"},
    {"dma_buf", "no"},
    {"listen", "127.0.0.1"},
    {"pending_connections", "8"},
};

static void settings(void) {
    peal_config_t *config;
    DO(peal_config_create(&config));
    for (size_t n = 0; n < sizeof SETTINGS / sizeof *SETTINGS; n++) {
        char before[64], after[64];
        size_t size;
        DO(peal_config_get(config, SETTINGS[n][0], before, sizeof before, &size));
        DO(peal_config_set(config, SETTINGS[n][0], SETTINGS[n][1]));
        DO(peal_config_get(config, SETTINGS[n][0], after, sizeof after, &size));
        EXPECT(strcmp(before, after) != 0 && size == strlen(after) + 1);
    }
    EXPECT(peal_config_set(config, "peers", "many") == PEAL_BAD_SETTING);
    DO(peal_config_destroy(config));
}

static void count_outcome(peal_status_t status, void *argument) { *(int *)argument += status == PEAL_OK; }

static void lists(alone_t rank) {
    int completions = 0;
    peal_list_callback_t callback = count_outcome;
    peal_list_options_t options = {.channel = 1,
                                   .flags = PEAL_NO_IMMEDIATE_COMPLETION,
                                   .protocol = PEAL_LIST_PROTOCOL_EMULATION,
                                   .signal_op = PEAL_SIGNAL_OP_ADD,
                                   .signal = rank.to_signals,
                                   .signal_offset = 24,
                                   .signal_value = 3,
                                   .callback = callback,
                                   .argument = &completions};
    peal_host_element_t list[] = {
        {rank.to_target, 24, rank.source, 24, 8},
        {.dst = rank.to_target, .dst_offset = 32, .src = rank.source, .src_offset = 32, .bytes = 8}};
    peal_posted_t posted;
    DO(peal_host_put_list(rank.connection, list, 2, &options, &posted));
    EXPECT(posted.protocol == PEAL_LIST_PROTOCOL_EMULATION && posted.pending);
    peal_request_t request = posted.request;
    EXPECT(peal_request_test(&request) == PEAL_BUSY);
    DO(peal_request_wait(&request, MINUTE_NS));
    DO(peal_request_release(&request));
    DO(peal_host_wait_signal(rank.signals, 24, PEAL_CMP_EQ, 3, MINUTE_NS, NULL));
    EXPECT(completions == 1 && word_of(rank.target, 3) == 103 && word_of(rank.target, 4) == 104);

    size_t completed;
    peal_list_options_t plain = {0};
    DO(peal_host_put_strided(rank.to_target, 40, 16, rank.source, 0, 24, 8, 2, &plain, NULL));
    DO(peal_host_flush(rank.connection, PEAL_ALL_CHANNELS, PEAL_FOREVER));
    DO(peal_progress(rank.context, &completed));
    EXPECT(completed <= 1 && word_of(rank.target, 5) == 100 && word_of(rank.target, 7) == 103);
}

static void operations(peal_path_t path) {
    alone_t rank = alone_begin("cpu", path);
    uint64_t seen;
    EXPECT(peal_communicator_rank(rank.communicator) == 0 && peal_communicator_size(rank.communicator) == 1);
    DO(peal_host_put(rank.to_target, 0, rank.source, 80, 8, 1, PEAL_DEFER));
    DO(peal_host_put_value(rank.to_target, 16, 0x1234, 1, 1, 0));
    DO(peal_host_put_signal(rank.to_target, 8, rank.source, 88, 8, rank.to_signals, 0, PEAL_SIGNAL_OP_SET, 5, 1, 0));
    DO(peal_host_signal_add(rank.to_signals, 0, 2, 1, 0));
    DO(peal_host_signal_set(rank.to_signals, 8, 9, 1, 0));
    DO(peal_host_wait_signal(rank.signals, 0, PEAL_CMP_GT, 5, MINUTE_NS, &seen));
    EXPECT(seen == 7 && word_of(rank.target, 0) == 110 && word_of(rank.target, 1) == 111);
    EXPECT(word_of(rank.target, 2) == 0x34);

    EXPECT(peal_host_fetch_add(rank.to_signals, 16, 5, 1, &seen) == PEAL_OK && seen == 0);
    EXPECT(peal_host_compare_swap(rank.to_signals, 16, 5, 6, 1, &seen) == PEAL_OK && seen == 5);
    DO(peal_host_get(rank.source, 400, rank.to_signals, 8, 16, 1, 0));
    DO(peal_host_flush(rank.connection, 1, MINUTE_NS));
    EXPECT(word_of(rank.source, 50) == 9 && word_of(rank.source, 51) == 6);
    DO(peal_host_signal_reset(rank.signals, 8));
    EXPECT(peal_host_signal_read(rank.signals, 8, &seen) == PEAL_OK && seen == 0);
    EXPECT(peal_host_put(rank.to_target, 8 * WORDS, rank.source, 0, 1, 0, 0) == PEAL_OUT_OF_RANGE);
    lists(rank);

    DO(peal_context_abort_waits(rank.context));
    EXPECT(peal_host_wait_signal(rank.signals, 8, PEAL_CMP_NE, 0, MINUTE_NS, NULL) == PEAL_ABORTED);
    DO(peal_context_resume_waits(rank.context));
    EXPECT(peal_host_wait_signal(rank.signals, 8, PEAL_CMP_NE, 0, 0, NULL) == PEAL_TIMED_OUT);
    alone_end(rank);
}

/* Two contexts that meet by address and key, over a link that is made to fail. */
static void by_hand(void) {
    alone_t rank = alone_begin("cpu", PEAL_PATH_LOOPBACK);
    peal_context_t *other;
    int32_t ordinal;
    DO(peal_context_create_checked(PEAL_VERSION, PEAL_LAYOUT, NULL, &other));
    EXPECT(peal_context_gpu_ordinal(rank.context, &ordinal) == PEAL_OK && ordinal == -1);

    static uint64_t memory[WORDS];
    peal_region_t *registered, *allocated;
    peal_memory_kind_t kind;
    DO(peal_register(other, memory, sizeof memory, &registered));
    DO(peal_alloc_host(rank.context, 8, &allocated));
    EXPECT(peal_region_pointer(registered) == memory && peal_region_size(registered) == sizeof memory);
    EXPECT(peal_region_kind(registered, &kind) == PEAL_OK && kind == PEAL_MEMORY_KIND_HOST);
    EXPECT(peal_region_backing(allocated) && !peal_region_why_no_gdrcopy(allocated));

    static char bytes[1 << 16];
    size_t size;
    peal_connection_t *by_bytes, *by_text;
    peal_import_t *imported;
    peal_path_t path;
    DO(peal_context_address(other, bytes, sizeof bytes, &size));
    DO(peal_connect(rank.context, bytes, size, &by_bytes));
    DO(peal_context_address_text(rank.context, bytes, sizeof bytes, &size));
    DO(peal_connect(other, bytes, strlen(bytes), &by_text));
    DO(peal_region_key(registered, bytes, sizeof bytes, &size));
    DO(peal_import(by_bytes, bytes, size, &imported));
    EXPECT(peal_connection_path(by_bytes, &path) == PEAL_OK && strcmp(peal_path_string(path), "loopback") == 0);
    EXPECT(peal_connection_why_not(by_bytes, PEAL_PATH_VERBS) && peal_import_why_not_mapped(imported));
    EXPECT(peal_import_size(imported) == sizeof memory);

    uint32_t channel;
    DO(peal_fault_delay(by_bytes, 1000));
    DO(peal_fault_pause(by_bytes));
    DO(peal_host_put_value(imported, 0, 1, 8, 2, 0));
    EXPECT(peal_host_flush(by_bytes, 2, 1000000) == PEAL_TIMED_OUT);
    DO(peal_fault_resume(by_bytes));
    EXPECT(peal_host_flush(by_bytes, 2, MINUTE_NS) == PEAL_OK && memory[0] == 1);
    DO(peal_fault_fail_request(by_bytes, 1));
    DO(peal_host_put_value(imported, 0, 2, 8, 2, 0));
    EXPECT(peal_host_flush(by_bytes, 2, MINUTE_NS) == PEAL_REMOTE_ACCESS);
    EXPECT(peal_connection_check(by_bytes, &channel) == PEAL_REMOTE_ACCESS && channel == 2);
    DO(peal_fault_cut(by_bytes));
    EXPECT(peal_host_fetch_add(imported, 0, 1, 3, NULL) == PEAL_PEER_LOST);

    DO(peal_import_destroy(imported));
    DO(peal_connection_destroy(by_bytes));
    DO(peal_connection_destroy(by_text));
    peal_status_t status;
    do status = peal_deregister(registered);
    while (status == PEAL_BUSY);
    DO(status);
    DO(peal_region_destroy(registered));
    DO(peal_region_destroy(allocated));
    DO(peal_context_destroy(other));
    alone_end(rank);
}

static void print_message(peal_log_level_t level, const char *message, void *argument) {
    fprintf(argument, "%u: %s\n", (unsigned)level, message);
}

int main(void) {
    peal_log_callback_t log = print_message;
    DO(peal_set_log(PEAL_LOG_LEVEL_ERROR, log, stderr));
    EXPECT(strcmp(peal_version(), PEAL_VERSION) == 0 && *peal_status_string(PEAL_TIMED_OUT));
    settings();
    operations(PEAL_PATH_MAPPED);
    operations(PEAL_PATH_LOOPBACK);
    by_hand();
    puts("passed");
}
