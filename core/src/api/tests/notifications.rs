//! Names, and the mailbox.

use super::lists::Ends;
use super::*;
use crate::{ListOptions, MAX_NOTIFICATION, Status};

fn named(name: &str) -> Context {
    let mut config = config(Path::Tcp);
    config.set("name", name).unwrap();
    Context::new(&config).unwrap()
}

/// Waits for the next notification, and gives its sender and its bytes.
fn take(context: &Context) -> (String, Vec<u8>) {
    let (mut buffer, mut taken) = (vec![0; MAX_NOTIFICATION], None);
    eventually(|| {
        taken = context.take_notification(&mut buffer).unwrap();
        taken.is_some()
    });
    taken.map(|it| (it.sender.to_string(), buffer[..it.len].to_vec())).unwrap()
}

#[test]
fn both_ends_know_each_other_s_name_and_id() {
    let (a, b, unnamed) = (named(" \"prefill 0\" "), named("décodeur"), [(); 2].map(|()| named("auto")));
    let (peer, again) = (a.connect(&b.address()).unwrap(), a.connect(&b.address()).unwrap());
    assert_eq!((a.name(), peer.peer_name(), peer.peer_id()), ("prefill 0", "décodeur", b.id()));
    assert_eq!(
        Vec::from_iter(b.peers().unwrap().into_iter().map(|it| (it.id, it.name))),
        [(a.id(), "prefill 0".into())]
    );
    assert!(unnamed[0].name() != unnamed[1].name() && a.peers() == Ok(vec![]));
    drop((peer, again));
    eventually(|| b.peers() == Ok(vec![]));
    assert!(["a\tb", &"x".repeat(256)].iter().all(|name| Config::default().set("name", name).is_err()));
}

#[test]
fn a_full_mailbox_pushes_back_on_its_sender_alone_and_drops_nothing() {
    let (loud, quiet, target) = (named("loud"), named("quiet"), named("target"));
    let [from_loud, from_quiet] = [&loud, &quiet].map(|context| context.connect(&target.address()).unwrap());
    let message = |nth| pattern([MAX_NOTIFICATION, 0, 1, 40_000][nth % 4], nth);
    let (mut sent, mut taken) = (0, 0);
    while taken < 50 {
        let full =
            std::iter::repeat_with(|| from_loud.notify(&message(sent)).map(|()| sent += 1)).find_map(Result::err);
        assert_eq!(full.unwrap().status(), Status::Busy);
        from_quiet.notify(b"hello").unwrap();
        let mut has_quiet = false;
        while taken < sent || !has_quiet {
            match take(&target) {
                (sender, bytes) if sender == "quiet" => has_quiet = bytes == b"hello",
                (sender, bytes) => {
                    assert!(sender == "loud" && bytes == message(taken));
                    taken += 1;
                }
            }
        }
    }
    assert_eq!(from_loud.notify(&[0; MAX_NOTIFICATION + 1]).unwrap_err().status(), Status::LimitReached);
}

#[test]
fn a_notification_outlasts_its_sender_and_a_short_buffer() {
    let (sender, target) = (named("sender"), named("target"));
    let (peer, id) = (sender.connect(&target.address()).unwrap(), sender.id());
    peer.notify(b"last words").and_then(|()| peer.disconnect()).unwrap();
    drop(sender);
    assert_eq!(target.take_notification(&mut [0; 9]).unwrap_err().status(), Status::OutOfRange);
    assert_eq!(target.take_notification(&mut [0; 10]).unwrap().map(|it| (it.sender_id, it.len)), Some((id, 10)));
    assert!(target.take_notification(&mut []).unwrap().is_none());
}

#[test]
fn a_list_s_notification_waits_for_its_data_and_for_room_and_holds_up_no_later_data() {
    for path in [Path::Loopback, Path::Tcp] {
        let ends = Ends::on_cpu(path, 4096);
        let (list, target) = (ends.list(&[100, 200]), &ends.contexts.1);
        let start = |nth| {
            let bytes = pattern(MAX_NOTIFICATION, nth);
            ends.peer.put_list(&list, ListOptions::default().notification(&bytes)).unwrap().request.unwrap()
        };
        ends.peer.faults().unwrap().pause();
        let requests = Vec::from_iter((0..10).map(start));
        assert_eq!(requests[0].wait(Duration::from_millis(30)).unwrap_err().status(), Status::TimedOut);
        assert!(target.take_notification(&mut []).unwrap().is_none());
        ends.peer.faults().unwrap().resume();
        requests[2].wait(PATIENCE).and_then(|()| ends.peer.flush(0, PATIENCE)).unwrap();
        assert_eq!(requests[3].wait(Duration::from_millis(30)).unwrap_err().status(), Status::TimedOut);
        (0..10).for_each(|nth| assert!(take(target).1 == pattern(MAX_NOTIFICATION, nth)));
        requests.iter().for_each(|request| request.wait(PATIENCE).unwrap());
    }
}

#[test]
fn a_list_that_fails_sends_no_notification() {
    let ends = Ends::on_cpu(Path::Loopback, 4096);
    let (list, too_long) = (ends.list(&[100, 200]), [0; MAX_NOTIFICATION + 1]);
    ends.assert_refuses(&list, ListOptions::default().notification(&too_long), Status::LimitReached, "65536 bytes");
    ends.peer.faults().unwrap().fail_request(2);
    let posted = ends.peer.put_list(&list, ListOptions::default().notification(b"done"));
    assert_eq!(posted.and_then(|it| it.request.unwrap().wait(PATIENCE)).unwrap_err().status(), Status::RemoteAccess);
    ends.peer.notify(b"alone").unwrap();
    assert_eq!(take(&ends.contexts.1).1, b"alone");
}
