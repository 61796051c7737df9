//! Helpers that run brownout in a temporary directory and make assertions about its output.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

pub(crate) const BROWNOUT: &str = env!("CARGO_BIN_EXE_brownout");

/// The setup and check for a small program that saves the file `f`. One correct and two buggy
/// workloads follow.
pub(crate) const SETUP: &str = "echo old > f";
pub(crate) const CHECK: &str = r#"v=$(cat f); [ "$v" = new ] || { [ "$v" = old ] && [ ! -s "$BROWNOUT_ACKS" ]; } || { echo "f holds '$v'"; exit 1; }"#;
pub(crate) const SAFE_SAVE: &str = "echo new > t; sync t; mv t f; sync .; echo saved";
pub(crate) const NO_DIRECTORY_SYNC: &str = "echo new > t; sync t; mv t f; echo saved";
pub(crate) const NO_SYNC: &str = "echo new > t; mv t f; echo saved";

/// Returns `present`, and prints that the test is skipped if it is false. In CI it panics instead.
pub(crate) fn is_available(present: bool, what: &str) -> bool {
    assert!(present || std::env::var_os("CI").is_none(), "CI must provide {what}");
    if !present {
        // Write to stderr directly, because the test harness captures `eprintln!`.
        std::io::Write::write_all(
            &mut std::io::stderr(),
            format!("skipped: this test needs {what}\n").as_bytes(),
        )
        .unwrap();
    }
    present
}

pub(crate) fn has_program(program: &str) -> bool {
    is_available(brownout_sys::find_program(program.as_ref(), Path::new(".")).is_some(), program)
}

pub(crate) fn is_root() -> bool {
    is_available(brownout_sys::is_root(), "root")
}

/// Polls until `condition` is true, and panics after a minute.
#[track_caller]
pub(crate) fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(60), "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A temporary working directory for running brownout, with its own `TMPDIR` and cache.
pub(crate) struct TestEnv(tempfile::TempDir);

