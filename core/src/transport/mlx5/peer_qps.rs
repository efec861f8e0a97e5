//! The queue pairs to one peer, from the probe to the reset.

use std::mem::offset_of;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use peal_device::internals::queue::{FlushWqe, NicState};
use peal_device::internals::sys::{Order, Word32};
use peal_device::internals::wqe::{self, Completion, Syndrome, WqeFlags, Wqebb};

use super::doorbell::{self, CpuDoorbellThread, GpuDoorbell};
use super::keepalive::Keepalive;
use super::monitor::OnTimeout;
use super::pool::DevxQpPool;
use super::queue_pair::{DevxQp, reset_all};
use super::rings::ControlPage;
use super::slots::PeerSlot;
use super::target_memory::TargetMemory;
use crate::control::heartbeat_period;
use crate::queues::NicEnd;
use crate::sys::stopwatch::Stopwatch;
use crate::transport::ib::{Access, ConnInfo, FlushBuffer};
use crate::{Error, Result, Status};

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const SHORT_SLEEP: Duration = Duration::from_micros(100);

/// Dropping it stops the queue pairs, and returns them to the pool fit for another session, failed or not.
pub(crate) struct PeerQps {
    /// The channels' queue pairs, and then the pulse's.
    pairs: Arc<Vec<DevxQp>>,
    slot: Arc<PeerSlot>,
    /// Of the peer's host memory, once connected.
    read: Option<FlushWqe>,
    /// The requests of the probe, which are those that end each flush.
    flush_wqes: u32,
    pub target_memory: TargetMemory,
    pool: Arc<DevxQpPool>,
}

impl DevxQp {
    /// The low 16 bits of the count of finished requests, or why one failed.
    pub fn finished(&self) -> Result<Result<u16, Syndrome>> {
        // SAFETY: that is the queue pair's completion entry.
        unsafe { self.rings.inspect(self.rings.control_page(self.index, 0).address, Completion::finished) }
    }

    /// Whether all that was rung has finished or failed.
    fn is_idle(&self) -> Result<bool> {
        let read = |record: &Word32| wqe::recorded(record.load(Order::SysRelaxed));
        // SAFETY: that is the queue pair's record.
        let rung = unsafe { self.rings.inspect(self.rings.record(self.index), read) }?;
        Ok(self.finished()?.ok().is_none_or(|finished| finished == rung))
    }

    /// # Safety
    /// No poster is using the queue pair.
    pub unsafe fn set_record(&self, head: u32) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.rings.write(self.rings.record(self.index), &[wqe::record(head)]) }
    }

    /// # Safety
    /// It is reset, and no poster is using it.
    unsafe fn clear(&self) -> Result<()> {
        let completion = Completion::default();
        completion.reset(0);
        // SAFETY: the caller's promise.
        unsafe {
            self.rings.write(self.rings.control_page(self.index, 0).address, &[completion]).and(self.set_record(0))
        }
    }

    /// Leaves the nudges where flushes find them, and posts them once.
    ///
    /// # Safety
    /// It is newly connected, and no poster is using it.
    unsafe fn probe(&self, flush_wqes: &[FlushWqe]) -> Result<()> {
        let (rings, count) = (&self.rings, flush_wqes.len() as u32);
        let slots: Vec<_> = flush_wqes.iter().map(|_| Wqebb::default()).collect();
        // SAFETY: the slots are ours; the caller's promise; and the smallest ring holds the most nudges.
        unsafe {
            for ((slot, flush_wqe), index) in slots.iter().zip(flush_wqes).zip(0..) {
                slot.write(flush_wqe.request(
                    index,
                    self.number(),
                    if index + 1 == count { WqeFlags::SIGNALLED } else { WqeFlags::empty() },
                ));
            }
            rings.write(rings.control_page(self.index, offset_of!(ControlPage, flush_wqes)).address, flush_wqes)?;
            rings.write(rings.ring(self.index).address, &slots)?;
            self.set_record(count)?;
        }
        doorbell::ring(&rings.adapter, self.number(), count);
        Ok(())
    }
}

