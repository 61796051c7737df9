//! Sealed evidence: `verify`, `report`, `replay` and `--trace`.

use std::fs;

use crate::support::*;

fn failed() -> (Lab, Ran) {
    let lab = Lab::new();
    let ran = lab.save(&["--evidence", "ev"], NO_SYNC).is("FAIL");
    (lab, ran)
}

#[test]
fn report_gives_the_same_report_from_the_directory_alone() {
    let (lab, ran) = failed();
    assert_eq!(lab.run(&["report", &lab.text("ev")]).is("FAIL").json, ran.json);
    fs::rename(lab.path("ev"), lab.path("moved away")).unwrap();
    lab.run(&["report", "moved away"]).says("brownout replay 'moved away' 2");
}

#[test]
fn the_printed_command_replays_a_finding_even_with_no_evidence_option() {
    let lab = Lab::new();
    let ran = lab.save(&[], NO_DIRECTORY_SYNC);
    let command = ran
        .text
        .lines()
        .find_map(|line| line.trim().strip_prefix("reproduce"))
        .unwrap()
        .replacen("brownout", BROWNOUT, 1);
    lab.finish(lab.command("sh").args(["-c", &command])).is("FAIL").says("f holds 'old'");
}

#[test]
fn a_passing_run_leaves_nothing_unless_it_is_asked_to() {
    let lab = Lab::new();
    lab.save(&[], SAFE).is("PASS");
    assert!(!lab.path("cache").exists());
    lab.save(&["--evidence", "ev"], SAFE).is("PASS");
    lab.run(&["report", "ev"]).is("PASS");
    lab.run(&["replay", "ev"]).is("COULD-NOT-RUN").says("no finding");
}

#[test]
fn replay_can_keep_the_tree_and_try_a_new_recovery() {
    let (lab, _) = failed();
    lab.run(&["replay", "ev"]).finds(&["crash/lost-write/f", "crash/lost-rename/f"]);
    lab.run(&["replay", "ev", "2", "--keep-in", "kept"]).finds(&["crash/lost-rename/f"]);
    assert_eq!(
        ["kept/data/f", "kept/data/t", "kept/acks"].map(|name| lab.read(name)),
        ["old\n", "new\n", "saved\n"]
    );
    lab.run(&["replay", "ev", "2", "--keep-in", "kept"])
        .is("COULD-NOT-RUN")
        .says("a new directory");
    lab.run(&["replay", "ev", "2", "--recover", "[ ! -s t ] || mv t f"]).is("PASS");
    lab.run(&["replay", "ev", "2", "--check", "/no/such/check"]).is("COULD-NOT-RUN");
    lab.run(&["replay", "ev", "3"]).is("COULD-NOT-RUN").says("from 1 to 2");
    lab.run(&["verify", "ev"]).is("PASS");
}

#[test]
fn a_trace_is_explored_again_under_another_model_without_running_the_workload() {
    let lab = Lab::new();
    let check = r#"[ ! -s "$BROWNOUT_ACKS" ] || [ "$(cat g)" = new ]"#;
    lab.crash(&["--check", check, "--evidence", "ev"], "echo new > g; sync g; echo saved")
        .finds(&["crash/lost-create/g"]);
    lab.run(&["crash", "--trace", "ev", "--model", "ext4", "--evidence", "again"]).is("PASS");
    lab.run(&["crash", "--trace", "again", "--model", "posix"]).finds(&["crash/lost-create/g"]);
}

#[test]
fn every_kind_of_operation_comes_back_from_evidence_as_it_went_in() {
    let lab = Lab::new();
    let workload = "for s in writes sizes attributes syncs mappings aio_races names unnamed; do (mkdir $s; cd $s; echo old > old; \"$0\" $s); done";
    let setup = "echo old > old; mkdir sub; ln old sub/twin; ln -s old sub/link; truncate -s 1T sub/sparse; echo x >> sub/sparse";
    let first = lab.run(&[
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
        &lab.compile("calls"),
    ]);
    let second = lab.run(&["crash", "--seed", "1", "--trace", "ev", "--evidence", "again"]);
    assert_eq!(first.ids("fail"), second.ids("fail"));
    for name in ["trace.jsonl", "trace.bin", "trace.txt"] {
        assert_eq!(
            fs::read(lab.path("ev").join(name)).unwrap(),
            fs::read(lab.path("again").join(name)).unwrap(),
            "{name}"
        );
    }
}

#[test]
fn evidence_is_never_overwritten() {
    let (lab, _) = failed();
    lab.save(&["--evidence", "ev"], SAFE).is("COULD-NOT-RUN").says("never overwritten");
    lab.run(&["verify", "ev"]).is("PASS");
}

