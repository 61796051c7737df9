//! Judges the crash states of a run with an injected fault.
//!
//! The files of such a run may already lack what the fault destroyed, so they give no version
//! unless the run with no fault, the *usual* run, confirms it. Each acknowledgement is paired with
//! one of the usual run. Its output must then be the usual one or, if the data varies or a commit
//! was skipped, have changed as the usual one did.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use brownout_base::printable;

use super::versions::{VersionSearch, lock};
use super::words::{ChangeSimilarity, WordChange};
use super::{ComparableOutput, OutputVerdict, VersionReader, Versions};
use crate::Result;
use crate::acks::line_pattern;

/// The maximum number of failed commits in a row, or of earlier versions, that are considered.
const MAX_NEARBY_COMMITS: usize = 8;
/// The maximum number of acknowledgements after a fault that are confirmed one from another.
const MAX_CONFIRMED_ACKS: usize = 200;

/// What differs between runs of the workload with no fault.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RunVariation {
    /// The read command's output differs, as when the data holds times or random ids.
    pub data: bool,
    /// The words that the workload prints differ, and not only its numbers.
    pub lines: bool,
}

/// Whether the faulted run's own files hold the right version at an acknowledgement.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Confirmation {
    Right,
    Wrong,
    Unknown,
}

/// The acknowledgements of a run with a fault, each paired with one of the usual run.
pub(super) struct FaultedRun {
    own: Arc<Versions>,
    usual: Arc<Versions>,
    /// For the start and for each acknowledgement, the index of its version in the usual run.
    usual_index: Vec<usize>,
    /// The number of acknowledgements before the fault.
    trusted: usize,
    /// How many commits may have failed although the numbering of the lines does not show it.
    slack: usize,
    data_varies: bool,
    confirmations: Mutex<BTreeMap<usize, Confirmation>>,
}

impl FaultedRun {
    /// Pairs the lines of `own` with those of `usual`. A line that the usual run never prints is an
    /// error message, unless the user's `--ack` selected it (`has_filter`).
    pub(super) fn new(
        own: Versions,
        usual: &Arc<Versions>,
        variation: RunVariation,
        has_filter: bool,
    ) -> Self {
        let (mut by_text, mut by_pattern) = (HashMap::new(), HashMap::new());
        for index in 1..usual.end() {
            let text = usual.line_text(index);
            by_text.entry(text).or_insert_with(Vec::new).push(index);
            by_pattern.entry(line_pattern(text)).or_insert_with(Vec::new).push(index);
        }
        let Versions { timeline, lines: printed, .. } = own;
        let fault = timeline.first_fault();
        let is_before_fault = |op| fault.is_none_or(|fault| op < fault);
        // If the run printed as much as usual, a number in a line may be a time that recurs.
        let is_complete = printed.len() == usual.lines.len();
        let (mut lines, mut usual_index, mut last) = (Vec::new(), vec![0], 0);
        for line in printed {
            let text = line.text(&timeline);
            let next_of = |indexes: Option<&Vec<usize>>| {
                let indexes = indexes?;
                indexes.get(indexes.partition_point(|&index| index <= last)).copied()
            };
            let in_order = (last + 1).min(usual.lines.len());
            let similar = next_of(by_pattern.get(&line_pattern(text)));
            let index = if is_before_fault(line.op) || (is_complete && similar == Some(in_order)) {
                Some(in_order)
            } else {
                next_of(by_text.get(text))
                    .or(similar)
                    .or((has_filter || variation.lines).then_some(in_order))
            };
            if let Some(index) = index {
                last = index;
                usual_index.push(index);
                lines.push(line);
            }
        }
        Self {
            trusted: lines.iter().filter(|line| is_before_fault(line.op)).count(),
            own: Arc::new(Versions::of_lines(&timeline, lines)),
            usual: Arc::clone(usual),
            usual_index,
            slack: (usual.lines.len() - last).min(MAX_NEARBY_COMMITS),
            data_varies: variation.data,
            confirmations: Mutex::default(),
        }
    }

    /// The version of the usual run that the first `acked_bytes` of this run's output promise.
    pub(super) fn promised_version(&self, acked_bytes: usize) -> usize {
        self.usual_index[self.own.count_acked(acked_bytes)]
    }

