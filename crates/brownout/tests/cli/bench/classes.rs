//! Tests of each class of benchmark result. The class "documentation failure" is tested in
//! `claims`.

use std::fs;

use super::{BenchProject, CANDIDATE, GATE, TWO_PAIRS, one_case};

#[test]
fn a_selected_or_uncommitted_run_is_a_valid_diagnostic() {
    let Some(project) = BenchProject::new() else { return };
    let ran = project.commit_family(&[]).bench("--case save/1MB").is("PASS");
    assert_eq!(
        (ran.ids("skipped"), ran.note("admission", "class"), ran.count("pairs_count")),
        (vec!["admission"], "valid diagnostic", 6)
    );
    project.write_family(&one_case(&TWO_PAIRS));
    project.bench("--all").is("WARN");
    project.commit_family(&one_case(&TWO_PAIRS)).sh("echo : >> harness");
    project.bench("--all").is("WARN");
    project.1.snapshot();
}

#[test]
fn only_a_missed_performance_gate_can_be_waived() {
    let Some(project) = BenchProject::new() else { return };
    let id = "performance/save/1MB/op_ns/regression";
    let ran = project
        .run_all(&one_case(&[("\"500\"", "\"1200\"")]))
        .fails_with(&[id, "admission"])
        .says("performance: FAIL")
        .says("verification: PASS");
    assert_eq!(ran.note(id, "class"), "valid no-go");
    let waive = |id: &str| {
        fs::write(
            project.path("waivers.toml"),
            format!("version = 1\n[[expect]]\nid = '{id}'\nreason = 'It now checksums'"),
        )
        .unwrap()
    };
    waive(id);
    project
        .bench("--all --expect waivers.toml")
        .is("PASS")
        .says("performance: WAIVED")
        .says("It now checksums");
    waive("verification/*");
    project
        .commit_family(&one_case(&[("test -s", "test -d")]))
        .bench("--all --expect waivers.toml")
        .fails_with(&["admission"])
        .says("only a missed performance target");
    project.1.snapshot();
}

#[test]
fn a_missed_limit_on_reported_bytes_cannot_be_waived() {
    let Some(project) = BenchProject::new() else { return };
    let edits = [
        ("\"spare_ns\"", "'spool_bytes'"),
        (super::GATE, "metric = 'spool_bytes'\nat-most = '1KiB'"),
        (super::CANDIDATE, "./harness; echo spool_bytes 2000 >> $BROWNOUT_METRICS\""),
    ];
    let waivers = "version = 1\n[[expect]]\nid = '*/at-most'\nreason = 'It is only space'";
    fs::write(project.path("waivers.toml"), waivers).unwrap();
    let baseline = ("\"./harness\"", "'./harness; echo spool_bytes 9 >> $BROWNOUT_METRICS'");
    let ran = project
        .commit_family(&one_case(&[&edits[..], &[baseline]].concat()))
        .bench("--all --expect waivers.toml");
    assert_eq!(
        ran.fails_with(&["admission"]).ids("expected"),
        ["resource/save/1MB/spool_bytes/at-most"]
    );
    project.1.snapshot();
}

#[test]
fn a_result_inside_the_tolerance_is_tolerated() {
    let Some(project) = BenchProject::new() else { return };
    let ran = project.run_all(&one_case(&[("\"500\"", "\"1100\"")])).is("WARN");
    assert_eq!(ran.note("performance/save/1MB/op_ns/regression", "class"), "tolerated");
    project.1.snapshot();
}

#[test]
fn a_failed_verifier_resource_gate_or_clean_up_is_a_valid_failure_and_keeps_the_samples() {
    let Some(project) = BenchProject::new() else { return };
    for (edit, id) in [
        ((CANDIDATE, "./harness; : > $BROWNOUT_DIR/out\""), "verification/save/1MB/result"),
        (("verify = ", "cleanup = 'false'\nverify = "), "cleanup/save/1MB/clean"),
        ((CANDIDATE, "./harness; sleep 60 &\""), "cleanup/save/1MB/clean"),
        (
            ("at-most = 600", "at-most = 600\n[[gate]]\nmetric = 'disk_final_bytes'\nat-most = 1"),
            "resource/save/1MB/disk_final_bytes/at-most",
        ),
    ] {
        let ran = project
            .run_all(&one_case(&[TWO_PAIRS[0], TWO_PAIRS[1], edit]))
            .fails_with(&[id, "admission"]);
        assert_eq!((ran.note(id, "class"), ran.count("pairs_count")), ("valid failure", 2));
    }
    project
        .run_all(&one_case(&[TWO_PAIRS[0], TWO_PAIRS[1], ("test -s", "echo")]))
        .is("COULD-NOT-RUN")
        .says("the verifier passes even when");
}

