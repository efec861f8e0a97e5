//! Two hosts, each a network namespace with a name of its own, joined by a virtual cable.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

pub const FIRST_ADDRESS: &str = "10.0.0.1";

/// Each is kept by a process that ends when its input does.
pub struct Hosts([Child; 2]);

fn enter(host: &Child, namespaces: &[&str]) -> Command {
    let mut command = Command::new("nsenter");
    command.args(["--preserve-credentials", "--user", "--target", &host.id().to_string()]).args(namespaces);
    command
}

fn start(unshare: &mut Command, name: &str) -> Option<Child> {
    let script = format!("echo {name} > /proc/sys/kernel/hostname && ip link set lo up && echo up && exec cat");
    unshare.args(["--net", "--uts", "sh", "-c", &script]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut host = unshare.spawn().ok()?;
    if BufReader::new(host.stdout.take()?).lines().next().is_some() {
        return Some(host);
    }
    host.wait().unwrap();
    None
}

impl Hosts {
    pub fn new() -> Option<Self> {
        let Some(first) = start(Command::new("unshare").args(["--user", "--map-root-user"]), "first") else {
            assert!(std::env::var_os("PEAL_TEST_REQUIRE_NAMESPACES").is_none(), "cannot make network namespaces");
            eprintln!("skipped: cannot make network namespaces");
            return None;
        };
        let second = start(enter(&first, &[]).arg("unshare"), "second").unwrap();
        let cable = format!("link add cable type veth peer name cable netns {}", second.id());
        let hosts = Self([first, second]);
        let ip = |host, arguments: &str| {
            assert!(
                hosts.command(host).arg("ip").args(arguments.split(' ')).status().unwrap().success(),
                "{arguments}"
            );
        };
        ip(0, &cable);
        for host in 0..2 {
            ip(host, &format!("address add 10.0.0.{}/24 dev cable", host + 1));
            ip(host, "link set cable up");
        }
        Some(hosts)
    }

    /// Runs the program and arguments that are added to it on one of them.
    pub fn command(&self, host: usize) -> Command {
        enter(&self.0[host], &["--net", "--uts"])
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|host| _ = host.wait());
    }
}
