//! Streams of bytes that never repeat, so that a byte in the wrong place shows. Seed 0 is all zeros.

use peal_device::Team;
use peal_device::internals::sys::Unit;

#[inline(always)]
fn word(seed: u64, index: u64) -> u64 {
    let mixed = (index ^ seed.wrapping_mul(0xd6e8_feb8_6659_fd93)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    // No byte of a pattern is 0, so none can be taken for memory that was never written.
    if seed == 0 { 0 } else { (mixed ^ (mixed >> 29)) | 0x0101_0101_0101_0101 }
}

/// The eight bytes from `position` on.
#[inline(always)]
pub fn window(seed: u64, position: u64) -> u64 {
    let (index, bits) = (position / 8, position % 8 * 8);
    if bits == 0 { word(seed, index) } else { word(seed, index) >> bits | word(seed, index + 1) << (64 - bits) }
}

/// Memory, and the part of a pattern that belongs in it.
#[derive(Clone, Copy)]
pub struct Stretch {
    /// The first byte.
    pub address: u64,
    /// The length.
    pub bytes: u64,
    /// Which pattern.
    pub seed: u64,
    /// Where in the pattern it starts.
    pub position: u64,
}

/// Where memory differs from its pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Difference {
    /// From the start of the stretch.
    pub offset: u64,
    /// A byte or a word.
    pub found: u64,
    /// The same of the pattern.
    pub wanted: u64,
}

impl Stretch {
    /// Gives `visit` the offset of each of this thread's pieces and whether it is a word, while it returns true.
    #[inline(always)]
    fn each_piece(&self, team: impl Team, mut visit: impl FnMut(u64, bool) -> bool) {
        let head = (self.address.wrapping_neg() % 8).min(self.bytes);
        let words = (self.bytes - head) / 8;
        let mut nth = u64::from(team.rank());
        while nth < self.bytes - 7 * words {
            let words_before = nth.saturating_sub(head).min(words);
            if !visit(nth + 7 * words_before, nth >= head && words_before < words) {
                return;
            }
            nth += u64::from(team.size());
        }
    }

    /// Writes this thread's share. It does not synchronise the team: that is for the operation that follows.
    ///
    /// # Safety
    /// The memory is writable.
    #[inline(always)]
    pub unsafe fn fill(&self, team: impl Team) {
        self.each_piece(team, |offset, is_word| {
            let (address, value) = (self.address + offset, window(self.seed, self.position + offset));
            // SAFETY: the piece is aligned, and inside the stretch.
            unsafe { if is_word { u64::store(address, value) } else { u8::store(address, value) } };
            true
        });
    }

    /// The first difference in this thread's share, by ordinary loads, which a stale cache line would satisfy.
    ///
    /// # Safety
    /// The memory is readable.
    #[inline(always)]
    pub unsafe fn compare(&self, team: impl Team) -> Option<Difference> {
        let mut difference = None;
        self.each_piece(team, |offset, is_word| {
            let (address, value) = (self.address + offset, window(self.seed, self.position + offset));
            // SAFETY: the piece is aligned, and inside the stretch.
            let (found, wanted) =
                unsafe { if is_word { (u64::load(address), value) } else { (u8::load(address), value & 0xff) } };
            if found != wanted {
                difference = Some(Difference { offset, found, wanted });
            }
            found == wanted
        });
        difference
    }
}

/// Fills a buffer of the host.
#[inline(never)]
pub fn fill(buffer: &mut [u8], seed: u64, position: u64) {
    let stretch = Stretch { address: buffer.as_mut_ptr() as u64, bytes: buffer.len() as u64, seed, position };
    // SAFETY: the stretch is the buffer.
    unsafe { stretch.fill(peal_device::Thread) }
}

/// The first difference in a buffer of the host.
#[inline(never)]
pub fn compare(buffer: &[u8], seed: u64, position: u64) -> Option<Difference> {
    let stretch = Stretch { address: buffer.as_ptr() as u64, bytes: buffer.len() as u64, seed, position };
    // SAFETY: the stretch is the buffer.
    unsafe { stretch.compare(peal_device::Thread) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_of_a_stretch_is_written_and_compared_at_any_alignment() {
        for (start, bytes) in (0..9).flat_map(|start| (0..30).map(move |bytes| (start, bytes))) {
            let mut buffer = [0; 40];
            fill(&mut buffer[start..start + bytes], 7, 3);
            for (offset, &byte) in buffer.iter().enumerate() {
                let nth = offset.checked_sub(start).filter(|&nth| nth < bytes);
                assert_eq!(byte, nth.map_or(0, |nth| window(7, 3 + nth as u64) as u8));
            }
            let stretch = &mut buffer[start..start + bytes];
            assert_eq!(compare(stretch, 7, 3), None);
            for nth in 0..bytes {
                stretch[nth] ^= 1;
                assert!(compare(stretch, 7, 3).is_some());
                stretch[nth] ^= 1;
            }
        }
    }
}
