//! The user's commands, which run in a scratch directory and not where they were typed.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use brownout_model::Tree;
use brownout_report::command_line;

use crate::CheckOptions;

const SHELL: &str = "/bin/sh";

/// A program and its arguments.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Command(pub(crate) Vec<OsString>);

impl Command {
    /// `argv` as it is, but for a program that `finder` knows to be elsewhere.
    pub(crate) fn program(argv: &[OsString], finder: Finder<'_>) -> Self {
        let program =
            argv.first().map(|program| finder.find(program).map_or(program.clone(), Into::into));
        Self(program.into_iter().chain(argv.iter().skip(1).cloned()).collect())
    }

    /// `script` for the shell, with its first word treated as [`Self::program`] treats a program.
    pub(crate) fn shell(script: &OsStr, finder: Finder<'_>) -> Self {
        let anchored = script.to_str().and_then(|script| {
            let first = script.split_whitespace().next()?;
            Some(
                script
                    .replacen(first, &command_line([finder.find(first.as_ref())?.to_str()?]), 1)
                    .into(),
            )
        });
        Self(vec![SHELL.into(), "-c".into(), anchored.unwrap_or_else(|| script.to_owned())])
    }

    /// The command as the user would type it.
    pub(crate) fn display(&self) -> String {
        match self.0.as_slice() {
            [shell, _, script] if shell == SHELL => script.to_string_lossy().into_owned(),
            argv => command_line(
                argv.iter()
                    .map(|word| word.to_string_lossy())
                    .collect::<Vec<_>>()
                    .iter()
                    .map(AsRef::as_ref),
            ),
        }
    }

    /// Advice for a command that failed and names a file which is where the user is.
    ///
    /// Arguments are never redirected there as a program is: one could be the user's real data.
    pub(crate) fn path_hint(&self) -> String {
        let words = self.0.iter().flat_map(|word| {
            word.to_str().unwrap_or("").split(|c: char| c.is_whitespace() || "'\"<;".contains(c))
        });
        let mut local =
            // brownout: allow(exists) it only adds a hint
            words.filter(|word| Path::new(word).is_relative() && Path::new(word).is_file());
        local.next().map_or(String::new(), |word| {
            format!(" It runs in the scratch data directory: if {word} means the file where you are, write \"$PWD\"/{word}.")
        })
    }
}

/// Finds a program such as `./app` where the user is, if the data directory has no such file.
#[derive(Clone, Copy)]
pub(crate) struct Finder<'a> {
    /// Where the user is, if not in the working directory.
    pub(crate) home: Option<&'a Path>,
    pub(crate) in_data: &'a dyn Fn(&Path) -> bool,
}

impl Finder<'_> {
    fn find(self, program: &OsStr) -> Option<PathBuf> {
        let (path, found) = (Path::new(program), self.home.unwrap_or(Path::new("")).join(program));
        let misplaced = path.is_relative()
            && program.as_encoded_bytes().contains(&b'/')
            && found.is_file()
            && !(self.in_data)(path);
        misplaced.then(|| std::path::absolute(found).ok()).flatten()
    }
}

/// A server, and what says that it is ready.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Server {
    pub(crate) serve: Command,
    pub(crate) ready: Command,
}

impl Server {
    pub(crate) fn new((serve, ready): &(OsString, OsString), finder: Finder<'_>) -> Self {
        Self { serve: Command::shell(serve, finder), ready: Command::shell(ready, finder) }
    }
}

/// How a state is judged. With no check, the built-in rule is used.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Steps {
    pub(crate) recover: Option<Command>,
    pub(crate) server: Option<Server>,
    pub(crate) check: Option<Command>,
    /// Globs for the types of refusal that are acceptable.
    pub(crate) refusals: Vec<String>,
}

impl Steps {
    /// Whether anything is done to a state before it is checked.
    pub(crate) fn recovers(&self) -> bool {
        self.recover.is_some() || self.server.is_some()
    }

    /// These steps, but for those that `options` give. `tree` is what the workload left.
    pub(crate) fn overridden(
        self,
        options: &CheckOptions,
        home: Option<&Path>,
        tree: &Tree,
    ) -> Self {
        let in_data = |path: &Path| {
            tree.lookup(path.strip_prefix(".").unwrap_or(path).as_os_str().as_encoded_bytes())
                .is_some()
        };
        let finder = Finder { home, in_data: &in_data };
        let given = |script: &Option<OsString>| {
            script.as_deref().map(|script| Command::shell(script, finder))
        };
        Self {
            recover: given(&options.recover).or(self.recover),
            server: options
                .server
                .as_ref()
                .map(|server| Server::new(server, finder))
                .or(self.server),
            check: given(&options.check).or(self.check),
            refusals: if options.refusals.is_empty() {
                self.refusals
            } else {
                options.refusals.clone()
            },
        }
    }
}
