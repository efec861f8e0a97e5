//! Reading one send queue, and turning its requests into frames.

use peal_device::internals::staging::STAGING_KEY;
use peal_device::internals::sys::{join, prefetch};
use peal_device::internals::wqe::{Opcode, Operands, Syndrome, Wqe, WqeFlags};

use super::region_table::{RegionAddr, RegionTable};
use crate::Error;
use crate::proto::wire::frame::{Frame, FrameKind, MAX_GET_BYTES, MAX_PUT_BYTES};
use crate::queues::ConsumerEnd;
use crate::transport::am::initiator::{AsyncError, ErrorSink};

/// How many slots ahead of the one being read are fetched.
const LOOKAHEAD: u32 = 32;

/// What a frame in flight keeps in use, or where its answer goes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum FrameResource {
    Nothing,
    /// A staging chunk.
    Chunk(u32),
    /// A pinned region that the payload is read from.
    Source(u32),
    /// A pinned place that awaits so many bytes.
    GetDest(RegionAddr, u32),
    /// A result cell that awaits its value.
    Cell(u32),
}

/// One frame's worth of a request.
pub(crate) struct OutgoingFrame {
    pub frame: Frame,
    pub payload: *const u8,
    pub hold: FrameResource,
}

pub(crate) struct SqReader {
    pub end: ConsumerEnd,
    /// The index of the request being read, and how many of its bytes have gone.
    pub next: u32,
    pub offset: u32,
    /// The last reading of the doorbell record.
    rung: u32,
    pub has_failed: bool,
}

impl SqReader {
    pub fn new(end: ConsumerEnd, start: u32) -> Self {
        Self { end, next: start, offset: 0, rung: start, has_failed: false }
    }

    /// Whether a request has been rung and not read.
    #[inline]
    pub fn has_request(&mut self) -> bool {
        if self.next == self.rung {
            self.rung = self.end.rung(self.next);
            (0..self.rung.wrapping_sub(self.next).min(LOOKAHEAD))
                .for_each(|nth| self.fetch(self.next.wrapping_add(nth)));
        } else {
            self.fetch_beyond(self.next);
        }
        self.next != self.rung
    }

    /// A GPU's writes are in no cache of this core.
    #[inline(always)]
    fn fetch(&self, index: u32) {
        prefetch(std::ptr::from_ref(self.end.slot(index)) as u64);
    }

    /// Leaves alone the slots that posters may be writing.
    #[inline(always)]
    fn fetch_beyond(&self, index: u32) {
        if self.rung.wrapping_sub(index) > LOOKAHEAD {
            self.fetch(index.wrapping_add(LOOKAHEAD));
        }
    }

    /// Fails it and reports why, unless it has failed before.
    pub fn fail(&mut self, syndrome: Syndrome, why: &str, report: &ErrorSink) {
        if !std::mem::replace(&mut self.has_failed, true) {
            report(AsyncError::Channel(&self.end, Error::new(syndrome.status(), why)));
            self.end.completion().fail(self.next, syndrome);
        }
    }

    /// Fails it because its peer is lost, unless it has failed before.
    pub fn lose(&mut self) {
        if !std::mem::replace(&mut self.has_failed, true) {
            self.end.completion().lose();
        }
    }

    /// The request at `next`, if the slot holds this lap's.
    #[inline(always)]
    pub fn request(&self) -> Option<Wqe> {
        // SAFETY: callers ask only for a slot that is rung and not completed, or when no poster is left.
        unsafe { self.end.slot(self.next).read() }.filter(|request| request.header.index == self.next & 0xffff)
    }

    /// Takes the puts of up to eight bytes that come next, as far as `frames` goes, and returns their count. They hold
    /// nothing, and are the only requests that come faster than [`SqReader::take_piece`] could take them.
    #[inline(never)]
    pub fn take_values(&mut self, number: u16, frames: &mut [Frame]) -> usize {
        let (first, mut index) = (self.next, self.next);
        let most = frames.len().min(self.rung.wrapping_sub(first) as usize);
        for frame in &mut frames[..most] {
            // SAFETY: the slot is rung and not completed.
            let Some((region, position, value, bytes)) = (unsafe { self.end.slot(index).read_value(index) }) else {
                break;
            };
            *frame = Frame { kind: FrameKind::Value, channel: number, region, position, size: bytes.into(), value };
            self.fetch_beyond(index);
            index = index.wrapping_add(1);
        }
        self.next = index;
        index.wrapping_sub(first) as usize
    }

