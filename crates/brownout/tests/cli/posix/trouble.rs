//! Filesystems that hang, die, or wreck themselves.

use super::FaultFs;

/// `faultfs` goes wrong in the second of these, and only there.
const CASES: &str = "symlink/target-of-*-bytes";
const CULPRIT: &str = "symlink/target-of-60-bytes";

#[test]
fn with_a_mount_command_the_culprit_is_named_and_the_rest_still_run() {
    let Some(fs) = FaultFs::new() else { return };
    for (fault, words) in [
        ("dies", "faultfs: a target of 60 bytes"),
        ("hangs", "hung"),
        ("wrecks", "turned read-only"),
    ] {
        let ran = fs
            .posix(fault, &["--include", CASES, "--timeout", "3s", "--jobs", "2"])
            .finds(&[CULPRIT])
            .says(words);
        assert_eq!(ran.cases("pass").len(), 10, "{}", ran.text);
    }
}

#[test]
fn without_one_the_run_ends_and_the_cascade_is_one_failure() {
    let Some(fs) = FaultFs::new() else { return };
    for (fault, words) in
        [("dies", "its daemon has died"), ("hangs", "hung"), ("wrecks", "turned read-only")]
    {
        let script = format!(
            "\"$0\" posix mnt --json report.json --include '{CASES}' --timeout 3s --jobs 1"
        );
        let ran = fs.0.finish(&mut fs.within(fault, &script)).finds(&[CULPRIT]).says(words);
        assert_eq!(
            (ran.cases("pass").len(), ran.cases("skipped").len(), ran.ids("could-not-run")),
            (2, 8, vec!["run/cut-short"])
        );
    }
}

#[test]
fn a_wreck_that_is_expected_does_not_make_the_unrun_cases_pass() {
    let Some(fs) = FaultFs::new() else { return };
    std::fs::write(
        fs.0.path("known.toml"),
        format!("version = 1\n[[expect]]\nid = \"{CULPRIT}\"\nreason = \"known\"\n"),
    )
    .unwrap();
    let script = format!("\"$0\" posix mnt --expect known.toml --include '{CASES}' --jobs 1");
    fs.0.finish(&mut fs.within("wrecks", &script)).is("COULD-NOT-RUN").says("8 cases were not run");
}
