//! Remembers which task created which, to order tasks in the same way in every recording.

use std::collections::HashMap;

use brownout_sys::ptrace::Tid;

/// The bits of [`Lineage::position`] that each generation uses.
const GENERATION_BITS: u32 = 16;

#[derive(Clone, Copy)]
struct Lineage {
    /// The first process of the program that the task belongs to.
    program: Tid,
    creator: Option<Tid>,
    /// The birth order of each of the task's ancestors and of the task, from the highest bits down.
    position: u128,
    /// The low bits of `position` that are left for descendants.
    free_bits: u32,
    children: u16,
}

/// The tree of a session's live tasks.
#[derive(Default)]
pub(super) struct TaskTree(HashMap<Tid, Lineage>);

impl TaskTree {
    /// A tree whose roots are the first processes of `programs`.
    pub(super) fn new(programs: &[Tid]) -> Self {
        let free_bits = u128::BITS - GENERATION_BITS;
        let root = |(index, &program): (u128, &Tid)| {
            let position = index << free_bits;
            (program, Lineage { program, creator: None, position, free_bits, children: 0 })
        };
        Self((0..).zip(programs).map(root).collect())
    }

    pub(super) fn add(&mut self, creator: Tid, task: Tid) {
        let Some(parent) = self.0.get_mut(&creator) else { return };
        parent.children = parent.children.saturating_add(1);
        let mut child = Lineage { creator: Some(creator), children: 0, ..*parent };
        if let Some(free_bits) = parent.free_bits.checked_sub(GENERATION_BITS) {
            child.position |= u128::from(parent.children) << free_bits;
            child.free_bits = free_bits;
        }
        self.0.insert(task, child);
    }

    pub(super) fn remove(&mut self, task: Tid) {
        self.0.remove(&task);
    }

    /// The place of `task` in a depth-first walk of the tree.
    pub(super) fn position(&self, task: Tid) -> u128 {
        self.0.get(&task).map_or(0, |lineage| lineage.position)
    }

    pub(super) fn has_child(&self, task: Tid) -> bool {
        self.0.values().any(|lineage| lineage.creator == Some(task))
    }

    /// Whether any task of `program` is alive.
    pub(super) fn has_program(&self, program: Tid) -> bool {
        self.0.values().any(|lineage| lineage.program == program)
    }

    /// Whether `task` descends from `ancestor`, or its creator is not known yet.
    pub(super) fn may_descend_from(&self, task: Tid, ancestor: Tid) -> bool {
        let creator = |task: &Tid| self.0.get(task)?.creator;
        // The walk is bounded, because a reused task id can form a cycle.
        let mut ancestors = std::iter::successors(creator(&task), creator).take(self.0.len());
        !self.0.contains_key(&task) || ancestors.any(|other| other == ancestor)
    }
}
