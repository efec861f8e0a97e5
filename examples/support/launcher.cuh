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

// Lies in memory that all the ranks share.
class Launcher {
  public:
    using Work = std::function<void(Launcher &, uint32_t rank)>;

    // Runs `work` once for each rank. It must come before any use of CUDA, which does not survive a fork.
    static void run(uint32_t ranks, bool as_processes, const Work &work) {
        // Streams that share a hardware queue run in turn, so a waiting rank could hold back the one that it waits for.
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
        void *memory = mmap(nullptr, sizeof(Launcher), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        if (memory == MAP_FAILED) fail("mmap", std::strerror(errno));
        Launcher *launcher = new (memory) Launcher(ranks);
        as_processes ? launcher->run_processes(work) : launcher->run_threads(work);
        munmap(memory, sizeof(Launcher));
    }

    void barrier() { pthread_barrier_wait(&barrier_); }

    // Every rank calls this, and then makes the group's collective calls from the same thread.
    peal_communicator_t *form_group(peal_context_t *context, uint32_t rank) {
        peal_communicator_t *group;
        own_rank_ = rank;
        CHECK(peal_communicator_create(context, rank, ranks_, all_gather, this, &group));
        return group;
    }

  private:
    explicit Launcher(uint32_t ranks) : ranks_(ranks) {
        pthread_barrierattr_t attributes;
        pthread_barrierattr_init(&attributes);
        pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
        pthread_barrier_init(&barrier_, &attributes, ranks);
    }

    static int all_gather(const void *mine, void *all, size_t size, void *launcher) {
        Launcher &self = *static_cast<Launcher *>(launcher);
        if (size * self.ranks_ > sizeof self.parts_) return 1;
        std::memcpy(self.parts_ + own_rank_ * size, mine, size);
        self.barrier();
        std::memcpy(all, self.parts_, size * self.ranks_);
        self.barrier();
        return 0;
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

    static inline thread_local uint32_t own_rank_;
    uint32_t ranks_;
    pthread_barrier_t barrier_;
    char parts_[1 << 20];
};
