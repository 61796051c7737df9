//! Tests of `brownout soak`, against real servers and against a test server with planted faults.

mod durability;
mod faults;
mod iscsi;
mod local;
mod nbd;
mod planted;
mod quirks;

use std::fs;
use std::process::{Child, Stdio};

use crate::support::{RunOutput, TestEnv, eventually};

const NBD_URI: &str = "nbd+unix:///?socket=nbd.sock";

/// A server process that a test started, which is killed when this value is dropped.
struct TestServer(Child);

impl TestServer {
    /// Runs `command`, and waits for it to create `ready_file`.
    fn start(env: &TestEnv, command: &str, ready_file: &str) -> Self {
        let _ = fs::remove_file(env.path(ready_file));
        let mut shell = env.command("sh");
        shell.args(["-c", &format!("exec {command}")]).stdout(Stdio::null()).stderr(Stdio::null());
        let mut server = Self(shell.spawn().unwrap());
        eventually(command, || {
            assert_eq!(server.0.try_wait().unwrap(), None, "{command}");
            env.path(ready_file).exists()
        });
        server
    }

    fn nbdkit(env: &TestEnv, arguments: &str) -> Self {
        let _ = fs::remove_file(env.path("nbd.sock"));
        Self::start(
            env,
            &format!("nbdkit --exit-with-parent -U nbd.sock -P nbd.pid {arguments}"),
            "nbd.pid",
        )
    }
}

impl Drop for TestServer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Builds the arguments of a confirmed soak. The defaults keep a busy test machine from looking
/// like a hang, and end the run by request count and not by time.
fn soak_args<'a>(target: &'a str, options: &'a str) -> Vec<&'a str> {
    let has = |option: &str| options.split(' ').any(|word| word == option);
    let defaults = [["-W", "60"], ["--operations", "400"]].into_iter().filter(|pair| !has(pair[0]));
    ["soak", target, "-d", "-y"]
        .into_iter()
        .chain(defaults.flatten())
        .chain(options.split(' '))
        .collect()
}

/// The messages of the failing checks of `ran`, without the notes that vary from run to run.
fn failure_messages(ran: &RunOutput) -> String {
    let checks = ran.json["checks"].as_array().unwrap().iter();
    let failures = checks.filter(|check| check["status"] == "fail");
    failures.map(|check| format!("{}\n", check["message"].as_str().unwrap())).collect()
}

impl TestEnv {
    #[track_caller]
    fn soak(&self, target: &str, options: &str) -> RunOutput {
        self.run(&soak_args(target, options))
    }

    /// Starts a soak that runs until it is stopped, and returns once its first matrix pass is over.
    fn start_endless_soak(&self, target: &str, options: &str) -> Child {
        let options = format!(
            "{options} --operations 1G -t 10m -P begun --include past-end --json report.json"
        );
        let mut command = self.command(crate::support::BROWNOUT);
        command.args(soak_args(target, &options)).stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = command.spawn().unwrap();
        eventually("the soak", || {
            fs::read_to_string(self.path("begun")).is_ok_and(|text| text.contains("survived"))
        });
        child
    }

    fn sh(&self, script: &str) -> String {
        let output = self.command("sh").args(["-ec", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    /// Creates `disk.img`: 4 MiB of the byte 0x77.
    fn create_disk(&self) {
        fs::write(self.path("disk.img"), vec![0x77; 4 << 20]).unwrap();
    }

    /// Asserts that every sector of `disk.img` in the range 1001,3001 has changed, and no other
    /// has.
    #[track_caller]
    fn assert_only_range_changed(&self) {
        let bytes = fs::read(self.path("disk.img")).unwrap();
        assert_eq!(bytes.len(), 4 << 20);
        for (sector, bytes) in bytes.chunks(512).enumerate() {
            assert_eq!(bytes != [0x77; 512], (1001..4002).contains(&sector), "sector {sector}");
        }
    }
}

/// Every option that all targets support, with the range that `assert_only_range_changed` expects.
const ALL_OPTIONS: &str =
    "-r 1001,3001 -Z -e -v -A 1ms -S 7 -M 0x1FE00 -w 3 -q 5 -P crumbs --sink sink";
