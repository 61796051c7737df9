//! The metrics that brownout itself measures for a command: time, memory, disk space and work.
//!
//! Each kind of memory has its own metric names, and different kinds are never added together.

mod cgroup;
mod instructions;
mod phase;
mod rss;

use brownout_process::CommandResult;
use brownout_record::IoCounts;

pub(crate) use self::cgroup::MemoryCgroup;
pub(crate) use self::instructions::InstructionCounter;
pub(crate) use self::phase::PhaseMarkers;
use crate::family::{BenchFamily, Identifier};
use crate::records::SampleRow;

pub(crate) const WALL_TIME: &str = "external_wall_ns";
const LIFETIME_RSS: &str = "rss_lifetime_peak_bytes";
const USAGE: [&str; 4] =
    ["external_cpu_ns", "external_user_ns", "external_system_ns", LIFETIME_RSS];
pub(crate) const DISK_BEFORE: &str = "disk_prepared_bytes";
pub(crate) const LOGICAL_BEFORE: &str = "logical_prepared_bytes";
pub(crate) const DISK_AFTER: &str = "disk_final_bytes";
pub(crate) const INSTRUCTIONS: &str = "work_instructions_count";

type WorkAccessor = fn(&IoCounts) -> u64;

const WORK_COUNTS: [(&str, WorkAccessor); 9] = [
    ("work_opens_count", |work| work.opens),
    ("work_read_bytes", |work| work.read_bytes),
    ("work_written_bytes", |work| work.written_bytes),
    ("work_mapped_bytes", |work| work.mapped_bytes),
    ("work_file_syncs_count", |work| work.file_syncs),
    ("work_directory_syncs_count", |work| work.directory_syncs),
    ("work_filesystem_syncs_count", |work| work.filesystem_syncs),
    ("work_renames_count", |work| work.renames),
    ("work_removes_count", |work| work.removes),
];

pub(crate) fn disk_metric(part: &Identifier) -> String {
    format!("disk_of_{}_bytes", part.0)
}

/// The names of all the metrics that brownout measures for `family`, including the work counts.
pub(crate) fn metric_names(family: &BenchFamily) -> impl Iterator<Item = String> {
    let rss =
        family.memory().map_or(&[][..], |_| &phase::METRICS).iter().map(|&name| name.to_owned());
    let cgroup = family
        .memory()
        .filter(|memory| memory.cgroup)
        .into_iter()
        .flat_map(|_| cgroup::metric_names());
    let always = [WALL_TIME].into_iter().chain(USAGE).map(str::to_owned);
    let disk = [DISK_BEFORE, DISK_AFTER]
        .map(str::to_owned)
        .into_iter()
        .chain(family.disk.keys().map(disk_metric));
    let work =
        WORK_COUNTS.into_iter().map(|(name, _)| name).chain([INSTRUCTIONS]).map(str::to_owned);
    always.chain(rss).chain(cgroup).chain(disk).chain(work)
}

pub(crate) fn is_work(metric: &str) -> bool {
    metric.starts_with("work_")
}

pub(crate) fn is_resource(metric: &str) -> bool {
    ["rss_", "sampling_", "cgroup_", "disk_", "work_"].iter().any(|start| metric.starts_with(start))
}

/// Whether `metric` has a prefix that is reserved for brownout, so a harness may not report it.
pub(crate) fn is_reserved(metric: &str) -> bool {
    is_resource(metric) || metric.starts_with("external_")
}

/// Stores a command's wall time, CPU times and peak RSS in `row`.
pub(crate) fn record_usage(result: &CommandResult, row: &mut SampleRow) {
    row.set_metric(WALL_TIME, result.elapsed.as_nanos() as u64);
    if let Some(usage) = result.usage {
        let [cpu, user, system] = [usage.user + usage.system, usage.user, usage.system]
            .map(|time| time.as_nanos() as u64);
        USAGE
            .into_iter()
            .zip([cpu, user, system, usage.peak_rss_bytes])
            .for_each(|(name, value)| row.set_metric(name, value));
    }
}

/// Stores the work counts in `row`, or nulls with the reason why they could not be counted.
pub(crate) fn record_work(work: Result<IoCounts, String>, row: &mut SampleRow) {
    let work = work.and_then(|work| match work.uncounted_api {
        Some(interface) => {
            Err(format!("the command uses {interface}, whose work cannot be counted"))
        }
        None => Ok(work),
    });
    for (name, count) in WORK_COUNTS {
        row.metrics.insert(name.to_owned(), work.as_ref().map(count).map_err(String::clone).into());
    }
}
