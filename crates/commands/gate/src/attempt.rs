//! Runs one gate once: finds its tools, runs its command, and tries its controls.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use brownout_base::{Check, Status, WarningKind, pluralize};
use brownout_process::ScratchDir;
use brownout_report::sha256_of;

use crate::baseline::{FindingCounts, StoredBaseline};
use crate::config::GateSpec;
use crate::control::ControlSpec;
use crate::evaluate::{GateResult, evaluate, explicit_failure};
use crate::script::FailurePolicy;
use crate::shell::{ShellContext, ShellOutput, ShellRunner};
use crate::tools::ToolSpec;
use crate::tree::RepoTree;
use crate::{Error, builtin};

/// The repository and options that all the gates of one run share.
pub(crate) struct GateContext<'a> {
    pub(crate) root: &'a Path,
    /// The tools that `--unpin` exempts from their pinned version or hash.
    pub(crate) unpinned: &'a [String],
    /// The repository's files, listed when a gate first needs them.
    pub(crate) tree: Mutex<Option<RepoTree>>,
}

impl GateContext<'_> {
    fn tree(&self, shell: &mut ShellRunner) -> Result<RepoTree, Error> {
        let mut listed = self.tree.lock().unwrap_or_else(PoisonError::into_inner);
        let tree = listed.take().map_or_else(|| RepoTree::list(self.root, shell), Ok)?;
        Ok(listed.insert(tree).clone())
    }
}

/// The check that reports a gate, and the overrides (such as `--unpin`) that affected it.
pub(crate) struct GateReport {
    pub(crate) check: Check,
    pub(crate) overrides: Vec<String>,
}

/// The state of one run of one gate.
pub(crate) struct GateAttempt<'a> {
    gate: &'a GateSpec,
    shared: &'a GateContext<'a>,
    shell: &'a mut ShellRunner,
    context: ShellContext,
    /// A directory of symlinks to the tools that `PATH` would not find.
    tool_links: Option<ScratchDir>,
    /// The findings in the gate's baseline file, if it has one.
    known_findings: Option<FindingCounts>,
    notes: Vec<(&'static str, String)>,
    overrides: Vec<String>,
    /// Warnings to attach if the gate passes.
    warnings: Vec<(WarningKind, String)>,
    /// For each of the gate's `must-not-say` patterns, whether a control has made it match.
    triggered: Vec<bool>,
}

pub(crate) fn check_id(gate: &GateSpec) -> String {
    format!("gate/{}", gate.name)
}

impl<'a> GateAttempt<'a> {
    pub(crate) fn new(
        gate: &'a GateSpec,
        shared: &'a GateContext<'a>,
        shell: &'a mut ShellRunner,
    ) -> Self {
        shell.timeout = gate.timeout.map(|time| time.0);
        let env = gate.env.iter().map(|(name, value)| (name.into(), value.into()));
        let own_binary = brownout_sys::current_exe().map(|path| ("BROWNOUT".into(), path.into()));
        let context = ShellContext {
            env: own_binary.into_iter().chain(env).collect(),
            ..ShellContext::new(shared.root)
        };
        Self {
            gate,
            shared,
            shell,
            context,
            tool_links: None,
            known_findings: None,
            notes: Vec::new(),
            overrides: Vec::new(),
            warnings: Vec::new(),
            triggered: vec![false; gate.must_not_say.len()],
        }
    }

    /// Runs the gate, or writes its baseline if `is_recording` is set.
    pub(crate) fn finish(mut self, is_recording: bool) -> GateReport {
        let result = self
            .shell
            .budget
            .remaining("before the gate started, so it was not run")
            .and_then(|_| if is_recording { self.record_baseline() } else { self.run() });
        let (status, message) = match result {
            Ok(GateResult::Failed(why)) => (Status::Fail, format!("the gate {why}")),
            Ok(GateResult::Passed(mut facts)) => {
                facts.extend(self.warnings.iter().map(|(_, warning)| warning.clone()));
                (Status::Pass, facts.join(", "))
            }
            Err(error) => {
                self.notes.push(("it said", error.output().to_owned()));
                (Status::CouldNotRun, error.to_string())
            }
        };
        let mut check =
            Check::new(check_id(self.gate), status, format!("{}: {message}", self.gate.name));
        if let Some(&(kind, _)) =
            self.warnings.first().filter(|_| status == Status::Pass && !is_recording)
        {
            check = check.into_warning(kind);
        }
        let check = self.notes.iter().fold(check, |check, (label, text)| check.note(label, text));
        GateReport { check, overrides: self.overrides }
    }

