//! Planted bugs, and the one finding that each must give.

use std::collections::HashSet;

use brownout_base::Seed;
use brownout_model::*;

use crate::script::*;

struct Rule<F> {
    accepts: F,
    asked: HashSet<StateKey>,
}

impl<F: Fn(&str, usize) -> bool> Oracle for Rule<F> {
    type Rejection = String;
    type Error = std::convert::Infallible;

    fn judge(
        &mut self,
        states: &[&(StateKey, State)],
        _: Stage,
    ) -> Result<Vec<Option<String>>, Self::Error> {
        assert!(
            states.iter().all(|(key, state)| *key == state.key() && self.asked.insert(*key)),
            "a state was judged twice"
        );
        Ok(states
            .iter()
            .map(|(_, state)| {
                Some(show(&state.tree)).filter(|tree| !(self.accepts)(tree, state.acked / 5))
            })
            .collect())
    }
}

fn findings(
    script: &str,
    model: Model,
    accepts: impl Fn(&str, usize) -> bool,
) -> Vec<(Finding<String>, Explanation)> {
    let timeline = Timeline::new(trace(script)).unwrap();
    let mut rule = Rule { accepts, asked: HashSet::new() };
    let diagnosis = diagnose(
        &timeline,
        &Inquiry::new(model.into(), Budget { states: 2000, seed: Seed(1) }),
        &mut rule,
    );
    assert!(
        diagnosis.findings.iter().map(|finding| finding.states).sum::<u64>() >= diagnosis.rejected
    );
    diagnosis
        .findings
        .iter()
        .map(|finding| (finding.clone(), explain(&timeline, finding, &diagnosis.findings)))
        .collect()
}

fn ids(findings: &[(Finding<String>, Explanation)]) -> Vec<&str> {
    findings.iter().map(|(finding, _)| finding.id.as_str()).collect()
}

/// `f` is one whole version, and no older than the last acknowledged.
fn saved(tree: &str, acks: usize) -> bool {
    ["f=o600", "f=a600", "f=b600", "f=c600"]
        .iter()
        .skip(acks)
        .any(|version| tree.split(' ').any(|entry| entry == *version))
}

fn saves(steps: &str) -> String {
    format!(
        "create f; write f 0 o 600 | {}",
        ["a", "b", "c"].map(|letter| steps.replace('X', letter)).join(";")
    )
}

#[test]
fn a_correct_save_has_no_finding() {
    let script = saves("create t; write t 0 X 600; fsync t; rename t f; fsync .; ack");
    assert!(Model::ALL.into_iter().all(|model| findings(&script, model, saved).is_empty()));
}

#[test]
fn a_missing_directory_sync_in_a_loop_is_one_finding_with_a_proven_fix() {
    let found = findings(
        &saves("create t; write t 0 X 600; fsync t; rename t f; ack"),
        Model::Posix,
        saved,
    );
    assert_eq!(ids(&found), ["lost-rename/f"]);
    let (finding, explanation) = &found[0];
    assert_eq!(
        finding.crash,
        Crash { point: Point(5), lost: vec![Loss { op: OpId(3), part: Part::Whole }] }
    );
    assert_eq!(explanation.headline, "acknowledged data lost: the rename of t to f is not durable");
    assert!(
        explanation.fix.starts_with(
            "fsync the directory \".\" after operation 4 and at 2 like places (with it, all "
        ),
        "{}",
        explanation.fix
    );
    assert_eq!(explanation.possible_on, "posix, ext4, xfs, btrfs");
    assert_eq!(
        explanation.excerpt,
        [
            "    3  fsync   t",
            "    4  rename  t -> f  lost in the crash  test",
            "    5  ack     \"done\"                     test",
            "       ---- power fails here ----"
        ]
    );
}

#[test]
fn two_missing_syncs_are_two_findings_proven_together() {
    let found = findings(
        &saves("create t; write t 0 X 300; write t 300 X 300; rename t f; ack"),
        Model::Ext4,
        saved,
    );
    assert_eq!(ids(&found), ["lost-write/f", "lost-rename/f"]);
    assert!(found.iter().all(|(finding, _)| matches!(finding.proof, Proof::AllPass(_))));
    assert!(
        found[0].1.fix.starts_with("fsync the file \"t\" after operation 3"),
        "{}",
        found[0].1.fix
    );
    assert!(
        found[0].1.possible_on.contains("narrow") && !found[1].1.possible_on.contains("narrow")
    );
}