    /// The next piece of the current request, which must exist and not be a value. `number` is the channel's in its session.
    #[inline(always)]
    pub fn take_piece(&mut self, number: u16, regions: &mut RegionTable) -> Result<OutgoingFrame, Syndrome> {
        let Wqe { header, operands } = self.request().ok_or(Syndrome::LOCAL_OPERATION)?;
        let position = header.remote_address + u64::from(self.offset);
        let frame =
            |kind, size, value| Frame { kind, channel: number, region: header.remote_key, position, size, value };
        let bare = |frame, hold| OutgoingFrame { frame, payload: std::ptr::null(), hold };
        let put =
            |bytes: u32, payload, hold| OutgoingFrame { frame: frame(FrameKind::Put, bytes.into(), 0), payload, hold };
        let piece = match operands {
            Operands::Inline { words, bytes: 8 } if header.flags.contains(WqeFlags::FENCE) => {
                bare(frame(FrameKind::Set, 0, join(words[0], words[1])), FrameResource::Nothing)
            }
            Operands::Inline { bytes: bytes @ 9.., .. } => {
                put(bytes, self.end.slot(self.next).inline_data(), FrameResource::Nothing)
            }
            Operands::Buffer { address, key: STAGING_KEY, bytes: bytes @ 1.. } => {
                let chunk = self.end.chunk_at(address, bytes).ok_or(Syndrome::LOCAL_PROTECTION)?;
                put(bytes, address as *const u8, FrameResource::Chunk(chunk))
            }
            Operands::Buffer { address, key, bytes: total @ 1.. } => {
                let is_put = header.opcode == Opcode::Write;
                let bytes = (total - self.offset).min(if is_put { MAX_PUT_BYTES } else { MAX_GET_BYTES } as u32);
                let place = regions
                    .for_poster(self.end.side().is_on_gpu(), key, address + u64::from(self.offset), bytes.into())
                    .filter(|place| !is_put || place.at.cpu != 0)
                    .ok_or(Syndrome::LOCAL_PROTECTION)?;
                regions.pin(place.region);
                self.offset = (self.offset + bytes) % total;
                if is_put {
                    put(bytes, place.at.cpu as *const u8, FrameResource::Source(place.region))
                } else {
                    bare(frame(FrameKind::Get, bytes.into(), 0), FrameResource::GetDest(place, bytes))
                }
            }
            Operands::Atomic { operand, compare, result_address, .. } => {
                match (header.opcode, self.end.result_cell_at(result_address)) {
                    (Opcode::FetchAdd, None) => bare(frame(FrameKind::Add, 0, operand), FrameResource::Nothing),
                    (Opcode::FetchAdd, Some(cell)) => {
                        bare(frame(FrameKind::FetchAdd, 0, operand), FrameResource::Cell(cell))
                    }
                    (_, Some(cell)) => bare(frame(FrameKind::CompareSwap, compare, operand), FrameResource::Cell(cell)),
                    (_, None) => return Err(Syndrome::LOCAL_PROTECTION),
                }
            }
            // Posters queue no empty transfer.
            _ => return Err(Syndrome::LOCAL_OPERATION),
        };
        self.next = self.next.wrapping_add(u32::from(self.offset == 0));
        Ok(piece)
    }

    fn skip_request(&mut self) {
        if let Some(Wqe { operands: Operands::Buffer { address, key: STAGING_KEY, bytes }, .. }) = self.request() {
            self.end.chunk_at(address, bytes).iter().for_each(|&chunk| self.end.return_chunk(chunk));
        }
        self.next = self.next.wrapping_add(1);
    }

    /// For a failed channel: drops what has been rung, and returns its staging.
    pub fn discard(&mut self) {
        while self.has_request() {
            self.skip_request();
        }
    }

    /// Also returns the staging of requests that were written but never rung, and clears the ring.
    ///
    /// # Safety
    /// No poster is left.
    pub unsafe fn sweep(&mut self) {
        (0..self.end.depth()).for_each(|_| self.skip_request());
        // SAFETY: the caller's promise.
        unsafe { self.end.clear() };
    }
}
