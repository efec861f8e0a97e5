//! A CPU rank that is connected to another of this process by the in-process link, with regions at both ends.
//! Its imports are all queued, or all mapped.

use std::time::Duration;

use peal::{Config, Connection, Context, Device, Flags, Import, Mode, Path, Region, Result};

pub const REGION_BYTES: u64 = 64;
pub const TIMEOUT: Duration = Duration::from_secs(10);

/// How many peers the rank has, and how many regions it registers and imports.
#[derive(Clone, Copy)]
pub struct Scale {
    pub peers: u32,
    pub regions: u32,
}

/// Peers and regions each grow while the other count stays fixed.
pub const SCALES: [Scale; 6] = [
    Scale { peers: 8, regions: 100 },
    Scale { peers: 8, regions: 1000 },
    Scale { peers: 8, regions: 10_000 },
    Scale { peers: 32, regions: 1000 },
    Scale { peers: 128, regions: 1000 },
    Scale { peers: 256, regions: 1000 },
];

impl Scale {
    /// Settings with room for this scale, and for one more region and import.
    fn config(self) -> Config {
        let mut config = Config::default();
        (config.device, config.mapped, config.tcp) = (Device::Cpu, Mode::Try, Mode::No);
        (config.peers, config.regions, config.imports) = (self.peers, self.regions + 1, self.regions + 1);
        config
    }
}

/// Regions of new memory, which stays for as long as the process.
fn register(context: &Context, scale: Scale) -> Result<Vec<Region>> {
    let memory = vec![[0_u8; REGION_BYTES as usize]; scale.regions as usize].leak();
    // SAFETY: the memory is never freed, and only peal uses it.
    memory.iter_mut().map(|bytes| unsafe { context.register(bytes.as_mut_ptr(), REGION_BYTES) }).collect()
}

/// One rank stands for every peer, with a connection for each: hundreds of ranks in one process would measure how
/// their proxy threads share the cores.
pub struct Target {
    pub keys: Vec<Vec<u8>>,
    _regions: Vec<Region>,
    context: Context,
}

impl Target {
    pub fn new(scale: Scale) -> Result<Self> {
        let context = Context::new(&scale.config())?;
        let regions = register(&context, scale)?;
        Ok(Self { keys: regions.iter().map(Region::key).collect::<Result<_>>()?, _regions: regions, context })
    }
}

/// The rank that is measured. Import `n` is from peer `n % peers`.
#[allow(dead_code, reason = "the memory benchmark only holds these")]
pub struct Rank {
    pub imports: Vec<Import>,
    pub regions: Vec<Region>,
    pub peers: Vec<Connection>,
    pub context: Context,
}

impl Rank {
    pub fn new(scale: Scale, target: &Target, path: Path) -> Result<Self> {
        let mut config = scale.config();
        config.mapped = if path == Path::Mapped { Mode::Yes } else { Mode::No };
        let context = Context::new(&config)?;
        let peers = (0..scale.peers).map(|_| context.connect(&target.context.address()));
        let peers: Vec<_> = peers.collect::<Result<_>>()?;
        let imports = peers.iter().cycle().zip(&target.keys).map(|(peer, key)| peer.import(key));
        let imports: Vec<_> = imports.collect::<Result<_>>()?;
        assert!(imports.iter().all(|import| import.path() == path));
        let regions = register(&context, scale)?;
        Ok(Self { imports, regions, peers, context })
    }

    /// Goes once round the queue of this channel to each peer. A queue's pages are not resident before that.
    pub fn lap(&self, channel: u32) -> Result<()> {
        for (peer, import) in self.peers.iter().zip(&self.imports) {
            (0..self.context.config().queue_depth)
                .try_for_each(|_| import.put_value(0, 0, 8, channel, Flags::DEFER))?;
            peer.flush(channel, TIMEOUT)?;
        }
        Ok(())
    }
}
