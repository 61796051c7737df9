//! Verdicts that depend on the exact semantics of a system call. Each faulty program is paired with
//! a correct variant.

use crate::support::*;

const SETUP: &str = r"head -c 16384 /dev/zero | tr '\0' o > f; echo moved > a";
/// A check command: `f` starts with its old or new bytes, and with the new ones once acknowledged.
const STARTS_NEW: &str =
    r#"v=$(head -c 3 f); [ "$v" = new ] || { [ "$v" = ooo ] && [ ! -s "$BROWNOUT_ACKS" ]; }"#;

/// A test directory in which `sync_calls.c` has been compiled.
struct SyncCalls {
    env: TestEnv,
    program: String,
}

impl SyncCalls {
    fn new(env: TestEnv) -> Self {
        Self { program: env.compile("sync_calls"), env }
    }

    #[track_caller]
    fn run(&self, scenario: &str, check: &str, options: &[&str]) -> RunOutput {
        let mut command = self.env.command(BROWNOUT);
        command.env("OUTSIDE", self.env.path(""));
        command.args(["crash", "--json", "report.json", "--setup", SETUP, "--check", check]);
        self.env.run_command(command.args(options).args(["--", &self.program, scenario]))
    }

    /// Asserts that each `correct` scenario passes [`STARTS_NEW`], and each `faulty` one loses a
    /// write.
    #[track_caller]
    fn assert_verdicts(&self, correct: &[&str], faulty: &[&str]) {
        for scenario in correct {
            let ran = self.run(scenario, STARTS_NEW, &[]);
            assert_eq!(ran.verdict, "PASS", "{scenario}: {}", ran.text);
        }
        for scenario in faulty {
            let ran = self.run(scenario, STARTS_NEW, &[]);
            assert_eq!(ran.ids("fail"), ["crash/lost-write/f"], "{scenario}: {}", ran.text);
        }
    }
}

/// Whether `script` succeeds in the scratch space. Not every filesystem has every feature.
fn supports(env: &TestEnv, script: &str, feature: &str) -> bool {
    let tried = env.command("sh").args(["-ec", script]).output().unwrap();
    is_available(tried.status.success(), &format!("scratch space with {feature}"))
}

#[test]
fn msync_does_nothing_through_a_mapping_of_a_read_only_descriptor() {
    SyncCalls::new(TestEnv::new())
        .assert_verdicts(&["msync_read_only_protection"], &["msync_read_only_descriptor"]);
}

#[test]
fn a_range_sync_forces_the_log_only_for_changes_inside_its_range() {
    let calls = SyncCalls::new(TestEnv::new());
    let check = r#"grep -qsx moved b || { grep -qx moved a && [ ! -s "$BROWNOUT_ACKS" ]; }"#;
    for model in ["ext4", "xfs"] {
        calls
            .run("range_sync_elsewhere", check, &["--model", model])
            .fails_with(&["crash/lost-rename/b"]);
        calls.run("range_sync_of_the_append", check, &["--model", model]).is("PASS");
    }
}

