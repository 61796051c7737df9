//! `brownout crash`, from its options to its findings.

use std::ffi::OsString;
use std::path::Path;

use brownout_core::{Evidence, Run};
use brownout_model::{Budget, Rules, Timeline};

use crate::capture::{capture, copy_in, set_up};
use crate::command::{Command, Steps};
use crate::examine::{Plan, Voice, examine};
use crate::site::Site;
use crate::stored::{self, Scenario};
use crate::{CrashOptions, Error, Subject};

/// Records the workload, or opens an earlier recording, and reports what a power loss does to it.
pub fn crash(options: &CrashOptions, run: &Run) -> Result<(), Error> {
    let voice = Voice { run, prefix: "crash" };
    voice.count("states_checked_count", 0);
    let (site, timeline, mut scenario) = match &options.subject {
        Subject::Workload(argv) => record(argv, options, voice)?,
        Subject::Trace(dir) => reopen(dir, options, voice)?,
    };
    scenario.steps =
        scenario.steps.overridden(&options.checking, &timeline.tree_at(timeline.end()));
    scenario.rules.model = options.model.unwrap_or(scenario.rules.model);
    scenario.rules.stale_garbage |= options.stale_garbage;
    let stored_already = run.has_evidence();
    if stored_already {
        stored::save(&run.evidence_dir()?, &timeline, &scenario)?;
    }
    let budget = Budget { states: options.max_states, seed: options.seed };
    let plan = Plan {
        steps: &scenario.steps,
        rules: scenario.rules,
        budget,
        jobs: options.jobs,
        timeout: options.checking.timeout,
    };
    let findings = examine(&site, &timeline, plan, voice)?.unwrap_or_default();
    let stored = match findings.is_empty() || stored_already {
        true => Ok(()),
        false => run
            .evidence_dir()
            .map_err(Error::from)
            .and_then(|dir| stored::save(&dir, &timeline, &scenario)),
    };
    // A failure is still a failure if there is nowhere to keep it.
    for mut finding in findings {
        finding.finding = finding.finding.filter(|_| stored.is_ok());
        voice.check(finding);
    }
    stored
}

fn record(
    argv: &[OsString],
    options: &CrashOptions,
    voice: Voice<'_>,
) -> Result<(Site, Timeline, Scenario), Error> {
    let site = Site::new(options.checking.scratch.as_deref())?;
    let in_data = |path: &Path| site.data().join(path).exists();
    if let Some(from) = &options.from {
        copy_in(&site, from)?;
    }
    if let Some(setup) = &options.setup {
        set_up(&site, &Command::shell(setup, in_data), options.workload_timeout)?;
    }
    let workload = Command::program(argv, in_data);
    let program =
        workload.0.first().and_then(|program| brownout_sys::find_program(program, site.data()));
    // It may be executable and not readable, or not there, which recording will report.
    let program_sha256 = program.and_then(|path| brownout_core::sha256_of(&path).ok());
    let (timeline, caveats) = capture(&site, &workload, options.workload_timeout, voice)?;
    let scenario = Scenario {
        workload,
        program_sha256,
        data: site.data().to_owned(),
        caveats,
        steps: Steps::default(),
        rules: Rules::default(),
    };
    Ok((site, timeline, scenario))
}

fn reopen(
    dir: &Path,
    options: &CrashOptions,
    voice: Voice<'_>,
) -> Result<(Site, Timeline, Scenario), Error> {
    let run = voice.run;
    let (timeline, mut scenario) = stored::load(&Evidence::open(dir)?)?;
    let site = scenario.site(&timeline, options.checking.scratch.as_deref())?;
    scenario.data = site.data().to_owned();
    run.note(
        "trace",
        format!("{} operations recorded from {}", timeline.end().0, scenario.workload.display()),
    );
    scenario.caveats.iter().for_each(|caveat| caveat.report(voice));
    if options.setup.is_some() || options.from.is_some() {
        run.note("trace", "it holds its own starting tree, so --setup and --from are not used");
    }
    for (step, given, stored) in [
        ("recovery", &options.checking.recover, &scenario.steps.recover),
        ("check", &options.checking.check, &scenario.steps.check),
    ] {
        if let (None, Some(command)) = (given, stored) {
            run.note(step, format!("as in that run: {}", command.display()));
        }
    }
    Ok((site, timeline, scenario))
}
