//! Generates workloads: every short sequence of operations and syncs, long random sequences, and
//! one workload of many small files.

use brownout_base::Rng;
use brownout_block::{FsCapability, FsDescription};
use brownout_model::{Change, DurabilityPoints, Loss, PersistenceModel, TreePath};

use super::op::FsOpKind::*;
use super::op::{FsOp, FsOpKind};
use super::workload::{FsWorkload, WorkloadTree};

/// The operations that short sequences are built from. The initial tree has the files `f` (10,000
/// bytes) and `a/f` (16,384 bytes), and the empty directory `b`.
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
/// With more unsynced changes to names and attributes than this, the model cannot try every
/// combination of losses, and may leave a state undecided.
const MAX_UNSYNCED_CHANGES: usize = 12;
/// The number of crashes sampled from each short and each long workload of the default mixture.
const SHORT_CRASHES: usize = 12;
const LONG_CRASHES: usize = 40;
/// The number of crashes sampled from each workload with `--length`, and while shrinking.
pub(super) const THOROUGH_CRASHES: usize = 60;

/// A stream of workloads, each with the number of crashes to sample from it.
pub(super) type WorkloadStream<'a> = Box<dyn Iterator<Item = (FsWorkload, usize)> + Send + 'a>;

/// Generates workloads from the operations that one filesystem supports.
pub(super) struct WorkloadGenerator {
    operations: Vec<FsOp>,
    /// The syncs that may follow an operation. The first entry, `None`, means no sync.
    syncs: Vec<Option<FsOp>>,
    /// The operation that makes everything durable: `sync`, or `remount` if `syncfs` is missing.
    sync_all: FsOpKind,
    initial_tree: WorkloadTree,
}

fn gcd(first: u128, second: u128) -> u128 {
    if second == 0 { first } else { gcd(second, first % second) }
}

/// The index of the first operation after which `model` has too many unsynced changes to decide
/// every state.
fn first_undecidable(ops: &[FsOp], model: PersistenceModel) -> Option<usize> {
    let op_trace = WorkloadTree::generic().trace(ops, true)?;
    let durability = DurabilityPoints::new(&op_trace.timeline, model.into());
    let is_metadata = |loss: &&Loss| {
        !matches!(
            op_trace.timeline.change(loss.op),
            Change::Write { .. } | Change::Resize { .. } | Change::Zero { .. }
        )
    };
    op_trace.ends.iter().position(|&point| {
        durability.pending(point).iter().filter(is_metadata).count() > MAX_UNSYNCED_CHANGES
    })
}

impl WorkloadGenerator {
    pub(super) fn new(description: &FsDescription) -> Self {
        let mut operations = FsWorkload::built_in(OPERATIONS).0;
        operations.retain(|op| op.kind.is_supported(description));
        let sync_all = if description.has(FsCapability::Syncfs) { Sync } else { Remount };
        let mut syncs = vec![None, Some(FsOp::new(sync_all, &[], &[]))];
        let sync = |kind: FsOpKind, path: &str| Some(FsOp::new(kind, &[path], &[]));
        syncs.extend(FILES[..5].iter().chain(&DIRS[..5]).map(|path| sync(Fsync, path)));
        syncs.extend(FILES[..5].iter().map(|path| sync(Fdatasync, path)));
        Self { operations, syncs, sync_all, initial_tree: WorkloadTree::generic() }
    }

