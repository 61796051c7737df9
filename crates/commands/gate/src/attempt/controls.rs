//! Tries a gate's controls, and requires each to fail because of its own planted fault.

use std::collections::HashSet;
use std::ffi::OsString;

use brownout_base::WarningKind;
use brownout_process::ScratchDir;

use super::GateAttempt;
use crate::Error;
use crate::control::ControlSpec;
use crate::evaluate::{GateResult, evaluate, explicit_failure};
use crate::script::ScriptFailureScope;
use crate::shell::{ShellContext, ShellOutput};

/// One run of a control's command.
struct ControlRun {
    output: ShellOutput,
    /// How the command failed, if it did.
    failure: Option<String>,
}

impl GateAttempt<'_> {
    /// Tries each control separately, and returns how each one failed. `gate_output` is the output
    /// of the gate's own command, and `has_failed` says whether that command failed.
    pub(super) fn try_controls(
        &mut self,
        gate_output: &ShellOutput,
        has_failed: bool,
    ) -> Result<Vec<String>, Error> {
        let controls = self.gate.controls();
        let mut failures = Vec::new();
        let mut untriggered = Vec::from_iter(&self.gate.must_not_say);
        for (index, control) in controls.iter().enumerate() {
            let number = if controls.len() > 1 { format!(" {}", index + 1) } else { String::new() };
            let (how, text) = match self.try_control(control, gate_output, has_failed) {
                Ok(failed) => failed,
                Err(error) => {
                    self.notes.push(("control", number.trim().to_owned()));
                    return Err(error);
                }
            };
            failures.push(format!("its control{number} {}", how.lines().next().unwrap_or("")));
            untriggered.retain(|pattern| !pattern.regex.is_match(&text));
        }
        let mut warn = |text: String| self.warnings.push((WarningKind::AcceptedByUser, text));
        if controls.is_empty() {
            warn("unqualified: the gate has no control, so nothing shows that it can fail".into());
        } else {
            for regex in untriggered.iter().map(|pattern| &pattern.regex) {
                warn(format!(
                    "but no control triggers the must-not-say pattern `{regex}`. Add a control that does"
                ));
            }
        }
        Ok(failures)
    }

    /// Tries one control, and returns how it failed and what it printed. A control that passes, or
    /// that fails for the wrong reason, is an error.
    fn try_control(
        &mut self,
        control: &ControlSpec,
        gate_output: &ShellOutput,
        has_failed: bool,
    ) -> Result<(String, String), Error> {
        let is_planted = control.plants_fault();
        let ControlRun { output, failure } = if is_planted {
            // A gate that fails in any copy would seem to detect every fault, so try an unchanged
            // copy first. That copy is not reused, because the gate may leave files in it.
            if control.says.is_none() && !has_failed {
                let files = self.context.arguments.clone();
                self.require_clean_pass(control, files, Error::BrokenCopy)?;
            }
            let (_scratch, context) = self.copy_with_fault(control)?;
            let run = self.run_control(control, &context)?;
            if run.failure.is_some()
                && !has_failed
                && let Some(order) = control.reordered(context.arguments)
            {
                self.try_reordered(control, order)?;
            }
            run
        } else {
            self.run_control(control, &self.context.clone())?
        };
        let text = output.text();
        let problem = match (failure, &control.says) {
            (None, _) if is_planted => "planted a fault, but the gate still passed".to_owned(),
            (None, _) => "passed".to_owned(),
            // The tree's own fault may have stopped the command before it reached the planted one.
            (Some(how), _) if has_failed => return Ok((how, text)),
            (_, Some(says)) if !text.contains(says) => format!("failed without printing {says:?}"),
            (_, Some(says)) if is_planted && gate_output.text().contains(says) => {
                format!("expects {says:?}, which the gate also prints with nothing planted")
            }
            (_, None) if output.exit.is_abnormal() => format!(
                "{}, and has no `says` to show that the planted fault was the cause",
                output.exit
            ),
            (Some(how), _) => return Ok((how, text)),
        };
        self.notes.push(("control said", output.excerpt));
        Err(Error::ControlDidNotFail(problem))
    }

    /// Repeats a control with the file arguments in another `order`. An unchanged copy must still
    /// pass, and the copy with the planted fault must still fail.
    fn try_reordered(&mut self, control: &ControlSpec, order: Vec<OsString>) -> Result<(), Error> {
        let known: HashSet<&OsString> = self.context.arguments.iter().collect();
        let unplanted = order.iter().filter(|file| known.contains(file)).cloned().collect();
        self.require_clean_pass(control, unplanted, Error::OrderDependent)?;
        let (_scratch, context) = self.copy_with_fault(control)?;
        let problem = "planted a fault, but the gate still passed once that file was swapped with its neighbour in \"$@\"";
        match self.run_control(control, &context.with_arguments(order))?.failure {
            Some(_) => Ok(()),
            None => Err(Error::ControlDidNotFail(problem.to_owned())),
        }
    }

    /// Requires the control's command to pass on `files` in a copy with nothing planted.
    fn require_clean_pass(
        &mut self,
        control: &ControlSpec,
        files: Vec<OsString>,
        error: fn(String) -> Error,
    ) -> Result<(), Error> {
        let (_scratch, context) = self.scratch_copy()?;
        let run = self.run_control(control, &context.with_arguments(files))?;
        let Some(how) = run.failure else { return Ok(()) };
        self.notes.push(("the copy said", run.output.excerpt));
        Err(error(how))
    }

    /// Makes a scratch copy of the tree, and returns it with a context for running commands in it.
    fn scratch_copy(&mut self) -> Result<(ScratchDir, ShellContext), Error> {
        let scratch = self.shell.scratch_dir()?;
        let dir = self.shared.tree(self.shell)?.copy_into(scratch.path(), self.shell)?;
        Ok((scratch, ShellContext { dir, ..self.context.clone() }))
    }

    fn copy_with_fault(
        &mut self,
        control: &ControlSpec,
    ) -> Result<(ScratchDir, ShellContext), Error> {
        let (scratch, context) = self.scratch_copy()?;
        control.plant(scratch.path(), &context, self.shell)?;
        let files = self.file_arguments(Some(&context.dir)).map_err(Error::in_control)?;
        Ok((scratch, context.with_arguments(files)))
    }

    fn run_control(
        &mut self,
        control: &ControlSpec,
        context: &ShellContext,
    ) -> Result<ControlRun, Error> {
        let gate = self.gate;
        tracing::debug!(gate = gate.name, dir = ?context.dir, "running a control");
        let command = control.run.as_ref().unwrap_or(&gate.run);
        // Without `says`, a failure of the control's own set-up could pass for the planted fault.
        let policy = match gate.failure_policy() {
            ScriptFailureScope::AnyStatement if control.run.is_some() && control.says.is_none() => {
                ScriptFailureScope::LastStatement { checker: None }
            }
            policy => policy,
        };
        let output = self.shell.run(command, policy, context, gate.reads_output());
        let output = output.map_err(Error::in_control)?;
        let known = self.known_findings.as_ref();
        let failure = match control.run {
            Some(_) => explicit_failure(gate, &output, known),
            None => evaluate(gate, &output, known).map(|result| match result {
                GateResult::Failed(how) => Some(how),
                GateResult::Passed(_) => None,
            }),
        };
        Ok(ControlRun { failure: failure.map_err(Error::in_control)?, output })
    }
}
