//! The ledger: a file, stored away from the target, of the writes that flush or FUA made durable.
//!
//! Each line is a *promise*: some sectors hold a certain write, or a later one. A line is written
//! only after the target has made the promise, so any part of a ledger that survives a crash is
//! true.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rangemap::RangeMap;
use serde::{Deserialize, Serialize};

use crate::supervisor::files::{replace_file, require_file_type};
use crate::{Error, LbaRange};

const FORMAT_PREFIX: &str = "brownout.ledger/";
const FORMAT: &str = "brownout.ledger/1";
const PROMISED: &str = "promised";
const SYNC_INTERVAL: Duration = Duration::from_millis(100);
/// The ledger file is compacted when it has this many lines more than twice the lines it needs.
const COMPACTION_SLACK_LINES: usize = 100_000;
const MAX_FILE_MIB: u64 = 8192;

/// The first line of a ledger, which identifies the run that wrote it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LedgerHeader {
    pub(crate) run_id: u64,
    pub(crate) seed: u64,
    pub(crate) sector_bytes: u32,
    pub(crate) range: LbaRange,
}

/// A write that the target has completed: its serial number in the run, and the sectors it covered.
///
/// In a ledger, this is a promise that the sectors hold that write or a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CompletedWrite {
    pub(crate) serial: u64,
    pub(crate) sectors: LbaRange,
}

/// A ledger's header and the latest promise for each sector, sorted by sector.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LedgerContents {
    pub(crate) header: LedgerHeader,
    pub(crate) promises: Vec<CompletedWrite>,
}

/// A ledger in memory: for each sector, the serial number of the latest write that is durable.
pub(crate) struct Ledger {
    header: LedgerHeader,
    serials: RangeMap<u64, u64>,
}

fn format_promise(CompletedWrite { serial, sectors }: CompletedWrite) -> String {
    format!("{PROMISED} {serial} {} {}\n", sectors.first, sectors.count)
}

fn parse_numbers<const N: usize>(text: &str) -> Option<[u64; N]> {
    let numbers: Result<Vec<u64>, _> = text.split_whitespace().map(str::parse).collect();
    numbers.ok()?.try_into().ok()
}

impl Ledger {
    fn insert(&mut self, CompletedWrite { serial, sectors }: CompletedWrite) {
        // A write with FUA can be promised before an earlier one is flushed.
        let later =
            self.serials.overlapping(sectors.numbers()).filter(|&(_, &other)| other > serial);
        let later: Vec<_> = later.map(|(numbers, &other)| (numbers.clone(), other)).collect();
        self.serials.insert(sectors.numbers(), serial);
        self.serials.extend(later);
    }

    fn promises(&self) -> impl Iterator<Item = CompletedWrite> {
        self.serials.iter().map(|(numbers, &serial)| CompletedWrite {
            serial,
            sectors: LbaRange::new(numbers.start, numbers.end - numbers.start),
        })
    }

    pub(crate) fn contents(&self) -> LedgerContents {
        LedgerContents { header: self.header, promises: self.promises().collect() }
    }

    fn to_text(&self) -> String {
        let LedgerHeader { run_id, seed, sector_bytes, range } = self.header;
        let first_line =
            format!("{FORMAT} {run_id} {seed} {sector_bytes} {} {}\n", range.first, range.count);
        [first_line].into_iter().chain(self.promises().map(format_promise)).collect()
    }

    /// Reads a ledger from a ledger file, or from the saved stdout of a run with `--ledger -`.
    pub(crate) fn load(path: &Path) -> Result<Self, Error> {
        let bytes =
            brownout_report::convert_bare_crs(brownout_report::read_bytes(path, MAX_FILE_MIB)?);
        let mut ledger: Option<Self> = None;
        // A crash can leave half a line, or zeros in place of the last lines.
        let intact = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        let text = String::from_utf8_lossy(intact);
        let whole_lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        for (index, line) in whole_lines.enumerate() {
            let syntax_error = |cause: &str| Error::syntax(path, index, cause);
            let damaged = || syntax_error("the ledger is damaged. Restore it from a copy");
            let (word, rest) = line.trim().split_once([' ', '\t']).unwrap_or_default();
            match word.to_ascii_lowercase().as_str() {
                FORMAT => {
                    let [run_id, seed, sector_bytes, first, count] =
                        parse_numbers(rest).ok_or_else(damaged)?;
                    let sector_bytes = u32::try_from(sector_bytes).map_err(|_| damaged())?;
                    first.checked_add(count).filter(|_| count > 0).ok_or_else(damaged)?;
                    let range = LbaRange::new(first, count);
                    let header = LedgerHeader { run_id, seed, sector_bytes, range };
                    ledger = Some(Self { header, serials: RangeMap::new() });
                }
                PROMISED => {
                    let (ledger, [serial, first, count]) =
                        ledger.as_mut().zip(parse_numbers(rest)).ok_or_else(damaged)?;
                    let range = ledger.header.range;
                    if !range.contains(first) || !(1..=range.end() - first).contains(&count) {
                        return Err(damaged());
                    }
                    ledger.insert(CompletedWrite { serial, sectors: LbaRange::new(first, count) });
                }
                word if word.starts_with(FORMAT_PREFIX) => {
                    return Err(syntax_error("this ledger's format is too new. Upgrade brownout"));
                }
                _ => {}
            }
        }
        ledger.ok_or_else(|| Error::WrongFileType { path: path.to_owned(), kind: "ledger" })
    }
}

