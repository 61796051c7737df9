//! The command line of `brownout soak`. The short options are the same as devsoak's.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use brownout_base::{Seed, ensure};
use brownout_report::{RunOptions, SecondaryReportOutput, parse_nonzero_time};
use brownout_soak::{
    CacheMode, EdgeCaseTestOptions, IoDialect, LbaRange, LoadOptions, QuirkSource, SoakMode,
    SoakOptions, TargetAddress, TargetOptions, parse_count, without_secret,
};
use brownout_vm::{GuestCommand, GuestNeeds};
use clap::{Args, ValueEnum, value_parser};

use super::GuestArgs;
use super::common::{EvidenceArgs, FilterArgs, seed_or_random};
use crate::AnyError;

const DEFAULT_WORKERS: u16 = 4;
const EXAMPLES: &str = "\
Examples:
  truncate -s 64M disk.img; brownout soak disk.img -d -r 0,128K -t 30s
  brownout soak 'nbd+unix:///?socket=nbd.sock' -d -r 0,64K -Z
  brownout soak iscsi://127.0.0.1/iqn.2026-01.test:disk/1 -d -r 0,1M -t 8h -X -W 60
  brownout soak disk.img --verify-only --ledger promises.txt";

/// The values of `-o`, which selects where the report is written.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum ReportDestination {
    /// Only the console
    Con,
    /// Only the file or serial port of --sink. stdout still gets the result line
    Ser,
    /// The console and the sink
    Both,
}

/// Parses the audit interval. A bare number means minutes, and zero means never.
fn parse_audit_interval(text: &str) -> Result<Duration, String> {
    match text.parse::<u32>() {
        Ok(minutes) => Ok(Duration::from_secs(60 * u64::from(minutes))),
        Err(_) => parse_nonzero_time(text),
    }
}

fn parse_transfer_size(text: &str) -> Result<u32, String> {
    let bytes = parse_count(text).or_else(|_| brownout_report::parse_size(text))?;
    ensure!((512..1 << 32).contains(&bytes), "the size must be at least 512, and less than 4G");
    Ok(bytes as u32)
}