    /// Judges `found`, the output of a state in which `acked_bytes` had been printed.
    pub(super) fn judge(
        &self,
        reader: &mut VersionReader<'_>,
        found: &ComparableOutput,
        acked_bytes: usize,
    ) -> Result<OutputVerdict> {
        let (own, usual) = (&self.own, &self.usual);
        let acked = own.count_acked(acked_bytes);
        let promised = self.usual_index[acked];
        if reader.is_version(found, usual, promised)?
            || reader.is_version(found, usual, promised + 1)?
        {
            return Ok(OutputVerdict::Accepted);
        }
        match self.confirm(reader, acked)? {
            Confirmation::Right => {}
            Confirmation::Wrong => return Ok(OutputVerdict::Rejected(Arc::clone(usual), promised)),
            Confirmation::Unknown => return Ok(self.undecidable(acked)),
        }
        if reader.is_version(found, own, acked)? {
            return Ok(OutputVerdict::Accepted);
        }
        if acked < own.lines.len() && reader.is_version(found, own, acked + 1)? {
            match self.confirm(reader, acked + 1)? {
                Confirmation::Right => return Ok(OutputVerdict::Accepted),
                Confirmation::Unknown => return Ok(self.undecidable(acked + 1)),
                Confirmation::Wrong => {}
            }
        }
        let rejected = OutputVerdict::Rejected(Arc::clone(own), acked);
        if acked < self.trusted || self.is_earlier_version(reader, found, acked)? {
            return Ok(rejected);
        }
        Ok(match self.compare_with_unacknowledged(reader, found, acked)? {
            Confirmation::Right => OutputVerdict::Accepted,
            Confirmation::Wrong => rejected,
            Confirmation::Unknown => self.undecidable(acked),
        })
    }

    /// Looks for `found` among all the versions that are known to be right.
    pub(super) fn search(
        &self,
        reader: &mut VersionReader<'_>,
        found: &ComparableOutput,
        acked_bytes: usize,
    ) -> Result<VersionSearch> {
        let acked = self.own.count_acked(acked_bytes);
        if let VersionSearch::Found(index) = reader.search(found, &self.own, acked)?
            && self.confirm(reader, index)? == Confirmation::Right
        {
            return Ok(VersionSearch::Found(index));
        }
        reader.search(found, &self.usual, self.usual_index[acked])
    }

    fn undecidable(&self, acked: usize) -> OutputVerdict {
        let when = match self.own.line_text(acked) {
            [] => String::new(),
            line => format!(" after the line \"{}\"", printable(&line[..line.len().min(60)])),
        };
        OutputVerdict::Undecidable(format!(
            "under a fault, the data{when} is unlike that of a run with no fault. It may be \
             damaged, or may only hold other times and ids, or lack a commit that failed"
        ))
    }