    /// The workloads that run after the coverage floor: every sequence of up to `length`
    /// operations, or else the default mixture for a budget of `states`.
    pub(super) fn stream(
        &self,
        length: Option<u32>,
        model: PersistenceModel,
        states: u64,
        mut random: Rng,
    ) -> WorkloadStream<'_> {
        let lengths = 1..=length.unwrap_or(3);
        let mut short: Vec<_> = lengths.map(|len| self.short_workloads(len, &mut random)).collect();
        if length.is_some() {
            return Box::new(short.into_iter().flatten().map(|ops| (ops, THOROUGH_CRASHES)));
        }
        let small = (small_files(self.sync_all, &mut random), (states / 20).clamp(2, 200) as usize);
        // Each number is the length of a short workload, and 0 stands for a long workload.
        let mixture =
            [1, 2, 3, 2, 1, 2, 3, 0].into_iter().cycle().filter_map(move |len: usize| match len {
                0 => Some((self.long_workload(model, &mut random), LONG_CRASHES)),
                _ => Some((short[len - 1].next()?, SHORT_CRASHES)),
            });
        Box::new([small].into_iter().chain(mixture))
    }

    /// Every valid workload of one length, in an order that depends on the seed.
    ///
    /// Each candidate has a number. The stride is coprime to `total`, so each is visited once.
    fn short_workloads(
        &self,
        length: u32,
        random: &mut Rng,
    ) -> impl Iterator<Item = FsWorkload> + use<'_> {
        let total = ((self.operations.len() * self.syncs.len()) as u128).pow(length);
        let stride = (total * 618 / 1000 + u128::from(random.below(1000))..)
            .find(|&stride| gcd(stride, total) == 1)
            .unwrap_or(1);
        let mut number = u128::from(random.below(u64::MAX)) % total;
        (0..total).filter_map(move |_| {
            number = (number + stride) % total;
            self.decode(number, length)
        })
    }

    /// Decodes `number` into `length` operations and their syncs. Returns `None` unless the
    /// workload is valid, ends with a sync, and syncs only paths that it has used, or their
    /// directories.
    fn decode(&self, mut number: u128, length: u32) -> Option<FsWorkload> {
        let mut digit = |base: usize| {
            let digit = (number % base as u128) as usize;
            number /= base as u128;
            digit
        };
        let mut ops: Vec<&FsOp> = Vec::new();
        for left in (0..length).rev() {
            ops.push(&self.operations[digit(self.operations.len())]);
            let is_touched = |synced: &TreePath| {
                let mut paths = ops.iter().flat_map(|op| &op.paths);
                paths.any(|path| path == synced || path.parent() == *synced)
            };
            match &self.syncs[digit(self.syncs.len())] {
                Some(sync) if sync.paths.iter().all(is_touched) => ops.push(sync),
                None if left > 0 => {}
                _ => return None,
            }
        }
        let mut tree = self.initial_tree.clone();
        for op in &ops {
            op.apply(&mut tree, 0)?;
        }
        Some(FsWorkload(ops.into_iter().cloned().collect()))
    }

    /// A random workload of 10 to 40 operations, plus enough syncs for `model` to decide every
    /// state.
    fn long_workload(&self, model: PersistenceModel, random: &mut Rng) -> FsWorkload {
        let length = 10 + random.below(31) as usize;
        let mut tree = self.initial_tree.clone();
        let mut ops = Vec::new();
        while ops.len() < length {
            let op = self.random_op(random);
            if op.apply(&mut tree, 0).is_some() {
                ops.push(op);
            }
        }
        let sync_all = FsOp::new(self.sync_all, &[], &[]);
        while let Some(index) = first_undecidable(&ops, model) {
            ops.insert(index, sync_all.clone());
        }
        ops.push(sync_all);
        FsWorkload(ops)
    }

    fn random_op(&self, random: &mut Rng) -> FsOp {
        let mut pick = |paths: &[&'static str]| random.pick(paths).copied().unwrap_or_default();
        let (files, dirs) = ([pick(&FILES), pick(&FILES)], [pick(&DIRS[1..]), pick(&DIRS[1..])]);
        let (any, is_dir) = (pick(&[&FILES[..], &DIRS].concat()), random.chance(25));
        let kind = match random.below(100) {
            0 => Remount,
            1..3 => self.sync_all,
            3..9 => Fdatasync,
            9..30 => Fsync,
            _ => random.pick(&self.operations).map_or(self.sync_all, |op| op.kind),
        };
        let unit = if kind == Direct || random.chance(40) { 4096 } else { 1 };
        let max_bytes = if random.chance(10) { 300_000 } else { 20_000 };
        let [offset, len] =
            [random.below(max_bytes) / unit * unit, (random.below(max_bytes) / unit + 1) * unit];
        match kind {
            Sync | Remount => FsOp::new(kind, &[], &[]),
            Fsync | Fdatasync | Chmod | Removexattr => FsOp::new(kind, &[any], &[]),
            Setxattr => FsOp::new(kind, &[any], &[1 + len % 900]),
            Mkdir | Rmdir => FsOp::new(kind, &dirs[..1], &[]),
            Rename if is_dir => FsOp::new(kind, &dirs, &[]),
            Rename | Link => FsOp::new(kind, &files, &[]),
            Create | Symlink | Unlink => FsOp::new(kind, &files[..1], &[]),
            Truncate => FsOp::new(kind, &files[..1], &[offset]),
            _ => FsOp::new(kind, &files[..1], &[offset, len]),
        }
    }
}

