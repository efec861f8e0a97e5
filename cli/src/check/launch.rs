//! Which rank this process is, and where rank 0 waits for the others.

use std::env;

use anyhow::{Context as _, Result, bail, ensure};

/// torchrun's own store has `MASTER_PORT`.
const DEFAULT_PORT: u16 = 29700;
const MOST_RANKS: u32 = 1024;

/// The variables in which a launcher gives the rank, the count of ranks, the rank within the host, and that host's count.
/// A launcher that may run inside another comes first.
const LAUNCHERS: [[&str; 4]; 4] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ["SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", ""],
];

#[derive(clap::Args)]
pub struct LaunchOptions {
    /// This process's number, from 0 [default: from torchrun, mpirun or srun]
    #[arg(long, requires = "ranks")]
    rank: Option<u32>,
    /// How many processes there are
    #[arg(long, requires = "rank")]
    ranks: Option<u32>,
    /// Rank 0's host, where the others meet it [default: from torchrun or srun, else this host; port 29700]
    #[arg(long, value_name = "HOST[:PORT]")]
    root: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Launch {
    pub rank: u32,
    pub ranks: u32,
    /// Its number among the ranks of its host, if the launcher tells.
    pub local_rank: Option<u32>,
    pub root: (String, u16),
}

/// The first of a Slurm list such as `node[03-05,09],login1`.
fn first_host(list: &str) -> String {
    let mut parts = list.split(['[', ']']);
    let mut host = String::new();
    while let Some(text) = parts.next() {
        if let Some((last, _)) = text.split_once(',') {
            return host + last;
        }
        host = host + text + parts.next().and_then(|numbers| numbers.split([',', '-']).next()).unwrap_or_default();
    }
    host
}

fn host_and_port(text: &str) -> Result<(String, u16)> {
    let text = text.trim();
    let (host, port) = match text.rsplit_once(':') {
        // More colons, with no brackets, make an IPv6 address.
        Some((host, port)) if !host.contains(':') || host.ends_with(']') => (
            host,
            port.parse().ok().filter(|&port| port != 0).with_context(|| format!("{port:?} in --root is no port"))?,
        ),
        _ => (text, DEFAULT_PORT),
    };
    ensure!(!host.is_empty(), "--root names no host");
    Ok((host.trim_matches(['[', ']']).into(), port))
}

impl Launch {
    pub fn find(options: &LaunchOptions) -> Result<Self> {
        Self::from_variables(options, |name| env::var(name).ok().filter(|value| !value.trim().is_empty()))
    }

    fn from_variables(options: &LaunchOptions, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let number = |name: &str| {
            variable(name)
                .map(|text| text.trim().parse::<u32>().with_context(|| format!("{name} is {text:?}, not a number")))
                .transpose()
        };
        let launcher = LAUNCHERS.iter().find(|[rank, ranks, ..]| variable(rank).is_some() && variable(ranks).is_some());
        let [rank, ranks, local_rank, local_ranks] = match launcher.filter(|_| options.rank.is_none()) {
            Some([rank, ranks, local_rank, local_ranks]) => {
                [number(rank)?, number(ranks)?, number(local_rank)?.or(number("SLURM_LOCALID")?), number(local_ranks)?]
            }
            None => [options.rank, options.ranks, None, options.ranks],
        };
        let (Some(rank), Some(ranks)) = (rank, ranks) else {
            bail!("start it on every rank with torchrun, mpirun or srun, or give each --rank and --ranks");
        };
        ensure!(ranks <= MOST_RANKS, "it checks at most {MOST_RANKS} ranks, not {ranks}");
        ensure!(rank < ranks, "{ranks} ranks have no rank {rank}: they count from 0");
        let known =
            || variable("MASTER_ADDR").or_else(|| variable("SLURM_STEP_NODELIST").map(|list| first_host(&list)));
        let root = match &options.root {
            Some(root) => root.clone(),
            None if local_ranks == Some(ranks) => "localhost".into(),
            None => known().context("the ranks may be on several hosts, so name rank 0's with --root")?,
        };
        Ok(Self { rank, ranks, local_rank, root: host_and_port(&root)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(root: Option<&str>, variables: &str) -> Result<Launch, String> {
        let options = LaunchOptions { rank: None, ranks: None, root: root.map(String::from) };
        let variable =
            |name: &str| variables.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()));
        Launch::from_variables(&options, variable).map_err(|error| error.to_string())
    }

    fn third_of_eight(host: &str, port: u16) -> Result<Launch, String> {
        Ok(Launch { rank: 2, ranks: 8, local_rank: Some(1), root: (host.into(), port) })
    }

    #[test]
    fn each_launcher_gives_the_rank_and_the_root() {
        let slurm = "SLURM_PROCID=2 SLURM_NTASKS=8 SLURM_LOCALID=1 SLURM_STEP_NODELIST=gpu[03-05,9],x";
        assert_eq!(find(None, slurm), third_of_eight("gpu03", 29700));
        let torchrun =
            "SLURM_PROCID=0 SLURM_NTASKS=2 RANK=2 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=a";
        assert_eq!(find(None, torchrun), third_of_eight("a", 29700));
        let mpirun = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1";
        assert!(find(None, mpirun).unwrap_err().contains("--root"));
        assert_eq!(find(None, &format!("{mpirun} OMPI_COMM_WORLD_LOCAL_SIZE=8")), third_of_eight("localhost", 29700));
        for (root, host, port) in
            [(" b:7 ", "b", 7), ("[::1]:7", "::1", 7), ("fe80::1", "fe80::1", 29700), ("[::1]", "::1", 29700)]
        {
            assert_eq!(find(Some(root), mpirun), third_of_eight(host, port));
        }
        assert!(find(Some("b:x"), mpirun).unwrap_err().contains("no port"));
        assert!(find(None, "").unwrap_err().contains("torchrun, mpirun or srun"));
        assert!(find(None, "RANK=8 WORLD_SIZE=8").unwrap_err().contains("no rank 8"));
        assert_eq!(["a,b", "r[1-2]n[07-09]", "one", "a[5],b"].map(first_host), ["a", "r1n07", "one", "a5"]);
    }
}
