//! The `brownout` binary: parses the arguments, calls one command's crate, and exits with its
//! verdict.

mod args;
mod manual;
mod old_reports;
mod usage_advice;

use std::io::{self, Write};
use std::process::ExitCode;

use brownout_base::Verdict;
use brownout_bench::ExportOptions;
use brownout_report::{Evidence, Run, RunOptions, ShardSet};

use crate::args::{BenchTask, Cli, Command, DEMO_ROLE, InternalCommand, MergeRecheckArgs};

type AnyError = Box<dyn std::error::Error>;

/// The crate whose command wrote an evidence directory, and so can replay or merge it.
#[derive(PartialEq)]
enum EvidenceCommand {
    Crash,
    Posix,
    Pjdfstest,
    Fs,
}

impl EvidenceCommand {
    fn of(command: &str) -> Self {
        match command {
            "posix" => Self::Posix,
            "pjdfstest" => Self::Pjdfstest,
            _ if command.starts_with("fs ") => Self::Fs,
            // `run` and `demo` write the evidence of `crash`, which also refuses any other.
            _ => Self::Crash,
        }
    }
}

fn main() -> ExitCode {
    if let Err(error) = brownout_process::init_logging() {
        return usage_error(|| writeln!(io::stderr(), "{error}"));
    }
    if let Some(status) = brownout_process::run_if_helper() {
        return status;
    }
    brownout_sys::use_built_in_name_services();
    let is_child_run = match brownout_report::connect_to_parent() {
        Ok(is_child_run) => is_child_run,
        Err(error) => return helper_error(&error),
    };
    let parsed = Cli::parse_arguments();
    let wants_help = parsed.as_ref().is_err_and(|error| !error.use_stderr());
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    if !wants_help && !is_child_run {
        old_reports::invalidate(&words);
    }
    match parsed {
        Ok(cli) => dispatch(cli.command)
            .unwrap_or_else(|error| usage_error(|| writeln!(io::stderr(), "{error}"))),
        Err(error) if wants_help => error.exit(),
        Err(error) => usage_error(|| {
            error.print()?;
            match usage_advice::next_command(&words, &error) {
                Some(next) => write!(io::stderr(), "\n{}", next.into_text()),
                None => Ok(()),
            }
        }),
    }
}

fn run_internal(command: InternalCommand) -> Result<ExitCode, AnyError> {
    let result = match command {
        InternalCommand::Manual { dir } => Ok(manual::write_pages(&dir)?),
        InternalCommand::DemoRole { role } => brownout_crash::run_demo_step(role),
        InternalCommand::AuditControl => brownout_audit::run_control_program(),
        InternalCommand::PosixWorker => brownout_posix::serve(),
        InternalCommand::SoakEngine => brownout_soak::serve(),
        InternalCommand::FsEngine => brownout_fs::serve_engine(),
        InternalCommand::BootInit { config } => brownout_fs::serve_boot_init(&config),
        InternalCommand::GuestInit { .. } => brownout_vm::init(),
        InternalCommand::StorageHarness { part } => brownout_bench::run_harness(&part),
        InternalCommand::ThawGuard { dir } => brownout_fs::serve_thaw_guard(&dir),
        InternalCommand::BlockRecorder { arguments } => brownout_block::serve_recorder(&arguments),
    };
    Ok(result.map_or_else(|error| helper_error(&error), |()| ExitCode::SUCCESS))
}

