//! Tests of `SimFs::crash`, `crash_states` and `fork`, called directly rather than through a
//! `CrashTest`.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::sync::Mutex;

use brownout_sim::{Crash, CrashTest, File, Fs, Model, SimFs};

use crate::program::{RandomProgram, listing};

fn states(fs: &SimFs) -> BTreeSet<String> {
    fs.crash_states(100_000).iter().map(|state| listing(state, Path::new("/"))).collect()
}

fn names(fs: &SimFs) -> BTreeSet<String> {
    let of =
        |state: &SimFs| ["a", "b"].into_iter().filter(|name| state.exists(name).unwrap()).collect();
    fs.crash_states(100).iter().map(of).collect()
}

#[test]
fn a_crash_and_a_fork_leave_the_original_running_and_share_nothing_with_it() {
    let fs = SimFs::new();
    fs.publish("f", "old").unwrap();
    let mut file = fs.create("f").unwrap();
    file.lock().and(file.write_all(b"new")).unwrap();
    fs.acknowledge("one");
    let (fork, crashed) = (fs.fork(), fs.crash(Crash::LoseAll));
    file.write_all(b"er").and(file.sync_all()).unwrap();
    fs.acknowledge("two");
    let text = |fs: &SimFs| fs.read_to_string("f").unwrap();
    assert_eq!(
        [&fs, &fork, &crashed, &fork.crash(Crash::LoseAll), &fs.crash(Crash::LoseAll)].map(text),
        ["newer", "new", "old", "old", "newer"]
    );
    assert_eq!(crashed.acknowledged(), ["one"]);
    assert!(
        fork.open("f").unwrap().try_lock().is_ok()
            && fs.clone().open("f").unwrap().try_lock().is_err()
    );
}

#[test]
fn each_model_loses_different_names() {
    let after = |model, synced: &str| {
        let fs = SimFs::new().with_model(model);
        let [_, b] = ["a", "b"].map(|name| fs.create(name).unwrap());
        if synced == "b" {
            b.sync_all().unwrap()
        } else if synced == "." {
            fs.sync_dir(".").unwrap()
        }
        names(&fs).into_iter().collect::<Vec<String>>()
    };
    assert_eq!(after(Model::Posix, "b"), ["", "a", "ab", "b"]);
    assert_eq!(after(Model::Posix, "."), ["ab"]);
    assert_eq!(after(Model::Ext4, ""), ["", "a", "ab"]);
    assert_eq!(after(Model::Xfs, "b"), ["ab"]);
    assert_eq!(after(Model::Btrfs, "b"), ["ab", "b"]);
    assert_eq!(after(Model::Windows, "b"), ["ab", "b"]);
    assert_eq!(after(Model::Windows, "."), ["", "a", "ab", "b"]);
}

#[test]
fn a_seed_decides_a_crash_and_seeds_reach_every_state() {
    let fs = SimFs::new();
    fs.publish("f", [1; 1024])
        .and(fs.open_with("f", brownout_sim::OpenOptions::new().write(true)))
        .unwrap()
        .write_all(&[2; 1024])
        .unwrap();
    let of = |seed| listing(&fs.crash(Crash::Seeded(seed)), Path::new("/"));
    assert!((0..20).all(|seed| of(seed) == of(seed)));
    assert_eq!((0..200).map(of).collect::<BTreeSet<String>>(), states(&fs));
    assert_eq!(states(&fs).len(), 4);
}

#[test]
fn stale_garbage_fills_sectors_that_never_reached_the_disk() {
    let has_garbage = |fs: SimFs| {
        fs.publish("f", "").and(fs.write("f", [1; 512])).unwrap();
        fs.crash_states(100)
            .iter()
            .any(|state| state.read("f").unwrap().iter().any(|&byte| byte > 1))
    };
    assert_eq!([SimFs::new(), SimFs::new().with_stale_garbage()].map(has_garbage), [false, true]);
}

