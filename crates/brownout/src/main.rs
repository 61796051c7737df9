//! The `brownout` binary: parses the arguments, calls one command's crate, and exits with its
//! verdict.

mod args;
mod manual;
mod old_reports;

use std::io::Write;
use std::process::ExitCode;

use brownout_base::Verdict;
use brownout_bench::ExportOptions;
use brownout_report::{Evidence, Run, ShardSet};
use clap::Parser;

use crate::args::{BenchTask, Cli, Command, DEMO_ROLE, MergeRunArgs};

fn main() -> ExitCode {
    if let Err(error) = brownout_process::init_logging() {
        return usage_error(|| writeln!(std::io::stderr(), "{error}"));
    }
    if let Some(status) = brownout_process::run_if_helper() {
        return status;
    }
    let is_child_run = match brownout_report::connect_to_parent() {
        Ok(is_child_run) => is_child_run,
        Err(error) => return helper_error(&error),
    };
    let parsed = Cli::try_parse();
    let wants_help = parsed.as_ref().is_err_and(|error| !error.use_stderr());
    if !wants_help && !is_child_run {
        old_reports::invalidate(&std::env::args_os().skip(1).collect::<Vec<_>>());
    }
    let command = match parsed {
        Ok(cli) => cli.command,
        Err(error) if wants_help => error.exit(),
        Err(error) => return usage_error(|| error.print()),
    };
    let finish = |result: std::io::Result<()>| {
        result.map_or_else(|error| helper_error(&error), |()| ExitCode::SUCCESS)
    };
    match &command {
        Command::DemoRole { role } => return finish(brownout_crash::run_demo_step(*role)),
        Command::PosixWorker => return finish(brownout_posix::serve()),
        Command::SoakEngine => return finish(brownout_soak::serve()),
        Command::FsEngine => return finish(brownout_fs::serve_engine()),
        Command::FsAgent => return finish(brownout_fs::serve_agent()),
        Command::FsWriter { dir, key } => return finish(brownout_fs::serve_writer(dir, *key)),
        Command::BootInit { config } => return finish(brownout_fs::serve_boot_init(config)),
        Command::GuestInit { .. } => return finish(brownout_vm::init()),
        Command::StorageHarness { part } => return finish(brownout_bench::run_harness(part)),
        Command::ThawGuard { dir } => return finish(brownout_fs::serve_thaw_guard(dir)),
        Command::BlockRecorder { arguments } => {
            return finish(brownout_block::serve_recorder(arguments));
        }
        Command::Completions { shell } => {
            return print_text(Ok::<_, &str>(manual::completions(*shell)));
        }
        Command::Manual { dir } => {
            return print_text(manual::write_pages(dir).map(|()| String::new()));
        }
        Command::Posix(args) => {
            if let Some(selection) = args.list_selection() {
                return print_text(brownout_posix::list_cases(&selection));
            }
        }
        Command::Fs { command } => {
            if let Some(text) = command.describe_text() {
                return print_text(text);
            }
        }
        _ => {}
    }
    match brownout_sys::interrupt::install_handlers()
        .map_err(Into::into)
        .and_then(|()| dispatch(command))
    {
        Ok(verdict) => verdict.exit_code().into(),
        Err(error) => usage_error(|| writeln!(std::io::stderr(), "{error}")),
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
            let (run, guest_command, (options, on)) = args.into_options()?;
            brownout_vm::execute(run, guest_command, |run| match on {
                Some(filesystem) => brownout_posix::posix_on(&filesystem, &options, run),
                None => brownout_posix::posix(&options, run),
            })
        }
        Command::Pjdfstest(args) => {
            let (run, options) = args.into_options();
            Run::execute(run, |run| brownout_posix::pjdfstest(&options, run))
        }
        Command::Soak(args) => {
            let (run, guest_command, options) = args.into_options()?;
            brownout_vm::execute(run, guest_command, |run| brownout_soak::soak(&options, run))
        }
        Command::Fs { command } => {
            let (run, options) = command.into_options()?;
            Run::execute(run, |run| brownout_fs::run_fs(&options?, run))
        }
        Command::Bench(args) => {
            let (run, guest_command, task) = args.into_options()?;
            brownout_vm::execute(run, guest_command, |run| match task {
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
            let options = args.report.into_options("merge", None);
            brownout_report::merge(&args.shards, options, |shards, run| {
                merge(shards, args.merging, run)
            })
        }
        Command::Cluster(args) => {
            let (run, (job, merge_args)) = args.into_options()?;
            Run::execute(run, |run| -> Result<(), Box<dyn std::error::Error>> {
                let job = job?;
                let dirs = brownout_cluster::run_shards(&job, run)?;
                merge(&ShardSet::open_for_run(&dirs, run)?, merge_args, run)?;
                Ok(job.mark_merged()?)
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
                if evidence.header().command.starts_with("fs ") {
                    if options.has_crash_only_options() {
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
                    return Err(
                        "--kernel applies only to findings of `brownout fs`. Remove it".into()
                    );
                }
                Ok(brownout_crash::replay(&evidence, &options, run)?)
            })
        }
        Command::Report { evidence, claims, reports, exports: tables } => {
            let (options, exports) = (reports.into_options("report"), ExportOptions::from(tables));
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
        Command::Demo { seed_and_jobs, reports } => {
            let (seed, jobs) = seed_and_jobs.resolve()?;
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
        | Command::FsAgent
        | Command::FsWriter { .. }
        | Command::BootInit { .. }
        | Command::GuestInit { .. }
        | Command::StorageHarness { .. }
        | Command::ThawGuard { .. }
        | Command::BlockRecorder { .. } => Verdict::CouldNotRun,
    })
}

fn merge(
    shards: &ShardSet,
    merge_args: MergeRunArgs,
    run: &Run,
) -> Result<(), Box<dyn std::error::Error>> {
    let (jobs, scratch) = merge_args.resolve();
    match shards.command() {
        "crash" => brownout_crash::merge(shards, jobs, scratch, run)?,
        "posix" => brownout_posix::merge_posix(shards, run)?,
        "pjdfstest" => brownout_posix::merge_pjdfstest(shards, run)?,
        _ => brownout_fs::merge(shards, run)?,
    }
    Ok(())
}

/// Finishes a command that only prints `text`, and has no verdict.
fn print_text(text: Result<String, impl std::fmt::Display>) -> ExitCode {
    match text {
        Ok(text) => match std::io::stdout().write_all(text.as_bytes()) {
            // A closed pipe is not an error: a reader such as `head` has seen enough.
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
                usage_error(|| writeln!(std::io::stderr(), "cannot write the output: {error}"))
            }
            _ => ExitCode::SUCCESS,
        },
        Err(error) => usage_error(|| writeln!(std::io::stderr(), "{error}")),
    }
}

/// Calls `explain` to print why the run cannot start, then prints the could-not-run verdict.
fn usage_error(explain: impl FnOnce() -> std::io::Result<()>) -> ExitCode {
    // Even if stderr is closed, the exit status and the last line of stdout give the verdict.
    let _ = explain();
    brownout_report::print_usage_error();
    Verdict::CouldNotRun.exit_code().into()
}

/// Prints the error of a hidden helper command, for its parent process to read.
fn helper_error(error: &std::io::Error) -> ExitCode {
    let _ = writeln!(std::io::stderr(), "{error}");
    ExitCode::FAILURE
}
