//! Runs Slurm's `sbatch`, `squeue` and `scancel`, and parses their output.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::{ClusterJob, Error};

/// The timeout for a Slurm command. `sbatch` itself retries for two minutes when the queue is full.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(150);
const MAX_OUTPUT_BYTES: u64 = 64 << 20;
/// The states from which a task never runs again. A task in any other state, even an unknown one,
/// is still waited for.
const FINAL_STATES: [&str; 10] = [
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "REVOKED",
    "TIMEOUT",
];

/// What `squeue` reports about one shard's task.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SlurmTask {
    pub(crate) is_live: bool,
    array_id: u64,
    pub(crate) state: String,
    /// The node that the task ran on, or the reason why it is pending.
    pub(crate) node_or_reason: String,
}

/// Runs a Slurm command to completion, even after Ctrl-C, and returns its stdout.
fn run_slurm(program: &'static str, arguments: &[String]) -> Result<String, Error> {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null());
    // The user's default filters in these variables could hide our tasks.
    for (name, _) in std::env::vars_os() {
        if ["SQUEUE_", "SCANCEL_"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
            command.env_remove(name);
        }
    }
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    match brownout_sys::output_with_timeout(command, COMMAND_TIMEOUT, MAX_OUTPUT_BYTES) {
        Ok(output) if output.status.success() => Ok(text(&output.stdout)),
        Ok(output) => Err(Error::Slurm(program, text(&output.stderr))),
        Err(cause) if matches!(cause.kind(), ErrorKind::TimedOut | ErrorKind::FileTooLarge) => {
            Err(Error::Slurm(program, cause.to_string()))
        }
        Err(cause) => Err(Error::NoSlurm(program, cause)),
    }
}

/// Formats shard numbers for `--array`: `[1, 2, 3, 7]` becomes `1-3,7`.
fn format_ranges(shards: &[u32]) -> String {
    let runs = shards.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        only => only[0].to_string(),
    });
    runs.collect::<Vec<String>>().join(",")
}

/// Submits a job array with a task for each of `shards`. Returns a description for the status line.
pub(crate) fn submit(job: &ClusterJob, script: &Path, shards: &[u32]) -> Result<String, Error> {
    let (options, ranges) = (&job.options, format_ranges(shards));
    let throttle = options.max_running.map_or(String::new(), |max| format!("%{max}"));
    let logs = options.dir.to_string_lossy().replace('%', "%%");
    let fixed = [
        "--parsable".to_owned(),
        format!("--job-name={}", job.name()),
        format!("--array={ranges}{throttle}"),
        format!("--output={logs}/shard-%a.log"),
        "--open-mode=append".to_owned(),
        script.to_string_lossy().into_owned(),
    ];
    let id = run_slurm("sbatch", &[&options.sbatch[..], &fixed].concat())?;
    Ok(format!("{ranges} as job {id}"))
}

/// The current task of each shard. Slurm forgets a task some minutes after it ends.
pub(crate) fn query_tasks(job: &ClusterJob) -> Result<BTreeMap<u32, SlurmTask>, Error> {
    let name = format!("--name={}", job.name());
    let arguments =
        ["--noheader", "--all", "--array", "--states=all", "--format=%F %K %T %R", &name];
    run_slurm("squeue", &arguments.map(str::to_owned)).map(|text| parse_tasks(&text))
}

fn parse_tasks(text: &str) -> BTreeMap<u32, SlurmTask> {
    let parse = |line: &str| {
        let mut words = line.trim().splitn(4, ' ');
        let (array_id, shard) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
        let (state, node_or_reason) =
            (words.next()?.to_owned(), words.next().unwrap_or_default().to_owned());
        let is_live = !FINAL_STATES.contains(&state.as_str());
        Some((shard, SlurmTask { is_live, array_id, state, node_or_reason }))
    };
    let mut tasks: Vec<(u32, SlurmTask)> = text.lines().filter_map(parse).collect();
    // The map keeps a shard's last task in sort order: a live task, or else the newest.
    tasks.sort();
    tasks.into_iter().collect()
}

pub(crate) fn cancel(job: &ClusterJob) -> Result<(), Error> {
    run_slurm("scancel", &[format!("--name={}", job.name())]).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn consecutive_shards_are_formatted_as_ranges() {
        assert_eq!(format_ranges(&[1, 2, 3, 7, 9, 10]), "1-3,7,9-10");
    }

    #[test]
    fn a_live_task_is_preferred_and_an_unknown_state_counts_as_live() {
        let text = "CLUSTER: a\n9 1 PENDING (Nodes are down, drained)\n12 1 FAILED n1\n\
                    9 2 TIMEOUT n2\n12 2 COMPLETED n1\n9 3-8 CANCELLED (None)\n9 4 NOVEL n2";
        let tasks = parse_tasks(text);
        let seen: Vec<_> = tasks.values().map(|it| (it.is_live, &*it.node_or_reason)).collect();
        assert_eq!(seen, [(true, "(Nodes are down, drained)"), (false, "n1"), (true, "n2")]);
        assert!(tasks.into_keys().eq([1, 2, 4]));
    }

    #[test]
    fn no_damaged_squeue_output_panics() {
        brownout_testkit::fuzz("9 1 PENDING (None)\n12 2 FAILED n1", |text| {
            parse_tasks(text).len() == 2
        });
    }
}
