//! One setting: a byte with its place in the table and then its value, or else `NAME=VALUE`.

use peal::{Config, Status};

use crate::accepted;

fn with(name: &str, value: &str) -> Option<Config> {
    let mut config = Config::default();
    let outcome = accepted(config.set(name, value), &[Status::BadSetting]);
    assert!(outcome.is_some() || config == Config::default(), "a refused value changed something");
    outcome.map(|()| config)
}

pub fn check(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (name, value) = match input.first().and_then(|&nth| Config::settings().get(usize::from(nth))) {
        Some(setting) => (setting.name(), &text[1..]),
        None => text.split_once('=').unwrap_or((&text, "")),
    };
    let shown = |config: Option<Config>| config.map(|config| config.get(name).unwrap().to_ascii_lowercase());
    let config = with(name, value);
    let retyped = with(&name.to_ascii_uppercase(), &format!(" {}\r\n", value.to_ascii_uppercase()));
    assert_eq!(shown(config.clone()), shown(retyped), "letter case or spaces changed the outcome");

    let Some(config) = config else { return false };
    assert_eq!(config.validate(), Ok(()));
    let value = config.get(name).unwrap();
    assert!(!value.contains(char::is_control), "{value:?} is not fit to print");
    assert_eq!(with(name, &value), Some(config), "{value:?} does not read back");
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let others = [
        ("listen", "[fd00::5]:7000"),
        ("listen", "'ib0.8001'"),
        ("listen", "all:1"),
        ("socket_dir", "'/run/my job/'"),
        ("nic", "mlx5_0"),
        ("device", "cuda:1"),
        ("cache_bytes", "\"1_024.5 kiB\""),
        ("timeout", ".5 min"),
    ];
    let mut seeds = vec![b"PEAL_QUEUE_DEPTH=4k".to_vec()];
    for (setting, nth) in Config::settings().iter().zip(0..) {
        let others = others.iter().filter(|(name, _)| *name == setting.name()).map(|(_, value)| value.to_string());
        seeds.extend(others.chain([setting.default_value()]).map(|value| [&[nth], value.as_bytes()].concat()));
    }
    seeds
}
