//! Generates man pages and shell completions from the command line's definition.

use std::path::{Path, PathBuf};
use std::{fs, io};

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

use crate::args::Cli;

const NAME: &str = env!("CARGO_BIN_NAME");

/// Why the man pages could not be written.
#[derive(Debug, thiserror::Error)]
#[error("cannot write manual pages in {dir:?}: {cause}. Give a directory that you can write to")]
pub(crate) struct Error {
    dir: PathBuf,
    cause: io::Error,
}

/// The command line without its hidden subcommands, which completions would otherwise offer.
fn visible_commands() -> Command {
    let all = Cli::command();
    Command::new(NAME)
        .version(env!("CARGO_PKG_VERSION"))
        .about(all.get_about().cloned().unwrap_or_default())
        .after_help(all.get_after_help().cloned().unwrap_or_default())
        .subcommand_required(true)
        .disable_help_subcommand(true)
        .subcommands(all.get_subcommands().filter(|command| !command.is_hide_set()).cloned())
}

/// Returns the completion script for `shell`.
pub(crate) fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut visible_commands(), NAME, &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

/// Writes a man page for brownout and each of its subcommands into `dir`, creating it if necessary.
pub(crate) fn write_pages(dir: &Path) -> Result<(), Error> {
    let mut command = visible_commands();
    command.build();
    fs::create_dir_all(dir)
        .and_then(|()| write_page_tree(&command, dir))
        .map_err(|cause| Error { dir: dir.to_owned(), cause })
}

fn write_page_tree(command: &Command, dir: &Path) -> io::Result<()> {
    let page = Man::new(command.clone())
        .title(command.get_display_name().unwrap_or(NAME).to_uppercase())
        // The date is a quoted empty string: roff would drop a bare one and shift the later fields.
        .date("\"\"")
        .source(format!("{NAME} {}", env!("CARGO_PKG_VERSION")))
        .manual("User Commands");
    page.generate_to(dir)?;
    let mut children = command.get_subcommands().filter(|child| !child.is_hide_set());
    children.try_for_each(|child| write_page_tree(child, dir))
}
