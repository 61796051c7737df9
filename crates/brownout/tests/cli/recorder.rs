//! Every way to write, name, size or sync a file, and the operations that each must give.

mod verdicts;

use std::process::Command;

use crate::support::*;

/// Records `workload` and returns its operations without their numbers and callers.
#[track_caller]
fn operations(lab: &Lab, workload: &[&str]) -> Vec<String> {
    let _ = std::fs::remove_dir_all(lab.path("ev"));
    let ran = lab.run(
        &[
            &["crash", "--setup", "echo old > old", "--max-states", "2", "--evidence", "ev", "--"],
            workload,
        ]
        .concat(),
    );
    assert!(ran.ids("pass").contains(&"crash/recording"), "{}", ran.text);
    let words = |line: &str| {
        line.split("  ")
            .map(str::trim)
            .filter(|part| !part.is_empty())
            .skip(1)
            .take(2)
            .collect::<Vec<_>>()
            .join(" ")
    };
    lab.read("ev/trace.txt").lines().map(words).collect()
}

#[track_caller]
fn scenario(name: &str) -> Vec<String> {
    let lab = Lab::new();
    operations(&lab, &[&lab.compile("calls"), name])
}

#[track_caller]
fn gives(name: &str, expected: &str) {
    assert_eq!(scenario(name).join("; "), expected);
}

#[test]
fn writes_of_every_kind_land_at_their_offsets() {
    gives(
        "writes",
        "create f; write f [0..5]; write f [9..10]; write f [5..9]; write f [20..24]; write f [9..11]; write f [24..26]; \
         O_SYNC f [24..26]; write f [26..27]; write f [0..1]; O_SYNC f [0..1]",
    );
}

#[test]
fn offsets_are_shared_across_dup_fork_and_exec_and_descriptor_1_can_be_a_file() {
    gives("shared_offsets", "create f; write f [0..2]; write f [2..5]; write f [5..6]");
}

#[test]
fn copies_made_in_the_kernel_are_read_back() {
    gives("copies", "create f; sendfile f [0..3]; copy f [100..104]; create g; splice f [3..8]");
}

#[test]
fn sizes_and_holes() {
    gives(
        "sizes",
        "truncate old to 5000 bytes; truncate old to 3 bytes; fallocate old to 8192 bytes; fallocate old [1..2]; truncate old to 0 bytes",
    );
    assert!(scenario("reshapes").len() >= 5);
}

#[test]
fn names_of_every_kind() {
    gives(
        "names",
        "mkdir d; rename d -> e; create e/a; link b; symlink dangling -> e/c; create e/c; rename e/c <-> old; mknod fifo; bind socket; unlink b",
    );
}

#[test]
fn files_with_no_name_and_reused_inode_numbers() {
    gives(
        "unnamed",
        "create (unnamed file); write (unnamed file) [0..3]; link f; unlink old; write old [0..1]; create g; write g [0..2]",
    );
}

#[test]
fn attributes() {
    assert!(
        scenario("attributes").join("; ").starts_with("chmod old 0600; chmod old 0640; utime old")
    );
}

#[test]
fn only_syncs_that_succeed_on_this_filesystem_count() {
    gives(
        "syncs",
        "create f; fsync f; fdatasync .; sync_file_range f (promises nothing); syncfs (everything)",
    );
}

#[test]
fn stores_through_a_shared_mapping_are_ordered_with_syncs_and_acknowledgements() {
    let [third, fourth, end] = [2, 3, 4].map(|pages| pages * brownout_sys::page_bytes());
    let store = |at: u64| format!("store f [{at}..{}]", at + 512);
    let [first, second, last] = [fourth, third, third + 512].map(store);
    gives(
        "mappings",
        &format!(
            "create f; truncate f to {end} bytes; {first}; msync f [{fourth}..{end}]; {second}; stdout \"stored\"; {last}"
        ),
    );
}

#[test]
fn a_sync_covers_an_asynchronous_write_only_once_it_was_collected() {
    let lab = Lab::new();
    let calls = lab.compile("calls");
    let run = |name| {
        lab.run(&[
            "crash",
            "--setup",
            "echo old > old",
            "--check",
            &CHECK.replace("cat f", "cat old"),
            "--",
            &calls,
            name,
        ])
    };
    run("aio_waits").is("PASS");
    run("aio_races").finds(&["crash/lost-write/old"]);
}

#[test]
fn io_uring_is_refused_and_the_report_says_so() {
    let lab = Lab::new();
    lab.run(&["crash", "--", &lab.compile("calls"), "ring"]).says("this tests its fallback");
}

#[test]
fn racing_threads_are_recorded_in_the_order_that_they_took_effect() {
    assert_eq!(scenario("threads").len(), 1 + 6 * 50 * 3);
}

#[test]
fn calls_cut_short_by_an_exit_or_an_exec_are_not_missed() {
    let lab = Lab::new();
    let calls = lab.compile("calls");
    for _ in 0..10 {
        operations(&lab, &[&calls, "abandons"]);
        assert_eq!(
            operations(&lab, &[&calls, "thread_executes"]).last().unwrap(),
            "write g [0..6]"
        );
    }
}

#[test]
fn a_call_that_an_exit_interrupts_has_done_nothing() {
    gives("abandons_a_copy", "create f; write f [0..10]");
}

#[test]
fn a_stopped_process_stays_stopped() {
    gives("stops", "create first; create second");
}

#[test]
fn opening_a_pipe_holds_nobody_up() {
    let all = operations(
        &Lab::new(),
        &["sh", "-c", "mkfifo p; echo hi > p & sleep 0.1; cat p > got; wait"],
    );
    assert_eq!(all, ["mknod p", "create got", "write got [0..3]"]);
}

