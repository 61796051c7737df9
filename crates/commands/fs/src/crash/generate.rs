//! Workloads: every short sequence of operations with its sync points, seeded long ones, and many small files.

use brownout_base::Random;
use brownout_block::{Capability, Description};
use brownout_model::{Change, Durability, Loss, Model, Tree, TreePath};

use super::step::{Defaults, Step, Verb};
use super::workload::{Ground, Steps, apply};

/// The operations of short sequences. The start has `f` of 10,000 bytes, `a/f` of 16,384, and the empty `b`.
const OPERATIONS: &str = "create g;create a/g;create b/g;mkdir a/d;mkdir c;rmdir b;rmdir a;symlink g;symlink b/g;\
    write f 0 100;write f 4000 5000;write f 10000 300;write f 10000 9000;write f 40960 4096;write a/f 16384 4096;write g 0 5000;write b/g 0 100;\
    dwrite f 10000 5000;dwrite a/f 4096 4096;dwrite g 0 100;mwrite f 4000 5000;direct a/f 4096 8192;direct a/f 16384 4096;\
    truncate f 0;truncate f 2500;truncate a/f 8192;truncate f 30000;fallocate f 8192 16384;fallocate a/f 0 8192;punch a/f 4096 8192;punch f 100 5000;\
    link f g;link f b/g;link a/f a/g;link g b/g;unlink f;unlink a/f;unlink g;unlink b/g;\
    rename f g;rename f a/f;rename a/f f;rename a/f b/g;rename a/f a/g;rename g f;rename b/g a/f;rename a c;rename a b;rename b a/d;\
    create f;create a/f;mkdir a;mkdir b;chmod f;chmod a;setxattr f 20;setxattr a 900;removexattr f";
const FILES: [&str; 8] = ["f", "g", "a/f", "a/g", "b/g", "b/h", "c/f", "a/d/f"];
const DIRS: [&str; 6] = [".", "a", "b", "c", "a/d", "b/d"];
const SMALL_FILES: u64 = 500;
const SYNC_EVERY: u64 = 200;
/// With more unsynced changes to names and attributes than this, `Durability::account_for` cannot
/// try every combination, and may leave a state undecided.
const MAX_UNSYNCED_CHANGES: usize = 12;

/// What a filesystem can be asked to do.
pub(super) struct Vocabulary {
    operations: Vec<Step>,
    /// What may follow an operation. The first is nothing.
    syncs: Vec<Option<Step>>,
    /// What makes all durable: `sync` or, for want of that, `remount`.
    pub(super) sync_all: Verb,
    start: Tree,
}

/// Every sequence of one length, in an order that a seed shuffles.
pub(super) struct Sequences<'a> {
    vocabulary: &'a Vocabulary,
    length: u32,
    total: u128,
    stride: u128,
    next: u128,
    left: u128,
}

fn gcd(first: u128, second: u128) -> u128 {
    if second == 0 { first } else { gcd(second, first % second) }
}

/// The index of the first step after which too much is unsynced for `model` to judge every state.
fn first_undecidable(steps: &[Step], model: Model) -> Option<usize> {
    let script = Ground::imagined().script(steps, true)?;
    let durability = Durability::new(&script.timeline, model.into());
    let is_metadata = |loss: &&Loss| {
        !matches!(
            script.timeline.change(loss.op),
            Change::Write { .. } | Change::Resize { .. } | Change::Zero { .. }
        )
    };
    script.ends.iter().position(|&point| {
        durability.pending(point).iter().filter(is_metadata).count() > MAX_UNSYNCED_CHANGES
    })
}