#[test]
fn stores_to_a_mapped_file_are_recorded_when_it_is_moved_in() {
    SyncCalls::new(TestEnv::new()).assert_verdicts(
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
    SyncCalls::new(TestEnv::new()).assert_verdicts(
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
    SyncCalls::new(TestEnv::new()).assert_verdicts(&["aio_failed_then_synced"], &["aio_failed"]);
}

#[test]
fn an_overwrite_can_show_at_its_old_offset_until_a_collapse_or_an_insertion_is_durable() {
    let calls = SyncCalls::new(TestEnv::new());
    let probe = "head -c 8192 /dev/zero > probe; fallocate --collapse-range --length 4096 probe";
    if !has_program("fallocate") || !supports(&calls.env, probe, "FALLOC_FL_COLLAPSE_RANGE") {
        return;
    }
    let only_at = |offset: u64| {
        format!(
            r#"at=$(grep -abo new f); [ "${{at:-{offset}:new}}" = {offset}:new ] && grep -q ooo f"#
        )
    };
    for (scenario, check) in [("collapse", only_at(0)), ("insert", only_at(16384))] {
        calls.run(scenario, &check, &["--evidence", scenario]).fails_with(&["crash/lost-shift/f"]);
        calls.env.run(&["replay", scenario]).is("FAIL");
        calls.run(&format!("{scenario}_synced"), &check, &[]).is("PASS");
    }
}

#[test]
fn a_crash_can_stop_a_growing_fallocate_part_of_the_way() {
    let calls = SyncCalls::new(TestEnv::new());
    let check = "case $(stat -c %s f) in 16384 | 1048576) ;; *) exit 1 ;; esac";
    calls
        .run("grow_by_fallocate", check, &["--evidence", "e"])
        .fails_with(&["crash/torn-resize/f"]);
    calls.env.run(&["replay", "e"]).is("FAIL");
    calls.run("grow_by_fallocate", check, &["--model", "xfs"]).is("PASS");
    calls.run("grow_by_truncate", check, &[]).is("PASS");
}

#[test]
fn a_fallocate_that_fails_after_growing_the_file_still_gets_a_verdict() {
    let Some(env) = crate::fs::root_env(&[]) else { return };
    let ran =
        SyncCalls::new(env).run("fallocate_fails", STARTS_NEW, &["--on", "ext4", "--size", "32M"]);
    assert_eq!(ran.is("PASS").count("states_outside_model_count"), 0);
}

#[test]
fn a_write_with_rwf_atomic_is_never_torn() {
    let Some(env) = crate::fs::root_env(&["mkfs.xfs"]) else { return };
    let calls = SyncCalls::new(env);
    // XFS supports atomic writes on any disk since Linux 6.16. The mount ends with its namespace.
    let script = r#"truncate -s 300M xfs.img; mkfs.xfs -q xfs.img; mkdir xfs; mount -o loop xfs.img xfs
        cd xfs; sh -c "$2"; "$1" untorn_write || exit 3
        for scenario in untorn_write direct_write; do
            "$0" crash --scratch . --setup "$2" --check "$3" -- "$1" $scenario | tail -n 1
        done"#;
    let check = r#"[ "$(tr -s on < f)" = n ] || [ "$(tr -s on < f)" = o ]"#;
    let mut command = calls.env.command("unshare");
    command.args(["--mount", "sh", "-ec", script, BROWNOUT, &calls.program, SETUP, check]);
    let output = command.output().unwrap();
    if is_available(output.status.code() != Some(3), "a kernel whose XFS takes RWF_ATOMIC") {
        let stdout = String::from_utf8_lossy(&output.stdout);
        assert_eq!(stdout, "done\nbrownout: RESULT PASS\nbrownout: RESULT FAIL\n", "{output:?}");
    }
}

fn env_with_inode_flags() -> Option<TestEnv> {
    let env = TestEnv::new();
    let probe = "mkdir probe; chattr +S +D probe";
    (has_program("chattr") && supports(&env, probe, "chattr +S and +D")).then_some(env)
}

#[test]
fn a_file_with_the_sync_flag_syncs_its_writes() {
    let Some(env) = env_with_inode_flags() else { return };
    let overwrite = "echo new | dd of=f conv=notrunc status=none; echo saved";
    env.crash_save(&[], &format!("chattr +S f; {overwrite}")).is("PASS");
    env.crash_save(&[], &format!("chattr +S f; chattr -S f; {overwrite}")).is("FAIL");
    // The flag is copied from the user's directory, and is restored for each later run.
    assert!(supports(&env, "mkdir from; echo old > from/f; chattr +S from/f", "chattr +S"));
    let options = ["--from", "from", "--check", CHECK, "--inject", "eintr"];
    env.crash(&options, &format!("set -e; {overwrite}")).is("PASS");
}

#[test]
fn a_directory_with_either_flag_syncs_its_entries_except_on_xfs_and_btrfs() {
    let Some(env) = env_with_inode_flags() else { return };
    let flagged = format!("chattr +D .; {NO_DIRECTORY_SYNC}");
    env.crash_save(&[], &flagged).is("PASS");
    env.crash_save(&["--model", "btrfs", "--evidence", "e"], &flagged)
        .fails_with(&["crash/lost-rename/f"]);
    env.run(&["replay", "e"]).is("FAIL");
    env.crash_save(&[], &format!("chattr +D .; {NO_SYNC}")).fails_with(&["crash/lost-write/f"]);
    // A new file inherits `+S`.
    env.crash_save(&[], &format!("chattr +S .; {NO_SYNC}")).is("PASS");
}

#[test]
fn sync_flags_on_the_scratch_directory_do_not_hide_a_missing_sync() {
    let Some(env) = env_with_inode_flags() else { return };
    env.crash_save(&["--scratch", "probe"], NO_DIRECTORY_SYNC).fails_with(&["crash/lost-rename/f"]);
}

#[test]
fn faults_reach_a_program_that_finds_its_data_through_a_link() {
    let env = TestEnv::new();
    let (dir, file) = (env.path_string("dir"), env.path_string("file"));
    let setup = format!(r#"echo old > f; ln -sfn "$PWD" {dir}; ln -sfn dir/t {file}"#);
    let options = ["--setup", &setup, "--check", CHECK, "--inject", "eio"];
    let save = |on_failure: &str| {
        format!(
            "set -e; echo new > {file}; sync {file}; mv {dir}/t {dir}/f {on_failure}; sync {dir}/; echo saved"
        )
    };
    env.crash(&options, &save("")).is("PASS");
    env.crash(&options, &save("|| true")).is("FAIL").says("fails with EIO");
}
