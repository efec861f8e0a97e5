//! Atomics, fences and time under loom. Each operation knows its caller, so that a model can weaken one.
#![allow(missing_docs, clippy::missing_safety_doc, reason = "each item is described in the GPU's version")]

pub mod model;

use core::sync::atomic::{AtomicBool, Ordering};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{self, AtomicU32, AtomicU64};

use self::model::{Fault, fault_here};
use super::Order;

#[track_caller]
fn ordering(order: Order) -> Ordering {
    if fault_here() == Some(Fault::Relax) { Ordering::Relaxed } else { order.on_cpu() }
}

macro_rules! word {
    ($name:ident, $atomic:ty, $int:ty) => {
        word!($name, $atomic, $int, fetch_add = <$int>::wrapping_add, fetch_and = core::ops::BitAnd::bitand,
            fetch_or = core::ops::BitOr::bitor, fetch_xor = core::ops::BitXor::bitxor, fetch_max = Ord::max);
    };
    ($name:ident, $atomic:ty, $int:ty, $($update:ident = $combine:expr),*) => {
        #[derive(Default)]
        pub struct $name {
            atomic: $atomic,
            updated: AtomicBool,
        }

        impl $name {
            pub fn new(value: $int) -> Self {
                Self { atomic: <$atomic>::new(value), updated: AtomicBool::new(false) }
            }

            #[track_caller]
            pub fn load(&self, order: Order) -> $int {
                self.atomic.load(ordering(order))
            }

            #[track_caller]
            pub fn store(&self, value: $int, order: Order) {
                // Loom leaves a store unordered against another thread's read-modify-write, as no machine does: a
                // lock could then look held for ever after its release.
                if self.updated.load(Ordering::Relaxed) {
                    self.atomic.swap(value, ordering(order));
                } else {
                    self.atomic.store(value, ordering(order));
                }
            }

            #[track_caller]
            pub fn compare_swap(&self, expected: $int, new: $int, order: Order) -> $int {
                self.update(order, |old| (old == expected).then_some(new), |order| {
                    self.atomic.compare_exchange(expected, new, order, Ordering::Relaxed).unwrap_or_else(|old| old)
                })
            }

            $(
                #[track_caller]
                pub fn $update(&self, value: $int, order: Order) -> $int {
                    self.update(order, |old| Some($combine(old, value)), |order| self.atomic.$update(value, order))
                }
            )*

            /// Does it `atomically`, unless a fault takes it apart into a load and a store of what `change` gives.
            #[track_caller]
            fn update(
                &self,
                order: Order,
                change: impl FnOnce($int) -> Option<$int>,
                atomically: impl FnOnce(Ordering) -> $int,
            ) -> $int {
                self.updated.store(true, Ordering::Relaxed);
                let Some(fault @ (Fault::Split | Fault::Omit)) = fault_here() else {
                    return atomically(ordering(order));
                };
                let old = self.atomic.fetch_add(0, Ordering::AcqRel);
                if let Some(new) = change(old).filter(|_| fault == Fault::Split) {
                    self.atomic.swap(new, Ordering::AcqRel);
                }
                old
            }
        }
    };
}

word!(Word32, AtomicU32, u32);
word!(Word64, AtomicU64, u64);

impl Word64 {
    #[track_caller]
    pub fn store_mmio(&self, value: u64) {
        self.store(value, Order::SysRelaxed);
    }
}

#[derive(Default)]
pub struct Quad(UnsafeCell<[u32; 4]>);

// SAFETY: loom reports any race.
unsafe impl Sync for Quad {}

impl Quad {
    /// # Safety
    /// As on a CPU; loom reports a violation.
    pub unsafe fn read(&self) -> [u32; 4] {
        // SAFETY: loom has found no write beside this.
        self.0.with(|words| unsafe { words.read() })
    }

    /// # Safety
    /// As on a CPU; loom reports a violation.
    pub unsafe fn write(&self, value: [u32; 4]) {
        // SAFETY: loom has found no access beside this.
        self.0.with_mut(|words| unsafe { words.write(value) })
    }
}

#[track_caller]
pub fn fence(system: bool) {
    if fault_here().is_none() {
        model::count_fence(system);
        atomic::fence(Ordering::AcqRel);
    }
}

#[track_caller]
pub fn acquire_polled() {
    if fault_here().is_none() {
        atomic::fence(Ordering::Acquire);
    }
}

#[track_caller]
pub fn fence_seq_cst() {
    if fault_here().is_none() {
        atomic::fence(Ordering::SeqCst);
    }
}

pub fn now_ns() -> u64 {
    model::pauses()
}

pub fn pause(_waited_ns: u64) {
    model::count_pause();
    loom::thread::yield_now();
}
