//! Writes the message, excerpt, reproducer and rerun command of a failed case.

use brownout_base::{Check, CheckDetail, Status};
use brownout_report::command_line;

use super::plan::PlannedCase;
use super::workers::CaseAttempt;
use crate::PosixOptions;
use crate::c_source::{expression, function_name, program};
use crate::call::FsCall;
use crate::call_result::errno_name;
use crate::defect::{CaseDefect, call_group};
use crate::identity::Credentials;
use crate::model::Mismatch;
use crate::protocol::TestItem;
use crate::session::CaseStep;

const MAX_LINES: usize = 16;
const MAX_CALL_WIDTH: usize = 70;

fn describe_mismatch(Mismatch { field, expected, got, .. }: &Mismatch) -> String {
    let what = if field == "result" { String::new() } else { format!("{field}: ") };
    format!("{what}expected {expected}, got {got}")
}

/// The steps to show in the excerpt. If there are more than three observations, only a final
/// observation is kept.
fn excerpt_steps(defect: &CaseDefect) -> Vec<&CaseStep> {
    let is_short = defect.steps.iter().filter(|step| step.is_observation).count() <= 3;
    defect
        .steps
        .iter()
        .enumerate()
        .filter(|(index, step)| is_short || !step.is_observation || index + 1 == defect.steps.len())
        .map(|(_, step)| step)
        .collect()
}

fn detail(defect: &CaseDefect, invoker: &Credentials) -> CheckDetail {
    let (steps, finding) = (excerpt_steps(defect), describe_mismatch(&defect.mismatch));
    let hidden = steps.len().saturating_sub(MAX_LINES);
    let calls: Vec<String> =
        steps[hidden..].iter().map(|step| expression(&step.call, invoker)).collect();
    let width =
        calls.iter().map(String::len).filter(|len| *len <= MAX_CALL_WIDTH).max().unwrap_or(0);
    let mut excerpt: Vec<String> =
        (hidden > 0).then(|| format!("    ... {hidden} earlier calls")).into_iter().collect();
    for (index, (call, step)) in calls.iter().zip(&steps[hidden..]).enumerate() {
        let result = if index + 1 == calls.len() {
            format!("<- {finding}")
        } else {
            step.errno.map(errno_name).unwrap_or_default()
        };
        excerpt.push(format!("    {call:width$}  {result}").trim_end().to_owned());
    }
    // An observation can be what fills a cache, so the reproducer includes them all unless there
    // are very many steps.
    let calls: Vec<FsCall> = if defect.steps.len() <= 300 {
        defect.steps.iter().map(|step| step.call.clone()).collect()
    } else {
        steps.iter().map(|step| step.call.clone()).collect()
    };
    CheckDetail {
        excerpt,
        comparison: Some((defect.mismatch.expected.clone(), defect.mismatch.got.clone())),
        program: Some(program(
            &calls,
            invoker,
            &format!("brownout's finding for the last call: {finding}"),
            defect.mismatch.position,
        )),
        ..CheckDetail::default()
    }
}

pub(super) fn message(defect: &CaseDefect, invoker: &Credentials) -> String {
    let Mismatch { field, expected, got, .. } = &defect.mismatch;
    let name =
        |call: Option<&FsCall>| call.map(|call| call_group(call, invoker)).unwrap_or_default();
    let (observed, blamed) =
        (name(defect.last_step().map(|step| &step.call)), name(defect.culprit()));
    let remount = if defect.is_after_remount() { " and a remount" } else { "" };
    let subject = match (field == "result", observed == blamed) {
        (true, true) => observed,
        (true, false) => format!("{observed} after {blamed}{remount}"),
        (false, true) => format!("{field} from {observed}"),
        (false, false) => format!("{field} after {blamed}{remount}"),
    };
    format!("{subject}: expected {expected}, got {got}")
}

pub(super) fn defect_check(
    entry: &PlannedCase,
    defect: &CaseDefect,
    invoker: &Credentials,
) -> Check {
    Check {
        detail: detail(defect, invoker),
        ..Check::new(&entry.id, Status::Fail, message(defect, invoker))
    }
}

/// The check and cause for a case that hung, was killed, or left the filesystem not working.
pub(super) fn breakdown_check(
    entry: &PlannedCase,
    attempt: &CaseAttempt,
    invoker: &Credentials,
) -> Option<(Check, String)> {
    let (check, cause) = match (
        &attempt.worker_failure,
        &attempt.result.health_error,
        attempt.result.defects.last(),
    ) {
        (Some(failure), ..) => {
            let check = Check::new(&entry.id, Status::Fail, failure)
                .note("if it is only slow", if failure.is_hang() { "raise --timeout" } else { "" });
            (
                check,
                if failure.is_hang() {
                    format!("a hang in {}", function_name(&failure.call))
                } else {
                    format!("the calling process {}", failure.exit)
                },
            )
        }
        (None, Some(health_error), Some(defect)) => {
            let check = defect_check(entry, defect, invoker);
            let message = format!(
                "{}. Then the filesystem stopped working: {}",
                check.message, health_error.message
            );
            (
                Check { message, ..check },
                format!("{}, and the filesystem stops working", defect.symptom(invoker)),
            )
        }
        (None, Some(health_error), None) => {
            let message = format!("the filesystem stopped working: {}", health_error.message);
            (Check::new(&entry.id, Status::Fail, &message), message)
        }
        (None, None, _) => return None,
    };
    Some((attempt.notes.iter().fold(check, |check, (label, text)| check.note(label, text)), cause))
}

/// The command that runs `entry` alone.
pub(super) fn rerun_command(options: &PosixOptions, entry: &PlannedCase) -> String {
    let (location, mut words) = (&options.location, Vec::<String>::new());
    let mut add_option = |flag: &str, value: Option<&std::ffi::OsStr>| {
        words.extend(
            value
                .into_iter()
                .flat_map(|value| [flag.to_owned(), value.to_string_lossy().into_owned()]),
        )
    };
    add_option("--mount", location.mount.as_ref().map(|commands| commands.mount.as_os_str()));
    add_option(
        "--unmount",
        location.mount.as_ref().and_then(|commands| commands.unmount.as_deref()),
    );
    add_option("--sandbox", location.sandbox.as_deref().map(AsRef::as_ref));
    add_option("--capabilities", options.capabilities.as_deref().map(AsRef::as_ref));
    if let (TestItem::Sequence(_), Some((operations, mix))) = (&entry.item, options.random) {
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
    let dir = location.dir.to_string_lossy();
    let subject = options.on.as_deref().map_or_else(|| vec![&*dir], |name| vec!["--on", name]);
    command_line(
        ["brownout", "posix"]
            .into_iter()
            .chain(subject)
            .chain(words.iter().map(String::as_str))
            .chain(["--include", &entry.id]),
    )
}
