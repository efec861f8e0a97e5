//! An owner ends a region while a peer imports it, lets go of it, or dies.
#![cfg(loom)]

use std::cell::Cell;
use std::rc::Rc;

use loom::sync::Mutex;
use loom::sync::mpsc::channel;
use loom_tests::{models, together};
use peal::Status;
use peal::internals::revocation::{Holds, ImporterAction, ImporterState, Reach};

const REVOCATION: &str = "core/src/memory/holds.rs";
const REGION: u32 = 7;
const PEER: u32 = 0;

struct Owner {
    holds: Holds,
    /// Whether the peer could be writing the memory.
    is_mapped: Cell<bool>,
    finished: Cell<u32>,
}

impl Owner {
    fn new(is_held: bool) -> Rc<Self> {
        let holds = Holds::default();
        holds.update(|state| state.insert(REGION));
        if is_held {
            holds.update(|state| state.grant(PEER, REGION, false, Reach::Ipc)).unwrap();
        }
        Rc::new(Self { holds, is_mapped: Cell::new(is_held), finished: Cell::new(0) })
    }

    fn finish_if(&self, is_due: bool) {
        assert!(!is_due || !self.is_mapped.get(), "freed under a mapping");
        self.finished.set(self.finished.get() + u32::from(is_due));
    }

    fn release(&self) {
        self.is_mapped.set(false);
        self.finish_if(self.holds.update(|state| state.release(PEER, REGION)));
    }

    fn die(&self) {
        self.is_mapped.set(false);
        self.finish_if(self.holds.update(|state| state.forget_session(PEER)) == [REGION]);
    }
}

/// Runs `end` on the caller's thread, and beside it `first` and then an answer to each revocation, as the control
/// thread would.
fn beside_a_peer(owner: &Rc<Owner>, first: fn(&Owner), end: impl FnOnce(&dyn Fn(u32))) {
    let ((ask, asked), peer) = (channel(), owner.clone());
    let answering = loom::thread::spawn(move || {
        first(&peer);
        while asked.recv().unwrap() {
            peer.finish_if(peer.holds.update(|state| state.acknowledge(PEER, REGION)));
        }
    });
    end(&|_| ask.send(true).unwrap());
    ask.send(false).unwrap();
    answering.join().unwrap();
}

fn an_import_is_refused_or_keeps_the_region_busy() {
    let owner = Owner::new(false);
    let import = |owner: &Owner| {
        owner.is_mapped.set(owner.holds.update(|state| state.grant(PEER, REGION, false, Reach::Ipc)).is_ok())
    };
    let mut outcome = Ok(());
    beside_a_peer(&owner, import, |ask| outcome = owner.holds.revoke(REGION, ask).map_err(|error| error.status()));
    assert_eq!(outcome, if owner.is_mapped.get() { Err(Status::Busy) } else { Ok(()) });
}

fn a_release_that_is_on_its_way_arrives_before_the_answer() {
    let owner = Owner::new(true);
    beside_a_peer(&owner, Owner::release, |ask| {
        owner.holds.revoke(REGION, ask).unwrap();
        owner.finish_if(true);
    });
}

fn a_wait_for_a_mapping_ends_with_its_peer() {
    let destroy = |owner: &Owner| {
        _ = owner.holds.revoke(REGION, drop);
        owner.holds.check_unmapped(REGION, true).unwrap();
        owner.finish_if(true);
    };
    together(&Owner::new(true), &[destroy, Owner::die]);
}

fn an_abandoned_region_is_finished_once() {
    let owner = Owner::new(true);
    beside_a_peer(&owner, |_| {}, |ask| drop(owner.holds.revoke(REGION, ask).unwrap_err()));
    together(
        &owner,
        &[|owner| owner.finish_if(owner.holds.update(|state| state.abandon(REGION))), Owner::release, Owner::die],
    );
    assert_eq!(owner.finished.get(), 1);
}

/// Both state machines, with the importer's behind the lock that its session keeps it under.
struct BothEnds {
    owner: Rc<Owner>,
    importer: Mutex<ImporterState<(), u32>>,
    is_handle_live: Cell<bool>,
}

impl BothEnds {
    fn at_importer(&self, change: impl FnOnce(&mut ImporterState<(), u32>)) {
        let mut state = self.importer.lock().unwrap();
        change(&mut state);
        while let Some(action) = state.poll_action() {
            match action {
                ImporterAction::Retire(_) => self.is_handle_live.set(false),
                ImporterAction::Evict(()) => self.owner.is_mapped.set(false),
                ImporterAction::Acknowledge(region) => {
                    self.owner.finish_if(self.owner.holds.update(|state| state.acknowledge(PEER, region)));
                }
            }
        }
    }

    fn import_and_release(&self) {
        self.at_importer(|state| state.begin(REGION));
        let is_granted = self.owner.holds.update(|state| state.grant(PEER, REGION, false, Reach::Ipc)).is_ok();
        if is_granted {
            self.at_importer(|state| state.granted(REGION, ()));
            self.owner.is_mapped.set(true);
            self.at_importer(|state| self.is_handle_live.set(state.admit(REGION, 1).is_ok()));
            self.at_importer(|state| state.retire(REGION, 1));
        }
        self.at_importer(|state| if is_granted { state.end(REGION) } else { state.refused(REGION) });
        self.owner.finish_if(is_granted && self.owner.holds.update(|state| state.release(PEER, REGION)));
    }

    fn end_region(&self) {
        let outcome = self.owner.holds.revoke(REGION, |_| self.at_importer(|state| state.revoked(REGION)));
        assert!(!self.is_handle_live.get(), "a handle outlived the answer to its revocation");
        self.owner.finish_if(outcome.is_ok() || self.owner.holds.update(|state| state.abandon(REGION)));
    }
}

fn a_revocation_at_any_step_of_an_import_closes_its_cached_mapping_before_the_region_is_freed() {
    let (importer, is_handle_live) = (Mutex::default(), Cell::new(false));
    let ends = Rc::new(BothEnds { owner: Owner::new(false), importer, is_handle_live });
    together(&ends, &[BothEnds::import_and_release, BothEnds::end_region]);
    assert_eq!(ends.owner.finished.get(), 1);
}

models! {
    a_revocation_at_any_step_of_an_import_closes_its_cached_mapping_before_the_region_is_freed(4, 0) {}
    an_import_is_refused_or_keeps_the_region_busy(4, 0) {
        needs_the_answers_notification: Omit(REVOCATION, "update", "notify_all") => "deadlock",
    }
    a_release_that_is_on_its_way_arrives_before_the_answer(4, 0) {
        needs_the_answers_notification: Omit(REVOCATION, "update", "notify_all") => "deadlock",
    }
    a_wait_for_a_mapping_ends_with_its_peer(4, 0) {
        needs_the_ends_notification: Omit(REVOCATION, "update", "notify_all") => "deadlock",
    }
    an_abandoned_region_is_finished_once(4, 0) {
        needs_the_answers_notification: Omit(REVOCATION, "update", "notify_all") => "deadlock",
    }
}
