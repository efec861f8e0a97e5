//! Carries out requests.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::{mem, ptr, slice};

use super::calls::REMOTE_KEY;
use super::{FabricState, HeldWrite, NicHardware, Work};
use crate::sys::ibverbs::Raw;
use crate::sys::ibverbs::abi;

/// Checked bytes of a registration.
#[derive(Clone, Copy)]
struct FakeRange {
    region: Raw,
    on_gpu: bool,
    address: u64,
}

/// The error is an `IBV_WC_*` status.
type Executed<T = ()> = Result<T, u32>;

impl FabricState {
    /// Runs a queue pair's waiting requests up to its next fence. Reads go last.
    pub(super) fn run(&mut self, hardware: &NicHardware, qp: Raw) {
        let Some(pair) = self.pairs.get_mut(&qp) else { return };
        let (mut waiting, mut failed) = (mem::take(&mut pair.waiting), pair.state == abi::QPS_ERR);
        let mut late = mem::take(&mut pair.late);
        let count = 1 + waiting.iter().skip(1).take_while(|work| work.flags & abi::SEND_FENCE == 0).count();
        self.requests_left = self.requests_left.map(|left| left.saturating_sub(count));
        let mut first_error = None;
        let valid = waiting.iter().take(if failed { 0 } else { count });
        let valid = valid
            .take_while(|work| self.check(hardware, qp, work).map_err(|status| first_error = Some(status)).is_ok());
        let valid = valid.count();
        for reads in [false, true] {
            for work in waiting.iter().take(valid).filter(|work| (work.opcode == abi::WR_RDMA_READ) == reads) {
                if work.opcode == abi::WR_RDMA_WRITE && hardware.reorders_writes {
                    late.push(*work);
                    continue;
                } else if !reads {
                    late.drain(..).rev().for_each(|write| self.carry_out(hardware, qp, &write));
                }
                self.carry_out(hardware, qp, work);
            }
        }
        if valid < count || waiting.iter().take(count).any(|work| work.flags & abi::SEND_SIGNALED != 0) {
            late.drain(..).rev().for_each(|write| self.carry_out(hardware, qp, &write));
        }
        let Some(pair) = self.pairs.get_mut(&qp) else { return };
        for (position, work) in waiting.drain(..count).enumerate() {
            failed |= position >= valid;
            pair.unreported += 1;
            if failed || work.flags & abi::SEND_SIGNALED != 0 {
                let status = if failed { first_error.take().unwrap_or(abi::WC_WR_FLUSH_ERR) } else { abi::WC_SUCCESS };
                pair.completions.push_back((work.id, status, mem::take(&mut pair.unreported)));
            }
        }
        (pair.waiting, pair.late) = (waiting, late);
        if failed {
            pair.state = abi::QPS_ERR;
        }
    }

    fn carry_out(&mut self, hardware: &NicHardware, qp: Raw, work: &Work) {
        if let Ok((local, remote)) = self.check(hardware, qp, work) {
            // SAFETY: both ranges are in MRs, which keep them allocated and open to the NIC.
            unsafe { self.perform(hardware, work, local, remote) };
            if let Some(observer) = &mut self.observer {
                observer();
            }
        }
    }

