//! Runs one target: under libFuzzer if `cargo xtask fuzz` built it, and otherwise on the files that it is given.
#![cfg_attr(fuzzing, no_main)]

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs};

use peal_fuzz::{TARGETS, Target};

/// The first argument ends in the target's name. For libFuzzer it is the folder of the corpus.
static CHOSEN: LazyLock<(PathBuf, &Target)> = LazyLock::new(|| {
    let folder = PathBuf::from(env::args_os().nth(1).unwrap_or_default());
    let Some(target) = TARGETS.iter().find(|target| folder.ends_with(target.name)) else {
        eprintln!("usage: peal-fuzz {} FILE...", TARGETS.map(|target| target.name).join("|"));
        std::process::exit(2);
    };
    (folder, target)
});

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(
    init: {
        let (corpus, target) = &*CHOSEN;
        for (nth, seed) in (target.seeds)().iter().enumerate() {
            fs::write(corpus.join(format!("seed-{nth}")), seed).expect("writing a seed");
        }
    },
    |input: &[u8]| {
        (CHOSEN.1.check)(input);
    }
);

#[cfg(not(fuzzing))]
fn main() -> std::io::Result<()> {
    let (_, target) = *CHOSEN;
    for file in env::args_os().skip(2) {
        let verdict = if (target.check)(&fs::read(&file)?) { "accepted" } else { "refused" };
        println!("{}: {verdict}", file.display());
    }
    Ok(())
}
