//! Numbers with units, as people type them.

use alloc::format;
use alloc::string::String;
use core::time::Duration;

const SIZES: [(&str, u128); 5] = [("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1)];
const SECOND: u128 = 1_000_000_000;
const TIMES: [(&str, u128); 6] =
    [("h", 3600 * SECOND), ("min", 60 * SECOND), ("s", SECOND), ("ms", 1_000_000), ("us", 1000), ("ns", 1)];

/// Reads a decimal number and its unit, which `scale` gets in lower case. The product must be whole.
fn parse_scaled(text: &str, scale: impl Fn(&str) -> Option<u128>) -> Option<u64> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.' && c != '_').unwrap_or(text.len());
    let number = text[..end].replace('_', "");
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    // Without a unit, the point in `2.000` is more likely a thousands separator, so reject it.
    let scale = scale(&text[end..].trim().to_ascii_lowercase()).filter(|&scale| scale != 1 || fraction.len() != 3)?;
    let scaled = digits.checked_mul(scale)?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    scaled.is_multiple_of(divisor).then(|| (scaled / divisor).try_into().ok())?
}

fn binary_prefix(prefix: &str) -> Option<u128> {
    match prefix {
        "" => Some(1),
        "k" | "ki" => Some(1 << 10),
        "m" | "mi" => Some(1 << 20),
        "g" | "gi" => Some(1 << 30),
        "t" | "ti" => Some(1 << 40),
        _ => None,
    }
}

pub(super) fn parse_count(text: &str) -> Option<u64> {
    parse_scaled(text, binary_prefix)
}

/// A size as people type it, such as `64K` or `2 MiB`.
pub fn parse_size(text: &str) -> Option<u64> {
    parse_scaled(text, |unit| {
        binary_prefix(["bytes", "byte", "b"].iter().find_map(|word| unit.strip_suffix(word)).unwrap_or(unit))
    })
}

pub(super) fn parse_time(text: &str) -> Option<Duration> {
    let nanoseconds = parse_scaled(text, |unit| match unit {
        // Libraries disagree on what a bare number means, so only zero may go without a unit.
        "" if text == "0" => Some(1),
        "ns" | "nsec" => Some(1),
        "us" | "µs" | "μs" | "usec" => Some(1000),
        "ms" | "msec" => Some(1_000_000),
        "s" | "sec" | "secs" | "second" | "seconds" => Some(SECOND),
        "m" | "min" | "mins" | "minute" | "minutes" => Some(60 * SECOND),
        "h" | "hr" | "hour" | "hours" => Some(3600 * SECOND),
        _ => None,
    });
    nanoseconds.map(Duration::from_nanos)
}

/// Shows a value in the largest unit that divides it.
fn show_scaled(value: u128, units: &[(&str, u128)]) -> String {
    let unit = units.iter().find(|(_, scale)| value != 0 && value.is_multiple_of(*scale));
    unit.map_or_else(|| "0".into(), |(name, scale)| format!("{} {name}", value / scale))
}

pub(super) fn show_size(bytes: u64) -> String {
    show_scaled(bytes.into(), &SIZES)
}

pub(super) fn show_time(time: Duration) -> String {
    show_scaled(time.as_nanos(), &TIMES)
}
