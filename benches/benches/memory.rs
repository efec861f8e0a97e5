//! What a rank adds to its process's memory as it gains peers and regions. The target is in the same process, so
//! what it sets up for the rank's connections and imports counts too.

mod rig;

use std::error::Error;
use std::process::Command;
use std::{env, fs};

use peal::Path;

use self::rig::{Rank, SCALES, Scale, Target};

/// Each scale is measured in a process of its own, which has no freed memory to use again.
const CHILD: &str = "--scale=";

fn resident_kib() -> Result<i64, Box<dyn Error>> {
    let status = fs::read_to_string("/proc/self/status")?;
    let field = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).ok_or("no VmRSS")?;
    Ok(field.trim().trim_end_matches(" kB").parse()?)
}

fn measure(scale: Scale) -> Result<(), Box<dyn Error>> {
    let target = Target::new(scale)?;
    let before = resident_kib()?;
    let rank = Rank::new(scale, &target, Path::Loopback)?;
    let connected = resident_kib()? - before;
    (0..rank.context.config().channels).try_for_each(|channel| rank.lap(channel))?;
    let (Scale { peers, regions }, used) = (scale, resident_kib()? - before);
    println!("memory/{peers} peers/{regions} regions: {connected} KiB connected, {used} KiB with every queue used");
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    if let Some(index) = env::args().find_map(|argument| argument.strip_prefix(CHILD).map(str::parse::<usize>)) {
        return measure(*SCALES.get(index?).ok_or("no such scale")?);
    }
    for index in 0..SCALES.len() {
        if !Command::new(env::current_exe()?).arg(format!("{CHILD}{index}")).status()?.success() {
            return Err("a measurement failed".into());
        }
    }
    Ok(())
}
