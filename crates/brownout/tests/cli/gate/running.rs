//! Tests of gate selection, parallel runs, time budgets, repeats and the pre-push hook.

use super::{TestRepo, one_gate};
use crate::support::has_program;

const THREE_GATES: &str = "gate = [
  { name = 'good', run = 'true', control = 'false' },
  { name = 'bad', run = 'false', control = 'false', lane = 'heavy' },
  { name = 'blind', run = 'true', control = 'true', lane = 'heavy' },
]";

#[test]
fn each_gate_has_its_own_status_and_overrides_are_reported() {
    let repo = TestRepo::new(&[]);
    let all = repo.run(THREE_GATES, &[]).fails_with(&["gate/bad"]);
    assert_eq!(
        (all.ids("pass"), all.ids("could-not-run")),
        (vec!["gate/good"], vec!["gate/blind"])
    );
    assert_eq!(repo.run(THREE_GATES, &["--lane", "quick"]).is("PASS").count("gates_count"), 1);
    repo.run(THREE_GATES, &["good", "bl*"]).is("COULD-NOT-RUN");
    repo.run(THREE_GATES, &["--exclude", "bad,blind"])
        .is("WARN")
        .says("override: --exclude skipped bad");
    repo.run(THREE_GATES, &["--list"]).is("PASS");
    repo.run(THREE_GATES, &["good", "god"]).is("COULD-NOT-RUN");
    repo.run(THREE_GATES, &["good", "--lane", "heavy"]).is("COULD-NOT-RUN");
    repo.run(THREE_GATES, &["--unpin", "cc"]).is("COULD-NOT-RUN");
    repo.1.snapshot();
}

#[test]
fn gates_run_in_parallel_unless_one_must_be_alone() {
    let config = "gate = [
      { name = 'a', run = 'touch a; until test -e b; do sleep 0.01; done; touch a.done', control = 'false', timeout = '1min' },
      { name = 'b', run = 'touch b; until test -e a; do sleep 0.01; done', control = 'false', timeout = '1min' },
      { name = 'c', run = 'test -e a.done && sleep 0.2 && test ! -e d', control = 'false', alone = true },
      { name = 'd', run = 'touch d', control = 'false' },
    ]";
    TestRepo::new(&[]).run(config, &["--jobs", "4"]).is("PASS");
}

#[test]
fn a_gate_past_the_budget_is_killed_or_not_started() {
    let repo = TestRepo::new(&[]);
    let config = "budget = '1h'\ngate = [
      { name = 'slow', run = 'sleep 600 & echo $! > pid; wait', control = 'false' },
      { name = 'late', run = 'touch late', control = 'false' },
    ]";
    let ran = repo.run(config, &["--jobs", "1", "--budget", "5s"]).is("COULD-NOT-RUN");
    ran.says("while the gate ran")
        .says("so it was not run")
        .says("override: --budget is 5s, instead of the configured 1h");
    repo.sh("test ! -e late; test ! -e /proc/$(cat pid)");
}

#[test]
fn an_orphan_that_exits_is_reaped_while_the_gate_runs() {
    let run =
        "sh -c \"true & echo \\$! > pid\"; while test -e /proc/$(cat pid); do sleep 0.01; done";
    TestRepo::new(&[])
        .gate(&format!("run = '{run}' ; control = 'false' ; timeout = '1min'"))
        .is("PASS");
}

#[test]
fn repeats_give_a_rate_and_stop_if_the_definition_changes() {
    let repo = TestRepo::new(&[(
        "check.sh",
        "echo >> runs; test $(wc -l < runs) -lt 2 || echo >> check.sh\n",
    )]);
    let flaky =
        one_gate("run = 'echo >> tally; test $(($(wc -l < tally) % 4)) != 0' ; control = 'false'");
    let ran = repo
        .run(&flaky, &["--repeat", "8"])
        .fails_with(&["gate/g"])
        .says("of 8 runs, 6 passed, 2 failed (25%");
    assert_eq!((ran.count("runs_count"), ran.count("runs_failed_count")), (8, 2));
    repo.run(&one_gate("run = 'true' ; control = 'false'"), &["--repeat", "3"])
        .is("PASS")
        .says("3 passed");
    for (run, changed) in [("sh check.sh", "check.sh"), ("echo >> brownout.toml", "brownout.toml")]
    {
        let config = one_gate(&format!("run = '{run}' ; control = 'false'"));
        repo.run(&config, &["--repeat", "8"])
            .is("COULD-NOT-RUN")
            .says(&format!("{changed}\" changed during the run"));
    }
    assert_eq!(repo.sh("wc -l < runs"), "2");
}

#[test]
fn the_hook_blocks_a_failing_push_and_never_overwrites_another_hook() {
    let repo = TestRepo::new(&[("state", "good")]);
    let config = one_gate(
        "run = 'grep good state' ; control = 'false' ; [[gate]] ; name = 'h' ; run = 'true' ; control = 'false'",
    );
    repo.run(&config, &["--install-hook"]).is("COULD-NOT-RUN").says("not in a git repository");
    if !has_program("git") {
        return;
    }
    repo.sh("git init -q; git add .; git commit -qm first; git init -q --bare ../remote");
    repo.run(&config, &["--install-hook"]).is("PASS").says("was installed");
    repo.sh("chmod -x .git/hooks/pre-push");
    repo.run(&config, &["--install-hook", "--budget", "1h"]).is("PASS").says("was updated");
    assert!(repo.sh("git push -q ../remote HEAD:refs/heads/one").contains("RESULT PASS"));
    assert!(
        !repo.shell("echo bad > state; git push -q ../remote HEAD:refs/heads/two").status.success()
    );
    assert!(
        repo.sh("BROWNOUT_SKIP=g git push -q ../remote HEAD:refs/heads/two").contains("skipped g")
    );
    repo.sh("echo mine > .git/hooks/pre-push");
    repo.run(&config, &["--install-hook"]).is("COULD-NOT-RUN").says("Add this line");
    assert_eq!(repo.sh("cat .git/hooks/pre-push"), "mine");
}