    /// The two ends of a request. One of no bytes has neither, and an inline one no local end.
    fn check(&self, hardware: &NicHardware, qp: Raw, work: &Work) -> Executed<(Option<FakeRange>, Option<FakeRange>)> {
        let (pair, len) = (&self.pairs[&qp], work.local.length);
        let target = self.pairs.get(&pair.peer).filter(|target| {
            matches!(target.state, abi::QPS_RTR | abi::QPS_RTS)
                && target.peer == qp
                && target.packets.1 == pair.packets.0
        });
        let target = target.ok_or(abi::WC_RETRY_EXC_ERR)?;
        let (local_access, remote_access) = match work.opcode {
            abi::WR_RDMA_WRITE => (0, abi::ACCESS_REMOTE_WRITE),
            abi::WR_RDMA_READ => (abi::ACCESS_LOCAL_WRITE, abi::ACCESS_REMOTE_READ),
            _ if len != 8 || !work.remote.remote_addr.is_multiple_of(8) => return Err(abi::WC_REM_INV_REQ_ERR),
            _ => (abi::ACCESS_LOCAL_WRITE, abi::ACCESS_REMOTE_ATOMIC),
        };
        if hardware.ports.iter().any(|port| len > port.max_msg_sz) {
            return Err(abi::WC_LOC_LEN_ERR);
        } else if target.access & remote_access == 0 {
            return Err(abi::WC_REM_INV_REQ_ERR);
        } else if len == 0 {
            return Ok((None, None));
        }
        let place = |key: u32, domain, address: u64, access| {
            let region = self.regions.get(&Raw(key as usize))?;
            let inside = address.checked_sub(region.address)?.checked_add(len.into())? <= region.len;
            let place = FakeRange { region: Raw(key as usize), on_gpu: region.on_gpu, address };
            (inside && region.domain == domain && region.access & access == access).then_some(place)
        };
        let local = (work.flags & abi::SEND_INLINE == 0)
            .then(|| place(work.local.lkey, pair.domain, work.local.addr, local_access).ok_or(abi::WC_LOC_PROT_ERR));
        let remote = place(work.remote.rkey ^ REMOTE_KEY, target.domain, work.remote.remote_addr, remote_access);
        Ok((local.transpose()?, Some(remote.ok_or(abi::WC_REM_ACCESS_ERR)?)))
    }

    /// # Safety
    /// `local` and `remote` are what [`Self::check`] gave for `work`, and their MRs are still registered.
    unsafe fn perform(
        &mut self,
        hardware: &NicHardware,
        work: &Work,
        local: Option<FakeRange>,
        remote: Option<FakeRange>,
    ) {
        let (Some(remote), len, hold) = (remote, work.local.length as usize, hardware.holds_writes) else { return };
        // SAFETY: both ranges have `len` bytes in a live MR, and `check` found an atomic's word aligned.
        unsafe {
            let Some(local) = local else { return self.store(remote, work.inline.as_ptr(), len, hold) };
            if work.opcode == abi::WR_RDMA_WRITE {
                self.push_writes(local);
                return self.store(remote, local.address as *const u8, len, hold);
            }
            self.push_writes(remote);
            if work.opcode == abi::WR_RDMA_READ {
                return self.store(local, remote.address as *const u8, len, hold && local.on_gpu);
            }
            let (word, abi::AtomicTarget { compare_add, swap, .. }) =
                (AtomicU64::from_ptr(remote.address as _), work.remote);
            let old = match work.opcode {
                abi::WR_ATOMIC_FETCH_AND_ADD => word.fetch_add(compare_add, SeqCst),
                _ => word.compare_exchange(compare_add, swap, SeqCst, SeqCst).unwrap_or_else(|old| old),
            };
            self.store(local, old.to_ne_bytes().as_ptr(), 8, hold && local.on_gpu);
        }
    }

    /// # Safety
    /// `from` is readable for `len` bytes, and the range has as many in a live MR.
    unsafe fn store(
        &mut self,
        FakeRange { region, on_gpu, address }: FakeRange,
        from: *const u8,
        len: usize,
        hold: bool,
    ) {
        // SAFETY: `from` is readable and `address` writable for `len` bytes.
        unsafe {
            if hold {
                self.held.push(HeldWrite { region, on_gpu, address, bytes: slice::from_raw_parts(from, len).into() });
            } else {
                place(address, from, len);
            }
        }
    }

    /// A read flushes the writes that are in flight to the same kind of memory.
    fn push_writes(&mut self, read: FakeRange) {
        self.land_writes(|held| held.on_gpu == read.on_gpu);
    }

    pub(super) fn land_writes(&mut self, is_due: impl FnMut(&mut HeldWrite) -> bool) {
        for held in self.held.extract_if(.., is_due) {
            // SAFETY: a held write lands, at the latest, when its registration ends.
            unsafe { place(held.address, held.bytes.as_ptr(), held.bytes.len()) };
        }
    }
}

/// An aligned word arrives whole, and after all the writes before it.
///
/// # Safety
/// `from` is readable and `address` writable for `len` bytes.
unsafe fn place(address: u64, from: *const u8, len: usize) {
    // SAFETY: both ranges are valid for `len` bytes, and the atomic store is aligned.
    unsafe {
        if len == 8 && address.is_multiple_of(8) {
            AtomicU64::from_ptr(address as _).store(from.cast::<u64>().read_unaligned(), SeqCst);
        } else {
            ptr::copy(from, address as *mut u8, len);
        }
    }
}
