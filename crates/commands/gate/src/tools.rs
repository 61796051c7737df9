//! Finds the tools that a gate needs, and holds them to their pins.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use brownout_report::sha256_of;
use brownout_sys::find_program;
use regex::Regex;
use serde::Deserialize;

use crate::Error;
use crate::matchers::{FromText, compile};
use crate::shell::{Place, Shell};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Tool {
    pub(crate) tool: String,
    version: Option<String>,
    /// The arguments that make it print its version.
    version_arguments: Option<Vec<String>>,
    sha256: Option<String>,
    /// A variable that, if it is set, says where the tool is.
    env: Option<String>,
    /// Directories to look in before `PATH`.
    #[serde(default)]
    search: Vec<PathBuf>,
}

impl FromText for Tool {
    fn from_text(text: &str) -> Result<Self, String> {
        Ok(Self { tool: text.to_owned(), ..Self::default() })
    }
}

/// The file that stands for a tool.
pub(crate) struct Found {
    pub(crate) path: PathBuf,
    /// How it was found, and what is known of it.
    pub(crate) account: String,
    /// Whether a variable chose it.
    pub(crate) is_overridden: bool,
    /// How it differs from its pin, which `--unpin` allowed.
    pub(crate) mismatch: Option<String>,
}

/// Whether the first version in `line` is `pin`, or a release that only adds parts to it.
fn is_version(line: &str, pin: &str) -> bool {
    static DOTTED: LazyLock<Regex> = LazyLock::new(|| {
        compile(r"(?-u)\d+(?:\.\d+)+(?:-?(?i:alpha|beta|rc|pre|dev|nightly)[\w.]*)?")
    });
    let pin = pin.strip_prefix('v').unwrap_or(pin);
    match DOTTED.find(line).map(|found| found.as_str()) {
        Some(found) => {
            found == pin
                || !found.contains(char::is_alphabetic)
                    && found.strip_prefix(pin).is_some_and(|rest| rest.starts_with('.'))
        }
        None => line.split_whitespace().any(|word| word == pin),
    }
}

/// The `PATH` that the commands of `place` are given, if it is not ours.
fn own_path(place: &Place) -> Option<&OsString> {
    place.env.iter().rfind(|(name, _)| name == "PATH").map(|(_, path)| path)
}

impl Tool {
    pub(crate) fn named(name: &str) -> Self {
        Self { tool: name.to_owned(), ..Self::default() }
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let is_hash =
            |hash: &String| hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
        if self.tool.is_empty() || self.version.as_deref() == Some("") {
            Err("a tool's name or version is empty. Fill it in".to_owned())
        } else if !self.sha256.iter().all(is_hash) {
            Err(format!(
                "the sha256 of {} is not 64 hexadecimal digits. Take it from sha256sum",
                self.tool
            ))
        } else if self
            .env
            .as_ref()
            .is_some_and(|name| name.is_empty() || name.contains(['=', '\0']))
        {
            Err(format!("the env of {} cannot name a variable", self.tool))
        } else if self.tool.contains('/') && (self.env.is_some() || !self.search.is_empty()) {
            Err(format!(
                "{} is a path, so its commands would not get another. Give a bare name with env or search",
                self.tool
            ))
        } else {
            Ok(())
        }
    }

    /// The file that the commands of `place` would run by its name.
    fn usual(&self, place: &Place) -> Option<PathBuf> {
        match own_path(place).filter(|_| !self.tool.contains('/')) {
            Some(path) => std::env::split_paths(path).find_map(|dir| {
                find_program(place.dir.join(dir).join(&self.tool).as_os_str(), &place.dir)
            }),
            None => find_program(self.tool.as_ref(), &place.dir),
        }
    }

    /// Each file that could be it, and how that was found.
    fn candidates(&self, place: &Place) -> Result<(Vec<(PathBuf, String)>, bool), Error> {
        let root = &place.dir;
        let missing = |places: String| Error::MissingTool { tool: self.tool.clone(), places };
        let set = |name: &String| std::env::var_os(name).filter(|value| !value.is_empty());
        if let Some((name, value)) = self.env.as_ref().and_then(|name| Some((name, set(name)?))) {
            let path = find_program(&value, root)
                .ok_or_else(|| missing(format!("at {value:?}, which ${name} names")))?;
            return Ok((vec![(path, format!("from ${name}"))], true));
        }
        let from_home = |dir: &PathBuf| match (dir.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => root.join(dir),
        };
        let searched = self.search.iter().filter_map(|dir| {
            let path = find_program(from_home(dir).join(&self.tool).as_os_str(), root)?;
            Some((path, format!("by searching {}", dir.display())))
        });
        let how = if self.tool.contains('/') { "by its path" } else { "on PATH" };
        let usual = self.usual(place).map(|path| (path, how.to_owned()));
        let all: Vec<(PathBuf, String)> = searched.chain(usual).collect();
        if all.is_empty() {
            let dirs = self.search.iter().map(|dir| format!(", nor in {dir:?}"));
            let first = if self.tool.contains('/') { "an executable file" } else { "on PATH" };
            return Err(missing(dirs.fold(first.to_owned(), |all, dir| all + &dir)));
        }
        Ok((all, false))
    }

