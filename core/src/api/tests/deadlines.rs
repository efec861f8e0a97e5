//! A post's deadline passes only while its peer makes no progress.

use super::*;
use crate::Status;

#[test]
fn a_post_and_a_disconnect_wait_for_as_long_as_a_slow_peer_takes_data() {
    const TIMEOUT: Duration = Duration::from_millis(600);
    let slow = Config { timeout: TIMEOUT, channels: 40, ..config(Path::Loopback) };
    let [a, b] = [(); 2].map(|()| Context::new(&slow).unwrap());
    let (peer, target) = (a.connect(&b.address()).unwrap(), b.alloc(16).unwrap());
    let (to, faults) = (peer.import(&target.key().unwrap()).unwrap(), peer.faults().unwrap());
    // Each add is sent at another time, and arrives long after it, so the peer answers every few milliseconds.
    let trickle = || {
        for channel in 1..40 {
            faults.delay(TIMEOUT * channel / 13);
            to.signal_add(8, 1, channel, PROMPT).unwrap();
            _ = peer.flush(channel, Duration::from_millis(2));
        }
        faults.delay(Duration::ZERO);
        Instant::now()
    };
    let started = trickle();
    assert_eq!(to.fetch_add(0, 1, 0), Ok(0));
    assert!(started.elapsed() > 2 * TIMEOUT, "it did not wait, so the test shows nothing");
    trickle();
    assert_eq!((peer.disconnect(), target.signal_read(8)), (Ok(()), Ok(78)));
}

#[test]
fn a_disconnect_from_a_stalled_peer_ends_and_says_what_is_lost() {
    let [a, b] = [(); 2]
        .map(|()| Context::new(&Config { timeout: Duration::from_millis(50), ..config(Path::Loopback) }).unwrap());
    let (peer, target) = (a.connect(&b.address()).unwrap(), b.alloc(8).unwrap());
    peer.faults().unwrap().pause();
    peer.import(&target.key().unwrap()).unwrap().signal_add(0, 1, 1, PROMPT).unwrap();
    let error = peer.disconnect().unwrap_err();
    let words = format!("channel 1 to peer {:?} over loopback did not arrive: the peer made no progress", b.name());
    assert!(error.status() == Status::TimedOut && error.to_string().contains(&words), "{error}");
}