fn dispatch(command: Command) -> Result<ExitCode, AnyError> {
    if !matches!(command, Command::Internal(_)) {
        brownout_sys::interrupt::install_handlers()?;
    }
    let verdict = match command {
        Command::Internal(command) => return run_internal(command),
        Command::Completions { shell } => return print_text(&manual::completions(shell)),
        Command::Init { language } => return print_text(&brownout_crash::init(language)?),
        Command::Crash(args) => {
            let (run, options) = args.into_options()?;
            Run::execute(run, |run| brownout_crash::crash(&options, run))
        }
        Command::Run(args) => {
            let (run, options) = args.into_options()?;
            Run::execute(run, |run| brownout_crash::run_project(&options, run))
        }
        Command::Audit(args) => {
            let (run, options) = args.into_options()?;
            Run::execute(run, |run| brownout_audit::audit(&options, run))
        }
        Command::Posix(args) => {
            if let Some(selection) = args.list_selection() {
                return print_text(&brownout_posix::list_cases(&selection)?);
            }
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
            if let Some(text) = command.describe_text() {
                return print_text(&text?);
            }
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
            Run::execute(run, |run| -> Result<(), AnyError> {
                let job = job?;
                let dirs = brownout_cluster::run_shards(&job, run)?;
                merge(&ShardSet::open_for_run(&dirs, run)?, merge_args, run)?;
                Ok(job.mark_merged()?)
            })
        }
        Command::Expectations { from, to, reports } => {
            let options = reports.into_options("expectations");
            Run::execute(options, |run| brownout_report::write_expectations(&from, &to, run))
        }
        Command::Compare { before, after, reports } => {
            let options = reports.into_options("compare");
            Run::execute(options, |run| brownout_report::compare(&before, &after, run))
        }
        Command::Replay { args, guest } => {
            let (run, dir, options) = args.into_options();
            let guest = guest.into_options();
            Run::execute(run, |run| -> Result<(), AnyError> {
                let evidence = Evidence::open(&dir)?;
                if EvidenceCommand::of(&evidence.header().command) == EvidenceCommand::Fs {
                    if options.has_crash_only_options() {
                        return Err(brownout_fs::Error::ReplayOptions.into());
                    }
                    let (finding, scratch) = (options.finding, options.checking.scratch);
                    return Ok(brownout_fs::replay(&evidence, finding, scratch, guest, run)?);
                }
                if guest.is_some() {
                    return Err(
                        "--kernel applies only to findings of `brownout fs`. Remove it".into()
                    );
                }
                if evidence.header().command == "audit" {
                    if options.has_crash_only_options() {
                        return Err(
                            "a finding of `brownout audit` is replayed by running its suite \
                             again. Remove the options that are for `crash`"
                                .into(),
                        );
                    }
                    return Ok(brownout_audit::replay(&evidence, options.finding, run)?);
                }
                Ok(brownout_crash::replay(&evidence, &options, run)?)
            })
        }
        Command::Report { evidence, claims, sarif, reports, exports } => {
            let options = reports.into_options("report");
            let exports = ExportOptions::from(exports);
            let dir = evidence.unwrap_or_default();
            if let Some(Err(error)) = sarif.map(|path| brownout_audit::export_sarif(&dir, &path)) {
                return Ok(Run::execute(options, |_| Err(error)).exit_code().into());
            }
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
        Command::Doctor { scratch, reports } => {
            Run::execute(reports.into_options("doctor"), |run| -> Result<(), AnyError> {
                let scratch = scratch.scratch.as_deref();
                brownout_crash::doctor(scratch, run)?;
                brownout_vm::doctor(run);
                Ok(brownout_block::doctor(scratch, run)?)
            })
        }
        Command::Demo { seed_and_jobs, reports } => {
            let (seed, jobs) = seed_and_jobs.resolve(None, args::cores())?;
            let options = RunOptions { seed: Some(seed), ..reports.into_options("demo") };
            Run::execute(options, |run| brownout_crash::demo(DEMO_ROLE, seed, jobs, run))
        }
    };
    Ok(verdict.exit_code().into())
}

fn merge(shards: &ShardSet, merge_args: MergeRecheckArgs, run: &Run) -> Result<(), AnyError> {
    let (jobs, scratch) = (merge_args.jobs.or_cores(), merge_args.scratch.scratch);
    match EvidenceCommand::of(shards.command()) {
        EvidenceCommand::Crash => brownout_crash::merge(shards, jobs, scratch, run)?,
        EvidenceCommand::Posix => brownout_posix::merge_posix(shards, run)?,
        EvidenceCommand::Pjdfstest => brownout_posix::merge_pjdfstest(shards, run)?,
        EvidenceCommand::Fs => brownout_fs::merge(shards, run)?,
    }
    Ok(())
}

/// Finishes a command that only prints `text`, and has no verdict.
fn print_text(text: &str) -> Result<ExitCode, AnyError> {
    match io::stdout().write_all(text.as_bytes()) {
        // A closed pipe is not an error: a reader such as `head` has seen enough.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write the output: {error}").into())
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// Calls `explain` to print why the run cannot start, then prints the could-not-run verdict.
fn usage_error(explain: impl FnOnce() -> io::Result<()>) -> ExitCode {
    // Even if stderr is closed, the exit status and the last line of stdout give the verdict.
    let _ = explain();
    brownout_report::print_usage_error();
    Verdict::CouldNotRun.exit_code().into()
}

/// Prints the error of a hidden helper command, for its parent process to read.
fn helper_error(error: &io::Error) -> ExitCode {
    let _ = writeln!(io::stderr(), "{error}");
    ExitCode::FAILURE
}
