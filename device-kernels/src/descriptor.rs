//! What a handle points to, and the checks that every operation makes on it.
//!
//! Descriptors live as long as their context, so a stale handle can be followed and then refused.
//!
//! Checks return no value, and are joined with `and`. For a GPU, LLVM really builds a `Result` that has a payload, on
//! each path that fails.

use core::mem::offset_of;

use static_assertions::const_assert_eq;

use crate::queue::Queue;
use crate::sys::{self, join, split};
use crate::wait::DeviceContext;
use crate::{GroupHandle, LocalHandle, PathSet, PeerHandle, RemoteHandle, Status};

/// Changes whenever a structure that device code reads does, so that a kernel built from another release's header is
/// refused.
pub const LAYOUT: u32 = 7;

/// The flags in the low bits of [`Descriptor::gen_flags`].
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DescriptorFlags(u32);

bitflags::bitflags! {
    impl DescriptorFlags: u32 {
        /// The local region is in host memory, which any consumer can read, so puts from it need no staging.
        const CONSUMER_READS = 1;
        /// Atomics on the import go through the mapping, not the send queue.
        const MAPPED_ATOMICS = 2;
        /// The import is in the posting thread's own GPU, so GPU-scope fences are enough.
        const SAME_GPU = 4;
        /// The consumer of the import's queues cannot read GPU memory, so puts from there go through staging. The flag
        /// is here and not in the queue so that a post knows it one load sooner.
        const STAGED = 8;
        /// The import is memory of this process, so it may overlap a local region. See [`Descriptor::alias`].
        const HAS_ALIAS = 16;
        /// The peer is reached both by RDMA and by messages, so each channel has two queues. It is set on the peer and
        /// on its imports.
        const TWO_PATHS = 32;
        /// The context has a NIC, which could not register the local region.
        const NIC_REFUSED = 64;
        /// The import's channels are spread over several NICs, each with keys of its own.
        const RAILS = 128;
        /// Nothing may write the local region or import. This bit is next to the generation, so that one comparison
        /// checks both.
        const READ_ONLY = 1 << (FLAG_BITS - 1);
    }
}

const FLAG_BITS: u32 = 9;
/// Generations count from 1 to this; 0 marks a descriptor that is not in use.
pub const LAST_GENERATION: u32 = u32::MAX >> FLAG_BITS;

/// The most NICs that one context uses. A channel's keys and its NIC go by its number modulo this.
pub const MAX_RAILS: usize = 4;

/// A region, an import or a peer. Each has a cache line to itself: every post reads two, and one shared line would
/// cap the whole GPU's rate.
#[repr(C, align(128))]
#[derive(Clone, Copy, Debug, Default)]
pub struct Descriptor {
    /// The address of the first byte, as WQEs carry it. For a local region, the posting thread also uses this address.
    pub address: u64,
    /// In bytes.
    pub length: u64,
    /// The [`DeviceContext`] of a local region; otherwise the peer's first [`Queue`].
    pub owner: u64,
    /// The first of `keys`, which is here so that a post needs no further load.
    pub key: u32,
    /// See [`gen_flags`].
    pub gen_flags: u32,
    /// The address at which posting threads have the import mapped, or 0.
    pub mapped: u64,
    /// With [`DescriptorFlags::HAS_ALIAS`], the address that a local region of the same memory would have.
    pub alias: u64,
    /// By channel, the lkey of a local region or the rkey of an import, for puts and gets.
    pub keys: [u32; MAX_RAILS],
    /// By channel, an import's rkey for signals and atomics. It never has relaxed ordering.
    pub signal_keys: [u32; MAX_RAILS],
}

const_assert_eq!(offset_of!(Descriptor, gen_flags), 28);
const_assert_eq!(offset_of!(Descriptor, mapped), 32);
const_assert_eq!(offset_of!(Descriptor, alias), 40);
const_assert_eq!(offset_of!(Descriptor, keys), 48);
const_assert_eq!(offset_of!(Descriptor, signal_keys), 64);

