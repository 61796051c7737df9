//! Overwrites an earlier run's report files before a new run does anything else.
//!
//! CI may publish a report file whatever the exit status. If this run is rejected or killed early,
//! an earlier PASS must not remain at the report's path.
//!
//! The command line may be wrong: in `lint --json main.rs`, the value is the user's source file.
//! So a file is replaced only if it starts exactly as brownout's reports of the option's kind do.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use brownout_report::ReportPaths;
use regex::bytes::Regex;

/// How many bytes at the start of a file are matched against a report's header.
const HEAD_BYTES: u64 = 16 << 10;
/// The largest SARIF file that is parsed to find its tool.
const MAX_SARIF_BYTES: u64 = 256 << 20;

const HTML_HEADER: &str = concat!(
    r#"<!DOCTYPE html><html lang="en"><head>(<meta [^<>]*>)+"#,
    r"<title>[A-Z-]+ · brownout [^<>]*</title>",
);
const MARKDOWN_HEADER: &str = concat!(
    r"# .*\n\n\| (property \| value|what \| is) \|\n\|---\|---\|\n\| question \| .*\n\| admission \| ",
    r"|\| claim \| sentence \| case \| metric \| samples \| evidence \| manifest \|\n",
);
const CSV_HEADER: &str = concat!(
    r"case,scope,arm,name,attempt,seed,counted,metric,value,reason\n",
    r"|claim,sentence,case,metric,samples,evidence,manifest\n",
);
const SUMMARY_HEADER: &str = concat!(
    r"(pjdfstest:|prove log:) {6}.*\n([a-z ]+: .*\n)*",
    r"files: {10}[0-9]+ passed, [0-9]+ failed, [0-9]+ tested nothing, [0-9]+ not judged\n",
);
const JSON_HEADER: &str = r#"\{\n  "schema": "brownout\.report/[0-9]+",\n  "command": ""#;
const JUNIT_HEADER: &str =
    r#"<\?xml version="1\.0" encoding="UTF-8"\?>\n<testsuites name="brownout "#;
const SARIF_HEADER: &str =
    r#"\{\n  "\$schema": "https://json\.schemastore\.org/sarif-2\.1\.0\.json",\n"#;

/// The format of a report file.
#[derive(Clone, Copy, PartialEq)]
enum Format {
    Json,
    Junit,
    Html,
    Sarif,
    Text,
}

/// Each option that names a report file, with its format and a regex for the start of the file.
const HEADERS: [(&str, Format, &str); 8] = [
    ("--json", Format::Json, JSON_HEADER),
    ("--junit", Format::Junit, JUNIT_HEADER),
    ("--html", Format::Html, HTML_HEADER),
    ("--sarif", Format::Sarif, SARIF_HEADER),
    ("--markdown", Format::Text, MARKDOWN_HEADER),
    ("--csv", Format::Text, CSV_HEADER),
    ("--summary", Format::Text, SUMMARY_HEADER),
    ("--report", Format::Text, SUMMARY_HEADER),
];

/// Overwrites each earlier report that `arguments` name. The first argument is the subcommand.
pub(crate) fn invalidate(arguments: &[OsString]) {
    let Some(command) = arguments.first().map(|word| word.to_string_lossy()) else { return };
    let mut words = arguments.iter().map(|word| word.as_bytes()).take_while(|word| *word != b"--");
    while let Some(word) = words.next() {
        let mut parts = word.splitn(2, |&byte| byte == b'=');
        let name = parts.next().unwrap_or_default();
        let Some(&(_, format, header)) = HEADERS.iter().find(|it| it.0.as_bytes() == name) else {
            continue;
        };
        if let Some(path) = parts.next().or_else(|| words.clone().next()) {
            // Ignore errors: a run that starts reports an unwritable file itself, and a run that
            // does not start exits with 2.
            let _ = replace(&command, format, header, OsStr::from_bytes(path).as_ref());
        }
    }
}

fn replace(command: &str, format: Format, header: &str, path: &Path) -> io::Result<()> {
    if !path.metadata()?.is_file() {
        return Ok(());
    }
    let mut head = Vec::new();
    fs::File::open(path)?.take(HEAD_BYTES).read_to_end(&mut head)?;
    let header = Regex::new(&format!(r"\A(?:{header})")).map_err(io::Error::other)?;
    if !header.is_match(&head) || (format == Format::Sarif && !is_own_sarif(path)?) {
        return Ok(());
    }
    // These commands read other runs' JSON reports, and a misplaced `--json` could name an input.
    let may_be_input = format == Format::Json
        && matches!(command, "compare" | "expectations")
        && !String::from_utf8_lossy(&head).contains(&format!("\"command\": \"{command}\""));
    if may_be_input {
        return Ok(());
    }
    let outputs = match format {
        Format::Json => ReportPaths { json: Some(path.to_owned()), ..ReportPaths::default() },
        Format::Junit => ReportPaths { junit: Some(path.to_owned()), ..ReportPaths::default() },
        Format::Html => ReportPaths { html: Some(path.to_owned()), ..ReportPaths::default() },
        Format::Sarif | Format::Text => return fs::write(path, ""),
    };
    outputs.write_not_started(command).map_err(io::Error::other)
}

/// Whether the SARIF file at `path` has one run, and brownout is its tool.
fn is_own_sarif(path: &Path) -> io::Result<bool> {
    let file = io::BufReader::new(fs::File::open(path)?.take(MAX_SARIF_BYTES));
    let log: serde_json::Value = serde_json::from_reader(file)?;
    let runs = log["runs"].as_array().map(Vec::as_slice);
    Ok(matches!(runs, Some([run]) if run["tool"]["driver"]["name"] == "brownout"))
}
