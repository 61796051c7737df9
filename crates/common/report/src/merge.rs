//! `brownout merge`: combines the shards of a job into the report that one unsharded run would
//! give.
//!
//! This module opens and validates the shards, and forwards their events. Each command recomputes
//! whatever depends on all results together, such as its summary.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use brownout_base::{Check, Seed, Status, Verdict, abbreviated_list, pluralize};

use crate::event::{ShardTrailer, StoredEvent};
use crate::evidence::Evidence;
use crate::results::{self, JobHeader, JobResults, RESULTS_FILE};
use crate::run::{ERROR_CHECK_ID, IDLE_CHECK_ID, RESUMED_LABEL, SHARD_LABEL};
use crate::{Error, Run, RunOptions, Shard};

/// The evidence of all the shards of one job, each verified to be complete and sealed.
pub struct ShardSet {
    job: JobHeader,
    /// Each shard's evidence, without its quiet checks, in shard order.
    shards: Vec<(Evidence, ShardTrailer)>,
}

/// Selects the checks, notes and counts that a command recomputes when it merges shards. The
/// shards' own versions of these are dropped.
#[derive(Clone, Copy)]
pub struct RecomputedOnMerge<'a> {
    /// Returns true for a check that the command recomputes.
    pub check: &'a dyn Fn(&Check) -> bool,
    /// The labels of the notes that the command recomputes.
    pub notes: &'a [&'a str],
    /// Returns true for the name of a count that the command recomputes. Other counts are summed.
    pub count: &'a dyn Fn(&str) -> bool,
}

/// Opens the shards in `dirs` and calls `combine` on them, in a run that takes its command name and
/// seed from the shards.
pub fn merge<E: std::fmt::Display>(
    dirs: &[PathBuf],
    mut options: RunOptions,
    combine: impl FnOnce(&ShardSet, &Run) -> Result<(), E>,
) -> Verdict {
    let shards = match ShardSet::open(dirs) {
        Ok(shards) => shards,
        Err(error) => return Run::execute(options, |_| Err(error)),
    };
    options.command.clone_from(&shards.job.command);
    options.seed = shards.seed();
    options.deny_warnings |= shards.evidence().any(|shard| shard.header().deny_warnings);
    Run::execute(options, |run| {
        shards.apply_to_run(run).map_err(|error| error.to_string())?;
        combine(&shards, run).map_err(|error| error.to_string())
    })
}

/// Fails unless `dir` holds the evidence of a shard that ran to completion.
pub fn require_complete_shard(dir: &Path) -> Result<(), Error> {
    open_shard(dir).map(drop)
}

fn open_shard(dir: &Path) -> Result<(JobHeader, Shard, Evidence, ShardTrailer), Error> {
    let evidence = Evidence::open_filtered(dir, |check| !check.quiet)?;
    let unfinished = |cause: &str| Error::UnfinishedShard(dir.to_owned(), cause.to_owned());
    if evidence.manifest_hash().is_none() {
        return Err(unfinished("it was killed, or is still running"));
    }
    let trailer = evidence.events().iter().find_map(|event| match event {
        StoredEvent::Shard(trailer) => Some(trailer.clone()),
        _ => None,
    });
    let trailer = trailer.ok_or_else(|| Error::NotAShard(dir.to_owned()))?;
    let could_not_run = |check: &&Check| check.status == Status::CouldNotRun;
    let (job, cause) = (JobHeader::read(dir)?, evidence.checks().filter(could_not_run).last());
    match (job.and_then(|job| Some((job.shard?, job))), cause) {
        (_, Some(cause)) if cause.id == ERROR_CHECK_ID => Err(unfinished(&cause.message)),
        (Some((shard, job)), _) => {
            job.require_same_release(dir).map(|()| (job, shard, evidence, trailer))
        }
        (None, cause) => Err(unfinished(cause.map_or("it has no results", |cause| &cause.message))),
    }
}

impl ShardSet {
    /// Opens the shards in `dirs` for `run`, an already started run of the same command.
    pub fn open_for_run(dirs: &[PathBuf], run: &Run) -> Result<Self, Error> {
        let shards = Self::open(dirs)?;
        shards.apply_to_run(run).map(|()| shards)
    }

