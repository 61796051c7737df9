//! Finds the crash that leaves a tree which a real filesystem left, if the model has one.

mod bytes;

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::crash::{Crash, Loss, Part};
use crate::durability::Durability;
use crate::name::TreePath;
use crate::trace::Change;
use crate::tree::{Node, Tree};
use crate::units::{Inode, Point};

/// Every subset of up to this many changes to names and attributes is tried.
const MOST_ENTANGLED: usize = 12;

/// Whether a model allows a tree. Times are not compared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Account {
    /// This crash leaves it.
    Allowed(Crash),
    /// None does. The text says how it differs from the nearest that one leaves.
    Forbidden(String),
    /// Too many changes were at risk to try every subset, and none that was tried leaves it.
    Undecided,
}

type Listing = BTreeMap<TreePath, Inode>;

fn listing(tree: &Tree) -> Listing {
    tree.paths()
        .into_iter()
        .map(|(path, _, inode)| (path, inode))
        .chain([(TreePath::default(), Inode::ROOT)])
        .collect()
}

fn unlike(ours: &Node, theirs: &Node) -> Option<&'static str> {
    let access = |node: &Node| (node.attrs.mode, node.attrs.uid, node.attrs.gid);
    [
        (ours.kind() != theirs.kind(), "has another type or target"),
        (access(ours) != access(theirs), "has another mode or owner"),
        (ours.attrs.extended != theirs.attrs.extended, "has other extended attributes"),
    ]
    .into_iter()
    .find_map(|(differs, what)| differs.then_some(what))
}

/// How the names, types, links and attributes of `real` differ from those of `tree`.
fn differences<'l>(
    (tree, ours): (&Tree, &'l Listing),
    (real, theirs): (&Tree, &'l Listing),
) -> Vec<(&'l TreePath, &'static str)> {
    let (mut forward, mut backward) = (HashMap::new(), HashMap::new());
    let changed = ours.iter().filter_map(|(path, &our)| {
        let Some(&their) = theirs.get(path) else { return Some((path, "is missing")) };
        let is_paired = *forward.entry(our).or_insert(their) == their
            && *backward.entry(their).or_insert(our) == our;
        let what = unlike(tree.node(our)?, real.node(their)?);
        Some((path, what.or((!is_paired).then_some("is linked to other names"))?))
    });
    changed
        .chain(
            theirs
                .keys()
                .filter(|path| !ours.contains_key(path))
                .map(|path| (path, "should not exist")),
        )
        .collect()
}

impl Durability<'_> {
    /// Whether a crash at `point` can leave `real`.
    pub fn account_for(&self, point: Point, real: &Tree) -> Account {
        let (timeline, theirs) = (self.timeline(), listing(real));
        let (live, mut names, mut data) =
            (timeline.tree_at(point), Vec::new(), HashMap::<Inode, Vec<Loss>>::new());
        for loss in self.pending(point) {
            match timeline.data(loss.op) {
                Some(effect) => data.entry(effect.inode).or_default().push(loss),
                None => names.push(loss),
            }
        }
        let (guesses, is_complete) = self.guesses(&names, &live, &theirs);
        let (mut tried, mut files) = (HashSet::new(), HashMap::new());
        let mut nearest = (usize::MAX, String::new());
        for crash in guesses
            .iter()
            .map(|wanted| self.crash(point, wanted))
            .filter(|crash| tried.insert(crash.clone()))
        {
            let tree = self.state_from(live.clone(), &crash).tree;
            let ours = listing(&tree);
            let wrong = differences((&tree, &ours), (real, &theirs));
            if let Some((path, what)) = wrong.first() {
                nearest = nearest.min((wrong.len(), format!("{path} {what}")));
                continue;
            }
            let mut lost = crash.lost;
            let explained =
                ours.iter().zip(theirs.values()).try_for_each(|((path, &our), &their)| {
                    let (Some(content), Some(found)) = (live.content(our), real.content(their))
                    else {
                        return Ok(());
                    };
                    let pending = data.get(&our).map_or(&[][..], Vec::as_slice);
                    let losses = files
                        .entry((our, their))
                        .or_insert_with(|| self.lost_bytes(our, point, pending, content, found));
                    lost.extend(losses.as_ref().map_err(|what| format!("{path} {what}"))?);
                    Ok(())
                });
            match explained {
                Ok(()) => return Account::Allowed(self.crash(point, &lost)),
                Err(what) => nearest = nearest.min((0, what)),
            }
        }
        if is_complete { Account::Forbidden(nearest.1) } else { Account::Undecided }
    }

    /// Which of `names` might have been lost, the fewest first, and whether that is every possibility.
    fn guesses(&self, names: &[Loss], live: &Tree, real: &Listing) -> (Vec<Vec<Loss>>, bool) {
        if self.rules().model.has_log() {
            return (
                [Vec::new()]
                    .into_iter()
                    .chain(names.iter().rev().map(|&loss| vec![loss]))
                    .collect(),
                true,
            );
        }
        let (plain, entangled) = self.plain_creations(names, live);
        let absent: Vec<Loss> = plain
            .into_iter()
            .filter(|(_, path)| !real.contains_key(path))
            .map(|(loss, _)| loss)
            .collect();
        let subsets: Vec<Vec<Loss>> = if entangled.len() <= MOST_ENTANGLED {
            let subset = |bits: u32| {
                entangled
                    .iter()
                    .rev()
                    .zip(0..)
                    .filter(|(_, bit)| bits >> bit & 1 == 1)
                    .map(|(&loss, _)| loss)
                    .collect()
            };
            (0..1 << entangled.len()).map(subset).collect()
        } else {
            (0..=entangled.len()).rev().map(|first| entangled[first..].to_vec()).collect()
        };
        (
            subsets.into_iter().map(|subset| [absent.clone(), subset].concat()).collect(),
            entangled.len() <= MOST_ENTANGLED,
        )
    }

    /// Parts `names` into creations that were lost exactly if their paths are absent, and the rest.
    fn plain_creations(&self, names: &[Loss], live: &Tree) -> (Vec<(Loss, TreePath)>, Vec<Loss>) {
        let timeline = self.timeline();
        let creates = |loss: &Loss| {
            loss.part == Part::Whole && matches!(timeline.change(loss.op), Change::Create { .. })
        };
        let stirred =
            || names.iter().filter(|loss| !creates(loss)).flat_map(|loss| timeline.cells(loss.op));
        let places: HashSet<_> = stirred().map(|cell| &cell.place).collect();
        let moves_dirs = stirred()
            .flat_map(|cell| cell.before.into_iter().chain(cell.after))
            .any(|inode| timeline.is_dir(inode));
        let paths: HashMap<_, TreePath> =
            live.paths().into_iter().map(|(path, place, _)| (place, path)).collect();
        let (mut plain, mut entangled) = (Vec::new(), Vec::new());
        for &loss in names {
            let place = timeline
                .cells(loss.op)
                .first()
                .map(|cell| &cell.place)
                .filter(|place| creates(&loss) && !moves_dirs && !places.contains(place));
            match place.and_then(|place| paths.get(place)) {
                Some(path) => plain.push((loss, path.clone())),
                None => entangled.push(loss),
            }
        }
        (plain, entangled)
    }
}