/// A descriptor's generation and flags.
pub const fn gen_flags(generation: u32, flags: DescriptorFlags) -> u32 {
    generation << FLAG_BITS | flags.bits()
}

#[derive(Clone, Copy)]
enum HandleKind {
    Group = 0,
    Local = 1,
    Remote = 2,
    Peer = 3,
}

/// The top byte of a tag: `[layout:5][for a GPU:1][kind:2]`.
#[inline(always)]
const fn type_tag(kind: HandleKind, on_gpu: bool) -> u32 {
    LAYOUT << 3 | (on_gpu as u32) << 2 | kind as u32
}

#[inline(always)]
pub(crate) fn channels_of(tag: u64) -> u32 {
    u32::from((tag >> 48) as u8) + 1
}

#[inline(always)]
pub(crate) fn have_same_context(tag: u64, other: u64) -> bool {
    ((tag ^ other) >> 32) as u16 == 0
}

/// Makes the handles of one context, for its GPU's threads or for the host's.
///
/// A tag is `[type_tag:8][channels - 1:8][context:16][generation:32]`.
#[derive(Clone, Copy, Debug)]
pub struct HandleEncoder {
    /// Whether GPU threads, and not host threads, will use the handles.
    pub on_gpu: bool,
    /// The number of channels, from 1 to 256.
    pub channels: u32,
    /// Tells the contexts of a process apart.
    pub context: u16,
}

impl HandleEncoder {
    fn tag(self, kind: HandleKind, generation: u32) -> u64 {
        join(generation, type_tag(kind, self.on_gpu) << 24 | (self.channels - 1) << 16 | u32::from(self.context))
    }

    /// The handle of the local region whose descriptor is at that address.
    pub fn local(self, descriptor: u64, generation: u32) -> LocalHandle {
        LocalHandle { descriptor, tag: self.tag(HandleKind::Local, generation) }
    }

    /// The handle of the import whose descriptor is at that address.
    pub fn remote(self, descriptor: u64, generation: u32) -> RemoteHandle {
        RemoteHandle { descriptor, tag: self.tag(HandleKind::Remote, generation) }
    }

    /// The handle of the peer whose descriptor is at that address.
    pub fn peer(self, descriptor: u64, generation: u32) -> PeerHandle {
        PeerHandle { descriptor, tag: self.tag(HandleKind::Peer, generation) }
    }
}

/// The handle of the group or the window whose tables are in this region.
pub fn group_handle(LocalHandle { descriptor, tag }: LocalHandle) -> GroupHandle {
    GroupHandle { descriptor, tag: tag ^ (HandleKind::Local as u64 ^ HandleKind::Group as u64) << 56 }
}

impl GroupHandle {
    /// The address and the tag of a handle of another kind that is stale if this one is, and otherwise not valid.
    #[inline(always)]
    fn stale_as(self, kind: HandleKind) -> (u64, u64) {
        // SAFETY: `check_kind` has passed, and the crate's contract keeps the context alive.
        let is_stale = self.check_kind().is_ok() && unsafe { self.read() }.check_live().is_err();
        if is_stale { (self.descriptor, self.tag | (kind as u64) << 56) } else { (0, 0) }
    }

    /// What a window gives in place of an import that it cannot look up.
    #[inline(always)]
    pub(crate) fn no_import(self) -> RemoteHandle {
        let (descriptor, tag) = self.stale_as(HandleKind::Remote);
        RemoteHandle { descriptor, tag }
    }

    /// What a window gives in place of a peer that it cannot look up.
    #[inline(always)]
    pub(crate) fn no_peer(self) -> PeerHandle {
        let (descriptor, tag) = self.stale_as(HandleKind::Peer);
        PeerHandle { descriptor, tag }
    }
}

/// A copy of a descriptor that one thread has loaded. It has not yet been checked against the handle's generation.
#[derive(Clone, Copy)]
pub(crate) struct DescriptorSnapshot {
    /// All but its tables of keys.
    descriptor: Descriptor,
    /// Where it was loaded from.
    at: u64,
    tag: u64,
    pub paths: PathSet,
}