    /// What was seen of `path`, and whether that is as pinned.
    fn inspect(
        &self,
        path: &Path,
        root: &Path,
        shell: &mut Shell,
    ) -> Result<(String, bool), Error> {
        let (mut seen, mut holds) = (String::new(), true);
        if let Some(pin) = &self.sha256 {
            let hash = sha256_of(path).map_err(Error::at(path))?;
            holds = hash.eq_ignore_ascii_case(pin);
            seen += &format!(", with the SHA-256 {hash}");
            seen += &if holds { String::new() } else { format!(" and not {pin}") };
        }
        if let Some(pin) = self.version.as_ref().filter(|_| holds) {
            let asked = self.version_arguments.clone().unwrap_or(vec!["--version".to_owned()]);
            let arguments =
                [path.into()].into_iter().chain(asked.into_iter().map(OsString::from)).collect();
            let said = shell
                .run_to_any_end(r#""$@""#, &Place { arguments, ..Place::new(root) }, false)?
                .excerpt;
            // Its path, which it may print, and its later lines, such as a licence's, have other numbers.
            let said = said.replace(&*path.to_string_lossy(), &self.tool);
            let has_number = |line: &&str| {
                line.as_bytes().windows(2).any(|pair| pair[0].is_ascii_digit() && pair[1] == b'.')
            };
            let line = said.lines().find(has_number).or(said.lines().next()).unwrap_or_default();
            holds = is_version(line, pin);
            seen += &format!(", which says {line:?}");
            seen += &if holds { String::new() } else { format!(" and not {pin}") };
        }
        Ok((seen, holds))
    }

    /// The first candidate that is as pinned. One whose hash is `preferred` comes before the rest.
    pub(crate) fn find(
        &self,
        place: &Place,
        preferred: Option<&str>,
        is_unpinned: bool,
        shell: &mut Shell,
    ) -> Result<Found, Error> {
        let (mut candidates, is_overridden) = self.candidates(place)?;
        if let Some(hash) = preferred {
            let hashes =
                candidates.iter().map(|(path, _)| sha256_of(path).map_err(Error::at(path)));
            let hashes: Vec<String> = hashes.collect::<Result<_, _>>()?;
            let at = hashes.iter().position(|found| found == hash).unwrap_or(0);
            candidates[..=at].rotate_right(1);
        }
        let mut others = Vec::new();
        for (path, how) in candidates {
            let (seen, holds) = self.inspect(&path, &place.dir, shell)?;
            let account = format!("{}, found {how}{seen}", path.display());
            let found =
                Found { mismatch: (!holds).then(|| account.clone()), path, account, is_overridden };
            if holds {
                return Ok(found);
            }
            others.push(found);
        }
        if is_unpinned && !others.is_empty() {
            return Ok(others.swap_remove(0));
        }
        let accounts: Vec<String> = others.into_iter().map(|found| found.account).collect();
        Err(Error::OtherTool { tool: self.tool.clone(), found: accounts.join("; ") })
    }

    /// Makes the commands of `place` get `found` when they ask for this tool, with a link in the directory `bin`.
    pub(crate) fn install(
        &self,
        found: &Found,
        bin: impl FnOnce() -> Result<PathBuf, Error>,
        place: &mut Place,
    ) -> Result<(), Error> {
        place.env.extend(self.env.iter().map(|name| (name.into(), found.path.clone().into())));
        if self.tool.contains('/') || self.usual(place).as_ref() == Some(&found.path) {
            return Ok(());
        }
        let bin = bin()?;
        let link = bin.join(&self.tool);
        std::os::unix::fs::symlink(&found.path, &link).map_err(Error::at(&link))?;
        let own = own_path(place).cloned();
        let mut path = bin.into_os_string();
        path.push(":");
        path.push(own.or_else(|| std::env::var_os("PATH")).unwrap_or_default());
        place.env.push(("PATH".into(), path));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::is_version;

    #[test]
    fn a_pin_names_whole_parts_of_a_version() {
        assert!(!is_version("1.0.0-rc1", "1.0.0") && !is_version("pip 20.0 (python 3.11)", "3.11"));
        assert!(
            is_version("gcc (Debian 12.2.0-14) 12.2.0", "12.2.0")
                && is_version("1.0-rc1", "1.0-rc1")
        );
        assert!(is_version("vale version 3.18.0", "3.18.0") && is_version("v3.18.2", "3.18"));
        assert!(
            !is_version("13.18.0", "3.18.0")
                && !is_version("3.180", "3.18")
                && !is_version("1.3.18", "3.18")
        );
    }
}
