//! Tests of the built-in `throughput` and `latency` families.

use crate::support::{TestEnv, has_program, is_available, is_root};

pub(super) fn is_on_disk(env: &TestEnv) -> bool {
    env.command("stat").args(["-f", "-c", "%T", "."]).output().unwrap().stdout != b"tmpfs\n"
}

#[test]
fn reads_from_tmpfs_are_detected_as_cached() {
    let env = TestEnv::new();
    for family in ["throughput", "latency"] {
        env.run(&["bench", family, "--on", "/dev/shm", "--size", "8MiB"])
            .is("COULD-NOT-RUN")
            .says("at cache speed")
            .says("rightly detected as cached");
    }
}

#[test]
fn a_directory_is_compared_with_a_described_filesystem() {
    let env = TestEnv::new();
    if !is_root()
        || !has_program("mkfs.ext4")
        || !is_available(is_on_disk(&env), "a temporary directory on a disk")
    {
        return;
    }
    for (family, metric) in
        [("throughput", "contiguous_steps_count"), ("latency", "batch_fsync_p99_ns")]
    {
        let ran = env.run(&[
            "bench", family, "--on", "tmp", "--on", "ext4", "--size", "8MiB", "--pairs", "1",
        ]);
        assert_ne!(ran.verdict, "COULD-NOT-RUN", "{}", ran.text);
        assert!(ran.ids("fail").is_empty() && !ran.text.contains("null"), "{}", ran.text);
        ran.says(metric)
            .says("the verifier passed 2 times")
            .says("its checker accepts it")
            .says("kernel  ");
    }
}
