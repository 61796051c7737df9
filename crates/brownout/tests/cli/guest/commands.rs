//! Runs each command that accepts `--kernel` in a guest, on ext4.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};

use super::{GUEST_ARGS, guest_env};
use crate::logging::is_logged_by_a_child;
use crate::support::{BROWNOUT, is_root};

#[test]
fn an_ordinary_user_fuzzes_ext4() {
    let Some(env) = guest_env().filter(|_| is_root()) else { return };
    // The unprivileged user needs readable copies of the binary and the kernel, and an empty cache.
    fs::remove_dir_all(env.path("cache")).unwrap();
    for (from, to) in [(env.path("kernel.deb"), "own.deb"), (BROWNOUT.into(), "brownout")] {
        assert!(env.command("cp").arg(from).arg(to).status().unwrap().success());
    }
    for dir in ["", "tmp"] {
        fs::set_permissions(env.path(dir), Permissions::from_mode(0o777)).unwrap();
    }
    let mut command = env.command("setpriv");
    command.args(["--reuid=65534", "--regid=65534", "--clear-groups", "./brownout"]);
    let line = "fs fuzz ext4 --kernel own.deb --images 12 --write --seed 1 --json report.json";
    command.args(line.split(' '));
    let ran =
        env.run_command(command.args(&GUEST_ARGS[2..]).env("PATH", "/usr/bin:/bin")).is("PASS");
    assert!(ran.count("images_count") == 12 && ran.count("guest_boots_count") == 1);
    assert!(ran.count("images_refused_count") + ran.count("images_with_errors_count") > 0);
}

#[test]
fn without_barriers_only_the_power_cell_of_the_matrix_fails() {
    let Some(env) = guest_env() else { return };
    let ran = env
        .run_in_guest(
            "fs matrix ext4 --peer none --repeat 1 --mount-options nobarrier --evidence e",
            &[],
        )
        .is("FAIL");
    assert!(
        matches!(ran.ids("fail")[..], [id] if id.starts_with("matrix/power/ext4/")),
        "{}",
        ran.text
    );
    assert!(["matrix/kill", "matrix/panic"].iter().all(|id| ran.ids("pass").contains(id)));
    assert!(ran.count("cells_skipped_count") == 1 && ran.count("writes_dropped_count") > 0);
    let again = env.run(&["replay", "e", "1"]).is("FAIL");
    assert!(
        again.ids("fail")[0].starts_with("matrix/power/ext4/") && again.count("cuts_count") == 1
    );
}

#[test]
fn the_matrix_checks_an_image_before_recovery_and_a_crashing_peer_is_could_not_run() {
    let Some(env) = guest_env() else { return };
    // The checker rejects the first image that has the writer's files. The peer crashes on every
    // such image.
    let is_written = r#"debugfs -R ls "$BROWNOUT_DEVICE" | grep -qw d0"#;
    let check = format!(
        r#"check = '{is_written} && mkdir "$BROWNOUT_DIR.once" && exit 1; e2fsck -fn "$BROWNOUT_DEVICE"'"#
    );
    let mount = r#"mount -t ext4 -o "$BROWNOUT_OPTIONS" "$BROWNOUT_DEVICE" "$BROWNOUT_DIR""#;
    env.write_description(
        "ext4",
        &format!("name = 'peer'\nmount = '{is_written} && kill -SEGV $$; {mount}'"),
    );
    fs::rename(env.path("own.toml"), env.path("peer.toml")).unwrap();
    env.write_description("ext4", &check);
    let ran = env.run_in_guest("fs matrix own.toml --peer peer.toml --cells kill,torn", &[]);
    let ran = ran.fails_with(&["matrix/kill/ext4/check-before-recovery"]);
    assert_eq!(ran.ids("could-not-run"), ["matrix/kill/peer/driver/sigsegv", "matrix/torn"]);
}

#[test]
fn a_guest_boots_from_ext4() {
    let Some(env) = guest_env() else { return };
    let ran = env.run_in_guest("fs boot ext4", &[]).is("PASS");
    assert!(
        ["control/label", "boot/read-only", "boot/afterwards"]
            .iter()
            .all(|id| ran.ids("pass").contains(id))
    );
}

#[test]
fn a_root_that_cannot_execute_init_is_a_finding_that_replays() {
    let Some(env) = guest_env() else { return };
    let ran = env.run_in_guest("fs boot ext4 --mount-options noexec --evidence e", &[]).is("FAIL");
    assert!(matches!(ran.ids("fail")[..], [id] if id.starts_with("boot/")), "{}", ran.text);
    env.run(&["replay", "e", "1"]).fails_with(&ran.ids("fail"));
}

#[test]
fn a_damaged_fixture_is_mounted_in_a_guest() {
    let Some(env) = guest_env() else { return };
    let image = fs::File::create(env.path("f.img")).unwrap();
    image.set_len(1 << 30).unwrap();
    assert!(env.command("mkfs.ext4").args(["-q", "f.img"]).status().unwrap().success());
    assert!(env.command("cp").args(["f.img", "sound.img"]).status().unwrap().success());
    image.write_all_at(&[0; 2], 1080).unwrap();
    for name in ["f.manifest", "sound.manifest"] {
        fs::write(env.path(name), "# refuse").unwrap();
    }
    let ran = env.run_in_guest("fs fixtures ext4 f.manifest sound.manifest", &[]);
    assert!(ran.fails_with(&["fixtures/sound/refusal"]).ids("pass").contains(&"fixtures/f"));
}

#[test]
fn after_a_kernel_panic_the_next_repeat_gets_a_new_boot() {
    let Some(env) = guest_env() else { return };
    env.script(
        "exerciser",
        r#"seq 9 > f; [ "$BROWNOUT_SEED" = 2 ] || echo c > /proc/sysrq-trigger; wc -l f"#,
    );
    let ran = env.run_in_guest("fs run ext4 --seed 1 --repeat 2", &["--", "./exerciser"]);
    let ran = ran
        .fails_with(&["kernel/panic/sysrq_handle_crash"])
        .says("running ./exerciser")
        .says("9 f");
    assert_eq!((ran.count("runs_failed_count"), ran.count("runs_passed_count")), (1, 1));
}

#[test]
fn scsi_debug_is_soaked_with_scsi_commands_and_a_change_of_medium() {
    let Some(env) = guest_env() else { return };
    let hook = r#"if [ "$1" = eject ]; then echo offline; else echo running; fi > /sys/block/sda/device/state"#;
    let more = ["--module", "scsi_debug removable=1", "-H", hook];
    let ran = env
        .run_in_guest(
            "soak /dev/sda -d -r 0,1K --operations 50 -w 1 -W 60 -X -R --save-fingerprint pins",
            &more,
        )
        .is("WARN");
    assert_eq!(ran.ids("warn"), ["media/announcement"]);
    assert!(ran.ids("pass").contains(&"audit/medium") && env.read("pins").contains("media-change"));
}

#[test]
fn a_benchmark_in_a_guest_is_reported_once_and_its_log_and_evidence_reach_the_host() {
    let Some(env) = guest_env() else { return };
    let mut command = env.command(BROWNOUT);
    command
        .args("bench --baseline true --candidate false --evidence e".split(' '))
        .args(GUEST_ARGS);
    let ran = env.run_command(command.env("BROWNOUT_LOG", "debug")).is("COULD-NOT-RUN");
    assert!(is_logged_by_a_child(&ran, "running a command"), "{}", ran.text);
    assert!(env.path("e/campaign.json").exists() && env.path("e/console.log").exists());
    assert_eq!(ran.says("exited with status 1").text.matches("brownout: RESULT").count(), 1);
}