/// A workload that creates many small files, with a `sync_all` after every `SYNC_EVERY` files.
fn small_files(sync_all: FsOpKind, random: &mut Rng) -> FsWorkload {
    let mut ops = Vec::new();
    for number in 1..=SMALL_FILES {
        let path = format!("b/{number}");
        ops.push(FsOp::new(Create, &[&path], &[]));
        ops.push(FsOp::new(Write, &[&path], &[0, 1 + random.below(6000)]));
        if number % SYNC_EVERY == 0 || number == SMALL_FILES {
            ops.push(FsOp::new(sync_all, &[], &[]));
        }
    }
    FsWorkload(ops)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use brownout_base::Seed;
    use brownout_model::CrashReachability;

    use super::*;

    #[test]
    fn a_wrong_tree_is_never_undecided_in_a_generated_workload() {
        let generator = WorkloadGenerator::new(&FsDescription::default());
        let initial = WorkloadTree::generic();
        let mut wrong = initial.clone();
        FsOp::new(Create, &["stray"], &[]).apply(&mut wrong, 0).unwrap();
        for seed in 0..4 {
            let ops =
                generator.long_workload(PersistenceModel::Posix, &mut Rng::new(Seed(seed), ""));
            let op_trace = initial.trace(&ops.0, true).unwrap();
            let durability =
                DurabilityPoints::new(&op_trace.timeline, PersistenceModel::Posix.into());
            let fullest = op_trace.ends.iter().max_by_key(|&&end| durability.pending(end).len());
            let reachability = durability.reachability(*fullest.unwrap(), &wrong.tree);
            assert!(matches!(reachability, CrashReachability::Forbidden(_)), "{ops}");
        }
    }

    #[test]
    fn every_seed_yields_each_sequence_once_and_workloads_round_trip_as_text() {
        let generator = WorkloadGenerator::new(&FsDescription::default());
        assert_eq!(generator.operations.len(), OPERATIONS.split(';').count());
        let all = |seed| -> Vec<String> {
            generator.short_workloads(1, &mut Rng::new(Seed(seed), "")).map(String::from).collect()
        };
        let (first, second) = (all(1), all(2));
        assert_ne!(first, second);
        assert_eq!(BTreeSet::from_iter(&first), BTreeSet::from_iter(&second));
        assert_eq!(BTreeSet::from_iter(&first).len(), first.len());
        assert!(first.contains(&"rename a/f b/g\nfsync b\n".to_owned()));
        let long = (0..50).map(|seed| {
            generator
                .long_workload(PersistenceModel::Posix, &mut Rng::new(Seed(seed), ""))
                .to_string()
        });
        for text in first.into_iter().chain(long) {
            assert_eq!(FsWorkload::try_from(text.clone()).unwrap().to_string(), text);
        }
    }
}
