//! `--shard`, `merge` and `--resume`, each held against the run that was neither split nor interrupted.

use std::collections::BTreeMap;
use std::fs;
use std::process::Stdio;

use serde_json::Value;

use crate::fs::fuzz::{IS_MARKED, REPAIR};
use crate::pjdfstest::{MANIFESTS, add_file, furnish};
use crate::posix::{FaultFs, TMPFS};
use crate::support::{BROWNOUT, CHECK, Lab, NO_SYNC, Ran, SAFE, eventually, is_root};

/// A safe save of `f`, after two files that no check reads and that add states.
pub(crate) const MANY: &str =
    "echo a > a; mv a b; touch c; echo new > t; sync t; mv t f; sync .; echo saved";

impl Lab {
    /// The options go last, as `fs` has two words before them.
    #[track_caller]
    pub(crate) fn run_with(&self, words: &[&str], more: &[&str]) -> Ran {
        self.finish(self.command(BROWNOUT).args(words).args(more).args(["--json", "report.json"]))
    }

    /// Runs `words` as so many shards, into `NAME-1` and so on, and merges them with `options`.
    #[track_caller]
    fn split(&self, name: &str, count: u32, words: &[&str], options: &[&str]) -> Ran {
        let dirs: Vec<String> = (1..=count).rev().map(|index| format!("{name}-{index}")).collect();
        for (dir, index) in dirs.iter().zip((1..=count).rev()) {
            let ran =
                self.run_with(words, &["--shard", &format!("{index}/{count}"), "--evidence", dir]);
            assert_ne!(ran.verdict, "COULD-NOT-RUN", "{}", ran.text);
        }
        self.run(
            &[&["merge"], options, &dirs.iter().map(String::as_str).collect::<Vec<_>>()].concat(),
        )
    }

    /// Starts `words`, and kills it once its evidence `e` has so many results.
    fn kill_after(&self, results: usize, words: &[&str]) {
        let mut command = self.command(BROWNOUT);
        command
            .args(words)
            .env("TMPDIR", self.path(""))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let mut child = command.spawn().unwrap();
        eventually("some results", || {
            fs::read_to_string(self.path("e/results.jsonl"))
                .is_ok_and(|text| text.lines().count() > results)
        });
        child.kill().unwrap();
        child.wait().unwrap();
    }
}

impl Ran {
    /// Requires the verdict, the checks and the counts of `whole`, but for times and those that are `apart`.
    #[track_caller]
    pub(crate) fn equals(self, whole: &Self, apart: &[&str]) -> Self {
        let is_apart =
            |name: &str| name.ends_with("_ns") || apart.iter().any(|start| name.starts_with(start));
        let essence = |ran: &Self| {
            let checks = ran.json["checks"].as_array().unwrap().iter();
            let mut essence: BTreeMap<String, Value> = checks
                .map(|check| (check["id"].as_str().unwrap().to_owned(), check["status"].clone()))
                .chain(ran.json["counts"].as_object().unwrap().clone())
                .chain(
                    ["verdict", "command", "seed"]
                        .map(|key| (key.to_owned(), ran.json[key].clone())),
                )
                .collect();
            essence.retain(|name, _| !is_apart(name));
            essence
        };
        let (ours, theirs) = (essence(&self), essence(whole));
        let differences: Vec<_> = (ours.keys().chain(theirs.keys()))
            .filter(|key| ours.get(*key) != theirs.get(*key))
            .map(|key| (key, ours.get(key), theirs.get(key)))
            .collect();
        assert!(differences.is_empty(), "{differences:?}\n{}\n{}", self.text, whole.text);
        self
    }
}

