//! Invalidates the reports of an earlier run before anything else is done.
//!
//! CI may publish a report file whatever the exit status. If this run is refused or killed early,
//! an earlier PASS must not remain at the path that it was told to write.
//!
//! The command line may be wrong: in `lint --json main.rs`, the value is the user's source file.
//! So a file is replaced only if its contents show that it is a report of the option's kind.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use brownout_core::Outputs;

/// How much of a file is searched for a signature.
const HEAD_BYTES: u64 = 4096;

/// The options that name a report, and text near the start of each kind of report.
const SIGNATURES: [(&str, &[&str]); 8] = [
    ("--json", &["\"brownout.report/"]),
    ("--junit", &["<testsuites name=\"brownout "]),
    ("--html", &[" · brownout "]),
    ("--sarif", &["sarif-2.1.0.json"]),
    ("--markdown", &["\n\n| what | is |\n", "| claim | sentence | case |"]),
    ("--csv", &["case,scope,arm,name,attempt,", "claim,sentence,case,metric,"]),
    ("--summary", &[" tested nothing, "]),
    ("--report", &[" tested nothing, "]),
];

/// Invalidates each earlier report that `arguments` name. They start with the subcommand.
pub(crate) fn invalidate(arguments: &[OsString]) {
    let Some(command) = arguments.first().map(|word| word.to_string_lossy()) else { return };
    let mut words = arguments.iter().map(|word| word.as_bytes()).take_while(|word| *word != b"--");
    while let Some(word) = words.next() {
        let mut parts = word.splitn(2, |&byte| byte == b'=');
        let name = parts.next().unwrap_or_default();
        let Some((option, signatures)) = SIGNATURES.iter().find(|(it, _)| it.as_bytes() == name)
        else {
            continue;
        };
        if let Some(path) = parts.next().or_else(|| words.clone().next()) {
            // A run that starts reports a file that it cannot write. One that does not exits with 2.
            let _ = replace(&command, option, signatures, OsStr::from_bytes(path).as_ref());
        }
    }
}

fn replace(command: &str, option: &str, signatures: &[&str], path: &Path) -> io::Result<()> {
    if !path.metadata()?.is_file() {
        return Ok(());
    }
    let mut head = Vec::new();
    fs::File::open(path)?.take(HEAD_BYTES).read_to_end(&mut head)?;
    let head = String::from_utf8_lossy(&head);
    // These commands read other runs' JSON reports, and a misplaced `--json` could name an input.
    let may_be_input = option == "--json"
        && matches!(command, "compare" | "expectations")
        && !head.contains(&format!("\"command\": \"{command}\""));
    if may_be_input || !signatures.iter().any(|signature| head.contains(signature)) {
        return Ok(());
    }
    let outputs = match option {
        "--json" => Outputs { json: Some(path.to_owned()), ..Outputs::default() },
        "--junit" => Outputs { junit: Some(path.to_owned()), ..Outputs::default() },
        "--html" => Outputs { html: Some(path.to_owned()), ..Outputs::default() },
        _ => return fs::write(path, ""),
    };
    outputs.write_unstarted(command).map_err(io::Error::other)
}
