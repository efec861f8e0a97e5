//! What needs no object.

use std::ffi::c_char;

use peal::{Path, Status};

use crate::boundary;

/// A `Status` that has yet to be checked. The header shows it as `peal_status_t`.
pub type StatusCode = u32;
/// A `Path` that has yet to be checked. The header shows it as `peal_path_t`.
pub type PathCode = u32;

/// The library's release, as "major.minor.patch". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn peal_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Names the cause of the calling thread's latest failed host call; empty if there was none. The string is valid until
/// that thread's next failure, or its end. A call that succeeds leaves it alone.
#[unsafe(no_mangle)]
pub extern "C" fn peal_last_error() -> *const c_char {
    boundary::last_error()
}

/// A few words for a status, or "unknown status". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn peal_status_string(status: StatusCode) -> *const c_char {
    let known = Status::from_code(status);
    if known as u32 == status { known.describe() } else { c"unknown status" }.as_ptr()
}

/// A path's name, such as "mapped", or "unknown path". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn peal_path_string(path: PathCode) -> *const c_char {
    Path::from_code(path).map_or(c"unknown path", peal::internals::c_name).as_ptr()
}
