//! The examples that are workloads, and run in several ways: on each path, with each kind of rank.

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

struct Workload {
    example: &'static str,
    /// Whether an iteration moves tens of megabytes.
    is_bulky: bool,
    /// The short counts, for each of [`SETUPS`]. Processes that share a GPU take milliseconds over each round trip. The
    /// first is the full count too.
    iterations: [u32; 4],
}

const WORKLOADS: &[Workload] = &[
    Workload { example: "kv", is_bulky: true, iterations: [100, 5, 10, 3] },
    Workload { example: "halo", is_bulky: false, iterations: [1000, 1000, 100, 50] },
    Workload { example: "allreduce", is_bulky: false, iterations: [1000, 100, 20, 10] },
    Workload { example: "alltoallv", is_bulky: false, iterations: [1000, 100, 20, 10] },
];

/// The name and the command line of each run of an example, whose built program this is.
pub fn runs(example: &str, program: &str, length: Length) -> Vec<(String, Vec<String>)> {
    let Some(workload) = WORKLOADS.iter().find(|workload| workload.example == example) else {
        return vec![(format!("example/{example}"), vec![program.to_owned()])];
    };
    let runs = SETUPS.into_iter().zip(workload.iterations).map(|((path, ranks), short)| {
        let is_short = length.quick || !length.full && workload.is_bulky && path == "tcp";
        let iterations = if is_short { short } else { workload.iterations[0] }.to_string();
        let words = [program, "--path", path, "--ranks", ranks, "--iterations", &iterations];
        (format!("example/{example}/{path}/{ranks}"), words.map(str::to_owned).to_vec())
    });
    runs.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUICK: Length = Length { quick: true, full: false };

    #[test]
    fn only_bulky_runs_over_tcp_are_short_by_default() {
        let counts = |example, length| {
            runs(example, "", length).into_iter().map(|(_, words)| words[6].clone()).collect::<Vec<_>>()
        };
        assert_eq!(counts("kv", Length::default()), ["100", "5", "100", "3"]);
        assert_eq!(counts("halo", Length::default()), ["1000"; 4]);
        assert_eq!(counts("halo", QUICK), ["1000", "1000", "100", "50"]);
        assert_eq!(counts("kv", Length { quick: false, full: true }), ["100"; 4]);
    }

    #[test]
    fn a_workload_runs_in_every_way_and_another_example_once() {
        let (name, words) = &runs("kv", "/a b/kv", QUICK)[3];
        assert_eq!((&**name, &*words[0]), ("example/kv/tcp/processes", "/a b/kv"));
        assert_eq!(words[1..].join(" "), "--path tcp --ranks processes --iterations 3");
        assert_eq!(runs("ring", "ring", QUICK), [("example/ring".to_owned(), vec!["ring".to_owned()])]);
    }
}
