//! What flush and FUA have promised, kept away from the target.
//!
//! A line says that some sectors hold a certain write, or a later one. It is written after the
//! promise was made, so whatever part of a ledger survives a crash is true.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rangemap::RangeMap;
use serde::{Deserialize, Serialize};

use crate::supervisor::files::{replace, require_ours};
use crate::{Error, Sectors};

const FAMILY: &str = "brownout.ledger/";
const FORMAT: &str = "brownout.ledger/1";
const PROMISED: &str = "promised";
const SYNC_EVERY: Duration = Duration::from_millis(100);
/// A file is written anew when it has this many lines more than twice what it needs.
const SPARE_LINES: usize = 100_000;
const MOST_MIB: u64 = 8192;

/// The run that a ledger belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Heading {
    pub(crate) run: u64,
    pub(crate) seed: u64,
    pub(crate) sector_bytes: u32,
    pub(crate) range: Sectors,
}

/// That `sectors` hold the write numbered `serial`, or a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Promise {
    pub(crate) serial: u64,
    pub(crate) sectors: Sectors,
}

/// The last promise for each sector that has one, in the order of the sectors.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Promised {
    pub(crate) heading: Heading,
    pub(crate) promises: Vec<Promise>,
}

pub(crate) struct Ledger {
    heading: Heading,
    serials: RangeMap<u64, u64>,
}

fn line(Promise { serial, sectors }: Promise) -> String {
    format!("{PROMISED} {serial} {} {}\n", sectors.first, sectors.count)
}

fn numbers<const N: usize>(text: &str) -> Option<[u64; N]> {
    let numbers: Result<Vec<u64>, _> = text.split_whitespace().map(str::parse).collect();
    numbers.ok()?.try_into().ok()
}

impl Ledger {
    fn enter(&mut self, Promise { serial, sectors }: Promise) {
        // A write with FUA can be promised before an earlier one is flushed.
        let later =
            self.serials.overlapping(sectors.numbers()).filter(|&(_, &other)| other > serial);
        let later: Vec<_> = later.map(|(numbers, &other)| (numbers.clone(), other)).collect();
        self.serials.insert(sectors.numbers(), serial);
        self.serials.extend(later);
    }

    fn promises(&self) -> impl Iterator<Item = Promise> {
        self.serials.iter().map(|(numbers, &serial)| Promise {
            serial,
            sectors: Sectors::new(numbers.start, numbers.end - numbers.start),
        })
    }

    pub(crate) fn promised(&self) -> Promised {
        Promised { heading: self.heading, promises: self.promises().collect() }
    }

    fn text(&self) -> String {
        let Heading { run, seed, sector_bytes, range } = self.heading;
        let heading =
            format!("{FORMAT} {run} {seed} {sector_bytes} {} {}\n", range.first, range.count);
        [heading].into_iter().chain(self.promises().map(line)).collect()
    }

    /// Reads a ledger, or the stdout of a run that wrote its ledger there.
    pub(crate) fn load(path: &Path) -> Result<Self, Error> {
        let bytes = brownout_report::with_line_feeds(brownout_report::read_bytes(path, MOST_MIB)?);
        let mut ledger: Option<Self> = None;
        // A crash can leave half of a line, or zeros in place of the last ones.
        let whole = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        let text = String::from_utf8_lossy(whole);
        for (index, line) in
            text.split_inclusive('\n').enumerate().filter(|(_, line)| line.ends_with('\n'))
        {
            let wrong = |cause: &str| Error::Syntax {
                path: path.to_owned(),
                line: index + 1,
                cause: cause.to_owned(),
            };
            let damaged = || wrong("the ledger is damaged. Restore it from a copy");
            let (word, rest) = line.trim().split_once([' ', '\t']).unwrap_or_default();
            match word.to_ascii_lowercase().as_str() {
                FORMAT => {
                    let [run, seed, sector_bytes, first, count] =
                        numbers(rest).ok_or_else(damaged)?;
                    let sector_bytes = u32::try_from(sector_bytes).map_err(|_| damaged())?;
                    first.checked_add(count).filter(|_| count > 0).ok_or_else(damaged)?;
                    let heading =
                        Heading { run, seed, sector_bytes, range: Sectors::new(first, count) };
                    ledger = Some(Self { heading, serials: RangeMap::new() });
                }
                PROMISED => {
                    let (ledger, [serial, first, count]) =
                        ledger.as_mut().zip(numbers(rest)).ok_or_else(damaged)?;
                    let range = ledger.heading.range;
                    if !range.contains(first) || !(1..=range.end() - first).contains(&count) {
                        return Err(damaged());
                    }
                    ledger.enter(Promise { serial, sectors: Sectors::new(first, count) });
                }
                word if word.starts_with(FAMILY) => {
                    return Err(wrong("its format is newer. Use a newer brownout"));
                }
                _ => {}
            }
        }
        ledger.ok_or_else(|| Error::OtherFile { path: path.to_owned(), kind: "ledger" })
    }
}

