//! The options of `soak`. The short ones are devsoak's.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use brownout_report::{RunOptions, Sink, parse_duration};
use brownout_soak::{
    Address, Cache, Dialect, Load, Mode, Probes, QuirkSource, Reach, Sectors, SoakOptions,
    parse_count, without_secret,
};
use brownout_vm::{Errand, Needs};
use clap::{Args, ValueEnum, value_parser};

use super::GuestArgs;
use super::common::{Keeping, Selecting, seed};

const DEFAULT_WORKERS: u16 = 4;
const ABOUT: &str = "\
Examples:
  truncate -s 64M disk.img; brownout soak disk.img -d -r 0,128K -t 30s
  brownout soak 'nbd+unix:///?socket=nbd.sock' -d -r 0,64K -Z
  brownout soak iscsi://127.0.0.1/iqn.2026-01.test:disk/1 -d -r 0,1M -t 8h -X -W 60
  brownout soak disk.img --verify-only --ledger promises.txt";

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Output {
    /// The console
    Con,
    /// The sink. stdout still gets the result
    Ser,
    Both,
}

/// A bare number is minutes, and zero is never.
fn interval(text: &str) -> Result<Duration, String> {
    match text.parse::<u32>() {
        Ok(minutes) => Ok(Duration::from_secs(60 * u64::from(minutes))),
        Err(_) => parse_duration(text),
    }
}

fn transfer(text: &str) -> Result<u32, String> {
    let bytes = u32::try_from(parse_count(text).or_else(|_| brownout_report::parse_size(text))?)
        .ok()
        .filter(|&bytes| bytes >= 512);
    bytes.ok_or_else(|| "it must be at least 512, and less than 4G".to_owned())
}

