//! `brownout soak`, on real servers and on one of our own that has planted faults.

mod durability;
mod faults;
mod iscsi;
mod knowledge;
mod local;
mod nbd;
mod planted;

use std::fs;
use std::process::{Child, Stdio};

use crate::support::{Lab, Ran, eventually};

const NBD: &str = "nbd+unix:///?socket=nbd.sock";

/// A process that a test started, and that ends with it.
struct Server(Child);

impl Server {
    /// Runs `command`, and waits for it to make the file `sign`.
    fn start(lab: &Lab, command: &str, sign: &str) -> Self {
        let _ = fs::remove_file(lab.path(sign));
        let mut shell = lab.command("sh");
        shell.args(["-c", &format!("exec {command}")]).stdout(Stdio::null()).stderr(Stdio::null());
        let mut server = Self(shell.spawn().unwrap());
        eventually(command, || {
            assert_eq!(server.0.try_wait().unwrap(), None, "{command}");
            lab.path(sign).exists()
        });
        server
    }

    fn nbdkit(lab: &Lab, arguments: &str) -> Self {
        let _ = fs::remove_file(lab.path("nbd.sock"));
        Self::start(
            lab,
            &format!("nbdkit --exit-with-parent -U nbd.sock -P nbd.pid {arguments}"),
            "nbd.pid",
        )
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The arguments of a confirmed soak. A busy test machine must not look like a hang, or end the traffic early.
fn arguments<'a>(target: &'a str, options: &'a str) -> Vec<&'a str> {
    let has = |option: &str| options.split(' ').any(|word| word == option);
    let defaults =
        [["-W", "60"], ["--operations", "1500"]].into_iter().filter(|pair| !has(pair[0]));
    ["soak", target, "-d", "-y"]
        .into_iter()
        .chain(defaults.flatten())
        .chain(options.split(' '))
        .collect()
}

impl Lab {
    #[track_caller]
    fn soak(&self, target: &str, options: &str) -> Ran {
        self.run(&arguments(target, options))
    }

    /// Starts a soak that goes on until something ends it, and returns once its first matrix pass is over.
    fn soak_for_ever(&self, target: &str, options: &str) -> Child {
        let options = format!(
            "{options} --operations 1G -t 10m -P begun --include past-end --json report.json"
        );
        let mut command = self.command(crate::support::BROWNOUT);
        command.args(arguments(target, &options)).stdout(Stdio::piped()).stderr(Stdio::piped());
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

    /// Makes `disk.img` of 4 MiB, with no byte zero.
    fn disk(&self) {
        fs::write(self.path("disk.img"), vec![0x77; 4 << 20]).unwrap();
    }

    /// Requires all of `disk.img` to be as `disk` left it, but for the range 1001,3001, which must not be.
    #[track_caller]
    fn changed_only_the_range(&self) {
        let bytes = fs::read(self.path("disk.img")).unwrap();
        assert_eq!(bytes.len(), 4 << 20);
        for (sector, bytes) in bytes.chunks(512).enumerate() {
            assert_eq!(bytes != [0x77; 512], (1001..4002).contains(&sector), "sector {sector}");
        }
    }
}

/// With every option that any target supports, for the range that `changed_only_the_range` knows.
const EVERYTHING: &str =
    "-r 1001,3001 -Z -e -v -A 1ms -S 7 -M 0x1FE00 -w 3 -q 5 -P crumbs --sink sink";
