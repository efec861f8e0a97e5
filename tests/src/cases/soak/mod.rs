//! Seeded rounds of random operations, registrations and faults, checked against a model.

mod model;
mod route;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use model::{BYTES, CHANNELS, Dice, LANES, Promise};
use peal::{Path, Status};
use peal_test_kernels::Level;
use route::Route;

use super::{LEVELS, apart, full_speed};
use crate::fixture::{Device, Fixture};
use crate::launch::{Launch, finish, teams};
use crate::protocol::{Command, Fault};
use crate::rank::Rank;

cases! {
    random_operations_match_the_model_and_leak_nothing: full_speed,
}

/// From which rank to which. The last rank only receives, and is the one that gets killed.
const ROUTES: [(usize, usize); 3] = [(0, 1), (1, 0), (0, 2)];
/// Small, so that queues, staging and the inbox fill and wrap.
const SETTINGS: &[(&str, &str)] =
    &[("peers", "5"), ("channels", "3"), ("queue_depth", "32"), ("staging", "512 KiB"), ("inbox", "256 KiB")];
/// A context keeps a former peer's lists until it needs the slot again.
const HEAP_SLACK: u64 = 4 << 20;

/// What befalls one route in a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mishap {
    Delay,
    Stall,
    /// These fail a channel, or all.
    RegionGone,
    Refusal,
    Cut,
    Kill,
}

impl Mishap {
    fn all_for(f: &Fixture) -> Vec<Self> {
        let mut all = vec![Self::RegionGone];
        all.extend((f.setup.queued != Path::Mlx5).then_some(Self::Stall));
        all.extend((apart(f.device, f.setup) && !f.setup.is_emulated()).then_some(Self::Kill));
        if f.setup.has_messages() {
            all.extend([Self::Delay, Self::Refusal, Self::Cut]);
        }
        all
    }

    fn is_fatal(self) -> bool {
        !matches!(self, Self::Delay | Self::Stall)
    }
}

struct Soak<'a> {
    f: &'a Fixture,
    dice: Dice,
    ranks: [Rank<'a>; 3],
    routes: Vec<Route<'a>>,
    rounds: u64,
    operations: u64,
    mishaps: u64,
}

impl<'a> Soak<'a> {
    /// Starts a route's lanes. If `may_fail`, any operation may give the status of a failed channel.
    fn send(&mut self, route: usize, level: Level, may_fail: bool) -> (Launch<'a>, Vec<Vec<Promise>>) {
        let (dice, route, mut promises) = (&mut self.dice, &mut self.routes[route], Vec::new());
        let (places, most) = (route.places(), if self.f.setup.is_emulated() { 20 } else { 200 });
        let launch = route.sender.start_teams(teams(level, LANES), |lane, p| {
            let (first, channel, most) = (p.lines.len(), dice.below(CHANNELS) as u32, 1 + dice.below(most));
            promises.push(route.model.improvise(dice, p, &places, (lane, channel), most));
            self.operations += (p.lines.len() - first) as u64;
            if lane == LANES - 1 {
                route.lists.write_list(&std::mem::take(&mut route.model.lists));
            }
            if may_fail {
                for line in &mut p.lines[first..] {
                    line.or(Status::RemoteAccess).or(self.f.buried_refusal()).or(Status::PeerLost);
                }
            }
        });
        (launch, promises)
    }

    fn round(&mut self, mishap: Option<Mishap>) {
        let victim = if mishap == Some(Mishap::Kill) { 2 } else { self.dice.below(3) as usize };
        let (levels, is_fatal) = (ROUTES.map(|_| self.dice.pick(&LEVELS)), mishap.is_some_and(Mishap::is_fatal));
        let route = &self.routes[victim];
        let before = is_fatal.then(|| route.model.clone());
        match mishap {
            Some(Mishap::Delay) => route.link.inject(Fault::Delay(Duration::from_micros(self.dice.below(300)))),
            Some(Mishap::RegionGone) => route.doom(levels[victim], self.dice.below(CHANNELS) as u32),
            Some(Mishap::Refusal) => route.link.inject(Fault::FailRequest(1 + self.dice.below(200))),
            _ => {}
        }

        let (mut launches, mut uncertain) = (Vec::new(), Vec::new());
        for nth in (1..=3).map(|later| (victim + later) % 3) {
            let (sending, promises) = self.send(nth, levels[nth], is_fatal && nth == victim);
            launches.push(sending);
            if is_fatal && nth == victim {
                uncertain = promises;
                continue;
            }
            let Route { target, data, words, .. } = &self.routes[nth];
            let watchers = teams(self.dice.pick(&[Level::Warp, Level::Block, Level::Host]), LANES);
            launches.push(target.start_teams(watchers, |lane, p| {
                model::watch(p, &promises[lane as usize], data.at(0), words.at(lane * 8));
            }));
        }
        if !is_fatal {
            let (Route { sender, target, link, words, .. }, round) = (&self.routes[victim], self.rounds + 1);
            launches.push(sender.start(Level::Host, |p| _ = p.notify(link.handle, round)));
            launches.push(target.start(Level::Host, |p| _ = p.take_notification(words.at(0)).returns(round)));
        }
        let route = &self.routes[victim];
        match mishap {
            Some(Mishap::Stall) => {
                route.link.set_stalled(true);
                std::thread::sleep(Duration::from_micros(self.dice.below(5000)));
                route.link.set_stalled(false);
            }
            Some(Mishap::Cut) => route.link.inject(Fault::Cut),
            Some(Mishap::Kill) => route.target.site.kill(),
            _ => {}
        }
        finish(launches);

        self.routes
            .iter()
            .enumerate()
            .filter(|&(nth, _)| !is_fatal || nth != victim)
            .for_each(|(_, route)| route.assert_is_as_modelled());
        match (mishap, before) {
            (Some(Mishap::Delay), _) => route.link.inject(Fault::Delay(Duration::ZERO)),
            (Some(Mishap::Kill), _) => self.ranks[2] = self.f.rank_with(SETTINGS),
            // The words first, since data may still be arriving.
            (_, Some(before)) => {
                route.model.assert_allows(
                    &before,
                    &uncertain,
                    &route.words.words(0, LANES),
                    &route.data.read(0, BYTES),
                );
            }
            _ => {}
        }
        if is_fatal || self.dice.one_in(20) {
            self.routes[victim].close();
            self.routes[victim] = self.open(victim);
        } else if self.dice.one_in(8) {
            self.routes[victim].register_anew(&mut self.dice);
        }
    }

