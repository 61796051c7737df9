//! `brownout bench`. Families report times that are made up, so that no test depends on this machine's speed.

mod claims;
mod classes;
mod custody;
mod fixtures;
mod quick;
mod resources;
mod storage;

use std::fs;

use crate::support::{Lab, Ran, has};

/// The baseline takes 1,000 ns, and the candidate 500.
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

/// A repository that holds a family.
struct Project(Lab);

impl std::ops::Deref for Project {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.0
    }
}

impl Project {
    fn new() -> Option<Self> {
        let this = has("git").then(|| Self(Lab::new()))?;
        this.script("harness", HARNESS);
        this.sh("git init -q");
        Some(this)
    }

    #[track_caller]
    fn sh(&self, script: &str) {
        assert!(self.command("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
    }

    /// Writes the family, with each first text replaced by the second.
    #[track_caller]
    fn write(&self, edits: &[(&str, &str)]) {
        let edit = |text: String, (old, new): &(&str, &str)| {
            assert!(text.contains(old), "{old}");
            text.replacen(old, new, 1)
        };
        fs::write(self.path("family.toml"), edits.iter().fold(FAMILY.to_owned(), edit)).unwrap();
    }

    /// Writes it and commits it.
    #[track_caller]
    fn freeze(&self, edits: &[(&str, &str)]) -> &Self {
        self.write(edits);
        self.sh("git add family.toml harness; git -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false commit -q --allow-empty -m freeze");
        self
    }

    /// Its evidence takes the place of the last run's.
    #[track_caller]
    fn bench(&self, options: &str) -> Ran {
        self.sh("rm -rf evidence");
        self.run(
            &["bench", "family.toml", "--evidence", "evidence"]
                .into_iter()
                .chain(options.split_whitespace())
                .collect::<Vec<_>>(),
        )
    }

    #[track_caller]
    fn all(&self, edits: &[(&str, &str)]) -> Ran {
        self.freeze(edits).bench("--all")
    }

    /// Those of one scope.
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

/// The edits for a family of one case, and these.
fn one<'a>(edits: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
    [&ONE_CASE, edits].concat()
}

#[test]
fn a_complete_run_of_a_committed_family_is_admitted_and_its_pairs_alternate() {
    let Some(project) = Project::new() else { return };
    let ran = project
        .all(&[("pairs = 6", "pairs = 8\nwarmup = 1\nseeds = [3, 4]")])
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
    let Some(project) = Project::new() else { return };
    project.script("harness", "touch ran");
    let flaws = [
        ("version = 1", "version = 2", "line 1: this brownout reads version 1"),
        ("cases = 2", "cases = 3", "line 5: the scenarios and their sizes make 2 cases"),
        ("[\"harness\"]", "[\"absent\"]", "line 6: \"absent\": No such file"),
        ("pairs = 6", "pairs = 5", "line 16: pairs must be at least 6"),
        ("cache = \"warm\"", "cash = \"warm\"", "line 19: unknown field `cash`"),
        ("\"60s\"", "\"soon\"", "line 22: \"soon\" is no time"),
        ("verify = ", "cleanup = ", "line 24: give either verify"),
        ("\"spare_ns\"", "\"spare\"", "line 36: \"spare\" must be in lower case, and end in _ns"),
        ("\"2MiB\"", "\"1000kB\"", "line 40: a size is there twice"),
        ("metric = \"op_ns\"", "metric = \"po_ns\"", "line 44: nothing measures \"po_ns\""),
        ("regression-percent = 15", "at-most = \"3MB\"", "line 44: \"3MB\" is no time"),
        ("regression-percent = 15", "", "line 44: a gate has exactly one of"),
    ];
    for (old, new, cause) in flaws {
        project.write(&[(old, new)]);
        project.bench("--all").is("COULD-NOT-RUN").says(cause);
    }
    project.write(&[]);
    project.bench("").is("COULD-NOT-RUN").says("--case ID while you work, or --all");
    project.bench("--case save/1MiB").is("COULD-NOT-RUN").says("save/1MB, save/2MiB");
    project.bench("--self-check").is("PASS").says("2 cases of 6 pairs each");
    project.write(&[(CANDIDATE, "./harness '\"")]);
    project.bench("--self-check").is("COULD-NOT-RUN").says("the shell cannot read");
    assert!(!project.path("ran").exists());
}

#[test]
fn three_pairs_bounds_ratios_rates_and_slopes_can_each_fail() {
    let Some(project) = Project::new() else { return };
    let three = ("pairs = 6", "pairs = 3\nrule = \"three-pair\"");
    project.all(&one(&[three, ("\"500\"", "\"1150\"")])).is("PASS");
    project.all(&one(&[three, ("\"500\"", "\"1151\"")])).is("FAIL").says("material regression");
    let rate = (
        "[[scenario]]",
        "rates = { saves_per_second = [\"save_count\", \"op_ns\"] }\n[[scenario]]",
    );
    let grows = (CANDIDATE, "OP=$((BROWNOUT_SIZE / 2000)) ./harness\"");
    for (metric, bound, holds, fails) in [
        ("op_ns", "at-most", "\"1048ns\"", "1047"),
        ("op_ns", "ratio-at-most", "1.05", "1.04"),
        ("op_ns", "slope-at-most", "0.00051", "0.00049"),
        ("op_ns", "spread-at-most", "548", "547"),
        ("saves_per_second", "at-least", "954_000", "955_000"),
        ("saves_per_second", "ratio-at-least", "0.95", "0.96"),
    ] {
        let run = |value: &str| {
            project.all(&[
                ("pairs = 6", "pairs = 1"),
                rate,
                grows,
                (GATE, &format!("metric = \"{metric}\"\n{bound} = {value}")),
            ])
        };
        run(holds).is("PASS");
        run(fails).is("FAIL").says(&format!("{metric}/{bound}"));
    }
}

#[test]
fn noise_that_could_hide_a_regression_gets_more_pairs_and_no_plain_pass() {
    let Some(project) = Project::new() else { return };
    let noisy = (CANDIDATE, "OP=$BROWNOUT_SEED ./harness\"");
    let ran = project
        .all(&one(&[noisy, ("pairs = 6", "pairs = 6\nmost-pairs = 20\nseeds = [900, 1300]")]));
    assert_eq!(ran.count("pairs_count"), 20);
    ran.is("WARN").says("too noisy to rule a regression out").says("not admitted");
    let wild = ("\"./harness\"", "\"OP=$BROWNOUT_SEED ./harness\"");
    project
        .all(&one(&[wild, ("pairs = 6", "pairs = 6\nseeds = [10, 10, 9000]")]))
        .is("COULD-NOT-RUN")
        .says("planted threefold regression went unseen");
}
