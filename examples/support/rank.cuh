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

// The first byte of this rank's part of a window.
template <class T> T *part_of(const peal_win_t *win) {
    return static_cast<T *>(peal_region_pointer(peal_win_region(win)));
}

template <class T> __device__ T *part_of(peal_window_t window) { return static_cast<T *>(peal_window_pointer(window)); }

template <class T> __global__ void construct(T *made, peal_window_t window) { *made = T::of(window); }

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
        Launcher::run(job.ranks, job.as_processes, [&](Launcher &launcher, uint32_t number) {
            Rank rank(job, launcher, number);
            work(rank);
        });
    }

    const uint32_t number;
    cudaStream_t stream;
    Fault *fault;
    uint32_t channels;

    peal_group_t group() const { return peal_communicator_handle(group_); }

    // A window of zeros, which lasts as long as the rank. Every rank calls this in turn.
    const peal_win_t *share(size_t bytes) {
        peal_win_t *win;
        CHECK(peal_win_alloc(group_, bytes, &win));
        for (uint32_t other = 0; other < job_.ranks; other++) {
            peal_path_t path;
            CHECK(peal_import_path(peal_win_import(win, other), &path));
            if (path != job_.path) fail("an import took another path", peal_path_string(path));
        }
        return windows_.emplace_back(win);
    }

    // A `T` made from a window by a kernel. Its views stay valid, so later kernels can take them as arguments.
    template <class T> T open(const peal_win_t *win) {
        T *made = allocate<T>(1);
        construct<<<1, 1, 0, stream>>>(made, peal_win_handle(win));
        return download(made, 1)[0];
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
        group_ = launcher.form_group(context_, number);

        CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        for (cudaEvent_t *event : {&finished_, &stretch_})
            CHECK(cudaEventCreateWithFlags(event, cudaEventDisableTiming));
        CHECK(cudaMallocHost(&fault, sizeof(Fault)));
        *fault = {};
    }

    ~Rank() {
        // Kernels wait for all that is sent to them, so nothing is in flight once all have ended.
        meet();
        for (peal_win_t *win : windows_) CHECK(peal_win_destroy(win));
        CHECK(peal_communicator_destroy(group_));
        barrier();
        CHECK(peal_context_destroy(context_));
        for (cudaGraphExec_t graph : graphs_) CHECK(cudaGraphExecDestroy(graph));
        for (void *memory : allocations_) CHECK(cudaFree(memory));
        for (cudaEvent_t event : {finished_, stretch_}) CHECK(cudaEventDestroy(event));
        CHECK(cudaFreeHost(fault));
        CHECK(cudaStreamDestroy(stream));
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
    std::vector<peal_win_t *> windows_;
    std::vector<void *> allocations_;
    std::vector<cudaGraphExec_t> graphs_;
};
