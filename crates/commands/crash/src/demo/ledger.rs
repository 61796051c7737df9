//! The program that `brownout demo` tests. It keeps a ledger in one file, and saves it twice.

use std::fs::{self, File};
use std::io::{self, Write};

const LEDGER: &str = "ledger";
const DRAFT: &str = "ledger.new";
const SAVES: usize = 2;

/// Which command of the demo the brownout binary runs when it is started as the demo's program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DemoStep {
    /// The set-up, which creates the ledger.
    Setup,
    /// The workload with the bug: it does not fsync the directory.
    Save,
    /// The workload with the fix.
    SaveDurably,
    /// The check command.
    Check,
}

impl DemoStep {
    /// Every step.
    pub const ALL: [Self; 4] = [Self::Setup, Self::Save, Self::SaveDurably, Self::Check];

    /// The step's name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Setup => "open",
            Self::Save => "save",
            Self::SaveDurably => "save-durably",
            Self::Check => "audit",
        }
    }
}

/// Runs one step of the demo program in the working directory.
pub fn run_demo_step(step: DemoStep) -> io::Result<()> {
    match step {
        DemoStep::Setup => File::create_new(LEDGER)?.write_all(ledger(0).as_bytes()),
        DemoStep::Save | DemoStep::SaveDurably => {
            (1..=SAVES).try_for_each(|version| save(version, step == DemoStep::SaveDurably))
        }
        DemoStep::Check => check_ledger(),
    }
}

fn ledger(version: usize) -> String {
    let line = |account| format!("account {account} holds {}\n", 100 * version + account);
    (1..=40_usize).map(line).collect()
}

#[inline(never)]
fn save(version: usize, sync_directory: bool) -> io::Result<()> {
    let mut draft = File::create(DRAFT)?;
    draft.write_all(ledger(version).as_bytes())?;
    draft.sync_all()?;
    fs::rename(DRAFT, LEDGER)?;
    if sync_directory {
        File::open(".")?.sync_all()?;
    }
    writeln!(io::stdout(), "saved {version}")
}

/// Checks that the ledger is a complete version, no older than the last acknowledged save.
fn check_ledger() -> io::Result<()> {
    let acks = std::env::var_os("BROWNOUT_ACKS")
        .ok_or_else(|| io::Error::other("BROWNOUT_ACKS is not set"))?;
    let (saved, found) = (fs::read_to_string(acks)?.lines().count(), fs::read(LEDGER)?);
    match (0..=SAVES).find(|&version| ledger(version).as_bytes() == found) {
        Some(version) if version >= saved => Ok(()),
        Some(version) => Err(io::Error::other(format!(
            "version {saved} was saved, and the ledger holds version {version}"
        ))),
        None => Err(io::Error::other("the ledger does not match any saved version")),
    }
}
