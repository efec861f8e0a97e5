// Times one kernel of each rank, which the ranks replay from graphs side by side.
#pragma once

#include "../../examples/support/rank.cuh"
#include "raw.cuh"

// Runs `measure` once, with every rank of the job standing by. `prepare` runs on each first.
template <class Prepare, class Measure> void with_ranks(const Job &job, Prepare prepare, Measure measure) {
    std::vector<Rank *> ranks(job.ranks);
    Rank::run(job, [&](Rank &rank) {
        prepare(*(ranks[rank.number] = &rank));
        rank.meet();
        if (rank.number == 0) measure(ranks);
        rank.barrier();
    });
}

// Microseconds for each `launch(rank)`. A rank's `finish` ends the program if one of its kernels reports a fault.
template <class Launch, class Verify>
void measure_replays(Harness &harness, const Label &label, const std::vector<Rank *> &ranks, Launch launch,
                     Verify verify) {
    constexpr unsigned LAUNCHES = 100, REPLAYS = 4;
    if (!harness.wants(label)) return;
    std::vector<cudaGraphExec_t> graphs;
    for (Rank *rank : ranks) {
        graphs.push_back(rank->capture([&] {
            for (unsigned i = 0; i < LAUNCHES; i++) launch(*rank);
        }));
    }
    cudaEvent_t start, end;
    CUDA(cudaEventCreate(&start));
    CUDA(cudaEventCreate(&end));
    harness.measure(label, [&] {
        // The first replay is not timed: the ranks start apart.
        for (unsigned replay = 0; replay <= REPLAYS; replay++) {
            for (Rank *rank : ranks) CUDA(cudaGraphLaunch(graphs[rank->number], rank->stream));
            if (replay == 0 || replay == REPLAYS) CUDA(cudaEventRecord(replay == 0 ? start : end, ranks[0]->stream));
        }
        for (Rank *rank : ranks) verify(*rank);
        for (Rank *rank : ranks) rank->finish();
        float ms;
        CUDA(cudaEventElapsedTime(&ms, start, end));
        return Sample{ms * 1e3 / (LAUNCHES * REPLAYS), ""};
    });
    CUDA(cudaEventDestroy(start));
    CUDA(cudaEventDestroy(end));
}
