//! The family and the selection, read and checked before anything runs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_base::{Check, Status, counted};
use brownout_process::{Job, Keeper};
use brownout_report::Run;
use brownout_sys::Isolation;
use sha2::{Digest, Sha256};

use super::site::Site;
use crate::custody::{self, Git};
use crate::family::{self, Family, Rule};
use crate::records::{self, Form, Header, Host};
use crate::redact::Redactor;
use crate::{BenchOptions, Error, Selection, Subject};

pub(super) struct Plan {
    pub(super) form: Form,
    pub(super) text: String,
    pub(super) family: Family,
    /// Where its commands run, and its paths start.
    pub(super) home: PathBuf,
    /// Its file's name in there.
    name: Option<String>,
    pub(super) redactor: Redactor,
    cases: Vec<String>,
    pub(super) pairs: u32,
    pub(super) most_pairs: u32,
    pub(super) warmup: u32,
    pub(super) counts_work: bool,
    /// The options that make the run exploratory.
    departures: Vec<String>,
}

fn select(family: &Family, selection: &Selection, form: Form) -> Result<Vec<String>, Error> {
    let cases = family.cases();
    let all = || cases.iter().map(|case| case.id.clone()).collect::<Vec<String>>();
    let names = |case: &family::Case<'_>, id: &String| case.id == *id || case.scenario.id.0 == *id;
    match selection {
        Selection::Unsaid if form == Form::File => Err(Error::NoSelection(all().join(", "))),
        Selection::Cases(ids) => {
            match ids.iter().find(|id| !cases.iter().any(|case| names(case, id))) {
                Some(unknown) => Err(Error::NoSuchCase(unknown.clone(), all().join(", "))),
                None => Ok(cases
                    .iter()
                    .filter(|case| ids.iter().any(|id| names(case, id)))
                    .map(|case| case.id.clone())
                    .collect()),
            }
        }
        _ => Ok(all()),
    }
}

impl Plan {
    pub(super) fn new(options: &BenchOptions) -> Result<Self, Error> {
        let (form, text, path) = match &options.subject {
            Subject::Quick(quick) => {
                (Form::Quick, family::quick(quick), Path::new("the command line"))
            }
            Subject::File(path) => (Form::File, brownout_report::read_text(path)?, path.as_path()),
            Subject::Storage(storage, places, size) => (
                Form::BuiltIn,
                family::storage(*storage, places, size.unwrap_or(storage.size())),
                storage.name().as_ref(),
            ),
        };
        let file = (form == Form::File).then_some(path);
        let home = file
            .and_then(Path::parent)
            .filter(|parent| *parent != Path::new(""))
            .unwrap_or(".".as_ref());
        let home = home.canonicalize().map_err(Error::at(home))?;
        let family = Family::parse(&text, path, Some(&home))?;
        let sampling = family.sampling();
        let pairs = options.pairs.unwrap_or(sampling.pairs);
        if pairs < family.fewest_pairs() || sampling.rule == Rule::ThreePair && pairs != 3 {
            return Err(Error::TooFewPairs(pairs, family.fewest_pairs()));
        }
        if options.cgroup.is_some()
            && family.memory().is_none_or(|memory| !memory.cgroup || memory.limit.is_some())
        {
            let cause =
                "--cgroup needs a [memory] table with cgroup = true and no limit".to_owned();
            return Err(Error::Malformed { path: path.to_owned(), cause });
        }
        let departures = [
            (matches!(options.selection, Selection::Cases(_)), "--case"),
            (options.pairs.is_some(), "--pairs"),
            (options.warmup.is_some(), "--warmup"),
            (matches!(options.subject, Subject::Storage(_, _, Some(_))), "--size"),
        ];
        Ok(Self {
            form,
            name: file.and_then(Path::file_name).map(|name| name.to_string_lossy().into_owned()),
            redactor: Redactor::new(&family.secrets, family.env(), family.commands()),
            cases: select(&family, &options.selection, form)?,
            pairs,
            most_pairs: options.pairs.or(sampling.most_pairs).unwrap_or(pairs),
            warmup: options.warmup.unwrap_or(sampling.warmup),
            counts_work: options.work || family.counts_work(),
            departures: departures
                .iter()
                .filter(|(is_given, _)| *is_given)
                .map(|(_, option)| format!("{option} was given"))
                .collect(),
            text,
            home,
            family,
        })
    }

