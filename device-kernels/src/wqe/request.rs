//! Work queue entries (WQEs). Each that peal posts fits one 64-byte basic block (WQEBB) of 16-byte segments.

use crate::sys::{Quad, join, split};

/// The most that one WQE moves, as the QPs are configured.
pub const MAX_REQUEST_BYTES: u32 = 1 << 30;
/// The most data that fits in the slot itself.
pub const MAX_INLINE_BYTES: u32 = 28;

/// The `fm_ce_se` flags of a WQE's control segment.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WqeFlags(u32);

bitflags::bitflags! {
    impl WqeFlags: u32 {
        /// The consumer writes a CQE when this WQE completes.
        const SIGNALLED = 0x08;
        /// This WQE starts only when earlier RDMA READs and atomics have completed.
        const FENCE = 0x80;
        /// This WQE takes effect only after all earlier ones, even under adaptive routing. It excludes `FENCE`.
        const STRONG_ORDER = 0x60;
    }
}

/// In a data segment's length: the bytes follow.
const INLINE: u32 = 1 << 31;

/// What a WQE does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Opcode {
    Write = 0x08,
    Read = 0x10,
    CompareSwap = 0x11,
    FetchAdd = 0x12,
}

/// The control and remote-address segments, which every WQE begins with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The operation.
    pub opcode: Opcode,
    /// The WQE's index; 16 bits are kept.
    pub index: u32,
    /// The QP's number.
    pub qp_number: u32,
    /// Whether it is signalled, and what it must follow.
    pub flags: WqeFlags,
    /// The address in the peer's memory.
    pub remote_address: u64,
    /// The rkey of the peer's region.
    pub remote_key: u32,
}

/// The segments after the [`Header`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Operands {
    /// A transfer of no bytes has no data segment: a length of 0 there would mean 2 GiB.
    None,
    /// A data segment: the local address, lkey and length.
    Buffer { address: u64, key: u32, bytes: u32 },
    /// The bytes of a write, in memory order.
    Inline { words: [u32; 7], bytes: u32 },
    /// What to add or swap in, and the eight local bytes that take the old value.
    Atomic { operand: u64, compare: u64, result_address: u64, result_key: u32 },
}

/// One WQE, decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Wqe {
    pub header: Header,
    pub operands: Operands,
}

/// A WQE basic block: one slot of a send queue.
#[repr(C, align(64))]
#[derive(Default)]
pub struct Wqebb([Quad; 4]);

#[inline(always)]
fn big_endian([a, b, c, d]: [u32; 4]) -> [u32; 4] {
    [a.to_be(), b.to_be(), c.to_be(), d.to_be()]
}

#[inline(always)]
fn data_segment(address: u64, key: u32, bytes: u32) -> [u32; 4] {
    let [low, high] = split(address);
    big_endian([bytes, key, high, low])
}

/// The segments of an inline write: the header's two, then a length word and the bytes.
fn inline_segments(bytes: u32) -> u32 {
    2 + (4 + bytes).div_ceil(16)
}

