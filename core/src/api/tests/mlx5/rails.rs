//! Several NICs for one rank.

use super::*;
use crate::{ALL_CHANNELS, SignalOp};

fn with_nics(nics: &str, config: Config) -> Config {
    Config { nic: Some(nics.into()), channels: 4, relaxed_ordering: Mode::Yes, ..config }
}

const BOTH: &str = "mlx5_0,mlx5_1";

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn odd_channels_leave_by_the_second_nic_and_stay_on_their_rail() {
    for (path, device) in NIC_PATHS.into_iter().flat_map(|path| [(path, CPU), (path, FAKE_GPU)]) {
        let rig = Rig::new(Hardware::default());
        rig.nic.has_rails_apart.store(1, SeqCst);
        let pair = Pair::new(&rig, &with_nics(BOTH, by(path, device)));
        pair.assert_works();
        for channel in 0..4 {
            let before = rig.nic.second_device_requests.load(SeqCst);
            let Pair { to, peer, source, target } = &pair;
            to.put_signal(8, source, channel.into(), 64, to, 0, SignalOp::Set, channel.into(), channel, PROMPT)
                .unwrap();
            peer.flush(channel, PATIENCE).unwrap();
            assert_eq!(
                (target.signal_read(0), bytes(target, 8, 64)),
                (Ok(channel.into()), pattern(64, channel as usize))
            );
            assert_eq!(rig.nic.second_device_requests.load(SeqCst) > before, channel % 2 == 1, "{path}, {channel}");
        }
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn no_add_is_lost_between_rails_and_each_follows_its_channels_data() {
    for path in NIC_PATHS {
        for (near, far) in [(BOTH, BOTH), (BOTH, "mlx5_1"), ("mlx5_0", BOTH), ("mlx5_1,mlx5_0", BOTH)] {
            // The model holds each NIC's writes back, so two NICs that added would both read the same old value.
            let rig = Rig::new(Hardware::default());
            let [near, far] = [near, far].map(|nics| rig.open(&with_nics(nics, by(path, CPU))).unwrap());
            let Pair { to, peer, source, target } = &Pair::between(&near, &far).unwrap();
            for (round, channel) in (0..12).zip((0..4).cycle()) {
                to.put_signal(8 + round * 64, source, round, 64, to, 0, SignalOp::Add, 1, channel, PROMPT).unwrap();
                assert_eq!(to.fetch_add(0, 1, channel), Ok(2 * round + 1));
                assert_eq!(bytes(target, 8 + round * 64, 64), pattern(64, round as usize));
            }
            to.signal_add(0, 1, 1, PROMPT).and_then(|()| to.signal_set(0, 100, 1, PROMPT)).unwrap();
            peer.flush(1, PATIENCE).and_then(|()| peer.flush(ALL_CHANNELS, PATIENCE)).unwrap();
            assert_eq!(target.signal_read(0), Ok(100), "the add passed the set after it");
        }
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_rail_that_is_down_is_named_and_costs_one_probe() {
    let rig = Rig::new(Hardware::default());
    let either = Config {
        mlx5: Mode::Try,
        verbs: Mode::Try,
        tcp: Mode::No,
        peer_timeout: Duration::from_secs(1),
        peers: 2,
        ..on(CPU)
    };
    let context = rig.open(&with_nics(BOTH, either)).unwrap();
    rig.nic.is_cut.store(0b10, SeqCst);
    let peer = context.connect(&context.address()).unwrap();
    assert!(peer.why_not(Path::Mlx5).unwrap().contains("probing the peer's NIC from mlx5_1"), "{peer:?}");
    assert_eq!(
        (peer.why_not(Path::Verbs), rig.nic.verbs_queue_pairs.load(SeqCst)),
        (Some("verbs would use the same NICs"), 0)
    );
}
