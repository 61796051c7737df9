//! The negative control: damage that the model is not told of, and must notice.

use super::kit::*;
use crate::call::Call;
use crate::session::{Flow, Session};

pub(crate) const RULE: &str = "a small file can be made, written, read and removed";
/// What is done to the file `f`.
pub(crate) const DAMAGE: [&str; 3] = ["a changed byte", "a longer file", "a lost name"];

/// Does the damage at `index`, and then looks.
pub(crate) fn run(s: &mut Session<'_>, index: usize) -> Flow {
    s.open_file(F0, "f", 100)?;
    s.begin();
    let damage = match index {
        0 => s.pwrite(F0, 50, 2),
        1 => s.pwrite(F0, 100, 1),
        _ => Call::Unlink("f".to_owned()),
    };
    s.sabotage(&damage).and_then(|()| s.observe())
}
