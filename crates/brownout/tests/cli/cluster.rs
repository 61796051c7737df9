//! Tests of `brownout cluster`, against a two-node Slurm that runs on the loopback interface.

use std::fs;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use crate::shards::MANY_STATES;
use crate::support::{
    BROWNOUT, CHECK, SAFE_SAVE, SETUP, TestEnv, eventually, has_program, is_root,
};

/// Starts Slurm's daemons. It runs in a PID namespace, so the daemons and their tasks all die with
/// it. The daemons listen on the host name's address, so the host name is set to localhost.
const START_DAEMONS: &str = r#"
hostname localhost
mungekey --keyfile=munge.key
munged --foreground --force --key-file="$PWD/munge.key" --socket="$PWD/munge.sock" --pid-file="$PWD/munge.pid" --seed-file="$PWD/munge.seed" &
until [ -S munge.sock ]; do sleep 0.05; done
slurmctld -D &
slurmd -D -N one &
slurmd -D -N two &
read -r _
"#;

/// A private two-node Slurm cluster, which stops when this value is dropped.
struct TestCluster {
    daemons: Child,
    env: TestEnv,
}

impl TestCluster {
    fn start() -> Option<Self> {
        if !(is_root()
            && ["munged", "slurmctld", "slurmd", "sbatch", "unshare"].into_iter().all(has_program))
        {
            return None;
        }
        let env = crate::posix::env();
        let home = env.path_string("slurm");
        fs::create_dir(&home).unwrap();
        let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [control, one, two] = listeners.map(|listener| listener.local_addr().unwrap().port());
        let settings = format!(
            "ClusterName=test\nSlurmctldHost=localhost(127.0.0.1)\nSlurmctldPort={control}\nSlurmUser=root\n\
             AuthType=auth/munge\nAuthInfo=socket={home}/munge.sock\nStateSaveLocation={home}/state\n\
             SlurmdSpoolDir={home}/spool-%n\nSlurmctldPidFile={home}/control.pid\nSlurmdPidFile={home}/%n.pid\n\
             CommunicationParameters=NoInAddrAny,NoCtldInAddrAny\nProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\n\
             SlurmdParameters=config_overrides\nSchedulerParameters=batch_sched_delay=0,sched_interval=1\n\
             SelectType=select/linear\nMpiDefault=none\nMailProg=/bin/true\nReturnToService=2\n\
             NodeName=one NodeHostname=localhost NodeAddr=127.0.0.1 Port={one} CPUs=1\n\
             NodeName=two NodeHostname=localhost NodeAddr=127.0.0.1 Port={two} CPUs=1\n\
             PartitionName=all Nodes=one,two Default=YES State=UP\n"
        );
        fs::write(env.path("slurm/slurm.conf"), settings).unwrap();
        let log = fs::File::create(env.path("slurm/log")).unwrap();
        let daemons = (env
            .command("unshare")
            .current_dir(&home)
            .env("SLURM_CONF", env.path("slurm/slurm.conf")))
        .args([
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
            "--uts",
            "sh",
            "-ec",
            START_DAEMONS,
        ])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(log)
        .spawn()
        .unwrap();
        let slurm = Self { daemons, env };
        eventually("munge", || slurm.env.path("slurm/munge.sock").exists());
        eventually("two idle nodes", || slurm.shell_output("sinfo -h -o %D:%t") == "2:idle\n");
        Some(slurm)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = self.env.command(program);
        command.env("SLURM_CONF", self.env.path("slurm/slurm.conf"));
        command
    }

    fn shell_output(&self, line: &str) -> String {
        String::from_utf8(self.command("sh").args(["-c", line]).output().unwrap().stdout).unwrap()
    }

    /// Starts `brownout cluster`. A killed task leaves its scratch space behind, so `TMPDIR` points
    /// away from the directory that is checked for leftovers.
    fn spawn_cluster(&self, options: &str, words: &[&str]) -> Child {
        let mut command = self.command(BROWNOUT);
        command.args(["cluster", "--json", "report.json"]).args(options.split(' '));
        command.env("TMPDIR", self.env.path("slurm")).arg("--").args(words);
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }
}

impl Drop for TestCluster {
    fn drop(&mut self) {
        // `wait` closes the script's stdin, which makes it exit.
        self.daemons.wait().unwrap();
    }
}

