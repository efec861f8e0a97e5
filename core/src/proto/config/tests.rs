use core::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::Mode;

fn with(name: &str, value: &str) -> Config {
    let mut config = Config::default();
    config.set(name, value).unwrap();
    config
}

#[test]
fn values_are_read_as_people_type_them() {
    for text in [
        "2097152",
        "2M",
        "2m",
        "2 MiB",
        " 2mb\r\n",
        "2048K",
        "2_097_152 bytes",
        "\"2 MiB\"",
        "2.0Mi",
        "\u{feff}“2\u{a0}M”",
    ] {
        assert_eq!(with("staging", text).staging, 2_097_152, "{text:?}");
    }
    assert_eq!(with("staging", ".5G").staging, 536_870_912);
    for text in ["500ms", "500 MS", "0.5 s", "500000us", "500000 µs", ".5 seconds\r"] {
        assert_eq!(with("timeout", text).timeout, Duration::from_millis(500), "{text:?}");
    }
    assert_eq!(with("timeout", "2 min").timeout, Duration::from_secs(120));
    assert_eq!(with("proxy_spin", "0").proxy_spin, Duration::ZERO);
    for (text, mode) in
        [("ON", Mode::Yes), ("1", Mode::Yes), ("True\r\n", Mode::Yes), ("off", Mode::No), ("Try", Mode::Try)]
    {
        assert_eq!(with("gdrcopy_pcie", text).gdrcopy_pcie, mode);
    }
    for (text, device) in
        [("CPU", Device::Cpu), ("3", Device::Gpu(3)), ("cuda:1", Device::Gpu(1)), ("gpu", Device::CurrentGpu)]
    {
        assert_eq!(with("device", text).device, device);
    }
    assert!(!with("cache", "No").cache);
    assert_eq!(with("cache_bytes", "64K").cache_bytes, Some(65536));
    assert_eq!(with("cache_entries", "Unlimited").cache_entries, None);
    for name in ["queue_depth", "PEAL_QUEUE_DEPTH", " Queue-Depth "] {
        assert_eq!(with(name, "4k").queue_depth, 4096);
    }
}

#[test]
fn a_wrong_value_names_the_variable_and_changes_nothing() {
    let mut config = Config::default();
    let error = config.set("queue_depth", "1000\n\x1b").unwrap_err();
    assert_eq!(error.status(), Status::BadSetting);
    assert_eq!(
        error.to_string(),
        r#"PEAL_QUEUE_DEPTH cannot be "1000\n\x1b": it accepts a power of two from 4 to 32768"#
    );
    let wrong: [(&str, &[&str]); 8] = [
        ("queue_depth", &["1000", "2", "64K", ""]),
        ("peers", &["0", "65537", "-1", "1.5", "4294967297", "8 B", "1,6", "2.000"]),
        ("staging", &["511K", "2G", "1.2.3M", "M", "1 MiBs", "99999999999999999999999999999999999999999T"]),
        ("inbox", &["3M"]),
        ("timeout", &["10", "0", "25h", "1 fortnight"]),
        ("tcp", &["maybe"]),
        ("device", &["gpu:", "tpu", "-1"]),
        (
            "listen",
            &[
                "5000",
                "10.0.0.256",
                "10.0.0.1:70000",
                "a b",
                "node17.example.org",
                "eth0:80",
                "''eth0''",
                "'eth0",
                "all\x0c:96",
            ],
        ),
    ];
    for (name, values) in wrong {
        for value in values {
            let message = config.set(name, value).expect_err(value).to_string();
            assert!(message.starts_with(&format!("PEAL_{} cannot be", name.to_uppercase())), "{message}");
        }
    }
    assert_eq!(config, Config::default());
}

