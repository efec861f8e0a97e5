//! A read-only file mapping is a source on every path, and each way to write it is refused.

use std::io::Write;
use std::os::fd::AsRawFd;

use peal_device::Thread;

use super::verbs::Rig;
use super::*;
use crate::{HostElement, ListOptions, SignalOp, Status};

const LEN: u64 = 8192;

/// Registers a mapping of [`pattern`] that is never unmapped.
pub(super) fn file_mapping(context: &Context) -> Region {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&pattern(LEN as usize, 0)).unwrap();
    // SAFETY: the kernel picks an address that nothing uses, and the mapping is leaked.
    unsafe {
        let start =
            libc::mmap(std::ptr::null_mut(), LEN as usize, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), 0);
        context.register(start.cast(), LEN).unwrap()
    }
}

pub(super) fn assert_is_only_read(path: Path, open: impl Fn() -> Context) {
    let (a, b, data) = (open(), open(), pattern(LEN as usize, 0));
    let (ours, theirs) = (file_mapping(&a), file_mapping(&b));
    let (get_dest, target, peer) = (a.alloc(LEN).unwrap(), b.alloc(LEN).unwrap(), a.connect(&b.address()).unwrap());
    let [to_target, to_theirs] = [&target, &theirs].map(|region| peer.import(&region.key().unwrap()).unwrap());
    assert_eq!([to_target.path(), to_theirs.path()], [path; 2]);

    let list = [HostElement { dst: &to_theirs, dst_offset: 0, src: &get_dest, src_offset: 0, bytes: 8 }];
    let by_host = [
        ours.write(0, &[0]),
        ours.signal_reset(0),
        ours.get(0, &to_target, 0, 8, 0, PROMPT),
        to_theirs.put(0, &get_dest, 0, 8, 0, PROMPT),
        to_theirs.put_value(0, 0, 8, 0, PROMPT),
        to_theirs.signal_add(0, 1, 0, PROMPT),
        to_theirs.signal_set(0, 1, 0, PROMPT),
        to_theirs.fetch_add(0, 1, 0).map(drop),
        to_theirs.compare_swap(0, 0, 1, 0).map(drop),
        to_target.put_signal(0, &ours, 0, 8, &to_theirs, 0, SignalOp::Add, 1, 0, PROMPT),
        peer.put_list(&list, ListOptions::default()).map(drop),
    ];
    for (nth, error) in by_host.into_iter().map(Result::unwrap_err).enumerate() {
        assert!(error.status() == Status::InvalidArgument && error.to_string().contains("read-only"), "{nth}: {error}");
    }
    let (local, remote) = (for_host(ours.handle()), for_host(to_theirs.handle()));
    // SAFETY: the handles' objects are alive, and all that they lead to is this process's memory.
    let by_kernel = unsafe {
        [
            peal_device::signal_reset(local, 0),
            peal_device::get(Thread, local, 0, remote, 8, 8, 0, 0),
            peal_device::put(Thread, remote, 0, local, 8, 8, 0, 0),
            peal_device::signal_add(Thread, remote, 0, 1, 0, 0),
        ]
    };
    assert_eq!(by_kernel, [Err(Status::InvalidArgument); 4]);

    to_target.put(0, &ours, 0, LEN, 0, PROMPT).and_then(|()| get_dest.get(0, &to_theirs, 0, LEN, 0, PROMPT)).unwrap();
    peer.flush(0, PATIENCE).unwrap();
    assert!([&target, &get_dest, &ours, &theirs].iter().all(|region| contents(region) == data));
}

#[test]
fn a_read_only_file_is_a_source_and_never_a_target() {
    let (rig, (_machine, process)) = (Rig::new(), super::fake_gpu::process());
    for path in PATHS {
        assert_is_only_read(path, || Context::new(&config(path)).unwrap());
        assert_is_only_read(path, || super::fake_gpu::on_gpu(path, &process).unwrap());
    }
    assert_is_only_read(Path::Verbs, || rig.context(&[]));
}
