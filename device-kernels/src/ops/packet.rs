//! Packets: eight bytes of data whose flag travels with them, so that neither side needs a fence.
//!
//! A packet is two words, each `[flag:32][half of the data:32]`, as in NCCL's LL protocol. No path tears an aligned
//! word, so a receiver that finds the flag in both has the data, in whichever order they came.

use super::view::{LocalView, RemoteView};
use super::{DEFER, check_flags};
use crate::descriptor::require;
use crate::failure_log::{Awaited, WaitKind};
use crate::sys::{self, Word64, join, split};
use crate::wait::wait_for_arrival;
use crate::{Compare, Status, Team, Thread, WithPaths};

const PACKET_BYTES: u64 = 16;

/// A team of one thread: [`Thread`], or that [with fewer paths](Team::with_paths).
pub trait OneThread: Team {}

impl OneThread for Thread {}
impl OneThread for WithPaths<Thread> {}

impl RemoteView {
    /// Writes a packet, which takes 16 bytes at an address that is a multiple of 16. `flag` must differ from the last
    /// one there, and so at first from 0. Like any put, it is unordered against other puts.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety). The receiver may be waiting for the packet.
    #[inline(always)]
    pub unsafe fn put_packet(
        self,
        thread: impl OneThread,
        offset: u64,
        value: u64,
        flag: u32,
        channel: u32,
        flags: u32,
    ) -> Result<(), Status> {
        let ([low, high], to) = (split(value), self.pointer.wrapping_add(offset));
        if self.reaches(offset, PACKET_BYTES, channel) & to.is_multiple_of(PACKET_BYTES) & check_flags(flags).is_ok() {
            // SAFETY: the range and the channel are checked.
            return unsafe {
                sys::store_pair(&*(to as *const [Word64; 2]), [join(low, flag), join(high, flag)]);
                self.conclude(channel, flags)
            };
        }
        self.handle.check_kind().and(check_flags(flags))?;
        // SAFETY: the caller upholds this function's contract.
        let import = unsafe { self.handle.read() };
        let is_aligned = import.span(offset).address.is_multiple_of(PACKET_BYTES);
        import.check_write(offset, PACKET_BYTES).and(require(is_aligned, Status::Misaligned))?;
        let (mut at, mut half, mut half_flags) = (offset, low, DEFER);
        loop {
            // SAFETY: the caller upholds this function's contract.
            unsafe { crate::put_value(thread, self.handle, at, join(half, flag), 8, channel, half_flags) }?;
            if at != offset {
                return Ok(());
            }
            (at, half, half_flags) = (offset + 8, high, flags);
        }
    }
}

impl LocalView {
    /// Waits for the packet with this `flag`, and returns its value. It makes no other data readable. Timing out harms
    /// nothing.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub unsafe fn wait_packet(
        self,
        thread: impl OneThread,
        offset: u64,
        flag: u32,
        timeout_ns: u64,
    ) -> Result<u64, Status> {
        let mut value = 0;
        let mut has_come = |address: u64| {
            // SAFETY: each caller below has checked the packet's range and alignment.
            let [first, second] = sys::load_pair(unsafe { &*(address as *const [Word64; 2]) });
            let ([low, low_flag], [high, high_flag]) = (split(first), split(second));
            value = join(low, high);
            (low_flag == flag) & (high_flag == flag)
        };
        let address = self.pointer.wrapping_add(offset);
        if self.holds(offset, PACKET_BYTES) & address.is_multiple_of(PACKET_BYTES)
            && Self::poll_eagerly(thread.paths(), timeout_ns, || has_come(address))
        {
            return Ok(value);
        }
        self.handle.check_kind()?;
        // SAFETY: the caller upholds this function's contract.
        let region = unsafe { self.handle.read() };
        let address = region.span(offset).address;
        region
            .check_read(offset, PACKET_BYTES)
            .and(require(address.is_multiple_of(PACKET_BYTES), Status::Misaligned))?;
        // SAFETY: the region was found live, and the packet is checked.
        let (context, word) = unsafe { (region.context(), &*(address as *const Word64)) };
        wait_for_arrival(
            thread,
            context,
            timeout_ns,
            #[inline(always)]
            |_| has_come(address).then_some(Status::Ok),
            #[inline(always)]
            || {
                let seen = word.load(sys::Order::SysRelaxed) >> 32;
                Awaited { kind: WaitKind::Packet, ..Awaited::signal(word, Compare::Eq, flag.into(), seen) }
            },
        )?;
        Ok(value)
    }
}
