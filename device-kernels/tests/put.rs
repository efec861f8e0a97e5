//! Which request a put becomes, for a consumer that cannot read every source.

mod rig;

use std::ptr::from_ref;

use peal_device::descriptor::{CONSUMER_READS, Descriptor, Mint, STAGED, stamp};
use peal_device::wqe::Operands;
use peal_device::{Thread, put};
use rig::{Consumer, Rig, Shape};

const KEY: u32 = 0xaa03;
static SOURCE: [u32; 8] = [1, 2, 3, 4, 5, 6, 7, 8];

fn posted_for(bytes: u64) -> Vec<Operands> {
    let rig = Rig::new(Shape::new(2, 0));
    let region =
        |address, owner, flags| Descriptor { address, length: 32, owner, key: KEY, stamp: stamp(1, flags), mapped: 0 };
    let import = region(0x1000, from_ref(&*rig.queue) as u64, STAGED);
    let local = region(SOURCE.as_ptr() as u64, from_ref(&rig.memory.rank) as u64, CONSUMER_READS);
    let mint = Mint { on_gpu: false, channels: 1, context: 1 };
    let (to, from) = (mint.remote(from_ref(&import) as u64, 1), mint.local(from_ref(&local) as u64, 1));
    // SAFETY: both descriptors, and all that they point to, outlive the call.
    unsafe { put(Thread, to, 0, from, 0, bytes, 0, 0) }.unwrap();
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
