//! `brownout cluster`, on a Slurm of two nodes that each test starts on loopback.

use std::fs;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use crate::shards::MANY;
use crate::support::{BROWNOUT, CHECK, Lab, SAFE, SETUP, eventually, has, is_root};

/// Its daemons and tasks are in a PID namespace, and all end with it. They listen where the host's name leads.
const DAEMONS: &str = r#"
hostname localhost
mungekey --keyfile=munge.key
munged --foreground --force --key-file="$PWD/munge.key" --socket="$PWD/munge.sock" --pid-file="$PWD/munge.pid" --seed-file="$PWD/munge.seed" &
until [ -S munge.sock ]; do sleep 0.05; done
slurmctld -D &
slurmd -D -N one &
slurmd -D -N two &
read -r _
"#;

struct Slurm {
    daemons: Child,
    lab: Lab,
}

impl Slurm {
    fn start() -> Option<Self> {
        if !(is_root()
            && ["munged", "slurmctld", "slurmd", "sbatch", "unshare"].into_iter().all(has))
        {
            return None;
        }
        let lab = crate::posix::lab();
        let home = lab.text("slurm");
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
        fs::write(lab.path("slurm/slurm.conf"), settings).unwrap();
        let log = fs::File::create(lab.path("slurm/log")).unwrap();
        let daemons = (lab
            .command("unshare")
            .current_dir(&home)
            .env("SLURM_CONF", lab.path("slurm/slurm.conf")))
        .args(["--pid", "--fork", "--kill-child", "--mount-proc", "--uts", "sh", "-ec", DAEMONS])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(log)
        .spawn()
        .unwrap();
        let slurm = Self { daemons, lab };
        eventually("munge", || slurm.lab.path("slurm/munge.sock").exists());
        eventually("two idle nodes", || slurm.ask("sinfo -h -o %D:%t") == "2:idle\n");
        Some(slurm)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = self.lab.command(program);
        command.env("SLURM_CONF", self.lab.path("slurm/slurm.conf"));
        command
    }

    fn ask(&self, line: &str) -> String {
        String::from_utf8(self.command("sh").args(["-c", line]).output().unwrap().stdout).unwrap()
    }

    /// A task that is killed leaves its scratch space, so that is not in the lab's.
    fn cluster(&self, options: &str, words: &[&str]) -> Child {
        let mut command = self.command(BROWNOUT);
        command.args(["cluster", "--json", "report.json"]).args(options.split(' '));
        command.env("TMPDIR", self.lab.path("slurm")).arg("--").args(words);
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }
}

impl Drop for Slurm {
    fn drop(&mut self) {
        // Waiting closes their stdin.
        self.daemons.wait().unwrap();
    }
}

