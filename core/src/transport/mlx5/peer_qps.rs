//! The queue pairs (QPs) to one peer, from the probe to the reset.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use peal_device::internals::queue::{FlushWqe, NicState};
use peal_device::internals::sys::{Order, Word32};
use peal_device::internals::wqe::Syndrome;

use super::doorbell::{CpuDoorbellThread, GpuDoorbell};
use super::keepalive::Keepalive;
use super::pool::DevxQpPool;
use super::queue_pair::{DevxQp, explain, reset_all};
use super::slots::PeerSlot;
use super::target_memory::TargetMemory;
use crate::control::heartbeat_period;
use crate::proto::devx::buffers::MAX_FLUSH_WQES;
use crate::proto::layout::NicQueue;
use crate::sys::ibverbs::abi::Segment;
use crate::sys::stopwatch::Stopwatch;
use crate::transport::ib::{Access, ConnInfo, FlushBuffer};
use crate::{Error, Result, Status};

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const SHORT_SLEEP: Duration = Duration::from_micros(100);

/// Dropping it stops the QPs, and returns them to the pool fit for another session, failed or not.
pub(super) struct PeerQps {
    /// The channels' QPs, and then the keepalive's.
    pairs: Vec<DevxQp>,
    slot: Arc<PeerSlot>,
    /// How many WQEs end each flush. The probe posts them once.
    flush_wqes: u32,
    pool: Arc<DevxQpPool>,
}

impl PeerQps {
    /// Borrows the QPs of a peer's slot.
    ///
    /// # Safety
    /// No thread can still post to the slot's last peer.
    pub unsafe fn new(pool: &Arc<DevxQpPool>, slot: u32) -> Result<Self> {
        let slot = pool.slot(slot)?;
        let pairs = std::mem::take(&mut *slot.pairs.lock());
        slot.loss_word().store(0, Order::SysRelaxed);
        let qps = Self { pairs, slot, flush_wqes: 0, pool: pool.clone() };
        if qps.pairs.len() != pool.config.channels as usize * qps.slot.rings.len() + 1 {
            return Err(Error::new(Status::Driver, "a queue pair of an earlier peer could not be reset"));
        }
        // SAFETY: no thread posts to them, and the pool holds only reset QPs.
        qps.pairs.iter().try_for_each(|pair| unsafe { pair.buffers().clear(&*pair.rings) }).map(|()| qps)
    }

    /// What to send to the other end.
    pub fn conn_info(&self) -> Vec<u8> {
        self.pool.conn_info(&self.pairs)
    }

    /// Connects to the QPs that a welcome describes, and checks that each reaches the peer's memory.
    pub fn connect(&mut self, welcome: &[u8]) -> Result<(TargetMemory, Keepalive)> {
        let peer = self.pool.connect(&self.pairs, welcome, Access::Local)?;
        let flush_wqes = self.flush_wqes_for(&peer);
        self.flush_wqes = flush_wqes.len() as u32;
        for pair in &self.pairs {
            // SAFETY: the buffers were cleared, and no posting thread has them yet.
            unsafe { pair.buffers().post_probe(&*pair.rings, pair.number(), &flush_wqes) }?;
            pair.rings.adapter.ring_doorbell(pair.number(), self.flush_wqes);
        }
        let nic = &self.pool.adapter.nic;
        let no_answer = |why| Err(Error::new(Status::Unreachable, format_args!("probing the peer's NIC: {why}")));
        if !self.wait_for(&self.pairs, PROBE_TIMEOUT)? {
            return no_answer(format!("no answer in {PROBE_TIMEOUT:?} to {nic}"));
        }
        if let Some((_, syndrome)) = failures(&self.pairs)?.first() {
            return no_answer(explain(*syndrome).to_string());
        }
        if let Some(cpu_doorbell) = self.cpu_doorbell() {
            self.side(true).for_each(|pair| cpu_doorbell.watch(pair, self.flush_wqes as u16));
        }
        let read = flush_wqe(peer.in_host, self.pool.ib.in_host.segment(), false);
        let period = heartbeat_period(self.pool.config.peer_timeout);
        Ok((TargetMemory::of(&peer), Keepalive::new(read, self.flush_wqes, nic.port.ack_timeout, period)))
    }