/// Appends promises to the ledger file during a run, and compacts the file as it grows.
pub(crate) struct LedgerWriter {
    pub(crate) ledger: Ledger,
    path: PathBuf,
    /// The open ledger file, or `None` if the ledger goes to stdout.
    file: Option<File>,
    lines: usize,
    unsynced_since: Option<Instant>,
}

impl LedgerWriter {
    /// Refuses `path` if it holds anything other than a ledger, which a run would overwrite.
    pub(crate) fn check_path(path: &Path) -> Result<(), Error> {
        if path == Path::new("-") {
            Ok(())
        } else {
            require_file_type(path, FORMAT_PREFIX, "ledger")
        }
    }

    pub(crate) fn create(path: &Path, header: LedgerHeader) -> Result<Self, Error> {
        let ledger = Ledger { header, serials: RangeMap::new() };
        let mut writer =
            Self { ledger, path: path.to_owned(), file: None, lines: 0, unsynced_since: None };
        if path == Path::new("-") {
            writer.append(&writer.ledger.to_text())?;
        } else {
            writer.compact()?;
        }
        Ok(writer)
    }

    fn write_error(&self, cause: io::Error) -> Error {
        Error::Write { path: self.path.clone(), cause }
    }

    fn compact(&mut self) -> Result<(), Error> {
        self.file = Some(replace_file(&self.path, &self.ledger.to_text())?);
        (self.lines, self.unsynced_since) = (self.ledger.serials.len(), None);
        Ok(())
    }

    fn append(&mut self, text: &str) -> Result<(), Error> {
        self.unsynced_since.get_or_insert_with(Instant::now);
        let written = match &mut self.file {
            Some(file) => file.write_all(text.as_bytes()),
            None => io::stdout().write_all(text.as_bytes()),
        };
        written.map_err(|cause| self.write_error(cause))
    }

    pub(crate) fn record(&mut self, promises: &[CompletedWrite]) -> Result<(), Error> {
        self.append(&promises.iter().copied().map(format_promise).collect::<String>())?;
        for &promise in promises {
            self.ledger.insert(promise);
        }
        self.lines += promises.len();
        let max_lines = 2 * self.ledger.serials.len() + COMPACTION_SLACK_LINES;
        if self.file.is_some() && self.lines > max_lines {
            self.compact()?;
        }
        Ok(())
    }

    /// Syncs the ledger file if a line has waited `SYNC_INTERVAL`, or at once if `force` is set.
    pub(crate) fn sync(&mut self, force: bool) -> Result<(), Error> {
        let is_due = |since: &mut Instant| force || since.elapsed() >= SYNC_INTERVAL;
        let must_sync = self.unsynced_since.take_if(is_due).is_some();
        match &self.file {
            Some(file) if must_sync => file.sync_data().map_err(|cause| self.write_error(cause)),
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
        let promises = Ledger::load(file.path())?.contents().promises;
        Ok(promises.iter().map(|it| (it.serial, it.sectors.first, it.sectors.count)).collect())
    }

    #[test]
    fn loading_keeps_the_latest_promise_per_sector_and_ignores_a_torn_last_line() {
        let text = "brownout soak\nbrownout.ledger/1 1 2 512 10 90\r\npromised 9 12 2\n\npromised 4 10 10\n";
        for end in ["", "promised 99 10 1", "promised 99 1\0\0\0 10 1\n"] {
            let promises = load(&format!("{text}{end}")).unwrap();
            assert_eq!(promises, [(4, 10, 2), (9, 12, 2), (4, 14, 6)]);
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
    fn the_file_is_compacted_during_a_long_run() {
        let dir = tempfile::tempdir().unwrap();
        let (path, range) = (dir.path().join("ledger"), LbaRange::new(0, 10));
        let header = LedgerHeader { run_id: 1, seed: 2, sector_bytes: 512, range };
        let mut writer = LedgerWriter::create(&path, header).unwrap();
        let write = |serial| CompletedWrite { serial, sectors: LbaRange::one(serial % 10) };
        for batch in (1..=110_000).map(write).collect::<Vec<_>>().chunks(1000) {
            writer.record(batch).unwrap();
        }
        assert!(std::fs::read_to_string(&path).unwrap().lines().count() < 10_000);
        assert!(Ledger::load(&path).unwrap().promises().eq(writer.ledger.promises()));
    }

    #[test]
    fn no_damaged_ledger_panics() {
        brownout_testkit::fuzz_file("ledger.txt", |path| {
            Ledger::load(path).map(|ledger| ledger.contents()).is_ok()
        });
    }
}
