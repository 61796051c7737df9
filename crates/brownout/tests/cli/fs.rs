//! `brownout fs` and `crash --on`, on loop devices that each run makes.

mod crash;
mod fixtures;
mod floor;
mod full;
pub(crate) mod fuzz;
mod real;
mod safety;

use std::fs;

use crate::posix::FaultFs;
use crate::support::{BROWNOUT, Lab, Ran, has, is_root};

/// A lab, if this is root and has `programs` beside those of ext4.
pub(crate) fn lab(programs: &[&str]) -> Option<Lab> {
    (is_root() && ["mkfs.ext4"].iter().chain(programs).all(|program| has(program))).then(Lab::new)
}

impl Lab {
    /// `brownout fs`, with the words of `line` and then `more`.
    #[track_caller]
    pub(crate) fn fs(&self, line: &str, more: &[&str]) -> Ran {
        let mut command = self.command(BROWNOUT);
        self.finish(
            command.arg("fs").args(line.split(' ')).args(more).args(["--json", "report.json"]),
        )
    }

    /// Writes `own.toml`: the description of `name`, with `keys` in the place of its own.
    pub(crate) fn describe(&self, name: &str, keys: &str) {
        let text = self.command(BROWNOUT).args(["fs", "describe", name]).output().unwrap().stdout;
        let is_replaced =
            |line: &str| keys.lines().any(|key| key.split(' ').next() == line.split(' ').next());
        let text = String::from_utf8(text).unwrap();
        let kept: Vec<&str> = text.lines().filter(|line| !is_replaced(line)).collect();
        fs::write(self.path("own.toml"), format!("{keys}\n{}", kept.join("\n"))).unwrap();
    }