#[test]
fn a_job_survives_cancellation_and_a_lost_shard_and_then_merges() {
    let Some(slurm) = TestCluster::start() else { return };
    let (env, home) = (&slurm.env, slurm.env.path_string(""));
    // While the file `hold` exists, shard 2 blocks at its eighth check, and writes out its job id.
    let check = format!(
        r#"echo "$SLURMD_NODENAME" >> {home}/log$SLURM_ARRAY_TASK_ID
        if [ "$SLURM_ARRAY_TASK_ID" = 2 ] && [ -e {home}/hold ] && [ $(wc -l < {home}/log2) -ge 8 ]; then
          echo $SLURM_JOB_ID > {home}/new; mv {home}/new {home}/held; sleep 1000
        fi; {CHECK}"#
    );
    let options = ["--setup", SETUP, "--check", &check, "--evidence", "e", "--scratch", "slurm"];
    let whole = env.crash(&options, MANY_STATES).is("PASS");
    let words = ["brownout", "crash", "--trace", "e", "-j1", "--timeout", "1h"];
    let held = || {
        eventually("shard 2 is held", || env.path("held").exists());
        let job = env.read("held");
        fs::remove_file(env.path("held")).unwrap();
        job
    };
    fs::write(env.path("hold"), "").unwrap();

    let first = slurm.spawn_cluster("--shards 3 --dir shared", &words);
    held();
    let second = slurm.spawn_cluster("--shards 3 --dir shared", &words).wait_with_output().unwrap();
    env.verify_output(second).is("COULD-NOT-RUN").snapshot();
    slurm.shell_output(&format!("kill -INT {}", first.id()));
    env.verify_output(first.wait_with_output().unwrap()).is("COULD-NOT-RUN").snapshot();
    eventually("an empty queue", || slurm.shell_output("squeue -h").is_empty());

    let again = slurm.spawn_cluster("--shards 3 --dir shared", &words);
    let job = held();
    fs::remove_file(env.path("hold")).unwrap();
    slurm.shell_output(&format!("scancel --signal=KILL --full {job}"));
    let ran = env
        .verify_output(again.wait_with_output().unwrap())
        .matches_run(&whole, &["shards_", "crash/recording"])
        .says("resubmitting shard 2");
    assert_eq!(ran.count("shards_resubmitted_count"), 1);
    assert!(env.read("shared/shard-2.log").contains("already saved"));
    let nodes = ["log1", "log2", "log3"].map(|log| env.read(log)).concat();
    assert!(nodes.contains("one") && nodes.contains("two"));

    let ended = |options: &str, words: &[&str]| {
        env.verify_output(slurm.spawn_cluster(options, words).wait_with_output().unwrap())
    };
    ended("--shards 3 --dir shared", &words).is("COULD-NOT-RUN").snapshot();
    ended("--shards 2 --dir shared", &words).is("COULD-NOT-RUN").snapshot();
    ended("--shards 1 --dir a --sbatch=--partition=none", &words)
        .is("COULD-NOT-RUN")
        .says("nvalid partition");
    let lost = ended("--shards 1 --dir b --attempts 2", &["posix", "nowhere"]).is("COULD-NOT-RUN");
    assert!(lost.note("cluster/shard-1", "it said").contains("cannot test"));
    lost.says("by attempt 2");
}

#[test]
fn a_command_that_cannot_be_sharded_is_refused_before_slurm_is_contacted() {
    let env = TestEnv::new();
    for (words, why) in [
        ("soak disk.img", "can be split"),
        ("fs full ext4", "can be split"),
        ("crash -- true", "can be split"),
        ("posix . --json=x", "each shard would get --json"),
        ("posix . --no-such-option", "unexpected argument"),
        ("fs crash no-such-filesystem", "no-such-filesystem"),
    ] {
        let start = ["cluster", "--shards", "2", "--dir", "shared", "--"];
        env.run(&[&start[..], &words.split(' ').collect::<Vec<_>>()].concat())
            .is("COULD-NOT-RUN")
            .says(why);
        assert!(!env.path("shared").exists());
    }
    let mut command = env.command(BROWNOUT);
    command.env("PATH", "/nonexistent").args([
        "cluster",
        "--shards=2",
        "--dir=shared",
        "--",
        "posix",
        ".",
    ]);
    env.run_command(&mut command).is("COULD-NOT-RUN").says("slurm-client");
}

#[test]
fn a_shard_whose_evidence_appears_late_is_neither_lost_nor_run_again() {
    for state in ["COMPLETED", "FAILED"] {
        let env = TestEnv::new();
        let whole = env.crash(&["--setup", SETUP, "--check", CHECK, "--evidence", "e"], SAFE_SAVE);
        fs::create_dir(env.path("bin")).unwrap();
        // The task runs at once, and its evidence stays hidden until the fourth query.
        env.script(
            "bin/sbatch",
            "for script; do :; done; SLURM_ARRAY_TASK_ID=1 sh $script > log; mv shared/shard-1 hidden; echo 1",
        );
        env.script(
            "bin/squeue",
            &format!(
                "[ -e log ] || exit 0; echo >> queries; echo 1 1 {state} node
                if [ $(wc -l < queries) = 4 ]; then mv hidden shared/shard-1; fi"
            ),
        );
        let attempts = if state == "COMPLETED" { "--attempts=3" } else { "--attempts=1" };
        let mut command = env.command(BROWNOUT);
        command
            .env("PATH", format!("{}:{}", env.path_string("bin"), std::env::var("PATH").unwrap()));
        command.args(["cluster", "--shards=1", "--dir=shared", "--json=report.json", attempts]);
        command.args(["--program", BROWNOUT, "--", "crash", "--trace", "e"]);
        let ran = env.run_command(&mut command).is(&whole.verdict).says("not yet visible");
        assert_eq!(ran.count("shards_resubmitted_count"), 0);
    }
}
