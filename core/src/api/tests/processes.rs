//! Ranks that are processes of their own: those that end early, many on one host, and those in containers.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Barrier;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::fake_gpu::{on_gpu, process};
use super::groups::launch_with;
use super::*;
use crate::control::tests::alone;
use crate::control::tests::namespaces::{in_a_new_network, ip, lay_cable_to, leave_the_network};
use crate::control::tests::processes::{assert_succeeds, fork, open_sockets};
use crate::{Communicator, Compare};

pub(super) fn send(mut to: &UnixStream, bytes: &[u8]) {
    to.write_all(&[&bytes.len().to_ne_bytes(), bytes].concat()).unwrap();
}

pub(super) fn receive(mut from: &UnixStream) -> Vec<u8> {
    let mut len = [0; 8];
    from.set_read_timeout(Some(10 * PATIENCE)).and_then(|()| from.read_exact(&mut len)).unwrap();
    let mut bytes = vec![0; usize::from_ne_bytes(len)];
    from.read_exact(&mut bytes).unwrap();
    bytes
}

/// Has a target go away as soon as it has seen its last signal, which follows a get and so many round trips.
fn flush_to_a_target_that_leaves(open_target: fn() -> Context, round_trips: u64, destroys: bool) {
    const LEN: u64 = 300_000;
    let (ours, theirs) = UnixStream::pair().unwrap();
    let meet = |context: &Context, line| {
        let mine = context.alloc(LEN).unwrap();
        mine.write(8, &pattern(LEN as usize - 8, 0)).unwrap();
        [context.address(), mine.key().unwrap()].iter().for_each(|bytes| send(line, bytes));
        let peer = context.connect(&receive(line)).unwrap();
        (peer.import(&receive(line)).unwrap(), peer, mine)
    };
    let target = fork(|| {
        let (to, _peer, mine) = meet(&open_target(), &theirs);
        send(&theirs, b"ready");
        for count in 1..=round_trips {
            mine.wait_signal(0, Compare::Ge, count, PATIENCE).and_then(|_| to.signal_add(0, 1, 0, PROMPT)).unwrap();
        }
        let is_signalled = mine.wait_signal(0, Compare::Gt, round_trips, PATIENCE).is_ok();
        if !destroys {
            // SAFETY: `_exit` is always safe to call.
            unsafe { libc::_exit(i32::from(!is_signalled)) }
        }
        is_signalled
    });
    let context = Context::new(&config(Path::Tcp)).unwrap();
    let ((to, peer, mine), get_dest) = (meet(&context, &ours), context.alloc(LEN - 8).unwrap());
    receive(&ours);
    for count in 1..=round_trips {
        to.signal_add(0, 1, 0, PROMPT).and_then(|()| mine.wait_signal(0, Compare::Ge, count, PATIENCE)).unwrap();
    }
    // A get would end the run of round trips, in which the target holds its acknowledgements back.
    let len = if round_trips == 0 { LEN - 8 } else { 0 };
    get_dest.get(0, &to, 8, len, 0, PROMPT).and_then(|()| to.signal_add(0, 1, 0, PROMPT)).unwrap();
    assert_eq!((to.path(), peer.flush(0, PATIENCE)), (Path::Tcp, Ok(())), "{round_trips} trips, destroys: {destroys}");
    let mut landed = vec![0; len as usize];
    assert!(get_dest.read(0, &mut landed).is_ok() && landed == pattern(len as usize, 0));
    assert_succeeds(target);
}

#[test]
fn a_flush_succeeds_when_the_target_exits_as_soon_as_its_wait_ends() {
    alone(&[], || {
        let targets = [|| Context::new(&config(Path::Tcp)).unwrap(), || on_gpu(Path::Tcp, &process().1).unwrap()];
        for (round_trips, destroys) in [(0, false), (0, true), (40, false), (40, true)].repeat(10) {
            targets.into_iter().for_each(|target| flush_to_a_target_that_leaves(target, round_trips, destroys));
        }
    });
}

