//! The `brownout` binary: arguments in, one call, a verdict out.

mod args;
mod manual;
mod old_reports;

use std::io::Write;
use std::process::ExitCode;

use brownout_base::Verdict;
use brownout_bench::Exports;
use brownout_report::{Evidence, Run, Shards};
use clap::Parser;

use crate::args::{BenchTask, Cli, Command, DEMO_ROLE, Merging};

fn main() -> ExitCode {
    if let Some(status) = brownout_process::run_if_helper() {
        return status;
    }
    let parsed = Cli::try_parse();
    let wants_help = parsed.as_ref().is_err_and(|error| !error.use_stderr());
    if !wants_help {
        old_reports::invalidate(&std::env::args_os().skip(1).collect::<Vec<_>>());
    }
    let command = match parsed {
        Ok(cli) => cli.command,
        Err(error) if wants_help => error.exit(),
        Err(error) => return refuse(|| error.print()),
    };
    let finish = |done: std::io::Result<()>| {
        done.map_or_else(|error| complain(&error), |()| ExitCode::SUCCESS)
    };
    match &command {
        Command::DemoRole { role } => return finish(brownout_crash::play_demo_role(*role)),
        Command::PosixWorker => return finish(brownout_posix::serve()),
        Command::SoakEngine => return finish(brownout_soak::serve()),
        Command::FsEngine => return finish(brownout_fs::serve()),
        Command::Agent => return finish(brownout_fs::serve_agent()),
        Command::Writer { dir, key } => return finish(brownout_fs::write_for_ever(dir, *key)),
        Command::Root { brief } => return finish(brownout_fs::play_root(brief)),
        Command::Init { .. } => return finish(brownout_vm::init()),
        Command::Storage { part } => return finish(brownout_bench::run_harness(part)),
        Command::Guardian { dir } => return finish(brownout_fs::guard(dir)),
        Command::Recorder { arguments } => {
            return finish(brownout_block::serve_recorder(arguments));
        }
        Command::Completions { shell } => return print(Ok::<_, &str>(manual::completions(*shell))),
        Command::Manual { dir } => return print(manual::write_pages(dir).map(|()| String::new())),
        Command::Posix(args) => {
            if let Some(selection) = args.listed() {
                return print(brownout_posix::list_cases(&selection));
            }
        }
        Command::Fs { command } => {
            if let Some(text) = command.described() {
                return print(text);
            }
        }
        _ => {}
    }
    match brownout_sys::interrupt::watch().map_err(Into::into).and_then(|()| dispatch(command)) {
        Ok(verdict) => verdict.exit_code().into(),
        Err(error) => refuse(|| writeln!(std::io::stderr(), "{error}")),
    }
}

