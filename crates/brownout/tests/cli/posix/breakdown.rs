//! Tests `posix` on filesystems that hang, die or become read-only.

use super::FaultFs;
use crate::snapshot::assert_snapshot;

/// Among these cases, `faultfs` fails only in [`CULPRIT`].
const CASES: &str = "symlink/target-of-*-bytes";
const CULPRIT: &str = "symlink/target-of-60-bytes";
const FAULTS: [&str; 3] = ["dies", "hangs", "wrecks"];

#[test]
fn with_a_mount_command_the_culprit_is_named_and_the_rest_still_run() {
    let Some(fs) = FaultFs::new() else { return };
    let mut messages = String::new();
    for fault in FAULTS {
        let ran = fs
            .posix(fault, &["--include", CASES, "--timeout", "10s", "--jobs", "2"])
            .fails_with(&[CULPRIT]);
        assert_eq!(ran.case_ids("pass").len(), 10, "{}", ran.text);
        assert_eq!(fault == "dies", ran.text.contains("faultfs: a target of 60 bytes"));
        messages += &format!("{fault}: {}\n", ran.case_message(CULPRIT));
    }
    assert_snapshot(&messages);
}

#[test]
fn without_a_mount_command_the_run_stops_with_one_failure() {
    let Some(fs) = FaultFs::new() else { return };
    let mut messages = String::new();
    for fault in FAULTS {
        let script = format!(
            "\"$0\" posix mnt --json report.json --include '{CASES}' --timeout 10s --jobs 1"
        );
        let ran = fs.0.run_command(&mut fs.with_mount(fault, &script)).fails_with(&[CULPRIT]);
        assert_eq!(
            (ran.case_ids("pass").len(), ran.case_ids("skipped").len(), ran.ids("could-not-run")),
            (2, 8, vec!["run/cut-short"])
        );
        messages += &format!("{fault}: {}\n", ran.case_message(CULPRIT));
    }
    assert_snapshot(&messages);
}

#[test]
fn an_expected_breakdown_does_not_make_the_unrun_cases_pass() {
    let Some(fs) = FaultFs::new() else { return };
    std::fs::write(
        fs.0.path("known.toml"),
        format!("version = 1\n[[expect]]\nid = \"{CULPRIT}\"\nreason = \"known\"\n"),
    )
    .unwrap();
    let script = format!("\"$0\" posix mnt --expect known.toml --include '{CASES}' --jobs 1");
    fs.0.run_command(&mut fs.with_mount("wrecks", &script))
        .is("COULD-NOT-RUN")
        .says("8 cases were not run");
}
