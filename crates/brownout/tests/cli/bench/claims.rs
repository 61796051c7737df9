//! Tests of `brownout report --claims`.

use std::fs;

use super::{BenchProject, GATE, TWO_PAIRS, one_case};
use crate::support::RunOutput;

const GOOD: &str = "text = 'At 1 MB it takes {candidate}, {inverse} times less than {baseline:µs} ({pairs} pairs).'";
const FIGURES: &str = "says = 'figures'\ntext = 'The ratio is {ratio}.'";

impl BenchProject {
    /// Checks one claim against the last run. `binding` holds extra keys for the `[evidence]`
    /// table.
    #[track_caller]
    fn check_claim(&self, binding: &str, claim: &str) -> RunOutput {
        let manifest = brownout_report::sha256_of(&self.path("evidence/manifest.json")).unwrap();
        let defaults = [("case", "'save/1MB'"), ("metric", "'op_ns'")]
            .into_iter()
            .filter(|(key, _)| !claim.contains(&format!("{key} =")));
        let defaults: String = defaults.map(|(key, value)| format!("{key} = {value}\n")).collect();
        let text = format!(
            "version = 1\n[evidence.e]\ndir = 'evidence'\nmanifest = '{manifest}'\n{binding}\n[[claim]]\nid = 'c'\nevidence = 'e'\n{defaults}{claim}"
        );
        fs::write(self.path("claims.toml"), text).unwrap();
        let _ = fs::remove_file(self.path("claims.md"));
        let run = self.run(&["report", "--claims", "claims.toml", "--markdown", "claims.md"]);
        self.1.record(&format!("{binding}\n{claim}"), run, &["claim/"])
    }

    #[track_caller]
    fn assert_refused(&self, claim: &str) {
        let ran = self.check_claim("", claim).fails_with(&["claim/c"]);
        assert_eq!(ran.note("claim/c", "class"), "documentation failure");
        assert!(!self.path("claims.md").exists());
    }
}

#[test]
fn a_claim_takes_its_numbers_from_the_evidence_and_may_not_go_beyond_it() {
    let Some(project) = BenchProject::new() else { return };
    project.run_all(&one_case(&TWO_PAIRS)).is("PASS");
    project.assert_refused(GOOD);
    let fixture = "[fixtures.f]\ncommand = 'head -c 1MB /dev/urandom >$BROWNOUT_DIR/f'\n[[scenario]]\nfixture = 'f'";
    project.run_all(&one_case(&[("[[scenario]]", fixture)])).is("PASS");
    let sentence = "At 1 MB it takes 500 ns, 2.00 times less than 1 µs (6 pairs).";
    project.check_claim("", GOOD).is("PASS").says(sentence);
    assert!(project.read("claims.md").contains(sentence));
    let published = format!("{GOOD}\ndocument = 'README'");
    fs::write(project.path("README"), format!("Fast.\r\n{}", sentence.replace(", ", ",\r\n")))
        .unwrap();
    project.check_claim("", &published).is("PASS");
    project.sh("sed -i s/500/400/ README");
    project.assert_refused(&published);
    project.assert_refused("text = 'Faster at 1 MiB'");
    project.assert_refused("text = 'Faster at 100 gb'");
    project.assert_refused("text = 'Faster at any size'");
    project.assert_refused("text = 'Faster'\ncase = 'save/1GiB'");
    project.assert_refused("text = 'It is 3x faster'");
    project.assert_refused("text = 'Twelve times faster'");
    project.check_claim("", "text = 'It cuts durability times to {candidate}'").is("PASS");
    project.assert_refused("text = 'Fewer calls'\nmetric = 'save_count'");
    project.assert_refused("text = 'Fewer calls'\nmetric = 'save_count'\nsays = 'figures'");
    project.assert_refused("text = '{candidate:MB}'");
    project.assert_refused("text = 'Faster'\nmetric = 'spare_ns'");
    // A later run in the same directory is not the run that the claim cites.
    project.check_claim("", GOOD).is("PASS");
    project.bench("--all").is("PASS");
    project.run(&["report", "--claims", "claims.toml"]).is("FAIL").says("has the manifest");
    project.sh("git rev-parse HEAD > head; echo >> harness");
    project.assert_refused(GOOD);
    project.check_claim(&format!("commit = '{}'", project.read("head").trim()), GOOD).is("PASS");
    project.check_claim("commit = '0123456789ab'", GOOD).is("FAIL");
    project.1.snapshot();
}

#[test]
fn a_claim_is_refused_if_its_run_cannot_support_it() {
    let Some(project) = BenchProject::new() else { return };
    project.commit_family(&one_case(&TWO_PAIRS)).bench("--case save").is("PASS");
    project.assert_refused(FIGURES);
    let bound = [("pairs = 6", "pairs = 1"), (GATE, "metric = 'op_ns'\nat-most = 2000")];
    project.sh("cp harness copy");
    let sparse =
        "[fixtures.f]\ncommand = 'truncate -s 1MB $BROWNOUT_DIR/f'\n[[scenario]]\nfixture = 'f'";
    let runs: [&[(&str, &str)]; 6] = [
        &[
            bound[0],
            bound[1],
            ("verify = ", "prepare = 'truncate -s 1MB $BROWNOUT_DIR/f'\nverify = "),
        ],
        &[bound[0], bound[1], ("\"500\"", "\"1000\""), ("./harness \"", "./copy\"")],
        &[bound[0], bound[1], ("[baseline]\ncommand = \"./harness\"\nenv = { OP = \"1000\" }", "")],
        &[("\"500\"", "\"1100\"")],
        &[bound[0], bound[1], ("\"500\"", "\"3000\"")],
        &[bound[0], bound[1], ("[[scenario]]", sparse)],
    ];
    for edits in runs {
        project.run_all(&one_case(edits));
        project.assert_refused(FIGURES);
    }
    let structural = "kind = 'structural'\nsays = 'figures'\nmetric = 'save_count'\n";
    project.check_claim("", &format!("{structural}text = 'It calls {{candidate}}'")).is("PASS");
    project.assert_refused(&format!("{structural}text = 'The median is {{candidate}}'"));
    project.assert_refused(&format!("kind = 'structural'\n{FIGURES}"));
    project.1.snapshot();
}
