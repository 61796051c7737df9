//! Runs the commands in the README and the guides exactly as they are written.

use std::fs;
use std::path::Path;

use crate::support::{BROWNOUT, has_program, is_root};

/// Runs the `sh` blocks of `page` as one script. A trailing comment such as `# FAIL` gives the
/// verdict that its command must produce.
fn run_page(page: &str) {
    let text =
        fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(page)).unwrap();
    let blocks = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    let script: String = blocks.filter(|block| !block.starts_with("cargo ")).collect();
    let verdicts = ["PASS", "WARN", "FAIL", "COULD-NOT-RUN"];
    let expected = |line: &str| {
        let words = line.rsplit_once("  # ").map_or("", |(_, comment)| comment).split([' ', ',']);
        words
            .map_while(|word| verdicts.into_iter().find(|verdict| *verdict == word))
            .collect::<Vec<_>>()
    };
    let expected: Vec<&str> = script.lines().flat_map(expected).collect();

    let env = crate::posix::env();
    fs::create_dir(env.path("bin")).unwrap();
    // The wrapper hides brownout's verdict statuses, so that `sh -e` stops only on other failures.
    env.script("bin/brownout", &format!("{BROWNOUT} \"$@\" || [ $? -le 2 ]"));
    env.script("bin/sudo", r#"exec "$@""#);
    if script.contains("examples/counter") {
        let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/counter");
        fs::create_dir(env.path("mnt/examples")).unwrap();
        let copied = env.command("cp").arg("-R").arg(example).arg("mnt/examples").status();
        assert!(copied.unwrap().success());
    }
    let path = format!("{}:{}", env.path_string("bin"), std::env::var("PATH").unwrap());
    let output = env
        .command("sh")
        .current_dir(env.path("mnt"))
        .env("PATH", path)
        .args(["-ec", &script])
        .output()
        .unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let actual: Vec<&str> =
        stdout.lines().filter_map(|line| line.strip_prefix("brownout: RESULT ")).collect();
    assert!(
        output.status.success() && !actual.is_empty() && actual == expected,
        "{actual:?}, not {expected:?}\n{stdout}{stderr}"
    );
}

#[test]
fn readme() {
    if has_program("python3") {
        run_page("README.md");
    }
}

#[test]
fn crash() {
    run_page("docs/guides/crash.md");
}

#[test]
fn posix() {
    if is_root() && has_program("fuse2fs") {
        run_page("docs/guides/posix.md");
    }
}

#[test]
fn soak() {
    if has_program("nbdkit") {
        run_page("docs/guides/soak.md");
    }
}

#[test]
fn fs() {
    if is_root() && has_program("mkfs.ext4") {
        run_page("docs/guides/fs.md");
    }
}

#[test]
fn bench() {
    if has_program("git") {
        run_page("docs/guides/bench.md");
    }
}

#[test]
fn gate() {
    if has_program("shellcheck") {
        run_page("docs/guides/gate.md");
    }
}

#[test]
fn shards() {
    run_page("docs/guides/shards.md");
}
