//! Installs git's pre-push hook, which runs the gates.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use brownout_base::{Check, Status};
use brownout_report::Run;
use brownout_sys::AtPath;

use crate::error::if_present;
use crate::shell::ShellRunner;
use crate::tree::git_root;
use crate::{Error, GateLane, GateOptions};

/// The hook's default time budget. A remote drops a push that stays idle for too long.
const DEFAULT_BUDGET: &str = "400s";

/// The hook's text up to its command. It also identifies a hook that brownout wrote, so changing it
/// would make existing hooks look foreign.
const HOOK_PREFIX: &str = r#"#!/bin/sh
# Written by brownout gate --install-hook. BROWNOUT_SKIP=NAME,.. skips gates, and says so.
git diff --quiet HEAD -- || echo "The gates judge the working tree, which has changes that are not pushed." >&2
exec "#;

fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into_owned()
}

/// The shell command that runs the gates that `options` select. git runs hooks in `top`, the root
/// of the work tree.
fn hook_command(options: &GateOptions, top: &Path) -> Result<String, Error> {
    let file = std::path::absolute(&options.config).at(&options.config)?;
    let dir = file.with_file_name("").canonicalize().at(&file)?;
    let config = dir.strip_prefix(top).unwrap_or(&dir).join(file.file_name().unwrap_or_default());
    let own_binary = std::env::current_exe().at("/proc/self/exe".as_ref())?;
    let lane = options.lane.or(options.names.is_empty().then_some(GateLane::Quick));
    let budget = options
        .budget
        .map_or(DEFAULT_BUDGET.to_owned(), |time| humantime::format_duration(time).to_string());
    let mut words = vec![own_binary.display().to_string(), "gate".to_owned()];
    words.push(format!("--config={}", config.display()));
    words.extend(lane.map(|lane| format!("--lane={}", lane.name())));
    words.push(format!("--budget={budget}"));
    words.extend(options.exclude.iter().map(|glob| format!("--exclude={glob}")));
    words.extend(options.unpin.iter().map(|tool| format!("--unpin={tool}")));
    if options.deny_warnings {
        words.push("--deny-warnings".to_owned());
    }
    words.extend(options.names.iter().cloned());
    let words: Vec<String> = words.iter().map(|word| quoted(word)).collect();
    Ok(words.join(" ") + r#" ${BROWNOUT_SKIP:+--exclude "$BROWNOUT_SKIP"}"#)
}

/// Whether `hook` is one that brownout wrote, with no line added.
fn is_ours(hook: &[u8]) -> bool {
    let command = hook.strip_prefix(HOOK_PREFIX.as_bytes());
    command.is_some_and(|command| !command.trim_ascii_end().contains(&b'\n'))
}

pub(crate) fn install(
    options: &GateOptions,
    root: &Path,
    shell: &mut ShellRunner,
    run: &Run,
) -> Result<(), Error> {
    let top = git_root(root)?.ok_or_else(|| Error::NoRepository(root.to_owned()))?;
    let (hooks, line) = (shell.git_path(top, "hooks")?, hook_command(options, top)?);
    let path = hooks.join("pre-push");
    let old = if_present(&path, path.symlink_metadata())?;
    if let Some(metadata) = &old
        && !(metadata.is_file() && is_ours(&fs::read(&path).at(&path)?))
    {
        return Err(Error::ForeignHook { path, line: line + " || exit" });
    }
    let write = || {
        fs::create_dir_all(&hooks)?;
        let mut file =
            fs::File::options().write(true).truncate(true).create_new(old.is_none()).open(&path)?;
        file.write_all(format!("{HOOK_PREFIX}{line}\n").as_bytes())?;
        file.set_permissions(fs::Permissions::from_mode(0o755))
    };
    write().at(&path)?;
    let done = if old.is_some() { "updated" } else { "installed" };
    let message = format!("the hook {} was {done}", path.display());
    run.check(Check::new("hook", Status::Pass, message).note("it runs", line));
    Ok(())
}
