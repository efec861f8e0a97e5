//! What this machine and this build can do.

use std::sync::Arc;

use super::trial::trial_context;
use crate::sys::cuda::{self, Attribute, Driver, Gpu, PeerAttribute};
use crate::sys::gdrcopy::{Backend, Gdr};
use crate::transport::{Caps, Finding, Lack, PROVIDERS};
use crate::{Config, Device, Error, Mode, Path, Result, Status};

/// What a [`Capability`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CapabilityKind {
    /// A [`Path`].
    Path,
    /// Something that paths or kinds of memory build on.
    Feature,
}

/// A path or a feature, and whether it can be used.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capability {
    /// Which of the two it is.
    pub kind: CapabilityKind,
    /// Its name, in lower case. Later releases may add more.
    pub name: &'static str,
    /// Whether it can be used.
    pub available: bool,
    /// What was found, or why it cannot be used.
    pub detail: String,
    /// What to do, if it cannot be used.
    pub remedy: Option<String>,
}

fn turned_on(mode: Mode, variable: &str) -> Finding<()> {
    match mode {
        Mode::No => Err(Lack::new(format_args!("turned off by {variable}"), &format!("set {variable}=try"))),
        _ => Ok(()),
    }
}

impl Capability {
    fn new(kind: CapabilityKind, name: &'static str, finding: Finding) -> Self {
        let (detail, remedy) = finding.map_or_else(|lack| (lack.why, Some(lack.remedy)), |detail| (detail, None));
        Self { kind, name, available: remedy.is_none(), detail, remedy }
    }
}

/// Every path and feature, as a context with these settings would find them.
///
/// It opens the GPU as making a context does, so it may wait for running kernels.
pub fn probe(config: &Config) -> Vec<Capability> {
    let paths = Path::ALL.iter().map(|&path| probe_path(path, config));
    let mut found: Vec<_> = paths.chain(features(cuda::load(), config)).collect();
    let is_available = |name| found.iter().any(|row| row.name == name && row.available);
    let gdaki = PROVIDERS.iter().find(|it| it.caps.contains(Caps::GDAKI) && is_available(it.path.name()));
    if let Some(provider) = gdaki.filter(|_| is_available("gpu")) {
        found.push(Capability::new(CapabilityKind::Feature, "doorbell", gpu_doorbell(provider.path, config)));
    }
    found
}

/// One path's entry of [`probe`]. It opens no GPU.
pub fn probe_path(path: Path, config: &Config) -> Capability {
    let finding = match PROVIDERS.iter().find(|provider| provider.path == path) {
        Some(provider) => turned_on((provider.mode)(config), &path.variable())
            .and_then(|()| (provider.probe)(config, &|config| connect_to_self(path, config))),
        None => turned_on(config.mapped, "PEAL_MAPPED")
            .map(|()| "the calling threads load and store a peer's memory, where it can be mapped".into()),
    };
    Capability::new(CapabilityKind::Path, path.name(), finding)
}

fn connect_to_self(path: Path, config: &Config) -> Result<String> {
    let on_cpu = Config { device: Device::Cpu, fabric: Mode::No, gdrcopy: Mode::No, ..config.clone() };
    let context = trial_context(path, &on_cpu)?;
    context.connect(&context.address())?;
    context.describe_path(path)
}

/// Makes a context on the GPU, since only that shows whether the driver maps the doorbell.
fn gpu_doorbell(path: Path, config: &Config) -> Finding {
    turned_on(config.gpu_doorbell, "PEAL_GPU_DOORBELL")?;
    let context = trial_context(path, &Config { gpu_doorbell: Mode::Yes, ..config.clone() })
        .map_err(|why| Lack::new(why, "until that is mended, a CPU thread rings if it can"))?;
    context.describe_path(path).map_err(driver_failed)
}

