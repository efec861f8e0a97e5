//! What a put does on each kind of import, and what a handle of another release does.

mod rig;

use std::ptr::from_ref;

use peal_device::internals::descriptor::{Descriptor, DescriptorFlags, HandleEncoder, LAYOUT, gen_flags, group_handle};
use peal_device::internals::wqe::Operands;
use peal_device::{DEFER, Status, Thread, barrier, flush, put, signal_add, signal_reset};
use rig::{Consumer, DEFERRED, Rig, Shape};

const KEY: u32 = 0xaa03;
static SOURCE: [u32; 8] = [1, 2, 3, 4, 5, 6, 7, 8];

/// Puts to an import that is `mapped` there, or else staged.
fn put_to(rig: &Rig, mapped: u64, bytes: u64, flags: u32) -> Result<(), Status> {
    let region = |address, owner, flags| Descriptor {
        address,
        length: 32,
        owner,
        key: KEY,
        gen_flags: gen_flags(1, flags),
        mapped,
        ..Descriptor::default()
    };
    let import = region(0x1000, from_ref(&*rig.queue) as u64, DescriptorFlags::STAGED);
    let local = region(SOURCE.as_ptr() as u64, from_ref(&rig.memory.context) as u64, DescriptorFlags::CONSUMER_READS);
    let encoder = HandleEncoder { on_gpu: false, channels: 1, context: 1 };
    let (to, from) = (encoder.remote(from_ref(&import) as u64, 1), encoder.local(from_ref(&local) as u64, 1));
    // SAFETY: both descriptors, and all that they point to, outlive the call.
    unsafe { put(Thread, to, 0, from, 0, bytes, 0, flags) }
}

fn posted_for(bytes: u64) -> Vec<Operands> {
    let rig = Rig::new(Shape::new(2, 0));
    put_to(&rig, 0, bytes, 0).unwrap();
    let mut posted = Vec::new();
    Consumer::new(&rig).poll_with(|wqe| posted.push(wqe.operands));
    posted
}

#[test]
fn a_put_is_inline_only_while_it_fits_one_slot() {
    assert_eq!(posted_for(28), [Operands::Inline { words: [1, 2, 3, 4, 5, 6, 7], bytes: 28 }]);
    for bytes in [29, 32] {
        assert_eq!(posted_for(bytes.into()), [Operands::Buffer { address: SOURCE.as_ptr() as u64, key: KEY, bytes }]);
    }
}

#[test]
fn a_put_of_nothing_posts_nothing() {
    assert_eq!(posted_for(0), []);
}

#[test]
fn a_mapped_put_on_a_failed_channel_writes_nothing() {
    let (rig, mut target) = (Rig::new(Shape::new(2, 0)), [0_u32; 8]);
    assert_eq!(put_to(&rig, target.as_mut_ptr() as u64, 8, 0), Ok(()));
    _ = rig.queue.fail(Status::PeerLost);
    assert_eq!(put_to(&rig, target.as_mut_ptr() as u64, 32, 0), Err(Status::PeerLost));
    assert_eq!(target, [1, 2, 0, 0, 0, 0, 0, 0]);
}

#[test]
fn an_undeferred_mapped_put_rings_for_deferred_wqes() {
    let (rig, mut target) = (Rig::new(Shape::new(2, 0)), [0_u32; 8]);
    let mut consumer = Consumer::new(&rig);
    rig.post(7, 1, DEFERRED);
    for (flags, rung) in [(DEFER, &[][..]), (0, &[7])] {
        put_to(&rig, target.as_mut_ptr() as u64, 32, flags).unwrap();
        consumer.poll();
        assert_eq!((&consumer.tags[..], target), (rung, SOURCE));
    }
}

/// The handle as a release of another layout would have made it.
fn of_layout<Handle: Copy>(mut handle: Handle, layout: u32) -> Handle {
    // SAFETY: every handle is an address and a tag, whose top five bits are the layout.
    let tag = unsafe { &mut *(&raw mut handle).cast::<u64>().add(1) };
    *tag = *tag << 5 >> 5 | u64::from(layout) << 59;
    handle
}

#[test]
fn a_handle_of_another_layout_is_refused_and_nothing_is_written() {
    let (rig, mut words) = (Rig::new(Shape::new(4, 0)), [7_u64, 0]);
    let (queue, context) = (from_ref(&*rig.queue) as u64, from_ref(&rig.memory.context) as u64);
    let start = words.as_mut_ptr() as u64;
    let region = |owner, mapped| Descriptor {
        address: start,
        length: 8,
        owner,
        key: KEY,
        gen_flags: gen_flags(1, DescriptorFlags::empty()),
        mapped,
        ..Descriptor::default()
    };
    let (import, local) = (region(queue, start + 8), region(context, 0));
    let encoder = HandleEncoder { on_gpu: false, channels: 1, context: 1 };
    let (to, peer) = (encoder.remote(from_ref(&import) as u64, 1), encoder.peer(from_ref(&import) as u64, 1));
    let from = encoder.local(from_ref(&local) as u64, 1);
    // A flush would ring for this.
    rig.post(7, 1, DEFERRED);
    // SAFETY: both descriptors, and all that they point to, outlive the calls.
    let operate = |layout| unsafe {
        [
            put(Thread, of_layout(to, layout), 0, from, 0, 8, 0, 0),
            put(Thread, to, 0, of_layout(from, layout), 0, 8, 0, 0),
            signal_add(Thread, of_layout(to, layout), 0, 1, 0, 0),
            signal_reset(of_layout(from, layout), 0),
            flush(Thread, of_layout(peer, layout), 0, 0),
        ]
    };
    let mut consumer = Consumer::new(&rig);
    for layout in [LAYOUT - 1, LAYOUT + 1, 31] {
        assert_eq!(operate(layout), [Err(Status::VersionMismatch); 5]);
        // SAFETY: the handle is refused before it is followed.
        assert_eq!(unsafe { barrier(Thread, of_layout(group_handle(from), layout), 0) }, Err(Status::VersionMismatch));
    }
    consumer.poll();
    assert_eq!((words, consumer.tags.len()), ([7, 0], 0));

    assert_eq!(operate(LAYOUT), [Ok(()), Ok(()), Ok(()), Ok(()), Err(Status::TimedOut)]);
    consumer.poll();
    assert_eq!((words, consumer.tags.len()), ([0, 7], 2));
}