#[test]
fn passing_shards_of_crash_share_the_states_and_merge_with_no_command_run() {
    let lab = Lab::new();
    let check =
        format!("echo >> {}; {CHECK}; echo committed > \"$BROWNOUT_OUTCOME\"", lab.text("log"));
    let whole = lab
        .crash(&["--setup", "echo old > f", "--check", &check, "--evidence", "e"], MANY)
        .is("PASS");
    let (states, ran) = (whole.count("states_checked_count") as usize, lab.read("log").len());
    assert!(states > 30);
    lab.split("s", 4, &["crash", "--trace", "e"], &[])
        .equals(&whole, &["crash/recording"])
        .says(&format!("{states} committed"));
    // Each shard has its own controls.
    assert_eq!(lab.read("log").len(), ran + states + 4 * (ran - states));
}

#[test]
fn failing_shards_of_crash_merge_into_the_same_findings_which_replay() {
    let lab = Lab::new();
    lab.save(&["--evidence", "e", "--max-states", "2"], NO_SYNC);
    let words = ["crash", "--trace", "e", "--seed", "5"];
    let whole = lab.run(&words).is("FAIL");
    let merged = lab.split("s", 3, &words, &["--evidence", "m"]).equals(&whole, &[]);
    for id in whole.ids("fail") {
        assert_eq!(merged.note(id, "fix"), whole.note(id, "fix"));
        assert_eq!(merged.note(id, "seen in"), whole.note(id, "seen in"));
    }
    lab.run(&["replay", "m"]).is("FAIL");

    let entry = |id: &str| format!("[[expect]]\nid = '{id}'\nreason = 'known'\n");
    fs::write(
        lab.path("known"),
        format!("version = 1\n{}{}", entry("crash/*/?"), entry("crash/gone")),
    )
    .unwrap();
    let words = [&words[..], &["--expect", "known"]].concat();
    let merged = lab.split("x", 3, &words, &[]).equals(&lab.run(&words), &[]);
    assert_eq!(merged.ids("warn"), ["expectations/stale/crash/gone"]);
}

#[test]
fn a_merge_that_explains_a_failure_keeps_the_classes_and_the_warnings_of_the_other_states() {
    let lab = Lab::new();
    let check = r#"[ -s g ] || [ ! -e g ] || exit 1
        case $(cat f) in new) echo committed ;; old) echo rolled-back ;; *) echo refused Torn ;; esac > "$BROWNOUT_OUTCOME""#;
    let options =
        ["--setup", "echo old > f", "--check", check, "--allow-refusals=Torn", "--evidence", "e"];
    lab.crash(&options, "echo new > f; echo saved; mkdir a b; echo 1 > t; mv t g");
    let words = ["crash", "--trace", "e", "--seed", "5"];
    let whole = lab.run(&words).is("FAIL");
    assert_eq!(whole.ids("warn"), ["crash/refused-after-acknowledgement"]);
    lab.split("s", 3, &words, &[]).equals(&whole, &[]);
}

#[test]
fn an_excused_failure_does_not_cancel_another_with_its_id_from_before_a_resume() {
    let lab = Lab::new();
    let options = ["--setup", "echo old > f", "--check", "./check", "--evidence", "e", "--resume"];
    let known = "version = 1\n[[expect]]\nid = 'crash/*'\nreason = 'known'\nobserved = 'mild'";
    fs::write(lab.path("known"), known).unwrap();
    let test = |word: &str| {
        lab.script("check", &format!("grep -qE 'old|new' f || {{ echo {word}; exit 1; }}"));
        lab.crash(&[&options[..], &["--expect", "known"]].concat(), NO_SYNC)
    };
    test("grave").is("FAIL");
    fs::remove_file(lab.path("e/manifest.json")).unwrap();
    test("mild").is("FAIL").says("and not since");
}

#[test]
fn the_later_stages_of_crash_are_left_to_the_merge() {
    let lab = Lab::new();
    lab.save(&["--evidence", "e"], SAFE);
    let words = ["crash", "--trace", "e", "--seed", "5", "--inject", "eio"];
    let merged = lab.split("s", 2, &words, &[]).equals(&lab.run(&words), &[]);
    assert!(merged.count("faults_fired_count") > 0);
}

