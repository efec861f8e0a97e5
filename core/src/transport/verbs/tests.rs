//! The owning types over libverbs. "The NIC" is the device that `PEAL_TEST_NIC` names, or else a fake.

use std::fmt::Write as _;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs};

use crate::memory::MemoryBlock;
use crate::sys::ibverbs::fake::{Fabric, NicHardware};
use crate::sys::ibverbs::{self, abi};
use crate::transport::ib::{Access, CompletionQueue, MemoryRegion, Nic, PortAddress, QueuePair};
use crate::{Config, Result, Status};

fn with(settings: &[(&str, &str)]) -> Config {
    let mut config = Config::default();
    settings.iter().for_each(|(name, value)| config.set(name, value).unwrap());
    config
}

fn nic() -> Nic {
    let (verbs, name) = match env::var("PEAL_TEST_NIC") {
        Ok(name) => (ibverbs::load().unwrap(), name),
        Err(_) => (Fabric::new(NicHardware::default()).1, "fake0".into()),
    };
    let nic = Nic::choose(&verbs, &with(&[("nic", &name)]), None).unwrap().remove(0);
    println!("on {nic}");
    assert_eq!(nic.device().name(), name);
    nic
}

/// Two connected queue pairs, and four words: two local, then two that are treated as remote.
struct Loop {
    initiator: QueuePair,
    responder: QueuePair,
    completions: Arc<CompletionQueue>,
    region: MemoryRegion,
    block: MemoryBlock,
    nic: Nic,
}

impl Loop {
    fn new(nic: Nic) -> Result<Self> {
        let (block, completions) = (MemoryBlock::host(32)?, CompletionQueue::new(nic.device(), 16)?);
        // SAFETY: the block is dropped after the region, and is only used through raw pointers.
        let region = unsafe { MemoryRegion::host(&nic, block.addr(), 32, Access::Remote) }?;
        let (initiator, responder) = (QueuePair::new(&nic, &completions, 8)?, QueuePair::new(&nic, &completions, 1)?);
        let this = Self { initiator, responder, completions, region, block, nic };
        this.connect().map(|()| this)
    }

    fn connect(&self) -> Result<()> {
        let route = self.nic.port.route_to(&self.nic.port.address)?;
        self.responder.connect(&route, self.initiator.qp_info(), Access::Remote)?;
        self.initiator.connect(&route, self.responder.qp_info(), Access::Local)
    }

    fn words(&self) -> [u64; 4] {
        // SAFETY: the block is that long, and no request is under way.
        unsafe { (self.block.addr() as *const [u64; 4]).read_volatile() }
    }

    /// Carries out one request between two of the words, and gives its status.
    fn request(&self, opcode: u32, flags: u32, (local, remote): (u64, u64), (compare_add, swap): (u64, u64)) -> u32 {
        let (keys, remote_addr) = (self.region.keys(), self.block.addr() + 8 * remote);
        let target = match opcode {
            abi::WR_RDMA_WRITE | abi::WR_RDMA_READ => {
                abi::WrTarget { rdma: abi::RdmaTarget { remote_addr, rkey: keys.remote } }
            }
            _ => abi::WrTarget { atomic: abi::AtomicTarget { remote_addr, compare_add, swap, rkey: keys.remote } },
        };
        let send_flags = flags | abi::SEND_SIGNALED;
        let request = abi::SendRequest { wr_id: 77, opcode, send_flags, target, ..Default::default() };
        let addr = if flags & abi::SEND_INLINE == 0 { self.block.addr() + 8 * local } else { &raw const swap as u64 };
        // SAFETY: an inline segment is `swap`.
        unsafe { self.initiator.post(&mut [request], &mut [abi::Segment { addr, length: 8, lkey: keys.local }]) }
            .unwrap();
        let deadline = Instant::now() + Duration::from_secs(30);
        loop {
            if let [completion] = self.completions.poll(&mut [Default::default()]).unwrap() {
                assert_eq!((completion.wr_id, completion.qp_num), (77, self.initiator.qp_info().number.get()));
                return completion.status;
            }
            assert!(Instant::now() < deadline, "no completion");
        }
    }
}

