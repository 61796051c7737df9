//! Tests of the controls, of recovery commands, and of check commands that misbehave.

use std::fs;

use crate::support::*;

#[test]
fn a_check_that_cannot_fail_is_could_not_run() {
    let ran = TestEnv::new()
        .crash(&["--setup", SETUP, "--check", "true"], NO_SYNC)
        .is("COULD-NOT-RUN")
        .snapshot();
    assert_eq!(
        (ran.ids("could-not-run"), ran.count("states_checked_count")),
        (vec!["crash/control/damaged"], 0)
    );
}

#[test]
fn a_strict_recovery_does_not_hide_a_check_that_cannot_fail() {
    TestEnv::new()
        .crash(&["--setup", SETUP, "--recover", CHECK, "--check", "true"], SAFE_SAVE)
        .is("COULD-NOT-RUN")
        .snapshot();
}

#[test]
fn a_check_that_cannot_pass_is_could_not_run() {
    let ran = TestEnv::new()
        .crash(&["--setup", SETUP, "--check", "echo no; false"], SAFE_SAVE)
        .is("COULD-NOT-RUN")
        .snapshot();
    assert_eq!(ran.ids("could-not-run"), ["crash/control/uncrashed"]);
    TestEnv::new().crash_save(&["--recover", "false"], SAFE_SAVE).is("COULD-NOT-RUN").snapshot();
}

#[test]
fn a_check_that_ignores_contents_cannot_give_a_pass() {
    let options = ["--setup", SETUP, "--check", "test -f f"];
    let ran = TestEnv::new().crash(&options, NO_SYNC).is("COULD-NOT-RUN");
    assert_eq!(ran.ids("could-not-run"), ["crash/control/contents"]);
    TestEnv::new().crash(&options, "echo new > t; rm f; mv t f").is("FAIL");
    TestEnv::new().crash(&[&options[..], &["--role", "diagnostic=f"]].concat(), NO_SYNC).is("PASS");
}

#[test]
fn a_check_that_fails_only_once_is_reported_as_flaky() {
    let env = TestEnv::new();
    let check = format!(
        "if [ -s t ] && mkdir {}; then echo hiccup; exit 1; fi; {CHECK}",
        env.path_string("once")
    );
    let ran = env
        .crash(&["--setup", SETUP, "--check", &check], SAFE_SAVE)
        .is("COULD-NOT-RUN")
        .says("hiccup");
    assert_eq!(ran.ids("could-not-run"), ["crash/flaky"]);
}

#[test]
fn recovery_runs_before_the_check_and_does_not_affect_the_next_state() {
    let workload = "echo new > t; sync t; mv t journal; sync .; echo saved";
    let env = TestEnv::new();
    env.crash_save(
        &["--recover", "mkdir mark && if [ -f journal ]; then mv journal f; fi"],
        workload,
    )
    .is("PASS");
    env.crash_save(&["--recover", "for j in t journal; do [ ! -f $j ] || mv $j f; done"], workload)
        .is("FAIL");
}

#[test]
fn a_hang_a_signal_or_an_error_in_recovery_is_a_finding() {
    for (failure, words) in [
        ("sleep 1000", "hung"),
        ("kill -SEGV $$", "was killed by SIGSEGV"),
        ("exit 3", "exited with status 3"),
    ] {
        let timeout = if words == "hung" { "2s" } else { "1m" };
        let recover = format!("ulimit -c 0; if [ -e t ] && [ ! -s t ]; then {failure}; fi");
        TestEnv::new()
            .crash_save(&["--recover", &recover, "--timeout", timeout], SAFE_SAVE)
            .fails_with(&["crash/gap-after-create/f"])
            .says(words);
    }
}

#[test]
fn a_server_that_recovery_starts_runs_until_the_check_ends() {
    let recover = "mkfifo asked; (cat f > asked) &";
    TestEnv::new()
        .crash(
            &[
                "--setup",
                SETUP,
                "--recover",
                recover,
                "--check",
                &CHECK.replace("cat f", "cat asked"),
            ],
            SAFE_SAVE,
        )
        .is("PASS");
}

/// Arguments for a test whose data stores its own absolute path, which the check command follows.
fn absolute_path_args(workload: &str) -> [String; 9] {
    let check = CHECK.replace("cat f", "cat \"$(cat where)\"");
    [
        "--setup",
        "echo old > f; echo \"$PWD/f\" > where",
        "--check",
        &check,
        "--jobs=3",
        "--",
        "sh",
        "-c",
        workload,
    ]
    .map(str::to_owned)
}

#[test]
fn a_program_that_stores_absolute_paths_is_checked_and_replayed() {
    let env = TestEnv::new();
    env.run_command(env.command(BROWNOUT).arg("crash").args(absolute_path_args(SAFE_SAVE)))
        .is("PASS");
    env.run_command(
        env.command(BROWNOUT)
            .args(["crash", "--evidence", "ev"])
            .args(absolute_path_args(NO_DIRECTORY_SYNC)),
    )
    .is("FAIL");
    env.run(&["replay", "ev", "1"]).is("FAIL").says("f holds 'old'");
    env.run(&["crash", "--trace", "ev"]).fails_with(&["crash/lost-rename/f"]);
}

