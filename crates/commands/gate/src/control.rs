//! A gate's control: what must fail before its pass is believed.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};
use std::{fmt, fs};

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::Error;
use crate::error::if_present;
use crate::matchers::{FromText, Short};
use crate::shell::{Place, Shell};
use crate::tree::digests;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Control {
    /// The command that must fail, if it is not the gate's.
    pub(crate) run: Option<String>,
    /// Words that it must print, to show that it failed for the planted reason.
    pub(crate) says: Option<String>,
    /// A command that changes the copy.
    plant: Option<String>,
    /// The file that one of the next three changes.
    file: Option<PathBuf>,
    append: Option<String>,
    write: Option<String>,
    replace: Option<String>,
    with: Option<String>,
}

impl FromText for Control {
    fn from_text(text: &str) -> Result<Self, String> {
        Ok(Self { run: Some(text.to_owned()), ..Self::default() })
    }
}

/// A gate's controls, written as one or as a list. Each is tried separately.
pub(crate) struct Controls(pub(crate) Vec<Control>);

impl<'de> Deserialize<'de> for Controls {
    // An untagged enum would hide which key was mistyped.
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct OneOrMany;
        impl<'de> Visitor<'de> for OneOrMany {
            type Value = Vec<Control>;
            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str("a command in quotes, a table, or a list of them")
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                Ok(vec![Control::from_text(text).map_err(E::custom)?])
            }
            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                Ok(vec![Control::deserialize(MapAccessDeserializer::new(map))?])
            }
            fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
                let mut controls = Vec::new();
                while let Some(Short(control)) = list.next_element()? {
                    controls.push(control);
                }
                Ok(controls)
            }
        }
        from.deserialize_any(OneOrMany).map(Self)
    }
}

impl Control {
    pub(crate) fn check(&self) -> Result<(), String> {
        let edits = [&self.append, &self.write, &self.replace].into_iter().flatten().count();
        let is_inside = |path: &PathBuf| {
            path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        };
        let texts = [&self.run, &self.says, &self.plant, &self.replace];
        let flaw = if edits != usize::from(self.file.is_some())
            || self.replace.is_some() != self.with.is_some()
        {
            "a control's file goes with one of append, write, and replace with `with`"
        } else if self.file.is_some() && self.plant.is_some() {
            "give a control a file or a plant command, and not both"
        } else if !self.plants() && self.run.is_none() {
            "give the control a command to run, a file to change, or a plant command"
        } else if !self.file.iter().all(is_inside) {
            "a control's file is a path from the root, with no `..`"
        } else if texts.into_iter().flatten().any(|text| text.trim().is_empty()) {
            "a part of its control is empty. Fill it in"
        } else {
            return Ok(());
        };
        Err(flaw.to_owned())
    }

    pub(crate) fn plants(&self) -> bool {
        self.file.is_some() || self.plant.is_some()
    }

    /// `files`, with the one that it changes moved inward, if that is first or last. A loop that gives only
    /// its last status, or a command that reads only `$1`, could be qualified by the luck of a name.
    pub(crate) fn rearranged(&self, mut files: Vec<OsString>) -> Option<Vec<OsString>> {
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

    /// Makes the change in the copy that `place` is in, which is beneath `room`.
    pub(crate) fn plant(&self, room: &Path, place: &Place, shell: &mut Shell) -> Result<(), Error> {
        if let Some(command) = &self.plant {
            let state = |shell: &mut Shell| -> Result<_, Error> {
                // A commit is a change too.
                let head = shell.run_to_any_end(
                    "git rev-parse HEAD; git for-each-ref; git ls-files -s | cksum",
                    place,
                    false,
                )?;
                Ok((digests(room)?, head.excerpt))
            };
            let before = state(shell)?;
            shell.require(command, place).map_err(|error| Error::Control(error.into()))?;
            if state(shell)? == before {
                return Err(Error::Unaltered(format!(
                    "`{}` left every file as it was",
                    command.trim()
                )));
            }
        }
        let Some(file) = &self.file else { return Ok(()) };
        self.edit(file, room, &place.dir.join(file))?;
        // So that a gate which asks git for the files sees a new one. Outside git, and for an ignored name, this fails harmlessly.
        let add =
            r#"GIT_CEILING_DIRECTORIES=$2 git --literal-pathspecs add --intent-to-add -- "$1""#;
        shell
            .run_to_any_end(
                add,
                &Place { arguments: vec![file.into(), room.into()], ..Place::new(&place.dir) },
                false,
            )
            .map(drop)
    }

    fn edit(&self, file: &Path, room: &Path, path: &Path) -> Result<(), Error> {
        for part in path.ancestors() {
            if if_present(part, part.symlink_metadata())?.is_some() {
                if !if_present(part, part.canonicalize())?
                    .is_some_and(|real| real.starts_with(room))
                {
                    return Err(Error::Escape(file.to_owned()));
                }
                break;
            }
        }
        let unaltered = |why: &str| Error::Unaltered(format!("{file:?} {why}"));
        let old = if_present(path, fs::read(path))?;
        let new = match (&self.write, &old) {
            (Some(text), _) => text.clone().into_bytes(),
            (None, None) => return Err(unaltered("is not in the tree")),
            (None, Some(old)) => match self.replace.as_ref().zip(self.with.as_ref()) {
                None => [old, self.append.as_deref().unwrap_or_default().as_bytes()].concat(),
                Some((from, to)) => {
                    let at = old.windows(from.len()).position(|window| window == from.as_bytes());
                    let at = at.ok_or_else(|| unaltered(&format!("does not hold {from:?}")))?;
                    [&old[..at], to.as_bytes(), &old[at + from.len()..]].concat()
                }
            },
        };
        if old.as_ref() == Some(&new) {
            return Err(unaltered("is the same afterwards"));
        }
        let write = || {
            fs::create_dir_all(path.with_file_name(""))?;
            fs::write(path, new)
        };
        write().map_err(Error::at(path))
    }
}