impl PeerQps {
    /// Borrows the queue pairs of a peer's slot.
    ///
    /// # Safety
    /// No poster of the slot's last peer is left.
    pub unsafe fn new(pool: &Arc<DevxQpPool>, slot: u32) -> Result<Self> {
        let slot = pool.slot(slot)?;
        let pairs = Arc::new(std::mem::take(&mut *slot.pairs.lock()));
        slot.loss_word().store(0, Order::SysRelaxed);
        let link =
            Self { pairs, slot, read: None, flush_wqes: 0, target_memory: TargetMemory::default(), pool: pool.clone() };
        if link.pairs.len() != pool.config.channels as usize * link.slot.rings.len() + 1 {
            return Err(Error::new(Status::Driver, "a queue pair of an earlier peer could not be reset"));
        }
        // SAFETY: the caller's promise, and the pool holds only reset queue pairs.
        link.pairs.iter().try_for_each(|pair| unsafe { pair.clear() }).map(|()| link)
    }

    /// What to send to the other end.
    pub fn conn_info(&self) -> Vec<u8> {
        self.pool.conn_info(&self.pairs)
    }

    /// Connects to the queue pairs that a welcome describes, and checks that each reaches the peer's memory.
    pub fn connect(mut self, welcome: &[u8]) -> Result<Self> {
        let peer = self.pool.connect(&self.pairs, welcome, Access::Local)?;
        let flush_wqes = self.flush_wqes_for(&peer);
        (self.flush_wqes, self.target_memory) = (flush_wqes.len() as u32, TargetMemory::of(&peer));
        self.read = flush_wqes.iter().copied().find(|flush_wqe| flush_wqe.is_write == 0);
        // SAFETY: no poster has the ends yet.
        self.pairs.iter().try_for_each(|pair| unsafe { pair.probe(&flush_wqes) })?;
        let no_answer = |why| Err(Error::new(Status::Unreachable, format_args!("probing the peer's NIC: {why}")));
        if !self.wait_for(&self.pairs, PROBE_TIMEOUT)? {
            return no_answer(format!("no answer in {PROBE_TIMEOUT:?} to {}", self.pool.adapter.nic));
        }
        if let Some((_, syndrome)) = failures(&self.pairs)?.first() {
            return no_answer(explain(*syndrome).to_string());
        }
        if let Some(cpu_doorbell) = self.cpu_doorbell() {
            self.side(true).for_each(|pair| cpu_doorbell.watch(pair, self.flush_wqes as u16));
        }
        Ok(self)
    }

    /// Host and GPU memory are reached by different ways, so each is read apart: the peer's, for puts, and if this rank
    /// has both kinds its own, for gets. With one kind, the completion follows a get's data on the same way.
    fn flush_wqes_for(&self, peer: &ConnInfo) -> Vec<FlushWqe> {
        let ib = &self.pool.ib;
        let flush_wqe = |theirs: FlushBuffer, ours: crate::sys::ibverbs::abi::Segment, is_write: bool| FlushWqe {
            remote_address: theirs.address.get(),
            remote_key: theirs.key.get(),
            local_address: ours.addr,
            local_key: ours.lkey,
            is_write: is_write.into(),
        };
        let own = ib.in_gpu.iter().flat_map(|in_gpu| [in_gpu, &ib.in_host]);
        let theirs =
            [peer.in_host].into_iter().chain(Some(peer.in_gpu).filter(|flush_buffer| flush_buffer.address != 0));
        let reads = theirs.map(|flush_buffer| flush_wqe(flush_buffer, ib.in_host.segment(), false));
        own.map(|page| flush_wqe(peer.in_host, page.segment(), true)).chain(reads).collect()
    }

    /// Lets [`DevxQpPool::tick`] and [`DevxQpPool::announce_loss`] find a connected link by the number of its outbound session.
    pub fn watch(&self, outbound: u64, on_timeout: OnTimeout) {
        let (read, ack_timeout) = (self.read.expect("the link is connected"), self.pool.adapter.nic.port.ack_timeout);
        let keepalive =
            Keepalive::new(read, self.flush_wqes, ack_timeout, heartbeat_period(self.pool.config.peer_timeout));
        self.pool.monitor.watch(outbound, &self.slot, &self.pairs, keepalive, on_timeout);
    }

    fn is_lost(&self) -> bool {
        self.slot.loss_word().load(Order::SysAcquire) != 0
    }

    fn cpu_doorbell(&self) -> Option<&CpuDoorbellThread> {
        self.pool.doorbell.as_ref()?.cpu_doorbell()
    }

    fn channels(&self) -> &[DevxQp] {
        self.pairs.split_last().map_or(&[], |(_keepalive, channels)| channels)
    }