    /// Whether `found` is the starting version, or one of the few before version `index`.
    fn is_earlier_version(
        &self,
        reader: &mut VersionReader<'_>,
        found: &ComparableOutput,
        index: usize,
    ) -> Result<bool> {
        for earlier in (0..index).rev().take(MAX_NEARBY_COMMITS).chain([0]) {
            if reader.is_version(found, &self.own, earlier)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the output at acknowledgement `index` should be the usual one, byte for byte.
    fn must_be_usual(&self, index: usize) -> bool {
        !self.data_varies && self.slack == 0 && self.usual_index[index] == index
    }

    /// Decides whether the run's own files are right at acknowledgement `index`.
    fn confirm(&self, reader: &mut VersionReader<'_>, index: usize) -> Result<Confirmation> {
        if index <= self.trusted {
            return Ok(Confirmation::Right);
        }
        let own = reader.version(&self.own, index)?;
        if reader.is_version(&own, &self.usual, self.usual_index[index])? {
            return Ok(Confirmation::Right);
        } else if self.must_be_usual(index) {
            return Ok(Confirmation::Wrong);
        } else if index - self.trusted > MAX_CONFIRMED_ACKS {
            return Ok(Confirmation::Unknown);
        }
        // Each version is compared with the one before it, so an error is never built upon.
        let mut result = Confirmation::Right;
        for next in self.trusted + 1..=index {
            let known = lock(&self.confirmations).get(&next).copied();
            result = match known {
                Some(known) => known,
                None => self.confirm_step(reader, next, result)?,
            };
            lock(&self.confirmations).insert(next, result);
        }
        Ok(result)
    }

    /// Confirms version `index`, given the result for the `previous` one.
    fn confirm_step(
        &self,
        reader: &mut VersionReader<'_>,
        index: usize,
        previous: Confirmation,
    ) -> Result<Confirmation> {
        let (usual, commit) = (&self.usual, self.usual_index[index]);
        let own = reader.version_with_text(&self.own, index)?;
        if reader.is_version(&own, usual, commit)? {
            return Ok(Confirmation::Right);
        } else if previous != Confirmation::Right {
            return Ok(previous);
        } else if own.failure.is_some() {
            return Ok(Confirmation::Wrong);
        }
        let is_in_step = commit == index;
        if self.is_earlier_version(reader, &own, index)? {
            let is_unchanged = reader.is_version(&own, &self.own, index - 1)?;
            let before = commit.saturating_sub(1);
            if is_unchanged && reader.are_equal(usual, before, commit)? {
                return Ok(Confirmation::Right);
            } else if is_in_step {
                return Ok(Confirmation::Wrong);
            }
        }
        let mut best = ChangeSimilarity::Loss;
        for later in commit..=commit + self.slack {
            let mut resemblance = self.resemblance(reader, &own, index - 1, later)?;
            // If no commit was skipped, only times and ids may differ from the usual version.
            if resemblance == ChangeSimilarity::Similar && is_in_step && later == commit {
                let expected = reader.version_with_text(usual, commit)?;
                let change = WordChange::new(&expected, &own);
                if !self.data_varies || !change.is_some_and(|change| change.has_only_long_words()) {
                    resemblance = ChangeSimilarity::Unknown;
                }
            }
            best = best.min(resemblance);
        }
        Ok(match best {
            ChangeSimilarity::Exact | ChangeSimilarity::Similar => Confirmation::Right,
            ChangeSimilarity::Unknown => Confirmation::Unknown,
            ChangeSimilarity::Loss => Confirmation::Wrong,
        })
    }

    /// Decides whether `found` is version `acked` with a commit that failed or was in progress.
    fn compare_with_unacknowledged(
        &self,
        reader: &mut VersionReader<'_>,
        found: &ComparableOutput,
        acked: usize,
    ) -> Result<Confirmation> {
        let (usual, promised) = (&self.usual, self.usual_index[acked]);
        let next = self.usual_index.get(acked + 1).map_or(usual.end(), |next| next + self.slack);
        let last = next.min(usual.end()).min(promised + MAX_NEARBY_COMMITS);
        let mut result = Confirmation::Wrong;
        for commit in promised + 1..=last {
            if reader.is_version(found, usual, commit)? {
                return Ok(Confirmation::Right);
            }
            let may_differ = self.data_varies || commit > promised + 1 || promised > acked;
            match self.resemblance(reader, found, acked, commit)? {
                ChangeSimilarity::Exact if may_differ => return Ok(Confirmation::Right),
                ChangeSimilarity::Similar if self.data_varies => return Ok(Confirmation::Right),
                ChangeSimilarity::Similar if may_differ => result = Confirmation::Unknown,
                ChangeSimilarity::Unknown if self.data_varies => result = Confirmation::Unknown,
                _ => {}
            }
        }
        Ok(result)
    }

    /// Compares the change from the run's own version `from` to `found` with that of the usual
    /// `commit`, both with and without the commits between the two.
    fn resemblance(
        &self,
        reader: &mut VersionReader<'_>,
        found: &ComparableOutput,
        from: usize,
        commit: usize,
    ) -> Result<ChangeSimilarity> {
        let old = reader.version_with_text(&self.own, from)?;
        let after = reader.version_with_text(&self.usual, commit)?;
        let mut best = ChangeSimilarity::Loss;
        for before in [commit.saturating_sub(1), self.usual_index[from]] {
            let before = reader.version_with_text(&self.usual, before)?;
            best = match (WordChange::new(&old, found), WordChange::new(&before, &after)) {
                // A commit that usually changes nothing explains no change.
                (Some(_), Some(_)) if before.matches(&after) => best,
                (Some(change), Some(usual)) => best.min(change.compare(&usual)),
                _ => best.min(ChangeSimilarity::Unknown),
            };
        }
        Ok(best)
    }
}
