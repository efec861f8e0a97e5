// KV-cache transfer: 8,192 scattered pages of 32 KiB go from a prefilling rank to a decoding one. The time runs from
// the request to the last layer's signal. The kernels are in kv.cuh.
//
//   nvcc -arch=native examples/kv.cu -Iinclude -Ltarget/release -lpeal -o kv
//   ./kv --path tcp --ranks processes --iterations 5
#include "kv.cuh"

int main(int argc, char **argv) {
    Options options(argc, argv);
    const Job job = Job::from(options, KV_RANKS);
    const uint32_t transfers = options.iterations(100);
    options.refuse_the_rest();

    Rank::run(job, [&](Rank &rank) {
        const Kv kv(rank, transfers);
        for (auto kernel : {request_pages, send_layers, receive_layers}) Rank::load(kernel);
        rank.meet();

        for (uint32_t transfer = 0; transfer < transfers; transfer++) {
            if (rank.number == PREFILL) {
                launch_send_layers(kv, transfer, rank.stream);
            } else {
                request_pages<<<1, LANES, 0, rank.stream>>>(kv, transfer);
                receive_layers<<<kv.blocks, BLOCK_THREADS, 0, rank.stream>>>(kv, transfer);
            }
            rank.pace();
        }
        rank.meet();

        if (rank.number != DECODE) return;
        std::vector<uint64_t> ns = rank.download(kv.requested_ns, transfers);
        const std::vector<unsigned long long> arrived = rank.download(kv.arrived_ns, transfers);
        for (uint32_t transfer = 0; transfer < transfers; transfer++) ns[transfer] = arrived[transfer] - ns[transfer];
        rank.print_times("kv, " + std::to_string(transfers) + " transfers of 256 MiB", ns);
    });
}