    fn run(&mut self) -> Result<GateResult, Error> {
        let minimum = self.gate.at_least.map_or(1, usize::from);
        if let Some(builtin) = self.gate.builtins().next() {
            let result =
                builtin::run(builtin, minimum, &self.shared.tree(self.shell)?, self.shell)?;
            return self.shell.budget.remaining("while the gate ran").map(|_| result);
        }
        let stored = self
            .gate
            .baseline
            .as_ref()
            .map(|baseline| baseline.read(self.shared.root))
            .transpose()?;
        self.find_tools(stored.as_ref())?;
        self.known_findings = stored.map(|stored| stored.findings);
        self.context.arguments = self.file_arguments(None)?;
        let (gate, files) = (self.gate, self.context.arguments.len());
        let output =
            self.shell.run(&gate.run, gate.strictness(), &self.context, gate.reads_output())?;
        let result = evaluate(gate, &output, self.known_findings.as_ref());
        if !matches!(result, Ok(GateResult::Passed(_))) {
            self.notes.push(("it said", output.excerpt.clone()));
        }
        let mut facts = match result? {
            GateResult::Passed(facts) => facts,
            failure @ GateResult::Failed(_) => {
                // The gate's failure outranks a broken control, but the control is still reported.
                if let Err(error) = self.try_controls(&output, true) {
                    self.notes.push(("also", error.to_string()));
                }
                return Ok(failure);
            }
        };
        if gate.files.is_some() {
            if files < minimum {
                return Err(Error::TooFew { found: pluralize(files, "file"), minimum });
            }
            facts.insert(0, pluralize(files, "file"));
        }
        self.require_finished_checker(&output)?;
        facts.extend(self.try_controls(&output, false)?);
        self.warn_about_missing_controls();
        Ok(GateResult::Passed(facts))
    }

    /// Guards against a checker that stopped early. A checker that fails with fewer findings than
    /// its baseline is assumed to have finished only if it printed nothing but findings.
    fn require_finished_checker(&mut self, output: &ShellOutput) -> Result<(), Error> {
        let Some((baseline, recorded)) =
            self.gate.baseline.as_ref().zip(self.known_findings.as_ref())
        else {
            return Ok(());
        };
        if output.exit.is_success() || baseline.findings(output)?.total() >= recorded.total() {
            return Ok(());
        }
        self.notes.push(("it said", output.excerpt.clone()));
        if baseline.has_other_output(output) {
            return Err(Error::MayHaveStopped(output.exit));
        }
        let warning =
            "but the baseline is out of date, so it cannot show whether the checker stopped early";
        self.warnings.push((WarningKind::StaleEntry, warning.to_owned()));
        Ok(())
    }

    /// Warns if the gate has no control, or if no control triggers one of its `must-not-say`
    /// patterns.
    fn warn_about_missing_controls(&mut self) {
        let mut warn = |text: String| self.warnings.push((WarningKind::AcceptedByUser, text));
        if !self.gate.is_qualified() {
            return warn(
                "unqualified: the gate has no control, so nothing shows that it can fail".into(),
            );
        }
        for (pattern, triggered) in self.gate.must_not_say.iter().zip(&self.triggered) {
            if !triggered {
                warn(format!(
                    "but no control triggers the must-not-say pattern `{}`. Add a control that does",
                    pattern.regex
                ));
            }
        }
    }

    /// Tries each control separately, and returns how each one failed. `gate_output` is the output
    /// of the gate's own command, and `has_failed` says whether that command failed.
    fn try_controls(
        &mut self,
        gate_output: &ShellOutput,
        has_failed: bool,
    ) -> Result<Vec<String>, Error> {
        let (controls, mut failures) = (self.gate.controls(), Vec::new());
        for (index, control) in controls.iter().enumerate() {
            let number = if controls.len() > 1 { format!(" {}", index + 1) } else { String::new() };
            match self.try_control(control, gate_output, has_failed) {
                Ok(how) => {
                    failures.push(format!(
                        "its control{number} {}",
                        how.lines().next().unwrap_or_default()
                    ));
                }
                Err(error) => {
                    self.notes.push(("control", number.trim().to_owned()));
                    return Err(error);
                }
            }
        }
        Ok(failures)
    }

