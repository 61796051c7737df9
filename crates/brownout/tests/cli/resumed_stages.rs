//! Tests that each later stage of `crash` gives the verdict of a direct run after an interruption
//! and `--resume`, and after `--shard` and `merge`.

use std::fs;

use crate::support::{BROWNOUT, CHECK, NO_DIRECTORY_SYNC, SETUP, TestEnv};

/// A flawed program whose flaw only one stage finds.
struct StageCase {
    options: &'static [&'static str],
    check: &'static str,
    workload: &'static str,
    ids: &'static [&'static str],
}

/// In these commands `@` stands for the test's directory.
const CASES: [StageCase; 5] = [
    StageCase {
        options: &["--setup", SETUP, "--schedules=2"],
        check: CHECK,
        workload: "echo new 1<> f; [ -e @/ran ] || sync f; : > @/ran; echo saved",
        ids: &["crash/lost-write/f"],
    },
    StageCase {
        options: &[
            "--setup=: > log; echo 0 > mark",
            "--recover=read -r line < log; [ \"$line\" != record ] || echo 1 1<> mark",
            "--depth=2",
        ],
        check: "read -r mark < mark; read -r line < log; case $mark/$line in [01]/record | 0/*) ;; *) false; esac",
        workload: "echo record >> log; sync log",
        ids: &["crash/recovery/after-a-kill/lost-write/log"],
    },
    StageCase {
        options: &["--setup", SETUP, "--recover=read -r line < f", "--inject=bit-flip"],
        check: CHECK,
        workload: "echo new 1<> f; sync f; echo saved",
        ids: &["crash/damage/bit-flip/bad-data/f"],
    },
    StageCase {
        options: &["--setup=seq 1200 > new; echo old > f", "--inject=enospc", "--only-path=t"],
        check: "seq 1200 | cmp -s - f || grep -qx old f",
        workload: "@/fill pwrite bug",
        ids: &["crash/inject/failed-write/t"],
    },
    StageCase {
        options: &["--setup=echo old > f; ln -s @/wal wal", "--data=wal", "--inject=eio"],
        check: "grep -qx old f || { grep -qx new f && [ -e wal/segment ]; }",
        workload: ": > wal/segment; sync wal/; echo new 1<> f",
        ids: &["crash/inject/failed-fsync/wal", "crash/inject/failed-open/wal"],
    },
];

#[test]
fn every_later_stage_fails_again_after_a_resume_and_after_a_merge() {
    for StageCase { options, check, workload, ids } in CASES {
        let env = TestEnv::new();
        if workload.contains("fill") {
            env.compile("fill");
        }
        fs::create_dir(env.path("wal")).unwrap();
        let expand = |text: &str| text.replace("@/", &env.path_string(""));
        let check = format!("--check={check}");
        let options: Vec<String> = options.iter().map(|option| expand(option)).collect();
        let mut options: Vec<&str> = options.iter().map(String::as_str).collect();
        options.extend(["-j1", "--max-states=40", "--min-coverage=0", &check]);
        let run = |more: &[&str]| env.crash(&[&options, more].concat(), &expand(workload));

        run(&["--evidence=e", "--max-time=1ms"]).is("COULD-NOT-RUN");
        run(&["--evidence=e", "--resume"]).fails_with(ids).says("already saved");
        env.run(&["replay", "e"]).fails_with(ids);
        let shard = ["crash", "--trace=e", "--shard=1/1", "--evidence=shard"];
        options.retain(|option| !option.starts_with("--schedules"));
        env.run(&[&shard, &options[..]].concat());
        env.run(&["merge", "shard", "-j1"]).fails_with(ids);
    }
}

#[test]
fn a_resumed_run_replaces_a_failure_that_was_interrupted_before_its_cause_was_found() {
    let env = TestEnv::new();
    // The check interrupts brownout in the first state that follows a confirmed failure. No control
    // has the file `t`.
    let (pid, failures) = (env.path_string("pid"), env.path_string("failures"));
    let check = format!(
        r#"if [ -s {pid} ] && [ $(wc -l < {failures}) -ge 2 ]; then
            read -r pid < {pid}; : > {pid}; kill -INT $pid; sleep 60
        fi
        ({CHECK}) || {{ [ ! -e t ] || echo >> {failures}; exit 1; }}"#
    );
    fs::write(&failures, "").unwrap();
    let options = ["-j1", "--setup", SETUP, "--check", &check, "--evidence=e", "--resume"];
    let mut command = env.command("sh");
    command.args([
        "-c",
        r#"echo $$ > pid; exec "$@""#,
        "sh",
        BROWNOUT,
        "crash",
        "--json=report.json",
    ]);
    command.args(options).args(["--", "sh", "-c", NO_DIRECTORY_SYNC]);
    env.run_command(&mut command).fails_with(&["crash/unexplained"]);
    env.crash(&options, NO_DIRECTORY_SYNC).fails_with(&["crash/lost-rename/f"]);
}
