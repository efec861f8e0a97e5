//! An owner ends a region while a peer imports it, lets go of it, or dies.
#![cfg(loom)]

use std::cell::Cell;
use std::rc::Rc;

use loom::sync::mpsc::channel;
use loom_tests::{models, together};
use peal::Status;
use peal::internals::revocation::{Holds, Reach};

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
        holds.insert(REGION);
        if is_held {
            holds.grant(PEER, REGION, false, Reach::Ipc).unwrap();
        }
        Rc::new(Self { holds, is_mapped: Cell::new(is_held), finished: Cell::new(0) })
    }

    fn finish_if(&self, is_due: bool) {
        assert!(!is_due || !self.is_mapped.get(), "freed under a mapping");
        self.finished.set(self.finished.get() + u32::from(is_due));
    }

    fn release(&self) {
        self.is_mapped.set(false);
        self.finish_if(self.holds.release(PEER, REGION));
    }

    fn die(&self) {
        self.is_mapped.set(false);
        self.finish_if(self.holds.forget_session(PEER) == [REGION]);
    }
}

/// Runs `end` on the caller's thread, and beside it `first` and then an answer to each revocation, as the control
/// thread would.
fn beside_a_peer(owner: &Rc<Owner>, first: fn(&Owner), end: impl FnOnce(&dyn Fn(u32))) {
    let ((ask, asked), peer) = (channel(), owner.clone());
    let answering = loom::thread::spawn(move || {
        first(&peer);
        while asked.recv().unwrap() {
            peer.finish_if(peer.holds.acknowledge(PEER, REGION));
        }
    });
    end(&|_| ask.send(true).unwrap());
    ask.send(false).unwrap();
    answering.join().unwrap();
}

fn an_import_is_refused_or_keeps_the_region_busy() {
    let owner = Owner::new(false);
    let import = |owner: &Owner| owner.is_mapped.set(owner.holds.grant(PEER, REGION, false, Reach::Ipc).is_ok());
    let mut outcome = Ok(());
    beside_a_peer(&owner, import, |ask| outcome = owner.holds.revoke(REGION, ask).map_err(|error| error.status()));
    assert_eq!(outcome, if owner.is_mapped.get() { Err(Status::Busy) } else { Ok(()) });
}

fn a_release_that_is_on_its_way_is_heard_before_the_answer() {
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
    together(&owner, &[|owner| owner.finish_if(owner.holds.abandon(REGION)), Owner::release, Owner::die]);
    assert_eq!(owner.finished.get(), 1);
}

models! {
    an_import_is_refused_or_keeps_the_region_busy(4, 0) {
        needs_the_answers_notification: Omit(REVOCATION, "hear", "notify_all") => "deadlock",
    }
    a_release_that_is_on_its_way_is_heard_before_the_answer(4, 0) {
        needs_the_answers_notification: Omit(REVOCATION, "hear", "notify_all") => "deadlock",
    }
    a_wait_for_a_mapping_ends_with_its_peer(4, 0) {
        needs_the_ends_notification: Omit(REVOCATION, "forget_session", "notify_all") => "deadlock",
    }
    an_abandoned_region_is_finished_once(4, 0) {
        needs_the_answers_notification: Omit(REVOCATION, "hear", "notify_all") => "deadlock",
    }
}
