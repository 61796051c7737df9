//! Chooses the modules that a guest loads, and their order. A package has no `modules.dep`, so each module's own notes are read.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSection};
use walkdir::WalkDir;

use crate::kernel::Kernel;
use crate::protocol::Load;
use crate::{Error, tool};

/// What a module needs in order to be of use, and does not say.
const COMPANIONS: [(&str, &str); 1] = [("scsi_mod", "sd_mod")];

/// A module, unpacked.
pub(crate) struct Module {
    pub(crate) load: Load,
    pub(crate) path: PathBuf,
    pub(crate) bytes: Vec<u8>,
}

/// Those that have been chosen, each after all that it depends on.
pub(crate) struct Modules<'a> {
    kernel: &'a Kernel,
    files: BTreeMap<String, PathBuf>,
    parameters: HashMap<String, String>,
    /// Of the cryptographic modules, once one has been asked for.
    aliases: Option<HashMap<String, String>>,
    seen: Vec<String>,
    pub(crate) chosen: Vec<Module>,
}

fn name_of(path: &Path) -> Option<String> {
    let name = path.file_name()?.to_str()?;
    let mut stems = [".ko", ".ko.xz", ".ko.zst", ".ko.gz"].into_iter();
    Some(stems.find_map(|ending| name.strip_suffix(ending))?.replace('-', "_"))
}

/// The keys and values of a module's `.modinfo`.
type Info = Vec<(String, String)>;

/// The module at `path`, and the keys and values of its `.modinfo`.
fn read(path: &Path) -> Result<(Vec<u8>, Info), Error> {
    let packed = fs::read(path).map_err(Error::file(path))?;
    let bytes = tool::decompress(&packed, path)?.unwrap_or(packed);
    let notes = object::File::parse(&*bytes).ok().and_then(|elf| {
        Some(String::from_utf8_lossy(elf.section_by_name(".modinfo")?.data().ok()?).into_owned())
    });
    let notes = notes.ok_or_else(|| Error::NotModule(path.to_owned()))?;
    let pairs = notes.split('\0').filter_map(|note| note.split_once('='));
    Ok((bytes, pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()))
}

fn values<'n>(notes: &'n [(String, String)], key: &'n str) -> impl Iterator<Item = &'n str> {
    notes.iter().filter(move |(name, _)| name == key).map(|(_, value)| value.as_str())
}

impl<'a> Modules<'a> {
    pub(crate) fn of(kernel: &'a Kernel) -> Result<Self, Error> {
        let mut files = BTreeMap::new();
        if let Some(root) = &kernel.module_root {
            for entry in WalkDir::new(root).sort_by_file_name() {
                let path = entry.map_err(|cause| Error::file(root)(cause.into()))?.into_path();
                files.extend(name_of(&path).map(|name| (name, path)));
            }
        }
        let (parameters, seen, chosen) = Default::default();
        Ok(Self { kernel, files, parameters, aliases: None, seen, chosen })
    }

    /// Takes note of a `--module`, and returns its name. A file stands in the place of the kernel's module of that name.
    pub(crate) fn offer(&mut self, given: &str) -> Result<String, Error> {
        let given = given.trim();
        // A file's name ends in .ko, so it may have spaces before that.
        let from = given.find(".ko").unwrap_or(0);
        let end = given[from..].find(char::is_whitespace).map_or(given.len(), |at| from + at);
        let (word, parameters) = given.split_at(end);
        let name = match name_of(word.as_ref()) {
            Some(stem) => {
                let name =
                    values(&read(word.as_ref())?.1, "name").next().map_or(stem, str::to_owned);
                self.files.insert(name.clone(), word.into());
                name
            }
            None => word.replace('-', "_"),
        };
        if !self.files.contains_key(&name) {
            return Err(Error::NoModule { name, release: self.kernel.release.clone() });
        }
        self.parameters.insert(name.clone(), parameters.trim().to_owned());
        Ok(name)
    }

    /// The module that answers to `name`. The kernel asks for ciphers and hashes by alias.
    fn answering(&mut self, name: &str) -> Result<String, Error> {
        if self.files.contains_key(name) {
            return Ok(name.to_owned());
        }
        if self.aliases.is_none() {
            // Those for one kind of processor are under arch/, and may refuse to load.
            let is_generic = |path: &Path| {
                path.parent().is_some_and(|dir| dir.ends_with("crypto"))
                    && !path.iter().any(|part| part == "arch" || part == "drivers")
            };
            let mut aliases = HashMap::new();
            for (module, path) in self.files.iter().filter(|(_, path)| is_generic(path)) {
                let notes = read(path)?.1;
                aliases.extend(
                    values(&notes, "alias").map(|alias| (alias.replace('-', "_"), module.clone())),
                );
            }
            self.aliases = Some(aliases);
        }
        Ok(self.aliases.as_ref().and_then(|aliases| aliases.get(name)).cloned().unwrap_or_default())
    }

    /// Chooses `name`, after what it needs. One that the kernel does not have as a module may be built in.
    pub(crate) fn choose(&mut self, name: &str) -> Result<(), Error> {
        let name = name.replace('-', "_");
        let Some(path) = self.files.get(&name).filter(|_| !self.seen.contains(&name)).cloned()
        else {
            return Ok(());
        };
        self.seen.push(name.clone());
        let (bytes, notes) = read(&path)?;
        let magic = values(&notes, "vermagic").next().unwrap_or_default();
        let built_for = magic.split(' ').next().unwrap_or_default().to_owned();
        if built_for != self.kernel.release {
            return Err(Error::Vermagic { path, built_for, release: self.kernel.release.clone() });
        }
        for needed in values(&notes, "depends").flat_map(|names| names.split(',')) {
            self.choose(needed)?;
        }
        let soft = values(&notes, "softdep").flat_map(str::split_whitespace);
        for wanted in soft.filter(|word| !word.ends_with(':')) {
            let wanted = self.answering(&wanted.replace('-', "_"))?;
            self.choose(&wanted)?;
        }
        let parameters = self.parameters.get(&name).cloned().unwrap_or_default();
        let companion = COMPANIONS.iter().find(|(module, _)| *module == name);
        self.chosen.push(Module { load: Load { name, parameters }, path, bytes });
        companion.map_or(Ok(()), |(_, companion)| self.choose(companion))
    }
}