    /// Those that are selected.
    pub(super) fn cases(&self) -> impl Iterator<Item = family::Case<'_>> {
        self.family.cases().into_iter().filter(|case| self.cases.contains(&case.id))
    }

    pub(super) fn job(&self, command: &str, limit: Duration) -> Job {
        let argv = ["/bin/sh", "-c", command].map(Into::into).into();
        Job {
            argv,
            cwd: self.home.clone().into(),
            env: Vec::new(),
            limit,
            spare_descendants: false,
        }
    }

    /// Of all the family's commands it has the shell read each, and run none.
    pub(super) fn self_check(&self, run: &Run) -> Result<(), Error> {
        let mut keeper = Keeper::start(&Isolation::default())?;
        for command in self.family.commands() {
            let mut job = self.job(command, Duration::from_secs(30));
            job.argv.insert(1, "-n".into());
            let outcome = keeper.run(&job)?;
            if !outcome.ending.is_success() {
                let cause = format!(
                    "the shell cannot read {:?}: {}",
                    self.redactor.command(command),
                    outcome.output
                );
                return Err(Error::Malformed {
                    path: self.name.clone().unwrap_or_default().into(),
                    cause,
                });
            }
        }
        let sizes = [
            (self.cases.len(), "case"),
            (self.family.gates().len(), "gate"),
            (self.pairs as usize, "pair"),
        ];
        let [cases, gates, pairs] = sizes.map(|(count, noun)| counted(count as u64, noun));
        let message = format!(
            "{} is valid, and nothing was run: {cases} of {pairs} each, and {gates}",
            self.family.id.get_ref().0
        );
        run.check(
            Check::new("family/valid", Status::Pass, message).note("cases", self.cases.join("\n")),
        );
        Ok(())
    }

    pub(super) fn identities(
        &self,
        keeper: &mut Keeper,
    ) -> Result<BTreeMap<String, String>, Error> {
        let mut identities = BTreeMap::new();
        for (name, command) in &self.family.identities {
            let outcome = keeper.run(&self.job(&command.0, self.family.limits.prepare()))?;
            let output = self.redactor.output(&outcome.output);
            if !outcome.ending.is_success() || output.is_empty() {
                return Err(Error::Identity {
                    name: name.0.clone(),
                    said: format!("{} and printed {output:?}", outcome.ending),
                });
            }
            identities.insert(name.0.clone(), output);
        }
        Ok(identities)
    }

    /// With no `evidence` to keep it in, it has no custody.
    pub(super) fn header(&self, site: &mut Site, evidence: Option<&Path>) -> Result<Header, Error> {
        let mut header = Header {
            schema: records::SCHEMA.to_owned(),
            form: self.form,
            family_sha256: hex::encode(Sha256::digest(&self.text)),
            home: self.home.clone(),
            contract_commit: None,
            source: None,
            files: BTreeMap::new(),
            programs: BTreeMap::new(),
            identities: self.identities(&mut site.steps)?,
            host: Host::read(),
            is_same_twice: false,
            exploratory: self.departures.clone(),
            cases: self.cases.clone(),
            pairs_count: self.pairs,
        };
        header
            .exploratory
            .extend((self.form == Form::Quick).then(|| "it is the quick form".to_owned()));
        header.exploratory.extend(brownout_sys::is_guest().then(|| "it is in a guest".to_owned()));
        let Some(evidence) = evidence else { return Ok(header) };
        header.host.facts.extend(site.facts());
        let own = Path::new("/proc/self/exe");
        header.host.facts.insert(
            "brownout sha256".to_owned(),
            brownout_report::sha256_of(own).map_err(Error::at(own))?,
        );
        let declared = || self.family.files().map(|file| file.get_ref().as_str());
        header.files = custody::file_digests(declared().chain(self.name.as_deref()), &self.home)?;
        let values = self.family.env().map(|(_, value)| value.as_str());
        header.programs = custody::program_digests(
            self.family
                .commands()
                .chain(values.filter(|value| value.contains('/') && !value.contains(' '))),
            &self.home,
        );
        header.is_same_twice =
            custody::is_same_twice(&self.family, &header.files, &header.programs);
        let mut git = Git(&mut site.steps, &self.home);
        (header.source, header.home) = (git.source()?, git.way_from(evidence)?);
        if let Some(name) = &self.name {
            header.contract_commit = git.commit_of(name)?;
            header.exploratory.extend(
                header
                    .contract_commit
                    .is_none()
                    .then(|| format!("{name} is not committed as it is")),
            );
            let is_bound = declared().next().is_some() || !self.family.identities.is_empty();
            header.exploratory.extend(
                (!is_bound)
                    .then(|| "no sources, binaries or identities say what is measured".to_owned()),
            );
            for source in &self.family.sources {
                let is_changed = git.is_changed(source.get_ref())?;
                header.exploratory.extend(is_changed.then(|| {
                    format!("{source} has changes that are not committed to this repository")
                }));
            }
        }
        Ok(header)
    }
}
