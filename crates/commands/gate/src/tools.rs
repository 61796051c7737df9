//! Finds the tools that a gate needs, and checks them against their pinned version or hash.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use brownout_base::ensure;
use brownout_report::{LazyRegex, sha256_of};
use brownout_sys::{AtPath, find_program};
use serde::Deserialize;

use crate::Error;
use crate::matchers::FromShorthand;
use crate::shell::{ShellContext, ShellRunner};

/// An entry in a gate's `needs`: a program, where to look for it, and what it is pinned to.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct ToolSpec {
    pub(crate) tool: String,
    version: Option<String>,
    /// The arguments that make the tool print its version. The default is `--version`.
    version_arguments: Option<Vec<String>>,
    sha256: Option<String>,
    /// An environment variable that gives the tool's path when it is set.
    env: Option<String>,
    /// Directories to look in before `PATH`.
    #[serde(default)]
    search: Vec<PathBuf>,
}

impl FromShorthand for ToolSpec {
    fn from_shorthand(text: &str) -> Result<Self, String> {
        Ok(Self::named(text))
    }
}

/// The executable that was chosen for a tool that a gate needs.
pub(crate) struct ResolvedTool {
    pub(crate) path: PathBuf,
    /// For the report: the path, how it was found, and its version or hash.
    pub(crate) description: String,
    /// Whether the tool's `env` variable selected this executable.
    pub(crate) is_overridden: bool,
    /// False if the executable differs from its pin, which only `--unpin` allows.
    pub(crate) matches_pin: bool,
}

