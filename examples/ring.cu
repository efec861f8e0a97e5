// Ranks pass a buffer round a ring, in stream order and from a CUDA graph, with a barrier in a kernel between rounds.
// Each rank is a thread here; under mpirun it would be a process, and the all-gather MPI_Allgather.
//
//   nvcc examples/ring.cu -Iinclude -Ltarget/release -lpeal
#include <peal.h>
#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

constexpr uint32_t RANKS = 2, ROUNDS = 20;
constexpr uint64_t WORDS = 300001, BYTES = WORDS * sizeof(uint32_t);
constexpr uint64_t TIMEOUT_NS = 5000000000;

#define REQUIRE(condition, why)                                                                                        \
    do {                                                                                                               \
        if (!(condition)) {                                                                                            \
            fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, why);                                           \
            _Exit(1);                                                                                                  \
        }                                                                                                              \
    } while (0)
#define PEAL(call) REQUIRE((call) == PEAL_OK, peal_last_error())
#define CUDA(call) REQUIRE((call) == cudaSuccess, cudaGetErrorString(cudaGetLastError()))

// What a rank's kernels keep between rounds.
struct Tally {
    uint32_t rounds, wrong_words, failed_barriers;
};

__device__ uint32_t word(uint32_t rank, uint32_t round, uint64_t index) {
    return index * 2654435761u + round * RANKS + rank;
}

__global__ void fill(uint32_t *outbox, uint32_t rank, const Tally *tally) {
    for (uint64_t i = threadIdx.x; i < WORDS; i += blockDim.x) outbox[i] = word(rank, tally->rounds, i);
}

// The barrier keeps the sender from overwriting what has not been checked, and frees its outbox.
__global__ void check(const uint32_t *inbox, peal_local_t flag, uint32_t sender, peal_group_t group, Tally *tally) {
    for (uint64_t i = threadIdx.x; i < WORDS; i += blockDim.x) {
        if (inbox[i] != word(sender, tally->rounds, i)) atomicAdd(&tally->wrong_words, 1);
    }
    if (threadIdx.x == 0) peal_signal_reset(flag, 0);
    peal_status_t status = peal_barrier_block(group, TIMEOUT_NS);
    if (threadIdx.x == 0) {
        tally->failed_barriers += status != PEAL_OK;
        tally->rounds++;
    }
}

static pthread_barrier_t step;

static int all_gather(const void *mine, void *all, size_t size, void *rank) {
    static const void *parts[RANKS];
    parts[*static_cast<uint32_t *>(rank)] = mine;
    pthread_barrier_wait(&step);
    for (uint32_t other = 0; other < RANKS; other++)
        memcpy(static_cast<char *>(all) + other * size, parts[other], size);
    pthread_barrier_wait(&step);
    return 0;
}