fn parse_positive(text: &str) -> Result<u64, String> {
    let count = parse_count(text)?;
    ensure!(count > 0, "the number must be greater than zero");
    Ok(count)
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Load")]
struct LoadArgs {
    /// How long the random I/O lasts, such as 30s, 20m or 8h
    #[arg(short, long, value_name = "TIME", default_value = "60s", value_parser = parse_nonzero_time)]
    time: Duration,
    /// End the random I/O after this many requests, if that comes before --time
    #[arg(long, value_name = "N", value_parser = parse_positive)]
    operations: Option<u64>,
    /// The number of concurrent workers [default: 4]
    #[arg(short, long, visible_alias = "jobs", visible_short_alias = 'j', value_name = "N", value_parser = value_parser!(u16).range(1..=64))]
    workers: Option<u16>,
    /// How many requests each worker keeps in flight. With -w 1 -q 1, a seed repeats exactly
    #[arg(short, long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u16).range(1..=256))]
    queue: u16,
    /// How many consecutive sectors share a lock. A write never overlaps another request in its
    /// stripe
    #[arg(short = 'S', long, value_name = "N", default_value = "256", value_parser = parse_positive)]
    stripe: u64,
    /// The time between reads of the whole range. A bare number is minutes. With 0, the range is
    /// audited only at the start and the end
    #[arg(short = 'A', long, value_name = "TIME", default_value = "10m", value_parser = parse_audit_interval)]
    audit: Duration,
    /// The target's maximum transfer size [default: what the target states, with random I/O limited
    /// to 128K]
    #[arg(short = 'M', long, value_name = "SIZE", value_parser = parse_transfer_size)]
    max_transfer: Option<u32>,
    /// The seed of every random choice [default: a new seed, which is printed]
    #[arg(short, long, value_name = "N", value_parser = parse_count)]
    seed: Option<u64>,
    /// Stop at the first failure
    #[arg(short = 'e', long)]
    stop_on_error: bool,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Access to the target")]
struct TargetAccessArgs {
    /// Report a hang if a request gets no reply for this long
    #[arg(short = 'W', long, visible_alias = "timeout", value_name = "TIME", default_value = "5s", value_parser = parse_nonzero_time)]
    watchdog: Duration,
    /// Whether I/O to a file or device uses the page cache [default: direct, if it is supported]
    #[arg(long, ignore_case = true, value_parser = super::one_of(&CacheMode::ALL, CacheMode::name))]
    cache: Option<CacheMode>,
    /// Send I/O only through these interfaces or protocol variants [default: all that the target
    /// supports]
    #[arg(long, value_name = "NAME,..", value_delimiter = ',', ignore_case = true, value_parser = super::one_of(&IoDialect::ALL, IoDialect::name))]
    dialect: Vec<IoDialect>,
    /// When a connection is lost, try to reconnect for this long instead of failing
    #[arg(long, value_name = "TIME", num_args = 0..=1, default_missing_value = "60s", value_parser = parse_nonzero_time)]
    reconnect: Option<Duration>,
    /// Use the target even if it is mounted, or held by another program
    #[arg(long)]
    allow_busy: bool,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Tests")]
struct SoakTestArgs {
    /// Test transfers across the 4 GiB and 2 TiB boundaries. Writes are tested only if the range
    /// spans one
    #[arg(short = 'B', long)]
    big: bool,
    /// Send SCSI commands, and compare their replies with the results of plain I/O
    #[arg(short = 'X', long)]
    scsi: bool,
    /// Add the risky tests, which send commands that the target does not advertise
    #[arg(short = 'Z', long)]
    risky: bool,
    /// Test writes past the device's end even if the range is only part of the device. A faulty
    /// device may put them anywhere
    #[arg(long, conflicts_with = "ledger")]
    write_past_end: bool,
    /// Test ejecting and inserting the medium
    #[arg(short = 'R', long)]
    removable: bool,
    /// Change the medium with this shell command instead of prompting. $1 is eject or insert
    #[arg(short = 'H', long, value_name = "CMD", requires = "removable")]
    hook: Option<OsString>,
    #[command(flatten)]
    selection: FilterArgs,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Quirks and fingerprints")]
struct QuirkArgs {
    /// The file of known target misbehaviour [default: brownout.quirks or devsoak.quirks, in this
    /// directory or beside the program]
    #[arg(short = 'Q', long, value_name = "FILE")]
    quirks: Option<PathBuf>,
    /// Apply these quirks even if they are not confirmed
    #[arg(short = 'k', long, value_name = "ID,..", value_delimiter = ',')]
    force_quirks: Vec<String>,
    /// Ignore all quirks
    #[arg(short = 'K', long)]
    no_quirks: bool,
    /// Fail if the target answers edge-case requests differently from this saved fingerprint
    #[arg(long, value_name = "FILE")]
    fingerprint: Option<PathBuf>,
    /// Save the target's answers to edge-case requests, for a later --fingerprint
    #[arg(long, value_name = "FILE")]
    save_fingerprint: Option<PathBuf>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Crashes and power cuts")]
struct CrashLogAndLedgerArgs {
    /// Log each risky command durably in this file before it is first sent, in case it crashes this
    /// machine
    #[arg(short = 'P', long, value_name = "FILE", conflicts_with = "kernel")]
    crumbs: Option<PathBuf>,
    /// After a crash, read the -P file and name the command that may have caused it. The target is
    /// not opened
    #[arg(
        long = "name-suspect",
        visible_alias = "resume",
        requires = "crumbs",
        conflicts_with = "verify_only"
    )]
    resume: bool,
    /// Where to write the report [default: both, if --sink is given]
    #[arg(short, long, ignore_case = true, requires_ifs = [("ser", "sink"), ("both", "sink")])]
    output: Option<ReportDestination>,
    /// Also write the report to this serial port or file
    #[arg(long, value_name = "PATH")]
    sink: Option<PathBuf>,
    /// Record in this file the writes that flush or FUA has made durable. - means stdout
    #[arg(long, value_name = "FILE", conflicts_with = "kernel")]
    ledger: Option<PathBuf>,
    /// Only check that the target still holds the writes in the ledger. Nothing is written
    #[arg(long, requires = "ledger", conflicts_with_all = ["fingerprint", "save_fingerprint"])]
    verify_only: bool,
    /// A shell command that cuts the target's power and restores it. It runs at the end, and then
    /// the ledger is verified
    #[arg(long, value_name = "CMD", requires = "ledger", conflicts_with = "verify_only")]
    power_cycle: Option<OsString>,
}

#[derive(Debug, Args)]
#[command(
    after_help = EXAMPLES,
    mut_arg("include", |arg| arg.help("Run only the edge-case tests that match these globs. The fill, audits and random I/O still run")),
    mut_arg("exclude", |arg| arg.help("Skip the edge-case tests that match these globs"))
)]
pub(crate) struct SoakArgs {
    /// A file, a block device, an NBD URI, or iscsi://[USER@]HOST[:PORT]/TARGET-NAME/LUN
    target: OsString,
    /// Allow the run to overwrite the range
    #[arg(short, long, required_unless_present_any = ["resume", "verify_only"])]
    destructive: bool,
    /// The range to overwrite, in sectors. K, M and G multiply by powers of 1024, and 0x is
    /// hexadecimal
    #[arg(short, long, value_name = "START,LEN", required_unless_present_any = ["resume", "verify_only"])]
    range: Option<LbaRange>,
    /// Do not ask for confirmation before writing
    #[arg(short, long)]
    yes: bool,
    /// Show each edge-case test, pinned answer and risky command
    #[arg(short, long)]
    verbose: bool,
    #[arg(short, hide = true)]
    memory: Vec<String>,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    access: TargetAccessArgs,
    #[command(flatten)]
    tests: SoakTestArgs,
    #[command(flatten)]
    known: QuirkArgs,
    #[command(flatten)]
    power: CrashLogAndLedgerArgs,
    #[command(flatten)]
    guest: GuestArgs,
    #[command(flatten)]
    report: EvidenceArgs,
}

impl SoakArgs {
    pub(crate) fn into_options(
        self,
    ) -> Result<(RunOptions, Option<GuestCommand>, SoakOptions), AnyError> {
        let Self { load, access, tests, known, power, .. } = self;
        let name = without_secret(&self.target.to_string_lossy());
        let address = TargetAddress::parse(&self.target)
            .map_err(|cause| format!("cannot use the target {name:?}: {cause}"))?;
        let seed = seed_or_random(load.seed.map(Seed))?;
        let commands = tests.hook.iter().map(|hook| hook.to_string_lossy().into_owned()).collect();
        let default_quirks = ["brownout.quirks", "devsoak.quirks"].map(PathBuf::from);
        let files =
            known.quirks.iter().chain(&known.fingerprint).chain(&default_quirks).cloned().collect();
        let needs = GuestNeeds { commands, files, ..GuestNeeds::default() };
        let outputs = known.save_fingerprint.iter().cloned().collect();
        let guest_command = self.guest.into_guest_command(needs, outputs, access.watchdog);
        if guest_command.is_some()
            && !(name.starts_with("/dev/") && matches!(address, TargetAddress::Local(_)))
        {
            return Err(
                "with --kernel the target must be a device inside the guest, such as /dev/sda"
                    .into(),
            );
        }
        let mut run = self.report.into_options("soak", Some(seed));
        let outputs = [&power.crumbs, &power.sink, &power.ledger, &known.save_fingerprint];
        for output in outputs.into_iter().filter_map(Option::as_deref).chain(run.outputs.paths()) {
            address.check_output_path(output)?;
        }
        run.arguments = run.arguments.iter().map(|word| without_secret(word)).collect();
        let sink = power.sink.filter(|_| power.output != Some(ReportDestination::Con));
        run.sink = sink.map(|path| SecondaryReportOutput {
            path,
            replaces_stdout: power.output == Some(ReportDestination::Ser),
        });
        let options = SoakOptions {
            mode: match (&power.crumbs, &power.ledger) {
                (Some(crumbs), _) if power.resume => SoakMode::NameSuspect(crumbs.clone()),
                (_, Some(ledger)) if power.verify_only => {
                    SoakMode::Verify(ledger.clone(), self.range)
                }
                _ => SoakMode::Soak(self.range.ok_or("give the range with -r")?),
            },
            target: TargetOptions {
                address,
                name,
                cache: access.cache,
                dialects: access.dialect,
                allows_busy: access.allow_busy,
                reconnect: access.reconnect,
                request_timeout: access.watchdog,
            },
            load: LoadOptions {
                seed: seed.0,
                duration: load.time,
                operations: load.operations,
                workers: load.workers.unwrap_or(DEFAULT_WORKERS).into(),
                is_worker_count_given: load.workers.is_some(),
                depth: load.queue.into(),
                stripe_sectors: load.stripe,
                audit_interval: Some(load.audit).filter(|every| !every.is_zero()),
                max_transfer_bytes: load.max_transfer,
                stops_on_failure: load.stop_on_error,
            },
            tests: EdgeCaseTestOptions {
                boundaries: tests.big,
                removable: tests.removable,
                scsi: tests.scsi,
                risky: tests.risky,
                write_past_end: tests.write_past_end,
                include: tests.selection.include(),
                exclude: tests.selection.exclude(),
            },
            quirks: match known.quirks {
                _ if known.no_quirks => QuirkSource::Ignored,
                path => path.map_or(QuirkSource::Search, QuirkSource::File),
            },
            forced_quirks: known.force_quirks,
            // A guest has none of this machine's devices, so there is nothing to confirm.
            is_confirmed: self.yes || guest_command.is_some(),
            is_verbose: self.verbose,
            has_memory_option: !self.memory.is_empty(),
            medium_hook: tests.hook,
            breadcrumbs: power.crumbs,
            ledger: power.ledger,
            power_cycle: power.power_cycle,
            fingerprint: known.fingerprint,
            save_fingerprint: known.save_fingerprint,
        };
        Ok((run, guest_command, options))
    }
}
