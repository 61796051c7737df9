//! [`NextCommand`], the command that a run with no verdict tells the user to type next.

mod ptrace;

use std::ffi::{OsStr, OsString};
use std::fmt::Write as _;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use brownout_base::{Check, format_detail, printable};

use crate::command_line;

/// The options that `crash` and `audit` share, and that take a value.
const REPORT_OPTIONS: [&str; 5] = ["--json", "--junit", "--html", "--evidence", "--expect"];

/// A command line of brownout, made by editing the one that the user typed.
#[derive(Clone, Debug)]
pub struct NextCommand {
    /// Shell text that precedes the program, such as another command and `&&`.
    prefix: String,
    /// The name by which the user started brownout.
    program: OsString,
    /// The subcommand and its options.
    words: Vec<OsString>,
    /// The words after `--`.
    workload: Vec<OsString>,
    /// What the user must do before typing the command.
    first: Vec<String>,
    /// A command that does not run brownout, and is shown in place of the words above.
    shell_text: Option<String>,
}

/// Quotes `word` for a shell. The result is one line with no control character, so that a report
/// shows it unchanged. A word that has such characters uses the `$'..'` form.
pub fn shell_word(word: impl AsRef<OsStr>) -> String {
    let bytes = word.as_ref().as_bytes();
    let text = printable(bytes);
    if text.as_bytes() == bytes {
        return command_line([text.as_str()]);
    }
    let mut quoted = "$'".to_owned();
    for &byte in bytes {
        // Writing to a `String` cannot fail.
        let _ = match byte {
            b'\n' => write!(quoted, "\\n"),
            b'\'' | b'\\' => write!(quoted, "\\{}", char::from(byte)),
            b' '..=b'~' => write!(quoted, "{}", char::from(byte)),
            _ => write!(quoted, "\\{byte:03o}"),
        };
    }
    quoted + "'"
}

/// Joins `words` into a shell command, quoting each with [`shell_word`].
pub fn shell_words(words: &[OsString]) -> String {
    words.iter().map(shell_word).collect::<Vec<_>>().join(" ")
}

impl NextCommand {
    /// The label of the note that holds the command.
    pub const LABEL: &str = "next";
    /// The label of the note that says what to do before typing the command.
    pub const FIRST_LABEL: &str = "do first";

    /// The command line of this process.
    pub fn as_typed() -> Self {
        let mut arguments = std::env::args_os();
        Self::new(arguments.next().unwrap_or("brownout".into()), arguments.collect())
    }

    /// The command that runs `program` with `words`.
    pub fn new(program: OsString, mut words: Vec<OsString>) -> Self {
        let mut workload = Vec::new();
        if let Some(at) = words.iter().position(|word| word == "--") {
            workload = words.split_off(at).split_off(1);
        }
        Self {
            prefix: String::new(),
            program,
            words,
            workload,
            first: Vec::new(),
            shell_text: None,
        }
    }

    /// Another command of brownout, which is started by the same name as this process.
    pub fn brownout(words: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self::new(Self::as_typed().program, words.into_iter().map(Into::into).collect())
    }

    /// A command that does not run brownout. `text` must already be quoted.
    pub fn shell(text: String) -> Self {
        Self { shell_text: Some(text), ..Self::new(OsString::new(), Vec::new()) }
    }

    /// The words after `--`.
    pub fn workload(&self) -> &[OsString] {
        &self.workload
    }

    /// Replaces the words after `--`.
    #[must_use]
    pub fn with_workload(self, workload: Vec<OsString>) -> Self {
        Self { workload, ..self }
    }

    /// Replaces each word before `--` that equals `old`.
    #[must_use]
    pub fn with_word_replaced(mut self, old: &str, new: &str) -> Self {
        for word in self.words.iter_mut().skip(1).filter(|word| *word == old) {
            *word = new.into();
        }
        self
    }

    /// Adds an option that takes no value.
    #[must_use]
    pub fn with_flag(mut self, name: &str) -> Self {
        self.words.push(name.into());
        self
    }

    /// Gives the option `name` once for each of `values`, in the place where the user had it.
    #[must_use]
    pub fn with_option(mut self, name: &str, values: &[impl AsRef<OsStr>]) -> Self {
        let mut place = None;
        while let Some((at, len, _)) = self.find_option(name) {
            self.words.drain(at..at + len);
            place.get_or_insert(at);
        }
        let place = place.unwrap_or(self.words.len());
        let words = values.iter().flat_map(|value| [name.into(), value.as_ref().to_owned()]);
        self.words.splice(place..place, words);
        self
    }