static void run(uint32_t rank, peal_path_t path) {
    peal_config_t *config;
    peal_context_t *context;
    peal_communicator_t *group;
    PEAL(peal_config_create(&config));
    PEAL(peal_config_set(config, "device", "gpu"));
    PEAL(peal_config_set(config, "mapped", path == PEAL_PATH_MAPPED ? "yes" : "no"));
    PEAL(peal_config_set(config, "loopback", "no"));
    PEAL(peal_context_create(config, &context));
    PEAL(peal_communicator_create(context, rank, RANKS, all_gather, &rank, &group));

    peal_region_t *outbox, *inbox, *flag;
    peal_import_t *inboxes[RANKS], *flags[RANKS];
    PEAL(peal_alloc(context, BYTES, &outbox));
    PEAL(peal_alloc(context, BYTES, &inbox));
    PEAL(peal_alloc(context, sizeof(uint64_t), &flag));
    PEAL(peal_communicator_import_all(group, inbox, inboxes));
    PEAL(peal_communicator_import_all(group, flag, flags));
    const uint32_t next = (rank + 1) % RANKS, previous = (rank + RANKS - 1) % RANKS;
    peal_path_t taken;
    PEAL(peal_import_path(inboxes[next], &taken));
    REQUIRE(taken == path, peal_path_string(taken));

    Tally *tally, result;
    cudaStream_t stream;
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CUDA(cudaMalloc(&tally, sizeof(Tally)));
    CUDA(cudaMemsetAsync(tally, 0, sizeof(Tally), stream));
    auto round = [&] {
        fill<<<1, 512, 0, stream>>>(static_cast<uint32_t *>(peal_region_pointer(outbox)), rank, tally);
        PEAL(peal_stream_put_signal(inboxes[next], 0, outbox, 0, BYTES, flags[next], 0, PEAL_SIGNAL_OP_ADD, 1, 0,
                                    stream));
        PEAL(peal_stream_wait_signal(flag, 0, PEAL_CMP_EQ, 1, TIMEOUT_NS, stream));
        check<<<1, 512, 0, stream>>>(static_cast<uint32_t *>(peal_region_pointer(inbox)), peal_region_handle(flag),
                                     previous, peal_communicator_handle(group), tally);
    };
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    round();
    CUDA(cudaStreamEndCapture(stream, &graph));
    CUDA(cudaGraphInstantiate(&replay, graph, 0));
    CUDA(cudaGraphUpload(replay, stream));

    // Nothing has been sent yet, so this wait times out, and says so once. Until then signals are held back: this one
    // would make every later wait miss its value.
    PEAL(peal_stream_wait_signal(flag, 0, PEAL_CMP_EQ, 1, 1000, stream));
    PEAL(peal_stream_put_signal(inboxes[next], 0, outbox, 0, 0, flags[next], 0, PEAL_SIGNAL_OP_ADD, 2, 0, stream));
    CUDA(cudaStreamSynchronize(stream));
    REQUIRE(peal_stream_take_failure(context) == PEAL_TIMED_OUT, "the wait did not time out");

    // Ranks that share a GPU must have loaded their kernels, as the graph has, before any of them waits.
    PEAL(peal_host_barrier(group, TIMEOUT_NS));
    for (uint32_t i = 0; i < ROUNDS; i++) {
        if (i % 2 == 0) {
            CUDA(cudaGraphLaunch(replay, stream));
        } else {
            round();
        }
    }
    CUDA(cudaMemcpyAsync(&result, tally, sizeof(Tally), cudaMemcpyDeviceToHost, stream));
    CUDA(cudaStreamSynchronize(stream));
    PEAL(peal_stream_take_failure(context));
    REQUIRE(result.rounds == ROUNDS && result.failed_barriers == 0, "a barrier failed");
    REQUIRE(result.wrong_words == 0, "the data is wrong");
    printf("%s: rank %u verified %u rounds of %llu bytes\n", peal_path_string(path), rank, ROUNDS,
           (unsigned long long)BYTES);

    for (uint32_t other = 0; other < RANKS; other++) {
        PEAL(peal_import_destroy(inboxes[other]));
        PEAL(peal_import_destroy(flags[other]));
    }
    PEAL(peal_host_barrier(group, TIMEOUT_NS));
    for (peal_region_t *region : {outbox, inbox, flag}) PEAL(peal_region_destroy(region));
    PEAL(peal_communicator_destroy(group));
    PEAL(peal_context_destroy(context));
    PEAL(peal_config_destroy(config));
    CUDA(cudaGraphExecDestroy(replay));
    CUDA(cudaGraphDestroy(graph));
    CUDA(cudaStreamDestroy(stream));
    CUDA(cudaFree(tally));
}

int main() {
    // Streams that share a hardware queue run in turn, so a waiting rank could hold back the one that it waits for.
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    pthread_barrier_init(&step, nullptr, RANKS);
    for (peal_path_t path : {PEAL_PATH_MAPPED, PEAL_PATH_TCP}) {
        std::vector<std::thread> ranks;
        for (uint32_t rank = 0; rank < RANKS; rank++) ranks.emplace_back(run, rank, path);
        for (std::thread &rank : ranks) rank.join();
    }
}
