//! `brownout expectations` and `brownout compare`, which help a project adopt brownout while it
//! still has known failures.

mod stored_report;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::Path;

use brownout_base::{Check, Status, WarningKind, pluralize, printable};

use self::stored_report::{StoredCheck, StoredReport};
use crate::expectations::{REASON_LABEL, STALE_ID_PREFIX, VERSION};
use crate::{Error, Run, shell_word};

/// The terminal shows this many changes of each kind. The report files list all changes.
const MAX_CHANGES_SHOWN: u64 = 20;

/// Creates the expectations file `to`, with one entry for each cause of failure in `from`, which is
/// a JSON report or an evidence directory.
pub fn write_expectations(from: &Path, to: &Path, run: &Run) -> Result<(), Error> {
    let report = StoredReport::read(from)?;
    // A stale-expectation warning needs no entry: the new file simply omits the stale one.
    let needs_entry = |check: &&StoredCheck| {
        (check.has_failed() || check.status == Status::Warn)
            && !check.id.starts_with(STALE_ID_PREFIX)
    };
    let mut groups: BTreeMap<(&str, &str), Vec<&StoredCheck>> = BTreeMap::new();
    for check in report.checks.iter().filter(needs_entry) {
        let cause = check.note(Check::CAUSE_LABEL).unwrap_or(&check.id);
        let reason = check.note(REASON_LABEL).unwrap_or_default();
        groups.entry((cause, reason)).or_default().push(check);
    }
    let quoted = |text: &str| toml::Value::from(text).to_string();
    let mut text = format!("version = {VERSION}\n");
    for ((_, reason), checks) in &groups {
        text += &format!("\n# {}\n", printable(checks[0].message.as_bytes()));
        text += &format!("[[expect]]\nreason = {}\nid = [\n", quoted(reason));
        for check in checks {
            text += &format!("  {},\n", quoted(&globset::escape(&check.id)));
        }
        text += "]\n";
    }
    File::create_new(to).and_then(|mut file| file.write_all(text.as_bytes())).map_err(|cause| {
        match cause.kind() {
            ErrorKind::AlreadyExists => Error::ExpectationsExist(to.to_owned()),
            _ => Error::Write { path: to.to_owned(), cause },
        }
    })?;
    let blank = groups.keys().filter(|(_, reason)| reason.is_empty()).count();
    let message = format!(
        "wrote {} for {}, with {} to fill in",
        pluralize(groups.len() as u64, "entry"),
        pluralize(groups.values().flatten().count() as u64, "check"),
        pluralize(blank as u64, "reason")
    );
    let file = shell_word(to);
    let usage = format!("brownout {} --expect {file} ...", report.command);
    run.check(Check::new("expectations/written", Status::Pass, message).note("next", usage));
    let could_not_run =
        report.checks.iter().filter(|check| check.status == Status::CouldNotRun).count();
    if could_not_run > 0 {
        let message = format!(
            "{could_not_run} checks in that run could not run. Expectations cannot excuse such checks"
        );
        run.check(Check::warning("expectations/incomplete", WarningKind::Information, message));
    }
    Ok(())
}

/// How a check's result differs between two runs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum ResultChange {
    Fixed,
    NewlyFailing,
    NoLongerJudged,
    StillFailing,
}

impl ResultChange {
    /// Every change, with the stem of its count's name.
    const NAMES: [(Self, &str); 4] = [
        (Self::Fixed, "fixed"),
        (Self::NewlyFailing, "newly_failing"),
        (Self::NoLongerJudged, "no_longer_judged"),
        (Self::StillFailing, "still_failing"),
    ];
}

/// Reports how the run `after` differs from the run `before`. A newly failing check is a failure.
pub fn compare(before: &Path, after: &Path, run: &Run) -> Result<(), Error> {
    use ResultChange::{Fixed, NewlyFailing, NoLongerJudged, StillFailing};
    let old = StoredReport::read(before)?;
    let new = StoredReport::read(after)?;
    if old.command != new.command {
        return Err(Error::CommandMismatch(old.command, new.command));
    }
    let mut unmatched: HashMap<&str, &StoredCheck> =
        old.checks.iter().map(|check| (check.id.as_str(), check)).collect();
    let mut counts = [0; ResultChange::NAMES.len()];
    let mut causes = HashSet::new();
    let mut report = |change: ResultChange, status: Status, check: &StoredCheck, text: &str| {
        counts[change as usize] += 1;
        if change == StillFailing {
            return;
        }
        let cause = check.note(Check::CAUSE_LABEL);
        let is_repeat = !causes.insert((change, cause.unwrap_or(&check.message).to_owned()));
        run.check(Check {
            quiet: is_repeat || (counts[change as usize] > MAX_CHANGES_SHOWN && cause.is_none()),
            warning_kind: (status == Status::Warn).then_some(WarningKind::Information),
            ..Check::new(&check.id, status, format!("{} {text}: {}", check.id, check.message))
        });
    };
    for now in &new.checks {
        match (unmatched.remove(now.id.as_str()), now.status) {
            (Some(was), _) if was.has_failed() && now.has_failed() => {
                report(StillFailing, Status::Fail, now, "")
            }
            _ if now.has_failed() => report(NewlyFailing, Status::Fail, now, "now fails"),
            (Some(was), Status::Pass) if was.has_failed() => {
                report(Fixed, Status::Pass, was, "no longer fails")
            }
            (Some(was), Status::Skipped) if was.was_evaluated() => {
                report(NoLongerJudged, Status::Warn, now, "is now skipped")
            }
            (_, Status::CouldNotRun) => report(NoLongerJudged, now.status, now, "could not run"),
            _ => {}
        }
    }
    for was in old.checks.iter().filter(|check| unmatched.contains_key(check.id.as_str())) {
        // Some commands report a check only when it fails, so a missing check may have been fixed.
        let result = match was.status {
            Status::Fail | Status::Expected => "failed",
            Status::Pass => "passed",
            _ => continue,
        };
        let text = format!("{result} in the earlier run and is missing from the later one");
        report(NoLongerJudged, Status::Warn, was, &text);
    }
    let mut parts = Vec::new();
    for (change, name) in ResultChange::NAMES {
        run.count(&format!("{name}_count"), counts[change as usize]);
        parts.push(format!("{} {}", counts[change as usize], name.replace('_', " ")));
    }
    let summary = format!("{} checks compared: {}", new.checks.len(), parts.join(", "));
    match counts[NewlyFailing as usize] {
        0 => run.simple_check("compare/summary", Status::Pass, summary),
        _ => run.note("summary", summary),
    }
    Ok(())
}
