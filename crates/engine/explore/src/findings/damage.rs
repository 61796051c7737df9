//! Writes the finding for a program that mishandles damage at rest.

use brownout_base::{Check, Status};
use brownout_model::{Damage, DamageKind, OpId, path_in_id};

use super::history::describe_history;
use crate::damaged_state::Harm;
use crate::explain::{describe_op, describe_origin};
use crate::{Checker, CrashTestStep, DamagedState, Rejection, RunnerSpecificMessage};

/// The finding id for `harm` from `damage`. Damage of one kind to similar files shares an id.
pub(crate) fn damage_id(damage: &Damage, harm: Harm) -> String {
    format!("damage/{}/{}/{}", damage.kind().name(), harm.name(), path_in_id(&damage.path))
}

/// The check for `harm` from `state`.
pub(crate) fn damage_check(
    state: &DamagedState,
    harm: Harm,
    rejection: &Rejection,
    checker: &Checker<'_>,
) -> Check {
    let (damage, step) = (&state.damage, rejection.step);
    let (result, fix) = match harm {
        Harm::BadData if step == CrashTestStep::Read => (
            "the read command prints bad data, and reports no error".to_owned(),
            remedy(damage.kind(), rejection),
        ),
        Harm::BadData => (
            "the recovery reports success on bad data".to_owned(),
            remedy(damage.kind(), rejection),
        ),
        Harm::Crash => (
            format!("the {step} crashes"),
            "validate each length and offset before using it, and report damage as an error",
        ),
        Harm::Hang => (
            format!("the {step} hangs"),
            "make sure that each step through the data advances, and report damage as an error",
        ),
        Harm::LastCommit => (
            "the last commit is dropped like a torn write, although it was acknowledged".to_owned(),
            "to tell damage from a torn write, sync a second record that confirms each commit \
             before acknowledging it",
        ),
        Harm::Undecided if step == CrashTestStep::Server => (
            "the server stops, and it is unknown whether it crashed or reported the damage"
                .to_owned(),
            "run the server in the foreground, so that its exit status can be seen",
        ),
        Harm::Undecided => (
            "the check fails, and with no recovery it is unknown whether the program reported the \
             damage or returned bad data"
                .to_owned(),
            "give a --recover command that reads the data as the program does, and fails if the \
             program reports an error",
        ),
    };
    let status = if harm == Harm::Undecided { Status::CouldNotRun } else { Status::Fail };
    let mut check = Check::new(damage_id(damage, harm), status, format!("when {damage}, {result}"))
        .note("state", describe_state(state))
        .note("written by", describe_writer(state));
    check = rejection.truncated().annotate(check).note("fix", fix);
    match harm {
        Harm::LastCommit => {
            let text = format!(
                "if the program cannot tell a damaged last record from a torn write, {} `{}`. The \
                 loss of an older commit has another id",
                checker.advise(RunnerSpecificMessage::HowToExpect),
                checker.reporter.full_id(&check.id)
            );
            check.note("or", text)
        }
        Harm::BadData | Harm::Undecided if step == CrashTestStep::Check => {
            let how_to_refuse = checker.advise(RunnerSpecificMessage::HowToRefuse);
            check.note("or", format!("if the program did report the damage, {how_to_refuse}"))
        }
        _ => check,
    }
}

fn remedy(kind: DamageKind, rejection: &Rejection) -> &'static str {
    match kind {
        DamageKind::BitFlip | DamageKind::ZeroedSector | DamageKind::MisplacedSector
            if rejection.blames_checksum() =>
        {
            "the damage is detected only after the program has reported success. Verify this \
             data before that, and report the damage as an error"
        }
        DamageKind::BitFlip | DamageKind::ZeroedSector => {
            "verify a checksum that also covers headers and lengths. Report a bad record as an \
             error, and take it for a torn write only if no good record follows it"
        }
        DamageKind::MisplacedSector => {
            "verify a checksum that also covers the record's file and position, or its sequence \
             number"
        }
        DamageKind::TruncatedFile => {
            "store the file's committed length in another file, and report a shorter file as an \
             error"
        }
        DamageKind::MissingFile => {
            "list the files that must exist in another file, and report a missing one as an error"
        }
    }
}

fn describe_state(state: &DamagedState) -> String {
    let intact = &state.intact;
    if intact.crash.point == intact.execution.timeline.end() {
        return "the workload has finished, and all its changes are on disk".to_owned();
    }
    describe_history(intact).join("\n")
}

/// The workload's last write to the first of the damaged bytes. Empty if there is none.
fn describe_writer(state: &DamagedState) -> String {
    let (intact, timeline) = (&state.intact, &state.intact.execution.timeline);
    let inode = intact.input.tree.lookup(state.damage.path.as_bytes());
    let Some(span) = state.damage.span() else { return String::new() };
    for op in (0..intact.crash.point.0).rev().map(OpId) {
        if let Some(data) = timeline.data(op).filter(|data| Some(data.inode) == inode)
            && data.written.is_some_and(|written| written.contains(span.start))
        {
            return format!("{}, {}", describe_op(timeline, op), describe_origin(timeline, op));
        }
    }
    String::new()
}
