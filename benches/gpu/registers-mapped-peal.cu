// `registers`, when compiled for the mapped path alone.
#define PEAL_PATHS PEAL_PATHS_MAPPED
#include "registers.cuh"

int main(int argc, char **argv) {
    Harness harness(argc, argv);
    measure_registers(harness, "put-view", put<peal_remote_view_t, peal_local_view_t, true>);
    measure_registers(harness, "wait-mapped", wait_for_signal);
    return harness.exit_code();
}