fn features(driver: Result<Arc<dyn Driver>>, config: &Config) -> Vec<Capability> {
    let driver = driver.map_err(|why| match why.status() {
        Status::Unsupported => Lack::new(why, "get nvidia-smi to list a GPU; until then ranks run on the CPU"),
        _ => Lack::new(why, "get nvidia-smi to list a GPU; until then a context needs PEAL_DEVICE=cpu"),
    });
    let gpu = match &driver {
        Ok(driver) => open(driver, config),
        Err(_) => Err(Lack::new("needs the CUDA driver", "see cuda")),
    };
    let on_gpu = |probe: fn(&Gpu, &Config) -> Finding| match &gpu {
        Ok(gpu) => probe(gpu, config),
        Err(_) => Err(Lack::new("needs a GPU", "see gpu")),
    };
    let several = driver.clone().ok().filter(|driver| driver.device_count().is_ok_and(|count| count > 1));
    let findings = [
        ("cuda", driver.and_then(|driver| describe_driver(&*driver).map_err(driver_failed))),
        ("gpu", gpu.clone().and_then(|gpu| describe_gpu(&gpu).map_err(driver_failed))),
        ("fabric", on_gpu(fabric)),
        ("fd-sharing", on_gpu(fd_sharing)),
        ("pools", on_gpu(pools)),
        ("gdrcopy", on_gpu(gdrcopy)),
    ];
    let findings = findings.into_iter().chain(several.map(|driver| ("peer-access", peer_access(&*driver))));
    findings.map(|(name, finding)| Capability::new(CapabilityKind::Feature, name, finding)).collect()
}

/// A row of marks for each GPU, with one for each GPU that it may map.
fn peer_access(driver: &dyn Driver) -> Finding {
    let count = driver.device_count().map_err(driver_failed)?;
    let mark = |from, to| match from == to {
        true => Ok('.'),
        false if !driver.peer_attribute(from, to, PeerAttribute::Access)? => Ok('-'),
        false => Ok(if driver.peer_attribute(from, to, PeerAttribute::NativeAtomics)? { 'A' } else { 'd' }),
    };
    let rows: Result<Vec<String>> = (0..count).map(|from| (0..count).map(|to| mark(from, to)).collect()).collect();
    let rows = rows.map_err(driver_failed)?.join(" ");
    let table = format!("{rows} (a word for each GPU: A maps data and atomics, d data only, - nothing)");
    match rows.contains('-') {
        true => Err(Lack::new(table, "see nvidia-smi topo -p2p r; until then those pairs take a queued path")),
        false => Ok(table),
    }
}

fn driver_failed(error: impl Into<Error>) -> Lack {
    Lack::new(error.into(), "check nvidia-smi, CUDA_VISIBLE_DEVICES and PEAL_DEVICE")
}

fn open(driver: &Arc<dyn Driver>, config: &Config) -> Finding<Arc<Gpu>> {
    // Under `yes`, a lack of fabric memory would look like the lack of a GPU.
    let fabric = if config.fabric == Mode::No { Mode::No } else { Mode::Try };
    let gpu = cuda::open_for(&Config { fabric, ..config.clone() }, || Ok(driver.clone())).map_err(driver_failed)?;
    gpu.ok_or_else(|| match config.device {
        Device::Cpu => Lack::new("turned off by PEAL_DEVICE", "set PEAL_DEVICE=auto"),
        _ => Lack::new("no GPU is visible", "check nvidia-smi and CUDA_VISIBLE_DEVICES"),
    })
}

fn describe_driver(driver: &dyn Driver) -> Result<String> {
    let version = driver.version()?;
    let names = (0..driver.device_count()?).map(|gpu| Ok(format!("; GPU {gpu} is {}", driver.device_name(gpu)?)));
    Ok(format!("driver for CUDA {}.{}{}", version / 1000, version % 1000 / 10, names.collect::<Result<String>>()?))
}

fn describe_gpu(gpu: &Gpu) -> Result<String> {
    let major = gpu.attribute(Attribute::ComputeCapabilityMajor)?;
    let minor = gpu.attribute(Attribute::ComputeCapabilityMinor)?;
    Ok(format!("{gpu:?}, compute capability {major}.{minor}"))
}

fn fabric(gpu: &Gpu, config: &Config) -> Finding {
    turned_on(config.fabric, "PEAL_FABRIC")?;
    match gpu.why_no_fabric() {
        None => Ok("allocations can be mapped by other hosts of an NVLink domain".into()),
        Some(why) => {
            Err(Lack::new(why, "to map memory across the hosts of an NVLink domain, set up IMEX; else ignore this"))
        }
    }
}

