//! Tests of sealed evidence: `verify`, `report`, `replay` and `crash --trace`.

use std::fs;

use crate::snapshot::assert_snapshot;
use crate::support::*;

fn failing_run() -> (TestEnv, RunOutput) {
    let env = TestEnv::new();
    let ran = env.crash_save(&["--evidence", "ev"], NO_SYNC).is("FAIL");
    (env, ran)
}

#[test]
fn report_gives_the_same_report_from_the_directory_alone() {
    let (env, ran) = failing_run();
    assert_eq!(env.run(&["report", &env.path_string("ev")]).is("FAIL").json, ran.json);
    fs::rename(env.path("ev"), env.path("moved away")).unwrap();
    env.run(&["report", "moved away"]).says("brownout replay 'moved away' 2");
}

#[test]
fn the_printed_command_replays_a_finding_even_with_no_evidence_option() {
    let env = TestEnv::new();
    let ran = env.crash_save(&[], NO_DIRECTORY_SYNC);
    let command = ran
        .text
        .lines()
        .find_map(|line| line.trim().strip_prefix("reproduce"))
        .unwrap()
        .replacen("brownout", BROWNOUT, 1);
    env.run_command(env.command("sh").args(["-c", &command])).is("FAIL").says("f holds 'old'");
}

#[test]
fn a_passing_run_keeps_evidence_only_on_request() {
    let env = TestEnv::new();
    env.crash_save(&[], SAFE_SAVE).is("PASS");
    assert!(!env.path("cache").exists());
    env.crash_save(&["--evidence", "ev"], SAFE_SAVE).is("PASS");
    env.run(&["report", "ev"]).is("PASS");
    env.run(&["replay", "ev"]).is("COULD-NOT-RUN").snapshot();
}

#[test]
fn replay_can_keep_the_tree_and_try_a_new_recovery() {
    let (env, _) = failing_run();
    env.run(&["replay", "ev"]).fails_with(&["crash/lost-write/f", "crash/lost-rename/f"]);
    env.run(&["replay", "ev", "2", "--keep-in", "kept"]).fails_with(&["crash/lost-rename/f"]);
    assert_eq!(
        ["kept/data/f", "kept/data/t", "kept/acks"].map(|name| env.read(name)),
        ["old\n", "new\n", "saved\n"]
    );
    env.run(&["replay", "ev", "2", "--keep-in", "kept"]).is("COULD-NOT-RUN").snapshot();
    env.run(&["replay", "ev", "2", "--recover", "[ ! -s t ] || mv t f"]).is("PASS");
    env.run(&["replay", "ev", "2", "--check", "/no/such/check"]).is("COULD-NOT-RUN");
    env.run(&["replay", "ev", "3"]).is("COULD-NOT-RUN").snapshot();
    env.run(&["verify", "ev"]).is("PASS");
}

#[test]
fn a_trace_is_explored_again_under_another_model_without_running_the_workload() {
    let env = TestEnv::new();
    let check = r#"[ ! -s "$BROWNOUT_ACKS" ] || [ "$(cat g)" = new ]"#;
    env.crash(&["--check", check, "--evidence", "ev"], "echo new > g; sync g; echo saved")
        .fails_with(&["crash/lost-create/g"]);
    env.run(&["crash", "--trace", "ev", "--model", "ext4", "--evidence", "again"]).is("PASS");
    env.run(&["crash", "--trace", "again", "--model", "posix"])
        .fails_with(&["crash/lost-create/g"]);
}

#[test]
fn every_kind_of_operation_survives_a_round_trip_through_evidence() {
    let env = TestEnv::new();
    let workload = "for s in writes sizes attributes syncs mappings aio_races names unnamed; do (mkdir $s; cd $s; echo old > old; \"$0\" $s); done";
    let setup = "echo old > old; mkdir sub; ln old sub/twin; ln -s old sub/link; truncate -s 1T sub/sparse; echo x >> sub/sparse";
    let first = env.run(&[
        "crash",
        "--seed",
        "1",
        "--setup",
        setup,
        "--evidence",
        "ev",
        "--",
        "sh",
        "-c",
        workload,
        &env.compile("calls"),
    ]);
    let second = env.run(&["crash", "--seed", "1", "--trace", "ev", "--evidence", "again"]);
    assert_eq!(first.ids("fail"), second.ids("fail"));
    for name in ["trace.jsonl", "trace.bin", "trace.txt"] {
        assert_eq!(
            fs::read(env.path("ev").join(name)).unwrap(),
            fs::read(env.path("again").join(name)).unwrap(),
            "{name}"
        );
    }
}

#[test]
fn evidence_is_never_overwritten() {
    let (env, _) = failing_run();
    env.crash_save(&["--evidence", "ev"], SAFE_SAVE).is("COULD-NOT-RUN").snapshot();
    env.run(&["verify", "ev"]).is("PASS");
}

