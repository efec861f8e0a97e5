//! What each rank finds, as it goes to rank 0 and into the JSON report.

use std::collections::BTreeMap;
use std::fs;

use peal::{Connection, Context, Import, Path};
use serde::{Deserialize, Serialize};

/// The paths through a NIC, in the order in which they are chosen.
const NIC_PATHS: [Path; 2] = [Path::Mlx5, Path::Verbs];

#[derive(Serialize, Deserialize)]
pub struct NicFacts {
    pub name: String,
    pub firmware: String,
}

/// What a rank runs on.
#[derive(Default, Serialize, Deserialize)]
pub struct RankFacts {
    pub rank: u32,
    pub host: String,
    pub linux: String,
    pub gpu: Option<String>,
    pub cuda_driver: Option<u32>,
    /// By rail.
    pub nics: Vec<NicFacts>,
    /// How it uses them, in words.
    pub nic_details: Option<String>,
    /// The settings that differ from their defaults.
    pub settings: BTreeMap<String, String>,
    /// How many of all ranks' adds to one of its words were lost.
    pub lost_adds: i64,
}

fn line_of(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

impl RankFacts {
    pub fn of(rank: u32, context: &Context) -> Self {
        let gpu = peal::internals::gpu_of(context);
        let nics = NIC_PATHS.into_iter().find_map(|path| peal::internals::describe_path(context, path).ok());
        // A description has the form "NAME port ... and NAME port ...; ...".
        let names = nics.iter().flat_map(|nics| nics.split(';').take(1)).flat_map(|nics| nics.split(" and "));
        let names = names.filter_map(|nic| nic.split(' ').next());
        let settings = peal::Config::settings().iter().filter(|it| it.value(context.config()) != it.default_value());
        Self {
            rank,
            host: line_of("/proc/sys/kernel/hostname"),
            linux: line_of("/proc/sys/kernel/osrelease"),
            gpu: gpu.map(|gpu| format!("{gpu:?}")),
            cuda_driver: gpu.map(|gpu| gpu.driver_version()),
            nics: names
                .map(|name| NicFacts {
                    name: name.into(),
                    firmware: line_of(&format!("/sys/class/infiniband/{name}/fw_ver")),
                })
                .collect(),
            nic_details: nics,
            settings: settings.map(|setting| (setting.variable(), setting.value(context.config()))).collect(),
            lost_adds: 0,
        }
    }
}

/// What is wrong with a pair, the worst last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    #[default]
    Ok,
    /// The group did not form, and this pair was not the cause.
    Untested,
    Slow,
    /// Its NICs are of different rails, and do not reach each other.
    OtherRail,
    Unreachable,
    Wrong,
}

/// What went from one rank to another.
#[derive(Default, Serialize, Deserialize)]
pub struct PairFacts {
    pub from: u32,
    pub to: u32,
    pub verdict: Verdict,
    pub data_path: Option<String>,
    pub signal_path: Option<String>,
    /// Why it does not take better paths.
    pub why: Vec<String>,
    /// Why the probe of the peer's NIC failed, if it did.
    pub failed_probe: Option<String>,
    pub error: Option<String>,
    /// The fastest fetch-add.
    pub round_trip_us: Option<f64>,
    /// The best rate of one block's puts, with their flush.
    pub put_gb_per_s: Option<f64>,
    pub signals_checked: u64,
    pub early_signals: u64,
    pub wrong_puts: u64,
    pub wrong_gets: u64,
    pub wrong_atomics: u64,
    pub problem: Option<String>,
    pub remedy: Option<String>,
}

impl PairFacts {
    pub fn note_connection(&mut self, peer: &Connection) {
        self.why.extend(NIC_PATHS.into_iter().filter_map(|path| peer.why_not(path)).map(String::from));
        self.failed_probe = self.why.iter().find(|why| why.contains("probing the peer's NIC")).cloned();
        (self.data_path, self.signal_path) = (Some(peer.path().to_string()), Some(peer.path().to_string()));
    }

    pub fn note_import(&mut self, import: &Import) {
        (self.data_path, self.signal_path) = (Some(import.path().to_string()), Some(import.signal_path().to_string()));
        self.why.extend(import.why_not_mapped().map(|why| format!("not mapped: {why}")));
        if import.signal_path() != import.path() {
            let why = match NIC_PATHS.contains(&import.signal_path()) {
                true => "the peer's NIC makes all atomics on its memory",
                false => "atomics through the mapping would not be atomic against those of the memory's other users",
            };
            self.why.push(format!("signals are queued: {why}"));
        }
    }
}

/// What the receiving end of a pair found.
#[derive(Default, Serialize, Deserialize)]
pub struct Arrivals {
    pub signals_checked: u64,
    pub early_signals: u64,
    pub wrong_puts: u64,
    pub error: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct RankReport {
    pub facts: RankFacts,
    /// By the rank that it sent to.
    pub sent: Vec<PairFacts>,
    /// By the rank that it received from. It is empty if the group did not form.
    pub received: Vec<Arrivals>,
}
