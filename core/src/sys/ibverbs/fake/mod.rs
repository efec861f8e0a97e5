//! A stand-in for libibverbs and its NICs, for tests.
//!
//! It fails the calls that it is told to, accounts for its objects, and carries out requests within this process
//! when their completion queue is polled. It takes the liberties that a NIC may: an unfenced request passes earlier
//! reads, with [`NicHardware::holds_writes`] data is acknowledged before it is in memory, and with
//! [`NicHardware::reorders_writes`] only atomics stay behind writes.

mod calls;
mod execute;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;

use super::abi;
use super::api::{ObjectKind, Raw, Verbs};
use crate::sys::sync::{Mutex, MutexGuard};

/// What a [`Fabric`] has. The default is one RoCE device, `fake0`, with one active port.
#[derive(Clone)]
pub struct NicHardware {
    /// The devices' names.
    pub devices: Vec<&'static str>,
    /// What each reports.
    pub device: abi::DeviceAttributes,
    /// The ports of each.
    pub ports: Vec<abi::PortAttributes>,
    /// The GID table of each port: an address and an `IBV_GID_TYPE_*`.
    pub gids: Vec<(&'static str, u32)>,
    /// The partition table of each port.
    pub pkeys: Vec<u16>,
    /// Whether each has a Data Direct device.
    pub has_data_direct: bool,
    /// Whether an address is of GPU memory.
    pub is_gpu_memory: Arc<dyn Fn(u64) -> bool + Send + Sync>,
    /// Whether GPU memory can be registered by its address.
    pub peer_memory: bool,
    /// Whether a NIC's writes to host or GPU memory stay in flight until the NIC reads that kind of memory.
    /// Only the results of its own reads and atomics in host memory are always there by their completion.
    pub holds_writes: bool,
    /// Whether writes arrive as under adaptive routing: last first, and only when an atomic or a completion needs them.
    pub reorders_writes: bool,
}

impl Default for NicHardware {
    fn default() -> Self {
        let port = abi::PortAttributes {
            state: abi::PORT_ACTIVE,
            active_mtu: abi::MTU_1024,
            gid_tbl_len: 16,
            max_msg_sz: 1 << 30,
            link_layer: abi::LINK_LAYER_ETHERNET as u8,
            ..Default::default()
        };
        let device = abi::DeviceAttributes {
            max_qp_wr: 1 << 15,
            max_cqe: 1 << 20,
            max_qp_rd_atom: 16,
            max_qp_init_rd_atom: 16,
            atomic_cap: abi::ATOMIC_HCA,
            ..Default::default()
        };
        let gids = vec![("fe80::1", abi::GID_TYPE_ROCE_V2), ("::ffff:192.0.2.1", abi::GID_TYPE_ROCE_V2)];
        let is_gpu_memory = Arc::new(|_| false);
        Self {
            devices: vec!["fake0"],
            device,
            ports: vec![port],
            gids,
            pkeys: vec![0xffff],
            has_data_direct: false,
            is_gpu_memory,
            peer_memory: true,
            holds_writes: false,
            reorders_writes: false,
        }
    }
}

/// How much has been posted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PostLog {
    /// Calls of `ibv_post_send`.
    pub calls: usize,
    /// The requests in them.
    pub requests: usize,
}

/// NICs that all reach each other.
pub struct Fabric {
    hardware: NicHardware,
    state: Mutex<FabricState>,
}

