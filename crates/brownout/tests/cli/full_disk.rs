//! Tests of a disk that fills in the middle of a write.

use crate::snapshot::assert_snapshot;
use crate::support::{RunOutput, TestEnv, has_program};

#[track_caller]
fn test_fill(env: &TestEnv, options: &[&str], arguments: &[&str]) -> RunOutput {
    let setup = "seq 2000 > new; echo old > f";
    let check =
        r#"seq 2000 | cmp -s - f || { [ "$(cat f)" = old ] && [ ! -s "$BROWNOUT_ACKS" ]; }"#;
    let steps = ["crash", "--max-states=60", "--setup", setup, "--check", check];
    env.run(&[&steps, options, &["--", "./fill"], arguments].concat())
}

#[test]
fn a_write_is_cut_at_a_block_boundary_and_the_next_one_fails() {
    if !has_program("cc") {
        return;
    }
    let (env, mut headlines) = (TestEnv::new(), String::new());
    env.compile("fill");
    for (call, name, kind) in [
        ("pwrite", "write", "enospc"),
        ("writev", "write", "edquot"),
        ("sendfile", "sendfile", "enospc"),
        ("copy", "copy", "edquot"),
    ] {
        let id = format!("crash/inject/failed-{name}/t");
        let ran = test_fill(&env, &["--inject", kind, "--evidence", call], &[call, "bug"]);
        let ran = ran.fails_with(&[&id]).says("has space for only 4096 bytes");
        headlines += &format!("{}\n", ran.problems().lines().next().unwrap());
    }
    assert_snapshot(&headlines);
    env.run(&["replay", "writev"]).fails_with(&["crash/inject/failed-write/t"]);
    test_fill(&env, &["--inject", "enospc"], &["writev"]).is("PASS");
}