#[test]
fn verify_notices_any_change_to_any_file() {
    let (lab, _) = failed();
    for entry in fs::read_dir(lab.path("ev")).unwrap().map(Result::unwrap).collect::<Vec<_>>() {
        let (path, original) = (entry.path(), fs::read(entry.path()).unwrap());
        let mut flipped = original.clone();
        flipped[original.len() / 2] ^= 1;
        for changed in
            [flipped, [&original[..], b"\n"].concat(), original[..original.len() - 1].to_vec()]
        {
            fs::write(&path, changed).unwrap();
            lab.run(&["verify", "ev"]).is("FAIL");
        }
        fs::write(&path, original).unwrap();
    }
    lab.run(&["verify", "ev"]).is("PASS");
    fs::rename(lab.path("ev/trace.txt"), lab.path("ev/other")).unwrap();
    lab.run(&["verify", "ev"]).is("FAIL").says("trace.txt is missing").says("other was added");
}

const READERS: [&[&str]; 3] = [&["report", "ev"], &["replay", "ev"], &["crash", "--trace", "ev"]];

#[test]
fn truncated_evidence_could_not_run() {
    for name in ["events.jsonl", "trace.jsonl", "trace.bin", "manifest.json"] {
        let (lab, _) = failed();
        let file = fs::File::options().write(true).open(lab.path("ev").join(name)).unwrap();
        file.set_len(file.metadata().unwrap().len() / 2).unwrap();
        READERS.iter().for_each(|reader| {
            drop(lab.run(reader).is("COULD-NOT-RUN").says(name).says("Restore it"))
        });
    }
}

#[test]
fn newer_evidence_asks_for_a_newer_brownout() {
    for (name, format) in
        [("manifest.json", "manifest/"), ("events.jsonl", "events/"), ("trace.jsonl", "trace/")]
    {
        let (lab, _) = failed();
        let path = format!("ev/{name}");
        fs::write(
            lab.path(&path),
            lab.read(&path).replacen(
                &format!("brownout.{format}1"),
                &format!("brownout.{format}2"),
                1,
            ),
        )
        .unwrap();
        if name == "trace.jsonl" {
            fs::remove_file(lab.path("ev/manifest.json")).unwrap();
        }
        READERS
            .iter()
            .skip(usize::from(name == "trace.jsonl"))
            .for_each(|reader| drop(lab.run(reader).is("COULD-NOT-RUN").says("newer brownout")));
    }
}

#[test]
fn a_forged_trace_is_refused_and_leads_nowhere() {
    let (lab, _) = failed();
    fs::remove_file(lab.path("ev/manifest.json")).unwrap();
    let honest = lab.read("ev/trace.jsonl");
    for (from, to) in [
        (r#"[0,"t"]"#, r#"[0,"../escape"]"#),
        (r#""inode":2"#, r#""inode":77"#),
        (r#""offset":0"#, r#""offset":18446744073709551615"#),
        ("\"end\"\n", ""),
    ] {
        assert!(honest.contains(from));
        fs::write(lab.path("ev/trace.jsonl"), honest.replace(from, to)).unwrap();
        lab.run(&["crash", "--trace", "ev"]).is("COULD-NOT-RUN").says("damaged");
    }
}

#[test]
fn a_directory_that_is_not_evidence_could_not_run() {
    let lab = Lab::new();
    READERS
        .iter()
        .chain([&&["verify", "ev"][..]])
        .for_each(|reader| drop(lab.run(reader).is("COULD-NOT-RUN").says("--evidence")));
}

#[test]
fn overwriting_zeros_is_no_allocation_whether_live_copied_or_stored() {
    // On ext4, fdatasync of a plain overwrite leaves the journal, and so the rename, unsynced.
    let workload = "mv t f; printf x | dd of=wal conv=notrunc,fdatasync; echo saved";
    let lab = Lab::new();
    let setup = "echo old > f; echo new > t; head -c 2M /dev/zero > wal";
    assert!(
        lab.command("sh")
            .args(["-c", &format!("mkdir mine; cd mine; {setup}")])
            .status()
            .unwrap()
            .success()
    );
    lab.crash(
        &["--model", "ext4", "--from", "mine", "--check", CHECK, "--evidence", "ev"],
        workload,
    )
    .finds(&["crash/lost-rename/f"]);
    lab.run(&["replay", "ev"]).finds(&["crash/lost-rename/f"]);
}

#[test]
fn a_stored_trace_keeps_the_warnings_of_its_recording() {
    let lab = Lab::new();
    lab.save(&["--evidence", "ev"], &format!("echo x > {}; {SAFE}", lab.text("side"))).is("WARN");
    assert_eq!(
        lab.run(&["crash", "--trace", "ev"]).ids("warn"),
        ["crash/recording/outside-writes"]
    );
}

#[test]
fn a_report_may_not_go_inside_the_evidence() {
    Lab::new()
        .save(&["--evidence", "ev", "--junit", "ev/r.xml"], SAFE)
        .is("COULD-NOT-RUN")
        .says("beside it");
}
