//! What a power loss can do to a tree of files. Internal to brownout: there is no stable API.
//!
//! A [`Trace`] is a starting [`Tree`] and the operations that a program applied to it. A
//! [`Timeline`] works out what each operation changed. [`Durability`] says, under one [`Model`],
//! when each change stops being at risk. A [`Crash`] names a point and the changes lost there, and
//! builds the [`State`] that is left. [`explore`] lists states in order of yield, and [`diagnose`]
//! puts them to an [`Oracle`] and reduces the rejected ones to [`Finding`]s.
//!
//! Nothing here does I/O, reads a clock or depends on the platform.

mod account;
mod content;
mod crash;
mod diagnose;
mod durability;
mod explain;
mod explore;
mod fault;
mod focus;
mod name;
mod receipt;
mod shift;
mod signature;
mod timeline;
mod trace;
mod tree;
mod units;

pub use account::Account;
pub use content::{Content, ContentDigest};
pub use crash::{Crash, Loss, Part, State, StateKey};
pub use diagnose::{
    Cause, Diagnosis, Finding, Inquiry, MAX_HANGS, Oracle, Proof, Stage, diagnose, last_intact,
};
pub use durability::{Durability, Model, Rules};
pub use explain::{Explanation, aftermath, callers, explain, listing, mention, row, who};
pub use explore::{
    Budget, Coverage, Covered, Floor, FloorStates, Visited, explore, random_crash, spread,
};
pub use fault::{Address, Fault, FaultKind, FaultKinds, Firing, Mode, PathMatch, Sighting};
pub use focus::Focus;
pub use name::{Name, TreePath};
pub use receipt::{Reading, Receipt};
pub use shift::Shift;
pub use signature::shape;
pub use timeline::{Timeline, TraceError};
pub use trace::{
    Atomicity, AttrChange, Change, Frame, Op, Origin, OriginId, Place, SyncScope, Trace,
};
pub use tree::{Attrs, Body, InvalidChange, Kind, Node, SyncFlags, Tree};
pub use units::{Inode, MAX_FILE_BYTES, OpId, PAGE_BYTES, Point, SECTOR_BYTES, Span};
