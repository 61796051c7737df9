//! Reads, parses and lints one Rust file.

use std::path::Path;

use brownout_base::ensure;
use proc_macro2::TokenStream;

use super::files::ModuleDeclaration;
use super::finding::{LineIndex, LintFinding};
use super::{exceptions, nesting, visitor};
use crate::text::count_newlines;

const MAX_FILE_MIB: u64 = 32;
const MAX_FINDINGS: usize = 10_000;

/// The result of linting one file.
pub(super) struct FileLintResult {
    pub(super) findings: Vec<LintFinding>,
    pub(super) modules: Vec<ModuleDeclaration>,
    pub(super) lines: usize,
    /// The number of findings that exception comments suppressed.
    pub(super) suppressed: usize,
}

pub(super) fn read_and_lint(path: &Path) -> Result<FileLintResult, String> {
    let bytes =
        brownout_report::read_bytes(path, MAX_FILE_MIB).map_err(|error| error.to_string())?;
    let text = String::from_utf8(bytes)
        .map_err(|_| brownout_report::Error::NotUtf8(path.to_owned()).to_string())?;
    let linted = lint(&text, path);
    // proc_macro2 keeps every parsed file's text in a thread-local until its spans are invalidated.
    proc_macro2::extra::invalidate_current_thread_spans();
    linted
}

/// Lints `text`, the contents of `path`. The error says why the file cannot be linted.
pub(super) fn lint(text: &str, path: &Path) -> Result<FileLintResult, String> {
    let name = path.display();
    let parse_error = |error: syn::Error| {
        let (line, column) = (error.span().start().line, error.span().start().column + 1);
        format!(
            "{name}:{line}:{column} does not parse as Rust: {error}. Fix the syntax, or exclude the file"
        )
    };
    let has_shebang =
        text.strip_prefix("#!").is_some_and(|rest| !rest.trim_start().starts_with('['));
    let tokens: Result<TokenStream, _> =
        if has_shebang { text.replacen("#!", "//", 1).parse() } else { text.parse() };
    let malformed = "a delimiter is unmatched, or a token is malformed";
    let tokens = tokens.map_err(|error| parse_error(syn::Error::new(error.span(), malformed)))?;
    let literals = exceptions::any_in(text).then(|| exceptions::literal_ranges(&tokens));
    if let Some(line) = nesting::first_too_deep_line(text, &tokens) {
        return Err(format!(
            "{name}:{line} nests too deeply to be parsed. Split the expression, or exclude the file"
        ));
    }
    let file: syn::File = syn::parse2(tokens).map_err(parse_error)?;
    let walk = visitor::visit(&file, text, literals.is_some());
    let visitor::LintWalkResult { mut violations, modules, tests } = walk;
    let lines = count_newlines(text) + usize::from(!text.is_empty() && !text.ends_with('\n'));
    let mut linted = FileLintResult { findings: Vec::new(), modules, lines, suppressed: 0 };
    ensure!(
        violations.len() <= MAX_FINDINGS,
        "{name} has over {MAX_FINDINGS} findings. If it is generated, exclude it"
    );
    if !violations.is_empty() || literals.is_some() {
        let lines = LineIndex::new(text);
        if let Some(mut ignored) = literals {
            ignored.extend(tests);
            linted.suppressed = exceptions::apply(&lines, ignored, &mut violations);
        }
        violations.sort_by_key(|violation| violation.range.start);
        linted.findings =
            violations.into_iter().map(|violation| violation.into_finding(path, &lines)).collect();
    }
    Ok(linted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn linting_damaged_source_never_panics() {
        let good = r#"#!/bin/x
fn f(p: &Path) -> bool {
    // brownout: allow(exists) it is é
    let a = p.exists();
    let _ = file.sync_all();
    for e in fs::read_dir(p).unwrap().flatten() { assert!(e.path().is_file(), "1"); }
    match fs::metadata(p) {
        Ok(_) => true,
        Err(e) if e.kind() == ErrorKind::NotFound || e.kind() == ErrorKind::PermissionDenied => false,
        Err(e) => panic!("{e}"),
    }
}"#;
        let lines = |text: &str| lint(text, "a.rs".as_ref()).map(|linted| linted.findings.len());
        assert_eq!(
            lines(&good.replace(" || e.kind() == ErrorKind::PermissionDenied", "")).unwrap() + 1,
            lines(good).unwrap()
        );
        brownout_testkit::fuzz(good, |text| lines(text).is_ok());
    }
}
