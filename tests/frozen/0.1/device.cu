// Each device function at each level, and the host functions that need a GPU.
#include "alone.h"

struct Handles {
    peal_group_t group;
    peal_peer_t peer;
    peal_local_t source, signals;
    peal_remote_t to_target, to_signals;
    const peal_list_element_t *list;
    volatile uint64_t *source_words, *target_words;
    bool is_mapped;
};

// A kernel stores the number of the last step that it began, and 0 if all went right.
#define STEP(condition)                                                                                                \
    ++step;                                                                                                            \
    if (!(condition)) {                                                                                                \
        *failed = step;                                                                                                \
        return;                                                                                                        \
    }
#define CALL(call) STEP((call) == PEAL_OK)

#define EVERY_OPERATION(NAME, LEVEL)                                                                                   \
    __global__ void NAME(Handles h, int *failed) {                                                                     \
        const peal_signal_op_t add = PEAL_SIGNAL_OP_ADD;                                                               \
        const peal_cmp_t equal = PEAL_CMP_EQ;                                                                          \
        int step = 0;                                                                                                  \
        uint64_t seen = 0;                                                                                             \
        CALL(peal_put##LEVEL(h.to_target, 0, h.source, 0, 8, 1, PEAL_DEFER));                                          \
        CALL(peal_put_signal##LEVEL(h.to_target, 8, h.source, 8, 8, h.to_signals, 0, add, 1, 1, 0));                   \
        CALL(peal_put_value##LEVEL(h.to_target, 16, 102, 8, 1, 0));                                                    \
        CALL(peal_put_list##LEVEL(h.list, 2, 1, 0));                                                                   \
        CALL(peal_put_list_signal##LEVEL(h.list + 2, 2, h.to_signals, 0, add, 2, 1, 0));                               \
        CALL(peal_put_strided##LEVEL(h.to_target, 56, 16, h.source, 56, 16, 8, 2, 1, 0));                              \
        CALL(peal_put_strided_signal##LEVEL(h.to_target, 64, 16, h.source, 64, 16, 8, 2, h.to_signals, 0, add, 4, 1,   \
                                            0));                                                                       \
        CALL(peal_signal_add##LEVEL(h.to_signals, 0, 8, 1, 0));                                                        \
        CALL(peal_signal_set##LEVEL(h.to_signals, 8, 9, 1, 0));                                                        \
        CALL(peal_wait_signal##LEVEL(h.signals, 0, equal, 15, MINUTE_NS / 10, &seen));                                 \
        bool all_came = seen == 15;                                                                                    \
        for (int n = 0; n < 11; n++) all_came &= h.target_words[n] == 100 + n;                                         \
        STEP(all_came);                                                                                                \
        STEP(peal_fetch_add##LEVEL(h.to_signals, 16, 5, 1, &seen) == PEAL_OK && seen == 0);                            \
        STEP(peal_compare_swap##LEVEL(h.to_signals, 16, 5, 6, 1, &seen) == PEAL_OK && seen == 5);                      \
        CALL(peal_get##LEVEL(h.source, 400, h.to_signals, 8, 16, 1, 0));                                               \
        CALL(peal_flush##LEVEL(h.peer, PEAL_ALL_CHANNELS, MINUTE_NS / 10));                                            \
        STEP(h.source_words[50] == 9 && h.source_words[51] == 6);                                                      \
        CALL(peal_barrier##LEVEL(h.group, MINUTE_NS / 10));                                                            \
        *failed = 0;                                                                                                   \
    }

EVERY_OPERATION(by_thread, )
EVERY_OPERATION(by_warp, _warp)
EVERY_OPERATION(by_block, _block)

__global__ void without_levels(Handles h, int *failed) {
    int step = 0;
    uint64_t seen = 0;
    void *pointer = nullptr;
    STEP(peal_signal_read(h.signals, 8, &seen) == PEAL_OK && seen == 9);
    CALL(peal_signal_reset(h.signals, 8));
    STEP(peal_signal_read(h.signals, 8, &seen) == PEAL_OK && seen == 0);
    STEP(peal_peer_pointer(h.to_target, 8, 8, &pointer) == (h.is_mapped ? PEAL_OK : PEAL_NOT_MAPPED));
    STEP(!h.is_mapped || *static_cast<uint64_t *>(pointer) == 101);
    *failed = 0;
}

static void run(void (*kernel)(Handles, int *), unsigned threads, Handles handles) {
    int failed = -1, *on_gpu;
    EXPECT(!cudaMalloc(&on_gpu, sizeof failed) && !cudaMemcpy(on_gpu, &failed, sizeof failed, cudaMemcpyDefault));
    kernel<<<1, threads>>>(handles, on_gpu);
    EXPECT(!cudaMemcpy(&failed, on_gpu, sizeof failed, cudaMemcpyDefault) && !cudaFree(on_gpu));
    if (failed) fprintf(stderr, "%u threads failed at step %d\n", threads, failed);
    EXPECT(!failed);
}

static void operations(void (*kernel)(Handles, int *), unsigned threads, peal_path_t path) {
    alone_t rank = alone_begin("gpu:0", path);
    peal_local_t source = peal_region_handle(rank.source);
    peal_remote_t to_target = peal_import_handle(rank.to_target);
    peal_list_element_t list[4], *on_gpu;
    for (uint64_t n = 0; n < 4; n++) list[n] = {to_target, 24 + 8 * n, source, 24 + 8 * n, 8};
    EXPECT(!cudaMalloc(&on_gpu, sizeof list) && !cudaMemcpy(on_gpu, list, sizeof list, cudaMemcpyDefault));
    Handles handles = {peal_communicator_handle(rank.communicator),
                       peal_connection_handle(rank.connection),
                       source,
                       peal_region_handle(rank.signals),
                       to_target,
                       peal_import_handle(rank.to_signals),
                       on_gpu,
                       static_cast<uint64_t *>(peal_region_pointer(rank.source)),
                       static_cast<uint64_t *>(peal_region_pointer(rank.target)),
                       path == PEAL_PATH_MAPPED};
    run(kernel, threads, handles);
    run(without_levels, 1, handles);
    EXPECT(!cudaFree(on_gpu));
    alone_end(rank);
}

static void from_a_pool_in_stream_order(peal_path_t path) {
    alone_t rank = alone_begin("gpu:0", path);
    peal_pool_t *pool;
    peal_sharing_t sharing = PEAL_SHARING_FD;
    peal_mode_t mode = PEAL_MODE_TRY;
    DO(peal_pool_create(0, sharing, mode, &pool));
    EXPECT(peal_pool_cuda_pool(pool) && (peal_pool_sharing(pool) == sharing) == !peal_pool_why_fallback(pool));
    DO(peal_pool_set_release_threshold(pool, 1 << 20));
    DO(peal_pool_grant(pool, 0));
    EXPECT(peal_pool_revoke(pool, 0) == PEAL_INVALID_ARGUMENT);

    cudaStream_t stream;
    void *memory;
    peal_region_t *region;
    EXPECT(!cudaStreamCreate(&stream));
    DO(peal_pool_alloc(pool, 8, stream, &memory));
    EXPECT(!cudaMemsetAsync(memory, 1, 8, stream) && !cudaStreamSynchronize(stream));
    DO(peal_register(rank.context, memory, 8, &region));
    DO(peal_stream_put_signal(rank.to_target, 8, region, 0, 8, rank.to_signals, 16, PEAL_SIGNAL_OP_SET, 3, 1, stream));
    DO(peal_stream_wait_signal(rank.signals, 16, PEAL_CMP_GE, 3, MINUTE_NS / 10, stream));
    EXPECT(!cudaStreamSynchronize(stream));
    DO(peal_stream_take_failure(rank.context));
    EXPECT(word_of(rank.target, 1) == 0x0101010101010101);

    DO(peal_deregister(region));
    DO(peal_region_destroy(region));
    DO(peal_pool_free(pool, memory, stream));
    EXPECT(!cudaStreamSynchronize(stream) && !cudaStreamDestroy(stream));
    DO(peal_pool_destroy(pool));
    alone_end(rank);
}

int main() {
    int gpus = 0;
    if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) {
        puts("SKIP[hardware] frozen CUDA program: it was built and started, and found no GPU");
        return 0;
    }
    const peal_path_t paths[] = {PEAL_PATH_MAPPED, PEAL_PATH_LOOPBACK};
    for (peal_path_t path : paths) {
        operations(by_thread, 1, path);
        operations(by_warp, 32, path);
        operations(by_block, 128, path);
        from_a_pool_in_stream_order(path);
    }
    puts("passed");
}
