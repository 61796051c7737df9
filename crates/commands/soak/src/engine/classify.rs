//! Classifies a sector that holds the wrong data, and suggests the likely bug.

use brownout_base::{Check, format_size};

use super::context::failure;
use super::guarded_link::PREFILLS;
use super::table::{ExpectedSector, SectorContent};
use crate::pattern::{HEADER_BYTES, MAGIC, SectorHeader, SectorPattern, WriteOrigin, is_all};

/// The start of the id of each finding about wrong data, which no quirk can excuse.
pub(super) const DATA_PREFIX: &str = "data/";

/// The four ways in which a sector's data can be wrong. Each has its own check id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum DamageKind {
    HeaderCorrupt,
    WrongSector,
    StaleGeneration,
    PayloadMismatch,
}

impl DamageKind {
    pub(super) const ALL: [Self; 4] =
        [Self::HeaderCorrupt, Self::WrongSector, Self::StaleGeneration, Self::PayloadMismatch];

    /// The part of the check id after `data/`, and the title of the finding.
    pub(super) fn name_and_title(self) -> (&'static str, &'static str) {
        match self {
            Self::HeaderCorrupt => ("header-corrupt", "header corrupt (foreign data)"),
            Self::WrongSector => ("wrong-sector", "wrong sector (offset bug)"),
            Self::StaleGeneration => ("stale-generation", "stale generation (lost write)"),
            Self::PayloadMismatch => ("payload-mismatch", "payload mismatch (partial transfer)"),
        }
    }

    /// The finding for this kind of damage.
    pub(super) fn failure(self, symptom: &str) -> Check {
        let (name, title) = self.name_and_title();
        failure(&format!("{DATA_PREFIX}{name}"), format!("{title}: {symptom}"))
    }

    fn diagnosis(self, symptom: &str, cause: &str) -> SectorDiagnosis {
        SectorDiagnosis { kind: self, symptom: symptom.to_owned(), cause: cause.to_owned() }
    }
}

/// A sector that read back wrong, with the facts that are needed to diagnose it.
pub(super) struct BadSector<'a> {
    pub(super) pattern: &'a SectorPattern,
    pub(super) sector: u64,
    pub(super) expected: ExpectedSector,
    pub(super) found: &'a [u8],
    /// Whether the sector was correct when it was read again by itself.
    pub(super) is_correct_alone: bool,
    /// Writes that covered this sector, according to the headers of the neighbouring sectors.
    pub(super) covering_writes: &'a [WriteOrigin],
    /// The serial number of the last request that modified the sector, if it is still in the log.
    pub(super) last_change: Option<u64>,
}

/// What is wrong with a sector, and the likely cause, in words for the report.
pub(super) struct SectorDiagnosis {
    pub(super) kind: DamageKind,
    /// Completes a sentence that starts with "sector N".
    pub(super) symptom: String,
    pub(super) cause: String,
}

/// Suggests why data that was written to sector `meant_for` was found at sector `found_at`.
pub(super) fn misplacement_cause(found_at: u64, meant_for: u64, sector_bytes: u64) -> String {
    let distance = found_at.abs_diff(meant_for);
    let bytes = distance.saturating_mul(sector_bytes);
    let why = match bytes {
        _ if distance.is_multiple_of(1 << 32) => "a sector number is truncated to 32 bits",
        _ if bytes.is_multiple_of(1 << 32) => {
            "the offset's high word is ignored, so that it wraps at 32 bits"
        }
        _ if distance == 1 => "an off-by-one error",
        _ if bytes.is_power_of_two() && bytes >= 1 << 20 => {
            "a bit of the offset is lost, or the device is smaller than it reports"
        }
        _ => "wrong offset arithmetic, a wrong mapping, or one request's data in another's buffer",
    };
    format!("{why}: the two sectors are {} apart", format_size(bytes))
}

impl<'a> BadSector<'a> {
    /// A bad sector of which nothing more is known.
    pub(super) fn new(
        pattern: &'a SectorPattern,
        sector: u64,
        expected: ExpectedSector,
        found: &'a [u8],
    ) -> Self {
        let (is_correct_alone, covering_writes, last_change) = (false, &[][..], None);
        Self { pattern, sector, expected, found, is_correct_alone, covering_writes, last_change }
    }

