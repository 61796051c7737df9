//! The built-in families.

use crate::support::{Lab, available, has, is_root};

pub(super) fn is_on_disk(lab: &Lab) -> bool {
    lab.command("stat").args(["-f", "-c", "%T", "."]).output().unwrap().stdout != b"tmpfs\n"
}

#[test]
fn tmpfs_is_caught_as_cache_speed() {
    let lab = Lab::new();
    for family in ["throughput", "latency"] {
        lab.run(&["bench", family, "--on", "/dev/shm", "--size", "8MiB"])
            .is("COULD-NOT-RUN")
            .says("at cache speed")
            .says("tmpfs was caught");
    }
}

#[test]
fn a_directory_is_compared_with_a_described_filesystem() {
    let lab = Lab::new();
    if !is_root()
        || !has("mkfs.ext4")
        || !available(is_on_disk(&lab), "a temporary directory on a disk")
    {
        return;
    }
    for (family, metric) in
        [("throughput", "contiguous_steps_count"), ("latency", "batch_fsync_p99_ns")]
    {
        let ran = lab.run(&[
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
