//! What a put does on each kind of import.

mod rig;

use std::ptr::from_ref;

use peal_device::internals::descriptor::{CONSUMER_READS, Descriptor, Mint, STAGED, stamp};
use peal_device::internals::wqe::Operands;
use peal_device::{DEFER, Status, Thread, put};
use rig::{Consumer, DEFERRED, Rig, Shape};

const KEY: u32 = 0xaa03;
static SOURCE: [u32; 8] = [1, 2, 3, 4, 5, 6, 7, 8];

/// Puts to an import that is `mapped` there, or else staged.
fn put_to(rig: &Rig, mapped: u64, bytes: u64, flags: u32) -> Result<(), Status> {
    let region =
        |address, owner, flags| Descriptor { address, length: 32, owner, key: KEY, stamp: stamp(1, flags), mapped };
    let import = region(0x1000, from_ref(&*rig.queue) as u64, STAGED);
    let local = region(SOURCE.as_ptr() as u64, from_ref(&rig.memory.rank) as u64, CONSUMER_READS);
    let mint = Mint { on_gpu: false, channels: 1, context: 1 };
    let (to, from) = (mint.remote(from_ref(&import) as u64, 1), mint.local(from_ref(&local) as u64, 1));
    // SAFETY: both descriptors, and all that they point to, outlive the call.
    unsafe { put(Thread, to, 0, from, 0, bytes, 0, flags) }
}

fn posted_for(bytes: u64) -> Vec<Operands> {
    let rig = Rig::new(Shape::new(2, 0));
    put_to(&rig, 0, bytes, 0).unwrap();
    let mut posted = Vec::new();
    Consumer::new(&rig).poll_with(|request| posted.push(request.operands));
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
fn a_prompt_mapped_put_pushes_out_what_is_deferred() {
    let (rig, mut target) = (Rig::new(Shape::new(2, 0)), [0_u32; 8]);
    let mut consumer = Consumer::new(&rig);
    rig.post(7, 1, DEFERRED);
    for (flags, rung) in [(DEFER, &[][..]), (0, &[7])] {
        put_to(&rig, target.as_mut_ptr() as u64, 32, flags).unwrap();
        consumer.poll();
        assert_eq!((&consumer.tags[..], target), (rung, SOURCE));
    }
}
