//! What the other paths' tests show of teardown, capacity and kinds of region, on the model NIC.

use super::*;
use crate::api::tests::{capacity, fallback, read_only, teardown};

fn roomy(device: Device) -> Config {
    Config { peers: 100, imports: 256, queue_depth: 64, ..on(device) }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn every_byte_arrives_or_is_reported() {
    let rig = Rig::new(Hardware::default());
    for device in [CPU, FAKE_GPU] {
        teardown::assert_ends_in_any_order(Path::Mlx5, || rig.open(&Config { queue_depth: 64, ..on(device) }).unwrap());
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn more_peers_than_a_block_holds_work() {
    let rig = Rig::new(Hardware::default());
    for device in [CPU, FAKE_GPU] {
        let [a, b] = [(); 2].map(|()| rig.open(&roomy(device)).unwrap());
        capacity::assert_serves(&a, &b, 40, Path::Mlx5);
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_region_that_the_nic_refuses_is_reached_beside_it() {
    let rig = Rig::new(Hardware::default());
    let open = |mapped| rig.open(&Config { mapped, mlx5: Mode::Try, tcp: Mode::No, ..roomy(FAKE_GPU) }).unwrap();
    fallback::assert_falls_back(&rig.process, Path::Mlx5, open);
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_read_only_file_is_a_source_and_never_a_target() {
    let rig = Rig::new(Hardware::default());
    for device in [CPU, FAKE_GPU] {
        read_only::assert_is_only_read(Path::Mlx5, || rig.open(&on(device)).unwrap());
    }
}
