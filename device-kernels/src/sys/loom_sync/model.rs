//! What a model controls: the clock, one injected fault, and plain memory that loom watches.
//!
//! Loom runs all the threads of a model on the thread that called it, so these thread-locals are the model's own.

use core::cell::{Cell, RefCell};
use core::panic::Location;
use std::rc::{Rc, Weak};
use std::vec::Vec;

use loom::cell::UnsafeCell;

/// A way to break one operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// An atomic loses its ordering.
    Relax,
    /// A read-modify-write becomes a read and then a write.
    Split,
    /// A fence or a notification is left out, or a read-modify-write only reads.
    Omit,
}

/// A fault, and the line of the call that has it.
#[derive(Clone, Copy, Debug)]
pub struct Injection {
    pub fault: Fault,
    /// From the workspace's root.
    pub file: &'static str,
    pub line: u32,
}

std::thread_local! {
    static INJECTION: Cell<Option<Injection>> = const { Cell::new(None) };
    static PAUSES: Cell<u64> = const { Cell::new(0) };
    static EXPLORED_PAUSES: Cell<u64> = const { Cell::new(0) };
    static SYSTEM_FENCES: Cell<u32> = const { Cell::new(0) };
    static WATCHED: RefCell<Vec<Weak<Watched>>> = const { RefCell::new(Vec::new()) };
}

/// Starts one execution. Two threads that poll can take turns without end, so after `explored_pauses` the rest of the
/// execution follows one fair schedule.
pub fn begin(injection: Option<Injection>, explored_pauses: u64) {
    INJECTION.set(injection);
    PAUSES.set(0);
    SYSTEM_FENCES.set(0);
    EXPLORED_PAUSES.set(explored_pauses);
    WATCHED.take();
}

/// The fault of the calling line.
#[track_caller]
pub fn fault_here() -> Option<Fault> {
    let caller = Location::caller();
    INJECTION.get().filter(|at| at.line == caller.line() && caller.file().ends_with(at.file)).map(|at| at.fault)
}

/// The model's clock: a nanosecond passes with each pause of any thread.
pub(super) fn pauses() -> u64 {
    PAUSES.get()
}

pub(super) fn count_pause() {
    if PAUSES.replace(pauses() + 1) == EXPLORED_PAUSES.get() {
        loom::skip_branch();
    }
}

/// How many fences of this execution asked for the whole system. Loom itself knows no scopes.
pub fn system_fences() -> u32 {
    SYSTEM_FENCES.get()
}

pub(super) fn count_fence(system: bool) {
    SYSTEM_FENCES.set(system_fences() + u32::from(system));
}

/// Eight plain bytes. Loom sees the stores that device code makes to their address, and so finds races on them.
#[derive(Default)]
pub struct Watched {
    value: Cell<u64>,
    stores: UnsafeCell<u32>,
}

impl Watched {
    pub fn new() -> Rc<Self> {
        let watched = Rc::default();
        WATCHED.with_borrow_mut(|all| all.push(Rc::downgrade(&watched)));
        watched
    }

    pub fn address(&self) -> u64 {
        self.value.as_ptr() as u64
    }

    /// The value, and how many stores there have been.
    pub fn read(&self) -> (u64, u32) {
        // SAFETY: loom has found no write beside this.
        (self.value.get(), self.stores.with(|stores| unsafe { *stores }))
    }

    pub fn write(&self, value: u64) {
        note_store(self.address());
        self.value.set(value);
    }
}

pub(in crate::sys) fn note_store(address: u64) {
    let found = WATCHED.with_borrow(|all| all.iter().filter_map(Weak::upgrade).find(|one| one.address() == address));
    if let Some(watched) = found {
        // SAFETY: loom has found no access beside this.
        watched.stores.with_mut(|stores| unsafe { *stores += 1 });
    }
}
