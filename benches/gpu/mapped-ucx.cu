// `copy` and `pingpong` through UCX.
#include "copy.cuh"
#include "pingpong.cuh"
#include "ucx_link.cuh"

int main(int argc, char **argv) {
    Harness harness(argc, argv);
    UcxLink::Ranks ranks;
    measure_round_trip<Level::THREAD, UcxLink>(harness, {"pingpong", "8B", "", "ucx", "us"}, ranks);
    measure_copies(harness, "ucx", UcxLink(ranks, 0, COPY_BYTES));
    return harness.exit_code();
}
