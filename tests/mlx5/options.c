// The options, and the counts that are kept beside them.
#include "model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { USUAL_PLACEMENT_NS = 200000 };

volatile struct options model_options;

volatile uint64_t *model_option(const char *name) {
#define FIND(option)                                                                                                   \
    if (!strcmp(name, #option)) return &model_options.option;
    MODEL_OPTIONS(FIND)
    return NULL;
}

void model_reset(void) {
    model_options = (struct options){.placement_ns = USUAL_PLACEMENT_NS, .live_objects = model_options.live_objects};
}

__attribute__((constructor)) static void read_environment(void) {
    model_reset();
    char *text = strdup(getenv("PEAL_TEST_MODEL") ?: ""), *rest = text;
    for (char *value; (value = strsep(&rest, ","));) {
        char *name = strsep(&value, "=");
        if (!*name) continue;
        REQUIRE(model_option(name), "it has no option %s", name);
        *model_option(name) = value ? strtoull(value, NULL, 0) : 1;
    }
    free(text);
}

__attribute__((destructor)) static void report(void) {
    if (!model_options.reports || !model_options.commands) return;
    fprintf(stderr, "model NIC: commands %lu queue_pairs %lu pinned_bytes %lu\n", model_options.commands,
            model_options.queue_pairs, model_options.pinned_bytes);
}
