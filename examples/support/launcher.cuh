// What mpirun would provide: ranks, as threads or as processes, with a barrier and an all-gather.
#pragma once
#include "check.cuh"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <functional>
#include <thread>
#include <vector>

constexpr uint32_t MOST_RANKS = 4;

// Lies in memory that all the ranks share.
class Launcher {
  public:
    using Work = std::function<void(Launcher &, uint32_t rank)>;

    // Runs `work` once for each rank. It must come before any use of CUDA, which does not survive a fork.
    static void run(uint32_t ranks, bool as_processes, const Work &work) {
        void *memory = mmap(nullptr, sizeof(Launcher), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        if (memory == MAP_FAILED) fail("mmap", std::strerror(errno));
        Launcher *launcher = new (memory) Launcher(ranks);
        as_processes ? launcher->run_processes(work) : launcher->run_threads(work);
        munmap(memory, sizeof(Launcher));
    }

    void barrier() { pthread_barrier_wait(&barrier_); }

    bool all_gather(uint32_t rank, const void *mine, void *all, size_t size) {
        if (size * ranks_ > sizeof parts_) return false;
        std::memcpy(parts_ + rank * size, mine, size);
        barrier();
        std::memcpy(all, parts_, size * ranks_);
        barrier();
        return true;
    }

  private:
    explicit Launcher(uint32_t ranks) : ranks_(ranks) {
        pthread_barrierattr_t attributes;
        pthread_barrierattr_init(&attributes);
        pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
        pthread_barrier_init(&barrier_, &attributes, ranks);
    }

    void run_threads(const Work &work) {
        std::vector<std::thread> threads;
        for (uint32_t rank = 0; rank < ranks_; rank++) threads.emplace_back(work, std::ref(*this), rank);
        for (std::thread &thread : threads) thread.join();
    }

    void run_processes(const Work &work) {
        for (uint32_t rank = 0; rank < ranks_; rank++) {
            pid_t child = fork();
            if (child < 0) fail("fork", std::strerror(errno));
            if (child > 0) continue;
            // When one rank fails the parent ends, and takes the others with it.
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            work(*this, rank);
            std::exit(EXIT_SUCCESS);
        }
        for (int status; wait(&status) > 0;) {
            if (status != 0) fail("a rank", WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "failed");
        }
    }

    uint32_t ranks_;
    pthread_barrier_t barrier_;
    char parts_[1 << 20];
};
