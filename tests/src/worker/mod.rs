//! A process that holds ranks, and does with them what comes in on its standard input.

mod foreign;
mod gpu;
mod group;
mod host;
mod lists;
mod running;
mod stream;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::mem::transmute;
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, RwLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{env, io, process};

use peal::{Communicator, Config, Connection, Context, Error, Import, Region, Result, Status, internals};
use peal_device::{GroupHandle, LocalHandle, PeerHandle, RemoteHandle};
use peal_test_kernels::RawHandle;
use serde::Serialize;

use self::foreign::Foreign;
use self::group::{Collective, Held, Made};
use self::lists::Prepared;
use self::running::Running;
use self::stream::RankStream;
use crate::allocator;
use crate::protocol::{self, Command, Fault, Gathering, Memory, Refusal};

/// The first argument of a worker.
pub const ARGUMENT: &str = "--worker";

/// Objects of one kind by handle. Host threads look them up while commands add more.
struct Table<T>(RwLock<HashMap<RawHandle, Arc<T>>>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(RwLock::default())
    }
}

impl<T> Table<T> {
    fn add(&self, handle: RawHandle, object: impl Into<Arc<T>>) -> RawHandle {
        assert!(self.0.write().unwrap().insert(handle, object.into()).is_none(), "a handle was given out twice");
        handle
    }

    fn get(&self, handle: RawHandle) -> Arc<T> {
        self.0.read().unwrap()[&handle].clone()
    }

    fn take(&self, handle: RawHandle) -> T {
        self.0.write().unwrap().remove(&handle).and_then(Arc::into_inner).expect("an object that no launch is using")
    }

    fn take_all(&self) -> Vec<T> {
        self.0.write().unwrap().drain().filter_map(|(_, object)| Arc::into_inner(object)).collect()
    }
}

#[derive(Default)]
struct Objects {
    remotes: Table<Import>,
    peers: Table<Held>,
    groups: Table<Communicator>,
    regions: Table<Region>,
    /// By the address of their list.
    prepared: Table<Prepared>,
}

/// The fields are dropped in this order.
#[derive(Default)]
struct Worker {
    launches: Vec<Option<Running>>,
    /// These three are by context. A proxy is paused until its sender is dropped.
    streams: HashMap<u32, RankStream>,
    pauses: HashMap<u32, (Sender<()>, JoinHandle<()>)>,
    collectives: HashMap<u32, Collective>,
    objects: Arc<Objects>,
    contexts: Vec<Context>,
    foreign: HashMap<u64, Foreign>,
    obstacle: Option<JoinHandle<Result<()>>>,
}

/// Serves until the pipe closes.
pub fn serve() -> ! {
    allocator::exempt_this_thread();
    // A panic in any thread must fail the case at once.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort()
    }));
    let mut answers = File::from(io::stdout().as_fd().try_clone_to_owned().unwrap());
    let mut worker = Worker::default();
    while let Ok(command) = protocol::receive(&mut io::stdin()) {
        if let Err(error) = worker.obey(command, &mut answers) {
            protocol::send(&mut answers, &Err::<(), _>(Refusal::from(error))).unwrap();
        }
    }
    process::exit(0)
}

fn answer(pipe: &mut File, value: impl Serialize) -> Result<()> {
    Ok(protocol::send(pipe, &Ok::<_, Refusal>(value))?)
}

