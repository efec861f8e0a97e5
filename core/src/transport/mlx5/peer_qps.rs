//! The queue pairs (QPs) to one peer, from the probe to the reset.

use std::sync::Arc;
use std::time::Instant;

use peal_device::internals::queue::{FlushWqe, NicState};
use peal_device::internals::sys::{Order, Word32};
use peal_device::internals::wqe::Syndrome;

use super::adapters::Adapters;
use super::doorbell::{CpuDoorbellThread, GpuDoorbell};
use super::keepalive::Keepalive;
use super::queue_pair::{DevxQp, connect_all, explain, rail_info, reset_all};
use super::slots::PeerSlot;
use crate::control::heartbeat_period;
use crate::proto::devx::buffers::MAX_FLUSH_WQES;
use crate::proto::error::{Attempt, Refusal};
use crate::proto::layout::NicQueue;
use crate::sys::ibverbs::abi::Segment;
use crate::transport::ib::{Access, ConnFlags, ConnInfo, FlushBuffer, IbDomain, RailInfo, RailMap, no_answer};
use crate::{Error, Result, Status};

/// What the peer has answered.
pub(super) struct Welcomed {
    /// By the rail that leads there.
    pub rails: Vec<RailInfo>,
    pub map: RailMap,
    probed_at: Instant,
}

/// Dropping it stops the QPs, and returns them to their slot fit for another session, failed or not.
pub(super) struct PeerQps {
    /// As in [`PeerSlot::pairs`].
    pairs: Vec<DevxQp>,
    slot: Arc<PeerSlot>,
    /// How many WQEs can end a flush, and how many of those are reads. The probe posts them all once.
    flush_wqes: u32,
    flush_reads: u32,
    pub welcomed: Option<Welcomed>,
    adapters: Arc<Adapters>,
}

impl PeerQps {
    /// Borrows the QPs of a peer's slot.
    ///
    /// # Safety
    /// No thread can still post to the slot's last peer.
    pub unsafe fn new(adapters: &Arc<Adapters>, slot: u32) -> Result<Self> {
        let slot = adapters.slot(slot)?;
        let pairs = std::mem::take(&mut *slot.pairs.lock());
        slot.loss_word().store(0, Order::SysRelaxed);
        let qps = Self { pairs, slot, flush_wqes: 0, flush_reads: 0, welcomed: None, adapters: adapters.clone() };
        if qps.pairs.len() != qps.slot.pair_count {
            return Err(Error::new(Status::Driver, "a queue pair of an earlier peer could not be reset"));
        }
        // SAFETY: no thread posts to them, and a slot holds only reset QPs.
        qps.pairs.iter().try_for_each(|pair| unsafe { pair.buffers().clear(&*pair.rings) }).map(|()| qps)
    }

    fn by_rail(&self) -> Vec<Vec<&DevxQp>> {
        let on = |rail| self.pairs.iter().filter(|pair| pair.rings.adapter.rail() == rail).collect();
        (0..self.adapters.in_use().count()).map(on).collect()
    }

    /// What to send to the other end.
    pub fn hello(&self) -> Vec<u8> {
        RailInfo::encode(self.by_rail().iter().map(|pairs| rail_info(pairs)))
    }

    /// Connects to the QPs that a welcome describes, and posts a probe of the peer's memory on each.
    pub fn connect(&mut self, welcome: &[u8]) -> Result<()> {
        let by_rail = self.by_rail();
        let (rails, map) = self.adapters.rails.read_welcome(welcome, by_rail.iter().map(Vec::len))?;
        let flushes =
            Vec::from_iter(self.adapters.rails.0.iter().zip(&rails).map(|(ib, peer)| flush_wqes(ib, &peer.nic)));
        let count = flushes[0].len();
        if flushes.iter().any(|flush| flush.len() != count) {
            return Err(Error::new(Status::Unreachable, "only some of the peer's NICs reach its GPU"));
        }
        for ((pairs, theirs), flush) in by_rail.iter().zip(&rails).zip(&flushes) {
            connect_all(pairs, theirs, Access::Local)?;
            for pair in pairs {
                // SAFETY: the buffers were cleared, and no posting thread has them yet.
                unsafe { pair.buffers().post_probe(&*pair.rings, pair.number(), flush) }?;
                pair.rings.adapter.ring_doorbell(pair.number(), count as u32);
            }
        }
        (self.flush_wqes, self.flush_reads) =
            (count as u32, flushes[0].iter().filter(|wqe| wqe.is_write == 0).count() as u32);
        self.welcomed = Some(Welcomed { rails, map, probed_at: Instant::now() });
        Ok(())
    }

    /// Waits for the probes, and gives each rail's keepalive.
    pub fn await_probes(&self, welcomed: &Welcomed) -> Attempt<Vec<Keepalive>> {
        for pair in &self.pairs {
            let nic = &pair.rings.adapter.ib.nic;
            let timeout = nic.port.probe_timeout();
            if !pair.wait_until_idle(welcomed.probed_at + timeout, || false).map_err(Refusal::Skip)? {
                return Err(no_answer(nic, format_args!("no answer in {timeout:.1?}")));
            }
            pair.finished().map_err(Refusal::Skip)?.map_err(|syndrome| no_answer(nic, explain(syndrome)))?;
        }
        if let Some(cpu_doorbell) = self.cpu_doorbell() {
            self.side(true).for_each(|pair| cpu_doorbell.watch(pair, self.flush_wqes as u16));
        }
        let period = heartbeat_period(self.adapters.config.peer_timeout);
        let keepalives = self.adapters.rails.0.iter().zip(&welcomed.rails).map(|(ib, peer)| {
            let read = flush_wqe(peer.nic.in_host, ib.in_host.segment(), false);
            Keepalive::new(read, self.flush_wqes, ib.nic.port.link_timeout(), period)
        });
        Ok(keepalives.collect())
    }