impl Vocabulary {
    pub(super) fn of(description: &Description) -> Self {
        let mut operations: Vec<Step> = OPERATIONS.split(';').flat_map(Step::parse).collect();
        operations
            .retain(|step| step.verb.needs().is_none_or(|capability| description.has(capability)));
        let sync_all = if description.has(Capability::Syncfs) { Verb::Sync } else { Verb::Remount };
        let mut syncs = vec![None, Some(Step::new(sync_all, &[], &[]))];
        syncs.extend(
            FILES[..5]
                .iter()
                .chain(&DIRS[..5])
                .map(|path| Some(Step::new(Verb::Fsync, &[path], &[]))),
        );
        syncs.extend(FILES[..5].iter().map(|path| Some(Step::new(Verb::Fdatasync, &[path], &[]))));
        Self { operations, syncs, sync_all, start: Ground::imagined().start }
    }

    pub(super) fn sequences(&self, length: u32, random: &mut Random) -> Sequences<'_> {
        let total = ((self.operations.len() * self.syncs.len()) as u128).pow(length);
        let stride = (total * 618 / 1000 + u128::from(random.below(1000))..)
            .find(|&stride| gcd(stride, total) == 1)
            .unwrap_or(1);
        Sequences {
            vocabulary: self,
            length,
            total,
            stride,
            next: u128::from(random.below(u64::MAX)) % total,
            left: total,
        }
    }

    /// The sequence that `number` spells, if it can run, ends with a sync, and syncs only what it has touched, or a directory of that.
    fn spell(&self, mut number: u128, length: u32) -> Option<Steps> {
        let mut digit = |base: usize| {
            let digit = (number % base as u128) as usize;
            number /= base as u128;
            digit
        };
        let mut steps: Vec<&Step> = Vec::new();
        for left in (0..length).rev() {
            steps.push(&self.operations[digit(self.operations.len())]);
            let Some(sync) = &self.syncs[digit(self.syncs.len())] else {
                (left > 0).then_some(())?;
                continue;
            };
            let is_touched = |synced: &TreePath| {
                steps
                    .iter()
                    .flat_map(|step| &step.paths)
                    .any(|path| path == synced || path.parent() == *synced)
            };
            sync.paths.iter().all(is_touched).then(|| steps.push(sync))?;
        }
        let mut tree = self.start.clone();
        steps
            .iter()
            .all(|step| apply(step, &mut tree, &Defaults::default(), 0).is_some())
            .then(|| Steps(steps.into_iter().cloned().collect()))
    }

    /// A workload of 10 to 40 operations, and as many more syncs as `model` needs to judge it.
    pub(super) fn long(&self, model: Model, random: &mut Random) -> Steps {
        let (length, mut tree, mut steps) =
            (10 + random.below(31) as usize, self.start.clone(), Vec::new());
        while steps.len() < length {
            let step = self.draw(random);
            if apply(&step, &mut tree, &Defaults::default(), 0).is_some() {
                steps.push(step);
            }
        }
        let sync_all = Step::new(self.sync_all, &[], &[]);
        while let Some(index) = first_undecidable(&steps, model) {
            steps.insert(index, sync_all.clone());
        }
        steps.push(sync_all);
        Steps(steps)
    }

    fn draw(&self, random: &mut Random) -> Step {
        let mut pick = |paths: &[&'static str]| random.pick(paths).copied().unwrap_or_default();
        let (files, dirs) = ([pick(&FILES), pick(&FILES)], [pick(&DIRS[1..]), pick(&DIRS[1..])]);
        let (any, is_dir) = (pick(&[&FILES[..], &DIRS].concat()), random.chance(25));
        let verb = match random.below(100) {
            0 => Verb::Remount,
            1..3 => self.sync_all,
            3..9 => Verb::Fdatasync,
            9..30 => Verb::Fsync,
            _ => random.pick(&self.operations).map_or(self.sync_all, |step| step.verb),
        };
        let unit = if verb == Verb::Direct || random.chance(40) { 4096 } else { 1 };
        let most = if random.chance(10) { 300_000 } else { 20_000 };
        let [offset, len] =
            [random.below(most) / unit * unit, (random.below(most) / unit + 1) * unit];
        match verb {
            Verb::Sync | Verb::Remount => Step::new(verb, &[], &[]),
            Verb::Fsync | Verb::Fdatasync | Verb::Chmod | Verb::Removexattr => {
                Step::new(verb, &[any], &[])
            }
            Verb::Setxattr => Step::new(verb, &[any], &[1 + len % 900]),
            Verb::Mkdir | Verb::Rmdir => Step::new(verb, &dirs[..1], &[]),
            Verb::Rename if is_dir => Step::new(verb, &dirs, &[]),
            Verb::Rename | Verb::Link => Step::new(verb, &files, &[]),
            Verb::Create | Verb::Symlink | Verb::Unlink => Step::new(verb, &files[..1], &[]),
            Verb::Truncate => Step::new(verb, &files[..1], &[offset]),
            _ => Step::new(verb, &files[..1], &[offset, len]),
        }
    }
}

