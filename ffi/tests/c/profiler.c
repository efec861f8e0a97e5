/* A stand-in for a profiler, which NVTX loads through NVTX_INJECTION64_PATH. It prints each range's start and end. */
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

typedef void (*function_t)(void);

/* NVTX's numbers for its table of callbacks, its core module, and two of that module's functions. */
enum { CALLBACKS = 1, CORE = 1, RANGE_PUSH_A = 9, RANGE_POP = 11 };

typedef struct {
    size_t size;
    int (*get_module_table)(int module, function_t ***table, unsigned *count);
} callbacks_t;

static int push(const char *name) { return fprintf(stderr, "[%s", name); }

static int pop(void) { return fprintf(stderr, "]"); }

int InitializeInjectionNvtx2(const void *(*get_export_table)(uint32_t)) {
    const callbacks_t *callbacks = get_export_table(CALLBACKS);
    function_t **table;
    unsigned count;
    if (!callbacks->get_module_table(CORE, &table, &count)) return 0;
    *table[RANGE_PUSH_A] = (function_t)push;
    *table[RANGE_POP] = (function_t)pop;
    return 1;
}