#[derive(Default)]
struct FabricState {
    last_object: usize,
    /// Each live object, and those that it depends on.
    objects: HashMap<Raw, (ObjectKind, Vec<Raw>)>,
    regions: HashMap<Raw, FakeMr>,
    pairs: HashMap<Raw, FakeQp>,
    /// Writes that are in flight to memory, oldest first.
    held: Vec<HeldWrite>,
    /// Which call to fail (`None` is any), after how many more, and with what error number.
    fault: Option<(Option<&'static str>, usize, i32)>,
    /// How many more requests are carried out, if not all.
    requests_left: Option<usize>,
    observer: Option<Box<dyn FnMut() + Send>>,
    made: HashMap<ObjectKind, usize>,
    posted: PostLog,
    data_direct_regions: usize,
    violations: Vec<String>,
}

#[derive(Clone, Copy)]
struct FakeMr {
    domain: Raw,
    address: u64,
    len: u64,
    access: u32,
    on_gpu: bool,
}

struct FakeQp {
    domain: Raw,
    cq: Raw,
    capacity: abi::QpCapacity,
    state: u32,
    access: u32,
    peer: Raw,
    /// Its first send PSN, and the PSN that it expects.
    packets: (u32, u32),
    waiting: VecDeque<Work>,
    /// Writes that later requests have passed.
    late: Vec<Work>,
    /// Requests take up room until a completion at or after them has been polled.
    occupied: u32,
    unreported: u32,
    completions: VecDeque<(u64, u32, u32)>,
}

#[derive(Clone, Copy)]
struct Work {
    id: u64,
    opcode: u32,
    flags: u32,
    local: abi::Segment,
    inline: [u8; 64],
    remote: abi::AtomicTarget,
}

struct HeldWrite {
    region: Raw,
    on_gpu: bool,
    address: u64,
    bytes: Vec<u8>,
}

impl Fabric {
    /// A fabric, and the same as the library that reaches it.
    pub fn new(hardware: NicHardware) -> (Arc<Self>, Arc<dyn Verbs>) {
        let fabric = Arc::new(Self { hardware, state: Mutex::default() });
        (fabric.clone(), fabric)
    }

    /// Fails the next such call, named as in `verbs.h`.
    pub fn fail(&self, call: &'static str, errno: i32) {
        self.state().fault = Some((Some(call), 0, errno));
    }

    /// Fails one call, whichever comes after `skip` more. Polls and destructions are not counted.
    pub fn fail_after(&self, skip: usize, errno: i32) {
        self.state().fault = Some((None, skip, errno));
    }

    /// Forgets a failure that is still to come, and says whether there was one.
    pub fn clear_fault(&self) -> bool {
        self.state().fault.take().is_some()
    }

    /// While set, no request is carried out or completed.
    pub fn set_silent(&self, silent: bool) {
        self.state().requests_left = silent.then_some(0);
    }

    /// The same, from the first fence or poll after so many more requests.
    pub fn fall_silent_after(&self, requests: usize) {
        self.state().requests_left = Some(requests);
    }

    /// Calls `observer` after each request is carried out, so that it sees what a thread that polls memory could see.
    pub fn observe(&self, observer: Option<Box<dyn FnMut() + Send>>) {
        self.state().observer = observer;
    }

    /// How many objects are alive.
    pub fn live_objects(&self) -> usize {
        self.state().objects.len()
    }

    /// How many objects of a kind have ever been made.
    pub fn made(&self, kind: ObjectKind) -> usize {
        self.state().made.get(&kind).copied().unwrap_or(0)
    }

    /// How many MRs have ever been made for Data Direct.
    pub fn data_direct_regions(&self) -> usize {
        self.state().data_direct_regions
    }

    /// What has been posted since this was last called.
    pub fn take_posted(&self) -> PostLog {
        std::mem::take(&mut self.state().posted)
    }

    /// What has been done that peal must never do.
    pub fn violations(&self) -> Vec<String> {
        self.state().violations.clone()
    }

    fn state(&self) -> MutexGuard<'_, FabricState> {
        self.state.lock()
    }

    /// Starts a call, unless it is due to fail.
    fn begin(&self, call: &'static str) -> io::Result<MutexGuard<'_, FabricState>> {
        let mut state = self.state();
        match &mut state.fault {
            Some((wanted, _, _)) if wanted.is_some_and(|wanted| wanted != call) => {}
            Some((_, skip @ 1.., _)) => *skip -= 1,
            &mut Some((_, _, errno)) => {
                state.fault = None;
                return Err(io::Error::from_raw_os_error(errno));
            }
            None => {}
        }
        Ok(state)
    }
}

impl FabricState {
    fn make(&mut self, kind: ObjectKind, parents: &[Raw]) -> Raw {
        self.last_object += 1;
        *self.made.entry(kind).or_default() += 1;
        self.objects.insert(Raw(self.last_object), (kind, parents.into()));
        Raw(self.last_object)
    }
}
