//! Chooses the commands whose status a script drops, and inserts a probe for each.
//!
//! A probe must not change `$?`, `$!`, or what the script's own `set -e` does. Each one therefore
//! returns the status that it was given, and is followed by `&& :`, which exempts it from `set -e`.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::Path;

use self::ExitStatusSignificance::{Ambiguous, Check, Condition, Ignored};
use super::ScriptFailureScope::{self, AnyStatement, LastStatement};
use super::syntax::{self, ShellCommand, ShellPipeline, ShellStatement};
use crate::text::identifiers;

/// Through how many levels of calls a function inherits the context of its callers.
const MAX_CALL_DEPTH: usize = 8;
/// The exit status of a background job that was killed with SIGTERM.
const SIGTERM_STATUS: u8 = 143;
const AND_ADVICE: &str =
    "If the left side of `&&` is a condition, write `if`. If it is a check, add `|| exit 1`";
const GENERAL_ADVICE: &str = "If it is a check, make it a statement of its own with `|| exit 1`. \
    If not, write `{ COMMAND || true; }`";

type CommandTest<'a> = &'a dyn Fn(&ShellCommand<'_>) -> bool;

/// A command in a gate's shell script whose exit status is recorded.
pub(super) struct StatusProbe {
    pub(super) span: Range<usize>,
    /// False if the probe only records that the last member of a pipeline has ended.
    pub(super) is_evaluated: bool,
    /// Set if a failure here is ambiguous. Tells the user how to make the intent explicit.
    pub(super) advice: Option<&'static str>,
    /// An exit status that does not count as a failure of this command.
    pub(super) harmless_status: u8,
    /// The pipe to which the command writes.
    pub(super) pipe: Option<PipelineProbePair>,
}

/// The indices of the probes of two adjacent members of a pipeline.
#[derive(Clone, Copy)]
pub(super) struct PipelineProbePair {
    pub(super) writer: usize,
    pub(super) reader: usize,
}

/// What a dropped failure means in some part of the script, from the weakest to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ExitStatusSignificance {
    /// A failure does not matter, as before `|| true`.
    Ignored,
    /// Inside a condition, only a pipeline's last status counts. Any other dropped failure is
    /// ambiguous.
    Condition,
    /// The command may be either a condition or a check.
    Ambiguous,
    /// The command is a check, so its failure fails the gate.
    Check,
}

/// Defines the shell functions that probes call. Each takes `$?` and the probe's index.
pub(super) fn probe_functions(records: &Path) -> String {
    let records = records.to_string_lossy();
    let records = shlex::try_quote(&records).unwrap_or_default();
    format!(
        "brownout_record() {{ command echo \"$2 $1\" >>{records} || exit 2; return \"$1\"; }}; \
         brownout_failure() {{ case $1 in 0) ;; *) brownout_record \"$1\" \"$2\";; esac; }}; \
         brownout_at_exit() {{ trap \"brownout_record \\$? $2 && :\" EXIT; return \"$1\"; }}; "
    )
}

/// Inserts probes into `script`, whose parsed form is `statements`. Returns the new text and the
/// probes.
pub(super) fn insert<'a>(
    script: &'a str,
    statements: &[ShellStatement<'a>],
    policy: ScriptFailureScope<'_>,
) -> (String, Vec<StatusProbe>) {
    // A function is defined before it is called, so its context is known only from an earlier pass.
    let mut pass = ProbeInserter { script, ..ProbeInserter::default() };
    for _ in 0..MAX_CALL_DEPTH {
        pass = ProbeInserter { script, known_calls: pass.calls, ..ProbeInserter::default() };
        pass.walk_list(statements, Check, false, policy);
        if pass.calls == pass.known_calls {
            break;
        }
    }
    pass.insertions.sort_by_key(|(at, _)| *at);
    let (mut text, mut copied) = (String::new(), 0);
    for (at, insertion) in &pass.insertions {
        text.extend([&script[copied..*at], insertion]);
        copied = *at;
    }
    (text + &script[copied..], pass.probes)
}

/// One pass over a parsed shell script, which decides where to insert probes.
#[derive(Default)]
struct ProbeInserter<'a> {
    script: &'a str,
    /// Text to insert at each offset. Insertions at one offset keep their order.
    insertions: Vec<(usize, String)>,
    probes: Vec<StatusProbe>,
    /// The context in which each command name is called. It is ambiguous if the calls differ.
    calls: HashMap<&'a str, ExitStatusSignificance>,
    /// The `calls` of the previous pass.
    known_calls: HashMap<&'a str, ExitStatusSignificance>,
    /// The script's functions that exit the script, as `die() { exit 1; }` does.
    exiting_functions: HashSet<&'a str>,
    /// The script's functions whose status may be that of the left side of an `&&`.
    functions_ending_with_and: HashSet<&'a str>,
    /// The pipe to which the commands being walked write.
    pipe: Option<PipelineProbePair>,
}

