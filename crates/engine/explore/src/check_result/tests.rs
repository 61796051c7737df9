use brownout_base::Status;

use super::RecoveryOutcome::{Committed, RolledBack};
use super::*;

fn refused() -> RecoveryOutcome {
    RecoveryOutcome::Refused("Corrupt".to_owned())
}

fn reason_of(rejection: Option<Rejection>) -> Option<String> {
    rejection.map(|rejection| rejection.reason)
}

#[test]
fn a_refusal_is_rejected_unless_allowed_and_always_counts_as_noticing_damage() {
    let evaluate = |outcome, forbidden| {
        let result = CheckResult::from_outcome(outcome, forbidden);
        (result.is_rejected_or_refused(), result.rejection.is_some())
    };
    assert_eq!(evaluate(Some(refused()), Some("--allow")), (true, true));
    assert_eq!(evaluate(Some(refused()), None), (true, false));
    assert_eq!(evaluate(Some(Committed), Some("--allow")), (false, false));
    assert_eq!(evaluate(None, Some("--allow")), (false, false));
    assert!(
        CheckResult::from(Rejection::new(CrashTestStep::Check, String::new()))
            .is_rejected_or_refused()
    );
}

#[test]
fn an_interrupted_recovery_must_keep_its_outcome_or_refuse() {
    let result_for = |outcome| CheckResult::from_outcome(outcome, None);
    assert_eq!(
        reason_of(result_for(Some(RolledBack)).rejection_against(Some(&Committed))).unwrap(),
        "rolled back, but the same recovery with no fault or crash ends as committed"
    );
    for outcome in [Some(Committed), Some(refused()), None] {
        assert_eq!(reason_of(result_for(outcome).rejection_against(Some(&Committed))), None);
    }
    assert_eq!(reason_of(result_for(Some(RolledBack)).rejection_against(None)), None);
    assert_eq!(
        reason_of(result_for(Some(Committed)).strict_rejection_against(Some(&Committed))),
        None
    );
    assert_eq!(
        reason_of(result_for(Some(refused())).strict_rejection_against(None)).unwrap(),
        "refused Corrupt"
    );
    let failed = CheckResult::from(Rejection::new(CrashTestStep::Check, "torn".to_owned()));
    assert_eq!(reason_of(failed.strict_rejection_against(None)).unwrap(), "torn");
}

#[test]
fn the_outcome_summary_accounts_for_every_state() {
    let outcomes = BTreeMap::from([(Committed, 2), (refused(), 1)]);
    assert_eq!(
        describe_outcomes(&outcomes, 3, true).unwrap(),
        "2 committed, 1 refused Corrupt. Refusals are allowed"
    );
    assert!(
        describe_outcomes(&outcomes, 4, false)
            .unwrap()
            .ends_with("1 not classified. Refusals are not allowed")
    );
    assert_eq!(describe_outcomes(&BTreeMap::new(), 4, false), None);
    assert!(describe_outcomes(&BTreeMap::new(), 4, true).is_some());
}

#[test]
fn the_exit_is_noted_unless_a_check_rejected_with_a_reason() {
    let labels = |step, kind, output: &str| {
        let rejection = Rejection::from_failure(step, kind, "ended so", output.to_owned());
        let check = rejection.annotate(Check::new("id", Status::Fail, "m"));
        check.detail.notes.into_iter().map(|(label, _)| label).collect::<Vec<_>>()
    };
    assert_eq!(labels(CrashTestStep::Check, FailureKind::Rejected, "torn"), ["check said"]);
    assert_eq!(labels(CrashTestStep::Check, FailureKind::Rejected, ""), ["check"]);
    assert_eq!(labels(CrashTestStep::Check, FailureKind::Hung, "torn"), ["check", "check said"]);
    assert_eq!(
        labels(CrashTestStep::Recovery, FailureKind::Rejected, "torn"),
        ["recovery", "recovery said"]
    );
}

#[test]
fn long_output_keeps_its_first_lines_last_lines_and_errors() {
    let truncated = |count: usize| {
        let line = |number| if number == 8 { "FATAL".to_owned() } else { format!("{number}") };
        let text = (1..=count).map(line).collect::<Vec<_>>().join("\n");
        Rejection::new(CrashTestStep::Server, text).truncated().reason.replace('\n', " ")
    };
    assert_eq!(truncated(13), "1 2 3 4 5 6 7 FATAL 9 10 11 12 13");
    assert_eq!(truncated(17), "1 2 3 4 5 6 FATAL [4 lines omitted] 12 13 14 15 16 17");
}