#[test]
fn a_job_is_cancelled_taken_up_again_loses_a_shard_and_merges() {
    let Some(slurm) = Slurm::start() else { return };
    let (lab, home) = (&slurm.lab, slurm.lab.text(""));
    // While there is a `hold`, shard 2 stops at its eighth check, and says which job it is.
    let check = format!(
        r#"echo "$SLURMD_NODENAME" >> {home}/log$SLURM_ARRAY_TASK_ID
        if [ "$SLURM_ARRAY_TASK_ID" = 2 ] && [ -e {home}/hold ] && [ $(wc -l < {home}/log2) -ge 8 ]; then
          echo $SLURM_JOB_ID > {home}/new; mv {home}/new {home}/held; sleep 1000
        fi; {CHECK}"#
    );
    let options = ["--setup", SETUP, "--check", &check, "--evidence", "e", "--scratch", "slurm"];
    let whole = lab.crash(&options, MANY).is("PASS");
    let words = ["brownout", "crash", "--trace", "e", "-j1", "--timeout", "1h"];
    let held = || {
        eventually("shard 2 is held", || lab.path("held").exists());
        let job = lab.read("held");
        fs::remove_file(lab.path("held")).unwrap();
        job
    };
    fs::write(lab.path("hold"), "").unwrap();

    let first = slurm.cluster("--shards 3 --dir shared", &words);
    held();
    let second = slurm.cluster("--shards 3 --dir shared", &words).wait_with_output().unwrap();
    lab.judge(second).is("COULD-NOT-RUN").says("is watching");
    slurm.ask(&format!("kill -INT {}", first.id()));
    lab.judge(first.wait_with_output().unwrap()).is("COULD-NOT-RUN").says("the job is cancelled");
    eventually("an empty queue", || slurm.ask("squeue -h").is_empty());

    let again = slurm.cluster("--shards 3 --dir shared", &words);
    let job = held();
    fs::remove_file(lab.path("hold")).unwrap();
    slurm.ask(&format!("scancel --signal=KILL --full {job}"));
    let ran = lab
        .judge(again.wait_with_output().unwrap())
        .equals(&whole, &["shards_", "crash/recording"])
        .says("shard 2 is lost");
    assert_eq!(ran.count("shards_resubmitted_count"), 1);
    assert!(lab.read("shared/shard-2.log").contains("resumed: after"));
    let nodes = ["log1", "log2", "log3"].map(|log| lab.read(log)).concat();
    assert!(nodes.contains("one") && nodes.contains("two"));

    let ended = |options: &str, words: &[&str]| {
        lab.judge(slurm.cluster(options, words).wait_with_output().unwrap())
    };
    ended("--shards 3 --dir shared", &words).is("COULD-NOT-RUN").says("is over");
    ended("--shards 2 --dir shared", &words).is("COULD-NOT-RUN").says("another job");
    ended("--shards 1 --dir a --sbatch=--partition=none", &words)
        .is("COULD-NOT-RUN")
        .says("nvalid partition");
    let lost = ended("--shards 1 --dir b --attempts 2", &["posix", "nowhere"]).is("COULD-NOT-RUN");
    assert!(lost.note("cluster/shard-1", "it said").contains("cannot test"));
    lost.says("after attempt 2");
}

#[test]
fn what_cannot_be_split_is_refused_before_slurm_is_asked() {
    let lab = Lab::new();
    for (words, why) in [
        ("soak disk.img", "can be split"),
        ("fs full ext4", "can be split"),
        ("crash -- true", "can be split"),
        ("posix . --json=x", "each shard would get --json"),
        ("posix . --no-such-option", "unexpected argument"),
        ("fs crash no-such-filesystem", "no-such-filesystem"),
    ] {
        let start = ["cluster", "--shards", "2", "--dir", "shared", "--"];
        lab.run(&[&start[..], &words.split(' ').collect::<Vec<_>>()].concat())
            .is("COULD-NOT-RUN")
            .says(why);
        assert!(!lab.path("shared").exists());
    }
    let mut command = lab.command(BROWNOUT);
    command.env("PATH", "/nonexistent").args([
        "cluster",
        "--shards=2",
        "--dir=shared",
        "--",
        "posix",
        ".",
    ]);
    lab.finish(&mut command).is("COULD-NOT-RUN").says("slurm-client");
}

#[test]
fn a_shard_whose_evidence_appears_late_is_neither_lost_nor_run_again() {
    for state in ["COMPLETED", "FAILED"] {
        let lab = Lab::new();
        let whole = lab.crash(&["--setup", SETUP, "--check", CHECK, "--evidence", "e"], SAFE);
        fs::create_dir(lab.path("bin")).unwrap();
        // The task runs at once, and its evidence stays hidden until the fourth query.
        lab.script(
            "bin/sbatch",
            "for script; do :; done; SLURM_ARRAY_TASK_ID=1 sh $script > log; mv shared/shard-1 hidden; echo 1",
        );
        lab.script(
            "bin/squeue",
            &format!(
                "[ -e log ] || exit 0; echo >> queries; echo 1 1 {state} node
                if [ $(wc -l < queries) = 4 ]; then mv hidden shared/shard-1; fi"
            ),
        );
        let attempts = if state == "COMPLETED" { "--attempts=3" } else { "--attempts=1" };
        let mut command = lab.command(BROWNOUT);
        command.env("PATH", format!("{}:{}", lab.text("bin"), std::env::var("PATH").unwrap()));
        command.args(["cluster", "--shards=1", "--dir=shared", "--json=report.json", attempts]);
        command.args(["--program", BROWNOUT, "--", "crash", "--trace", "e"]);
        let ran = lab.finish(&mut command).is(&whole.verdict).says("not yet visible");
        assert_eq!(ran.count("shards_resubmitted_count"), 0);
    }
}
