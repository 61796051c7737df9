//! Verdicts that depend on the fine print of a system call. Each faulty program has a sound twin.

use crate::support::*;

const SETUP: &str = r"head -c 16384 /dev/zero | tr '\0' o > f; echo moved > a";
/// `f` starts with its old or its new bytes, and with the new ones once they are acknowledged.
const STARTS_NEW: &str =
    r#"v=$(head -c 3 f); [ "$v" = new ] || { [ "$v" = ooo ] && [ ! -s "$BROWNOUT_ACKS" ]; }"#;

/// A lab with `sync_calls.c` built in it.
struct Calls {
    lab: Lab,
    program: String,
}

impl Calls {
    fn new(lab: Lab) -> Self {
        Self { program: lab.compile("sync_calls"), lab }
    }

    #[track_caller]
    fn run(&self, scenario: &str, check: &str, options: &[&str]) -> Ran {
        let mut command = self.lab.command(BROWNOUT);
        command.env("OUTSIDE", self.lab.path(""));
        command.args(["crash", "--json", "report.json", "--setup", SETUP, "--check", check]);
        self.lab.finish(command.args(options).args(["--", &self.program, scenario]))
    }

    /// Requires that each of `sound` passes [`STARTS_NEW`], and each of `faulty` loses a write.
    #[track_caller]
    fn judges(&self, sound: &[&str], faulty: &[&str]) {
        for scenario in sound {
            let ran = self.run(scenario, STARTS_NEW, &[]);
            assert_eq!(ran.verdict, "PASS", "{scenario}: {}", ran.text);
        }
        for scenario in faulty {
            let ran = self.run(scenario, STARTS_NEW, &[]);
            assert_eq!(ran.ids("fail"), ["crash/lost-write/f"], "{scenario}: {}", ran.text);
        }
    }
}

/// Whether the scratch space lets `script` succeed. Not every filesystem has every feature.
fn supports(lab: &Lab, script: &str, feature: &str) -> bool {
    let tried = lab.command("sh").args(["-ec", script]).output().unwrap();
    available(tried.status.success(), &format!("scratch space with {feature}"))
}

#[test]
fn msync_does_nothing_through_a_mapping_of_a_read_only_descriptor() {
    Calls::new(Lab::new()).judges(&["msync_read_only_protection"], &["msync_read_only_descriptor"]);
}

#[test]
fn a_range_sync_forces_the_log_only_for_changes_inside_its_range() {
    let calls = Calls::new(Lab::new());
    let check = r#"grep -qsx moved b || { grep -qx moved a && [ ! -s "$BROWNOUT_ACKS" ]; }"#;
    for model in ["ext4", "xfs"] {
        calls
            .run("range_sync_elsewhere", check, &["--model", model])
            .finds(&["crash/lost-rename/b"]);
        calls.run("range_sync_of_the_append", check, &["--model", model]).is("PASS");
    }
}

#[test]
fn stores_to_a_mapped_file_are_followed_when_it_is_moved_in() {
    Calls::new(Lab::new()).judges(
        &[
            "msynced_outside",
            "msynced_outside_long_ago",
            "stored_outside_and_synced_inside",
            "msynced_after_moving_in",
        ],
        &[
            "stored_outside",
            "stored_outside_long_ago",
            "stored_after_moving_in",
            "stored_while_moved_out",
        ],
    );
}

#[test]
fn an_asynchronous_write_ends_once_the_program_can_know_that_it_is_done() {
    Calls::new(Lab::new()).judges(
        &[
            "aio_reused",
            "aio_eventfd_read",
            "aio_destroyed",
            "aio_in_a_child_that_exits",
            "aio_after_main_has_exited",
        ],
        &["aio_reused_and_one_collected", "aio_eventfd_unread", "aio_synced_then_overwritten"],
    );
}

#[test]
fn an_asynchronous_write_that_fails_or_is_short_still_gets_a_verdict() {
    Calls::new(Lab::new()).judges(&["aio_failed_then_synced"], &["aio_failed"]);
}

#[test]
fn an_overwrite_can_show_at_its_old_offset_until_a_collapse_or_an_insertion_is_durable() {
    let calls = Calls::new(Lab::new());
    let probe = "head -c 8192 /dev/zero > probe; fallocate --collapse-range --length 4096 probe";
    if !has("fallocate") || !supports(&calls.lab, probe, "FALLOC_FL_COLLAPSE_RANGE") {
        return;
    }
    let only_at = |offset: u64| {
        format!(
            r#"at=$(grep -abo new f); [ "${{at:-{offset}:new}}" = {offset}:new ] && grep -q ooo f"#
        )
    };
    for (scenario, check) in [("collapse", only_at(0)), ("insert", only_at(16384))] {
        calls.run(scenario, &check, &["--evidence", scenario]).finds(&["crash/lost-shift/f"]);
        calls.lab.run(&["replay", scenario]).is("FAIL");
        calls.run(&format!("{scenario}_synced"), &check, &[]).is("PASS");
    }
}

