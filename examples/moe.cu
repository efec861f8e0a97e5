// Expert dispatch and combine between two ranks, in the shape of DeepEP's low-latency kernels. Each rank sends its
// tokens to the experts that they chose, and sums what comes back. The kernels are in moe.cuh.
//
//   nvcc -arch=native examples/moe.cu -Iinclude -Ltarget/release -lpeal -o moe
//   ./moe --size small --path tcp --ranks processes --iterations 20
#include "moe.cuh"

int main(int argc, char **argv) {
    Options options(argc, argv);
    const Job job = Job::from(options, MOE_RANKS);
    const std::string size = options.choice("--size", {"real", "small"});
    const std::string launch = options.choice("--launch", {"whole", "split", "graph"});
    const std::string senders = options.choice("--senders", {"all", "one"});
    const uint32_t iterations = options.iterations(1000);
    options.refuse_the_rest();
    const Shape shape = size == "real" ? REAL : SMALL;

    Rank::run(job, [&](Rank &rank) {
        const peal_win_t *win = rank.share(Layout(shape).bytes);
        const PealWire wire = rank.open<PealWire>(win);
        const uint32_t tokens = senders == "all" || rank.number == 0 ? shape.tokens : 0;
        const Moe moe(rank, part_of<char>(win), shape, tokens, iterations);
        Rank::load(dispatch<true, PealWire>);
        Rank::load(combine<true, PealWire>);
        rank.meet();
        auto iterate = [&] { launch_iteration<true>(moe, wire, launch == "split", rank.stream); };
        cudaGraphExec_t graph = launch == "graph" ? rank.capture(iterate) : nullptr;
        rank.meet();

        for (uint32_t i = 0; i < iterations; i++) {
            graph ? CHECK(cudaGraphLaunch(graph, rank.stream)) : iterate();
            rank.pace();
        }
        rank.meet();

        if (!moe.equals_reference(rank, iterations - 1)) fail("the sums", "they differ from the CPU's");
        rank.meet();
        if (rank.number != 0) return;
        rank.print_times("moe, " + size + " size, " + launch + " launch, " + senders + " sending, " +
                             std::to_string(iterations) + " iterations",
                         rank.periods(moe.ended_ns, iterations));
    });
}
