// The block's puts of pages, compiled for the mapped path alone.
#define PEAL_PATHS PEAL_PATHS_MAPPED
#include "pages.cuh"

int main(int argc, char **argv) {
    Harness harness(argc, argv);
    PealLink::Ranks ranks(PEAL_PATH_MAPPED);
    measure_pages(harness, "peal", PealLink(ranks, 0, COPY_BYTES));
    return harness.exit_code();
}
