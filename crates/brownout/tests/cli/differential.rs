//! Tests the models against the kernel. On each real filesystem, seeded random programs must leave
//! only states that the filesystem's model allows.
//!
//! `BROWNOUT_DIFFERENTIAL_SEEDS=FIRST..END` runs those seeds on every filesystem, with more crash
//! images for each.

use crate::support::{RunOutput, TestEnv};

const FILESYSTEMS: [&str; 3] = ["ext4", "xfs", "btrfs"];

/// The seeds to run, and the maximum number of crash images to mount for each.
fn seeds_and_images() -> (Vec<u64>, &'static str) {
    let Ok(seeds) = std::env::var("BROWNOUT_DIFFERENTIAL_SEEDS") else { return (vec![0, 8], "14") };
    let (first, end) = seeds.split_once("..").unwrap();
    ((first.parse().unwrap()..end.parse().unwrap()).collect(), "48")
}

/// Runs the random program for `seed` on `filesystem`, and compares its crash states with `model`.
fn run(
    env: &TestEnv,
    program: &str,
    filesystem: &str,
    model: &str,
    seed: u64,
    images: &str,
) -> RunOutput {
    let (setup, seed) = (format!("{program} setup"), seed.to_string());
    let mut arguments = vec!["crash", "--on", filesystem, "--model", model, "--max-states", images];
    arguments.extend(["--seed", &seed, "--setup", &setup, "--check", "grep -qx kept untouched"]);
    env.run(&[&arguments[..], &["--", program, filesystem, &seed]].concat())
}

#[track_caller]
fn states_outside_model(ran: &RunOutput) -> u64 {
    let count = ran.json["counts"]["states_outside_model_count"].as_u64();
    count.unwrap_or_else(|| panic!("no states were compared:\n{}", ran.text))
}

#[test]
fn random_programs_leave_no_state_outside_their_filesystems_model() {
    let Some(env) = crate::fs::root_env(&["mkfs.xfs", "mkfs.btrfs"]) else { return };
    let (program, (seeds, images)) = (env.compile("random_calls"), seeds_and_images());
    let (mut mounted, mut wrong) = (0, Vec::new());
    for seed in seeds {
        for filesystem in FILESYSTEMS {
            let ran = run(&env, &program, filesystem, filesystem, seed, images);
            let outside = states_outside_model(&ran);
            mounted += ran.count("images_mounted_count");
            wrong.extend((outside > 0).then(|| format!("{outside} on {filesystem}, seed {seed}")));
        }
    }
    eprintln!("{mounted} crash images were mounted");
    assert!(mounted > 0 && wrong.is_empty(), "states outside the model: {wrong:?}");
}

/// The `ext4` model guarantees that name changes persist in order, and Btrfs does not.
#[test]
fn a_model_that_promises_too_much_is_caught() {
    let Some(env) = crate::fs::root_env(&["mkfs.btrfs"]) else { return };
    let ran = run(&env, &env.compile("random_calls"), "btrfs", "ext4", 0, "20");
    assert!(states_outside_model(&ran) > 0, "{}", ran.text);
}
