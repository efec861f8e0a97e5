//! Checks that a range of ordinary host memory is mapped, and with what protection.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

use crate::sys::cuda::MemAccess;
use crate::{Error, Result, Status};

/// A mapping, and what this process may do with it.
type Area = (Range<u64>, MemAccess);

/// The parts of `range` that cannot be written, in order. It fails unless every byte is mapped and readable.
pub(super) fn read_only_parts(range: &Range<u64>) -> Result<Vec<Range<u64>>> {
    let maps = File::open("/proc/self/maps").map_err(|error| Error::from(error).during("opening /proc/self/maps"))?;
    // Read the list only as a fallback: its cost grows with the number of mappings.
    let mut listed = None;
    let (mut next, mut parts) = (range.start, Vec::<Range<u64>>::new());
    while next < range.end {
        let area = ask(&maps, next).or_else(|_| find(listed.get_or_insert_with(|| BufReader::new(&maps)), next))?;
        match area {
            Some((area, MemAccess::ReadWrite)) => next = area.end,
            Some((area, MemAccess::Read)) => {
                let start = parts.pop_if(|last| last.end == next).map_or(next, |last| last.start);
                next = area.end;
                parts.push(start..next.min(range.end));
            }
            Some((_, MemAccess::None)) => {
                let message = format!("the memory at {next:#x} is inaccessible or freed");
                return Err(Error::new(Status::InvalidArgument, message));
            }
            None => return Err(Error::new(Status::InvalidArgument, format_args!("no memory is mapped at {next:#x}"))),
        }
    }
    Ok(parts)
}

fn access(may_read: bool, may_write: bool) -> MemAccess {
    match (may_read, may_write) {
        (true, true) => MemAccess::ReadWrite,
        (true, false) => MemAccess::Read,
        (false, _) => MemAccess::None,
    }
}

/// The area that holds `address`, from a kernel that has `PROCMAP_QUERY`: Linux 6.11 or later.
fn ask(maps: &File, address: u64) -> io::Result<Option<Area>> {
    /// `struct procmap_query`.
    #[repr(C)]
    #[derive(Default)]
    struct Query {
        size: u64,
        query_flags: u64,
        address: u64,
        start: u64,
        end: u64,
        flags: u64,
        unused: [u64; 7],
    }
    const READABLE: u64 = 1;
    const WRITABLE: u64 = 2;
    let mut query = Query { size: size_of::<Query>() as u64, address, ..Query::default() };
    // SAFETY: the query has the size that the request names, and asks for no name.
    if unsafe { libc::ioctl(maps.as_raw_fd(), libc::_IOWR::<Query>(b'f'.into(), 17), &raw mut query) } == 0 {
        return Ok(Some((query.start..query.end, access(query.flags & READABLE != 0, query.flags & WRITABLE != 0))));
    }
    let error = io::Error::last_os_error();
    if error.kind() == io::ErrorKind::NotFound { Ok(None) } else { Err(error) }
}

/// The area that holds `address`, from the unread part of `/proc/self/maps`, which is sorted by address.
fn find(list: &mut impl BufRead, address: u64) -> io::Result<Option<Area>> {
    // Paths need not be UTF-8, so the lines are bytes.
    for line in list.split(b'\n') {
        if let Some(area) = parse(&String::from_utf8_lossy(&line?)).filter(|(area, _)| area.end > address) {
            return Ok((area.0.start <= address).then_some(area));
        }
    }
    Ok(None)
}

fn parse(line: &str) -> Option<Area> {
    let (start, rest) = line.split_once('-')?;
    let (end, permissions) = rest.split_once(' ')?;
    let access = access(permissions.starts_with('r'), permissions.starts_with("rw"));
    Some((u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?, access))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A kernel with `PROCMAP_QUERY` never reaches this fallback, so it is tested directly.
    #[test]
    fn the_list_gives_each_area_in_turn_and_none_for_a_gap() {
        let mut list =
            &b"1000-2000 r--p 0 0:0 0\n2000-4000 rw-p 0 0:0 0 /\xff\n4000-5000 r-xp 0\n6000-7000 rw-s 0\n"[..];
        let found = [0x3000, 0x4000, 0x5000, 0x7000].map(|address| find(&mut list, address).unwrap());
        assert_eq!(
            found,
            [Some((0x2000..0x4000, MemAccess::ReadWrite)), Some((0x4000..0x5000, MemAccess::Read)), None, None]
        );
    }
}
