//! The queue pairs to one peer, from the probe to the reset.

use std::mem::offset_of;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use peal_device::internals::queue::{Nic, Nudge};
use peal_device::internals::sys::{Order, Word32};
use peal_device::internals::wqe::{self, Completion, SIGNALLED, Slot, Syndrome};

use super::doorbell::{self, GpuDoorbell, Ringer};
use super::loss::OnSilence;
use super::pool::Pool;
use super::pulse::Pulse;
use super::queue_pair::{QueuePair, reset_all};
use super::rings::Tail;
use super::slots::PeerSlot;
use super::ways::Ways;
use crate::control::{Stopwatch, heartbeat_period};
use crate::plane::NicEnd;
use crate::verbs::{Access, Greeting, Scratch};
use crate::{Error, Result, Status};

const PROBE_PATIENCE: Duration = Duration::from_secs(2);
const NAP: Duration = Duration::from_micros(100);

/// Dropping it stops the queue pairs, and returns them to the pool fit for another session, failed or not.
pub(crate) struct Link {
    /// The channels' queue pairs, and then the pulse's.
    pairs: Arc<Vec<QueuePair>>,
    slot: Arc<PeerSlot>,
    /// Of the peer's host memory, once connected.
    read: Option<Nudge>,
    /// The requests of the probe, which are those that end each flush.
    nudges: u32,
    pub ways: Ways,
    pool: Arc<Pool>,
}

impl QueuePair {
    /// The low 16 bits of the count of finished requests, or why one failed.
    pub fn finished(&self) -> Result<Result<u16, Syndrome>> {
        // SAFETY: that is the queue pair's completion entry.
        unsafe { self.rings.inspect(self.rings.tail(self.index, 0).address, Completion::finished) }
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
        unsafe { self.rings.write(self.rings.tail(self.index, 0).address, &[completion]).and(self.set_record(0)) }
    }

    /// Leaves the nudges where flushes find them, and posts them once.
    ///
    /// # Safety
    /// It is newly connected, and no poster is using it.
    unsafe fn probe(&self, nudges: &[Nudge]) -> Result<()> {
        let (rings, count) = (&self.rings, nudges.len() as u32);
        let slots: Vec<_> = nudges.iter().map(|_| Slot::default()).collect();
        // SAFETY: the slots are ours; the caller's promise; and the smallest ring holds the most nudges.
        unsafe {
            for ((slot, nudge), index) in slots.iter().zip(nudges).zip(0..) {
                slot.write(nudge.request(index, self.number(), if index + 1 == count { SIGNALLED } else { 0 }));
            }
            rings.write(rings.tail(self.index, offset_of!(Tail, nudges)).address, nudges)?;
            rings.write(rings.ring(self.index).address, &slots)?;
            self.set_record(count)?;
        }
        doorbell::ring(&rings.adapter, self.number(), count);
        Ok(())
    }
}

impl Link {
    /// Borrows the queue pairs of a peer's slot.
    ///
    /// # Safety
    /// No poster of the slot's last peer is left.
    pub unsafe fn new(pool: &Arc<Pool>, slot: u32) -> Result<Self> {
        let slot = pool.slot(slot)?;
        let pairs = Arc::new(std::mem::take(&mut *slot.pairs.lock()));
        slot.loss_word().store(0, Order::SysRelaxed);
        let link = Self { pairs, slot, read: None, nudges: 0, ways: Ways::default(), pool: pool.clone() };
        if link.pairs.len() != pool.config.channels as usize * link.slot.rings.len() + 1 {
            return Err(Error::new(Status::Driver, "a queue pair of an earlier peer could not be reset"));
        }
        // SAFETY: the caller's promise, and the pool holds only reset queue pairs.
        link.pairs.iter().try_for_each(|pair| unsafe { pair.clear() }).map(|()| link)
    }

    /// What to send to the other end.
    pub fn greeting(&self) -> Vec<u8> {
        self.pool.greeting(&self.pairs)
    }

    /// Connects to the queue pairs that a welcome describes, and checks that each reaches the peer's memory.
    pub fn connect(mut self, welcome: &[u8]) -> Result<Self> {
        let peer = self.pool.connect(&self.pairs, welcome, Access::Local)?;
        let nudges = self.nudges_for(&peer);
        (self.nudges, self.ways) = (nudges.len() as u32, Ways::of(&peer));
        self.read = nudges.iter().copied().find(|nudge| nudge.is_write == 0);
        // SAFETY: no poster has the ends yet.
        self.pairs.iter().try_for_each(|pair| unsafe { pair.probe(&nudges) })?;
        let no_answer = |why| Err(Error::new(Status::Unreachable, format_args!("probing the peer's NIC: {why}")));
        if !self.wait_for(&self.pairs, PROBE_PATIENCE)? {
            return no_answer(format!("no answer in {PROBE_PATIENCE:?} to {}", self.pool.adapter.nic));
        }
        if let Some((_, syndrome)) = failures(&self.pairs)?.first() {
            return no_answer(explain(*syndrome).to_string());
        }
        if let Some(ringer) = self.ringer() {
            self.side(true).for_each(|pair| ringer.watch(pair, self.nudges as u16));
        }
        Ok(self)
    }

