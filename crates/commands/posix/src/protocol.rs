//! What the suite and a worker say to each other: a line of JSON each way.

use std::collections::BTreeSet;
use std::ffi::OsString;

use brownout_sys::Namespaces;
use serde::{Deserialize, Serialize};

use crate::defect::Defect;
use crate::feature::Feature;
use crate::identity::Credentials;
use crate::model::Facts;
use crate::pulse::Moment;
use crate::random::Sequence;
use crate::reproducer::LastAnswer;
use crate::session::{Features, Step, Stop};

/// The first line, which has no reply.
#[derive(Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub(crate) pulse: OsString,
    pub(crate) namespaces: Option<Namespaces>,
}

/// What a worker has found out about a filesystem, and where it works there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Ground {
    /// The directory that holds the cases' own.
    pub(crate) yard: OsString,
    /// The filesystem's type.
    pub(crate) kind: String,
    pub(crate) facts: Facts,
    pub(crate) me: Credentials,
    pub(crate) features: Features,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Item {
    /// By its place among all cases.
    Case(usize),
    Sequence(Sequence),
    /// By its place among the kinds of damage.
    Control(usize),
    Steps(Vec<Step>),
}

/// Which trials' files are left.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Leave {
    pub(crate) failed: bool,
    /// Until they are checked again.
    pub(crate) passed: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request<G> {
    /// Makes `sandbox` and a yard in it. Its parent is made too, as far up as `dir`. Gives a [`Ground`], or why not.
    Open { dir: OsString, sandbox: OsString },
    /// Removes a directory. Gives why not, if not.
    Remove(OsString),
    /// Removes the sandboxes that killed runs left beside this one. Gives nothing.
    RemoveAbandoned(OsString),
    /// Gives whether a path is there, or why that is not known.
    Exists(OsString),
    /// Makes a directory that anyone may pass through. Gives why not, if not.
    MakeDir(OsString),
    /// Gives the filesystem's [`Sickness`], if it has one.
    Examine(G),
    /// Gives a [`Trial`].
    Try(G, Item, Leave),
    /// Looks again at the files that a trial left in this directory, and removes them. Gives a [`Trial`].
    Recheck(G, OsString, Leave),
    /// Gives a [`Trial`] with the defect in its fewest steps, or with none if it did not happen again.
    Shrink(G, Box<Defect>),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Trial {
    pub(crate) defects: Vec<Defect>,
    pub(crate) stop: Option<Stop>,
    pub(crate) needs: BTreeSet<Feature>,
    pub(crate) calls: u64,
    /// What the last of some steps gave.
    pub(crate) last_answer: Option<LastAnswer>,
    /// How the filesystem was afterwards.
    pub(crate) sickness: Option<Sickness>,
    /// Where its files are, if they were left.
    pub(crate) left: Option<OsString>,
}

/// The filesystem can no longer do what any must.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Sickness {
    pub(crate) what: String,
    /// Whether that is only for want of room.
    pub(crate) is_full: bool,
    pub(crate) since: Moment,
}
