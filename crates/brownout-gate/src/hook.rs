//! Installs the pre-push hook.

use std::fs;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use brownout_core::{Check, Run, Status};

use crate::error::if_present;
use crate::shell::Shell;
use crate::tree::repository;
use crate::{Error, GateOptions, Lane};

/// A remote drops a push that idles for long, so a hook has a budget even if the configuration has none.
const BUDGET: &str = "400s";

fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into_owned()
}

/// The command that runs the gates which `options` choose. git runs a hook at the `top` of its tree.
fn command(options: &GateOptions, top: &Path) -> Result<String, Error> {
    let file = std::path::absolute(&options.config).map_err(Error::at(&options.config))?;
    let dir = file.with_file_name("").canonicalize().map_err(Error::at(&file))?;
    let config = dir.strip_prefix(top).unwrap_or(&dir).join(file.file_name().unwrap_or_default());
    let own = brownout_sys::own_program().map_err(Error::at("/proc/self/exe".as_ref()))?;
    let lane = options.lane.or(options.names.is_empty().then_some(Lane::Quick));
    let budget = options
        .budget
        .map_or(BUDGET.to_owned(), |time| humantime::format_duration(time).to_string());
    let mut words = vec![
        own.display().to_string(),
        "gate".to_owned(),
        format!("--config={}", config.display()),
    ];
    words.extend(lane.map(|lane| format!("--lane={}", lane.name())));
    words.push(format!("--budget={budget}"));
    words.extend(options.exclude.iter().map(|glob| format!("--exclude={glob}")));
    words.extend(options.unpin.iter().map(|tool| format!("--unpin={tool}")));
    words.extend(options.names.iter().cloned());
    let words: Vec<String> = words.iter().map(|word| quoted(word)).collect();
    Ok(words.join(" ") + r#" ${BROWNOUT_SKIP:+--exclude "$BROWNOUT_SKIP"}"#)
}

pub(crate) fn install(
    options: &GateOptions,
    root: &Path,
    shell: &mut Shell,
    run: &Run,
) -> Result<(), Error> {
    let top = repository(root)?.ok_or_else(|| Error::NoRepository(root.to_owned()))?;
    let (hooks, line) = (shell.git_path(top, &["--git-path", "hooks"])?, command(options, top)?);
    let path = hooks.join("pre-push");
    let text = format!(
        "#!/bin/sh\n# Written by brownout gate --install-hook. BROWNOUT_SKIP=NAME,.. skips gates, and says so.\nexec {line}\n"
    );
    let write = || {
        fs::create_dir_all(&hooks)?;
        fs::File::options()
            .write(true)
            .create_new(true)
            .mode(0o755)
            .open(&path)?
            .write_all(text.as_bytes())
    };
    let done = match write() {
        Ok(()) => "installed",
        Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => {
            return Err(Error::at(&path)(error));
        }
        Err(_) if if_present(&path, fs::read(&path))?.is_some_and(|old| old == text.as_bytes()) => {
            "already installed"
        }
        Err(_) => return Err(Error::OtherHook { path, line: line + " || exit" }),
    };
    run.check(
        Check::new("hook", Status::Pass, format!("{} is {done}", path.display()))
            .note("it runs", line),
    );
    Ok(())
}
