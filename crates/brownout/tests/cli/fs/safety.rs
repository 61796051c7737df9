//! Tests that a run which cannot start says why, and that no process or device outlives a run.

use std::fs;
use std::process::{Child, Stdio};

use super::root_env;
use crate::posix::FaultFs;
use crate::snapshot::assert_snapshot;
use crate::support::{BROWNOUT, TestEnv, eventually, has_program};

#[test]
fn a_wrong_description_or_no_root_could_not_run_and_names_the_remedy() {
    let Some(env) = root_env(&[]).filter(|_| has_program("setpriv")) else { return };
    let mistakes = [
        "mkfs = 'no-such-mkfs'",
        "mkfs = 'true'",
        "mount = 'true'",
        r#"mount = 'mount -t tmpfs none "$BROWNOUT_DIR"'"#,
        "check = 'true'",
        "check = 'false'",
        r#"check = 'e2fsck -fy "$BROWNOUT_DEVICE"'"#,
        "type = 'nosuchfs'",
        "mkfss = 'x'",
        "version = 2",
        "options = 'errors=panic'\ntype = 'xfs'",
    ];
    let remedies = mistakes.map(|keys| {
        env.write_description("ext4", keys);
        let problems = env.fs("crash own.toml --max-states 2", &[]).is("COULD-NOT-RUN").problems();
        // The last sentence is the remedy. Earlier text may quote an outside program.
        let last_line = problems.lines().last().unwrap();
        format!("{keys:?}\n    {}", last_line.rsplit(". ").next().unwrap())
    });
    assert_snapshot(&remedies.join("\n"));
    env.write_description("ext4", r#"check = 'blkid -p -n ext4 "$BROWNOUT_DEVICE"'"#);
    for line in ["crash own.toml --max-states 2", "fuzz own.toml --checker --images 1"] {
        assert!(
            env.fs(line, &[])
                .is("COULD-NOT-RUN")
                .ids("could-not-run")
                .contains(&"control/shallow-checker/ext4")
        );
    }
    env.fs("crash ext4 --size 1M", &[]).is("COULD-NOT-RUN").snapshot();
    env.crash(&["--on", "ext4", "--size", "1M"], "true").is("COULD-NOT-RUN").says("minimum-size");
    fs::write(env.path("steps"), "write f 0 16M\nwrite a/f 0 16M\nsync").unwrap();
    env.fs("crash ext4 --workload steps", &[]).is("COULD-NOT-RUN").snapshot();
    let mut command = env.command("setpriv");
    env.run_command(command.args([
        "--euid=65534",
        "--inh-caps=+dac_override",
        "--ambient-caps=+dac_override",
        BROWNOUT,
        "fs",
        "full",
        "ext4",
    ]))
    .is("COULD-NOT-RUN")
    .says("sudo");
}

#[test]
fn a_driver_that_hangs_fails_within_the_timeout() {
    let Some(faultfs) = FaultFs::new() else { return };
    faultfs.write_description("hangs");
    faultfs.0.fs("fixtures own.toml --timeout 10s", &[]).fails_with(&["fixtures/hang"]);
    eventually("the end of every process", || processes(&faultfs.0).is_empty());
}

#[test]
fn crash_on_a_hung_driver_cleans_up_after_a_timeout_or_a_kill() {
    let Some(faultfs) = FaultFs::new() else { return };
    let env = &faultfs.0;
    faultfs.write_description("hangs");
    fs::create_dir(env.path("from")).unwrap();
    std::os::unix::fs::symlink("x".repeat(60), env.path("from/link")).unwrap();
    let options =
        ["--on", "own.toml", "--size", "32M", "--from", "from", "--workload-timeout", "2s"];
    env.crash(&options, "true").is("COULD-NOT-RUN").says("has not responded");
    let mut child = spawn_brownout(env, "crash --on own.toml --size 32M --from from -- true");
    // The main process never touches the volume: its child is the one that hangs.
    let children = format!("/proc/{0}/task/{0}/children", child.id());
    let is_linking = |pid: &str| {
        let call = fs::read_to_string(format!("/proc/{pid}/syscall")).unwrap_or_default();
        ["88 ", "266 "].iter().any(|number| call.starts_with(number))
    };
    eventually("the hang", || fs::read_to_string(&children).unwrap().split(' ').any(is_linking));
    child.kill().unwrap();
    eventually("the end of every process", || processes(env).is_empty());
    child.wait().unwrap();
}

/// The command lines of the processes that were started in `env`.
fn processes(env: &TestEnv) -> Vec<String> {
    let read = |entry: &fs::DirEntry, name| {
        String::from_utf8_lossy(&fs::read(entry.path().join(name)).unwrap_or_default()).into_owned()
    };
    let all = fs::read_dir("/proc").unwrap().flatten();
    all.filter(|entry| read(entry, "environ").contains(&env.path_string("cache")))
        .map(|entry| read(&entry, "cmdline"))
        .collect()
}

/// The number of loop devices backed by a file in `env`, or by a memory file of one of the
/// processes `engines`.
fn loop_device_count(env: &TestEnv, engines: &[String]) -> usize {
    let files = fs::read_dir("/sys/block")
        .unwrap()
        .flatten()
        .flat_map(|entry| fs::read_to_string(entry.path().join("loop/backing_file")));
    files
        .filter(|file| {
            file.contains(&env.path_string("tmp"))
                || engines.iter().any(|id| file.contains(&format!("brownout-{id}-")))
        })
        .count()
}

fn spawn_brownout(env: &TestEnv, line: &str) -> Child {
    env.command(BROWNOUT)
        .args(line.split(' '))
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap()
}

#[test]
fn nothing_outlives_an_interrupt_or_a_kill_even_of_a_frozen_volume() {
    let Some(env) = root_env(&[]) else { return };
    let runs = [
        ("fs crash ext4 --max-states 1000000 --jobs 2", "e2fsck"),
        ("fs full ext4 --size 32M", "echo ready"),
        ("crash --on ext4 -- sleep 600", "sleep\x00600"),
    ];
    for ((line, awaited), signal) in
        runs.into_iter().flat_map(|run| [(run, "-KILL"), (run, "-INT")])
    {
        let child = spawn_brownout(&env, line);
        let is_there = |text: &String| {
            text.starts_with(awaited) || text.starts_with(&format!("sh\0-c\0{awaited}"))
        };
        eventually(awaited, || processes(&env).iter().any(is_there));
        let children =
            fs::read_to_string(format!("/proc/{0}/task/{0}/children", child.id())).unwrap();
        let engines: Vec<String> = children
            .split_whitespace()
            .map(str::to_owned)
            .chain([child.id().to_string()])
            .collect();
        assert!(loop_device_count(&env, &engines) > 0, "{line}");
        assert!(
            !fs::read_to_string("/proc/self/mountinfo").unwrap().contains(&env.path_string("tmp"))
        );
        assert!(
            env.command("kill").args([signal, &child.id().to_string()]).status().unwrap().success()
        );
        let output = child.wait_with_output().unwrap();
        if signal == "-INT" {
            env.verify_output(output).is("COULD-NOT-RUN").says("interrupted");
        }
        eventually("the end of every process and loop device", || {
            processes(&env).is_empty() && loop_device_count(&env, &engines) == 0
        });
    }
}
