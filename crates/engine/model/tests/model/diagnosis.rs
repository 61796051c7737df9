//! Traces with deliberate bugs, and the findings that each must give.

use std::collections::HashSet;

use brownout_base::Seed;
use brownout_model::*;

use crate::script::*;

/// An oracle that applies `accepts` to a state's tree, as text, and its acknowledgement count.
struct PredicateOracle<F> {
    accepts: F,
    evaluated: HashSet<StateKey>,
}

impl<F: Fn(&str, usize) -> bool> Oracle for PredicateOracle<F> {
    type Rejection = String;
    type Error = std::convert::Infallible;

    fn evaluate(
        &mut self,
        states: &[&(StateKey, State)],
        _: DiagnosePhase,
    ) -> Result<Vec<Option<String>>, Self::Error> {
        assert!(
            states.iter().all(|(key, state)| *key == state.key() && self.evaluated.insert(*key)),
            "a state was evaluated twice"
        );
        Ok(states
            .iter()
            .map(|(_, state)| {
                Some(format_tree(&state.tree)).filter(|tree| !(self.accepts)(tree, state.acked / 5))
            })
            .collect())
    }
}

fn findings(
    script: &str,
    model: PersistenceModel,
    accepts: impl Fn(&str, usize) -> bool,
) -> Vec<(Finding<String>, FindingText)> {
    let timeline = Timeline::new(trace(script)).unwrap();
    let mut oracle = PredicateOracle { accepts, evaluated: HashSet::new() };
    let diagnosis = diagnose(
        &timeline,
        &DiagnoseOptions::new(model.into(), StateBudget { states: 2000, seed: Seed(1) }),
        &mut oracle,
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

fn ids(findings: &[(Finding<String>, FindingText)]) -> Vec<&str> {
    findings.iter().map(|(finding, _)| finding.id.as_str()).collect()
}

/// Whether `f` holds one complete version that is no older than the last acknowledged one.
fn is_saved(tree: &str, acks: usize) -> bool {
    ["f=o600", "f=a600", "f=b600", "f=c600"]
        .iter()
        .skip(acks)
        .any(|version| tree.split(' ').any(|entry| entry == *version))
}

/// A script that runs `steps` three times, with `X` replaced by `a`, `b` and `c`.
fn three_saves(steps: &str) -> String {
    format!(
        "create f; write f 0 o 600 | {}",
        ["a", "b", "c"].map(|letter| steps.replace('X', letter)).join(";")
    )
}

#[test]
fn a_correct_save_has_no_finding() {
    let script = three_saves("create t; write t 0 X 600; fsync t; rename t f; fsync .; ack");
    assert!(
        PersistenceModel::ALL
            .into_iter()
            .all(|model| findings(&script, model, is_saved).is_empty())
    );
}

#[test]
fn a_missing_directory_sync_in_a_loop_is_one_finding_with_a_proven_fix() {
    let found = findings(
        &three_saves("create t; write t 0 X 600; fsync t; rename t f; ack"),
        PersistenceModel::Posix,
        is_saved,
    );
    assert_eq!(ids(&found), ["lost-rename/f"]);
    let (finding, explanation) = &found[0];
    assert_eq!(
        finding.crash,
        Crash { point: CrashPoint(5), lost: vec![Loss { op: OpId(3), part: LostPart::Whole }] }
    );
    assert_eq!(explanation.headline, "acknowledged data lost: the rename of t to f is not durable");
    assert!(
        explanation.fix_text.starts_with(
            "fsync the directory \".\" after operation 4, and at 2 similar calls (with it, all "
        ),
        "{}",
        explanation.fix_text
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
        &three_saves("create t; write t 0 X 300; write t 300 X 300; rename t f; ack"),
        PersistenceModel::Ext4,
        is_saved,
    );
    assert_eq!(ids(&found), ["lost-write/f", "lost-rename/f"]);
    assert!(found.iter().all(|(finding, _)| matches!(finding.fix_result, FixResult::AllPass(_))));
    assert!(
        found[0].1.fix_text.starts_with("fsync the file \"t\" after operation 3"),
        "{}",
        found[0].1.fix_text
    );
    assert!(
        found[0].1.possible_on.contains("narrow") && !found[1].1.possible_on.contains("narrow")
    );
}

#[test]
fn a_finding_names_only_the_models_that_allow_it() {
    let found =
        findings("create f; write f 0 a 9; fsync f; ack", PersistenceModel::Posix, |tree, acks| {
            acks == 0 || tree == "f=a9"
        });
    assert_eq!(ids(&found), ["lost-create/f"]);
    assert_eq!(found[0].0.possible_on, [PersistenceModel::Posix]);
}

#[test]
fn rewriting_in_place_gets_no_sync_as_its_fix() {
    let found = findings(
        &three_saves("truncate f 0; write f 0 X 600; fsync f; ack"),
        PersistenceModel::Posix,
        is_saved,
    );
    assert_eq!(ids(&found), ["gap-after-resize/f"]);
    assert_eq!(found[0].0.cause, RootCause::NotAtomic { first: OpId(0), last: Some(OpId(1)) });
    assert!(found[0].1.fix_text.starts_with("no sync can help"));
    assert_eq!(
        ids(&findings(
            &three_saves("write f 0 X 600; fsync f; ack"),
            PersistenceModel::Posix,
            is_saved
        )),
        ["torn-write/f"]
    );
}

#[test]
fn a_sync_that_fixes_only_its_own_finding_reports_that_others_remain() {
    let found = findings(&three_saves("write f 0 X 600; ack"), PersistenceModel::Posix, is_saved);
    assert_eq!(ids(&found), ["torn-write/f", "lost-write/f"]);
    assert!(matches!(found[1].0.fix_result, FixResult::OthersRemain(_)));
}

#[test]
fn a_sync_that_cannot_help_is_not_reported_as_a_fix() {
    let script = "create f; write f 0 o 600 | create t; write t 0 a 600; failed-fsync t; rename t f; fsync .; ack";
    let found = findings(script, PersistenceModel::Posix, is_saved);
    assert!(
        !found.is_empty()
            && found.iter().all(|(finding, _)| !matches!(
                finding.fix_result,
                FixResult::AllPass(_) | FixResult::OthersRemain(_)
            ))
    );
}

#[test]
fn an_early_acknowledgement_and_a_bad_starting_state_have_their_own_ids() {
    let early = three_saves("create t; write t 0 X 600; fsync t; ack; rename t f; fsync .");
    assert_eq!(
        ids(&findings(&early, PersistenceModel::Posix, is_saved)),
        ["early-acknowledgement"]
    );
    assert_eq!(
        ids(&findings("create f; fsync .", PersistenceModel::Posix, |tree, _| tree == "f=")),
        ["starting-state"]
    );
}

#[test]
fn a_file_under_both_names_is_a_torn_rename() {
    let found = findings(
        "mkdir d; create x | rename x d/x; fsync .",
        PersistenceModel::Btrfs,
        |tree, _| tree.matches("x=").count() == 1,
    );
    assert_eq!(ids(&found), ["torn-rename/d/x"]);
    assert_eq!(found[0].0.possible_on, [PersistenceModel::Posix, PersistenceModel::Btrfs]);
}

#[test]
fn another_threads_change_does_not_move_a_proposed_directory_sync() {
    let mut trace = trace("create log; create table; ack");
    trace.origins.push(OpOrigin { thread_number: 1, ..trace.origins[0].clone() });
    trace.ops[1].origin = OriginId(2);
    let mut oracle = PredicateOracle {
        accepts: |tree: &str, acks| acks == 0 || tree.contains("log"),
        evaluated: HashSet::new(),
    };
    let diagnosis = diagnose(
        &Timeline::new(trace).unwrap(),
        &DiagnoseOptions::new(CrashRules::default(), StateBudget { states: 99, seed: Seed(1) }),
        &mut oracle,
    );
    assert_eq!(diagnosis.findings[0].missing_syncs, [(OpId(0), Inode::ROOT)]);
}

#[test]
fn findings_survive_an_interruption_while_their_fix_is_verified() {
    struct InterruptedOracle;
    impl Oracle for InterruptedOracle {
        type Rejection = ();
        type Error = &'static str;

        fn evaluate(
            &mut self,
            states: &[&(StateKey, State)],
            phase: DiagnosePhase,
        ) -> Result<Vec<Option<()>>, Self::Error> {
            let results = states.iter().map(|(_, state)| {
                (!is_saved(&format_tree(&state.tree), state.acked / 5)).then_some(())
            });
            if phase == DiagnosePhase::VerifyingFix {
                Err("interrupted")
            } else {
                Ok(results.collect())
            }
        }
    }
    let timeline =
        Timeline::new(trace(&three_saves("create t; write t 0 X 600; fsync t; rename t f; ack")))
            .unwrap();
    let diagnosis = diagnose(
        &timeline,
        &DiagnoseOptions::new(CrashRules::default(), StateBudget { states: 20, seed: Seed(1) }),
        &mut InterruptedOracle,
    );
    assert_eq!(
        (diagnosis.error, diagnosis.findings[0].fix_result),
        (Some("interrupted"), FixResult::NotTried)
    );
}
