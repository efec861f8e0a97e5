/* KV-cache transfer as an engine does it: a decoding rank pulls each request's pages from a prefilling rank, and polls
 * from one thread that never blocks. Halfway, the prefilling rank is killed and replaced. It runs with or without a
 * GPU.
 *
 *   cc kv_pull.c $(pkg-config --cflags --libs peal) -o kv_pull && ./kv_pull
 */
#define _XOPEN_SOURCE 700
#include "check_status.h"

#include <signal.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { PAGE_BYTES = 32768, PAGES = 1024, REQUESTS = 16, PAGES_PER_REQUEST = PAGES / REQUESTS, IN_FLIGHT = 4 };
#define PAGE_WORDS (PAGE_BYTES / sizeof(uint64_t))
#define TIMEOUT_NS UINT64_C(30000000000)

/* What a prefilling rank publishes. An engine would send it through its scheduler. */
typedef struct {
    size_t address_size, key_size;
    char address[4096], key[4096];
} metadata_t;

static uint64_t content(uint32_t page, size_t word) { return page * UINT64_C(1000003) + word + 1; }

/* Where a request's pages lie in each rank's cache. */
static uint32_t prefill_page(uint32_t request, uint32_t nth) { return (nth * REQUESTS + request) * 37 % PAGES; }
static uint32_t decode_page(uint32_t request, uint32_t nth) { return (request * PAGES_PER_REQUEST + nth) * 11 % PAGES; }

static peal_context_t *open_rank(const char *name, peal_region_t **cache) {
    peal_config_t *config;
    peal_context_t *context;
    CHECK(peal_config_create(&config));
    CHECK(peal_config_set(config, "name", name));
    CHECK(peal_context_create(config, &context));
    CHECK(peal_config_destroy(config));
    CHECK(peal_alloc(context, (uint64_t)PAGES * PAGE_BYTES, cache));
    return context;
}

/* Fills its cache, and then only listens: a notification says that a request's pages may be reused. */
static int prefill(const char *name) {
    peal_region_t *cache;
    peal_context_t *context = open_rank(name, &cache);
    static uint64_t words[PAGE_WORDS];
    for (uint32_t page = 0; page < PAGES; page++) {
        for (size_t word = 0; word < PAGE_WORDS; word++) words[word] = content(page, word);
        CHECK(peal_region_write(cache, (uint64_t)page * PAGE_BYTES, words, PAGE_BYTES));
    }
    static metadata_t metadata;
    CHECK(peal_context_address(context, metadata.address, sizeof metadata.address, &metadata.address_size));
    CHECK(peal_region_key(cache, metadata.key, sizeof metadata.key, &metadata.key_size));
    if (fwrite(&metadata, sizeof metadata, 1, stdout) != 1 || fflush(stdout) != 0) return 1;

    const pid_t parent = getppid();
    for (uint32_t request = 0; request != REQUESTS && getppid() == parent;) {
        peal_notification_t taken;
        if (peal_take_notification(context, &request, sizeof request, &taken) == PEAL_BUSY)
            nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
    }
    CHECK(peal_region_destroy(cache));
    CHECK(peal_context_destroy(context));
    return 0;
}

/* A prefilling rank, as the decoding rank knows it. */
typedef struct {
    pid_t process;
    peal_connection_t *connection;
    peal_import_t *cache;
    peal_prepared_t *pages;
} source_t;

static source_t start_prefill(peal_context_t *context, const char *name) {
    source_t source;
    int line[2];
    if (pipe(line) != 0 || (source.process = fork()) < 0) exit(1);
    if (source.process == 0) {
        dup2(line[1], STDOUT_FILENO);
        execl("/proc/self/exe", "kv_pull", name, (char *)NULL);
        _exit(1);
    }
    close(line[1]);
    static metadata_t metadata;
    FILE *from = fdopen(line[0], "r");
    if (fread(&metadata, sizeof metadata, 1, from) != 1) exit(1);
    fclose(from);

    CHECK(peal_connect(context, metadata.address, metadata.address_size, &source.connection));
    CHECK(peal_import(source.connection, metadata.key, metadata.key_size, &source.cache));
    static peal_remote_page_t pages[PAGES];
    for (uint64_t i = 0; i < PAGES; i++) pages[i] = (peal_remote_page_t){source.cache, i * PAGE_BYTES, PAGE_BYTES};
    CHECK(peal_prepare_remote(source.connection, pages, PAGES, &source.pages));
    peal_path_t path;
    CHECK(peal_import_path(source.cache, &path));
    printf("pulling from %s over %s\n", peal_connection_peer_name(source.connection), peal_path_string(path));
    return source;
}

