//! Runs the `peal` command.

use std::process::Command;

use serde_json::Value;

struct Ran {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

/// Runs it with these variables alone, and with any GPU hidden.
fn peal(arguments: &str, variables: &[(&str, &str)]) -> Ran {
    let mut command = Command::new(env!("CARGO_BIN_EXE_peal"));
    command.args(arguments.split(' ')).env_clear().env("CUDA_VISIBLE_DEVICES", "").envs(variables.iter().copied());
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    println!("{stdout}{stderr}");
    Ran { code: output.status.code(), stdout, stderr }
}

impl Ran {
    fn row(&self, name: &str) -> Vec<&str> {
        let mut rows = self.stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        rows.find(|words| words.first() == Some(&name)).unwrap_or_else(|| panic!("no row for {name}"))
    }
}

#[test]
fn the_demo_falls_back_to_the_cpu_and_runs_each_path() {
    let ran = peal("demo", &[]);
    assert_eq!((ran.code, ran.stderr.as_str()), (Some(0), ""));
    assert!(ran.stdout.contains("on the CPU.\nNo GPU"));
    for path in ["mapped", "loopback", "tcp"] {
        let [_, round_trip, "us", _, "GB/s", verified] = ran.row(path)[..] else { panic!("{path} did not run") };
        assert!(round_trip.parse::<f64>().unwrap() > 0.0);
        assert!(verified.parse::<u64>().unwrap() >= 3 * (256 * 1024 + 8));
    }
    assert!(ran.stdout.ends_with("Passed on mapped, loopback, tcp.\n"));
}

#[test]
fn the_demo_passes_over_a_path_that_is_off_unless_it_was_asked_for() {
    let off = [("PEAL_TCP", "no"), ("PEAL_MAPPED", "off")];
    let ran = peal("demo", &off);
    assert_eq!(ran.code, Some(0));
    assert_eq!(ran.row("tcp").join(" "), "tcp not run: turned off by PEAL_TCP");
    assert!(ran.stdout.ends_with("Passed on loopback.\n"));

    let ran = peal("demo --path tcp", &off);
    assert_eq!((ran.code, ran.stderr.as_str()), (Some(1), "peal: the demo failed on tcp\n"));
}

#[test]
fn the_demo_fails_when_it_cannot_run() {
    let ran = peal("demo --path mapped", &[("PEAL_REGIONS", "1")]);
    assert_eq!((ran.code, ran.row("mapped")[1]), (Some(1), "FAILED:"));
    assert_eq!(peal("demo --device gpu", &[]).code, Some(1));
    let ran = peal("demo", &[("PEAL_TCP", "no"), ("PEAL_MAPPED", "no"), ("PEAL_LOOPBACK", "no")]);
    assert_eq!((ran.code, ran.stderr.as_str()), (Some(1), "peal: no path is available\n"));
}

#[test]
fn mistakes_are_named() {
    let ran = peal("demo --path udp", &[]);
    assert!(ran.code == Some(2) && ran.stderr.contains("the paths are mapped, loopback, tcp"));
    let ran = peal("info", &[("PEAL_CHANNELS", "many")]);
    assert!(ran.code == Some(1) && ran.stderr.starts_with("peal: PEAL_CHANNELS cannot be \"many\""));
    let ran = peal("info --settings", &[("PEAL_CHANELS", "2"), ("PEAL_STAGING", "2048k")]);
    assert!(ran.code == Some(0) && ran.stderr.contains("the nearest is PEAL_CHANNELS"));
    assert!(ran.stdout.contains("\nPEAL_STAGING=2 MiB\n"));
}

#[test]
fn info_gives_a_reason_and_a_remedy_for_all_that_is_lacking() {
    let variables = [("PEAL_LOOPBACK", "no")];
    let (text, json) = (peal("info", &variables), peal("info --json", &variables));
    assert_eq!((text.code, json.code), (Some(0), Some(0)));
    let report: Value = serde_json::from_str(&json.stdout).unwrap();
    assert_eq!(report["settings"]["loopback"], "no");

    let mut verdicts = Vec::new();
    for row in ["paths", "features"].iter().flat_map(|section| report[section].as_array().unwrap()) {
        let (name, available) = (row["name"].as_str().unwrap(), row["available"].as_bool().unwrap());
        assert_eq!(text.row(name)[1], if available { "yes" } else { "no" });
        assert!(text.stdout.contains(row["detail"].as_str().unwrap()));
        assert_eq!(row["remedy"].is_null(), available, "{name}");
        verdicts.push(format!("{}{name}", if available { '+' } else { '-' }));
    }
    assert_eq!(
        verdicts.join(" "),
        "+mapped -loopback +tcp -verbs -mlx5 -cuda -gpu -fabric -fd-sharing -pools -gdrcopy"
    );
}

#[test]
fn no_setting_is_blamed_that_the_user_did_not_make() {
    for command in ["info", "demo"] {
        let ran = peal(command, &[]);
        let cause = |path| ran.row(path).join(" ").replacen(path, "", 1);
        assert!(!ran.stdout.contains(" is yes") && cause("mlx5") == cause("verbs"));
    }
}

#[test]
fn info_finds_that_the_listener_cannot_bind() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let ran = peal("info", &[("PEAL_LISTEN", &taken.local_addr().unwrap().to_string())]);
    assert_eq!((ran.code, ran.row("tcp")[1]), (Some(0), "no"));
}
