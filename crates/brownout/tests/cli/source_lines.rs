//! Findings name the user's own file and line, in Python, in Go and with separate debug files.

use std::fs;

use crate::support::{CHECK, RunOutput, SETUP, TestEnv, has_program};

const LOST_RENAME: &str = "crash/lost-rename/f";

/// An environment that has a copy of the test program `name`.
fn env_with(name: &str) -> TestEnv {
    let env = TestEnv::new();
    fs::copy(format!("{}/tests/programs/{name}", env!("CARGO_MANIFEST_DIR")), env.path(name))
        .unwrap();
    env
}

#[track_caller]
fn shell(env: &TestEnv, script: &str) {
    let output = env.command("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// Crashes `workload`, which saves the file `f`.
#[track_caller]
fn crash(env: &TestEnv, workload: &[&str]) -> RunOutput {
    env.run(&[&["crash", "--setup", SETUP, "--check", CHECK, "--"], workload].concat())
}

/// The interpreters to test: those that `BROWNOUT_TEST_PYTHONS` lists, or else the default one.
fn pythons() -> Vec<String> {
    match std::env::var("BROWNOUT_TEST_PYTHONS") {
        Ok(list) => list.split(':').map(str::to_owned).collect(),
        Err(_) if has_program("python3") => vec!["python3".to_owned()],
        Err(_) => Vec::new(),
    }
}

#[test]
fn each_python_call_has_its_line_in_threads_children_coroutines_and_extensions() {
    for python in pythons() {
        let env = env_with("lines.py");
        let options =
            ["--schedules", "1", "--max-hold", "0s", "--max-states", "2", "--check", "true"];
        let workload =
            ["--evidence", "evidence", "--", &python, "-B", &env.path_string("lines.py")];
        let run = env.run(&[&["crash"], &options[..], &workload].concat());
        let listing = env.read("evidence/trace.txt");
        let mut lines = Vec::new();
        for row in listing.lines() {
            let Some((_, name)) = row.split_once(" at-") else { continue };
            let line = name.split(|letter: char| !letter.is_ascii_digit()).next().unwrap();
            assert!(
                row.ends_with(&format!(" at lines.py:{line})")),
                "{python}: {row}\n{}",
                run.text
            );
            lines.push(line);
        }
        lines.sort_unstable();
        lines.dedup();
        assert_eq!(lines.len(), 26, "{python}: {listing}");
        assert!(listing.contains("(généré at lines.py:28)"), "{python}: {listing}");
    }
}

#[test]
fn a_python_finding_shows_the_users_line_and_a_fix_inside_a_dependency_shows_its_line() {
    let Some(python) = pythons().pop() else { return };
    let env = TestEnv::new();
    let library = "import os\ndef save():\n  with open('t', 'w') as file:\n    file.write('new\\n')\n  os.replace('t', 'f')\n";
    let program = "import sys\nsys.path.append(sys.path[0] + '/env/site-packages')\nimport store\n\
                   def main():\n  store.save()\n  print('saved')\nmain()\n";
    fs::create_dir_all(env.path("env/site-packages")).unwrap();
    fs::write(env.path("env/site-packages/store.py"), library).unwrap();
    fs::write(env.path("app.py"), program).unwrap();
    let run = crash(&env, &[&python, "-B", &env.path_string("app.py")])
        .is("FAIL")
        .says("(main at app.py:5)")
        .says("(main at app.py:6)")
        .says("fsync the directory \".\" after app.py:5 (with it")
        .says("fsync the file \"t\" after store.py:3 and before store.py:5 (with it");
    let callers = "save at store.py:5 (library code that app.py:5 calls)\n<module> at app.py:7";
    assert_eq!(run.note(LOST_RENAME, "called from"), callers);
}

#[test]
fn a_stripped_go_binary_has_its_lines_and_its_inlined_calls() {
    if !has_program("go") {
        return;
    }
    let env = env_with("lines.go");
    shell(&env, "CGO_ENABLED=0 GOCACHE=$PWD/cache go build -ldflags='-s -w' -o app lines.go");
    let run = crash(&env, &[&env.path_string("app")])
        .fails_with(&[LOST_RENAME])
        .says("(main.publish at lines.go:16)")
        .says("fsync the directory \".\" after lines.go:16 (with it");
    assert_eq!(run.note(LOST_RENAME, "called from"), "main.main at lines.go:21");
    crash(&env, &[&env.path_string("app"), "safe"]).is("PASS");
}

#[test]
fn a_separate_debug_file_is_used_only_if_it_is_from_the_same_build() {
    if !has_program("objcopy") || !has_program("dwz") {
        return;
    }
    let env = env_with("lines.c");
    shell(
        &env,
        "mkdir .debug
         cc -g -Wl,--build-id=none -o app lines.c
         objcopy --only-keep-debug app .debug/app.debug
         cp .debug/app.debug .debug/twin.debug
         dwz -m .debug/common -r .debug/app.debug .debug/twin.debug
         objcopy --compress-debug-sections .debug/app.debug
         objcopy --strip-all --add-gnu-debuglink=.debug/app.debug app",
    );
    crash(&env, &[&env.path_string("app")])
        .fails_with(&[LOST_RENAME])
        .says("(publish at lines.c:6)")
        .says("fsync the directory \".\" after lines.c:6 (with it");
    shell(&env, "echo changed >> .debug/app.debug");
    crash(&env, &[&env.path_string("app")])
        .says("fsync the directory \".\" after operation 4 (with it");
}
