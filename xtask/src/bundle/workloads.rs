//! The examples that are workloads, and run in several ways: each variant, on each path, with each kind of rank.

/// The path, and whether the ranks are threads or processes.
const SETUPS: [(&str, &str); 4] =
    [("mapped", "threads"), ("tcp", "threads"), ("mapped", "processes"), ("tcp", "processes")];

/// How many iterations the workloads run. By default it is the full count, but for the bulky ones over `tcp`.
#[derive(clap::Args, Clone, Copy, Default)]
#[group(multiple = false)]
pub struct Length {
    /// Run few iterations of a workload wherever they are slow
    #[arg(long)]
    pub quick: bool,
    /// Run the workloads' full count of iterations over tcp too
    #[arg(long)]
    pub full: bool,
}

impl Length {
    /// How long a run may take.
    pub fn seconds(self) -> u32 {
        if self.quick { 60 } else { 600 }
    }
}

struct Variant {
    /// The example, and then what sets this variant apart, if there are several.
    name: &'static str,
    environment: &'static str,
    arguments: &'static str,
    /// Whether an iteration moves tens of megabytes.
    is_bulky: bool,
    /// The short counts, for each of [`SETUPS`]. Processes that share a GPU take milliseconds over each round trip. The
    /// first is the full count too.
    iterations: [u32; 4],
}

const fn variant(name: &'static str, arguments: &'static str, iterations: [u32; 4]) -> Variant {
    Variant { name, environment: "", arguments, is_bulky: false, iterations }
}

const fn bulky(name: &'static str, arguments: &'static str, iterations: [u32; 4]) -> Variant {
    Variant { is_bulky: true, ..variant(name, arguments, iterations) }
}

const VARIANTS: &[Variant] = &[
    bulky("moe/real", "", [1000, 100, 50, 10]),
    variant("moe/small", "--size small", [1000, 1000, 50, 20]),
    bulky("moe/no-tokens", "--senders one", [1000, 10, 10, 6]),
    bulky("moe/split", "--launch split", [1000, 10, 10, 6]),
    bulky("moe/graph", "--launch graph", [1000, 10, 10, 6]),
    // With one channel, a peer's tokens are twice what its queue holds.
    Variant {
        environment: "PEAL_QUEUE_DEPTH=16 PEAL_CHANNELS=1",
        ..variant("moe/depth-16", "--size small", [1000, 50, 10, 10])
    },
    bulky("kv", "", [100, 5, 10, 3]),
    variant("halo", "", [1000, 1000, 100, 50]),
    variant("allreduce", "", [1000, 100, 20, 10]),
    variant("alltoallv", "", [1000, 100, 20, 10]),
];

/// The name and the command line of each run of an example, whose built program this is.
pub fn runs(example: &str, program: &str, length: Length) -> Vec<(String, Vec<String>)> {
    let mut runs = Vec::new();
    for variant in VARIANTS.iter().filter(|variant| variant.name.split('/').next() == Some(example)) {
        for ((path, ranks), short) in SETUPS.into_iter().zip(variant.iterations) {
            let is_short = length.quick || !length.full && variant.is_bulky && path == "tcp";
            let iterations = if is_short { short } else { variant.iterations[0] };
            let arguments = format!("--path {path} --ranks {ranks} --iterations {iterations} {}", variant.arguments);
            let words = ["env"].into_iter().chain(variant.environment.split_whitespace());
            let words = words.chain([program]).chain(arguments.split_whitespace());
            runs.push((format!("example/{}/{path}/{ranks}", variant.name), words.map(str::to_owned).collect()));
        }
    }
    if runs.is_empty() { vec![(format!("example/{example}"), vec![program.to_owned()])] } else { runs }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUICK: Length = Length { quick: true, full: false };

    #[test]
    fn only_bulky_runs_over_tcp_are_short_by_default() {
        let short = |length| -> Vec<_> {
            let runs = runs("moe", "moe", length).into_iter();
            runs.filter(|(_, words)| !words.join(" ").contains("--iterations 1000")).map(|(name, _)| name).collect()
        };
        let usual = short(Length::default());
        assert_eq!(usual.len(), 8);
        assert!(usual.iter().all(|name| name.contains("/tcp/") && !name.contains("small")), "{usual:?}");
        assert_eq!(short(QUICK).len(), 17);
        assert_eq!(short(Length { quick: false, full: true }), [""; 0]);
    }

    #[test]
    fn a_workload_runs_in_every_way_and_another_example_once() {
        let moe = runs("moe", "/a b/moe", QUICK);
        assert_eq!(moe.len(), 24);
        let (_, words) = moe.iter().find(|(name, _)| name == "example/moe/depth-16/tcp/processes").unwrap();
        assert_eq!(words[..4], ["env", "PEAL_QUEUE_DEPTH=16", "PEAL_CHANNELS=1", "/a b/moe"]);
        assert_eq!(words[4..].join(" "), "--path tcp --ranks processes --iterations 10 --size small");
        assert_eq!(runs("ring", "ring", QUICK), [("example/ring".to_owned(), vec!["ring".to_owned()])]);
    }
}
