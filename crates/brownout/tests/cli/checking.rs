//! The controls, recovery, and checks that misbehave.

use std::fs;

use crate::support::*;

#[test]
fn a_check_that_cannot_fail_is_not_believed() {
    let ran = Lab::new()
        .crash(&["--setup", SETUP, "--check", "true"], NO_SYNC)
        .is("COULD-NOT-RUN")
        .says("cannot fail")
        .says("exit non-zero");
    assert_eq!(
        (ran.ids("could-not-run"), ran.count("states_checked_count")),
        (vec!["crash/control/damaged"], 0)
    );
}

#[test]
fn a_recovery_that_refuses_damage_does_not_vouch_for_a_blind_check() {
    Lab::new()
        .crash(&["--setup", SETUP, "--recover", CHECK, "--check", "true"], SAFE)
        .is("COULD-NOT-RUN")
        .says("cannot fail");
}

#[test]
fn a_check_that_cannot_pass_is_not_believed() {
    let ran = Lab::new()
        .crash(&["--setup", SETUP, "--check", "echo no; false"], SAFE)
        .is("COULD-NOT-RUN")
        .says("check said  no");
    assert_eq!(ran.ids("could-not-run"), ["crash/control/uncrashed"]);
    Lab::new()
        .save(&["--recover", "false"], SAFE)
        .is("COULD-NOT-RUN")
        .says("the recovery fails on the uncrashed result");
}

#[test]
fn a_check_that_ignores_contents_supports_no_pass() {
    let options = ["--setup", SETUP, "--check", "test -f f"];
    let ran = Lab::new().crash(&options, NO_SYNC).is("COULD-NOT-RUN");
    assert_eq!(ran.ids("could-not-run"), ["crash/control/contents"]);
    Lab::new().crash(&options, "echo new > t; rm f; mv t f").is("FAIL");
    Lab::new().crash(&[&options[..], &["--role", "diagnostic=f"]].concat(), NO_SYNC).is("PASS");
}

#[test]
fn a_check_that_changes_its_mind_is_flaky_and_not_a_finding() {
    let lab = Lab::new();
    let check =
        format!("if [ -s t ] && mkdir {}; then echo hiccup; exit 1; fi; {CHECK}", lab.text("once"));
    let ran =
        lab.crash(&["--setup", SETUP, "--check", &check], SAFE).is("COULD-NOT-RUN").says("hiccup");
    assert_eq!(ran.ids("could-not-run"), ["crash/flaky"]);
}

#[test]
fn recovery_runs_before_the_check_and_what_it_changes_does_not_reach_the_next_state() {
    let workload = "echo new > t; sync t; mv t journal; sync .; echo saved";
    let lab = Lab::new();
    lab.save(&["--recover", "mkdir mark && if [ -f journal ]; then mv journal f; fi"], workload)
        .is("PASS");
    lab.save(&["--recover", "for j in t journal; do [ ! -f $j ] || mv $j f; done"], workload)
        .is("FAIL");
}

#[test]
fn a_hang_a_signal_or_an_error_in_recovery_is_a_finding() {
    for (fate, words) in [
        ("sleep 1000", "recovery     hung"),
        ("kill -SEGV $$", "was killed by SIGSEGV"),
        ("exit 3", "exited with status 3"),
    ] {
        let recover = format!("ulimit -c 0; if [ -e t ] && [ ! -s t ]; then {fate}; fi");
        Lab::new()
            .save(&["--recover", &recover, "--timeout", "1s"], SAFE)
            .finds(&["crash/gap-after-create/f"])
            .says(words);
    }
}

#[test]
fn a_server_that_recovery_starts_lasts_until_the_check_is_over() {
    let recover = "mkfifo asked; (cat f > asked) &";
    Lab::new()
        .crash(
            &[
                "--setup",
                SETUP,
                "--recover",
                recover,
                "--check",
                &CHECK.replace("cat f", "cat asked"),
            ],
            SAFE,
        )
        .is("PASS");
}

/// The data holds its own absolute path, and the check goes through it.
fn absolute(workload: &str) -> [String; 9] {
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
    let lab = Lab::new();
    lab.finish(lab.command(BROWNOUT).arg("crash").args(absolute(SAFE))).is("PASS");
    lab.finish(
        lab.command(BROWNOUT).args(["crash", "--evidence", "ev"]).args(absolute(NO_DIRECTORY_SYNC)),
    )
    .is("FAIL");
    lab.run(&["replay", "ev", "1"]).is("FAIL").says("f holds 'old'");
    lab.run(&["crash", "--trace", "ev"]).finds(&["crash/lost-rename/f"]);
}

