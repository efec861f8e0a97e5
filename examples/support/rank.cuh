// One rank of a job on GPU 0: its context, its group, its stream and its memory.
#pragma once
#include "launcher.cuh"
#include "options.cuh"

#include <algorithm>

// Waiting threads are the ones that copy queued arrivals into place, so blocks are as wide as can be.
constexpr unsigned BLOCK_THREADS = 1024, LANES = 32;
constexpr uint64_t PATIENCE_NS = 10'000'000'000;

__device__ inline uint64_t clock_ns() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// A region that every rank has, as one rank's kernels see it.
template <class T> struct Window {
    T *here;
    peal_local_t local;
    peal_remote_t at[MOST_RANKS];
};

struct Job {
    uint32_t ranks;
    peal_path_t path = PEAL_PATH_MAPPED;
    bool as_processes = false;
    // More of peal's settings. The `PEAL_` variables of the environment set the rest.
    std::map<std::string, std::string> settings;

    static Job from(Options &options, uint32_t ranks) {
        bool is_mapped = options.choice("--path", {"mapped", "tcp"}) == "mapped";
        bool as_threads = options.choice("--ranks", {"threads", "processes"}) == "threads";
        return {ranks, is_mapped ? PEAL_PATH_MAPPED : PEAL_PATH_TCP, !as_threads, {}};
    }
};

class Rank {
  public:
    // Runs `work` on every rank of the job.
    static void run(const Job &job, const std::function<void(Rank &)> &work) {
        // Streams that share a hardware queue run in turn, so a waiting rank could hold back the one that it waits for.
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
        Launcher::run(job.ranks, job.as_processes, [&](Launcher &launcher, uint32_t number) {
            Rank rank(job, launcher, number);
            work(rank);
        });
    }

    const uint32_t number;
    cudaStream_t stream;
    Fault *fault;
    uint32_t channels;

    // Every rank calls this in turn. The memory starts as zeros.
    template <class T> Window<T> share(size_t count) {
        peal_region_t *region;
        peal_import_t *imports[MOST_RANKS];
        CHECK(peal_alloc(context_, count * sizeof(T), &region));
        CHECK(peal_communicator_import_all(group_, region, imports));
        regions_.push_back(region);
        Window<T> window{static_cast<T *>(peal_region_pointer(region)), peal_region_handle(region), {}};
        for (uint32_t other = 0; other < job_.ranks; other++) {
            peal_path_t path;
            CHECK(peal_import_path(imports[other], &path));
            if (path != job_.path) fail("an import took another path", peal_path_string(path));
            window.at[other] = peal_import_handle(imports[other]);
            imports_.push_back(imports[other]);
        }
        return window;
    }

    // Zeros that only this rank uses.
    template <class T> T *allocate(size_t count) {
        void *memory;
        CHECK(cudaMalloc(&memory, count * sizeof(T)));
        CHECK(cudaMemsetAsync(memory, 0, count * sizeof(T), stream));
        allocations_.push_back(memory);
        return static_cast<T *>(memory);
    }

    template <class T> T *upload(const std::vector<T> &values) {
        T *memory = allocate<T>(values.size());
        CHECK(cudaMemcpyAsync(memory, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice, stream));
        finish();
        return memory;
    }

    template <class T> std::vector<T> download(const T *memory, size_t count) {
        std::vector<T> values(count);
        CHECK(cudaMemcpyAsync(values.data(), memory, count * sizeof(T), cudaMemcpyDeviceToHost, stream));
        finish();
        return values;
    }

