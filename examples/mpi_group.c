/* A group under mpirun: each rank puts a word into every rank's table. MPI only introduces the ranks to each other.
 *
 *   mpicc mpi_group.c $(pkg-config --cflags --libs peal) -o mpi_group && PEAL_DEVICE=cpu mpirun -n 4 ./mpi_group
 */
#include <mpi.h>

#include "check_status.h"

#define TIMEOUT_NS UINT64_C(30000000000)

static int all_gather(const void *mine, void *all, size_t size, void *world) {
    return MPI_Allgather(mine, (int)size, MPI_BYTE, all, (int)size, MPI_BYTE, *(MPI_Comm *)world);
}

static uint64_t greeting(int from, int to) { return (uint64_t)(from + 1) << 32 | (uint64_t)to; }

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm world = MPI_COMM_WORLD;
    int rank, size;
    MPI_Comm_rank(world, &rank);
    MPI_Comm_size(world, &size);

    peal_context_t *context;
    peal_communicator_t *group;
    peal_region_t *table;
    peal_import_t *tables[size];
    CHECK(peal_context_create(NULL, &context));
    CHECK(peal_communicator_create(context, rank, size, all_gather, &world, &group));
    CHECK(peal_alloc(context, size * sizeof(uint64_t), &table));
    CHECK(peal_communicator_import_all(group, table, tables));

    for (int to = 0; to < size; to++)
        CHECK(peal_host_put_value(tables[to], rank * sizeof(uint64_t), greeting(rank, to), sizeof(uint64_t), 0, 0));
    /* A barrier flushes, so past it every rank's word is here. */
    CHECK(peal_host_barrier(group, TIMEOUT_NS));

    uint64_t words[size];
    CHECK(peal_region_read(table, 0, words, sizeof words));
    int right = 0;
    for (int from = 0; from < size; from++) right += words[from] == greeting(from, rank);
    peal_path_t path;
    CHECK(peal_import_path(tables[(rank + 1) % size], &path));
    printf("rank %d: %d of %d words arrived; the next rank is over %s\n", rank, right, size, peal_path_string(path));

    /* A region can go once no rank has an import of it. */
    for (int to = 0; to < size; to++) CHECK(peal_import_destroy(tables[to]));
    CHECK(peal_host_barrier(group, TIMEOUT_NS));
    CHECK(peal_region_destroy(table));
    CHECK(peal_communicator_destroy(group));
    CHECK(peal_context_destroy(context));
    MPI_Finalize();
    return right != size;
}
