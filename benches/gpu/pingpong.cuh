// The round trip, in microseconds, of an 8-byte put with a signal. Each side checks every word as its signal arrives.
#pragma once

#include "payload.cuh"

#include <cooperative_groups.h>

constexpr unsigned ROUND_TRIPS = 4096;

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

template <Level level, class Link>
void measure_round_trip(Harness &harness, const Label &label, typename Link::Ranks &ranks) {
    if (!harness.wants(label)) return;
    using Device = typename Link::Device;
    // The first side's last put is not answered.
    constexpr size_t BYTES = (ROUND_TRIPS + 1) * sizeof(uint64_t);
    Link there(ranks, 0, BYTES), back(ranks, 1, BYTES);
    DeviceArray<Side<Device>> sides(2);
    sides.write({{there.device, back.device, back.buffers.dst}, {back.device, there.device, there.buffers.dst}});
    DeviceArray<Outcome> outcome(1);
    harness.measure(label, [&] {
        outcome.clear();
        there.buffers.clear_receiver();
        back.buffers.clear_receiver();
        run_together(bounce<level, Device>, 2, unsigned(level), sides.get(), outcome.get());
        Outcome seen = outcome.front();
        return Sample{seen.ns() / 1e3 / ROUND_TRIPS, seen.fault()};
    });
}