#[test]
fn a_container_that_denies_unshare_and_mount_gives_the_same_verdicts() {
    let lab = Lab::new();
    let deny = lab.compile("deny");
    let confined = |workload| {
        lab.finish(
            lab.command(&deny).args(["namespaces", BROWNOUT, "crash"]).args(absolute(workload)),
        )
    };
    confined(SAFE).is("PASS").says("one at a time");
    confined(NO_DIRECTORY_SYNC).is("FAIL");
    lab.finish(lab.command(&deny).args(["namespaces", BROWNOUT, "doctor"]))
        .is("WARN")
        .says("mount namespaces are refused");
}

#[test]
fn an_ordinary_user_gets_the_same_verdicts_whatever_the_modes() {
    use std::os::unix::process::CommandExt;
    const NOBODY: u32 = 65534;
    let lab = Lab::new();
    assert!(lab.command("cp").args([BROWNOUT, "brownout"]).status().unwrap().success());
    let as_user = |workload: &str| {
        let mut command = lab.command(lab.path("brownout"));
        if brownout_sys::is_root() {
            ["", "tmp"].iter().for_each(|dir| {
                std::os::unix::fs::chown(lab.path(dir), Some(NOBODY), Some(NOBODY)).unwrap()
            });
            command.uid(NOBODY).gid(NOBODY);
        }
        lab.finish(
            command
                .arg("crash")
                .args(absolute(&format!("mkdir d; echo x > d/x; chmod 0 d/x d; {workload}"))),
        )
    };
    as_user(SAFE).is("PASS");
    as_user(NO_DIRECTORY_SYNC).is("FAIL");
}

#[test]
fn from_is_copied_and_never_written() {
    let lab = Lab::new();
    fs::create_dir(lab.path("mine")).unwrap();
    fs::write(lab.path("mine/f"), "old\n").unwrap();
    lab.crash(
        &[
            "--from",
            "mine",
            "--setup",
            "echo also > g",
            "--check",
            &format!("[ -f g ] || exit 1; {CHECK}"),
        ],
        SAFE,
    )
    .is("PASS");
    assert_eq!(
        (lab.read("mine/f").as_str(), fs::read_dir(lab.path("mine")).unwrap().count()),
        ("old\n", 1)
    );
}

#[test]
fn programs_beside_the_user_are_found_and_arguments_get_a_hint() {
    let lab = Lab::new();
    [("setup", SETUP), ("check", CHECK), ("work", SAFE)]
        .iter()
        .for_each(|(name, body)| lab.script(name, body));
    lab.run(&["crash", "--setup", "./setup", "--check", "./check now", "--", "./work"]).is("PASS");
    lab.run(&["crash", "--", "sh", "work"]).is("COULD-NOT-RUN").says("write \"$PWD\"/work");
}

#[test]
fn stdin_reaches_the_workload() {
    let lab = Lab::new();
    fs::write(lab.path("input"), SAFE).unwrap();
    let input = fs::File::open(lab.path("input")).unwrap();
    lab.finish(
        lab.command(BROWNOUT)
            .args(["crash", "--setup", SETUP, "--check", CHECK, "--", "sh"])
            .stdin(input),
    )
    .is("PASS");
}

#[test]
fn an_absolute_link_into_from_leads_into_the_copy() {
    let lab = Lab::new();
    fs::create_dir(lab.path("mine")).unwrap();
    fs::write(lab.path("mine/f"), "old\n").unwrap();
    std::os::unix::fs::symlink(lab.path("mine/f"), lab.path("mine/current")).unwrap();
    lab.crash(&["--from", "mine", "--check", CHECK], "echo new 1<> current; sync f; echo saved")
        .is("PASS");
    assert_eq!(lab.read("mine/f"), "old\n");
}

#[test]
fn a_run_that_stopped_at_expected_hangs_is_no_pass() {
    let lab = Lab::new();
    fs::write(lab.path("known.toml"), "version = 1\n[[expect]]\nid = '*'\nreason = 'known'\n")
        .unwrap();
    let options =
        ["--recover", "[ ! -e t ] || sleep 1000", "--timeout", "500ms", "--expect", "known.toml"];
    lab.save(&options, SAFE).is("COULD-NOT-RUN").says("stopped early");
}

#[test]
fn a_state_has_the_extended_attributes_that_the_set_up_left() {
    if !has("setfattr") {
        return;
    }
    let setup = format!("{SETUP}; mkdir d; setfattr -n user.a -v kept d");
    let check = format!("getfattr -n user.a d && {{ {CHECK}; }}");
    Lab::new().crash(&["--setup", &setup, "--check", &check], SAFE).is("PASS");
}
