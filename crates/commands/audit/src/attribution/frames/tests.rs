//! Tests of the attribution of stacks.

use std::fs;

use super::*;
use crate::SuiteSpec;

/// Who is charged with a stack through `files`, innermost first, in a project that has `sources`.
fn charged(sources: &[&str], files: &[&str]) -> String {
    let dir = tempfile::tempdir().unwrap();
    for source in sources {
        fs::create_dir_all(dir.path().join(source).parent().unwrap()).unwrap();
        let text = if *source == TEST { "import atomic" } else { "" };
        fs::write(dir.path().join(source), text).unwrap();
    }
    let suite = SuiteSpec { dir: dir.path().to_owned(), ..SuiteSpec::default() };
    let frame = |file: &&str| SourceFrame {
        file: Some(dir.path().join(file)),
        line: Some(7),
        ..SourceFrame::default()
    };
    let stack: Vec<SourceFrame> = files.iter().map(frame).collect();
    let mut classifier = FrameClassifier::new(Project::read(&suite).unwrap());
    match classifier.owner(&stack, ExecutableKind::Foreign) {
        StackOwner::Program { site, .. } => site.place.to_string(),
        StackOwner::Callback { site, .. } => format!("callback of {}", site.place),
        StackOwner::Library { .. } => "library".to_owned(),
        StackOwner::Tests { .. } => "tests".to_owned(),
        StackOwner::InlineScript | StackOwner::Undecided(_) => "undecided".to_owned(),
    }
}

const APP: &str = "src/app/store.py";
const INSTALLED_APP: &str = "/env/site-packages/app/store.py";
const DEPENDENCY: &str = ".venv/lib/site-packages/atomic/write.py";
const RUNNER: &str = "/env/site-packages/_pytest/main.py";
const TEST: &str = "tests/test_store.py";

#[test]
fn a_dependency_acts_for_its_caller() {
    assert_eq!(charged(&[APP], &[DEPENDENCY, APP, TEST, RUNNER]), "src/app/store.py:7");
    assert_eq!(charged(&[APP, TEST], &[DEPENDENCY, TEST, RUNNER]), "tests");
    assert_eq!(charged(&[APP], &[DEPENDENCY, TEST, RUNNER]), "library");
    assert_eq!(charged(&[APP], &[DEPENDENCY, RUNNER]), "tests");
    assert_eq!(charged(&[APP], &["conftest.py", APP, TEST]), "callback of src/app/store.py:7");
    assert_eq!(charged(&[APP], &[DEPENDENCY]), "undecided");
}

#[test]
fn a_runners_spy_acts_for_its_caller_and_its_other_code_does_not() {
    let charged_in = |package: &str| {
        charged(&["a.js"], &[&format!("node_modules/{package}/index.js"), "a.js", "a.test.js"])
    };
    assert_eq!(charged_in("jest-mock"), "a.js:7");
    assert_eq!(charged_in("@jest/transform"), "tests");
}

#[test]
fn an_installed_program_is_charged_with_or_without_its_source() {
    assert_eq!(charged(&[APP], &[DEPENDENCY, INSTALLED_APP, TEST]), "src/app/store.py:7");
    assert_eq!(charged(&[TEST], &[DEPENDENCY, INSTALLED_APP, TEST]), "app/store.py:7");
    assert_eq!(charged(&[TEST], &[DEPENDENCY, RUNNER]), "tests");
}

#[test]
fn a_function_is_named_without_its_generics_and_closures() {
    for (function, short) in [
        ("store::save<store::tests::Key>::{{closure}}", "save"),
        ("<store::Writer<T> as core::ops::Drop>::drop", "drop"),
        ("example.org/kv.(*DB).Compact.func1.2", "Compact"),
        ("<module>", "<module>"),
    ] {
        assert_eq!(short_name(&without_generics(function)).as_deref(), Some(short));
    }
}