fn positive(text: &str) -> Result<u64, String> {
    Some(parse_count(text)?)
        .filter(|&count| count > 0)
        .ok_or_else(|| "it must be more than zero".to_owned())
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Load")]
struct LoadArgs {
    /// How long the traffic lasts, such as 30s, 20m or 8h
    #[arg(short, long, value_name = "TIME", default_value = "60s", value_parser = parse_duration)]
    time: Duration,
    /// End it sooner, after this many random requests
    #[arg(long, value_name = "N", value_parser = positive)]
    operations: Option<u64>,
    /// How many workers there are [default: 4]
    #[arg(short, long, visible_alias = "jobs", visible_short_alias = 'j', value_name = "N", value_parser = value_parser!(u16).range(1..=64))]
    workers: Option<u16>,
    /// How many requests each keeps in flight. -w 1 -q 1 repeats exactly from the seed
    #[arg(short, long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u16).range(1..=256))]
    queue: u16,
    /// How many sectors share a lock
    #[arg(short = 'S', long, value_name = "N", default_value = "256", value_parser = positive)]
    stripe: u64,
    /// The time between audits of the whole range. A bare number is minutes, and 0 is for the start and the end only
    #[arg(short = 'A', long, value_name = "TIME", default_value = "10m", value_parser = interval)]
    audit: Duration,
    /// The target's largest transfer [default: what it states; the traffic stays within 128K]
    #[arg(short = 'M', long, value_name = "SIZE", value_parser = transfer)]
    max_transfer: Option<u32>,
    /// What decides every random choice [default: a new one, which is printed]
    #[arg(short, long, value_name = "N", value_parser = parse_count)]
    seed: Option<u64>,
    /// Stop at the first failure
    #[arg(short = 'e', long)]
    stop_on_error: bool,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Reaching the target")]
struct ReachArgs {
    /// When a request has hung
    #[arg(short = 'W', long, visible_alias = "timeout", value_name = "TIME", default_value = "5s", value_parser = parse_duration)]
    watchdog: Duration,
    /// For a file or a device [default: direct, where that is possible]
    #[arg(long, ignore_case = true, value_parser = super::one_of(&Cache::ALL, Cache::name))]
    cache: Option<Cache>,
    /// Use only these [default: all that the target has]
    #[arg(long, value_name = "NAME,..", value_delimiter = ',', ignore_case = true, value_parser = super::one_of(&Dialect::ALL, Dialect::name))]
    dialect: Vec<Dialect>,
    /// When a connection is lost, try for a new one for this long
    #[arg(long, value_name = "TIME", num_args = 0..=1, default_missing_value = "60s", value_parser = parse_duration)]
    reconnect: Option<Duration>,
    /// Use a target that is mounted, or that another program holds
    #[arg(long)]
    allow_busy: bool,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Tests")]
struct ProbeArgs {
    /// Test the 4 GiB and 2 TiB boundaries. Put the range across one
    #[arg(short = 'B', long)]
    big: bool,
    /// Check SCSI commands against the plain ones
    #[arg(short = 'X', long)]
    scsi: bool,
    /// Add the risky tier: commands that the target never offered
    #[arg(short = 'Z', long)]
    risky: bool,
    /// Test writes past the end even if the range is part of the device. A faulty device may put them anywhere
    #[arg(long, conflicts_with = "ledger")]
    write_past_end: bool,
    /// Have the medium ejected and inserted
    #[arg(short = 'R', long)]
    removable: bool,
    /// What does that, in place of a prompt. $1 is eject or insert
    #[arg(short = 'H', long, value_name = "CMD", requires = "removable")]
    hook: Option<OsString>,
    #[command(flatten)]
    selection: Selecting,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Quirks and fingerprints")]
struct KnowledgeArgs {
    /// The quirks file [default: brownout.quirks or devsoak.quirks, here or beside the program]
    #[arg(short = 'Q', long, value_name = "FILE")]
    quirks: Option<PathBuf>,
    /// Apply these quirks even if they are not confirmed
    #[arg(short = 'k', long, value_name = "ID,..", value_delimiter = ',')]
    force_quirks: Vec<String>,
    /// Ignore all quirks
    #[arg(short = 'K', long)]
    no_quirks: bool,
    /// Fail if the pinned answers differ from this saved fingerprint
    #[arg(long, value_name = "FILE")]
    fingerprint: Option<PathBuf>,
    /// Save the pinned answers
    #[arg(long, value_name = "FILE")]
    save_fingerprint: Option<PathBuf>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Crashes and power cuts")]
struct SurvivalArgs {
    /// Note each risky command there, durably, before it is first sent
    #[arg(short = 'P', long, value_name = "FILE", conflicts_with = "kernel")]
    crumbs: Option<PathBuf>,
    /// After a crash, name the suspect in the -P file, and touch nothing
    #[arg(
        long = "name-suspect",
        visible_alias = "resume",
        requires = "crumbs",
        conflicts_with = "verify_only"
    )]
    resume: bool,
    /// Where the output goes [default: both, if there is a sink]
    #[arg(short, long, ignore_case = true, requires_ifs = [("ser", "sink"), ("both", "sink")])]
    output: Option<Output>,
    /// A serial port or a file, as a second place for the output
    #[arg(long, value_name = "PATH")]
    sink: Option<PathBuf>,
    /// Keep there what flush and FUA promise. - is stdout
    #[arg(long, value_name = "FILE", conflicts_with = "kernel")]
    ledger: Option<PathBuf>,
    /// Require what the ledger was promised, and write nothing
    #[arg(long, requires = "ledger", conflicts_with_all = ["fingerprint", "save_fingerprint"])]
    verify_only: bool,
    /// At the end, cut the power and restore it with this, then verify the ledger
    #[arg(long, value_name = "CMD", requires = "ledger", conflicts_with = "verify_only")]
    power_cycle: Option<OsString>,
}

#[derive(Debug, Args)]
#[command(
    after_help = ABOUT,
    mut_arg("include", |arg| arg.help("Of the matrix's tests, run only these. The rest of the run is as usual")),
    mut_arg("exclude", |arg| arg.help("Leave these tests out of the matrix"))
)]
pub(crate) struct SoakArgs {
    /// A file, a block device, an NBD URI, or iscsi://[USER@]HOST[:PORT]/TARGET-NAME/LUN
    target: OsString,
    /// Agree that the range is destroyed
    #[arg(short, long, required_unless_present_any = ["resume", "verify_only"])]
    destructive: bool,
    /// The range, in sectors. K, M and G multiply by powers of 1024, and 0x is hexadecimal
    #[arg(short, long, value_name = "START,LEN", required_unless_present_any = ["resume", "verify_only"])]
    range: Option<Sectors>,
    /// Do not ask before writing
    #[arg(short, long)]
    yes: bool,
    /// Show each test, pin and risky command
    #[arg(short, long)]
    verbose: bool,
    #[arg(short, hide = true)]
    memory: Vec<String>,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    reach: ReachArgs,
    #[command(flatten)]
    probes: ProbeArgs,
    #[command(flatten)]
    knowledge: KnowledgeArgs,
    #[command(flatten)]
    survival: SurvivalArgs,
    #[command(flatten)]
    guest: GuestArgs,
    #[command(flatten)]
    keeping: Keeping,
}

impl SoakArgs {
    pub(crate) fn into_options(
        self,
    ) -> Result<(RunOptions, Option<Errand>, SoakOptions), Box<dyn std::error::Error>> {
        let Self { load, reach, probes, knowledge, survival, .. } = self;
        let name = without_secret(&self.target.to_string_lossy());
        let address = Address::parse(&self.target)
            .map_err(|cause| format!("cannot use the target {name:?}: {cause}"))?;
        let seed = seed(load.seed)?;
        let commands = probes.hook.iter().map(|hook| hook.to_string_lossy().into_owned()).collect();
        let usual = ["brownout.quirks", "devsoak.quirks"].map(PathBuf::from);
        let files =
            knowledge.quirks.iter().chain(&knowledge.fingerprint).chain(&usual).cloned().collect();
        let needs = Needs { commands, files, ..Needs::default() };
        let errand = self.guest.into_errand(
            needs,
            knowledge.save_fingerprint.iter().cloned().collect(),
            reach.watchdog,
        );
        if errand.is_some() && !(name.starts_with("/dev/") && matches!(address, Address::Local(_)))
        {
            return Err(
                "with --kernel the target is a device of the guest's, such as /dev/sda".into()
            );
        }
        let mut run = self.keeping.into_options("soak", Some(seed));
        let outputs =
            [&survival.crumbs, &survival.sink, &survival.ledger, &knowledge.save_fingerprint];
        (outputs.into_iter().filter_map(Option::as_deref).chain(run.outputs.paths()))
            .try_for_each(|output| address.require_apart(output))?;
        run.arguments.iter_mut().for_each(|word| *word = without_secret(word));
        let sink = survival.sink.filter(|_| survival.output != Some(Output::Con));
        run.sink = sink.map(|path| Sink { path, is_alone: survival.output == Some(Output::Ser) });
        let options = SoakOptions {
            mode: match (&survival.crumbs, &survival.ledger) {
                (Some(crumbs), _) if survival.resume => Mode::Resume(crumbs.clone()),
                (_, Some(ledger)) if survival.verify_only => {
                    Mode::Verify(ledger.clone(), self.range)
                }
                _ => Mode::Soak(self.range.ok_or("give the range with -r")?),
            },
            reach: Reach {
                address,
                name,
                cache: reach.cache,
                dialects: reach.dialect,
                allows_busy: reach.allow_busy,
                reconnect: reach.reconnect,
                watchdog: reach.watchdog,
            },
            load: Load {
                seed: seed.0,
                time: load.time,
                operations: load.operations,
                workers: load.workers.unwrap_or(DEFAULT_WORKERS).into(),
                is_worker_count_given: load.workers.is_some(),
                depth: load.queue.into(),
                stripe: load.stripe,
                audit_every: Some(load.audit).filter(|every| !every.is_zero()),
                most_transfer_bytes: load.max_transfer,
                stops_at_first: load.stop_on_error,
            },
            probes: Probes {
                boundaries: probes.big,
                removable: probes.removable,
                scsi: probes.scsi,
                risky: probes.risky,
                write_past_end: probes.write_past_end,
                include: probes.selection.include(),
                exclude: probes.selection.exclude(),
            },
            quirks: match knowledge.quirks {
                _ if knowledge.no_quirks => QuirkSource::Ignored,
                path => path.map_or(QuirkSource::Usual, QuirkSource::File),
            },
            forced: knowledge.force_quirks,
            // No device of this machine's is in a guest.
            is_confirmed: self.yes || errand.is_some(),
            is_verbose: self.verbose,
            names_memory: !self.memory.is_empty(),
            hook: probes.hook,
            crumbs: survival.crumbs,
            ledger: survival.ledger,
            power_cycle: survival.power_cycle,
            fingerprint: knowledge.fingerprint,
            save_fingerprint: knowledge.save_fingerprint,
        };
        Ok((run, errand, options))
    }
}