    fn open(dirs: &[PathBuf]) -> Result<Self, Error> {
        let mut first = None;
        let mut members = BTreeMap::<u32, (Evidence, ShardTrailer)>::new();
        for dir in dirs {
            let (job, shard, evidence, trailer) = open_shard(dir)?;
            let (known, _, expectations, known_dir) = first
                .get_or_insert_with(|| (job.clone(), shard, trailer.expectations.clone(), dir));
            let expectations_differ = (trailer.expectations != *expectations)
                .then(|| "its --expect file differs".to_owned());
            if let Some(difference) = known.difference(&job).or(expectations_differ) {
                let first = (*known_dir).clone();
                return Err(Error::ShardMismatch { dir: dir.clone(), first, difference });
            }
            if let Some((other, _)) = members.insert(shard.index(), (evidence, trailer)) {
                return Err(Error::DuplicateShard(shard, other.dir().to_owned(), dir.clone()));
            }
        }
        let (job, shard, ..) = first.ok_or(Error::MissingShards("all".to_owned()))?;
        let missing =
            Shard::all(shard.count()).filter(|shard| !members.contains_key(&shard.index()));
        match abbreviated_list(missing) {
            named if named.is_empty() => Ok(Self { job, shards: members.into_values().collect() }),
            named => Err(Error::MissingShards(named)),
        }
    }

    /// The evidence of each shard, without its quiet checks.
    pub fn evidence(&self) -> impl Iterator<Item = &Evidence> {
        self.shards.iter().map(|(evidence, _)| evidence)
    }

    /// The subcommand that the shards ran.
    pub fn command(&self) -> &str {
        &self.job.command
    }

    /// The seed that the shards used, if their command uses one.
    pub fn seed(&self) -> Option<Seed> {
        self.job.seed.map(Seed)
    }

    fn kernels(&self) -> Vec<&str> {
        let kernels = self.evidence().filter_map(|shard| shard.header().identities.get("kernel"));
        Vec::from_iter(kernels.map(String::as_str).collect::<BTreeSet<&str>>())
    }

    /// Reads the job's configuration, and the saved results of every shard.
    pub fn load<R: JobResults>(&self, run: &Run) -> Result<(R::Config, R), Error> {
        let config =
            serde_json::from_value(self.job.config.clone().into()).map_err(Error::JobConfig)?;
        let mut results = R::default();
        for (index, shard) in self.evidence().enumerate() {
            let (len, is_complete) = results::read(shard.dir(), |line| results.add(index, line))?;
            if !is_complete {
                let cause = format!("{RESULTS_FILE} cannot be read after byte {len}");
                return Err(Error::DamagedEvidence { dir: shard.dir().to_owned(), cause });
            }
        }
        if R::TESTS_KERNEL {
            self.require_one_kernel(run);
        }
        Ok((config, results))
    }

    /// The number of shards in the job.
    pub fn shard_count(&self) -> usize {
        self.shards.len()
    }

    /// Reports that some shard left work undone, unless the merge is already could-not-run.
    pub fn report_cut_short(run: &Run, message: impl std::fmt::Display) {
        if !run.has_could_not_run() {
            run.simple_check("run/cut-short", Status::CouldNotRun, message);
        }
    }

    /// The sum over all shards of the count called `name`.
    pub fn count(&self, name: &str) -> u64 {
        self.evidence().filter_map(|shard| shard.counts().remove(name)).fold(0, u64::saturating_add)
    }

    /// Gives `run` the shards' expectations, and records which shards were merged.
    fn apply_to_run(&self, run: &Run) -> Result<(), Error> {
        let (first, trailer) = &self.shards[0];
        if let Some(text) = &trailer.expectations {
            run.set_default_expectations(text, first.dir())?;
        }
        for (_, trailer) in &self.shards {
            for prefix in &trailer.prefixes_left_out {
                run.mark_prefix_not_run(prefix);
            }
            for id in &trailer.ids_left_out {
                run.mark_id_not_run(id);
            }
        }
        let seals: Vec<&str> = self.evidence().filter_map(Evidence::manifest_hash).collect();
        let shards = pluralize(seals.len() as u64, "shard");
        let kernels = self.kernels().join(", ");
        run.note("merged", format!("{shards}, from machines with Linux {kernels}"));
        if run.has_evidence() {
            let path = run.evidence_dir()?.join("shards.txt");
            let line = |(seal, shard): (&&str, Shard)| format!("{seal}  {shard}\n");
            let text: String = seals.iter().zip(Shard::all(seals.len() as u32)).map(line).collect();
            std::fs::write(&path, text).map_err(Error::writing(&path))?;
        }
        Ok(())
    }

