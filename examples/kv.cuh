// The kernels of a KV-cache transfer. The decoding rank says where it has free pages, and the prefilling rank puts a
// request's pages there, with one list put and one signal for each plane of a layer.
#pragma once
#include "support/rank.cuh"

#include <numeric>
#include <random>

constexpr uint32_t PREFILL = 0, DECODE = 1, KV_RANKS = 2;
// Each layer has two planes, K and V, of `POOL_PAGES` each. A request has the same `PAGES` of every plane.
constexpr uint32_t LAYERS = 32, PLANES = 2 * LAYERS, POOL_PAGES = 160, PAGES = 128, PAGE_BYTES = 32 << 10;
constexpr uint32_t PAGE_VECTORS = PAGE_BYTES / sizeof(uint4);
constexpr uint64_t MOVED_BYTES = uint64_t(PLANES) * PAGES * PAGE_BYTES;
constexpr uint32_t BLANK = ~0u;

__host__ __device__ constexpr uint64_t page_offset(uint32_t plane, uint32_t page) {
    return uint64_t(plane * POOL_PAGES + page) * PAGE_BYTES;
}

// One transfer's page tables.
struct Tables {
    uint32_t from[PAGES], to[PAGES];
    // For the check: which of the prefilling rank's pages each of the decoding rank's holds afterwards, or `BLANK`.
    uint32_t holds[POOL_PAGES];
};

// What a rank's peer writes, besides the cache.
struct Mailbox {
    uint64_t requests, layers[LAYERS]; // Signals: how many requests, and planes of each layer, have arrived.
    uint32_t to[PAGES];
};

// Random tables for each transfer. Both ranks draw the same, but `to` reaches the prefilling rank only by a put.
inline std::vector<Tables> draw_tables(uint32_t transfers) {
    std::mt19937 random(1);
    std::vector<uint32_t> pages(POOL_PAGES);
    std::iota(pages.begin(), pages.end(), 0);
    Tables tables;
    std::fill_n(tables.holds, POOL_PAGES, BLANK);
    std::vector<Tables> all;
    while (all.size() < transfers) {
        for (uint32_t *table : {tables.from, tables.to}) {
            std::shuffle(pages.begin(), pages.end(), random);
            std::copy_n(pages.begin(), PAGES, table);
        }
        for (uint32_t i = 0; i < PAGES; i++) tables.holds[tables.to[i]] = tables.from[i];
        all.push_back(tables);
    }
    return all;
}

// Sixteen bytes of the prefilling rank's cache, which no other sixteen equal.
__device__ inline uint4 content(uint64_t vector) {
    return make_uint4(vector, hash(1, vector), hash(2, vector), hash(3, vector));
}

__device__ inline bool equal(uint4 a, uint4 b) { return a.x == b.x && a.y == b.y && a.z == b.z && a.w == b.w; }

__global__ void fill_cache(uint4 *cache) {
    const uint32_t vectors = PLANES * POOL_PAGES * PAGE_VECTORS;
    for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < vectors; i += gridDim.x * blockDim.x)
        cache[i] = content(i);
}

// One rank's side of the transfers.
struct Kv {
    Kv(Rank &self, uint32_t transfers) : Kv(self, transfers, self.share(page_offset(PLANES, 0))) {}

    Kv(Rank &self, uint32_t transfers, const peal_win_t *pages)
        : cache(peal_win_handle(pages)), mailbox(peal_win_handle(self.share(sizeof(Mailbox)))),
          pages(part_of<uint4>(pages)), tables(self.upload(draw_tables(transfers))),
          requested_ns(self.allocate<uint64_t>(transfers)), arrived_ns(self.allocate<unsigned long long>(transfers)),
          fault(self.fault), channels(self.channels), blocks(self.blocks(PLANES)) {
        if (self.number == PREFILL) fill_cache<<<blocks, BLOCK_THREADS, 0, self.stream>>>(this->pages);
    }

    peal_window_t cache, mailbox;
    uint4 *pages;
    const Tables *tables;
    uint64_t *requested_ns;
    unsigned long long *arrived_ns;
    Fault *fault;
    uint32_t channels, blocks;
};

__device__ inline uint64_t layer_signal(uint32_t layer) { return offsetof(Mailbox, layers) + layer * sizeof(uint64_t); }

