//! Collects the evidence for a finding: its files, and the kernel stacks of a hung driver.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use brownout_base::Check;
use brownout_block::copy_image;
use brownout_report::Run;
use brownout_sys::AtPath;

use crate::Error;

const MAX_FRAMES: usize = 12;
const MAX_THREADS: usize = 3;

fn copy_all(from: &Path, to: &Path) -> io::Result<Vec<String>> {
    fs::create_dir(to)?;
    let mut names = Vec::new();
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        copy_image(&File::open(from.join(&name))?, &File::create_new(to.join(&name))?)?;
        names.push(name.to_string_lossy().into_owned());
    }
    names.sort();
    Ok(names)
}

/// Copies the directory `files` into the evidence, and notes where on `check`. The check still
/// fails if the files cannot be saved.
pub(super) fn save_files(check: Check, files: &Path, run: &Run) -> Check {
    let kept = run.evidence_dir().map_err(Error::from).and_then(|evidence| {
        let mut dirs = (1..).map(|number: u32| evidence.join(format!("finding-{number}")));
        // brownout: allow(exists) if it cannot be examined, copying into it reports why
        let dir: PathBuf = dirs.find(|dir| !dir.exists()).unwrap_or_default();
        let names = copy_all(files, &dir).at(&dir)?;
        Ok(format!("{} in {}", names.join(", "), dir.display()))
    });
    match kept {
        Ok(text) => check.note("kept", text),
        Err(error) => Check { replay: None, ..check }.note("not kept", error),
    }
}

/// The kernel stacks of the threads of `process` that are not idle, where `/proc` shows them.
pub(crate) fn blocked_stacks(process: u32) -> Vec<String> {
    // brownout: allow(dropped-entries) stacks only illustrate a hang
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let mut stacks: Vec<String> = threads
        // brownout: allow(error-as-fact) stacks only illustrate a hang
        .filter_map(|thread| fs::read_to_string(thread.path().join("stack")).ok())
        .filter(|stack| {
            !["futex", "nanosleep", "pipe_read"].iter().any(|idle| stack.contains(idle))
        })
        .collect();
    stacks.sort();
    stacks.dedup();
    let lines = stacks
        .iter()
        .take(MAX_THREADS)
        .flat_map(|stack| stack.lines().take(MAX_FRAMES).chain([""]));
    lines.map(|line| line.trim_start_matches("[<0>] ").to_owned()).collect()
}
