//! One run of one gate: its tools, its command and its control.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use brownout_base::{Check, Status, WarningKind};
use brownout_process::Scratch;
use brownout_report::sha256_of;

use crate::baseline::{Findings, Record};
use crate::config::Gate;
use crate::control::Control;
use crate::judge::{Judgement, alarm, judge};
use crate::script::Strictness;
use crate::shell::{Place, Said, Shell};
use crate::tools::Tool;
use crate::tree::Tree;
use crate::{Error, builtin, counted};

/// What all the gates of a run share.
pub(crate) struct Site<'a> {
    pub(crate) root: &'a Path,
    pub(crate) unpinned: &'a [String],
    /// Listed when a gate first needs it.
    pub(crate) tree: Mutex<Option<Tree>>,
}

impl Site<'_> {
    fn tree(&self, shell: &mut Shell) -> Result<Tree, Error> {
        let mut listed = self.tree.lock().unwrap_or_else(PoisonError::into_inner);
        let tree = listed.take().map_or_else(|| Tree::list(self.root, shell), Ok)?;
        Ok(listed.insert(tree).clone())
    }
}

/// A gate's verdict, and the ways in which its run was not the configured one.
pub(crate) struct Outcome {
    pub(crate) check: Check,
    pub(crate) overrides: Vec<String>,
}

pub(crate) struct Attempt<'a> {
    gate: &'a Gate,
    site: &'a Site<'a>,
    shell: &'a mut Shell,
    place: Place,
    /// Holds links to the tools that `PATH` would not find.
    bin: Option<Scratch>,
    recorded: Option<Findings>,
    notes: Vec<(&'static str, String)>,
    overrides: Vec<String>,
    /// Remarks that make a pass a warning.
    remarks: Vec<(WarningKind, String)>,
    /// For each of the gate's `must-not-say` patterns, whether a control has made it match.
    triggered: Vec<bool>,
}

pub(crate) fn id_of(gate: &Gate) -> String {
    format!("gate/{}", gate.name)
}

impl<'a> Attempt<'a> {
    pub(crate) fn new(gate: &'a Gate, site: &'a Site<'a>, shell: &'a mut Shell) -> Self {
        shell.timeout = gate.timeout.map(|time| time.0);
        let env = gate.env.iter().map(|(name, value)| (name.into(), value.into()));
        let own = brownout_sys::own_program().map(|path| ("BROWNOUT".into(), path.into()));
        let place = Place { env: own.into_iter().chain(env).collect(), ..Place::new(site.root) };
        Self {
            gate,
            site,
            shell,
            place,
            bin: None,
            recorded: None,
            notes: Vec::new(),
            overrides: Vec::new(),
            remarks: Vec::new(),
            triggered: vec![false; gate.must_not_say.len()],
        }
    }

    /// Runs the gate, or if `is_recording` writes its baseline.
    pub(crate) fn finish(mut self, is_recording: bool) -> Outcome {
        let judged = self
            .shell
            .budget
            .left("before it started, so it was not run")
            .and_then(|_| if is_recording { self.record() } else { self.run() });
        let (status, words) = match judged {
            Ok(Judgement::Fails(why)) => (Status::Fail, format!("it {why}")),
            Ok(Judgement::Holds(mut facts)) => {
                facts.extend(self.remarks.iter().map(|(_, remark)| remark.clone()));
                (Status::Pass, facts.join(", "))
            }
            Err(error) => {
                self.notes.push(("it said", error.output().to_owned()));
                (Status::CouldNotRun, error.to_string())
            }
        };
        let mut check =
            Check::new(id_of(self.gate), status, format!("{}: {words}", self.gate.name));
        if let Some(&(kind, _)) =
            self.remarks.first().filter(|_| status == Status::Pass && !is_recording)
        {
            check = check.into_warning(kind);
        }
        let check = self.notes.iter().fold(check, |check, (label, text)| check.note(label, text));
        Outcome { check, overrides: self.overrides }
    }

