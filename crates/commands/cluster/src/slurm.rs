//! `sbatch`, `squeue` and `scancel`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::{Error, Job};

/// `sbatch` itself retries for two minutes when the queue is full.
const LIMIT: Duration = Duration::from_secs(150);
const MOST_OUTPUT_BYTES: u64 = 64 << 20;
/// The states from which a task never runs again. One that this does not know is waited for.
const ENDED: [&str; 10] = [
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

/// What Slurm knows of the latest task of one shard.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Task {
    pub(crate) is_live: bool,
    array: u64,
    pub(crate) state: String,
    /// Its node, or why it waits.
    pub(crate) place: String,
}

/// Runs one of Slurm's commands to its end, even after Ctrl-C, and returns its stdout.
fn call(program: &'static str, arguments: &[String]) -> Result<String, Error> {
    let run = || -> io::Result<Result<String, String>> {
        let [stdout, stderr] = [tempfile::tempfile()?, tempfile::tempfile()?];
        let mut command = Command::new(program);
        command.args(arguments).stdin(Stdio::null());
        // The user's own filters would hide our tasks.
        for (name, _) in std::env::vars_os() {
            if [&b"SQUEUE_"[..], b"SCANCEL_"]
                .iter()
                .any(|start| name.as_encoded_bytes().starts_with(start))
            {
                command.env_remove(name);
            }
        }
        command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        let mut child = brownout_sys::spawn_bound(command, &[])?;
        let started = Instant::now();
        let status = loop {
            match child.try_wait()? {
                Some(status) => break status,
                None if started.elapsed() < LIMIT => std::thread::sleep(Duration::from_millis(10)),
                None => {
                    child.kill().and_then(|()| child.wait())?;
                    return Ok(Err(format!("it gave no answer in {LIMIT:?}")));
                }
            }
        };
        let read = |mut file: File| -> io::Result<String> {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.take(MOST_OUTPUT_BYTES).read_to_end(&mut bytes))?;
            Ok(String::from_utf8_lossy(&bytes).trim().to_owned())
        };
        Ok(if status.success() { Ok(read(stdout)?) } else { Err(read(stderr)?) })
    };
    run()
        .map_err(|cause| Error::NoSlurm(program, cause))?
        .map_err(|said| Error::Slurm(program, said))
}

/// `1,2,3,7` as `1-3,7`.
fn ranges(shards: &[u32]) -> String {
    let runs = shards.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        only => only[0].to_string(),
    });
    runs.collect::<Vec<String>>().join(",")
}

/// Submits an array with a task for each of `shards`, and says what it is.
pub(crate) fn submit(job: &Job, script: &Path, shards: &[u32]) -> Result<String, Error> {
    let (options, ranges) = (&job.options, ranges(shards));
    let throttle = options.most_running.map_or(String::new(), |most| format!("%{most}"));
    let logs = options.dir.to_string_lossy().replace('%', "%%");
    let ours = [
        "--parsable".to_owned(),
        format!("--job-name={}", job.name()),
        format!("--array={ranges}{throttle}"),
        format!("--output={logs}/shard-%a.log"),
        "--open-mode=append".to_owned(),
        script.to_string_lossy().into_owned(),
    ];
    let id = call("sbatch", &[&options.sbatch[..], &ours].concat())?;
    Ok(format!("{ranges} as job {id}"))
}

/// By shard. Slurm forgets a task some minutes after its end.
pub(crate) fn tasks(job: &Job) -> Result<BTreeMap<u32, Task>, Error> {
    let name = format!("--name={}", job.name());
    let arguments =
        ["--noheader", "--all", "--array", "--states=all", "--format=%F %K %T %R", &name];
    call("squeue", &arguments.map(str::to_owned)).map(|text| parse_tasks(&text))
}

fn parse_tasks(text: &str) -> BTreeMap<u32, Task> {
    let parse = |line: &str| {
        let mut words = line.trim().splitn(4, ' ');
        let (array, shard) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
        let (state, place) =
            (words.next()?.to_owned(), words.next().unwrap_or_default().to_owned());
        Some((shard, Task { is_live: !ENDED.contains(&state.as_str()), array, state, place }))
    };
    let mut tasks: Vec<(u32, Task)> = text.lines().filter_map(parse).collect();
    // Of several for one shard the map keeps the last: one that is live, or else the newest.
    tasks.sort();
    tasks.into_iter().collect()
}

pub(crate) fn cancel(job: &Job) -> Result<(), Error> {
    call("scancel", &[format!("--name={}", job.name())]).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_become_ranges() {
        assert_eq!(ranges(&[1, 2, 3, 7, 9, 10]), "1-3,7,9-10");
    }

    #[test]
    fn a_live_task_speaks_for_its_shard_and_an_unknown_state_is_live() {
        let text = "CLUSTER: a\n9 1 PENDING (Nodes are down, drained)\n12 1 FAILED n1\n\
                    9 2 TIMEOUT n2\n12 2 COMPLETED n1\n9 3-8 CANCELLED (None)\n9 4 NOVEL n2";
        let tasks = parse_tasks(text);
        let seen: Vec<_> =
            tasks.iter().map(|(shard, task)| (*shard, task.is_live, &*task.place)).collect();
        assert_eq!(
            seen,
            [(1, true, "(Nodes are down, drained)"), (2, false, "n1"), (4, true, "n2")]
        );
    }

    #[test]
    fn no_damaged_queue_panics() {
        brownout_testkit::fuzz("9 1 PENDING (None)\n12 2 FAILED n1", |text| {
            parse_tasks(text).len() == 2
        });
    }
}