#[test]
fn a_sample_that_breaks_the_contract_is_invalid_evidence() {
    let Some(project) = BenchProject::new() else { return };
    let id = "samples/save/1MB/authentic";
    let phases =
        ("[sampling]", "phases = { op_ns = ['save_count_ns'] }\nallowance = '10ns'\n[sampling]");
    for command in [
        "SAVES=0 ./harness",
        "FALLBACK=1 ./harness",
        "TRIPS=3 ./harness",
        "OP=99000000000000 ./harness",
        "FALLBACK='null no such counter' ./harness",
        "OP=1.5 ./harness",
        "./harness; ./harness",
        "./harness; echo other_count 1 >> $BROWNOUT_METRICS",
    ] {
        let ran = project
            .run_all(&one_case(&[
                (CANDIDATE, &format!("{command}\"")),
                ("pairs = 6", "pairs = 6\nreruns = 0"),
            ]))
            .fails_with(&[id, "admission"]);
        assert_eq!(
            (ran.note(id, "class"), ran.count("invalid_pairs_count")),
            ("invalid evidence", 1)
        );
    }
    let part = ("\"spare_ns\"", "\"save_count_ns\"");
    project.script(
        "harness",
        &format!("{}\necho save_count_ns 990 >> $BROWNOUT_METRICS", super::HARNESS),
    );
    let ran = project.run_all(&one_case(&[phases, part])).is("FAIL");
    assert_eq!(ran.count("invalid_pairs_count"), 3);
    project.script("harness", super::HARNESS);
    let id = "performance/save/1MB/spare_ns/regression";
    let ran = project
        .run_all(&one_case(&[("metric = \"op_ns\"", "metric = \"spare_ns\"")]))
        .fails_with(&[id, "admission"]);
    assert_eq!(ran.note(id, "class"), "invalid evidence");
    let ran = project
        .run_all(&one_case(&[
            TWO_PAIRS[0],
            TWO_PAIRS[1],
            (CANDIDATE, "./harness; echo >> harness\""),
        ]))
        .fails_with(&["custody/unchanged", "admission"]);
    assert_eq!(ran.note("custody/unchanged", "class"), "invalid evidence");
    project.1.snapshot();
}

#[test]
fn an_invalid_pair_is_kept_and_both_of_its_arms_are_rerun() {
    let Some(project) = BenchProject::new() else { return };
    let once = |what: &str| {
        project.sh("rm -f once");
        project.run_all(&one_case(&[(
            CANDIDATE,
            &format!("[ -e once ] || {{ : > once; {what}; }}; ./harness\""),
        )]))
    };
    let ran = once("echo invalid the disk was busy > $BROWNOUT_METRICS")
        .is("PASS")
        .says("the disk was busy");
    assert_eq!(
        [
            ran.count("pairs_count"),
            ran.count("invalid_pairs_count"),
            project.rows("measure").len() as u64
        ],
        [6, 1, 14]
    );
    // A forbidden call fails the run even though the rerun is valid.
    assert_eq!(once("export FALLBACK=1").is("FAIL").count("pairs_count"), 6);
}

#[test]
fn a_timeout_or_an_abnormal_exit_is_a_hard_failure() {
    let Some(project) = BenchProject::new() else { return };
    let id = "samples/save/1MB/ran";
    let hangs = [("\"./harness\"", "'sleep 600'"), ("\"60s\"", "'100ms'")];
    for edits in [&hangs[..], &[(CANDIDATE, "./harness; kill -SEGV $$\"")]] {
        let ran = project.run_all(&one_case(edits)).fails_with(&[id, "admission"]);
        assert_eq!((ran.note(id, "class"), ran.count("pairs_count")), ("hard failure", 0));
    }
    project.run_all(&one_case(&[(CANDIDATE, "./absent\"")])).is("COULD-NOT-RUN");
    project.1.snapshot();
}

#[test]
fn a_source_change_after_the_run_makes_the_evidence_stale() {
    let Some(project) = BenchProject::new() else { return };
    project.run_all(&one_case(&TWO_PAIRS)).is("PASS");
    project.run(&["verify", "evidence"]).is("PASS").says("are unchanged");
    project.sh("mkdir clone; cp -a family.toml harness evidence clone; echo >> harness");
    project.run(&["verify", "evidence"]).is("WARN").says("stale: harness has changed");
    project.run(&["verify", "clone/evidence"]).is("PASS");
    project
        .run(&["verify", "evidence", "--sources", "tmp"])
        .is("WARN")
        .says("family.toml is missing");
    project.sh("sed -i s/500/400/ evidence/samples.jsonl");
    project.run(&["verify", "evidence"]).is("FAIL").says("samples.jsonl has changed");
}

#[test]
fn a_server_started_by_prepare_may_print_freely_and_lives_until_the_clean_up() {
    let Some(project) = BenchProject::new() else { return };
    let steps = r#"prepare = 'cd $BROWNOUT_DIR; { until [ -e out ]; do sleep 0.01; done; seq 100000; touch said; exec sleep 60; } & echo $! > pid'
cleanup = 'kill $(cat $BROWNOUT_DIR/pid)'
verify = "#;
    let waits = (CANDIDATE, "./harness; until [ -e $BROWNOUT_DIR/said ]; do sleep 0.01; done\"");
    project
        .run_all(&one_case(&[
            ("verify = ", steps),
            waits,
            ("pairs = 6", "pairs = 1"),
            (GATE, "metric = 'op_ns'\nat-most = 600"),
        ]))
        .is("PASS");
}
