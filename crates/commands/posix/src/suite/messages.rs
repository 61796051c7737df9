//! Writes the excerpt, reproducer and rerun command of a failed case.

use std::ffi::OsStr;

use brownout_base::{Check, Status};
use brownout_report::command_line;

use super::plan::PlannedCase;
use super::workers::CaseAttempt;
use crate::PosixOptions;
use crate::c_source::{expression, function_name, program};
use crate::call::FsCall;
use crate::call_result::errno_name;
use crate::defect::CaseDefect;
use crate::identity::Credentials;
use crate::mismatch::{Mismatch, ResultField};
use crate::protocol::WorkerTestUnit;
use crate::session::CaseStep;

const MAX_LINES: usize = 16;
const MAX_CALL_WIDTH: usize = 70;

fn excerpt(steps: &[CaseStep], finding: &str, invoker: &Credentials) -> Vec<String> {
    let (hidden, shown) = steps.split_at(steps.len().saturating_sub(MAX_LINES));
    let calls: Vec<String> = shown.iter().map(|step| expression(&step.call, invoker)).collect();
    let width =
        calls.iter().map(String::len).filter(|len| *len <= MAX_CALL_WIDTH).max().unwrap_or(0);
    let mut lines = Vec::new();
    if !hidden.is_empty() {
        lines.push(format!("    ... {} earlier calls", hidden.len()));
    }
    for (index, (call, step)) in calls.iter().zip(shown).enumerate() {
        let result = if index + 1 == calls.len() {
            format!("<- {finding}")
        } else {
            step.errno.map(errno_name).unwrap_or_default()
        };
        lines.push(format!("    {call:width$}  {result}").trim_end().to_owned());
    }
    lines
}

pub(super) fn defect_check(
    case: &PlannedCase,
    defect: &CaseDefect,
    invoker: &Credentials,
) -> Check {
    let Mismatch { field, expected, got, position, .. } = &defect.mismatch;
    let finding = match field {
        ResultField::Errno => format!("expected {expected}, got {got}"),
        _ => format!("{field}: expected {expected}, got {got}"),
    };
    let observations = defect.steps.iter().filter(|step| step.is_observation).count();
    let shown = if observations <= 3 { &defect.steps } else { &defect.unobserved_steps() };
    // An observation can be what fills a cache, so the reproducer includes them all unless there
    // are very many steps.
    let replayed = if defect.steps.len() <= 300 { &defect.steps } else { shown };
    let calls: Vec<FsCall> = replayed.iter().map(|step| step.call.clone()).collect();
    let closing = format!("brownout's finding for the last call: {finding}");
    let mut check = Check::new(&case.id, Status::Fail, defect.message());
    check.detail.excerpt = excerpt(shown, &finding, invoker);
    check.detail.comparison = Some((expected.clone(), got.clone()));
    check.detail.program = Some(program(&calls, invoker, &closing, *position));
    check
}

/// The check and cause for a case that hung, was killed, or left the filesystem not working.
pub(super) fn breakdown_check(
    attempt: &CaseAttempt,
    invoker: &Credentials,
) -> Option<(Check, String)> {
    let CaseAttempt { case, result, .. } = attempt;
    let fail = |message: &str| Check::new(&case.id, Status::Fail, message);
    let (mut check, cause) = match (&result.worker_failure, &result.health_error) {
        (Some(failure), _) if failure.is_hang() => {
            let check = fail(&failure.to_string()).note("if it is only slow", "raise --timeout");
            (check, format!("a hang in {}", function_name(&failure.call)))
        }
        (Some(failure), _) => {
            (fail(&failure.to_string()), format!("the calling process {}", failure.exit))
        }
        (None, Some(error)) => {
            let stopped = format!("the filesystem stopped working: {}", error.message);
            if let Some(defect) = result.defects.last() {
                let mut check = defect_check(case, defect, invoker);
                check.message += &format!(". Then {stopped}");
                (check, format!("{}, and the filesystem stops working", defect.symptom()))
            } else {
                (fail(&stopped), stopped)
            }
        }
        (None, None) => return None,
    };
    for (label, text) in &attempt.notes {
        check = check.note(label, text);
    }
    Some((check, cause))
}

/// The command that runs `case` alone.
pub(super) fn rerun_command(options: &PosixOptions, case: &PlannedCase) -> String {
    let (location, commands) = (&options.location, options.location.mount.as_ref());
    let mut words = vec!["brownout".to_owned(), "posix".to_owned()];
    if options.on.is_none() {
        words.push(location.dir.display().to_string());
    }
    let values: [(&str, Option<&OsStr>); 5] = [
        ("--on", options.on.as_deref().map(AsRef::as_ref)),
        ("--mount", commands.map(|commands| &*commands.mount)),
        ("--unmount", commands.and_then(|commands| commands.unmount.as_deref())),
        ("--sandbox", location.sandbox.as_deref().map(AsRef::as_ref)),
        ("--capabilities", options.capabilities.as_deref().map(AsRef::as_ref)),
    ];
    for (flag, value) in values {
        if let Some(value) = value {
            words.extend([flag.to_owned(), value.display().to_string()]);
        }
    }
    if let (WorkerTestUnit::Sequence(_), Some((operations, mix))) = (&case.item, options.random) {
        let random =
            format!("--random {operations} --mix {} --seed {}", mix.name(), options.seed.0);
        words.extend(random.split(' ').map(str::to_owned));
    }
    command_line(words.iter().map(String::as_str).chain(["--include", &case.id]))
}
