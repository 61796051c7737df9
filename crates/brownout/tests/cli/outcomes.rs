//! Tests of recovery outcomes, refusals, file roles and generations.

use crate::snapshot::assert_snapshot;
use crate::support::{RunOutput, SAFE_SAVE, SETUP, TestEnv};

/// The notes that say why brownout itself rejected a state.
const REASONS: &[&str] = &["outcome", "roles said"];
const IN_PLACE: &str = "echo new > f; sync f";
const CLASSIFY: &str = r#"case $(cat f) in new) echo committed ;; old) echo rolled-back ;; *) echo refused Torn ;; esac > "$BROWNOUT_OUTCOME""#;

#[test]
fn outcomes_are_counted_and_a_refusal_passes_only_if_it_is_allowed() {
    let env = TestEnv::new();
    let options = ["--setup", SETUP, "--check", CLASSIFY];
    assert_snapshot(&env.crash(&options, IN_PLACE).is("FAIL").reasons(REASONS));
    let ran = env
        .crash(&[&options[..], &["--allow-refusals"]].concat(), IN_PLACE)
        .is("PASS")
        .says("refused Torn. Refusals are allowed");
    let counts = ["committed", "rolled_back", "refused"]
        .map(|outcome| ran.count(&format!("states_{outcome}_count")));
    assert_eq!(
        (counts[0], counts[1], counts.iter().sum()),
        (1, 1, ran.count("states_checked_count"))
    );
}

#[test]
fn an_allowed_refusal_after_an_acknowledgement_is_reported() {
    let options = ["--setup", SETUP, "--allow-refusals", "--check", CLASSIFY];
    let test = |workload: &str| TestEnv::new().crash(&options, workload);
    test("echo new > f; sync f; echo saved").is("PASS");
    let ran = test("echo new > f; echo saved").is("COULD-NOT-RUN");
    assert_eq!(ran.ids("could-not-run"), ["crash/refused-after-acknowledgement"]);
    assert!(ran.count("states_refused_after_acknowledgement_count") > 0);
    let typed = |allowed: &str| {
        TestEnv::new()
            .crash(&["--setup", SETUP, allowed, "--check", CLASSIFY], "echo new > f; echo saved")
    };
    let warned = typed("--allow-refusals=Busy,To*").is("WARN");
    assert_snapshot(&[ran.problems(), warned.problems()].join("\n"));
    typed("--allow-refusals=Busy").is("FAIL");
}

#[test]
fn a_check_that_refuses_everything_or_writes_no_known_outcome_cannot_run() {
    let test = |check: &str| {
        TestEnv::new()
            .crash(&["--setup", SETUP, "--allow-refusals", "--check", check], SAFE_SAVE)
            .is("COULD-NOT-RUN")
    };
    test("echo refused Always > \"$BROWNOUT_OUTCOME\"").snapshot();
    test("echo refused > \"$BROWNOUT_OUTCOME\"").snapshot();
}

#[test]
fn an_interrupted_recovery_must_end_as_the_uninterrupted_one_does() {
    let test = |recover: &str| {
        let options = ["--depth", "2", "--setup", SETUP, "--recover", recover, "--check", CLASSIFY];
        TestEnv::new().crash(&options, "echo new > t; sync t; mv t log; sync .")
    };
    test("[ ! -e log ] || mv log f").is("PASS");
    let ran = test("[ ! -e log ] || { mv log taken; sync .; mv taken f; }").is("FAIL");
    assert_snapshot(&ran.reasons(REASONS));
}

#[track_caller]
fn with_roles(roles: &[&str], recover: &str, workload: &str) -> (TestEnv, RunOutput) {
    let (env, setup) =
        (TestEnv::new(), "echo 7 > counter; echo k1 > key; echo 1 > a; echo 1 > b; cp a index");
    let options = [
        "--evidence",
        "evidence",
        "--setup",
        setup,
        "--recover",
        recover,
        "--check",
        "grep -q '^[12]$' a && test -s index",
    ];
    let ran = env.crash(&[&options, roles].concat(), workload);
    (env, ran)
}

#[test]
fn an_authority_must_not_be_reset_to_a_default() {
    let (roles, recover) =
        (["--role", "mutable-authority=counter"], "grep -qs '^[0-9]$' counter || echo 0 > counter");
    with_roles(&[], recover, "echo 8 > counter; sync counter").1.is("PASS");
    let (env, ran) = with_roles(&roles, recover, "echo 8 > counter; sync counter");
    let reasons = ran.is("FAIL").reasons(REASONS);
    assert_snapshot(&reasons);
    assert_eq!(env.run(&["replay", "evidence"]).is("FAIL").reasons(REASONS), reasons);
    with_roles(&roles, recover, "echo 8 > t; sync t; mv t counter")
        .1
        .is("PASS")
        .says("mutable-authority: counter");
}

