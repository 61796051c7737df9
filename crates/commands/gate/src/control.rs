//! A gate's controls: deliberate faults that must make the gate fail before its pass is believed.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use brownout_sys::AtPath;
use serde::Deserialize;
use serde::de::MapAccess;

use crate::Error;
use crate::error::if_present;
use crate::matchers::{FromShorthand, StringOrFullForm};
use crate::shell::{ShellContext, ShellRunner};
use crate::tree::{entry_exists, file_digests};

/// One control of a gate: a command that must fail, or a fault to plant in a scratch copy.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ControlSpec {
    /// The command that must fail. The default is the gate's own command.
    pub(crate) run: Option<String>,
    /// Text that the failing command must print, to show that the planted fault caused the failure.
    pub(crate) says: Option<String>,
    /// A command that plants the fault in the scratch copy.
    plant: Option<String>,
    /// The file that `append`, `write` or `replace` changes.
    file: Option<PathBuf>,
    append: Option<String>,
    write: Option<String>,
    replace: Option<String>,
    with: Option<String>,
}

impl FromShorthand for ControlSpec {
    fn from_shorthand(text: &str) -> Result<Self, String> {
        Ok(Self { run: Some(text.to_owned()), ..Self::default() })
    }
}

/// A gate's `control` key, which holds one control or a list of them. Each is tried separately.
pub(crate) type NegativeControlList = Vec<StringOrFullForm<ControlSpec>>;

impl FromShorthand for NegativeControlList {
    fn from_shorthand(text: &str) -> Result<Self, String> {
        Ok(vec![StringOrFullForm(ControlSpec::from_shorthand(text)?)])
    }

    fn from_table<'de, A: MapAccess<'de>>(table: A) -> Result<Self, A::Error> {
        Ok(vec![StringOrFullForm(ControlSpec::from_table(table)?)])
    }
}

impl ControlSpec {
    pub(crate) fn validate(&self) -> Result<(), String> {
        let edits = [&self.append, &self.write, &self.replace].into_iter().flatten().count();
        let texts = [&self.run, &self.says, &self.plant, &self.replace];
        let problem = if edits != usize::from(self.file.is_some())
            || self.replace.is_some() != self.with.is_some()
        {
            "a control's `file` needs exactly one edit: `append`, `write`, or `replace` together with `with`"
        } else if self.file.is_some() && self.plant.is_some() {
            "a control may have `file` or `plant`, but not both"
        } else if !self.plants_fault() && self.run.is_none() {
            "a control needs `run`, `file` or `plant`"
        } else if !self.file.as_deref().is_none_or(brownout_sys::is_plain_relative) {
            "a control's file must be relative to the root, with no `..`"
        } else if texts.into_iter().flatten().any(|text| text.trim().is_empty()) {
            "the control's `run`, `says`, `plant` or `replace` is empty. Give it a value"
        } else {
            return Ok(());
        };
        Err(problem.to_owned())
    }

    /// Whether the control changes a scratch copy of the tree.
    pub(crate) fn plants_fault(&self) -> bool {
        self.file.is_some() || self.plant.is_some()
    }

    /// If the control's file is first or last in `files`, returns `files` with it swapped with its
    /// neighbour. Otherwise a loop that keeps only its last status, or a command that reads only
    /// `$1`, would detect the fault by luck.
    pub(crate) fn reordered(&self, mut files: Vec<OsString>) -> Option<Vec<OsString>> {
        let changed = self.file.as_deref().map(|file| file.strip_prefix(".").unwrap_or(file));
        let is_changed = |file: Option<&OsString>| file.map(Path::new) == changed;
        match files.len() {
            count @ 2.. if is_changed(files.last()) => files.swap(count - 1, count - 2),
            2.. if is_changed(files.first()) => files.swap(0, 1),
            _ => return None,
        }
        Some(files)
    }

    pub(crate) fn commands(&self) -> impl Iterator<Item = &String> {
        self.run.iter().chain(&self.plant)
    }

    /// Plants the control's fault in the scratch copy that `context` runs in, which lies under
    /// `scratch`.
    pub(crate) fn plant(
        &self,
        scratch: &Path,
        context: &ShellContext,
        shell: &mut ShellRunner,
    ) -> Result<(), Error> {
        if let Some(command) = &self.plant {
            let snapshot = |shell: &mut ShellRunner| -> Result<_, Error> {
                // A commit or a change to the index also counts as a change.
                let script = "git rev-parse HEAD; git for-each-ref; git ls-files -s | cksum";
                let head = shell.run_unchecked(script, context, false)?;
                Ok((file_digests(scratch)?, head.excerpt))
            };
            let before = snapshot(shell)?;
            shell.run_checked(command, context).map_err(Error::in_control)?;
            if snapshot(shell)? == before {
                return Err(Error::NothingPlanted(format!("`{}` changed no file", command.trim())));
            }
        }
        let Some(file) = &self.file else { return Ok(()) };
        self.edit(file, scratch, &context.dir.join(file))?;
        // Add the file to the index, so that a gate which lists files with git sees it. Outside
        // git, or for an ignored file, this fails harmlessly.
        let add =
            r#"GIT_CEILING_DIRECTORIES=$2 git --literal-pathspecs add --intent-to-add -- "$1""#;
        let context = ShellContext::new(&context.dir).with_arguments([&**file, scratch]);
        shell.run_unchecked(add, &context, false)?;
        Ok(())
    }

    fn edit(&self, file: &Path, scratch: &Path, path: &Path) -> Result<(), Error> {
        for part in path.ancestors() {
            if entry_exists(part)? {
                let real = if_present(part, part.canonicalize())?;
                if !real.is_some_and(|real| real.starts_with(scratch)) {
                    return Err(Error::OutsideCopy(file.to_owned()));
                }
                break;
            }
        }
        let unaltered = |why: &str| Error::NothingPlanted(format!("{file:?} {why}"));
        let old = if_present(path, fs::read(path))?;
        let new = match (&self.write, &old) {
            (Some(text), _) => text.clone().into_bytes(),
            (None, None) => return Err(unaltered("is not in the tree")),
            (None, Some(old)) => match self.replace.as_ref().zip(self.with.as_ref()) {
                None => [old, self.append.as_deref().unwrap_or_default().as_bytes()].concat(),
                Some((from, to)) => {
                    let at = old.windows(from.len()).position(|window| window == from.as_bytes());
                    let at = at.ok_or_else(|| unaltered(&format!("does not contain {from:?}")))?;
                    [&old[..at], to.as_bytes(), &old[at + from.len()..]].concat()
                }
            },
        };
        if old.as_ref() == Some(&new) {
            return Err(unaltered("is the same after the edit"));
        }
        let write = || {
            fs::create_dir_all(path.with_file_name(""))?;
            fs::write(path, new)
        };
        Ok(write().at(path)?)
    }
}
