// The round trip, in microseconds, of an 8-byte put with a signal. Each side checks every word as its signal arrives.
#pragma once

#include "payload.cuh"

#include <cooperative_groups.h>

constexpr unsigned ROUND_TRIPS = 4096;

template <class Device> struct Side {
    Device out, in;
    const uint64_t *arrivals;
};

// Block 0 sends first, and block 1 answers.
template <Level level, class Device> __global__ void bounce(Side<Device> first, Side<Device> second, Outcome *outcome) {
    const Side<Device> side = blockIdx.x == 0 ? first : second;
    cooperative_groups::this_grid().sync();
    if (threadIdx.x == 0) outcome->started();
    unsigned wrong = 0;
#pragma unroll 1
    for (unsigned sent = 0, due = blockIdx.x; due <= ROUND_TRIPS; sent++, due++) {
        if (due != 0 && !outcome->check(side.in.template wait<level>(due))) break;
        uint64_t arrival = due != 0 ? side.arrivals[due - 1] : 0;
        if (sent < ROUND_TRIPS && !outcome->check(side.out.template put_signal<level>(sent * sizeof arrival))) break;
        // After the answer has gone, so that the load is not part of the trip.
        wrong += due != 0 && arrival != pattern(due - 1);
    }
    if (threadIdx.x != 0) return;
    outcome->ended();
    atomicAdd(&outcome->wrong, wrong);
}

template <Level level, class Link>
void measure_round_trip(Harness &harness, const Label &label, typename Link::Ranks &ranks) {
    if (!harness.wants(label)) return;
    using Device = typename Link::Device;
    Link there(ranks, 0, ROUND_TRIPS * sizeof(uint64_t)), back(ranks, 1, ROUND_TRIPS * sizeof(uint64_t));
    Side<Device> first{there.device, back.device, back.buffers.dst},
        second{back.device, there.device, there.buffers.dst};
    DeviceArray<Outcome> outcome(1);
    harness.measure(label, [&] {
        outcome.clear();
        there.buffers.clear_receiver();
        back.buffers.clear_receiver();
        run_together(bounce<level, Device>, 2, unsigned(level), first, second, outcome.get());
        Outcome seen = outcome.front();
        return Sample{seen.ns() / 1e3 / ROUND_TRIPS, seen.fault()};
    });
}