#[test]
fn writes_reads_and_both_atomics_work_on_the_nic() {
    let link = Loop::new(nic()).unwrap();
    let steps = [
        (abi::WR_RDMA_WRITE, abi::SEND_INLINE, (0, 2), (0, 0x1ff), [0, 0, 0x1ff, 0]),
        (abi::WR_RDMA_READ, 0, (0, 2), (0, 0), [0x1ff, 0, 0x1ff, 0]),
        (abi::WR_RDMA_WRITE, abi::SEND_FENCE, (0, 3), (0, 0), [0x1ff, 0, 0x1ff, 0x1ff]),
        (abi::WR_ATOMIC_FETCH_AND_ADD, 0, (1, 2), (1, 0), [0x1ff, 0x1ff, 0x200, 0x1ff]),
        (abi::WR_ATOMIC_CMP_AND_SWP, 0, (1, 2), (5, 9), [0x1ff, 0x200, 0x200, 0x1ff]),
        (abi::WR_ATOMIC_CMP_AND_SWP, 0, (0, 2), (0x200, 9), [0x200, 0x200, 9, 0x1ff]),
    ];
    for (opcode, flags, words, operands, after) in steps {
        assert_eq!(link.request(opcode, flags, words, operands), abi::WC_SUCCESS);
        assert_eq!(link.words(), after, "opcode {opcode}");
    }
}

#[test]
fn a_failed_queue_pair_on_the_nic_carries_out_nothing_more() {
    let link = Loop::new(nic()).unwrap();
    assert_eq!(link.request(abi::WR_RDMA_WRITE, abi::SEND_INLINE, (0, 4), (0, 1)), abi::WC_REM_ACCESS_ERR);
    assert_eq!(link.request(abi::WR_RDMA_WRITE, abi::SEND_INLINE, (0, 2), (0, 2)), abi::WC_WR_FLUSH_ERR);
    assert_eq!(link.words(), [0; 4]);
}

#[test]
fn a_failure_at_any_step_leaves_nothing_behind() {
    let mut failures = 0;
    for skip in 0.. {
        let (fabric, verbs) = Fabric::new(NicHardware::default());
        fabric.fail_after(skip, libc::EIO);
        if let Err(error) =
            Nic::choose(&verbs, &with(&[("gid_index", "1")]), None).and_then(|mut nics| Loop::new(nics.remove(0)))
        {
            assert!(error.to_string().contains("ibv_"), "{error}");
            failures += 1;
        }
        assert_eq!((fabric.live_objects(), fabric.violations()), (0, vec![]));
        if fabric.clear_fault() {
            assert_eq!(failures, skip);
            break;
        }
    }
    assert!(failures > 10);
}

fn choose(hardware: &NicHardware, settings: &[(&str, &str)]) -> Result<Nic> {
    Nic::choose(&Fabric::new(hardware.clone()).1, &with(settings), None).map(|mut nics| nics.remove(0))
}

#[test]
fn the_default_is_an_active_port_and_a_routable_version_2_gid() {
    let mut hardware = NicHardware::default();
    hardware.ports.insert(0, abi::PortAttributes { state: abi::PORT_DOWN, ..hardware.ports[0] });
    let (first, second) = (abi::GID_TYPE_ROCE_V1, abi::GID_TYPE_ROCE_V2);
    hardware.gids =
        vec![("fe80::1", second), ("2001:db8::1", second), ("::ffff:192.0.2.7", first), ("::ffff:192.0.2.7", second)];
    let chosen = |hardware: &NicHardware, settings| {
        choose(hardware, settings).map_or_else(|why| why.to_string(), |nic| nic.to_string())
    };
    assert_eq!(chosen(&hardware, &[]), "fake0 port 2, RoCE over IPv4, GID 3 (192.0.2.7)");
    assert_eq!(chosen(&hardware, &[("gid_index", "0")]), "fake0 port 2, RoCE over IPv6, GID 0 (fe80::1)");
    assert_eq!(chosen(&hardware, &[("nic_port", "1")]), "fake0: port 1: it is not active");
    assert_eq!(chosen(&hardware, &[("nic_port", "3")]), "fake0: it has no port 3, only 2");
    assert_eq!(chosen(&hardware, &[("nic", "mlx5_9")]), "no RDMA device is named mlx5_9; there are fake0");
    assert!(chosen(&hardware, &[("gid_index", "9")]).ends_with("port 2: it has no GID at index 9"));
    hardware.gids.pop();
    assert_eq!(chosen(&hardware, &[]), "fake0 port 2, RoCE over IPv6, GID 1 (2001:db8::1)");
    hardware.gids.drain(..2);
    assert!(chosen(&hardware, &[]).contains("no RoCE v2 GID"));
    hardware.device.atomic_cap = abi::ATOMIC_NONE;
    assert!(chosen(&hardware, &[]).contains("no atomics"));
}

