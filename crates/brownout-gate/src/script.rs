//! Rewrites a gate's shell script so that no failure in it is ignored.
//!
//! A shell returns only the status of its last command. `set -e` helps, but it ignores a command
//! negated with `!`, the left side of `&&`, and every command of a pipeline but the last. `pipefail`
//! is missing from some `sh`s, and it turns `! git log | grep -q BAD` into a pass when `git` gets
//! SIGPIPE. So brownout inserts its own checks, on the same lines, and leaves conditions unchanged.

mod syntax;

use std::path::Path;

use self::syntax::{Command, Pipeline, Statement};
use crate::Error;

/// The shell functions that a rewritten script calls. A command that dies of SIGPIPE has status
/// 141, which means only that the next command had read enough.
const FUNCTIONS: &str = concat!(
    r#"brownout_status() { return "$1"; }; "#,
    r#"brownout_save() { case $2 in 0|141) ;; *) echo "$2" >>"$1";; esac; }; "#,
    r#"brownout_pipeline() { [ "$2" = 0 ] && read -r brownout_saved <"$1" || return "$2"; "#,
    r#"echo "brownout: a command of the pipeline on line $3 exited with $brownout_saved" >&2; "#,
    r#"return "$brownout_saved"; }; "#,
    r#"brownout_unclear() { [ "$1" != 0 ] || return 0; echo "brownout: the test before && on line $2 "#,
    r#"failed. If it is a condition use if, and if it is a check add || exit 1" >&2; return 2; }; "#,
    r#"brownout_stop() { echo "brownout: line $2 exited with $1 before the command that is judged. "#,
    r#"If that is harmless, add || true" >&2; exit 2; }; "#,
);
/// Commands that answer a question, and so may be either a condition or a check.
const TESTS: [&str; 6] = ["test", "[", "grep", "command", "type", "which"];

/// Which failures of a script are its verdict.
#[derive(Clone, Copy)]
pub(crate) enum Strictness<'a> {
    /// A failure of any statement.
    AnyStatement,
    /// Only those of the last statement, and of statements that name `checker`. The others are
    /// set-up, and if one fails the script exits with 2, which is could-not-run.
    LastStatement { checker: Option<&'a str> },
}

/// Returns `script` with the checks inserted. They keep small files in `scratch`.
pub(crate) fn rewrite(
    script: &str,
    strictness: Strictness<'_>,
    scratch: &Path,
) -> Result<String, Error> {
    let statements = syntax::parse(script).map_err(|at| Error::ShellSyntax(line_of(script, at)))?;
    let mut writer =
        Writer { script, scratch, out: String::new(), copied: 0, exiting_functions: Vec::new() };
    for (index, statement) in statements.iter().enumerate() {
        match (strictness, statements.get(index + 1)) {
            (Strictness::AnyStatement, None) => writer.pipelines(statement),
            (Strictness::AnyStatement, next) => writer.statement(statement, next),
            (Strictness::LastStatement { checker }, Some(next))
                if !checker.is_some_and(|name| writer.text(statement).contains(name)) =>
            {
                writer.set_up(statement, next);
            }
            (Strictness::LastStatement { .. }, _) => {}
        }
    }
    let functions = if writer.out.is_empty() { "" } else { FUNCTIONS };
    let options = if matches!(strictness, Strictness::AnyStatement) { "set -e; " } else { "" };
    writer.insert(script.len(), "");
    Ok(format!("{functions}{options}{}", writer.out))
}

fn line_of(script: &str, at: usize) -> usize {
    1 + script[..at].matches('\n').count()
}

/// The first word of a pipeline, if it starts with a simple command.
fn name_of<'a>(pipeline: Option<&Pipeline<'a>>) -> &'a str {
    let name = pipeline.and_then(|pipeline| pipeline.commands.first()?.words.first());
    name.copied().unwrap_or_default()
}

/// Copies a script from left to right, inserting text.
struct Writer<'a> {
    script: &'a str,
    scratch: &'a Path,
    out: String,
    /// How much of `script` is in `out`.
    copied: usize,
    /// The script's functions that report a failure, as `die() { exit 1; }` does.
    exiting_functions: Vec<&'a str>,
}

impl<'a> Writer<'a> {
    fn insert(&mut self, at: usize, text: &str) {
        self.out += &self.script[self.copied..at];
        self.out += text;
        self.copied = at;
    }

