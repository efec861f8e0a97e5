//! Plain memory access, and the instructions of warps and blocks, on the GPU.
//!
//! A compiler may duplicate any `asm!` into divergent branches, and each must stay correct if it does. So none declares
//! memory, warp instructions name their lanes, and barriers are not `.aligned`: from sm_70 on, those forms synchronise
//! threads that run different copies.

use core::arch::{asm, global_asm};

use super::{BlockBarrier, IdleHook};

/// Whether this build runs on a GPU.
pub const ON_GPU: bool = true;

/// An integer that moves in one access.
pub trait Unit: Copy {
    /// # Safety
    /// `address` is aligned, readable global memory.
    unsafe fn load(address: u64) -> u64;
    /// # Safety
    /// `address` is aligned, writable global memory.
    unsafe fn store(address: u64, value: u64);
}

macro_rules! unit {
    ($int:ty, $held_in:ty, $reg:ident) => {
        impl Unit for $int {
            #[inline(always)]
            unsafe fn load(address: u64) -> u64 {
                let value: $held_in;
                // SAFETY: the caller upholds this function's contract.
                unsafe { asm!(concat!("ld.global.", stringify!($int), " {}, [{}];"), out($reg) value, in(reg64) address) };
                u64::from(value)
            }

            #[inline(always)]
            unsafe fn store(address: u64, value: u64) {
                // SAFETY: the caller upholds this function's contract.
                unsafe {
                    asm!(concat!("st.global.", stringify!($int), " [{}], {};"), in(reg64) address, in($reg) value as $held_in)
                }
            }
        }
    };
}

unit!(u8, u32, reg32);
unit!(u32, u32, reg32);
unit!(u64, u64, reg64);

/// # Safety
/// `address` is 16 aligned, readable bytes of global memory.
#[inline(always)]
pub unsafe fn load_vector(address: u64) -> [u32; 4] {
    let (a, b, c, d);
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        asm!("ld.global.v4.u32 {{{}, {}, {}, {}}}, [{}];",
            out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg64) address)
    };
    [a, b, c, d]
}

/// Copies `value` with three 16-byte loads that issue back to back. ptxas often puts a wait between the narrower loads
/// that LLVM would emit.
///
/// # Safety
/// It is in global memory.
#[inline(always)]
pub unsafe fn load_three_vectors<T: Copy>(value: &T) -> T {
    const { assert!(size_of::<T>() == 48 && align_of::<T>() == 16) };
    let at = core::ptr::from_ref(value) as u64;
    // SAFETY: these are the bytes of `value`. Padding that comes through `asm!` is as good as any integer.
    unsafe { core::mem::transmute_copy(&[load_vector(at), load_vector(at + 16), load_vector(at + 32)]) }
}

/// # Safety
/// `address` is 16 aligned, writable bytes of global memory.
#[inline(always)]
pub unsafe fn store_vector(address: u64, [a, b, c, d]: [u32; 4]) {
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        asm!("st.global.v4.u32 [{}], {{{}, {}, {}, {}}};",
            in(reg64) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d)
    }
}

/// If `is_wanted`, reads a word, and otherwise gives 0. It has no branch.
///
/// # Safety
/// If it is wanted, the word is aligned, readable global memory.
#[inline(always)]
pub unsafe fn load_if(is_wanted: bool, address: u64) -> u64 {
    let mut value = 0;
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        asm!("{{ .reg .pred wanted; setp.ne.u32 wanted, {2}, 0; @wanted ld.global.u64 {0}, [{1}]; }}",
            inout(reg64) value, in(reg64) address, in(reg32) u32::from(is_wanted))
    };
    value
}

/// Asks for the line at this address of global memory to be brought into the L2 cache.
#[inline(always)]
pub fn prefetch(address: u64) {
    // SAFETY: a hint, which changes no memory.
    unsafe { asm!("prefetch.global.L2 [{}];", in(reg64) address) }
}

/// Reads two words past the L1 cache, so that a running kernel sees what the host has written since it began.
///
/// # Safety
/// `address` is 16 aligned, readable bytes of global memory.
#[inline(always)]
pub unsafe fn load_fresh_pair(address: u64) -> [u64; 2] {
    let (a, b);
    // SAFETY: the caller upholds this function's contract.
    unsafe { asm!("ld.relaxed.gpu.global.v2.u64 {{{}, {}}}, [{}];", out(reg64) a, out(reg64) b, in(reg64) address) };
    [a, b]
}

