// `copy` and `pingpong` over peal's mapped path, and cudaMemcpy on the same buffers.
#include "copy.cuh"
#include "peal_link.cuh"
#include "pingpong.cuh"

int main(int argc, char **argv) {
    Harness harness(argc, argv);
    PealLink::Ranks ranks(PEAL_PATH_MAPPED);
    measure_round_trip<Level::THREAD, PealLink>(harness, {"pingpong", "8B", "", "peal", "us"}, ranks);

    PealLink link(ranks, 0, COPY_BYTES);
    const Buffers &buffers = link.buffers;
    measure_copies(harness, "peal", link);
    measure_copy(harness, "132b-aligned", "memcpy", buffers, 0, [&](Outcome *) {
        CUDA(cudaMemcpyAsync(buffers.dst, buffers.src, buffers.bytes, cudaMemcpyDeviceToDevice));
    });
    return harness.exit_code();
}
