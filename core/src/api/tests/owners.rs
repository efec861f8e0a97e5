//! Regions that keep their memory's owner, and finding a region by an address.

use std::sync::Arc;

use super::fake_gpu::{on_gpu, process};
use super::*;
use crate::Status;

/// A region of a new buffer, and a count that falls to 0 when peal lets that go.
fn owned(context: &Context) -> (Region, impl Fn() -> usize + use<>) {
    let mut buffer = Arc::new([7_u64; 512]);
    let (start, watcher) = (Arc::get_mut(&mut buffer).unwrap().as_mut_ptr().cast(), Arc::downgrade(&buffer));
    // SAFETY: the buffer is the memory, and nothing else refers to it.
    (unsafe { context.register_owned(start, 4096, buffer) }.unwrap(), move || watcher.strong_count())
}

#[test]
fn an_owner_is_released_when_the_last_import_is() {
    for path in PATHS {
        let (a, b) = pair(path);
        let (region, owners) = owned(&b);
        let peer = a.connect(&b.address()).unwrap();
        let import = peer.import(&region.key().unwrap()).unwrap();
        assert_eq!((import.path(), region.destroy(), owners()), (path, Ok(()), 1));
        drop(import);
        eventually(|| owners() == 0);

        let (unshared, owners) = owned(&b);
        assert_eq!((unshared.destroy(), owners()), (Ok(()), 0));
    }
}

#[test]
fn an_owner_outlasts_a_put_that_is_stalled() {
    let (a, b) = pair(Path::Loopback);
    let ((source, owners), target, peer) = (owned(&a), b.alloc(4096).unwrap(), a.connect(&b.address()).unwrap());
    let import = peer.import(&target.key().unwrap()).unwrap();
    peer.faults().unwrap().pause();
    import.put(0, &source, 0, 4096, 0, PROMPT).unwrap();
    assert_eq!((source.destroy(), owners()), (Ok(()), 1));
    peer.faults().unwrap().resume();
    eventually(|| owners() == 0);
    assert_eq!((peer.flush(0, PATIENCE), target.signal_read(4088)), (Ok(()), Ok(7)));
}

#[test]
fn an_owner_of_gpu_memory_is_released_with_no_further_call_and_at_once_on_failure() {
    let (_machine, process) = process();
    let (a, b) = (pair(Path::Tcp).0, on_gpu(Path::Tcp, &process).unwrap());
    let memory = Arc::new(process.malloc(0, 4096));
    // SAFETY: the allocation is the memory.
    let register = |bytes| unsafe { b.register_owned(memory.addr as *mut u8, bytes, memory.clone()) };
    assert_eq!((register(0).unwrap_err().status(), Arc::strong_count(&memory)), (Status::InvalidArgument, 1));
    let (region, peer) = (register(4096).unwrap(), a.connect(&b.address()).unwrap());
    let import = peer.import(&region.key().unwrap()).unwrap();
    drop(region);
    assert_eq!(Arc::strong_count(&memory), 2);
    drop(import);
    eventually(|| Arc::strong_count(&memory) == 1);
}

#[test]
fn a_range_is_found_in_the_region_that_holds_it_whole() {
    let (context, start) = (pair(Path::Mapped).0, vec![0_u8; 1000].leak().as_mut_ptr());
    // SAFETY: the memory is leaked.
    let register = |offset, bytes| unsafe { context.register(start.add(offset), bytes) }.unwrap();
    let (outer, mut inner) = (register(100, 800), register(200, 100));
    let find = |offset, bytes| context.find_region(start.wrapping_add(offset), bytes);
    assert_eq!([find(100, 800), find(250, 51)], [Some((outer.handle(), 0)), Some((outer.handle(), 150))]);
    assert_eq!([find(250, 50), find(299, 0)], [Some((inner.handle(), 50)), Some((inner.handle(), 99))]);
    assert_eq!([find(99, 2), find(899, 2), find(900, 0), find(100, u64::MAX)], [None; 4]);
    inner.deregister().unwrap();
    assert_eq!(find(250, 50), Some((outer.handle(), 150)));
    drop(outer);
    assert_eq!(find(250, 50), None);
}
