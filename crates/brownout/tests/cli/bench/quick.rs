//! Tests of the quick form: `--baseline` and `--candidate`.

use crate::support::{RunOutput, TestEnv};

#[track_caller]
fn quick(env: &TestEnv, baseline: &str, candidate: &str, options: &[&str]) -> RunOutput {
    env.run(&[&["bench", "--baseline", baseline, "--candidate", candidate], options].concat())
}

#[test]
fn twenty_pairs_alternate_after_a_warm_up() {
    let env = TestEnv::new();
    let ran = quick(
        &env,
        "printf a >> log",
        "printf b >> log",
        &["--csv", "raw.csv", "--prepare", "printf . >> log"],
    );
    assert!(
        ran.count("pairs_count") >= 20 && env.read("log").starts_with(&".a.b.b.a".repeat(11)),
        "{}",
        ran.text
    );
    let counted =
        env.read("raw.csv").lines().filter(|line| line.contains(",true,external_wall_ns,")).count();
    assert_eq!(counted as u64, 2 * ran.count("pairs_count"));
}

#[test]
fn a_slowdown_fails_and_reports_the_extra_work() {
    let env = TestEnv::new();
    let more = "printf 12345 > t; sync t .; sync -f .; mv t f; read x < f; dd if=f of=g oflag=dsync status=none; rm f g; sleep 0.3";
    let ran = quick(&env, "true", more, &["--pairs", "11", "--warmup", "0"])
        .is("FAIL")
        .says("material regression");
    let work = ran.note("performance/quick/external_wall_ns/regression", "more work");
    for grown in [
        "read_bytes went from 0 B to 10 B",
        "written_bytes went from 0 B to 10 B",
        "file_syncs_count went from 0 to 2",
        "directory_syncs_count went from 0 to 1",
        "filesystem_syncs_count went from 0 to 1",
        "renames_count went from 0 to 1",
        "removes_count went from 0 to 2",
    ] {
        assert!(work.contains(grown), "{grown}\n{work}");
    }
}

#[test]
fn a_failing_command_is_never_a_sample() {
    let env = TestEnv::new();
    let ran = quick(
        &env,
        "true",
        "echo >> runs; [ $(wc -l < runs) -lt 6 ] || { echo broke; exit 3; }",
        &[],
    );
    assert_eq!(
        ran.is("COULD-NOT-RUN").says("exited with status 3").says("broke").count("pairs_count"),
        3
    );
    quick(&env, "sleep 60", "true", &["--timeout", "100ms"]).is("COULD-NOT-RUN").says("hung");
    quick(&env, "true", "true", &["--pairs", "5"]).is("COULD-NOT-RUN").says("at least 11");
}
