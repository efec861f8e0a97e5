// Each rank sends a message to every rank through a window. The ranks are threads; mpirun would make them processes.
//
//   nvcc examples/exchange.cu -Iinclude -Ltarget/release -lpeal
#include "support/launcher.cuh"

constexpr uint32_t RANKS = 4, WORDS = 1000;
constexpr uint64_t TIMEOUT_NS = 5'000'000'000;

// Each rank's part of the window.
struct Part {
    uint64_t arrived; // A signal: how many messages have come.
    uint32_t outbox[WORDS], inbox[RANKS][WORDS], faults;
};

__global__ void __launch_bounds__(WORDS) exchange(peal_window_t window, peal_group_t group) {
    Part *mine = static_cast<Part *>(peal_window_pointer(window));
    const uint32_t me = peal_window_rank(window), size = peal_window_size(window), i = threadIdx.x;
    bool ok = true;
    mine->outbox[i] = me * WORDS + i;
    for (uint32_t peer = 0; peer < size; peer++) {
        const peal_remote_t theirs = peal_window_at(window, peer);
        ok &= peal_put_signal_block(theirs, offsetof(Part, inbox) + me * sizeof mine->outbox, peal_window_local(window),
                                    offsetof(Part, outbox), sizeof mine->outbox, theirs, offsetof(Part, arrived),
                                    PEAL_SIGNAL_OP_ADD, 1, /*channel*/ 0, /*flags*/ 0) == PEAL_OK;
    }
    ok &= peal_wait_signal_block(window, offsetof(Part, arrived), PEAL_CMP_EQ, size, TIMEOUT_NS, nullptr) == PEAL_OK;
    for (uint32_t peer = 0; peer < size; peer++) ok &= mine->inbox[peer][i] == peer * WORDS + i;
    // No rank leaves while another still waits.
    if (peal_barrier_block(group, TIMEOUT_NS) != PEAL_OK || !ok) atomicAdd(&mine->faults, 1);
}

int main() {
    Launcher::run(RANKS, /*as processes*/ false, [](Launcher &launcher, uint32_t rank) {
        peal_context_t *context;
        peal_win_t *win;
        CHECK(peal_context_create(nullptr, &context));
        peal_communicator_t *group = launcher.form_group(context, rank);
        CHECK(peal_win_alloc(group, sizeof(Part), &win));

        exchange<<<1, WORDS, 0, cudaStreamPerThread>>>(peal_win_handle(win), peal_communicator_handle(group));
        CHECK(cudaGetLastError());
        CHECK(cudaStreamSynchronize(cudaStreamPerThread));
        uint32_t faults;
        peal_path_t path;
        CHECK(peal_region_read(peal_win_region(win), offsetof(Part, faults), &faults, sizeof faults));
        CHECK(peal_import_path(peal_win_import(win, (rank + 1) % RANKS), &path));
        if (faults != 0) fail("the exchange", "a call failed, or a word is wrong");
        std::printf("%s: rank %u has every message\n", peal_path_string(path), rank);

        CHECK(peal_win_destroy(win));
        CHECK(peal_communicator_destroy(group));
        CHECK(peal_context_destroy(context));
    });
}
