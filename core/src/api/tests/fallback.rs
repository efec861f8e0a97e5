//! A region that its owner's NIC cannot register is mapped where it can be, and goes by messages elsewhere. Signals and
//! flushes keep their order across the two paths.

use peal_device::Thread;

use super::verbs::{ON_GPU, REACHABLE, Rig};
use super::*;
use crate::sys::cuda::fake::Process;
use crate::{Compare, HostElement, ListOptions, ListProtocol, SignalOp, Status};

const LEN: u64 = 20_000;

/// `open` gives contexts on the fake GPU that reach each other by `nic`, over a fabric that holds writes back.
pub(super) fn assert_falls_back(process: &std::sync::Arc<Process>, nic: Path, open: impl Fn(Mode) -> Context) {
    for (mapped, path) in [(Mode::No, Path::Loopback), (Mode::Try, Path::Mapped)] {
        let managed = process.malloc_managed(LEN);
        let (a, b) = (open(mapped), open(mapped));
        let (peer, source, usual) = (a.connect(&b.address()).unwrap(), a.alloc(LEN).unwrap(), b.alloc(LEN).unwrap());
        let by_nic = crate::internals::import_queued(&peer, &usual.key().unwrap()).unwrap();
        by_nic.put_value(0, 1, 8, 1, Flags::DEFER).unwrap();
        // SAFETY: the allocation outlives the contexts.
        let refused = unsafe { b.register(managed.addr as *mut u8, LEN) }.unwrap();
        let by_messages = peer.import(&refused.key().unwrap()).unwrap();
        assert_eq!([peer.path(), by_nic.path(), by_messages.path(), by_messages.signal_path()], [nic, nic, path, path]);

        let both = [(&by_nic, &usual), (&by_messages, &refused)];
        let mut seed = 0;
        for ((to, target), (to_signal, signal)) in both.into_iter().flat_map(|data| both.map(|signal| (data, signal))) {
            let (dst, flag, src) = (for_host(to.handle()), for_host(to_signal.handle()), for_host(source.handle()));
            let element = HostElement { dst: to, dst_offset: 16, src: &source, src_offset: 16, bytes: LEN - 16 };
            let senders: [&dyn Fn(u64); 5] = [
                &|n| to.put_signal(16, &source, 16, LEN - 16, to_signal, 8, SignalOp::Set, n, 0, PROMPT).unwrap(),
                &|n| {
                    to.put(16, &source, 16, LEN - 16, 0, Flags::DEFER)
                        .and(to_signal.signal_set(8, n, 0, PROMPT))
                        .unwrap()
                },
                &|n| {
                    drop(
                        peer.put_list(&[element], ListOptions::default().signal(to_signal, 8, SignalOp::Set, n))
                            .unwrap(),
                    )
                },
                &|n| {
                    // SAFETY: the handles' objects are alive, and all that they lead to is this process's memory.
                    unsafe {
                        peal_device::put_signal(Thread, dst, 16, src, 16, LEN - 16, flag, 8, SignalOp::Set, n, 0, 0)
                            .unwrap();
                        // A kernel has queues of its own, so the host's atomic below could pass this signal.
                        peal_device::fetch_add(Thread, flag, 0, 0, 0).unwrap();
                    }
                },
                &|n| {
                    to.put(16, &source, 16, LEN - 16, 1, Flags::DEFER).and(peer.flush(1, PATIENCE)).unwrap();
                    signal.write(8, &n.to_ne_bytes()).unwrap();
                },
            ];
            for (way, send) in senders.iter().enumerate() {
                seed += 1;
                let data = pattern(LEN as usize, seed);
                source.write(0, &data).unwrap();
                send(seed as u64);
                // This atomic flushes only the data that took the signal's own path.
                to_signal.fetch_add(0, 0, 0).unwrap();
                signal.wait_signal(8, Compare::Eq, seed as u64, PATIENCE).unwrap();
                assert!(
                    contents(target)[16..] == data[16..],
                    "way {way}: {} data, {} signal",
                    to.path(),
                    to_signal.path()
                );
            }
        }

        let element = |dst| HostElement { dst, dst_offset: 16, src: &source, src_offset: 0, bytes: 100 };
        let posted = peer.put_list(&[element(&by_nic), element(&by_messages)], ListOptions::default()).unwrap();
        assert_eq!(
            posted.protocol,
            if path == Path::Mapped { ListProtocol::PerElement } else { ListProtocol::Emulation }
        );
        peer.flush(0, PATIENCE).unwrap();
        assert!([&usual, &refused].iter().all(|region| contents(region)[16..116] == contents(&source)[..100]));
        assert_eq!((usual.signal_read(0), peer.failure()), (Ok(1), Ok(None)));
        assert_eq!(peer.disconnect(), Ok(()));
        assert_eq!(by_messages.signal_add(0, 1, 0, PROMPT).unwrap_err().status(), Status::StaleHandle);
    }
}

#[test]
fn a_region_that_the_nic_refuses_is_reached_beside_verbs() {
    let rig = Rig::new();
    let open = |mapped: Mode| {
        let mapped = if mapped == Mode::No { "no" } else { "try" };
        rig.context(&[ON_GPU, REACHABLE, ("verbs", "try"), ("loopback", "try"), ("mapped", mapped)])
    };
    assert_falls_back(&rig.process, Path::Verbs, open);
}

#[test]
fn an_import_that_is_tried_again_links_both_paths_whichever_driver_call_failed() {
    let rig = Rig::new();
    let open = || rig.context(&[ON_GPU, REACHABLE, ("verbs", "try"), ("loopback", "try"), ("mapped", "no")]);
    for step in 0.. {
        let (managed, a, b) = (rig.process.malloc_managed(LEN), open(), open());
        let (peer, source, usual) = (a.connect(&b.address()).unwrap(), a.alloc(LEN).unwrap(), b.alloc(LEN).unwrap());
        let by_nic = peer.import(&usual.key().unwrap()).unwrap();
        // SAFETY: the allocation outlives the contexts.
        let refused = unsafe { b.register(managed.addr as *mut u8, LEN) }.unwrap();
        let key = refused.key().unwrap();
        rig.process.fail_after(step, crate::sys::cuda::Code::OUT_OF_MEMORY);
        let first = peer.import(&key);
        if rig.process.clear_faults() {
            return assert!(step > 10);
        }
        let by_messages = first.or_else(|_| peer.import(&key)).unwrap();
        let (dst, src, flag) = (for_host(by_nic.handle()), for_host(source.handle()), for_host(by_messages.handle()));
        // SAFETY: the handles' objects are alive, and all that they lead to is this process's memory.
        let sent = unsafe { peal_device::put_signal(Thread, dst, 0, src, 0, 100, flag, 0, SignalOp::Set, 1, 0, 0) };
        assert_eq!((sent, refused.wait_signal(0, Compare::Eq, 1, PATIENCE)), (Ok(()), Ok(1)), "step {step}");
    }
}
