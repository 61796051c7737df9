//! `report --claims`.

use std::fs;

use super::{GATE, Project, one};
use crate::support::Ran;

const GOOD: &str = "text = 'At 1 MB it takes {candidate}, {inverse} times less than {baseline:µs} ({pairs} pairs).'";
const FIGURES: &str = "says = 'figures'\ntext = 'The ratio is {ratio}.'";

impl Project {
    /// Judges one claim on the last run.
    #[track_caller]
    fn claim(&self, binding: &str, claim: &str) -> Ran {
        let manifest =
            self.run(&["verify", "evidence"]).note("evidence/intact", "manifest sha256").to_owned();
        let usual = [("case", "'save/1MB'"), ("metric", "'op_ns'")]
            .into_iter()
            .filter(|(key, _)| !claim.contains(&format!("{key} =")));
        let usual: String = usual.map(|(key, value)| format!("{key} = {value}\n")).collect();
        let text = format!(
            "version = 1\n[evidence.e]\ndir = 'evidence'\nmanifest = '{manifest}'\n{binding}\n[[claim]]\nid = 'c'\nevidence = 'e'\n{usual}{claim}"
        );
        fs::write(self.path("claims.toml"), text).unwrap();
        self.sh("rm -f claims.md");
        self.run(&["report", "--claims", "claims.toml", "--markdown", "claims.md"])
    }

    #[track_caller]
    fn refuses(&self, claim: &str, why: &str) {
        let ran = self.claim("", claim).finds(&["claim/c"]).says(why);
        assert_eq!(ran.note("claim/c", "class"), "documentation failure");
        assert!(!self.path("claims.md").exists());
    }
}

#[test]
fn a_sentence_takes_its_figures_from_the_evidence_and_says_no_more() {
    let Some(project) = Project::new() else { return };
    project.all(&one(&[])).is("PASS");
    project.refuses(GOOD, "no file or count of bytes in it is half as large");
    let fixture = "[fixtures.f]\ncommand = 'head -c 1MB /dev/urandom >$BROWNOUT_DIR/f'\n[[scenario]]\nfixture = 'f'";
    project.all(&one(&[("[[scenario]]", fixture)])).is("PASS");
    let sentence = "At 1 MB it takes 500 ns, 2.00 times less than 1 µs (6 pairs).";
    project.claim("", GOOD).is("PASS").says(sentence);
    assert!(project.read("claims.md").contains(sentence));
    let published = format!("{GOOD}\ndocument = 'README'");
    fs::write(project.path("README"), format!("Fast.\r\n{}", sentence.replace(", ", ",\r\n")))
        .unwrap();
    project.claim("", &published).is("PASS");
    project.sh("sed -i s/500/400/ README");
    project.refuses(&published, "README does not say");
    project.refuses("text = 'Faster at 1 MiB'", "\"1 MiB\" is an unmeasured size");
    project.refuses("text = 'Faster at 100 gb'", "\"100\" is a figure");
    project.refuses("text = 'Faster at any size'", "unmeasured size");
    project.refuses("text = 'Faster'\ncase = 'save/1GiB'", "was not measured");
    project
        .refuses("text = 'It is 3x faster'", "\"3x\" is a figure that the evidence did not give");
    project.refuses("text = 'Twelve times faster'", "\"Twelve times\" is a figure");
    project.claim("", "text = 'It cuts durability times to {candidate}'").is("PASS");
    project.refuses("text = 'Fewer calls'\nmetric = 'save_count'", "not shown to be better");
    project.refuses(
        "text = 'Fewer calls'\nmetric = 'save_count'\nsays = 'figures'",
        "says more than figures",
    );
    project.refuses("text = '{candidate:MB}'", "the evidence has no {candidate:MB}");
    project.refuses("text = 'Faster'\nmetric = 'spare_ns'", "spare_ns is null");
    // A later run in its place is not the one that was cited.
    project.claim("", GOOD).is("PASS");
    project.bench("--all").is("PASS");
    project.run(&["report", "--claims", "claims.toml"]).is("FAIL").says("has the manifest");
    project.sh("git rev-parse HEAD > head; echo >> harness");
    project.refuses(GOOD, "stale: harness has changed");
    project.claim(&format!("commit = '{}'", project.read("head").trim()), GOOD).is("PASS");
    project.claim("commit = '0123456789ab'", GOOD).is("FAIL").says("it is about the commit");
}

#[test]
fn a_claim_cannot_rest_on_a_run_that_does_not_bear_it() {
    let Some(project) = Project::new() else { return };
    project.freeze(&one(&[])).bench("--case save").is("PASS");
    project.refuses(FIGURES, "exploratory");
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
        project.all(&one(edits));
        project.refuses(FIGURES, why);
    }
    let structural = "kind = 'structural'\nsays = 'figures'\nmetric = 'save_count'\n";
    project.claim("", &format!("{structural}text = 'It calls {{candidate}}'")).is("PASS");
    project.refuses(
        &format!("{structural}text = 'The median is {{candidate}}'"),
        "one sample has no median",
    );
    project.refuses(&format!("kind = 'structural'\n{FIGURES}"), "not time or memory");
}