#[test]
fn a_container_that_denies_unshare_and_mount_gives_the_same_verdicts() {
    let env = TestEnv::new();
    let deny = env.compile("deny");
    let confined = |workload| {
        env.run_command(
            env.command(&deny)
                .args(["namespaces", BROWNOUT, "crash"])
                .args(absolute_path_args(workload)),
        )
    };
    confined(SAFE_SAVE).is("PASS").says("one at a time");
    confined(NO_DIRECTORY_SYNC).is("FAIL");
    env.run_command(env.command(&deny).args(["namespaces", BROWNOUT, "doctor"]))
        .is("WARN")
        .says("mount namespaces are not permitted");
}

#[test]
fn a_non_root_user_gets_the_same_verdicts_despite_unreadable_files() {
    use std::os::unix::process::CommandExt;
    const NOBODY: u32 = 65534;
    let env = TestEnv::new();
    assert!(env.command("cp").args([BROWNOUT, "brownout"]).status().unwrap().success());
    let as_user =
        |workload: &str| {
            let mut command = env.command(env.path("brownout"));
            if brownout_sys::is_root() {
                for dir in ["", "tmp"] {
                    std::os::unix::fs::chown(env.path(dir), Some(NOBODY), Some(NOBODY)).unwrap();
                }
                command.uid(NOBODY).gid(NOBODY);
            }
            env.run_command(command.arg("crash").args(absolute_path_args(&format!(
                "mkdir d; echo x > d/x; chmod 0 d/x d; {workload}"
            ))))
        };
    as_user(SAFE_SAVE).is("PASS");
    as_user(NO_DIRECTORY_SYNC).is("FAIL");
}

#[test]
fn the_from_directory_is_copied_and_never_written() {
    let env = TestEnv::new();
    fs::create_dir(env.path("mine")).unwrap();
    fs::write(env.path("mine/f"), "old\n").unwrap();
    env.crash(
        &[
            "--from",
            "mine",
            "--setup",
            "echo also > g",
            "--check",
            &format!("[ -f g ] || exit 1; {CHECK}"),
        ],
        SAFE_SAVE,
    )
    .is("PASS");
    assert_eq!(
        (env.read("mine/f").as_str(), fs::read_dir(env.path("mine")).unwrap().count()),
        ("old\n", 1)
    );
}

#[test]
fn relative_programs_are_resolved_and_relative_arguments_get_a_hint() {
    let env = TestEnv::new();
    for (name, body) in [("setup", SETUP), ("check", CHECK), ("work", SAFE_SAVE)] {
        env.script(name, body);
    }
    env.run(&["crash", "--setup", "./setup", "--check", "./check now", "--", "./work"]).is("PASS");
    env.run(&["crash", "--", "sh", "work"]).is("COULD-NOT-RUN").says("cannot see the file work");
}

#[test]
fn stdin_reaches_the_workload() {
    let env = TestEnv::new();
    fs::write(env.path("input"), SAFE_SAVE).unwrap();
    let input = fs::File::open(env.path("input")).unwrap();
    env.run_command(
        env.command(BROWNOUT)
            .args(["crash", "--setup", SETUP, "--check", CHECK, "--", "sh"])
            .stdin(input),
    )
    .is("PASS");
}

#[test]
fn an_absolute_symlink_into_the_from_directory_is_redirected_to_the_copy() {
    let env = TestEnv::new();
    fs::create_dir(env.path("mine")).unwrap();
    fs::write(env.path("mine/f"), "old\n").unwrap();
    std::os::unix::fs::symlink(env.path("mine/f"), env.path("mine/current")).unwrap();
    env.crash(&["--from", "mine", "--check", CHECK], "echo new 1<> current; sync f; echo saved")
        .is("PASS");
    assert_eq!(env.read("mine/f"), "old\n");
}

#[test]
fn a_run_that_stops_early_on_expected_hangs_does_not_pass() {
    let env = TestEnv::new();
    fs::write(env.path("known.toml"), "version = 1\n[[expect]]\nid = '*'\nreason = 'known'\n")
        .unwrap();
    let options =
        ["--recover", "[ ! -e t ] || sleep 1000", "--timeout", "1s", "--expect", "known.toml"];
    let ran = env.crash_save(&options, SAFE_SAVE).is("COULD-NOT-RUN");
    assert!(ran.ids("could-not-run").contains(&"crash/states"), "{}", ran.text);
}

#[test]
fn a_state_has_the_extended_attributes_that_the_set_up_left() {
    if !has_program("setfattr") {
        return;
    }
    let setup = format!("{SETUP}; mkdir d; setfattr -n user.a -v kept d");
    let check = format!("getfattr -n user.a d && {{ {CHECK}; }}");
    TestEnv::new().crash(&["--setup", &setup, "--check", &check], SAFE_SAVE).is("PASS");
}