#[test]
fn a_shards_failure_stands_where_the_merge_cannot_run_its_check() {
    let lab = Lab::new();
    lab.script("check", CHECK);
    lab.crash(&["--setup", "echo old > f", "--check", "./check", "--evidence", "e"], NO_SYNC);
    lab.split("s", 2, &["crash", "--trace", "e"], &[]).is("FAIL");
    fs::remove_file(lab.path("check")).unwrap();
    let merged = lab.run(&["merge", "s-1", "s-2", "--evidence", "m"]).is("FAIL");
    assert_eq!(merged.ids("could-not-run"), ["crash/control/uncrashed"]);
    ["s-1", "s-2"].into_iter().for_each(|dir| fs::remove_dir_all(lab.path(dir)).unwrap());
    lab.run(&["verify", "m"]).is("PASS");
    lab.run(&["replay", "m", "1", "--check", CHECK]).is("FAIL");
}

#[test]
fn a_shard_that_is_missing_repeated_foreign_unfinished_or_changed_is_refused() {
    let lab = Lab::new();
    lab.save(&["--evidence", "e", "--seed", "1"], SAFE);
    lab.save(&["--evidence", "again", "--seed", "1"], SAFE);
    lab.split("s", 2, &["crash", "--trace", "e"], &[]).is("PASS");
    let refused = |dirs: &[&str], words: &str| {
        lab.run(&[&["merge"], dirs].concat()).is("COULD-NOT-RUN").says(words)
    };
    refused(&["s-2"], "shards are missing: 1/2");
    refused(&["s-1", "s-2", "s-1"], "shard 1/2 is repeated");
    refused(&["s-1", "s-2", "e"], "not the evidence of a shard");
    refused(&["s-1", "tmp"], "holds no events.jsonl");
    fs::write(lab.path("known"), "version = 1").unwrap();
    for (number, (options, words)) in [
        ("--trace again --shard 2/2", "differs in its recording"),
        ("--trace e --shard 2/3", "its number of shards is 3, not 2"),
        ("--trace e --shard 2/2 --seed 2", "its seed is 2, not 1"),
        ("--trace e --shard 2/2 --model ext4", "its model is \"ext4\""),
        ("--trace e --shard 2/2 --max-states 3", "its max states is 3"),
        ("--trace e --shard 2/2 --expect known", "differs in its expectations"),
    ]
    .into_iter()
    .enumerate()
    {
        let dir = format!("foreign-{number}");
        lab.run_with(&["crash", "--evidence", &dir], &options.split(' ').collect::<Vec<_>>());
        refused(&["s-1", &dir], words);
    }
    lab.run(&["crash", "--trace", "e", "--shard", "2/2", "--check", "true", "--evidence", "blind"]);
    lab.run(&[
        "crash",
        "--trace",
        "e",
        "--shard",
        "1/2",
        "--check",
        "true",
        "--evidence",
        "blind-too",
    ]);
    refused(&["blind", "blind-too"], "cannot fail");
    fs::write(lab.path("s-2/results.jsonl"), lab.read("s-2/results.jsonl").lines().next().unwrap())
        .unwrap();
    refused(&["s-1", "s-2"], "results.jsonl is truncated");
    fs::remove_file(lab.path("s-2/manifest.json")).unwrap();
    refused(&["s-1", "s-2"], "did not finish");
    lab.save(&["--shard", "1/2"], SAFE).is("COULD-NOT-RUN").says("shards need --trace");
    // A shard with nothing to do says so, and does not spoil its job.
    lab.run(&["crash", "--trace", "e", "--shard", "900/1000"]).is("WARN").says("nothing to do");
    lab.split("few", 3, &["crash", "--trace", "e", "--max-states", "2", "--min-coverage=0"], &[])
        .is("WARN");
}

