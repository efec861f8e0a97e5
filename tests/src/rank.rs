//! Ranks, and what they hold, as a case sees them. All of it lives until the case ends, unless the case says otherwise.

use std::rc::Rc;
use std::time::{Duration, Instant};

use peal::{Path, Status};
use peal_test_kernels::{Level, Place, RawHandle};

use crate::fixture::Fixture;
use crate::protocol::{Command, Fault, Memory, Refusal};
use crate::site::Site;

#[derive(Clone)]
pub struct Rank<'a> {
    pub fixture: &'a Fixture,
    pub site: Rc<Site>,
    pub context: u32,
    pub address: Vec<u8>,
    pub on_gpu: bool,
}

/// A rank's connection to a peer.
pub struct Link<'a> {
    pub handle: RawHandle,
    from: Rank<'a>,
    to: Rank<'a>,
}

pub struct Region<'a> {
    pub handle: RawHandle,
    pub address: u64,
    pub len: u64,
    rank: Rank<'a>,
}

#[derive(Clone, Copy)]
pub struct Import {
    pub handle: RawHandle,
}

impl<'a> Rank<'a> {
    /// Connects, and asserts the queued path.
    #[track_caller]
    pub fn connect(&self, to: &Self) -> Link<'a> {
        let (handle, path) = self.site.call(Command::Connect { context: self.context, address: to.address.clone() });
        assert_eq!(Path::from_code(path), Some(self.fixture.setup.queued));
        Link { handle, from: self.clone(), to: to.clone() }
    }

    #[track_caller]
    pub fn zeros(&self, bytes: u64) -> Region<'a> {
        self.zeros_in(Memory::Allocated, bytes)
    }

    #[track_caller]
    pub fn zeros_in(&self, memory: Memory, bytes: u64) -> Region<'a> {
        let (handle, address) = self.site.call(Command::Allocate { context: self.context, memory, bytes });
        Region { handle, address, len: bytes, rank: self.clone() }
    }

    /// A region that holds the pattern with this seed.
    #[track_caller]
    pub fn pattern(&self, bytes: u64, seed: u64) -> Region<'a> {
        let region = self.zeros(bytes);
        region.fill(seed);
        region
    }

    #[track_caller]
    pub fn set_aborted(&self, aborted: bool) {
        self.site.call(Command::Abort { context: self.context, aborted })
    }

    /// Polls until `done`, and fails the case if that takes too long.
    #[track_caller]
    pub fn eventually(&self, what: &str, mut done: impl FnMut() -> bool) {
        let started = Instant::now();
        while !done() {
            assert!(started.elapsed() < self.fixture.patience(), "it never happened that {what}");
            std::thread::sleep(Duration::from_micros(500));
        }
    }
}

impl Link<'_> {
    /// Imports, and asserts the fixture's path.
    #[track_caller]
    pub fn import(&self, region: &Region) -> Import {
        self.import_by(self.from.fixture.setup.path, region)
    }

    #[track_caller]
    pub fn import_by(&self, path: Path, region: &Region) -> Import {
        self.try_import(path, region.key(), false).unwrap()
    }

    /// Imports on the queued path, although the region could be mapped.
    #[track_caller]
    pub fn import_queued(&self, region: &Region) -> Import {
        self.try_import(self.from.fixture.setup.queued, region.key(), true).unwrap()
    }

    #[track_caller]
    pub fn try_import(&self, path: Path, key: Vec<u8>, queued: bool) -> Result<Import, Refusal> {
        let import = Command::Import { peer: self.handle, key, queued };
        let (handle, taken, why): (_, _, Option<String>) = self.from.site.try_call(import)?;
        assert_eq!(Path::from_code(taken), Some(path), "why not mapped: {why:?}");
        assert_eq!(why.is_some_and(|why| !why.is_empty()), path != Path::Mapped, "only a slower path has a reason");
        Ok(Import { handle })
    }

    #[track_caller]
    pub fn release(&self, import: Import) {
        self.from.site.call(Command::Release(import.handle))
    }

    #[track_caller]
    pub fn disconnect(&self) {
        self.from.site.call(Command::Disconnect(self.handle))
    }

    /// The first failed channel and its status, as the host reads them.
    #[track_caller]
    pub fn failure(&self) -> Option<(u32, Status)> {
        let (channel, why) = self.from.site.call::<Option<(u32, Refusal)>>(Command::Failure(self.handle))?;
        assert!(!why.message.is_empty());
        Some((channel, why.status()))
    }

    #[track_caller]
    pub fn inject(&self, fault: Fault) {
        self.from.site.call(Command::Inject(self.handle, fault))
    }

    /// Holds up what is queued: by pausing a loopback link, or else by stopping the peer's process, which then answers
    /// no command either.
    #[track_caller]
    pub fn set_stalled(&self, stalled: bool) {
        if Rc::ptr_eq(&self.from.site, &self.to.site) {
            self.inject(if stalled { Fault::Pause } else { Fault::Resume });
        } else {
            self.to.site.set_stopped(stalled);
        }
    }
}

impl Import {
    pub fn at(&self, offset: u64) -> Place {
        Place { handle: self.handle, base: 0, offset: offset.into() }
    }
}

impl Region<'_> {
    pub fn at(&self, offset: u64) -> Place {
        Place { handle: self.handle, base: self.address, offset: offset.into() }
    }

    #[track_caller]
    pub fn key(&self) -> Vec<u8> {
        self.rank.site.call(Command::Key(self.handle))
    }

    /// Reads from the host, which applies no arrivals.
    #[track_caller]
    pub fn read(&self, offset: u64, bytes: u64) -> Vec<u8> {
        self.rank.site.call(Command::Read { region: self.handle, offset, bytes })
    }

    #[track_caller]
    pub fn words(&self, offset: u64, count: u64) -> Vec<u64> {
        self.read(offset, count * 8).as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect()
    }

    #[track_caller]
    pub fn word(&self, offset: u64) -> u64 {
        self.words(offset, 1)[0]
    }

    #[track_caller]
    pub fn set_word(&self, offset: u64, value: u64) {
        self.rank.site.call(Command::Write { region: self.handle, offset, bytes: value.to_ne_bytes().into() })
    }

    #[track_caller]
    pub fn fill(&self, seed: u64) {
        self.rank.run(Level::Host, |host| _ = host.fill(self.at(0), self.len, seed, 0));
    }

    /// Asserts from the host that the whole region holds the pattern with this seed.
    #[track_caller]
    pub fn assert_holds(&self, seed: u64) {
        self.rank.run(Level::Host, |host| _ = host.verify(self.at(0), self.len, seed, 0));
    }

    #[track_caller]
    pub fn deregister(&self) -> Result<(), Status> {
        self.rank.site.try_call(Command::Deregister(self.handle)).map_err(|refusal| refusal.status())
    }

    /// Frees the memory of a deregistered region, allocates as much again, and registers that.
    #[track_caller]
    pub fn reallocate(&self, memory: Memory) -> Self {
        let Self { address, len, ref rank, .. } = *self;
        let (handle, address) =
            rank.site.call(Command::Reallocate { context: rank.context, address, memory, bytes: len });
        Self { handle, address, len, rank: rank.clone() }
    }
}
