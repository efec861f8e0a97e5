//! The results as Markdown.

use super::targets::{GROUPS, Group, IMPLEMENTATIONS, Rivals, Target};
use super::{Figure, Results, rounded};

/// The manual's tables.
pub fn render(results: &Results) -> String {
    GROUPS.iter().map(|group| table(results, group)).collect::<Vec<_>>().join("\n")
}

/// One more table, which holds each case to its target.
pub fn render_targets(results: &Results) -> String {
    let mut text = "### Targets\n\n| Benchmark | Case | Ratio | Target | Met |\n|---|---|---|---|---|\n".to_owned();
    for group in GROUPS {
        for (case, target) in group.cases.iter().filter_map(|(case, target)| Some((case, target.as_ref()?))) {
            let verdict = judge(target, case, |case, id| results.find(group, case, id));
            text += &format!("| {} | `{case}` | {} |\n", group.title, verdict.join(" | "));
        }
    }
    text
}

fn table(results: &Results, group: &Group) -> String {
    let figures =
        |implementation| group.cases.iter().filter_map(move |(case, _)| results.find(group, case, implementation));
    let columns: Vec<_> = IMPLEMENTATIONS.iter().filter(|(id, _)| figures(id).next().is_some()).collect();
    let all = || columns.iter().flat_map(|(id, _)| figures(id));
    let shared_unit = all().next().map(Figure::unit).filter(|&unit| all().all(|figure| figure.unit() == unit));

    let ratio = |case, target: &Option<Target>| {
        let [ratio, ..] = judge(target.as_ref()?, case, |case, id| results.find(group, case, id));
        Some(ratio).filter(|ratio| !ratio.is_empty())
    };
    let ratio_heading = group.cases.iter().any(|(case, target)| ratio(case, target).is_some()).then_some("Ratio");
    let names = columns.iter().map(|(_, name)| *name);
    let heading: Vec<_> = ["Case"].into_iter().chain(names).chain(ratio_heading).collect();
    let mut text =
        format!("### {}{}\n\n", group.title, shared_unit.map_or(String::new(), |unit| format!(", in {unit}")));
    text += &format!("| {} |\n|{}\n", heading.join(" | "), "---|".repeat(heading.len()));
    for (case, target) in group.cases {
        let cell = |figure: &Figure| {
            let [value, min, max] = [figure.value, figure.min, figure.max].map(rounded);
            let unit = if shared_unit.is_some() { String::new() } else { format!(" {}", figure.unit()) };
            if figure.is_count() { format!("{}{unit}", figure.value) } else { format!("{value} ({min}–{max}){unit}") }
        };
        let mut cells = vec![format!("`{case}`")];
        cells.extend(columns.iter().map(|(id, _)| results.find(group, case, id).map(cell).unwrap_or_default()));
        cells.extend(ratio_heading.map(|_| ratio(case, target).unwrap_or_default()));
        text += &format!("| {} |\n", cells.join(" | "));
    }
    text
}

/// The ratio, the target, and whether it is met.
fn judge<'a>(target: &Target, case: &str, find: impl Fn(&str, &str) -> Option<&'a Figure>) -> [String; 3] {
    let ours = find(case, "peal");
    let unit = ours.map_or("", Figure::unit);
    let times_as_fast = |rivals: &Rivals| {
        let find = |id| find(rivals.case.unwrap_or(case), id);
        let complete = rivals.required.iter().all(|id| find(id).is_some());
        let speeds = rivals.required.iter().chain(rivals.optional).filter_map(|id| find(id)).map(Figure::speed);
        ours.filter(|_| complete).map(|ours| ours.speed() / speeds.fold(0.0, f64::max))
    };
    let (ratio, wanted, met) = match target {
        Target::Times(times, rivals) => {
            let ratio = times_as_fast(rivals);
            (ratio, format!("{times}× {}", rivals.name), ratio.map(|ratio| ratio >= *times))
        }
        Target::Within(times, rivals) => {
            let ratio = times_as_fast(rivals).map(f64::recip);
            (ratio, format!("at most {times}× the time of {}", rivals.name), ratio.map(|ratio| ratio <= *times))
        }
        Target::AtLeast(least) => (None, format!("{least} {unit}"), ours.map(|ours| ours.value >= *least)),
        Target::AtMost(most) => (None, format!("at most {most} {unit}"), ours.map(|ours| ours.value <= *most)),
    };
    let verdict = met.map_or("not measured", |met| if met { "yes" } else { "no" });
    [ratio.map_or(String::new(), |ratio| rounded(ratio) + "×"), wanted, verdict.into()]
}