/// A ledger that a run is adding to.
pub(crate) struct LedgerWriter {
    pub(crate) ledger: Ledger,
    path: PathBuf,
    /// None for stdout.
    file: Option<File>,
    lines: usize,
    unsynced_since: Option<Instant>,
}

impl LedgerWriter {
    /// Refuses a file that is something else.
    pub(crate) fn check_path(path: &Path) -> Result<(), Error> {
        if path == Path::new("-") { Ok(()) } else { require_ours(path, FAMILY, "ledger") }
    }

    pub(crate) fn create(path: &Path, heading: Heading) -> Result<Self, Error> {
        let ledger = Ledger { heading, serials: RangeMap::new() };
        let mut writer =
            Self { ledger, path: path.to_owned(), file: None, lines: 0, unsynced_since: None };
        if path == Path::new("-") {
            writer.append(&writer.ledger.text())?;
        } else {
            writer.rewrite()?;
        }
        Ok(writer)
    }

    fn failed(&self, cause: io::Error) -> Error {
        Error::Write { path: self.path.clone(), cause }
    }

    fn rewrite(&mut self) -> Result<(), Error> {
        self.file = Some(replace(&self.path, &self.ledger.text())?);
        (self.lines, self.unsynced_since) = (self.ledger.serials.len(), None);
        Ok(())
    }

    fn append(&mut self, text: &str) -> Result<(), Error> {
        self.unsynced_since.get_or_insert_with(Instant::now);
        let written = match &mut self.file {
            Some(file) => file.write_all(text.as_bytes()),
            None => io::stdout().write_all(text.as_bytes()),
        };
        written.map_err(|cause| self.failed(cause))
    }

    pub(crate) fn record(&mut self, promises: &[Promise]) -> Result<(), Error> {
        self.append(&promises.iter().copied().map(line).collect::<String>())?;
        promises.iter().for_each(|&promise| self.ledger.enter(promise));
        self.lines += promises.len();
        if self.file.is_some() && self.lines > 2 * self.ledger.serials.len() + SPARE_LINES {
            self.rewrite()?;
        }
        Ok(())
    }

    /// Makes the lines so far durable, if they have waited long enough or `is_urgent`.
    pub(crate) fn sync(&mut self, is_urgent: bool) -> Result<(), Error> {
        match (
            self.unsynced_since.take_if(|since| is_urgent || since.elapsed() >= SYNC_EVERY),
            &self.file,
        ) {
            (Some(_), Some(file)) => file.sync_data().map_err(|cause| self.failed(cause)),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(text: &str) -> Result<Vec<(u64, u64, u64)>, Error> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let ledger = Ledger::load(file.path())?;
        Ok(ledger
            .promises()
            .map(|promise| (promise.serial, promise.sectors.first, promise.sectors.count))
            .collect())
    }

    #[test]
    fn each_sector_keeps_its_latest_promise_and_a_torn_end_is_left_out() {
        let text = "brownout soak\nbrownout.ledger/1 1 2 512 10 90\r\npromised 9 12 2\n\npromised 4 10 10\n";
        for end in ["", "promised 99 10 1", "promised 99 1\0\0\0 10 1\n"] {
            assert_eq!(
                load(&format!("{text}{end}")).unwrap(),
                [(4, 10, 2), (9, 12, 2), (4, 14, 6)]
            );
        }
        for bad in [
            "promised 5 9 2\n",
            "promised 5 99 2\n",
            "promised 5 20 0\n",
            "promised x\n",
            "brownout.ledger/2 1\n",
        ] {
            assert!(load(&format!("{text}{bad}")).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_long_run_keeps_a_short_file() {
        let dir = tempfile::tempdir().unwrap();
        let (path, range) = (dir.path().join("ledger"), Sectors::new(0, 10));
        let mut writer =
            LedgerWriter::create(&path, Heading { run: 1, seed: 2, sector_bytes: 512, range })
                .unwrap();
        let promises =
            (1..=110_000).map(|serial| Promise { serial, sectors: Sectors::new(serial % 10, 1) });
        promises
            .collect::<Vec<Promise>>()
            .chunks(1000)
            .for_each(|batch| writer.record(batch).unwrap());
        assert!(std::fs::read_to_string(&path).unwrap().lines().count() < 10_000);
        assert_eq!(
            Ledger::load(&path).unwrap().promised().promises,
            writer.ledger.promised().promises
        );
    }

    #[test]
    fn no_damaged_ledger_panics() {
        brownout_testkit::fuzz_file("ledger.txt", |path| {
            Ledger::load(path).map(|ledger| ledger.promised()).is_ok()
        });
    }
}
