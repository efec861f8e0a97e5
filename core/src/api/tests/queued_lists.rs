//! Lists that do not fit in their queue: their calls return, and later signals, flushes and ends wait for them.

use std::os::unix::net::UnixStream;
use std::thread;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use super::lists::Ends;
use super::processes::{receive, send};
use super::*;
use crate::control::tests::alone;
use crate::control::tests::processes::{assert_succeeds, fork};
use crate::{Compare, HostElement, ListOptions, Request, SignalOp, Status};

const BRIEF: Duration = Duration::from_millis(20);

/// Ends whose link is paused.
fn stalled(change: impl Fn(&mut Config)) -> Ends {
    let mut config = config(Path::Loopback);
    change(&mut config);
    let ends = Ends::new((Context::new(&config).unwrap(), Context::new(&config).unwrap()), (false, false), 20_000);
    ends.peer.faults().unwrap().pause();
    ends
}

fn start(ends: &Ends, options: ListOptions) -> Request {
    ends.peer.put_list(&ends.list(&[50; 300]), options).unwrap().request.unwrap()
}

/// A hundred lists of 10,000 pages go to a process that is stopped, and then gets `signal`.
fn send_to_a_stopped_peer(signal: Signal) -> (Vec<crate::Result<()>>, Pid) {
    const PAGES: u64 = 10_000;
    const LEN: u64 = 100 * PAGES * 8;
    let (ours, theirs) = UnixStream::pair().unwrap();
    let open = || Context::new(&Config { queue_depth: 1024, ..config(Path::Tcp) }).unwrap();
    let target = fork(|| {
        let context = open();
        let (pages, done) = (context.alloc(LEN).unwrap(), context.alloc(8).unwrap());
        [context.address(), pages.key().unwrap(), done.key().unwrap()].iter().for_each(|bytes| send(&theirs, bytes));
        done.wait_signal(0, Compare::Eq, 100, 10 * PATIENCE).is_ok() && contents(&pages) == pattern(LEN as usize, 0)
    });
    let context = open();
    let (peer, source) = (context.connect(&receive(&ours)).unwrap(), context.alloc(LEN).unwrap());
    let [pages, done] = [(); 2].map(|()| peer.import(&receive(&ours)).unwrap());
    source.write(0, &pattern(LEN as usize, 0)).unwrap();
    kill_process(target, Signal::STOP).and_then(|()| waitpid(Some(target), WaitOptions::UNTRACED)).unwrap();

    let page = |at| HostElement { dst: &pages, dst_offset: at * 8, src: &source, src_offset: at * 8, bytes: 8 };
    let requests = Vec::from_iter((0..100).map(|list| {
        let elements = Vec::from_iter((0..PAGES).map(|nth| page(nth * 100 + list)));
        peer.put_list(&elements, ListOptions::default().signal(&done, 0, SignalOp::Add, 1)).unwrap().request.unwrap()
    }));
    assert_eq!(Request::wait_any(&requests, BRIEF).unwrap_err().status(), Status::TimedOut);
    kill_process(target, signal).unwrap();
    (requests.iter().map(|request| request.wait(10 * PATIENCE)).collect(), target)
}

#[test]
fn lists_to_a_stopped_peer_all_complete_when_it_resumes_or_all_report_its_loss() {
    alone(&[], || {
        let (outcomes, target) = send_to_a_stopped_peer(Signal::CONT);
        assert_eq!(outcomes, vec![Ok(()); 100]);
        assert_succeeds(target);

        let (outcomes, target) = send_to_a_stopped_peer(Signal::KILL);
        assert!(outcomes.iter().all(|it| it.as_ref().is_err_and(|it| it.status() == Status::PeerLost)), "{outcomes:?}");
        waitpid(Some(target), WaitOptions::empty()).unwrap();
    });
}

#[test]
fn a_later_signal_and_a_flush_wait_for_the_whole_list_and_other_channels_do_not() {
    let ends = stalled(|_| {});
    let request = start(&ends, ListOptions::default());
    let error = ends.peer.flush(0, BRIEF).unwrap_err();
    assert!(error.status() == Status::TimedOut && error.to_string().contains("1 lists that wait"), "{error}");
    assert_eq!((ends.peer.flush(1, Duration::ZERO), request.stats().unwrap().posted), (Ok(()), None));
    thread::scope(|scope| {
        scope.spawn(|| ends.flag.signal_add(8, 1, 0, PROMPT).unwrap());
        thread::sleep(BRIEF);
        ends.peer.faults().unwrap().resume();
        ends.signal.wait_signal(8, Compare::Eq, 1, PATIENCE).unwrap();
        ends.take(&ends.list(&[50; 300]));
    });
    assert_eq!(request.wait(PATIENCE), Ok(()));
    assert!(ends.peer.counters(0).unwrap().stalled >= BRIEF);
}

