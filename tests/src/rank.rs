//! Ranks, and what they hold, as a case sees them. All of it lives until the case ends, unless the case says otherwise.

use std::rc::Rc;
use std::time::{Duration, Instant};

use peal::{Path, Status};
use peal_test_kernels::{Level, Place, RawHandle};

use crate::fixture::Fixture;
use crate::protocol::{Command, Fault, Gathering, Memory, Obstacle, Refusal};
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

/// A rank's place in a group.
pub struct Member<'a> {
    pub rank: Rank<'a>,
    pub group: RawHandle,
    /// To each rank, this one included.
    pub links: Vec<Link<'a>>,
}

/// Forms a group, with the case as its all-gather, and asserts the queued path of each connection.
#[track_caller]
pub fn form_group<'a, const N: usize>(ranks: [&Rank<'a>; N]) -> [Member<'a>; N] {
    for (rank, Rank { site, context, .. }) in (0..).zip(ranks) {
        site.call::<()>(Command::StartGroup { context: *context, rank, size: N as u32 });
    }
    let mut formed = gather(ranks).into_iter();
    ranks.map(|rank| {
        let Some(Gathering::Formed(group, peers)) = formed.next() else { panic!("no group was formed") };
        let links = peers.into_iter().zip(ranks).map(|(peer, to)| rank.link(peer, to)).collect();
        Member { rank: rank.clone(), group, links }
    })
}

/// Is the all-gather of a collective call that the ranks have started, and gives what it made on each.
#[track_caller]
fn gather<const N: usize>(ranks: [&Rank; N]) -> Vec<Gathering> {
    let (mut all, mut made) = (None, Vec::new());
    while made.is_empty() {
        let mut parts = Vec::new();
        for rank in ranks {
            match rank.site.call(Command::Gather { context: rank.context, all: all.clone() }) {
                Gathering::Part(part) => parts.extend(part),
                outcome => made.push(outcome),
            }
        }
        all = Some(parts);
    }
    assert_eq!(made.len(), N, "every rank makes as many all-gathers");
    made
}

/// A rank's share of a window.
pub struct Window<'a> {
    /// The address of its handle, in the rank's memory.
    pub handle: u64,
    pub region: Region<'a>,
    /// The region whose end makes the handle stale.
    pub table: Region<'a>,
}

/// Makes a window with so many bytes on each rank, and asserts the path of each import.
#[track_caller]
pub fn make_window<'a, const N: usize>(members: &[Member<'a>; N], bytes: [u64; N]) -> [Window<'a>; N] {
    let ranks = members.each_ref().map(|member| &member.rank);
    for (Rank { site, context, .. }, bytes) in ranks.into_iter().zip(bytes) {
        site.call::<()>(Command::StartWindow { context: *context, bytes });
    }
    let mut made = gather(ranks).into_iter().zip(bytes);
    ranks.map(|rank| {
        let Some((Gathering::Window(words, table, (handle, address), paths), len)) = made.next() else {
            panic!("no window was made")
        };
        assert_eq!(paths, [rank.fixture.setup.path as u32; N]);
        let copy = rank.zeros(48);
        (0..).zip(words).for_each(|(nth, word)| copy.set_word(8 * nth, word));
        let table = Region { handle: table, address: 0, len: 0, rank: rank.clone() };
        Window { handle: copy.address, region: Region { handle, address, len, rank: rank.clone() }, table }
    })
}

impl<'a> Rank<'a> {
    /// Connects, and asserts the queued path.
    #[track_caller]
    pub fn connect(&self, to: &Self) -> Link<'a> {
        self.try_connect(to).unwrap()
    }

    #[track_caller]
    pub fn try_connect(&self, to: &Self) -> Result<Link<'a>, Refusal> {
        Ok(self.link(self.site.try_call(Command::Connect { context: self.context, address: to.address.clone() })?, to))
    }

    #[track_caller]
    fn link(&self, (handle, path): (RawHandle, u32), to: &Self) -> Link<'a> {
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

    /// What destroying its context returns. The context stays usable.
    #[track_caller]
    pub fn destroy_context(&self) -> Result<(), Status> {
        self.site.try_call(Command::DestroyContext(self.context)).map_err(|refusal| refusal.status())
    }

    #[track_caller]
    pub fn set_aborted(&self, aborted: bool) {
        self.site.call(Command::Abort { context: self.context, aborted })
    }

    /// Starts a thread of the rank's process on a call that waits for running kernels, and lets it get stuck there.
    #[track_caller]
    pub fn obstruct(&self, obstacle: Obstacle) {
        self.site.call::<()>(Command::Obstruct(self.context, obstacle));
        std::thread::sleep(Duration::from_millis(100));
    }

    #[track_caller]
    pub fn is_obstructed(&self) -> bool {
        self.site.call(Command::IsObstructed)
    }

    /// Writes a list into a new region, as kernels read it: each element's destination, source and length.
    #[track_caller]
    pub fn store_list(&self, memory: Memory, elements: &[(Place, Place, u64)]) -> Region<'a> {
        let list = self.zeros_in(memory, 56 * elements.len() as u64);
        list.write_list(elements);
        list
    }

    #[track_caller]
    pub fn diagnose(&self) -> String {
        self.site.call(Command::Diagnose(self.context))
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

    /// Disconnects, whether or not that drops operations.
    #[track_caller]
    pub fn disconnect(&self) {
        if let Err(refusal) = self.from.site.try_call::<()>(Command::Disconnect(self.handle)) {
            assert_eq!(refusal.status(), Status::TimedOut, "{refusal:?}");
        }
    }

    /// Flushes from the host.
    #[track_caller]
    pub fn flush(&self, channel: u32) -> Result<(), Refusal> {
        self.from.site.try_call(Command::Flush(self.handle, channel))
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

    /// Holds up what is queued: by pausing the link within a process, or else by stopping the peer's process, which
    /// then answers no command either. On `verbs` it pauses this rank's whole proxy.
    #[track_caller]
    pub fn set_stalled(&self, paused: bool) {
        let setup = self.from.fixture.setup;
        if setup.queued == Path::Verbs {
            self.from.site.call(Command::PauseProxy { context: self.from.context, paused })
        } else if Rc::ptr_eq(&self.from.site, &self.to.site) {
            self.inject(if paused { Fault::Pause } else { Fault::Resume });
        } else {
            self.to.site.set_stopped(paused);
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
        self.rank.site.call::<serde_bytes::ByteBuf>(Command::Read { region: self.handle, offset, bytes }).into_vec()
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
    pub fn write_list(&self, elements: &[(Place, Place, u64)]) {
        let words = elements.iter().flat_map(|(to, from, bytes)| {
            [to.handle[0], to.handle[1], to.offset.first, from.handle[0], from.handle[1], from.offset.first, *bytes]
        });
        self.write(words.flat_map(u64::to_ne_bytes).collect());
    }

    /// Writes from its first byte on.
    #[track_caller]
    pub fn write(&self, bytes: Vec<u8>) {
        self.rank.site.call(Command::Write { region: self.handle, offset: 0, bytes })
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

    #[track_caller]
    pub fn destroy(&self) -> Result<(), Status> {
        self.rank.site.try_call(Command::Destroy(self.handle)).map_err(|refusal| refusal.status())
    }

    /// Deregisters once the releases of its imports have come in.
    #[track_caller]
    pub fn deregister_when_released(&self) {
        self.rank.eventually("the region was let go", || {
            self.deregister().inspect_err(|&status| assert_eq!(status, Status::Busy)).is_ok()
        });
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
