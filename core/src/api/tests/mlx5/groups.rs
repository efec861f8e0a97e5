//! Groups on a fabric whose rails cannot reach each other.

use super::*;
use crate::SignalOp;
use crate::api::tests::groups::launch_with;

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn pairs_on_one_rail_take_the_nic_and_it_makes_the_atomics_of_all() {
    const ROUNDS: u64 = 20;
    for (device, mapped) in [(CPU, Mode::Try), (CPU, Mode::No), (FAKE_GPU, Mode::No)] {
        let rig = Rig::new(Hardware::default());
        rig.nic.has_rails_apart.store(1, SeqCst);
        // An add by a CPU would be overwritten by a NIC's that is still on its way.
        rig.nic.placement_ns.store(1_000_000, SeqCst);
        let open = |rank: usize| {
            let config = Config {
                nic: Some(format!("mlx5_{}", rank % 2)),
                listen: Some("127.0.0.2".into()),
                mapped,
                ..on(device)
            };
            let peer_timeout = Duration::from_secs(1);
            rig.open(&Config { mlx5: Mode::Try, verbs: Mode::Try, peers: 4, imports: 32, peer_timeout, ..config })
                .unwrap()
        };
        let olds = launch_with(4, open, |context, group| {
            let (group, mine, source) = (group.unwrap(), context.alloc(64).unwrap(), context.alloc(8).unwrap());
            let (theirs, rank) = (group.import_all(&mine).unwrap(), u64::from(group.rank()));
            for (other, to) in (0..).zip(&theirs) {
                let queued = if other % 2 == rank % 2 { Path::Mlx5 } else { Path::Loopback };
                assert_eq!((to.signal_path(), to.path() == Path::Mapped), (queued, mapped == Mode::Try));
            }
            source.write(0, &[9; 8]).unwrap();
            let round = |_| {
                theirs.iter().for_each(|to| {
                    to.put_signal(32 + rank * 8, &source, 0, 8, to, 0, SignalOp::Add, 1, 1, PROMPT).unwrap()
                });
                theirs[0].fetch_add(8, 1, 0).unwrap()
            };
            let olds: Vec<_> = (0..ROUNDS).map(round).collect();
            assert_eq!(theirs[rank as usize ^ 1].compare_swap(16, 0, 7, 0), Ok(0));
            group.barrier(PATIENCE).unwrap();
            assert_eq!([0, 16].map(|offset| mine.signal_read(offset)), [Ok(4 * ROUNDS), Ok(7)]);
            assert_eq!(bytes(&mine, 32, 32), [9; 32]);
            group.barrier(PATIENCE).unwrap();
            olds
        });
        let mut olds = olds.concat();
        olds.sort_unstable();
        assert_eq!(olds, Vec::from_iter(0..4 * ROUNDS));
    }
}
