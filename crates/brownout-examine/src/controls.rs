//! Shows that the check can pass and can fail, before anything that it says is believed.

use std::collections::HashSet;
use std::sync::Arc;

use crate::{Error, Remark, Role, Status, Wording};
use brownout_model::{Change, Content, Inode, Random, Seed, Span, Timeline, Tree, TreePath};

use crate::checking::Checker;

use crate::episode::Exhibit;
use crate::outcome::Rejection;
use crate::standard::{Files, Standard, files_of};
use crate::voice::{Voice, some_of};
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

/// `tree` with zeros in every file, as a crash leaves one whose size arrived without its bytes.
fn zeroed(tree: &Tree) -> Tree {
    let mut damaged = tree.clone();
    for (_, _, inode) in tree.paths() {
        if let Some(content) = tree.content(inode) {
            let mut zeros = Content::default();
            zeros.set_size(content.size());
            damaged.set_content(inode, zeros);
        }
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
