//! The user's commands, which run in a scratch directory and not where they were typed.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use brownout_core::command_line;

const SHELL: &str = "/bin/sh";

/// A program and its arguments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Command(pub(crate) Vec<OsString>);

impl Command {
    /// `argv` as it is. A program such as `./app` is looked for where the user is, if `in_data`
    /// says that the data directory has no such file.
    pub(crate) fn program(argv: &[OsString], in_data: impl Fn(&Path) -> bool) -> Self {
        let mut argv = argv.to_vec();
        if let Some((program, found)) = argv
            .first_mut()
            .and_then(|program| beside_user(program, in_data).map(|found| (program, found)))
        {
            *program = found.into();
        }
        Self(argv)
    }

    /// `script` for the shell, with its first word treated as [`Self::program`] treats a program.
    pub(crate) fn shell(script: &OsStr, in_data: impl Fn(&Path) -> bool) -> Self {
        let anchored = script.to_str().and_then(|script| {
            let first = script.split_whitespace().next()?;
            Some(
                script
                    .replacen(
                        first,
                        &command_line([beside_user(first.as_ref(), in_data)?.to_str()?]),
                        1,
                    )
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
            words.filter(|word| Path::new(word).is_relative() && Path::new(word).is_file());
        local.next().map_or(String::new(), |word| {
            format!(" It runs in the scratch data directory: if {word} means the file where you are, write \"$PWD\"/{word}.")
        })
    }
}

fn beside_user(program: &OsStr, in_data: impl Fn(&Path) -> bool) -> Option<PathBuf> {
    let path = Path::new(program);
    let misplaced = path.is_relative()
        && program.as_encoded_bytes().contains(&b'/')
        && path.is_file()
        && !in_data(path);
    misplaced.then(|| std::path::absolute(path).ok()).flatten()
}

/// How a state is judged. With no check, the built-in rule is used.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Steps {
    pub(crate) recover: Option<Command>,
    pub(crate) check: Option<Command>,
}

impl Steps {
    /// These steps, but for those that `options` give. `tree` is what the workload left.
    pub(crate) fn overridden(
        self,
        options: &crate::CheckOptions,
        tree: &brownout_model::Tree,
    ) -> Self {
        let in_data = |path: &Path| {
            tree.lookup(path.strip_prefix(".").unwrap_or(path).as_os_str().as_encoded_bytes())
                .is_some()
        };
        let given = |script: &Option<OsString>| {
            script.as_deref().map(|script| Command::shell(script, in_data))
        };
        Self {
            recover: given(&options.recover).or(self.recover),
            check: given(&options.check).or(self.check),
        }
    }
}