fn dispatch(command: Command) -> Result<Verdict, Box<dyn std::error::Error>> {
    Ok(match command {
        Command::Crash(args) => {
            let (run, options) = args.into_options()?;
            Run::execute(run, |run| brownout_crash::crash(&options, run))
        }
        Command::Run(args) => {
            let (run, options) = args.into_options()?;
            Run::execute(run, |run| brownout_crash::run_project(&options, run))
        }
        Command::Posix(args) => {
            let (run, errand, (options, on)) = args.into_options()?;
            brownout_vm::execute(run, errand, |run| match on {
                Some(filesystem) => brownout_posix::posix_on(&filesystem, &options, run),
                None => brownout_posix::posix(&options, run),
            })
        }
        Command::Pjdfstest(args) => {
            let (run, options) = args.into_options();
            Run::execute(run, |run| brownout_posix::pjdfstest(&options, run))
        }
        Command::Soak(args) => {
            let (run, errand, options) = args.into_options()?;
            brownout_vm::execute(run, errand, |run| brownout_soak::soak(&options, run))
        }
        Command::Fs { command } => {
            let (run, options) = command.into_options()?;
            Run::execute(run, |run| brownout_fs::fs(&options?, run))
        }
        Command::Bench(args) => {
            let (run, errand, task) = args.into_options()?;
            brownout_vm::execute(run, errand, |run| match task {
                BenchTask::Measure(options) => brownout_bench::bench(&options, run),
                BenchTask::Prune { cache, keep, apply } => {
                    brownout_bench::prune(cache.as_deref(), keep, apply, run)
                }
            })
        }
        Command::Gate(args) => {
            let (run, options) = args.into_options();
            Run::execute(run, |run| brownout_gate::gate(&options, run))
        }
        Command::Lint(args) => {
            let (run, options) = args.into_options();
            Run::execute(run, |run| brownout_gate::lint(&options, run))
        }
        Command::Merge(args) => {
            let options = args.keeping.into_options("merge", None);
            brownout_report::merge(&args.shards, options, |shards, run| {
                merge(shards, args.merging, run)
            })
        }
        Command::Cluster(args) => {
            let (run, (job, merging)) = args.into_options()?;
            Run::execute(run, |run| -> Result<(), Box<dyn std::error::Error>> {
                let job = job?;
                let dirs = brownout_cluster::run_shards(&job, run)?;
                merge(&Shards::join(&dirs, run)?, merging, run)?;
                Ok(job.close()?)
            })
        }
        Command::Expectations { from, to, reports } => {
            Run::execute(reports.into_options("expectations"), |run| {
                brownout_report::write_expectations(&from, &to, run)
            })
        }
        Command::Compare { before, after, reports } => {
            Run::execute(reports.into_options("compare"), |run| {
                brownout_report::compare(&before, &after, run)
            })
        }
        Command::Replay { args, guest } => {
            let ((run, dir, options), guest) = (args.into_options(), guest.into_options());
            Run::execute(run, |run| -> Result<(), Box<dyn std::error::Error>> {
                let evidence = Evidence::open(&dir)?;
                if evidence.start().command.starts_with("fs ") {
                    if options.has_own_steps() {
                        return Err(brownout_fs::Error::ReplayOptions.into());
                    }
                    return Ok(brownout_fs::replay(
                        &evidence,
                        options.finding,
                        options.checking.scratch,
                        guest,
                        run,
                    )?);
                }
                if guest.is_some() {
                    return Err("--kernel is for findings of `fs`. Leave it out".into());
                }
                Ok(brownout_crash::replay(&evidence, &options, run)?)
            })
        }
        Command::Report { evidence, claims, reports, tables } => {
            let (options, exports) = (reports.into_options("report"), Exports::from(tables));
            let dir = evidence.unwrap_or_default();
            match claims {
                Some(claims) => Run::execute(options, |run| {
                    brownout_bench::check_claims(&claims, &exports, run)
                }),
                None => match brownout_bench::export(&dir, &exports) {
                    Ok(()) => brownout_report::report(&dir, options),
                    Err(error) => Run::execute(options, |_| Err(error)),
                },
            }
        }
        Command::Verify { evidence, sources, reports } => {
            Run::execute(reports.into_options("verify"), |run| {
                brownout_report::verify(&evidence, run)?;
                brownout_bench::verify_sources(&evidence, sources.as_deref(), run)
            })
        }
        Command::Doctor { scratch, reports } => Run::execute(
            reports.into_options("doctor"),
            |run| -> Result<(), Box<dyn std::error::Error>> {
                let scratch = scratch.scratch.as_deref();
                brownout_crash::doctor(scratch, run)?;
                brownout_vm::doctor(run);
                Ok(brownout_block::doctor(scratch, run)?)
            },
        ),
        Command::Demo { effort, reports } => {
            let (seed, jobs) = effort.resolve()?;
            let options =
                brownout_report::RunOptions { seed: Some(seed), ..reports.into_options("demo") };
            Run::execute(options, |run| brownout_crash::demo(DEMO_ROLE, seed, jobs, run))
        }
        Command::DemoRole { .. }
        | Command::Completions { .. }
        | Command::Manual { .. }
        | Command::PosixWorker
        | Command::SoakEngine
        | Command::FsEngine
        | Command::Agent
        | Command::Writer { .. }
        | Command::Root { .. }
        | Command::Init { .. }
        | Command::Storage { .. }
        | Command::Guardian { .. }
        | Command::Recorder { .. } => Verdict::CouldNotRun,
    })
}

fn merge(shards: &Shards, merging: Merging, run: &Run) -> Result<(), Box<dyn std::error::Error>> {
    let (jobs, scratch) = merging.resolve();
    match shards.command() {
        "crash" => brownout_crash::merge(shards, jobs, scratch, run)?,
        "posix" => brownout_posix::merge_posix(shards, run)?,
        "pjdfstest" => brownout_posix::merge_pjdfstest(shards, run)?,
        _ => brownout_fs::merge(shards, run)?,
    }
    Ok(())
}

/// Ends a command that only prints `text`.
fn print(text: Result<String, impl std::fmt::Display>) -> ExitCode {
    match text {
        Ok(text) => match std::io::stdout().write_all(text.as_bytes()) {
            // A reader that has seen enough closes the pipe.
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
                refuse(|| writeln!(std::io::stderr(), "cannot write the output: {error}"))
            }
            _ => ExitCode::SUCCESS,
        },
        Err(error) => refuse(|| writeln!(std::io::stderr(), "{error}")),
    }
}

/// Ends a run that never began.
fn refuse(explain: impl FnOnce() -> std::io::Result<()>) -> ExitCode {
    // If stderr is closed, the status and the last line still say it.
    let _ = explain();
    brownout_report::print_usage_error();
    Verdict::CouldNotRun.exit_code().into()
}

fn complain(error: &std::io::Error) -> ExitCode {
    let _ = writeln!(std::io::stderr(), "{error}");
    ExitCode::FAILURE
}
