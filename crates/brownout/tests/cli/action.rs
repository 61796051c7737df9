//! Runs the script of the GitHub Action, with a directory in place of a release.

use std::fs;
use std::process::Output;

use crate::support::{BROWNOUT, TestEnv};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../packaging/action");

/// Makes a release whose brownout is a shell script with the text `body`.
fn release(body: &str) -> TestEnv {
    let env = TestEnv::new();
    fs::create_dir_all(env.path("top/bin")).unwrap();
    env.script("top/bin/brownout", body);
    let name = format!("brownout-{}-$(uname -m)-linux-static.tar.gz", env!("CARGO_PKG_VERSION"));
    let pack = format!("tar -czf {name} top && sha256sum *.tar.gz > SHA256SUMS");
    assert!(env.command("sh").args(["-c", &pack]).status().unwrap().success());
    env
}

fn run_action(env: &TestEnv, inputs: &[(&str, &str)]) -> Output {
    let mut command = env.command(SCRIPT);
    command.env("INPUT_RELEASE", env.path("")).env("RUNNER_TEMP", env.path("tmp"));
    command.env("GITHUB_PATH", env.path("path")).env("GITHUB_OUTPUT", env.path("outputs"));
    command.envs(inputs.iter().copied()).output().unwrap()
}

#[test]
fn a_finding_fails_the_step_and_its_reports_are_kept() {
    let env = release(&format!("exec {BROWNOUT} \"$@\""));
    let args = "crash --setup 'echo old > f' --read 'cat f' --json mine.json \\\n -- sed -i s/old/new/ f\n";
    let output = run_action(&env, &[("INPUT_ARGS", args), ("INPUT_KEEP_EVIDENCE", "true")]);
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    let outputs = env.read("outputs");
    let reports = outputs.lines().find_map(|line| line.strip_prefix("reports=")).unwrap();
    assert!(outputs.contains("status=1\n") && env.read("mine.json").contains("\"fail\""));
    assert!(env.read(&format!("{reports}/report.html")).contains("<title>FAIL"));
    assert!(env.path(format!("{reports}/evidence.tar.gz")).exists());
    assert!(env.path(format!("{}/brownout", env.read("path").trim())).exists());
}

#[test]
fn arguments_are_split_as_in_a_shell_but_never_expanded() {
    let env = release("printf '[%s]' \"$@\"");
    let args = "a\\ b '' 'c\n$(touch x)'\"d \\\"\\e\" * \\\r\n`touch x`; $HOME\r\n";
    let output = run_action(&env, &[("INPUT_ARGS", args)]);
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        "[a b][][c\n$(touch x)d \"\\e][*][`touch][x`;][$HOME]"
    );
    assert!(!env.path("x").exists());
}

#[test]
fn nothing_is_run_with_a_wrong_checksum_or_wrong_inputs() {
    let env = release("touch ran");
    let refuses = |inputs: &[(&str, &str)], text: &str| {
        let output = run_action(&env, &[&[("INPUT_ARGS", "run")], inputs].concat());
        assert_eq!(output.status.code(), Some(2), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(text), "{output:?}");
        assert!(!env.path("ran").exists() && !env.path("path").exists());
    };
    refuses(&[("INPUT_ARGS", " ")], "is empty");
    refuses(&[("INPUT_ARGS", "crash --read 'cat f")], "inside quotes");
    refuses(&[("INPUT_VERSION", "0.0.1")], "cannot get");
    refuses(&[("INPUT_SHA256", "00")], "should have 00");
    fs::write(env.path("SHA256SUMS"), format!("00{}", env.read("SHA256SUMS"))).unwrap();
    refuses(&[], "Nothing was installed");
    fs::write(env.path("SHA256SUMS"), "").unwrap();
    refuses(&[], "one in SHA256SUMS");
}
