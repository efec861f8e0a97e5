//! A failed driver call.

use std::fmt;

use super::Sharing;
use crate::{Error, Result, Status};

/// The result of a driver call.
pub type DriverResult<T = ()> = Result<T, DriverError>;

/// A `CUresult`. It is not an enum because a newer driver may return any number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub u32);

macro_rules! codes {
    ($($name:ident = $number:literal,)*) => {
        impl Code {
            $(#[doc = concat!("`CUDA_ERROR_", stringify!($name), "`")] pub const $name: Self = Self($number);)*

            fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($number => Some(stringify!($name)),)*
                    _ => None,
                }
            }
        }
    };
}

codes! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    DEINITIALIZED = 4,
    STUB_LIBRARY = 34,
    DEVICE_UNAVAILABLE = 46,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    MAP_FAILED = 205,
    ALREADY_MAPPED = 208,
    NO_BINARY_FOR_GPU = 209,
    PEER_ACCESS_UNSUPPORTED = 217,
    INVALID_PTX = 218,
    JIT_COMPILER_NOT_FOUND = 221,
    UNSUPPORTED_PTX_VERSION = 222,
    OPERATING_SYSTEM = 304,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700,
    LAUNCH_OUT_OF_RESOURCES = 701,
    PEER_ACCESS_ALREADY_ENABLED = 704,
    CONTEXT_IS_DESTROYED = 709,
    TOO_MANY_PEERS = 711,
    HOST_MEMORY_ALREADY_REGISTERED = 712,
    HOST_MEMORY_NOT_REGISTERED = 713,
    ILLEGAL_INSTRUCTION = 715,
    MISALIGNED_ADDRESS = 716,
    LAUNCH_FAILED = 719,
    NOT_PERMITTED = 800,
    NOT_SUPPORTED = 801,
    SYSTEM_NOT_READY = 802,
    SYSTEM_DRIVER_MISMATCH = 803,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    STREAM_CAPTURE_INVALIDATED = 901,
    UNKNOWN = 999,
}

impl Code {
    /// Not a code of the driver's: peal uses it when the driver is too old to have the function.
    pub const MISSING_SYMBOL: Self = Self(u32::MAX);
}

/// Which driver function failed, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DriverError {
    /// The function's name in `cuda.h`.
    pub call: &'static str,
    /// What it returned.
    pub code: Code,
}

impl DriverError {
    /// Whether this machine lacks the feature or forbids it, so that trying again is pointless.
    pub fn is_refusal(self) -> bool {
        matches!(
            self.code,
            Code::NOT_PERMITTED | Code::NOT_SUPPORTED | Code::PEER_ACCESS_UNSUPPORTED | Code::MISSING_SYMBOL
        )
    }

    /// The error for a failure to make or export memory with such handles, with the remedy.
    pub(crate) fn with_remedy(self, sharing: Sharing) -> Error {
        let error = Error::from(self);
        let status = if self.code == Code::INVALID_VALUE { Status::Unsupported } else { error.status() };
        if sharing != Sharing::Fabric || self.code == Code::OUT_OF_MEMORY {
            return Error::new(status, error);
        }
        let remedy = "fabric handles need the IMEX daemon, and access to a channel in /dev/nvidia-caps-imex-channels";
        Error::new(status, format_args!("{error}; {remedy}"))
    }

    /// The error for a call that opens a descriptor. The driver has one code for every OS error, so name the likely
    /// limit.
    pub(crate) fn with_descriptor_limit(self) -> Error {
        match self.code {
            Code::OPERATING_SYSTEM => {
                Error::new(Status::System, format_args!("{self}; {}", crate::sys::limits::descriptors()))
            }
            _ => self.into(),
        }
    }
}

impl fmt::Display for DriverError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.code, self.code.name()) {
            (Code::MISSING_SYMBOL, _) => write!(f, "the CUDA driver is too old to have {}", self.call),
            (Code(number), Some(name)) => write!(f, "{} failed with CUDA_ERROR_{name} ({number})", self.call),
            (Code(number), None) => write!(f, "{} failed with CUDA error {number}", self.call),
        }
    }
}

impl std::error::Error for DriverError {}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        let status = match error.code {
            Code::OUT_OF_MEMORY => Status::OutOfMemory,
            _ if error.is_refusal() => Status::Unsupported,
            _ => Status::Driver,
        };
        Self::new(status, error)
    }
}
