//! `fs fuzz` of what runs in userspace, and `fs run`.

use super::lab;

/// Makes the first byte of the label an X, if a change is to an offset that ends in 3.
pub(crate) const REPAIR: &str = r#"repair = 'case $BROWNOUT_CHANGES in *3:*) printf X | dd of="$BROWNOUT_DEVICE" bs=1 seek=1144 conv=notrunc;; esac'"#;
pub(crate) const IS_MARKED: &str = r#"od -An -j 1144 -N 1 -c "$BROWNOUT_DEVICE" | grep -q X"#;

#[test]
fn a_kernels_driver_is_never_given_a_damaged_image_here() {
    let Some(lab) = lab(&[]) else { return };
    for line in [
        "fuzz ext4",
        "matrix ext4",
        "boot ext4",
        "crash ext4 --drop-flushes",
        "crash ext4 --atomic-unit 512",
    ] {
        lab.fs(line, &[]).is("COULD-NOT-RUN").says("Give --kernel");
    }
}

#[test]
fn a_checker_that_is_killed_is_a_finding_that_shrinks_and_replays() {
    let Some(lab) = lab(&[]) else { return };
    let check = format!(r#"if {IS_MARKED}; then kill -ABRT $$; fi; e2fsck -fn "$BROWNOUT_DEVICE""#);
    lab.describe("ext4", &format!("check = '{check}'\n{REPAIR}"));
    let ran = lab
        .fs("fuzz own.toml --checker --images 40 --evidence e", &[])
        .finds(&["fuzz/checker/sigabrt"]);
    let needed = ran.note("fuzz/checker/sigabrt", "it needs");
    assert!(
        needed.contains("3:") && !needed.contains(' ') && ran.count("images_refused_count") > 0
    );
    lab.run(&["replay", "e"]).finds(&["fuzz/checker/sigabrt"]);
    let image = ran.note("fuzz/checker/sigabrt", "image");
    let line = format!(
        "fuzz own.toml --checker --from e/seed.img --seed {} --index {}",
        ran.json["seed"],
        image.split(',').next().unwrap()
    );
    assert_eq!(lab.fs(&line, &[]).note("fuzz/checker/sigabrt", "image"), image);
}

#[test]
fn a_fuse_driver_that_dies_or_hangs_is_a_finding_and_one_that_takes_anything_is_blind() {
    let Some(lab) = lab(&["fuse2fs"]) else { return };
    assert!(
        lab.command("mkfs.ext4")
            .args(["-q", "-L", "sound", "seed.img", "4M"])
            .status()
            .unwrap()
            .success()
    );
    // The driver serves the undamaged image, and meets its fate if the volume's own is marked.
    let driver = r#"fuse2fs -f -o ro seed.img "$BROWNOUT_DIR" & until mountpoint -q "$BROWNOUT_DIR"; do sleep 0.01; done"#;
    let marks = r#"repair = '[ -z "$BROWNOUT_CHANGES" ] || printf X | dd of="$BROWNOUT_DEVICE" bs=1 seek=1144 conv=notrunc'"#;
    let line = "fuzz own.toml --from seed.img --images 1 --timeout 2s --expect known.toml";
    std::fs::write(
        lab.path("known.toml"),
        "version = 1\n[[expect]]\nid = 'fuzz/driver/hang'\nreason = 'planted'",
    )
    .unwrap();
    let fated = |fate: &str| {
        let mount = format!(
            r#"{IS_MARKED} || e2label "$BROWNOUT_DEVICE" || exit 1; {driver}; d=$!; if {IS_MARKED}; then kill -STOP $d; {fate} fi"#
        );
        lab.describe("fuse2fs", &format!("mount = '{mount}'\n{marks}"));
        lab.fs(line, &[])
    };
    // A shell that outlived the driver would reap it, and nobody else would learn its signal.
    let crash = "(while kill -0 $$; do sleep 0.01; done; kill -SEGV $d; kill -CONT $d) &";
    fated(crash).finds(&["fuzz/driver/sigsegv"]);
    assert_eq!(fated("").ids("expected"), ["fuzz/driver/hang"]);
    // A marked image disables the driver for as long as the file named `flag` exists.
    let wedging = |flag: &str| {
        let mount = format!(
            r#"! {IS_MARKED} || touch {flag}; test ! -e {flag} && e2label "$BROWNOUT_DEVICE" || exit 1; {driver}"#
        );
        lab.describe("fuse2fs", &format!("mount = '{mount}'\n{marks}"));
        lab.fs(line, &[])
    };
    wedging("wedged").is("COULD-NOT-RUN").says("even after a restart");
    // A restart gives the agent new scratch space.
    wedging(r#""$BROWNOUT_DIR.wedged""#).finds(&["fuzz/wedged"]);
    let magic_only = r#"od -An -j 1080 -N 2 -t x1 "$BROWNOUT_DEVICE" | grep -q "53 ef" || exit 1"#;
    lab.describe("fuse2fs", &format!("mount = '{magic_only}; {driver}'"));
    lab.fs(line, &[]).is("COULD-NOT-RUN").says("a wrong checksum in each header was mounted");
    lab.describe("fuse2fs", &format!("mount = '{driver}'"));
    lab.fs(line, &[]).is("COULD-NOT-RUN").says("whose headers are destroyed was mounted");
}

#[test]
fn an_exerciser_is_judged_by_its_status_and_then_its_volume_by_the_checker() {
    let Some(lab) = lab(&[]) else { return };
    let check =
        r#"e2fsck -fn "$BROWNOUT_DEVICE" && ! debugfs -R ls "$BROWNOUT_DEVICE" | grep stray"#;
    lab.describe("ext4", &format!("check = '{check}'"));
    let run = |script: &str| {
        let mut command = lab.command(crate::support::BROWNOUT);
        lab.finish(command.args([
            "fs",
            "run",
            "own.toml",
            "--json",
            "report.json",
            "--",
            "sh",
            "-c",
            script,
        ]))
    };
    run("mountpoint . && seq 9 > f && rm f").is("PASS").says("is a mountpoint");
    run("ls; sync; echo all passed").is("COULD-NOT-RUN").says("it tested nothing");
    run("touch f; exit 2").is("COULD-NOT-RUN").says("means that it could not run");
    run("echo torn; exit 3").finds(&["program/ending"]).says("torn");
    run("./absent").is("COULD-NOT-RUN");
    run("touch stray").finds(&["run/check"]);
    let ran = lab.run(&["posix", "--on", "ext4", "--include", "rmdir/*"]).is("PASS");
    assert!(ran.ids("pass").contains(&"volume/afterwards"));
}
