// An all-to-all-v: in each step every rank sends each rank a message of another length, which the receiver learns only
// from the sender. Messages are made in shared memory, and each block has a barrier of its own.
//
//   nvcc -arch=native examples/alltoallv.cu -Iinclude -Ltarget/release -lpeal -o alltoallv
//   ./alltoallv --path tcp --iterations 20
#include "support/rank.cuh"

constexpr uint32_t RANKS = 4, MOST_WORDS = 8192, THREADS = 512;

struct alignas(16) Message {
    uint32_t words[MOST_WORDS];
    uint64_t count, step; // `step` is the signal.
};

// Each rank's part of the window. A message passes through its outbox only if the receiver is not mapped.
struct Part {
    Message outbox[RANKS], inbox[RANKS];
};

// Every other length is a multiple of 16 bytes, which an H100 copies with its TMA.
__device__ uint32_t count_of(uint32_t seed) { return hash(seed, MOST_WORDS) % MOST_WORDS & ~(seed % 2 * 3); }

// Block k sends to the rank k places on, and receives from the one k places back. Their blocks k are all that it needs.
__global__ void __launch_bounds__(THREADS, 1)
    all_to_all(peal_window_t window, peal_group_t group, uint32_t steps, Fault *fault) {
    __shared__ alignas(16) uint32_t made[MOST_WORDS];
    const uint32_t me = peal_window_rank(window), to = (me + blockIdx.x) % RANKS,
                   from = (me + RANKS - blockIdx.x) % RANKS;
    const peal_remote_view_t theirs = peal_view(peal_window_at(window, to));
    const peal_local_view_t mine = peal_view(peal_window_local(window));
    const uint64_t there = offsetof(Part, inbox) + me * sizeof(Message),
                   here = offsetof(Part, inbox) + from * sizeof(Message);
    const Message &arrived = part_of<Part>(window)->inbox[from];
    for (uint32_t step = 1; step <= steps; step++) {
        uint32_t seed = (step * RANKS + me) * RANKS + to;
        const uint32_t count = count_of(seed);
        for (uint32_t i = threadIdx.x; i < count; i += THREADS) made[i] = hash(seed, i);
        fault->check(peal_put_shared_block(theirs, there, made, mine, to * sizeof(Message), count * sizeof made[0], 0,
                                           PEAL_DEFER),
                     step);
        fault->check(peal_put_value_signal_block(theirs, there + offsetof(Message, count), count, 8, theirs,
                                                 there + offsetof(Message, step), PEAL_SIGNAL_OP_SET, step, 0, 0),
                     step);

        fault->check(peal_wait_signal_block(peal_window_local(window), here + offsetof(Message, step), PEAL_CMP_EQ,
                                            step, peal_window_peer(window, from), PATIENCE_NS, nullptr),
                     step);
        seed = (step * RANKS + from) * RANKS + me;
        bool is_right = arrived.count == count_of(seed);
        for (uint32_t i = threadIdx.x; i < count_of(seed); i += THREADS) is_right &= arrived.words[i] == hash(seed, i);
        fault->check_data(is_right, step);
        // After this, the inbox and the outbox may be written again.
        fault->check(peal_barrier_block(group, blockIdx.x, PATIENCE_NS), step);
    }
}

int main(int argc, char **argv) {
    Options options(argc, argv);
    const Job job = Job::from(options, RANKS);
    const uint32_t steps = options.iterations(1000);
    options.refuse_the_rest();

    Rank::run(job, [&](Rank &rank) {
        const peal_win_t *win = rank.share(sizeof(Part));
        Rank::load(all_to_all);
        rank.meet();
        all_to_all<<<RANKS, THREADS, 0, rank.stream>>>(peal_win_handle(win), rank.group(), steps, rank.fault);
        rank.meet();
        if (rank.number == 0) std::printf("alltoallv, %u steps: exact on %s\n", steps, peal_path_string(job.path));
    });
}