    fn text(&self, statement: &Statement<'_>) -> &'a str {
        &self.script[statement.span.clone()]
    }

    /// Whether `command` leaves the script or a loop, or sets a variable.
    fn reacts(&self, command: &Command<'_>) -> bool {
        let is_exit = |name: &&str| {
            ["exit", "return", "break", "continue", "false"].contains(name)
                || self.exiting_functions.contains(name)
        };
        let mut inner = command.bodies.iter().filter_map(|body| body.last()?.pipelines.first());
        match command.words.first() {
            Some(name) => is_exit(name) || command.words.iter().all(|word| word.contains('=')),
            None => inner.any(|pipeline| pipeline.commands.iter().any(|inner| self.reacts(inner))),
        }
    }

    /// Whether the left side of `&&` is plainly a condition, as in `grep -q BAD file && exit 1`.
    fn is_guard(&self, statement: &Statement<'_>) -> bool {
        match &statement.pipelines[..] {
            [_, .., last] if !statement.has_or => last.commands.iter().any(|it| self.reacts(it)),
            _ => false,
        }
    }

    /// Whether `next` examines the status of the statement before it, as `test $? = 1` does.
    fn reads_status(&self, next: Option<&Statement<'_>>) -> bool {
        next.is_some_and(|next| {
            let is_printed = ["echo", "printf"].contains(&name_of(next.pipelines.first()));
            let start = self.text(next).split([';', '\n', '&', '|']).next().unwrap_or_default();
            !is_printed && start.contains("$?")
        })
    }

    /// Makes a failure of `statement` stop the script, unless `next` handles it.
    fn statement(&mut self, statement: &Statement<'a>, next: Option<&Statement<'a>>) {
        let Statement { span, pipelines, .. } = statement;
        let is_plain = matches!(&pipelines[..], [only] if !only.is_negated);
        if statement.is_background {
            return;
        }
        if self.reads_status(next) {
            self.pipelines(statement);
            // This keeps the status, and exempts the statement from `set -e`.
            return self.insert(span.end, " && :");
        }
        if is_plain || self.is_guard(statement) {
            return self.pipelines(statement);
        }
        let is_test = |pipeline| TESTS.contains(&name_of(pipeline));
        let check = if !statement.has_or && is_test(pipelines.first()) && !is_test(pipelines.last())
        {
            format!("; brownout_unclear $? {}; }}", line_of(self.script, span.start))
        } else {
            "; brownout_status $?; }".to_owned()
        };
        self.insert(span.start, "{ ");
        self.pipelines(statement);
        self.insert(span.end, &check);
    }

    /// Makes a failure of `statement` end the script as could-not-run, unless `next` handles it.
    fn set_up(&mut self, statement: &Statement<'a>, next: &Statement<'a>) {
        if statement.is_background || self.is_guard(statement) || self.reads_status(Some(next)) {
            return;
        }
        let line = line_of(self.script, statement.span.start);
        self.insert(statement.span.start, "{ ");
        self.pipelines(statement);
        self.insert(statement.span.end, &format!("; }} || brownout_stop $? {line}"));
    }

    /// Rewrites the pipelines of `statement` that are not conditions.
    fn pipelines(&mut self, statement: &Statement<'a>) {
        let conditions = if self.is_guard(statement) { statement.pipelines.len() - 1 } else { 0 };
        for pipeline in &statement.pipelines[conditions..] {
            if !pipeline.is_negated && !statement.is_background {
                self.pipeline(pipeline);
            }
        }
    }

    /// Makes `pipeline` fail if any of its commands does.
    fn pipeline(&mut self, pipeline: &Pipeline<'a>) {
        let Pipeline { span, commands, .. } = pipeline;
        let Some((last, earlier)) = commands.split_last() else { return };
        // The inserted commands would change the value of `$?`.
        if earlier.is_empty() || self.script[span.clone()].contains("$?") {
            return commands.iter().for_each(|command| self.command(command));
        }
        let quote = |text: &str| shlex::try_quote(text).unwrap_or_default().into_owned();
        let file = quote(&self.scratch.join(format!("pipeline-{}", span.start)).to_string_lossy());
        let trap = quote(&format!("brownout_save {file} $?"));
        self.insert(span.start, &format!("{{ : >|{file}; "));
        for command in earlier {
            self.insert(command.span.start, &format!("( trap {trap} EXIT; "));
            self.command(command);
            self.insert(command.span.end, " )");
        }
        self.command(last);
        let line = line_of(self.script, span.start);
        self.insert(span.end, &format!("; brownout_pipeline {file} $? {line}; }}"));
    }

    fn command(&mut self, command: &Command<'a>) {
        if let Some(name) = command.function.filter(|_| self.reacts(command)) {
            self.exiting_functions.push(name);
        }
        for body in &command.bodies {
            for (index, statement) in body.iter().enumerate() {
                self.statement(statement, body.get(index + 1));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// The exit status and stdout of `script` under `shell`, after it is rewritten for `strictness`.
    fn run(shell: &str, script: &str, strictness: Option<Strictness<'_>>) -> (Option<i32>, String) {
        let dir = tempfile::Builder::new().prefix("it's a dir").tempdir().unwrap();
        let script = match strictness {
            Some(strictness) => rewrite(script, strictness, dir.path()).expect(script),
            None => script.to_owned(),
        };
        let mut command = Command::new(shell);
        let output = command.args(["-c", &script, "sh", "a", "b"]).current_dir(&dir).output();
        let output = output.unwrap();
        (output.status.code(), String::from_utf8(output.stdout).unwrap())
    }

    fn shells() -> impl Iterator<Item = &'static str> {
        let is_installed = |name: &&str| brownout_sys::find_program(name.as_ref(), ".".as_ref());
        ["sh", "bash"].into_iter().filter(move |name| is_installed(name).is_some())
    }

    #[test]
    fn a_failure_that_the_shell_would_ignore_is_the_status() {
        for (script, status) in [
            ("false\ntrue", 1),
            ("false; echo $?", 1),
            ("! true\n! false", 1),
            ("false && true\ntrue", 1),
            ("test a = b && test a = a; true", 1),
            ("test -f missing && cat missing; true", 2),
            ("sh -c 'exit 3' | cat | cat", 3),
            ("true | false 2>&1 |\n cat # comment\ntrue", 1),
            ("false | cat || exit 4", 4),
            ("false | cat && true", 1),
            ("for f; do ! test $f = a; done", 1),
            ("for f in a b; do test $f = b | cat; done; true", 1),
            ("f() { ! true; true; }; f", 1),
            ("if true; then false | cat; fi", 1),
            ("case a in (b) ;; a|c) ! true; true;; esac", 1),
            ("( false; true ) | cat", 1),
            ("x=$(false); true", 1),
            ("grep -q x <<'E' | cat\n' ) \"\nE\ntrue", 1),
        ] {
            for shell in shells() {
                assert_eq!(run(shell, script, None).0, Some(0), "{shell}: {script}");
                let found = run(shell, script, Some(Strictness::AnyStatement)).0;
                assert_eq!(found, Some(status), "{shell}: {script}");
            }
        }
    }

    #[test]
    fn a_script_that_handles_its_failures_behaves_as_before() {
        for script in [
            "yes | head -n 1; yes | grep -q y",
            "! yes | grep -q y",
            "! true | false\n! grep x /dev/null | grep -v y; echo end",
            "if false | cat; then echo a; elif ! true; then echo b; else echo c; fi",
            "false || true; false | cat || true; { false || true; } | wc -l",
            "false; test $? = 1",
            "false; status=$?; echo cleaned; exit $status",
            "set +e; false; ! true; false | cat; echo end",
            "grep -q x /dev/null && exit 1\nfalse && { echo bad; exit 1; }; false && bad=1; echo end",
            "die() { echo $1; exit 1; }\nfalse && die bad\necho end",
            "for f; do test $f = c && exit 1; done; echo end",
            "for f do test $f = a && continue; echo $f; done | sort",
            "test \"$(grep x /dev/null | wc -l)\" = 0; n=`false | wc -l`; echo $n",
            "while ! true; do :; done; until true; do :; done; false & wait",
            "echo 'a | b' \"c; ${x:-'}\" \\| $(( (1|2) << 1 )) $(case a in a) echo ')';; esac) a#b | cat",
            "cat <<-E | cat; cat <<F\n\t! a | b\n\tE\n$1 && b\nF\necho é \\\n end | cat\n\n# end",
            "{ echo a; } >f; (cat f) 2>&1 | cat; { { echo b; } }; echo done fi }",
            "test a = b && echo c",
            "",
        ] {
            for shell in shells().filter(|shell| *shell == "sh" || !script.contains(":-'")) {
                let found = run(shell, script, Some(Strictness::AnyStatement));
                assert_eq!(found, run(shell, script, None), "{shell}: {script}");
            }
        }
    }

    #[test]
    fn a_failure_of_the_set_up_is_could_not_run() {
        let strictness = Some(Strictness::LastStatement { checker: Some("expr") });
        for (script, status) in [
            ("false; false", 2),
            ("false | cat\nfalse", 2),
            ("true; false", 1),
            ("expr 0; expr 0; true", 0),
        ] {
            assert_eq!(run("sh", script, strictness).0, Some(status), "{script}");
        }
    }

    #[test]
    fn no_damaged_script_panics() {
        let good =
            "f() { ! a é | b; }\nfor x in \"$(c)\"; do case $x in a) d <<E && e;; esac; done\nE\n";
        brownout_mangle::fuzz(good, |text| {
            rewrite(text, Strictness::AnyStatement, "d".as_ref()).is_ok()
        });
        assert!(rewrite(&"$(".repeat(100_000), Strictness::AnyStatement, "d".as_ref()).is_err());
    }
}
