//! The report as a person reads it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use super::findings::{PairFacts, Verdict};
use super::verdicts::Report;

/// The most ranks, and pairs of each verdict, that get a line of their own. The JSON has all.
const MOST_LINES: usize = 16;
/// The most columns in one block of the matrix.
const COLUMNS: usize = 64;

/// Another rank's text may hold anything.
fn plain(text: &str) -> String {
    text.chars().flat_map(|c| if c.is_control() { Vec::from_iter(c.escape_debug()) } else { vec![c] }).collect()
}

fn mark(pair: &PairFacts) -> char {
    match (pair.verdict, pair.data_path.as_deref()) {
        (Verdict::Wrong, _) => '!',
        (Verdict::Unreachable, _) => 'X',
        (Verdict::OtherRail, _) => '/',
        (Verdict::Slow, _) => 'S',
        (Verdict::Untested, _) => '?',
        (Verdict::Ok, Some("mapped")) => 'm',
        (Verdict::Ok, Some("mlx5")) => 'n',
        (Verdict::Ok, path) => path.and_then(|path| plain(path).chars().next()).unwrap_or('?'),
    }
}

fn write_matrix(report: &Report, out: &mut impl Write) -> io::Result<()> {
    let ranks = report.ranks.len();
    let space = if ranks <= 32 { " " } else { "" };
    for first in (0..ranks).step_by(COLUMNS) {
        let columns = first..ranks.min(first + COLUMNS);
        writeln!(out)?;
        for unit in [1000, 100, 10, 1].into_iter().filter(|&unit| unit == 1 || unit < ranks) {
            let digit = |to: usize| {
                if to >= unit || unit == 1 { format!("{space}{}", to / unit % 10) } else { format!("{space} ") }
            };
            writeln!(
                out,
                "{:>9} {}",
                if unit == 1 { "from \\ to" } else { "" },
                String::from_iter(columns.clone().map(digit))
            )?;
        }
        for (from, row) in report.pairs.chunks(ranks).enumerate() {
            writeln!(
                out,
                "{from:>9} {}",
                String::from_iter(row[columns.clone()].iter().map(|pair| format!("{space}{}", mark(pair))))
            )?;
        }
    }
    writeln!(out, "\nThe path of data: m mapped, n mlx5, v verbs, t tcp, l loopback")?;
    writeln!(out, "Or what is wrong: S slow, / other rail, X unreachable, ! wrong bytes, ? untested")
}

/// The least, the median and the most.
fn spread(values: impl Iterator<Item = f64>, decimals: usize) -> String {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    let Some(last) = values.len().checked_sub(1) else { return "-".into() };
    [0, last / 2, last].map(|nth| format!("{:.decimals$}", values[nth])).join(" / ")
}

fn write_paths(report: &Report, out: &mut impl Write) -> io::Result<()> {
    let mut by_paths = BTreeMap::<_, Vec<_>>::new();
    for pair in &report.pairs {
        if let (Some(data), Some(signals)) = (&pair.data_path, &pair.signal_path) {
            by_paths.entry((plain(data), plain(signals))).or_default().push(pair);
        }
    }
    writeln!(out, "\n{:<10}{:<10}{:>6}{:>30}{:>28}", "data", "signals", "pairs", "round trip, us", "puts, GB/s")?;
    for ((data, signals), pairs) in by_paths {
        let (round_trip, puts) = (
            spread(pairs.iter().filter_map(|pair| pair.round_trip_us), 2),
            spread(pairs.iter().filter_map(|pair| pair.put_gb_per_s), 2),
        );
        writeln!(out, "{data:<10}{signals:<10}{:>6}{round_trip:>30}{puts:>28}", pairs.len())?;
        if let Some(pair) = pairs.iter().find(|pair| pair.from != pair.to).or(pairs.first()) {
            pair.why
                .iter()
                .try_for_each(|why| writeln!(out, "    for {} to {}: {}", pair.from, pair.to, plain(why)))?;
        }
    }
    writeln!(out, "Figures are the least, the median and the most.")
}

fn write_problems(report: &Report, out: &mut impl Write) -> io::Result<()> {
    let mut by_remedy = BTreeMap::<_, Vec<_>>::new();
    for pair in report.pairs.iter().filter(|pair| pair.problem.is_some()) {
        by_remedy.entry((pair.verdict, pair.remedy.as_deref().unwrap_or_default())).or_default().push(pair);
    }
    for ((_, remedy), pairs) in by_remedy {
        writeln!(out)?;
        for pair in pairs.iter().take(MOST_LINES) {
            writeln!(
                out,
                "{} rank {} to rank {}: {}",
                mark(pair),
                pair.from,
                pair.to,
                plain(pair.problem.as_deref().unwrap_or_default())
            )?;
        }
        if pairs.len() > MOST_LINES {
            writeln!(out, "  and {} more pairs", pairs.len() - MOST_LINES)?;
        }
        let is_in_each = |rank: &u32| pairs.iter().all(|pair| pair.from == *rank || pair.to == *rank);
        let common = BTreeSet::from_iter([pairs[0].from, pairs[0].to].into_iter().filter(is_in_each));
        if let (Some(rank), 1, 2..) = (common.first(), common.len(), pairs.len()) {
            writeln!(out, "  rank {rank} is in each of these pairs")?;
        }
        writeln!(out, "  remedy: {remedy}")?;
    }
    for rank in report.ranks.iter().filter(|rank| rank.lost_adds != 0) {
        writeln!(out, "\n! rank {} lost {} of the adds that all ranks made to one word", rank.rank, rank.lost_adds)?;
        writeln!(
            out,
            "  remedy: run no job here; try PEAL_MAPPED=no and one NIC in PEAL_NIC, and report it with the JSON"
        )?;
    }
    report.why_no_group.iter().try_for_each(|why| writeln!(out, "\nNo data was sent: {}", plain(why)))
}

pub fn write(report: &Report, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "peal {}\n", report.version)?;
    for rank in report.ranks.iter().take(MOST_LINES) {
        let (gpu, nics) = (rank.gpu.as_deref().unwrap_or("CPU"), rank.nic_details.as_deref().unwrap_or("no RDMA NIC"));
        writeln!(out, "{:>4}  {}", rank.rank, plain(&format!("{}, {gpu}, {nics}", rank.host)))?;
    }
    if report.ranks.len() > MOST_LINES {
        writeln!(out, "      and {} more ranks", report.ranks.len() - MOST_LINES)?;
    }
    write_matrix(report, out)?;
    write_paths(report, out)?;
    write_problems(report, out)?;
    let (signals, marked) = (
        report.pairs.iter().map(|pair| pair.signals_checked).sum::<u64>(),
        report.pairs.iter().filter(|pair| pair.problem.is_some()).count(),
    );
    match (report.passed, marked) {
        (false, _) => writeln!(out, "\nFailed."),
        (true, 0) => writeln!(out, "\nPassed: every byte was right, and {signals} signals came after their data."),
        (true, _) => writeln!(
            out,
            "\nPassed: every byte was right, and {signals} signals came after their data. Marked pairs: {marked}."
        ),
    }
}