impl Iterator for Sequences<'_> {
    type Item = Steps;

    fn next(&mut self) -> Option<Steps> {
        loop {
            self.left = self.left.checked_sub(1)?;
            self.next = (self.next + self.stride) % self.total;
            if let Some(steps) = self.vocabulary.spell(self.next, self.length) {
                return Some(steps);
            }
        }
    }
}

/// Small files one after another, with `sync_all` now and then.
pub(super) fn small_files(sync_all: Verb, random: &mut Random) -> Steps {
    let mut steps = Vec::new();
    for number in 1..=SMALL_FILES {
        let path = format!("b/{number}");
        steps.extend([
            Step::new(Verb::Create, &[&path], &[]),
            Step::new(Verb::Write, &[&path], &[0, 1 + random.below(6000)]),
        ]);
        steps.extend(
            (number % SYNC_EVERY == 0 || number == SMALL_FILES)
                .then(|| Step::new(sync_all, &[], &[])),
        );
    }
    Steps(steps)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use brownout_base::Seed;
    use brownout_model::Account;

    use super::*;

    #[test]
    fn a_wrong_tree_is_never_undecided_in_a_generated_workload() {
        let vocabulary = Vocabulary::of(&Description::default());
        let ground = Ground::imagined();
        let mut wrong = ground.start.clone();
        apply(&Step::new(Verb::Create, &["stray"], &[]), &mut wrong, &ground.defaults, 0).unwrap();
        for seed in 0..4 {
            let steps = vocabulary.long(Model::Posix, &mut Random::new(Seed(seed), ""));
            let script = ground.script(&steps.0, true).unwrap();
            let durability = Durability::new(&script.timeline, Model::Posix.into());
            let fullest = script.ends.iter().max_by_key(|&&end| durability.pending(end).len());
            let account = durability.account_for(*fullest.unwrap(), &wrong);
            assert!(matches!(account, Account::Forbidden(_)), "{steps}");
        }
    }

    #[test]
    fn every_seed_gives_the_same_sequences_once_each_and_they_read_back() {
        let vocabulary = Vocabulary::of(&Description::default());
        assert_eq!(vocabulary.operations.len(), OPERATIONS.split(';').count());
        let all = |seed| -> Vec<String> {
            vocabulary.sequences(1, &mut Random::new(Seed(seed), "")).map(String::from).collect()
        };
        let (first, second) = (all(1), all(2));
        assert_ne!(first, second);
        assert_eq!(BTreeSet::from_iter(&first), BTreeSet::from_iter(&second));
        assert_eq!(BTreeSet::from_iter(&first).len(), first.len());
        assert!(first.contains(&"rename a/f b/g\nfsync b\n".to_owned()));
        let long = (0..50).map(|seed| {
            vocabulary.long(Model::Posix, &mut Random::new(Seed(seed), "")).to_string()
        });
        first
            .into_iter()
            .chain(long)
            .for_each(|text| assert_eq!(Steps::try_from(text.clone()).unwrap().to_string(), text));
    }
}