#[test]
fn a_secret_must_not_be_regenerated_and_a_source_of_truth_must_not_be_missing() {
    let ran = with_roles(
        &["--role", "secret-authority=key"],
        "[ -s key ] || date +%N > key",
        "rm key; echo k2 > t; sync t; mv t key",
    )
    .1;
    let secret = ran.is("FAIL").says("including the secret-authority files");
    let workload = "rm b; echo 2 > t; sync t; mv t b";
    let source = with_roles(&["--role", "Source-of-Truth=b"], "true", workload).1.is("FAIL");
    assert_snapshot(&[secret.reasons(REASONS), source.reasons(REASONS)].join("\n"));
}

#[test]
fn a_generation_is_all_old_or_all_new() {
    let workload = "for n in a b; do echo 2 > $n.new; sync $n.new; done; sync .; touch go; sync .; mv a.new a; mv b.new b; sync .; rm go";
    let mixed = with_roles(&["--generation", "a,b"], "true", workload).1.is("FAIL");
    assert_snapshot(&mixed.reasons(REASONS));
    let roll_forward = "[ ! -e go ] || for n in a b; do [ ! -e $n.new ] || mv $n.new $n; done";
    with_roles(&["--generation", "{a,b}"], roll_forward, workload).1.is("PASS");
}

#[test]
fn a_derived_cache_must_be_removable() {
    let (roles, workload) = (["--role", "derived-cache=index"], "echo 2 > t; sync t; mv t a");
    let rebuilt = with_roles(&roles, "cp a index", workload).1.is("PASS");
    assert!(rebuilt.ids("pass").contains(&"crash/roles/caches"));
    let (env, ran) = with_roles(&roles, "true", workload);
    ran.fails_with(&["crash/roles/cache-needed"]).snapshot();
    env.run(&["replay", "evidence"]).fails_with(&["crash/roles/cache-needed"]);
    env.run(&["replay", "evidence", "--recover", "cp a index"]).is("PASS");
}

#[test]
fn the_built_in_rule_ignores_a_diagnostic_and_a_role_glob_must_match() {
    let (env, workload) = (TestEnv::new(), format!("seq 500 > trace.log; {SAFE_SAVE}"));
    let setup = format!("{SETUP}; echo start > trace.log");
    env.crash(&["--setup", &setup], &workload).is("FAIL");
    env.crash(&["--setup", &setup, "--role", "diagnostic=*.log"], &workload).is("PASS");
    env.crash(&["--setup", SETUP, "--role", "source-of-truth=g"], SAFE_SAVE)
        .is("COULD-NOT-RUN")
        .snapshot();
    env.crash(
        &["--setup", SETUP, "--role", "diagnostic=*", "--role", "source-of-truth=f"],
        SAFE_SAVE,
    )
    .is("COULD-NOT-RUN")
    .snapshot();
}

#[test]
fn a_generation_left_half_done_by_a_fault_fails_even_if_its_bytes_vary() {
    let options = [
        "--setup",
        "echo 1 > a; echo 1 > b",
        "--check",
        "grep -q '^[0-9]*$' a",
        "--generation",
        "a,b",
        "--inject",
        "eio",
    ];
    let recover = [
        "--recover",
        "set -e; ls | grep -qx go || exit 0; for n in $(ls | grep new); do mv $n ${n%.new}; done",
    ];
    let test = |on_error: &str| {
        let workload = format!(
            "set -e; for n in a b; do date +%N > $n.new; sync $n.new; done; sync .; touch go; sync .; mv a.new a; mv b.new b || {on_error}; sync .; rm go"
        );
        let scope = ["--only-path", "b", "--max-states", "100"];
        TestEnv::new().crash(&[&options[..], &recover, &scope].concat(), &workload)
    };
    let in_workload = |ran: RunOutput| {
        ran.ids("fail")
            .iter()
            .filter(|id| id.starts_with("crash/inject/"))
            .map(ToString::to_string)
            .collect::<Vec<_>>()
    };
    assert_eq!(in_workload(test("exit")), [""; 0]);
    assert!(
        in_workload(test("{ rm go; exit 1; }"))
            .contains(&"crash/inject/failed-rename/b".to_owned())
    );
}
