//! `brownout expectations` and `brownout compare`: living with failures that are not fixed yet.

mod past;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::Path;

use brownout_base::{Check, Status, WarningKind, counted, printable};

use self::past::{Outcome, Past};
use crate::expectations::VERSION;
use crate::{Error, Run, command_line};

/// The terminal shows this many changes of each kind. The report files have all.
const MOST_SHOWN: u64 = 20;

/// Writes the new file `to`, with an entry for each cause of failure in the run that `from` reports.
pub fn write_expectations(from: &Path, to: &Path, run: &Run) -> Result<(), Error> {
    let past = Past::read(from)?;
    // A stale entry is put right by leaving it out.
    let wanted = |check: &&Outcome| {
        (check.has_failed() || check.status == Status::Warn)
            && !check.id.starts_with("expectations/stale/")
    };
    let mut groups: BTreeMap<(&str, &str), Vec<&Outcome>> = BTreeMap::new();
    for check in past.checks.iter().filter(wanted) {
        let key = (
            check.note(Check::CAUSE).unwrap_or(&check.id),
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
            .map(|(count, noun)| counted(count as u64, noun));
    let message = format!("wrote {entries} for {checks}, with {reasons} to fill in");
    let usage = command_line(
        ["brownout"]
            .into_iter()
            .chain(past.command.split(' '))
            .chain(["--expect", &to.to_string_lossy()]),
    );
    run.check(
        Check::new("expectations/written", Status::Pass, message).note("next", usage + " ..."),
    );
    let unjudged = past.checks.iter().filter(|check| check.status == Status::CouldNotRun).count();
    if unjudged > 0 {
        run.check(Check::warning(
            "expectations/incomplete",
            WarningKind::Information,
            format!("{unjudged} checks of that run could not run, and nothing excuses those"),
        ));
    }
    Ok(())
}

/// Reports how the run `after` differs from the run `before`. What has begun to fail is a failure.
pub fn compare(before: &Path, after: &Path, run: &Run) -> Result<(), Error> {
    let (old, new) = (Past::read(before)?, Past::read(after)?);
    if old.command != new.command {
        return Err(Error::OtherCommand(old.command, new.command));
    }
    let mut earlier: HashMap<&str, &Outcome> =
        old.checks.iter().map(|check| (check.id.as_str(), check)).collect();
    let mut counts: BTreeMap<&str, u64> =
        ["newly_failing", "fixed", "no_longer_judged", "still_failing"]
            .map(|kind| (kind, 0))
            .into();
    let mut causes = HashSet::new();
    let mut tell = |kind: &'static str, status: Status, check: &Outcome, what: &str| {
        let is_repeat =
            !causes.insert((kind, check.note(Check::CAUSE).unwrap_or(&check.message).to_owned()));
        let count = counts.entry(kind).or_default();
        *count += 1;
        let quiet = is_repeat || (*count > MOST_SHOWN && check.note(Check::CAUSE).is_none());
        run.check(Check {
            quiet,
            warning_kind: (status == Status::Warn).then_some(WarningKind::Information),
            ..Check::new(&check.id, status, format!("{} {what}: {}", check.id, check.message))
        });
    };
    let mut still_failing = 0;
    for now in &new.checks {
        let was = earlier.remove(now.id.as_str());
        match (was, now.status) {
            (Some(was), _) if was.has_failed() && now.has_failed() => still_failing += 1,
            _ if now.has_failed() => tell("newly_failing", Status::Fail, now, "now fails"),
            (Some(was), Status::Pass) if was.has_failed() => {
                tell("fixed", Status::Pass, was, "no longer fails")
            }
            (Some(was), Status::Skipped) if was.is_judged() => {
                tell("no_longer_judged", Status::Warn, now, "is now skipped")
            }
            (_, Status::CouldNotRun) => {
                tell("no_longer_judged", Status::CouldNotRun, now, "could not run")
            }
            _ => {}
        }
    }
    for was in old.checks.iter().filter(|check| earlier.contains_key(check.id.as_str())) {
        match was.status {
            // Some commands have a check only for what fails.
            Status::Fail | Status::Expected => tell(
                "no_longer_judged",
                Status::Warn,
                was,
                "is not in the later run. It had failed",
            ),
            Status::Pass => tell(
                "no_longer_judged",
                Status::Warn,
                was,
                "is not in the later run. It had passed",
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