#[test]
fn a_finding_names_only_the_models_that_allow_it() {
    let found = findings("create f; write f 0 a 9; fsync f; ack", Model::Posix, |tree, acks| {
        acks == 0 || tree == "f=a9"
    });
    assert_eq!(ids(&found), ["lost-create/f"]);
    assert_eq!(found[0].0.possible_on, [Model::Posix]);
}

#[test]
fn rewriting_in_place_gets_no_sync_as_its_fix() {
    let found =
        findings(&saves("truncate f 0; write f 0 X 600; fsync f; ack"), Model::Posix, saved);
    assert_eq!(ids(&found), ["gap-after-resize/f"]);
    assert_eq!(found[0].0.cause, Cause::NotAtomic { first: OpId(0), last: Some(OpId(1)) });
    assert!(found[0].1.fix.starts_with("no sync can help"));
    assert_eq!(
        ids(&findings(&saves("write f 0 X 600; fsync f; ack"), Model::Posix, saved)),
        ["torn-write/f"]
    );
}

#[test]
fn a_sync_that_cures_only_its_own_finding_says_so() {
    let found = findings(&saves("write f 0 X 600; ack"), Model::Posix, saved);
    assert_eq!(ids(&found), ["torn-write/f", "lost-write/f"]);
    assert!(matches!(found[1].0.proof, Proof::OthersRemain(_)));
}

#[test]
fn a_sync_that_cannot_help_is_not_claimed() {
    let script = "create f; write f 0 o 600 | create t; write t 0 a 600; failed-fsync t; rename t f; fsync .; ack";
    let found = findings(script, Model::Posix, saved);
    assert!(
        !found.is_empty()
            && found.iter().all(|(finding, _)| !matches!(
                finding.proof,
                Proof::AllPass(_) | Proof::OthersRemain(_)
            ))
    );
}

#[test]
fn acknowledging_before_the_work_and_rejecting_the_start_are_told_apart() {
    let early = saves("create t; write t 0 X 600; fsync t; ack; rename t f; fsync .");
    assert_eq!(ids(&findings(&early, Model::Posix, saved)), ["early-acknowledgement"]);
    assert_eq!(
        ids(&findings("create f; fsync .", Model::Posix, |tree, _| tree == "f=")),
        ["starting-state"]
    );
}

#[test]
fn a_file_under_both_names_is_a_torn_rename() {
    let found = findings("mkdir d; create x | rename x d/x; fsync .", Model::Btrfs, |tree, _| {
        tree.matches("x=").count() == 1
    });
    assert_eq!(ids(&found), ["torn-rename/d/x"]);
    assert_eq!(found[0].0.possible_on, [Model::Posix, Model::Btrfs]);
}

#[test]
fn a_sync_is_not_moved_past_what_another_thread_happened_to_do() {
    let mut trace = trace("create log; create table; ack");
    trace.origins.push(Origin { thread_number: 1, ..trace.origins[0].clone() });
    trace.ops[1].origin = OriginId(2);
    let mut rule = Rule {
        accepts: |tree: &str, acks| acks == 0 || tree.contains("log"),
        asked: HashSet::new(),
    };
    let diagnosis = diagnose(
        &Timeline::new(trace).unwrap(),
        &Inquiry::new(Rules::default(), Budget { states: 99, seed: Seed(1) }),
        &mut rule,
    );
    assert_eq!(diagnosis.findings[0].syncs, [(OpId(0), Inode::ROOT)]);
}

#[test]
fn findings_outlive_an_interruption_while_their_fix_is_tried() {
    struct Impatient;
    impl Oracle for Impatient {
        type Rejection = ();
        type Error = &'static str;

        fn judge(
            &mut self,
            states: &[&(StateKey, State)],
            stage: Stage,
        ) -> Result<Vec<Option<()>>, Self::Error> {
            let verdicts = states
                .iter()
                .map(|(_, state)| (!saved(&show(&state.tree), state.acked / 5)).then_some(()));
            if stage == Stage::Proving { Err("interrupted") } else { Ok(verdicts.collect()) }
        }
    }
    let timeline =
        Timeline::new(trace(&saves("create t; write t 0 X 600; fsync t; rename t f; ack")))
            .unwrap();
    let diagnosis = diagnose(
        &timeline,
        &Inquiry::new(Rules::default(), Budget { states: 20, seed: Seed(1) }),
        &mut Impatient,
    );
    assert_eq!(
        (diagnosis.stopped, diagnosis.findings[0].proof),
        (Some("interrupted"), Proof::None)
    );
}