    /// Removes the option `name` and its value.
    #[must_use]
    pub fn without_option(self, name: &str) -> Self {
        self.with_option(name, &[] as &[&str])
    }

    /// The index, the number of words and the value of the first `name VALUE` or `name=VALUE`.
    fn find_option(&self, name: &str) -> Option<(usize, usize, &OsStr)> {
        for (at, word) in self.words.iter().enumerate() {
            match word.as_bytes().strip_prefix(name.as_bytes()) {
                Some([]) => return Some((at, 2, self.words.get(at + 1)?)),
                Some([b'=', value @ ..]) => return Some((at, 1, OsStr::from_bytes(value))),
                _ => {}
            }
        }
        None
    }

    /// Gives the workload to `brownout audit`, and keeps only the options for reports.
    #[must_use]
    pub fn into_audit(self) -> Self {
        let mut words = vec!["audit".into()];
        for name in REPORT_OPTIONS {
            if let Some((_, _, value)) = self.find_option(name) {
                words.extend([name.into(), value.to_owned()]);
            }
        }
        Self { words, ..self }
    }

    /// Runs the shell command `command` first, and brownout only if that succeeds.
    #[must_use]
    pub fn after_command(self, command: &str) -> Self {
        Self { prefix: format!("{command} && {}", self.prefix), ..self }
    }

    /// Adds something that the user must do by hand before typing the command.
    #[must_use]
    pub fn after_step(mut self, step: impl Into<String>) -> Self {
        self.first.push(step.into());
        self
    }

    /// Evidence is never overwritten, so the command cannot name the directory that this run made.
    fn with_unused_evidence_dir(self) -> Self {
        // brownout: allow(exists) the next run verifies the name itself
        let is_used = |dir: &OsStr| Path::new(dir).exists();
        let Some((_, _, dir)) = self.find_option("--evidence") else { return self };
        if !is_used(dir) || self.words.iter().any(|word| word == "--resume") {
            return self;
        }
        let dir = Path::new(dir).components().as_path().as_os_str().to_owned();
        for number in 2..1000 {
            let mut name = dir.clone();
            name.push(format!("-{number}"));
            if !is_used(&name) {
                return self.with_option("--evidence", &[name]);
            }
        }
        self
    }

    /// The arguments of brownout, quoted for a shell.
    fn arguments(&self) -> String {
        let mut text = shell_words(&self.words);
        if !self.workload.is_empty() {
            text += &format!(" -- {}", shell_words(&self.workload));
        }
        text
    }

    /// The steps that must precede the command, which may be none, and the command itself.
    fn into_notes(self) -> [(&'static str, String); 2] {
        let next = self.with_unused_evidence_dir();
        [(Self::FIRST_LABEL, next.first.join("\n")), (Self::LABEL, next.line())]
    }

    fn line(&self) -> String {
        match &self.shell_text {
            Some(text) => text.clone(),
            None => format!("{}{} {}", self.prefix, shell_word(&self.program), self.arguments()),
        }
    }

    /// Adds the command to the notes of `check`.
    pub fn attach_to(self, mut check: Check) -> Check {
        for (label, text) in self.into_notes() {
            check = check.note(label, text);
        }
        check
    }

    /// The same notes as lines for the terminal, for a message that is not part of a report.
    pub fn into_text(self) -> String {
        let notes = self.into_notes();
        let shown = notes.iter().filter(|(_, text)| !text.is_empty());
        format_detail(&[], &Vec::from_iter(shown.map(|(label, text)| (*label, text.as_str()))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    pub(super) fn command(line: &str) -> NextCommand {
        NextCommand::new("brownout".into(), line.split(' ').map(Into::into).collect())
    }

    #[test]
    fn an_option_is_replaced_in_its_place_and_never_in_the_workload() {
        let typed = command("crash --data=a --json r --data b -- app --data c");
        assert_eq!(
            typed.clone().with_option("--data", &["x y"]).arguments(),
            "crash --data 'x y' --json r -- app --data c"
        );
        assert_eq!(typed.into_audit().arguments(), "audit --json r -- app --data c");
    }

    #[test]
    fn bash_reads_back_every_quoted_word_and_a_report_does_not_change_it() {
        for bytes in [&b""[..], b"it's $HOME! \"a\" \\", b"a\n\tb'\\\xff1", "\u{202e}é".as_bytes()]
        {
            let quoted = shell_word(OsStr::from_bytes(bytes));
            assert_eq!(brownout_base::escape_and_indent(&quoted, 4), quoted);
            let mut bash = std::process::Command::new("bash");
            let output = bash.arg("-c").arg(format!("printf %s {quoted}")).output().unwrap();
            assert_eq!(output.stdout, bytes, "{quoted}");
        }
    }
}