/// A checked range of a region or an import.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub address: u64,
    /// The address at which posting threads have this range of an import mapped, or 0.
    pub mapped: u64,
    pub key: u32,
    gen_flags: u32,
    pub paths: PathSet,
}

impl Span {
    #[inline(always)]
    pub fn empty(paths: PathSet) -> Self {
        Self { address: 0, mapped: 0, key: 0, gen_flags: 0, paths }
    }

    #[inline(always)]
    pub fn has(&self, flags: DescriptorFlags) -> bool {
        self.gen_flags & self.paths.possible(flags).0 != 0
    }

    /// Whether the posting threads copy an import's bytes themselves.
    #[inline(always)]
    pub fn is_mapped(&self) -> bool {
        (self.paths == PathSet::Mapped) | (self.mapped != 0)
    }

    /// The same word of an import, for an update that goes through its mapping.
    #[inline(always)]
    pub fn with_mapped_atomics(self) -> Self {
        Self { gen_flags: self.gen_flags | DescriptorFlags::MAPPED_ATOMICS.0, ..self }
    }

    /// Whether `DEFER` is ignored. A later operation rings the doorbell only of its own queue, so a channel with two
    /// queues defers nothing.
    #[inline(always)]
    pub fn never_defers(&self) -> bool {
        self.has(DescriptorFlags::TWO_PATHS)
    }
}

#[inline(always)]
fn check_kind(address: u64, tag: u64, kind: HandleKind) -> Result<(), Status> {
    let found = (tag >> 56) as u32;
    let other_release = found >> 3 != LAYOUT && found >> 3 != 0;
    let cause = if other_release { Status::VersionMismatch } else { Status::InvalidArgument };
    require(found == type_tag(kind, sys::ON_GPU) && address != 0, cause)
}

#[inline(always)]
pub(crate) fn require(holds: bool, otherwise: Status) -> Result<(), Status> {
    if holds { Ok(()) } else { Err(otherwise) }
}

/// Returns from the caller with the first failure among checks that have no side effects. If one thread of the team
/// fails, all return. Unlike a chain of `and`, it computes the status only when a check has failed.
macro_rules! ensure {
    ($team:expr; $($check:expr),+ $(,)?) => {
        if $team.any(!($($check.is_ok())&+)) {
            return Err(Status::of($team.agree(Ok(())$(.and($check))+)));
        }
    };
}

pub(crate) use ensure;

/// # Safety
/// `address` and `tag` are those of a handle that has passed `check_kind` for `kind`, and its context is alive.
#[inline(always)]
unsafe fn read(address: u64, tag: u64, kind: HandleKind) -> DescriptorSnapshot {
    // SAFETY: a handle of this kind points at a descriptor, which lives as long as its context.
    let ([base, length], [owner, key_and_gen_flags], [mapped, alias]) = unsafe {
        let is_import = matches!(kind, HandleKind::Remote);
        (
            sys::load_fresh_pair(address),
            sys::load_fresh_pair(address + 16),
            if is_import { sys::load_fresh_pair(address + 32) } else { [0; 2] },
        )
    };
    let ([key, gen_flags], keys, signal_keys) = (split(key_and_gen_flags), [0; MAX_RAILS], [0; MAX_RAILS]);
    let descriptor = Descriptor { address: base, length, owner, key, gen_flags, mapped, alias, keys, signal_keys };
    DescriptorSnapshot { descriptor, at: address, tag, paths: PathSet::All }
}

macro_rules! readable {
    ($($handle:ty => $kind:expr),*) => {$(
        impl $handle {
            #[inline(always)]
            pub(crate) fn check_kind(self) -> Result<(), Status> {
                check_kind(self.descriptor, self.tag, $kind)
            }

            /// Issues the descriptor's loads without using the values, so that the loads for several handles overlap.
            ///
            /// # Safety
            /// The handle has passed `check_kind`, and its context is alive.
            #[inline(always)]
            pub(crate) unsafe fn read(self) -> DescriptorSnapshot {
                // SAFETY: the caller upholds this function's contract.
                unsafe { read(self.descriptor, self.tag, $kind) }
            }
        }
    )*};
}

