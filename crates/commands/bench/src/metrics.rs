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
pub(crate) use self::phase::{MemoryWatcher, PhaseMarkers};
use crate::family::{BenchFamily, FamilyItemId};
use crate::records::SampleRow;

pub(crate) const WALL_TIME: &str = "external_wall_ns";
const LIFETIME_RSS: &str = "rss_lifetime_peak_bytes";
const USAGE: [&str; 5] =
    [WALL_TIME, "external_cpu_ns", "external_user_ns", "external_system_ns", LIFETIME_RSS];
pub(crate) const DISK_BEFORE: &str = "disk_prepared_bytes";
pub(crate) const LOGICAL_BEFORE: &str = "logical_prepared_bytes";
pub(crate) const DISK_AFTER: &str = "disk_final_bytes";
pub(crate) const INSTRUCTIONS: &str = "work_instructions_count";

type IoCountGetter = fn(&IoCounts) -> u64;

const WORK_COUNTS: [(&str, IoCountGetter); 9] = [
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

pub(crate) fn disk_metric(part: &FamilyItemId) -> String {
    format!("disk_of_{}_bytes", part.0)
}

/// The names of all the metrics that brownout measures for `family`, including the work counts.
pub(crate) fn metric_names(family: &BenchFamily) -> Vec<String> {
    let mut names: Vec<String> = USAGE.map(str::to_owned).into();
    if let Some(memory) = family.memory() {
        names.extend(phase::METRICS.map(str::to_owned));
        if memory.cgroup {
            names.extend(cgroup::metric_names());
        }
    }
    names.extend([DISK_BEFORE, DISK_AFTER].map(str::to_owned));
    names.extend(family.disk.keys().map(disk_metric));
    names.extend(WORK_COUNTS.map(|(name, _)| name.to_owned()));
    names.push(INSTRUCTIONS.to_owned());
    names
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
    let [wall, cpu, user, system, peak_rss] = USAGE;
    row.set_time(wall, result.elapsed);
    if let Some(usage) = result.usage {
        row.set_time(cpu, usage.user + usage.system);
        row.set_time(user, usage.user);
        row.set_time(system, usage.system);
        row.set_metric(peak_rss, usage.peak_rss_bytes);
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
