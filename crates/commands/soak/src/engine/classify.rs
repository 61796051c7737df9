//! Classifies a sector that holds the wrong data, and suggests the likely bug.

use brownout_report::format_size;

use super::guarded_link::PREFILLS;
use super::table::{ExpectedSector, SectorContent};
use crate::LbaRange;
use crate::pattern::{HEADER_BYTES, MAGIC, SectorHeader, SectorPattern, WriteOrigin, is_all};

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

    /// The part of the check id after `data/`.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::HeaderCorrupt => "header-corrupt",
            Self::WrongSector => "wrong-sector",
            Self::StaleGeneration => "stale-generation",
            Self::PayloadMismatch => "payload-mismatch",
        }
    }

    pub(super) fn title(self) -> &'static str {
        match self {
            Self::HeaderCorrupt => "header corrupt (foreign data)",
            Self::WrongSector => "wrong sector (offset bug)",
            Self::StaleGeneration => "stale generation (lost write)",
            Self::PayloadMismatch => "payload mismatch (partial transfer)",
        }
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
    let bytes = found_at.abs_diff(meant_for).saturating_mul(sector_bytes);
    let why = match bytes {
        _ if found_at.abs_diff(meant_for).is_multiple_of(1 << 32) => {
            "a sector number is truncated to 32 bits"
        }
        _ if bytes.is_multiple_of(1 << 32) => {
            "the offset's high word is ignored, so that it wraps at 32 bits"
        }
        _ if found_at.abs_diff(meant_for) == 1 => "an off-by-one error",
        _ if bytes.is_power_of_two() && bytes >= 1 << 20 => {
            "a bit of the offset is lost, or the device is smaller than it reports"
        }
        _ => "wrong offset arithmetic, a wrong mapping, or one request's data in another's buffer",
    };
    format!("{why}: the two sectors are {} apart", format_size(bytes))
}

