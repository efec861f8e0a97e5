//! Where a case's ranks live, and which path they must take.

use std::cell::{Cell, RefCell};
use std::process;
use std::rc::Rc;
use std::sync::{LazyLock, Mutex, OnceLock};
use std::time::{Duration, Instant};

use peal::{Path, Status};

use crate::protocol::Command;
use crate::rank::Rank;
use crate::site::Site;

/// What the ranks run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// Threads of the host.
    Cpu,
    /// A GPU for each, as far as there are enough.
    Gpu,
}

impl Device {
    pub(crate) fn name(self) -> &'static str {
        if self == Self::Cpu { "cpu" } else { "gpu" }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    OneProcess,
    /// A process for each rank.
    Processes,
    /// The same, with the first in one network namespace and the rest in another.
    Namespaces,
}

#[derive(Clone, Copy)]
pub struct Setup {
    pub name: &'static str,
    pub placement: Placement,
    /// What imports must take.
    pub path: Path,
    /// What peers' queues must take.
    pub queued: Path,
}

/// Those below, and one within a process for each path that they leave out. So a new path is tested with no edit here.
pub static SETUPS: LazyLock<Vec<Setup>> = LazyLock::new(|| {
    let setup = |&path: &Path| Setup { name: path.name(), placement: Placement::OneProcess, path, queued: path };
    LISTED.iter().copied().chain(Path::ALL.iter().filter(|&&path| !is_listed(path)).map(setup)).collect()
});

fn is_listed(path: Path) -> bool {
    LISTED.iter().any(|setup| setup.path == path)
}

const LISTED: &[Setup] = &[
    Setup { name: "mapped", placement: Placement::OneProcess, path: Path::Mapped, queued: Path::Loopback },
    Setup { name: "loopback", placement: Placement::OneProcess, path: Path::Loopback, queued: Path::Loopback },
    Setup { name: "mlx5", placement: Placement::OneProcess, path: Path::Mlx5, queued: Path::Mlx5 },
    Setup { name: "mlx5_mapped", placement: Placement::OneProcess, path: Path::Mapped, queued: Path::Mlx5 },
    Setup { name: "tcp", placement: Placement::OneProcess, path: Path::Tcp, queued: Path::Tcp },
    Setup { name: "processes_mapped", placement: Placement::Processes, path: Path::Mapped, queued: Path::Tcp },
    Setup { name: "processes_tcp", placement: Placement::Processes, path: Path::Tcp, queued: Path::Tcp },
    Setup { name: "processes_mlx5", placement: Placement::Processes, path: Path::Mlx5, queued: Path::Mlx5 },
    Setup { name: "namespaces_tcp", placement: Placement::Namespaces, path: Path::Tcp, queued: Path::Tcp },
    Setup { name: "verbs", placement: Placement::Processes, path: Path::Verbs, queued: Path::Verbs },
    Setup { name: "verbs_mapped", placement: Placement::OneProcess, path: Path::Mapped, queued: Path::Verbs },
];

/// The RDMA device of the setups that need one. `cargo xtask test verbs` runs them in a guest that has Soft-RoCE, and
/// `cargo xtask test mlx5` over a model NIC.
static NIC: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("PEAL_TEST_NIC").ok());

/// The two ends of the veth pair, in a range that is reserved for documentation.
const ENDS: [(&str, &str); 2] = [("near", "192.0.2.1"), ("far", "192.0.2.2")];

/// The ConnectX device of the setups that need one. `cargo xtask test mlx5` runs them over a model NIC.
static MLX5: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("PEAL_TEST_MLX5").ok());

/// Workers whose last case passed. Starting one takes longer than most cases, with CUDA or under emulation.
static IDLE_SITES: Mutex<Vec<Site>> = Mutex::new(Vec::new());

/// The GPUs that ranks take in turn: all of them, and those that can map each other's memory.
static GPUS: OnceLock<(Vec<u32>, Vec<u32>)> = OnceLock::new();

static WHY_NO_NAMESPACES: LazyLock<Option<String>> = LazyLock::new(|| {
    let tried = run("unshare --user --map-root-user --net ip link add name near type veth peer name far");
    tried.and_then(|()| run("nsenter --version")).err()
});

fn run(line: &str) -> Result<(), String> {
    let mut words = line.split(' ');
    match process::Command::new(words.next().unwrap()).args(words).output() {
        Ok(output) if output.status.success() => Ok(()),
        Ok(output) => Err(format!("`{line}` failed: {}", String::from_utf8_lossy(&output.stderr).trim())),
        Err(error) => Err(format!("`{line}` failed: {error}")),
    }
}

impl Setup {
    pub fn runs_on(&self, device: Device) -> bool {
        (device == Device::Cpu || self.placement != Placement::Namespaces)
            && (self.queued != Path::Verbs || NIC.is_some())
            && (self.queued != Path::Mlx5 || MLX5.is_some())
    }

