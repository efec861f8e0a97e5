//! `peal info`.

use std::io::{self, Write};

use peal::{Capability, CapabilityKind, Config};
use serde_json::{Value, json};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const SECTIONS: [(&str, CapabilityKind); 2] = [("paths", CapabilityKind::Path), ("features", CapabilityKind::Feature)];

#[derive(clap::Args)]
pub struct InfoOptions {
    /// Print everything, the settings too, as one JSON object
    #[arg(long)]
    json: bool,
    /// List the settings instead, with their values here and what they accept
    #[arg(long, conflicts_with = "json")]
    settings: bool,
    /// Run a put, a get and atomics through each RDMA NIC and back, on mlx5 and on verbs
    #[arg(long, conflicts_with_all = ["json", "settings"])]
    self_test: bool,
}

pub fn run(options: &InfoOptions, config: &Config, out: &mut impl Write) -> anyhow::Result<()> {
    if options.settings {
        write_settings(config, out)?;
    } else if options.self_test {
        let rows = peal::self_test(config).map_err(|why| why.during("there is no NIC to test"))?;
        writeln!(out, "peal {VERSION}\n")?;
        rows.iter().try_for_each(|row| write_row(row, out))?;
        anyhow::ensure!(rows.iter().any(|row| row.available), "no NIC passed on either path");
    } else if options.json {
        writeln!(out, "{:#}", to_json(&peal::probe(config), config))?;
    } else {
        write_capabilities(&peal::probe(config), out)?;
    }
    Ok(())
}

fn write_capabilities(capabilities: &[Capability], out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "peal {VERSION}")?;
    for (heading, kind) in SECTIONS {
        writeln!(out, "\n{heading}")?;
        capabilities.iter().filter(|row| row.kind == kind).try_for_each(|row| write_row(row, out))?;
    }
    Ok(())
}

fn write_row(capability: &Capability, out: &mut impl Write) -> io::Result<()> {
    let verdict = if capability.available { "yes" } else { "no" };
    writeln!(out, "  {:<12}{verdict:<5}{}", capability.name, capability.detail)?;
    if let Some(remedy) = &capability.remedy {
        writeln!(out, "{:19}remedy: {remedy}", "")?;
    }
    Ok(())
}

fn write_settings(config: &Config, out: &mut impl Write) -> io::Result<()> {
    Config::settings().iter().try_for_each(|setting| {
        writeln!(out, "{}={}\n    {}", setting.variable(), setting.value(config), setting.help())?;
        writeln!(out, "    Accepts {}. The default is {}.", setting.accepts(), setting.default_value())
    })
}

fn entry(row: &Capability) -> Value {
    json!({ "name": row.name, "available": row.available, "detail": row.detail, "remedy": row.remedy })
}

fn to_json(capabilities: &[Capability], config: &Config) -> Value {
    let settings = Config::settings().iter().map(|setting| (setting.name(), setting.value(config)));
    let mut report = json!({ "version": VERSION, "settings": settings.collect::<Value>() });
    for (heading, kind) in SECTIONS {
        report[heading] = capabilities.iter().filter(|row| row.kind == kind).map(entry).collect();
    }
    report
}
