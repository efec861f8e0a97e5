//! Ending objects, in any order, while operations are in flight: each byte arrives, or a call says that it has not.

use peal_device::Thread;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use super::fake_gpu::{on_gpu, process};
use super::groups::launch_with;
use super::verbs::{ON_GPU, Rig};
use super::*;
use crate::sys::shared_copy::copy_shared;
use crate::{Compare, Result, Status};

/// Each operation has a range of this length to itself, in every region.
const ROOM: usize = 20_000;
const MOST_OPERATIONS: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Put,
    Get,
    Add,
}

#[derive(Clone, Copy, Debug)]
struct Operation {
    kind: Kind,
    bytes: usize,
    channel: u32,
    is_deferred: bool,
    is_by_kernel: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Object {
    Source,
    GetDest,
    Import,
    Connection,
    Sender,
    Target,
    Receiver,
}

fn operation() -> impl Strategy<Value = Operation> {
    let kinds = prop_oneof![Just(Kind::Put), Just(Kind::Get), Just(Kind::Add)];
    (kinds, prop_oneof![1..40_usize, 1..ROOM], 0..2_u32, any::<[bool; 2]>()).prop_map(
        |(kind, bytes, channel, [is_deferred, is_by_kernel])| Operation {
            kind,
            bytes,
            channel,
            is_deferred,
            is_by_kernel,
        },
    )
}

/// The memory of a region from [`registered`], which outlasts it.
#[derive(Clone, Copy)]
struct Memory(*mut u8);

impl Memory {
    const LEN: usize = ROOM * MOST_OPERATIONS;

    fn read(self) -> Vec<u8> {
        let mut bytes = vec![0; Self::LEN];
        // SAFETY: both have that length.
        unsafe { copy_shared(bytes.as_mut_ptr(), self.0, Self::LEN) };
        bytes
    }

