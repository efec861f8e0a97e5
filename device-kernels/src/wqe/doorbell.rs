//! The doorbell record and the doorbell, which tell a consumer how far the send queue is filled.

use crate::sys::join;

/// The doorbell record for a ring whose next free index is `head`.
#[inline(always)]
pub const fn record(head: u32) -> u32 {
    (head & 0xffff).to_be()
}

/// The low 16 bits of the index in a doorbell record.
#[inline(always)]
pub const fn recorded(record: u32) -> u16 {
    u32::from_be(record) as u16
}

/// The eight bytes to store in the doorbell register: the start of a control segment, with no opcode or size.
#[inline(always)]
pub const fn doorbell(head: u32, qp_number: u32) -> u64 {
    join(((head & 0xffff) << 8).to_be(), (qp_number << 8).to_be())
}