#[test]
fn a_flush_succeeds_when_a_target_in_this_process_ends_as_soon_as_its_wait_does() {
    const LEN: u64 = 300_000;
    let (_machine, process) = process();
    for (path, is_on_gpu) in [(Path::Loopback, false), (Path::Loopback, true), (Path::Tcp, true)].repeat(10) {
        let a = Context::new(&config(path)).unwrap();
        let b = if is_on_gpu { on_gpu(path, &process) } else { Context::new(&config(path)) }.unwrap();
        let (get_dest, target, peer) = (a.alloc(LEN).unwrap(), b.alloc(LEN).unwrap(), a.connect(&b.address()).unwrap());
        let remote = peer.import(&target.key().unwrap()).unwrap();
        if let Ok(link) = peer.faults() {
            link.delay(Duration::from_millis(20));
        }
        get_dest.get(0, &remote, 0, LEN, 0, PROMPT).and_then(|()| remote.signal_add(0, 1, 0, PROMPT)).unwrap();
        target.wait_signal(0, Compare::Eq, 1, PATIENCE).unwrap();
        drop((target, b));
        assert_eq!((remote.path(), peer.flush(0, PATIENCE)), (path, Ok(())), "on a GPU: {is_on_gpu}");
    }
}

/// Has each of `size` processes form a group and pass a barrier, with `limit` descriptors of which its standard streams
/// take three. Each checks its outcome.
fn form_group(size: usize, limit: u64, check: fn(crate::Result<()>) -> bool) {
    let start = |rank| {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let child = fork(move || {
            let (before, line) = (open_sockets().len(), theirs.try_clone().unwrap());
            // Reading the folder takes one more.
            let beyond_streams = std::fs::read_dir("/proc/self/fd").unwrap().count() as u64 - 4;
            let maximum = getrlimit(Resource::Nofile).maximum;
            setrlimit(Resource::Nofile, Rlimit { current: Some(limit + beyond_streams), maximum }).unwrap();
            let all_gather = move |mine: &[u8], all: &mut [u8]| {
                send(&line, mine);
                all.copy_from_slice(&receive(&line));
                Ok(())
            };
            let context = Context::new(&Config { device: Device::Cpu, ..Config::default() }).unwrap();
            let group = Communicator::new(&context, rank as u32, size as u32, all_gather);
            let outcome = group.as_ref().map_err(Clone::clone).and_then(|group| group.barrier(10 * PATIENCE));
            setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
            // Two listeners, both ends of its connection to itself, and four for each other rank.
            assert!(outcome.is_err() || open_sockets().len() - before == 4 * size);
            send(&theirs, b"");
            receive(&theirs).is_empty() && check(outcome)
        });
        (ours, child)
    };
    let (lines, children): (Vec<_>, Vec<_>) = (0..size).map(start).unzip();
    loop {
        let all: Vec<u8> = lines.iter().flat_map(receive).collect();
        lines.iter().for_each(|line| send(line, &all));
        if all.is_empty() {
            break children.into_iter().for_each(assert_succeeds);
        }
    }
}

#[test]
fn sixty_four_processes_form_a_group_with_1024_descriptors_each() {
    alone(&[], || form_group(64, 1024, |outcome| outcome.is_ok()));
}

/// The manual's rule: a rank takes 4 descriptors for each rank, and 12 more. `PEAL_TEST_HUGE` tries it under 1,024.
#[test]
fn the_largest_group_forms_and_one_more_rank_fails_everywhere_and_names_the_limit() {
    alone(&[], || {
        let limit = if std::env::var_os("PEAL_TEST_HUGE").is_some() { 1024 } else { 64 };
        let largest = (limit as usize - 12) / 4;
        form_group(largest, limit, |outcome| outcome.inspect_err(|error| eprintln!("{error}")).is_ok());
        form_group(largest + 1, limit, |outcome| {
            outcome.is_err_and(|error| error.to_string().contains("raise `ulimit -n`, which is "))
        });
    });
}

