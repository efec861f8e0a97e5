//! Contexts whose settings peal chooses, to try one path.

use crate::transport::{Caps, PROVIDERS};
use crate::{Config, Context, Error, Path, Result};

/// These settings with every path turned off but one, which is required. Mapped imports need a queued path too, and get
/// the first that works within a process.
pub fn only(path: Path, config: &Config) -> Config {
    let in_process = PROVIDERS.iter().find(|provider| provider.caps.contains(Caps::SAME_PROCESS));
    let beside = in_process.filter(|_| path == Path::Mapped).map(|provider| provider.path);
    let mut config = config.clone();
    for &each in Path::ALL {
        let mode = if each == path || Some(each) == beside { "yes" } else { "no" };
        config.set(each.name(), mode).expect("each path has a setting of its own name");
    }
    config
}

/// A context with one peer and one channel, that has only this path.
pub(super) fn trial_context(path: Path, config: &Config) -> Result<Context> {
    let config = Config { listen: None, peers: 1, channels: 1, ..only(path, config) };
    Context::new(&config).map_err(|error| Error::new(error.status(), real_cause(&error.to_string())))
}

/// The message of a failed trial, without the settings that were `yes` for that trial alone.
pub fn real_cause(message: &str) -> String {
    let prefixes =
        Config::settings().iter().flat_map(|it| [": ", ", and "].map(|end| format!("{} is yes{end}", it.variable())));
    prefixes.fold(message.into(), |message, prefix| message.replace(&prefix, ""))
}
