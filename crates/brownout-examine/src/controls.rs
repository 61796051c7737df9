//! Shows that the check can pass and can fail, before anything that it says is believed.

use std::sync::Arc;

use crate::{Error, Remark, Role, Status, Wording};
use brownout_model::{Change, Content, Inode, Random, Seed, Span, Timeline, Tree};

use crate::checking::Checker;

use crate::episode::Exhibit;
use crate::outcome::Rejection;
use crate::standard::{Files, Standard, files_of};
use crate::voice::Voice;
use crate::worker::Procedure;

/// Garbage is written in pieces of this size, which all share one buffer.
const GARBAGE_BYTES: u64 = 1 << 16;
/// The most files that are damaged one at a time.
const MOST_SINGLED_OUT: usize = 8;

/// Reports both controls. If they hold, returns what brownout requires of a state besides the check.
pub fn hold_controls(
    timeline: &Timeline,
    checker: &mut Checker<'_>,
    voice: Voice<'_>,
) -> Result<Option<Arc<Standard>>, Error> {
    let (terms, last) = (checker.terms, timeline.tree_at(timeline.end()));
    let has_check = terms.has_check;
    let judge = if has_check { "check" } else { "built-in rule" };
    let standard = Arc::new(Standard::new(timeline, terms.roles, has_check)?);
    // Damage comes with every acknowledgement: with fewer, an honest check may accept an empty directory.
    let exhibit = |tree: Tree| Exhibit {
        tree,
        acks: timeline.trace().acks.clone(),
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
    let empty =
        || Tree::new(last.node(Inode::ROOT).map(|root| (*root.attrs).clone()).unwrap_or_default());
    let damages: [(&str, &dyn Fn() -> Tree); 4] = [
        ("every file overwritten with garbage", &|| garbled(&last)),
        ("an empty directory", &empty),
        ("the starting tree", &|| first.clone()),
        ("the starting tree overwritten with garbage", &|| garbled(first)),
    ];
    let mut rejected = None;
    for (index, (damage, tree)) in damages.into_iter().enumerate() {
        if rejects(checker, &exhibit(tree()))? {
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
    let Some((index, message)) = rejected.or_else(roles_suffice) else {
        let advice = match has_check {
            true => terms.wording.for_blind(),
            false => "It judges regular files only: give a --check",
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
    if has_check
        && index > 0
        && timeline.ops().any(|op| matches!(timeline.change(op), Change::Write { .. }))
        && !(terms.check_needs_recovery
            && checker.once(&exhibit(garbled(&last)), Procedure::Full)?.objects())
    {
        let message = "the check accepts garbage in every file, so it cannot see a lost or torn write. Make it compare contents";
        voice.say("control/contents", Status::Warn, message);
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
        learned.learn_defaults(checker.worker().recovered_files(&exhibit(empty()), limit)?);
        let (real, bereft) =
            (files_of(&last, |_| true), exhibit(casting.without(&last, is_authority).0));
        let made = checker.worker().recovered_files(&bereft, limit)?.into_iter();
        learned
            .learn_defaults(made.filter(|(path, digest)| real.get(path) != Some(digest)).collect());
    }
    Ok(Some(Arc::new(learned)))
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

/// `tree` with one file emptied, or with one wrong bit, each with its description.
fn slightly_damaged(tree: &Tree) -> Vec<(String, Tree)> {
    let files = tree
        .paths()
        .into_iter()
        .filter_map(|(path, _, inode)| Some((path, inode, tree.content(inode)?)));
    let mut damaged = Vec::new();
    for (path, inode, content) in
        files.filter(|(.., content)| content.size() > 0).take(MOST_SINGLED_OUT)
    {
        let flipped = [0, content.size() / 2, content.size() - 1].map(|at| {
            let (mut wrong, mut byte) = (content.clone(), content.read(Span::at(at, 1)));
            byte[0] ^= 4;
            wrong.write(at, &byte.into());
            (format!("a wrong bit in {path}"), wrong)
        });
        for (damage, content) in
            flipped.into_iter().chain([(format!("{path} emptied"), Content::default())])
        {
            let mut tree = tree.clone();
            tree.set_content(inode, content);
            damaged.push((damage, tree));
        }
    }
    damaged
}
