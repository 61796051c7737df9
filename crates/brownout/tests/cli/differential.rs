//! The models against the kernel: seeded random programs must leave, on each real filesystem, only
//! states that its model allows.
//!
//! `BROWNOUT_DIFFERENTIAL_SEEDS=FIRST..END` runs those seeds on every filesystem, with more crash
//! images for each.

use crate::support::{Lab, Ran};

const FILESYSTEMS: [&str; 3] = ["ext4", "xfs", "btrfs"];

/// The seeds to run, and the most crash images to mount for each.
fn effort() -> (Vec<u64>, &'static str) {
    let Ok(seeds) = std::env::var("BROWNOUT_DIFFERENTIAL_SEEDS") else { return (vec![0, 8], "20") };
    let (first, end) = seeds.split_once("..").unwrap();
    ((first.parse().unwrap()..end.parse().unwrap()).collect(), "48")
}

/// Runs the program of `seed` on `filesystem`, and matches its crash states against `model`.
fn run(lab: &Lab, program: &str, filesystem: &str, model: &str, seed: u64, images: &str) -> Ran {
    let (setup, seed) = (format!("{program} setup"), seed.to_string());
    let mut arguments = vec!["crash", "--on", filesystem, "--model", model, "--max-states", images];
    arguments.extend(["--seed", &seed, "--setup", &setup, "--check", "grep -qx kept untouched"]);
    lab.run(&[&arguments[..], &["--", program, filesystem, &seed]].concat())
}

#[track_caller]
fn states_outside_model(ran: &Ran) -> u64 {
    let count = ran.json["counts"]["states_outside_model_count"].as_u64();
    count.unwrap_or_else(|| panic!("no states were compared:\n{}", ran.text))
}

#[test]
fn random_programs_leave_no_state_outside_their_filesystems_model() {
    let Some(lab) = crate::fs::lab(&["mkfs.xfs", "mkfs.btrfs"]) else { return };
    let (program, (seeds, images)) = (lab.compile("random_calls"), effort());
    let (mut mounted, mut wrong) = (0, Vec::new());
    for seed in seeds {
        for filesystem in FILESYSTEMS {
            let ran = run(&lab, &program, filesystem, filesystem, seed, images);
            let outside = states_outside_model(&ran);
            mounted += ran.count("images_mounted_count");
            wrong.extend((outside > 0).then(|| format!("{outside} on {filesystem}, seed {seed}")));
        }
    }
    eprintln!("{mounted} crash images were mounted");
    assert!(mounted > 0 && wrong.is_empty(), "states outside the model: {wrong:?}");
}

/// The `ext4` model promises that names arrive in order, which Btrfs does not do.
#[test]
fn a_model_that_promises_too_much_is_caught() {
    let Some(lab) = crate::fs::lab(&["mkfs.btrfs"]) else { return };
    let ran = run(&lab, &lab.compile("random_calls"), "btrfs", "ext4", 0, "20");
    assert!(states_outside_model(&ran) > 0, "{}", ran.text);
}
