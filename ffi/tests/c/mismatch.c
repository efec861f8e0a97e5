/* A program that was built with another release's header gets no context. */
#include "support.h"

static void refused(const char *version, uint32_t layout) {
    peal_context_t *context;
    FAILS(peal_context_create_checked(version, layout, NULL, &context), PEAL_VERSION_MISMATCH, version);
    ASSERT(context == NULL && strstr(peal_last_error(), peal_version()));
}

int main(void) {
    peal_context_t *context;
    ASSERT(strcmp(PEAL_VERSION, peal_version()) == 0);
    refused("0.0.9", PEAL_LAYOUT);
    refused("99.1.0", PEAL_LAYOUT);
    refused("", PEAL_LAYOUT);
    refused(PEAL_VERSION, PEAL_LAYOUT + 1);
    FAILS(peal_context_create_checked(NULL, PEAL_LAYOUT, NULL, &context), PEAL_INVALID_ARGUMENT, "version");

    /* Another patch release fits. */
    OK(peal_context_create_checked(PEAL_VERSION "7", PEAL_LAYOUT, NULL, &context));
    OK(peal_context_destroy(context));
    /* Bindings that read no header call the function itself. */
    OK((peal_context_create)(NULL, &context));
    OK(peal_context_destroy(context));

#undef PEAL_LAYOUT
#define PEAL_LAYOUT 31
    FAILS(peal_context_create(NULL, &context), PEAL_VERSION_MISMATCH, "layout 31");
    puts("passed");
    return 0;
}
