use super::Class::{Committed, RolledBack};
use super::*;
use crate::Status;

fn refused() -> Class {
    Class::Refused("Corrupt".to_owned())
}

fn said(rejection: Option<Rejection>) -> Option<String> {
    rejection.map(|rejection| rejection.said)
}

#[test]
fn a_refusal_is_a_failure_unless_it_is_allowed_and_an_objection_either_way() {
    let judged = |class, forbidden| {
        let judgement = Judgement::classified(class, forbidden);
        (judgement.objects(), judgement.rejection.is_some())
    };
    assert_eq!(judged(Some(refused()), Some("--allow")), (true, true));
    assert_eq!(judged(Some(refused()), None), (true, false));
    assert_eq!(judged(Some(Committed), Some("--allow")), (false, false));
    assert_eq!(judged(None, Some("--allow")), (false, false));
    assert!(Judgement::from(Rejection::by("check", String::new())).objects());
}

#[test]
fn a_disturbed_recovery_must_end_as_the_undisturbed_one_or_refuse() {
    let of = |class| Judgement::classified(class, None);
    assert_eq!(
        said(of(Some(RolledBack)).against(Some(&Committed))).unwrap(),
        "rolled back, where the recovery that nothing disturbs ends as committed"
    );
    for class in [Some(Committed), Some(refused()), None] {
        assert_eq!(said(of(class).against(Some(&Committed))), None);
    }
    assert_eq!(said(of(Some(RolledBack)).against(None)), None);
    assert_eq!(said(of(Some(Committed)).without_refusal(Some(&Committed))), None);
    assert_eq!(said(of(Some(refused())).without_refusal(None)).unwrap(), "refused Corrupt");
    let failed = Judgement::from(Rejection::by("check", "torn".to_owned()));
    assert_eq!(said(failed.without_refusal(None)).unwrap(), "torn");
}

#[test]
fn the_note_on_classes_accounts_for_every_state() {
    let classes = BTreeMap::from([(Committed, 2), (refused(), 1)]);
    assert_eq!(
        outcomes(&classes, 3, true).unwrap(),
        "2 committed, 1 refused Corrupt. Refusals are allowed"
    );
    assert!(
        outcomes(&classes, 4, false)
            .unwrap()
            .ends_with("1 not classified. Refusals are not allowed")
    );
    assert_eq!(outcomes(&BTreeMap::new(), 4, false), None);
    assert!(outcomes(&BTreeMap::new(), 4, true).is_some());
}

#[test]
fn how_a_step_ended_is_told_unless_a_check_refused_with_a_reason() {
    let told = |step, manner, said: &str| {
        let rejection = Rejection::ended(step, manner, "ended so", said.to_owned());
        let remark = rejection.annotate(Remark::new("id", Status::Fail, "m"));
        assert_eq!(remark.rejection.unwrap().is_hang(), manner == Manner::Hung);
        remark.notes.into_iter().map(|(label, _)| label).collect::<Vec<_>>()
    };
    assert_eq!(told("check", Manner::Objected, "torn"), ["check said"]);
    assert_eq!(told("check", Manner::Objected, ""), ["check"]);
    assert_eq!(told("check", Manner::Hung, "torn"), ["check", "check said"]);
    assert_eq!(told("recovery", Manner::Objected, "torn"), ["recovery", "recovery said"]);
}

#[test]
fn long_output_keeps_its_ends_and_the_reasons_between() {
    let abridged = |count: usize| {
        let line = |number| if number == 8 { "FATAL".to_owned() } else { format!("{number}") };
        let text = (1..=count).map(line).collect::<Vec<_>>().join("\n");
        Rejection::by("server", text).abridged().said.replace('\n', " ")
    };
    assert_eq!(abridged(13), "1 2 3 4 5 6 7 FATAL 9 10 11 12 13");
    assert_eq!(abridged(17), "1 2 3 4 5 6 FATAL [4 lines left out] 12 13 14 15 16 17");
}
