//! Manual pages and shell completions, both made from the command line's definition.

use std::path::{Path, PathBuf};
use std::{fs, io};

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

use crate::args::Cli;

const NAME: &str = env!("CARGO_BIN_NAME");

/// Why the pages were not written.
#[derive(Debug, thiserror::Error)]
#[error("cannot write manual pages in {dir:?}: {cause}. Name a directory that you may write in")]
pub(crate) struct Error {
    dir: PathBuf,
    cause: io::Error,
}

/// The command line without the subcommands that are hidden, which completions would offer.
fn visible() -> Command {
    let all = Cli::command();
    Command::new(NAME)
        .version(env!("CARGO_PKG_VERSION"))
        .about(all.get_about().cloned().unwrap_or_default())
        .after_help(all.get_after_help().cloned().unwrap_or_default())
        .subcommand_required(true)
        .disable_help_subcommand(true)
        .subcommands(all.get_subcommands().filter(|command| !command.is_hide_set()).cloned())
}

/// The script that has `shell` complete brownout's arguments.
pub(crate) fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut visible(), NAME, &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

/// Writes a page for brownout and for each of its subcommands in `dir`, which it makes if need be.
pub(crate) fn write_pages(dir: &Path) -> Result<(), Error> {
    let mut command = visible();
    command.build();
    fs::create_dir_all(dir)
        .and_then(|()| write_family(&command, dir))
        .map_err(|cause| Error { dir: dir.to_owned(), cause })
}

fn write_family(command: &Command, dir: &Path) -> io::Result<()> {
    let page = Man::new(command.clone())
        .title(command.get_display_name().unwrap_or(NAME).to_uppercase())
        // An empty argument is dropped, and those after it would move up.
        .date("\"\"")
        .source(format!("{NAME} {}", env!("CARGO_PKG_VERSION")))
        .manual("User Commands");
    page.generate_to(dir)?;
    let mut children = command.get_subcommands().filter(|child| !child.is_hide_set());
    children.try_for_each(|child| write_family(child, dir))
}
