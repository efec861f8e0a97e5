//! The cases, a module for each promise.

use std::time::Duration;

use peal::Path;
use peal_test_kernels::Level;

use crate::fixture::{Device, Fixture, Placement, Setup};
use crate::protocol::Memory;
use crate::rank::{Import, Link, Rank, Region};

/// Lists a module's cases, each with the condition under which it applies.
macro_rules! cases {
    ($($case:ident: $applies:expr,)*) => {
        pub const CASES: &[super::Case] =
            &[$(super::Case { module: module_path!(), function: stringify!($case), applies: $applies, run: $case }),*];
    };
}

mod allocation;
mod atomics;
mod barrier;
mod checks;
mod diagnosis;
mod eviction;
mod failure;
mod harness;
mod lifetime;
mod lists;
mod load;
mod memory;
mod operations;
mod order;
mod packets;
mod path_sets;
mod peers;
mod progress;
mod shapes;
mod soak;
mod stream;
mod transfers;
mod views;
mod waits;
mod windows;

/// One check, to be run on each fixture that it applies to.
pub struct Case {
    module: &'static str,
    function: &'static str,
    pub(crate) applies: fn(Device, &Setup) -> bool,
    pub(crate) run: fn(&Fixture),
}

impl Case {
    pub(crate) fn name(&self) -> String {
        format!("{}::{}", self.module.rsplit(':').next().unwrap_or_default(), self.function)
    }
}

/// Every case but those of [`allocation`].
pub fn promises() -> impl Iterator<Item = &'static Case> {
    let modules = [
        harness::CASES,
        operations::CASES,
        order::CASES,
        progress::CASES,
        checks::CASES,
        lifetime::CASES,
        failure::CASES,
        peers::CASES,
        barrier::CASES,
        windows::CASES,
        views::CASES,
        packets::CASES,
        waits::CASES,
        path_sets::CASES,
        stream::CASES,
        atomics::CASES,
        shapes::CASES,
        lists::CASES,
        transfers::CASES,
        eviction::CASES,
        diagnosis::CASES,
        memory::CASES,
        load::CASES,
    ];
    modules.into_iter().flatten()
}

/// The cases that need a [`CountingAllocator`](crate::CountingAllocator).
pub fn allocation() -> impl Iterator<Item = &'static Case> {
    allocation::CASES.iter().chain(soak::CASES)
}

fn always(_: Device, _: &Setup) -> bool {
    true
}

fn mapped(_: Device, setup: &Setup) -> bool {
    setup.path == Path::Mapped
}

fn queued(_: Device, setup: &Setup) -> bool {
    setup.path != Path::Mapped
}

fn loopback(_: Device, setup: &Setup) -> bool {
    setup.path == Path::Loopback
}

/// Where [`Link::inject`] disturbs the fixture's own path, and the two ranks share a process.
fn takes_faults(device: Device, setup: &Setup) -> bool {
    queued(device, setup) && setup.has_messages() && !apart(device, setup)
}

fn apart(_: Device, setup: &Setup) -> bool {
    setup.placement != Placement::OneProcess
}

/// Where [`Link::set_stalled`] holds up the fixture's own path, and nothing else of a running rank.
fn stallable(device: Device, setup: &Setup) -> bool {
    queued(device, setup) && setup.has_messages()
}

/// Where a proxy carries the fixture's own path, so that [`Link::set_stalled`] holds it up in some way.
fn proxied(device: Device, setup: &Setup) -> bool {
    queued(device, setup) && setup.path != Path::Mlx5
}

/// Where ranks do not take turns on a GPU.
fn full_speed(device: Device, setup: &Setup) -> bool {
    device == Device::Cpu || !apart(device, setup)
}

/// What an application would allocate for itself on the fixture's device.
fn applications_memory(fixture: &Fixture) -> Memory {
    if fixture.device == Device::Gpu { Memory::Plain } else { Memory::Heap }
}

const KERNEL_LEVELS: [Level; 3] = [Level::Thread, Level::Warp, Level::Block];
const LEVELS: [Level; 4] = [Level::Thread, Level::Warp, Level::Block, Level::Host];

/// A disconnected peer keeps its place while it has imports, and most cases release none.
const ROOMY: (&str, &str) = ("peers", "16");
/// The timeout of a wait that is meant to run out.
const BRIEF: Duration = Duration::from_millis(5);

/// The seed of [`Pair::source`].
const DATA: u64 = 1;
/// The seed of bytes that must stay as they are.
const GUARD: u64 = 2;
/// The seed of zeros.
const ZEROS: u64 = 0;

/// One rank that can write to another.
struct Pair<'a> {
    sender: Rank<'a>,
    target: Rank<'a>,
    link: Link<'a>,
    /// The sender's, with the pattern [`DATA`].
    source: Region<'a>,
    /// The target's, of the same length.
    data: Region<'a>,
    /// The target's: 2,048 words.
    signals: Region<'a>,
    to_data: Import,
    to_signals: Import,
}

impl<'a> Pair<'a> {
    #[track_caller]
    fn new(fixture: &'a Fixture, bytes: u64) -> Self {
        Self::between(&fixture.rank(), &fixture.rank(), bytes)
    }

    #[track_caller]
    fn between(sender: &Rank<'a>, target: &Rank<'a>, bytes: u64) -> Self {
        let link = sender.connect(target);
        let (source, data, signals) = (sender.pattern(bytes, DATA), target.zeros(bytes), target.zeros(2048 * 8));
        let (to_data, to_signals) = (link.import(&data), link.import(&signals));
        Self { sender: sender.clone(), target: target.clone(), link, source, data, signals, to_data, to_signals }
    }

    /// Puts the target's regions back to zeros.
    #[track_caller]
    fn clear(&self) {
        self.data.fill(ZEROS);
        self.signals.fill(ZEROS);
    }

    /// Asserts that a put with signal on this channel delivers the whole source, and clears up before and after.
    #[track_caller]
    fn assert_works(&self, level: Level, channel: u32) {
        self.clear();
        self.sender.run(level, |p| {
            p.put_signal(self.to_data.at(0), self.source.at(0), self.data.len, self.to_signals.at(0)).channel(channel);
            p.flush(self.link.handle).channel(channel);
        });
        assert_eq!(self.signals.word(0), 1, "at {level:?} level");
        self.data.assert_holds(DATA);
        self.clear();
    }
}
