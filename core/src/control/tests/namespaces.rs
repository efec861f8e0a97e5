//! Two hosts, each a network namespace that the test makes, joined by a virtual cable.

use std::time::Instant;

use super::*;

const UNSHARE: [&str; 4] = ["unshare", "--user", "--map-root-user", "--net"];

pub(crate) fn ip(arguments: &str) {
    assert!(Command::new("ip").args(arguments.split(' ')).status().unwrap().success(), "ip {arguments}");
}

/// Runs `test` in a process that has a network of its own.
pub(crate) fn in_a_new_network(test: impl FnOnce()) {
    let probe = Command::new("env").args(UNSHARE).args(["ip", "link", "add", "type", "veth"]).output();
    if !probe.is_ok_and(|output| output.status.success()) {
        assert!(std::env::var_os("PEAL_TEST_REQUIRE_NAMESPACES").is_none(), "cannot make network namespaces");
        return eprintln!("skipped: cannot make network namespaces");
    }
    alone(&UNSHARE, test);
}

/// Moves this thread, and those that it starts, to another host, whose interface `far` leads to the first one's `near`.
pub(crate) fn move_to_another_host() {
    leave_the_network();
    lay_cable_to(std::process::id());
}

pub(crate) fn leave_the_network() {
    // SAFETY: it touches no memory.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
}

/// Joins this thread's network, as `far`, to that of a process, as `near`.
pub(crate) fn lay_cable_to(pid: u32) {
    ip(&format!("link add far type veth peer name near netns {pid}"));
}

/// Calls `test` with a rank on this thread's host, 10.0.0.1, and a rank on another that listens everywhere.
fn on_two_hosts(settings: &[(&str, &str)], test: impl FnOnce(Rank, Rank)) {
    in_a_new_network(|| {
        let far = || {
            move_to_another_host();
            ["link set lo up", "address add 10.0.0.2/24 dev far", "link set far up"].into_iter().for_each(ip);
            let rank = Rank::start(Identity { host: 2, process: 2, context: 0 }, settings).unwrap();
            assert!(rank.address().endpoints().iter().all(|endpoint| endpoint.ip().is_loopback()));
            rank.control.listen_on_all_interfaces().unwrap();
            rank
        };
        let far = thread::scope(|scope| scope.spawn(far).join().unwrap());
        ["link set lo up", "address add 10.0.0.1/24 dev near", "link set near up"].into_iter().for_each(ip);
        test(Rank::new(settings), far);
    });
}

#[test]
fn another_host_is_reached_past_an_endpoint_that_swallows_packets() {
    on_two_hosts(&[], |near, far| {
        let address = far.address();
        let &[loopback, public] = address.endpoints() else { panic!("{address:?}") };
        assert_eq!((loopback.ip().to_string(), public.ip().to_string()), ("127.0.0.1".into(), "10.0.0.2".into()));
        ip("neighbour add 10.0.0.3 lladdr 02:00:00:00:00:03 dev near");
        let (outbound, slot) = near.connect(&rerouted(&address, &["10.0.0.3:9".parse().unwrap(), public]));
        assert_eq!(outbound.why_no_fds(), Some("the ranks are on different hosts"));
        assert_eq!(blocking(outbound.open_data_stream().unwrap()).peer_addr().unwrap(), public);
        assert_eq!(far.streams.recv_timeout(PATIENCE).unwrap().0, slot);

        // A container shares the host's boot id, but neither its abstract sockets nor its loopback.
        let mut container = address.clone();
        container.identity.host = near.address().identity.host;
        assert!(near.connect(&container).0.why_no_fds().unwrap().contains("share no network namespace"));
    });
}

#[test]
fn a_stalled_peer_whose_socket_has_filled_up_is_not_lost() {
    const RELEASES: u32 = 200_000;
    on_two_hosts(&[("peer_timeout", "1 s")], |near, far| {
        let (outbound, slot) = near.connect(&far.address());
        thread::scope(|scope| {
            scope.spawn(|| outbound.import(SLOW, SECRET).unwrap());
            thread::sleep(Duration::from_millis(100));
            (0..RELEASES).for_each(|region| outbound.release(region));
            thread::sleep(Duration::from_secs(3));
            far.gate.send(()).unwrap();
        });
        (0..RELEASES).for_each(|region| assert_eq!(far.event(), Event::Released(slot, region)));
        assert_eq!(outbound.check(), Ok(()));
    });
}

#[test]
fn a_quiet_link_lasts_and_a_cut_one_is_lost_at_both_ends() {
    on_two_hosts(&[("peer_timeout", "2 s")], |near, far| {
        let (outbound, slot) = near.connect(&far.address());
        // The far control thread is stuck all this while, as if in a debugger.
        thread::scope(|scope| {
            scope.spawn(|| outbound.import(SLOW, SECRET).unwrap());
            thread::sleep(Duration::from_secs(3));
            far.gate.send(()).unwrap();
        });
        let cut = Instant::now();
        ip("link set near down");
        let error = near.assert_loses(&outbound);
        assert_eq!(far.event(), Event::Closed(slot));
        assert!(error.to_string().contains("PEAL_PEER_TIMEOUT"), "{error}");
        eprintln!("lost after {:?}", cut.elapsed());
    });
}
