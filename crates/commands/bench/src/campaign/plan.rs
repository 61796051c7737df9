//! Reads and validates the family and the selected cases, before any benchmark command runs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_base::{Check, Status, pluralize};
use brownout_process::{CommandSpec, Reaper};
use brownout_report::Run;
use brownout_sys::IsolationConfig;
use sha2::{Digest, Sha256};

use super::workspace::BenchWorkspace;
use crate::custody::{self, GitRepo};
use crate::family::{self, BenchFamily, RegressionRule};
use crate::records::{self, CampaignHeader, FamilyOrigin, HostInfo};
use crate::redact::SecretRedactor;
use crate::{BenchOptions, BenchSubject, CaseSelection, Error};

/// What a campaign will run: the family, with the command-line overrides applied.
pub(super) struct CampaignPlan {
    pub(super) form: FamilyOrigin,
    /// The family as TOML text.
    pub(super) text: String,
    pub(super) family: BenchFamily,
    /// The family's directory. Commands run here, and relative paths start here.
    pub(super) family_dir: PathBuf,
    /// The name of the family file, unless brownout generated the family.
    file_name: Option<String>,
    pub(super) redactor: SecretRedactor,
    /// The ids of the selected cases.
    cases: Vec<String>,
    pub(super) pairs: u32,
    pub(super) max_pairs: u32,
    pub(super) warmup: u32,
    pub(super) counts_work: bool,
    /// One reason for each command-line option that makes the run exploratory.
    exploratory_reasons: Vec<String>,
}

fn select_cases(
    family: &BenchFamily,
    selection: &CaseSelection,
    form: FamilyOrigin,
) -> Result<Vec<String>, Error> {
    let cases = family.cases();
    let all = || cases.iter().map(|case| case.id.clone()).collect::<Vec<String>>();
    let matches_id =
        |case: &family::BenchCase<'_>, id: &String| case.id == *id || case.scenario.id.0 == *id;
    match selection {
        CaseSelection::Unspecified if form == FamilyOrigin::File => {
            Err(Error::NoSelection(all().join(", ")))
        }
        CaseSelection::Cases(ids) => {
            match ids.iter().find(|id| !cases.iter().any(|case| matches_id(case, id))) {
                Some(unknown) => Err(Error::NoSuchCase(unknown.clone(), all().join(", "))),
                None => Ok(cases
                    .iter()
                    .filter(|case| ids.iter().any(|id| matches_id(case, id)))
                    .map(|case| case.id.clone())
                    .collect()),
            }
        }
        _ => Ok(all()),
    }
}

impl CampaignPlan {
    pub(super) fn new(options: &BenchOptions) -> Result<Self, Error> {
        let (form, text, path) = match &options.subject {
            BenchSubject::Quick(quick) => {
                (FamilyOrigin::Quick, family::quick_family(quick), Path::new("the command line"))
            }
            BenchSubject::File(path) => {
                (FamilyOrigin::File, brownout_report::read_text(path)?, path.as_path())
            }
            BenchSubject::BuiltIn(storage, places, size) => (
                FamilyOrigin::BuiltIn,
                family::builtin_family(*storage, places, size.unwrap_or(storage.default_size())),
                storage.name().as_ref(),
            ),
        };
        let file = (form == FamilyOrigin::File).then_some(path);
        let family_dir = file
            .and_then(Path::parent)
            .filter(|parent| *parent != Path::new(""))
            .unwrap_or(".".as_ref());
        let family_dir = family_dir.canonicalize().map_err(Error::at(family_dir))?;
        let family = BenchFamily::parse(&text, path, Some(&family_dir))?;
        let sampling = family.sampling();
        let pairs = options.pairs.unwrap_or(sampling.pairs);
        if pairs < family.min_pairs() || sampling.rule == RegressionRule::ThreePair && pairs != 3 {
            return Err(Error::TooFewPairs(pairs, family.min_pairs()));
        }
        if options.cgroup.is_some()
            && family.memory().is_none_or(|memory| !memory.cgroup || memory.limit.is_some())
        {
            let cause =
                "--cgroup needs a [memory] table with cgroup = true and no limit".to_owned();
            return Err(Error::Malformed { path: path.to_owned(), cause });
        }
        let overrides = [
            (matches!(options.selection, CaseSelection::Cases(_)), "--case"),
            (options.pairs.is_some(), "--pairs"),
            (options.warmup.is_some(), "--warmup"),
            (matches!(options.subject, BenchSubject::BuiltIn(_, _, Some(_))), "--size"),
        ];
        Ok(Self {
            form,
            file_name: file
                .and_then(Path::file_name)
                .map(|name| name.to_string_lossy().into_owned()),
            redactor: SecretRedactor::new(&family.secrets, family.env(), family.commands()),
            cases: select_cases(&family, &options.selection, form)?,
            pairs,
            max_pairs: options.pairs.or(sampling.most_pairs).unwrap_or(pairs),
            warmup: options.warmup.unwrap_or(sampling.warmup),
            counts_work: options.work || family.counts_work(),
            exploratory_reasons: overrides
                .iter()
                .filter(|(is_given, _)| *is_given)
                .map(|(_, option)| format!("{option} was given"))
                .collect(),
            text,
            family_dir,
            family,
        })
    }

