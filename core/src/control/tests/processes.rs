//! Peers that die, processes that fork, and descriptors that run out.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;
use std::time::Instant;

use rustix::process::{Pid, Resource, Rlimit, Signal, WaitOptions, getpid, kill_process, setrlimit, waitpid};

use super::*;

/// Runs `work` in a forked child, which exits with 0 if it gives true.
pub(crate) fn fork(work: impl FnOnce() -> bool) -> Pid {
    // SAFETY: the C library keeps its allocator usable in a child, and the child never returns into the harness.
    match unsafe { libc::fork() } {
        0 => {
            let worked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or(false);
            // SAFETY: `_exit` is always safe to call.
            unsafe { libc::_exit(i32::from(!worked)) }
        }
        pid => Pid::from_raw(pid).unwrap(),
    }
}

/// Waits for a child of [`fork`].
#[track_caller]
pub(crate) fn assert_succeeds(child: Pid) {
    assert_eq!(waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
}

/// Kills a peer that has a session in each direction.
fn kill_a_peer(address_of: fn(&Rank) -> Address, peer_forks: bool) {
    let wait_for_the_test_to_end = || std::io::stdin().read(&mut [0]).is_ok();
    if let Ok(parent) = std::env::var(CHILD) {
        let rank = Rank::new(&[]);
        let _outbound = rank.connect(&parent.parse().unwrap());
        println!("\n{}", address_of(&rank));
        rank.events.recv_timeout(PATIENCE).unwrap();
        let _worker = peer_forks.then(|| fork(wait_for_the_test_to_end));
        println!("ready");
        wait_for_the_test_to_end();
        return;
    }
    let rank = Rank::new(&[("peer_timeout", "1 h")]);
    let mut command = this_test_again(&[], &address_of(&rank).to_string());
    let mut peer = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let _keeps_the_worker_alive = peer.stdin.take();
    let mut lines = BufReader::new(peer.stdout.take().unwrap()).lines().map(Result::unwrap);
    let address: Address = lines.find_map(|line| line.parse().ok()).unwrap();
    assert_eq!(address.identity.host, rank.address().identity.host);
    assert_ne!(address.identity.process, rank.address().identity.process);
    let (outbound, _) = rank.connect(&address);
    lines.find(|line| line == "ready").unwrap();
    outbound.import(1, SECRET).unwrap();

    thread::scope(|scope| {
        scope.spawn(|| assert_fails(outbound.import(SLOW, SECRET), Status::PeerLost, "the peer ended"));
        peer.kill().and_then(|()| peer.wait()).unwrap();
    });
    let events = [rank.event(), rank.event()];
    let lost = Event::Lost(outbound.id(), outbound.check().unwrap_err());
    assert!(events.contains(&Event::Closed(0)) && events.contains(&lost), "{events:?}");
}

#[test]
fn a_killed_peer_is_noticed_on_a_unix_socket() {
    kill_a_peer(Rank::address, false);
}

#[test]
fn a_killed_peer_is_noticed_on_tcp() {
    kill_a_peer(Rank::tcp_address, false);
}

#[test]
fn a_killed_peer_is_noticed_on_a_unix_socket_while_its_forked_worker_lives() {
    kill_a_peer(Rank::address, true);
}

#[test]
fn a_killed_peer_is_noticed_on_tcp_while_its_forked_worker_lives() {
    kill_a_peer(Rank::tcp_address, true);
}

#[test]
fn a_forked_child_has_none_of_the_sockets_and_keeps_the_applications() {
    alone(&[], || {
        // These take the numbers that a context's sockets had.
        drop(Rank::new(&[]));
        let _pairs = [(); 8].map(|()| std::os::unix::net::UnixStream::pair().unwrap());
        let (applications, folder) = (open_sockets(), tempfile::tempdir().unwrap());
        let rank = Rank::new(&[("socket_dir", folder.path().to_str().unwrap())]);
        let sessions = rank.both_addresses().map(|address| rank.connect(&address).0);
        let _streams = sessions.each_ref().map(|outbound| blocking(outbound.open_data_stream().unwrap()));
        let all = open_sockets();
        assert_eq!(all.len() - applications.len(), 3 + 2 * 4);
        assert_succeeds(fork(|| open_sockets().intersection(&all).eq(&applications)));
        sessions.iter().for_each(|outbound| drop(outbound.import(0, SECRET).unwrap()));
    });
}

#[test]
fn deadlines_leave_out_the_time_in_which_the_process_was_stopped() {
    alone(&[], || {
        let child = fork(|| {
            let [near, far, third] =
                [(); 3].map(|()| Rank::new(&[("connect_timeout", "1 s"), ("peer_timeout", "1 s")]));
            let (outbound, _) = near.connect(&far.tcp_address());
            let mut newcomer = TcpStream::connect(third.address().endpoints()[0]).unwrap();
            let pause = || thread::sleep(Duration::from_millis(100));
            // An import, a connect and a connection that has yet to introduce itself all wait across the stop.
            thread::scope(|scope| {
                let (control, addresses) = (&near.control, far.both_addresses());
                scope.spawn(|| outbound.import(SLOW, SECRET).unwrap());
                pause();
                for address in addresses {
                    scope.spawn(move || control.connect(&address, hello(), false).unwrap());
                }
                pause();
                kill_process(getpid(), Signal::STOP).unwrap();
                pause();
                far.gate.send(()).unwrap();
                newcomer.write_all(&super::strangers::opening(&third)).unwrap();
            });
            let is_welcome = matches!(super::strangers::read_message(&mut newcomer), Message::Welcome { .. });
            thread::sleep(Duration::from_secs(1));
            is_welcome && outbound.import(0, SECRET).is_ok()
        });
        assert!(waitpid(Some(child), WaitOptions::UNTRACED).unwrap().unwrap().1.stopped());
        thread::sleep(Duration::from_secs(3));
        kill_process(child, Signal::CONT).unwrap();
        assert_succeeds(child);
    });
}

#[test]
fn a_forked_child_is_another_process_and_leaves_its_parents_sessions_alone() {
    alone(&[], || {
        let rank = Rank::new(&[]);
        let (outbound, _) = rank.connect(&rank.address());
        let (first, second) = (rank.address().identity, Identity::new_context().unwrap());
        assert_eq!(second, Identity { context: first.context + 1, ..first });
        let mut both = Some((rank, outbound));
        let child = fork(|| {
            both = None;
            Identity::new_context().is_ok_and(|new| new.host == first.host && new.process != first.process)
        });
        assert_succeeds(child);
        let (rank, outbound) = both.unwrap();
        outbound.import(0, SECRET).unwrap();
        rank.connect(&rank.address());
    });
}

pub(crate) fn open_sockets() -> std::collections::BTreeSet<std::path::PathBuf> {
    let files = open_descriptors().into_iter().filter_map(|fd| std::fs::read_link(format!("/proc/self/fd/{fd}")).ok());
    files.filter(|file| file.to_string_lossy().starts_with("socket:")).collect()
}

fn open_descriptors() -> std::collections::BTreeSet<String> {
    let entries = std::fs::read_dir("/proc/self/fd").unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn descriptors_close_on_exec_and_none_is_left() {
    alone(&[], || {
        let inherited = || Command::new("ls").arg("/proc/self/fd").output().unwrap().stdout;
        let before = (open_descriptors(), inherited());
        let rank = Rank::new(&[]);
        let held = rank.both_addresses().map(|address| {
            let (outbound, _) = rank.connect(&address);
            (outbound.import(300, SECRET).unwrap(), blocking(outbound.open_data_stream().unwrap()), outbound)
        });
        assert_eq!(inherited(), before.1);
        drop((held, rank));
        assert_eq!(open_descriptors(), before.0);
    });
}

#[test]
fn writing_to_a_closed_socket_raises_no_signal() {
    alone(&[], || {
        // SAFETY: this restores the default action, which C programs have and Rust programs turn off.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let (ours, _) = std::os::unix::net::UnixStream::pair().unwrap();
        let link = ControlSocket::new(ours.into(), control_socket::SocketKind::Unix);
        link.send(&Message::Heartbeat);
        assert_eq!(link.fail(Status::Internal.into()).status(), Status::PeerLost);
    });
}

fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one timespec.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[test]
fn running_out_of_descriptors_neither_spins_nor_loses_anything() {
    alone(&[], || {
        let rank = Rank::new(&[]);
        let (outbound, slot) = rank.connect(&rank.address());
        setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
        // Without privilege the limit also caps descriptors in flight, so the later batches must wait their turn.
        // SAFETY: the call takes no pointer. It fails for a user who has no privilege to give up.
        unsafe { libc::setuid(65534) };
        assert_fails(outbound.import(600, SECRET), Status::LimitReached, "ulimit -n");
        assert_eq!(rank.event(), Event::Released(slot, 600));
        assert_eq!(outbound.import(20, SECRET).unwrap().fds.len(), 20);

        // One descriptor is left: the initiator takes it, and the listener has none to accept with.
        let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        assert_fails(
            rank.control.connect(&rank.address(), hello(), false),
            Status::LimitReached,
            "this process has run out",
        );
        hoard.pop();
        for address in [rank.both_addresses(), rank.both_addresses()].concat() {
            assert_fails(
                rank.control.connect(&address, hello(), false),
                Status::LimitReached,
                "its process has run out",
            );
            // The control thread takes its spare descriptor back a moment after it has answered.
            let (cpu, wall) = (cpu_time(), Instant::now());
            thread::sleep(Duration::from_millis(250));
            assert!(cpu_time() - cpu < wall.elapsed() / 8, "the control thread spins");
        }
        drop(hoard);
        rank.connect(&rank.address());
    });
}
