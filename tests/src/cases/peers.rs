//! Peers come, go and die while traffic runs, and strangers call.

use std::io::Write;
use std::net::TcpStream;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::{Duration, Instant};

use peal::{Path, Status};
use peal_test_kernels::Level;

use super::{DATA, Pair, ROOMY, apart, full_speed, queued};
use crate::fixture::{Device, Fixture, Placement};
use crate::launch::{Launch, finish};
use crate::program::{Program, series};
use crate::protocol::Obstacle;
use crate::rank::{Member, Rank, form_group};

cases! {
    visitors_come_and_go_beside_a_running_kernel: full_speed,
    a_killed_rank_is_noticed_and_replaced: apart,
    a_barrier_notices_a_killed_rank_during_a_free: |device, setup| device == Device::Gpu && setup.name == "processes_tcp",
    a_cut_cable_is_noticed_in_the_set_time: |_, setup| setup.placement == Placement::Namespaces,
    strangers_at_the_listener_keep_no_peer_out:
        |device, setup| queued(device, setup) && setup.placement != Placement::Namespaces,
}

/// Two ranks that write to each other, ten bytes a round.
struct Exchange<'a>([Pair<'a>; 2]);

impl<'a> Exchange<'a> {
    #[track_caller]
    fn new(one: &Rank<'a>, another: &Rank<'a>, rounds: u64) -> Self {
        Self([Pair::between(one, another, rounds * 10), Pair::between(another, one, rounds * 10)])
    }

    /// One side's part in so many rounds from the `first`.
    fn write(&self, p: &mut Program, side: usize, first: u64, rounds: u64) {
        let (out, back, start) = (&self.0[side], &self.0[1 - side], first * 10);
        p.repeat(rounds, |p| {
            p.put_signal(out.to_data.at(start).by(10), out.source.at(start).by(10), 10, out.to_signals.at(0));
            p.wait(back.signals.at(0), series(first + 1, 1));
            p.verify(back.data.at(start).by(10), 10, DATA, series(start, 10));
        });
    }

    #[track_caller]
    fn run(one: &Rank<'a>, another: &Rank<'a>, rounds: u64) {
        let exchange = Self::new(one, another, rounds);
        finish([0, 1].map(|side| exchange.0[side].sender.start(Level::Warp, |p| exchange.write(p, side, 0, rounds))));
    }
}

/// One pair of kernels runs throughout, and a stretch of its exchange begins as each visit does.
fn visitors_come_and_go_beside_a_running_kernel(f: &Fixture) {
    let (visits, rounds) = (if f.setup.is_emulated() { 2 } else { 4 }, f.round_trips(100));
    let [host, partner, visitor] = [&[ROOMY][..], &[], &[ROOMY]].map(|settings| f.rank_with(settings));
    let exchange = Exchange::new(&host, &partner, visits * rounds);
    let counters = [&host, &visitor].map(|rank| rank.zeros(8));
    let keys = counters.each_ref().map(|counter| counter.key());
    let running = [0, 1].map(|side| {
        exchange.0[side].sender.start(Level::Warp, |p| {
            for visit in 0..visits {
                p.halt_at(visit + 1);
                exchange.write(p, side, visit * rounds, rounds);
            }
            p.halt_at(visits + 1);
        })
    });
    for visit in 0..visits {
        running.iter().for_each(|launch| launch.await_mark(visit + 1));
        running.iter().for_each(|launch| _ = launch.open(visit + 1));
        for (from, to, key) in [(&visitor, &host, &keys[0]), (&host, &visitor, &keys[1])] {
            let link = from.connect(to);
            let counter = link.try_import(f.setup.path, key.clone(), false).unwrap();
            from.run(Level::Thread, |p| _ = p.fetch_add(counter.at(0), 1).returns(visit));
            link.disconnect();
        }
    }
    running.iter().for_each(|launch| _ = launch.open(visits + 1));
    finish(running);
}

/// What one rank has under way towards another that is about to be lost: posts and flushes, and both barriers.
struct Doomed<'a> {
    pair: Pair<'a>,
    sending: Launch<'a>,
    barriers: [Launch<'a>; 2],
    /// The kernel may take a dying process's regions from its NIC before its queue pairs.
    also: Status,
}

impl<'a> Doomed<'a> {
    #[track_caller]
    fn start(member: &Member<'a>, pair: Pair<'a>) -> Self {
        let also =
            if member.rank.fixture.setup.queued == Path::Verbs { Status::RemoteAccess } else { Status::PeerLost };
        let Pair { sender, link, source, to_data, to_signals, .. } = &pair;
        let sending = sender.start(Level::Warp, |p| {
            p.put_signal(to_data.at(0), source.at(0), 4096, to_signals.at(0));
            p.flush(link.handle);
            p.halt_at(1);
            p.repeat(2000, |p| {
                p.put_signal(to_data.at(0), source.at(0), 4096, to_signals.at(0)).or(Status::PeerLost).or(also);
            });
            p.flush(link.handle).or(Status::PeerLost).or(also);
            p.halt_at(2);
            p.put(to_data.at(0), source.at(0), 4096).gives(Status::PeerLost).or(also);
            p.flush(link.handle).gives(Status::PeerLost).or(also);
        });
        let barriers = [Level::Block, Level::Host].map(|level| {
            sender.start(level, |p| {
                p.mark(1);
                p.barrier(member.group).gives(Status::PeerLost).or(also);
            })
        });
        barriers.iter().chain([&sending]).for_each(|launch| launch.await_mark(1));
        Self { pair, sending, barriers, also }
    }

