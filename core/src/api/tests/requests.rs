//! The requests and callbacks of the host's lists.

use std::sync::{Arc, Mutex};

use super::lists::{Ends, default_over};
use super::*;
use crate::runtime::requests::{QueueEnd, QueueEnds};
use crate::{Callback, ListOptions, ListProtocol, Request, Status};

/// A callback, and what it has been called with.
struct Calls {
    callback: Callback,
    seen: Arc<Mutex<Vec<(u64, Status)>>>,
}

impl Calls {
    fn new() -> Self {
        let seen = Arc::<Mutex<Vec<_>>>::default();
        let record = seen.clone();
        Self { callback: Callback::new(move |status, tag| record.lock().unwrap().push((tag, status))), seen }
    }

    fn options(&self, tag: u64) -> ListOptions<'static> {
        ListOptions::default().callback(self.callback.tagged(tag))
    }

    fn take(&self) -> Vec<(u64, Status)> {
        std::mem::take(&mut self.seen.lock().unwrap())
    }
}

/// Posts a list that cannot complete until the link is resumed.
fn post_stalled(ends: &Ends, options: ListOptions) -> Request {
    ends.peer.faults().unwrap().pause();
    let posted = ends.peer.put_list(&ends.list(&[100, 200]), options).unwrap();
    assert_eq!(posted.protocol, ListProtocol::Emulation);
    posted.request.unwrap()
}

#[test]
fn a_list_that_completes_in_its_call_has_no_callback() {
    let (ends, calls) = (Ends::on_cpu(Path::Mapped, 4096), Calls::new());
    let posted = ends.peer.put_list(&ends.list(&[100, 200]), calls.options(1)).unwrap();
    assert!(posted.protocol == ListProtocol::Batch && posted.request.is_none());
    ends.peer.put_list(&ends.list(&[5000]), calls.options(2).no_immediate_completion()).unwrap_err();
    assert_eq!(ends.contexts.0.progress(), 0);
    drop(ends);
    assert_eq!(calls.take(), []);
}

#[test]
fn with_no_immediate_completion_the_callback_runs_once_and_only_in_progress() {
    for path in PATHS {
        let (ends, calls) = (Ends::on_cpu(path, 4096), Calls::new());
        for (list, protocol) in [(ends.list(&[100, 200]), default_over(path)), (vec![], ListProtocol::Batch)] {
            let posted = ends.peer.put_list(&list, calls.options(7).no_immediate_completion()).unwrap();
            assert_eq!(posted.protocol, protocol);
            let request = posted.request.unwrap();
            ends.peer.flush(0, PATIENCE).unwrap();
            ends.take(&list);
            assert_eq!((request.outcome(), calls.take()), (None, vec![]));
            assert_eq!([(); 2].map(|()| ends.contexts.0.progress()), [1, 0]);
            assert_eq!((request.outcome(), calls.take()), (Some(Ok(())), vec![(7, Status::Ok)]));
        }
    }
}

#[test]
fn a_stalled_list_keeps_its_sources_until_its_one_callback() {
    let (ends, calls) = (Ends::on_cpu(Path::Loopback, 4096), Calls::new());
    let request = post_stalled(&ends, calls.options(3));
    let brief = Duration::from_millis(20);
    assert_eq!(request.wait(brief).unwrap_err().status(), Status::TimedOut);
    assert_eq!(ends.peer.flush(0, brief).unwrap_err().status(), Status::TimedOut);
    ends.contexts.0.abort_waits().unwrap();
    assert_eq!(request.wait(PATIENCE).unwrap_err().status(), Status::Aborted);
    ends.contexts.0.resume_waits().unwrap();
    assert_eq!(calls.take(), []);
    ends.peer.faults().unwrap().resume();
    assert_eq!([(); 2].map(|()| request.wait(PATIENCE)), [Ok(()), Ok(())]);
    assert_eq!(calls.take(), [(3, Status::Ok)]);
    ends.take(&ends.list(&[100, 200]));
}

#[test]
fn a_failure_reaches_the_callback_the_request_and_the_flush() {
    let (ends, calls) = (Ends::on_cpu(Path::Loopback, 4096), Calls::new());
    ends.peer.faults().unwrap().fail_request(2);
    let request = post_stalled(&ends, calls.options(4).channel(1));
    ends.peer.faults().unwrap().resume();
    let error = request.wait(PATIENCE).unwrap_err();
    assert!(error.status() == Status::RemoteAccess && error.to_string().contains("channel 1"), "{error:?}");
    assert_eq!(ends.peer.flush(1, PATIENCE).unwrap_err().status(), Status::RemoteAccess);
    let later = ends.peer.put_list(&ends.list(&[1]), calls.options(5).channel(1));
    assert_eq!(later.unwrap_err().status(), Status::RemoteAccess);
    drop((request, ends));
    assert_eq!(calls.take(), [(4, Status::RemoteAccess)]);
}

#[test]
fn a_dropped_request_still_calls_back_when_its_context_ends() {
    let (ends, calls) = (Ends::on_cpu(Path::Loopback, 4096), Calls::new());
    drop(post_stalled(&ends, calls.options(6)));
    ends.peer.faults().unwrap().cut();
    drop(ends);
    assert_eq!(calls.take(), [(6, Status::PeerLost)]);
}

#[test]
fn a_request_whose_data_a_disconnect_delivered_succeeds() {
    let (ends, calls) = (Ends::on_cpu(Path::Loopback, 4096), Calls::new());
    drop(post_stalled(&ends, calls.options(6)));
    ends.peer.faults().unwrap().resume();
    drop(ends);
    assert_eq!(calls.take(), [(6, Status::Ok)]);
}

