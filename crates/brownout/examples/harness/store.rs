//! A small log-structured store, generic over `Fs` so that the library and the command line test
//! the same code.

use std::io::{self, Write};

use brownout_sim::{File, Fs, OpenOptions};

const COMMITS: usize = 24;
const COMMITS_PER_CHECKPOINT: usize = 4;

pub(crate) fn setup(fs: &impl Fs) -> io::Result<()> {
    fs.write("format", "store\n").and(fs.write("log", ""))
}

/// Each commit appends three records and syncs. Every fourth commit also replaces the table and
/// empties the log.
pub(crate) fn workload(fs: &impl Fs, acknowledge: impl Fn(usize)) -> io::Result<()> {
    let mut log = fs.open_with("log", OpenOptions::new().append(true))?;
    for commit in 1..=COMMITS {
        (0..3).try_for_each(|record| log.write_all(&[(commit * 3 + record) as u8; 400]))?;
        log.sync_data()?;
        acknowledge(commit);
        if commit % COMMITS_PER_CHECKPOINT == 0 {
            fs.publish("table", [commit as u8; 2000])?;
            log.set_len(0)?;
        }
    }
    Ok(())
}

/// A deliberately trivial check, so that the benchmark measures brownout and not the check.
pub(crate) fn is_store(fs: &impl Fs) -> io::Result<bool> {
    Ok(fs.read("format")? == b"store\n")
}
