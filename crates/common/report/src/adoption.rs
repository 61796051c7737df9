//! `brownout expectations` and `brownout compare`, which help a project adopt brownout while it
//! still has known failures.

mod stored_report;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::Path;

use brownout_base::{Check, Status, WarningKind, pluralize, printable};

use self::stored_report::{StoredCheck, StoredReport};
use crate::expectations::VERSION;
use crate::{Error, Run, command_line};

/// The terminal shows this many changes of each kind. The report files list all changes.
const MAX_CHANGES_SHOWN: u64 = 20;

/// Creates the expectations file `to`, with one entry for each cause of failure in `from`, which is
/// a JSON report or an evidence directory.
pub fn write_expectations(from: &Path, to: &Path, run: &Run) -> Result<(), Error> {
    let report = StoredReport::read(from)?;
    // A stale-expectation warning needs no entry: the new file simply omits the stale one.
    let needs_entry = |check: &&StoredCheck| {
        (check.has_failed() || check.status == Status::Warn)
            && !check.id.starts_with("expectations/stale/")
    };
    let mut groups: BTreeMap<(&str, &str), Vec<&StoredCheck>> = BTreeMap::new();
    for check in report.checks.iter().filter(needs_entry) {
        let key = (
            check.note(Check::CAUSE_LABEL).unwrap_or(&check.id),
            check.note("because").unwrap_or_default(),
        );
        groups.entry(key).or_default().push(check);
    }
    let quoted = |text: &str| toml::Value::from(text).to_string();
    let mut text = format!("version = {VERSION}\n");
    for ((_, reason), checks) in &groups {
        let ids: String = checks
            .iter()
            .map(|check| format!("  {},\n", quoted(&globset::escape(&check.id))))
            .collect();
        text += &format!(
            "\n# {}\n[[expect]]\nreason = {}\nid = [\n{ids}]\n",
            printable(checks[0].message.as_bytes()),
            quoted(reason)
        );
    }
    File::create_new(to).and_then(|mut file| file.write_all(text.as_bytes())).map_err(|cause| {
        match cause.kind() {
            ErrorKind::AlreadyExists => Error::ExpectationsExist(to.to_owned()),
            _ => Error::Write { path: to.to_owned(), cause },
        }
    })?;
    let (checks, blank) = (
        groups.values().map(Vec::len).sum::<usize>(),
        groups.keys().filter(|(_, reason)| reason.is_empty()).count(),
    );
    let [entries, checks, reasons] =
        [(groups.len(), "entry"), (checks, "check"), (blank, "reason")]
            .map(|(count, noun)| pluralize(count as u64, noun));
    let message = format!("wrote {entries} for {checks}, with {reasons} to fill in");
    let usage = command_line(
        ["brownout"]
            .into_iter()
            .chain(report.command.split(' '))
            .chain(["--expect", &to.to_string_lossy()]),
    );
    run.check(
        Check::new("expectations/written", Status::Pass, message).note("next", usage + " ..."),
    );
    let could_not_run =
        report.checks.iter().filter(|check| check.status == Status::CouldNotRun).count();
    if could_not_run > 0 {
        run.check(Check::warning(
            "expectations/incomplete",
            WarningKind::Information,
            format!("{could_not_run} checks in that run could not run. Expectations cannot excuse such checks"),
        ));
    }
    Ok(())
}

/// Reports how the run `after` differs from the run `before`. A newly failing check is a failure.
pub fn compare(before: &Path, after: &Path, run: &Run) -> Result<(), Error> {
    let (old, new) = (StoredReport::read(before)?, StoredReport::read(after)?);
    if old.command != new.command {
        return Err(Error::CommandMismatch(old.command, new.command));
    }
    let mut earlier: HashMap<&str, &StoredCheck> =
        old.checks.iter().map(|check| (check.id.as_str(), check)).collect();
    let mut counts: BTreeMap<&str, u64> =
        ["newly_failing", "fixed", "no_longer_judged", "still_failing"]
            .map(|kind| (kind, 0))
            .into();
    let mut causes = HashSet::new();
    let mut report_change = |kind: &'static str,
                             status: Status,
                             check: &StoredCheck,
                             change: &str| {
        let is_repeat = !causes
            .insert((kind, check.note(Check::CAUSE_LABEL).unwrap_or(&check.message).to_owned()));
        let count = counts.entry(kind).or_default();
        *count += 1;
        let quiet =
            is_repeat || (*count > MAX_CHANGES_SHOWN && check.note(Check::CAUSE_LABEL).is_none());
        run.check(Check {
            quiet,
            warning_kind: (status == Status::Warn).then_some(WarningKind::Information),
            ..Check::new(&check.id, status, format!("{} {change}: {}", check.id, check.message))
        });
    };
    let mut still_failing = 0;
    for now in &new.checks {
        let was = earlier.remove(now.id.as_str());
        match (was, now.status) {
            (Some(was), _) if was.has_failed() && now.has_failed() => still_failing += 1,
            _ if now.has_failed() => report_change("newly_failing", Status::Fail, now, "now fails"),
            (Some(was), Status::Pass) if was.has_failed() => {
                report_change("fixed", Status::Pass, was, "no longer fails")
            }
            (Some(was), Status::Skipped) if was.was_evaluated() => {
                report_change("no_longer_judged", Status::Warn, now, "is now skipped")
            }
            (_, Status::CouldNotRun) => {
                report_change("no_longer_judged", Status::CouldNotRun, now, "could not run")
            }
            _ => {}
        }
    }
    for was in old.checks.iter().filter(|check| earlier.contains_key(check.id.as_str())) {
        match was.status {
            // Some commands report a check only when it fails, so a missing check may be a fixed
            // one.
            Status::Fail | Status::Expected => report_change(
                "no_longer_judged",
                Status::Warn,
                was,
                "failed in the earlier run and is missing from the later one",
            ),
            Status::Pass => report_change(
                "no_longer_judged",
                Status::Warn,
                was,
                "passed in the earlier run and is missing from the later one",
            ),
            _ => {}
        }
    }
    counts.insert("still_failing", still_failing);
    counts.iter().for_each(|(kind, count)| run.count(&format!("{kind}_count"), *count));
    let summary: Vec<String> =
        counts.iter().map(|(kind, count)| format!("{count} {}", kind.replace('_', " "))).collect();
    let summary = format!("{} checks compared: {}", new.checks.len(), summary.join(", "));
    match counts["newly_failing"] {
        0 => run.check(Check::new("compare/summary", Status::Pass, summary)),
        _ => run.note("summary", summary),
    }
    Ok(())
}
