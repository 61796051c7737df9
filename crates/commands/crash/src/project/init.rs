//! `brownout init`: writes a project file and a starter program that `brownout run` can test.

mod language;

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use brownout_report::{Error as FileError, NextCommand, parse_toml, read_text};
use brownout_sys::{find_program, if_present};

pub use self::language::ProjectLanguage;
use self::language::Starter;
use super::PROJECT_FILE;
use super::file::has_scenario;
use crate::Result;

const FILE_HEADER: &str = "# The crash tests of this project. `brownout run` runs them, and exits with 1 on a finding.\nversion = 1\n";
const SCENARIO: &str = include_str!("../../starters/scenario.toml");

/// Sets up the project in the current directory, and returns the text to print. No file is
/// overwritten: an existing project file only gains a scenario at its end, and only if it has none.
pub fn init(language: Option<ProjectLanguage>) -> Result<String> {
    let path = Path::new(PROJECT_FILE);
    let existing = match if_present(path.symlink_metadata()).map_err(FileError::reading(path))? {
        Some(_) => Some(read_text(path)?),
        None => None,
    };
    let mut next = NextCommand::brownout(["run"]);
    if let Some(text) = &existing
        && has_scenario(text, path)?
    {
        let text = format!("{PROJECT_FILE} already has a scenario, so nothing was written.\n\n");
        return Ok(text + &next.into_text());
    }
    let language = language.unwrap_or_else(|| ProjectLanguage::detect(Path::new(".")));
    let starter = language.starter(Path::new("."));
    let scenario = scenario_text(&starter, language);
    // Appending fails for a file that has, for example, `scenario = {}`.
    let combined = format!("{}\n{scenario}", existing.as_deref().unwrap_or(FILE_HEADER));
    parse_toml::<toml::Table>(&combined, path, false, |_| Ok(()))?;

    let mut text = format!("Language: {}. For another, pass --language.\n\n", language.name());
    for (name, contents) in &starter.files {
        let path = starter.dir.join(name);
        let action = if create_file(&path, contents)? { "wrote " } else { "kept  " };
        text += &format!("  {action} {}\n", path.display());
    }
    // The project file comes last, so that running `init` again completes an interrupted run.
    if existing.is_some() {
        append_lines(path, &format!("\n{scenario}"))?;
        text += &format!("  added  [scenario.starter] to the end of {PROJECT_FILE}\n");
    } else {
        create_file(path, &combined)?;
        text += &format!("  wrote  {PROJECT_FILE}\n");
    }
    text += &format!(
        "\nThe starter saves a counter safely, so it passes as it is. Then replace the two parts of\n\
         {} that are marked YOUR CODE with calls to your own code.\n\n",
        starter.dir.join(starter.files[0].0).display()
    );
    if find_program(starter.tool.as_ref(), Path::new(".")).is_none() {
        next = next.after_step(format!("install {}, which is not on PATH", starter.tool));
    }
    Ok(text + &next.into_text())
}

fn scenario_text(starter: &Starter, language: ProjectLanguage) -> String {
    let run = &starter.run;
    let setup = match &starter.build {
        Some(build) => format!("(cd \"$BROWNOUT_PROJECT\" && {build}) && {run} setup"),
        None => format!("{run} setup"),
    };
    let mut text = SCENARIO.replace("TEST_COMMAND", &language.test_command().join(" "));
    let commands =
        [("SETUP", setup), ("WORKLOAD", format!("{run} write")), ("READ", format!("{run} read"))];
    for (placeholder, command) in commands {
        text = text.replace(&format!("\"{placeholder}\""), &toml::Value::from(command).to_string());
    }
    text
}

/// Writes a new file. Returns false, and writes nothing, if `path` already exists.
fn create_file(path: &Path, contents: &str) -> Result<bool, FileError> {
    let parent = brownout_sys::parent_dir(path);
    fs::create_dir_all(parent).map_err(FileError::writing(parent))?;
    match File::create_new(path) {
        Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => Ok(false),
        file => {
            let written = file.and_then(|mut file| file.write_all(contents.as_bytes()));
            written.map(|()| true).map_err(FileError::writing(path))
        }
    }
}

/// Appends `text` to the file `path`, with the line ends that the file already has.
fn append_lines(path: &Path, text: &str) -> Result<(), FileError> {
    let old = fs::read(path).map_err(FileError::reading(path))?;
    let line_end = match old.iter().position(|byte| b"\r\n".contains(byte)).map(|at| &old[at..]) {
        Some([b'\r', b'\n', ..]) => "\r\n",
        Some([b'\r', ..]) if !old.contains(&b'\n') => "\r",
        _ => "\n",
    };
    let mut file = File::options().append(true).open(path).map_err(FileError::writing(path))?;
    file.write_all(text.replace('\n', line_end).as_bytes()).map_err(FileError::writing(path))
}