static int forget_prefill(source_t source) {
    int status;
    CHECK(peal_prepared_destroy(source.pages));
    CHECK(peal_import_destroy(source.cache));
    CHECK(peal_connection_destroy(source.connection));
    waitpid(source.process, &status, 0);
    return status;
}

/* Returns at once, however long the pages take. The notification follows the last of them. */
static peal_status_t start_pull(peal_prepared_t *ours, source_t source, uint32_t request, peal_request_t *pull) {
    uint32_t to[PAGES_PER_REQUEST], from[PAGES_PER_REQUEST];
    for (uint32_t i = 0; i < PAGES_PER_REQUEST; i++)
        to[i] = decode_page(request, i), from[i] = prefill_page(request, i);
    peal_list_options_t options = {.notification = &request, .notification_size = sizeof request};
    peal_posted_t posted;
    peal_status_t status = peal_host_transfer(ours, to, source.pages, from, PAGES_PER_REQUEST, &options, &posted);
    *pull = posted.request;
    return status;
}

static bool is_whole(const peal_region_t *cache, uint32_t request) {
    static uint64_t words[PAGE_WORDS];
    for (uint32_t nth = 0; nth < PAGES_PER_REQUEST; nth++) {
        CHECK(peal_region_read(cache, (uint64_t)decode_page(request, nth) * PAGE_BYTES, words, PAGE_BYTES));
        for (size_t word = 0; word < PAGE_WORDS; word++)
            if (words[word] != content(prefill_page(request, nth), word)) return false;
    }
    return true;
}

int main(int argc, char **argv) {
    if (argc > 1) return prefill(argv[1]);
    peal_region_t *cache;
    peal_context_t *context = open_rank("decode", &cache);
    static peal_local_page_t pages[PAGES];
    for (uint64_t i = 0; i < PAGES; i++) pages[i] = (peal_local_page_t){cache, i * PAGE_BYTES, PAGE_BYTES};
    peal_prepared_t *ours;
    CHECK(peal_prepare_local(context, pages, PAGES, &ours));
    source_t source = start_prefill(context, "prefill-0");

    enum { WAITING, PULLING, ARRIVED } states[REQUESTS] = {WAITING};
    static peal_request_t pulls[REQUESTS];
    uint32_t arrived = 0, pulling = 0;
    for (bool is_replaced = false; arrived < REQUESTS;) {
        peal_status_t status = PEAL_OK;
        for (uint32_t request = 0; request < REQUESTS && pulling < IN_FLIGHT && status == PEAL_OK; request++) {
            if (states[request] != WAITING) continue;
            status = start_pull(ours, source, request, &pulls[request]);
            if (status == PEAL_OK) states[request] = PULLING, pulling++;
        }
        /* An engine would pass a timeout of 0, and go on with its step. */
        size_t done = REQUESTS;
        if (status == PEAL_OK) status = peal_request_wait_any(pulls, REQUESTS, TIMEOUT_NS, &done);
        if (status == PEAL_PEER_LOST && !is_replaced) {
            printf("%s is lost: %s\n", peal_connection_peer_name(source.connection), peal_last_error());
            /* Once the connection has ended, nothing more lands in these pages, so they can be pulled again. */
            forget_prefill(source);
            for (uint32_t request = 0; request < REQUESTS; request++) {
                CHECK(peal_request_release(&pulls[request]));
                if (states[request] == PULLING) states[request] = WAITING;
            }
            source = start_prefill(context, "prefill-1"), pulling = 0, is_replaced = true;
            continue;
        }
        CHECK(status);
        CHECK(peal_request_release(&pulls[done]));
        if (!is_whole(cache, done)) return fprintf(stderr, "request %zu has wrong bytes\n", done), 1;
        states[done] = ARRIVED, pulling--;
        if (++arrived == REQUESTS / 2) {
            kill(source.process, SIGKILL);
            waitid(P_PID, source.process, &(siginfo_t){0}, WEXITED | WNOWAIT);
        }
    }

    const uint32_t no_more = REQUESTS;
    CHECK(peal_notify(source.connection, &no_more, sizeof no_more));
    const int status = forget_prefill(source);
    CHECK(peal_prepared_destroy(ours));
    CHECK(peal_region_destroy(cache));
    CHECK(peal_context_destroy(context));
    printf("%u requests arrived whole\n", arrived);
    return status != 0;
}
