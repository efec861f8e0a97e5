//! The kinds of value that settings hold: how each is read, checked, shown and described.

use alloc::format;
use alloc::string::{String, ToString};
use core::time::Duration;

use super::{Device, Listen, units};
use crate::Mode;

pub(super) trait ValueKind {
    type Value;

    /// Reads text that is already trimmed.
    fn parse(&self, text: &str) -> Option<Self::Value>;
    fn show(&self, value: &Self::Value) -> String;
    fn accepts(&self) -> String;

    fn allows(&self, _value: &Self::Value) -> bool {
        true
    }
}

/// A kind of whole number between two bounds.
pub(super) trait Bounded: ValueKind<Value: Copy + Into<u64>> {
    fn bounds(&self) -> String;
}

fn is_any(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// For a value that is shown as it was given.
fn is_printable(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
}

/// The least and the most.
pub(super) struct Count(pub u32, pub u32);

impl ValueKind for Count {
    type Value = u32;

    fn parse(&self, text: &str) -> Option<u32> {
        units::parse_count(text)?.try_into().ok()
    }
    fn show(&self, value: &u32) -> String {
        value.to_string()
    }
    fn accepts(&self) -> String {
        format!("a number {}", self.bounds())
    }
    fn allows(&self, value: &u32) -> bool {
        (self.0..=self.1).contains(value)
    }
}

impl Bounded for Count {
    fn bounds(&self) -> String {
        format!("from {} to {}", self.0, self.1)
    }
}

/// The least and the most, in bytes.
pub(super) struct Size(pub u64, pub u64);

impl ValueKind for Size {
    type Value = u64;

    fn parse(&self, text: &str) -> Option<u64> {
        units::parse_size(text)
    }
    fn show(&self, value: &u64) -> String {
        units::show_size(*value)
    }
    fn accepts(&self) -> String {
        format!("a size {}", self.bounds())
    }
    fn allows(&self, value: &u64) -> bool {
        (self.0..=self.1).contains(value)
    }
}

impl Bounded for Size {
    fn bounds(&self) -> String {
        format!("from {} to {}", self.show(&self.0), self.show(&self.1))
    }
}

pub(super) struct PowerOfTwo<K>(pub K);

impl<K: Bounded> ValueKind for PowerOfTwo<K> {
    type Value = K::Value;

    fn parse(&self, text: &str) -> Option<K::Value> {
        self.0.parse(text)
    }
    fn show(&self, value: &K::Value) -> String {
        self.0.show(value)
    }
    fn accepts(&self) -> String {
        format!("a power of two {}", self.0.bounds())
    }
    fn allows(&self, value: &K::Value) -> bool {
        self.0.allows(value) && (*value).into().is_power_of_two()
    }
}

/// The shortest and the longest.
pub(super) struct Time(pub Duration, pub Duration);

impl ValueKind for Time {
    type Value = Duration;

    fn parse(&self, text: &str) -> Option<Duration> {
        units::parse_time(text)
    }
    fn show(&self, value: &Duration) -> String {
        units::show_time(*value)
    }
    fn accepts(&self) -> String {
        format!("a time with its unit, from {} to {}", self.show(&self.0), self.show(&self.1))
    }
    fn allows(&self, value: &Duration) -> bool {
        (self.0..=self.1).contains(value)
    }
}

/// A limit that may be absent.
pub(super) enum Limit {
    Entries,
    Bytes,
}

impl ValueKind for Limit {
    type Value = Option<u64>;

    fn parse(&self, text: &str) -> Option<Option<u64>> {
        match self {
            _ if is_any(text, &["unlimited", "inf", "infinite", "none"]) => Some(None),
            Self::Entries => units::parse_count(text).map(Some),
            Self::Bytes => units::parse_size(text).map(Some),
        }
    }
    fn show(&self, value: &Option<u64>) -> String {
        match (self, value) {
            (_, None) => "unlimited".into(),
            (Self::Entries, Some(entries)) => entries.to_string(),
            (Self::Bytes, Some(bytes)) => units::show_size(*bytes),
        }
    }
    fn accepts(&self) -> String {
        match self {
            Self::Entries => "a number, or unlimited".into(),
            Self::Bytes => "a size, or unlimited".into(),
        }
    }
}

pub(super) struct Switch;

impl ValueKind for Switch {
    type Value = bool;

    fn parse(&self, text: &str) -> Option<bool> {
        let yes = is_any(text, &["yes", "y", "on", "true", "1", "enable", "enabled"]);
        (yes || is_any(text, &["no", "n", "off", "false", "0", "disable", "disabled"])).then_some(yes)
    }
    fn show(&self, value: &bool) -> String {
        if *value { "yes" } else { "no" }.into()
    }
    fn accepts(&self) -> String {
        "yes or no".into()
    }
}

pub(super) struct ModeName;

impl ValueKind for ModeName {
    type Value = Mode;

    fn parse(&self, text: &str) -> Option<Mode> {
        match Switch.parse(text) {
            Some(true) => Some(Mode::Yes),
            Some(false) => Some(Mode::No),
            None => is_any(text, &["try", "auto"]).then_some(Mode::Try),
        }
    }
    fn show(&self, value: &Mode) -> String {
        if *value == Mode::Try { "try".into() } else { Switch.show(&(*value == Mode::Yes)) }
    }
    fn accepts(&self) -> String {
        "yes, no or try".into()
    }
}

pub(super) struct DeviceName;

impl ValueKind for DeviceName {
    type Value = Device;

    fn parse(&self, text: &str) -> Option<Device> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Some(Device::Auto),
            "cpu" | "host" => Some(Device::Cpu),
            "gpu" | "cuda" => Some(Device::CurrentGpu),
            text => {
                let named = text.strip_prefix("gpu").or_else(|| text.strip_prefix("cuda"));
                named.map_or(text, |rest| rest.trim_start_matches([':', ' '])).parse().ok().map(Device::Gpu)
            }
        }
    }
    fn show(&self, value: &Device) -> String {
        match value {
            Device::Auto => "auto".into(),
            Device::Cpu => "cpu".into(),
            Device::CurrentGpu => "gpu".into(),
            Device::Gpu(ordinal) => format!("gpu:{ordinal}"),
        }
    }
    fn accepts(&self) -> String {
        "auto, cpu, gpu, or a GPU's number as 0 or gpu:0".into()
    }
}

