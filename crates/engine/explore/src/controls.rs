//! Shows that the check can pass and can fail, before anything that it says is believed.

use std::collections::HashSet;
use std::sync::Arc;

use brownout_model::{Change, Inode, Timeline, Tree, TreePath};

use crate::checking::Checker;
use crate::damage::{emptied, garbled, slightly_damaged, zeroed};
use crate::episode::Exhibit;
use crate::outcome::Rejection;
use crate::standard::{Files, Standard, Verdict, files_of};
use crate::voice::{Voice, some_of};
use crate::worker::Procedure;
use crate::{Error, Remark, Role, Status, Wording};

/// Reports both controls. If they hold, returns what brownout requires of a state besides the check.
pub fn hold_controls(
    timeline: &Timeline,
    checker: &mut Checker<'_>,
    voice: Voice<'_>,
) -> Result<Option<Arc<Standard>>, Error> {
    let (terms, last) = (checker.terms, timeline.tree_at(timeline.end()));
    let has_check = terms.has_check;
    let judge = if has_check { "check" } else { "built-in rule" };
    let mut standard = Standard::new(timeline, terms.roles)?;
    if !has_check {
        standard.add_rule(timeline, &terms);
    }
    let standard = Arc::new(standard);
    let demand = standard.rule.as_ref().and_then(|rule| rule.first_demand());
    if let Some(rule) = &standard.rule {
        let nothing_durable = "the workload makes no file durable and starts with none";
        let obstacle = rule.obstacle.as_deref().or(demand.is_none().then_some(nothing_durable));
        if let Some(obstacle) = obstacle {
            voice.remark(undecidable(obstacle));
        }
        if demand.is_none() {
            return Ok(None);
        }
    }
    // Damage comes with every acknowledgement: with fewer, an honest check may accept an empty directory.
    let exhibit = |tree: Tree| Exhibit {
        tree,
        acks: timeline.trace().acks.clone(),
        epoch: timeline.epoch_at(timeline.end()),
        standard: Arc::clone(&standard),
    };
    let uncrashed = checker.once(&exhibit(last.clone()), Procedure::Full)?;
    let refusal = uncrashed
        .class
        .filter(|class| class.is_refusal())
        .map(|class| Rejection::by("outcome", class.to_string()));
    if let Some(rejection) = refusal.or(uncrashed.rejection) {
        let advice = uncrashed_advice(&rejection, terms.wording);
        voice.remark(rejection.annotate(Remark::new(
            "control/uncrashed",
            Status::CouldNotRun,
            advice,
        )));
        return Ok(None);
    }
    checker.calibrate();
    voice.say(
        "control/uncrashed",
        Status::Pass,
        format!("the {judge} accepts the uncrashed result"),
    );

    let first = &timeline.trace().start;
    let empty = || emptied(&last);
    let damages: [(&str, &dyn Fn() -> Tree); 4] = [
        ("every file overwritten with garbage", &|| garbled(&last)),
        ("an empty directory", &empty),
        ("the starting tree", &|| first.clone()),
        ("the starting tree overwritten with garbage", &|| garbled(first)),
    ];
    let mut rejected = None;
    for (index, (damage, tree)) in damages.into_iter().enumerate() {
        // The workload may end by deleting all that the built-in rule guards.
        let epoch = demand.unwrap_or(timeline.epoch_at(timeline.end()));
        if rejects(checker, &Exhibit { epoch, ..exhibit(tree()) })? {
            rejected = Some((index, format!("the {judge} rejects a damaged result ({damage})")));
            break;
        }
    }
    // If recovery turns all of that away, the check may yet notice what is slighter.
    if terms.check_needs_recovery && rejected.is_none() {
        for (damage, tree) in slightly_damaged(&last) {
            if rejects(checker, &exhibit(tree))? {
                rejected = Some((1, format!("the check rejects a damaged result ({damage})")));
                break;
            }
        }
    }
    // A check may leave it all to the roles.
    let by_roles = || standard.objection(&Files::new(), &Files::new(), &timeline.trace().acks);
    let roles_suffice = || {
        by_roles().map(|_| (1, "the roles reject a damaged result (an empty directory)".to_owned()))
    };
    // The built-in rule may have a doubt about every loss, and then cannot reject one.
    if let Some((rule, epoch)) = standard.rule.as_ref().zip(demand).filter(|_| rejected.is_none())
        && let Verdict::Doubt(doubt) = rule.judge(&empty(), epoch)
    {
        let message = format!("the built-in rule notices a damaged result: {doubt}");
        rejected = Some((1, message));
    }
    let is_blind = rejected.is_none();
    let Some((index, message)) = rejected.or_else(roles_suffice) else {
        let advice = match has_check {
            true => terms.wording.for_blind(),
            false => "The recovery rebuilds every file: give a --check",
        };
        let message = format!(
            "the {judge} cannot fail: it {} garbage in every file, an empty directory and the starting tree. {advice}",
            if terms.check_needs_recovery {
                "accepts all that recovery lets through of"
            } else {
                "accepts"
            }
        );
        voice.say("control/damaged", Status::CouldNotRun, message);
        return Ok(None);
    };
    voice.say("control/damaged", Status::Pass, message);
    // The roles judge the contents of the files that have one.
    let mut unguarded = written_files(timeline, &last, &standard);
    unguarded.retain(|path| !standard.concerns(path));
    if has_check && index > 0 && !unguarded.is_empty() {
        let mut notices = |tree: Tree| -> Result<bool, Error> {
            let exhibit = exhibit(tree);
            match terms.check_needs_recovery {
                true => Ok(checker.once(&exhibit, Procedure::Full)?.objects()),
                false => rejects(checker, &exhibit),
            }
        };
        let is_noticed =
            notices(zeroed(&last))? || (terms.check_needs_recovery && notices(garbled(&last))?);
        if is_blind || !is_noticed {
            let message = format!(
                "the check accepts garbage and zeros in every file, so it cannot see a lost or torn \
                 write to {}. Make it compare contents, or give those files the role diagnostic",
                some_of(&unguarded)
            );
            voice.say("control/contents", Status::CouldNotRun, message);
        }
    }
    if has_check
        && index < 2
        && first.digest() != last.digest()
        && !checker.once(&exhibit(first.clone()), Procedure::Full)?.objects()
    {
        voice.note("scope", "the check accepts the starting tree even once the workload has ended, so it tests integrity and not durability");
    }
    let (mut learned, casting, limit) =
        (Standard::clone(&standard), &standard.casting, checker.limit);
    let is_authority = |role: Role| matches!(role, Role::MutableAuthority | Role::SecretAuthority);
    if Role::ALL.into_iter().any(|role| is_authority(role) && casting.gives(role)) {
        // What is made from nothing is a default. So is what replaces a lost file, unless it is the file.
        learned.learn_defaults(checker.worker()?.recovered_files(&exhibit(empty()), limit)?);
        let (real, bereft) =
            (files_of(&last, |_| true), exhibit(casting.without(&last, is_authority).0));
        let made = checker.worker()?.recovered_files(&bereft, limit)?.into_iter();
        learned
            .learn_defaults(made.filter(|(path, digest)| real.get(path) != Some(digest)).collect());
    }
    Ok(Some(Arc::new(learned)))
}

