//! The examples that are workloads, and run in several ways: each variant, on each path, with each kind of rank.

/// The path, and whether the ranks are threads or processes.
const SETUPS: [(&str, &str); 4] =
    [("mapped", "threads"), ("tcp", "threads"), ("mapped", "processes"), ("tcp", "processes")];

struct Variant {
    /// The example, and then what sets this variant apart, if there are several.
    name: &'static str,
    environment: &'static str,
    arguments: &'static str,
    /// For each of [`SETUPS`]. Processes that share a GPU take milliseconds over each round trip.
    iterations: [u32; 4],
}

const fn variant(name: &'static str, arguments: &'static str, iterations: [u32; 4]) -> Variant {
    Variant { name, environment: "", arguments, iterations }
}

const VARIANTS: &[Variant] = &[
    variant("moe/real", "", [1000, 100, 50, 10]),
    variant("moe/small", "--size small", [1000, 1000, 50, 20]),
    variant("moe/no-tokens", "--senders one", [1000, 10, 10, 6]),
    variant("moe/split", "--launch split", [1000, 10, 10, 6]),
    variant("moe/graph", "--launch graph", [1000, 10, 10, 6]),
    // With one channel, a peer's tokens are twice what its queue holds.
    Variant {
        environment: "PEAL_QUEUE_DEPTH=16 PEAL_CHANNELS=1",
        ..variant("moe/depth-16", "--size small", [1000, 50, 10, 10])
    },
    variant("kv", "", [100, 5, 10, 3]),
    variant("halo", "", [1000, 1000, 100, 50]),
];

/// The name and the command line of each run of an example, whose built program this is.
pub fn runs(example: &str, program: &str) -> Vec<(String, Vec<String>)> {
    let mut runs = Vec::new();
    for variant in VARIANTS.iter().filter(|variant| variant.name.split('/').next() == Some(example)) {
        for ((path, ranks), iterations) in SETUPS.into_iter().zip(variant.iterations) {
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

    #[test]
    fn a_workload_runs_in_every_way_and_another_example_once() {
        let moe = runs("moe", "/a b/moe");
        assert_eq!(moe.len(), 24);
        let (_, words) = moe.iter().find(|(name, _)| name == "example/moe/depth-16/tcp/processes").unwrap();
        assert_eq!(words[..4], ["env", "PEAL_QUEUE_DEPTH=16", "PEAL_CHANNELS=1", "/a b/moe"]);
        assert_eq!(words[4..].join(" "), "--path tcp --ranks processes --iterations 10 --size small");
        assert_eq!(runs("ring", "ring"), [("example/ring".to_owned(), vec!["ring".to_owned()])]);
    }
}
