//! The host's lists on contexts that have a fake NIC.

use super::lists::Ends;
use super::verbs::{ON_GPU, REACHABLE, Rig};
use super::*;
use crate::ListProtocol::{Batch, Emulation};
use crate::{HostElement, ListOptions, Status};

#[test]
fn each_topology_has_its_protocol() {
    let rows: [(&[_], _, _, _); 5] = [
        (&[REACHABLE], Path::Verbs, Path::Mapped, Batch),
        (&[], Path::Loopback, Path::Mapped, Batch),
        (&[REACHABLE, ("mapped", "no")], Path::Verbs, Path::Verbs, Batch),
        (&[REACHABLE, ("mapped", "no"), ("nic", "absent0")], Path::Loopback, Path::Loopback, Emulation),
        (&[REACHABLE, ("mapped", "no"), ("nic", "absent0"), ("loopback", "no")], Path::Tcp, Path::Tcp, Emulation),
    ];
    for (changes, queued, path, protocol) in rows {
        let (rig, defaults) = (Rig::new(), [ON_GPU, ("verbs", "try"), ("mapped", "try"), ("loopback", "try")]);
        let open = || rig.context(&[&defaults, changes].concat());
        let ends = Ends::new((open(), open()), (true, true), 30_000);
        assert_eq!((ends.peer.path(), ends.to.path()), (queued, path), "{changes:?}");
        ends.assert_carries(&ends.list(&[9000, 0, 1, 9001]), None, protocol);
    }
}

#[test]
fn a_list_is_pending_while_the_nic_may_read_its_sources_in_any_memory() {
    let rig = Rig::new();
    for on_gpu in [false, true] {
        let ends = Ends::new((rig.context(&[ON_GPU]), rig.context(&[ON_GPU])), (on_gpu, on_gpu), 4096);
        let list = ends.list(&[100, 200]);
        rig.fabric.set_silent(true);
        let posted = ends.peer.put_list(&list, ListOptions::default()).unwrap();
        let request = posted.request.unwrap();
        assert_eq!(request.wait(Duration::from_millis(20)).unwrap_err().status(), Status::TimedOut);
        rig.fabric.set_silent(false);
        assert_eq!((posted.protocol, request.wait(PATIENCE)), (Batch, Ok(())));
        ends.take(&list);
    }
}

#[test]
fn a_list_with_a_source_that_the_nic_refused_sends_nothing_and_spares_its_channel() {
    let rig = Rig::new();
    let managed = rig.process.malloc_managed(4096);
    let open = || rig.context(&[ON_GPU, REACHABLE, ("verbs", "try")]);
    let ends = Ends::new((open(), open()), (true, true), 4096);
    // SAFETY: the allocation outlives the contexts.
    let refused = unsafe { ends.contexts.0.register(managed.addr as *mut u8, managed.len) }.unwrap();
    let (good, bad) = (ends.element(0, 0, 8), HostElement { src: &refused, ..ends.element(8, 0, 8) });
    ends.assert_refuses(&[good, bad], ends.signalled(), Status::Unsupported, "element 1: fake0 cannot register");
    ends.assert_carries(&[good], None, Batch);
}