#[test]
fn validate_checks_fields_that_were_set_directly() {
    assert_eq!(Config::default().validate(), Ok(()));
    let error = Config { inbox: 3 << 20, ..Config::default() }.validate().unwrap_err();
    assert_eq!(error.to_string(), "PEAL_INBOX cannot be \"3 MiB\": it accepts a power of two from 256 KiB to 256 MiB");
    assert!(Config { timeout: Duration::MAX, ..Config::default() }.validate().is_err());
}

#[test]
fn the_environment_sets_warns_and_fails() {
    let read = |variables: &[(&str, &str)]| {
        let mut warnings = Vec::new();
        let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
        (Config::from_variables(variables, |warning| warnings.push(warning.to_string())), warnings)
    };
    let (config, warnings) = read(&[
        ("\u{feff} PEAL_PEERS ", "32\r"),
        ("PEAL_TCP", " "),
        ("CHANNELS", "1"),
        ("PEAL_LOG", "debug"),
        ("PEAL_QUEUEDEPHT", "8"),
    ]);
    assert_eq!(config, Ok(Config { peers: 32, ..Config::default() }));
    assert_eq!(warnings, ["no setting is named \"PEAL_QUEUEDEPHT\"; the nearest is PEAL_QUEUE_DEPTH"]);
    assert_eq!(read(&[("PEAL_PEERS", "many")]).0.unwrap_err().status(), Status::BadSetting);
}

#[test]
fn the_log_level_is_read_like_a_setting() {
    use LevelFilter::{Debug, Off, Trace, Warn};
    for (text, level) in [("\"TRACE\"\r\n", Trace), (" Warning", Warn), ("off", Off), ("0", Off), ("1", Debug)] {
        assert_eq!(log_level(text), Ok(Some(level)), "{text:?}");
    }
    assert_eq!(log_level(" "), Ok(None));
    let message = r#"PEAL_LOG cannot be "lo\nud": it accepts off, error, warn, info, debug or trace"#;
    assert_eq!(log_level("lo\nud").unwrap_err().to_string(), message);
}

#[test]
fn listen_takes_names_addresses_and_ports() {
    assert_eq!(Listen::parse(" ib0.8001 "), Some(Listen::Interface("ib0.8001")));
    for (text, address) in [
        ("10.1.2.3", "10.1.2.3:0"),
        ("10.1.2.3:7000", "10.1.2.3:7000"),
        ("fd00::1", "[fd00::1]:0"),
        ("[FD00::1]:7000", "[fd00::1]:7000"),
        ("LocalHost:7000", "127.0.0.1:7000"),
        ("all", "[::]:0"),
    ] {
        assert_eq!(Listen::parse(text), Some(Listen::Address(address.parse().unwrap())));
    }
}

#[test]
fn the_manual_lists_exactly_the_settings() {
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md")).unwrap();
    let listed: Vec<_> = manual.lines().filter(|line| line.starts_with("| `PEAL_")).collect();
    let row = |s: &Setting| format!("| `{}` | {} | {} | {} |", s.variable(), s.default_value(), s.accepts(), s.help());
    let rows: Vec<_> = Config::settings().iter().map(row).collect();
    assert!(listed == rows, "the table in docs/settings.md should be:\n{}\n", rows.join("\n"));
}

proptest! {
    #![proptest_config(crate::seeded::config())]

    #[test]
    fn any_text_is_refused_cleanly_or_stored_as_a_value_that_reads_back(
        text in ".{0,12}|[0-9._]{1,45}|[0-9]{1,4}(\\.[05])? ?(k|M|GiB|b|ms|s|min|)|(gpu:|\\[::1\\]:|eth)[0-9]{1,5}",
    ) {
        for setting in Config::settings() {
            let mut config = Config::default();
            if let Err(error) = config.set(setting.name(), &text) {
                prop_assert!(error.to_string().bytes().all(|byte| matches!(byte, b' '..=b'~')));
                prop_assert_eq!(&config, &Config::default());
            }
            prop_assert_eq!(config.validate(), Ok(()));
            prop_assert_eq!(with(setting.name(), &config.get(setting.name())?), config);
        }
    }
}
