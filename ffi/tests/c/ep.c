/* Two CPU ranks, each a thread with one expert, dispatch two tokens and combine them. */
#define RANKS 2
#include "threads.h"

enum { TOKENS = 2, HIDDEN = 128, TOP_K = 2 };
/* In BF16. */
enum { ONE = 0x3f80, TWO = 0x4000, FOUR = 0x4080, DOUBLING = 0x80 };

static void *run(void *argument) {
    const uint32_t rank = *(uint32_t *)argument;
    const peal_ep_shape_t shape = {TOKENS, HIDDEN, RANKS};
    peal_context_t *context;
    peal_ep_t *ep;
    peal_path_t path;
    uint64_t bytes, sent, waited[RANKS] = {UINT64_MAX, UINT64_MAX};
    OK(peal_context_create(NULL, &context));
    FAILS(peal_ep_buffer_bytes(shape, 3, &bytes), PEAL_INVALID_ARGUMENT, "equally among 3 ranks");
    OK(peal_ep_buffer_bytes(shape, RANKS, &bytes));
    FAILS(peal_ep_create(rank ? NULL : context, rank, RANKS, bytes, 1, all_gather, argument, &ep),
          PEAL_INVALID_ARGUMENT, "`context` is null");
    FAILS(peal_ep_create(context, rank, RANKS, 64, 1, all_gather, argument, &ep), PEAL_INVALID_ARGUMENT, "too few");
    OK(peal_ep_create(context, rank, RANKS, bytes, 1, all_gather, argument, &ep));
    OK(peal_ep_path(ep, 1 - rank, &path));
    ASSERT(path == PEAL_PATH_MAPPED);
    FAILS(peal_ep_set_blocks(ep, 0), PEAL_INVALID_ARGUMENT, "blocks");
    OK(peal_ep_handle_bytes(ep, shape, &bytes));

    /* The first token goes to both experts, and the second to the other rank's. */
    uint16_t (*x)[HIDDEN] = malloc(TOKENS * sizeof *x), (*out)[HIDDEN] = malloc(TOKENS * sizeof *x);
    uint16_t *rows = malloc(RANKS * TOKENS * sizeof *x), *results;
    for (size_t i = 0; i < HIDDEN; i++) x[0][i] = ONE, x[1][i] = TWO;
    const int64_t ids[] = {rank, 1 - rank, -1, 1 - rank};
    const float weights[] = {0.5f, 1.5f, 9, 0.25f};
    int32_t count, masks[RANKS];
    peal_ep_dispatch_t dispatch = {shape, 9, TOKENS, TOP_K, x, ids, rows, NULL, &count, malloc(bytes)};
    FAILS(peal_ep_dispatch(ep, &dispatch, NULL, NULL), PEAL_INVALID_ARGUMENT, "`format`");
    dispatch.format = PEAL_EP_FORMAT_FP8;
    FAILS(peal_ep_dispatch(ep, &dispatch, NULL, NULL), PEAL_INVALID_ARGUMENT, "`scales` is null");
    dispatch.format = PEAL_EP_FORMAT_BF16;

    for (int is_masked = 0; is_masked < 2; is_masked++) {
        OK(peal_ep_set_mask(ep, 1 - rank, is_masked, NULL));
        OK(peal_ep_dispatch(ep, &dispatch, &sent, NULL));
        FAILS(peal_ep_receive(ep, sent + 1, NULL), PEAL_INVALID_ARGUMENT, "has not been sent");
        OK(peal_ep_receive(ep, sent, NULL));
        ASSERT(count == (is_masked ? 1 : 3));
        OK(peal_ep_combine_buffer(ep, shape, (void **)&results, NULL));
        for (int i = 0; i < count * HIDDEN; i++) results[i] = rows[i] + DOUBLING;
        const peal_ep_combine_t combine = {shape, TOKENS, TOP_K, results, ids, weights, dispatch.handle, out};
        OK(peal_ep_combine(ep, &combine, NULL, NULL));
        for (size_t i = 0; i < HIDDEN; i++)
            ASSERT(out[0][i] == (is_masked ? ONE : FOUR) && out[1][i] == (is_masked ? 0 : ONE));
        OK(peal_ep_read_masks(ep, masks, NULL));
        ASSERT(masks[rank] == 0 && masks[1 - rank] == is_masked);
        OK(peal_ep_take_failure(ep));
    }
    OK(peal_ep_reset(ep, NULL));
    OK(peal_ep_dispatch(ep, &dispatch, NULL, NULL));
    ASSERT(count == 3);
    OK(peal_ep_rejoin(ep, all_gather, argument));
    OK(peal_ep_read_waits(ep, waited, NULL));
    ASSERT(waited[0] == 0 && waited[1] == 0);

    OK(peal_ep_destroy(ep));
    OK(peal_context_destroy(context));
    free(x), free(out), free(rows), free(dispatch.handle);
    return NULL;
}
