//! Two ranks on GPU 0 add up their vectors in one kernel each: first by loads and stores, then through the send queue.
//!
//! ```sh
//! rustup component add rust-src
//! cargo run --release
//! cargo run --release -- tcp mlx5      # over these paths instead
//! cargo run --release -- --ptx FILE    # with the kernel of another module, such as that of examples/rust-cuda
//! ```

use std::error::Error;
use std::sync::Arc;
use std::{env, fs};

use cudarc::driver::{CudaContext, CudaFunction, CudaSlice, CudaStream, DevicePtr, LaunchConfig, PushKernelArg};
use peal::{Config, Connection, Context, Device, Import, Mode, Path, Region, Status};
use peal_rust_example::{Link, TILE_WORDS};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const PTX: &str = include_str!(concat!(env!("OUT_DIR"), "/kernels.ptx"));
/// The two kernels wait for each other, so all their blocks must fit on the GPU at once.
const BLOCKS: usize = 8;
const WORDS: usize = BLOCKS * TILE_WORDS;

/// A rank's ordinary cudarc objects.
struct Buffers {
    stream: Arc<CudaStream>,
    words: CudaSlice<u32>,
    inbox: CudaSlice<u32>,
    statuses: CudaSlice<u32>,
}

impl Buffers {
    fn new(gpu: &Arc<CudaContext>, factor: u32) -> Result<Self> {
        let stream = gpu.new_stream()?;
        let words = stream.clone_htod(&(1..=WORDS as u32).map(|word| word * factor).collect::<Vec<_>>())?;
        let (inbox, statuses) = (stream.alloc_zeros(WORDS)?, stream.alloc_zeros(BLOCKS)?);
        // The other rank writes from another stream, so the allocations must have happened.
        stream.synchronize()?;
        Ok(Self { stream, words, inbox, statuses })
    }

    /// Waits for the kernel, and checks its sums.
    fn check(&self, factor: u32) -> Result<()> {
        let (statuses, sums) = (self.stream.clone_dtoh(&self.statuses)?, self.stream.clone_dtoh(&self.words)?);
        self.stream.synchronize()?;
        statuses.into_iter().try_for_each(|code| Status::from_code(code).into_result())?;
        match (1..).zip(sums).find(|&(word, sum)| sum != word * factor) {
            Some((word, sum)) => Err(format!("sum {word} is {sum}, not {}", word * factor).into()),
            None => Ok(()),
        }
    }
}

/// A rank's peal objects.
struct Rank {
    context: Context,
    words: Region,
    inbox: Region,
    signals: Region,
}

/// What a rank holds of the other.
struct Other {
    inbox: Import,
    signals: Import,
    connection: Connection,
}

impl Rank {
    /// # Safety
    /// The buffers outlive the rank, and every import of its regions.
    unsafe fn new(config: &Config, buffers: &Buffers) -> Result<Self> {
        let context = Context::new(config)?;
        let register = |slice: &CudaSlice<u32>| {
            let (address, _in_use) = slice.device_ptr(&buffers.stream);
            // SAFETY: the caller's promise.
            unsafe { context.register(address as *mut u8, slice.num_bytes() as u64) }
        };
        let (words, inbox) = (register(&buffers.words)?, register(&buffers.inbox)?);
        Ok(Self { words, inbox, signals: context.alloc(8 + 8 * BLOCKS as u64)?, context })
    }

    /// Ranks in separate processes would send each other the address and the keys, or form a `peal::Communicator`.
    fn connect(&self, other: &Self) -> Result<Other> {
        let peer = self.context.connect(&other.context.address())?;
        let (inbox, signals) = (peer.import(&other.inbox.key()?)?, peer.import(&other.signals.key()?)?);
        Ok(Other { inbox, signals, connection: peer })
    }

    fn link(&self, other: &Other) -> Link {
        let (other_inbox, other_signals) = (other.inbox.handle(), other.signals.handle());
        Link {
            words: self.words.handle(),
            signals: self.signals.handle(),
            other: other.connection.handle(),
            other_inbox,
            other_signals,
        }
    }
}

fn run(gpu: &Arc<CudaContext>, kernel: &CudaFunction, path: Path) -> Result<()> {
    let mut config = Config::from_env()?;
    config.device = Device::Gpu(0);
    // A program would let peal choose. This one shows each path, so it turns the others off. Mapped ranks keep
    // `loopback` for their queues.
    let only_on = |paths: &[Path]| if paths.contains(&path) { Mode::Yes } else { Mode::No };
    (config.mapped, config.loopback) = (only_on(&[Path::Mapped]), only_on(&[Path::Mapped, Path::Loopback]));
    (config.mlx5, config.verbs) = (only_on(&[Path::Mlx5]), only_on(&[Path::Verbs]));

    let mut buffers = [Buffers::new(gpu, 3)?, Buffers::new(gpu, 1000)?];
    // SAFETY: the buffers are declared first, and so dropped last.
    let ranks = unsafe { [Rank::new(&config, &buffers[0])?, Rank::new(&config, &buffers[1])?] };
    let others = [ranks[0].connect(&ranks[1])?, ranks[1].connect(&ranks[0])?];
    if let Some(import) =
        others.iter().flat_map(|other| [&other.inbox, &other.signals]).find(|import| import.path() != path)
    {
        return Err(format!("the path is {}, not {path}", import.path()).into());
    }

    let shape = LaunchConfig { grid_dim: (BLOCKS as u32, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };
    let launched = buffers.iter_mut().zip(&ranks).zip(&others).try_for_each(|((buffers, rank), other)| {
        let link = rank.link(other);
        let mut launch = buffers.stream.launch_builder(kernel);
        launch.arg(&link).arg(&mut buffers.words).arg(&buffers.inbox).arg(&mut buffers.statuses);
        // SAFETY: these are the kernel's parameters, sized for the shape, and they live until it has ended.
        unsafe { launch.launch(shape) }.map(drop)
    });
    gpu.synchronize().and(launched)?;

    buffers.iter().try_for_each(|buffers| buffers.check(1003))?;
    for rank in &ranks {
        let taken = rank.signals.signal_read(0)?;
        if taken != BLOCKS as u64 {
            return Err(format!("{taken} tiles were taken, not {BLOCKS}").into());
        }
    }
    println!("{path}: both ranks have all {WORDS} sums right");
    Ok(())
}

/// The module and the paths that the command line names.
fn options() -> Result<(String, Vec<Path>)> {
    let (mut ptx, mut paths, mut arguments) = (PTX.to_owned(), Vec::new(), env::args().skip(1));
    while let Some(argument) = arguments.next() {
        if argument == "--ptx" {
            let file = arguments.next().ok_or("--ptx needs a file")?;
            ptx = fs::read_to_string(&file).map_err(|error| format!("cannot read {file}: {error}"))?;
        } else {
            paths.push(argument.parse()?);
        }
    }
    Ok((ptx, if paths.is_empty() { vec![Path::Mapped, Path::Loopback] } else { paths }))
}

fn main() -> Result<()> {
    let (ptx, paths) = options()?;
    // SAFETY: loading the driver has no precondition. Without one, cudarc's other functions would panic.
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        return Err("this example needs a GPU, and there is no CUDA driver".into());
    }
    let gpu = CudaContext::new(0)?;
    let kernel = gpu.load_module(ptx.into())?.load_function("all_reduce")?;
    paths.into_iter().try_for_each(|path| run(&gpu, &kernel, path))
}