#[test]
fn verify_notices_any_change_to_any_file() {
    let (env, _) = failing_run();
    for entry in fs::read_dir(env.path("ev")).unwrap().map(Result::unwrap).collect::<Vec<_>>() {
        let (path, original) = (entry.path(), fs::read(entry.path()).unwrap());
        let mut flipped = original.clone();
        flipped[original.len() / 2] ^= 1;
        for changed in
            [flipped, [&original[..], b"\n"].concat(), original[..original.len() - 1].to_vec()]
        {
            fs::write(&path, changed).unwrap();
            env.run(&["verify", "ev"]).is("FAIL");
        }
        fs::write(&path, original).unwrap();
    }
    env.run(&["verify", "ev"]).is("PASS");
    fs::rename(env.path("ev/trace.txt"), env.path("ev/other")).unwrap();
    env.run(&["verify", "ev"]).is("FAIL").snapshot();
}

const EVIDENCE_READERS: [&[&str]; 3] =
    [&["report", "ev"], &["replay", "ev"], &["crash", "--trace", "ev"]];

#[test]
fn truncated_evidence_is_could_not_run() {
    let (env, _) = failing_run();
    for name in ["events.jsonl", "trace.jsonl", "trace.bin", "manifest.json"] {
        let path = env.path("ev").join(name);
        let original = fs::read(&path).unwrap();
        fs::write(&path, &original[..original.len() / 2]).unwrap();
        for reader in EVIDENCE_READERS {
            env.run(reader).is("COULD-NOT-RUN").says(name);
        }
        fs::write(&path, original).unwrap();
    }
}

#[test]
fn newer_evidence_asks_for_a_newer_brownout() {
    let (env, _) = failing_run();
    let mut errors = Vec::new();
    for (format, name, readers) in [
        ("manifest", "ev/manifest.json", &EVIDENCE_READERS[..]),
        ("events", "ev/events.jsonl", &EVIDENCE_READERS),
        ("trace", "ev/trace.jsonl", &EVIDENCE_READERS[1..]),
    ] {
        if format == "trace" {
            // The manifest would reveal the change before the trace is read.
            fs::remove_file(env.path("ev/manifest.json")).unwrap();
        }
        let original = env.read(name);
        let [old, new] = [1, 2].map(|version| format!("brownout.{format}/{version}"));
        fs::write(env.path(name), original.replacen(&old, &new, 1)).unwrap();
        errors.extend(readers.iter().map(|reader| env.run(reader).is("COULD-NOT-RUN").problems()));
        fs::write(env.path(name), original).unwrap();
    }
    errors.dedup();
    assert_snapshot(&errors.join("\n"));
}

#[test]
fn a_malformed_trace_is_rejected() {
    let (env, _) = failing_run();
    fs::remove_file(env.path("ev/manifest.json")).unwrap();
    let original = env.read("ev/trace.jsonl");
    for (from, to) in [
        (r#"[0,"t"]"#, r#"[0,"../escape"]"#),
        (r#""inode":2"#, r#""inode":77"#),
        (r#""offset":0"#, r#""offset":18446744073709551615"#),
        ("\"end\"\n", ""),
    ] {
        assert!(original.contains(from));
        fs::write(env.path("ev/trace.jsonl"), original.replace(from, to)).unwrap();
        env.run(&["crash", "--trace", "ev"]).is("COULD-NOT-RUN").says("damaged");
    }
}

#[test]
fn a_directory_that_is_not_evidence_is_could_not_run() {
    let env = TestEnv::new();
    for reader in EVIDENCE_READERS.into_iter().chain([&["verify", "ev"][..]]) {
        env.run(reader).is("COULD-NOT-RUN").says("--evidence");
    }
}

#[test]
fn written_zeros_stay_allocated_in_a_copied_or_stored_tree() {
    // On ext4, fdatasync after an overwrite commits no journal, so the rename stays unsynced.
    let workload = "mv t f; printf x | dd of=wal conv=notrunc,fdatasync; echo saved";
    let env = TestEnv::new();
    let setup = "echo old > f; echo new > t; head -c 2M /dev/zero > wal";
    assert!(
        env.command("sh")
            .args(["-c", &format!("mkdir mine; cd mine; {setup}")])
            .status()
            .unwrap()
            .success()
    );
    env.crash(
        &["--model", "ext4", "--from", "mine", "--check", CHECK, "--evidence", "ev"],
        workload,
    )
    .fails_with(&["crash/lost-rename/f"]);
    env.run(&["replay", "ev"]).fails_with(&["crash/lost-rename/f"]);
}

#[test]
fn a_stored_trace_keeps_the_warnings_of_its_recording() {
    let env = TestEnv::new();
    env.crash_save(
        &["--evidence", "ev"],
        &format!("echo x > {}; {SAFE_SAVE}", env.path_string("side")),
    )
    .is("WARN");
    assert_eq!(
        env.run(&["crash", "--trace", "ev"]).ids("warn"),
        ["crash/recording/outside-writes"]
    );
}

#[test]
fn a_report_may_not_go_inside_the_evidence() {
    TestEnv::new()
        .crash_save(&["--evidence", "ev", "--junit", "ev/r.xml"], SAFE_SAVE)
        .is("COULD-NOT-RUN")
        .snapshot_all();
}