    /// The bytes that the sector should hold. The table does not record which write they came from,
    /// so that part of the header is taken from the sector itself or from its neighbours.
    pub(super) fn expected_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.found.len()];
        if self.expected.content != SectorContent::Zero {
            let own = SectorHeader::parse(self.found).filter(|header| {
                (header.sector, header.generation) == (self.sector, self.expected.generation)
            });
            let origin = own.map(|header| header.origin).or(self.find_missed_write(None));
            let origin = origin.unwrap_or(WriteOrigin::unknown(self.sector));
            self.pattern.fill(&mut bytes, self.sector, self.expected.generation, origin);
        }
        bytes
    }

    /// Finds a write that should have replaced this sector's contents, and that did reach its
    /// neighbours. `older` is the serial number of the write that the sector still holds.
    fn find_missed_write(&self, older: Option<u64>) -> Option<WriteOrigin> {
        let is_missed = |write: &&WriteOrigin| match (self.last_change, older) {
            (Some(last), _) => write.serial == last,
            (None, Some(serial)) => write.serial > serial,
            (None, None) => self.expected.generation == 1,
        };
        self.covering_writes.iter().filter(is_missed).max_by_key(|write| write.serial).copied()
    }

    /// Diagnoses a sector that missed its last write or zeroing. `before` describes what it holds.
    fn diagnose_missed_write(&self, before: &str, older: Option<u64>) -> SectorDiagnosis {
        let is_zeroing = self.expected.content == SectorContent::Zero;
        let change = if is_zeroing { "zeroing" } else { "write" };
        if self.is_correct_alone {
            let symptom = format!("was read as {before}, after its {change} had completed");
            let cause = "a stale cache, or a request that is acknowledged before it is done";
            return DamageKind::StaleGeneration.diagnosis(&symptom, cause);
        }
        let missed = self.find_missed_write(older).filter(|_| !is_zeroing);
        let Some(WriteOrigin { sectors, .. }) = missed else {
            let symptom = format!("still holds {before}: its {change} was acknowledged and lost");
            let cause = format!(
                "a {change} that is dropped, misplaced or overtaken by an older one, or a cache that is not written back"
            );
            return DamageKind::StaleGeneration.diagnosis(&symptom, &cause);
        };
        let part = match self.sector {
            sector if sector + 1 == sectors.end() => "the last sector",
            sector if sector == sectors.first => "the first sector",
            _ => "an inner sector",
        };
        let (count, bytes) = (sectors.count, sectors.count * self.found.len() as u64);
        let symptom = format!(
            "holds {before}: {part} of a write of {count} sectors ({bytes} bytes) was dropped, although other sectors arrived"
        );
        let cause = "a transfer that is cut short at a size limit, a piece lost when a request is split, or a later request that undid it";
        DamageKind::PayloadMismatch.diagnosis(&symptom, cause)
    }

    /// Diagnoses a sector that has no valid header.
    fn diagnose_without_header(&self) -> SectorDiagnosis {
        let correct = self.expected_bytes();
        let same =
            (HEADER_BYTES..correct.len()).filter(|&at| self.found[at] == correct[at]).count();
        let zeros = self.found.iter().filter(|&&byte| byte == 0).count();
        let (is_zero, is_mostly_right) = (zeros == self.found.len(), same > self.found.len() / 2);
        let partial = |symptom: &str, cause| DamageKind::PayloadMismatch.diagnosis(symptom, cause);
        let corrupt = |symptom: &str, cause| DamageKind::HeaderCorrupt.diagnosis(symptom, cause);
        match memchr::memmem::find(self.found, &MAGIC) {
            _ if is_all(self.found, PREFILLS[0]) => partial(
                "was never copied into the read buffer",
                "a short read that is reported as complete, or memory that the device cannot reach",
            ),
            Some(shift @ 1..) => partial(
                &format!("is shifted by {shift} bytes"),
                "mishandled buffer alignment, or a wrong offset into a segment",
            ),
            _ if is_zero && self.is_correct_alone => partial(
                "was read as zeros, but is correct when read by itself",
                "a short read that is padded with zeros, or a race with allocation",
            ),
            _ if is_zero && self.expected.content == SectorContent::Written => {
                self.diagnose_missed_write("zeros", None)
            }
            _ if is_zero => corrupt(
                "has become zeros",
                "a discard or zeroing that covers too much, or a lost mapping",
            ),
            _ if self.expected.content == SectorContent::Zero && zeros > 32 => partial(
                "was zeroed only in part",
                "a length that is rounded down, or memory corruption",
            ),
            _ if is_mostly_right => corrupt(
                "has a damaged header",
                "corruption in memory or in transit, or a stray small write",
            ),
            _ if self.expected.generation == 1 => corrupt(
                "holds data that this run never wrote",
                "data from elsewhere, or the loss of the only write to this sector",
            ),
            _ => corrupt(
                "holds data that this run never wrote",
                "data from outside the range or from before the run, or uninitialised memory",
            ),
        }
    }

    pub(super) fn diagnose(&self) -> SectorDiagnosis {
        let Some(header) = SectorHeader::parse(self.found) else {
            return self.diagnose_without_header();
        };
        let is_this_run = header.run_id == self.pattern.run_id;
        if header.sector != self.sector {
            let whose = if is_this_run { "" } else { ", from an earlier run" };
            let symptom = format!("holds the data of sector {}{whose}", header.sector);
            let cause = misplacement_cause(self.sector, header.sector, self.found.len() as u64);
            return DamageKind::WrongSector.diagnosis(&symptom, &cause);
        }
        if !is_this_run {
            return self.diagnose_missed_write("an earlier run's data", None);
        }
        let is_zeroed = self.expected.content == SectorContent::Zero;
        if is_zeroed || header.generation != self.expected.generation {
            let before = format!("generation {}", header.generation);
            return self.diagnose_missed_write(&before, Some(header.origin.serial));
        }
        let flipped = self.found.iter().zip(self.expected_bytes()).map(|(found, it)| found ^ it);
        let symptom = match flipped.filter(|&bits| bits != 0).collect::<Vec<u8>>()[..] {
            [bits] if bits.is_power_of_two() => "one bit wrong".to_owned(),
            ref wrong => format!("{} bytes wrong", wrong.len()),
        };
        let cause = "a transfer that ends inside a sector, a faulty byte lane on the bus, or corruption in memory or in transit";
        DamageKind::PayloadMismatch
            .diagnosis(&format!("has the correct header, but {symptom}"), cause)
    }
}

