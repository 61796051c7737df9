//! Names the family of bug that a wrong sector points to.

use super::port::PREFILLS;
use super::table::{Content, Expected};
use crate::Sectors;
use crate::pattern::{HEADER_BYTES, Header, MAGIC, Origin, Pattern, is_all};
use crate::sectors::size;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    HeaderCorrupt,
    WrongSector,
    StaleGeneration,
    PayloadMismatch,
}

impl Class {
    pub(super) const ALL: [Self; 4] =
        [Self::HeaderCorrupt, Self::WrongSector, Self::StaleGeneration, Self::PayloadMismatch];

    /// The end of its id.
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

/// A wrong sector, and what is known around it.
pub(super) struct Case<'a> {
    pub(super) pattern: &'a Pattern,
    pub(super) sector: u64,
    pub(super) expected: Expected,
    pub(super) found: &'a [u8],
    /// Whether it reads right when it is read again by itself.
    pub(super) is_right_alone: bool,
    /// Writes that covered it, as the sectors around it name them.
    pub(super) witnesses: &'a [Origin],
    /// The serial of the last change to it, if that is remembered.
    pub(super) last_change: Option<u64>,
}

pub(super) struct Diagnosis {
    pub(super) class: Class,
    /// The rest of a sentence about the sector.
    pub(super) what: String,
    pub(super) cause: String,
}

/// Why the data of one sector might be at another.
pub(super) fn misplacement(found_at: u64, meant_for: u64, sector_bytes: u64) -> String {
    let bytes = found_at.abs_diff(meant_for).saturating_mul(sector_bytes);
    let why = match bytes {
        _ if found_at.abs_diff(meant_for).is_multiple_of(1 << 32) => {
            "a sector number is cut to 32 bits"
        }
        _ if bytes.is_multiple_of(1 << 32) => {
            "the offset's high word is ignored, so that it wraps at 32 bits"
        }
        _ if found_at.abs_diff(meant_for) == 1 => "an off-by-one",
        _ if bytes.is_power_of_two() && bytes >= 1 << 20 => {
            "a bit of the offset is lost, or the device is smaller than it says"
        }
        _ => "offset arithmetic, a wrong mapping, or one request's data in the buffer of another",
    };
    format!("{why}: the two are {} apart", size(bytes))
}