    /// Overwrites it, as an application that reuses its buffer would.
    fn reuse(self) {
        // SAFETY: as above.
        unsafe { copy_shared(self.0, vec![0xff; Self::LEN].as_ptr(), Self::LEN) };
    }
}

fn post_and_end(contexts: [Context; 2], path: Path, operations: &[Operation], order: &[Object]) {
    let [sender, receiver] = contexts;
    let regions = [&sender, &sender, &receiver].map(|context| registered(context, Memory::LEN));
    let [in_source, in_get_dest, in_target] = regions.each_ref().map(|region| Memory(region.as_ptr()));
    let ([source, get_dest, target], data) = (regions, pattern(Memory::LEN, 0));
    source.write(0, &data).unwrap();
    let peer = sender.connect(&receiver.address()).unwrap();
    let import = peer.import(&target.key().unwrap()).unwrap();
    assert_eq!(import.path(), path);
    if path == Path::Loopback {
        peer.faults().unwrap().delay(Duration::from_millis(3));
    }
    for (at, operation) in (0..).step_by(ROOM).zip(operations) {
        let Operation { kind, bytes, channel, is_deferred, is_by_kernel } = *operation;
        if kind == Kind::Get {
            target.write(at, &data[at as usize..][..bytes]).unwrap();
        }
        let (bytes, flags) = (bytes as u64, if is_deferred { Flags::DEFER } else { PROMPT });
        let (to, [from, into]) = (for_host(import.handle()), [&source, &get_dest].map(|it| for_host(it.handle())));
        // SAFETY: the handles' objects are alive, and all that they lead to is this process's memory.
        unsafe {
            match (kind, is_by_kernel) {
                (Kind::Put, false) => import.put(at, &source, at, bytes, channel, flags).unwrap(),
                (Kind::Get, false) => get_dest.get(at, &import, at, bytes, channel, flags).unwrap(),
                (Kind::Add, false) => import.signal_add(at, 1, channel, flags).unwrap(),
                (Kind::Put, true) => peal_device::put(Thread, to, at, from, at, bytes, channel, flags.bits()).unwrap(),
                (Kind::Get, true) => peal_device::get(Thread, into, at, to, at, bytes, channel, flags.bits()).unwrap(),
                (Kind::Add, true) => peal_device::signal_add(Thread, to, at, 1, channel, flags.bits()).unwrap(),
            }
        }
    }

    type End = Box<dyn FnOnce() -> Result<()>>;
    let mut ends: [Option<End>; 7] = [
        Some(Box::new(|| source.destroy())),
        Some(Box::new(|| get_dest.destroy())),
        Some(Box::new(|| import.release())),
        Some(Box::new(|| peer.disconnect())),
        Some(Box::new(|| sender.destroy())),
        Some(Box::new(|| target.destroy())),
        Some(Box::new(|| receiver.destroy())),
    ];
    let (mut errors, mut landed, mut written) = (Vec::new(), None, None);
    for (nth, &object) in order.iter().enumerate() {
        match (object, ends[object as usize].take().unwrap()()) {
            (Object::Source, Ok(())) => in_source.reuse(),
            (Object::GetDest, Ok(())) => landed = Some(in_get_dest.read()),
            (Object::Target, Ok(())) => written = Some(in_target.read()),
            (Object::Target, Err(error)) => {
                let is_mapped = path == Path::Mapped && !order[..nth].contains(&Object::Import);
                assert!(is_mapped && error.status() == Status::Busy, "{error}");
            }
            (_, outcome) => errors.extend(outcome.err()),
        }
    }
    assert!(landed.expect("the landing did not end") == in_get_dest.read(), "a get landed after its region's end");
    assert!(written.is_none_or(|written| written == in_target.read()), "the target was written after its end");

    let (written, landed, mut lost) = (in_target.read(), in_get_dest.read(), 0);
    for (at, operation) in (0..).step_by(ROOM).zip(operations) {
        let (found, wanted) = match operation.kind {
            Kind::Put => (&written[at..], &data[at..][..operation.bytes]),
            Kind::Get => (&landed[at..], &data[at..][..operation.bytes]),
            Kind::Add => (&written[at..], &[1][..]),
        };
        assert!(found.iter().zip(wanted).all(|(found, wanted)| found == wanted || *found == 0), "wrong bytes came");
        lost += usize::from(!found.starts_with(wanted));
    }
    assert!(lost == 0 || !errors.is_empty(), "{lost} operations were lost, and no call said so");
    // Only the target's end can cut anything off, and these each deliver all before they return.
    let first = order.iter().find(|it| matches!(it, Object::Target | Object::Connection | Object::Sender));
    assert!(first == Some(&Object::Target) || errors.is_empty(), "{errors:?}");
}

pub(super) fn assert_ends_in_any_order(path: Path, open: impl Fn() -> Context) {
    use Object::*;
    let orders = Just(vec![Source, GetDest, Import, Connection, Sender, Target, Receiver]).prop_shuffle();
    let cases = (prop::collection::vec(operation(), 1..=MOST_OPERATIONS), orders);
    let mut runner = TestRunner::new(ProptestConfig { cases: 40, max_shrink_iters: 0, ..crate::seeded::config() });
    let run = |(operations, order): (Vec<_>, Vec<_>)| {
        post_and_end([open(), open()], path, &operations, &order);
        Ok(())
    };
    runner.run(&cases, run).unwrap();
}

#[test]
fn every_byte_arrives_or_is_reported_on_cpu_ranks() {
    PATHS.into_iter().for_each(|path| assert_ends_in_any_order(path, || Context::new(&config(path)).unwrap()));
}

#[test]
fn every_byte_arrives_or_is_reported_on_the_fake_gpu() {
    let (_machine, process) = process();
    PATHS.into_iter().for_each(|path| assert_ends_in_any_order(path, || on_gpu(path, &process).unwrap()));
}

#[test]
fn every_byte_arrives_or_is_reported_on_the_fake_nic() {
    let rig = Rig::new();
    assert_ends_in_any_order(Path::Verbs, || rig.context(&[]));
    assert_ends_in_any_order(Path::Verbs, || rig.context(&[ON_GPU]));
}

#[test]
fn a_write_that_a_nic_has_acknowledged_lands_before_its_target_has_ended() {
    let rig = Rig::new();
    let [a, b] = [(); 2].map(|()| rig.context(&[]));
    let (peer, target) = (a.connect(&b.address()).unwrap(), registered(&b, Memory::LEN));
    let (to, memory) = (peer.import(&target.key().unwrap()).unwrap(), Memory(target.as_ptr()));
    // The write is carried out, and its flush read is not.
    rig.fabric.fall_silent_after(1);
    to.put_value(0, 7, 8, 0, PROMPT).unwrap();
    assert_eq!(peer.flush(0, Duration::from_millis(200)).unwrap_err().status(), Status::TimedOut);
    assert_eq!(memory.read()[0], 0);
    target.destroy().unwrap();
    assert_eq!(memory.read()[0], 7);
    rig.fabric.set_silent(false);
    assert_eq!(peer.disconnect(), Ok(()));
}

#[test]
fn a_release_does_not_overtake_a_put_that_is_held_up() {
    let (a, b) = pair(Path::Loopback);
    let (peer, mut target) = (a.connect(&b.address()).unwrap(), registered(&b, 8));
    let to = peer.import(&target.key().unwrap()).unwrap();
    peer.faults().unwrap().pause();
    to.put_value(0, 7, 8, 1, Flags::DEFER).unwrap();
    to.release().unwrap();
    assert_eq!(target.deregister().unwrap_err().status(), Status::Busy);
    peer.faults().unwrap().resume();
    assert_eq!(target.wait_signal(0, Compare::Ne, 0, PATIENCE), Ok(7));
    eventually(|| target.deregister().is_ok());
    assert_eq!(peer.disconnect(), Ok(()));
}

#[test]
fn a_stalled_peer_holds_up_only_the_regions_that_its_requests_name() {
    let (a, b) = pair(Path::Loopback);
    let (peer, target) = (a.connect(&b.address()).unwrap(), b.alloc(4096).unwrap());
    let (to, used, unused) = (peer.import(&target.key().unwrap()).unwrap(), registered(&a, 4096), registered(&a, 4096));
    used.write(0, &[7; 4096]).unwrap();
    peer.faults().unwrap().pause();
    to.put(0, &used, 0, 4096, 0, PROMPT).unwrap();
    assert_eq!((unused.destroy(), used.destroy().unwrap_err().status()), (Ok(()), Status::Busy));
    peer.faults().unwrap().resume();
    assert_eq!((peer.disconnect(), contents(&target)), (Ok(()), vec![7; 4096]));
}

#[test]
fn a_lost_operation_is_reported_once_by_whichever_call_comes_first() {
    let (a, b) = pair(Path::Loopback);
    let target = b.alloc(8).unwrap();
    let lose_a_put = || {
        let peer = a.connect(&b.address()).unwrap();
        let to = peer.import(&target.key().unwrap()).unwrap();
        peer.faults().unwrap().pause();
        to.put_value(0, 1, 8, 1, PROMPT).unwrap();
        peer.faults().unwrap().cut();
        peer
    };
    let error = lose_a_put().disconnect().unwrap_err();
    assert!(error.status() == Status::PeerLost && error.to_string().contains("channel 1"), "{error}");
    let firsts: [&dyn Fn(&crate::Connection) -> Status; 3] = [
        &|peer| peer.flush(1, PATIENCE).unwrap_err().status(),
        // SAFETY: the connection outlives the call.
        &|peer| unsafe { peal_device::flush(Thread, peer.handle(), 1, peal_device::FOREVER) }.unwrap_err(),
        &|_| a.clone().destroy().unwrap_err().status(),
    ];
    for first in firsts {
        let peer = lose_a_put();
        assert_eq!((first(&peer), peer.disconnect()), (Status::PeerLost, Ok(())));
    }
}

#[test]
fn a_target_that_ends_after_its_signal_has_lost_nothing() {
    for (path, channel) in PATHS.into_iter().flat_map(|path| [(path, 1), (path, crate::ALL_CHANNELS)]) {
        let (a, b) = pair(path);
        let (peers, signal) = ([(); 2].map(|()| a.connect(&b.address()).unwrap()), b.alloc(8).unwrap());
        let imports = peers.each_ref().map(|peer| peer.import(&signal.key().unwrap()).unwrap());
        imports.iter().for_each(|to| to.signal_add(0, 1, 1, PROMPT).unwrap());
        signal.wait_signal(0, Compare::Eq, 2, PATIENCE).unwrap();
        drop((signal, b));
        let [flushed, unflushed] = peers;
        eventually(|| flushed.failure().unwrap().is_some());
        let flushes = [(); 2].map(|()| flushed.flush(channel, PATIENCE).map_err(|error| error.status()));
        assert_eq!((flushes, unflushed.disconnect()), ([Ok(()), Err(Status::PeerLost)], Ok(())), "{path}");
    }
}

#[test]
fn leaving_a_group_delivers_or_returns_its_connections_error() {
    for is_cut in [false, true] {
        let open = |_| Context::new(&config(Path::Loopback)).unwrap();
        let outcomes = launch_with(1, open, |context, group| {
            let (group, signal) = (group.unwrap(), context.alloc(8).unwrap());
            let imports = group.import_all(&signal).unwrap();
            imports[0].signal_add(0, 1, 1, Flags::DEFER).unwrap();
            if is_cut {
                group.connections()[0].faults().unwrap().cut();
            }
            (group.destroy().map_err(|error| error.status()), signal.signal_read(0).unwrap())
        });
        assert_eq!(outcomes, [if is_cut { (Err(Status::PeerLost), 0) } else { (Ok(()), 1) }]);
    }
}
