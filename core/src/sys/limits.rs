//! The limit to raise when the system refuses a resource, with its present value.

use std::fs;

use rustix::process::{Resource, getrlimit};

use crate::{Config, Error, Status};

impl From<std::collections::TryReserveError> for Error {
    fn from(_: std::collections::TryReserveError) -> Self {
        std::io::Error::from_raw_os_error(libc::ENOMEM).into()
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        let out_of_memory = error.kind() == std::io::ErrorKind::OutOfMemory;
        let status = if out_of_memory { Status::OutOfMemory } else { Status::System };
        match error.raw_os_error().and_then(behind) {
            Some(limit) => Self::new(status, format_args!("{error}; {limit}")),
            None => Self::new(status, error),
        }
    }
}

/// What to change, if a limit causes this `errno`.
fn behind(errno: i32) -> Option<String> {
    Some(match errno {
        libc::EMFILE | libc::ETOOMANYREFS => descriptors(),
        libc::ENFILE => format!("raise the host's fs.file-max{}", which_is("/proc/sys/fs/file-max")),
        libc::EFBIG => format!("raise `ulimit -f`, which is {} KiB", getrlimit(Resource::Fsize).current? >> 10),
        libc::ENOMEM => memory(),
        _ => return None,
    })
}

pub(crate) fn descriptors() -> String {
    let limit = getrlimit(Resource::Nofile).current.map_or("unlimited".into(), |limit| limit.to_string());
    format!("raise `ulimit -n`, which is {limit}")
}

/// The system gives one error for all of these, so each that is set is named.
fn memory() -> String {
    let set = [(Resource::As, "-v"), (Resource::Data, "-d")].into_iter().filter_map(|(resource, option)| {
        Some(format!("`ulimit {option}`, which is {} KiB", getrlimit(resource).current? >> 10))
    });
    let mut limits = Vec::from_iter(set);
    if limits.is_empty() {
        limits.push(format!("the host's memory or vm.max_map_count{}", which_is("/proc/sys/vm/max_map_count")));
    }
    format!("raise {}", limits.join(", and "))
}

fn which_is(path: &str) -> String {
    fs::read_to_string(path).map_or(String::new(), |value| format!(", which is {}", value.trim()))
}

/// Adds the settings to lower, if making a context ran out of memory.
pub(crate) fn name_settings(error: Error, config: &Config) -> Error {
    const SIZES: [&str; 8] = ["peers", "channels", "queue_depth", "regions", "imports", "requests", "staging", "inbox"];
    if error.status() != Status::OutOfMemory {
        return error;
    }
    let sizes = Config::settings().iter().filter(|setting| SIZES.contains(&setting.name()));
    let sizes = Vec::from_iter(sizes.map(|setting| format!("{}={}", setting.variable(), setting.value(config))));
    Error::new(error.status(), format_args!("{error}; a context takes less with lower {}", sizes.join(", ")))
}