    /// Host and GPU memory lie behind different PCIe routes, so a flush has the NICs read each kind: the peer's for
    /// puts, and this rank's for gets. If this rank has only host memory, a get's CQE follows its data on one route.
    fn flush_wqes_for(&self, peer: &ConnInfo) -> heapless::Vec<FlushWqe, MAX_FLUSH_WQES> {
        let ib = &self.pool.ib;
        let own = ib.in_gpu.iter().flat_map(|in_gpu| [in_gpu, &ib.in_host]);
        let theirs = [peer.in_host].into_iter().chain(Some(peer.in_gpu).filter(|in_gpu| in_gpu.address != 0));
        let reads = theirs.map(|buffer| flush_wqe(buffer, ib.in_host.segment(), false));
        own.map(|page| flush_wqe(peer.in_host, page.segment(), true)).chain(reads).collect()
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

    fn cpu_doorbell(&self) -> Option<&CpuDoorbellThread> {
        self.pool.doorbell.as_ref()?.cpu_doorbell()
    }

    pub fn channels(&self) -> &[DevxQp] {
        self.pairs.split_last().map_or(&[], |(_keepalive, channels)| channels)
    }

    pub fn keepalive_qp(&self) -> &DevxQp {
        &self.pairs[self.channels().len()]
    }

    fn side(&self, on_gpu: bool) -> impl Iterator<Item = &DevxQp> {
        self.channels().iter().filter(move |pair| pair.rings.gpu.is_some() == on_gpu)
    }

    /// The index of the first WQE after the probe. The NIC counts its low 16 bits from 0.
    pub fn first_index(&self, wanted: u32) -> u32 {
        wanted & !0xffff | self.flush_wqes
    }

    /// What one side's posting threads use, by channel. It stays allocated as long as the pool.
    pub fn queues(&self, on_gpu: bool) -> impl Iterator<Item = NicQueue> {
        let on_cpu = self.pool.adapter.uar.reg_addr;
        let doorbell = self.pool.doorbell.as_ref().filter(|_| on_gpu).map_or(on_cpu, GpuDoorbell::address);
        self.side(on_gpu).map(move |pair| NicQueue {
            buffers: pair.buffers().sq(),
            doorbell: doorbell as _,
            qp_number: pair.number(),
            results_key: pair.rings.results_key(),
            nic: NicState {
                flush_wqes: pair.buffers().flush_wqes(),
                flush_wqe_count: self.flush_wqes,
                flushes_after_fetch: (on_gpu && self.pool.ib.conn_info.gpu_orders_writes == 0).into(),
                is_lost: self.loss_word(),
            },
        })
    }

    /// Waits until all that was rung on these QPs has finished or failed, and says whether it did.
    pub fn wait_for(&self, pairs: &[DevxQp], timeout: Duration) -> Result<bool> {
        let mut clock = Stopwatch::new(timeout);
        for pair in pairs {
            loop {
                // Read the clock before the poll, so that a descheduled thread does not report a false timeout.
                let is_late = clock.is_over();
                match self.is_lost() || pair.is_idle()? {
                    true => break,
                    false if is_late => return Ok(false),
                    false => thread::sleep(SHORT_SLEEP),
                }
            }
        }
        Ok(true)
    }

    /// The channels that the NIC has failed, each with whether it is the GPU's. A posting thread learns of it only in a
    /// wait.
    pub fn failed_channels(&self) -> Result<Vec<(bool, u32, Error)>> {
        let describe = |(nth, syndrome): (usize, Syndrome)| {
            (self.pairs[nth].rings.gpu.is_some(), nth as u32 % self.pool.config.channels, explain(syndrome))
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

fn flush_wqe(theirs: FlushBuffer, ours: Segment, is_write: bool) -> FlushWqe {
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