#[test]
fn an_empty_pool_refuses_a_list_until_a_request_is_complete_and_dropped() {
    let open = || Context::new(&Config { requests: 1, ..config(Path::Mapped) }).unwrap();
    let ends = Ends::new((open(), open()), (false, false), 4096);
    let pending = || Calls::new().options(0).no_immediate_completion();
    let refused = || ends.assert_refuses(&ends.list(&[9]), pending(), Status::LimitReached, "PEAL_REQUESTS");
    for completes_first in [true, false, true] {
        let request = ends.peer.put_list(&[], pending()).unwrap().request;
        if completes_first {
            ends.contexts.0.progress();
            refused();
            drop(request);
        } else {
            drop(request);
            refused();
            ends.contexts.0.progress();
        }
    }
}

#[test]
fn lists_whose_requests_are_dropped_need_no_progress() {
    for path in PATHS {
        let open = || Context::new(&Config { requests: 2, ..config(path) }).unwrap();
        let ends = Ends::new((open(), open()), (false, false), 4096);
        let list = ends.list(&[100, 200]);
        for _ in 0..100 {
            let posted = ends.peer.put_list(&list, ListOptions::default().no_immediate_completion()).unwrap();
            assert!(posted.protocol == default_over(path) && posted.request.is_some());
        }
        ends.peer.flush(0, PATIENCE).unwrap();
        ends.take(&list);
    }
}

#[test]
fn a_callback_may_post_and_progress_still_returns() {
    let (ends, calls) = (Arc::new(Ends::on_cpu(Path::Mapped, 4096)), Calls::new());
    let (inner, next) = (ends.clone(), calls.options(2).no_immediate_completion());
    let post = Callback::new(move |_, _| drop(inner.peer.put_list(&inner.list(&[9]), next.clone()).unwrap()));
    ends.peer.put_list(&[], ListOptions::default().callback(post).no_immediate_completion()).unwrap();
    assert_eq!((ends.contexts.0.progress(), calls.take()), (1, vec![]));
    assert_eq!((ends.contexts.0.progress(), calls.take()), (1, vec![(2, Status::Ok)]));
    ends.take(&ends.list(&[9]));
}

#[test]
fn threads_that_post_and_progress_together_get_each_callback_once() {
    let (ends, calls) = (Ends::on_cpu(Path::Tcp, 4096), Calls::new());
    let work = |thread: u64| {
        for tag in thread * 50..(thread + 1) * 50 {
            let list = [ends.element(tag * 20, 0, 10), ends.element(tag * 20 + 10, 10, 10)];
            let posted = ends.peer.put_list(&list, calls.options(tag).no_immediate_completion()).unwrap();
            assert_eq!((posted.protocol, posted.request.unwrap().wait(PATIENCE)), (ListProtocol::Emulation, Ok(())));
        }
    };
    std::thread::scope(|scope| (0..3).for_each(|thread| drop(scope.spawn(move || work(thread)))));
    let mut seen = calls.take();
    seen.sort_by_key(|&(tag, _)| tag);
    assert_eq!(seen, Vec::from_iter((0..150).map(|tag| (tag, Status::Ok))));
}

#[test]
fn a_request_that_is_looked_at_only_after_billions_of_later_posts_is_complete() {
    // The queue is at 2^31 + 10, and the request was made when it was at 5.
    let open = || crate::internals::context_with_first_index(&config(Path::Loopback), (1 << 31) + 10).unwrap();
    let ends = Ends::new((open(), open()), (false, false), 4096);
    let (context, session) = (&ends.contexts.0, &ends.peer.session);
    let old = || {
        let request = Request::reserve(context, (session, 0), Instant::now(), Default::default()).unwrap();
        let ends = QueueEnds([Some(QueueEnd { session: Arc::downgrade(session), channel: 0, end: 5 }), None]);
        context.runtime().requests.hold(request.index);
        context.runtime().requests.hand_over(request.index, ends, Status::Ok, None);
        request
    };
    assert_eq!(old().wait(Duration::ZERO), Ok(()));
    let newer = post_stalled(&ends, ListOptions::default());
    assert_eq!((old().wait(Duration::ZERO), newer.outcome()), (Ok(()), None));
    ends.peer.faults().unwrap().resume();
}

#[test]
fn a_request_completes_while_later_ones_are_in_flight_and_tells_its_size_and_times() {
    let (ends, stalled) = (Ends::on_cpu(Path::Tcp, 4096), Ends::on_cpu(Path::Loopback, 4096));
    let get = crate::HostGetElement { dst: &ends.source, dst_offset: 0, src: &ends.to, src_offset: 0, bytes: 300 };
    let first = ends.peer.get_list(&[get, get], ListOptions::default()).unwrap().request.unwrap();
    ends.peer.flush(0, PATIENCE).unwrap();
    let (second, other) = (post_stalled(&ends, ListOptions::default()), post_stalled(&stalled, ListOptions::default()));
    assert_eq!(Request::wait_any([&other, &second, &first], PATIENCE), Ok(2));
    let (done, waiting) = (first.stats().unwrap(), second.stats().unwrap());
    assert!(
        (done.bytes, done.elements) == (600, 2) && done.posted.is_some() && done.completed > done.posted,
        "{done:?}"
    );
    assert!(waiting.posted.is_some() && waiting.completed.is_none(), "{waiting:?}");

    let error = Request::wait_any([&second, &other], Duration::from_millis(5)).unwrap_err();
    assert!(error.status() == Status::TimedOut && error.to_string().contains("2 requests that have not"), "{error}");
    stalled.peer.faults().unwrap().resume();
    assert_eq!(Request::wait_any([&second, &other], PATIENCE), Ok(1));
    assert_eq!(Request::wait_any([], PATIENCE).unwrap_err().status(), Status::InvalidArgument);
    ends.peer.faults().unwrap().resume();
}
