//! Tests of `brownout init` and its starters.

use std::fs;

use crate::snapshot::assert_snapshot;
use crate::support::{BROWNOUT, TestEnv, has_program};

fn init(env: &TestEnv) -> String {
    let output = env.command(BROWNOUT).arg("init").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().replace(BROWNOUT, "brownout")
}

/// Sets up a project that has only the file `marker`, and runs the starter. Then removes the line
/// that the starter says to remove, and expects a finding.
fn passes_and_then_fails(marker: (&str, &str), starter: &str) {
    let env = TestEnv::new();
    fs::write(env.path(marker.0), marker.1).unwrap();
    let path = format!("crash-test/{starter}");
    assert!(init(&env).contains(&path));
    env.run(&["run"]).is("PASS");
    let text = env.read(&path);
    let kept: Vec<&str> = text.lines().filter(|line| !line.contains("Remove this line")).collect();
    fs::write(env.path(&path), kept.join("\n")).unwrap();
    env.run(&["run"]).fails_with(&["crash/starter/lost-rename/state"]);
}

#[test]
fn the_shell_c_and_rust_starters_pass_until_their_sync_is_removed() {
    passes_and_then_fails(("README", ""), "starter.sh");
    passes_and_then_fails(("main.c", ""), "starter.c");
    passes_and_then_fails(("Cargo.toml", "[workspace]"), "starter.rs");
}

#[test]
#[ignore = "slow, and needs four runtimes. Run it after changing a starter"]
fn the_other_starters_pass_until_their_sync_is_removed() {
    for (program, marker, starter) in [
        ("python3", ("pyproject.toml", ""), "starter.py"),
        ("go", ("go.mod", "module example\ngo 1.19\n"), "starter.go"),
        ("node", ("package.json", "{}"), "starter.mjs"),
        ("javac", ("pom.xml", ""), "Starter.java"),
    ] {
        if has_program(program) {
            passes_and_then_fails(marker, starter);
        }
    }
}

#[test]
fn existing_gates_and_files_are_kept() {
    let env = TestEnv::new();
    let gates = "\u{feff}[[gate]]\r\nname = 'g'\r\nrun = 'true'\r\ncontrol = 'false'";
    fs::write(env.path("brownout.toml"), gates).unwrap();
    fs::create_dir(env.path("crash-test")).unwrap();
    fs::write(env.path("crash-test/starter.sh"), "mine").unwrap();
    let first = init(&env);
    let file = env.read("brownout.toml");
    assert!(file.starts_with(gates) && file.matches('\n').count() == file.matches("\r\n").count());
    env.run(&["gate"]).is("PASS");
    assert_snapshot(
        &format!("{first}\n{}\n{}", init(&env), &file[gates.len()..]).replace('\r', ""),
    );
    assert_eq!((env.read("brownout.toml"), &*env.read("crash-test/starter.sh")), (file, "mine"));
}

#[test]
fn nothing_is_written_beside_a_project_file_that_cannot_take_a_scenario() {
    for text in ["version = 2", "scenario = {}", "[gate"] {
        let env = TestEnv::new();
        fs::write(env.path("brownout.toml"), text).unwrap();
        env.run_command(env.command(BROWNOUT).arg("init")).is("COULD-NOT-RUN").says("not valid");
        assert!(env.read("brownout.toml") == text && !env.path("crash-test").exists());
    }
}