/// The same for one word of 32 bits.
///
/// # Safety
/// `address` is 4 aligned, readable bytes of global memory.
#[inline(always)]
pub unsafe fn load_fresh(address: u64) -> u32 {
    let word;
    // SAFETY: the caller upholds this function's contract.
    unsafe { asm!("ld.relaxed.gpu.global.u32 {}, [{}];", out(reg32) word, in(reg64) address) };
    word
}

/// The low word of `high:low >> bits`, for `bits` under 32.
#[inline(always)]
pub fn funnel_shift(low: u32, high: u32, bits: u32) -> u32 {
    let shifted;
    // SAFETY: arithmetic on registers.
    unsafe {
        asm!("shf.r.wrap.b32 {}, {}, {}, {};", out(reg32) shifted, in(reg32) low, in(reg32) high, in(reg32) bits,
            options(pure, nomem))
    };
    shifted
}

/// Returns false: a GPU thread cannot call a host function.
///
/// # Safety
/// Always safe here.
#[inline(always)]
pub unsafe fn call_idle_hook(_hook: &Option<IdleHook>, _argument: &*const (), _waited_ns: u64) -> bool {
    false
}

macro_rules! special {
    ($register:literal) => {{
        let value: u32;
        // SAFETY: reads a special register that is constant for the thread.
        unsafe { asm!(concat!("mov.u32 {}, %", $register, ";"), out(reg32) value, options(pure, nomem)) };
        value
    }};
}

/// The lanes of this warp below the caller's.
#[inline(always)]
pub fn lanes_below() -> u32 {
    special!("lanemask_lt")
}

/// Returns `value`, in a form that ptxas cannot prove uniform. If it can tell that all lanes would add to one word, it
/// wraps the atomic in warp instructions that combine them, and that delay the loads after it. And it fetches a kernel's
/// argument again just before each use, even after a fence.
#[inline(always)]
pub fn unshared(value: u64) -> u64 {
    // Bit 31 of `lanemask_lt` is always 0. This is a separate `asm!` from `lanes_below`, so that LLVM cannot deduce
    // that the leader's value is 0.
    let zero: u32;
    // SAFETY: reads a special register that is constant for the thread.
    unsafe { asm!("mov.u32 {0}, %lanemask_lt; shr.u32 {0}, {0}, 31;", out(reg32) zero, options(pure, nomem)) };
    value | u64::from(zero)
}

/// Returns `value` through an optimisation barrier. Otherwise LLVM hoists the work that several branches do on it ahead
/// of them all.
#[inline(always)]
pub fn not_before(mut value: u32) -> u32 {
    // SAFETY: touches a register only.
    unsafe { asm!("mov.b32 {0}, {0};", inout(reg32) value) };
    value
}

/// [`not_before`], for 64 bits.
#[inline(always)]
pub fn not_before_wide(mut value: u64) -> u64 {
    // SAFETY: touches a register only.
    unsafe { asm!("mov.b64 {0}, {0};", inout(reg64) value) };
    value
}

/// The caller's place in its block, and the block's size.
#[inline(always)]
pub fn block_position() -> (u32, u32) {
    let (width, height) = (special!("ntid.x"), special!("ntid.y"));
    let index = (special!("tid.z") * height + special!("tid.y")) * width + special!("tid.x");
    (index, width * height * special!("ntid.z"))
}

/// The caller's block, counted along x first.
#[inline(always)]
pub fn block_index() -> u32 {
    let (x, y, z): (u32, u32, u32) = (special!("ctaid.x"), special!("ctaid.y"), special!("ctaid.z"));
    x.wrapping_add(z.wrapping_mul(special!("nctaid.y")).wrapping_add(y).wrapping_mul(block_count()))
}

/// How many blocks the grid has along x.
#[inline(always)]
pub fn block_count() -> u32 {
    special!("nctaid.x")
}

/// The lanes that happen to run this instruction together. Each copy of it finds lanes of its own, and all of those
/// get the same answer, so copying makes the groups smaller and never makes them overlap.
#[inline(always)]
pub fn active_lanes() -> u32 {
    let lanes;
    // SAFETY: reads the warp's state.
    unsafe { asm!("activemask.b32 {};", out(reg32) lanes) };
    lanes
}