impl<'a> ProbeInserter<'a> {
    /// Walks a list of statements. `is_dropped` says whether the status of the last is dropped.
    fn walk_list(
        &mut self,
        statements: &[ShellStatement<'a>],
        outer: ExitStatusSignificance,
        is_dropped: bool,
        policy: ScriptFailureScope<'_>,
    ) {
        let mut current = outer;
        for (index, statement) in statements.iter().enumerate() {
            let next = statements.get(index + 1);
            match first_words(statement) {
                ["set", flags, ..] if flags.starts_with('+') && flags.contains('e') => {
                    current = Ignored
                }
                ["set", flags, ..] if flags.starts_with('-') && flags.contains('e') => {
                    current = outer
                }
                _ => {}
            }
            let is_exempt = match policy {
                AnyStatement => false,
                LastStatement { checker } => {
                    let text = &self.script[statement.span.clone()];
                    next.is_none() || checker.is_some_and(|name| text.contains(name))
                }
            };
            let context = if is_exempt { Ignored } else { current };
            let next_start = next.map_or("", |next| self.start_of(next));
            if statement.is_background {
                self.walk_job(statement, &statements[index + 1..], context);
            } else if next_start.contains("PIPESTATUS") {
                self.walk_statement(statement, None, Ignored, false);
            } else if next.is_some_and(|next| self.reads_status(next)) {
                self.walk_statement(statement, next, context.min(Ambiguous), false);
            } else {
                self.walk_statement(statement, next, context, is_dropped || next.is_some());
            }
        }
    }

    /// The text of the first simple command in `statement`, roughly.
    fn start_of(&self, statement: &ShellStatement<'_>) -> &'a str {
        self.script[statement.span.clone()].split([';', '\n', '&', '|']).next().unwrap_or_default()
    }

    /// Whether `statement` uses the exit status of the previous statement, as `test $? = 1` does.
    fn reads_status(&self, statement: &ShellStatement<'_>) -> bool {
        match first_words(statement) {
            ["echo" | "printf" | "trap", ..] => false,
            ["exit" | "return"] => true,
            _ => ["$?", "${?}"].iter().any(|name| self.start_of(statement).contains(name)),
        }
    }

    /// Walks a background job. `rest` are the statements after it.
    fn walk_job(
        &mut self,
        job: &ShellStatement<'a>,
        rest: &[ShellStatement<'a>],
        context: ExitStatusSignificance,
    ) {
        // A script that takes the job's process id manages the job, and must get the real id.
        let next_job = rest.iter().find(|statement| statement.is_background);
        let after =
            &self.script[job.span.end..next_job.map_or(self.script.len(), |it| it.span.end)];
        let is_managed = after.contains("$!")
            || after.contains("${!}")
            || ["jobs -p", "kill %", "wait %"].iter().any(|text| self.script.contains(text));
        if is_managed || context == Ignored {
            return self.walk_statement(job, None, Ignored, false);
        }
        let is_unclear = ends_with_and(job);
        let index = self.add_probe(&job.span, context, is_unclear.then_some(AND_ADVICE));
        self.probes[index].harmless_status = SIGTERM_STATUS;
        self.in_subshell(&job.span, index, |pass| pass.walk_statement(job, None, context, false));
    }

    fn walk_statement(
        &mut self,
        statement: &ShellStatement<'a>,
        next: Option<&ShellStatement<'a>>,
        context: ExitStatusSignificance,
        is_dropped: bool,
    ) {
        let Some((last, earlier)) = statement.pipelines.split_last() else { return };
        let is_dropped = is_dropped && context != Ignored;
        let is_and_dropped = is_dropped && !earlier.is_empty() && !last.follows_or;
        // The context of each pipeline depends on those to its right.
        let mut contexts = vec![context; earlier.len()];
        let mut limit = if is_and_dropped { Ambiguous } else { Check };
        for (index, right) in statement.pipelines[1..].iter().enumerate().rev() {
            limit = match right.follows_or {
                false if self.is_not_a_check(right) => limit.min(Condition),
                false => limit,
                true if self.runs(right, &|it| self.exits(it)) => Check,
                true if matches!(first_words_of(right), ["true" | ":"]) => Ignored,
                true => Ambiguous,
            };
            contexts[index] = context.min(limit);
        }
        for (pipeline, context) in earlier.iter().zip(contexts) {
            self.walk_pipeline(pipeline, context, false);
        }

        let probe = if is_dropped { self.probe_for(last, next, context) } else { None };
        let needs_braces = probe.is_some() && !earlier.is_empty();
        if needs_braces {
            self.insertions.push((last.span.start, "{ ".to_owned()));
        }
        self.walk_pipeline(last, context, is_dropped);
        if let Some(index) = probe {
            self.record_failure(last.span.end, index);
        }
        if needs_braces {
            self.insertions.push((last.span.end, "; }".to_owned()));
        }
        if is_and_dropped && !self.is_not_a_check(last) {
            let index = self.add_probe(&statement.span, context, Some(AND_ADVICE));
            self.record_failure(statement.span.end, index);
        }
    }

    /// Adds a probe for `pipeline`, whose status is dropped, unless the probes inside it are
    /// enough.
    fn probe_for(
        &mut self,
        pipeline: &ShellPipeline<'a>,
        next: Option<&ShellStatement<'a>>,
        context: ExitStatusSignificance,
    ) -> Option<usize> {
        let command = pipeline.commands.last().filter(|command| command.function.is_none())?;
        let is_subshell =
            pipeline.commands.len() > 1 || self.script[command.span.clone()].starts_with('(');
        let is_group = !command.bodies.is_empty() && !is_subshell;
        let (advice, harmless_status) = match command.words.first() {
            _ if pipeline.is_negated => (None, 0),
            // The statements of a group have their own probes. Only its redirections are left.
            _ if is_group && !command.is_redirected => return None,
            _ if may_end_with_and(command) => (Some(AND_ADVICE), u8::from(is_group)),
            Some(name) if self.functions_ending_with_and.contains(name) => (Some(AND_ADVICE), 0),
            Some(&"wait") => (None, SIGTERM_STATUS),
            _ if is_assignment(command) => {
                let keyword = next.and_then(|next| self.start_of(next).split(' ').next());
                let is_tested = matches!(keyword, Some("test" | "[" | "if" | "case"));
                (is_tested.then_some(GENERAL_ADVICE), u8::from(assigns_from_grep(command)))
            }
            _ => (None, 0),
        };
        let index = self.add_probe(&pipeline.span, context, advice);
        self.probes[index].harmless_status = harmless_status;
        Some(index)
    }

    fn walk_pipeline(
        &mut self,
        pipeline: &ShellPipeline<'a>,
        context: ExitStatusSignificance,
        is_dropped: bool,
    ) {
        let context = if pipeline.is_negated { context.min(Condition) } else { context };
        let Some((last, earlier)) = pipeline.commands.split_last() else { return };
        let is_dropped = is_dropped && !pipeline.is_negated;
        if earlier.is_empty() || context <= Condition {
            for command in earlier {
                self.walk_command(command, context, false);
            }
            return self.walk_command(last, context, is_dropped);
        }
        let (first, outer_pipe) = (self.probes.len(), self.pipe);
        for command in &pipeline.commands {
            self.add_probe(&command.span, context, may_end_with_and(command).then_some(AND_ADVICE));
        }
        for (writer, command) in (first..).zip(earlier) {
            self.pipe = Some(PipelineProbePair { writer, reader: writer + 1 });
            self.probes[writer].pipe = self.pipe;
            self.in_subshell(&command.span, writer, |pass| {
                pass.walk_command(command, context, true)
            });
        }
        self.pipe = outer_pipe;
        let index = first + earlier.len();
        self.probes[index].is_evaluated = false;
        self.in_subshell(&last.span, index, |pass| pass.walk_command(last, context, is_dropped));
    }

    fn walk_command(
        &mut self,
        command: &ShellCommand<'a>,
        mut context: ExitStatusSignificance,
        mut is_dropped: bool,
    ) {
        if let Some(name) = command.function {
            if self.contains(command, &|inner| inner.words.first() == Some(&"exit")) {
                self.exiting_functions.insert(name);
            }
            if may_end_with_and(command) {
                self.functions_ending_with_and.insert(name);
            }
            context = self.known_calls.get(name).copied().unwrap_or(context);
            is_dropped = false;
        } else {
            self.note_calls(command, context);
        }
        for condition in &command.conditions {
            self.walk_list(condition, context.min(Condition), false, AnyStatement);
        }
        for body in &command.bodies {
            self.walk_list(body, context, is_dropped || command.is_loop, AnyStatement);
        }
    }

    /// Notes the context of each function that `command` may call.
    fn note_calls(&mut self, command: &ShellCommand<'a>, context: ExitStatusSignificance) {
        let name = command.words.iter().find(|word| !word.contains('='));
        let Some(&name) = name.or(command.words.first()) else { return };
        // The text of a trap or of a command substitution keeps the shell's own rules.
        let is_code = |word: &&&str| name == "trap" || word.contains("$(") || word.contains('`');
        let mentioned = command.words.iter().filter(is_code).flat_map(|word| identifiers(word));
        for (name, context) in mentioned.map(|it| (it, Ignored)).chain([(name, context)]) {
            let known = self.calls.entry(name).or_insert(context);
            if *known != context {
                *known = context.max(*known).min(Ambiguous);
            }
        }
    }

    /// Whether `command` leaves the script or a function, or is `false`.
    fn exits(&self, command: &ShellCommand<'_>) -> bool {
        command.words.first().is_some_and(|name| {
            ["exit", "return", "false"].contains(name) || self.exiting_functions.contains(name)
        })
    }

    /// Whether `pipeline` only exits or changes the shell's state. The left side of an `&&` before
    /// it is then a condition.
    fn is_not_a_check(&self, pipeline: &ShellPipeline<'_>) -> bool {
        self.runs(pipeline, &|command| self.exits(command) || changes_shell_state(command))
    }

    /// Whether `pipeline` is a single command that passes `test`, or a group that contains one.
    fn runs(&self, pipeline: &ShellPipeline<'_>, test: CommandTest<'_>) -> bool {
        matches!(&pipeline.commands[..], [only] if self.contains(only, test))
    }

    fn contains(&self, command: &ShellCommand<'_>, test: CommandTest<'_>) -> bool {
        match &command.bodies[..] {
            [] => test(command),
            [body] if command.conditions.is_empty() && !command.is_loop => body.iter().any(
                |statement| matches!(&statement.pipelines[..], [only] if self.runs(only, test)),
            ),
            _ => false,
        }
    }

    fn add_probe(
        &mut self,
        span: &Range<usize>,
        context: ExitStatusSignificance,
        advice: Option<&'static str>,
    ) -> usize {
        self.probes.push(StatusProbe {
            span: span.clone(),
            is_evaluated: true,
            advice: advice.or((context != Check).then_some(GENERAL_ADVICE)),
            harmless_status: 0,
            pipe: self.pipe,
        });
        self.probes.len() - 1
    }

    fn record_failure(&mut self, at: usize, index: usize) {
        // The braces let a reserved word follow with no `;`, as it may in `{ { a; } }`.
        self.insertions.push((at, format!("; {{ brownout_failure $? {index} && :; }}")));
    }

    /// Wraps the command at `span` in a subshell that records its status, however the subshell
    /// exits.
    fn in_subshell(&mut self, span: &Range<usize>, index: usize, walk: impl FnOnce(&mut Self)) {
        self.insertions.push((span.start, format!("( brownout_at_exit $? {index} && :; ")));
        walk(self);
        self.insertions.push((span.end, " )".to_owned()));
    }
}

fn first_words<'s, 'a>(statement: &'s ShellStatement<'a>) -> &'s [&'a str] {
    statement.pipelines.first().map_or(&[], first_words_of)
}

fn first_words_of<'s, 'a>(pipeline: &'s ShellPipeline<'a>) -> &'s [&'a str] {
    pipeline.commands.first().map_or(&[], |command| &command.words)
}

fn is_assignment(command: &ShellCommand<'_>) -> bool {
    !command.words.is_empty() && command.words.iter().all(|word| word.contains('='))
}

/// Whether `command` only changes the shell's state or controls a loop, and so is not a check.
fn changes_shell_state(command: &ShellCommand<'_>) -> bool {
    let names = ["break", "continue", "export", "unset", "set", "shift", ".", "source"];
    is_assignment(command) || command.words.first().is_some_and(|name| names.contains(name))
}

/// Whether `command` is like `n=$(grep -c TODO a)`, where status 1 only means an empty result.
fn assigns_from_grep(command: &ShellCommand<'_>) -> bool {
    let last_name = || {
        let value = command.words.last()?.split_once('=')?.1.trim_matches('"');
        let in_parentheses = value.strip_prefix("$(").and_then(|rest| rest.strip_suffix(')'));
        let code = in_parentheses.or_else(|| value.strip_prefix('`')?.strip_suffix('`'))?;
        let words = syntax::parse(code).ok()?.pop()?.pipelines.pop()?.commands.pop()?.words;
        Some(matches!(words[..], ["grep" | "egrep" | "fgrep" | "rg", ..] | ["git", "grep", ..]))
    };
    last_name().unwrap_or(false)
}

/// Whether the status of `statement` may be that of the left side of an `&&`.
fn ends_with_and(statement: &ShellStatement<'_>) -> bool {
    statement.pipelines.last().is_some_and(|last| {
        (statement.pipelines.len() > 1 && !last.follows_or)
            || last.commands.last().is_some_and(may_end_with_and)
    })
}

fn may_end_with_and(command: &ShellCommand<'_>) -> bool {
    command.bodies.iter().filter_map(|body| body.last()).any(ends_with_and)
}
