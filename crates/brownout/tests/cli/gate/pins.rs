//! Tests of pinned tools and of baselines.

use super::{TestRepo, one_gate};
use crate::support::BROWNOUT;

#[test]
fn a_tool_must_match_its_pin_and_the_gate_runs_the_executable_that_matched() {
    let repo = TestRepo::new(&[]);
    repo.sh("mkdir old new");
    repo.0.script("repo/old/checker", "echo checker 1.9; echo licence 2.0");
    repo.0.script("repo/new/checker", "echo checker 2.0.1");
    let gate = |pin: &str| {
        format!(
            "run = 'checker | grep -q 2.0.1' ; control = 'false' ; needs = ['sh', {{ tool = 'checker', {pin} }}]"
        )
    };
    let hash = repo.sh("sha256sum new/checker | cut -c -64 | tr a-f A-F");
    for pin in ["version = '2.0'".to_owned(), format!("sha256 = '{hash}'")] {
        repo.gate(&gate(&format!("search = ['none', 'old', 'new'], {pin}")))
            .is("PASS")
            .says("found by searching new")
            .says("found on PATH");
        repo.assert_could_not_run(&gate(&format!("search = ['old'], {pin}")));
    }
    repo.assert_could_not_run(&gate("search = ['none']"));
    repo.assert_could_not_run(&(gate("version = '2'") + " ; env = { PATH = 'old:/usr/bin:/bin' }"));
    let config = one_gate(&gate("search = ['new'], version = '3', env = 'CHECKER'"));
    repo.run(&config, &["--unpin", "checker"]).is("WARN").says("override: --unpin let g use");
    repo.write(
        "brownout.toml",
        &one_gate(&gate("search = ['old'], version = '2', env = 'CHECKER'")),
    );
    let with = |path: &str| {
        repo.0.run_command(
            repo.0
                .command(BROWNOUT)
                .args(["gate", "--config", "repo/brownout.toml"])
                .env("CHECKER", path),
        )
    };
    with("new/checker")
        .is("PASS")
        .says("override: an environment variable made g use")
        .says("from $CHECKER");
    with("gone/checker").is("COULD-NOT-RUN").says("which $CHECKER names");
    repo.1.snapshot();
}

#[test]
fn a_baseline_may_shrink_and_not_grow_and_is_bound_to_its_checker() {
    let repo = TestRepo::new(&[("a.c", "TAB\nTAB\nLONG\n")]);
    repo.0.script("repo/style", "test ! -e crash || exit 1; ! grep -Hn '[A-Z]' a.c");
    let keys = "run = './style' ; control = { file = 'a.c', append = 'NEW' } ; \
        baseline = { file = 'style.toml', checker = './style', pattern = '^(\\S+):\\d+:(.*)$', sample = 'a.c:1:TAB' }";
    repo.assert_could_not_run(keys);
    repo.run(&one_gate("run = 'true'"), &["g", "--record-baseline"]).is("COULD-NOT-RUN");
    repo.run(&one_gate(keys), &["--record-baseline"]).is("PASS");
    repo.sh(r"sed -i '1s/^/\xef\xbb\xbf/; s/$/\r/' style.toml");
    repo.write("a.c", "\n\nLONG\nTAB\nTAB\n");
    repo.gate(keys).is("PASS");
    repo.write("a.c", "TAB\n");
    repo.gate(keys).is("WARN");
    let noisy = keys.replace("run = './style'", "run = './style || { echo crashed; exit 1; }'");
    repo.assert_could_not_run(&noisy);
    repo.assert_could_not_run(&keys.replace("run = '", "run = 'false; "));
    repo.write("a.c", "clean\n");
    repo.gate(keys).is("PASS");
    repo.write("a.c", "LONG\nLONG\n");
    repo.gate(keys).is("FAIL");
    repo.write("crash", "");
    repo.assert_could_not_run(keys);
    repo.0.script("repo/style", "true");
    repo.assert_could_not_run(keys);
    repo.1.snapshot();
}
