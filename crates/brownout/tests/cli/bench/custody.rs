//! Tests of what a benchmark's evidence stores, and of the tables made from it.

use std::fs;
use std::process::Stdio;

use super::{BenchProject, CANDIDATE, one_case};
use crate::support::{BROWNOUT, eventually};

#[test]
fn no_secret_is_stored_or_shown() {
    let Some(project) = BenchProject::new() else { return };
    let command = "CODE=inline; echo $MY_TOKEN $PIN $DB_PASSWORD --password hunter22 redis://me:opensesame@host; exit 1\"";
    project.commit_family(&one_case(&[
        (CANDIDATE, command),
        ("cases = ", "secrets = ['PIN', 'CODE']\ncases = "),
        ("OP = \"500\"", "PIN = 'q7zq', DB_PASSWORD = 'in-the-file'"),
    ]));
    let run = |words: &[&str]| {
        project
            .run_command(
                project.command(BROWNOUT).arg("bench").args(words).env("MY_TOKEN", "from-outside"),
            )
            .says("[redacted]")
            .text
    };
    let mut kept = run(&["family.toml", "--all", "--evidence", "evidence"]);
    kept += &run(&[
        "--baseline",
        "API_KEY=hunter22 sh -c 'echo $API_KEY; false'",
        "--candidate",
        "true",
        "--evidence",
        "quick",
    ]);
    for file in
        ["evidence", "quick"].into_iter().flat_map(|dir| fs::read_dir(project.path(dir)).unwrap())
    {
        kept += &fs::read_to_string(file.unwrap().path()).unwrap();
    }
    for secret in ["inline", "from-outside", "q7zq", "in-the-file", "hunter22", "opensesame"] {
        assert!(!kept.contains(secret), "{secret}\n{kept}");
    }
    project.run(&["verify", "evidence"]).is("PASS");
}

#[test]
fn report_regenerates_the_same_tables_and_escapes_user_text() {
    let Some(project) = BenchProject::new() else { return };
    project
        .commit_family(&one_case(&[("[candidate]", "[candidate]\nname = '=cmd|<b>*x*'")]))
        .bench("--all --markdown a.md --csv a.csv")
        .is("PASS");
    project.sh("rm family.toml harness");
    project
        .run(&["report", "evidence", "--markdown", "b.md", "--csv", "b.csv"])
        .is("PASS")
        .says("PASS  admitted");
    assert_eq!(
        [project.read("a.md"), project.read("a.csv")],
        [project.read("b.md"), project.read("b.csv")]
    );
    assert!(project.read("a.md").contains(r"| =cmd\|\<b\>\*x\*, median (range) |"));
    assert!(
        project
            .read("a.csv")
            .contains("save/1MB,measure,candidate,'=cmd|<b>*x*,1,1,true,op_ns,500,")
    );
    project.run(&["report", "evidence", "--csv", "evidence/c.csv"]).is("COULD-NOT-RUN");
    project.run(&["verify", "evidence"]).is("WARN");
}

#[test]
fn one_sample_shows_no_median() {
    let Some(project) = BenchProject::new() else { return };
    let ran = project
        .commit_family(&one_case(&[
            ("pairs = 6", "pairs = 1"),
            ("regression-percent = 15", "at-most = 600"),
        ]))
        .bench("--all --markdown a.md")
        .is("PASS");
    assert!(
        !ran.text.contains("median") && !project.read("a.md").contains("median"),
        "{}",
        ran.text
    );
}

#[test]
fn an_interrupted_campaign_keeps_its_samples_and_is_not_admitted() {
    let Some(project) = BenchProject::new() else { return };
    project.commit_family(&one_case(&[(CANDIDATE, "echo >> runs; [ $(wc -l < runs) -lt 3 ] || { echo $$ > pid.new; mv pid.new pid; exec sleep 60; }; ./harness\"")]));
    for signal in ["-INT", "-KILL"] {
        project.sh("rm -rf runs pid evidence");
        let mut command = project.command(BROWNOUT);
        let child = command
            .args(["bench", "family.toml", "--all", "--evidence", "evidence"])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        eventually("the third pair to start", || project.path("pid").exists());
        project.sh(&format!("kill {signal} {}", child.id()));
        let output = child.wait_with_output().unwrap();
        eventually("the benchmark command to exit", || {
            !std::path::Path::new("/proc").join(project.read("pid").trim()).exists()
        });
        if signal == "-INT" {
            project
                .verify_output(output)
                .is("COULD-NOT-RUN")
                .says("has 2 of the 6 valid pairs")
                .says("not admitted");
        }
        project.sh("rm -rf tmp/*");
        project.run(&["report", "evidence", "--csv", "kept.csv"]).is("COULD-NOT-RUN");
        assert_eq!(project.read("kept.csv").matches(",true,op_ns,").count(), 4);
    }
}