    /// It is not 0 once the peer is lost.
    pub fn loss_word(&self) -> &Word32 {
        self.slot.loss_word()
    }

    fn is_lost(&self) -> bool {
        self.loss_word().load(Order::SysAcquire) != 0
    }

    /// Puts every QP in the error state, so that each WQE ends with an error CQE.
    pub fn fail_all(&self) {
        for error in self.pairs.iter().filter_map(|pair| pair.fail().err()) {
            log::warn!("stopping a queue pair to a lost peer: {error}");
        }
    }

    fn gpu_doorbell(&self) -> Option<&GpuDoorbell> {
        // A slot exists only if that succeeds.
        self.adapters.doorbell().ok()?
    }

    fn cpu_doorbell(&self) -> Option<&CpuDoorbellThread> {
        self.gpu_doorbell()?.cpu_doorbell()
    }

    fn channels(&self) -> &[DevxQp] {
        &self.pairs[..self.pairs.len().saturating_sub(self.adapters.in_use().count())]
    }

    /// By rail.
    pub fn keepalive_qps(&self) -> &[DevxQp] {
        &self.pairs[self.channels().len()..]
    }

    fn side(&self, on_gpu: bool) -> impl Iterator<Item = &DevxQp> {
        self.channels().iter().filter(move |pair| pair.rings.gpu.is_some() == on_gpu)
    }

    /// The index of the first WQE after the probe. The NIC counts its low 16 bits from 0.
    pub fn first_index(&self, wanted: u32) -> u32 {
        wanted & !0xffff | self.flush_wqes
    }

    /// What one side's posting threads use, by channel. It stays allocated as long as the transport.
    pub fn queues(&self, on_gpu: bool) -> impl Iterator<Item = NicQueue> {
        self.side(on_gpu).map(move |pair| {
            let adapter = &pair.rings.adapter;
            let for_gpu = self.gpu_doorbell().filter(|_| on_gpu).map(|doorbell| doorbell.address(adapter.rail()));
            NicQueue {
                buffers: pair.buffers().sq(),
                doorbell: for_gpu.unwrap_or(adapter.uar.reg_addr) as _,
                qp_number: pair.number(),
                results_key: pair.rings.results_key(),
                nic: NicState {
                    flush_wqes: pair.buffers().flush_wqes(),
                    flush_wqe_count: self.flush_wqes,
                    flush_read_count: self.flush_reads,
                    flushes_after_fetch: (on_gpu && !adapter.conn_info.flags.contains(ConnFlags::GPU_ORDERS_WRITES))
                        .into(),
                    is_lost: self.loss_word(),
                },
            }
        })
    }

    /// Waits until all that was rung on the channels has finished or failed, and says whether it did.
    #[cfg(test)]
    pub fn wait_until_idle(&self, deadline: Instant) -> Result<bool> {
        self.channels().iter().try_fold(true, |all, pair| Ok(all && pair.wait_until_idle(deadline, || self.is_lost())?))
    }

    /// The channels that the NIC has failed, each with whether it is the GPU's. A posting thread learns of it only in a
    /// wait.
    pub fn failed_channels(&self) -> Result<Vec<(bool, u32, Error)>> {
        let describe = |(nth, syndrome): (usize, Syndrome)| {
            (self.pairs[nth].rings.gpu.is_some(), nth as u32 % self.adapters.config.channels, explain(syndrome))
        };
        let failures = failures(self.channels())?;
        // Error CQEs on QPs that were stopped because the peer was lost are an effect, not a cause.
        Ok(if self.is_lost() { Vec::new() } else { failures.into_iter().map(describe).collect() })
    }
}

impl Drop for PeerQps {
    fn drop(&mut self) {
        if let Some(cpu_doorbell) = self.cpu_doorbell() {
            self.side(true).for_each(|pair| cpu_doorbell.forget(pair));
        }
        reset_all(&mut self.pairs);
        self.slot.pairs.lock().append(&mut self.pairs);
    }
}

/// Host and GPU memory lie behind different PCIe routes, so a flush has the NICs read each kind: the peer's for puts, and
/// this rank's for gets. If this rank has only host memory, a get's CQE follows its data on one route, unless the CQE too
/// has relaxed ordering.
fn flush_wqes(ib: &IbDomain, peer: &ConnInfo) -> heapless::Vec<FlushWqe, MAX_FLUSH_WQES> {
    let own = ib.in_gpu.iter().chain(Some(&ib.in_host).filter(|_| ib.in_gpu.is_some() || ib.nic.is_only_relaxed));
    let theirs = [peer.in_host].into_iter().chain(Some(peer.in_gpu).filter(|in_gpu| in_gpu.address != 0));
    let reads = theirs.map(|buffer| flush_wqe(buffer, ib.in_host.segment(), false));
    own.map(|page| flush_wqe(peer.in_host, page.segment(), true)).chain(reads).collect()
}

pub(super) fn flush_wqe(theirs: FlushBuffer, ours: Segment, is_write: bool) -> FlushWqe {
    FlushWqe {
        remote_address: theirs.address.get(),
        remote_key: theirs.key.get(),
        local_address: ours.addr,
        local_key: ours.lkey,
        is_write: is_write.into(),
    }
}

fn failures(pairs: &[DevxQp]) -> Result<Vec<(usize, Syndrome)>> {
    let failure = |(nth, pair): (usize, &DevxQp)| pair.finished().map(|seen| Some((nth, seen.err()?))).transpose();
    pairs.iter().enumerate().filter_map(failure).collect()
}
