//! A few seconds of each target with no fuzzer: its seeds, and the same changes to them on every run.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::TARGETS;

#[test]
fn every_seed_is_accepted_and_garbage_is_not() {
    for target in TARGETS {
        for seed in (target.seeds)() {
            assert!((target.check)(&seed), "{}: {}", target.name, seed.escape_ascii());
        }
        assert!(!(target.check)(b"GET / HTTP/1.1\r\nHost: peal.test\r\n\r\n"), "{}", target.name);
    }
}

#[test]
fn changed_seeds_break_no_rule() {
    let byte = prop_oneof![any::<u8>(), select(b"\0\x01\x02\xff \r\n\"':=.019".as_slice())];
    // Where, how many bytes go, and which come.
    let splices = vec((any::<Index>(), 0..3_usize, vec(byte, 0..3)), 1..4);
    for target in TARGETS {
        let rng_seed = RngSeed::Fixed(1);
        let config = Config { rng_seed, cases: 1000, failure_persistence: None, ..Config::default() };
        let outcome = TestRunner::new(config).run(&(select((target.seeds)()), &splices), |(mut input, splices)| {
            for (at, gone, new) in splices {
                let at = at.index(input.len() + 1);
                input.splice(at..input.len().min(at + gone), new);
            }
            (target.check)(&input);
            Ok(())
        });
        assert!(outcome.is_ok(), "{}: {outcome:?}", target.name);
    }
}
