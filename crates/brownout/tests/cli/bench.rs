//! Tests of `brownout bench`. The test families report made-up times, so that no test depends on
//! the machine's speed.

mod claims;
mod classes;
mod custody;
mod fixtures;
mod quick;
mod resources;
mod storage;

use std::fs;

use crate::support::{RunOutput, TestEnv, has_program};
use crate::transcript::Transcript;

/// The family that the tests edit. Its baseline reports 1,000 ns, and its candidate 500 ns.
const FAMILY: &str = r#"version = 1
id = "save"
claim = "The candidate saves no slower."
treatment = "The value of OP"
cases = 2
sources = ["harness"]

[contract]
operation = "save"
acknowledgement = "It returns"

[timing]
start = "Before the call"
end = "After it"

[sampling]
pairs = 6
confidence = 95
cache = "warm"

[limits]
measure = "60s"

[steps]
verify = 'test -s "$BROWNOUT_DIR/out"'

[baseline]
command = "./harness"
env = { OP = "1000" }

[candidate]
command = "./harness "
env = { OP = "500" }

[harness]
metrics = ["op_ns", "spare_ns"]
calls = { save_count = 1, trips_count = "equal" }
forbidden = ["fallback_count"]

[[scenario]]
id = "save"
sizes = ["1MB", "2MiB"]

[[gate]]
metric = "op_ns"
regression-percent = 15
"#;

const HARNESS: &str = r#"echo saved > "$BROWNOUT_DIR/out"
printf '%s\r\n' "op_ns $OP" "save_count ${SAVES:-1}" "" "trips_count ${TRIPS:-2}" "fallback_count ${FALLBACK:-0}" >> "$BROWNOUT_METRICS""#;

/// A git repository that holds the test family and its harness.
struct BenchProject(TestEnv, Transcript);

impl std::ops::Deref for BenchProject {
    type Target = TestEnv;

    fn deref(&self) -> &TestEnv {
        &self.0
    }
}

impl BenchProject {
    fn new() -> Option<Self> {
        let this = has_program("git").then(|| Self(TestEnv::new(), Transcript::default()))?;
        this.script("harness", HARNESS);
        this.sh("git init -q");
        Some(this)
    }

    #[track_caller]
    fn sh(&self, script: &str) {
        assert!(self.command("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
    }

    /// Writes `FAMILY` to `family.toml`, applying each `(old, new)` replacement once.
    #[track_caller]
    fn write_family(&self, edits: &[(&str, &str)]) {
        let edit = |text: String, (old, new): &(&str, &str)| {
            assert!(text.contains(old), "{old}");
            text.replacen(old, new, 1)
        };
        fs::write(self.path("family.toml"), edits.iter().fold(FAMILY.to_owned(), edit)).unwrap();
    }

    /// Writes the edited family and commits it.
    #[track_caller]
    fn commit_family(&self, edits: &[(&str, &str)]) -> &Self {
        self.write_family(edits);
        self.sh("git add family.toml harness; git -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false commit -q --allow-empty -m freeze");
        self
    }

    /// Runs `brownout bench` on the family, replacing the evidence of any earlier run.
    #[track_caller]
    fn bench(&self, options: &str) -> RunOutput {
        let _ = fs::remove_dir_all(self.path("evidence"));
        let mut arguments = vec!["bench", "family.toml", "--evidence", "evidence"];
        arguments.extend(options.split_whitespace());
        let family = fs::read_to_string(self.path("family.toml")).unwrap();
        let edited = family.lines().filter(|line| {
            !FAMILY.lines().any(|old| old == *line)
                && !["cases = 1", "sizes = [\"1MB\"]"].contains(line)
        });
        let input = edited.chain([options]).collect::<Vec<_>>().join("\n");
        self.1.record(&input, self.run(&arguments), &["admission", "family"])
    }

    /// Commits the edited family, and runs it with `--all`.
    #[track_caller]
    fn run_all(&self, edits: &[(&str, &str)]) -> RunOutput {
        self.commit_family(edits).bench("--all")
    }

    /// The rows in `samples.jsonl` that have the given scope.
    fn rows(&self, scope: &str) -> Vec<serde_json::Value> {
        let text = self.read("evidence/samples.jsonl");
        text.lines()
            .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap())
            .filter(|row| row["scope"] == scope)
            .collect()
    }
}

const ONE_CASE: [(&str, &str); 2] = [("cases = 2", "cases = 1"), (", \"2MiB\"", "")];
const CANDIDATE: &str = "./harness \"";
const GATE: &str = "metric = \"op_ns\"\nregression-percent = 15";

/// The edits for a shorter run, whose gate needs no minimum number of pairs.
const TWO_PAIRS: [(&str, &str); 2] =
    [("pairs = 6", "pairs = 2"), (GATE, "metric = 'op_ns'\nat-most = 600")];

/// `edits`, preceded by the edits that reduce the family to one case.
fn one_case<'a>(edits: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
    [&ONE_CASE, edits].concat()
}

