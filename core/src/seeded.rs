//! Property tests draw the same cases on every run.

use proptest::test_runner::{Config, RngSeed};

pub(crate) fn config() -> Config {
    Config { rng_seed: RngSeed::Fixed(0x7065_616c), cases: 512, failure_persistence: None, ..Config::default() }
}