pub(super) struct ListenName;

impl ValueKind for ListenName {
    type Value = Option<String>;

    fn parse(&self, text: &str) -> Option<Option<String>> {
        Some((!is_any(text, &["", "auto"])).then(|| text.into()))
    }
    fn show(&self, value: &Option<String>) -> String {
        value.as_deref().unwrap_or("auto").into()
    }
    fn accepts(&self) -> String {
        "auto, all, an interface name, an IP address, or address:port".into()
    }
    fn allows(&self, value: &Option<String>) -> bool {
        value.as_deref().is_none_or(|text| is_printable(text) && Listen::parse(text).is_some())
    }
}

/// A value that peal chooses unless it is set.
pub(super) struct OrAuto<K>(pub K);

impl<K: ValueKind> ValueKind for OrAuto<K> {
    type Value = Option<K::Value>;

    fn parse(&self, text: &str) -> Option<Self::Value> {
        if is_any(text, &["", "auto"]) { Some(None) } else { self.0.parse(text).map(Some) }
    }
    fn show(&self, value: &Self::Value) -> String {
        value.as_ref().map_or("auto".into(), |value| self.0.show(value))
    }
    fn accepts(&self) -> String {
        format!("auto, or {}", self.0.accepts())
    }
    fn allows(&self, value: &Self::Value) -> bool {
        value.as_ref().is_none_or(|value| self.0.allows(value))
    }
}

pub(super) struct NicName;

impl ValueKind for NicName {
    type Value = String;

    fn parse(&self, text: &str) -> Option<String> {
        let names = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|name| !name.is_empty());
        Some(names.collect::<alloc::vec::Vec<_>>().join(","))
    }
    fn show(&self, value: &String) -> String {
        value.clone()
    }
    fn accepts(&self) -> String {
        "the names of up to four different RDMA devices, such as mlx5_0 or mlx5_0,mlx5_1".into()
    }
    fn allows(&self, value: &String) -> bool {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
        let is_new = |nth, name: &str| !value.split(',').take(nth).any(|earlier| earlier.eq_ignore_ascii_case(name));
        value.split(',').enumerate().all(|(nth, name)| {
            nth < peal_device::internals::descriptor::MAX_RAILS
                && (1..64).contains(&name.len())
                && name.bytes().all(is_plain)
                && is_new(nth, name)
        })
    }
}

pub(super) struct FolderPath;

impl ValueKind for FolderPath {
    type Value = Option<String>;

    fn parse(&self, text: &str) -> Option<Option<String>> {
        Some((!is_any(text, &["", "none"])).then(|| text.into()))
    }
    fn show(&self, value: &Option<String>) -> String {
        value.as_deref().unwrap_or("none").into()
    }
    fn accepts(&self) -> String {
        "none, or the path of a folder, in ASCII".into()
    }
    fn allows(&self, value: &Option<String>) -> bool {
        value.as_deref().is_none_or(|text| is_printable(text) && super::unquoted(text) == text)
    }
}

pub(super) struct ContextName;

impl ValueKind for ContextName {
    type Value = Option<String>;

    fn parse(&self, text: &str) -> Option<Option<String>> {
        Some((!is_any(text, &["", "auto"])).then(|| text.into()))
    }
    fn show(&self, value: &Option<String>) -> String {
        value.as_deref().unwrap_or("auto").into()
    }
    fn accepts(&self) -> String {
        "auto, or one line of up to 255 bytes".into()
    }
    fn allows(&self, value: &Option<String>) -> bool {
        value.as_deref().is_none_or(crate::proto::text::is_name)
    }
}
