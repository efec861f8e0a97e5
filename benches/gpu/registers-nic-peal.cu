// `registers`, when compiled for the mapped path and a NIC.
#define PEAL_PATHS PEAL_PATHS_MAPPED_AND_NIC
#include "registers.cuh"

int main(int argc, char **argv) {
    Harness harness(argc, argv);
    measure_registers(harness, "put-nic", put<peal_remote_t, peal_local_t, false>);
    measure_registers(harness, "wait-nic", wait_for_signal);
    return harness.exit_code();
}
