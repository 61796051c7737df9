//! Tests of `brownout lint`.

use serde_json::Value;

use crate::gate::TestRepo;
use crate::support::RunOutput;

const BAD_CODE: &str = "fn f(p: &Path) -> bool { p.exists() }\n";

#[track_caller]
fn lint(repo: &TestRepo, arguments: &[&str]) -> RunOutput {
    repo.0.run(&[&["lint", "--sarif", "out.sarif"], arguments].concat())
}

fn sarif(repo: &TestRepo) -> Value {
    serde_json::from_str::<Value>(&repo.0.read("out.sarif")).unwrap()["runs"][0].take()
}

/// The line and rule of each finding in the last run's SARIF file.
fn sarif_findings(repo: &TestRepo) -> Vec<(u64, String)> {
    let line = |result: &Value| {
        result["locations"][0]["physicalLocation"]["region"]["startLine"].as_u64().unwrap()
    };
    let results = sarif(repo)["results"].take();
    results
        .as_array()
        .unwrap()
        .iter()
        .map(|result| (line(result), result["ruleId"].as_str().unwrap().to_owned()))
        .collect()
}

#[test]
fn each_bad_pattern_is_found_and_correct_code_is_not_flagged() {
    let text = include_str!("../programs/linted.txt");
    let marked = (1..)
        .zip(text.lines())
        .filter_map(|(number, line)| Some((number, line.split_once("//~ ")?.1.to_owned())));
    let marked: Vec<(u64, String)> = marked.collect();
    for saved in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
        let repo = TestRepo::new(&[("a.rs", &saved)]);
        lint(&repo, &["repo"]).is("FAIL");
        assert_eq!(sarif_findings(&repo), marked);
    }
}

#[test]
fn a_finding_is_rendered_like_a_rustc_error_and_its_id_has_no_line_number() {
    let repo = TestRepo::new(&[(
        "é [1].rs",
        "#!/usr/bin/env cargo\nfn f(p: &Path) -> bool {\n\t\"\u{1b}[2Jé\"; p.exists() || p.exists()\n}\n",
    )]);
    let ran = lint(&repo, &["./repo"])
        .fails_with(&["lint/exists/repo/é [1].rs/f", "lint/exists/repo/é [1].rs/f/2"]);
    assert!(!ran.text.contains('\u{1b}'));
    ran.snapshot();
    let location = &sarif(&repo)["results"][0]["locations"][0]["physicalLocation"];
    assert_eq!(location["artifactLocation"]["uri"], "repo/%C3%A9%20%5B1%5D.rs");
    assert_eq!(
        (&location["region"]["startColumn"], &location["region"]["endColumn"]),
        (&12.into(), &21.into())
    );
}

#[test]
fn an_exception_needs_its_rule_and_a_reason_and_an_unused_one_is_reported() {
    let with = |body: &str| {
        let repo = TestRepo::new(&[("a.rs", &format!("fn f(p: &Path) {{\n{body}\n}}"))]);
        (
            lint(&repo, &["repo"]).verdict,
            sarif_findings(&repo)
                .into_iter()
                .map(|(line, rule)| format!("{line} {rule}"))
                .collect::<Vec<_>>()
                .join(", "),
        )
    };
    for (body, verdict, findings) in [
        ("p.exists() // brownout: allow(exists) only for a message", "PASS", ""),
        (
            "// Brownout: Allow(EXISTS): only for\n// a message\nlet a = p\n.exists();\np.exists()",
            "FAIL",
            "6 exists",
        ),
        ("p.exists() // brownout: allow(exists)", "FAIL", "2 exists, 2 bad-exception"),
        ("p.exists() // brownout: allow(exist) why", "FAIL", "2 exists, 2 bad-exception"),
        (
            "p.exists() // brownout: allow(discarded-sync) why",
            "FAIL",
            "2 exists, 2 unused-exception",
        ),
        ("p.exists(); \"// brownout: allow(exists) why\";", "FAIL", "2 exists"),
        ("p.try_exists()?; // brownout: allow(exists) why", "WARN", "2 unused-exception"),
    ] {
        assert_eq!(with(body), (verdict.to_owned(), findings.to_owned()), "{body}");
    }
}

#[test]
fn every_file_is_linted_except_tests_and_excluded_files() {
    let repo = TestRepo::new(&[
        ("Cargo.toml", ""),
        ("src/lib.rs", "mod tests; #[cfg(test)] mod checks;"),
        ("src/tests.rs", BAD_CODE),
        ("src/checks/mod.rs", "mod deep;"),
        ("src/checks/deep.rs", BAD_CODE),
        ("src/own.rs", "#![cfg(test)]\nfn f() { p.exists() }"),
        ("src/tests/plain.rs", BAD_CODE),
        ("tests/it.rs", BAD_CODE),
        ("target/CACHEDIR.TAG", ""),
        ("target/made.rs", BAD_CODE),
        ("scope.toml", "[lint]\ninclude = 'src'\nexclude = ['src/tests/**']"),
    ]);
    let [plain, named] =
        ["lint/exists/repo/src/tests/plain.rs/f", "lint/exists/repo/src/tests.rs/f"];
    lint(&repo, &["repo", "repo/src"]).fails_with(&[plain, named]).says("3 files of tests");
    lint(&repo, &["repo/tests/it.rs"]).is("FAIL");
    lint(&repo, &["repo", "--config", "repo/scope.toml"])
        .fails_with(&[named])
        .says("1 file out of scope");
    lint(&repo, &["repo", "--exclude", "**/tests*"]).is("PASS");
    lint(&repo, &["repo", "--include", "none"]).is("COULD-NOT-RUN").says("no Rust file");
}

#[test]
fn a_file_that_cannot_be_linted_is_could_not_run_and_hides_no_finding() {
    let deep = |open: &str, close: &str| {
        format!("fn f() {{ {}a{} }}", open.repeat(50_000), close.repeat(50_000))
    };
    for (text, why) in [
        ("fn f() {\n let = ;\n}".to_owned(), "a.rs:2:6 does not parse"),
        ("fn f() {".to_owned(), "does not parse"),
        (deep("(", ")"), "nests too deeply"),
        (deep("!", ""), "nests too deeply"),
        (deep("|a, b| ", ""), "nests too deeply"),
        (deep("return ", ""), "nests too deeply"),
        (deep("", ".b()"), "nests too deeply"),
        (deep("if a {} else ", ""), "nests too deeply"),
        (format!("fn f() {{ {} }}", "p.exists();\n".repeat(10_001)), "over 10000 findings"),
    ] {
        let repo = TestRepo::new(&[("a.rs", &text)]);
        lint(&repo, &["repo"]).is("COULD-NOT-RUN").says(why);
        assert_eq!(sarif(&repo)["invocations"][0]["executionSuccessful"], false);
    }
    let repo = TestRepo::new(&[
        ("empty/a.c", ""),
        ("b.rs", BAD_CODE),
        ("within.rs", &format!("fn f() {{ {}a }}", "&".repeat(19_000))),
    ]);
    lint(&repo, &["repo/within.rs"]).is("PASS");
    std::fs::write(repo.0.path("latin.rs"), b"// \xe9").unwrap();
    for (path, why) in
        [("gone.rs", "No such file"), ("repo/empty", "no Rust file"), ("latin.rs", "UTF-8")]
    {
        lint(&repo, &[path, "repo/within.rs"]).is("COULD-NOT-RUN").says(why);
        lint(&repo, &[path, "repo/b.rs"]).is("FAIL").says(why);
    }
}