    fn run(&mut self) -> Result<Judgement, Error> {
        let least = self.gate.at_least.map_or(1, usize::from);
        if let Some(builtin) = self.gate.builtins().next() {
            let judgement = builtin::run(builtin, least, &self.site.tree(self.shell)?, self.shell)?;
            return self.shell.budget.left("while it ran").map(|_| judgement);
        }
        let record = self
            .gate
            .baseline
            .as_ref()
            .map(|baseline| baseline.read(self.site.root))
            .transpose()?;
        self.find_tools(record.as_ref())?;
        self.recorded = record.map(|record| record.findings);
        self.place.arguments = self.population(None)?;
        let (gate, files) = (self.gate, self.place.arguments.len());
        let said =
            self.shell.run(&gate.run, gate.strictness(), &self.place, gate.reads_output())?;
        let judgement = judge(gate, &said, self.recorded.as_ref());
        if !matches!(judgement, Ok(Judgement::Holds(_))) {
            self.notes.push(("it said", said.excerpt.clone()));
        }
        let mut facts = match judgement? {
            Judgement::Holds(facts) => facts,
            failure @ Judgement::Fails(_) => {
                // A failure outranks a control that is broken, which is still worth knowing.
                if let Err(error) = self.controls(&said, true) {
                    self.notes.push(("also", error.to_string()));
                }
                return Ok(failure);
            }
        };
        if gate.files.is_some() {
            if files < least {
                return Err(Error::TooFew { found: counted(files, "file"), least });
            }
            facts.insert(0, counted(files, "file"));
        }
        self.require_finished_checker(&said)?;
        facts.extend(self.controls(&said, false)?);
        self.remark_on_unqualified_checks();
        Ok(Judgement::Holds(facts))
    }

    /// A checker that fails with fewer findings than its baseline has either found less or stopped
    /// early. It is taken to have finished only if it printed nothing but findings.
    fn require_finished_checker(&mut self, said: &Said) -> Result<(), Error> {
        let Some((baseline, recorded)) = self.gate.baseline.as_ref().zip(self.recorded.as_ref())
        else {
            return Ok(());
        };
        if said.ending.is_success() || baseline.findings(said)?.total() >= recorded.total() {
            return Ok(());
        }
        self.notes.push(("it said", said.excerpt.clone()));
        if baseline.has_other_output(said) {
            return Err(Error::MayHaveStopped(said.ending));
        }
        let remark =
            "but its baseline is out of date, so it cannot show if the checker stopped early";
        self.remarks.push((WarningKind::StaleEntry, remark.to_owned()));
        Ok(())
    }

    /// Names each check for which the configuration has no control.
    fn remark_on_unqualified_checks(&mut self) {
        let mut remark = |text: String| self.remarks.push((WarningKind::AcceptedByUser, text));
        if !self.gate.is_qualified() {
            return remark(
                "unqualified: it has no control, so nothing shows that it can fail".into(),
            );
        }
        for (pattern, triggered) in self.gate.must_not_say.iter().zip(&self.triggered) {
            if !triggered {
                remark(format!(
                    "but no control makes it say `{}`. Add one that does",
                    pattern.regex
                ));
            }
        }
    }

