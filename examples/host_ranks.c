/* Plain C, and no GPU: one CPU rank puts an array into another's memory, and signals that it is there.
 *
 *   cc host_ranks.c $(pkg-config --cflags --libs peal) -o host_ranks && ./host_ranks
 */
#include "check_status.h"

#define WORDS 100000
#define TIMEOUT_NS UINT64_C(30000000000)

typedef struct {
    uint64_t arrived; /* The signal. */
    uint64_t words[WORDS];
} mailbox_t;

int main(void) {
    peal_config_t *config;
    peal_context_t *sender, *receiver;
    CHECK(peal_config_create(&config));
    CHECK(peal_config_set(config, "device", "cpu"));
    CHECK(peal_context_create(config, &sender));
    CHECK(peal_context_create(config, &receiver));
    CHECK(peal_config_destroy(config));

    peal_region_t *source, *inbox;
    CHECK(peal_alloc(sender, WORDS * sizeof(uint64_t), &source));
    CHECK(peal_alloc(receiver, sizeof(mailbox_t), &inbox));

    /* The address and the key are plain bytes. Between processes, send them in any way that you like. */
    char address[4096], key[4096];
    size_t address_size, key_size;
    CHECK(peal_context_address(receiver, address, sizeof address, &address_size));
    CHECK(peal_region_key(inbox, key, sizeof key, &key_size));

    peal_connection_t *connection;
    peal_import_t *remote;
    peal_path_t path;
    CHECK(peal_connect(sender, address, address_size, &connection));
    CHECK(peal_import(connection, key, key_size, &remote));
    CHECK(peal_import_path(remote, &path));

    uint64_t *words = peal_region_pointer(source);
    for (uint64_t i = 0; i < WORDS; i++) words[i] = i * i + 1;
    CHECK(peal_host_put_signal(remote, offsetof(mailbox_t, words), source, 0, WORDS * sizeof(uint64_t), remote,
                               offsetof(mailbox_t, arrived), PEAL_SIGNAL_OP_SET, 1, /*channel*/ 0, /*flags*/ 0));

    /* Once the receiver sees the signal, it can read the data. */
    CHECK(peal_host_wait_signal(inbox, offsetof(mailbox_t, arrived), PEAL_CMP_EQ, 1, TIMEOUT_NS, NULL));
    const mailbox_t *mailbox = peal_region_pointer(inbox);
    int right = 0;
    for (uint64_t i = 0; i < WORDS; i++) right += mailbox->words[i] == i * i + 1;
    printf("%d of %d words arrived over %s\n", right, WORDS, peal_path_string(path));

    /* After a flush the source is free again. */
    CHECK(peal_host_flush(connection, /*channel*/ 0, TIMEOUT_NS));
    CHECK(peal_import_destroy(remote));
    CHECK(peal_connection_destroy(connection));
    CHECK(peal_region_destroy(source));
    CHECK(peal_region_destroy(inbox));
    CHECK(peal_context_destroy(sender));
    CHECK(peal_context_destroy(receiver));
    return right != WORDS;
}
