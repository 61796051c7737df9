//! Tests of `fs fixtures`.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use super::root_env;
use crate::posix::FaultFs;
use crate::snapshot::{assert_snapshot, without_numbers};

#[test]
fn a_new_fixture_verifies_on_each_kind_of_filesystem() {
    let Some(env) = root_env(&["mkfs.btrfs", "mksquashfs"]) else { return };
    for name in ["btrfs", "squashfs"] {
        assert!(
            env.fs(&format!("fixtures {name}"), &[]).is("PASS").count("files_verified_count") > 400
        );
    }
}

#[test]
fn every_directory_is_listed_through_a_tiny_buffer_and_corruption_must_give_eio() {
    let Some(faultfs) = FaultFs::new() else { return };
    let env = &faultfs.0;
    let script = "mkdir -p t/unlisted && seq 99 > t/a && printf 13-bytes-long > t/bad && (cd t/unlisted && touch 1 2 3 4 5 6) \
        && mkfs.ext4 -q -d t f.img 32M && (cd t && md5sum a) > f.manifest";
    assert!(env.command("sh").args(["-c", script]).output().unwrap().status.success());
    let line = "fixtures own.toml f.manifest";
    faultfs.write_description("");
    env.fs(line, &[]).is("PASS");
    faultfs.write_description("skips-on-resume");
    env.fs(line, &[]).fails_with(&["fixtures/f/comparison"]).says("64-byte buffer leaves out");

    // The image is not really damaged, so it is safe for the kernel to mount beneath faultfs.
    fs::write(env.path("f.manifest"), env.read("f.manifest") + "# corrupt bad\n").unwrap();
    faultfs.write_description("bad-message");
    let description = format!("userspace = true\n{}", env.read("own.toml"));
    fs::write(env.path("own.toml"), &description).unwrap();
    env.fs(line, &[]).is("PASS");
    fs::write(env.path("own.toml"), description.replace("corruption-errors", "#")).unwrap();
    env.fs(line, &[]).fails_with(&["fixtures/f/comparison"]).snapshot();
}

#[test]
fn each_kind_of_claim_fails_when_it_is_false() {
    let Some(env) = root_env(&["fuse2fs"]) else { return };
    let script = "mkdir t && seq 9999 > 't/a b' && ln -s target t/link";
    assert!(env.command("sh").args(["-c", script]).status().unwrap().success());
    env.fs("fixtures ext4 --from t --save f", &[]).is("PASS");
    env.fs("fixtures ext4 --save f", &[]).is("COULD-NOT-RUN").snapshot();
    let manifest = env.read("f.manifest");
    let verify = |name: &str, text: &str| {
        fs::write(env.path("m.manifest"), text).unwrap();
        env.fs(&format!("fixtures {name} m.manifest"), &[])
    };
    verify("ext4", &format!("\u{feff}{}", manifest.replace('\n', "\r\n\r\n"))).is("PASS");
    let false_claims = format!(
        "{}  a b\n# blocks 1 a b\n# link other link\n# stat 100600 - - - - a b\n# statfs 1 2 3 4\n# entries 9",
        "f".repeat(32)
    );
    let ran = verify("ext4", &(manifest.clone() + &false_claims));
    assert_snapshot(&without_numbers(&ran.fails_with(&["fixtures/m/comparison"]).problems()));
    verify("ext4", "# image f\n# blocks 96 a b").is("COULD-NOT-RUN").snapshot();

    let hashes: Vec<&str> = manifest.lines().filter(|line| !line.starts_with('#')).collect();
    let (corrupt, refuse) =
        (format!("# image f\n# corrupt a b\n{}", hashes.join("\n")), "# image f\n# refuse");
    verify("fuse2fs", &corrupt).is("FAIL").snapshot();
    verify("fuse2fs", refuse).fails_with(&["fixtures/m/refusal"]).snapshot();
    File::options()
        .write(true)
        .open(env.path("f.img"))
        .unwrap()
        .write_all_at(&[0; 1024], 1024)
        .unwrap();
    verify("fuse2fs", refuse).is("PASS").says("refused the damaged image");
    verify("ext4", refuse).is("COULD-NOT-RUN").snapshot();
}
