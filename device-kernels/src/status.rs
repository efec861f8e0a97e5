//! The result of every operation, on the device and on the host.

/// What became of an operation. The numbers never change, and later releases may add more.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[must_use]
pub enum Status {
    /// It worked.
    Ok = 0,
    /// A null pointer or handle, a handle of the wrong kind or context, or a value that the call does not take.
    InvalidArgument = 1,
    /// The handle's region was deregistered, its key revoked, or its import or peer released.
    StaleHandle = 2,
    /// The offset and length leave the region.
    OutOfRange = 3,
    /// A signal or an atomic is not on an 8-byte boundary, or a packet or an aligned copy not on a 16-byte one.
    Misaligned = 4,
    /// The context has no channel of that number.
    BadChannel = 5,
    /// The deadline passed.
    TimedOut = 6,
    /// The channel has failed, and stays so until the peer is disconnected.
    ChannelFailed = 7,
    /// The peer ended, or the link to it broke.
    PeerLost = 8,
    /// The target refused a request: its region is gone, or does not hold that range.
    RemoteAccess = 9,
    /// The host aborted the wait.
    Aborted = 10,
    /// The two sides come from releases of peal that do not work together.
    VersionMismatch = 11,
    /// The peer's memory is not mapped here, so there is no pointer to it.
    NotMapped = 12,
    /// Still in use; try again later.
    Busy = 13,
    /// One of the context's capacities is used up.
    LimitReached = 14,
    /// Host or GPU memory ran out.
    OutOfMemory = 15,
    /// This machine, or this kind of memory, cannot do that.
    Unsupported = 16,
    /// No path reaches the peer.
    Unreachable = 17,
    /// The key is truncated, corrupt, or from another peer.
    BadKey = 18,
    /// The address is truncated or corrupt, or its token was refused.
    BadAddress = 19,
    /// The key's owner has revoked it.
    Revoked = 20,
    /// A setting has a value that it does not accept.
    BadSetting = 21,
    /// The CUDA driver, or another library loaded at run time, reported an error.
    Driver = 22,
    /// The operating system reported an error.
    System = 23,
    /// A bug in peal.
    Internal = 24,
    /// The import's path is not among those that the kernel was compiled for.
    OutsidePathSet = 25,
}

impl Status {
    const LAST: Self = Self::OutsidePathSet;

    /// The status with this number, or [`Status::Internal`] if there is none.
    #[inline(always)]
    pub const fn from_code(code: u32) -> Self {
        let code = if code > Self::LAST as u32 { Self::Internal as u32 } else { code };
        // SAFETY: the variants are numbered from 0 to `LAST` without a gap.
        unsafe { core::mem::transmute::<u32, Self>(code) }
    }

    /// The status that stands for `result`.
    #[inline(always)]
    pub fn of<T>(result: Result<T, Self>) -> Self {
        result.err().unwrap_or(Self::Ok)
    }

    /// An error, unless this is [`Status::Ok`].
    #[inline(always)]
    pub fn into_result(self) -> Result<(), Self> {
        if self == Self::Ok { Ok(()) } else { Err(self) }
    }

    /// A few words that say what the status means.
    pub const fn describe(self) -> &'static core::ffi::CStr {
        match self {
            Self::Ok => c"ok",
            Self::InvalidArgument => c"invalid argument",
            Self::StaleHandle => c"stale handle",
            Self::OutOfRange => c"out of range",
            Self::Misaligned => c"misaligned",
            Self::BadChannel => c"no such channel",
            Self::TimedOut => c"timed out",
            Self::ChannelFailed => c"channel failed",
            Self::PeerLost => c"peer lost",
            Self::RemoteAccess => c"refused by the target",
            Self::Aborted => c"aborted",
            Self::VersionMismatch => c"version mismatch",
            Self::NotMapped => c"not mapped",
            Self::Busy => c"busy",
            Self::LimitReached => c"limit reached",
            Self::OutOfMemory => c"out of memory",
            Self::Unsupported => c"unsupported",
            Self::Unreachable => c"unreachable",
            Self::BadKey => c"bad key",
            Self::BadAddress => c"bad address",
            Self::Revoked => c"revoked",
            Self::BadSetting => c"bad setting",
            Self::Driver => c"driver error",
            Self::System => c"system error",
            Self::Internal => c"internal error",
            Self::OutsidePathSet => c"outside the kernel's path set",
        }
    }
}

impl core::fmt::Display for Status {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.write_str(self.describe().to_str().map_err(|_| core::fmt::Error)?)
    }
}

impl core::error::Error for Status {}
