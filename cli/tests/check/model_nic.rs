//! The check over the model NIC, which the `cluster` step provides.

use super::*;

const LIBERTIES: &str = "PEAL_TEST_MODEL=routes_adaptively,relaxes";

fn job() -> Job {
    Job::new().expect("network namespaces")
}

#[test]
#[ignore = "needs the model NIC"]
fn both_nic_paths_pass_on_two_rails_with_reordering() {
    for (path, setting) in [("mlx5", ""), ("verbs", "PEAL_MLX5=no")] {
        let checked = job().check(4, |_| format!("{LIBERTIES},has_rails_apart PEAL_NIC=mlx5_0,mlx5_1 {setting}"));
        checked.assert_passed();
        let (first, second) = (format!("mapped mapped {path} {path}"), format!("{path} {path} mapped mapped"));
        assert_eq!(checked.table("data_path"), [&*first, &first, &second, &second]);
        assert_eq!(checked.table("signal_path"), vec![[path; 4].join(" "); 4]);
        assert_eq!(checked.report["ranks"][0]["nics"][1]["name"], "mlx5_1");
    }
}

#[test]
#[ignore = "needs the model NIC"]
fn a_nic_that_lets_signals_pass_their_data_is_named() {
    let fault = ["", "", "", ",ignores_strong_order"];
    let checked = job().check(4, |rank| format!("{LIBERTIES}{}", fault[rank]));
    checked.assert_ends_with(1);
    let is_wrong = Vec::from_iter(checked.matrix().iter().map(|row| row.replace(|mark| mark != '!', ".")));
    assert_eq!(is_wrong, ["...!", "...!", "....", "...."]);
    assert!(checked.text.contains("! rank 0 to rank 3: ") && checked.text.contains("signals came before their data"));
}

#[test]
#[ignore = "needs the model NIC"]
fn a_cut_rail_is_named() {
    let fault = ["", "", "", ",is_cut=2"];
    let checked =
        job().check(4, |rank| format!("{LIBERTIES}{} PEAL_NIC=mlx5_0,mlx5_1 PEAL_PEER_TIMEOUT=1s", fault[rank]));
    checked.assert_ends_with(1);
    for pair in checked.pairs() {
        let is_cut = pair["from"] == 3 || pair["to"] == 3;
        assert_eq!(pair["verdict"] == "unreachable", is_cut, "{pair}");
        assert!(!is_cut || pair["problem"].as_str().unwrap().contains("mlx5_1"), "{pair}");
    }
    assert!(checked.text.contains("X rank 0 to rank 3: ") && checked.text.contains("remedy: check the cable"));
}

#[test]
#[ignore = "needs the model NIC"]
fn a_slow_nic_is_named() {
    let checked = job().check(4, |rank| ["", "", "", "PEAL_TEST_MODEL=delay_ns=20000000"][rank].into());
    checked.assert_passed();
    let matrix = checked.matrix();
    assert!(matrix[..2].iter().all(|row| row.ends_with('S')) && matrix.concat().contains('n'));
    assert!(checked.text.contains("S rank 0 to rank 3: a round trip takes "));
}

#[test]
#[ignore = "needs the model NIC"]
fn on_a_rail_only_fabric_each_rail_keeps_its_nics() {
    let checked =
        job().check(4, |rank| format!("{LIBERTIES},has_rails_apart PEAL_NIC=mlx5_{} PEAL_PEER_TIMEOUT=1s", rank % 2));
    checked.assert_passed();
    let rows = ["mapped mapped mlx5 tcp", "mapped mapped tcp mlx5", "mlx5 tcp mapped mapped", "tcp mlx5 mapped mapped"];
    assert_eq!(checked.table("data_path"), rows);
    assert!(checked.text.contains("/ rank 0 to rank 3: "));
}

#[test]
#[ignore = "needs the model NIC"]
fn a_group_whose_nics_reach_no_other_host_fails_unless_it_asks_for_tcp() {
    let isolated = "PEAL_TEST_MODEL=is_isolated PEAL_PEER_TIMEOUT=1s";
    let checked = job().check(2, |_| isolated.into());
    checked.assert_ends_with(1);
    assert_eq!(checked.matrix(), ["?X", "X?"]);
    assert!(checked.report["why_no_group"].as_str().unwrap().contains("PEAL_TCP=yes"));
    let checked = job().check(2, |_| format!("{isolated} PEAL_TCP=yes"));
    assert_eq!(checked.table("data_path"), ["mapped tcp", "tcp mapped"]);
}

/// The most firmware commands, queue pairs and pinned bytes that any rank of a group with no setting has needed.
fn busiest_of(ranks: usize) -> [usize; 3] {
    let checked = job().check(ranks, |_| "PEAL_TEST_MODEL=reports".into());
    checked.assert_passed();
    assert!(checked.pairs().iter().all(|pair| pair["signal_path"] == "mlx5"));
    assert!(checked.report["ranks"].as_array().unwrap().iter().all(|rank| rank["settings"] == serde_json::json!({})));
    let count = |text: &String, nth: usize| -> usize {
        text.split("model NIC: ").nth(1).unwrap().split_whitespace().nth(2 * nth + 1).unwrap().parse().unwrap()
    };
    [0, 1, 2].map(|nth| checked.stderr.iter().map(|text| count(text, nth)).max().unwrap())
}

#[test]
#[ignore = "needs the model NIC"]
fn sixty_four_ranks_pass_with_no_setting_and_no_queue_pair_for_an_unused_path() {
    for ranks in [16, 64] {
        let [commands, queue_pairs, pinned_bytes] = busiest_of(ranks);
        // Eight channels and a keepalive, in each direction.
        assert_eq!(queue_pairs, 18 * ranks);
        assert!(commands < 100 * ranks + 50 && pinned_bytes < (1200 * ranks + 4096) << 10, "{commands} {pinned_bytes}");
    }
}
