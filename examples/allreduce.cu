// A one-shot all-reduce of 32 KiB among four ranks, through views. The kernel is in allreduce.cuh.
//
//   nvcc -arch=native examples/allreduce.cu -Iinclude -Ltarget/release -lpeal -o allreduce
//   ./allreduce --path tcp --iterations 20
#include "allreduce.cuh"

int main(int argc, char **argv) {
    Options options(argc, argv);
    const Job job = Job::from(options, REDUCE_RANKS);
    const uint32_t steps = options.iterations(1000);
    options.refuse_the_rest();

    Rank::run(job, [&](Rank &rank) {
        const peal_win_t *win = rank.share(sizeof(ReducePart));
        const ReduceViews views = rank.open<ReduceViews>(win);
        Rank::load(all_reduce<ReduceViews>);
        rank.meet();
        for (uint32_t step = 0; step < steps; step++) {
            all_reduce<<<SLICES, REDUCE_THREADS, 0, rank.stream>>>(part_of<ReducePart>(win), views, rank.number,
                                                                   rank.fault);
            rank.pace();
        }
        rank.meet();
        if (rank.number == 0) std::printf("allreduce, %u steps: exact on %s\n", steps, peal_path_string(job.path));
    });
}
