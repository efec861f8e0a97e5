//! The fake's side of each call.

use std::collections::VecDeque;
use std::io;
use std::net::Ipv6Addr;

use super::{Fabric, FabricState, FakeMr, FakeQp, Work};
use crate::Result;
use crate::sys::ibverbs::abi::{self, AtomicTarget};
use crate::sys::ibverbs::{Keys, Listed, ObjectKind, Opener, Pages, Raw, Verbs, failure};

/// An rkey differs from its lkey in this bit, so that mixing them up fails.
pub(super) const REMOTE_KEY: u32 = 1 << 30;

fn require(condition: bool, errno: i32) -> io::Result<()> {
    if condition { Ok(()) } else { Err(io::Error::from_raw_os_error(errno)) }
}

impl Fabric {
    fn call<T>(&self, call: &'static str, body: impl FnOnce(&mut FabricState) -> io::Result<T>) -> Result<T> {
        self.begin(call).and_then(|mut state| body(&mut state)).map_err(|error| failure(call, error))
    }
}

impl Verbs for Fabric {
    fn devices(&self) -> Result<Vec<Listed>> {
        let listed =
            |name: &&str| Listed { name: (*name).into(), folder: "/nonexistent".into(), infiniband_transport: true };
        self.call("ibv_get_device_list", |_| Ok(self.hardware.devices.iter().map(listed).collect()))
    }

    unsafe fn open(&self, name: &str, opener: Option<Opener<'_>>) -> Result<Raw> {
        self.call("ibv_open_device", |state| {
            require(opener.is_none() && self.hardware.devices.contains(&name), libc::ENODEV)?;
            Ok(state.make(ObjectKind::Context, &[]))
        })
    }

    unsafe fn query_device(&self, _: Raw) -> Result<abi::DeviceAttributes> {
        let phys_port_cnt = self.hardware.ports.len() as u8;
        self.call("ibv_query_device", |_| Ok(abi::DeviceAttributes { phys_port_cnt, ..self.hardware.device }))
    }

    unsafe fn query_port(&self, _: Raw, port: u8) -> Result<abi::PortAttributes> {
        let pkey_tbl_len = self.hardware.pkeys.len() as u16;
        self.call("ibv_query_port", |_| {
            Ok(abi::PortAttributes { pkey_tbl_len, ..self.hardware.ports[usize::from(port) - 1] })
        })
    }

    unsafe fn query_gid(&self, _: Raw, port: u8, index: u8) -> Result<Option<abi::GidEntry>> {
        let entry = |&(address, gid_type): &(&str, u32)| {
            let gid = address.parse::<Ipv6Addr>().map_or([0; 16], |address| address.octets());
            abi::GidEntry { gid, gid_index: index.into(), port_num: port.into(), gid_type, ndev_ifindex: 0 }
        };
        self.call("ibv_query_gid_ex", |_| Ok(self.hardware.gids.get(usize::from(index)).map(entry)))
    }

    unsafe fn query_pkey(&self, _: Raw, _: u8, index: u16) -> Result<u16> {
        self.call("ibv_query_pkey", |_| Ok(self.hardware.pkeys[usize::from(index)]))
    }

    unsafe fn data_direct_device(&self, _: Raw) -> Option<std::path::PathBuf> {
        self.hardware.has_data_direct.then(|| "/nonexistent".into())
    }

    unsafe fn alloc_domain(&self, context: Raw) -> Result<Raw> {
        self.call("ibv_alloc_pd", |state| Ok(state.make(ObjectKind::Domain, &[context])))
    }

    unsafe fn register(&self, domain: Raw, pages: Pages<'_>, access: u32) -> Result<(Raw, Keys)> {
        let Pages { address, len, dma_buf, is_data_direct } = pages;
        let on_gpu = dma_buf.is_some() || (self.hardware.is_gpu_memory)(address);
        self.call(if dma_buf.is_some() { "ibv_reg_dmabuf_mr" } else { "ibv_reg_mr" }, |state| {
            match dma_buf {
                Some((_, offset)) => require(offset == address % crate::sys::page_size(), libc::EINVAL)?,
                None => require(!on_gpu || self.hardware.peer_memory, libc::EFAULT)?,
            }
            require(len > 0, libc::EINVAL)?;
            if is_data_direct {
                let ((fd, offset), mut over_pcie) = (dma_buf.ok_or(io::ErrorKind::InvalidInput)?, [0]);
                rustix::io::pread(fd, &mut over_pcie, 16)?;
                require(self.hardware.has_data_direct && offset == 0 && over_pcie == [1], libc::EOPNOTSUPP)?;
                state.data_direct_regions += 1;
            }
            let raw = state.make(ObjectKind::Memory, &[domain]);
            state.regions.insert(raw, FakeMr { domain, address, len, access, on_gpu });
            Ok((raw, Keys { local: raw.0 as u32, remote: raw.0 as u32 ^ REMOTE_KEY }))
        })
    }

    unsafe fn create_cq(&self, context: Raw, entries: u32) -> Result<Raw> {
        self.call("ibv_create_cq", |state| {
            require((1..=self.hardware.device.max_cqe).contains(&entries), libc::EINVAL)?;
            Ok(state.make(ObjectKind::CompletionQueue, &[context]))
        })
    }

