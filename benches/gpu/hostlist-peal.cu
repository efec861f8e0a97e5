// `hostlist`: microseconds from a host's call until 8,192 scattered pages of 32 KiB are there, on the mapped path; and
// for one contiguous cudaMemcpy of as many bytes. The mode `10x` has ten times the pages. Bench `hostlist-memory` is
// what a context's first transfer of that size adds to the process's resident memory.
#define PEAL_PATHS PEAL_PATHS_MAPPED
#include "peal_link.cuh"

#include <chrono>
#include <fstream>
#include <numeric>
#include <random>

constexpr uint64_t PAGE_BYTES = 32 << 10, PAGE_WORDS = PAGE_BYTES / sizeof(uint64_t);

// A block for each page. Null indices mean all pages in order.
__global__ void fill_pages(uint64_t *pages) {
    for (uint64_t word = blockIdx.x * PAGE_WORDS + threadIdx.x; word < (blockIdx.x + 1) * PAGE_WORDS;
         word += blockDim.x)
        pages[word] = pattern(word);
}

__global__ void check_pages(const uint64_t *pages, const uint32_t *to, const uint32_t *from, Outcome *outcome) {
    const uint64_t here = to ? to[blockIdx.x] : blockIdx.x, there = from ? from[blockIdx.x] : blockIdx.x;
    for (uint64_t word = threadIdx.x; word < PAGE_WORDS; word += blockDim.x)
        if (pages[here * PAGE_WORDS + word] != pattern(there * PAGE_WORDS + word)) atomicAdd(&outcome->wrong, 1);
}

double resident_mib() {
    double size, resident;
    std::ifstream("/proc/self/statm") >> size >> resident;
    return resident * sysconf(_SC_PAGESIZE) / (1 << 20);
}

void measure_lists(Harness &harness, uint32_t count, const char *mode) {
    PealLink::Ranks ranks(PEAL_PATH_MAPPED);
    const uint64_t bytes = count * PAGE_BYTES;
    const auto ours = own(peal_region_destroy, peal_alloc, ranks.contexts[0].get(), bytes),
               theirs = own(peal_region_destroy, peal_alloc, ranks.contexts[1].get(), bytes);
    const std::vector<char> address = bytes_of(peal_context_address, ranks.contexts[1]);
    const std::vector<char> key = bytes_of(peal_region_key, theirs);
    const auto peer =
        own(peal_connection_destroy, peal_connect, ranks.contexts[0].get(), address.data(), address.size());
    const auto imported = own(peal_import_destroy, peal_import, peer.get(), key.data(), key.size());

    std::mt19937 random(1);
    std::vector<uint32_t> to(count), from(count);
    for (auto *indices : {&to, &from}) {
        std::iota(indices->begin(), indices->end(), 0);
        std::shuffle(indices->begin(), indices->end(), random);
    }
    DeviceArray<uint32_t> gpu_to(count), gpu_from(count);
    gpu_to.write(to);
    gpu_from.write(from);
    std::vector<peal_host_element_t> puts;
    std::vector<peal_host_get_element_t> gets;
    std::vector<peal_local_page_t> near;
    std::vector<peal_remote_page_t> far;
    for (uint32_t i = 0; i < count; i++) {
        puts.push_back({imported.get(), to[i] * PAGE_BYTES, ours.get(), from[i] * PAGE_BYTES, PAGE_BYTES});
        gets.push_back({ours.get(), to[i] * PAGE_BYTES, imported.get(), from[i] * PAGE_BYTES, PAGE_BYTES});
        near.push_back({ours.get(), i * PAGE_BYTES, PAGE_BYTES});
        far.push_back({imported.get(), i * PAGE_BYTES, PAGE_BYTES});
    }
    const auto local = own(peal_prepared_destroy, peal_prepare_local, ranks.contexts[0].get(), near.data(), count);
    const auto remote = own(peal_prepared_destroy, peal_prepare_remote, peer.get(), far.data(), count);

    cudaStream_t stream;
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    DeviceArray<Outcome> outcome(1);
    double added_mib = -1;
    auto measure = [&](const std::string &name, const std::string &impl, auto move) {
        const bool is_get = name == "get", is_list = impl == "peal";
        auto *src = static_cast<uint64_t *>(peal_region_pointer((is_get ? theirs : ours).get()));
        auto *dst = static_cast<uint64_t *>(peal_region_pointer((is_get ? ours : theirs).get()));
        harness.measure({"hostlist", name, mode, impl, "us"}, [&] {
            outcome.clear();
            CUDA(cudaMemset(dst, 0, bytes));
            fill_pages<<<count, 256>>>(src);
            CUDA(cudaDeviceSynchronize());
            const double before_mib = added_mib < 0 ? resident_mib() : 0;
            const auto started = std::chrono::steady_clock::now();
            move(dst, src);
            const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - started;
            if (is_list && added_mib < 0) added_mib = resident_mib() - before_mib;
            check_pages<<<count, 256>>>(dst, is_list ? gpu_to.get() : nullptr, is_list ? gpu_from.get() : nullptr,
                                        outcome.get());
            return Sample{time.count(), outcome.front().fault()};
        });
    };
    peal_posted_t posted{};
    auto finish = [&](peal_status_t status) {
        PEAL(status);
        if (posted.protocol != PEAL_LIST_PROTOCOL_BATCH) die("hostlist", "the list took another protocol");
        PEAL(peal_request_wait(&posted.request, TIMEOUT_NS));
        PEAL(peal_request_release(&posted.request));
    };
    measure("put", "peal",
            [&](auto...) { finish(peal_host_put_list(peer.get(), puts.data(), count, nullptr, &posted)); });
    measure("put", "memcpy", [&](void *dst, void *src) {
        CUDA(cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDeviceToDevice, stream));
        CUDA(cudaStreamSynchronize(stream));
    });
    measure("get", "peal",
            [&](auto...) { finish(peal_host_get_list(peer.get(), gets.data(), count, nullptr, &posted)); });
    measure("prepared", "peal", [&](auto...) {
        finish(peal_host_transfer(remote.get(), to.data(), local.get(), from.data(), count, nullptr, &posted));
    });
    measure("stream", "peal", [&](auto...) {
        PEAL(peal_stream_transfer(remote.get(), gpu_to.get(), local.get(), gpu_from.get(), count, nullptr, stream));
        CUDA(cudaStreamSynchronize(stream));
    });
    if (added_mib >= 0)
        harness.measure({"hostlist-memory", "put", mode, "peal", "MiB"}, [&] { return Sample{added_mib, ""}; });
    PEAL(peal_stream_take_failure(ranks.contexts[0].get()));
    CUDA(cudaStreamDestroy(stream));
}

int main(int argc, char **argv) {
    Harness harness(argc, argv);
    measure_lists(harness, 8192, "");
    measure_lists(harness, 81920, "10x");
    return harness.exit_code();
}
