//! An owner and its importers, joined by queues of messages, in virtual time.

use std::collections::VecDeque;
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::Status;

const REGION: u32 = 7;
const MILLISECOND: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug)]
enum Message {
    Import,
    Release,
    Acknowledge,
    Close,
    Granted,
    Refused,
    Revoke,
}

/// An importer, with what it really holds.
struct Peer {
    state: ImporterState<(), u32>,
    reach: Reach,
    /// One way.
    latency: Duration,
    /// Each with the time at which it arrives.
    to_owner: VecDeque<(Duration, Message)>,
    from_owner: VecDeque<(Duration, Message)>,
    imports: Vec<u32>,
    live_handles: Vec<u32>,
    next_import: u32,
    has_mapping: bool,
    is_dead: bool,
}

impl Peer {
    fn send(&mut self, now: Duration, message: Message) {
        self.to_owner.push_back((now + self.latency, message));
    }

    fn act(&mut self, now: Duration) {
        while let Some(action) = self.state.poll_action() {
            match action {
                ImporterAction::Retire(import) => self.live_handles.retain(|&live| live != import),
                ImporterAction::Evict(()) => {
                    assert_eq!(self.imports, [0; 0], "a mapping was closed under an import");
                    self.has_mapping = false;
                }
                ImporterAction::Acknowledge(_) => {
                    assert_eq!(self.live_handles, [0; 0], "a revocation was acknowledged with a live handle");
                    self.send(now, Message::Acknowledge);
                }
            }
        }
    }

    fn end_import(&mut self, now: Duration) {
        self.state.end(REGION);
        self.act(now);
        self.send(now, Message::Release);
    }

    fn receive(&mut self, now: Duration, message: Message) {
        match message {
            Message::Granted => {
                self.state.granted(REGION, ());
                (self.has_mapping, self.next_import) = (true, self.next_import + 1);
                if self.state.admit(REGION, self.next_import).is_err() {
                    return self.end_import(now);
                }
                self.imports.push(self.next_import);
                self.live_handles.push(self.next_import);
            }
            Message::Refused => self.state.refused(REGION),
            _ => self.state.revoked(REGION),
        }
        self.act(now);
    }
}

#[derive(Default)]
struct World {
    now: Duration,
    owner: OwnerState,
    peers: Vec<Peer>,
    frees: u32,
}

impl World {
    fn new(peers: &[(Reach, Duration)]) -> Self {
        let peer = |&(reach, latency)| Peer {
            state: ImporterState::default(),
            reach,
            latency,
            to_owner: VecDeque::new(),
            from_owner: VecDeque::new(),
            imports: Vec::new(),
            live_handles: Vec::new(),
            next_import: 0,
            has_mapping: false,
            is_dead: false,
        };
        let mut world = Self { peers: peers.iter().map(peer).collect(), ..Self::default() };
        world.owner.insert(REGION);
        world
    }

    fn import(&mut self, peer: usize) {
        self.peers[peer].state.begin(REGION);
        self.peers[peer].send(self.now, Message::Import);
    }

    fn release(&mut self, peer: usize) {
        let peer = &mut self.peers[peer];
        if let Some(import) = peer.imports.pop() {
            peer.state.retire(REGION, import);
            peer.end_import(self.now);
        }
    }

    fn kill(&mut self, peer: usize) {
        let peer = &mut self.peers[peer];
        peer.send(self.now, Message::Close);
        (peer.is_dead, peer.has_mapping, peer.imports) = (true, false, Vec::new());
    }

    fn free_if(&mut self, is_due: bool) {
        if is_due {
            let is_harmed = |peer: &Peer| !peer.imports.is_empty() || peer.has_mapping && peer.reach == Reach::Ipc;
            assert!(!self.peers.iter().any(is_harmed), "freed under an importer");
            self.owner.remove(REGION);
            self.frees += 1;
        }
    }

    fn reply(&mut self, peer: usize, message: Message) {
        let peer = &mut self.peers[peer];
        peer.from_owner.push_back((self.now + peer.latency, message));
    }

    /// Lets a millisecond pass, and delivers what is due.
    fn tick(&mut self) {
        self.now += MILLISECOND;
        for nth in 0..self.peers.len() {
            let (session, now) = (nth as u32, self.now);
            while let Some((_, message)) = self.peers[nth].to_owner.pop_front_if(|(due, _)| *due <= now) {
                let is_due = match message {
                    Message::Import => {
                        let granted = self.owner.grant(session, REGION, false, self.peers[nth].reach);
                        self.reply(nth, if granted.is_ok() { Message::Granted } else { Message::Refused });
                        false
                    }
                    Message::Release => self.owner.release(session, REGION),
                    Message::Acknowledge => self.owner.acknowledge(session, REGION),
                    _ => self.owner.forget_session(session) == [REGION],
                };
                self.free_if(is_due);
            }
            let peer = &mut self.peers[nth];
            while let Some((_, message)) = peer.from_owner.pop_front_if(|(due, _)| *due <= now && !peer.is_dead) {
                peer.receive(now, message);
            }
        }
    }

    fn pass(&mut self, time: Duration) {
        (0..time.as_millis()).for_each(|_| self.tick());
    }

