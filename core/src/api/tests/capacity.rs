//! Room for peers grows in blocks, and follows the peers that are connected at once.

use super::fake_gpu::process;
use super::groups::launch_with;
use super::verbs::Rig;
use super::*;
use crate::proto::config::PEERS_PER_BLOCK;

fn roomy(path: Path) -> Config {
    Config { peers: Config::default().peers, imports: 256, ..config(path) }
}

/// Connects so many times at once, and makes an atomic through each connection.
pub(super) fn assert_serves(a: &Context, b: &Context, count: u64, path: Path) {
    let counter = b.alloc(8).unwrap();
    let peers: Vec<_> = (0..count).map(|_| a.connect(&b.address()).unwrap()).collect();
    let imports: Vec<_> = peers.iter().map(|peer| peer.import(&counter.key().unwrap()).unwrap()).collect();
    assert!(imports.iter().all(|import| import.path() == path));
    assert!(imports.iter().map(|import| import.fetch_add(0, 1, 1).unwrap()).eq(0..count));
}

#[test]
fn more_peers_than_a_block_holds_work_on_every_path() {
    for path in PATHS {
        let [a, b] = [(); 2].map(|()| Context::new(&roomy(path)).unwrap());
        assert_serves(&a, &b, 40, path);
    }
    let rig = Rig::new();
    let [a, b] = [(); 2].map(|()| rig.context(&[("peers", "100")]));
    assert_serves(&a, &b, 40, Path::Verbs);
}

#[test]
fn memory_follows_the_peers_that_are_connected_at_once() {
    let (machine, process) = process();
    let on_gpu = Config { device: Device::Gpu(0), gdrcopy: Mode::No, ..roomy(Path::Loopback) };
    let (a, b) = (Context::with_driver(&on_gpu, process).unwrap(), Context::new(&roomy(Path::Loopback)).unwrap());
    let (at_first, block) = (machine.bytes_in_use(), u64::from(PEERS_PER_BLOCK));
    let growth_after = |peers| {
        assert_serves(&a, &b, peers, Path::Loopback);
        machine.bytes_in_use() - at_first
    };
    assert_eq!(growth_after(block), 0);
    // One more block may be added if the wait for running kernels is slow to start.
    let one_block = growth_after(block + 1);
    assert!(one_block > 0 && (0..200).all(|_| growth_after(1) <= 2 * one_block));
    assert!(growth_after(4 * block) <= 4 * one_block);
}

#[test]
fn two_groups_of_nine_and_one_of_seventeen_form_with_the_default_limit() {
    let open = |_| Context::new(&roomy(Path::Mapped)).unwrap();
    launch_with(17, open, |_, group| group.unwrap().barrier(PATIENCE).unwrap());
    let contexts = [(); 9].map(|()| open(0));
    let form = || launch_with(9, |rank| contexts[rank].clone(), |_, group| group.unwrap());
    let groups = [form(), form()];
    std::thread::scope(|scope| {
        groups.iter().flatten().for_each(|group| drop(scope.spawn(|| group.barrier(PATIENCE).unwrap())));
    });
}
