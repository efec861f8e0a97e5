//! What a case asks of a worker. Each command has one answer, a `Result<T, Refusal>`, whose `T` is noted with it.

use std::io::{self, Read, Write};
use std::time::Duration;

use peal::Status;
use peal_test_kernels::{RawHandle, Shape, Step};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A worker names contexts and launches by number, and other objects by their handles.
#[derive(Serialize, Deserialize)]
pub enum Command {
    /// `(String, Vec<u32>, Vec<u32>)`: a GPU's name, the GPUs that ranks take, and those that map each other's memory.
    FindGpu,
    /// `(u32, Vec<u8>)`: a context, and its address.
    Open {
        settings: Vec<(String, String)>,
        first_index: u32,
    },
    /// `(RawHandle, u32)`: a peer, and its queued path.
    Connect {
        context: u32,
        address: Vec<u8>,
    },
    /// Starts to form a group, which [`Command::Gather`] then drives.
    StartGroup {
        context: u32,
        rank: u32,
        size: u32,
    },
    /// Starts to make a window of the context's group, which [`Command::Gather`] then drives.
    StartWindow {
        context: u32,
        bytes: u64,
    },
    /// [`Gathering`]: ends the context's last all-gather with these bytes, if it is in one.
    Gather {
        context: u32,
        all: Option<Vec<u8>>,
    },
    PauseProxy {
        context: u32,
        paused: bool,
    },
    Abort {
        context: u32,
        aborted: bool,
    },
    /// `(RawHandle, u64)`: a region of zeros, and its address.
    Allocate {
        context: u32,
        memory: Memory,
        bytes: u64,
    },
    /// The same, after freeing the memory at `address`.
    Reallocate {
        context: u32,
        address: u64,
        memory: Memory,
        bytes: u64,
    },
    /// `Vec<u8>`.
    Key(RawHandle),
    /// `ByteBuf`.
    Read {
        region: RawHandle,
        offset: u64,
        bytes: u64,
    },
    Write {
        region: RawHandle,
        offset: u64,
        bytes: Vec<u8>,
    },
    Deregister(RawHandle),
    Destroy(RawHandle),
    /// `(RawHandle, u32, Option<String>)`: an import, its path, and why it is not mapped.
    Import {
        peer: RawHandle,
        key: Vec<u8>,
        queued: bool,
    },
    Release(RawHandle),
    /// `Option<(u32, Refusal)>`: the first failed channel, and why.
    Failure(RawHandle),
    /// Flushes a channel of the host's, for the sake of the message.
    Flush(RawHandle, u32),
    Inject(RawHandle, Fault),
    Disconnect(RawHandle),
    /// `u32`: a launch.
    Launch {
        context: u32,
        shape: Shape,
        steps: Vec<Step>,
        starts: Vec<u32>,
    },
    /// `u64`: opens a launch's gate this far, and gives its mark.
    Mailbox {
        launch: u32,
        gate: u64,
    },
    /// `Report`.
    Join(u32),
    /// Queues steps on the context's stream.
    Enqueue {
        context: u32,
        steps: Vec<Step>,
    },
    /// Captures steps on the context's stream in a graph, which [`Command::Replay`] then launches there.
    Capture {
        context: u32,
        steps: Vec<Step>,
    },
    Replay(u32),
    /// Prepares the two lists for the step of a list, and keeps them for all steps with that list.
    Prepare(Box<Step>),
    /// `u64`: the pieces of the context's copies that went through host memory.
    CountBounced(u32),
    /// `Vec<(String, bool, usize)>`: each peer's name, whether it is evicted, and how many regions it has mapped.
    Peers(u32),
    /// Evicts the context's peer of that name.
    Evict(u32, String),
    /// `String`.
    Diagnose(u32),
    /// `[u64; 4]`: a channel's requests that are posted, completed and deferred, and its bytes.
    Counters(RawHandle, u32),
    /// Waits for the context's stream, and takes its failure.
    Drain {
        context: u32,
    },
    /// Destroys a clone of the context, which leaves it usable.
    DestroyContext(u32),
    /// Starts a thread on a driver call that waits for the kernels on a context's GPU.
    Obstruct(u32, Obstacle),
    /// `bool`: whether that thread is still in its call.
    IsObstructed,
    /// `u64`.
    CountAllocations,
    /// `u64`: the bytes that are allocated now.
    CountHeap,
    /// `(usize, usize)`: open files, and shared mappings.
    CountHeld,
    /// `u64`: the free bytes of a context's GPU.
    CountFreeOnGpu(u32),
    /// Releases every import, and disconnects every peer.
    Detach,
    /// Drops everything.
    Reset,
}

/// How far a rank has come in a collective call.
#[derive(Serialize, Deserialize)]
pub enum Gathering {
    /// It is in an all-gather, with these bytes.
    Part(Vec<u8>),
    /// The group, and each of its peers with its queued path.
    Formed(RawHandle, Vec<(RawHandle, u32)>),
    /// A window's handle, its table, its region with that one's address, and the path of each import.
    Window([u64; 6], RawHandle, (RawHandle, u64), Vec<u32>),
}

/// Where a region's memory comes from. All but the first two are the application's own, and are registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Memory {
    /// `Context::alloc`.
    Allocated,
    /// `Context::alloc_host`.
    AllocatedHost,
    /// Ordinary host memory.
    Heap,
    /// `cuMemAlloc`.
    Plain,
    /// `cuMemAllocAsync`, from the default pool.
    DefaultPool,
    /// The same from a pool that can be exported by file descriptor.
    SharedPool,
    /// Handles of 20 MiB side by side, which can be exported likewise. The region starts inside the first.
    Handles,
}

/// What a loopback link can be made to do.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Fault {
    Delay(Duration),
    Pause,
    Resume,
    Cut,
    FailRequest(u64),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Obstacle {
    Free,
    FirstLaunch,
}

/// An error of peal's, on its way through the pipe.
#[derive(Serialize, Deserialize)]
pub struct Refusal {
    code: u32,
    pub message: String,
}

impl Refusal {
    pub fn status(&self) -> Status {
        Status::from_code(self.code)
    }
}

impl From<peal::Error> for Refusal {
    fn from(error: peal::Error) -> Self {
        Self { code: error.status() as u32, message: error.to_string() }
    }
}

impl std::fmt::Debug for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}: {}", self.status(), self.message)
    }
}

pub fn send(pipe: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
    pipe.write_all(&[&(body.len() as u32).to_le_bytes(), &body[..]].concat())
}

pub fn receive<T: DeserializeOwned>(pipe: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    pipe.read_exact(&mut length)?;
    let mut body = vec![0; u32::from_le_bytes(length) as usize];
    pipe.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}
