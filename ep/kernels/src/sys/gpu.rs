//! What the kernels need of a GPU, apart from peal.

use core::arch::{asm, global_asm};

use crate::block::Shared;
use crate::layout::MAX_TOP_K;

pub const LANES: u32 = 32;
/// The vectors that a lane quantises at a time.
pub const PIECE: usize = 4;

global_asm!(".shared .align 16 .b8 peal_ep_shared[{}];", const size_of::<Shared>());

/// Runs `work` with the block's shared memory.
#[inline(always)]
pub fn with_shared(work: impl FnOnce(*mut Shared)) {
    let address: u64;
    // SAFETY: takes the address of a variable.
    unsafe { asm!("cvta.shared.u64 {}, peal_ep_shared;", out(reg64) address, options(pure, nomem)) };
    work(address as *mut Shared)
}

/// Waits until the stream's earlier kernels have ended, and their writes can be seen. On a GPU that has programmatic
/// dependent launch, the launcher puts the instruction in this comment's place.
#[inline(always)]
pub fn await_earlier_kernels() {
    // SAFETY: it only waits.
    unsafe { asm!("/* peal_ep.dependent_launch */") }
}

/// The caller's block, and how many there are.
#[inline(always)]
pub fn grid_position() -> (u32, u32) {
    let (index, count);
    // SAFETY: reads special registers that are constant for the thread.
    unsafe {
        asm!("mov.u32 {}, %ctaid.x; mov.u32 {}, %nctaid.x;", out(reg32) index, out(reg32) count, options(pure, nomem))
    };
    (index, count)
}

#[inline(always)]
pub fn now_ns() -> u64 {
    let now;
    // SAFETY: reads a special register.
    unsafe { asm!("mov.u64 {}, %globaltimer;", out(reg64) now, options(nomem)) };
    now
}

/// Gives each of a piece's vectors the greatest value in its group of 16, which is half a warp. All lanes call.
#[inline(always)]
pub fn group_maxima(mut values: [u32; PIECE]) -> [u32; PIECE] {
    for distance in [8_u32, 4, 2, 1] {
        for i in 0..PIECE {
            let other: u32;
            // SAFETY: touches registers only.
            unsafe {
                asm!("shfl.sync.bfly.b32 {}, {}, {}, 31, -1;", out(reg32) other, in(reg32) values[i], in(reg32) distance)
            };
            values[i] = values[i].max(other);
        }
    }
    values
}

/// Loads what is read only once, so that it displaces little in the L2 cache.
///
/// # Safety
/// `address` is 16 aligned, readable bytes of global memory.
#[inline(always)]
pub unsafe fn load_vector(address: u64) -> [u32; 4] {
    let (a, b, c, d);
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        asm!("ld.global.cs.v4.u32 {{{}, {}, {}, {}}}, [{}];",
            out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg64) address)
    };
    [a, b, c, d]
}

/// With `IS_BULK` the L2 cache evicts it first, and so keeps the tokens, the state and the code.
///
/// # Safety
/// `address` is 16 aligned, writable bytes of global memory.
#[inline(always)]
pub unsafe fn store_vector<const IS_BULK: bool>(address: u64, [a, b, c, d]: [u32; 4]) {
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        if IS_BULK {
            asm!("st.global.cs.v4.u32 [{}], {{{}, {}, {}, {}}};",
                in(reg64) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d)
        } else {
            asm!("st.global.v4.u32 [{}], {{{}, {}, {}, {}}};",
                in(reg64) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d)
        }
    }
}

/// Adds 1 to a word that all blocks share, and gives what it held.
///
/// # Safety
/// The word is in global memory.
#[inline(always)]
pub unsafe fn increment(word: *mut u32) -> u32 {
    let old;
    // SAFETY: the caller upholds this function's contract.
    unsafe { asm!("atom.relaxed.gpu.global.add.u32 {}, [{}], 1;", out(reg32) old, in(reg64) word) };
    old
}

/// The same, as a release and an acquire, which pair with the other blocks' on that word.
///
/// # Safety
/// The word is in global memory.
#[inline(always)]
pub unsafe fn increment_in_order(word: *mut u32) -> u32 {
    let old;
    // SAFETY: the caller upholds this function's contract.
    unsafe { asm!("atom.acq_rel.gpu.global.add.u32 {}, [{}], 1;", out(reg32) old, in(reg64) word) };
    old
}

/// Starts to bring a line into the L2 cache.
#[inline(always)]
pub fn prefetch(address: u64) {
    // SAFETY: a prefetch never faults.
    unsafe { asm!("prefetch.global.L2 [{}];", in(reg64) address) }
}

/// `a * b + c`
#[inline(always)]
pub fn multiply_add(a: f32, b: f32, c: f32) -> f32 {
    let sum;
    // SAFETY: touches registers only.
    unsafe {
        asm!("fma.rn.f32 {}, {}, {}, {};", out(reg32) sum, in(reg32) a, in(reg32) b, in(reg32) c, options(pure, nomem))
    };
    sum
}

/// Finds which of a token's choices are equal. Half a warp has a token, and a lane one choice.
#[derive(Default)]
pub struct Matcher(());

impl Matcher {
    /// The token's first choice that has the same key as the caller's. All lanes call.
    #[inline(always)]
    pub fn first(&mut self, _choice: u32, key: u32) -> u32 {
        let (equal, lane): (u32, u32);
        // SAFETY: touches registers only.
        unsafe {
            asm!("match.any.sync.b32 {}, {}, -1; mov.u32 {}, %laneid;", out(reg32) equal, in(reg32) key, out(reg32) lane)
        };
        (equal >> (lane & MAX_TOP_K)).trailing_zeros()
    }
}

/// # Safety
/// The word is in the block's shared memory.
#[inline(always)]
pub unsafe fn set_bits(word: *mut u32, bits: u32) {
    // SAFETY: the caller upholds this function's contract.
    unsafe { asm!("red.relaxed.cta.or.b32 [{}], {};", in(reg64) word, in(reg32) bits) }
}
