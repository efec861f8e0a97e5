// The round trip, in microseconds, of an 8-byte put with a signal. Each side checks every word as its signal arrives.
#pragma once

#include "payload.cuh"

#include <cooperative_groups.h>
#include <deque>

constexpr unsigned ROUND_TRIPS = 1024;

template <class Device> struct Side {
    Device out, in;
    const uint64_t *arrivals;
};

// `FIRST` sends first, and the other side answers. Each side has its own copy of the code, as in a kernel of its own.
template <Level level, bool FIRST, class Device> __device__ void play(const Side<Device> &side, Outcome *outcome) {
    int status = FIRST ? side.out.template put_signal<level>(0) : 0;
    unsigned wrong = 0;
#pragma unroll 1
    for (unsigned trip = 0; trip < ROUND_TRIPS && status == 0; trip++) {
        if ((status = side.in.template wait<level>(trip + 1)) != 0) break;
        const uint64_t arrival = side.arrivals[trip];
        status = side.out.template put_signal<level>((trip + FIRST) * sizeof arrival);
        // After the answer has gone, so that the load is not part of the trip.
        wrong += arrival != pattern(trip);
    }
    if (threadIdx.x == 0) outcome->ended();
    // The first side's last put must land before the next sample clears its target.
    if (!FIRST && status == 0) status = side.in.template wait<level>(ROUND_TRIPS + 1);
    outcome->check(status);
    if (threadIdx.x == 0) atomicAdd(&outcome->wrong, wrong);
}

template <Level level, class Device> __global__ void bounce(Side<Device> *sides, Outcome *outcome) {
    // This puts it in registers, where a kernel that makes its own views has them.
    const Side<Device> side = sides[blockIdx.x];
    cooperative_groups::this_grid().sync();
    if (threadIdx.x == 0) outcome->started();
    if (blockIdx.x == 0)
        play<level, true>(side, outcome);
    else
        play<level, false>(side, outcome);
}

// Prints the mean over `PLACES` pairs of links. `play_once` runs the kernel on a pair whose receivers are clear.
template <class Link, class Play>
void measure_at_places(Harness &harness, const Label &label, typename Link::Ranks &ranks, size_t bytes,
                       Play play_once) {
    if (!harness.wants(label)) return;
    std::deque<Link> links;
    for (unsigned link = 0; link < 2 * PLACES; link++) links.emplace_back(ranks, link % 2, bytes);
    DeviceArray<Outcome> outcome(1);
    harness.measure(label, [&] {
        Sample sample{0, ""};
        for (unsigned place = 0; place < PLACES && sample.fault.empty(); place++) {
            const Link &there = links[2 * place], &back = links[2 * place + 1];
            outcome.clear();
            there.buffers.clear_receiver();
            back.buffers.clear_receiver();
            play_once(there, back, outcome.get());
            Outcome seen = outcome.front();
            sample = {sample.value + seen.ns() / 1e3 / ROUND_TRIPS / PLACES, seen.fault()};
        }
        return sample;
    });
}

template <Level level, class Link>
void measure_round_trip(Harness &harness, const Label &label, typename Link::Ranks &ranks) {
    using Device = typename Link::Device;
    // The first side's last put is not answered.
    constexpr size_t BYTES = (ROUND_TRIPS + 1) * sizeof(uint64_t);
    DeviceArray<Side<Device>> sides(2);
    measure_at_places<Link>(harness, label, ranks, BYTES, [&](const Link &there, const Link &back, Outcome *outcome) {
        sides.write({{there.device, back.device, back.buffers.dst}, {back.device, there.device, there.buffers.dst}});
        run_together(bounce<level, Device>, 2, unsigned(level), sides.get(), outcome);
    });
}
