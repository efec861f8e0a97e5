// `post`: millions of 8-byte puts a second against the model NIC, the same for every implementation.
//
// An implementation is a `Poster`: what a thread needs to post to one queue, with
//     __device__ int put(uint64_t offset, bool prompt) const;  // 0 for success
//     static size_t queue_bytes();
//     // Lays out an empty queue in the zeroed `image`, which is then copied to `base`, and completes `port`.
//     static Poster create(char *image, char *base, Port &port);
#pragma once

#include "model_nic.cuh"

#include <cooperative_groups.h>

// Block b posts to queue b mod `queues`, with the first `lanes` lanes of its first `warps` warps.
struct Shape {
    unsigned blocks, warps, lanes, queues;

    __host__ __device__ unsigned posters() const { return blocks * warps * lanes; }
};

struct PostCase {
    const char *name;
    Shape shape;
};

constexpr PostCase POST_CASES[] = {
    {"1t-1q", {1, 1, 1, 1}},
    {"32t-1q", {1, 1, 32, 1}},
    {"1024t-1q", {4, 8, 32, 1}},
    {"256w-1q", {32, 8, 1, 1}},
    {"1024w-8q", {128, 8, 1, 8}},
    {"1024w-128q", {128, 8, 1, 128}},
    {"32768t-128q", {128, 8, 32, 128}},
};

// In a deferred run only each poster's last put is prompt.
enum class Mode { PROMPT, DEFERRED };

constexpr uint32_t MOST_PUTS = 1 << 24;

template <class Poster> struct PostPlan {
    Shape shape;
    uint32_t rounds;
    const Poster *posters;
    const Port *ports;
    uint8_t *seen;
    Outcome *outcome;
};

// The posting blocks come first, so that they are spread over the multiprocessors, and then the NIC's.
template <class Poster, Mode mode, bool whole_warps>
__global__ void __launch_bounds__(BLOCK, 2) post_and_serve(PostPlan<Poster> plan) {
    const Shape shape = plan.shape;
    const uint32_t puts = shape.posters() * plan.rounds;
    cooperative_groups::this_grid().sync();
    if (blockIdx.x >= shape.blocks) {
        nic::serve(plan.ports[blockIdx.x - shape.blocks], puts / shape.queues, plan.seen, puts, plan.outcome);
        return;
    }
    const unsigned warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (warp >= shape.warps || lane >= shape.lanes) return;
    const Poster poster = plan.posters[blockIdx.x % shape.queues];
    if (lane == 0) plan.outcome->started();
    int failure = 0;
#pragma unroll 1
    for (uint32_t put = (blockIdx.x * shape.warps + warp) * shape.lanes + lane; put < puts; put += shape.posters()) {
        if (whole_warps) __syncwarp();
        int status = poster.put(uint64_t(put) * PUT_BYTES, mode == Mode::PROMPT || put + shape.posters() >= puts);
        if (status != 0) failure = status;
    }
    plan.outcome->check(failure);
}

// An implementation that finds its queues through tables specializes this. They follow the queues in the same image,
// so they are moved and reset with them.
template <class Poster> struct PostTables {
    static constexpr size_t BYTES = 0;
    static void create(char *, char *, const std::vector<Poster> &, const std::vector<Port> &) {}
};

// The queues of one case, `page` pages into their block.
template <class Poster, Mode mode> class PostRig {
  public:
    explicit PostRig(Shape shape, unsigned page = 0)
        : shape_(shape), stride_((Poster::queue_bytes() + LINE - 1) / LINE * LINE),
          image_(stride_ * shape.queues + PostTables<Poster>::BYTES), block_(page * PAGE + image_.size()),
          queues_(block_.get() + page * PAGE), posters_(shape.queues), ports_(shape.queues), seen_(MOST_PUTS),
          outcome_(1) {
        std::vector<Poster> posters;
        for (unsigned queue = 0; queue < shape.queues; queue++) {
            ports.push_back({names_of(queue)});
            posters.push_back(Poster::create(&image_[queue * stride_], queues_ + queue * stride_, ports.back()));
        }
        const size_t tables = stride_ * shape.queues;
        PostTables<Poster>::create(image_.data() + tables, queues_ + tables, posters, ports);
        posters_.write(posters);
    }

    // From the first post until the NIC has checked the last, starting with empty queues.
    Outcome run(uint32_t rounds) {
        CUDA(cudaMemcpy(queues_, image_.data(), image_.size(), cudaMemcpyHostToDevice));
        ports_.write(ports);
        seen_.clear();
        outcome_.clear();
        auto kernel = shape_.lanes == WARP ? post_and_serve<Poster, mode, true> : post_and_serve<Poster, mode, false>;
        PostPlan<Poster> plan{shape_, rounds, posters_.get(), ports_.get(), seen_.get(), outcome_.get()};
        run_together(kernel, shape_.blocks + shape_.queues, BLOCK, plan);
        nic::count_missing<<<1024, BLOCK>>>(seen_.get(), rounds * shape_.posters(), outcome_.get());
        CUDA(cudaGetLastError());
        return outcome_.front();
    }

    std::vector<Port> ports;

  private:
    static constexpr size_t LINE = 128, PAGE = 4096;

    Shape shape_;
    size_t stride_;
    std::vector<char> image_;
    DeviceArray<char> block_;
    char *queues_;
    DeviceArray<Poster> posters_;
    DeviceArray<Port> ports_;
    DeviceArray<uint8_t> seen_;
    DeviceArray<Outcome> outcome_;
};

// Measures the cases whose shape the implementation `suits`.
template <class Poster, Mode mode>
void measure_posts(Harness &harness, const char *impl, bool (*suits)(Shape) = nullptr) {
    // The warm-up goes round each ring a few times, and sets the length of the runs that count.
    constexpr uint32_t FEWEST_LAPS = 8;
    for (const PostCase &post : POST_CASES) {
        const Shape shape = post.shape;
        Label label{"post", post.name, mode == Mode::PROMPT ? "prompt" : "deferred", impl, "Mops/s"};
        if (!harness.wants(label) || (suits && !suits(shape))) continue;
        // Each place's run is long enough that the prompt posts which end a deferred one count for little.
        const unsigned places = shape.posters() <= WARP ? PLACES : 1;
        const double run_ns = places == 1 ? 20e6 : places * 6e6;
        uint32_t rounds = (places == 1 ? FEWEST_LAPS : 2) * DEPTH * shape.queues / shape.posters();
        unsigned run = 0;
        harness.measure(label, [&] {
            double ns = 0;
            std::string fault;
            for (unsigned place = 0; place < places && fault.empty(); place++) {
                Outcome outcome = PostRig<Poster, mode>(shape, run * places + place).run(rounds);
                ns += outcome.ns(), fault = outcome.fault();
            }
            Sample sample{1e3 * rounds * shape.posters() * places / ns, fault};
            if (run++ == 0) rounds = std::clamp<double>(rounds * run_ns / ns, rounds, MOST_PUTS / shape.posters());
            return sample;
        });
    }
}