    #[track_caller]
    fn assert_fails(self) {
        let Self { pair: Pair { sender, link, .. }, sending, barriers, also } = self;
        sender.eventually("a survivor learned of it", || link.failure().is_some());
        let (_, status) = link.failure().unwrap();
        assert!([Status::PeerLost, also].contains(&status), "{status:?}");
        sending.await_mark(2);
        // The kernels' queues are marked a moment after the host's.
        sender.eventually("a kernel's flush failed", || {
            sender.start(Level::Thread, |p| _ = p.flush(link.handle).gives(Status::PeerLost).or(also)).join().is_ok()
        });
        sending.open(2);
        finish(barriers.into_iter().chain([sending]));
        link.disconnect();
    }
}

fn a_killed_rank_is_noticed_and_replaced(f: &Fixture) {
    let [one, another, victim] = [(); 3].map(|()| f.rank_with(&[("peers", "12")]));
    let members = form_group([&one, &another, &victim]);
    // The victim dies with an import of its own, which must not keep the region busy.
    let held = Pair::between(&victim, &one, 8);
    let pairs = [&one, &another].map(|rank| Pair::between(rank, &victim, 4096));
    let doomed: Vec<_> = members.iter().zip(pairs).map(|(member, pair)| Doomed::start(member, pair)).collect();
    doomed.iter().for_each(|doomed| _ = doomed.sending.open(1));
    let killed = Instant::now();
    victim.site.kill();
    let reaped = killed.elapsed();
    doomed.into_iter().for_each(Doomed::assert_fails);
    let taken = killed.elapsed();
    assert!(taken < Duration::from_secs(2) || f.setup.is_emulated(), "it took {taken:?}, and the dying {reaped:?}");

    held.data.deregister_when_released();
    Exchange::run(&one, &another, if f.setup.is_emulated() { 10 } else { 100 });
    let replacement = f.rank_with(&[("peers", "6")]);
    Exchange::run(&one, &replacement, f.round_trips(100));
    let members = form_group([&one, &another, &replacement]);
    finish(members.each_ref().map(|member| member.rank.start(Level::Warp, |p| _ = p.barrier(member.group))));
}

/// No driver copy can tell the kernel.
fn a_barrier_notices_a_killed_rank_during_a_free(f: &Fixture) {
    let [survivor, victim] = form_group([&f.rank(), &f.rank()]);
    let waiting = survivor.rank.start(Level::Warp, |p| {
        p.mark(1);
        p.barrier(survivor.group).gives(Status::PeerLost);
    });
    waiting.await_mark(1);
    survivor.rank.obstruct(Obstacle::Free);
    let was_obstructed = survivor.rank.is_obstructed();
    victim.rank.site.kill();
    finish([waiting]);
    assert!(was_obstructed, "the free did not block, so the case shows nothing");
}

fn a_cut_cable_is_noticed_in_the_set_time(f: &Fixture) {
    let [near, far] = [(); 2].map(|()| f.rank_with(&[("peer_timeout", "1s"), ROOMY]));
    let members = form_group([&near, &far]);
    let doomed = Doomed::start(&members[0], Pair::between(&near, &far, 4096));
    let cut = Instant::now();
    f.set_cable_cut(true);
    doomed.sending.open(1);
    doomed.assert_fails();
    assert!(cut.elapsed() < Duration::from_secs(3), "it took {:?}", cut.elapsed());
    far.eventually("the far end learned of it too", || members[1].links[0].failure().is_some());
    f.set_cable_cut(false);
    for (from, to) in [(&near, &far), (&far, &near)] {
        from.eventually("the cable carried a connection again", || from.try_connect(to).is_ok());
    }
    Exchange::run(&near, &far, 100);
}

fn strangers_at_the_listener_keep_no_peer_out(f: &Fixture) {
    let (sender, target) = (f.rank(), f.rank_with(&[("pending_connections", "4"), ("tcp", "try")]));
    let address = peal::internals::wire::Address::from_bytes(&target.address).unwrap();
    let name = SocketAddr::from_abstract_name(address.socket_name()).unwrap();
    let call = |nth| -> Box<dyn Write> {
        match nth % 2 {
            0 => Box::new(TcpStream::connect(address.endpoints()[0]).unwrap()),
            _ => Box::new(UnixStream::connect_addr(&name).unwrap()),
        }
    };
    let talkers = (0..2).map(call).map(|mut talker| {
        talker.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n").unwrap();
        talker
    });
    // More idlers than may wait at once.
    let _strangers: Vec<_> = talkers.chain((0..6).map(call)).collect();
    Pair::between(&sender, &target, 1000).assert_works(Level::Warp, 0);
}
