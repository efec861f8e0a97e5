//! Judging each pair from what both its ranks found, and saying what to do.

use serde::Serialize;

use super::findings::{PairFacts, RankFacts, RankReport, Verdict};

/// A pair is slow if it is so many times worse than the best quarter of the pairs that go the same way.
const SLOW_FACTOR: f64 = 4.0;

#[derive(Serialize)]
pub struct Report {
    pub version: &'static str,
    pub passed: bool,
    pub why_no_group: Option<String>,
    pub ranks: Vec<RankFacts>,
    /// By sender, and then by receiver.
    pub pairs: Vec<PairFacts>,
}

/// Pairs of one kind should be equally fast.
fn kind(pair: &PairFacts, ranks: &[RankFacts]) -> (Option<String>, Option<String>, bool, bool) {
    let [from, to] = [pair.from, pair.to].map(|rank| &ranks[rank as usize]);
    (pair.data_path.clone(), pair.signal_path.clone(), from.host == to.host, pair.from == pair.to)
}

/// The lowest cost but for the best quarter.
fn good(costs: impl Iterator<Item = f64>) -> Option<f64> {
    let mut costs = Vec::from_iter(costs);
    costs.sort_by(f64::total_cmp);
    costs.get(costs.len() / 4).copied()
}

fn wrong_bytes(pair: &PairFacts) -> Option<(String, &'static str)> {
    let kinds = [(pair.wrong_puts, "a put"), (pair.wrong_gets, "a get"), (pair.wrong_atomics, "an atomic")];
    let wrong = Vec::from_iter(
        kinds.iter().filter(|(count, _)| *count != 0).map(|(_, what)| format!("{what} gave wrong bytes")),
    );
    let early = (pair.early_signals != 0)
        .then(|| format!("{} of {} signals came before their data", pair.early_signals, pair.signals_checked));
    let problem = Vec::from_iter(early.into_iter().chain(wrong)).join(", ");
    let remedy = match pair.signal_path.as_deref() {
        Some("mlx5") => {
            "run no job on this path; try PEAL_RELAXED_ORDERING=no, and then PEAL_MLX5=no, and report it with the JSON"
        }
        Some("verbs") => {
            "run no job on this path; try PEAL_RELAXED_ORDERING=no, and then PEAL_VERBS=no, and report it with the JSON"
        }
        _ => {
            "run no job on this path; turn PCIe ACS and the IOMMU off or try PEAL_MAPPED=no, and report it with the JSON"
        }
    };
    (!problem.is_empty()).then_some((problem, remedy))
}

/// `usual` has the round trip, and the time for a byte, of the good pairs of its kind.
fn judge(pair: &PairFacts, ranks: &[RankFacts], usual: [Option<f64>; 2]) -> Option<(Verdict, String, &'static str)> {
    let nic_names = |rank: u32| Vec::from_iter(ranks[rank as usize].nics.iter().map(|nic| &nic.name));
    if let Some((problem, remedy)) = wrong_bytes(pair) {
        return Some((Verdict::Wrong, problem, remedy));
    } else if let Some(error) = &pair.error {
        let remedy = "check both ranks' links with ibv_devinfo and ping, their firewalls and PEAL_LISTEN, and that their other settings agree";
        return Some((Verdict::Unreachable, error.clone(), remedy));
    } else if let Some(why) = pair.failed_probe.clone() {
        return Some(if nic_names(pair.from) == nic_names(pair.to) {
            let remedy = "check the cable and switch port of that rail's NIC at both ends, and PEAL_GID_INDEX and PEAL_PKEY_INDEX; PEAL_NIC can leave it out";
            (Verdict::Unreachable, why, remedy)
        } else {
            let remedy = "on a rail-only fabric, keep heavy traffic between ranks of one rail or one host; otherwise check the routes between rails, or PEAL_NIC";
            (Verdict::OtherRail, why, remedy)
        });
    }
    let costs = [pair.round_trip_us, pair.put_gb_per_s.map(f64::recip)];
    let is_slow = |nth: usize| costs[nth].zip(usual[nth]).filter(|(cost, usual)| *cost > SLOW_FACTOR * usual);
    let problem = match (is_slow(0), is_slow(1)) {
        (Some((cost, usual)), _) => format!("a round trip takes {cost:.1} us, where others take {usual:.1}"),
        (_, Some((cost, usual))) => {
            format!("puts reach {:.3} GB/s, where others reach {:.3}", cost.recip(), usual.recip())
        }
        _ => return None,
    };
    let remedy = "run it again on idle hosts; if it stays, check both ends' link speed and PCIe width, and that each NIC is near its GPU";
    Some((Verdict::Slow, problem, remedy))
}

impl Report {
    pub fn new(reports: Vec<RankReport>, why_no_group: Option<String>) -> Self {
        let (mut ranks, mut pairs, mut received) = (Vec::new(), Vec::new(), Vec::new());
        for report in reports {
            ranks.push(report.facts);
            pairs.extend(report.sent);
            received.push(report.received);
        }
        let mut by_kind = std::collections::HashMap::<_, Vec<usize>>::new();
        for (nth, pair) in pairs.iter_mut().enumerate() {
            if let Some(arrivals) = received[pair.to as usize].get_mut(pair.from as usize) {
                (pair.signals_checked, pair.early_signals, pair.wrong_puts) =
                    (arrivals.signals_checked, arrivals.early_signals, arrivals.wrong_puts);
                pair.error =
                    pair.error.take().or(arrivals.error.take().map(|error| format!("at the receiver: {error}")));
            }
            by_kind.entry(kind(pair, &ranks)).or_default().push(nth);
        }
        for alike in by_kind.values() {
            let usual = [
                good(alike.iter().filter_map(|&nth| pairs[nth].round_trip_us)),
                good(alike.iter().filter_map(|&nth| pairs[nth].put_gb_per_s.map(f64::recip))),
            ];
            for &nth in alike {
                let pair = &mut pairs[nth];
                if let Some((verdict, problem, remedy)) = judge(pair, &ranks, usual) {
                    (pair.verdict, pair.problem, pair.remedy) = (verdict, Some(problem), Some(remedy.into()));
                }
            }
        }
        let passed = why_no_group.is_none()
            && pairs.iter().all(|pair| pair.verdict < Verdict::Unreachable)
            && ranks.iter().all(|rank| rank.lost_adds == 0);
        Self { version: env!("CARGO_PKG_VERSION"), passed, why_no_group, ranks, pairs }
    }
}