impl TestEnv {
    pub(crate) fn new() -> Self {
        let env = Self(tempfile::tempdir().unwrap());
        fs::create_dir(env.path("tmp")).unwrap();
        env
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn path_string(&self, name: &str) -> String {
        self.path(name).to_str().unwrap().to_owned()
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub(crate) fn script(&self, name: &str, body: &str) {
        // A child writes the file. If this process did, a concurrent fork could hold it open, and
        // executing it would fail with ETXTBSY.
        let written = Command::new("sh")
            .args(["-c", r#"printf '#!/bin/sh\n%s\n' "$1" > "$0""#, &self.path_string(name), body])
            .status();
        assert!(written.unwrap().success());
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// Compiles `tests/programs/NAME.c`, and returns the executable's path.
    pub(crate) fn compile(&self, name: &str) -> String {
        self.compile_with(name, &[])
    }

    /// Like [`Self::compile`], with more `options` for the compiler, such as libraries.
    pub(crate) fn compile_with(&self, name: &str, options: &[&str]) -> String {
        let source = format!("{}/tests/programs/{name}.c", env!("CARGO_MANIFEST_DIR"));
        assert!(
            Command::new("cc")
                .args(["-g", "-pthread", "-o", &self.path_string(name), &source])
                .args(options)
                .status()
                .unwrap()
                .success()
        );
        self.path_string(name)
    }

    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.0.path())
            .stdin(Stdio::null())
            .env_remove("NO_COLOR")
            .env_remove("CLICOLOR_FORCE");
        command.env("TMPDIR", self.path("tmp")).env("XDG_CACHE_HOME", self.path("cache"));
        command
    }

    /// Runs `command`, which must end up running brownout, and verifies its output.
    #[track_caller]
    pub(crate) fn run_command(&self, command: &mut Command) -> RunOutput {
        let _ = fs::remove_file(self.path("report.json"));
        self.verify_output(command.output().unwrap())
    }

    /// Asserts what must hold for every run: the verdict line, the exit status and the JSON report
    /// agree, and no scratch space is left behind.
    #[track_caller]
    pub(crate) fn verify_output(&self, output: Output) -> RunOutput {
        let stdout = String::from_utf8(output.stdout).unwrap();
        let all = format!("{stdout}{}", String::from_utf8_lossy(&output.stderr));
        let verdict = stdout
            .lines()
            .last()
            .and_then(|line| line.strip_prefix("brownout: RESULT "))
            .unwrap_or_else(|| panic!("{all}"));
        let status = match verdict {
            "PASS" | "WARN" => 0,
            "FAIL" => 1,
            _ => 2,
        };
        assert_eq!(output.status.code(), Some(status), "{all}");
        assert_eq!(
            fs::read_dir(self.path("tmp")).unwrap().count(),
            0,
            "scratch space was left behind\n{all}"
        );
        let json: Value = fs::read(self.path("report.json"))
            .map_or(Value::Null, |text| serde_json::from_slice(&text).unwrap());
        assert!(json.is_null() || json["verdict"] == verdict.to_lowercase());
        for name in json["counts"].as_object().into_iter().flat_map(|counts| counts.keys()) {
            assert!(["_count", "_bytes", "_ns"].iter().any(|unit| name.ends_with(unit)), "{name}");
        }
        RunOutput { verdict: verdict.to_owned(), text: all, json }
    }

    #[track_caller]
    pub(crate) fn run(&self, arguments: &[&str]) -> RunOutput {
        self.run_command(
            self.command(BROWNOUT)
                .arg(arguments[0])
                .args(["--json", "report.json"])
                .args(&arguments[1..]),
        )
    }

    /// Runs `brownout crash OPTIONS -- sh -c WORKLOAD`.
    #[track_caller]
    pub(crate) fn crash(&self, options: &[&str], workload: &str) -> RunOutput {
        self.run(&[&["crash"], options, &["--", "sh", "-c", workload]].concat())
    }

    /// Runs `brownout crash` with [`SETUP`] and [`CHECK`] on a workload that saves `f`.
    #[track_caller]
    pub(crate) fn crash_save(&self, options: &[&str], workload: &str) -> RunOutput {
        self.crash(&[&["--setup", SETUP, "--check", CHECK], options].concat(), workload)
    }
}

/// The verdict, terminal output and JSON report of a finished brownout run.
pub(crate) struct RunOutput {
    pub(crate) verdict: String,
    pub(crate) text: String,
    pub(crate) json: Value,
}

impl RunOutput {
    #[track_caller]
    pub(crate) fn is(self, verdict: &str) -> Self {
        assert_eq!(self.verdict, verdict, "{}", self.text);
        self
    }

    #[track_caller]
    pub(crate) fn says(self, text: &str) -> Self {
        assert!(self.text.contains(text), "the output does not contain {text:?}:\n{}", self.text);
        self
    }

    /// The ids of the checks that have `status`.
    pub(crate) fn ids(&self, status: &str) -> Vec<&str> {
        let checks = self.json["checks"].as_array().unwrap().iter();
        checks
            .filter(|check| check["status"] == status)
            .map(|check| check["id"].as_str().unwrap())
            .collect()
    }

    /// Asserts that the run failed, and that exactly the checks `ids` failed.
    #[track_caller]
    pub(crate) fn fails_with(self, ids: &[&str]) -> Self {
        assert_eq!(self.ids("fail"), ids, "{}", self.text);
        self.is("FAIL")
    }

    /// The text of the note `label` on the check `id`.
    #[track_caller]
    pub(crate) fn note(&self, id: &str, label: &str) -> &str {
        let check = self.json["checks"].as_array().unwrap().iter().find(|check| check["id"] == id);
        let notes = check.and_then(|check| check["notes"].as_array());
        let note = notes.and_then(|notes| notes.iter().find(|note| note["label"] == label));
        note.and_then(|note| note["text"].as_str())
            .unwrap_or_else(|| panic!("{id} has no {label}:\n{}", self.text))
    }

    pub(crate) fn count(&self, name: &str) -> u64 {
        self.json["counts"][name].as_u64().unwrap()
    }
}
