// Ranks pass a buffer round a ring, in stream order and from a CUDA graph, with a barrier in a kernel between rounds.
// Each rank is a thread here; under mpirun it would be a process, and the all-gather MPI_Allgather.
//
//   nvcc examples/ring.cu -Iinclude -Ltarget/release -lpeal
#include "support/launcher.cuh"

constexpr uint32_t RANKS = 2, ROUNDS = 20;
constexpr uint64_t WORDS = 300001, BYTES = WORDS * sizeof(uint32_t);
constexpr uint64_t TIMEOUT_NS = 5000000000;

// Each rank's part of the window.
struct Part {
    uint64_t flag;
    uint32_t outbox[WORDS], inbox[WORDS];
};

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
__global__ void verify(const uint32_t *inbox, peal_local_t flag, uint32_t sender, peal_group_t group, Tally *tally) {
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

static void run(Launcher &launcher, uint32_t rank, peal_path_t path) {
    peal_config_t *config;
    peal_context_t *context;
    CHECK(peal_config_create(&config));
    CHECK(peal_config_set(config, "device", "gpu"));
    CHECK(peal_config_set(config, "mapped", path == PEAL_PATH_MAPPED ? "yes" : "no"));
    CHECK(peal_config_set(config, "loopback", "no"));
    CHECK(peal_context_create(config, &context));
    peal_communicator_t *group = launcher.form_group(context, rank);

    peal_win_t *win;
    CHECK(peal_win_alloc(group, sizeof(Part), &win));
    const peal_region_t *mine = peal_win_region(win);
    const peal_import_t *next = peal_win_import(win, (rank + 1) % RANKS);
    Part *part = static_cast<Part *>(peal_region_pointer(mine));
    peal_path_t taken;
    CHECK(peal_import_path(next, &taken));
    if (taken != path) fail("an import took another path", peal_path_string(taken));

    Tally *tally, result;
    cudaStream_t stream;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaMalloc(&tally, sizeof(Tally)));
    CHECK(cudaMemsetAsync(tally, 0, sizeof(Tally), stream));
    auto round = [&] {
        fill<<<1, 512, 0, stream>>>(part->outbox, rank, tally);
        CHECK(peal_stream_put_signal(next, offsetof(Part, inbox), mine, offsetof(Part, outbox), BYTES, next, 0,
                                     PEAL_SIGNAL_OP_ADD, 1, 0, stream));
        CHECK(peal_stream_wait_signal(mine, 0, PEAL_CMP_EQ, 1, TIMEOUT_NS, stream));
        verify<<<1, 512, 0, stream>>>(part->inbox, peal_region_handle(mine), (rank + RANKS - 1) % RANKS,
                                      peal_communicator_handle(group), tally);
    };
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    round();
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&replay, graph, 0));
    CHECK(cudaGraphUpload(replay, stream));

    // Nothing has been sent yet, so this wait times out, and says so once. Until then signals are held back: this one
    // would make every later wait miss its value.
    CHECK(peal_stream_wait_signal(mine, 0, PEAL_CMP_EQ, 1, 1000, stream));
    CHECK(peal_stream_put_signal(next, 0, mine, 0, 0, next, 0, PEAL_SIGNAL_OP_ADD, 2, 0, stream));
    CHECK(cudaStreamSynchronize(stream));
    if (peal_stream_take_failure(context) != PEAL_TIMED_OUT) fail("the wait", "it did not time out");

    // Ranks that share a GPU must have loaded their kernels, as the graph has, before any of them waits.
    CHECK(peal_host_barrier(group, TIMEOUT_NS));
    for (uint32_t i = 0; i < ROUNDS; i++) {
        if (i % 2 == 0) {
            CHECK(cudaGraphLaunch(replay, stream));
        } else {
            round();
        }
    }
    CHECK(cudaMemcpyAsync(&result, tally, sizeof(Tally), cudaMemcpyDeviceToHost, stream));
    CHECK(cudaStreamSynchronize(stream));
    CHECK(peal_stream_take_failure(context));
    if (result.rounds != ROUNDS || result.failed_barriers != 0) fail("the ring", "a barrier failed");
    if (result.wrong_words != 0) fail("the ring", "the data is wrong");
    printf("%s: rank %u verified %u rounds of %llu bytes\n", peal_path_string(path), rank, ROUNDS,
           (unsigned long long)BYTES);

    CHECK(peal_host_barrier(group, TIMEOUT_NS));
    CHECK(peal_win_destroy(win));
    CHECK(peal_communicator_destroy(group));
    CHECK(peal_context_destroy(context));
    CHECK(peal_config_destroy(config));
    CHECK(cudaGraphExecDestroy(replay));
    CHECK(cudaGraphDestroy(graph));
    CHECK(cudaStreamDestroy(stream));
    CHECK(cudaFree(tally));
}

int main() {
    for (peal_path_t path : {PEAL_PATH_MAPPED, PEAL_PATH_TCP})
        Launcher::run(RANKS, false, [&](Launcher &launcher, uint32_t rank) { run(launcher, rank, path); });
}
