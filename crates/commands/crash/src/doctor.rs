//! The part of `brownout doctor` that tests what `brownout crash` needs from the machine.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use brownout_base::{Check, Status, WarningKind};
use brownout_explore::WorkloadRun;
use brownout_model::RecorderFaultMode;
use brownout_process::ReaperError;
use brownout_report::Run;

use crate::command::{ProgramResolver, UserCommand};
use crate::recording::run_setup;
use crate::runner::CommandRunner;
use crate::scenario::Scenario;
use crate::workspace::CrashWorkspace;
use crate::{Error, Result};

const TIMEOUT: Duration = Duration::from_secs(30);

/// Tests each requirement of `crash`. A missing one is could-not-run if it stops `crash` from
/// working, and a warning if it only makes `crash` slower.
pub fn doctor(scratch: Option<&Path>, run: &Run) -> Result<()> {
    let report = |id: &str, result: Result<String, String>, on_failure: Status| {
        let (status, message) =
            result.map_or_else(|remedy| (on_failure, remedy), |message| (Status::Pass, message));
        let check = Check::new(format!("doctor/{id}"), status, message);
        run.check(check.with_warning_kind(WarningKind::Information));
        status == Status::Pass
    };
    let workspace = CrashWorkspace::new(scratch)?;
    let parent = workspace.data_dir().ancestors().nth(2).unwrap_or(workspace.data_dir()).display();
    let space = match workspace.require_free_space() {
        Ok(()) => Ok(format!("scratch space can be created in {parent}")),
        Err(error) => Err(error.to_string()),
    };
    let mut ready = report("scratch", space, Status::CouldNotRun);

    let program = std::env::current_exe().map_err(Error::OwnProgram)?;
    let workload = UserCommand(vec![program.into(), "--version".into()]);
    let mut scenario =
        Scenario { workload, data_dir: workspace.data_dir().to_owned(), ..Scenario::default() };
    let exit = ProgramResolver { base_dir: None, in_data: &|_| true }.shell("exit 0".as_ref());
    let shell = match run_setup(&workspace, &scenario, &exit, TIMEOUT) {
        Ok(()) => {
            Ok("commands can be run with /bin/sh, and killed with all their descendants".into())
        }
        Err(error) => Err(format!("{error}. Install a POSIX shell: `apt-get install dash`")),
    };
    ready &= report("shell", shell, Status::CouldNotRun);

    let record = || {
        let start = workspace.snapshot(workspace.data_dir())?;
        let mut runner = CommandRunner::in_place(&workspace, &scenario)?;
        runner.record_workload(start, Stdio::null(), RecorderFaultMode::Baseline, TIMEOUT)
    };
    let traced = match record() {
        Ok((WorkloadRun { recording, failure: None, .. }, _))
            if !recording.trace.ops.is_empty() =>
        {
            Ok("programs can be recorded: ptrace, seccomp and a terminal all work".to_owned())
        }
        Ok(_) => Err(
            "a traced program could not be recorded. Linux 5.3 or later is needed: see `uname -r`"
                .to_owned(),
        ),
        Err(error) => Err(error.to_string()),
    };
    ready &= report("recording", traced, Status::CouldNotRun);

    for (id, what, kind) in [("namespaces", "states", "mount"), ("network", "servers", "network")] {
        let isolated = match CommandRunner::isolated(&workspace, &scenario, 0) {
            Ok(_) => Ok(format!("{what} can be checked on all cores: {kind} namespaces work")),
            Err(Error::Reaper(ReaperError::RequestFailed(cause))) => Err(format!(
                "{what} will be checked one at a time: {kind} namespaces are not permitted ({cause}). {}",
                namespace_remedy()
            )),
            Err(error) => Err(error.to_string()),
        };
        report(id, isolated, Status::Warn);
        scenario.allocate_port()?;
    }
    let reboots = match CommandRunner::in_place(&workspace, &scenario)?.reboot_refusal() {
        None => Ok("a recovery gets a new boot id, and no shared memory from before".to_owned()),
        Some(cause) => Err(format!(
            "reboots cannot be simulated ({cause}), so a program that reads the boot id cannot be tested. {}",
            namespace_remedy()
        )),
    };
    report("reboot", reboots, Status::Warn);
    let ability = if ready {
        "can run crash, replay and demo"
    } else {
        "cannot run crash, replay or demo yet"
    };
    run.note("crash", format!("this machine {ability}"));
    Ok(())
}

/// Suggests how to enable unprivileged namespaces on this machine.
pub(crate) fn namespace_remedy() -> String {
    let sysctls = [
        ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
        ("kernel.unprivileged_userns_clone", "0", "1"),
        ("user.max_user_namespaces", "0", "10000"),
    ];
    let is_set = |name: &str, to: &str| {
        std::fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")))
            // brownout: allow(error-as-fact) it only chooses a hint
            .is_ok_and(|value| value.trim() == to)
    };
    match sysctls.iter().find(|(name, off, _)| !brownout_sys::is_root() && is_set(name, off)) {
        Some((name, _, on)) => format!("To allow them: `sudo sysctl {name}={on}`"),
        None => "In a container, allow them with `docker run --cap-add SYS_ADMIN --security-opt apparmor=unconfined`".to_owned(),
    }
}