#[test]
fn a_file_that_is_moved_in_is_as_durable_as_it_was_outside() {
    let lab = Lab::new();
    let workload = |sync: &str| {
        format!("t={}; echo new > $t; {sync} mv $t f; sync .; echo saved", lab.text("draft"))
    };
    lab.save(&[], &workload("")).finds(&["crash/lost-write/f"]);
    lab.save(&[], &workload("sync $t;")).is("PASS");
    // Arriving durable is no sync: on ext4 it must not make the rename durable too.
    lab.save(&["--model", "ext4"], &workload("sync $t;").replace("sync .;", ""))
        .finds(&["crash/lost-rename/f"]);
}

#[test]
fn a_directory_that_is_moved_out_and_back_is_followed() {
    let lab = Lab::new();
    let away = lab.text("away");
    let all = operations(
        &lab,
        &[
            "sh",
            "-c",
            &format!(
                "mkdir d; echo 1 > d/a; mv d {away}; echo 22 >> {away}/a; mv {away} e; echo 3 >> e/a"
            ),
        ],
    );
    assert_eq!(all.last().unwrap(), "write e/a [5..7]");
}

#[test]
fn a_change_that_the_recorder_did_not_see_fails_the_proof_and_names_the_file() {
    for (meddling, difference) in [
        ("echo x > stranger", "\"stranger\" exists"),
        ("rm f", "\"f\" has gone"),
        ("echo oLd > f", "\"f\" differs from the trace at byte 1"),
        ("chmod 711 f", "\"f\" has mode 0711"),
    ] {
        let lab = Lab::new();
        let (there, done) = (lab.text("there"), lab.text("done"));
        let wait = |file: &str| {
            format!("for _ in $(seq 3000); do [ -s {file} ] && break; sleep 0.02; done")
        };
        let script =
            format!("{}; cd \"$(cat {there})\" && {meddling}; echo > {done}", wait(&there));
        let mut meddler = Command::new("sh").args(["-c", &script]).spawn().unwrap();
        lab.save(&[], &format!("echo a > t; pwd > {there}; {}", wait(&done)))
            .is("COULD-NOT-RUN")
            .says(difference);
        assert!(meddler.wait().unwrap().success());
    }
}

#[test]
fn writes_outside_the_data_directory_are_reported() {
    let lab = Lab::new();
    let ran = lab
        .save(&[], &format!("echo x > {}; echo x > /dev/null; {SAFE}", lab.text("side")))
        .is("WARN")
        .says(&lab.text("side"));
    assert_eq!(ran.ids("warn"), ["crash/recording/outside-writes"]);
}

#[test]
fn a_workload_that_touches_nothing_inside_could_not_run() {
    let lab = Lab::new();
    lab.save(&[], &format!("cat f > {}; sync f", lab.text("side")))
        .is("COULD-NOT-RUN")
        .says("changed nothing")
        .says(&lab.text("side"));
}

#[test]
fn a_program_that_buffers_a_pipe_is_heard_line_by_line() {
    // With a pipe for its stdout, sed would hold "saved" back until after the sync.
    let workload = r#"echo new > t; sync t; mv t f; { echo saved; sleep 0.3; sync .; } | sed -n p"#;
    Lab::new().save(&[], workload).finds(&["crash/lost-rename/f"]);
}

#[test]
fn acknowledgements_that_all_come_at_the_end_are_a_warning() {
    let ran = Lab::new().save(&[], &format!("{SAFE}; echo saved again")).is("WARN");
    assert_eq!(ran.ids("warn"), ["crash/recording/late-acknowledgements"]);
}

#[test]
fn code_that_cannot_be_recorded_is_refused() {
    let lab = Lab::new();
    // A kernel with no 32-bit support kills the program instead, which is refused too.
    let ran = lab.run(&["crash", "--", &lab.compile("calls"), "foreign"]).is("COULD-NOT-RUN");
    assert!(ran.text.contains("32-bit") || ran.text.contains("SIGSEGV"), "{}", ran.text);
}

#[test]
fn a_store_is_ordered_before_a_write_that_syncs_itself() {
    gives(
        "store_then_synced_write",
        "create log; store old [0..4]; write log [0..1]; O_SYNC log [0..1]",
    );
}

#[test]
fn processes_that_fight_over_a_lock_file_are_followed() {
    assert!(
        scenario("contended_lock").chunks(2).all(|pair| pair == ["create lock", "unlink lock"])
    );
}

#[test]
fn leaving_the_data_directory_makes_nothing_durable() {
    let lab = Lab::new();
    let away = lab.text("away");
    let round_trip = |inside: &str, outside: &str| {
        format!("echo new > t; {inside} mv t {away}; {outside} mv {away} f; sync .; echo saved")
    };
    lab.save(&[], &round_trip("", "")).is("FAIL");
    lab.save(&[], &round_trip("sync t;", "")).is("PASS");
    lab.save(&[], &round_trip("", &format!("sync {away};"))).is("PASS");
    lab.save(&[], &format!("echo new | dd of={away} oflag=sync; mv {away} f; sync .; echo saved"))
        .is("PASS");
    let options = ["--check", r#"[ ! -s "$BROWNOUT_ACKS" ] || grep -q new d/f"#];
    let staged = |synced: &str| {
        format!(
            "mkdir {away}; echo new > {away}/f; sync {away}/f {synced}; mv {away} d; sync .; echo saved"
        )
    };
    lab.crash(&options, &staged("")).is("FAIL");
    lab.crash(&options, &staged(&away)).is("PASS");
}

#[test]
fn one_late_acknowledgement_is_a_warning_if_a_pipe_may_have_held_it_back() {
    Lab::new()
        .save(&[], "echo new > t; sync t; mv t f; { echo saved; sync .; } | sort")
        .is("WARN")
        .says("through a pipe");
}