    fn record_baseline(&mut self) -> Result<GateResult, Error> {
        let (Some(baseline), Some(hash)) = (&self.gate.baseline, self.find_tools(None)?) else {
            return Err(Error::NothingToCheck("the gate has no baseline to record".to_owned()));
        };
        self.context.arguments = self.file_arguments(None)?;
        let output = self.shell.run(&self.gate.run, self.gate.strictness(), &self.context, true)?;
        let findings = baseline.findings(&output)?;
        if let GateResult::Failed(why) = evaluate(self.gate, &output, Some(&findings))? {
            return Ok(GateResult::Failed(why));
        }
        let message = format!(
            "recorded {} in {}",
            pluralize(findings.total(), "finding"),
            baseline.file.display()
        );
        baseline.write(self.shared.root, hash, findings).map(|()| GateResult::Passed(vec![message]))
    }

    /// Finds each tool that the gate needs, and makes it available to the gate's commands. Returns
    /// the hash of the baseline's checker, which must match the hash in `stored`.
    fn find_tools(&mut self, stored: Option<&StoredBaseline>) -> Result<Option<String>, Error> {
        let checker = self.gate.baseline.as_ref().map(|baseline| baseline.checker.as_str());
        let is_listed = |name: &&str| self.gate.needs.iter().any(|need| need.tool == *name);
        let unlisted = checker.filter(|name| !is_listed(name)).map(ToolSpec::named);
        let mut checker_hash = None;
        for tool in self.gate.needs.iter().map(|need| &need.0).chain(&unlisted) {
            let is_checker = checker == Some(&tool.tool);
            let recorded =
                stored.filter(|_| is_checker).map(|stored| stored.checker_sha256.as_str());
            let resolved = tool.find(
                &self.context,
                recorded,
                self.shared.unpinned.contains(&tool.tool),
                self.shell,
            )?;
            self.notes.push(("tool", resolved.description.clone()));
            if resolved.is_overridden || resolved.mismatch.is_some() {
                let how = if resolved.mismatch.is_some() {
                    "--unpin let "
                } else {
                    "an environment variable made "
                };
                self.overrides
                    .push(format!("{how}{} use {}", self.gate.name, resolved.description));
            }
            if resolved.mismatch.is_some() {
                let warning = format!("but {} does not match its pin", tool.tool);
                self.warnings.push((WarningKind::AcceptedByUser, warning));
            }
            if is_checker {
                let hash = sha256_of(&resolved.path).map_err(Error::at(&resolved.path))?;
                if let Some(recorded) = recorded.filter(|&recorded| recorded != hash) {
                    return Err(Error::CheckerChanged {
                        path: resolved.path,
                        recorded: recorded.to_owned(),
                        found: hash,
                    });
                }
                checker_hash = Some(hash);
            }
            let bin = || {
                let bin = self.tool_links.take().map_or_else(|| self.shell.scratch_dir(), Ok)?;
                Ok(self.tool_links.insert(bin).path().to_owned())
            };
            tool.install(&resolved, bin, &mut self.context)?;
        }
        Ok(checker_hash)
    }

    /// The files that match the gate's `files`, as command arguments. They are listed in the
    /// scratch `copy` if one is given, and otherwise in the real tree.
    fn file_arguments(&mut self, copy: Option<&Path>) -> Result<Vec<OsString>, Error> {
        let Some(globs) = &self.gate.files else { return Ok(Vec::new()) };
        let tree = match copy {
            Some(root) => RepoTree::list(root, self.shell)?,
            None => self.shared.tree(self.shell)?,
        };
        let looks_like_option = |path: &Path| path.as_os_str().as_encoded_bytes().starts_with(b"-");
        let argument = |path: &Path| {
            PathBuf::from(if looks_like_option(path) { "." } else { "" }).join(path).into()
        };
        Ok(tree.select(globs)?.into_iter().map(argument).collect())
    }

    /// Makes a scratch copy of the tree, and returns it with a context for running commands in it.
    fn scratch_copy(&mut self) -> Result<(ScratchDir, ShellContext), Error> {
        let scratch = self.shell.scratch_dir()?;
        let dir = self.shared.tree(self.shell)?.copy_into(scratch.path(), self.shell)?;
        Ok((scratch, ShellContext { dir, ..self.context.clone() }))
    }

    /// Makes a scratch copy of the tree, and plants the fault of `control` in it.
    fn copy_with_fault(
        &mut self,
        control: &ControlSpec,
    ) -> Result<(ScratchDir, ShellContext), Error> {
        let (scratch, context) = self.scratch_copy()?;
        control.plant(scratch.path(), &context, self.shell)?;
        let files = self.file_arguments(Some(&context.dir));
        Ok((
            scratch,
            ShellContext {
                arguments: files.map_err(|error| Error::Control(error.into()))?,
                ..context
            },
        ))
    }