#[test]
fn a_killed_crash_run_goes_on_with_its_own_recording_and_seed() {
    let lab = Lab::new();
    let (log, hold) = (lab.text("log"), lab.text("hold"));
    let check = format!(
        "echo >> {log}; while [ -e {hold} ] && [ $(wc -l < {log}) -gt 20 ]; do sleep 1; done; {CHECK}"
    );
    let start = [
        "crash",
        "--setup",
        "echo old > f",
        "--check",
        &check,
        "-j1",
        "--timeout",
        "1h",
        "--evidence",
        "e",
        "--resume",
    ];
    let (workload, json) = (["--", "sh", "-c", MANY], ["--json", "report.json"]);
    fs::write(&hold, "").unwrap();
    lab.kill_after(12, &[&start[..], &workload].concat());
    fs::remove_file(&hold).unwrap();
    // As a power cut may leave it.
    fs::write(lab.path("e/results.jsonl"), lab.read("e/results.jsonl") + "{\"sta\0\0\0\n\0")
        .unwrap();
    let resume = |more: &[&str]| lab.run(&[&start[..], more, &workload].concat());
    let before = lab.read("e/events.jsonl");
    resume(&["--model", "xfs"]).is("COULD-NOT-RUN").says("of another job: its model");
    assert_eq!(lab.read("e/events.jsonl"), before);

    fs::remove_file(&log).unwrap();
    let resumed = resume(&[]).is("PASS").says("resumed: after");
    assert!(lab.read("log").len() as u64 <= resumed.count("states_checked_count") - 5);
    assert_eq!(lab.read("e/events-1.jsonl"), before);
    let seed = resumed.json["seed"].to_string();
    assert!(before.contains(&seed));
    resumed.equals(
        &lab.finish(
            lab.command(BROWNOUT).args(["crash", "--trace", "e", "--seed", &seed]).args(json),
        ),
        &[],
    );
    lab.run(&["verify", "e"]).is("PASS");
    resume(&[]).is("COULD-NOT-RUN").says("nothing to resume");
}

#[test]
fn shards_of_posix_merge_into_the_same_checks_and_causes() {
    let Some(faulty) = FaultFs::new() else { return };
    let (lab, mount) = (&faulty.0, FaultFs::mount("one-link"));
    let words = [
        "posix",
        "mnt",
        "--mount",
        &mount,
        "--seed",
        "3",
        "--include",
        "link/*,unlink/*,feature/*,rename/file*",
    ];
    let whole = lab.run(&words).is("FAIL");
    let merged = lab.split("s", 3, &words, &[]).equals(&whole, &[]);
    assert!(whole.ids("fail").len() > 3 && !whole.ids("skipped").is_empty());
    assert_eq!(merged.text.matches("\nFAIL").count(), whole.text.matches("\nFAIL").count());
}

#[test]
fn random_sequences_are_split_and_resumed() {
    let lab = crate::posix::lab();
    let mount = if brownout_sys::is_root() { &["--mount", TMPFS][..] } else { &[] };
    let words =
        [&["posix", "mnt", "--random", "30000", "--mix", "fsx", "-j1", "--seed", "3"], mount]
            .concat();
    let whole = lab.run(&words).is("PASS");
    lab.split("s", 2, &words, &[]).equals(&whole, &[]);
    let words = [&words[..], &["--evidence", "e", "--resume"]].concat();
    lab.run(&words).equals(&whole, &[]);
    let results = lab.read("e/results.jsonl");
    let kept: Vec<&str> = results.split_inclusive('\n').collect();
    fs::write(lab.path("e/results.jsonl"), kept[..kept.len() - 4].concat()).unwrap();
    fs::remove_file(lab.path("e/manifest.json")).unwrap();
    lab.run(&words).equals(&whole, &[]);
    // One line says that it was resumed. The probes run again, and so do the three sequences that were lost.
    assert_eq!(lab.read("e/results.jsonl").lines().count(), 2 * kept.len() - 1 - 15);
}

