//! Runs `peal check` on two hosts. The first half of the ranks is on the first.

mod hosts;
mod model_nic;

use std::fs;
use std::process::{Child, Stdio};

use hosts::{FIRST_ADDRESS, Hosts};
use serde_json::Value;
use tempfile::TempDir;

struct Job {
    hosts: Hosts,
    folder: TempDir,
}

struct Checked {
    /// Rank 0's.
    text: String,
    report: Value,
    codes: Vec<Option<i32>>,
    stderr: Vec<String>,
}

impl Job {
    fn new() -> Option<Self> {
        Some(Self { hosts: Hosts::new()?, folder: tempfile::tempdir().unwrap() })
    }

    /// Starts a rank as torchrun would, with more variables.
    fn start(&self, (rank, ranks): (usize, usize), variables: &str) -> Child {
        let mut command = self.hosts.command(2 * rank / ranks);
        command.args(["env", "CUDA_VISIBLE_DEVICES="]).args(variables.split_whitespace());
        command.args([env!("CARGO_BIN_EXE_peal"), "check"]).current_dir(&self.folder);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", ranks.to_string()).env("MASTER_ADDR", FIRST_ADDRESS);
        command.env("PEAL_TEST_MODEL_FOLDER", self.folder.path());
        // A pipe would fill while an earlier rank is waited for.
        let stderr = fs::File::create(self.folder.path().join(format!("{rank}.log"))).unwrap();
        command.stdout(Stdio::piped()).stderr(stderr).spawn().unwrap()
    }

    fn finish(&self, ranks: Vec<Child>) -> Checked {
        let outputs = Vec::from_iter(ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()));
        assert!(outputs[1..].iter().all(|output| output.stdout.is_empty()));
        let read = |name: &str| fs::read_to_string(self.folder.path().join(name)).unwrap_or_default();
        let text = String::from_utf8(outputs[0].stdout.clone()).unwrap();
        let stderr = Vec::from_iter((0..outputs.len()).map(|rank| read(&format!("{rank}.log"))));
        println!("{}{text}{}", stderr[0], stderr[stderr.len() - 1]);
        let report = serde_json::from_str(&read("peal-check.json")).unwrap_or_default();
        Checked { text, report, codes: outputs.iter().map(|output| output.status.code()).collect(), stderr }
    }

    fn check(&self, ranks: usize, variables: impl Fn(usize) -> String) -> Checked {
        self.finish((0..ranks).map(|rank| self.start((rank, ranks), &variables(rank))).collect())
    }
}

impl Checked {
    fn pairs(&self) -> &[Value] {
        self.report["pairs"].as_array().unwrap()
    }

    /// A row of marks for each rank. Ranks that share cores may be marked slow at any time.
    fn matrix(&self) -> Vec<String> {
        let rows = self.text.lines().skip_while(|line| !line.starts_with("from \\ to")).skip(1);
        rows.take_while(|row| !row.is_empty()).map(|row| row.split_whitespace().skip(1).collect()).collect()
    }

    /// A field of each pair, as a row of words for each rank.
    fn table(&self, field: &str) -> Vec<String> {
        let words = Vec::from_iter(self.pairs().iter().map(|pair| pair[field].as_str().unwrap_or("-")));
        words.chunks(self.codes.len()).map(|row| row.join(" ")).collect()
    }

    fn assert_ends_with(&self, code: i32) {
        assert!(self.codes.iter().all(|&ended| ended == Some(code)), "{:?}", self.codes);
        assert_eq!(self.report["passed"], code == 0);
    }

    fn assert_passed(&self) {
        self.assert_ends_with(0);
        for pair in self.pairs() {
            assert!(pair["signals_checked"].as_u64() >= Some(4) && pair["put_gb_per_s"].as_f64() > Some(0.0), "{pair}");
        }
    }
}

#[test]
fn hosts_with_no_nic_pass_by_mapping_and_tcp() {
    let Some(job) = Job::new() else { return };
    let checked = job.check(4, |_| "PEAL_MLX5=no PEAL_VERBS=no".into());
    checked.assert_passed();
    let (first, second) = ("mapped mapped tcp tcp", "tcp tcp mapped mapped");
    assert_eq!(checked.table("data_path"), [first, first, second, second]);
    assert_eq!(checked.report["ranks"][3]["host"], "second");
    assert!(checked.text.contains("mlx5 is turned off here") && checked.text.contains("not mapped: "));
    assert!(checked.stderr[0].contains("step 4 of 4"));
}

#[test]
fn a_pair_with_no_path_is_named() {
    let Some(job) = Job::new() else { return };
    let checked = job.check(3, |rank| format!("PEAL_MLX5=no PEAL_VERBS=no PEAL_TCP={}", ["try", "no", "try"][rank]));
    checked.assert_ends_with(1);
    assert_eq!(checked.matrix(), ["?X?", "X?X", "?X?"]);
    assert!(checked.text.contains("X rank 1 to rank 2: ") && checked.text.contains("tcp is turned off here"));
    assert!(checked.text.contains("rank 1 is in each of these pairs"));
}

#[test]
fn the_other_ranks_name_one_that_cannot_start() {
    let Some(job) = Job::new() else { return };
    fs::write(job.folder.path().join("peal-check.json"), r#"{"passed": true}"#).unwrap();
    let checked = job.check(3, |rank| ["", "", "PEAL_DEVICE=7"][rank].into());
    checked.assert_ends_with(1);
    assert!(checked.report["error"].as_str().unwrap().contains("rank 2: "));
    assert!(checked.stderr[..2].iter().all(|text| text.contains("rank 2: ")), "{:?}", checked.stderr);
}

#[test]
fn a_process_of_another_job_is_turned_away() {
    let Some(job) = Job::new() else { return };
    let first = job.start((0, 2), "");
    assert_eq!(job.start((2, 3), "").wait().unwrap().code(), Some(1));
    let refusal = fs::read_to_string(job.folder.path().join("2.log")).unwrap();
    let checked = job.finish(vec![first, job.start((1, 2), "")]);
    checked.assert_passed();
    for text in [&refusal, &checked.stderr[0]] {
        assert!(text.contains("rank 0 was told of 2 ranks, and rank 2 of 3"), "{text}");
    }
}

#[test]
fn a_report_that_cannot_be_written_ends_all_ranks_before_any_step() {
    let Some(job) = Job::new() else { return };
    fs::create_dir(job.folder.path().join("peal-check.json")).unwrap();
    let checked = job.check(2, |_| String::new());
    assert_eq!(checked.codes, [Some(1); 2]);
    assert!(checked.stderr.iter().all(|text| text.contains("writing peal-check.json") && !text.contains("step")));
}
