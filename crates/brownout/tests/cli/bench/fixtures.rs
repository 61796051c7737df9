//! Tests of the fixture cache, and of warm and cold page caches.

use std::process::Stdio;

use super::{BenchProject, CANDIDATE, TWO_PAIRS, one_case};
use crate::support::{BROWNOUT, eventually, is_available};

const FIXTURE: (&str, &str) =
    ("[[scenario]]", "[fixtures.base]\ncommand = './make'\n[[scenario]]\nfixture = 'base'");

const MAKE: &str =
    "echo $BROWNOUT_SIZE >> built; head -c $BROWNOUT_SIZE /dev/urandom > $BROWNOUT_DIR/data";
const CACHE_DIR: &str = "cache/brownout/fixtures";

fn project() -> Option<BenchProject> {
    let project = BenchProject::new()?;
    project.script("make", MAKE);
    // The candidate fails if it sees a change that an earlier sample made to the fixture.
    project.commit_family(&[FIXTURE, TWO_PAIRS[0], TWO_PAIRS[1], (CANDIDATE, "cd $BROWNOUT_DIR; [ $(wc -c < data) = $BROWNOUT_SIZE ] && echo >> data && $OLDPWD/harness\"")]);
    Some(project)
}

#[test]
fn a_fixture_is_built_lazily_shared_and_rebuilt_when_it_or_its_command_changes() {
    let Some(project) = project() else { return };
    let builds = || project.read("built").lines().count();
    project.bench("--case save/1MB").is("PASS").says("built for this run");
    assert_eq!(project.read("built"), "1000000\n");
    project.sh("sed -i 's/\\bbase\\b/other/; s/^id = \"save\"/id = \"copy\"/' family.toml");
    let again = || project.bench("--case copy/1MB").is("PASS");
    again().says("found in the cache");
    for damage in ["printf x >> data/data", "echo > entry.json", "touch sidecar"] {
        project.sh(&format!("cd {CACHE_DIR}/*/; {damage}"));
        again().says("rebuilt, because its cache entry was damaged");
    }
    assert_eq!(builds(), 4);
    project.sh("echo >> make");
    again().says("built for this run");
    project.script("make", "ln -s $PWD/built $BROWNOUT_DIR/link");
    project.bench("--case copy/1MB").is("COULD-NOT-RUN").says("points outside its fixture");
}

#[test]
fn concurrent_runs_build_a_fixture_once_and_never_use_a_partial_build() {
    let Some(project) = project() else { return };
    project.script("make", &format!("{MAKE}; until [ -e go ]; do sleep 0.01; done"));
    let start = || {
        project
            .command(BROWNOUT)
            .args(["bench", "family.toml", "--case", "save/1MB"])
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    };
    let builds =
        || std::fs::read_to_string(project.path("built")).unwrap_or_default().lines().count();
    let mut killed = start();
    eventually("the first build", || builds() == 1);
    killed.kill().and_then(|()| killed.wait()).unwrap();
    let runs = [start(), start()];
    eventually("the second build", || builds() == 2);
    project.sh("touch go");
    assert!(runs.map(|mut run| run.wait().unwrap().success()) == [true; 2] && builds() == 2);
}

#[test]
fn pruning_needs_apply_and_removes_only_fixtures() {
    let Some(project) = project() else { return };
    project.bench("--all").is("PASS");
    project.sh(&format!("mkdir {CACHE_DIR}/mine"));
    project
        .run(&["bench", "--prune", "--keep-last", "1"])
        .is("PASS")
        .says("would remove 1 fixture");
    project
        .run(&["bench", "--prune", "--keep-last", "1", "--apply"])
        .is("PASS")
        .says("removed 1 fixture");
    project.bench("--case save/2MiB").says("found in the cache");
    project.bench("--case save/1MB").says("built for this run");
    assert!(project.path(CACHE_DIR).join("mine").exists());
    project
        .run(&["bench", "--prune", "--apply", "--cache-dir", "."])
        .is("COULD-NOT-RUN")
        .says("is not a brownout fixture cache");
}

#[test]
fn a_cold_sample_has_no_cached_pages_and_tmpfs_is_refused() {
    let Some(project) = project() else { return };
    if !is_available(super::storage::is_on_disk(&project), "a temporary directory on a disk")
        || !crate::support::has_program("fincore")
    {
        return;
    }
    let cached = (CANDIDATE, "OP=$(fincore -n -o PAGES $BROWNOUT_DIR/data) ./harness\"");
    let edits = one_case(&[FIXTURE, TWO_PAIRS[0], TWO_PAIRS[1], cached]);
    project.run_all(&edits).is("PASS").says("median of 245 ns");
    project
        .run_all(&[&edits[..], &[("\"warm\"", "\"cold\"")]].concat())
        .is("PASS")
        .says("proved cold")
        .says("median of 0 ns");
    project
        .bench("--all --scratch /dev/shm")
        .is("COULD-NOT-RUN")
        .says("not cold: 245 of 245 pages stay in memory");
}