#[test]
fn past_a_limit_a_list_is_refused_and_the_others_go_on() {
    type Limit = (fn(&mut Config), &'static str);
    let limits: [Limit; 2] = [(|it| it.requests = 4, "PEAL_REQUESTS"), (|it| it.list_length = 300, "PEAL_LIST_LENGTH")];
    for (limit, setting) in limits {
        let ends = stalled(limit);
        let mut outcomes = std::iter::repeat_with(|| ends.peer.put_list(&ends.list(&[50; 300]), ends.signalled()));
        let (accepted, error) = (0..).zip(&mut outcomes).find_map(|(nth, it)| Some((nth, it.err()?))).unwrap();
        assert!(
            accepted == 4 && error.status() == Status::LimitReached && error.to_string().contains(setting),
            "{error}"
        );
        ends.peer.faults().unwrap().resume();
        ends.peer.flush(0, PATIENCE).unwrap();
        assert_eq!(ends.signal.signal_read(8), Ok(4));
    }
}

#[test]
fn ending_any_object_delivers_a_list_that_waits() {
    for object in 0..5 {
        let ends = stalled(|_| {});
        let request = start(&ends, ends.signalled());
        let wanted =
            Vec::from_iter(ends.list(&[50; 300]).iter().map(|it| (it.dst_offset as usize, it.src_offset as usize)));
        let Ends { to, flag, peer, mut source, target, signal, contexts } = ends;
        let link = peer.faults().unwrap();
        let resuming = thread::spawn(move || {
            thread::sleep(BRIEF);
            link.resume();
        });
        match object {
            0 => to.release(),
            1 => flag.release(),
            2 => peer.disconnect(),
            3 => source.deregister(),
            _ => contexts.0.destroy(),
        }
        .unwrap();
        assert_eq!((request.wait(PATIENCE), signal.signal_read(8)), (Ok(()), Ok(1)), "object {object}");
        let (sent, arrived) = (pattern(20_000, 0), contents(&target));
        assert!(wanted.iter().all(|&(to, from)| arrived[to..][..50] == sent[from..][..50]));
        resuming.join().unwrap();
    }
}

#[test]
fn a_list_that_is_given_up_is_reported_and_no_signal_follows_it() {
    let ends = stalled(|config| config.timeout = 5 * BRIEF);
    let (request, other) = (start(&ends, ends.signalled()), ends.contexts.0.alloc(8).unwrap());
    let Ends { to, flag, peer, mut source, signal, .. } = ends;
    assert_eq!(other.destroy(), Ok(()), "the list does not use it");
    assert_eq!(source.deregister().unwrap_err().status(), Status::Busy);
    to.release().unwrap();
    peer.faults().unwrap().resume();
    assert_eq!(request.wait(PATIENCE).unwrap_err().status(), Status::ChannelFailed);
    assert!(flag.signal_add(8, 1, 0, PROMPT).is_err() && peer.flush(0, PATIENCE).is_err());
    assert_eq!(signal.signal_read(8), Ok(0));

    let ends = stalled(|config| config.timeout = 5 * BRIEF);
    drop(start(&ends, ListOptions::default()));
    assert_eq!(ends.peer.disconnect().unwrap_err().status(), Status::TimedOut);
}

#[test]
fn a_list_whose_key_is_revoked_halfway_fails() {
    let mut ends = stalled(|_| {});
    let request = start(&ends, ends.signalled());
    assert_eq!(ends.target.deregister().unwrap_err().status(), Status::Busy);
    assert_eq!(request.wait(PATIENCE).unwrap_err().status(), Status::RemoteAccess);
    ends.peer.faults().unwrap().resume();
    let error = ends.peer.flush(0, PATIENCE).unwrap_err();
    assert!(
        error.to_string().contains("revoked before all of a list") && ends.signal.signal_read(8) == Ok(0),
        "{error}"
    );
}
