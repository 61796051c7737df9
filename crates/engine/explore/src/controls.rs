//! The controls: before any crash state is checked, they show that the check accepts the uncrashed
//! result and rejects a damaged one.

use std::collections::HashSet;
use std::sync::Arc;

use brownout_model::{Change, FileTree, Inode, Timeline, TreePath};

use crate::check_result::Rejection;
use crate::checker::Checker;
use crate::damage::{emptied, garbled, slightly_damaged, zeroed};
use crate::execution::CheckInput;
use crate::invariants::{FileDigests, Invariants, RuleResult, file_digests};
use crate::reporter::{ReporterRef, abbreviated_list};
use crate::runner::CheckMode;
use crate::{Error, Remark, Role, Status, UserAdvice};

/// Runs and reports the controls. Returns the invariants for the crash states, or `None` if a
/// control failed and the run cannot go on.
pub fn run_controls(
    timeline: &Timeline,
    checker: &mut Checker<'_>,
    reporter: ReporterRef<'_>,
) -> Result<Option<Arc<Invariants>>, Error> {
    let (config, last) = (checker.config, timeline.tree_at(timeline.end()));
    let has_check = config.has_check;
    let subject = if has_check { "check" } else { "built-in rule" };
    let mut invariants = Invariants::new(timeline, config.roles)?;
    if !has_check {
        invariants.add_rule(timeline, &config);
    }
    let invariants = Arc::new(invariants);
    let required_from = invariants.rule.as_ref().and_then(|rule| rule.first_required_point());
    if let Some(rule) = &invariants.rule {
        let nothing_durable = "the workload makes no file durable and starts with none";
        let reason =
            rule.undecidable.as_deref().or(required_from.is_none().then_some(nothing_durable));
        if let Some(reason) = reason {
            reporter.check(undecidable(reason));
        }
        if required_from.is_none() {
            return Ok(None);
        }
    }
    // Damaged states get every acknowledgement. With fewer, a correct check may accept an empty
    // directory.
    let input = |tree: FileTree| CheckInput {
        tree,
        acks: timeline.trace().acks.clone(),
        epoch: timeline.epoch_at(timeline.end()),
        invariants: Arc::clone(&invariants),
    };
    let uncrashed = checker.check_once(&input(last.clone()), CheckMode::Full)?;
    let refusal = uncrashed
        .outcome
        .filter(|outcome| outcome.is_refusal())
        .map(|outcome| Rejection::new("outcome", outcome.to_string()));
    if let Some(rejection) = refusal.or(uncrashed.rejection) {
        let advice = uncrashed_advice(&rejection, config.advice);
        reporter.check(rejection.annotate(Remark::new(
            "control/uncrashed",
            Status::CouldNotRun,
            advice,
        )));
        return Ok(None);
    }
    checker.calibrate_timeout();
    reporter.report(
        "control/uncrashed",
        Status::Pass,
        format!("the {subject} accepts the uncrashed result"),
    );

    let first = &timeline.trace().start;
    let empty = || emptied(&last);
    let damages: [(&str, &dyn Fn() -> FileTree); 4] = [
        ("every file overwritten with garbage", &|| garbled(&last)),
        ("an empty directory", &empty),
        ("the starting tree", &|| first.clone()),
        ("the starting tree overwritten with garbage", &|| garbled(first)),
    ];
    let mut rejected = None;
    for (index, (damage, tree)) in damages.into_iter().enumerate() {
        // Use a point at which the built-in rule requires data: the workload may delete it all by
        // the end.
        let epoch = required_from.unwrap_or(timeline.epoch_at(timeline.end()));
        if check_rejects(checker, &CheckInput { epoch, ..input(tree()) })? {
            rejected = Some((index, format!("the {subject} rejects a damaged result ({damage})")));
            break;
        }
    }
    // If the recovery fails on all of those, the check never ran. Try damage that is less severe.
    if config.check_needs_recovery && rejected.is_none() {
        for (damage, tree) in slightly_damaged(&last) {
            if check_rejects(checker, &input(tree))? {
                rejected = Some((1, format!("the check rejects a damaged result ({damage})")));
                break;
            }
        }
    }
    // A check that cannot fail is acceptable if the file roles detect the damage instead.
    let by_roles =
        || invariants.check_roles(&FileDigests::new(), &FileDigests::new(), &timeline.trace().acks);
    let roles_suffice = || {
        by_roles().map(|_| (1, "the roles reject a damaged result (an empty directory)".to_owned()))
    };
    // The built-in rule may find every loss undecidable. It has still noticed the damage.
    if let Some((rule, epoch)) =
        invariants.rule.as_ref().zip(required_from).filter(|_| rejected.is_none())
        && let RuleResult::Undecidable(reason) = rule.evaluate(&empty(), epoch)
    {
        let message = format!("the built-in rule notices a damaged result: {reason}");
        rejected = Some((1, message));
    }
    let cannot_fail = rejected.is_none();
    let Some((index, message)) = rejected.or_else(roles_suffice) else {
        let advice = match has_check {
            true => config.advice.check_cannot_fail(),
            false => "The recovery rebuilds every file: give a --check",
        };
        let message = format!(
            "the {subject} cannot fail: it {} garbage in every file, an empty directory and the \
             starting tree. {advice}",
            if config.check_needs_recovery {
                "accepts whatever the recovery makes of"
            } else {
                "accepts"
            }
        );
        reporter.report("control/damaged", Status::CouldNotRun, message);
        return Ok(None);
    };
    reporter.report("control/damaged", Status::Pass, message);
    // The contents of a file with a role are verified by that role, so the check may ignore them.
    let mut unguarded = written_files(timeline, &last, &invariants);
    unguarded.retain(|path| !invariants.is_guarded(path));
    if has_check && index > 0 && !unguarded.is_empty() {
        let mut notices = |tree: FileTree| -> Result<bool, Error> {
            let input = input(tree);
            match config.check_needs_recovery {
                true => Ok(checker.check_once(&input, CheckMode::Full)?.is_rejected_or_refused()),
                false => check_rejects(checker, &input),
            }
        };
        let is_noticed =
            notices(zeroed(&last))? || (config.check_needs_recovery && notices(garbled(&last))?);
        if cannot_fail || !is_noticed {
            let message = format!(
                "the check accepts garbage and zeros in every file, so it cannot see a lost or torn \
                 write to {}. Make it compare contents, or give those files the role diagnostic",
                abbreviated_list(&unguarded)
            );
            reporter.report("control/contents", Status::CouldNotRun, message);
        }
    }
    if has_check
        && index < 2
        && first.digest() != last.digest()
        && !checker.check_once(&input(first.clone()), CheckMode::Full)?.is_rejected_or_refused()
    {
        let text = "the check accepts the starting tree even after the workload has finished, so \
                    it tests integrity but not durability";
        reporter.note("scope", text);
    }
    let (mut learned, role_map, timeout) =
        (Invariants::clone(&invariants), &invariants.roles, checker.step_timeout);
    let is_authority = |role: Role| matches!(role, Role::MutableAuthority | Role::SecretAuthority);
    if Role::ALL.into_iter().any(|role| is_authority(role) && role_map.uses_role(role)) {
        // Learn the defaults: what the recovery creates in an empty directory, and what it creates
        // for a missing authority file, unless that restores the real contents.
        learned.add_defaults(checker.runner()?.recovered_files(&input(empty()), timeout)?);
        let (real, without_authorities) =
            (file_digests(&last, |_| true), input(role_map.remove_files(&last, is_authority).0));
        let created = checker.runner()?.recovered_files(&without_authorities, timeout)?.into_iter();
        learned.add_defaults(
            created.filter(|(path, digest)| real.get(path) != Some(digest)).collect(),
        );
    }
    Ok(Some(Arc::new(learned)))
}

