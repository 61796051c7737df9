//! `brownout merge`: the shards of one job, made into the run that they stand for.
//!
//! This opens them, and passes on what each says in the same way. What depends on all results
//! together, such as a summary, the instrument works out again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use brownout_base::{Check, Seed, Status, Verdict, counted, some_of};
use serde::de::DeserializeOwned;

use crate::event::{Event, Part};
use crate::evidence::Evidence;
use crate::results::{self, Job, RESULTS};
use crate::run::{ERROR, IDLE};
use crate::{Error, Run, RunOptions, Shard};

/// All the shards of one job, each whole and sealed.
pub struct Shards {
    job: Job,
    /// In order. They hold no quiet check.
    members: Vec<(Evidence, Part)>,
}

/// What an instrument works out again from the results, so that no shard's own is passed on.
#[derive(Clone, Copy)]
pub struct Derived<'a> {
    /// Whether a check is such.
    pub check: &'a dyn Fn(&Check) -> bool,
    /// The labels of such notes.
    pub notes: &'a [&'a str],
    /// Whether a count is such, by its name. Those that are not are added up.
    pub count: &'a dyn Fn(&str) -> bool,
}

/// Runs `instrument` over the shards in `dirs`, as the command that made them.
pub fn merge<E: std::fmt::Display>(
    dirs: &[PathBuf],
    mut options: RunOptions,
    instrument: impl FnOnce(&Shards, &Run) -> Result<(), E>,
) -> Verdict {
    let shards = match Shards::open(dirs) {
        Ok(shards) => shards,
        Err(error) => return Run::execute(options, |_| Err(error)),
    };
    options.command.clone_from(&shards.job.command);
    options.seed = shards.job.seed.map(Seed);
    options.deny_warnings |= shards.all().any(|shard| shard.start().deny_warnings);
    Run::execute(options, |run| {
        shards.introduce(run).map_err(|error| error.to_string())?;
        instrument(&shards, run).map_err(|error| error.to_string())
    })
}

/// Fails unless `dir` holds a shard that came to its end.
pub fn require_whole_shard(dir: &Path) -> Result<(), Error> {
    open_member(dir).map(drop)
}

fn open_member(dir: &Path) -> Result<(Job, Shard, Evidence, Part), Error> {
    let evidence = Evidence::sift(dir, |check| !check.quiet)?;
    let unfinished = |cause: &str| Error::UnfinishedShard(dir.to_owned(), cause.to_owned());
    if evidence.seal().is_none() {
        return Err(unfinished("it was killed, or is still going"));
    }
    let part = evidence.events().iter().find_map(|event| match event {
        Event::Shard(part) => Some(part.clone()),
        _ => None,
    });
    let part = part.ok_or_else(|| Error::NotAShard(dir.to_owned()))?;
    let unjudged = |check: &&Check| check.status == Status::CouldNotRun;
    let (job, cause) = (Job::read(dir)?, evidence.checks().filter(unjudged).last());
    match (job.and_then(|job| Some((job.shard?, job))), cause) {
        (_, Some(cause)) if cause.id == ERROR => Err(unfinished(&cause.message)),
        (Some((shard, job)), _) => job.require_own(dir).map(|()| (job, shard, evidence, part)),
        (None, cause) => Err(unfinished(cause.map_or("it has no results", |cause| &cause.message))),
    }
}

impl Shards {
    /// Opens those in `dirs` for `run`, which has begun as their command.
    pub fn join(dirs: &[PathBuf], run: &Run) -> Result<Self, Error> {
        let shards = Self::open(dirs)?;
        shards.introduce(run).map(|()| shards)
    }

    fn open(dirs: &[PathBuf]) -> Result<Self, Error> {
        let (mut first, mut members) = (None, BTreeMap::<u32, (Evidence, Part)>::new());
        for dir in dirs {
            let (job, shard, evidence, part) = open_member(dir)?;
            let (known, _, expectations, known_dir) =
                first.get_or_insert_with(|| (job.clone(), shard, part.expectations.clone(), dir));
            let expects_else = (part.expectations != *expectations)
                .then(|| "it differs in its expectations".to_owned());
            if let Some(how) = known.difference(&job).or(expects_else) {
                return Err(Error::ForeignShard {
                    dir: dir.clone(),
                    of: (*known_dir).clone(),
                    how,
                });
            }
            if let Some((other, _)) = members.insert(shard.index(), (evidence, part)) {
                return Err(Error::RepeatedShard(shard, other.dir().to_owned(), dir.clone()));
            }
        }
        let (job, shard, ..) = first.ok_or(Error::MissingShards("all".to_owned()))?;
        let missing =
            Shard::all(shard.count()).filter(|shard| !members.contains_key(&shard.index()));
        match some_of(missing) {
            named if named.is_empty() => Ok(Self { job, members: members.into_values().collect() }),
            named => Err(Error::MissingShards(named)),
        }
    }

    /// The evidence of each, without its quiet checks.
    pub fn all(&self) -> impl Iterator<Item = &Evidence> {
        self.members.iter().map(|(evidence, _)| evidence)
    }

    /// The subcommand that made them.
    pub fn command(&self) -> &str {
        &self.job.command
    }

    /// Their seed, if their command uses one.
    pub fn seed(&self) -> Option<Seed> {
        self.job.seed.map(Seed)
    }

    fn kernels(&self) -> Vec<&str> {
        let kernels = self.all().filter_map(|shard| shard.start().identities.get("kernel"));
        Vec::from_iter(kernels.map(String::as_str).collect::<BTreeSet<&str>>())
    }