impl Case<'_> {
    /// What it should hold. Only the sector itself could say which write that came from.
    pub(super) fn ideal(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.found.len()];
        if self.expected.content != Content::Zero {
            let own = Header::read(self.found).filter(|header| {
                (header.sector, header.generation) == (self.sector, self.expected.generation)
            });
            let unknown = Origin { serial: 0, lane: 0, sectors: Sectors::new(self.sector, 1) };
            let origin = own.map(|header| header.origin).or(self.witness(None)).unwrap_or(unknown);
            self.pattern.write(&mut bytes, self.sector, self.expected.generation, origin);
        }
        bytes
    }

    /// A write that should have replaced what is here, and did reach other sectors.
    fn witness(&self, older: Option<u64>) -> Option<Origin> {
        let is_due = |write: &&Origin| match (self.last_change, older) {
            (Some(last), _) => write.serial == last,
            (None, Some(serial)) => write.serial > serial,
            (None, None) => self.expected.generation == 1,
        };
        self.witnesses.iter().filter(is_due).max_by_key(|write| write.serial).copied()
    }

    /// For a sector that holds what it held `before` its last change.
    fn missed(&self, before: &str, older: Option<u64>) -> (Class, String, String) {
        let change = if self.expected.content == Content::Zero { "zeroing" } else { "write" };
        match self.witness(older).filter(|_| self.expected.content != Content::Zero) {
            _ if self.is_right_alone => (
                Class::StaleGeneration,
                format!("was read as {before}, after its {change} had completed"),
                "a stale cache, or a request that is answered before it is done".to_owned(),
            ),
            Some(Origin { sectors, .. }) => {
                let part = match self.sector {
                    sector if sector + 1 == sectors.end() => "the last sector",
                    sector if sector == sectors.first => "the first sector",
                    _ => "an inner sector",
                };
                let bytes = sectors.count * self.found.len() as u64;
                (
                    Class::PayloadMismatch,
                    format!("holds {before}: {part} of a write of {} ({bytes} bytes) was dropped, and others arrived", sectors.count),
                    "a transfer that is cut short at a size limit, a piece lost when a request is split, or a later request that undid it".to_owned(),
                )
            }
            None => (
                Class::StaleGeneration,
                format!("still holds {before}: its {change} was acknowledged and lost"),
                format!(
                    "a {change} that is dropped, misplaced or overtaken by an older one, or a cache that is not written back"
                ),
            ),
        }
    }

    /// For a sector with no header.
    fn headless(&self) -> (Class, String, String) {
        let ideal = self.ideal();
        let same = self
            .found
            .iter()
            .zip(&ideal)
            .skip(HEADER_BYTES)
            .filter(|(found, ideal)| found == ideal)
            .count();
        let (is_zero, is_mostly_right) = (is_all(self.found, 0), same > self.found.len() / 2);
        let partial =
            |what: &str, cause: &str| (Class::PayloadMismatch, what.to_owned(), cause.to_owned());
        let corrupt =
            |what: &str, cause: &str| (Class::HeaderCorrupt, what.to_owned(), cause.to_owned());
        match memchr::memmem::find(self.found, &MAGIC) {
            _ if is_all(self.found, PREFILLS[0]) => partial(
                "was never put in the buffer",
                "a read that is cut short and reported whole, or memory that the device cannot reach",
            ),
            Some(shift @ 1..) => partial(
                &format!("is shifted by {shift} bytes"),
                "a buffer's alignment, or a wrong offset into a segment",
            ),
            _ if is_zero && self.is_right_alone => partial(
                "was read as zeros, and is right when read by itself",
                "a read that is cut short and padded, or a race with allocation",
            ),
            _ if is_zero && self.expected.content == Content::Written => self.missed("zeros", None),
            _ if is_zero => corrupt(
                "has become zeros",
                "a discard or zeroing that overreaches, or a mapping that is lost",
            ),
            _ if self.expected.content == Content::Zero
                && self.found.iter().filter(|&&byte| byte == 0).count() > 32 =>
            {
                partial(
                    "was zeroed only in part",
                    "a length that is rounded down, or damage in memory",
                )
            }
            _ if is_mostly_right => corrupt(
                "has a damaged header",
                "damage in memory or on the way, or a stray small write",
            ),
            _ if self.expected.generation == 1 => corrupt(
                "holds what this run never wrote",
                "data from elsewhere; or it has been written once, and that write never arrived",
            ),
            _ => corrupt(
                "holds what this run never wrote",
                "data from outside the range or the run, or memory that was never set",
            ),
        }
    }

    pub(super) fn diagnose(&self) -> Diagnosis {
        let is_data = self.expected.content != Content::Zero;
        let (class, what, cause) = match Header::read(self.found) {
            None => self.headless(),
            Some(header) if header.sector != self.sector => {
                let whose =
                    if header.run == self.pattern.run { "" } else { ", from an earlier run" };
                let cause = misplacement(self.sector, header.sector, self.found.len() as u64);
                (
                    Class::WrongSector,
                    format!("holds the data of sector {}{whose}", header.sector),
                    cause,
                )
            }
            Some(header) if header.run != self.pattern.run => {
                self.missed("an earlier run's data", None)
            }
            Some(header) if is_data && header.generation == self.expected.generation => {
                let ideal = self.ideal();
                let bits = self
                    .found
                    .iter()
                    .zip(&ideal)
                    .map(|(found, ideal)| (found ^ ideal).count_ones());
                let (bytes, bits) = bits
                    .filter(|&bits| bits > 0)
                    .fold((0, 0), |(bytes, sum), bits| (bytes + 1, sum + bits));
                let what = if bits == 1 {
                    "one bit wrong".to_owned()
                } else {
                    format!("{bytes} bytes wrong")
                };
                let cause = "a transfer that ends inside a sector, a byte lane, or damage in memory or on the way";
                (
                    Class::PayloadMismatch,
                    format!("has the right header and {what}"),
                    cause.to_owned(),
                )
            }
            Some(header) => self
                .missed(&format!("generation {}", header.generation), Some(header.origin.serial)),
        };
        Diagnosis { class, what, cause }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_damage_has_its_name() {
        let (pattern, earlier) = (Pattern::new(1, 2, 512), Pattern::new(9, 2, 512));
        let write = |serial| Origin { serial, lane: 0, sectors: Sectors::new(0, 8) };
        let made = |pattern: &Pattern, sector: u64, generation| {
            let (mut bytes, sectors) = (vec![0; 512], Sectors::new(sector, 1));
            pattern.write(
                &mut bytes,
                sector,
                generation,
                Origin { sectors, ..write(10 * generation) },
            );
            bytes
        };
        let changed = |change: fn(&mut [u8])| {
            let mut bytes = made(&pattern, 7, 3);
            change(&mut bytes);
            bytes
        };
        for (found, witness, name, words) in [
            (made(&pattern, 7, 2), 20, "stale-generation", "still holds generation 2"),
            (made(&pattern, 7, 2), 30, "payload-mismatch", "the last sector of a write of 8"),
            (made(&earlier, 7, 3), 20, "stale-generation", "an earlier run's data"),
            (made(&pattern, 7 + (8 << 20), 3), 30, "wrong-sector", "high word"),
            (made(&pattern, 7 + (1 << 32), 3), 30, "wrong-sector", "sector number is cut"),
            (changed(|bytes| bytes[300] ^= 4), 30, "payload-mismatch", "one bit"),
            (changed(|bytes| bytes[30] ^= 4), 30, "header-corrupt", "damaged header"),
            (changed(|bytes| bytes.rotate_left(16)), 30, "payload-mismatch", "shifted by 496"),
            (vec![0xa5; 512], 30, "payload-mismatch", "never put in the buffer"),
            (vec![0; 512], 30, "header-corrupt", "become zeros"),
            (vec![7; 512], 30, "header-corrupt", "never wrote"),
        ] {
            let (expected, witnesses) =
                (Expected { content: Content::Rewritten, generation: 3 }, &[write(witness)]);
            let case = Case {
                pattern: &pattern,
                sector: 7,
                expected,
                found: &found,
                is_right_alone: false,
                witnesses,
                last_change: None,
            };
            let Diagnosis { class, what, cause } = case.diagnose();
            assert!(
                class.name() == name && format!("{what} {cause}").contains(words),
                "{class:?} {what} {cause}"
            );
        }
    }
}