#[test]
fn hosts_with_more_bridges_than_an_address_holds_form_a_group() {
    in_a_new_network(|| {
        let bridged = Barrier::new(2);
        let open = |number: usize| {
            if number == 1 {
                leave_the_network();
            }
            // The first few have the same address on both hosts. A bridge is up only with a port that is.
            for nth in 0..64 {
                ip(&format!("link add br{nth} up type bridge"));
                ip(&format!("link add in{nth} up master br{nth} type veth peer name out{nth}"));
                ip(&format!("link set out{nth} up"));
                ip(&format!("address add 10.{}.{nth}.1/24 dev br{nth}", if nth < 8 { 1 } else { 2 + number }));
            }
            bridged.wait();
            if number == 1 {
                lay_cable_to(std::process::id());
            }
            bridged.wait();
            let name = ["near", "far"][number];
            ip(&format!("address add 10.0.0.{}/24 dev {name}", number + 1));
            ["lo", name].iter().for_each(|name| ip(&format!("link set {name} up")));
            // The kernel notes a link's carrier up to a second late.
            eventually(|| if_addrs::get_if_addrs().unwrap().iter().all(|link| link.is_loopback() || link.is_oper_up()));
            Context::new(&config(Path::Tcp)).unwrap()
        };
        launch_with(2, open, |_, group| {
            let group = group.unwrap();
            assert!(group.connections().iter().all(|peer| peer.path() == Path::Tcp));
            group.barrier(PATIENCE).unwrap();
        });
    });
}

#[test]
fn pods_with_their_own_networks_and_process_ids_map_memory_through_a_shared_folder() {
    in_a_new_network(|| {
        let (folder, (ours, theirs)) = (tempfile::tempdir().unwrap(), UnixStream::pair().unwrap());
        let settings = |socket_dir| Config { socket_dir, listen: Some("all".into()), ..config(Path::Mapped) };
        let with_folder = settings(folder.path().to_str().map(String::from));
        let pod = fork(|| {
            leave_the_network();
            lay_cable_to(std::os::unix::process::parent_id());
            ["link set lo up", "address add 10.0.0.2/24 dev far", "link set far up"].into_iter().for_each(ip);
            // SAFETY: it touches no memory.
            assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWPID) }, 0);
            assert_succeeds(fork(|| {
                let context = Context::new(&with_folder).unwrap();
                let region = context.alloc(8).unwrap();
                [context.address(), region.key().unwrap()].iter().for_each(|bytes| send(&theirs, bytes));
                receive(&theirs);
                std::process::id() == 1 && region.signal_read(0) == Ok(2)
            }));
            true
        });
        let (address, key) = (receive(&ours), receive(&ours));
        ["link set lo up", "address add 10.0.0.1/24 dev near", "link set near up"].into_iter().for_each(ip);
        let reach = |config: &Config| {
            let remote =
                Context::new(config).unwrap().connect(&address).and_then(|peer| Ok((peer.import(&key)?, peer)));
            let (remote, _peer) = remote.unwrap();
            remote.fetch_add(0, 1, 0).unwrap();
            (remote.path(), remote.why_not_mapped().unwrap_or_default().to_string())
        };
        assert_eq!(reach(&with_folder), (Path::Mapped, String::new()));
        let (path, why) = reach(&settings(None));
        assert!(path == Path::Tcp && why.contains("share no network namespace; set PEAL_SOCKET_DIR"), "{path}: {why}");
        send(&ours, b"");
        assert_succeeds(pod);
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
    });
}

#[test]
fn pods_with_no_network_between_them_queue_through_the_shared_folder() {
    in_a_new_network(|| {
        let folder = tempfile::tempdir().unwrap();
        let settings = Config { socket_dir: folder.path().to_str().map(String::from), ..config(Path::Tcp) };
        let open = || {
            ip("link set lo up");
            Context::new(&settings).unwrap()
        };
        let in_another_network = || {
            leave_the_network();
            open()
        };
        let (near, far) = (open(), std::thread::scope(|scope| scope.spawn(in_another_network).join().unwrap()));
        let (source, target) = (near.alloc(1 << 20).unwrap(), far.alloc(1 << 20).unwrap());
        let peer = near.connect(&far.address()).unwrap();
        let remote = peer.import(&target.key().unwrap()).unwrap();
        source.write(0, &pattern(1 << 20, 0)).and_then(|()| remote.put(0, &source, 0, 1 << 20, 0, PROMPT)).unwrap();
        remote.signal_set(0, 0, 0, PROMPT).and_then(|()| peer.flush(0, PATIENCE)).unwrap();
        assert!(remote.path() == Path::Tcp && contents(&target)[8..] == pattern(1 << 20, 0)[8..]);
    });
}