    fn open(&mut self, route: usize) -> Route<'a> {
        Route::new(&mut self.dice, &self.ranks[ROUTES[route].0], &self.ranks[ROUTES[route].1])
    }

    /// Opens the routes, has every kind of mishap, goes on until so many operations are made, and closes the routes.
    fn run_until(&mut self, operations: u64) {
        self.routes = (0..ROUTES.len()).map(|route| self.open(route)).collect();
        let kinds = Mishap::all_for(self.f);
        let mut due = kinds.clone();
        while self.operations < operations || !due.is_empty() {
            let befalls = !due.is_empty() || self.dice.one_in(4);
            let mut mishap = befalls.then(|| due.pop().unwrap_or_else(|| self.dice.pick(&kinds)));
            // A new process takes as long as many rounds.
            mishap.take_if(|mishap| *mishap == Mishap::Kill && self.rounds > 100 && !self.dice.one_in(10));
            self.f.allow(self.f.patience() * 3);
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.round(mishap))) {
                eprintln!("the soak on {} failed in round {}, with {mishap:?}", self.f.setup.name, self.rounds);
                resume_unwind(panic);
            }
            self.rounds += 1;
            self.mishaps += u64::from(mishap.is_some());
        }
        self.routes.drain(..).for_each(|route| route.close());
    }

    /// The open files, shared mappings and heap bytes of the first rank's process and the second's.
    fn held(&self) -> [(usize, usize, u64); 2] {
        [&self.ranks[0], &self.ranks[1]].map(|rank| {
            let (files, mappings) = rank.site.call(Command::CountHeld);
            (files, mappings, rank.site.call(Command::CountHeap))
        })
    }
}

fn random_operations_match_the_model_and_leak_nothing(f: &Fixture) {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let brief = f.long_run(if f.device == Device::Gpu { 15_000 } else { 20_000 });
    let (seed, operations) = (number("PEAL_TEST_SEED").unwrap_or(1), number("PEAL_TEST_SOAK").unwrap_or(brief));
    let ranks = [(); 3].map(|()| f.rank_with(SETTINGS));
    let mut soak = Soak { f, dice: Dice(seed), ranks, routes: Vec::new(), rounds: 0, operations: 0, mishaps: 0 };
    // A peer slot gets its rings on `mlx5` when it is first used, and keeps them.
    for rank in &soak.ranks[..2] {
        (0..5).for_each(|_| rank.connect(rank).disconnect());
    }
    soak.run_until(operations / 10);
    let before = soak.held();
    assert!(before[0].2 > 0, "nothing counts the heap in this program");
    soak.run_until(operations);

    let mut after = before;
    let flat = catch_unwind(AssertUnwindSafe(|| {
        soak.ranks[0].eventually("files, mappings and the heap were back where they had been", || {
            after = soak.held();
            after
                .iter()
                .zip(&before)
                .all(|(now, then)| now.0 <= then.0 && now.1 <= then.1 && now.2 <= then.2 + HEAP_SLACK)
        })
    }));
    let Soak { rounds, operations, mishaps, .. } = soak;
    if flat.is_err() || number("PEAL_TEST_SOAK").is_some() {
        eprintln!(
            "{}: {operations} operations in {rounds} rounds with {mishaps} faults, seed {seed}; \
             (files, mappings, heap) from {before:?} to {after:?}",
            f.setup.name
        );
    }
    flat.unwrap_or_else(|panic| resume_unwind(panic));
}
