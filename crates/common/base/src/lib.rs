//! What every other crate builds on. Internal to brownout: there is no stable API.

mod check;
mod figure;
mod layout;
mod random;
mod text;
mod verdict;

pub use check::{Check, Detail};
pub use figure::{Axis, Cell, Chart, Drawing, Figure, Step, StepKind, Unit};
pub use layout::{indented, layout};
pub use random::{Random, Seed};
pub use text::{counted, printable, some_of};
pub use verdict::{Status, Verdict, WarningKind};
