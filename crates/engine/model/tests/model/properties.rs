//! Property tests: invariants that must hold for every trace.

use std::collections::{BTreeSet, HashSet};

use brownout_base::{Rng, Seed};
use brownout_model::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::script::*;

const SETUP: &str = "mkdir d; mkdir e; create x; write x 0 o 700; create d/y |";

fn sync() -> impl Strategy<Value = String> {
    let anything = || prop::sample::select(vec![".", "d", "e", "x", "y", "d/x", "d/y", "e/d"]);
    prop_oneof![
        4 => anything().prop_map(|path| format!("fsync {path}")),
        3 => anything().prop_map(|path| format!("fdatasync {path}")),
        2 => (0..2u64).prop_map(|sector| format!("msync x {} 512", sector * 512)),
        1 => Just("sync".to_owned()),
    ]
}

fn step() -> impl Strategy<Value = String> {
    let file = || prop::sample::select(vec!["x", "x", "y", "d/x", "d/y"]);
    let dir = || prop::sample::select(vec!["d", "e", "e/d", "d/e"]);
    let offset = || prop::sample::select(vec![0, 300, 512, 700]);
    prop_oneof![
        2 => file().prop_map(|path| format!("create {path}")),
        1 => file().prop_map(|path| format!("unlink {path}")),
        1 => file().prop_map(|path| format!("chmod {path} 7")),
        3 => (prop::sample::select(vec!["rename", "rename", "link", "exchange"]), file(), file())
            .prop_map(|(verb, from, to)| format!("{verb} {from} {to}")),
        1 => (dir(), dir()).prop_map(|(from, to)| format!("rename {from} {to}")),
        4 => (file(), offset(), prop::sample::select(vec!['a', 'b', 'o']), 1..400u64)
            .prop_map(|(path, at, letter, len)| format!("write {path} {at} {letter} {len}")),
        1 => (file(), offset()).prop_map(|(path, size)| format!("truncate {path} {size}")),
        1 => (prop::sample::select(vec!["collapse", "insert"]), 0..2u64)
            .prop_map(|(verb, sector)| format!("{verb} x {} 512", sector * 512)),
        1 => prop::sample::select(vec!["untorn-write x 0 u 1024", "fallocate y 9000"]).prop_map(str::to_owned),
        1 => Just("ack".to_owned()),
        3 => sync(),
    ]
}

/// The timeline of `steps`, skipping any step that is impossible at its position.
fn timeline(steps: &[String]) -> Timeline {
    let mut timeline = Timeline::new(trace(SETUP)).unwrap();
    for line in steps {
        let mut longer = timeline.trace().clone();
        let mut acks = longer.acks.to_vec();
        if let Some(change) = parse_step(&timeline.tree_at(timeline.end()), line, &mut acks) {
            push(&mut longer, change, line);
            longer.acks = acks.into();
            timeline = Timeline::new(longer).unwrap_or(timeline);
        }
    }
    timeline
}

