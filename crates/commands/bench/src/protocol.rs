//! Parses the metrics that a benchmark's harness reports, and checks them against the family's
//! contract.

use brownout_base::ensure;

use crate::family::{BenchFamily, ExpectedCallCount};
use crate::metrics::WALL_TIME;
use crate::records::{MetricMap, MetricValue, SampleFailure, SampleFailureKind, SampleRow};

/// Adds the metrics in `report`, the text of `$BROWNOUT_METRICS`, to `row`. A declared metric that
/// is missing becomes null.
pub(crate) fn parse_report(
    family: &BenchFamily,
    report: &str,
    row: &mut SampleRow,
) -> Result<(), SampleFailure> {
    let mut reported = MetricMap::new();
    let lines = report.lines().map(str::trim).filter(|line| !line.is_empty());
    let faults: Vec<SampleFailure> =
        lines.filter_map(|line| parse_line(family, line, &mut reported).err()).collect();
    for name in family.harness.metric_names().map(|name| name.get_ref()) {
        let absent = || Err("the command did not report it".to_owned()).into();
        row.metrics.insert(name.clone(), reported.remove(name).unwrap_or_else(absent));
    }
    if let Some(fault) = faults.into_iter().next() {
        return Err(fault);
    }
    check_counters(family, row)
        .and_then(|()| check_timers(family, row))
        .map_err(|reason| SampleFailureKind::Inauthentic.fault(reason))
}

fn parse_line(
    family: &BenchFamily,
    line: &str,
    reported: &mut MetricMap,
) -> Result<(), SampleFailure> {
    let (name, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    let rest = rest.trim();
    let invalid_line = |what: &str| {
        let start: String = line.chars().take(100).collect();
        SampleFailureKind::Inauthentic.fault(format!("the command reported {start:?}, {what}"))
    };
    if name == "invalid" {
        return Err(SampleFailureKind::Unproved.fault(rest));
    }
    if !family.harness.metric_names().any(|known| known.get_ref() == name) {
        return Err(invalid_line("which [harness] does not declare"));
    }
    let metric_value = match (rest.parse(), rest.strip_prefix("null ")) {
        (Ok(value), _) => MetricValue::Known(value),
        (_, Some(reason)) => Err(reason.trim().to_owned()).into(),
        _ => return Err(invalid_line("which is neither `NAME INTEGER` nor `NAME null REASON`")),
    };
    match reported.insert(name.to_owned(), metric_value) {
        Some(_) => Err(invalid_line("but had already reported that metric")),
        None => Ok(()),
    }
}

fn required(row: &SampleRow, name: &str) -> Result<u64, String> {
    row.metric(name).map_err(|reason| format!("{name} is required, but is null: {reason}"))
}

/// Checks that the forbidden counters are 0, and that the call counters have their declared values.
fn check_counters(family: &BenchFamily, row: &SampleRow) -> Result<(), String> {
    for name in &family.harness.forbidden {
        let count = required(row, name.get_ref())?;
        ensure!(count == 0, "the forbidden counter {name} is {count}, but must be 0");
    }
    for (name, calls) in &family.harness.calls {
        let count = required(row, name.get_ref())?;
        if let ExpectedCallCount::Exactly(expected) = *calls {
            ensure!(count == expected, "{name} is {count}, but harness.calls requires {expected}");
        }
    }
    Ok(())
}

/// Checks that no reported time exceeds the command's wall time, and that phases add up.
fn check_timers(family: &BenchFamily, row: &SampleRow) -> Result<(), String> {
    // A work-counting run has no wall time, so there is nothing to check.
    let Ok(wall) = row.metric(WALL_TIME) else { return Ok(()) };
    for name in family.harness.metric_names().map(|name| name.get_ref()) {
        // CPU time on several cores can exceed the wall time.
        if name.ends_with("_ns")
            && !name.ends_with("cpu_ns")
            && let Ok(inner) = row.metric(name)
        {
            ensure!(
                inner <= wall,
                "the timer is wrong: {name} is {inner}, but the whole command took only {wall} ns"
            );
        }
    }
    let timing = family.timing.get_ref();
    let allowance = timing.allowance.map_or(0, |allowance| allowance.0.as_nanos());
    for (whole, parts) in &timing.phases {
        let sum: u128 =
            parts.iter().map(|part| required(row, part).map(u128::from)).sum::<Result<_, _>>()?;
        let time = required(row, whole)?;
        ensure!(
            sum.abs_diff(time.into()) <= allowance,
            "the phases do not add up: {whole} is {time}, but its phases sum to {sum}"
        );
    }
    Ok(())
}

/// Returns a fault if two otherwise valid samples report different call counts.
pub(crate) fn call_count_mismatch(
    family: &BenchFamily,
    baseline: &SampleRow,
    candidate: &SampleRow,
) -> Option<SampleFailure> {
    family.harness.calls.keys().find_map(|name| {
        let (one, other) = (baseline.metric(name.get_ref()).ok()?, candidate.metric(name.get_ref()).ok()?);
        let reason = || format!("the arms made different numbers of calls: {name} is {one} in the baseline and {other} in the candidate");
        (one != other).then(|| SampleFailureKind::Inauthentic.fault(reason()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parsing_a_damaged_report_never_panics() {
        let family =
            BenchFamily::parse(&brownout_testkit::sample("bench/family.toml"), "f".as_ref(), None)
                .unwrap();
        brownout_testkit::fuzz("save_ns 183000\nlines_count 1\n", |text| {
            parse_report(
                &family,
                text,
                &mut SampleRow::new("case", crate::records::SampleStep::Measure),
            )
            .is_ok()
        });
    }
}
