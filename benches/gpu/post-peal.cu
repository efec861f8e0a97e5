// `post` through peal_put.
#include "post.cuh"

#include <peal.h>

struct PealPoster;

// From `benches/src/lib.rs`, which makes queues and handles with the library's own constructors.
extern "C" size_t peal_model_bytes();
extern "C" void peal_model_create(char *image, char *base, uint64_t timeout_ns, Port *port, PealPoster *poster);

struct PealPoster {
    peal_remote_t dst;
    peal_local_t src;

    __device__ int put(uint64_t offset, bool prompt) const {
        return peal_put(dst, offset, src, offset, PUT_BYTES, 0, prompt ? 0 : PEAL_DEFER);
    }

    static size_t queue_bytes() { return peal_model_bytes(); }

    static PealPoster create(char *image, char *base, Port &port) {
        PealPoster poster;
        peal_model_create(image, base, TIMEOUT_NS, &port, &poster);
        return poster;
    }
};

// A NIC that expects another key must refuse each request, and miss each put.
static void check_the_nic_can_fail() {
    constexpr uint32_t PUTS = 100;
    PostRig<PealPoster, Mode::PROMPT> rig({1, 1, 1, 1});
    rig.ports[0].names.remote_key++;
    Outcome outcome = rig.run(PUTS);
    if (outcome.wrong != 2 * PUTS) die("the model NIC did not refuse just the wrong keys", outcome.fault().c_str());
}

int main(int argc, char **argv) {
    Harness harness(argc, argv);
    measure_posts<PealPoster, Mode::PROMPT>(harness, "peal");
    measure_posts<PealPoster, Mode::DEFERRED>(harness, "peal");
    check_the_nic_can_fail();
    return harness.exit_code();
}