// The decoding rank sends its page table. One warp.
__global__ void request_pages(Kv kv, uint32_t transfer) {
    if (threadIdx.x == 0) kv.requested_ns[transfer] = clock_ns();
    for (uint32_t i = threadIdx.x; i < PAGES; i += LANES)
        part_of<Mailbox>(kv.mailbox)->to[i] = kv.tables[transfer].to[i];
    const peal_remote_t mailbox = peal_window_at(kv.mailbox, PREFILL);
    const uint64_t table = offsetof(Mailbox, to);
    kv.fault->check(peal_put_signal_warp(mailbox, table, peal_window_local(kv.mailbox), table, sizeof(Mailbox::to),
                                         mailbox, offsetof(Mailbox, requests), PEAL_SIGNAL_OP_ADD, 1, 0, 0),
                    transfer);
}

// The prefilling rank waits for that table. Then a block makes a plane's list from the two tables, and puts it.
__global__ void __launch_bounds__(BLOCK_THREADS) send_layers(Kv kv, uint32_t transfer) {
    __shared__ peal_list_element_t list[PAGES];
    const peal_remote_t cache = peal_window_at(kv.cache, DECODE), mailbox = peal_window_at(kv.mailbox, DECODE);
    kv.fault->check(
        peal_wait_signal_block(kv.mailbox, offsetof(Mailbox, requests), PEAL_CMP_GT, transfer, PATIENCE_NS, nullptr),
        transfer);
    for (uint32_t plane = blockIdx.x; plane < PLANES; plane += gridDim.x) {
        if (const uint32_t nth = threadIdx.x; nth < PAGES) {
            list[nth] = {cache, page_offset(plane, part_of<Mailbox>(kv.mailbox)->to[nth]), peal_window_local(kv.cache),
                         page_offset(plane, kv.tables[transfer].from[nth]), PAGE_BYTES};
        }
        kv.fault->check(peal_put_list_signal_block(list, PAGES, mailbox, layer_signal(plane / 2), PEAL_SIGNAL_OP_ADD, 1,
                                                   plane % kv.channels, 0),
                        transfer);
    }
}

// Left to itself, an H100 crowds some blocks onto multiprocessors that share one way to memory, and those finish a
// fifth later than the rest. In clusters of four they lie evenly.
inline void launch_send_layers(const Kv &kv, uint32_t transfer, cudaStream_t stream) {
    constexpr unsigned CLUSTER = 4;
    int has_clusters;
    CHECK(cudaDeviceGetAttribute(&has_clusters, cudaDevAttrClusterLaunch, 0));
    cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {CLUSTER, 1, 1};
    const unsigned attributes = has_clusters && kv.blocks % CLUSTER == 0;
    const cudaLaunchConfig_t launch{kv.blocks, BLOCK_THREADS, 0, stream, &cluster, attributes};
    CHECK(cudaLaunchKernelEx(&launch, send_layers, kv, transfer));
}

// A block waits for a layer, and checks every page of it in the same kernel: those that were not listed too.
__global__ void __launch_bounds__(BLOCK_THREADS) receive_layers(Kv kv, uint32_t transfer) {
    for (uint32_t layer = blockIdx.x; layer < LAYERS; layer += gridDim.x) {
        kv.fault->check(peal_wait_signal_block(kv.mailbox, layer_signal(layer), PEAL_CMP_GE, 2 * (transfer + 1),
                                               PATIENCE_NS, nullptr),
                        transfer);
        if (threadIdx.x == 0) atomicMax(&kv.arrived_ns[transfer], clock_ns());
        bool is_right = true;
        for (uint32_t nth = threadIdx.x / LANES; nth < 2 * POOL_PAGES; nth += blockDim.x / LANES) {
            const uint32_t plane = 2 * layer + nth / POOL_PAGES, page = nth % POOL_PAGES;
            const uint32_t source = kv.tables[transfer].holds[page];
            const uint4 *found = kv.pages + page_offset(plane, page) / sizeof(uint4);
            for (uint32_t i = threadIdx.x % LANES; i < PAGE_VECTORS; i += LANES)
                is_right &= equal(found[i],
                                  source == BLANK ? uint4{} : content(page_offset(plane, source) / sizeof(uint4) + i));
        }
        kv.fault->check_data(is_right, transfer);
    }
}
