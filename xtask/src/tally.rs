//! Counts what passed, failed and was skipped.
//!
//! A test that cannot run prints `SKIP <name>: <reason>`, or `SKIP[hardware] <name>: <reason>` if the machine lacks
//! hardware. An ignored test is a skip too, and is for hardware if its reason begins with `hardware`.

use std::fmt;
use std::iter::Sum;

use serde::{Deserialize, Serialize};

/// A test that did not run.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Skip {
    /// Its name and the reason.
    pub text: String,
    /// Whether nothing that can be installed would let it run.
    pub hardware: bool,
}

impl Skip {
    /// The skip that a line of output announces.
    pub fn announced(line: &str) -> Option<Self> {
        // Without capture, libtest's "test name ... " comes first on the line.
        let line = line.split_once(" ... ").filter(|_| line.starts_with("test ")).map_or(line, |(_, rest)| rest);
        let rest = line.trim().strip_prefix("SKIP")?;
        let (hardware, rest) = rest.strip_prefix("[hardware]").map_or((false, rest), |rest| (true, rest));
        Some(Self { text: rest.strip_prefix(' ')?.to_owned(), hardware })
    }

    /// The ignored test that a line of libtest's output reports.
    pub fn ignored(line: &str) -> Option<Self> {
        let (name, rest) = line.strip_prefix("test ")?.split_once(" ... ignored")?;
        let reason = rest.strip_prefix(", ").unwrap_or("ignored with no reason");
        Some(Self { text: format!("{}: {reason}", name.trim()), hardware: reason.starts_with("hardware") })
    }
}

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SKIP{} {}", if self.hardware { "[hardware]" } else { "" }, self.text)
    }
}

/// The results so far.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    /// How many checks and tests passed.
    pub passed: usize,
    /// The names of those that failed.
    pub failed: Vec<String>,
    /// Those that did not run.
    pub skipped: Vec<Skip>,
}

impl Tally {
    /// Counts one check, and prints why if it failed.
    pub fn check(&mut self, name: &str, result: anyhow::Result<()>) {
        match result {
            Ok(()) => self.passed += 1,
            Err(error) => {
                println!("FAILED {name}: {error:#}");
                self.failed.push(name.to_owned());
            }
        }
    }

    /// Counts the tests in the output of `cargo test -- --show-output`.
    pub fn add_libtest(&mut self, output: &str) {
        // libtest counts a test that announces a skip as passed.
        let (mut passed, mut passed_by_skipping) = (0, 0);
        let (mut among_successes, mut uncounted_section) = (false, false);
        for line in output.lines() {
            if let Some(skip) = Skip::announced(line) {
                passed_by_skipping += usize::from(std::mem::take(&mut uncounted_section));
                self.skipped.push(skip);
            } else if let Some(skip) = Skip::ignored(line) {
                self.skipped.push(skip);
            } else if let Some(result) = line.strip_prefix("test result: ") {
                passed += result.split(' ').nth(1).and_then(|count| count.parse().ok()).unwrap_or(0);
                (among_successes, uncounted_section) = (false, false);
            } else if let Some(name) = line.strip_prefix("test ").and_then(|line| line.strip_suffix(" ... FAILED")) {
                self.failed.push(name.trim().to_owned());
            } else if matches!(line, "successes:" | "failures:") {
                (among_successes, uncounted_section) = (line == "successes:", false);
            } else if line.starts_with("---- ") && line.ends_with(" ----") {
                uncounted_section = among_successes;
            }
        }
        self.passed += passed - passed_by_skipping.min(passed);
    }

    /// Turns each skip that is not for hardware into a failure.
    pub fn forbid_avoidable_skips(&mut self) {
        let avoidable = self.skipped.extract_if(.., |skip| !skip.hardware);
        self.failed
            .extend(avoidable.map(|skip| format!("{} (in CI only a test that needs hardware may skip)", skip.text)));
    }
}

impl Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |mut total, part| {
            total.passed += part.passed;
            total.failed.extend(part.failed);
            total.skipped.extend(part.skipped);
            total
        })
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.skipped.iter().try_for_each(|skip| writeln!(f, "{skip}"))?;
        self.failed.iter().try_for_each(|name| writeln!(f, "FAILED {name}"))?;
        write!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed.len(), self.skipped.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OUTPUT: &str = "running 6 tests\ntest a ... ok\ntest b ... ok\ntest c ... FAILED\ntest d ... ignored\n\
        test e ... ignored, hardware: two GPUs\ntest f ... ok\n\nsuccesses:\n\n---- a stdout ----\n\
        SKIP[hardware] a: no GPU\nSKIP a: no compiler\n\n---- b stdout ----\nSKIPPING is no skip\n\nsuccesses:\n    a\n\n\
        failures:\n\n---- c stdout ----\npanicked\n\n\
        test result: FAILED. 3 passed; 1 failed; 2 ignored; 0 measured; 0 filtered out; finished in 0.00s\n\
        test result: ok. 10 passed; 0 failed; 0 ignored; 0 measured; 0 filtered out; finished in 0.00s\n";

    #[test]
    fn a_test_that_skips_has_not_passed() {
        let mut tally = Tally::default();
        tally.add_libtest(OUTPUT);
        assert_eq!(
            tally.to_string(),
            "SKIP d: ignored with no reason\nSKIP[hardware] e: hardware: two GPUs\nSKIP[hardware] a: no GPU\n\
             SKIP a: no compiler\nFAILED c\n12 passed, 1 failed, 4 skipped"
        );
    }

    #[test]
    fn only_skips_for_hardware_survive_in_ci() {
        let mut tally = Tally::default();
        tally.add_libtest(OUTPUT);
        tally.forbid_avoidable_skips();
        assert!(tally.to_string().ends_with("\n12 passed, 3 failed, 2 skipped"), "{tally}");
        assert!(tally.skipped.iter().all(|skip| skip.hardware));
    }

    #[test]
    fn an_uncaptured_skip_follows_the_name_of_its_test() {
        let skip = Skip::announced("test a ... SKIP[hardware] a: no NIC");
        assert_eq!(skip, Some(Skip { text: "a: no NIC".into(), hardware: true }));
    }
}
