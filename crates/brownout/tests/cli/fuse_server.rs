//! Tests of `--serve` with a FUSE daemon, which the tracer must never wait for.

use std::fs;
use std::process::{Command, Stdio};

use crate::support::*;

fn has_bindfs() -> bool {
    is_root() && has_program("bindfs")
}

#[test]
fn bindfs_passes_on_the_sync_of_a_file_but_not_of_a_directory() {
    if !has_bindfs() {
        return;
    }
    let (env, id) = (TestEnv::new(), "crash/unsafe/lost-rename/back/log");
    let config = format!("{}/../../examples/fuse/brownout.toml", env!("CARGO_MANIFEST_DIR"));
    let budget = ["--max-states", "12", "--min-coverage", "0", "-j2", "--evidence", "ev"];
    env.run(&[&["run", "--config", &config], &budget[..]].concat())
        .fails_with(&[id])
        .says("by bindfs");
    env.run(&["replay", "ev"]).fails_with(&[id]);
}

#[test]
fn a_client_can_make_every_kind_of_call_on_a_private_mount() {
    if !has_bindfs() {
        return;
    }
    let env = TestEnv::new();
    fs::create_dir(env.path("mnt")).unwrap();
    let mnt = env.path_string("mnt");
    // With no attribute cache, every `stat` by the tracer would need the daemon.
    let serve = format!("bindfs -o attr_timeout=0,entry_timeout=0 back {mnt}");
    let (ready, check) = (format!("mountpoint -q {mnt}"), format!("grep -qx old {mnt}/f"));
    let workload = format!(
        "set -e; ln {mnt}/f other 2>&- || :; cd {mnt}; mkdir d; echo x > d/a; chmod 600 d/a; \
         truncate -s 9 d/a; touch d/a; ln -s a d/b; cat d/b /proc/self/cwd/f; rm -r d"
    );
    let steps = ["--serve", &serve, "--ready", &ready, "--check", &check];
    let budget = ["--max-states", "5", "--min-coverage", "0", "--workload-timeout", "60"];
    let setup = ["--setup", "mkdir back; echo old > back/f"];
    let ran = env.crash(&[&setup[..], &steps, &budget].concat(), &workload);
    assert!(ran.ids("pass").contains(&"crash/states"), "{}", ran.text);
    assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains(&mnt));
}

#[test]
fn a_signal_ends_the_daemon_and_its_client() {
    if !has_bindfs() {
        return;
    }
    for signal in ["-TERM", "-KILL"] {
        let env = TestEnv::new();
        let pids = env.path_string("pids");
        let serve = format!("echo $$ >> {pids}; exec bindfs -f back mnt");
        let workload = format!("echo $$ >> {pids}; while :; do echo x > mnt/f; sleep 0.1; done");
        let mut command = env.command(BROWNOUT);
        command.args(["crash", "--setup", "mkdir back mnt", "--serve", &serve]);
        command.args(["--ready", "mountpoint -q mnt", "--", "sh", "-c", &workload]);
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        eventually("the client runs", || {
            fs::read_to_string(&pids).is_ok_and(|pids| pids.lines().count() == 2)
        });
        let kill = format!("kill {signal} {}", child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        eventually("brownout exits", || child.try_wait().unwrap().is_some());
        let is_alive =
            |pid: &str| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty());
        eventually("every process ends", || !env.read("pids").lines().any(is_alive));
    }
}
