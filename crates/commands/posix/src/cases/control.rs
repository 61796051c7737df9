//! The negative control: it damages a file without telling the model, which must then detect the
//! damage.

use super::helpers::*;

pub(crate) const RULE: &str = "a small file can be created, written, read and removed";
/// The kinds of damage that the control does to the file `f`.
pub(crate) const DAMAGE: [&str; 3] = ["a changed byte", "an extended file", "a deleted file"];

/// Does the damage `DAMAGE[index]`, and then verifies the filesystem's state.
pub(crate) fn run(s: &mut CaseSession<'_>, index: usize) -> CaseResult {
    s.open_file(F0, "f", 100)?;
    s.end_setup();
    let damage = match index {
        0 => s.pwrite(F0, 50, 2),
        1 => s.pwrite(F0, 100, 1),
        _ => unlink("f"),
    };
    s.execute_unmodelled(&damage)?;
    s.observe()
}
