//! What `brownout crash` needs of a machine, each tried for real.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use brownout_base::{Check, Status, WarningKind};
use brownout_dirtree::{Ownership, snapshot};
use brownout_explore::Performance;
use brownout_model::Mode;
use brownout_process::KeeperError;
use brownout_report::Run;

use crate::Error;
use crate::capture::set_up;
use crate::command::{Command, Finder};
use crate::scenario::Scenario;
use crate::site::Site;
use crate::worker::Worker;

const LIMIT: Duration = Duration::from_secs(30);

/// Reports each need. One that stops `crash` is could-not-run, and one that slows it is a warning.
pub fn doctor(scratch: Option<&Path>, run: &Run) -> Result<(), Error> {
    let report = |id: &str, result: Result<String, String>, otherwise: Status| {
        let (status, message) =
            result.map_or_else(|remedy| (otherwise, remedy), |message| (Status::Pass, message));
        let check = Check::new(format!("doctor/{id}"), status, message);
        run.check(match status {
            Status::Warn => check.into_warning(WarningKind::Information),
            _ => check,
        });
        status == Status::Pass
    };
    let site = Site::new(scratch)?;
    let place = site.data().ancestors().nth(2).unwrap_or(site.data()).display();
    let room = site.require_room().map(|()| format!("scratch space can be made in {place}"));
    let mut ready = report("scratch", room.map_err(|error| error.to_string()), Status::CouldNotRun);

    let workload = Command(vec![
        brownout_sys::own_program().map_err(Error::OwnProgram)?.into(),
        "--version".into(),
    ]);
    let mut scenario = Scenario { workload, data: site.data().to_owned(), ..Scenario::default() };
    let shell = set_up(
        &site,
        &scenario,
        &Command::shell("exit 0".as_ref(), Finder { home: None, in_data: &|_| true }),
        LIMIT,
    );
    let shell = shell.map(|()| {
        "commands can be run with /bin/sh, and ended with all their descendants".to_owned()
    });
    ready &= report(
        "shell",
        shell.map_err(|error| format!("{error}. Install a POSIX shell: `apt-get install dash`")),
        Status::CouldNotRun,
    );

    let record = || {
        let start = snapshot(site.data(), Ownership::Ours, &mut site.spool())?;
        Worker::in_place(&site, &scenario)?.0.perform(start, Stdio::null(), Mode::First, LIMIT)
    };
    let traced = match record() {
        Ok(Performance { recording, failure: None, .. }) if !recording.trace.ops.is_empty() => {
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
        let isolated = match Worker::isolated(&site, &scenario, 0) {
            Ok(_) => Ok(format!("{what} can be checked on all cores: {kind} namespaces work")),
            Err(Error::Keeper(KeeperError::Refused(cause))) => Err(format!(
                "{what} will be checked one at a time: {kind} namespaces are refused ({cause}). {}",
                namespace_remedy()
            )),
            Err(error) => Err(error.to_string()),
        };
        report(id, isolated, Status::Warn);
        scenario.need_port()?;
    }
    run.note(
        "crash",
        if ready {
            "this machine can run crash, replay and demo"
        } else {
            "this machine cannot run crash, replay or demo yet"
        },
    );
    Ok(())
}

fn namespace_remedy() -> String {
    let switches = [
        ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
        ("kernel.unprivileged_userns_clone", "0", "1"),
        ("user.max_user_namespaces", "0", "10000"),
    ];
    let is_set = |name: &str, to: &str| {
        std::fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")))
            // brownout: allow(error-as-fact) it only chooses a hint
            .is_ok_and(|value| value.trim() == to)
    };
    match switches.iter().find(|(name, off, _)| !brownout_sys::is_root() && is_set(name, off)) {
        Some((name, _, on)) => format!("To allow them: `sudo sysctl {name}={on}`"),
        None => "In a container, allow them with `docker run --cap-add SYS_ADMIN --security-opt apparmor=unconfined`".to_owned(),
    }
}
