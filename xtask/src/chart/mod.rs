//! `cargo xtask chart`: the GPU benchmarks' result lines as a chart, and as tables that hold them to their targets.

mod svg;
mod table;
mod targets;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use self::targets::Group;
use crate::workspace;

const CHART: &str = "docs/performance.svg";

/// Writes the chart, and returns the tables as Markdown.
pub fn draw(results: &Path) -> Result<String> {
    let results = Results::parse(&workspace::read(results)?).with_context(|| results.display().to_string())?;
    workspace::write_if_changed(&workspace::root().join(CHART), &svg::render(&results))?;
    Ok(format!("{}\n{}", table::render(&results), table::render_targets(&results)))
}

/// One result line.
#[derive(Deserialize)]
struct Figure {
    bench: String,
    case: String,
    mode: Option<String>,
    #[serde(rename = "impl")]
    implementation: String,
    value: f64,
    min: f64,
    max: f64,
    unit: String,
    verified: bool,
}

impl Figure {
    fn is_time(&self) -> bool {
        matches!(self.unit.as_str(), "us" | "ns")
    }

    /// Whether it is the same in every run.
    fn is_count(&self) -> bool {
        self.unit == "registers"
    }

    /// Grows with speed, whatever the unit.
    fn speed(&self) -> f64 {
        if self.is_time() { self.value.recip() } else { self.value }
    }

    /// The unit as the manual writes it.
    fn unit(&self) -> &str {
        match self.unit.as_str() {
            "us" => "µs",
            "Mops/s" => "M puts/s",
            unit => unit,
        }
    }
}

struct Results(Vec<Figure>);

impl Results {
    /// Reads the output of `run bench`. Lines that are not JSON are the runner's own, if its stderr was kept too.
    fn parse(text: &str) -> Result<Self> {
        let mut figures = Vec::new();
        for (line, number) in text.lines().map(str::trim).zip(1..).filter(|(line, _)| line.starts_with('{')) {
            let figure: Figure = serde_json::from_str(line).with_context(|| format!("line {number}"))?;
            ensure!(figure.verified, "line {number}: the result failed its check");
            // Memory may grow by nothing.
            ensure!(figure.value > 0.0 || figure.unit == "MiB", "line {number}: the value is not positive");
            figures.push(figure);
        }
        ensure!(!figures.is_empty(), "there is no result line");
        Ok(Self(figures))
    }

    /// The last figure for this case, so that a rerun may be appended.
    fn find(&self, group: &Group, case: &str, implementation: &str) -> Option<&Figure> {
        self.0.iter().rfind(|figure| {
            (figure.bench.as_str(), figure.mode.as_deref()) == (group.bench, group.mode)
                && (figure.case.as_str(), figure.implementation.as_str()) == (case, implementation)
        })
    }
}

/// Three significant digits, or all of the whole part.
fn rounded(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Result lines from `bench case mode impl value unit`, where a mode of `-` is none.
    fn lines(rows: &[&str]) -> String {
        let line = |row: &&str| {
            let [bench, case, mode, implementation, value, unit] = row.split(' ').collect::<Vec<_>>()[..] else {
                panic!("{row}")
            };
            let (value, mode) = (value.parse::<f64>().unwrap(), Some(mode).filter(|&mode| mode != "-"));
            let figure = serde_json::json!({"bench": bench, "case": case, "mode": mode, "impl": implementation,
                "value": value, "min": value / 2.0, "max": value * 2.0, "unit": unit, "verified": true});
            format!("ok      a program (1.0 s)\n{figure}\n")
        };
        rows.iter().map(line).collect()
    }

    #[track_caller]
    fn assert_row(rows: &[&str], row: &str) {
        let results = Results::parse(&lines(rows)).unwrap();
        let table = table::render(&results) + &table::render_targets(&results);
        assert!(table.lines().any(|line| line.ends_with(row)), "{table}");
    }

    #[test]
    fn the_best_peer_includes_the_warp_call_but_not_the_per_block_mode() {
        let rows = [
            "post 32768t-128q prompt peal 2000 Mops/s",
            "post 32768t-128q prompt ucx 50 Mops/s",
            "post 32768t-128q prompt doca 30 Mops/s",
            "post 32768t-128q prompt doca-warp 2400 Mops/s",
            "post 32768t-128q prompt doca-block-warp 9000 Mops/s",
            "post 32768t-128q deferred peal 9999 Mops/s",
        ];
        assert_row(&rows, "| 0.833× | 1× the best peer | no |");
        assert_row(&rows[..3], "| 40.0× | 1× the best peer | yes |");
        assert_row(&rows[..2], "|  | 1× the best peer | not measured |");
    }

    #[test]
    fn a_time_is_better_when_it_is_less() {
        assert_row(
            &["pingpong 8B - peal 2 us", "pingpong 8B - ucx 3 us"],
            "| 0.667× | at most 1.25× the time of UCX | yes |",
        );
        assert_row(
            &["pingpong packet - peal 1 us", "pingpong 8B - ucx 2 us"],
            "| 0.500× | at most 0.55× the time of UCX's `8B` | yes |",
        );
        let mixed_units = ["proxy rtt - peal 14 us", "proxy 8B - peal 50 Mops/s"];
        assert_row(&mixed_units, "| `rtt` | 14.0 (7.00–28.0) µs |");
        assert_row(&mixed_units, "| `rtt` |  | at most 10 µs | no |");
        assert_row(&["proxy rtt - peal 14 us", "proxy rtt - peal 9 us"], "| at most 10 µs | yes |");
        assert_row(&["proxy 7168B - peal 7.9 GB/s"], "| 8 GB/s | no |");
    }

    #[test]
    fn a_workload_may_take_only_so_much_longer_than_its_baseline() {
        let moe = ["moe real - peal 41.6 us", "moe real - raw 40 us"];
        assert_row(&moe, "| 1.04× | at most 1.05× the time of raw pointers | yes |");
        let kv = ["kv 256MiB - peal 260 us", "kv 256MiB - memcpy 200 us"];
        assert_row(&kv, "| 1.30× | at most 1.1× the time of cudaMemcpy | no |");
    }

    #[test]
    fn bars_are_in_proportion_within_a_case() {
        let rows = lines(&["copy 8b-off1 - peal 400 GB/s", "copy 8b-off1 - ucx 100 GB/s"]);
        let chart = svg::render(&Results::parse(&rows).unwrap());
        let bars = chart.lines().filter(|line| line.contains(r#"class="bar""#));
        let widths: Vec<f64> =
            bars.map(|bar| bar.split("width=\"").nth(1).unwrap().split('"').next().unwrap().parse().unwrap()).collect();
        assert_eq!(widths, [widths[1] * 4.0, widths[1]]);
    }

    #[test]
    fn results_that_cannot_be_trusted_are_refused() {
        let refusal = |text: &str| format!("{:#}", Results::parse(text).err().unwrap());
        let good = lines(&["proxy rtt - peal 14 us"]);
        assert_eq!(refusal(&good.replace("true", "false")), "line 2: the result failed its check");
        assert!(refusal(&good.replace("value", "worth")).starts_with("line 2: missing field `value`"));
        assert_eq!(refusal("0 passed"), "there is no result line");
    }
}
