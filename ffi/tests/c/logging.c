/* Run with a misspelt PEAL_CHANELS, which each reading of the environment warns of. */
#include "support.h"

static void read_environment(void) {
    peal_config_t *config;
    OK(peal_config_create(&config));
    OK(peal_config_destroy(config));
}

static void count(peal_log_level_t level, const char *message, void *calls) {
    ASSERT(level == PEAL_LOG_LEVEL_WARN && strstr(message, "PEAL_CHANELS"));
    ++*(int *)calls;
}

int main(void) {
    int calls = 0;
    read_environment();
    OK(peal_set_log(PEAL_LOG_LEVEL_WARN, count, &calls));
    read_environment();
    ASSERT(calls == 1);
    OK(peal_set_log(PEAL_LOG_LEVEL_ERROR, count, &calls));
    read_environment();
    ASSERT(calls == 1);
}
