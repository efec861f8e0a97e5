//! Path sets: the paths for which a kernel's operations are compiled.

use crate::descriptor::DescriptorFlags;
use crate::team::Sealed;
use crate::{Status, Team};

/// The paths that a [team's](Team::with_paths) operations can take. A smaller set takes fewer registers and less code.
///
/// An import outside the set gives [`Status::OutsidePathSet`]. Only waits with [`PathSet::All`] apply what arrives by
/// `tcp` or `loopback`; beside other waits, that takes a kernel of peal's, for which the GPU must have room.
#[repr(u32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum PathSet {
    /// `mapped` alone, for signals too.
    Mapped,
    /// `mapped`, `mlx5` and `verbs`.
    MappedAndNic,
    /// Every path.
    #[default]
    All,
}

impl PathSet {
    /// The flags that a checked descriptor can have, where they matter. With a constant set, the code for the others
    /// folds away.
    #[inline(always)]
    pub(crate) fn possible(self, flags: DescriptorFlags) -> DescriptorFlags {
        let by_nic = flags.difference(DescriptorFlags::STAGED | DescriptorFlags::TWO_PATHS);
        match self {
            Self::All => flags,
            Self::MappedAndNic => by_nic,
            Self::Mapped => by_nic.difference(DescriptorFlags::RAILS),
        }
    }
}

/// A team whose operations take only some paths. [`Team::with_paths`] makes one.
#[derive(Clone, Copy, Debug)]
pub struct WithPaths<T> {
    pub(crate) team: T,
    pub(crate) paths: PathSet,
}

impl<T> Sealed for WithPaths<T> {}

impl<T: Team> Team for WithPaths<T> {
    const ALONE: bool = T::ALONE;
    const IS_THREAD: bool = T::IS_THREAD;
    const IS_BLOCK: bool = T::IS_BLOCK;
    const LOADS_IN_FLIGHT: usize = T::LOADS_IN_FLIGHT;
    const ADDRESSES_MEMORY: bool = T::ADDRESSES_MEMORY;

    #[inline(always)]
    fn paths(self) -> PathSet {
        self.paths
    }

    #[inline(always)]
    fn rank(self) -> u32 {
        self.team.rank()
    }

    #[inline(always)]
    fn size(self) -> u32 {
        self.team.size()
    }

    #[inline(always)]
    fn sync(self) {
        self.team.sync();
    }

    #[inline(always)]
    fn enter(self) {
        self.team.enter();
    }

    #[inline(always)]
    fn any(self, vote: bool) -> bool {
        self.team.any(vote)
    }

    #[inline(always)]
    fn sync_any(self, vote: bool) -> bool {
        self.team.sync_any(vote)
    }

    #[inline(always)]
    fn sync_all(self, vote: bool) -> bool {
        self.team.sync_all(vote)
    }

    #[inline(always)]
    fn sync_and_share(self, has_value: bool, value: u64) -> Option<u64> {
        self.team.sync_and_share(has_value, value)
    }

    #[inline(always)]
    fn share(self, value: u32) -> u32 {
        self.team.share(value)
    }

    #[inline(always)]
    fn share_wide(self, value: u64) -> u64 {
        self.team.share_wide(value)
    }

    #[inline(always)]
    fn agree(self, checked: Result<(), Status>) -> Result<(), Status> {
        self.team.agree(checked)
    }

    #[inline(always)]
    unsafe fn copy(self, to: u64, from: u64, bytes: u64) -> Result<(), Status> {
        // The code for every path needs the registers anyway, so only there may a warp keep more loads in flight.
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            if self.paths == PathSet::All {
                self.team.copy(to, from, bytes)
            } else {
                self.team.copy_in_few_registers(to, from, bytes, false)
            }
        }
    }

    #[inline(always)]
    unsafe fn copy_in_few_registers(self, to: u64, from: u64, bytes: u64, is_aligned: bool) -> Result<(), Status> {
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.team.copy_in_few_registers(to, from, bytes, is_aligned) }
    }

    #[inline(always)]
    unsafe fn stage(self, to: u64, from: u64, bytes: u32) -> Result<(), Status> {
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.team.stage(to, from, bytes) }
    }
}