    /// Revokes the region as a deregistration does. Gives how long that waited, and its outcome.
    fn revoke(&mut self) -> (Duration, Result<(), Status>) {
        let started = self.now;
        self.owner.revoke(REGION).into_iter().for_each(|session| self.reply(session as usize, Message::Revoke));
        while self.owner.poll_timeout(REGION, Awaited::Answers, self.now - started).is_some() {
            self.tick();
        }
        (self.now - started, self.owner.check_released(REGION).map_err(|error| error.status()))
    }
}

/// A world with one importer that has had the region, and has released it if `releases`.
fn after_an_import(reach: Reach, latency: Duration, releases: bool) -> World {
    let mut world = World::new(&[(reach, latency)]);
    world.import(0);
    world.pass(2 * latency);
    if releases {
        world.release(0);
        world.pass(latency);
    }
    world
}

#[test]
fn a_revocation_waits_a_round_trip_for_a_mapping_and_not_at_all_for_a_released_queue() {
    let latency = 5 * MILLISECOND;
    for (reach, waits) in [(Reach::Ipc, 2 * latency), (Reach::Mapping, 2 * latency), (Reach::Queued, Duration::ZERO)] {
        let mut world = after_an_import(reach, latency, true);
        assert_eq!(world.revoke(), (waits, Ok(())));
        assert_eq!(world.peers[0].has_mapping, waits.is_zero());
    }
}

#[test]
fn a_held_region_is_busy_with_stale_handles_until_its_release_arrives() {
    let mut world = after_an_import(Reach::Ipc, MILLISECOND, false);
    assert_eq!(world.revoke(), (2 * MILLISECOND, Err(Status::Busy)));
    assert!(world.peers[0].live_handles.is_empty() && world.peers[0].has_mapping);
    // The release is still on its way when the second call begins.
    world.release(0);
    assert_eq!((world.revoke().1, world.peers[0].has_mapping), (Ok(()), false));
}

#[test]
fn a_silent_importer_costs_one_timeout_by_its_reach_until_it_answers() {
    for (reach, timeout, outcome) in
        [(Reach::Ipc, LONG_TIMEOUT, Err(Status::Busy)), (Reach::Mapping, SHORT_TIMEOUT, Ok(()))]
    {
        let mut world = after_an_import(reach, MILLISECOND, true);
        world.peers[0].latency = 2 * LONG_TIMEOUT;
        assert_eq!([world.revoke(), world.revoke()], [(timeout, outcome), (Duration::ZERO, outcome)]);
        world.pass(4 * LONG_TIMEOUT);
        assert_eq!((world.revoke(), world.peers[0].has_mapping), ((Duration::ZERO, Ok(())), false));
    }
}

#[test]
fn a_revocation_that_overtakes_its_grant_admits_no_import() {
    let mut importer = ImporterState::<&str, u32>::default();
    importer.begin(REGION);
    importer.revoked(REGION);
    importer.granted(REGION, "key");
    assert_eq!(importer.admit(REGION, 1).map_err(|error| error.status()), Err(Status::Revoked));
    importer.end(REGION);
    let actions: Vec<_> = std::iter::from_fn(|| importer.poll_action()).collect();
    assert_eq!(actions, [ImporterAction::Acknowledge(REGION), ImporterAction::Evict("key")]);
}

#[test]
fn a_cached_mapping_is_closed_before_the_answer_although_another_import_is_asking() {
    let mut world = after_an_import(Reach::Ipc, 5 * MILLISECOND, true);
    world.import(0);
    assert_eq!((world.revoke().1, world.peers[0].has_mapping), (Ok(()), false));
}

proptest! {
    #[test]
    fn whatever_the_order_an_ended_region_is_freed_once_and_never_under_an_importer(
        peers in vec((select(&[Reach::Queued, Reach::Mapping, Reach::Ipc][..]), 1..20_u32), 1..4),
        steps in vec((0..12_u8, 0..3_usize, 0..8_u32), 0..60),
        ends_at in 0..60_usize,
    ) {
        let peers: Vec<_> = peers.into_iter().map(|(reach, millis)| (reach, millis * MILLISECOND)).collect();
        let mut world = World::new(&peers);
        let end = |world: &mut World| {
            let is_due = world.revoke().1.is_ok() || world.owner.abandon(REGION);
            world.free_if(is_due);
        };
        for (nth, &(step, peer, millis)) in steps.iter().enumerate() {
            let peer = peer % peers.len();
            match step {
                _ if nth == ends_at => end(&mut world),
                _ if world.peers[peer].is_dead => {}
                0..5 => world.import(peer),
                5..11 => world.release(peer),
                _ => world.kill(peer),
            }
            world.pass(millis * MILLISECOND);
        }
        if ends_at >= steps.len() {
            end(&mut world);
        }
        world.pass(50 * MILLISECOND);
        for peer in 0..peers.len() {
            (0..steps.len()).for_each(|_| world.release(peer));
        }
        world.pass(50 * MILLISECOND);
        prop_assert_eq!(world.frees, 1);
        prop_assert!(world.peers.iter().all(|peer| !peer.has_mapping));
    }
}
