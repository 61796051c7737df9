//! The control of every audit: a program with one unsafe save of each pattern, and one safe save.
//!
//! The program is the brownout binary itself. It is traced and judged as a suite is.

use std::fs::{self, File};
use std::io::{self, Write};
use std::process::Stdio;
use std::time::Duration;

use brownout_base::{Check, Status};
use brownout_process::ScratchDir;
use brownout_record::RecordError;

use crate::attribution::Attributor;
use crate::findings::UnsafeSaveKind;
use crate::suite::{SuiteEnd, run_suite};
use crate::{Error, SuiteSpec};

/// The hidden subcommand that calls [`run_control_program`].
pub const CONTROL_COMMAND: &str = "__audit-control";
const TIMEOUT: Duration = Duration::from_secs(120);
/// The files that the control's program starts with.
const EXISTING_FILES: [&str; 3] = ["safe", "unsynced", "notes"];

fn write(name: &str) -> io::Result<File> {
    let mut file = File::create_new(name)?;
    file.write_all(b"new").map(|()| file)
}

/// Makes the control's saves in the working directory, which the audit has prepared.
pub fn run_control_program() -> io::Result<()> {
    // Refuse any other directory, because the saves replace and remove files.
    for name in EXISTING_FILES {
        if fs::read(name)? != CONTROL_COMMAND.as_bytes() {
            return Err(io::Error::other("only `brownout audit` runs this command"));
        }
    }
    write("safe.tmp")?.sync_all()?;
    fs::rename("safe.tmp", "safe")?;
    File::open(".")?.sync_all()?;

    write("unsynced.tmp")?;
    fs::rename("unsynced.tmp", "unsynced")?;

    write("notes.gz")?;
    fs::remove_file("notes")?;

    write("unnamed")?.sync_all()
}

/// Audits the control's program. Fails unless exactly its unsafe saves are found.
pub(crate) fn run_control() -> Result<Check, Error> {
    let parent = std::env::temp_dir();
    let unprepared = |cause| Error::Scratch(parent.clone(), cause);
    let scratch = ScratchDir::new(&parent).map_err(unprepared)?;
    for name in EXISTING_FILES {
        fs::write(scratch.path().join(name), CONTROL_COMMAND).map_err(unprepared)?;
    }
    let suite = SuiteSpec {
        command: vec!["/proc/self/exe".into(), CONTROL_COMMAND.into()],
        dir: scratch.path().to_owned(),
        max_time: TIMEOUT,
        ..SuiteSpec::default()
    };
    let (end, observer) = run_suite(&suite, Attributor::new(&suite)?.for_control(), Stdio::null())?;
    match end {
        SuiteEnd::Interrupted => return Err(RecordError::Interrupted.into()),
        SuiteEnd::Exited(exit, _) if !exit.is_success() => {
            return Err(Error::Control(format!("its program {exit}")));
        }
        SuiteEnd::TimedOut(time, _) => {
            return Err(Error::Control(format!("its program was still running after {time:.0?}")));
        }
        SuiteEnd::Exited(..) => {}
    }
    for pattern in UnsafeSaveKind::ALL {
        let count = observer.lock().saves.findings.count(pattern);
        if count != 1 {
            let name = pattern.name();
            return Err(Error::Control(format!(
                "it planted 1 {name}, and the audit found {count}"
            )));
        }
    }
    let message =
        "control: the audit finds a planted unsafe save of each pattern, and accepts a safe one";
    Ok(Check::new("audit/control", Status::Pass, message))
}
