/* peal is a good guest in a process that forks, and that takes its signals by sigwait. */
#define _POSIX_C_SOURCE 200809L
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support.h"

/* The child does what atexit handlers and destructors would, after trying to use each object. */
static void in_child(pair_t pair, peal_request_t *request) {
    alarm(60);
    peal_region_t *region;
    size_t size;
    FAILS(peal_host_put(pair.imported, 0, pair.ours, 0, 8, 0, 0), PEAL_STALE_HANDLE, "fork");
    FAILS(peal_host_signal_add(pair.imported, 8, 1, 0, 0), PEAL_STALE_HANDLE, "fork");
    FAILS(peal_host_put_list(pair.connection, NULL, 0, NULL, NULL), PEAL_STALE_HANDLE, "fork");
    FAILS(peal_host_flush(pair.connection, 0, PATIENCE_NS), PEAL_STALE_HANDLE, "fork");
    FAILS(peal_host_wait_signal(pair.theirs, 8, PEAL_CMP_NE, 0, PATIENCE_NS, NULL), PEAL_STALE_HANDLE, "fork");
    FAILS(peal_request_wait(request, PATIENCE_NS), PEAL_STALE_HANDLE, "fork");
    FAILS(peal_region_write(pair.theirs, 8, "child", 5), PEAL_STALE_HANDLE, "fork");
    FAILS(peal_region_key(pair.theirs, NULL, 0, &size), PEAL_STALE_HANDLE, "fork");
    FAILS(peal_deregister(pair.theirs), PEAL_STALE_HANDLE, "fork");
    FAILS(peal_alloc(pair.origin, 8, &region), PEAL_STALE_HANDLE, "fork");
    FAILS(peal_context_abort_waits(pair.origin), PEAL_STALE_HANDLE, "fork");
    OK(peal_request_release(request));
    pair_destroy(pair);

    pair_t own = pair_over(PEAL_PATH_TCP);
    OK(peal_host_fetch_add(own.imported, 0, 1, 0, NULL));
    pair_destroy(own);
    _exit(0);
}

static void a_child_leaves_its_parents_objects_alone(peal_path_t path) {
    pair_t pair = pair_over(path);
    peal_list_options_t options = {.flags = PEAL_NO_IMMEDIATE_COMPLETION};
    peal_posted_t posted;
    OK(peal_host_put_list(pair.connection, NULL, 0, &options, &posted));
    pid_t child = fork();
    if (child == 0) in_child(pair, &posted.request);
    int ending;
    ASSERT(waitpid(child, &ending, 0) == child && ending == 0);

    OK(peal_region_write(pair.ours, 0, "parent!", 8));
    OK(peal_host_put(pair.imported, 0, pair.ours, 0, 8, 0, 0));
    OK(peal_host_flush(pair.connection, 0, PATIENCE_NS));
    ASSERT(strcmp(peal_region_pointer(pair.theirs), "parent!") == 0 && word_at(pair.theirs, 8) == 0);
    OK(peal_import_destroy(import_of(pair.connection, pair.theirs)));
    OK(peal_request_wait(&posted.request, PATIENCE_NS));
    OK(peal_request_release(&posted.request));
    pair_destroy(pair);
}

/* A signal that any thread has unblocked ends the process as it is sent. */
static void signals_are_left_to_the_application(void) {
    pair_t pair = pair_over(PEAL_PATH_TCP);
    sigset_t before, wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGTERM);
    ASSERT(pthread_sigmask(SIG_BLOCK, &wanted, &before) == 0 && !sigismember(&before, SIGTERM));
    int taken;
    ASSERT(kill(getpid(), SIGTERM) == 0 && sigwait(&wanted, &taken) == 0 && taken == SIGTERM);
    pair_destroy(pair);
}

int main(void) {
    a_child_leaves_its_parents_objects_alone(PEAL_PATH_MAPPED);
    a_child_leaves_its_parents_objects_alone(PEAL_PATH_LOOPBACK);
    a_child_leaves_its_parents_objects_alone(PEAL_PATH_TCP);
    signals_are_left_to_the_application();
    puts("passed");
}