fn keys(timeline: &Timeline, model: PersistenceModel) -> Option<HashSet<StateKey>> {
    let (states, coverage) = all_states(timeline, model);
    coverage.is_exhaustive().then(|| states.iter().map(|(_, state)| state.key()).collect())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 220, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_digest_is_independent_of_the_base_and_distinguishes_trees(steps in prop::collection::vec(step(), 1..12)) {
        let mut seen = std::collections::HashMap::new();
        for (_, state) in all_states(&timeline(&steps), PersistenceModel::Posix).0.iter().take(200) {
            let mut rebased = state.tree.clone();
            rebased.mark_as_base();
            prop_assert_eq!(rebased.digest(), state.tree.digest());
            let text = (format_tree(&state.tree), state.tree.hard_links().into_values().collect::<BTreeSet<_>>());
            prop_assert_eq!(&*seen.entry(state.tree.digest()).or_insert(text.clone()), &text);
        }
        prop_assert_eq!(seen.values().collect::<HashSet<_>>().len(), seen.len());
    }

    #[test]
    fn every_state_of_a_stricter_model_is_a_posix_state(steps in prop::collection::vec(step(), 1..12)) {
        let timeline = timeline(&steps);
        let posix = keys(&timeline, PersistenceModel::Posix);
        prop_assume!(posix.is_some());
        for model in [PersistenceModel::Ext4, PersistenceModel::Xfs, PersistenceModel::Btrfs] {
            prop_assert!(keys(&timeline, model).unwrap().is_subset(posix.as_ref().unwrap()), "{model}");
        }
    }

    #[test]
    fn adding_a_sync_never_adds_a_state(steps in prop::collection::vec(step(), 1..10), sync in sync(), at in 0..10usize) {
        let mut synced = steps.clone();
        synced.insert(at.min(steps.len()), sync);
        for model in PersistenceModel::ALL {
            let before = keys(&timeline(&steps), model);
            prop_assume!(before.is_some());
            prop_assert!(keys(&timeline(&synced), model).unwrap().is_subset(&before.unwrap()), "{model}");
        }
    }

    #[test]
    fn after_sync_only_the_final_tree_is_possible(mut steps in prop::collection::vec(step(), 1..14)) {
        steps.push("sync".to_owned());
        let timeline = timeline(&steps);
        for model in PersistenceModel::ALL {
            prop_assert_eq!(DurabilityPoints::new(&timeline, model.into()).pending(timeline.end()), []);
        }
    }

    #[test]
    fn losing_everything_unsynced_leaves_the_starting_tree(mut steps in prop::collection::vec(step(), 1..14)) {
        steps.retain(|step| !step.contains("sync"));
        let timeline = timeline(&steps);
        let durability = DurabilityPoints::new(&timeline, CrashRules::default());
        let state = durability.state(&durability.crash(timeline.end(), &durability.pending(timeline.end())));
        prop_assert_eq!(format_tree(&state.tree), format_tree(&timeline.trace().start));
    }

    /// A listing that claims to be exhaustive must contain the state of any random crash.
    #[test]
    fn an_exhaustive_listing_contains_every_state(steps in prop::collection::vec(step(), 1..10), seed: u64) {
        let timeline = timeline(&steps);
        let mut random = Rng::new(Seed(seed), "test");
        for model in PersistenceModel::ALL {
            let Some(listed) = keys(&timeline, model) else { continue };
            let durability = DurabilityPoints::new(&timeline, model.into());
            for _ in 0..40 {
                let point = CrashPoint(random.below(u64::from(timeline.end().0) + 1) as u32);
                let mut losses = durability.pending(point);
                losses.retain(|_| random.chance(50));
                for loss in &mut losses {
                    loss.part = match loss.part {
                        LostPart::Bytes(_) if random.chance(50) => LostPart::Bytes(ByteSpan::at(random.below(3) * 512, 512)),
                        LostPart::Size(_) if random.chance(50) => {
                            let is_stepwise = timeline.trace().ops[loss.op.index()].atomicity == Atomicity::Stepwise;
                            LostPart::Size(random.below(3) * if is_stepwise { 4096 } else { 512 })
                        }
                        part => part,
                    };
                }
                let crash = durability.crash(point, &losses);
                prop_assert!(listed.contains(&durability.state(&crash).key()), "{model} {crash:?}");
            }
        }
    }

    /// Checks the model, which undoes shifts backwards, against a forward simulation of the blocks.
    #[test]
    fn each_write_stays_with_its_block_whichever_shifts_persist(
        steps in prop::collection::vec((0..4u8, 0..8usize), 1..7),
    ) {
        let mut script = "create f; write f 0 p 512; write f 512 q 512; write f 1024 r 512 |".to_owned();
        // The letters that each block has held, and each order that the file's blocks have had.
        let mut versions = vec![vec![b'p'], vec![b'q'], vec![b'r']];
        let mut layouts = vec![vec![0, 1, 2]];
        for ((kind, position), letter) in steps.into_iter().zip(b'a'..) {
            let mut layout: Vec<usize> = layouts.last().unwrap().clone();
            let (index, offset) = (position % layout.len(), position % layout.len() * 512);
            if kind == 0 {
                script += &format!("insert f {offset} 512;");
                layout.insert(index, versions.len());
                versions.push(vec![0]);
            } else if kind == 1 && index + 1 < layout.len() {
                script += &format!("collapse f {offset} 512;");
                layout.remove(index);
            } else {
                script += &format!("write f {offset} {} 512;", letter as char);
                versions[layout[index]].push(letter);
            }
            layouts.push(layout);
        }
        let files = layouts.iter().flat_map(|layout| layout.iter().fold(vec![Vec::new()], |files, &block| {
            files.iter().flat_map(|file| versions[block].iter().map(move |&letter| [&file[..], &[letter; 512]].concat())).collect()
        }));
        let expected: BTreeSet<String> = files.map(|file| format!("f={}", format_content(&bytes::Bytes::from(file).into()))).collect();
        prop_assert_eq!(outcomes(&script, PersistenceModel::Posix), expected);
        // `reachability` must recognise each of these states too.
        let timeline = Timeline::new(trace(&script)).unwrap();
        let durability = DurabilityPoints::new(&timeline, CrashRules::default());
        for (_, state) in all_states(&timeline, PersistenceModel::Posix).0 {
            let result = durability.reachability(timeline.end(), &state.tree);
            prop_assert!(matches!(result, CrashReachability::Allowed(_)), "{result:?}");
        }
    }

    /// Checks the model, which undoes writes backwards, against a naive forward simulation.
    #[test]
    fn overwrites_leave_exactly_the_versions_that_each_sector_had(
        writes in prop::collection::vec((0..1500usize, 1..700usize, prop::bool::weighted(0.2)), 1..5),
    ) {
        let mut live = vec![b'o'; 2560];
        let mut versions: Vec<Vec<Vec<u8>>> = live.chunks(512).map(|sector| vec![sector.to_vec()]).collect();
        let mut script = "create f; write f 0 o 2560 |".to_owned();
        for ((at, len, synced), letter) in writes.into_iter().zip('a'..) {
            script += &format!("write f {at} {letter} {len};{}", if synced { "fdatasync f;" } else { "" });
            live[at..at + len].fill(letter as u8);
            for (history, sector) in versions.iter_mut().zip(live.chunks(512)) {
                history.retain(|old| !synced && old != sector);
                history.push(sector.to_vec());
            }
        }
        let files = versions.iter().fold(vec![Vec::new()], |files, history| {
            files.iter().flat_map(|file| history.iter().map(move |sector| [&file[..], sector].concat())).collect()
        });
        let expected: BTreeSet<String> = files.into_iter().map(|file| format!("f={}", format_content(&bytes::Bytes::from(file).into()))).collect();
        prop_assert_eq!(outcomes(&script, PersistenceModel::Posix), expected);
    }
}
