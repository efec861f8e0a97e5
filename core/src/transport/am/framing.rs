//! Turning WQEs into frames.

use peal_device::internals::staging::STAGING_KEY;
use peal_device::internals::sys::join;
use peal_device::internals::wqe::{Opcode, Operands, Syndrome, Wqe, WqeFlags};

use crate::proto::wire::frame::{Frame, FrameKind, MAX_GET_BYTES, MAX_PUT_BYTES};
use crate::proxy::{RegionAddr, RegionPins, SqReader};

/// What a frame in flight keeps in use, or where its answer goes.
#[derive(Clone, Copy, Debug)]
pub(super) enum FrameResource {
    Nothing,
    /// A staging chunk.
    Chunk(u32),
    /// A pinned region that the payload is read from.
    Source(u32),
    /// The pinned destination of a get, and its length.
    GetDest(RegionAddr, u32),
    /// A result cell that awaits its value.
    Cell(u32),
}

/// One frame of a WQE.
pub(super) struct OutgoingFrame {
    pub frame: Frame,
    pub payload: *const u8,
    pub hold: FrameResource,
}

/// Takes the next puts of up to eight bytes, as many as fit in `frames`, and returns their count. They hold no
/// resource, and are the only WQEs that are posted faster than [`take_piece`] could take them.
#[inline(never)]
pub(super) fn take_values(sq: &mut SqReader, number: u16, frames: &mut [Frame]) -> usize {
    let (first, mut index, mut total) = (sq.next, sq.next, sq.bytes);
    let most = frames.len().min(sq.db_index.wrapping_sub(first) as usize);
    for frame in &mut frames[..most] {
        // SAFETY: the slot is rung and not completed.
        let Some((region, position, value, bytes)) = (unsafe { sq.end.slot(index).read_value(index) }) else {
            break;
        };
        *frame = Frame { kind: FrameKind::Value, channel: number, region, position, size: bytes.into(), value };
        sq.fetch_beyond(index);
        (index, total) = (index.wrapping_add(1), total + u64::from(bytes));
    }
    (sq.next, sq.bytes) = (index, total);
    index.wrapping_sub(first) as usize
}

/// The next frame of the current WQE, which must exist and not be a value. `number` is the channel's number in its
/// session.
#[inline(always)]
pub(super) fn take_piece(sq: &mut SqReader, number: u16, regions: &mut RegionPins) -> Result<OutgoingFrame, Syndrome> {
    let Wqe { header, operands } = sq.request().ok_or(Syndrome::LOCAL_OPERATION)?;
    let position = header.remote_address + u64::from(sq.offset);
    let frame = |kind, size, value| Frame { kind, channel: number, region: header.remote_key, position, size, value };
    let bare = |frame, hold| OutgoingFrame { frame, payload: std::ptr::null(), hold };
    let put =
        |bytes: u32, payload, hold| OutgoingFrame { frame: frame(FrameKind::Put, bytes.into(), 0), payload, hold };
    let piece = match operands {
        Operands::Inline { words, bytes: 8 } if header.flags.contains(WqeFlags::STRONG_ORDER) => {
            bare(frame(FrameKind::Set, 0, join(words[0], words[1])), FrameResource::Nothing)
        }
        Operands::Inline { bytes: bytes @ 9.., .. } => {
            put(bytes, sq.end.slot(sq.next).inline_data(), FrameResource::Nothing)
        }
        Operands::Buffer { address, key: STAGING_KEY, bytes: bytes @ 1.. } => {
            let chunk = sq.end.chunk_at(address, bytes).ok_or(Syndrome::LOCAL_PROTECTION)?;
            put(bytes, address as *const u8, FrameResource::Chunk(chunk))
        }
        Operands::Buffer { address, key, bytes: total @ 1.. } => {
            let is_put = header.opcode == Opcode::Write;
            let bytes = (total - sq.offset).min(if is_put { MAX_PUT_BYTES } else { MAX_GET_BYTES } as u32);
            let place = regions
                .for_wqe(sq.end.side().is_on_gpu(), key, address + u64::from(sq.offset), bytes.into())
                .map(|(place, _)| place)
                .filter(|place| !is_put || place.at.cpu != 0)
                .ok_or(Syndrome::LOCAL_PROTECTION)?;
            regions.pin(place.region);
            sq.offset = (sq.offset + bytes) % total;
            if is_put {
                put(bytes, place.at.cpu as *const u8, FrameResource::Source(place.region))
            } else {
                bare(frame(FrameKind::Get, bytes.into(), 0), FrameResource::GetDest(place, bytes))
            }
        }
        Operands::Atomic { operand, compare, result_address, .. } => {
            match (header.opcode, sq.end.result_cell_at(result_address)) {
                (Opcode::FetchAdd, None) => bare(frame(FrameKind::Add, 0, operand), FrameResource::Nothing),
                (Opcode::FetchAdd, Some(cell)) => {
                    bare(frame(FrameKind::FetchAdd, 0, operand), FrameResource::Cell(cell))
                }
                (_, Some(cell)) => bare(frame(FrameKind::CompareSwap, compare, operand), FrameResource::Cell(cell)),
                (_, None) => return Err(Syndrome::LOCAL_PROTECTION),
            }
        }
        // No post writes a WQE for an empty transfer.
        _ => return Err(Syndrome::LOCAL_OPERATION),
    };
    sq.next = sq.next.wrapping_add(u32::from(sq.offset == 0));
    Ok(piece)
}
