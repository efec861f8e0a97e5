//! The NICs' link is cut, and the control connection is not.

use peal_device::{Thread, flush, put_value};

use super::*;
use crate::SignalOp;
use crate::sys::stopwatch::nanoseconds;

/// A try is then 1.07 s, and the channels give up most of one after the keepalive, so a slow machine does not let them
/// report first.
const PEER_TIMEOUT: Duration = Duration::from_millis(1300);
const BRIEF: Duration = Duration::from_secs(1);

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_cut_loses_the_peer_on_busy_and_idle_channels_and_it_connects_again() {
    let rig = Rig::new(Hardware::default());
    let config = Config { peer_timeout: PEER_TIMEOUT, ..on(FAKE_GPU) };
    let (near, far) = (rig.open(&config).unwrap(), rig.open(&config).unwrap());
    let pair = Pair::between(&near, &far).unwrap();
    let Pair { to, peer, source, .. } = &pair;
    rig.nic.is_cut.store(1, SeqCst);
    // Two requests, so that the second's error would overwrite the first's.
    to.put_signal(8, source, 0, 8, to, 0, SignalOp::Add, 1, 0, PROMPT).unwrap();
    // SAFETY: as in `assert_works`.
    let of_kernel = unsafe {
        (0..2).for_each(|_| put_value(Thread, for_host(to.handle()), 0, 1, 8, 0, 0).unwrap());
        flush(Thread, for_host(peer.handle()), 0, nanoseconds(PATIENCE))
    };
    assert_eq!(of_kernel, Err(Status::PeerLost));
    let error = peer.flush(0, PATIENCE).unwrap_err();
    assert!(error.status() == Status::PeerLost && error.to_string().contains("NIC does not answer"), "{error}");
    eventually(|| to.put_value(0, 1, 8, 1, PROMPT).is_err_and(|error| error.status() == Status::PeerLost));

    drop(pair);
    rig.nic.is_cut.store(0, SeqCst);
    Pair::between(&near, &far).unwrap().assert_works();
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_peer_with_no_traffic_stays_while_its_nic_answers_and_is_lost_when_that_stops() {
    let rig = Rig::new(Hardware::default());
    let pair = Pair::new(&rig, &Config { peer_timeout: BRIEF, ..on(CPU) });
    let before = rig.nic.requests.load(SeqCst);
    // More than the ring holds, and than may go unanswered.
    eventually(|| rig.nic.requests.load(SeqCst) > before + 70);
    assert_eq!(pair.peer.failure(), Ok(None));
    // The NIC does not even report an error.
    rig.nic.is_silent.store(1, SeqCst);
    eventually(|| pair.peer.failure().unwrap().is_some());
    let failure = pair.peer.failure().unwrap().unwrap();
    assert!(failure.status == Status::PeerLost && failure.message.contains("PEAL_PEER_TIMEOUT"), "{failure:?}");
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_cut_leaves_a_mapped_import_its_hold() {
    let rig = Rig::new(Hardware::default());
    let [near, far] =
        [(); 2].map(|()| rig.open(&Config { peer_timeout: BRIEF, mapped: Mode::Try, ..on(CPU) }).unwrap());
    let (peer, mut target) = (near.connect(&far.address()).unwrap(), far.alloc(8).unwrap());
    let to = peer.import(&target.key().unwrap()).unwrap();
    assert_eq!((peer.path(), to.path()), (Path::Mlx5, Path::Mapped));
    rig.nic.is_cut.store(1, SeqCst);
    eventually(|| peer.failure().unwrap().is_some());
    assert_eq!(target.deregister().unwrap_err().status(), Status::Busy);
    drop(to);
    eventually(|| target.deregister().is_ok());
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_link_flap_of_three_peer_timeouts_loses_nothing_and_fails_no_post() {
    for path in NIC_PATHS {
        let rig = Rig::new(Hardware::default());
        let config = Config { peer_timeout: BRIEF, timeout: BRIEF, ..by(path, CPU) };
        let Pair { to, peer, target, .. } = &Pair::new(&rig, &config);
        rig.nic.is_cut.store(1, SeqCst);
        std::thread::scope(|scope| {
            // These are more than the queue and the NIC hold, so one waits through the flap.
            let posts = scope.spawn(|| (0..300).try_for_each(|_| to.signal_add(0, 1, 0, PROMPT)));
            std::thread::sleep(3 * BRIEF);
            assert!(!posts.is_finished(), "{path}: {:?}", posts.join());
            rig.nic.is_cut.store(0, SeqCst);
            assert_eq!(posts.join().unwrap(), Ok(()), "{path}");
        });
        assert_eq!((peer.flush(0, PATIENCE), target.signal_read(0), peer.failure()), (Ok(()), Ok(300), Ok(None)));
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_probe_outlasts_two_lost_tries() {
    let rig = Rig::new(Hardware::default());
    // A try is 2.15 s.
    let context = rig.open(&Config { peer_timeout: Duration::from_secs(5), ..on(CPU) }).unwrap();
    rig.nic.is_cut.store(1, SeqCst);
    std::thread::scope(|scope| {
        let connecting = scope.spawn(|| context.connect(&context.address()));
        std::thread::sleep(Duration::from_secs(3));
        rig.nic.is_cut.store(0, SeqCst);
        assert_eq!(connecting.join().unwrap().unwrap().path(), Path::Mlx5);
    });
}