#[test]
fn shards_of_pjdfstest_merge_into_the_same_buckets_and_a_killed_run_resumes() {
    if !is_root() {
        return;
    }
    let lab = crate::posix::lab();
    furnish(&lab);
    let [log, hold] = ["log", "hold"].map(|name| lab.text(name));
    add_file(&lab, "a/00.t", &format!("echo >> {log}; echo 1..2; echo ok 1; echo ok 2"));
    add_file(
        &lab,
        "z/00.t",
        &format!("while [ -e {hold} ]; do :; done; echo 1..2; echo ok 1; echo ok 2"),
    );
    let words =
        [&["pjdfstest", "mnt", "--pjdfstest", "suite", "--profile", "full", "-j1"], &MANIFESTS[..]]
            .concat();
    let whole = lab.run(&words).finds(&["open/00.t"]);
    lab.split("s", 3, &words, &[]).equals(&whole, &[]).says("unexpected fails: 1");
    let words = [&words[..], &["--evidence", "e", "--resume"]].concat();
    fs::write(&hold, "").unwrap();
    lab.kill_after(2, &words);
    fs::remove_file(&hold).unwrap();
    lab.run(&words).equals(&whole, &[]);
    assert_eq!(lab.read("log").len(), 3);
}

#[test]
fn shards_of_fs_crash_share_the_budget_and_their_findings_replay() {
    let Some(lab) = crate::fs::lab(&[]) else { return };
    // Each workload is recorded anew, and so has other writes each time.
    let varying = ["workloads", "states_in_recovery", "flushes", "kernel", "verdict"];
    let words = ["fs", "crash", "ext4", "--max-states", "41", "--seed", "3", "-j2"];
    // Each shard passes by itself, and only the merge is held to the floor.
    assert_eq!(lab.split("low", 2, &words, &[]).ids("could-not-run"), ["coverage/floor"]);
    let words = [&words[..], &["--min-coverage", "20"]].concat();
    let whole = lab.run_with(&words, &[]).passes_below_the_floor();
    lab.split("s", 2, &words, &[]).equals(&whole, &varying).says("all 41 states mount");
    let words = [&words[..], &["--evidence", "e", "--resume"]].concat();
    lab.kill_after(1, &words);
    lab.run_with(&words, &[]).equals(&whole, &varying).says("resumed: after");

    let words = [
        "fs",
        "crash",
        "ext4",
        "--mount-options",
        "nobarrier",
        "--length",
        "1",
        "--max-states",
        "8",
        "-j1",
    ];
    let merged = lab.split("bad", 2, &words, &["--evidence", "m"]).is("FAIL");
    assert!(merged.note(merged.ids("fail")[0], "kept").contains("/m/shard-"));
    lab.run(&["replay", "m", "1"]).is("FAIL");
}

#[test]
fn a_shard_that_its_findings_stopped_is_not_made_whole_by_excusing_them() {
    let Some(lab) = crate::fs::lab(&[]) else { return };
    let words = "fs crash ext4 --mount-options nobarrier --length 1 --shard 1/1 --evidence s";
    lab.run_with(&words.split(' ').collect::<Vec<_>>(), &[]).says("until enough had been found");
    fs::write(lab.path("known"), "version = 1\n[[expect]]\nid = '*'\nreason = 'known'").unwrap();
    assert_eq!(
        lab.run(&["merge", "s", "--expect", "known"]).ids("could-not-run"),
        ["run/cut-short"]
    );
}

#[test]
fn shards_on_unlike_filesystems_are_refused_and_a_failure_outlasts_a_resume() {
    let Some(faulty) = FaultFs::new() else { return };
    let lab = &faulty.0;
    let shard = |fault: &str, shard: &str, dir: &str| {
        faulty.posix(
            fault,
            &["--include", "rmdir/on-*", "--shard", shard, "--evidence", dir, "--resume"],
        )
    };
    shard("text-names", "1/2", "a");
    shard("", "2/2", "b");
    lab.run(&["merge", "a", "b"]).is("COULD-NOT-RUN").says("to have byte-names");

    shard("rmdir-errno", "1/1", "c").is("FAIL");
    for _ in 0..2 {
        fs::remove_file(lab.path("c/manifest.json")).unwrap();
        shard("", "1/1", "c").finds(&["rmdir/on-nonempty-dir"]).says("and not since");
    }
    // An attempt that is killed has not yet said what stands from the one before.
    fs::remove_file(lab.path("c/manifest.json")).unwrap();
    fs::write(lab.path("c/events.jsonl"), lab.read("c/events.jsonl").lines().next().unwrap())
        .unwrap();
    shard("", "1/1", "c").finds(&["rmdir/on-nonempty-dir"]);
    lab.run(&["merge", "c"]).finds(&["rmdir/on-nonempty-dir"]);
}

