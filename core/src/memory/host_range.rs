//! Checks that ordinary host memory is really there.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

use crate::{Error, Result, Status};

/// Fails unless every byte of `range` is mapped, readable and writable.
pub(super) fn check_writable(range: &Range<u64>) -> Result<()> {
    let maps = File::open("/proc/self/maps").map_err(|error| Error::from(error).during("opening /proc/self/maps"))?;
    let mut next = range.start;
    // Paths need not be UTF-8, so the lines are bytes.
    for line in BufReader::new(maps).split(b'\n') {
        let line = line?;
        let Some((area, writable)) = parse(&String::from_utf8_lossy(&line)) else { continue };
        if area.start > next {
            break;
        }
        if area.contains(&next) {
            if !writable {
                let message = format!("the memory at {next:#x} is read-only, inaccessible or freed");
                return Err(Error::new(Status::InvalidArgument, message));
            }
            next = area.end;
        }
        if next >= range.end {
            return Ok(());
        }
    }
    Err(Error::new(Status::InvalidArgument, format_args!("no memory is mapped at {next:#x}")))
}

fn parse(line: &str) -> Option<(Range<u64>, bool)> {
    let (start, rest) = line.split_once('-')?;
    let (end, permissions) = rest.split_once(' ')?;
    Some((u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?, permissions.starts_with("rw")))
}
