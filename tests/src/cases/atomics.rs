//! Atomics are exact however many peers, teams and kinds of agent contend for a word.

use peal_test_kernels::Level;

use super::{LEVELS, always, mapped};
use crate::fixture::Fixture;
use crate::launch::{finish, teams};
use crate::program::{Program, series};
use crate::rank::{Import, Rank, Region};

cases! {
    every_ticket_is_drawn_once: always,
    every_swap_has_one_winner: always,
    no_add_is_lost: always,
    no_add_is_lost_between_mapped_and_queued_peers: mapped,
}

const TEAMS: u64 = 8;

/// Runs eight teams at each level at once, on two peers. Returns the word, and the `turns` words that each team kept.
fn contend(
    f: &Fixture,
    turns: u64,
    mixed: bool,
    write: impl Fn(&mut Program, Import, &Region, u64),
) -> (u64, Vec<u64>) {
    let target = f.rank();
    let word = target.zeros(8);
    let peers: [Rank; 2] = [f.rank(), f.rank()];
    let links = peers.each_ref().map(|peer| peer.connect(&target));
    let imports = [links[0].import(&word), if mixed { links[1].import_queued(&word) } else { links[1].import(&word) }];
    let kept = [0, 1, 0, 1].map(|peer| peers[peer].zeros(TEAMS * turns * 8));
    let launches = LEVELS.map(|level: Level| {
        let (peer, kept) = (level as usize % 2, &kept[level as usize]);
        peers[peer].start_teams(teams(level, TEAMS), |team, p| {
            p.halt_at(1);
            p.repeat(turns, |p| write(p, imports[peer], kept, team));
            p.flush(links[peer].handle).channel(team as u32 % 2);
        })
    });
    launches.iter().for_each(|launch| launch.await_mark(1));
    launches.iter().for_each(|launch| _ = launch.open(1));
    finish(launches);
    (word.word(0), kept.iter().flat_map(|kept| kept.words(0, TEAMS * turns)).collect())
}

fn every_ticket_is_drawn_once(f: &Fixture) {
    let turns = f.round_trips(100);
    let (word, mut tickets) = contend(f, turns, false, |p, word, kept, team| {
        p.fetch_add(word.at(0), 1).channel(team as u32 % 2).keep_in(kept.at(team * turns * 8).by(8));
    });
    assert_eq!(word, 4 * TEAMS * turns);
    tickets.sort_unstable();
    assert_eq!((0..).zip(tickets).find(|(nth, ticket)| nth != ticket), None, "the first (place, ticket) that differ");
}

/// After a team has tried to take the word from n to n + 1, it is past n, whoever won.
fn every_swap_has_one_winner(f: &Fixture) {
    let turns = f.round_trips(100);
    let (word, found) = contend(f, turns, false, |p, word, kept, team| {
        let swap = p.compare_swap(word.at(0), series(0, 1), series(1, 1));
        swap.channel(team as u32 % 2).keep_in(kept.at(team * turns * 8).by(8));
    });
    assert_eq!(word, turns);
    for turn in 0..turns {
        let seen: Vec<_> = found.iter().copied().skip(turn as usize).step_by(turns as usize).collect();
        assert_eq!(seen.iter().filter(|&&old| old <= turn).collect::<Vec<_>>(), [&turn], "turn {turn} found {seen:?}");
    }
}

fn add(f: &Fixture, mixed: bool) {
    // It carries out of the low half.
    const AMOUNT: u64 = 0x1_8000_0001;
    let turns = if f.is_time_sliced() { 50 } else { f.long_run(500) };
    let (word, _) = contend(f, turns, mixed, |p, word, _, team| {
        p.signal_add(word.at(0), AMOUNT).channel(team as u32 % 2);
    });
    assert_eq!(word, 4 * TEAMS * turns * AMOUNT);
}

fn no_add_is_lost(f: &Fixture) {
    add(f, false);
}

fn no_add_is_lost_between_mapped_and_queued_peers(f: &Fixture) {
    add(f, true);
}