#[test]
fn shards_of_a_recording_that_holds_its_own_path_take_turns() {
    let lab = Lab::new();
    let check = format!(r#"[ "$(cat home)" = "$PWD" ] && {{ {CHECK}; }}"#);
    lab.crash(&["--setup", "echo old > f; pwd > home", "--check", &check, "--evidence", "e"], MANY);
    let shards = ["1", "2", "3"].map(|index| {
        let mut command = lab.command(BROWNOUT);
        command.args([
            "crash",
            "--trace",
            "e",
            "--evidence",
            index,
            "--shard",
            &format!("{index}/3"),
        ]);
        command.stdout(Stdio::null()).spawn().unwrap()
    });
    assert!(shards.into_iter().all(|mut shard| shard.wait().unwrap().success()));
    lab.run(&["merge", "1", "2", "3"]).is("PASS");
}

#[test]
fn shards_of_fs_fuzz_merge_into_the_same_fates_and_findings() {
    let Some(lab) = crate::fs::lab(&[]) else { return };
    let check = format!(r#"if {IS_MARKED}; then kill -ABRT $$; fi; e2fsck -fn "$BROWNOUT_DEVICE""#);
    lab.describe("ext4", &format!("check = '{check}'\n{REPAIR}"));
    assert!(
        lab.command("mkfs.ext4").args(["-q", "seed.img", "2M"]).output().unwrap().status.success()
    );
    let words = [
        "fs",
        "fuzz",
        "own.toml",
        "--checker",
        "--from",
        "seed.img",
        "--images",
        "24",
        "--seed",
        "3",
    ];
    let whole = lab.run_with(&words, &[]).finds(&["fuzz/checker/sigabrt"]);
    lab.split("s", 2, &words, &["--evidence", "m"]).equals(&whole, &[]);
    lab.run(&["replay", "m"]).finds(&["fuzz/checker/sigabrt"]);
    let words = [&words[..], &["--evidence", "e", "--resume"]].concat();
    lab.kill_after(5, &words);
    lab.run_with(&words, &[]).equals(&whole, &[]).says("resumed: after");
}

#[test]
fn a_finding_of_fs_fuzz_outlasts_a_kill_while_it_is_shrunk() {
    let Some(lab) = crate::fs::lab(&[]) else { return };
    let [once, held] = ["once", "held"].map(|name| lab.text(name));
    // It crashes once, and holds up the next try.
    let check = format!(
        r#"if {IS_MARKED} && [ ! -e {held} ]; then mkdir {once} && kill -ABRT $$; : > {held}; sleep 60; fi; e2fsck -fn "$BROWNOUT_DEVICE""#
    );
    lab.describe("ext4", &format!("check = '{check}'\n{REPAIR}"));
    let words = "fs fuzz own.toml --checker --images 24 --seed 3 -j1 --evidence e --resume";
    let words: Vec<&str> = words.split(' ').collect();
    let mut command = lab.command(BROWNOUT);
    let mut child =
        command.args(&words).env("TMPDIR", lab.path("")).stdout(Stdio::null()).spawn().unwrap();
    eventually("the second try", || lab.path("held").exists());
    child.kill().and_then(|()| child.wait()).unwrap();
    lab.run_with(&words, &[]).finds(&["fuzz/checker/sigabrt"]).says("and not since");
}