    /// Whether its queued path carries active messages, and so takes faults.
    pub fn has_messages(&self) -> bool {
        !matches!(self.queued, Path::Verbs | Path::Mlx5)
    }

    /// Whether its NIC is, or may be, the model.
    pub fn has_model_nic(&self) -> bool {
        !self.has_messages() && MLX5.is_some()
    }

    /// Whether its NIC is Soft-RoCE, which is slow, and whose guest has little memory to pin.
    pub fn is_emulated(&self) -> bool {
        self.queued == Path::Verbs && NIC.as_ref().is_some_and(|name| name.starts_with("rxe"))
    }

    pub fn why_unavailable(&self) -> Option<&'static str> {
        (self.placement == Placement::Namespaces).then(|| WHY_NO_NAMESPACES.as_deref()).flatten()
    }
}

pub fn why_no_gpu() -> Option<String> {
    let site = Site::spawn(&[]);
    site.deadline.set(Instant::now() + Duration::from_secs(60));
    let found = site.try_call::<(String, Vec<u32>, Vec<u32>)>(Command::FindGpu);
    IDLE_SITES.lock().unwrap().push(site);
    let found = found.map(|(name, all, mapping)| {
        eprintln!("on {name}, with the GPUs {all:?}");
        GPUS.get_or_init(|| (all, mapping));
    });
    found.err().map(|refusal| refusal.message)
}

/// One run of one case. It owns the workers, and through them all that the case makes.
pub struct Fixture {
    pub device: Device,
    pub setup: &'static Setup,
    sites: RefCell<Vec<Rc<Site>>>,
    ranks: Cell<usize>,
}

impl Fixture {
    pub fn run(device: Device, setup: &'static Setup, case: fn(&Self)) {
        let (fixture, started) =
            (Self { device, setup, sites: RefCell::default(), ranks: Cell::new(0) }, Instant::now());
        case(&fixture);
        let sites = fixture.sites.take().into_iter().filter(|site| !site.was_killed());
        let sites: Vec<_> = sites.map(|site| Rc::into_inner(site).unwrap()).collect();
        sites.iter().for_each(|site| site.call::<()>(Command::Detach));
        sites.iter().for_each(|site| site.call::<()>(Command::Reset));
        if device == Device::Gpu || setup.is_emulated() {
            if started.elapsed() > Duration::from_millis(500) {
                print!("({:.1?}) ", started.elapsed());
            }
            IDLE_SITES.lock().unwrap().extend(sites.into_iter().rev());
        } else {
            sites.into_iter().for_each(Site::finish);
        }
    }

    /// How long a wait that must succeed may take, unless `PEAL_TEST_PATIENCE` gives the seconds. Tests on the CPU
    /// share their cores, while a GPU's time is dear.
    pub fn patience(&self) -> Duration {
        let given = std::env::var("PEAL_TEST_PATIENCE").ok().map(|seconds| seconds.parse().unwrap());
        Duration::from_secs(given.unwrap_or(if self.device == Device::Cpu { 30 } else { 4 }))
    }

    /// Gives the case this long from now.
    pub fn allow(&self, time: Duration) {
        self.sites.borrow().iter().for_each(|site| site.deadline.set(Instant::now() + time));
    }

    /// Processes take turns on a GPU, so a round trip between them takes milliseconds.
    pub fn is_time_sliced(&self) -> bool {
        self.device == Device::Gpu && self.setup.placement != Placement::OneProcess
    }

    /// The model NIC calls the driver for each access to a GPU, and waits for each answer of another process.
    fn has_slow_model(&self) -> bool {
        self.setup.has_model_nic() && (self.device == Device::Gpu || self.setup.placement != Placement::OneProcess)
    }

    /// How many round trips to make where `wanted` would do at full speed.
    pub fn round_trips(&self, wanted: u64) -> u64 {
        match () {
            () if self.is_time_sliced() => wanted.min(3),
            () if self.setup.is_emulated() || self.has_slow_model() && self.device == Device::Cpu => wanted.min(10),
            () => wanted,
        }
    }

    /// How many operations to make in a run that is long for its own sake.
    pub fn long_run(&self, wanted: u64) -> u64 {
        match () {
            () if self.setup.is_emulated() => wanted.div_ceil(32),
            () if self.has_slow_model() => wanted.div_ceil(16),
            () => wanted,
        }
    }

    /// The status of a refused request that others follow. Theirs may overwrite it in an `mlx5` queue's one entry.
    pub fn buried_refusal(&self) -> Status {
        if self.setup.queued == Path::Mlx5 { Status::ChannelFailed } else { Status::RemoteAccess }
    }

