//! Tests of `brownout report --claims`.

use std::fs;

use super::{BenchProject, GATE, one_case};
use crate::support::RunOutput;

const GOOD: &str = "text = 'At 1 MB it takes {candidate}, {inverse} times less than {baseline:µs} ({pairs} pairs).'";
const FIGURES: &str = "says = 'figures'\ntext = 'The ratio is {ratio}.'";

impl BenchProject {
    /// Checks one claim against the last run. `binding` holds extra keys for the `[evidence]`
    /// table.
    #[track_caller]
    fn check_claim(&self, binding: &str, claim: &str) -> RunOutput {
        let manifest =
            self.run(&["verify", "evidence"]).note("evidence/intact", "manifest sha256").to_owned();
        let defaults = [("case", "'save/1MB'"), ("metric", "'op_ns'")]
            .into_iter()
            .filter(|(key, _)| !claim.contains(&format!("{key} =")));
        let defaults: String = defaults.map(|(key, value)| format!("{key} = {value}\n")).collect();
        let text = format!(
            "version = 1\n[evidence.e]\ndir = 'evidence'\nmanifest = '{manifest}'\n{binding}\n[[claim]]\nid = 'c'\nevidence = 'e'\n{defaults}{claim}"
        );
        fs::write(self.path("claims.toml"), text).unwrap();
        self.sh("rm -f claims.md");
        self.run(&["report", "--claims", "claims.toml", "--markdown", "claims.md"])
    }

    #[track_caller]
    fn assert_refused(&self, claim: &str, why: &str) {
        let ran = self.check_claim("", claim).fails_with(&["claim/c"]).says(why);
        assert_eq!(ran.note("claim/c", "class"), "documentation failure");
        assert!(!self.path("claims.md").exists());
    }
}

#[test]
fn a_claim_takes_its_numbers_from_the_evidence_and_may_not_go_beyond_it() {
    let Some(project) = BenchProject::new() else { return };
    project.run_all(&one_case(&[])).is("PASS");
    project.assert_refused(GOOD, "no file or count of bytes in it is half as large");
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
    project.assert_refused(&published, "README does not say");
    project.assert_refused("text = 'Faster at 1 MiB'", "\"1 MiB\" is an unmeasured size");
    project.assert_refused("text = 'Faster at 100 gb'", "\"100\" is a figure");
    project.assert_refused("text = 'Faster at any size'", "unmeasured size");
    project.assert_refused("text = 'Faster'\ncase = 'save/1GiB'", "was not measured");
    project.assert_refused(
        "text = 'It is 3x faster'",
        "\"3x\" is a figure that the evidence did not give",
    );
    project.assert_refused("text = 'Twelve times faster'", "\"Twelve times\" is a figure");
    project.check_claim("", "text = 'It cuts durability times to {candidate}'").is("PASS");
    project.assert_refused("text = 'Fewer calls'\nmetric = 'save_count'", "not shown to be better");
    project.assert_refused(
        "text = 'Fewer calls'\nmetric = 'save_count'\nsays = 'figures'",
        "says more than figures",
    );
    project.assert_refused("text = '{candidate:MB}'", "the evidence has no {candidate:MB}");
    project.assert_refused("text = 'Faster'\nmetric = 'spare_ns'", "spare_ns is null");
    // A later run in the same directory is not the run that the claim cites.
    project.check_claim("", GOOD).is("PASS");
    project.bench("--all").is("PASS");
    project.run(&["report", "--claims", "claims.toml"]).is("FAIL").says("has the manifest");
    project.sh("git rev-parse HEAD > head; echo >> harness");
    project.assert_refused(GOOD, "stale: harness has changed");
    project.check_claim(&format!("commit = '{}'", project.read("head").trim()), GOOD).is("PASS");
    project.check_claim("commit = '0123456789ab'", GOOD).is("FAIL").says("it is about the commit");
}

#[test]
fn a_claim_is_refused_if_its_run_cannot_support_it() {
    let Some(project) = BenchProject::new() else { return };
    project.commit_family(&one_case(&[])).bench("--case save").is("PASS");
    project.assert_refused(FIGURES, "exploratory");
    let bound = [("pairs = 6", "pairs = 1"), (GATE, "metric = 'op_ns'\nat-most = 2000")];
    project.sh("cp harness copy");
    let sparse =
        "[fixtures.f]\ncommand = 'truncate -s 1MB $BROWNOUT_DIR/f'\n[[scenario]]\nfixture = 'f'";
    let runs: [(&[(&str, &str)], &str); 6] = [
        (
            &[
                bound[0],
                bound[1],
                ("verify = ", "prepare = 'truncate -s 1MB $BROWNOUT_DIR/f'\nverify = "),
            ],
            "synthetic",
        ),
        (&[("\"500\"", "\"1000\""), ("./harness \"", "./copy\"")], "A against A"),
        (
            &[
                bound[0],
                bound[1],
                ("[baseline]\ncommand = \"./harness\"\nenv = { OP = \"1000\" }", ""),
            ],
            "unpaired",
        ),
        (&[("\"500\"", "\"1100\"")], "tolerated"),
        (&[("\"500\"", "\"2000\"")], "not admitted"),
        (&[bound[0], bound[1], ("[[scenario]]", sparse)], "synthetic"),
    ];
    for (edits, why) in runs {
        project.run_all(&one_case(edits));
        project.assert_refused(FIGURES, why);
    }
    let structural = "kind = 'structural'\nsays = 'figures'\nmetric = 'save_count'\n";
    project.check_claim("", &format!("{structural}text = 'It calls {{candidate}}'")).is("PASS");
    project.assert_refused(
        &format!("{structural}text = 'The median is {{candidate}}'"),
        "one sample has no median",
    );
    project.assert_refused(&format!("kind = 'structural'\n{FIGURES}"), "not time or memory");
}