    /// What they gave to [`Run::begin_results`].
    pub fn terms<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_value(self.job.terms.clone().into()).map_err(Error::Terms)
    }

    /// Gives `take` each result of each, with the place of its shard.
    pub fn results<R: DeserializeOwned>(
        &self,
        mut take: impl FnMut(usize, R),
    ) -> Result<(), Error> {
        self.all().enumerate().try_for_each(|(place, shard)| {
            match results::read(shard.dir(), |result| take(place, result))? {
                (_, true) => Ok(()),
                (len, false) => Err(Error::Damaged {
                    dir: shard.dir().to_owned(),
                    cause: format!("{RESULTS} cannot be read after byte {len}"),
                }),
            }
        })
    }

    /// The sum of their counts that have `name`.
    pub fn count(&self, name: &str) -> u64 {
        self.all().filter_map(|shard| shard.counts().remove(name)).fold(0, u64::saturating_add)
    }

    fn introduce(&self, run: &Run) -> Result<(), Error> {
        let (first, part) = &self.members[0];
        if let Some(text) = &part.expectations {
            run.expect_unless_given(text, first.dir())?;
        }
        for (_, part) in &self.members {
            part.prefixes_left_out.iter().for_each(|prefix| run.leave_out(prefix));
            part.ids_left_out.iter().for_each(|id| run.leave_out_id(id));
        }
        let seals: Vec<&str> = self.all().filter_map(Evidence::seal).collect();
        let shards = counted(seals.len() as u64, "shard");
        run.note(
            "merged",
            format!("{shards}, from machines with Linux {}", self.kernels().join(", ")),
        );
        if run.has_evidence() {
            let path = run.evidence_dir()?.join("shards.txt");
            let line = |(seal, shard): (&&str, Shard)| format!("{seal}  {shard}\n");
            let text: String = seals.iter().zip(Shard::all(seals.len() as u32)).map(line).collect();
            std::fs::write(&path, text).map_err(|cause| Error::Write { path, cause })?;
        }
        Ok(())
    }

    /// Reports could-not-run if the shards ran on different kernels, for a test of the kernel's
    /// behaviour. A guest's kernel is among the job's terms, which are already known to agree.
    pub fn require_one_kernel(&self, run: &Run) {
        if self.job.terms.get("guest").is_some_and(|guest| !guest.is_null()) {
            return;
        }
        if let kernels @ [_, _, ..] = &self.kernels()[..] {
            let message = format!(
                "the shards ran on different kernels, so none has had all of the test: {}. \
                 Run every shard on the same kernel",
                kernels.join(", ")
            );
            run.check(Check::new("shard/kernels", Status::CouldNotRun, message));
        }
    }

    /// Reports what is not `derived`: the first note with each label, and the worst check with each id.
    pub fn pass_on(&self, derived: Derived<'_>, run: &Run) -> Result<(), Error> {
        let (mut kept, mut ids) = (Vec::<(usize, Event)>::new(), HashMap::new());
        let (mut labels, mut witnesses) = (HashMap::new(), HashMap::<&str, BTreeSet<usize>>::new());
        for (member, shard) in self.all().enumerate() {
            for check in shard.checks() {
                witnesses.entry(&check.id).or_default().insert(member);
            }
        }
        for (member, shard) in self.all().enumerate() {
            for event in shard.events() {
                match event {
                    Event::Count { name, value } if !(derived.count)(name) => {
                        run.count(name, *value)
                    }
                    Event::Note { label, .. }
                        if !["shard", "resumed"]
                            .iter()
                            .chain(derived.notes)
                            .any(|l| l == label)
                            && *labels.entry(label).or_insert(member) == member =>
                    {
                        kept.push((member, event.clone()))
                    }
                    Event::Figure(figure) if member == 0 && !run.has_figures() => {
                        kept.push((member, Event::Figure(figure.clone())))
                    }
                    Event::Check(check) if check.id != IDLE => {
                        let check = check.clone().unexcused();
                        // A pass speaks for the job only if no shard has withheld it.
                        let is_partial = || witnesses[check.id.as_str()].len() < self.members.len();
                        if ((derived.check)(&check) && !check.is_earlier())
                            || (check.status == Status::Pass && is_partial())
                        {
                            continue;
                        }
                        // Two failures with one id are both kept if only one is excused.
                        let key = (check.id.clone(), run.excuses(&check));
                        let at = *ids.entry(key).or_insert(kept.len());
                        match kept.get_mut(at) {
                            Some((_, Event::Check(known)))
                                if known.status.gravity() >= check.status.gravity() => {}
                            Some(slot) => *slot = (member, Event::Check(check)),
                            None => kept.push((member, Event::Check(check))),
                        }
                    }
                    _ => {}
                }
            }
        }
        kept.into_iter().try_for_each(|(member, event)| self.report(member, event, run))
    }

    /// Reports `event` of shard `member`. If it is a finding, that shard's evidence becomes part of ours.
    fn report(&self, member: usize, event: Event, run: &Run) -> Result<(), Error> {
        let (evidence, part) = &self.members[member];
        let moved = |text: &str, to: &Path| text.replace(&part.dir, &to.to_string_lossy());
        match event {
            Event::Note { label, text } => run.note(&label, moved(&text, evidence.dir())),
            Event::Figure(figure) => run.figure(figure),
            Event::Check(mut check) => {
                let (name, mut home) = (format!("shard-{}", member + 1), evidence.dir().to_owned());
                if let Some(finding) = check.finding {
                    home = run.evidence_dir()?.join(&name);
                    evidence.copy_to(&home)?;
                    (check.origin, check.replay) = (Some((name, finding)), None);
                }
                check.detail.notes.iter_mut().for_each(|(_, text)| *text = moved(text, &home));
                run.check(check);
            }
            _ => {}
        }
        Ok(())
    }
}
