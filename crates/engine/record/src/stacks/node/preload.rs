//! Has a process that has just executed Node load `preload.cjs`.
//!
//! The option is added to the argument vector on the new process's stack, before its first
//! instruction. `NODE_OPTIONS` would reach programs that are not Node, would hide the value in an
//! `--env-file`, and would be lost whenever a script sets its own.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use brownout_dirtree::FileIdentity;
use brownout_process::ScratchDir;
use object::{Object, ObjectSection};

use crate::tracee::{Tracee, if_exists};

const SCRIPT: &str = include_str!("preload.cjs");
/// Coverage tools leave out whatever is in `node_modules`.
const SCRIPT_DIR: &str = "node_modules";
const SCRIPT_NAME: &str = "brownout.cjs";
/// With these options Node may refuse to load the script, or would save it in a snapshot.
const CONFLICTING_OPTIONS: [&str; 8] = [
    "--permission",
    "--experimental-permission",
    "--experimental-policy",
    "--experimental-config-file",
    "--experimental-default-config-file",
    "--experimental-sea-config",
    "--build-snapshot",
    "--snapshot-blob",
];
/// The version of the libnode of Node 18.
const MIN_LIBNODE_VERSION: u32 = 108;
/// The maximum number of words in the arguments, the environment and the auxiliary vector.
const MAX_STARTUP_WORDS: usize = 8192;

/// Owns the script's file, which is written when the first Node process starts.
#[derive(Default)]
pub(super) struct Preloader {
    scratch: Option<ScratchDir>,
}