#[test]
fn a_route_carries_the_settings_and_has_a_global_header_only_if_it_must() {
    let settings = [("service_level", "3"), ("traffic_class", "106")];
    let roce = choose(&NicHardware::default(), &settings).unwrap().port;
    assert_eq!(roce.ack_timeout, 20, "as in NCCL and NVSHMEM, seven retries of 4.3 s outlast 30 s");
    let route = roce.route_to(&PortAddress { mtu: abi::MTU_256 as u8, ..roce.address }).unwrap();
    let abi::AddressVector { grh, sl, is_global, .. } = route.vector;
    assert_eq!((is_global, sl, grh.traffic_class, grh.sgid_index, route.mtu), (1, 3, 106, 1, abi::MTU_256 as u8));

    let mut hardware = NicHardware::default();
    (hardware.ports[0].link_layer, hardware.ports[0].lid) = (abi::LINK_LAYER_INFINIBAND as u8, 12);
    let infiniband = choose(&hardware, &settings).unwrap().port;
    let mut peer = PortAddress { lid: 34.into(), ..infiniband.address };
    let vector = infiniband.route_to(&peer).unwrap().vector;
    assert_eq!((vector.is_global, vector.dlid, vector.sl), (0, 34, 3));
    peer.gid[7] ^= 1;
    let vector = infiniband.route_to(&peer).unwrap().vector;
    assert_eq!((vector.is_global, vector.grh.dgid, vector.dlid), (1, peer.gid, 34));
    peer.gid[4..6].copy_from_slice(&[0x12, 0x34]);
    assert_eq!(infiniband.route_to(&peer).unwrap().vector.dlid, 0x1234, "another subnet is reached by the FLID");
    peer.gid[7] ^= 1;
    assert_eq!(infiniband.route_to(&peer).unwrap().vector.dlid, 34);
    assert_eq!(infiniband.route_to(&roce.address).err().unwrap().status(), Status::Unreachable);
}

#[test]
fn infiniband_takes_the_gid_with_an_flid_and_the_first_full_membership() {
    let mut hardware = NicHardware::default();
    hardware.ports[0].link_layer = abi::LINK_LAYER_INFINIBAND as u8;
    for (second_gid, pkeys, wanted) in
        [("fe80:0:12:1::1", [0x7fff, 0x8000, 0x8001], (1, 2)), ("fe80::2", [0, 0x7fff, 1], (0, 1))]
    {
        (hardware.gids, hardware.pkeys) = (vec![("fe80::1", 0), (second_gid, 0)], pkeys.into());
        let port = choose(&hardware, &[]).unwrap().port;
        assert_eq!((port.gid_index, port.pkey_index), wanted);
    }
}

#[test]
fn structures_and_numbers_are_those_of_the_header() {
    let include = env::var("PEAL_TEST_VERBS_INCLUDE").unwrap_or("/usr/include".into());
    if !fs::exists(format!("{include}/infiniband/verbs.h")).unwrap() {
        return println!("SKIP verbs header: run `cargo xtask test tests`, which fetches it");
    }
    let mut source = String::from("#include <stddef.h>\n#include <infiniband/verbs.h>\n");
    for (expression, value) in [abi::LAYOUT, abi::INNER_LAYOUT, abi::CONSTANTS].concat() {
        writeln!(source, "_Static_assert(({expression}) == {value}, \"peal differs\");").unwrap();
    }
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    fs::write(&file, source).unwrap();
    let output = Command::new("cc").args(["-fsyntax-only", "-I", &include]).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