    /// Runs the control's command. Returns its output and, if it failed, the reason.
    fn run_control_command(
        &mut self,
        control: &ControlSpec,
        context: &ShellContext,
    ) -> Result<(ShellOutput, Option<String>), Error> {
        let mut run = || {
            let command = control.run.as_ref().unwrap_or(&self.gate.run);
            // Without `says`, a failure of the control's own set-up could pass for the planted fault.
            let strictness = match self.gate.strictness() {
                FailurePolicy::AnyStatement if control.run.is_some() && control.says.is_none() => {
                    FailurePolicy::LastStatement { checker: None }
                }
                strictness => strictness,
            };
            let output = self.shell.run(command, strictness, context, self.gate.reads_output())?;
            let why = match control.run {
                Some(_) => explicit_failure(self.gate, &output, self.known_findings.as_ref())?,
                None => match evaluate(self.gate, &output, self.known_findings.as_ref())? {
                    GateResult::Failed(why) => Some(why),
                    GateResult::Passed(_) => None,
                },
            };
            Ok((output, why))
        };
        run().map_err(|error: Error| Error::Control(error.into()))
    }

    /// Repeats a control with the file arguments in another `order`. An unchanged copy must still
    /// pass, and the copy with the planted fault must still fail.
    fn try_reordered(&mut self, control: &ControlSpec, order: Vec<OsString>) -> Result<(), Error> {
        let (_scratch, context) = self.scratch_copy()?;
        let known: HashSet<&OsString> = context.arguments.iter().collect();
        let arguments = order.iter().filter(|file| known.contains(file)).cloned().collect();
        if let (output, Some(why)) =
            self.run_control_command(control, &ShellContext { arguments, ..context })?
        {
            self.notes.push(("the copy said", output.excerpt));
            return Err(Error::OrderDependent(why));
        }
        let (_scratch, context) = self.copy_with_fault(control)?;
        let (_, why) =
            self.run_control_command(control, &ShellContext { arguments: order, ..context })?;
        let problem = "planted a fault, but the gate still passed once that file was swapped with its neighbour in \"$@\"";
        why.map(drop).ok_or_else(|| Error::ControlDidNotFail(problem.to_owned()))
    }

    /// Tries one control, and returns how it failed. A control that passes, or that fails for the
    /// wrong reason, is an error.
    fn try_control(
        &mut self,
        control: &ControlSpec,
        gate_output: &ShellOutput,
        has_failed: bool,
    ) -> Result<String, Error> {
        let (output, why) = if control.plants_fault() {
            // A gate that fails in any copy would seem to detect every fault, so try an unchanged
            // copy first. That copy is not reused, because the gate may leave files in it.
            if control.says.is_none() && !has_failed {
                let (_scratch, context) = self.scratch_copy()?;
                if let (output, Some(why)) = self.run_control_command(control, &context)? {
                    self.notes.push(("the copy said", output.excerpt));
                    return Err(Error::BrokenCopy(why));
                }
            }
            let (_scratch, context) = self.copy_with_fault(control)?;
            let tried = self.run_control_command(control, &context)?;
            if let Some(arguments) = control.reordered(context.arguments)
                && tried.1.is_some()
                && !has_failed
            {
                self.try_reordered(control, arguments)?;
            }
            tried
        } else {
            self.run_control_command(control, &self.context.clone())?
        };
        let problem = match (why, &control.says) {
            (None, _) if control.plants_fault() => {
                "planted a fault, but the gate still passed".to_owned()
            }
            (None, _) => "passed".to_owned(),
            // The tree's own fault may have stopped the command before it reached the planted one.
            (Some(why), _) if has_failed => return Ok(why),
            (Some(_), Some(expected)) if !output.text().contains(expected) => {
                format!("failed without printing {expected:?}")
            }
            (Some(_), Some(expected))
                if control.plants_fault() && gate_output.text().contains(expected) =>
            {
                format!("expects {expected:?}, which the gate also prints with nothing planted")
            }
            (Some(_), None) if output.has_crashed() => {
                format!(
                    "{}, and has no `says` to show that the planted fault was the cause",
                    output.exit
                )
            }
            (Some(why), _) => {
                let text = output.text();
                for (pattern, triggered) in self.gate.must_not_say.iter().zip(&mut self.triggered) {
                    *triggered |= pattern.regex.is_match(&text);
                }
                return Ok(why);
            }
        };
        self.notes.push(("control said", output.excerpt));
        Err(Error::ControlDidNotFail(problem))
    }
}