/// The could-not-run result for a run with no `--check` that the built-in rule cannot decide.
pub(crate) fn undecidable(reason: &str) -> Remark {
    let message = format!(
        "the trace alone cannot tell whether a crash loses data: {reason}. Only the program \
         knows what it can recover, so give a --check"
    );
    let example =
        "--check './app dump > found && [ $(wc -l < found) -ge $(wc -l < \"$BROWNOUT_ACKS\") ]'";
    let recipe = "have the workload print one line after each commit. The check opens the data as \
                  the program does after a restart, and exits 0 if every printed commit is there";
    Remark::new("undecidable", Status::CouldNotRun, message)
        .note("how", recipe)
        .note("example", example)
}

/// The files in the final tree `last` that the workload wrote to, except caches and diagnostics.
fn written_files(timeline: &Timeline, last: &FileTree, invariants: &Invariants) -> Vec<TreePath> {
    let written: HashSet<Inode> = (timeline.ops())
        .filter_map(|op| match timeline.change(op) {
            Change::Write { inode, .. } => Some(*inode),
            _ => None,
        })
        .collect();
    let files = last.paths().into_iter().filter(|(_, _, inode)| written.contains(inode));
    files.map(|(path, ..)| path).filter(|path| !invariants.roles.is_expendable(path)).collect()
}

/// Whether the check itself rejects `input`. The recovery may refuse damaged data or start afresh,
/// and neither shows that the check can fail.
fn check_rejects(checker: &mut Checker<'_>, input: &CheckInput) -> Result<bool, Error> {
    let alone = checker.config.check_runs_alone;
    Ok(checker.check_once(input, CheckMode::IgnoreRecoveryFailure)?.is_rejected_or_refused()
        || (alone && checker.check_once(input, CheckMode::SkipRecovery)?.is_rejected_or_refused()))
}

fn uncrashed_advice(rejection: &Rejection, user_advice: &dyn UserAdvice) -> String {
    let advice = match rejection.step {
        "outcome" => {
            return "the uncrashed result is refused, so a refusal after a crash would mean \
                    nothing. Fix the program or the check"
                .to_owned();
        }
        "roles" => {
            return "the uncrashed result violates the file roles. Give no role or generation to \
                    a file that the recovery rewrites"
                .to_owned();
        }
        _ if rejection.is_hang() => {
            format!("If it needs longer, raise {}.", user_advice.setting_name("timeout"))
        }
        _ => user_advice.uncrashed_failure(rejection),
    };
    format!(
        "the {} fails on the uncrashed result, so a failure after a crash would mean nothing. {advice}",
        rejection.step
    )
}
