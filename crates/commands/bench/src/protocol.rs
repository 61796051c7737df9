//! What a harness reports, and whether that shows the operation that the contract names.

use crate::family::{Calls, Family};
use crate::meter::WALL;
use crate::records::{Class, Fault, Metrics, Reading, Row};

/// Adds to `row` what its command wrote to `$BROWNOUT_METRICS`. A metric that it left out is null.
pub(crate) fn take_report(family: &Family, report: &str, row: &mut Row) -> Result<(), Fault> {
    let mut reported = Metrics::new();
    let lines = report.lines().map(str::trim).filter(|line| !line.is_empty());
    let faults: Vec<Fault> =
        lines.filter_map(|line| take_line(family, line, &mut reported).err()).collect();
    for name in family.harness.names().map(|name| name.get_ref()) {
        let absent = || Err("the command did not report it".to_owned()).into();
        row.metrics.insert(name.clone(), reported.remove(name).unwrap_or_else(absent));
    }
    faults.into_iter().next().map_or(Ok(()), Err)?;
    check_routes(family, row)
        .and_then(|()| check_timers(family, row))
        .map_err(|reason| Class::Inauthentic.because(reason))
}

fn take_line(family: &Family, line: &str, reported: &mut Metrics) -> Result<(), Fault> {
    let (name, rest) =
        line.split_once(char::is_whitespace).map_or((line, ""), |(name, rest)| (name, rest.trim()));
    let wrong = |what: &str| {
        let start: String = line.chars().take(100).collect();
        Class::Inauthentic.because(format!("the command reported {start:?}, {what}"))
    };
    if name == "invalid" {
        return Err(Class::Unproved.because(rest));
    }
    if !family.harness.names().any(|known| known.get_ref() == name) {
        return Err(wrong("which [harness] does not declare"));
    }
    let reading = match (rest.parse(), rest.strip_prefix("null ")) {
        (Ok(value), _) => Reading::Known(value),
        (_, Some(reason)) => Err(reason.trim().to_owned()).into(),
        _ => return Err(wrong("which is neither `NAME INTEGER` nor `NAME null REASON`")),
    };
    reported
        .insert(name.to_owned(), reading)
        .map_or(Ok(()), |_| Err(wrong("and had reported that name before")))
}

fn required(row: &Row, name: &str) -> Result<u64, String> {
    row.get(name).map_err(|reason| format!("{name} is mandatory, and is null: {reason}"))
}

fn check_routes(family: &Family, row: &Row) -> Result<(), String> {
    for name in &family.harness.forbidden {
        let count = required(row, name.get_ref())?;
        if count > 0 {
            return Err(format!("a forbidden route was taken: {name} is {count}"));
        }
    }
    family.harness.calls.iter().try_for_each(|(name, calls)| {
        match (required(row, name.get_ref())?, calls) {
            (count, Calls::Exactly(expected)) if count != *expected => {
                Err(format!("{name} is {count}, and the contract has {expected}"))
            }
            _ => Ok(()),
        }
    })
}

fn check_timers(family: &Family, row: &Row) -> Result<(), String> {
    // A run that counts work is not timed.
    let (timing, Ok(wall)) = (family.timing.get_ref(), row.get(WALL)) else { return Ok(()) };
    // Time on several CPUs can add up to more than the time that passed.
    let timers = family
        .harness
        .names()
        .map(|name| name.get_ref())
        .filter(|name| name.ends_with("_ns") && !name.ends_with("cpu_ns"));
    for (name, inner) in timers.filter_map(|name| Some((name, row.get(name).ok()?))) {
        if inner > wall {
            return Err(format!(
                "the timer is wrong: {name} is {inner}, and the whole command took {wall} ns"
            ));
        }
    }
    for (whole, parts) in &timing.phases {
        let sum = parts
            .iter()
            .map(|part| required(row, part).map(u128::from))
            .sum::<Result<u128, String>>()?;
        let time = required(row, whole)?;
        if sum.abs_diff(time.into())
            > timing.allowance.map_or(0, |allowance| allowance.0.as_nanos())
        {
            return Err(format!(
                "the phases do not balance: {whole} is {time}, and its parts add up to {sum}"
            ));
        }
    }
    Ok(())
}

/// Why two samples, each of which is valid, are no pair.
pub(crate) fn mismatch(family: &Family, baseline: &Row, candidate: &Row) -> Option<Fault> {
    family.harness.calls.keys().find_map(|name| {
        let (one, other) = (baseline.get(name.get_ref()).ok()?, candidate.get(name.get_ref()).ok()?);
        let reason = || format!("the arms made unequal calls: {name} is {one} in the baseline and {other} in the candidate");
        (one != other).then(|| Class::Inauthentic.because(reason()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_report_panics() {
        let family =
            Family::parse(&brownout_testkit::sample("bench/family.toml"), "f".as_ref(), None)
                .unwrap();
        brownout_testkit::fuzz("save_ns 183000\nlines_count 1\n", |text| {
            take_report(&family, text, &mut Row::new("case", crate::records::Scope::Measure))
                .is_ok()
        });
    }
}
