// What every benchmark shares: the filter, the watchdog, GPU memory and the result line.
#pragma once

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cuda_runtime.h>
#include <string>
#include <unistd.h>
#include <vector>

// How long any wait in a kernel may take.
constexpr uint64_t TIMEOUT_NS = 2'000'000'000;
constexpr unsigned WARP = 32;

[[noreturn]] inline void die(const char *what, const char *why) {
    fprintf(stderr, "error: %s: %s\n", what, why);
    // A kernel may still be spinning, and the runtime's exit handlers would wait for it.
    _exit(EXIT_FAILURE);
}

#define CUDA(call)                                                                                                     \
    do {                                                                                                               \
        if (cudaError_t error = (call); error != cudaSuccess) die(#call, cudaGetErrorString(error));                   \
    } while (0)

__device__ inline uint64_t now_ns() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// An address decides how far away its slice of the L2 cache is, and so a tenth of a lone thread's speed. Where a few
// addresses decide a figure, each run is the mean over so many places.
constexpr unsigned PLACES = 16;

// A floor that spills would flatter what is measured beside it.
template <class Kernel> void require_no_spill(const char *name, Kernel *kernel) {
    cudaFuncAttributes attributes;
    CUDA(cudaFuncGetAttributes(&attributes, kernel));
    if (attributes.localSizeBytes != 0) die(name, "this floor spills to local memory");
}

// Zeroed GPU memory.
template <class T> class DeviceArray {
  public:
    explicit DeviceArray(size_t count) : count_(count) {
        CUDA(cudaMalloc(&data_, count * sizeof(T)));
        clear();
    }
    DeviceArray(const DeviceArray &) = delete;
    DeviceArray &operator=(const DeviceArray &) = delete;
    ~DeviceArray() { cudaFree(data_); }

    T *get() const { return data_; }
    void clear() { CUDA(cudaMemset(data_, 0, count_ * sizeof(T))); }
    void write(const std::vector<T> &values) {
        CUDA(cudaMemcpy(data_, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
    }
    T front() const {
        T value;
        CUDA(cudaMemcpy(&value, data_, sizeof(T), cudaMemcpyDeviceToHost));
        return value;
    }

  private:
    T *data_;
    size_t count_;
};

// Runs blocks that wait for each other: they are all resident, or the launch fails.
template <class... Arguments>
void run_together(void (*kernel)(Arguments...), unsigned blocks, unsigned threads, Arguments... arguments) {
    void *pointers[] = {&arguments...};
    CUDA(cudaLaunchCooperativeKernel(kernel, blocks, threads, pointers));
    CUDA(cudaDeviceSynchronize());
}

// What the threads of one run report. It starts as zeros.
struct Outcome {
    unsigned long long inverse_of_first_ns, last_ns;
    // The calls that failed, and what one of them returned.
    unsigned failures;
    int status;
    // The requests or the values that were not as they should be.
    unsigned wrong;

    __device__ void started() { atomicMax(&inverse_of_first_ns, ~now_ns()); }
    __device__ void ended() { atomicMax(&last_ns, now_ns()); }
    // Whether a call, which returns 0 for success, succeeded.
    __device__ bool check(int returned) {
        if (returned == 0) return true;
        status = returned;
        atomicAdd(&failures, 1);
        return false;
    }

    double ns() const { return double(last_ns - ~inverse_of_first_ns); }
    std::string fault() const {
        if (failures != 0) return std::to_string(failures) + " calls failed, one with status " + std::to_string(status);
        return wrong != 0 ? std::to_string(wrong) + " wrong or missing" : "";
    }
};

// One run's figure, and what was wrong with the run, if anything.
struct Sample {
    double value;
    std::string fault;
};

struct Label {
    std::string bench, name, mode, impl, unit;

    std::string path() const { return bench + "/" + name + "/" + (mode.empty() ? "" : mode + "/") + impl; }
};

// A benchmark program. If it has arguments, it measures only what has one of them in its `bench/case/mode/impl`.
class Harness {
  public:
    Harness(int argc, char **argv) : filters_(argv + 1, argv + argc) {
        // The peers' own loops have no deadline, and only the end of the process ends their kernels.
        signal(SIGALRM, [](int) {
            [[maybe_unused]] auto written = write(STDERR_FILENO, overdue_, overdue_bytes_);
            _exit(EXIT_FAILURE);
        });
        watch("starting", START_SECONDS);
    }

    bool wants(const Label &label) const {
        auto matches = [&](const std::string &part) { return label.path().find(part) != std::string::npos; };
        return filters_.empty() || std::any_of(filters_.begin(), filters_.end(), matches);
    }

    // Prints the median and the spread of `run`, which returns a Sample. The first run only warms up.
    template <class Run> void measure(const Label &label, Run run) {
        if (!wants(label)) return;
        watch(label.path(), CASE_SECONDS);
        std::vector<double> values;
        std::string fault = run().fault;
        while (fault.empty() && values.size() < RUNS) {
            Sample sample = run();
            values.push_back(sample.value);
            fault = sample.fault;
        }
        if (!fault.empty()) {
            fprintf(stderr, "error: %s: %s\n", label.path().c_str(), fault.c_str());
            values = {0};
            failed_ = true;
        }
        std::sort(values.begin(), values.end());
        std::string mode = label.mode.empty() ? "" : R"("mode":")" + label.mode + R"(",)";
        printf(R"({"bench":"%s","case":"%s",%s"impl":"%s","value":%.5g,"min":%.5g,"max":%.5g,"unit":"%s",)"
               R"("verified":%s})"
               "\n",
               label.bench.c_str(), label.name.c_str(), mode.c_str(), label.impl.c_str(), values[values.size() / 2],
               values.front(), values.back(), label.unit.c_str(), fault.empty() ? "true" : "false");
        fflush(stdout);
        watch("what follows " + label.path(), START_SECONDS);
    }

    int exit_code() const { return failed_ ? EXIT_FAILURE : EXIT_SUCCESS; }

  private:
    static constexpr size_t RUNS = 7;
    static constexpr unsigned START_SECONDS = 30, CASE_SECONDS = 10;

    static void watch(const std::string &what, unsigned seconds) {
        alarm(seconds);
        overdue_bytes_ = snprintf(overdue_, sizeof overdue_, "error: %.100s took over %u s\n", what.c_str(), seconds);
    }

    static inline char overdue_[160];
    static inline int overdue_bytes_;
    std::vector<std::string> filters_;
    bool failed_ = false;
};
