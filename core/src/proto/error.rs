//! The one error type of the host side.

use alloc::string::{String, ToString};
use core::fmt::Display;

use crate::Status;

/// The result of a host call.
pub type Result<T, E = Error> = core::result::Result<T, E>;

/// A [`Status`] for programs, and a message for people that names the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    status: Status,
    message: String,
}

impl Error {
    /// An error with this status and message.
    #[cold]
    #[inline(never)]
    pub fn new(status: Status, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    /// The kind of failure.
    pub fn status(&self) -> Status {
        self.status
    }

    /// The same error, with what was being done put before its message.
    #[must_use]
    #[cold]
    #[inline(never)]
    pub fn during(self, action: impl Display) -> Self {
        Self::new(self.status, format_args!("{action}: {}", self.message))
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self::new(status, status)
    }
}

impl From<core::convert::Infallible> for Error {
    fn from(never: core::convert::Infallible) -> Self {
        match never {}
    }
}

/// The result of trying one of several ways to do something.
#[cfg(all(feature = "std", not(loom)))]
pub(crate) type Attempt<T> = Result<T, Refusal>;

/// Why one of several ways was not taken. `?` makes an [`Error`] fatal.
#[cfg(all(feature = "std", not(loom)))]
pub(crate) enum Refusal {
    /// The next way may work.
    Skip(Error),
    /// No other way is to be tried.
    Fatal(Error),
}

#[cfg(all(feature = "std", not(loom)))]
impl<E: Into<Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self::Fatal(error.into())
    }
}