/// Why a Node process cannot have the script.
#[derive(Debug, thiserror::Error)]
pub(super) enum PreloadError {
    #[error("it runs with {0}, under which brownout does not preload its script")]
    Option(&'static str),
    #[error("it cannot read brownout's script. Set TMPDIR to a directory that it can read")]
    Unreadable,
    #[error("it has no arguments, or more than 8,000 arguments and variables")]
    Arguments,
    #[error("brownout's script could not be preloaded: {0}")]
    Io(#[from] io::Error),
}

/// The path of the executable of `tracee`, if it is known to be a Node that can have the script.
pub(super) fn node_executable(tracee: Tracee) -> Option<PathBuf> {
    let link = tracee.proc_path("exe");
    // brownout: allow(error-as-fact) the process only has no JavaScript lines
    let executable = fs::read_link(&link).ok()?;
    if !executable.file_name()?.as_encoded_bytes().starts_with(b"node")
        || tracee.is_served(&link, true).ok()?
    {
        return None;
    }
    // brownout: allow(error-as-fact) the process only has no JavaScript lines
    is_supported_node(&brownout_sys::map_file(&File::open(link).ok()?).ok()?).then_some(executable)
}

impl Preloader {
    /// Adds the script to the arguments of `tracee`, which has just executed Node.
    pub(super) fn add_script(&mut self, tracee: Tracee) -> Result<(), PreloadError> {
        let (cmdline, environ) = (tracee.read_proc("cmdline")?, tracee.read_proc("environ")?);
        if let Some(option) = conflicting_option(&cmdline, &environ) {
            return Err(PreloadError::Option(option));
        }
        let script = self.script()?;
        if !can_read(tracee, &script)? {
            return Err(PreloadError::Unreadable);
        }
        insert_argument(
            tracee,
            &[b"--require=", script.as_os_str().as_encoded_bytes(), b"\0"].concat(),
        )
    }

    fn script(&mut self) -> io::Result<PathBuf> {
        let scratch = match self.scratch.take() {
            Some(scratch) => scratch,
            None => {
                let scratch = ScratchDir::new(&std::env::temp_dir())?;
                let dir = scratch.path().join(SCRIPT_DIR);
                fs::create_dir(&dir)?;
                fs::write(dir.join(SCRIPT_NAME), SCRIPT)?;
                fs::set_permissions(dir.join(SCRIPT_NAME), Permissions::from_mode(0o644))?;
                fs::set_permissions(dir, Permissions::from_mode(0o755))?;
                scratch
            }
        };
        Ok(self.scratch.insert(scratch).path().join(SCRIPT_DIR).join(SCRIPT_NAME))
    }
}

/// Whether the executable `image` is Node, going by the symbols and libraries that it names. Its
/// libuv must be 1.39 or later: an older one may assert that the arguments are adjacent in memory.
fn is_supported_node(image: &[u8]) -> bool {
    let Ok(elf) = object::File::parse(image) else { return false };
    let Some(Ok(names)) = elf.section_by_name(".dynstr").map(|section| section.data()) else {
        return false;
    };
    let has = |name: &str| memchr::memmem::find(names, name.as_bytes()).is_some();
    let libnode_version = memchr::memmem::find(names, b"libnode.so.").and_then(|start| {
        let name = names[start..].split(|&byte| byte == 0).next()?;
        str::from_utf8(name).ok()?.rsplit('.').next()?.parse::<u32>().ok()
    });
    elf.is_64()
        && (libnode_version >= Some(MIN_LIBNODE_VERSION)
            || (has("node_module_register") && has("uv_metrics_idle_time")))
}

/// The first of the [`CONFLICTING_OPTIONS`] that is in the arguments or in `NODE_OPTIONS`.
fn conflicting_option(cmdline: &[u8], environ: &[u8]) -> Option<&'static str> {
    let mut variables = environ.split(|&byte| byte == 0);
    let options = variables.find_map(|variable| variable.strip_prefix(b"NODE_OPTIONS="));
    // Node takes an underscore for a hyphen.
    let text = [cmdline, options.unwrap_or_default()].concat();
    let text = String::from_utf8_lossy(&text).replace('_', "-");
    CONFLICTING_OPTIONS.into_iter().find(|option| text.contains(option))
}

/// Whether `tracee` can load `script`. It may have another root, other mounts or another user.
fn can_read(tracee: Tracee, script: &Path) -> io::Result<bool> {
    let Some(relative) = script.to_str().and_then(|path| path.strip_prefix('/')) else {
        return Ok(false);
    };
    let (ours, seen) = (fs::metadata(script)?, tracee.proc_path("root").join(relative));
    if tracee.is_served(&seen, true)?
        || if_exists(fs::metadata(seen))?.as_ref().map(FileIdentity::from) != Some((&ours).into())
    {
        return Ok(false);
    }
    if fs::metadata(tracee.proc_path(""))?.uid() != ours.uid() {
        for dir in script.ancestors().skip(1) {
            if fs::metadata(dir)?.mode() & libc::S_IXOTH == 0 {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// Makes the C string `argument` the first argument of `tracee`, which is stopped at its `exec`.
/// The new vectors go below the old, so a failure changes nothing.
fn insert_argument(tracee: Tracee, argument: &[u8]) -> Result<(), PreloadError> {
    let stack = tracee.0.registers()?.stack;
    let mut old = vec![[0; 8]; MAX_STARTUP_WORDS];
    let len = tracee.0.read_memory(stack, old.as_flattened_mut())?;
    let old: Vec<u64> = old[..len / 8].iter().copied().map(u64::from_ne_bytes).collect();
    let address = stack.wrapping_sub(argument.len() as u64);
    let new = with_argument(&old, address).ok_or(PreloadError::Arguments)?;
    let new: Vec<u8> = new.into_iter().flat_map(u64::to_ne_bytes).collect();
    let new_stack = address.wrapping_sub(new.len() as u64) & !15;
    tracee.0.write_memory(address, argument)?;
    tracee.0.write_memory(new_stack, &new)?;
    Ok(tracee.0.set_stack_pointer(new_stack)?)
}

/// The words that a process starts with, with the pointer `argument` after the program's name.
/// They are `argc`, two vectors that end with a null, and pairs that end with `AT_NULL`.
fn with_argument(words: &[u64], argument: u64) -> Option<Vec<u64>> {
    // libuv keeps the process's title in all that lies from the first argument to the last, so the
    // new one must not be the last.
    let count = words.first().copied().filter(|&count| count >= 2)?;
    let environment = usize::try_from(count).ok()?.checked_add(2)?;
    let auxiliary = environment + words.get(environment..)?.iter().position(|&word| word == 0)? + 1;
    let pairs = words[auxiliary..].chunks_exact(2).position(|pair| pair[0] == libc::AT_NULL)? + 1;
    Some([&[count + 1, words[1], argument], &words[2..auxiliary + 2 * pairs]].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_argument_follows_the_programs_name() {
        let words = [2, 100, 101, 0, 200, 0, 6, 0, 0, 0, 999];
        assert_eq!(with_argument(&words, 50).unwrap(), [3, 100, 50, 101, 0, 200, 0, 6, 0, 0, 0]);
        for len in 0..10 {
            assert_eq!(with_argument(&words[..len], 50), None);
        }
        assert_eq!(with_argument(&[1, 100, 0, 0, 0, 0], 50), None);
    }

    #[test]
    fn the_permission_model_is_left_alone() {
        let found = conflicting_option(b"node\0--permission\0app.js\0", b"");
        assert_eq!(found, Some("--permission"));
        let found = conflicting_option(b"node\0", b"A=1\0NODE_OPTIONS=--experimental_permission\0");
        assert_eq!(found, Some("--experimental-permission"));
        assert_eq!(conflicting_option(b"node\0jest\0-u\0", b"A=--permission\0"), None);
    }
}
