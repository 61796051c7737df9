//! Tests of `brownout gate`: statuses, controls, and what makes a gate could-not-run.

mod builtins;
mod pins;
mod running;

use std::fs;

use crate::support::{BROWNOUT, RunOutput, TestEnv, has_program};
use crate::transcript::Transcript;

/// A test tree in the directory `repo`, on which gates or the lint are run.
pub(crate) struct TestRepo(pub(crate) TestEnv, Transcript);

impl TestRepo {
    pub(crate) fn new(files: &[(&str, &str)]) -> Self {
        let repo = Self(TestEnv::new(), Transcript::default());
        fs::create_dir(repo.0.path("repo")).unwrap();
        for (name, text) in files {
            repo.write(name, text);
        }
        repo
    }

    pub(crate) fn write(&self, name: &str, text: &str) {
        let path = self.0.path("repo").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn shell(&self, script: &str) -> std::process::Output {
        let mut command = self.0.command("sh");
        command.args(["-ec", script]).current_dir(self.0.path("repo"));
        command.env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_SYSTEM", "/dev/null");
        for role in ["AUTHOR", "COMMITTER"] {
            command
                .env(format!("GIT_{role}_NAME"), "test")
                .env(format!("GIT_{role}_EMAIL"), "test@example.invalid");
        }
        command.output().unwrap()
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let output = self.shell(script);
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    #[track_caller]
    fn run(&self, config: &str, options: &[&str]) -> RunOutput {
        self.write("brownout.toml", config);
        let run = self.0.run(&[&["gate", "--config", "repo/brownout.toml"], options].concat());
        let keys = config.rsplit("name = 'g'\n").next().unwrap();
        self.1.record(&format!("{} {}", keys.trim(), options.join(" ")), run, &[""])
    }

    /// Runs a single gate, named `g`, with the given TOML `keys`.
    #[track_caller]
    fn gate(&self, keys: &str) -> RunOutput {
        self.run(&one_gate(keys), &[])
    }

    #[track_caller]
    fn assert_could_not_run(&self, keys: &str) {
        let ran = self.gate(keys).is("COULD-NOT-RUN");
        assert_eq!(ran.ids("could-not-run"), ["gate/g"], "{}", ran.text);
    }
}

/// A configuration with one gate, named `g`. In `keys`, ` ; ` stands for a newline.
fn one_gate(keys: &str) -> String {
    format!("[[gate]]\nname = 'g'\n{}\n", keys.replace(" ; ", "\n"))
}

const CLEAN: &str = "run = '! grep -r BAD src'";

#[test]
fn a_gate_passes_only_with_a_control_that_fails() {
    let repo = TestRepo::new(&[]);
    repo.gate("run = 'true' ; control = 'false'").is("PASS");
    repo.gate("run = 'echo broken; exit 3' ; control = 'false'")
        .fails_with(&["gate/g"])
        .says("broken");
    repo.gate("run = 'kill -SEGV $$' ; control = 'false'").fails_with(&["gate/g"]);
    repo.assert_could_not_run("run = 'true' ; control = 'true'");
    repo.gate("run = 'false' ; control = 'true'")
        .fails_with(&["gate/g"])
        .says("the control passed, so");
    repo.assert_could_not_run(
        "run = 'true' ; control = { run = 'echo typo; false', says = 'planted' }",
    );
    repo.assert_could_not_run("run = 'true' ; control = 'kill -SEGV $$'");
    repo.gate("run = 'true'").is("WARN").says("unqualified: g");
    repo.run(&one_gate("run = 'true'"), &["--deny-warnings"]).is("FAIL");
    repo.gate("run = 'false'").fails_with(&["gate/g"]);
    repo.1.snapshot();
}

#[test]
fn the_gate_and_its_control_can_each_be_could_not_run() {
    let repo = TestRepo::new(&[("plain", "true")]);
    for command in ["exit 2", "./plain", "no-such-tool", "kill -KILL $$"] {
        repo.assert_could_not_run(&format!("run = '{command}' ; control = 'false'"));
        repo.assert_could_not_run(&format!("run = 'true' ; control = '{command}'"));
    }
    repo.assert_could_not_run("run = 'sleep 600' ; control = 'false' ; timeout = '100ms'");
    repo.assert_could_not_run("run = 'true' ; control = 'sleep 600' ; timeout = '5s'");
    repo.assert_could_not_run("run = 'yes | head -c 65M' ; control = 'false' ; must-say = [{ pattern = 'y', sample = 'y' }]");
    repo.1.snapshot();
}

#[test]
fn a_change_is_planted_in_a_copy_and_never_in_the_tree() {
    let repo = TestRepo::new(&[("src/a", "good\n")]);
    for control in [
        "file = 'src/a', append = 'BAD'",
        "file = 'src/a', replace = 'good', with = 'BAD'",
        "file = 'src/new/b', write = 'BAD', says = 'new/b'",
        "plant = 'echo BAD >> src/a'",
        "file = 'src/a', append = 'WORSE', run = '! grep WORSE src/a'",
    ] {
        repo.gate(&format!("{CLEAN} ; control = {{ {control} }}")).is("PASS");
    }
    assert_eq!(repo.sh("find src -type f; cat src/a"), "src/a\ngood");
    for control in [
        "file = 'src/a', append = 'harmless'",
        "file = 'src/a', replace = 'gone', with = 'BAD'",
        "file = 'src/a', replace = 'good', with = 'good'",
        "file = 'src/moved', append = 'BAD'",
        "plant = 'sed -i s/gone/BAD/ src/a'",
        "plant = 'echo BAD >> src/a; false'",
    ] {
        repo.assert_could_not_run(&format!("{CLEAN} ; control = {{ {control} }}"));
    }
    repo.assert_could_not_run("run = 'echo a; ! grep -r BAD src' ; control = { file = 'src/a', append = 'BAD', says = 'a' }");
    repo.1.snapshot();
}

#[test]
fn a_gate_fails_if_the_tree_already_has_the_controls_fault() {
    let control = "control = { file = 'src/a', replace = 'good', with = 'BAD' }";
    let repo = TestRepo::new(&[("src/a", "BAD\n")]);
    repo.gate(&format!("{CLEAN} ; {control}")).is("FAIL").says("planted no fault");
}

#[test]
fn planting_never_follows_a_symlink_out_of_the_copy() {
    let repo = TestRepo::new(&[("src/a", "good\n"), ("../outside/f", "mine")]);
    repo.sh("ln -s \"$PWD/../outside\" out; ln -s \"$PWD/../outside/new\" dangling; ln -s \"$PWD/src/a\" own");
    for file in ["out/f", "out/deep/new", "dangling"] {
        repo.assert_could_not_run(&format!(
            "{CLEAN} ; control = {{ file = '{file}', write = 'BAD' }}"
        ));
    }
    repo.gate(&format!("{CLEAN} ; control = {{ plant = 'echo BAD > own' }}")).is("PASS");
    assert_eq!(repo.sh("cat src/a ../outside/*"), "good\nmine");
    repo.1.snapshot();
}

#[test]
fn a_copy_has_its_own_git_and_a_gate_that_fails_in_any_copy_is_not_qualified() {
    if !has_program("git") {
        return;
    }
    let repo = TestRepo::new(&[("src/a", "good\n"), (".gitignore", "built\n"), ("built", "")]);
    let head = repo.sh("git init -q; git add .; git commit -qm first; git rev-parse HEAD");
    repo.gate("run = '! git log | grep BAD' ; control = { plant = 'git -c user.name=t -c user.email=t@example.invalid commit -qm BAD --allow-empty' }").is("PASS");
    repo.gate("run = '! git grep BAD' ; control = { file = 'src/a', append = 'BAD' }").is("PASS");
    repo.gate("run = '! git grep BAD -- src' ; control = { file = 'src/new', write = 'BAD' }")
        .is("PASS");
    assert_eq!(repo.sh("git rev-parse HEAD; git ls-files src/new"), head);
    repo.assert_could_not_run("run = 'test -e built' ; control = { file = 'src/a', append = 'x' }");
    repo.1.snapshot();
}

#[test]
fn the_files_are_passed_as_arguments_and_each_glob_must_match() {
    let repo = TestRepo::new(&[("-n.sh", ""), ("a b.sh", ""), ("vendor/c.sh", "BAD")]);
    let gate = |files: &str| {
        format!(
            "run = '! grep BAD \"$@\"' ; files = {files} ; control = {{ file = 'new.sh', write = 'BAD' }}"
        )
    };
    repo.gate(&gate("['**/*.sh', '!vendor']")).is("PASS");
    repo.gate(&gate("'**/*.sh'")).is("FAIL");
    repo.assert_could_not_run(&gate("['*.sh', 'moved/*.sh']"));
    repo.assert_could_not_run(&gate("[]"));
    repo.1.snapshot();
}

#[test]
fn counts_and_patterns_apply_to_the_whole_output() {
    let repo = TestRepo::new(&[]);
    let count = |output: &str, bound: &str| {
        format!(
            "run = 'echo {output}' ; control = 'false' ; count = {{ pattern = '(\\d+) passed', sample = '1 passed', {bound} }}"
        )
    };
    repo.gate(&count("4 passed, 7 passed", "exactly = 11")).is("PASS");
    repo.gate(&count("12 passed", "exactly = 11")).is("FAIL");
    repo.gate(&count("10 passed", "at-least = 11")).is("FAIL");
    repo.assert_could_not_run(&count("0 passed", "at-least = 11"));
    let must_not_say =
        "must-not-say = [{ pattern = '^\\S+:\\d+: warning:', sample = 'a.c:1: warning: x' }]";
    let buried = "seq 9999; printf \"\\033[1ma.c:7: \\033[35mwarning: unused\\r\\n\"; seq 9999";
    repo.gate(&format!("run = '{buried}' ; control = 'false' ; {must_not_say}")).is("FAIL");
    repo.gate(&format!("run = 'echo warning: banner' ; control = '{buried}' ; {must_not_say}"))
        .is("PASS");
    let must_say = "must-say = [{ pattern = '^ok$', sample = 'ok' }]";
    repo.gate(&format!("run = 'echo not ok' ; control = 'false' ; {must_say}")).is("FAIL");
    repo.assert_could_not_run(&format!("run = 'echo ok' ; control = 'true' ; {must_say}"));
    repo.1.snapshot();
}

#[test]
fn a_configuration_may_have_a_bom_and_crlf_and_a_mistake_is_reported_before_anything_runs() {
    let repo = TestRepo::new(&[]);
    let clean = "version = 1\n\n[[gate]]\nname = 'g'\nlane = 'Quick'\nrun = '''\ntest a = \\\n a\n'''\ncontrol = 'false'\n";
    repo.run(&format!("\u{feff}{}", clean.replace('\n', "\r\n")), &["G"]).is("PASS");
    for keys in [
        "run = 'true' ; contrl = 'false'",
        "run = 'true' ; control = { fle = 'a' }",
        "Run = 'true'",
        "run = ' '",
        "run = 'true' ; control = ''",
        "run = 'true' ; control = { file = '../a', write = 'x' }",
        "run = 'true' ; lane = 'slow'",
        "run = 'true' ; must-not-say = [{ pattern = 'warning', sample = 'WARNING' }]",
        "run = 'true' ; must-say = [{ pattern = 'x*', sample = 'x' }]",
        "run = 'true' ; must-say = [{ pattern = 'x' }]",
        "run = 'true' ; count = { pattern = '(ok)', sample = 'ok' }",
        "run = 'true' ; [[gate]] ; name = 'G' ; run = 'true'",
        "control = 'false' ; citations = { docs = '*.md' }",
    ] {
        let config = format!("[[gate]]\nname = 'first'\nrun = 'touch ran'\n{}", one_gate(keys));
        repo.run(&config, &[]).is("COULD-NOT-RUN");
    }
    repo.run("version = 2\n[[gate]]\nname = 'first'\nrun = 'touch ran'", &[]).is("COULD-NOT-RUN");
    repo.run("", &[]).is("COULD-NOT-RUN");
    repo.0.run(&["gate"]).is("COULD-NOT-RUN").says("brownout.toml");
    repo.sh("test ! -e ran");
    repo.1.snapshot();
}

#[test]
fn a_gate_that_checks_only_its_first_or_last_file_is_caught_by_reordering() {
    let repo = TestRepo::new(&[("src/a", "one\n"), ("src/b", "two\n")]);
    let keys = |run: &str, file: &str| {
        format!("files = 'src/*' ; run = '{run}' ; control = {{ file = '{file}', append = 'BAD' }}")
    };
    for file in ["src/a", "src/b"] {
        repo.assert_could_not_run(&keys("! grep BAD $1", file));
        repo.assert_could_not_run(&keys("set +e; for f; do ! grep BAD $f; done", file));
        repo.gate(&keys(r#"! grep BAD "$@""#, file)).is("PASS");
    }
    repo.assert_could_not_run(&keys("! grep BAD $1", "./src/a"));
    repo.gate(&keys("for f; do ! grep BAD $f; done", "src/b")).is("PASS");
    // A real fault that the gate overlooks must not be mistaken for the planted one.
    repo.write("src/b", "BAD\n");
    repo.assert_could_not_run(&keys("! grep BAD $1", "src/a"));
    repo.1.snapshot();
}

#[test]
fn a_failure_before_the_last_command_fails_a_gate_and_does_not_qualify_a_control() {
    let repo = TestRepo::new(&[("a", "ok\n"), ("b", "bad\n")]);
    let control = "control = { file = 'a', write = 'bad' }";
    for first in ["grep -q ok b", "! grep -q bad b", "grep ok b | cat", "grep -q ok b & wait"] {
        let gate =
            |first: &str| format!("run = \"\"\"\n{first}\ngrep -qx ok a\n\"\"\" ; {control}");
        repo.gate(&gate(first)).fails_with(&["gate/g"]);
        repo.gate(&gate(&first.replace(" b", " a").replace("q aad", "q bad"))).is("PASS");
    }
    repo.gate(&format!("run = 'false; grep -qx ok a' ; {control}")).says("`false` on line 1");
    repo.assert_could_not_run(&format!("run = 'false && cat a; grep -qx ok a' ; {control}"));
    repo.assert_could_not_run(&format!("run = './missing; grep -qx ok a' ; {control}"));
    repo.assert_could_not_run("run = 'true' ; control = 'cp gone c; grep -q ok b'");
    repo.assert_could_not_run("run = 'grep -q ok a' ; control = { plant = 'false; echo > a' }");
    repo.assert_could_not_run("run = 'if true' ; control = 'false'");
    repo.1.snapshot();
}

#[test]
fn each_control_must_fail_alone_and_each_forbidden_pattern_needs_one() {
    let repo = TestRepo::new(&[("a", "ok\n")]);
    let gate = |second: &str| {
        format!(
            "run = 'cat a; ! grep -q BAD a' ; must-not-say = [{{ pattern = 'warning', sample = 'warning' }}] ; \
             control = [{{ file = 'a', append = 'BAD' }}, {second}]"
        )
    };
    repo.gate(&gate("{ file = 'a', append = 'warning' }")).is("PASS");
    repo.gate(&gate("")).is("WARN");
    repo.assert_could_not_run(&gate("{ file = 'a', append = 'WARNING' }"));
    repo.1.snapshot();
}

#[test]
fn at_least_sets_a_minimum_number_of_files() {
    let repo = TestRepo::new(&[("a.c", ""), ("b.c", ""), ("list.md", "a.c b.c")]);
    for keys in [
        "run = 'true' ; control = 'false' ; files = '*.c'",
        "inventory = { files = '*.c', lists = 'list.md' }",
    ] {
        repo.gate(&format!("{keys} ; at-least = 2")).is("PASS");
        repo.assert_could_not_run(&format!("{keys} ; at-least = 3"));
    }
    repo.1.snapshot();
}

#[test]
fn tmpdir_may_be_inside_the_tree() {
    let repo = TestRepo::new(&[("a", "ok\n"), ("tmp/keep", "")]);
    let keys = "run = '! grep -r ^BAD .' ; control = { file = 'a', append = 'BAD' }";
    repo.write("brownout.toml", &(one_gate(keys) + &one_gate(keys).replace("'g'", "'h'")));
    let run = || {
        let mut command = repo.0.command(BROWNOUT);
        command.arg("gate").current_dir(repo.0.path("repo")).env("TMPDIR", repo.0.path("repo/tmp"));
        repo.0.run_command(&mut command).is("PASS");
        assert_eq!(repo.sh("ls -A tmp"), "keep");
    };
    run();
    if has_program("git") {
        repo.sh("git init -q; git add .; git commit -qm first");
        run();
    }
}