    /// Tries each control separately, and says how each failed. `own` is the gate's own run.
    fn controls(&mut self, own: &Said, has_failed: bool) -> Result<Vec<String>, Error> {
        let (controls, mut proofs) = (self.gate.controls(), Vec::new());
        for (index, control) in controls.iter().enumerate() {
            let number = if controls.len() > 1 { format!(" {}", index + 1) } else { String::new() };
            match self.control(control, own, has_failed) {
                Ok(how) => {
                    proofs.push(format!(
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
        Ok(proofs)
    }

    fn record(&mut self) -> Result<Judgement, Error> {
        let (Some(baseline), Some(hash)) = (&self.gate.baseline, self.find_tools(None)?) else {
            return Err(Error::Empty("it has no baseline to record".to_owned()));
        };
        self.place.arguments = self.population(None)?;
        let said = self.shell.run(&self.gate.run, self.gate.strictness(), &self.place, true)?;
        let findings = baseline.findings(&said)?;
        if let Judgement::Fails(why) = judge(self.gate, &said, Some(&findings))? {
            return Ok(Judgement::Fails(why));
        }
        let words = format!(
            "recorded {} in {}",
            counted(findings.total(), "finding"),
            baseline.file.display()
        );
        baseline.write(self.site.root, hash, findings).map(|()| Judgement::Holds(vec![words]))
    }

    /// Returns the hash of the baseline's checker, which must be that of `record`.
    fn find_tools(&mut self, record: Option<&Record>) -> Result<Option<String>, Error> {
        let checker = self.gate.baseline.as_ref().map(|baseline| baseline.checker.as_str());
        let is_listed = |name: &&str| self.gate.needs.iter().any(|need| need.tool == *name);
        let unlisted = checker.filter(|name| !is_listed(name)).map(Tool::named);
        let mut checker_hash = None;
        for tool in self.gate.needs.iter().map(|need| &need.0).chain(&unlisted) {
            let is_checker = checker == Some(&tool.tool);
            let recorded =
                record.filter(|_| is_checker).map(|record| record.checker_sha256.as_str());
            let found = tool.find(
                &self.place,
                recorded,
                self.site.unpinned.contains(&tool.tool),
                self.shell,
            )?;
            self.notes.push(("tool", found.account.clone()));
            if found.is_overridden || found.mismatch.is_some() {
                let how = if found.mismatch.is_some() { "--unpin let " } else { "a variable had " };
                self.overrides.push(format!("{how}{} use {}", self.gate.name, found.account));
            }
            if found.mismatch.is_some() {
                let remark = format!("but {} is not the pinned one", tool.tool);
                self.remarks.push((WarningKind::AcceptedByUser, remark));
            }
            if is_checker {
                let hash = sha256_of(&found.path).map_err(Error::at(&found.path))?;
                if let Some(recorded) = recorded.filter(|&recorded| recorded != hash) {
                    return Err(Error::OtherChecker {
                        path: found.path,
                        recorded: recorded.to_owned(),
                        found: hash,
                    });
                }
                checker_hash = Some(hash);
            }
            let bin = || {
                let bin = self.bin.take().map_or_else(|| self.shell.room(), Ok)?;
                Ok(self.bin.insert(bin).path().to_owned())
            };
            tool.install(&found, bin, &mut self.place)?;
        }
        Ok(checker_hash)
    }

    /// The gate's files as its arguments: those of the tree, or of its `copy`.
    fn population(&mut self, copy: Option<&Path>) -> Result<Vec<OsString>, Error> {
        let Some(globs) = &self.gate.files else { return Ok(Vec::new()) };
        let tree = match copy {
            Some(root) => Tree::list(root, self.shell)?,
            None => self.site.tree(self.shell)?,
        };
        let is_like_option = |path: &Path| path.as_os_str().as_encoded_bytes().starts_with(b"-");
        let argument = |path: &Path| {
            PathBuf::from(if is_like_option(path) { "." } else { "" }).join(path).into()
        };
        Ok(tree.select(globs)?.into_iter().map(argument).collect())
    }

    /// A scratch copy of the tree, and the place of commands in it.
    fn copy(&mut self) -> Result<(Scratch, Place), Error> {
        let room = self.shell.room()?;
        let dir = self.site.tree(self.shell)?.copy(room.path(), self.shell)?;
        Ok((room, Place { dir, ..self.place.clone() }))
    }

    /// A copy with the change of `control`.
    fn planted(&mut self, control: &Control) -> Result<(Scratch, Place), Error> {
        let (room, place) = self.copy()?;
        control.plant(room.path(), &place, self.shell)?;
        let files = self.population(Some(&place.dir));
        Ok((
            room,
            Place { arguments: files.map_err(|error| Error::Control(error.into()))?, ..place },
        ))
    }

    /// Runs the control's command, and says why it failed if it did.
    fn try_control(
        &mut self,
        control: &Control,
        place: &Place,
    ) -> Result<(Said, Option<String>), Error> {
        let mut run = || {
            let command = control.run.as_ref().unwrap_or(&self.gate.run);
            // Without `says`, a failure of the control's own set-up could pass for the planted fault.
            let strictness = match self.gate.strictness() {
                Strictness::AnyStatement if control.run.is_some() && control.says.is_none() => {
                    Strictness::LastStatement { checker: None }
                }
                strictness => strictness,
            };
            let said = self.shell.run(command, strictness, place, self.gate.reads_output())?;
            let why = match control.run {
                Some(_) => alarm(self.gate, &said, self.recorded.as_ref())?,
                None => match judge(self.gate, &said, self.recorded.as_ref())? {
                    Judgement::Fails(why) => Some(why),
                    Judgement::Holds(_) => None,
                },
            };
            Ok((said, why))
        };
        run().map_err(|error: Error| Error::Control(error.into()))
    }

    /// Requires the change of `control`, and nothing else, to be found with the files in this other `order`.
    fn try_order(&mut self, control: &Control, order: Vec<OsString>) -> Result<(), Error> {
        let (_room, place) = self.copy()?;
        let known: HashSet<&OsString> = place.arguments.iter().collect();
        let arguments = order.iter().filter(|file| known.contains(file)).cloned().collect();
        if let (said, Some(why)) = self.try_control(control, &Place { arguments, ..place })? {
            self.notes.push(("the copy said", said.excerpt));
            return Err(Error::Order(why));
        }
        let (_room, place) = self.planted(control)?;
        let (_, why) = self.try_control(control, &Place { arguments: order, ..place })?;
        let blind =
            "planted a change, and it still passed with that file one place inward in \"$@\"";
        why.map(drop).ok_or_else(|| Error::Blind(blind.to_owned()))
    }

    /// Says how the control failed. `own` is the gate's own run.
    fn control(
        &mut self,
        control: &Control,
        own: &Said,
        has_failed: bool,
    ) -> Result<String, Error> {
        let (said, why) = if control.plants() {
            // What fails in any copy would fail whatever was planted. That has a copy of its own, as it may leave files.
            if control.says.is_none() && !has_failed {
                let (_room, place) = self.copy()?;
                if let (said, Some(why)) = self.try_control(control, &place)? {
                    self.notes.push(("the copy said", said.excerpt));
                    return Err(Error::BrokenCopy(why));
                }
            }
            let (_room, place) = self.planted(control)?;
            let tried = self.try_control(control, &place)?;
            if let Some(arguments) = control.rearranged(place.arguments)
                && tried.1.is_some()
                && !has_failed
            {
                self.try_order(control, arguments)?;
            }
            tried
        } else {
            self.try_control(control, &self.place.clone())?
        };
        let blind = match (why, &control.says) {
            (None, _) if control.plants() => "planted a change, and it still passed".to_owned(),
            (None, _) => "passed".to_owned(),
            // A fault of the tree's own may have stopped it short of the planted one.
            (Some(why), _) if has_failed => return Ok(why),
            (Some(_), Some(words)) if !said.text().contains(words) => {
                format!("failed without saying {words:?}")
            }
            (Some(_), Some(words)) if control.plants() && own.text().contains(words) => {
                format!("says {words:?}, as the gate does with nothing planted")
            }
            (Some(_), None) if said.has_crashed() => {
                format!("{}, and has no `says` to show why", said.ending)
            }
            (Some(why), _) => {
                let text = said.text();
                for (pattern, triggered) in self.gate.must_not_say.iter().zip(&mut self.triggered) {
                    *triggered |= pattern.regex.is_match(&text);
                }
                return Ok(why);
            }
        };
        self.notes.push(("control said", said.excerpt));
        Err(Error::Blind(blind))
    }
}