    unsafe fn create_qp(&self, domain: Raw, cq: Raw, capacity: abi::QpCapacity) -> Result<(Raw, u32)> {
        self.call("ibv_create_qp", |state| {
            require(capacity.max_send_wr <= self.hardware.device.max_qp_wr, libc::EINVAL)?;
            require(capacity.max_inline_data <= 64, libc::EINVAL)?;
            let (raw, room) = (state.make(ObjectKind::QueuePair, &[domain, cq]), capacity.max_send_wr as usize);
            let pair = FakeQp {
                domain,
                cq,
                capacity,
                state: abi::QPS_RESET,
                access: 0,
                peer: Raw(0),
                packets: (0, 0),
                waiting: VecDeque::with_capacity(room),
                late: Vec::new(),
                occupied: 0,
                unreported: 0,
                completions: VecDeque::with_capacity(room),
            };
            state.pairs.insert(raw, pair);
            Ok((raw, raw.0 as u32))
        })
    }

    unsafe fn modify_qp(&self, qp: Raw, attributes: &abi::QpAttributes, mask: u32) -> Result<()> {
        self.call("ibv_modify_qp", |state| {
            let pair = state.pairs.get_mut(&qp).ok_or(io::ErrorKind::NotFound)?;
            require(mask & abi::QP_STATE != 0, libc::EINVAL)?;
            match (pair.state, attributes.qp_state) {
                (abi::QPS_RESET, abi::QPS_INIT) => pair.access = attributes.qp_access_flags,
                (abi::QPS_INIT, abi::QPS_RTR) => {
                    (pair.peer, pair.packets.1) = (Raw(attributes.dest_qp_num as usize), attributes.rq_psn);
                }
                (abi::QPS_RTR, abi::QPS_RTS) => pair.packets.0 = attributes.sq_psn,
                _ => require(false, libc::EINVAL)?,
            }
            pair.state = attributes.qp_state;
            Ok(())
        })
    }

    unsafe fn post_send(&self, qp: Raw, mut next: *mut abi::SendRequest) -> io::Result<()> {
        let state = &mut *self.begin("ibv_post_send")?;
        let pair = state.pairs.get_mut(&qp).ok_or(io::ErrorKind::NotFound)?;
        require(matches!(pair.state, abi::QPS_RTS | abi::QPS_ERR), libc::EINVAL)?;
        state.posted.calls += 1;
        // SAFETY: the trait's contract covers the chain, its segments and inline bytes; the opcode picks the variant.
        unsafe {
            while let Some(request) = next.as_ref() {
                require(pair.occupied < pair.capacity.max_send_wr, libc::ENOMEM)?;
                let local = if request.num_sge == 0 { abi::Segment::default() } else { *request.sg_list };
                let remote = match (request.opcode, request.target) {
                    (abi::WR_RDMA_WRITE | abi::WR_RDMA_READ, abi::WrTarget { rdma }) => {
                        AtomicTarget { remote_addr: rdma.remote_addr, rkey: rdma.rkey, compare_add: 0, swap: 0 }
                    }
                    (_, target) => target.atomic,
                };
                let (id, opcode, flags, mut inline) = (request.wr_id, request.opcode, request.send_flags, [0; 64]);
                let target = state.regions.get(&Raw((remote.rkey ^ REMOTE_KEY) as usize));
                let is_relaxed = target.is_some_and(|target| target.access & abi::ACCESS_RELAXED_ORDERING != 0);
                if is_relaxed && flags & abi::SEND_FENCE != 0 {
                    state.violations.push("a signal names a key with relaxed ordering".into());
                }
                if flags & abi::SEND_INLINE != 0 && local.length > 0 {
                    require(local.length <= pair.capacity.max_inline_data, libc::EINVAL)?;
                    inline.as_mut_ptr().copy_from(local.addr as *const u8, local.length as usize);
                }
                pair.waiting.push_back(Work { id, opcode, flags, local, inline, remote });
                pair.occupied += 1;
                state.posted.requests += 1;
                next = request.next;
            }
        }
        Ok(())
    }

    unsafe fn poll_cq(&self, cq: Raw, completions: &mut [abi::WorkCompletion]) -> io::Result<usize> {
        let (state, mut count) = (&mut *self.state(), 0);
        while let Some((&qp, _)) = state
            .pairs
            .iter()
            .find(|(_, pair)| state.requests_left != Some(0) && pair.cq == cq && !pair.waiting.is_empty())
        {
            state.run(&self.hardware, qp);
        }
        for (qp, pair) in state.pairs.iter_mut().filter(|(_, pair)| pair.cq == cq) {
            while count < completions.len()
                && let Some((wr_id, status, freed)) = pair.completions.pop_front()
            {
                pair.occupied -= freed;
                completions[count] = abi::WorkCompletion { wr_id, status, qp_num: qp.0 as u32, ..Default::default() };
                count += 1;
            }
        }
        Ok(count)
    }

    unsafe fn destroy(&self, kind: ObjectKind, object: Raw) -> Result<()> {
        let mut state = self.state();
        if state.objects.remove(&object).is_none_or(|(made, _)| made != kind) {
            state.violations.push(format!("{object:?} was destroyed, but is no live {kind:?}"));
        }
        if state.objects.values().any(|(_, parents)| parents.contains(&object)) {
            state.violations.push(format!("a {kind:?} was destroyed before what depends on it"));
        }
        // An acknowledged write is already on its way over PCIe, where nothing can recall it.
        state.land_writes(|held| held.region == object);
        state.regions.remove(&object);
        state.pairs.remove(&object);
        Ok(())
    }
}