    /// Reports could-not-run if the shards ran on different kernels. A guest's kernel is part of
    /// the job configuration, which has already been compared.
    fn require_one_kernel(&self, run: &Run) {
        if self.job.config.get("guest").is_some_and(|guest| !guest.is_null()) {
            return;
        }
        if let kernels @ [_, _, ..] = &self.kernels()[..] {
            let message = format!(
                "the shards ran on different kernels, so no kernel was fully tested: {}. \
                 Run every shard on the same kernel",
                kernels.join(", ")
            );
            run.simple_check("shard/kernels", Status::CouldNotRun, message);
        }
    }

    /// Forwards the shards' events to `run`, except those that the command recomputes. Keeps the
    /// first note with each label, and the most severe check with each id.
    pub fn forward_events(
        &self,
        recomputed: RecomputedOnMerge<'_>,
        run: &Run,
    ) -> Result<(), Error> {
        let mut reported_by = HashMap::<&str, BTreeSet<usize>>::new();
        for (shard_index, shard) in self.evidence().enumerate() {
            for check in shard.checks() {
                reported_by.entry(&check.id).or_default().insert(shard_index);
            }
        }
        let mut forwarded: Vec<(usize, StoredEvent)> = Vec::new();
        let mut check_positions = HashMap::new();
        let mut first_shard_of_label = HashMap::new();
        for (shard_index, shard) in self.evidence().enumerate() {
            for event in shard.events() {
                let is_forwarded = match event {
                    StoredEvent::Count { name, .. } => !(recomputed.count)(name),
                    StoredEvent::Note { label, .. } => {
                        !matches!(label.as_str(), SHARD_LABEL | RESUMED_LABEL)
                            && !recomputed.notes.contains(&label.as_str())
                            && *first_shard_of_label.entry(label).or_insert(shard_index)
                                == shard_index
                    }
                    StoredEvent::Figure(_) => shard_index == 0 && !run.has_figures(),
                    _ => false,
                };
                if is_forwarded {
                    forwarded.push((shard_index, event.clone()));
                }
                let StoredEvent::Check(check) = event else { continue };
                let check = check.clone().unexcused();
                // A check passes for the whole job only if every shard reported it.
                let is_partial = reported_by[check.id.as_str()].len() < self.shards.len();
                if check.id == IDLE_CHECK_ID
                    || ((recomputed.check)(&check) && !check.is_carried_over())
                    || (check.status == Status::Pass && is_partial)
                {
                    continue;
                }
                // Two failures with one id are both kept if only one is excused.
                let key = (check.id.clone(), run.excuses(&check));
                let position = *check_positions.entry(key).or_insert(forwarded.len());
                match forwarded.get_mut(position) {
                    Some((_, StoredEvent::Check(known)))
                        if known.status.severity() >= check.status.severity() => {}
                    Some(slot) => *slot = (shard_index, StoredEvent::Check(check)),
                    None => forwarded.push((shard_index, StoredEvent::Check(check))),
                }
            }
        }
        for (shard_index, event) in forwarded {
            self.forward_event(shard_index, event, run)?;
        }
        Ok(())
    }

    /// Reports an `event` from the shard with index `shard`. For a finding, also copies that shard's
    /// evidence into the merged evidence.
    fn forward_event(&self, shard: usize, event: StoredEvent, run: &Run) -> Result<(), Error> {
        let (evidence, trailer) = &self.shards[shard];
        let relocate = |text: &str, to: &Path| text.replace(&trailer.dir, &to.to_string_lossy());
        match event {
            StoredEvent::Note { label, text } => run.note(&label, relocate(&text, evidence.dir())),
            StoredEvent::Count { name, value } => run.count(&name, value),
            StoredEvent::Figure(figure) => run.figure(figure),
            StoredEvent::Check(mut check) => {
                let mut shard_dir = evidence.dir().to_owned();
                if let Some(finding) = check.finding {
                    let name = format!("shard-{}", shard + 1);
                    shard_dir = run.evidence_dir()?.join(&name);
                    evidence.copy_to(&shard_dir)?;
                    (check.origin, check.replay) = (Some((name, finding)), None);
                }
                for (_, text) in &mut check.detail.notes {
                    *text = relocate(text, &shard_dir);
                }
                run.check(check);
            }
            _ => {}
        }
        Ok(())
    }
}
