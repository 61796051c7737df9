//! Selects the modules that a guest loads, in dependency order.
//!
//! A kernel package has no `modules.dep`, so dependencies come from each module's `.modinfo`.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use brownout_sys::AtPath;
use object::{Object, ObjectSection};
use walkdir::WalkDir;

use crate::kernel::KernelImage;
use crate::protocol::ModuleSpec;
use crate::{Error, tool};

/// A decompressed kernel module.
pub(crate) struct KernelModule {
    pub(crate) spec: ModuleSpec,
    pub(crate) path: PathBuf,
    pub(crate) bytes: Vec<u8>,
}

/// Finds kernel modules by name, and lists each after the modules that it depends on.
pub(crate) struct ModuleResolver<'a> {
    kernel: &'a KernelImage,
    files: BTreeMap<String, PathBuf>,
    parameters: HashMap<String, String>,
    /// Maps the aliases of the crypto modules to module names. It is built on first use.
    aliases: Option<HashMap<String, String>>,
    visited: Vec<String>,
    pub(crate) load_order: Vec<KernelModule>,
}

fn name_of(path: &Path) -> Option<String> {
    let name = path.file_name()?.to_str()?;
    let mut stems = [".ko", ".ko.xz", ".ko.zst", ".ko.gz"].into_iter();
    Some(stems.find_map(|suffix| name.strip_suffix(suffix))?.replace('-', "_"))
}

/// The keys and values of a module's `.modinfo`.
type ModInfo = Vec<(String, String)>;

/// Returns the decompressed module at `path`, and its `.modinfo`.
fn read(path: &Path) -> Result<(Vec<u8>, ModInfo), Error> {
    let packed = fs::read(path).at(path)?;
    let bytes = tool::decompress(&packed, path)?.unwrap_or(packed);
    let modinfo = object::File::parse(&*bytes).ok().and_then(|elf| {
        Some(String::from_utf8_lossy(elf.section_by_name(".modinfo")?.data().ok()?).into_owned())
    });
    let modinfo = modinfo.ok_or_else(|| Error::NotModule(path.to_owned()))?;
    let pairs = modinfo.split('\0').filter_map(|note| note.split_once('='));
    Ok((bytes, pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()))
}

fn values<'n>(modinfo: &'n [(String, String)], key: &'n str) -> impl Iterator<Item = &'n str> {
    modinfo.iter().filter(move |(name, _)| name == key).map(|(_, value)| value.as_str())
}

impl<'a> ModuleResolver<'a> {
    pub(crate) fn new(kernel: &'a KernelImage) -> Result<Self, Error> {
        let mut files = BTreeMap::new();
        if let Some(root) = &kernel.module_root {
            for entry in WalkDir::new(root).sort_by_file_name() {
                let path = entry.at(root)?.into_path();
                if let Some(name) = name_of(&path) {
                    files.insert(name, path);
                }
            }
        }
        let (parameters, visited, load_order) = Default::default();
        Ok(Self { kernel, files, parameters, aliases: None, visited, load_order })
    }

    /// Registers a `--module` argument, and returns the module's name. A `.ko` file overrides the
    /// kernel's own module of that name.
    pub(crate) fn register(&mut self, given: &str) -> Result<String, Error> {
        let given = given.trim();
        // A file name may contain spaces, so the parameters start at the first space after ".ko".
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

    /// Resolves `name` to a module name, or to an empty string. Ciphers and hashes are requested by
    /// alias.
    fn resolve_alias(&mut self, name: &str) -> Result<String, Error> {
        if self.files.contains_key(name) {
            return Ok(name.to_owned());
        }
        if self.aliases.is_none() {
            // Skip CPU-specific and hardware implementations, which may fail to load.
            let is_generic = |path: &Path| {
                path.parent().is_some_and(|dir| dir.ends_with("crypto"))
                    && !path.iter().any(|part| part == "arch" || part == "drivers")
            };
            let mut aliases = HashMap::new();
            for (module, path) in self.files.iter().filter(|(_, path)| is_generic(path)) {
                for alias in values(&read(path)?.1, "alias") {
                    aliases.insert(alias.replace('-', "_"), module.clone());
                }
            }
            self.aliases = Some(aliases);
        }
        Ok(self.aliases.as_ref().and_then(|aliases| aliases.get(name)).cloned().unwrap_or_default())
    }

    /// Adds module `name` after its dependencies. An unknown name is ignored, because it may be
    /// built in.
    pub(crate) fn add(&mut self, name: &str) -> Result<(), Error> {
        let name = name.replace('-', "_");
        let Some(path) = self.files.get(&name).filter(|_| !self.visited.contains(&name)).cloned()
        else {
            return Ok(());
        };
        self.visited.push(name.clone());
        let (bytes, modinfo) = read(&path)?;
        let magic = values(&modinfo, "vermagic").next().unwrap_or_default();
        let built_for = magic.split(' ').next().unwrap_or_default().to_owned();
        if built_for != self.kernel.release {
            return Err(Error::Vermagic { path, built_for, release: self.kernel.release.clone() });
        }
        for needed in values(&modinfo, "depends").flat_map(|names| names.split(',')) {
            self.add(needed)?;
        }
        let soft = values(&modinfo, "softdep").flat_map(str::split_whitespace);
        for wanted in soft.filter(|word| !word.ends_with(':')) {
            let wanted = self.resolve_alias(&wanted.replace('-', "_"))?;
            self.add(&wanted)?;
        }
        let parameters = self.parameters.get(&name).cloned().unwrap_or_default();
        let is_scsi = name == "scsi_mod";
        self.load_order.push(KernelModule { spec: ModuleSpec { name, parameters }, path, bytes });
        // The SCSI core is useless without the disk driver, but does not declare it as a
        // dependency.
        if is_scsi {
            self.add("sd_mod")?;
        }
        Ok(())
    }
}