    /// Writes `own.toml`: ext4, with `script` run in the volume after each mount.
    fn mount_then(&self, script: &str) {
        let mount = r#"mount -t ext4 -o "$BROWNOUT_OPTIONS" "$BROWNOUT_DEVICE" "$BROWNOUT_DIR""#;
        self.describe(
            "ext4",
            &format!(r#"mount = '{mount} && cd "$BROWNOUT_DIR" && {{ {script}; }}'"#),
        );
    }
}

impl FaultFs {
    /// Describes faultfs, with `fault`, on top of ext4.
    fn describe(&self, fault: &str) {
        let mount = format!(
            r#"under=$BROWNOUT_DIR.under; mkdir -p "$under" && mount -t ext4 -o "$BROWNOUT_OPTIONS" "$BROWNOUT_DEVICE" "$under" && {{ (./faultfs "$under" "$BROWNOUT_DIR" {fault}; umount "$under") & }}"#
        );
        self.0.describe(
            "ext4",
            &format!(
                "mount = '{mount}'\nmodel = 'posix'\nlacks = ['syncfs', 'freeze', 'direct-io']"
            ),
        );
    }
}

impl Ran {
    /// Asserts the verdict of a run that `--min-coverage` allows to end below the floor.
    #[track_caller]
    pub(crate) fn passes_below_the_floor(self) -> Self {
        assert_eq!(self.ids("warn"), ["coverage/floor"], "{}", self.text);
        self.is("WARN")
    }
}

#[test]
fn a_tree_is_made_churned_and_counted_and_a_real_one_is_compared_beside_the_references() {
    let Some(lab) = lab(&["mkfs.btrfs", "mksquashfs", "mkfs.erofs"]) else { return };
    let ran = lab.fs("tree btrfs --files 2500", &[]).is("PASS");
    assert!(ran.count("files_count") == 2500 && ran.ids("pass").contains(&"tree/snapshot"));
    let made =
        "mkdir -p t/d && seq 9999 > t/a && ln t/a t/d/b && ln -s ../a t/d/c && chmod 751 t/a";
    assert!(lab.command("sh").args(["-c", made]).status().unwrap().success());
    let ran = lab.fs("tree ext4 --from t", &[]).is("PASS");
    assert!(
        ["tree/copy", "tree/squashfs", "tree/erofs"].iter().all(|id| ran.ids("pass").contains(id))
    );
    fs::create_dir(lab.path("empty")).unwrap();
    lab.fs("tree ext4 --from empty", &[]).is("COULD-NOT-RUN").says("holds no file");
}

#[test]
fn a_tree_that_loses_a_name_a_files_contents_or_a_mode_fails() {
    let Some(faultfs) = FaultFs::new() else { return };
    let lab = &faultfs.0;
    // The volume's second check finds a file, which it takes away.
    lab.describe("ext4", r#"check = 'debugfs -R "ls work/0" "$BROWNOUT_DEVICE" | grep -q 49 && debugfs -w -R "rm work/0/7" "$BROWNOUT_DEVICE"; e2fsck -fn "$BROWNOUT_DEVICE"'"#);
    lab.fs("tree own.toml --files 50", &[]).finds(&["tree/count"]).says("0/7 is missing");
    // One file of many loses its contents when the volume is mounted again.
    lab.mount_then("[ ! -e work/4/4321 ] || : > work/4/4321");
    lab.fs("tree own.toml --files 5000", &[]).finds(&["tree/spot-check"]).says("1 of 5000 files");
    faultfs.describe("forgets-modes");
    fs::create_dir(lab.path("t")).unwrap();
    lab.script("t/program", "true");
    lab.fs("tree own.toml --from t", &[]).finds(&["tree/copy/comparison"]).says("not mode 100755");
}

#[test]
fn a_round_trip_passes_between_two_drivers_and_through_subvolumes_and_devices() {
    let Some(lab) = lab(&["fuse2fs", "mkfs.btrfs"]) else { return };
    lab.fs("roundtrip ext4", &[]).is("PASS").says("fuse2fs writes and ext4 reads: all agrees");
    let ran = lab.fs("roundtrip btrfs", &[]).is("PASS");
    assert!(
        ["subvolumes", "snapshot", "devices"]
            .iter()
            .all(|id| ran.ids("pass").contains(&format!("roundtrip/{id}").as_str()))
    );
}

#[test]
fn a_snapshot_that_is_its_origin_fails() {
    let Some(lab) = lab(&["mkfs.btrfs"]) else { return };
    lab.describe("btrfs", "name = 'aliased'");
    let text = lab
        .read("own.toml")
        .replace("$BROWNOUT_ORIGIN/$BROWNOUT_NAME", "${BROWNOUT_ORIGIN:-$BROWNOUT_NAME}");
    fs::write(lab.path("own.toml"), text.split("[devices]").next().unwrap()).unwrap();
    lab.fs("roundtrip own.toml", &[]).finds(&["roundtrip/snapshot/separation"]);
}

#[test]
fn a_peer_of_the_users_own_commands_is_held_to_what_was_written() {
    let Some(lab) = lab(&[]) else { return };
    let peer = |work: &str| {
        format!(r#"mount -o loop "$BROWNOUT_IMAGE" peer && (cd peer && {work}); umount peer"#)
    };
    let (list, add) = ("find . -type f -exec md5sum {} +", "seq 5000 > new && md5sum new");
    let run = |read: &str, write: &str| {
        lab.fs("roundtrip ext4", &["--peer-read", &peer(read), "--peer-write", &peer(write)])
    };
    fs::create_dir(lab.path("peer")).unwrap();
    run(list, add).is("PASS").says("the 1 files that the peer added");
    run(&format!("{list} | grep -v /mixed"), add)
        .is("FAIL")
        .says("there/mixed: the peer does not list it");
    run(list, &format!("{add} && echo x >> there/text/60"))
        .is("FAIL")
        .says("there/text/60: its MD5");
    lab.fs("roundtrip ext4 --peer-read false", &[])
        .is("COULD-NOT-RUN")
        .says("the peer gave no listing");
}
