//! Reads and validates the family and the selected cases, before any benchmark command runs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_base::{Check, Status, pluralize};
use brownout_process::{CommandSpec, Reaper};
use brownout_report::{Run, SecretRedactor, sha256_of};
use brownout_sys::{AtPath, IsolationConfig};
use sha2::{Digest, Sha256};

use super::workspace::BenchWorkspace;
use crate::custody::{self, GitRepo};
use crate::family::{self, BenchCase, BenchFamily, RegressionRule};
use crate::records::{
    self, CampaignHeader, FamilyOrigin, HostInfo, SampleFailureKind, SampleRow, SampleStep,
};
use crate::{BenchOptions, BenchSubject, CaseSelection, Error};

/// What a campaign will run: the family, with the command-line overrides applied.
pub(super) struct CampaignPlan<'a> {
    pub(super) options: &'a BenchOptions,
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
}

fn select_cases(
    family: &BenchFamily,
    selection: &CaseSelection,
    form: FamilyOrigin,
) -> Result<Vec<String>, Error> {
    let mut cases = family.cases();
    let ids = |cases: &[BenchCase<'_>]| Vec::from_iter(cases.iter().map(|case| case.id.clone()));
    if *selection == CaseSelection::Unspecified && form == FamilyOrigin::File {
        return Err(Error::NoSelection(ids(&cases).join(", ")));
    }
    if let CaseSelection::Cases(wanted) = selection {
        if let Some(unknown) = wanted.iter().find(|id| !cases.iter().any(|case| case.has_id(id))) {
            return Err(Error::NoSuchCase(unknown.clone(), ids(&cases).join(", ")));
        }
        cases.retain(|case| wanted.iter().any(|id| case.has_id(id)));
    }
    Ok(ids(&cases))
}

impl<'a> CampaignPlan<'a> {
    pub(super) fn new(options: &'a BenchOptions) -> Result<Self, Error> {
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
        let family_dir = file.map_or(".".as_ref(), brownout_sys::parent_dir);
        let family_dir = family_dir.canonicalize().at(family_dir)?;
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
        let file_name = file.and_then(Path::file_name).map(|name| name.display().to_string());
        Ok(Self {
            options,
            form,
            file_name,
            redactor: SecretRedactor::new(&family.secrets, family.env(), family.commands()),
            cases: select_cases(&family, &options.selection, form)?,
            pairs,
            max_pairs: options.pairs.or(sampling.most_pairs).unwrap_or(pairs),
            warmup: options.warmup.unwrap_or(sampling.warmup),
            counts_work: options.work || family.counts_work(),

            text,
            family_dir,
            family,
        })
    }

    /// The cases that the user selected.
    pub(super) fn cases(&self) -> impl Iterator<Item = BenchCase<'_>> {
        self.family.cases().into_iter().filter(|case| self.cases.contains(&case.id))
    }

    pub(super) fn shell_command(&self, command: &str, timeout: Duration) -> CommandSpec {
        CommandSpec::shell(command, &self.family_dir, timeout)
    }

    /// Implements `--self-check`: checks the syntax of every command in the family with `sh -n`.
    pub(super) fn self_check(&self, run: &Run) -> Result<(), Error> {
        let mut reaper = Reaper::spawn(&IsolationConfig::default())?;
        for command in self.family.commands() {
            let mut spec = self.shell_command(command, Duration::from_secs(30));
            spec.argv.insert(1, "-n".into());
            let result = reaper.run(&spec)?;
            if !result.exit.is_success() {
                let command = self.redactor.redact_command(command);
                let cause =
                    format!("the command {command:?} has a shell syntax error: {}", result.output);
                let path = self.file_name.clone().unwrap_or_default().into();
                return Err(Error::Malformed { path, cause });
            }
        }
        let message = format!(
            "the family {} is valid: {} of {} each, and {}. Nothing was run",
            self.family.id.get_ref().0,
            pluralize(self.cases.len(), "case"),
            pluralize(self.pairs, "pair"),
            pluralize(self.family.gates().len(), "gate")
        );
        let check = Check::new("family/valid", Status::Pass, message);
        run.check(check.note("cases", self.cases.join("\n")));
        Ok(())
    }

    /// Runs the family's `identities` commands, and returns the output of each by name.
    fn identities(&self, reaper: &mut Reaper) -> Result<BTreeMap<String, String>, Error> {
        let mut identities = BTreeMap::new();
        for (name, command) in &self.family.identities {
            let result =
                reaper.run(&self.shell_command(&command.0, self.family.limits.prepare.0))?;
            let output = self.redactor.redact_output(&result.output);
            if !result.exit.is_success() || output.is_empty() {
                let result = format!("{} and printed {output:?}", result.exit);
                return Err(Error::Identity { name: name.0.clone(), result });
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
        let overrides = self.options.overrides().into_iter();
        let mut exploratory = Vec::from_iter(overrides.map(|option| format!("{option} was given")));
        if self.form == FamilyOrigin::Quick {
            exploratory.push("it uses the quick form".to_owned());
        }
        if brownout_sys::is_guest() {
            exploratory.push("it runs in a guest".to_owned());
        }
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
            exploratory,
            cases: self.cases.clone(),
            pairs_count: self.pairs,
        };
        let Some(evidence) = evidence else { return Ok(header) };
        header.host.facts.extend(workspace.filesystem_facts());
        let own_binary = Path::new("/proc/self/exe");
        let own_digest = sha256_of(own_binary).at(own_binary)?;
        header.host.facts.insert("brownout sha256".to_owned(), own_digest);
        let declared = || self.family.declared_files().map(|file| file.get_ref().as_str());
        header.files =
            custody::file_digests(declared().chain(self.file_name.as_deref()), &self.family_dir)?;
        let values = self.family.env().map(|(_, value)| value.as_str());
        let paths = values.filter(|value| value.contains('/') && !value.contains(' '));
        header.programs =
            custody::program_digests(self.family.commands().chain(paths), &self.family_dir);
        header.is_same_twice =
            custody::arms_are_identical(&self.family, &header.files, &header.programs);
        let mut git = GitRepo(&mut workspace.step_reaper, &self.family_dir);
        header.source = git.revision()?;
        header.home = git.path_from(evidence)?;
        let Some(name) = &self.file_name else { return Ok(header) };
        header.contract_commit = git.commit_of(name)?;
        let reasons = &mut header.exploratory;
        if header.contract_commit.is_none() {
            reasons.push(format!("{name} is not committed in its current form"));
        }
        if declared().next().is_none() && self.family.identities.is_empty() {
            reasons.push("the family lists no sources, binaries or identities".to_owned());
        }
        for source in &self.family.sources {
            if git.has_changes(&["--untracked-files=normal", "--", source.get_ref()])? {
                reasons.push(format!(
                    "{source} has changes that are not committed to this repository"
                ));
            }
        }
        Ok(header)
    }

    /// The last row of a campaign, which records whether anything measured changed during the run.
    pub(super) fn custody_row(
        &self,
        header: &CampaignHeader,
        reaper: &mut Reaper,
    ) -> Result<SampleRow, Error> {
        let mut changes = custody::changed_inputs(header, &self.family_dir)?;
        for (name, identity) in self.identities(reaper)? {
            if header.identities.get(&name) != Some(&identity) {
                changes.push(format!("the identity {name} has changed"));
            }
        }
        let reason = format!("during the run, {}", changes.join("; "));
        let fault = (!changes.is_empty()).then(|| SampleFailureKind::Failure.fault(reason));
        Ok(SampleRow { fault, ..SampleRow::new("", SampleStep::Custody) })
    }
}
