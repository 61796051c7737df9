//! Lints one file.

use std::path::Path;

use proc_macro2::TokenStream;

use super::files::Module;
use super::finding::{Finding, Lines};
use super::{exceptions, nesting, visitor};

const MOST_MIB: u64 = 32;
const MOST_FINDINGS: usize = 10_000;

pub(super) struct Linted {
    pub(super) findings: Vec<Finding>,
    pub(super) modules: Vec<Module>,
    pub(super) lines: usize,
    /// How many findings an exception covers.
    pub(super) excused: usize,
}

pub(super) fn read_and_lint(path: &Path) -> Result<Linted, String> {
    let bytes = brownout_report::read_bytes(path, MOST_MIB).map_err(|error| error.to_string())?;
    let text = String::from_utf8(bytes)
        .map_err(|_| brownout_report::Error::NotText(path.to_owned()).to_string())?;
    let linted = lint(&text, path);
    // The parser keeps each file's text for the thread, until it is told that no span is left.
    proc_macro2::extra::invalidate_current_thread_spans();
    linted
}

/// An error says why the file cannot be judged.
pub(super) fn lint(text: &str, path: &Path) -> Result<Linted, String> {
    let unparsed = |error: syn::Error| {
        let at = error.span().start();
        format!(
            "{}:{}:{} does not parse as Rust: {error}. Mend it, or exclude it",
            path.display(),
            at.line,
            at.column + 1
        )
    };
    let has_shebang =
        text.strip_prefix("#!").is_some_and(|rest| !rest.trim_start().starts_with('['));
    let tokens: Result<TokenStream, _> =
        if has_shebang { text.replacen("#!", "//", 1).parse() } else { text.parse() };
    let tokens = tokens.map_err(|error| {
        unparsed(syn::Error::new(error.span(), "a delimiter is unmatched, or a token is malformed"))
    })?;
    let literals = exceptions::are_in(text).then(|| exceptions::literals(&tokens));
    if let Some(line) = nesting::excess(text, &tokens) {
        return Err(format!(
            "{}:{line} nests too deeply to be parsed. Split it, or exclude the file",
            path.display()
        ));
    }
    let file: syn::File = syn::parse2(tokens).map_err(unparsed)?;
    let visitor::Seen { mut faults, modules, tests } = visitor::visit(&file, text);
    let mut linted =
        Linted { findings: Vec::new(), modules, lines: text.lines().count(), excused: 0 };
    if faults.len() > MOST_FINDINGS {
        return Err(format!(
            "{} has over {MOST_FINDINGS} findings. If it is generated, exclude it",
            path.display()
        ));
    }
    if !faults.is_empty() || literals.is_some() {
        let lines = Lines::new(text);
        if let Some(mut unread) = literals {
            unread.extend(
                tests.iter().map(|[first, last]| first.byte_range().start..last.byte_range().end),
            );
            linted.excused = exceptions::apply(&lines, unread, &mut faults);
        }
        faults.sort_by_key(|fault| fault.at.start);
        linted.findings =
            faults.into_iter().map(|fault| fault.into_finding(path, &lines)).collect();
    }
    Ok(linted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_source_panics() {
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
