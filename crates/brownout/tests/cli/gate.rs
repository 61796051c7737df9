//! Tests of `brownout gate`: statuses, controls, and what makes a gate could-not-run.

mod builtins;
mod pins;
mod running;

use std::fs;

use crate::support::{BROWNOUT, RunOutput, TestEnv, has_program};

/// A test tree in the directory `repo`, on which gates or the lint are run.
pub(crate) struct TestRepo(pub(crate) TestEnv);

impl TestRepo {
    pub(crate) fn new(files: &[(&str, &str)]) -> Self {
        let repo = Self(TestEnv::new());
        fs::create_dir(repo.0.path("repo")).unwrap();
        files.iter().for_each(|(name, text)| repo.write(name, text));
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
        self.0.run(&[&["gate", "--config", "repo/brownout.toml"], options].concat())
    }

    /// Runs a single gate, named `g`, with the given TOML `keys`.
    #[track_caller]
    fn gate(&self, keys: &str) -> RunOutput {
        self.run(&one_gate(keys), &[])
    }

    #[track_caller]
    fn assert_could_not_run(&self, keys: &str, why: &str) {
        let ran = self.gate(keys).is("COULD-NOT-RUN").says(why);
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
    repo.gate("run = 'true' ; control = 'false'")
        .is("PASS")
        .says("its control exited with status 1");
    repo.gate("run = 'echo broken; exit 3' ; control = 'false'")
        .fails_with(&["gate/g"])
        .says("broken");
    repo.gate("run = 'kill -SEGV $$' ; control = 'false'").fails_with(&["gate/g"]);
    repo.assert_could_not_run("run = 'true' ; control = 'true'", "its control passed");
    repo.gate("run = 'false' ; control = 'true'")
        .fails_with(&["gate/g"])
        .says("its control passed");
    repo.assert_could_not_run(
        "run = 'true' ; control = { run = 'echo typo; false', says = 'planted' }",
        "without saying",
    );
    repo.assert_could_not_run("run = 'true' ; control = 'kill -SEGV $$'", "SIGSEGV");
    repo.gate("run = 'true'").is("WARN").says("unqualified: g");
    repo.run(&one_gate("run = 'true'"), &["--deny-warnings"]).is("FAIL");
    repo.gate("run = 'false'").fails_with(&["gate/g"]);
}

#[test]
fn the_gate_and_its_control_can_each_be_could_not_run() {
    let repo = TestRepo::new(&[("plain", "true")]);
    let exits = [
        ("exit 2", "status 2"),
        ("./plain", "status 126"),
        ("no-such-tool", "status 127"),
        ("kill -KILL $$", "SIGKILL"),
        ("sleep 60", "hung"),
    ];
    for (command, why) in exits {
        let timeout = if why == "hung" { "500ms" } else { "1min" };
        repo.assert_could_not_run(
            &format!("run = '{command}' ; control = 'false' ; timeout = '{timeout}'"),
            why,
        );
        repo.assert_could_not_run(
            &format!("run = 'true' ; control = '{command}' ; timeout = '{timeout}'"),
            why,
        );
    }
    repo.assert_could_not_run("run = 'yes | head -c 65M' ; control = 'false' ; must-say = [{ pattern = 'y', sample = 'y' }]", "over 64 MiB");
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
    for (control, why) in [
        ("file = 'src/a', append = 'harmless'", "it still passed"),
        ("file = 'src/a', replace = 'gone', with = 'BAD'", "does not hold \"gone\""),
        ("file = 'src/a', replace = 'good', with = 'good'", "altered nothing"),
        ("file = 'src/moved', append = 'BAD'", "is not in the tree"),
        ("plant = 'sed -i s/gone/BAD/ src/a'", "altered nothing"),
        ("plant = 'echo BAD >> src/a; false'", "its control could not run"),
    ] {
        repo.assert_could_not_run(&format!("{CLEAN} ; control = {{ {control} }}"), why);
    }
    repo.assert_could_not_run("run = 'echo a; ! grep -r BAD src' ; control = { file = 'src/a', append = 'BAD', says = 'a' }", "with nothing planted");
}

#[test]
fn a_fault_in_the_first_or_last_file_does_not_qualify_a_gate_that_checks_only_that_file() {
    let repo = TestRepo::new(&[("src/a", "good\n"), ("src/b", "good\n"), ("src/c", "good\n")]);
    let gate = |run: &str, file: &str| {
        format!(
            "files = ['src/*'] ; run = '{run}' ; control = {{ file = '{file}', append = 'BAD' }}"
        )
    };
    repo.assert_could_not_run(
        &gate("set +e;for f;do ! grep BAD $f;done", "src/c"),
        "it still passed",
    );
    repo.gate(&gate("for f;do ! grep BAD $f;done", "src/c")).is("PASS");
    repo.assert_could_not_run(&gate("! grep BAD $1", "./src/a"), "it still passed");
    repo.gate(&gate("! grep BAD $@", "src/c")).is("PASS");
}

#[test]
fn a_gate_fails_if_the_tree_already_has_the_controls_fault() {
    let control = "control = { file = 'src/a', replace = 'good', with = 'BAD' }";
    let repo = TestRepo::new(&[("src/a", "BAD\n")]);
    repo.gate(&format!("{CLEAN} ; {control}")).is("FAIL").says("altered nothing");
}

#[test]
fn planting_never_follows_a_symlink_out_of_the_copy() {
    let repo = TestRepo::new(&[("src/a", "good\n"), ("../outside/f", "mine")]);
    repo.sh("ln -s \"$PWD/../outside\" out; ln -s \"$PWD/../outside/new\" dangling; ln -s \"$PWD/src/a\" own");
    for file in ["out/f", "out/deep/new", "dangling"] {
        repo.assert_could_not_run(
            &format!("{CLEAN} ; control = {{ file = '{file}', write = 'BAD' }}"),
            "would leave the scratch copy",
        );
    }
    repo.gate(&format!("{CLEAN} ; control = {{ plant = 'echo BAD > own' }}")).is("PASS");
    assert_eq!(repo.sh("cat src/a ../outside/*"), "good\nmine");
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
    repo.assert_could_not_run(
        "run = 'test -e built' ; control = { file = 'src/a', append = 'x' }",
        "before anything is planted",
    );
}

#[test]
fn the_files_are_passed_as_arguments_and_each_glob_must_match() {
    let repo = TestRepo::new(&[("-n.sh", ""), ("a b.sh", ""), ("vendor/c.sh", "BAD")]);
    let gate = |files: &str| {
        format!(
            "run = '! grep BAD \"$@\"' ; files = {files} ; control = {{ file = 'new.sh', write = 'BAD' }}"
        )
    };
    repo.gate(&gate("['**/*.sh', '!vendor']")).is("PASS").says("2 files");
    repo.gate(&gate("'**/*.sh'")).is("FAIL");
    repo.assert_could_not_run(&gate("['*.sh', 'moved/*.sh']"), "no file matches \"moved/*.sh\"");
    repo.assert_could_not_run(&gate("[]"), "names no files");
}

#[test]
fn counts_and_patterns_apply_to_the_whole_output() {
    let repo = TestRepo::new(&[]);
    let count = |output: &str, bound: &str| {
        format!(
            "run = 'echo {output}' ; control = 'false' ; count = {{ pattern = '(\\d+) passed', sample = '1 passed', {bound} }}"
        )
    };
    repo.gate(&count("4 passed, 7 passed", "exactly = 11")).is("PASS").says("11 checks");
    repo.gate(&count("12 passed", "exactly = 11")).is("FAIL").says("must make exactly 11");
    repo.gate(&count("10 passed", "at-least = 11")).is("FAIL");
    repo.assert_could_not_run(&count("0 passed", "at-least = 11"), "made no checks");
    let must_not_say =
        "must-not-say = [{ pattern = '^\\S+:\\d+: warning:', sample = 'a.c:1: warning: x' }]";
    let buried = "seq 9999; printf \"\\033[1ma.c:7: \\033[35mwarning: unused\\r\\n\"; seq 9999";
    repo.gate(&format!("run = '{buried}' ; control = 'false' ; {must_not_say}"))
        .is("FAIL")
        .says("a.c:7: warning: unused");
    repo.gate(&format!("run = 'echo warning: banner' ; control = '{buried}' ; {must_not_say}"))
        .is("PASS");
    let must_say = "must-say = [{ pattern = '^ok$', sample = 'ok' }]";
    repo.gate(&format!("run = 'echo not ok' ; control = 'false' ; {must_say}")).is("FAIL");
    repo.assert_could_not_run(
        &format!("run = 'echo ok' ; control = 'true' ; {must_say}"),
        "its control passed",
    );
}

#[test]
fn a_configuration_may_have_a_bom_and_crlf_and_a_mistake_is_reported_before_anything_runs() {
    let repo = TestRepo::new(&[]);
    let clean = "version = 1\n\n[[gate]]\nname = 'g'\nlane = 'Quick'\nrun = '''\ntest a = \\\n a\n'''\ncontrol = 'false'\n";
    repo.run(&format!("\u{feff}{}", clean.replace('\n', "\r\n")), &["G"]).is("PASS");
    for (keys, words) in [
        ("run = 'true' ; contrl = 'false'", "line 7: unknown field `contrl`"),
        ("run = 'true' ; control = { fle = 'a' }", "line 7: unknown field `fle`"),
        ("Run = 'true'", "unknown field `Run`"),
        ("run = ' '", "exactly one of run"),
        ("run = 'true' ; control = ''", "is empty"),
        ("run = 'true' ; control = { file = '../a', write = 'x' }", "no `..`"),
        ("run = 'true' ; lane = 'slow'", "is no lane"),
        (
            "run = 'true' ; must-not-say = [{ pattern = 'warning', sample = 'WARNING' }]",
            "does not match its sample",
        ),
        ("run = 'true' ; must-say = [{ pattern = 'x*', sample = 'x' }]", "matches empty output"),
        ("run = 'true' ; must-say = [{ pattern = 'x' }]", "missing field `sample`"),
        ("run = 'true' ; count = { pattern = '(ok)', sample = 'ok' }", "counts no checks"),
        ("run = 'true' ; [[gate]] ; name = 'G' ; run = 'true'", "another gate has that name"),
        ("control = 'false' ; citations = { docs = '*.md' }", "its own control"),
    ] {
        let config = format!("[[gate]]\nname = 'first'\nrun = 'touch ran'\n{}", one_gate(keys));
        repo.run(&config, &[]).is("COULD-NOT-RUN").says(words);
    }
    repo.run("version = 2\n[[gate]]\nname = 'first'\nrun = 'touch ran'", &[])
        .is("COULD-NOT-RUN")
        .says("newer");
    repo.run("", &[]).is("COULD-NOT-RUN").says("has no [[gate]]");
    repo.0.run(&["gate"]).is("COULD-NOT-RUN").says("brownout.toml");
    repo.sh("test ! -e ran");
}

#[test]
fn a_gate_that_checks_only_its_first_or_last_file_is_caught_by_reordering() {
    let repo = TestRepo::new(&[("src/a", "one\n"), ("src/b", "two\n")]);
    let keys = |run: &str, file: &str| {
        format!("files = 'src/*' ; run = '{run}' ; control = {{ file = '{file}', append = 'BAD' }}")
    };
    for file in ["src/a", "src/b"] {
        repo.assert_could_not_run(&keys("! grep BAD $1", file), "it still passed");
        repo.assert_could_not_run(
            &keys("set +e; for f; do ! grep BAD $f; done", file),
            "it still passed",
        );
        repo.gate(&keys(r#"! grep BAD "$@""#, file)).is("PASS");
    }
    // A real fault that the gate overlooks must not be mistaken for the planted one.
    repo.write("src/b", "BAD\n");
    repo.assert_could_not_run(&keys("! grep BAD $1", "src/a"), "two of its files swapped");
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
    repo.assert_could_not_run(
        &format!("run = 'false && cat a; grep -qx ok a' ; {control}"),
        "write `if`",
    );
    repo.assert_could_not_run(
        &format!("run = './missing; grep -qx ok a' ; {control}"),
        "Install the program",
    );
    repo.assert_could_not_run(
        "run = 'true' ; control = 'cp gone c; grep -q ok b'",
        "line 1 exited with 1",
    );
    repo.assert_could_not_run(
        "run = 'grep -q ok a' ; control = { plant = 'false; echo > a' }",
        "could not run",
    );
    repo.assert_could_not_run("run = 'if true' ; control = 'false'", "shell syntax at line 1");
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
    repo.gate(&gate("{ file = 'a', append = 'warning' }")).is("PASS").says("its control 2 said");
    repo.gate(&gate("")).is("WARN").says("no control makes it say `warning`");
    repo.assert_could_not_run(&gate("{ file = 'a', append = 'WARNING' }"), "it still passed");
}

#[test]
fn at_least_sets_a_minimum_number_of_files() {
    let repo = TestRepo::new(&[("a.c", ""), ("b.c", ""), ("list.md", "a.c b.c")]);
    for keys in [
        "run = 'true' ; control = 'false' ; files = '*.c'",
        "inventory = { files = '*.c', lists = 'list.md' }",
    ] {
        repo.gate(&format!("{keys} ; at-least = 2")).is("PASS");
        repo.assert_could_not_run(
            &format!("{keys} ; at-least = 3"),
            "2 files, and must have at least 3",
        );
    }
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
