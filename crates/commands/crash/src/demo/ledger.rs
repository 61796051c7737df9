//! The demo's program: it keeps a ledger in one file, and saves it twice.

use std::fs::{self, File};
use std::io::{self, Write};

const LEDGER: &str = "ledger";
const DRAFT: &str = "ledger.new";
const SAVES: usize = 2;

/// What the binary is asked to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DemoRole {
    /// The set-up.
    Open,
    /// The workload with the bug.
    Save,
    /// The workload with the fix.
    SaveDurably,
    /// The check.
    Audit,
}

impl DemoRole {
    /// Every role.
    pub const ALL: [Self; 4] = [Self::Open, Self::Save, Self::SaveDurably, Self::Audit];

    /// Its name on a command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::Save => "save",
            Self::SaveDurably => "save-durably",
            Self::Audit => "audit",
        }
    }
}

/// Plays `role` in the working directory.
pub fn play_demo_role(role: DemoRole) -> io::Result<()> {
    match role {
        DemoRole::Open => File::create_new(LEDGER)?.write_all(ledger(0).as_bytes()),
        DemoRole::Save | DemoRole::SaveDurably => {
            (1..=SAVES).try_for_each(|version| save(version, role == DemoRole::SaveDurably))
        }
        DemoRole::Audit => audit(),
    }
}

fn ledger(version: usize) -> String {
    (1..=40)
        .map(|account| format!("account {account} holds {}\n", 100 * version + account))
        .collect()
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

/// The ledger must be one whole version, and no older than the last that was said to be saved.
fn audit() -> io::Result<()> {
    let acks = std::env::var_os("BROWNOUT_ACKS")
        .ok_or_else(|| io::Error::other("BROWNOUT_ACKS is not set"))?;
    let (saved, found) = (fs::read_to_string(acks)?.lines().count(), fs::read(LEDGER)?);
    match (0..=SAVES).find(|&version| ledger(version).as_bytes() == found) {
        Some(version) if version >= saved => Ok(()),
        Some(version) => Err(io::Error::other(format!(
            "version {saved} was saved, and the ledger holds version {version}"
        ))),
        None => Err(io::Error::other("the ledger is no whole version")),
    }
}