#[cfg(test)]
mod tests {
    use super::DamageKind::{HeaderCorrupt, PayloadMismatch, StaleGeneration, WrongSector};
    use super::*;
    use crate::LbaRange;

    #[test]
    fn each_kind_of_damage_is_classified_correctly() {
        let (pattern, earlier) = (SectorPattern::new(1, 2, 512), SectorPattern::new(9, 2, 512));
        let data = |pattern: &SectorPattern, sector: u64, generation: u64| {
            let mut bytes = vec![0; 512];
            let origin = WriteOrigin { serial: 10 * generation, ..WriteOrigin::unknown(sector) };
            pattern.fill(&mut bytes, sector, generation, origin);
            bytes
        };
        let changed = |change: fn(&mut [u8])| {
            let mut bytes = data(&pattern, 7, 3);
            change(&mut bytes);
            bytes
        };
        for (found, serial, kind, words) in [
            (data(&pattern, 7, 2), 20, StaleGeneration, "still holds generation 2"),
            (data(&pattern, 7, 2), 30, PayloadMismatch, "the last sector of a write of 8"),
            (data(&earlier, 7, 3), 20, StaleGeneration, "an earlier run's data"),
            (data(&pattern, 7 + (8 << 20), 3), 30, WrongSector, "high word"),
            (data(&pattern, 7 + (1 << 32), 3), 30, WrongSector, "number is truncated"),
            (changed(|bytes| bytes[300] ^= 4), 30, PayloadMismatch, "one bit"),
            (changed(|bytes| bytes[30] ^= 4), 30, HeaderCorrupt, "damaged header"),
            (changed(|bytes| bytes.rotate_left(16)), 30, PayloadMismatch, "shifted by 496"),
            (vec![0xa5; 512], 30, PayloadMismatch, "never copied into"),
            (vec![0; 512], 30, HeaderCorrupt, "become zeros"),
            (vec![7; 512], 30, HeaderCorrupt, "never wrote"),
        ] {
            let expected = ExpectedSector { content: SectorContent::Rewritten, generation: 3 };
            let covering_writes = &[WriteOrigin { serial, queue: 0, sectors: LbaRange::new(0, 8) }];
            let sector =
                BadSector { covering_writes, ..BadSector::new(&pattern, 7, expected, &found) };
            let diagnosis = sector.diagnose();
            let text = format!("{} {}", diagnosis.symptom, diagnosis.cause);
            assert!(diagnosis.kind == kind && text.contains(words), "{kind:?} {text}");
        }
    }
}
