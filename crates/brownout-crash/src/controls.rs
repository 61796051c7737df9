//! Shows that the check can pass and can fail, before anything that it says is believed.

use brownout_core::{Check, Status};
use brownout_model::{Change, Content, Inode, Random, Seed, Span, State, Timeline, Tree};

use crate::Error;
use crate::checking::{Checker, Procedure, Rejection};
use crate::examine::Voice;

/// Garbage is written in pieces of this size, which all share one buffer.
const GARBAGE_BYTES: u64 = 1 << 16;

/// Reports both controls, and says whether they held.
pub(crate) fn hold(
    timeline: &Timeline,
    checker: &mut Checker<'_>,
    voice: Voice<'_>,
) -> Result<bool, Error> {
    let judge = if checker.steps().check.is_some() { "check" } else { "built-in rule" };
    // Damage comes with every acknowledgement: with fewer, an honest check may accept an empty directory.
    let state = |tree: Tree| State { tree, acked: timeline.trace().acks.len() };
    let (first, last) = (&timeline.trace().start, timeline.tree_at(timeline.end()));
    if let Some(rejection) = checker.once(&state(last.clone()), Procedure::Full)? {
        voice.check(rejection.annotate(Check::new(
            "control/uncrashed",
            Status::CouldNotRun,
            uncrashed_advice(&rejection, checker),
        )));
        return Ok(false);
    }
    checker.calibrate();
    voice.check(Check::new(
        "control/uncrashed",
        Status::Pass,
        format!("the {judge} accepts the uncrashed result"),
    ));

    let empty =
        Tree::new(last.node(Inode::ROOT).map(|root| (*root.attrs).clone()).unwrap_or_default());
    let damages = [
        ("every file overwritten with garbage", garbled(&last)),
        ("an empty directory", empty),
        ("the starting tree", first.clone()),
        ("the starting tree overwritten with garbage", garbled(first)),
    ];
    let mut rejected = None;
    for (index, (damage, tree)) in damages.into_iter().enumerate() {
        if rejects(checker, &state(tree))? {
            rejected = Some((index, damage));
            break;
        }
    }
    let Some((index, damage)) = rejected else {
        let advice = match checker.steps().check {
            Some(_) => {
                "Make it read the data, compare that with $BROWNOUT_ACKS, and exit non-zero when it is wrong"
            }
            None => "It judges regular files only: give a --check",
        };
        let message = format!(
            "the {judge} cannot fail: it accepts garbage in every file, an empty directory and the starting tree. {advice}"
        );
        voice.check(Check::new("control/damaged", Status::CouldNotRun, message));
        return Ok(false);
    };
    voice.check(Check::new(
        "control/damaged",
        Status::Pass,
        format!("the {judge} rejects a damaged result ({damage})"),
    ));
    if checker.steps().check.is_none() {
        return Ok(true);
    }
    if index > 0 && timeline.ops().any(|op| matches!(timeline.change(op), Change::Write { .. })) {
        let message = "the check accepts garbage in every file, so it cannot see a lost or torn write. Make it compare contents";
        voice.check(Check::new("control/contents", Status::Warn, message));
    }
    if index < 2
        && first.digest() != last.digest()
        && checker.once(&state(first.clone()), Procedure::Full)?.is_none()
    {
        voice.run.note("scope", "the check accepts the starting tree even once the workload has ended, so it tests integrity and not durability");
    }
    Ok(true)
}

/// Whether the check itself rejects `state`. A recovery may refuse damage, or start afresh from it,
/// and neither says anything about the check.
fn rejects(checker: &mut Checker<'_>, state: &State) -> Result<bool, Error> {
    Ok(checker.once(state, Procedure::CheckDecides)?.is_some()
        || (checker.steps().recover.is_some()
            && checker.once(state, Procedure::CheckAlone)?.is_some()))
}

fn uncrashed_advice(rejection: &Rejection, checker: &Checker<'_>) -> String {
    let steps = checker.steps();
    let command = if rejection.step == "recovery" { &steps.recover } else { &steps.check };
    let advice = match command {
        None => {
            "The built-in rule cannot judge what your recovery changes: give a --check.".to_owned()
        }
        Some(_) if rejection.is_hang() => "If it needs longer, raise --timeout.".to_owned(),
        Some(command) => format!(
            "It runs in the data directory, finds the workload's output in $BROWNOUT_ACKS, and must exit 0 when all is well.{}",
            command.path_hint()
        ),
    };
    format!(
        "the {} fails on the uncrashed result, so a failure after a crash would mean nothing. {advice}",
        rejection.step
    )
}

/// `tree` with garbage for every stored byte, and in every empty file.
fn garbled(tree: &Tree) -> Tree {
    let garbage = bytes::Bytes::from(Random::new(Seed(0), "control").bytes(GARBAGE_BYTES as usize));
    let mut damaged = tree.clone();
    for (_, _, inode) in tree.paths() {
        let Some(content) = tree.content(inode) else { continue };
        let mut wrecked = Content::default();
        let head = Span::at(0, content.size().clamp(1, GARBAGE_BYTES));
        for piece in
            [head].into_iter().chain(content.stored()).flat_map(|run| run.chunks(GARBAGE_BYTES))
        {
            wrecked.write(piece.start, &garbage.slice(..piece.len() as usize));
        }
        wrecked.set_size(content.size().max(1));
        damaged.set_content(inode, wrecked);
    }
    damaged
}
