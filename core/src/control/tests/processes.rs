//! Peers that die, processes that fork, and descriptors that run out.

use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;
use std::time::Instant;

use rustix::process::{Pid, Resource, Rlimit, WaitOptions, setrlimit, waitpid};

use super::*;

/// Runs `work` in a forked child, which exits with 0 if it gives true.
fn fork(work: impl FnOnce() -> bool) -> Pid {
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
fn a_killed_peer_is_noticed_while_its_forked_worker_holds_the_sockets() {
    if rustix::process::pidfd_open(rustix::process::getpid(), rustix::process::PidfdFlags::empty()).is_err() {
        return eprintln!("skipped: this kernel has no pidfd_open");
    }
    kill_a_peer(Rank::address, true);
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
        assert_eq!(waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
        let (rank, outbound) = both.unwrap();
        outbound.import(0, SECRET).unwrap();
        rank.connect(&rank.address());
    });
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
            (outbound.import(300, SECRET).unwrap(), outbound.open_data_stream().unwrap(), outbound)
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
        let link = Link::new(ours.into(), link::Transport::Unix);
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
        assert_eq!(outbound.import(20, SECRET).unwrap().len(), 20);

        // One descriptor is left: the initiator takes it, and the listener has none to accept with.
        let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        hoard.pop();
        let (control, address) = (rank.control.clone(), rank.address());
        let (cpu, wall) = (cpu_time(), Instant::now());
        let connecting = thread::spawn(move || control.connect(&address, hello()));
        thread::sleep(Duration::from_secs(1));
        assert!(!connecting.is_finished());
        assert!(cpu_time() - cpu < wall.elapsed() / 8, "the control thread spins");
        drop(hoard);
        connecting.join().unwrap().unwrap();
    });
}