    /// The cases that the user selected.
    pub(super) fn cases(&self) -> impl Iterator<Item = family::BenchCase<'_>> {
        self.family.cases().into_iter().filter(|case| self.cases.contains(&case.id))
    }

    pub(super) fn shell_command(&self, command: &str, timeout: Duration) -> CommandSpec {
        let argv = ["/bin/sh", "-c", command].map(Into::into).into();
        CommandSpec {
            argv,
            cwd: self.family_dir.clone().into(),
            env: Vec::new(),
            timeout,
            keep_daemons: false,
        }
    }

    /// Implements `--self-check`: checks the syntax of every command in the family with `sh -n`.
    pub(super) fn self_check(&self, run: &Run) -> Result<(), Error> {
        let mut reaper = Reaper::spawn(&IsolationConfig::default())?;
        for command in self.family.commands() {
            let mut spec = self.shell_command(command, Duration::from_secs(30));
            spec.argv.insert(1, "-n".into());
            let result = reaper.run(&spec)?;
            if !result.exit.is_success() {
                let cause = format!(
                    "the command {:?} has a shell syntax error: {}",
                    self.redactor.redact_command(command),
                    result.output
                );
                return Err(Error::Malformed {
                    path: self.file_name.clone().unwrap_or_default().into(),
                    cause,
                });
            }
        }
        let counts = [
            (self.cases.len(), "case"),
            (self.family.gates().len(), "gate"),
            (self.pairs as usize, "pair"),
        ];
        let [cases, gates, pairs] = counts.map(|(count, noun)| pluralize(count as u64, noun));
        let message = format!(
            "the family {} is valid: {cases} of {pairs} each, and {gates}. Nothing was run",
            self.family.id.get_ref().0
        );
        run.check(
            Check::new("family/valid", Status::Pass, message).note("cases", self.cases.join("\n")),
        );
        Ok(())
    }

    /// Runs the family's `identities` commands, and returns the output of each by name.
    pub(super) fn identities(
        &self,
        reaper: &mut Reaper,
    ) -> Result<BTreeMap<String, String>, Error> {
        let mut identities = BTreeMap::new();
        for (name, command) in &self.family.identities {
            let result =
                reaper.run(&self.shell_command(&command.0, self.family.limits.prepare()))?;
            let output = self.redactor.redact_output(&result.output);
            if !result.exit.is_success() || output.is_empty() {
                return Err(Error::Identity {
                    name: name.0.clone(),
                    result: format!("{} and printed {output:?}", result.exit),
                });
            }
            identities.insert(name.0.clone(), output);
        }
        Ok(identities)
    }

    /// Builds the campaign's header. Digests and git state are collected only if there is an
    /// `evidence` directory to store them in.
    pub(super) fn header(
        &self,
        workspace: &mut BenchWorkspace,
        evidence: Option<&Path>,
    ) -> Result<CampaignHeader, Error> {
        let mut header = CampaignHeader {
            schema: records::SCHEMA.to_owned(),
            form: self.form,
            family_sha256: hex::encode(Sha256::digest(&self.text)),
            home: self.family_dir.clone(),
            contract_commit: None,
            source: None,
            files: BTreeMap::new(),
            programs: BTreeMap::new(),
            identities: self.identities(&mut workspace.step_reaper)?,
            host: HostInfo::read(),
            is_same_twice: false,
            exploratory: self.exploratory_reasons.clone(),
            cases: self.cases.clone(),
            pairs_count: self.pairs,
        };
        header.exploratory.extend(
            (self.form == FamilyOrigin::Quick).then(|| "it uses the quick form".to_owned()),
        );
        header
            .exploratory
            .extend(brownout_sys::is_guest().then(|| "it runs in a guest".to_owned()));
        let Some(evidence) = evidence else { return Ok(header) };
        header.host.facts.extend(workspace.filesystem_facts());
        let own_binary = Path::new("/proc/self/exe");
        header.host.facts.insert(
            "brownout sha256".to_owned(),
            brownout_report::sha256_of(own_binary).map_err(Error::at(own_binary))?,
        );
        let declared = || self.family.declared_files().map(|file| file.get_ref().as_str());
        header.files =
            custody::file_digests(declared().chain(self.file_name.as_deref()), &self.family_dir)?;
        let values = self.family.env().map(|(_, value)| value.as_str());
        header.programs = custody::program_digests(
            self.family
                .commands()
                .chain(values.filter(|value| value.contains('/') && !value.contains(' '))),
            &self.family_dir,
        );
        header.is_same_twice =
            custody::arms_are_identical(&self.family, &header.files, &header.programs);
        let mut git = GitRepo(&mut workspace.step_reaper, &self.family_dir);
        (header.source, header.home) = (git.revision()?, git.path_from(evidence)?);
        if let Some(name) = &self.file_name {
            header.contract_commit = git.commit_of(name)?;
            header.exploratory.extend(
                header
                    .contract_commit
                    .is_none()
                    .then(|| format!("{name} is not committed in its current form")),
            );
            let names_its_subject =
                declared().next().is_some() || !self.family.identities.is_empty();
            header.exploratory.extend(
                (!names_its_subject)
                    .then(|| "the family lists no sources, binaries or identities".to_owned()),
            );
            for source in &self.family.sources {
                let is_changed = git.is_uncommitted(source.get_ref())?;
                header.exploratory.extend(is_changed.then(|| {
                    format!("{source} has changes that are not committed to this repository")
                }));
            }
        }
        Ok(header)
    }
}
