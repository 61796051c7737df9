//! Runs one gate once: finds its tools, runs its command, and tries its controls.

mod controls;

use std::ffi::OsString;
use std::path::Path;

use brownout_base::{Check, Status, WarningKind, pluralize};
use brownout_process::ScratchDir;
use brownout_report::sha256_of;
use brownout_sys::AtPath;
use parking_lot::Mutex;

use crate::baseline::{FindingCounts, StoredBaseline};
use crate::config::GateSpec;
use crate::evaluate::{GateResult, evaluate};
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
        let mut listed = self.tree.lock();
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
        let mut context = ShellContext::new(shared.root);
        if let Ok(path) = std::env::current_exe() {
            context.env.push(("BROWNOUT".into(), path.into()));
        }
        context.env.extend(env);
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
        }
    }

    /// Runs the gate, or writes its baseline if `is_recording` is set.
    pub(crate) fn finish(mut self, is_recording: bool) -> GateReport {
        let remaining = self.shell.budget.remaining("before the gate started, so it was not run");
        let result =
            remaining.and_then(|_| if is_recording { self.record_baseline() } else { self.run() });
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
        if let (Some(&(kind, _)), Status::Pass, false) =
            (self.warnings.first(), status, is_recording)
        {
            check = check.into_warning(kind);
        }
        for (label, text) in &self.notes {
            check = check.note(label, text);
        }
        GateReport { check, overrides: self.overrides }
    }

    fn run(&mut self) -> Result<GateResult, Error> {
        let minimum = self.gate.at_least.map_or(1, usize::from);
        if let Some(builtin) = self.gate.builtins().next() {
            let result =
                builtin::run(builtin, minimum, &self.shared.tree(self.shell)?, self.shell)?;
            return self.shell.budget.remaining("while the gate ran").map(|_| result);
        }
        let baseline = self.gate.baseline.as_ref();
        let stored = baseline.map(|baseline| baseline.read(self.shared.root)).transpose()?;
        self.find_tools(stored.as_ref())?;
        self.known_findings = stored.map(|stored| stored.findings);
        self.context.arguments = self.file_arguments(None)?;
        let (gate, files) = (self.gate, self.context.arguments.len());
        let output =
            self.shell.run(&gate.run, gate.failure_policy(), &self.context, gate.reads_output())?;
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

        Ok(GateResult::Passed(facts))
    }

    /// Guards against a checker that stopped early. A checker that fails with fewer findings than
    /// its baseline is assumed to have finished only if it printed nothing but findings.
    fn require_finished_checker(&mut self, output: &ShellOutput) -> Result<(), Error> {
        let (Some(baseline), Some(recorded)) = (&self.gate.baseline, &self.known_findings) else {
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

    fn record_baseline(&mut self) -> Result<GateResult, Error> {
        let (Some(baseline), Some(hash)) = (&self.gate.baseline, self.find_tools(None)?) else {
            return Err(Error::NothingToCheck("the gate has no baseline to record".to_owned()));
        };
        self.context.arguments = self.file_arguments(None)?;
        let output =
            self.shell.run(&self.gate.run, self.gate.failure_policy(), &self.context, true)?;
        let findings = baseline.findings(&output)?;
        if let GateResult::Failed(why) = evaluate(self.gate, &output, Some(&findings))? {
            return Ok(GateResult::Failed(why));
        }
        let count = pluralize(findings.total(), "finding");
        let message = format!("recorded {count} in {}", baseline.file.display());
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
            let is_unpinned = self.shared.unpinned.contains(&tool.tool);
            let resolved = tool.find(&self.context, recorded, is_unpinned, self.shell)?;
            self.notes.push(("tool", resolved.description.clone()));
            let choice = format!("{} use {}", self.gate.name, resolved.description);
            if !resolved.matches_pin {
                self.overrides.push(format!("--unpin let {choice}"));
                let warning = format!("but {} does not match its pin", tool.tool);
                self.warnings.push((WarningKind::AcceptedByUser, warning));
            } else if resolved.is_overridden {
                self.overrides.push(format!("an environment variable made {choice}"));
            }
            if is_checker {
                let hash = sha256_of(&resolved.path).at(&resolved.path)?;
                if let Some(recorded) = recorded.filter(|&recorded| recorded != hash) {
                    let (path, recorded) = (resolved.path, recorded.to_owned());
                    return Err(Error::CheckerChanged { path, recorded, found: hash });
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
        let argument =
            |path| Path::new(if looks_like_option(path) { "." } else { "" }).join(path).into();
        Ok(tree.select(globs)?.into_iter().map(argument).collect())
    }
}