fn attribute(gpu: &Gpu, attribute: Attribute, found: &str, remedy: &str) -> Finding {
    match gpu.supports(attribute).map_err(driver_failed)? {
        true => Ok(found.into()),
        false => Err(Lack::new(format_args!("the driver does not offer it on {gpu:?}"), remedy)),
    }
}

fn fd_sharing(gpu: &Gpu, _: &Config) -> Finding {
    let found = "virtual memory and pools can be shared with other processes by file descriptor";
    attribute(gpu, Attribute::PosixFdHandles, found, "share memory from cudaMalloc or peal_alloc instead")
}

fn pools(gpu: &Gpu, _: &Config) -> Finding {
    attribute(gpu, Attribute::Pools, "stream-ordered allocation", "use cudaMalloc or peal_alloc instead")
}

fn gdrcopy(_: &Gpu, config: &Config) -> Finding {
    turned_on(config.gdrcopy, "PEAL_GDRCOPY")?;
    let runtime = Gdr::open(Mode::Try, config.gdrcopy_pcie).and_then(|gdr| gdr.runtime());
    let runtime =
        runtime.map_err(|why| Lack::new(why, "for faster short host copies, install GDRCopy; else ignore this"))?;
    let version = runtime.version.map(|(major, minor)| format!(" {major}.{minor}")).unwrap_or_default();
    let through = match runtime.backend() {
        Backend::KernelModule => ", through its kernel module",
        Backend::DmaBuf => ", through dma-buf",
        Backend::Unknown => "",
    };
    Ok(format!("GDRCopy{version}{through}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::cuda::fake::{Hardware, Machine};

    /// The features of a fake GPU, but for GDRCopy, which is this machine's own.
    fn lines(hardware: Hardware, config: &Config) -> Vec<String> {
        let process = Machine::new(hardware).process();
        let found = features(Ok(process.clone()), config);
        assert_eq!(process.leaks(), [""; 0]);
        let line = |row: &Capability| format!("{} {}: {}", row.name, row.available, row.detail);
        found.iter().filter(|row| row.name != "gdrcopy").map(line).collect()
    }

    #[test]
    fn fabric_memory_is_tried_and_not_taken_on_trust() {
        let required = Config { fabric: Mode::Yes, ..Config::default() };
        let without = lines(Hardware { devices: 2, ..Hardware::default() }, &required);
        assert_eq!(without[0], "cuda true: driver for CUDA 13.0; GPU 0 is fake GPU; GPU 1 is fake GPU");
        assert_eq!(without[1], "gpu true: GPU 0 (fake GPU), compute capability 9.0");
        assert!(without[2].starts_with("fabric false") && without[2].contains("IMEX"), "{without:?}");
        assert!(lines(Hardware { imex: true, ..Hardware::default() }, &required)[2].starts_with("fabric true"));
    }

    #[test]
    fn each_feature_follows_its_own_attribute() {
        let lacking = |attribute, value| {
            let hardware = Hardware { imex: true, attributes: [(attribute, value)].into(), ..Hardware::default() };
            lines(hardware, &Config::default()).into_iter().filter(|line| line.contains(" false: ")).collect::<Vec<_>>()
        };
        let why = "false: the driver does not offer it on GPU 0 (fake GPU)";
        assert_eq!(lacking(Attribute::Pools, Some(0)), [format!("pools {why}")]);
        assert_eq!(lacking(Attribute::PosixFdHandles, None), [format!("fd-sharing {why}")]);
    }

    #[test]
    fn several_gpus_get_a_table_of_what_each_maps() {
        for (peer_access, native_atomics, table) in [
            (true, true, "true: .AA A.A AA."),
            (true, false, "true: .dd d.d dd."),
            (false, false, "false: .-- -.- --."),
        ] {
            let hardware = Hardware { devices: 3, peer_access, native_atomics, ..Hardware::default() };
            assert!(lines(hardware, &Config::default())[5].starts_with(&format!("peer-access {table} ")));
        }
    }

    #[test]
    fn a_gpu_that_is_not_there_is_named() {
        let found = lines(Hardware::default(), &Config { device: Device::Gpu(3), ..Config::default() });
        assert!(found[1].starts_with("gpu false: there is no GPU 3"), "{found:?}");
        assert_eq!(found[4], "pools false: needs a GPU");
    }
}