/// Whether the first version number in `line` matches `pin`. The pin `3.18` also matches `3.18.2`,
/// but not a pre-release.
fn matches_version(line: &str, pin: &str) -> bool {
    static DOTTED: LazyRegex =
        LazyRegex::new(r"(?-u)\d+(?:\.\d+)+(?:-?(?i:alpha|beta|rc|pre|dev|nightly)[\w.]*)?");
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

/// The `PATH` that `context` sets for its commands, if it overrides brownout's own.
fn path_override(context: &ShellContext) -> Option<&OsString> {
    context.env.iter().rfind(|(name, _)| name == "PATH").map(|(_, path)| path)
}

impl ToolSpec {
    pub(crate) fn named(name: &str) -> Self {
        Self { tool: name.to_owned(), ..Self::default() }
    }

    pub(crate) fn validate(&self) -> Result<(), String> {
        let Self { tool, version, sha256, env, search, .. } = self;
        let is_hash =
            |hash: &String| hash.len() == 64 && hash.bytes().all(|it| it.is_ascii_hexdigit());
        ensure!(
            !tool.is_empty() && version.as_deref() != Some(""),
            "a tool's name or version is empty. Give it a value"
        );
        ensure!(
            sha256.iter().all(is_hash),
            "the sha256 of {tool} is not 64 hexadecimal digits. Take it from sha256sum"
        );
        ensure!(
            env.iter().all(|name| !name.is_empty() && !name.contains(['=', '\0'])),
            "the `env` of {tool} is not a valid name for an environment variable"
        );
        ensure!(
            !tool.contains('/') || env.is_none() && search.is_empty(),
            "{tool} is a path, so `env` and `search` cannot redirect it. Give a bare program name to use them"
        );
        Ok(())
    }

    /// The executable that a command in `context` would get by using the tool's name.
    fn find_on_path(&self, context: &ShellContext) -> Option<PathBuf> {
        match path_override(context).filter(|_| !self.tool.contains('/')) {
            Some(path) => std::env::split_paths(path).find_map(|dir| {
                find_program(context.dir.join(dir).join(&self.tool).as_os_str(), &context.dir)
            }),
            None => find_program(self.tool.as_ref(), &context.dir),
        }
    }

    /// The executables that could be this tool, each with how it was found, and whether the tool's
    /// `env` variable chose them.
    fn candidates(&self, context: &ShellContext) -> Result<(Vec<(PathBuf, String)>, bool), Error> {
        let root = &context.dir;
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
        let on_path = self.find_on_path(context).map(|path| (path, how.to_owned()));
        let all: Vec<(PathBuf, String)> = searched.chain(on_path).collect();
        if all.is_empty() {
            let dirs: String = self.search.iter().map(|dir| format!(", nor in {dir:?}")).collect();
            let first = if self.tool.contains('/') { "an executable file" } else { "on PATH" };
            return Err(missing(format!("{first}{dirs}")));
        }
        Ok((all, false))
    }

    /// Describes the hash and version of the executable at `path`, and says whether they match the
    /// pin.
    fn inspect(
        &self,
        path: &Path,
        root: &Path,
        shell: &mut ShellRunner,
    ) -> Result<(String, bool), Error> {
        let (mut details, mut matches_pin) = (String::new(), true);
        if let Some(pin) = &self.sha256 {
            let hash = sha256_of(path).at(path)?;
            matches_pin = hash.eq_ignore_ascii_case(pin);
            details += &format!(", with the SHA-256 {hash}");
            details += &if matches_pin { String::new() } else { format!(" instead of {pin}") };
        }
        if let Some(pin) = self.version.as_ref().filter(|_| matches_pin) {
            let mut context = ShellContext::new(root).with_arguments([path]);
            match &self.version_arguments {
                Some(arguments) => context.arguments.extend(arguments.iter().map(OsString::from)),
                None => context.arguments.push("--version".into()),
            }
            let output = shell.run_unchecked(r#""$@""#, &context, false)?.excerpt;
            // Ignore digits in the tool's own path and on later lines, such as a licence notice.
            let output = output.replace(&*path.to_string_lossy(), &self.tool);
            let has_number = |line: &&str| {
                line.as_bytes().windows(2).any(|pair| pair[0].is_ascii_digit() && pair[1] == b'.')
            };
            let line =
                output.lines().find(has_number).or(output.lines().next()).unwrap_or_default();
            matches_pin = matches_version(line, pin);
            details += &format!(", whose version line is {line:?}");
            details += &if matches_pin { String::new() } else { format!(" instead of {pin}") };
        }
        Ok((details, matches_pin))
    }

    /// The first candidate that matches the pin. A candidate with the `preferred` hash is tried
    /// first.
    pub(crate) fn find(
        &self,
        context: &ShellContext,
        preferred: Option<&str>,
        is_unpinned: bool,
        shell: &mut ShellRunner,
    ) -> Result<ResolvedTool, Error> {
        let (mut candidates, is_overridden) = self.candidates(context)?;
        if let Some(hash) = preferred {
            let hashes = candidates.iter().map(|(path, _)| sha256_of(path).at(path));
            let hashes: Vec<String> = hashes.collect::<Result<_, _>>()?;
            let at = hashes.iter().position(|resolved| resolved == hash).unwrap_or(0);
            candidates[..=at].rotate_right(1);
        }
        let mut others = Vec::new();
        for (path, how) in candidates {
            let (details, matches_pin) = self.inspect(&path, &context.dir, shell)?;
            let description = format!("{}, found {how}{details}", path.display());
            let resolved = ResolvedTool { matches_pin, path, description, is_overridden };
            if matches_pin {
                return Ok(resolved);
            }
            others.push(resolved);
        }
        if is_unpinned && !others.is_empty() {
            return Ok(others.swap_remove(0));
        }
        let descriptions: Vec<String> =
            others.into_iter().map(|resolved| resolved.description).collect();
        Err(Error::PinMismatch { tool: self.tool.clone(), found: descriptions.join("; ") })
    }

    /// Makes commands in `context` run `resolved` when they use the tool's name. If `PATH` would
    /// find something else, a symlink is added in the directory that `bin` returns.
    pub(crate) fn install(
        &self,
        resolved: &ResolvedTool,
        bin: impl FnOnce() -> Result<PathBuf, Error>,
        context: &mut ShellContext,
    ) -> Result<(), Error> {
        if let Some(name) = &self.env {
            context.env.push((name.into(), resolved.path.clone().into()));
        }
        if self.tool.contains('/') || self.find_on_path(context).as_ref() == Some(&resolved.path) {
            return Ok(());
        }
        let bin = bin()?;
        let link = bin.join(&self.tool);
        std::os::unix::fs::symlink(&resolved.path, &link).at(&link)?;
        let overridden = path_override(context).cloned();
        let mut path = bin.into_os_string();
        path.push(":");
        path.push(overridden.or_else(|| std::env::var_os("PATH")).unwrap_or_default());
        context.env.push(("PATH".into(), path));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::matches_version;

    #[test]
    fn a_pin_matches_whole_components_of_a_version() {
        assert!(
            !matches_version("1.0.0-rc1", "1.0.0")
                && !matches_version("pip 20.0 (python 3.11)", "3.11")
        );
        assert!(
            matches_version("gcc (Debian 12.2.0-14) 12.2.0", "12.2.0")
                && matches_version("1.0-rc1", "1.0-rc1")
        );
        assert!(
            matches_version("vale version 3.18.0", "3.18.0") && matches_version("v3.18.2", "3.18")
        );
        assert!(
            !matches_version("13.18.0", "3.18.0")
                && !matches_version("3.180", "3.18")
                && !matches_version("1.3.18", "3.18")
        );
    }
}