#[test]
fn swapped_directories_that_differ_only_in_untouched_files_are_distinct_states() {
    let fs = SimFs::new();
    for name in ["a", "b"] {
        fs.create_dir(name).and(fs.write(format!("{name}/f"), name)).unwrap();
    }
    fs.sync_everything();
    let fs = fs.crash(Crash::LoseAll);
    fs.rename("a", "t").and(fs.rename("b", "a")).and(fs.rename("t", "b")).unwrap();
    assert_eq!(states(&fs).len(), 4);
}

/// `SimFs::crash` works on a reduced tree and compacts its history. A `CrashTest` does neither, so
/// it serves as the reference.
#[test]
fn a_direct_crash_leaves_the_same_states_as_a_crash_test() {
    let mut compared = 0;
    for seed in 0..120 {
        let (model, has_edge_cases) = (
            [Model::Posix, Model::Ext4, Model::Xfs, Model::Btrfs][seed as usize % 4],
            seed % 3 == 0,
        );
        let act = |fs: &SimFs, crashes: bool| {
            let mut program = RandomProgram::new(fs, Path::new("/root"), seed, has_edge_cases);
            for step in 0..if has_edge_cases { 50 } else { 34 } {
                program.step();
                if step == 24 {
                    fs.sync_everything();
                }
                if crashes {
                    drop(fs.crash(Crash::Seeded(step)));
                }
            }
            fs.write("last", "").unwrap();
            fs.acknowledge("end");
        };
        let prepare = |fs: &SimFs| fs.create_dir("root").and(fs.write("anchor", "anchor"));
        let found = Mutex::new(BTreeSet::new());
        let check = |(), fs: &SimFs| {
            assert_eq!(fs.read("anchor")?, b"anchor");
            // The controls also show the check the starting tree, which is why `start` is added
            // below.
            let state = listing(fs, Path::new("/"));
            found.lock().unwrap().extend((!fs.acknowledged().is_empty()).then_some(state));
            Ok(())
        };
        let workload = |fs: &SimFs| {
            act(fs, false);
            Ok(())
        };
        let report = CrashTest::new(workload, |_| Ok(()), check)
            .setup(|fs| Ok(prepare(fs)?))
            .model(model)
            .inject([])
            .depth(1)
            .max_states(3000)
            .run();
        if report.is_exhaustive() {
            let fs = SimFs::new().with_model(model);
            prepare(&fs).unwrap();
            fs.sync_everything();
            let start = listing(&fs, Path::new("/"));
            act(&fs, true);
            let (mut direct, found) = (states(&fs), found.into_inner().unwrap());
            direct.insert(start);
            assert_eq!(direct, found, "seed {seed}");
            compared += 1;
        }
    }
    assert!(compared > 60, "only {compared} were exhausted");
}

#[test]
fn threads_share_a_filesystem_and_wait_for_its_locks() {
    let fs = SimFs::new();
    fs.write("count", "0").unwrap();
    let add = || {
        let lock = fs.create("lock").unwrap();
        lock.lock().unwrap();
        let count: u32 = fs.read_to_string("count").unwrap().parse().unwrap();
        fs.publish("count", (count + 1).to_string()).unwrap();
    };
    std::thread::scope(|scope| {
        (0..4).for_each(|_| drop(scope.spawn(|| (0..200).for_each(|_| add()))))
    });
    assert_eq!(fs.crash(Crash::LoseAll).read("count").unwrap(), b"800");
}

#[test]
fn an_open_file_survives_its_removal_and_history_compaction() {
    let fs = SimFs::new();
    fs.publish("f", "first").unwrap();
    let (file, mut bytes) = (fs.open("f").unwrap(), [0; 5]);
    (0..1000).for_each(|n| fs.publish("f", n.to_string()).unwrap());
    file.read_exact_at(&mut bytes, 0).unwrap();
    assert_eq!((&bytes, fs.crash(Crash::LoseAll).read("f").unwrap()), (b"first", b"999".into()));
}