#[test]
fn a_complete_run_of_a_committed_family_is_admitted_and_its_pairs_alternate() {
    let Some(project) = BenchProject::new() else { return };
    let ran = project
        .run_all(&[("pairs = 6", "pairs = 8\nwarmup = 1\nseeds = [3, 4]")])
        .is("PASS")
        .says("op_ns is faster: ratio 0.50 (0.50–0.50)");
    assert!(ran.ids("pass").contains(&"admission"));
    assert_eq!(ran.count("pairs_count"), 16);
    let firsts: Vec<String> = project
        .rows("measure")
        .iter()
        .step_by(2)
        .take(4)
        .map(|row| format!("{} {}", row["arm"].as_str().unwrap(), row["seed"]))
        .collect();
    assert_eq!(firsts, ["baseline 3", "candidate 4", "candidate 3", "baseline 4"]);
    let spare = &project.rows("measure")[0]["metrics"]["spare_ns"];
    assert_eq!(
        *spare,
        serde_json::json!({ "value": null, "reason": "the command did not report it" })
    );
    assert_eq!([project.rows("warmup").len(), project.rows("verify").len()], [4, 32]);
}

#[test]
fn a_malformed_family_is_refused_with_its_line_before_anything_runs() {
    let Some(project) = BenchProject::new() else { return };
    project.script("harness", "touch ran");
    let mistakes = [
        ("version = 1", "version = 2"),
        ("cases = 2", "cases = 3"),
        ("[\"harness\"]", "[\"absent\"]"),
        ("pairs = 6", "pairs = 5"),
        ("cache = \"warm\"", "cash = \"warm\""),
        ("\"60s\"", "\"soon\""),
        ("verify = ", "cleanup = "),
        ("\"spare_ns\"", "\"spare\""),
        ("\"2MiB\"", "\"1000kB\""),
        ("metric = \"op_ns\"", "metric = \"po_ns\""),
        ("regression-percent = 15", "at-most = \"3MB\""),
        ("regression-percent = 15", ""),
    ];
    for mistake in mistakes {
        project.write_family(&[mistake]);
        project.bench("--all").is("COULD-NOT-RUN");
    }
    project.write_family(&[]);
    project.bench("").is("COULD-NOT-RUN");
    project.bench("--case save/1MiB").is("COULD-NOT-RUN");
    project.bench("--self-check").is("PASS");
    project.1.snapshot();
    project.write_family(&[(CANDIDATE, "./harness '\"")]);
    project.bench("--self-check").is("COULD-NOT-RUN").says("has a shell syntax error");
    assert!(!project.path("ran").exists());
}

#[test]
fn each_kind_of_bound_passes_at_its_limit_and_fails_beyond_it() {
    let Some(project) = BenchProject::new() else { return };
    let three = ("pairs = 6", "pairs = 3\nrule = \"three-pair\"");
    project.run_all(&one_case(&[three, ("\"500\"", "\"1150\"")])).is("PASS");
    project.run_all(&one_case(&[three, ("\"500\"", "\"1151\"")])).is("FAIL");
    let rate = (
        "[[scenario]]",
        "rates = { saves_per_second = [\"save_count\", \"op_ns\"] }\n[[scenario]]",
    );
    let grows = (CANDIDATE, "OP=$((BROWNOUT_SIZE / 2000)) ./harness\"");
    let bounds = [
        ("op_ns", "at-most", "\"1048ns\"", "1047"),
        ("op_ns", "ratio-at-most", "1.05", "1.04"),
        ("op_ns", "slope-at-most", "0.00051", "0.00049"),
        ("op_ns", "spread-at-most", "548", "547"),
        ("saves_per_second", "at-least", "954_000", "955_000"),
        ("saves_per_second", "ratio-at-least", "0.95", "0.96"),
    ];
    let run = |is_missed: bool| {
        let gates = bounds.map(|(metric, bound, holds, fails)| {
            format!("metric = '{metric}'\n{bound} = {}", if is_missed { fails } else { holds })
        });
        project.run_all(&[
            ("pairs = 6", "pairs = 1"),
            rate,
            grows,
            (GATE, &gates.join("\n[[gate]]\n")),
        ])
    };
    run(false).is("PASS");
    let missed = run(true).is("FAIL");
    for (metric, bound, ..) in bounds {
        assert!(missed.ids("fail").iter().any(|id| id.ends_with(&format!("/{metric}/{bound}"))));
    }
    project.1.snapshot();
}

#[test]
fn noise_that_could_hide_a_regression_doubles_the_pairs_and_never_passes() {
    let Some(project) = BenchProject::new() else { return };
    let noisy = (CANDIDATE, "OP=$BROWNOUT_SEED ./harness\"");
    let ran = project.run_all(&one_case(&[
        noisy,
        ("pairs = 6", "pairs = 6\nmost-pairs = 20\nseeds = [900, 1300]"),
    ]));
    assert_eq!(ran.count("pairs_count"), 20);
    ran.is("WARN");
    let very_noisy = ("\"./harness\"", "\"OP=$BROWNOUT_SEED ./harness\"");
    project
        .run_all(&one_case(&[very_noisy, ("pairs = 6", "pairs = 6\nseeds = [10, 10, 9000]")]))
        .is("COULD-NOT-RUN");
    project.1.snapshot();
}
