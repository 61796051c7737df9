//! The words of a failure.

use brownout_base::{Check, Detail, Status};
use brownout_report::command_line;

use super::crew::Attempt;
use super::plan::Entry;
use crate::PosixOptions;
use crate::answer::errno_name;
use crate::call::Call;
use crate::defect::{Defect, family};
use crate::identity::Credentials;
use crate::model::Mismatch;
use crate::protocol::Item;
use crate::session::Step;
use crate::source::{expression, program, verb};

const MOST_LINES: usize = 16;
const WIDEST_CALL: usize = 70;

fn verdict(Mismatch { field, expected, got, .. }: &Mismatch) -> String {
    let what = if field == "result" { String::new() } else { format!("{field}: ") };
    format!("{what}expected {expected}, got {got}")
}

/// The steps that a reader needs. Looks are left out of a long list, but for the last.
fn essential(defect: &Defect) -> Vec<&Step> {
    let is_short = defect.steps.iter().filter(|step| step.is_observation).count() <= 3;
    defect
        .steps
        .iter()
        .enumerate()
        .filter(|(index, step)| is_short || !step.is_observation || index + 1 == defect.steps.len())
        .map(|(_, step)| step)
        .collect()
}

fn detail(defect: &Defect, me: &Credentials) -> Detail {
    let (steps, verdict) = (essential(defect), verdict(&defect.mismatch));
    let hidden = steps.len().saturating_sub(MOST_LINES);
    let calls: Vec<String> =
        steps[hidden..].iter().map(|step| expression(&step.call, me)).collect();
    let width = calls.iter().map(String::len).filter(|len| *len <= WIDEST_CALL).max().unwrap_or(0);
    let mut excerpt: Vec<String> =
        (hidden > 0).then(|| format!("    ... {hidden} earlier calls")).into_iter().collect();
    for (index, (call, step)) in calls.iter().zip(&steps[hidden..]).enumerate() {
        let answer = if index + 1 == calls.len() {
            format!("<- {verdict}")
        } else {
            step.errno.map(errno_name).unwrap_or_default()
        };
        excerpt.push(format!("    {call:width$}  {answer}").trim_end().to_owned());
    }
    // A look can be what fills a cache, so a program has them all unless there are very many.
    let calls: Vec<Call> = if defect.steps.len() <= 300 {
        defect.steps.iter().map(|step| step.call.clone()).collect()
    } else {
        steps.iter().map(|step| step.call.clone()).collect()
    };
    Detail {
        excerpt,
        comparison: Some((defect.mismatch.expected.clone(), defect.mismatch.got.clone())),
        program: Some(program(
            &calls,
            me,
            &format!("brownout found, of the last call, {verdict}"),
            defect.mismatch.position,
        )),
        ..Detail::default()
    }
}

pub(super) fn message(defect: &Defect, me: &Credentials) -> String {
    let Mismatch { field, expected, got, .. } = &defect.mismatch;
    let name = |call: Option<&Call>| call.map(|call| family(call, me)).unwrap_or_default();
    let (asked, blamed) = (name(defect.last().map(|step| &step.call)), name(defect.culprit()));
    let remount = if defect.is_after_remount() { " and a remount" } else { "" };
    let subject = match (field == "result", asked == blamed) {
        (true, true) => asked,
        (true, false) => format!("{asked} after {blamed}{remount}"),
        (false, true) => format!("{field} from {asked}"),
        (false, false) => format!("{field} after {blamed}{remount}"),
    };
    format!("{subject}: expected {expected}, got {got}")
}

pub(super) fn failure(entry: &Entry, defect: &Defect, me: &Credentials) -> Check {
    Check { detail: detail(defect, me), ..Check::new(&entry.id, Status::Fail, message(defect, me)) }
}

/// The check for a case that hung, was killed, or left the filesystem not working, and its cause.
pub(super) fn trouble(
    entry: &Entry,
    attempt: &Attempt,
    me: &Credentials,
) -> Option<(Check, String)> {
    let (check, cause) =
        match (&attempt.lapse, &attempt.trial.sickness, attempt.trial.defects.last()) {
            (Some(lapse), ..) => {
                let check = Check::new(&entry.id, Status::Fail, lapse).note(
                    "if it is only slow",
                    if lapse.is_hang() { "raise --timeout" } else { "" },
                );
                (
                    check,
                    if lapse.is_hang() {
                        format!("a hang in {}", verb(&lapse.call))
                    } else {
                        format!("the caller {}", lapse.ending)
                    },
                )
            }
            (None, Some(sickness), Some(defect)) => {
                let check = failure(entry, defect, me);
                let message = format!(
                    "{}. Then the filesystem stopped working: {}",
                    check.message, sickness.what
                );
                (
                    Check { message, ..check },
                    format!("{}, and the filesystem stops working", defect.symptom(me)),
                )
            }
            (None, Some(sickness), None) => {
                let message = format!("the filesystem stopped working: {}", sickness.what);
                (Check::new(&entry.id, Status::Fail, &message), message)
            }
            (None, None, _) => return None,
        };
    Some((attempt.notes.iter().fold(check, |check, (label, text)| check.note(label, text)), cause))
}

/// The command that runs `entry` alone.
pub(super) fn rerun(options: &PosixOptions, entry: &Entry) -> String {
    let (place, mut words) = (&options.place, Vec::<String>::new());
    let mut give = |flag: &str, value: Option<&std::ffi::OsStr>| {
        words.extend(
            value
                .into_iter()
                .flat_map(|value| [flag.to_owned(), value.to_string_lossy().into_owned()]),
        )
    };
    give("--mount", place.mounting.as_ref().map(|mounting| mounting.mount.as_os_str()));
    give("--unmount", place.mounting.as_ref().and_then(|mounting| mounting.unmount.as_deref()));
    give("--sandbox", place.sandbox.as_deref().map(AsRef::as_ref));
    give("--capabilities", options.capabilities.as_deref().map(AsRef::as_ref));
    if let (Item::Sequence(_), Some((operations, mix))) = (&entry.item, options.random) {
        words.extend(
            [
                "--random",
                &operations.to_string(),
                "--mix",
                mix.name(),
                "--seed",
                &options.seed.0.to_string(),
            ]
            .map(str::to_owned),
        );
    }
    let dir = place.dir.to_string_lossy();
    let subject = options.on.as_deref().map_or_else(|| vec![&*dir], |name| vec!["--on", name]);
    command_line(
        ["brownout", "posix"]
            .into_iter()
            .chain(subject)
            .chain(words.iter().map(String::as_str))
            .chain(["--include", &entry.id]),
    )
}