readable!(GroupHandle => HandleKind::Group, LocalHandle => HandleKind::Local, RemoteHandle => HandleKind::Remote, PeerHandle => HandleKind::Peer);

impl DescriptorSnapshot {
    /// The same import, for an operation that can take only `paths`. It must pass [`Self::check_data_path`] or
    /// [`Self::check_word_path`] before its spans are used.
    #[inline(always)]
    pub fn within(self, paths: PathSet) -> Self {
        Self { paths, ..self }
    }

    /// Whether its paths include the one by which the import's queues go.
    #[inline(always)]
    fn can_queue(&self) -> bool {
        let needs_proxy = self.has(DescriptorFlags::STAGED | DescriptorFlags::TWO_PATHS);
        (self.paths == PathSet::All) | ((self.paths == PathSet::MappedAndNic) & !needs_proxy)
    }

    /// Checks that its paths reach the import's bytes.
    #[inline(always)]
    pub fn check_data_path(&self) -> Result<(), Status> {
        require((self.descriptor.mapped != 0) | self.can_queue(), Status::OutsidePathSet)
    }

    /// Whether a signal on the import is an atomic through the mapping, behind one queue.
    #[inline(always)]
    pub fn maps_signals(&self) -> bool {
        self.has(DescriptorFlags::MAPPED_ATOMICS) & !self.has(DescriptorFlags::TWO_PATHS)
    }

    /// Checks that its paths reach the import's signals.
    #[inline(always)]
    pub fn check_word_path(&self) -> Result<(), Status> {
        require(self.maps_signals() | self.can_queue(), Status::OutsidePathSet)
    }

    /// In bytes.
    #[inline(always)]
    pub fn length(&self) -> u64 {
        self.descriptor.length
    }

    #[inline(always)]
    pub fn check_live(&self) -> Result<(), Status> {
        require(self.descriptor.gen_flags >> FLAG_BITS == self.tag as u32, Status::StaleHandle)
    }

    #[inline(always)]
    pub fn check_same_context(&self, other: &Self) -> Result<(), Status> {
        require(have_same_context(self.tag, other.tag), Status::InvalidArgument)
    }

    /// # Safety
    /// Both are imports.
    #[inline(always)]
    pub unsafe fn check_same_peer(&self, other: &Self) -> Result<(), Status> {
        let is_twin = || {
            // SAFETY: only a live import has a flag, and every peer has a channel 0.
            self.has(DescriptorFlags::TWO_PATHS) && unsafe { self.queue(0) }.twin_address() == other.descriptor.owner
        };
        require(self.has_same_queues(other) || is_twin(), Status::InvalidArgument)
    }

    /// Whether two imports are of one peer, by one path.
    #[inline(always)]
    pub fn has_same_queues(&self, other: &Self) -> bool {
        self.descriptor.owner == other.descriptor.owner
    }

    #[inline(always)]
    pub fn has(&self, flags: DescriptorFlags) -> bool {
        self.descriptor.gen_flags & flags.0 != 0
    }

    /// Checks a range that is to be read, or with `is_written` changed.
    #[inline(always)]
    pub fn check_access(&self, offset: u64, bytes: u64, is_written: bool) -> Result<(), Status> {
        let (length, is_live) = (self.descriptor.length, self.check_live().is_ok());
        let is_allowed = if is_written {
            self.descriptor.gen_flags / DescriptorFlags::READ_ONLY.0 == (self.tag as u32) << 1
        } else {
            is_live
        };
        let cause = if is_allowed { Status::OutOfRange } else { Status::InvalidArgument };
        let fits = (offset <= length) & (bytes <= length.wrapping_sub(offset));
        require(is_allowed & fits, if is_live { cause } else { Status::StaleHandle })
    }

    #[inline(always)]
    pub fn check_read(&self, offset: u64, bytes: u64) -> Result<(), Status> {
        self.check_access(offset, bytes, false)
    }