    fn side(&self, on_gpu: bool) -> impl Iterator<Item = &DevxQp> {
        self.channels().iter().filter(move |pair| pair.rings.gpu.is_some() == on_gpu)
    }

    /// The index of the posters' first request. The NIC counts its low 16 bits from 0, and the probe came first.
    pub fn start(&self, wanted: u32) -> u32 {
        wanted & !0xffff | self.flush_wqes
    }

    /// What one side's posters use, by channel. It stays allocated as long as the pool.
    pub fn ends(&self, on_gpu: bool) -> Vec<NicEnd> {
        let on_cpu = self.pool.adapter.uar.reg_addr;
        let doorbell = self.pool.doorbell.as_ref().filter(|_| on_gpu).map_or(on_cpu, GpuDoorbell::address);
        let end = |pair: &DevxQp| {
            let control_page = |offset| pair.rings.control_page(pair.index, offset).address;
            NicEnd {
                slots: pair.rings.ring(pair.index).address as _,
                record: pair.rings.record(pair.index) as _,
                doorbell: doorbell as _,
                qp_number: pair.number(),
                completion: control_page(offset_of!(ControlPage, completion)) as _,
                results: control_page(offset_of!(ControlPage, results)) as _,
                results_key: pair.rings.results_key(),
                nic: NicState {
                    flush_wqes: control_page(offset_of!(ControlPage, flush_wqes)) as _,
                    flush_wqe_count: self.flush_wqes,
                    flushes_after_fetch: (on_gpu && self.pool.ib.conn_info.gpu_orders_writes == 0).into(),
                    is_lost: self.slot.loss_word(),
                },
            }
        };
        self.side(on_gpu).map(end).collect()
    }

    /// Waits until all that was rung has finished or failed, and says whether it did.
    #[cfg(test)]
    pub fn wait_until_idle(&self, timeout: Duration) -> Result<bool> {
        self.wait_for(self.channels(), timeout)
    }

    fn wait_for(&self, pairs: &[DevxQp], timeout: Duration) -> Result<bool> {
        let mut clock = Stopwatch::new(timeout);
        for pair in pairs {
            loop {
                // Read before the poll, so that a thread that was held up does not blame the NIC.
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

    /// The channels that the NIC has failed, each with whether it is the GPU's. A poster learns so only in a wait.
    pub fn failed_channels(&self) -> Result<Vec<(bool, u32, Error)>> {
        let describe = |(nth, syndrome): (usize, Syndrome)| {
            (self.pairs[nth].rings.gpu.is_some(), nth as u32 % self.pool.config.channels, explain(syndrome))
        };
        let failures = failures(self.channels())?;
        // The errors of queue pairs that were stopped for a loss are no cause.
        Ok(if self.is_lost() { Vec::new() } else { failures.into_iter().map(describe).collect() })
    }
}

impl Drop for PeerQps {
    fn drop(&mut self) {
        if let Some(cpu_doorbell) = self.cpu_doorbell() {
            self.side(true).for_each(|pair| cpu_doorbell.forget(pair));
        }
        self.pool.monitor.unwatch(&self.slot);
        if let Some(pairs) = Arc::get_mut(&mut self.pairs) {
            reset_all(pairs);
            self.slot.pairs.lock().append(pairs);
        }
    }
}

fn failures(pairs: &[DevxQp]) -> Result<Vec<(usize, Syndrome)>> {
    let failure = |(nth, pair): (usize, &DevxQp)| pair.finished().map(|seen| Some((nth, seen.err()?))).transpose();
    pairs.iter().enumerate().filter_map(failure).collect()
}

pub(super) fn explain(syndrome: Syndrome) -> Error {
    const FLUSHED: Syndrome = Syndrome(0x05);
    let why = match syndrome {
        Syndrome::RETRIES_EXCEEDED => "the peer's NIC does not answer",
        Syndrome::REMOTE_ACCESS => "the peer's NIC refused a request: its region is gone, or does not hold that range",
        Syndrome::LOCAL_PROTECTION => "the NIC cannot reach a local region; was it deregistered before a flush?",
        FLUSHED => "a request failed, and the NIC's report of why was overwritten by those of the requests behind it",
        _ => "the NIC could not carry out a request",
    };
    Error::new(syndrome.status(), format_args!("{why} (syndrome {:#04x})", syndrome.0))
}