/// Those of `lanes` that pass true. All of `lanes` that have not exited must call, here and below.
#[inline(always)]
pub fn ballot(lanes: u32, vote: bool) -> u32 {
    let votes;
    // SAFETY: touches registers only.
    unsafe {
        asm!("{{ .reg .pred vote; setp.ne.u32 vote, {1}, 0; vote.sync.ballot.b32 {0}, vote, {2}; }}",
            out(reg32) votes, in(reg32) u32::from(vote), in(reg32) lanes)
    };
    votes
}

/// Those of `lanes` that pass the same `value`.
#[inline(always)]
pub fn matching_lanes(lanes: u32, value: u64) -> u32 {
    let matching;
    // SAFETY: touches registers only.
    unsafe { asm!("match.any.sync.b64 {}, {}, {};", out(reg32) matching, in(reg64) value, in(reg32) lanes) };
    matching
}

/// The `value` of the lowest of `lanes`.
#[inline(always)]
pub fn from_lowest_lane(lanes: u32, value: u32) -> u32 {
    let shared;
    // SAFETY: touches registers only.
    unsafe {
        asm!("shfl.sync.idx.b32 {}, {}, {}, 31, {};",
            out(reg32) shared, in(reg32) value, in(reg32) lanes.trailing_zeros(), in(reg32) lanes)
    };
    shared
}

/// Waits for `lanes`, and orders their memory accesses.
#[inline(always)]
pub fn sync_lanes(lanes: u32) {
    // SAFETY: touches registers only.
    unsafe { asm!("bar.warp.sync {};", in(reg32) lanes) }
}

impl BlockBarrier {
    /// Waits for its live threads, and orders their memory accesses. It takes less time than a count.
    #[inline(always)]
    pub fn sync(self) {
        // SAFETY: touches registers only.
        unsafe {
            asm!("{{ .reg .pred part; setp.ne.u32 part, {1}, 0; @part barrier.sync {0}, {1}; @!part barrier.sync 0; }}",
                in(reg32) self.id, in(reg32) self.threads)
        }
    }

    /// Waits for its live threads, orders their memory accesses, and counts those that pass true.
    #[inline(always)]
    pub fn count(self, vote: bool) -> u32 {
        let count;
        // The choice is inside the statement, so that one body in the header serves both. ptxas keeps only one form.
        // SAFETY: touches registers only.
        unsafe {
            asm!("{{ .reg .pred vote, part; setp.ne.u32 vote, {1}, 0; setp.ne.u32 part, {3}, 0;",
                "@part barrier.red.popc.u32 {0}, {2}, {3}, vote; @!part barrier.red.popc.u32 {0}, 0, vote; }}",
                out(reg32) count, in(reg32) u32::from(vote), in(reg32) self.id, in(reg32) self.threads)
        };
        count
    }
}

// A word for each warpgroup, for the whole module. Declared inside an `asm!`, they would be other words in each copy of
// that. The header generator knows this name, and passes the address of a C++ variable in its place.
global_asm!(".shared .align 8 .b8 peal_scratch[64];");

/// Eight bytes of shared memory, through which one thread broadcasts to its block or warpgroup.
#[derive(Clone, Copy, Debug)]
pub struct BlockScratch(u32);

impl BlockScratch {
    /// The scratch of this warpgroup of the caller's block. The whole block uses the first one's.
    #[inline(always)]
    pub fn here(warpgroup: u32) -> Self {
        let address: u32;
        // SAFETY: takes the address of a variable.
        unsafe { asm!("mov.u32 {}, peal_scratch;", out(reg32) address, options(pure, nomem)) };
        Self(address + 8 * warpgroup)
    }
}

macro_rules! share {
    ($name:ident, $int:ty, $reg:ident) => {
        impl BlockScratch {
            /// The `value` of the one live thread of the barrier that `leads`, and whether there is one.
            #[inline(always)]
            pub fn $name(self, barrier: BlockBarrier, leads: bool, mut value: $int) -> ($int, bool) {
                if leads {
                    // SAFETY: the address is this team's scratch, and the last barrier below ended its earlier use.
                    unsafe { asm!(concat!("st.shared.", stringify!($int), " [{}], {};"), in(reg32) self.0, in($reg) value) };
                }
                let has_leader = barrier.count(leads) != 0;
                // SAFETY: as above; the barrier has made the store visible.
                unsafe { asm!(concat!("ld.shared.", stringify!($int), " {}, [{}];"), out($reg) value, in(reg32) self.0) };
                barrier.sync();
                (value, has_leader)
            }
        }
    };
}

share!(share, u32, reg32);
share!(share_wide, u64, reg64);