/// The check for a run with no `--check` that the built-in rule cannot judge, because of `obstacle`.
pub(crate) fn undecidable(obstacle: &str) -> Remark {
    let message = format!(
        "the trace alone cannot tell whether a crash loses data: {obstacle}. Only the program \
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

/// The files of `last` that the workload wrote to, and that no role says are expendable.
fn written_files(timeline: &Timeline, last: &Tree, standard: &Standard) -> Vec<TreePath> {
    let written: HashSet<Inode> = (timeline.ops())
        .filter_map(|op| match timeline.change(op) {
            Change::Write { inode, .. } => Some(*inode),
            _ => None,
        })
        .collect();
    let files = last.paths().into_iter().filter(|(_, _, inode)| written.contains(inode));
    files.map(|(path, ..)| path).filter(|path| !standard.casting.is_expendable(path)).collect()
}

/// Whether the check itself objects to `exhibit`. A recovery may refuse damage, or start afresh from
/// it, and neither says anything about the check.
fn rejects(checker: &mut Checker<'_>, exhibit: &Exhibit) -> Result<bool, Error> {
    let alone = checker.terms.check_runs_alone;
    Ok(checker.once(exhibit, Procedure::CheckDecides)?.objects()
        || (alone && checker.once(exhibit, Procedure::CheckAlone)?.objects()))
}

fn uncrashed_advice(rejection: &Rejection, wording: &dyn Wording) -> String {
    let advice = match rejection.step {
        "outcome" => return "the uncrashed result is refused, so a refusal after a crash would mean nothing. Mend the program or the check".to_owned(),
        "roles" => return "the files' roles do not hold for the uncrashed result. Leave out of them any file that recovery rewrites".to_owned(),
        _ if rejection.is_hang() => format!("If it needs longer, raise {}.", wording.setting("timeout")),
        _ => wording.for_uncrashed(rejection),
    };
    format!(
        "the {} fails on the uncrashed result, so a failure after a crash would mean nothing. {advice}",
        rejection.step
    )
}