impl Worker {
    fn obey(&mut self, command: Command, pipe: &mut File) -> Result<()> {
        let objects = self.objects.clone();
        let Objects { remotes, peers, groups, regions, .. } = &*objects;
        match command {
            Command::FindGpu => return answer(pipe, gpu::find()?),
            Command::Open { settings, first_index } => return answer(pipe, self.open(&settings, first_index)?),
            Command::Connect { context, address } => {
                let peer = self.contexts[context as usize].connect(&address)?;
                return answer(pipe, self.keep_connection(Held::Own(peer)));
            }
            Command::StartGroup { context, rank, size } => {
                self.collectives.insert(context, Collective::new(self.contexts[context as usize].clone(), rank, size));
            }
            Command::StartWindow { context, bytes } => self.collectives.get_mut(&context).unwrap().start_window(bytes),
            Command::Gather { context, all } => return answer(pipe, self.gather(context, all)?),
            Command::PauseProxy { context, paused } => self.set_proxy_paused(context, paused),
            Command::Abort { context, aborted: true } => self.contexts[context as usize].abort_waits()?,
            Command::Abort { context, aborted: false } => self.contexts[context as usize].resume_waits()?,
            Command::Allocate { context, memory, bytes } => {
                return answer(pipe, self.allocate(context, memory, bytes)?);
            }
            Command::Reallocate { context, address, memory, bytes } => {
                self.foreign.get_mut(&address).expect("memory of the application's").renew(memory, bytes)?;
                let renewed = self.foreign.remove(&address).unwrap();
                return answer(pipe, self.register(context, renewed, bytes)?);
            }
            Command::Key(region) => return answer(pipe, regions.get(region).key()?),
            Command::Read { region, offset, bytes } => {
                let mut buffer = vec![0; bytes as usize];
                regions.get(region).read(offset, &mut buffer)?;
                return answer(pipe, serde_bytes::ByteBuf::from(buffer));
            }
            Command::Write { region, offset, bytes } => regions.get(region).write(offset, &bytes)?,
            Command::Deregister(handle) => {
                let mut region = regions.take(handle);
                region.deregister().inspect_err(|_| _ = regions.add(handle, region))?;
            }
            Command::Destroy(region) => regions.take(region).destroy()?,
            Command::Import { peer, key, queued } => {
                let peer = peers.get(peer);
                let remote = if queued { internals::import_queued(&peer, &key) } else { peer.import(&key) }?;
                // SAFETY: a handle is two words.
                let handle = unsafe { transmute::<RemoteHandle, RawHandle>(remote.handle()) };
                let (path, why) = (remote.path(), remote.why_not_mapped().map(str::to_owned));
                return answer(pipe, (remotes.add(handle, remote), path as u32, why));
            }
            Command::Release(remote) => remotes.take(remote).release()?,
            Command::Failure(peer) => {
                let failure = peers.get(peer).failure()?;
                return answer(pipe, failure.map(|it| (it.channel, Refusal::from(Error::new(it.status, it.message)))));
            }
            Command::Flush(peer, channel) => peers.get(peer).flush(channel, Duration::from_secs(30))?,
            Command::Inject(peer, fault) => inject(&peers.get(peer), fault)?,
            Command::Disconnect(peer) => peers.take(peer).disconnect()?,
            Command::Launch { context, shape, steps, starts } => {
                let gpu = self.contexts[context as usize].gpu_ordinal();
                while self.launches.pop_if(|launch| launch.is_none()).is_some() {}
                self.launches.push(Some(Running::start(gpu, shape, &steps, &starts, &objects)?));
                return answer(pipe, self.launches.len() as u32 - 1);
            }
            Command::Mailbox { launch, gate } => {
                return answer(pipe, self.launches[launch as usize].as_ref().unwrap().exchange(gate));
            }
            Command::Join(launch) => return answer(pipe, self.launches[launch as usize].take().unwrap().join()?),
            // SAFETY: a case keeps its regions until it has drained the stream.
            Command::Enqueue { context, steps } => unsafe { self.stream(context)?.enqueue(&objects, &steps) }?,
            // SAFETY: as above.
            Command::Capture { context, steps } => unsafe { self.stream(context)?.capture(&objects, &steps) }?,
            Command::Replay(context) => self.stream(context)?.replay()?,
            Command::Drain { context } => {
                self.stream(context)?.synchronize()?;
                self.contexts[context as usize].stream_take_failure()?;
            }
            Command::Prepare(step) => objects.keep_prepared(&step)?,
            Command::CountBounced(context) => {
                return answer(pipe, internals::bounced_pieces(&self.contexts[context as usize])?);
            }
            Command::Peers(context) => {
                let peers = self.contexts[context as usize].peers()?.into_iter();
                return answer(pipe, Vec::from_iter(peers.map(|it| (it.name, it.is_evicted, it.mapped_regions))));
            }
            Command::Evict(context, name) => {
                let context = &self.contexts[context as usize];
                context.evict(context.peers()?.iter().find(|peer| peer.name == name).map_or(0, |peer| peer.id))?;
            }
            Command::Diagnose(context) => return answer(pipe, self.contexts[context as usize].diagnose()?),
            Command::Counters(peer, channel) => {
                let counters = peers.get(peer).counters(channel)?;
                return answer(pipe, [counters.posted, counters.completed, counters.deferred, counters.bytes]);
            }
            Command::DestroyContext(context) => self.contexts[context as usize].clone().destroy()?,
            Command::Obstruct(context, obstacle) => self.obstacle = Some(gpu::obstruct(self.gpu(context), obstacle)?),
            Command::IsObstructed => return answer(pipe, self.obstacle.as_ref().is_some_and(|it| !it.is_finished())),
            Command::CountAllocations => return answer(pipe, allocator::count()),
            Command::CountHeap => return answer(pipe, allocator::live_bytes()),
            Command::CountHeld => {
                let shared = std::fs::read_to_string("/proc/self/maps")?.matches("/memfd:").count();
                return answer(pipe, (std::fs::read_dir("/proc/self/fd")?.count(), shared));
            }
            Command::CountFreeOnGpu(context) => return answer(pipe, gpu::free_bytes(self.gpu(context))?),
            Command::Detach => {
                if self.launches.iter().any(Option::is_some) {
                    return Err(Error::new(Status::Busy, "the case left a launch unchecked"));
                }
                self.obstacle.take().map_or(Ok(()), |thread| thread.join().unwrap())?;
                remotes.take_all().into_iter().try_for_each(Import::release)?;
                // A case need not flush what it has no more use for.
                let mut ends = peers.take_all().into_iter().map(Held::disconnect);
                ends.try_for_each(|end| {
                    end.or_else(|it| if it.status() == Status::TimedOut { Ok(()) } else { Err(it) })
                })?;
                groups.take_all();
            }
            Command::Reset => {
                drop(objects);
                *self = Self::default();
            }
        }
        answer(pipe, ())
    }

