//! Compares the in-memory backend with the real filesystem, on random programs.

use std::collections::BTreeSet;

use brownout_sim::{Fs, RealFs, SimFs};

use crate::program::{RandomProgram, listing};

#[test]
#[cfg(target_os = "linux")]
fn random_programs_give_the_same_results_and_errors_on_both_backends() {
    let mut errors = BTreeSet::new();
    for seed in 0..300 {
        // Syncs cost nothing on tmpfs.
        let (dir, sim) = (
            tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap(),
            SimFs::new(),
        );
        let root = dir.path().join("root");
        RealFs.create_dir_all(&root).and(sim.create_dir_all(&root)).unwrap();
        let (mut real, mut fake) = (
            RandomProgram::new(&RealFs, &root, seed, true),
            RandomProgram::new(&sim, &root, seed, true),
        );
        for step in 0..200 {
            let wanted = real.step();
            assert_eq!(fake.step(), wanted, "seed {seed}, step {step}, in {sim:#?}");
            errors.extend(wanted.rsplit_once(": Err").map(|(_, kind)| kind.to_owned()));
        }
        assert_eq!(listing(&sim, dir.path()), listing(&RealFs, dir.path()), "seed {seed}");
    }
    assert!(errors.len() >= 11, "the programs met only {errors:?}");
}
