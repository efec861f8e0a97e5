//! An evicted peer writes nothing more through a queue or a NIC, and holds only what it has mapped.

use peal::{Path, Status};
use peal_test_kernels::Level;

use super::{DATA, Pair, ZEROS, always};
use crate::fixture::Fixture;
use crate::launch::finish;
use crate::program::series;
use crate::protocol::Command;
use crate::rank::Rank;

cases! {
    nothing_arrives_after_the_call_and_other_peers_go_on: always,
    a_stopped_peer_holds_only_what_it_has_mapped: super::apart,
}

fn peers(rank: &Rank) -> Vec<(String, bool, usize)> {
    rank.site.call(Command::Peers(rank.context))
}

fn evict(rank: &Rank, name: &str) -> Result<(), Status> {
    rank.site.try_call(Command::Evict(rank.context, name.into())).map_err(|refusal| refusal.status())
}

fn nothing_arrives_after_the_call_and_other_peers_go_on(f: &Fixture) {
    let target = f.rank();
    let [evicted, kept] = ["evicted", "kept"].map(|name| Pair::between(&f.rank_with(&[("name", name)]), &target, 4096));
    let Pair { sender, link, data, signals, .. } = &evicted;
    let (to_data, to_signals) = (link.import_queued(data), link.import_queued(signals));
    assert_eq!(Vec::from_iter(peers(&target).into_iter().map(|peer| peer.0)), ["evicted", "kept"]);
    assert_eq!(evict(&target, "nobody"), Err(Status::InvalidArgument));

    // It goes on until a post fails.
    let sending = sender.start(Level::Thread, |p| {
        p.repeat(u64::MAX, |p| {
            _ = p.put_signal_set(to_data.at(0), evicted.source.at(0), 64, to_signals.at(0), series(1, 1))
        });
    });
    target.eventually("its signals came", || signals.word(0) > 1);
    evict(&target, "evicted").unwrap();
    let last = signals.word(0);
    data.write(vec![0; 64]);
    assert!(sending.join().is_err_and(|fault| fault.contains("PutSignal gave")));
    sender.eventually("it was told", || link.failure().is_some_and(|(channel, _)| channel == 0));
    assert!(sender.try_connect(&target).is_err_and(|refusal| refusal.message.contains("evicted")));
    assert_eq!(signals.word(0), last);
    data.assert_holds(ZEROS);
    kept.assert_works(Level::Warp, 0);
    // What it posted last is lost, and its disconnect may say so.
    _ = sender.site.try_call::<()>(Command::Disconnect(link.handle));
}

fn a_stopped_peer_holds_only_what_it_has_mapped(f: &Fixture) {
    let (target, is_mapped) = (f.rank(), f.setup.path == Path::Mapped);
    let Pair { sender, link, source, data, signals, to_data, to_signals, .. } =
        Pair::between(&f.rank_with(&[("name", "frozen")]), &target, 4096);
    sender.site.set_stopped(true);
    evict(&target, "frozen").unwrap();
    assert_eq!(peers(&target), [("frozen".into(), true, if is_mapped { 2 } else { 0 })]);
    if !is_mapped {
        assert_eq!(signals.deregister(), Ok(()));
    }
    sender.site.set_stopped(false);

    sender.eventually("it was told", || link.failure().is_some());
    finish([sender.start(Level::Thread, |p| _ = p.put(to_data.at(0), source.at(0), 4096).gives(Status::PeerLost))]);
    [to_data, to_signals].into_iter().for_each(|import| link.release(import));
    data.assert_holds(ZEROS);
    source.assert_holds(DATA);
    data.deregister_when_released();
}