    fn open(&mut self, settings: &[(String, String)], first_index: u32) -> Result<(u32, Vec<u8>)> {
        let mut config = Config::default();
        settings.iter().try_for_each(|(name, value)| config.set(name, value))?;
        if let peal::Device::Gpu(ordinal) = config.device {
            gpu::prepare(ordinal)?;
        }
        let context = if first_index == 0 {
            Context::new(&config)
        } else {
            internals::context_with_first_index(&config, first_index)
        }?;
        assert_eq!(context.gpu_ordinal().is_none(), config.device == peal::Device::Cpu);
        if let (Ok(how), Ok(ringer), Some(_)) = (
            internals::describe_path(&context, peal::Path::Mlx5),
            env::var("PEAL_TEST_DOORBELL"),
            context.gpu_ordinal(),
        ) {
            assert!(how.contains(if ringer == "gpu" { "the GPU rings" } else { "a CPU thread rings" }), "{how}");
        }
        let address = context.address();
        self.contexts.push(context);
        Ok((self.contexts.len() as u32 - 1, address))
    }

    /// The ordinal of a context's GPU. A CPU rank's application uses the first.
    fn gpu(&self, context: u32) -> u32 {
        self.contexts[context as usize].gpu_ordinal().unwrap_or(0)
    }

    fn stream(&mut self, context: u32) -> Result<&mut RankStream> {
        let ordinal = self.gpu(context);
        Ok(match self.streams.entry(context) {
            Entry::Occupied(stream) => stream.into_mut(),
            Entry::Vacant(place) => place.insert(RankStream::new(ordinal)?),
        })
    }

