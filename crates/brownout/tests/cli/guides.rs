//! The commands in the README and the guides, run as they stand.

use std::fs;
use std::path::Path;

use crate::support::{BROWNOUT, has, is_root};

/// Runs each `sh` block of `page` in turn. A comment that starts with a verdict says how the command before it ends.
fn follow(page: &str) {
    let text =
        fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(page)).unwrap();
    let blocks = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    let script: String = blocks.filter(|block| !block.starts_with("cargo ")).collect();
    let verdicts = ["PASS", "WARN", "FAIL", "COULD-NOT-RUN"];
    let promised = |line: &str| {
        let words = line.rsplit_once("  # ").map_or("", |(_, comment)| comment).split([' ', ',']);
        words
            .map_while(|word| verdicts.into_iter().find(|verdict| *verdict == word))
            .collect::<Vec<_>>()
    };
    let promised: Vec<&str> = script.lines().flat_map(promised).collect();

    let lab = crate::posix::lab();
    fs::create_dir(lab.path("bin")).unwrap();
    // So that the script stops at any failure but a verdict.
    lab.script("bin/brownout", &format!("{BROWNOUT} \"$@\" || [ $? -le 2 ]"));
    lab.script("bin/sudo", r#"exec "$@""#);
    let path = format!("{}:{}", lab.text("bin"), std::env::var("PATH").unwrap());
    let output = lab
        .command("sh")
        .current_dir(lab.path("mnt"))
        .env("PATH", path)
        .args(["-ec", &script])
        .output()
        .unwrap();
    let [said, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let found: Vec<&str> =
        said.lines().filter_map(|line| line.strip_prefix("brownout: RESULT ")).collect();
    assert!(
        output.status.success() && !found.is_empty() && found == promised,
        "{found:?}, not {promised:?}\n{said}{errors}"
    );
}

#[test]
fn the_readme() {
    follow("README.md");
}

#[test]
fn crash() {
    follow("docs/guides/crash.md");
}

#[test]
fn posix() {
    if is_root() && has("fuse2fs") {
        follow("docs/guides/posix.md");
    }
}

#[test]
fn soak() {
    if has("nbdkit") {
        follow("docs/guides/soak.md");
    }
}

#[test]
fn fs() {
    if is_root() && has("mkfs.ext4") {
        follow("docs/guides/fs.md");
    }
}

#[test]
fn bench() {
    if has("git") {
        follow("docs/guides/bench.md");
    }
}

#[test]
fn gate() {
    if has("shellcheck") {
        follow("docs/guides/gate.md");
    }
}

#[test]
fn shards() {
    follow("docs/guides/shards.md");
}