    pub fn rank(&self) -> Rank<'_> {
        self.rank_with(&[])
    }

    /// A rank with these settings on top of the fixture's.
    #[track_caller]
    pub fn rank_with(&self, settings: &[(&str, &str)]) -> Rank<'_> {
        self.rank_from(0, settings)
    }

    /// The same, whose queue indices start at `first_index`.
    #[track_caller]
    pub fn rank_from(&self, first_index: u32, settings: &[(&str, &str)]) -> Rank<'_> {
        let site = self.site();
        let either = |wanted| if wanted { "try" } else { "no" };
        let timeout = format!("{}s", self.patience().as_secs());
        let device = self.next_device();
        let mut all = vec![
            ("device", device.as_str()),
            ("mapped", either(self.setup.path == Path::Mapped)),
            ("loopback", either(self.setup.queued == Path::Loopback)),
            ("timeout", &timeout),
            ("peers", "4"),
        ];
        match NIC.as_deref().filter(|_| self.setup.queued == Path::Verbs) {
            Some(nic) => all.extend([("verbs", "yes"), ("nic", nic)]),
            None => all.push(("verbs", "no")),
        }
        if !is_listed(self.setup.queued) {
            all.extend([(self.setup.queued.name(), "yes"), ("tcp", "no")]);
        }
        if self.is_time_sliced() && self.has_slow_model() {
            // The model answers a heartbeat only between its batches of copies.
            all.push(("peer_timeout", "60s"));
        }
        if self.setup.placement == Placement::Namespaces {
            all.push(("listen", ENDS[usize::from(self.sites.borrow().len() > 1)].1));
        }
        match MLX5.as_deref().filter(|_| self.setup.queued == Path::Mlx5) {
            Some(nic) => all.extend([("mlx5", "yes"), ("nic", nic)]),
            None => all.push(("mlx5", "no")),
        }
        if self.setup.has_model_nic() {
            all.push(("relaxed_ordering", "yes"));
        }
        all.extend(settings);
        if self.setup.is_emulated() {
            // Linux 6.1's Soft-RoCE stalls for good when it retries a fenced request, so it must never time out,
            // whatever the case asks for.
            all.push(("peer_timeout", "24h"));
        }
        let on_gpu = self.device == Device::Gpu && !settings.contains(&("device", "cpu"));
        let settings = all.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        // The first context of a worker waits for the driver to compile the kernels.
        self.allow(Duration::from_secs(90));
        let (context, address) = site.call(Command::Open { settings, first_index });
        self.allow(self.patience() * 3);
        Rank { fixture: self, site, context, address, on_gpu }
    }

    /// The setting `device` of the next rank.
    fn next_device(&self) -> String {
        if self.device == Device::Cpu {
            return "cpu".into();
        }
        let (all, mapping) = GPUS.get().expect("the GPUs are found before a case runs on one");
        let gpus = match self.setup.path {
            // The model NIC reaches one GPU.
            _ if self.has_slow_model() => &all[..1],
            Path::Mapped => mapping,
            _ => all,
        };
        gpus[self.ranks.replace(self.ranks.get() + 1) % gpus.len()].to_string()
    }

    /// Cuts the cable between the two namespaces, or mends it.
    pub fn set_cable_cut(&self, is_cut: bool) {
        ip(&self.sites.borrow()[0], if is_cut { "link set dev near down" } else { "link set dev near up" });
    }

    fn site(&self) -> Rc<Site> {
        let mut sites = self.sites.borrow_mut();
        let site = match (self.setup.placement, &sites[..]) {
            (Placement::OneProcess, [only]) => return only.clone(),
            (Placement::Namespaces, _) => site_in_namespace(&sites),
            _ => IDLE_SITES.lock().unwrap().pop().unwrap_or_else(|| Site::spawn(&[])),
        };
        sites.push(Rc::new(site));
        sites[sites.len() - 1].clone()
    }
}

fn enter(site: &Site) -> String {
    format!("nsenter --target {} --user --net --preserve-credentials", site.id())
}

fn ip(site: &Site, arguments: &str) {
    run(&format!("{} ip {arguments}", enter(site))).unwrap();
}

/// The first worker makes a user namespace and a network; the second another network in it, joined to the first by a
/// veth pair; and the rest join the second.
fn site_in_namespace(others: &[Rc<Site>]) -> Site {
    let under = match others {
        [] => "unshare --user --map-root-user --net".to_owned(),
        [first] => format!("{} unshare --net", enter(first)),
        [_, second, ..] => enter(second),
    };
    let site = Site::spawn(&under.split(' ').collect::<Vec<_>>());
    // Any answer shows that the namespaces are made.
    site.deadline.set(Instant::now() + Duration::from_secs(60));
    site.call::<u64>(Command::CountAllocations);
    match others {
        [] => ip(&site, "link add name near type veth peer name far"),
        [first] => ip(first, &format!("link set dev far netns {}", site.id())),
        _ => return site,
    }
    let (name, address) = ENDS[others.len()];
    ip(&site, &format!("address add {address}/24 dev {name}"));
    ip(&site, &format!("link set dev {name} up"));
    ip(&site, "link set dev lo up");
    site
}