    fn keep_connection(&self, connection: Held) -> (RawHandle, u32) {
        // SAFETY: a handle is two words.
        let (handle, path) = (unsafe { transmute::<PeerHandle, RawHandle>(connection.handle()) }, connection.path());
        (self.objects.peers.add(handle, connection), path as u32)
    }

    fn gather(&mut self, context: u32, all: Option<Vec<u8>>) -> Result<Gathering> {
        let collective = self.collectives.get_mut(&context).unwrap();
        if let Some(part) = collective.advance(all) {
            return Ok(Gathering::Part(part));
        }
        let group = match collective.finish()? {
            Made::Group(group) => group,
            Made::Window(window) => return Ok(self.keep_window(*window)),
        };
        collective.group = Arc::downgrade(&group);
        let peers = (0..group.connections().len()).map(|rank| self.keep_connection(Held::OfGroup(group.clone(), rank)));
        // SAFETY: a handle is two words.
        let (handle, peers) = (unsafe { transmute::<GroupHandle, RawHandle>(group.handle()) }, peers.collect());
        Ok(Gathering::Formed(self.objects.groups.add(handle, group), peers))
    }

    /// Keeps a window's parts as any other regions and imports.
    fn keep_window(&self, window: peal::Window) -> Gathering {
        let (handle, table, imports, region) = internals::window_into_parts(window);
        let paths = imports.iter().map(|import| import.path() as u32).collect();
        for import in imports {
            // SAFETY: a handle is two words.
            self.objects.remotes.add(unsafe { transmute::<RemoteHandle, RawHandle>(import.handle()) }, import);
        }
        // SAFETY: a window's handle is six words, with no padding.
        let handle = unsafe { transmute::<peal::WindowHandle, [u64; 6]>(handle) };
        Gathering::Window(handle, self.keep(table).0, self.keep(region), paths)
    }

    fn set_proxy_paused(&mut self, number: u32, paused: bool) {
        match self.pauses.entry(number) {
            Entry::Vacant(place) if paused => {
                let ((resume, resumed), (tell, told)) = (mpsc::channel(), mpsc::channel());
                let context = self.contexts[number as usize].clone();
                let thread = thread::spawn(move || {
                    internals::with_proxy_paused(&context, || _ = (tell.send(()), resumed.recv()))
                });
                told.recv().unwrap();
                place.insert((resume, thread));
            }
            Entry::Occupied(pause) if !paused => {
                let (resume, thread) = pause.remove();
                drop(resume);
                thread.join().unwrap();
            }
            _ => {}
        }
    }

    fn allocate(&mut self, context: u32, memory: Memory, bytes: u64) -> Result<(RawHandle, u64)> {
        match memory {
            Memory::Allocated => Ok(self.keep(self.contexts[context as usize].alloc(bytes)?)),
            Memory::AllocatedHost => Ok(self.keep(self.contexts[context as usize].alloc_host(bytes)?)),
            _ => self.register(context, Foreign::new(self.gpu(context), memory, bytes)?, bytes),
        }
    }

    fn register(&mut self, context: u32, memory: Foreign, bytes: u64) -> Result<(RawHandle, u64)> {
        // SAFETY: the memory is that long, and is freed only after its region.
        let region = unsafe { self.contexts[context as usize].register(memory.address as *mut u8, bytes) }?;
        self.foreign.insert(memory.address, memory);
        Ok(self.keep(region))
    }

    fn keep(&self, region: Region) -> (RawHandle, u64) {
        // SAFETY: a handle is two words.
        let (handle, address) = (unsafe { transmute::<LocalHandle, RawHandle>(region.handle()) }, region.as_ptr());
        (self.objects.regions.add(handle, region), address as u64)
    }
}

fn inject(peer: &Connection, fault: Fault) -> Result<()> {
    let faults = peer.faults()?;
    match fault {
        Fault::Delay(time) => faults.delay(time),
        Fault::Pause => faults.pause(),
        Fault::Resume => faults.resume(),
        Fault::Cut => faults.cut(),
        Fault::FailRequest(nth) => faults.fail_request(nth),
    };
    Ok(())
}
