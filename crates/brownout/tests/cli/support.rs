//! Runs brownout in a directory of its own.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

pub(crate) const BROWNOUT: &str = env!("CARGO_BIN_EXE_brownout");

/// A small program that saves `f`, in a right and two wrong ways, with its set-up and its check.
pub(crate) const SETUP: &str = "echo old > f";
pub(crate) const CHECK: &str = r#"v=$(cat f); [ "$v" = new ] || { [ "$v" = old ] && [ ! -s "$BROWNOUT_ACKS" ]; } || { echo "f holds '$v'"; exit 1; }"#;
pub(crate) const SAFE: &str = "echo new > t; sync t; mv t f; sync .; echo saved";
pub(crate) const NO_DIRECTORY_SYNC: &str = "echo new > t; sync t; mv t f; echo saved";
pub(crate) const NO_SYNC: &str = "echo new > t; mv t f; echo saved";

/// Whether a test can run. If not it says so and is skipped, except in CI, where that fails.
pub(crate) fn available(present: bool, what: &str) -> bool {
    assert!(present || std::env::var_os("CI").is_none(), "CI must provide {what}");
    if !present {
        // Past the test harness's capture, so that the user sees it.
        std::io::Write::write_all(
            &mut std::io::stderr(),
            format!("skipped: this test needs {what}\n").as_bytes(),
        )
        .unwrap();
    }
    present
}

pub(crate) fn has(program: &str) -> bool {
    available(brownout_sys::find_program(program.as_ref(), Path::new(".")).is_some(), program)
}

pub(crate) fn is_root() -> bool {
    available(brownout_sys::is_root(), "root")
}

/// Waits for something that another process is about to do.
#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(60), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub(crate) struct Lab(tempfile::TempDir);

impl Lab {
    pub(crate) fn new() -> Self {
        let lab = Self(tempfile::tempdir().unwrap());
        fs::create_dir(lab.path("tmp")).unwrap();
        lab
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn text(&self, name: &str) -> String {
        self.path(name).to_str().unwrap().to_owned()
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub(crate) fn script(&self, name: &str, body: &str) {
        // Written by a child, so that no fork of this process holds it open when it is executed.
        let written = Command::new("sh")
            .args(["-c", r#"printf '#!/bin/sh\n%s\n' "$1" > "$0""#, &self.text(name), body])
            .status();
        assert!(written.unwrap().success());
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// Builds one of `tests/programs`.
    pub(crate) fn compile(&self, name: &str) -> String {
        let source = format!("{}/tests/programs/{name}.c", env!("CARGO_MANIFEST_DIR"));
        assert!(
            Command::new("cc")
                .args(["-g", "-pthread", "-o", &self.text(name), &source])
                .status()
                .unwrap()
                .success()
        );
        self.text(name)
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

    /// Runs `command`, which ends in brownout, and checks what every run promises.
    #[track_caller]
    pub(crate) fn finish(&self, command: &mut Command) -> Ran {
        let _ = fs::remove_file(self.path("report.json"));
        self.judge(command.output().unwrap())
    }

    #[track_caller]
    pub(crate) fn judge(&self, output: Output) -> Ran {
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
        Ran { verdict: verdict.to_owned(), text: all, json }
    }

    #[track_caller]
    pub(crate) fn run(&self, arguments: &[&str]) -> Ran {
        self.finish(
            self.command(BROWNOUT)
                .arg(arguments[0])
                .args(["--json", "report.json"])
                .args(&arguments[1..]),
        )
    }

    /// `brownout crash OPTIONS -- sh -c WORKLOAD`.
    #[track_caller]
    pub(crate) fn crash(&self, options: &[&str], workload: &str) -> Ran {
        self.run(&[&["crash"], options, &["--", "sh", "-c", workload]].concat())
    }

    /// Tests a way of saving `f`.
    #[track_caller]
    pub(crate) fn save(&self, options: &[&str], workload: &str) -> Ran {
        self.crash(&[&["--setup", SETUP, "--check", CHECK], options].concat(), workload)
    }
}

pub(crate) struct Ran {
    pub(crate) verdict: String,
    pub(crate) text: String,
    pub(crate) json: Value,
}

impl Ran {
    #[track_caller]
    pub(crate) fn is(self, verdict: &str) -> Self {
        assert_eq!(self.verdict, verdict, "{}", self.text);
        self
    }

    #[track_caller]
    pub(crate) fn says(self, words: &str) -> Self {
        assert!(self.text.contains(words), "it does not say {words:?}:\n{}", self.text);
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

    #[track_caller]
    pub(crate) fn finds(self, ids: &[&str]) -> Self {
        assert_eq!(self.ids("fail"), ids, "{}", self.text);
        self.is("FAIL")
    }

    /// The text that the check `id` has under `label`.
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
