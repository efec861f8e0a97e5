//! Connecting the ranks. Joining again makes all of it anew, so that a rank that was given up can write nothing later.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use peal::{Communicator, Context, Error, Region, Result, Status, Window};
use peal_ep_kernels::layout::{Memory, Peer};

use crate::checks::invalid;

/// The launcher's all-gather, as [`Communicator::new`] takes it.
pub trait AllGather: FnMut(&[u8], &mut [u8]) -> Result<()> + Send + 'static {}

impl<F: FnMut(&[u8], &mut [u8]) -> Result<()> + Send + 'static> AllGather for F {}

pub(crate) fn memory(region: &Region) -> Memory {
    Memory { handle: region.handle(), address: region.as_ptr() as u64 }
}

pub(crate) struct Membership {
    // Dropped in this order.
    pub window: Window,
    group: Communicator,
    pub staging: Option<Region>,
}

impl Membership {
    /// Every rank calls this, and if one fails, all do. `open` is this rank's own part of the work. It also gives how
    /// many of the ranks are threads of this process on its device.
    pub fn join(
        context: &Context,
        (rank, ranks): (u32, u32),
        bytes: u64,
        all_gather: impl AllGather,
        open: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<(Self, u32)> {
        static PROCESS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let shared = Arc::new(Mutex::new(all_gather));
        let gather =
            move |mine: &[u8], all: &mut [u8]| shared.lock().unwrap_or_else(PoisonError::into_inner)(mine, all);
        let group = Communicator::new(context, rank, ranks, gather.clone())?;
        let mut membership = Self { window: group.alloc_window(bytes)?, group, staging: None };
        let imports = membership.window.imports();
        if let Some(other) = imports.iter().position(|import| import.len() != bytes) {
            let theirs = imports[other].len();
            return Err(invalid(format_args!(
                "rank {other} disagrees: its buffer has {theirs} bytes, and this rank's {bytes}"
            )));
        }
        let is_staged = imports.iter().any(|import| import.as_ptr().is_none());
        let opened = is_staged.then(|| context.alloc(bytes)).transpose().and_then(|staging| {
            membership.staging = staging;
            open(&membership)
        });

        let place = PROCESS.hash_one((std::process::id(), context.gpu_ordinal()));
        let mine = [place, opened.as_ref().map_or_else(Error::status, |()| Status::Ok) as u64].map(u64::to_le_bytes);
        let mut all = vec![mine; ranks as usize];
        opened.and(gather(mine.as_flattened(), all.as_flattened_mut().as_flattened_mut()))?;
        if let Some(other) = all.iter().position(|theirs| theirs[1] != mine[1]) {
            let status = Status::from_code(u64::from_le_bytes(all[other][1]) as u32);
            return Err(Error::new(status, format_args!("rank {other} failed: {status}")));
        }
        Ok((membership, all.iter().filter(|theirs| theirs[0] == mine[0]).count() as u32))
    }

    /// Each rank, and where its window is mapped or else 0.
    pub fn peers(&self) -> impl Iterator<Item = (Peer, u64)> {
        self.group.connections().iter().zip(self.window.imports()).map(|(connection, import)| {
            let peer = Peer { connection: connection.handle(), window: import.handle(), ..Peer::default() };
            (peer, import.as_ptr().map_or(0, |start| start.as_ptr() as u64))
        })
    }

    /// Delivers what was posted, and gives the first failure.
    pub fn leave(self) -> Result<()> {
        let Self { window, group, staging } = self;
        window.destroy().and(group.destroy()).and(staging.map_or(Ok(()), Region::destroy))
    }
}