impl Wqebb {
    /// Writes the segments that the WQE has, and leaves the rest of the slot.
    ///
    /// # Safety
    /// The caller has reserved the slot, and the consumer is done with its last WQE.
    #[inline(always)]
    pub unsafe fn write(&self, Wqe { header, operands }: Wqe) {
        let (segments, third, fourth) = match operands {
            Operands::None => (2, [0; 4], [0; 4]),
            Operands::Buffer { address, key, bytes } => (3, data_segment(address, key, bytes), [0; 4]),
            Operands::Inline { words: [a, b, c, d, e, f, g], bytes } => {
                (if bytes > 12 { 4 } else { 3 }, [(INLINE | bytes).to_be(), a, b, c], [d, e, f, g])
            }
            Operands::Atomic { operand, compare, result_address, result_key } => {
                let ([operand_low, operand_high], [compare_low, compare_high]) = (split(operand), split(compare));
                let values = big_endian([operand_high, operand_low, compare_high, compare_low]);
                (4, values, data_segment(result_address, result_key, 8))
            }
        };
        let first_word = (header.index & 0xffff) << 8 | header.opcode as u32;
        let [low, high] = split(header.remote_address);
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            self.0[0].write(big_endian([first_word, header.qp_number << 8 | segments, header.flags.0, 0]));
            self.0[1].write(big_endian([high, low, header.remote_key, 0]));
            if segments > 2 {
                self.0[2].write(third);
            }
            if segments > 3 {
                self.0[3].write(fourth);
            }
        }
    }

    /// The WQE in the slot, or `None` if it holds no well-formed one.
    ///
    /// # Safety
    /// No posting thread is writing the slot.
    #[inline(always)]
    pub unsafe fn read(&self) -> Option<Wqe> {
        // SAFETY: the caller upholds this function's contract.
        let [control, remote, third, fourth] = self.0.each_ref().map(|segment| unsafe { segment.read() });
        let ([first_word, second_word, flags, _], [high, low, remote_key, _]) =
            (big_endian(control), big_endian(remote));
        let opcode = [Opcode::Write, Opcode::Read, Opcode::CompareSwap, Opcode::FetchAdd]
            .into_iter()
            .find(|&opcode| opcode as u32 == first_word & 0xff)?;
        let [a, b, c, d] = big_endian(third);
        let operands = match (opcode, second_word & 0xff) {
            (Opcode::Write | Opcode::Read, 2) => Operands::None,
            (Opcode::Write, segments) if a > INLINE && inline_segments(a - INLINE) == segments && segments <= 4 => {
                let ([_, first, second, third], [d, e, f, g]) = (third, fourth);
                Operands::Inline { words: [first, second, third, d, e, f, g], bytes: a - INLINE }
            }
            (Opcode::Write | Opcode::Read, 3) if (1..=MAX_REQUEST_BYTES).contains(&a) => {
                Operands::Buffer { address: join(d, c), key: b, bytes: a }
            }
            (Opcode::CompareSwap | Opcode::FetchAdd, 4) if u32::from_be(fourth[0]) == 8 => {
                let [_, result_key, high, low] = big_endian(fourth);
                Operands::Atomic {
                    operand: join(b, a),
                    compare: join(d, c),
                    result_address: join(low, high),
                    result_key,
                }
            }
            _ => return None,
        };
        let (index, qp_number) = (first_word >> 8 & 0xffff, second_word >> 8);
        let header =
            Header { opcode, index, qp_number, flags: WqeFlags(flags), remote_address: join(low, high), remote_key };
        Some(Wqe { header, operands })
    }

    /// The rkey, remote address, value and length of WQE `index`, if it is an inline write of up to eight bytes and
    /// not a signal, which is strongly ordered. For these it takes half the instructions of [`Wqebb::read`].
    ///
    /// # Safety
    /// No posting thread is writing the slot.
    #[cfg(not(target_arch = "nvptx64"))]
    #[inline(always)]
    pub unsafe fn read_value(&self, index: u32) -> Option<(u32, u64, u64, u32)> {
        // SAFETY: the caller upholds this function's contract.
        let [control, remote, [length, first, second, _]] = [0, 1, 2].map(|nth| unsafe { self.0[nth].read() });
        let ([first_word, second_word, flags, _], [high, low, key, _]) = (big_endian(control), big_endian(remote));
        let bytes = u32::from_be(length) ^ INLINE;
        let is_write = first_word == (index & 0xffff) << 8 | Opcode::Write as u32 && second_word & 0xff == 3;
        let is_value = (1..=8).contains(&bytes) && !WqeFlags(flags).contains(WqeFlags::STRONG_ORDER);
        (is_write && is_value).then_some((key, join(low, high), join(first, second), bytes))
    }

    /// Where the bytes of an inline write lie, until the WQE completes.
    pub fn inline_data(&self) -> *const u8 {
        core::ptr::from_ref(&self.0[2]).cast::<u8>().wrapping_add(4)
    }
}
