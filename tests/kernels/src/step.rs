//! One instruction of a program.

/// The bits of a handle of any kind, so that a case can pass the wrong one.
pub type RawHandle = [u64; 2];

/// What a step does. Those down to `StoreThrough` call the operation of that name.
#[repr(u32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(not(target_arch = "nvptx64"), derive(serde::Serialize, serde::Deserialize))]
#[allow(missing_docs)]
pub enum Op {
    #[default]
    Put,
    Get,
    PutSignal,
    /// Of the `bytes` elements at `local`. Here and below the signal is optional. For the host and a stream, the list is
    /// in host memory, and `remote` is the peer. The host uses prepared lists with `mode`, adds the notification `value`
    /// unless that is 0, and waits for `other` nanoseconds unless that is 0. A stream takes `value` of the pages, by two
    /// arrays of indices at `window`.
    PutList,
    GetList,
    /// Of `other` elements, which are as far apart as the places' strides.
    PutStrided,
    PutValue,
    /// It sets the signal to `other`.
    PutValueSignal,
    /// From the memory at the place `signal`, through `local`.
    PutShared,
    /// Writes the pattern with the seed `value` where `put_pointer` says.
    FillInPlace,
    /// With the flag `other`.
    PutPacket,
    /// For the flag `value`.
    WaitPacket,
    SignalAdd,
    SignalSet,
    FetchAdd,
    CompareSwap,
    Flush,
    FlushGroup,
    /// Sends `value` to the peer.
    Notify,
    /// Waits for the context of `local` to have a notification, and returns it.
    TakeNotification,
    /// Of the number `mode`.
    Barrier,
    /// With a handle in `remote`, it names that peer. On a stream, with a handle in `signal`, that is its count.
    Wait,
    /// With the mask `bytes`.
    WaitAny,
    /// Returns this rank's number in the step's window, plus 256 for each rank.
    WindowShape,
    /// Waits for the first word of the step's window to reach `value`.
    WindowWait,
    Read,
    Reset,
    /// Stores `value` through a peer pointer.
    StoreThrough,
    /// The threads of a block whose index is under `bytes` store that plus 1 in their word at `local`. A new team of
    /// the level `mode` is made between the test and the store, and then makes a fetch-add.
    Diverge,
    /// Reads a signal in a loop until it has reached `value`, for at most `other` nanoseconds.
    Poll,
    /// Writes the pattern with the seed `value`, from the position `other`.
    Fill,
    /// Compares with the same.
    Verify,
    /// Adds 1 to the launch's counter, after all that the team has done.
    Arrive,
    /// Waits for the launch's counter to reach `value`.
    Await,
    /// Shows `value` to the host.
    Mark,
    /// Waits for the host to open the gate as far as `value`.
    Gate,
    /// Ends a loop of `bytes` turns over the `mode` steps before it. Loops do not nest.
    Repeat,
}

/// A number that grows with each turn of a loop.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(not(target_arch = "nvptx64"), derive(serde::Serialize, serde::Deserialize))]
pub struct Series {
    /// Its value in the first turn, and outside a loop.
    pub first: u64,
    /// What each turn adds, wrapping.
    pub stride: u64,
}

impl Series {
    /// Its value in a turn.
    #[inline(always)]
    pub fn at(&self, turn: u64) -> u64 {
        self.first.wrapping_add(self.stride.wrapping_mul(turn))
    }
}

impl From<u64> for Series {
    fn from(first: u64) -> Self {
        Self { first, stride: 0 }
    }
}

/// An offset in a region or an import.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(not(target_arch = "nvptx64"), derive(serde::Serialize, serde::Deserialize))]
pub struct Place {
    /// The region, the import, for a flush the peer, or for a barrier the group.
    pub handle: RawHandle,
    /// A local region's first byte, for the steps that touch memory without peal.
    pub base: u64,
    /// From the first byte.
    pub offset: Series,
}

impl Place {
    /// With a rank after it, this stands for a handle that the step's window gives.
    pub const OF_WINDOW: u64 = 1;

    /// The same place, moving on by `stride` with each turn.
    #[must_use]
    pub fn by(mut self, stride: u64) -> Self {
        self.offset.stride = stride;
        self
    }
}

/// An operation, its arguments, and what must come of it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(not(target_arch = "nvptx64"), derive(serde::Serialize, serde::Deserialize))]
pub struct Step {
    /// What to do.
    pub op: Op,
    /// The code of a `SignalOp` or a `Compare`.
    pub mode: u32,
    /// The channel.
    pub channel: u32,
    /// The flags.
    pub flags: u32,
    /// The peer's side.
    pub remote: Place,
    /// This rank's side. An atomic keeps what it fetched here, if there is one.
    pub local: Place,
    /// The signal of a put.
    pub signal: Place,
    /// The address of a window's handle.
    pub window: u64,
    /// The length.
    pub bytes: u64,
    /// The operand.
    pub value: Series,
    /// The expected value of a swap, or the nanoseconds that a wait may take.
    pub other: Series,
    /// What every thread must get back, if `checks_result`.
    pub result: Series,
    /// A bit for each status that is right.
    pub statuses: u32,
    /// Whether the operation goes through views.
    pub by_view: bool,
    /// How many path sets below the default the operation is for.
    pub fewer_paths: u8,
    /// Whether `result` counts.
    pub checks_result: bool,
}
