//! Tests of `fs fuzz` with userspace drivers and checkers, and of `fs run`.

use super::root_env;
use crate::snapshot::assert_snapshot;

/// A `repair` command that marks an image, by starting its label with X, if a mutation's offset
/// ends in 3.
pub(crate) const MARKING_REPAIR: &str = r#"repair = 'case $BROWNOUT_CHANGES in *3:*) printf X | dd of="$BROWNOUT_DEVICE" bs=1 seek=1144 conv=notrunc;; esac'"#;
/// A shell command that succeeds if the image has been marked.
pub(crate) const IS_MARKED: &str = r#"od -An -j 1144 -N 1 -c "$BROWNOUT_DEVICE" | grep -q X"#;

#[test]
fn a_kernel_driver_never_gets_a_damaged_image_on_the_host() {
    let Some(env) = root_env(&[]) else { return };
    let lines = [
        "fuzz ext4",
        "matrix ext4",
        "boot ext4",
        "crash ext4 --drop-flushes",
        "crash ext4 --atomic-unit 512",
    ];
    assert_snapshot(&lines.map(|line| env.fs(line, &[]).is("COULD-NOT-RUN").problems()).join("\n"));
}

#[test]
fn a_checker_that_is_killed_is_a_finding_that_shrinks_and_replays() {
    let Some(env) = root_env(&[]) else { return };
    let check = format!(r#"if {IS_MARKED}; then kill -ABRT $$; fi; e2fsck -fn "$BROWNOUT_DEVICE""#);
    env.write_description("ext4", &format!("check = '{check}'\n{MARKING_REPAIR}"));
    let ran = env
        .fs("fuzz own.toml --checker --images 30 --seed 1 --evidence e", &[])
        .fails_with(&["fuzz/checker/sigabrt"]);
    let needed = ran.note("fuzz/checker/sigabrt", "it needs");
    assert!(
        needed.contains("3:") && !needed.contains(' ') && ran.count("images_refused_count") > 0
    );
    env.run(&["replay", "e"]).fails_with(&["fuzz/checker/sigabrt"]);
    let image = ran.note("fuzz/checker/sigabrt", "image");
    let line = format!(
        "fuzz own.toml --checker --from e/seed.img --seed {} --index {}",
        ran.json["seed"],
        image.split(',').next().unwrap()
    );
    assert_eq!(env.fs(&line, &[]).note("fuzz/checker/sigabrt", "image"), image);
}

#[test]
fn a_fuse_driver_that_dies_or_hangs_fails_and_a_lax_one_fails_the_controls() {
    let Some(env) = root_env(&["fuse2fs"]) else { return };
    assert!(
        env.command("mkfs.ext4")
            .args(["-q", "-L", "sound", "seed.img", "4M"])
            .status()
            .unwrap()
            .success()
    );
    // The driver always serves the undamaged image, and gets a planted fault if the fuzzed image is
    // marked.
    let driver = r#"fuse2fs -f -o ro seed.img "$BROWNOUT_DIR" & until mountpoint -q "$BROWNOUT_DIR"; do sleep 0.01; done"#;
    let marks = r#"repair = '[ -z "$BROWNOUT_CHANGES" ] || printf X | dd of="$BROWNOUT_DEVICE" bs=1 seek=1144 conv=notrunc'"#;
    let line = "fuzz own.toml --from seed.img --images 1 --expect known.toml";
    std::fs::write(
        env.path("known.toml"),
        "version = 1\n[[expect]]\nid = 'fuzz/driver/hang'\nreason = 'planted'",
    )
    .unwrap();
    let run_with_fault = |fault: &str| {
        let mount = format!(
            r#"{IS_MARKED} || e2label "$BROWNOUT_DEVICE" || exit 1; {driver}; d=$!; if {IS_MARKED}; then kill -STOP $d; {fault} fi"#
        );
        env.write_description("fuse2fs", &format!("mount = '{mount}'\n{marks}"));
        env.fs(line, &["--timeout", if fault.is_empty() { "8s" } else { "60s" }])
    };
    // Crash the driver after the shell exits. The shell would otherwise reap it and hide the
    // signal.
    let crash = "(while kill -0 $$; do sleep 0.01; done; kill -SEGV $d; kill -CONT $d) &";
    run_with_fault(crash).fails_with(&["fuzz/driver/sigsegv"]);
    assert_eq!(run_with_fault("").ids("expected"), ["fuzz/driver/hang"]);
    // A marked image disables the driver for as long as the file named `flag` exists.
    let wedging = |flag: &str| {
        let mount = format!(
            r#"! {IS_MARKED} || touch {flag}; test ! -e {flag} && e2label "$BROWNOUT_DEVICE" || exit 1; {driver}"#
        );
        env.write_description("fuse2fs", &format!("mount = '{mount}'\n{marks}"));
        env.fs(line, &["--timeout", "60s"])
    };
    wedging("wedged").is("COULD-NOT-RUN").snapshot();
    // A restarted engine has a new scratch directory, so this flag file disappears.
    wedging(r#""$BROWNOUT_DIR.wedged""#).fails_with(&["fuzz/wedged"]).snapshot_headlines();
    let magic_only = r#"od -An -j 1080 -N 2 -t x1 "$BROWNOUT_DEVICE" | grep -q "53 ef" || exit 1"#;
    env.write_description("fuse2fs", &format!("mount = '{magic_only}; {driver}'"));
    env.fs(line, &[]).is("COULD-NOT-RUN").snapshot();
    env.write_description("fuse2fs", &format!("mount = '{driver}'"));
    env.fs(line, &[]).is("COULD-NOT-RUN").snapshot();
}

#[test]
fn fs_run_checks_the_exit_status_and_then_the_volume() {
    let Some(env) = root_env(&[]) else { return };
    let check =
        r#"e2fsck -fn "$BROWNOUT_DEVICE" && ! debugfs -R ls "$BROWNOUT_DEVICE" | grep stray"#;
    env.write_description("ext4", &format!("check = '{check}'"));
    let results = [
        env.fs_run("seq 9 > f && rm f && mountpoint -q . && echo done").is("PASS"),
        env.fs_run("echo all passed").is("COULD-NOT-RUN"),
        env.fs_run("touch f; exit 2").is("COULD-NOT-RUN"),
        env.fs_run("echo torn; exit 3").fails_with(&["program/ending"]),
    ];
    assert_snapshot(&results.map(|ran| ran.checks(&["program/"])).join("\n"));
    env.fs_run("./absent").is("COULD-NOT-RUN");
    env.fs_run("touch stray").fails_with(&["run/check"]);
    let ran = env.run(&["posix", "--on", "ext4", "--include", "rmdir/*"]).is("PASS");
    assert!(ran.ids("pass").contains(&"volume/afterwards"));
}
