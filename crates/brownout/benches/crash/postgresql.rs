//! PostgreSQL's states checked each second, against a bare loop on all cores that starts it and checks.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::rounds::{compare_over, timed};
use crate::support::{crash, example, places};

const STATES: usize = 200;

/// Starts the server, waits for it, checks, and stops it. It never restores or recovers anything.
const LOOP: &str = r#"
    for _ in $(seq "$1"); do
      "$0" unlock
      "$0" serve 2>log &
      until "$0" ready; do kill -0 $! || { cat log >&2; exit 1; }; sleep 0.002; done
      "$0" check || exit
      kill $!; wait
    done"#;

pub(crate) fn run() {
    let (pg, cores) =
        (example("postgresql/pg"), std::thread::available_parallelism().unwrap().get());
    let [init, serve, ready, unlock, check] =
        ["init", "serve", "ready", "unlock", "check"].map(|step| format!("{pg} {step}"));
    // Each is held while the next is chosen, so that they differ.
    let held = (0..cores)
        .map(|_| TcpListener::bind(("127.0.0.1", brownout_sys::free_port().unwrap())).unwrap());
    let held: Vec<TcpListener> = held.collect();
    let ports: Vec<u16> = held.into_iter().map(|port| port.local_addr().unwrap().port()).collect();
    for (place, dir) in places() {
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o711)).unwrap();
        let shell = |core: usize, script: &str| {
            let mut command = Command::new("sh");
            command
                .args(["-c", script, &pg, &(STATES / cores).to_string()])
                .current_dir(dir.path().join(core.to_string()));
            command.env("BROWNOUT_ACKS", "/dev/null").env("BROWNOUT_PORT", ports[core].to_string());
            command
        };
        for core in 0..cores {
            fs::create_dir(dir.path().join(core.to_string())).unwrap();
            timed(&mut shell(core, "\"$0\" init 2>log"));
        }
        compare_over(
            3,
            &format!("in {place}"),
            "in 10 s",
            ["brownout", "bare loop"],
            "at least 0.8",
            || {
                let steps = [
                    "--setup",
                    &init,
                    "--serve",
                    &serve,
                    "--ready",
                    &ready,
                    "--recover",
                    &unlock,
                    "--check",
                    &check,
                ];
                let ours = crash(
                    dir.path(),
                    &[&steps[..], &["--max-states", &STATES.to_string(), "--", &pg, "commit", "8"]]
                        .concat(),
                );
                let seconds = std::thread::scope(|scope| {
                    let loops: Vec<_> = (0..cores)
                        .map(|core| scope.spawn(move || timed(&mut shell(core, LOOP))))
                        .collect();
                    loops.into_iter().map(|thread| thread.join().unwrap()).fold(0.0, f64::max)
                });
                let exploring = (ours.count("checking_ns") + ours.count("enumeration_ns")) / 1e9;
                [
                    10.0 * ours.count("states_checked_count") / exploring,
                    10.0 * (STATES / cores * cores) as f64 / seconds,
                ]
            },
        );
    }
}