    // How many blocks this rank may launch. Ranks that wait for each other must all fit on the GPU at once, and two
    // multiprocessors are left for the kernel with which peal delivers when nobody waits.
    unsigned blocks(unsigned wanted) const {
        int multiprocessors;
        CHECK(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
        return std::clamp((multiprocessors - 2) / int(job_.ranks), 1, int(wanted));
    }

    // CUDA loads a kernel at its first launch, and that waits for running kernels, which may be waiting for this one.
    template <class Kernel> static void load(Kernel *kernel) {
        cudaFuncAttributes attributes;
        CHECK(cudaFuncGetAttributes(&attributes, kernel));
    }

    // Waits for this rank's stream, and ends the program if a kernel reports a fault.
    void finish() {
        CHECK(cudaEventRecord(finished_, stream));
        wait_for(finished_);
    }

    // Waits until every rank has got this far.
    void barrier() { launcher_.barrier(); }

    void meet() {
        finish();
        barrier();
    }

    // Call once an iteration. It keeps the stream busy, but so short that a launch never has to wait for room.
    void pace() {
        constexpr uint32_t STRETCH = 32;
        if (++paced_ % STRETCH != 0) return;
        if (paced_ > STRETCH) wait_for(stretch_);
        CHECK(cudaEventRecord(stretch_, stream));
    }

    // A graph of what `launch` puts on the stream.
    cudaGraphExec_t capture(const std::function<void()> &launch) {
        cudaGraph_t graph;
        cudaGraphExec_t replay;
        CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
        launch();
        CHECK(cudaStreamEndCapture(stream, &graph));
        CHECK(cudaGraphInstantiate(&replay, graph, 0));
        CHECK(cudaGraphDestroy(graph));
        CHECK(cudaGraphUpload(replay, stream));
        graphs_.push_back(replay);
        return replay;
    }

    void print_times(const std::string &what, std::vector<uint64_t> ns) const {
        std::sort(ns.begin(), ns.end());
        std::printf("%s: exact on %s, %u %s, queue depth %u: p50 %.1f us, p99 %.1f us\n", what.c_str(),
                    peal_path_string(job_.path), job_.ranks, job_.as_processes ? "processes" : "threads", queue_depth_,
                    ns[ns.size() / 2] / 1e3, ns[ns.size() * 99 / 100] / 1e3);
        std::fflush(stdout);
    }

    // The times between readings of `clock_ns`.
    std::vector<uint64_t> periods(const uint64_t *readings, size_t count) {
        std::vector<uint64_t> ns = download(readings, count);
        for (size_t i = 0; i + 1 < count; i++) ns[i] = ns[i + 1] - ns[i];
        ns.pop_back();
        return ns;
    }

  private:
    Rank(const Job &job, Launcher &launcher, uint32_t number) : number(number), job_(job), launcher_(launcher) {
        peal_config_t *config;
        CHECK(peal_config_create(&config));
        CHECK(peal_config_set(config, "device", "gpu:0"));
        CHECK(peal_config_set(config, "peers", std::to_string(job.ranks).c_str()));
        CHECK(peal_config_set(config, "mapped", job.path == PEAL_PATH_MAPPED ? "yes" : "no"));
        CHECK(peal_config_set(config, "loopback", "no"));
        CHECK(peal_config_set(config, "tcp", "yes"));
        for (const auto &[name, value] : job.settings) CHECK(peal_config_set(config, name.c_str(), value.c_str()));
        channels = setting(config, "channels");
        queue_depth_ = setting(config, "queue_depth");
        CHECK(peal_context_create(config, &context_));
        CHECK(peal_config_destroy(config));
        CHECK(peal_communicator_create(context_, number, job.ranks, all_gather, this, &group_));

        CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        for (cudaEvent_t *event : {&finished_, &stretch_})
            CHECK(cudaEventCreateWithFlags(event, cudaEventDisableTiming));
        CHECK(cudaMallocHost(&fault, sizeof(Fault)));
        *fault = {};
    }

    ~Rank() {
        // Kernels wait for all that is sent to them, so nothing is in flight once all have ended.
        meet();
        for (peal_import_t *imported : imports_) CHECK(peal_import_destroy(imported));
        barrier();
        for (peal_region_t *region : regions_) CHECK(peal_region_destroy(region));
        CHECK(peal_communicator_destroy(group_));
        barrier();
        CHECK(peal_context_destroy(context_));
        for (cudaGraphExec_t graph : graphs_) CHECK(cudaGraphExecDestroy(graph));
        for (void *memory : allocations_) CHECK(cudaFree(memory));
        for (cudaEvent_t event : {finished_, stretch_}) CHECK(cudaEventDestroy(event));
        CHECK(cudaFreeHost(fault));
        CHECK(cudaStreamDestroy(stream));
    }

    static int all_gather(const void *mine, void *all, size_t size, void *self) {
        Rank *rank = static_cast<Rank *>(self);
        return rank->launcher_.all_gather(rank->number, mine, all, size) ? 0 : 1;
    }

    static uint32_t setting(const peal_config_t *config, const char *name) {
        char text[32];
        size_t size;
        CHECK(peal_config_get(config, name, text, sizeof text, &size));
        return std::atoi(text);
    }

    void wait_for(cudaEvent_t event) {
        check(cudaGetLastError(), "a launch");
        for (;; usleep(50)) {
            cudaError_t state = cudaEventQuery(event);
            if (__atomic_load_n(&fault->line, __ATOMIC_ACQUIRE) != 0)
                fail("a kernel of rank " + std::to_string(number), fault->describe());
            if (state != cudaErrorNotReady) return check(state, "a kernel");
            // "Not ready" must not pass for a launch's error.
            cudaGetLastError();
        }
    }

    const Job &job_;
    Launcher &launcher_;
    peal_context_t *context_;
    peal_communicator_t *group_;
    cudaEvent_t finished_, stretch_;
    uint32_t queue_depth_, paced_ = 0;
    std::vector<peal_region_t *> regions_;
    std::vector<peal_import_t *> imports_;
    std::vector<void *> allocations_;
    std::vector<cudaGraphExec_t> graphs_;
};
