//! The settings of a context.

mod kind;
mod listen;
mod table;
#[cfg(test)]
mod tests;
mod units;

use alloc::format;
use alloc::string::String;

use kind::{Switch, ValueKind};
pub use listen::Listen;
use log::LevelFilter;
pub use table::Config;
pub use units::parse_size;

use crate::proto::text::Escaped;
use crate::{Error, Result, Status};

const PREFIX: &str = "PEAL_";

/// A context is made with room for this many peers, and a connect that finds no room adds as many again.
#[cfg(all(feature = "std", not(loom)))]
pub(crate) const PEERS_PER_BLOCK: u32 = 16;

/// A link between RDMA NICs may be silent for so many times `PEAL_PEER_TIMEOUT`. By default it then outlasts the same
/// link flaps as NCCL's.
#[cfg(all(feature = "std", not(loom)))]
pub(crate) const NIC_TIMEOUT_FACTOR: u32 = 3;

/// The most that `PEAL_CHANNELS` can be.
pub(crate) const MOST_CHANNELS: u32 = 256;

/// What a context runs on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The calling thread's current GPU if there is any GPU, else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The GPU with this CUDA ordinal.
    Gpu(u32),
    /// The calling thread's current GPU, and never the CPU.
    CurrentGpu,
}

/// Describes one field of [`Config`].
#[derive(Debug)]
pub struct Setting {
    name: &'static str,
    help: &'static str,
    accepts: fn() -> String,
    show: fn(&Config) -> String,
    is_valid: fn(&Config) -> bool,
    /// Changes nothing unless the text is an accepted value.
    store: fn(&mut Config, &str) -> Option<()>,
}

impl Setting {
    /// The name of the field, such as `queue_depth`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The name of the environment variable, such as `PEAL_QUEUE_DEPTH`.
    pub fn variable(&self) -> String {
        format!("{PREFIX}{}", self.name.to_ascii_uppercase())
    }

    /// What the setting does.
    pub fn help(&self) -> &'static str {
        self.help.trim()
    }

    /// The values that it takes, in words.
    pub fn accepts(&self) -> String {
        (self.accepts)()
    }

    /// Its value in `config`, as [`Config::set`] would take it.
    pub fn value(&self, config: &Config) -> String {
        (self.show)(config)
    }

    /// Its value when nobody sets it.
    pub fn default_value(&self) -> String {
        self.value(&Config::default())
    }

    fn refuse(&self, value: &str) -> Error {
        refuse(&self.variable(), value, &self.accepts())
    }

    fn find(name: &str) -> Result<&'static Self> {
        let name = trimmed(name);
        let lower = name.to_ascii_lowercase().replace('-', "_");
        let bare = lower.strip_prefix("peal_").unwrap_or(&lower);
        Config::settings().iter().find(|setting| setting.name == bare).ok_or_else(|| {
            let nearest = Config::settings().iter().min_by_key(|setting| edit_distance(bare, setting.name));
            let (name, nearest) = (Escaped::new(name), nearest.map(Self::variable).unwrap_or_default());
            Error::new(Status::BadSetting, format_args!("no setting is named \"{name}\"; the nearest is {nearest}"))
        })
    }
}

impl Config {
    /// Every setting.
    pub fn settings() -> &'static [Setting] {
        table::SETTINGS
    }

    /// Sets one setting from text. The name is a field's (`queue_depth`) or a variable's (`PEAL_QUEUE_DEPTH`).
    ///
    /// ```
    /// let mut config = peal::Config::default();
    /// config.set("staging", "64 MiB")?;
    /// assert_eq!(config.staging, 64 << 20);
    /// # Ok::<(), peal::Error>(())
    /// ```
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let (setting, value) = (Setting::find(name)?, unquoted(value));
        (setting.store)(self, value).ok_or_else(|| setting.refuse(value))
    }

    /// One setting as text, in a form that [`Config::set`] takes.
    pub fn get(&self, name: &str) -> Result<String> {
        Ok(Setting::find(name)?.value(self))
    }

    /// Checks that every field holds a value that its setting accepts.
    pub fn validate(&self) -> Result<()> {
        match Self::settings().iter().find(|setting| !(setting.is_valid)(self)) {
            Some(setting) => Err(setting.refuse(&setting.value(self))),
            None => Ok(()),
        }
    }

    /// The defaults, changed by the `PEAL_` variables of the environment.
    ///
    /// An empty variable counts as unset. One that names no setting is logged as a warning.
    #[cfg(feature = "std")]
    pub fn from_env() -> Result<Self> {
        let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let variables = std::env::vars_os().map(|(name, value)| (lossy(name), lossy(value)));
        Self::from_variables(variables, |unknown| log::warn!("{unknown}"))
    }

    #[cfg(any(feature = "std", test))]
    fn from_variables(variables: impl Iterator<Item = (String, String)>, mut warn: impl FnMut(Error)) -> Result<Self> {
        let mut config = Self::default();
        for (name, value) in variables {
            let upper = trimmed(&name).to_ascii_uppercase();
            let Some(bare) = upper.strip_prefix(PREFIX) else { continue };
            // These belong to the process's logger and to the test suite, not to a context.
            if bare == "LOG" || bare.starts_with("TEST_") {
                continue;
            }
            match Setting::find(&name) {
                Ok(_) if unquoted(&value).is_empty() => {}
                Ok(setting) => config.set(setting.name, &value)?,
                Err(unknown) => warn(unknown),
            }
        }
        Ok(config)
    }
}

/// The level that a value of `PEAL_LOG` names, or `None` if it is empty.
pub fn log_level(value: &str) -> Result<Option<LevelFilter>> {
    let value = unquoted(value);
    match (Switch.parse(value), value.parse()) {
        _ if value.is_empty() => Ok(None),
        (_, Ok(level)) => Ok(Some(level)),
        (Some(is_on), _) => Ok(Some(if is_on { LevelFilter::Debug } else { LevelFilter::Off })),
        _ if value.eq_ignore_ascii_case("warning") => Ok(Some(LevelFilter::Warn)),
        _ => Err(refuse("PEAL_LOG", value, "off, error, warn, info, debug or trace")),
    }
}

fn refuse(variable: &str, value: &str, accepts: &str) -> Error {
    let value = Escaped::new(value);
    Error::new(Status::BadSetting, format_args!("{variable} cannot be \"{value}\": it accepts {accepts}"))
}

/// Also trims a byte-order mark, which the first line of an environment file may carry.
fn trimmed(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

/// Strips quotes, which environment files often leave on a value. Text pasted from a document may have curly ones.
fn unquoted(value: &str) -> &str {
    let (value, quotes) = (trimmed(value), [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')]);
    quotes.iter().find_map(|&(open, close)| value.strip_prefix(open)?.strip_suffix(close)).map_or(value, trimmed)
}

/// Levenshtein's distance. The usual crate for it needs `std`.
fn edit_distance(typed: &str, name: &str) -> usize {
    let mut row: alloc::vec::Vec<usize> = (0..=name.len()).collect();
    for (i, a) in typed.bytes().take(64).enumerate() {
        let mut diagonal = core::mem::replace(&mut row[0], i + 1);
        for (j, b) in name.bytes().enumerate() {
            let best = (diagonal + usize::from(a != b)).min(row[j] + 1).min(row[j + 1] + 1);
            diagonal = core::mem::replace(&mut row[j + 1], best);
        }
    }
    row[name.len()]
}
