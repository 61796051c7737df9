//! Traces with deliberate bugs, and the findings that each must give.

use std::collections::HashSet;

use brownout_base::Seed;
use brownout_model::*;

use crate::oracle::*;
use crate::script::*;

fn ids(findings: &[Finding<String>]) -> Vec<&str> {
    findings.iter().map(|finding| finding.id.as_str()).collect()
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
    let finding = &found[0];
    assert_eq!(
        finding.crash,
        Crash { point: CrashPoint(5), lost: vec![Loss { op: OpId(3), part: LostPart::Whole }] }
    );
    assert_eq!(finding.missing_syncs, [3, 8, 13].map(|op| (OpId(op), Inode::ROOT)));
    assert_eq!(finding.possible_on, PersistenceModel::ALL);
    assert!(matches!(finding.fix_result, FixResult::AllPass(_)));
}

#[test]
fn two_missing_syncs_are_two_findings_proven_together() {
    let found = findings(
        &three_saves("create t; write t 0 X 300; write t 300 X 300; rename t f; ack"),
        PersistenceModel::Ext4,
        is_saved,
    );
    assert_eq!(ids(&found), ["lost-write/f", "lost-rename/f"]);
    assert!(found.iter().all(|finding| matches!(finding.fix_result, FixResult::AllPass(_))));
    assert_eq!(found[0].missing_syncs[0].0, OpId(2));
}

#[test]
fn a_finding_names_only_the_models_that_allow_it() {
    let found =
        findings("create f; write f 0 a 9; fsync f; ack", PersistenceModel::Posix, |tree, acks| {
            acks == 0 || tree == "f=a9"
        });
    assert_eq!(ids(&found), ["lost-create/f"]);
    assert_eq!(found[0].possible_on, [PersistenceModel::Posix]);
}

#[test]
fn rewriting_in_place_gets_no_sync_as_its_fix() {
    let found = findings(
        &three_saves("truncate f 0; write f 0 X 600; fsync f; ack"),
        PersistenceModel::Posix,
        is_saved,
    );
    assert_eq!(ids(&found), ["gap-after-resize/f"]);
    assert_eq!(found[0].cause, RootCause::NotAtomic { first: OpId(0), last: Some(OpId(1)) });
    assert_eq!(found[0].missing_syncs, []);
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
    assert!(matches!(found[1].fix_result, FixResult::OthersRemain(_)));
}

#[test]
fn a_sync_that_cannot_help_is_not_reported_as_a_fix() {
    let script = "create f; write f 0 o 600 | create t; write t 0 a 600; failed-fsync t; rename t f; fsync .; ack";
    let found = findings(script, PersistenceModel::Posix, is_saved);
    assert!(
        !found.is_empty()
            && found.iter().all(|finding| !matches!(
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
    assert_eq!(found[0].possible_on, [PersistenceModel::Posix, PersistenceModel::Btrfs]);
}

#[test]
fn another_threads_change_does_not_move_a_proposed_directory_sync() {
    let mut trace = trace("create log; create table; ack");
    trace.origins.push(OpOrigin { thread_number: 1, ..trace.origins[0].clone() });
    trace.ops[1].origin = OpOriginId(2);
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
