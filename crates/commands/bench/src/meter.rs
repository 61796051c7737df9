//! What brownout itself measures of a command. Each domain has names of its own, and no two are ever added up.

mod cgroup;
mod instructions;
mod phase;
mod rss;

use brownout_process::Outcome;
use brownout_record::Work;

pub(crate) use self::cgroup::Cgroup;
pub(crate) use self::instructions::Instructions;
pub(crate) use self::phase::Marks;
use crate::family::{Family, Name};
use crate::records::Row;

pub(crate) const WALL: &str = "external_wall_ns";
const LIFETIME_RSS: &str = "rss_lifetime_peak_bytes";
const USAGE: [&str; 4] =
    ["external_cpu_ns", "external_user_ns", "external_system_ns", LIFETIME_RSS];
pub(crate) const DISK_BEFORE: &str = "disk_prepared_bytes";
pub(crate) const LOGICAL_BEFORE: &str = "logical_prepared_bytes";
pub(crate) const DISK_AFTER: &str = "disk_final_bytes";
pub(crate) const INSTRUCTIONS: &str = "work_instructions_count";

type Count = fn(&Work) -> u64;

const WORK: [(&str, Count); 9] = [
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

pub(crate) fn disk_metric(part: &Name) -> String {
    format!("disk_of_{}_bytes", part.0)
}

/// Those that a sample of `family` has, and those of a run that counts work.
pub(crate) fn metrics(family: &Family) -> impl Iterator<Item = String> {
    let rss =
        family.memory().map_or(&[][..], |_| &phase::METRICS).iter().map(|&name| name.to_owned());
    let cgroup =
        family.memory().filter(|memory| memory.cgroup).into_iter().flat_map(|_| cgroup::metrics());
    let usual = [WALL].into_iter().chain(USAGE).map(str::to_owned);
    let disk = [DISK_BEFORE, DISK_AFTER]
        .map(str::to_owned)
        .into_iter()
        .chain(family.disk.keys().map(disk_metric));
    let work = WORK.into_iter().map(|(name, _)| name).chain([INSTRUCTIONS]).map(str::to_owned);
    usual.chain(rss).chain(cgroup).chain(disk).chain(work)
}

pub(crate) fn is_work(metric: &str) -> bool {
    metric.starts_with("work_")
}

pub(crate) fn is_resource(metric: &str) -> bool {
    ["rss_", "sampling_", "cgroup_", "disk_", "work_"].iter().any(|start| metric.starts_with(start))
}

/// Whether a harness may not report it.
pub(crate) fn is_reserved(metric: &str) -> bool {
    is_resource(metric) || metric.starts_with("external_")
}

pub(crate) fn take_outcome(outcome: &Outcome, row: &mut Row) {
    row.put(WALL, outcome.elapsed.as_nanos() as u64);
    if let Some(usage) = outcome.usage {
        let [cpu, user, system] = [usage.user + usage.system, usage.user, usage.system]
            .map(|time| time.as_nanos() as u64);
        USAGE
            .into_iter()
            .zip([cpu, user, system, usage.peak_rss_bytes])
            .for_each(|(name, value)| row.put(name, value));
    }
}

pub(crate) fn take_work(work: Result<Work, String>, row: &mut Row) {
    let work = work.and_then(|work| match work.unseen {
        Some(how) => Err(format!("the command uses {how}, whose work cannot be counted")),
        None => Ok(work),
    });
    for (name, count) in WORK {
        row.metrics.insert(name.to_owned(), work.as_ref().map(count).map_err(String::clone).into());
    }
}