    /// Host and GPU memory are reached by different ways, so each is read apart: the peer's, for puts, and if this rank
    /// has both kinds its own, for gets. With one kind, the completion follows a get's data on the same way.
    fn nudges_for(&self, peer: &Greeting) -> Vec<Nudge> {
        let station = &self.pool.station;
        let nudge = |theirs: Scratch, ours: crate::verbs::abi::Segment, is_write: bool| Nudge {
            remote_address: theirs.address.get(),
            remote_key: theirs.key.get(),
            local_address: ours.addr,
            local_key: ours.lkey,
            is_write: is_write.into(),
        };
        let own = station.in_gpu.iter().flat_map(|in_gpu| [in_gpu, &station.in_host]);
        let theirs = [peer.in_host].into_iter().chain(Some(peer.in_gpu).filter(|scratch| scratch.address != 0));
        let reads = theirs.map(|scratch| nudge(scratch, station.in_host.segment(), false));
        own.map(|page| nudge(peer.in_host, page.segment(), true)).chain(reads).collect()
    }

    /// Lets [`Pool::beat`] and [`Pool::announce_loss`] find a connected link by the number of its outbound session.
    pub fn arm(&self, outbound: u64, on_silence: OnSilence) {
        let (read, ack_timeout) = (self.read.expect("the link is connected"), self.pool.adapter.nic.port.ack_timeout);
        let pulse = Pulse::new(read, self.nudges, ack_timeout, heartbeat_period(self.pool.config.peer_timeout));
        self.pool.losses.arm(outbound, &self.slot, &self.pairs, pulse, on_silence);
    }

    fn is_lost(&self) -> bool {
        self.slot.loss_word().load(Order::SysAcquire) != 0
    }

    fn ringer(&self) -> Option<&Ringer> {
        self.pool.doorbell.as_ref()?.ringer()
    }

    fn channels(&self) -> &[QueuePair] {
        self.pairs.split_last().map_or(&[], |(_pulse, channels)| channels)
    }

    fn side(&self, on_gpu: bool) -> impl Iterator<Item = &QueuePair> {
        self.channels().iter().filter(move |pair| pair.rings.gpu.is_some() == on_gpu)
    }

    /// The index of the posters' first request. The NIC counts its low 16 bits from 0, and the probe came first.
    pub fn start(&self, wanted: u32) -> u32 {
        wanted & !0xffff | self.nudges
    }

    /// What one side's posters use, by channel. It stays allocated as long as the pool.
    pub fn ends(&self, on_gpu: bool) -> Vec<NicEnd> {
        let on_cpu = self.pool.adapter.uar.reg_addr;
        let doorbell = self.pool.doorbell.as_ref().filter(|_| on_gpu).map_or(on_cpu, GpuDoorbell::address);
        let end = |pair: &QueuePair| {
            let tail = |offset| pair.rings.tail(pair.index, offset).address;
            NicEnd {
                slots: pair.rings.ring(pair.index).address as _,
                record: pair.rings.record(pair.index) as _,
                doorbell: doorbell as _,
                qp_number: pair.number(),
                completion: tail(offset_of!(Tail, completion)) as _,
                results: tail(offset_of!(Tail, results)) as _,
                results_key: pair.rings.results_key(),
                nic: Nic {
                    nudges: tail(offset_of!(Tail, nudges)) as _,
                    nudge_count: self.nudges,
                    pushes_after_fetch: (on_gpu && self.pool.station.greeting.gpu_orders_writes == 0).into(),
                    is_lost: self.slot.loss_word(),
                },
            }
        };
        self.side(on_gpu).map(end).collect()
    }

    /// Waits until all that was rung has finished or failed, and says whether it did.
    #[cfg(test)]
    pub fn wait_until_idle(&self, patience: Duration) -> Result<bool> {
        self.wait_for(self.channels(), patience)
    }

    fn wait_for(&self, pairs: &[QueuePair], patience: Duration) -> Result<bool> {
        let mut clock = Stopwatch::new(patience);
        for pair in pairs {
            loop {
                // Read before the poll, so that a thread that was held up does not blame the NIC.
                let is_late = clock.is_over();
                match self.is_lost() || pair.is_idle()? {
                    true => break,
                    false if is_late => return Ok(false),
                    false => thread::sleep(NAP),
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

impl Drop for Link {
    fn drop(&mut self) {
        if let Some(ringer) = self.ringer() {
            self.side(true).for_each(|pair| ringer.forget(pair));
        }
        self.pool.losses.disarm(&self.slot);
        if let Some(pairs) = Arc::get_mut(&mut self.pairs) {
            reset_all(pairs);
            self.slot.pairs.lock().append(pairs);
        }
    }
}

fn failures(pairs: &[QueuePair]) -> Result<Vec<(usize, Syndrome)>> {
    let failure = |(nth, pair): (usize, &QueuePair)| pair.finished().map(|seen| Some((nth, seen.err()?))).transpose();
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