#[test]
fn a_crash_can_stop_a_growing_fallocate_part_of_the_way() {
    let calls = Calls::new(Lab::new());
    let check = "case $(stat -c %s f) in 16384 | 1048576) ;; *) exit 1 ;; esac";
    calls.run("grow_by_fallocate", check, &["--evidence", "e"]).finds(&["crash/torn-resize/f"]);
    calls.lab.run(&["replay", "e"]).is("FAIL");
    calls.run("grow_by_fallocate", check, &["--model", "xfs"]).is("PASS");
    calls.run("grow_by_truncate", check, &[]).is("PASS");
}

#[test]
fn a_fallocate_that_fails_after_growing_the_file_still_gets_a_verdict() {
    let Some(lab) = crate::fs::lab(&[]) else { return };
    let ran =
        Calls::new(lab).run("fallocate_fails", STARTS_NEW, &["--on", "ext4", "--size", "32M"]);
    assert_eq!(ran.is("PASS").count("states_outside_model_count"), 0);
}

#[test]
fn a_write_with_rwf_atomic_is_never_torn() {
    let Some(lab) = crate::fs::lab(&["mkfs.xfs"]) else { return };
    let calls = Calls::new(lab);
    // XFS makes such writes on any disk from Linux 6.16 on. The mount ends with its namespace.
    let script = r#"truncate -s 300M xfs.img; mkfs.xfs -q xfs.img; mkdir xfs; mount -o loop xfs.img xfs
        cd xfs; sh -c "$2"; "$1" untorn_write || exit 3
        for scenario in untorn_write direct_write; do
            "$0" crash --scratch . --setup "$2" --check "$3" -- "$1" $scenario | tail -n 1
        done"#;
    let check = r#"[ "$(tr -s on < f)" = n ] || [ "$(tr -s on < f)" = o ]"#;
    let mut command = calls.lab.command("unshare");
    command.args(["--mount", "sh", "-ec", script, BROWNOUT, &calls.program, SETUP, check]);
    let output = command.output().unwrap();
    if available(output.status.code() != Some(3), "a kernel whose XFS takes RWF_ATOMIC") {
        let said = String::from_utf8_lossy(&output.stdout);
        assert_eq!(said, "done\nbrownout: RESULT PASS\nbrownout: RESULT FAIL\n", "{output:?}");
    }
}

fn lab_with_inode_flags() -> Option<Lab> {
    let lab = Lab::new();
    let probe = "mkdir probe; chattr +S +D probe";
    (has("chattr") && supports(&lab, probe, "chattr +S and +D")).then_some(lab)
}

#[test]
fn a_file_with_the_sync_flag_syncs_its_writes() {
    let Some(lab) = lab_with_inode_flags() else { return };
    let overwrite = "echo new | dd of=f conv=notrunc status=none; echo saved";
    lab.save(&[], &format!("chattr +S f; {overwrite}")).is("PASS");
    lab.save(&[], &format!("chattr +S f; chattr -S f; {overwrite}")).is("FAIL");
    // The flag comes along from the user's directory, and is there again in each later run.
    assert!(supports(&lab, "mkdir from; echo old > from/f; chattr +S from/f", "chattr +S"));
    let options = ["--from", "from", "--check", CHECK, "--inject", "eintr"];
    lab.crash(&options, &format!("set -e; {overwrite}")).is("PASS");
}

#[test]
fn a_directory_with_either_flag_syncs_its_entries_except_on_xfs_and_btrfs() {
    let Some(lab) = lab_with_inode_flags() else { return };
    let flagged = format!("chattr +D .; {NO_DIRECTORY_SYNC}");
    lab.save(&[], &flagged).is("PASS");
    lab.save(&["--model", "btrfs", "--evidence", "e"], &flagged).finds(&["crash/lost-rename/f"]);
    lab.run(&["replay", "e"]).is("FAIL");
    lab.save(&[], &format!("chattr +D .; {NO_SYNC}")).finds(&["crash/lost-write/f"]);
    // A new file inherits `+S`.
    lab.save(&[], &format!("chattr +S .; {NO_SYNC}")).is("PASS");
}

#[test]
fn flags_on_the_scratch_space_hide_nothing() {
    let Some(lab) = lab_with_inode_flags() else { return };
    lab.save(&["--scratch", "probe"], NO_DIRECTORY_SYNC).finds(&["crash/lost-rename/f"]);
}

#[test]
fn faults_reach_a_program_that_finds_its_data_through_a_link() {
    let lab = Lab::new();
    let (dir, file) = (lab.text("dir"), lab.text("file"));
    let setup = format!(r#"echo old > f; ln -sfn "$PWD" {dir}; ln -sfn dir/t {file}"#);
    let options = ["--setup", &setup, "--check", CHECK, "--inject", "eio"];
    let save = |on_failure: &str| {
        format!(
            "set -e; echo new > {file}; sync {file}; mv {dir}/t {dir}/f {on_failure}; sync {dir}/; echo saved"
        )
    };
    lab.crash(&options, &save("")).is("PASS");
    lab.crash(&options, &save("|| true")).is("FAIL").says("fails with EIO");
}