    #[inline(always)]
    pub fn check_write(&self, offset: u64, bytes: u64) -> Result<(), Status> {
        self.check_access(offset, bytes, true)
    }

    /// How far an import's byte at `offset` lies past a local region's at `local_offset`, if it has an alias.
    #[inline(always)]
    pub fn distance(&self, offset: u64, local: &Self, local_offset: u64) -> u64 {
        self.descriptor.alias.wrapping_add(offset).wrapping_sub(local.descriptor.address.wrapping_add(local_offset))
    }

    /// Refuses a copy between checked ranges of an import and a local region that overlap, since its bytes move in no
    /// order. One from a range to itself changes nothing, and passes.
    #[inline(always)]
    pub fn check_apart(&self, offset: u64, local: &Self, local_offset: u64, bytes: u64) -> Result<(), Status> {
        if !self.has(DescriptorFlags::HAS_ALIAS) {
            return Ok(());
        }
        let distance = self.distance(offset, local, local_offset);
        require((distance == 0) | (distance.min(distance.wrapping_neg()) >= bytes), Status::InvalidArgument)
    }

    /// Checks the 8-byte word of a signal or an atomic. WQE addresses and mappings keep a region's alignment.
    #[inline(always)]
    pub fn check_word(&self, offset: u64, is_written: bool) -> Result<(), Status> {
        let aligned = self.descriptor.address.wrapping_add(offset).is_multiple_of(8);
        self.check_access(offset, 8, is_written).and(require(aligned, Status::Misaligned))
    }

    #[inline(always)]
    pub fn check_channel(&self, channel: u32) -> Result<(), Status> {
        require(channel < self.channels(), Status::BadChannel)
    }

    /// The range at an `offset`. It may be used only once that has been checked.
    #[inline(always)]
    pub fn span(&self, offset: u64) -> Span {
        let Descriptor { address, key, gen_flags, mapped, .. } = self.descriptor;
        Span {
            address: address.wrapping_add(offset),
            mapped: if mapped == 0 { 0 } else { mapped.wrapping_add(offset) },
            key,
            gen_flags,
            paths: self.paths,
        }
    }

    #[inline(always)]
    fn load_key(&self, table_offset: usize, channel: u32) -> u32 {
        // SAFETY: the word is in one of the descriptor's tables.
        unsafe { sys::load_fresh(self.at + u64::from(table_offset as u32 + channel % MAX_RAILS as u32 * 4)) }
    }

    /// Whether it is an import whose keys depend on the channel.
    #[inline(always)]
    pub fn has_rails(&self) -> bool {
        (self.paths != PathSet::Mapped) & self.has(DescriptorFlags::RAILS)
    }

    /// The key for puts and gets on a channel of an import that [has rails](Self::has_rails).
    #[inline(always)]
    pub fn key_on(&self, channel: u32) -> u32 {
        self.load_key(offset_of!(Descriptor, keys), channel)
    }

    /// The span of a word of an import, for a signal or an atomic that is posted on this channel.
    #[inline(always)]
    pub fn word(&self, offset: u64, channel: u32) -> Span {
        let is_mapped = self.paths == PathSet::Mapped;
        Span {
            key: if is_mapped { 0 } else { self.load_key(offset_of!(Descriptor, signal_keys), channel) },
            ..self.span(offset)
        }
    }

    #[inline(always)]
    pub fn channels(&self) -> u32 {
        channels_of(self.tag)
    }

    /// # Safety
    /// This is an import or a peer that was found live, and `channel` has been checked.
    #[inline(always)]
    pub unsafe fn queue<'a>(&self, channel: u32) -> &'a Queue {
        // SAFETY: a peer has a queue for each channel, side by side, for as long as its context lives.
        unsafe { &*(self.descriptor.owner as *const Queue).add(channel as usize) }
    }

    /// # Safety
    /// This is a local region, and was found live.
    #[inline(always)]
    pub unsafe fn context<'a>(&self) -> &'a DeviceContext {
        // SAFETY: the caller upholds this function's contract.
        unsafe { &*(self.descriptor.owner as *const DeviceContext) }
    }
}