impl BadSector<'_> {
    /// The bytes that the sector should hold. The table does not record which write they came from,
    /// so that part of the header is taken from the sector itself or from its neighbours.
    pub(super) fn expected_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.found.len()];
        if self.expected.content != SectorContent::Zero {
            let own = SectorHeader::parse(self.found).filter(|header| {
                (header.sector, header.generation) == (self.sector, self.expected.generation)
            });
            let unknown =
                WriteOrigin { serial: 0, queue: 0, sectors: LbaRange::new(self.sector, 1) };
            let origin =
                own.map(|header| header.origin).or(self.find_missed_write(None)).unwrap_or(unknown);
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
    fn diagnose_missed_write(
        &self,
        before: &str,
        older: Option<u64>,
    ) -> (DamageKind, String, String) {
        let change = if self.expected.content == SectorContent::Zero { "zeroing" } else { "write" };
        match self.find_missed_write(older).filter(|_| self.expected.content != SectorContent::Zero)
        {
            _ if self.is_correct_alone => (
                DamageKind::StaleGeneration,
                format!("was read as {before}, after its {change} had completed"),
                "a stale cache, or a request that is acknowledged before it is done".to_owned(),
            ),
            Some(WriteOrigin { sectors, .. }) => {
                let part = match self.sector {
                    sector if sector + 1 == sectors.end() => "the last sector",
                    sector if sector == sectors.first => "the first sector",
                    _ => "an inner sector",
                };
                let bytes = sectors.count * self.found.len() as u64;
                (
                    DamageKind::PayloadMismatch,
                    format!("holds {before}: {part} of a write of {} sectors ({bytes} bytes) was dropped, although other sectors arrived", sectors.count),
                    "a transfer that is cut short at a size limit, a piece lost when a request is split, or a later request that undid it".to_owned(),
                )
            }
            None => (
                DamageKind::StaleGeneration,
                format!("still holds {before}: its {change} was acknowledged and lost"),
                format!(
                    "a {change} that is dropped, misplaced or overtaken by an older one, or a cache that is not written back"
                ),
            ),
        }
    }

    /// Diagnoses a sector that has no valid header.
    fn diagnose_without_header(&self) -> (DamageKind, String, String) {
        let correct = self.expected_bytes();
        let same = self
            .found
            .iter()
            .zip(&correct)
            .skip(HEADER_BYTES)
            .filter(|(found, correct)| found == correct)
            .count();
        let (is_zero, is_mostly_right) = (is_all(self.found, 0), same > self.found.len() / 2);
        let partial = |symptom: &str, cause: &str| {
            (DamageKind::PayloadMismatch, symptom.to_owned(), cause.to_owned())
        };
        let corrupt = |symptom: &str, cause: &str| {
            (DamageKind::HeaderCorrupt, symptom.to_owned(), cause.to_owned())
        };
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
            _ if self.expected.content == SectorContent::Zero
                && self.found.iter().filter(|&&byte| byte == 0).count() > 32 =>
            {
                partial(
                    "was zeroed only in part",
                    "a length that is rounded down, or memory corruption",
                )
            }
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
        let is_data = self.expected.content != SectorContent::Zero;
        let (kind, symptom, cause) = match SectorHeader::parse(self.found) {
            None => self.diagnose_without_header(),
            Some(header) if header.sector != self.sector => {
                let whose =
                    if header.run_id == self.pattern.run_id { "" } else { ", from an earlier run" };
                let cause = misplacement_cause(self.sector, header.sector, self.found.len() as u64);
                (
                    DamageKind::WrongSector,
                    format!("holds the data of sector {}{whose}", header.sector),
                    cause,
                )
            }
            Some(header) if header.run_id != self.pattern.run_id => {
                self.diagnose_missed_write("an earlier run's data", None)
            }
            Some(header) if is_data && header.generation == self.expected.generation => {
                let correct = self.expected_bytes();
                let bits = self
                    .found
                    .iter()
                    .zip(&correct)
                    .map(|(found, correct)| (found ^ correct).count_ones());
                let (bytes, bits) = bits
                    .filter(|&bits| bits > 0)
                    .fold((0, 0), |(bytes, sum), bits| (bytes + 1, sum + bits));
                let symptom = if bits == 1 {
                    "one bit wrong".to_owned()
                } else {
                    format!("{bytes} bytes wrong")
                };
                let cause = "a transfer that ends inside a sector, a faulty byte lane on the bus, or corruption in memory or in transit";
                (
                    DamageKind::PayloadMismatch,
                    format!("has the correct header, but {symptom}"),
                    cause.to_owned(),
                )
            }
            Some(header) => self.diagnose_missed_write(
                &format!("generation {}", header.generation),
                Some(header.origin.serial),
            ),
        };
        SectorDiagnosis { kind, symptom, cause }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_damage_is_classified_correctly() {
        let (pattern, earlier) = (SectorPattern::new(1, 2, 512), SectorPattern::new(9, 2, 512));
        let write = |serial| WriteOrigin { serial, queue: 0, sectors: LbaRange::new(0, 8) };
        let sector_data = |pattern: &SectorPattern, sector: u64, generation| {
            let (mut bytes, sectors) = (vec![0; 512], LbaRange::new(sector, 1));
            pattern.fill(
                &mut bytes,
                sector,
                generation,
                WriteOrigin { sectors, ..write(10 * generation) },
            );
            bytes
        };
        let changed = |change: fn(&mut [u8])| {
            let mut bytes = sector_data(&pattern, 7, 3);
            change(&mut bytes);
            bytes
        };
        for (found, serial, name, words) in [
            (sector_data(&pattern, 7, 2), 20, "stale-generation", "still holds generation 2"),
            (
                sector_data(&pattern, 7, 2),
                30,
                "payload-mismatch",
                "the last sector of a write of 8",
            ),
            (sector_data(&earlier, 7, 3), 20, "stale-generation", "an earlier run's data"),
            (sector_data(&pattern, 7 + (8 << 20), 3), 30, "wrong-sector", "high word"),
            (
                sector_data(&pattern, 7 + (1 << 32), 3),
                30,
                "wrong-sector",
                "sector number is truncated",
            ),
            (changed(|bytes| bytes[300] ^= 4), 30, "payload-mismatch", "one bit"),
            (changed(|bytes| bytes[30] ^= 4), 30, "header-corrupt", "damaged header"),
            (changed(|bytes| bytes.rotate_left(16)), 30, "payload-mismatch", "shifted by 496"),
            (vec![0xa5; 512], 30, "payload-mismatch", "never copied into"),
            (vec![0; 512], 30, "header-corrupt", "become zeros"),
            (vec![7; 512], 30, "header-corrupt", "never wrote"),
        ] {
            let (expected, covering_writes) = (
                ExpectedSector { content: SectorContent::Rewritten, generation: 3 },
                &[write(serial)],
            );
            let bad_sector = BadSector {
                pattern: &pattern,
                sector: 7,
                expected,
                found: &found,
                is_correct_alone: false,
                covering_writes,
                last_change: None,
            };
            let SectorDiagnosis { kind, symptom, cause } = bad_sector.diagnose();
            assert!(
                kind.name() == name && format!("{symptom} {cause}").contains(words),
                "{kind:?} {symptom} {cause}"
            );
        }
    }
}
