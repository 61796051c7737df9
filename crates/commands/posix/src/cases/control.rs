//! The negative control: it damages a file without telling the model, which must then detect the
//! damage.

use super::helpers::*;

pub(crate) const RULE: &str = "a small file can be created, written, read and removed";
/// The kinds of damage that the control does to the file `f`, each with the call that does it.
pub(crate) const DAMAGE: [(&str, CallBuilder<FsCall>); 3] = [
    ("a changed byte", |s| s.pwrite(F0, 50, 2)),
    ("an extended file", |s| s.pwrite(F0, 100, 1)),
    ("a deleted file", |_| unlink("f")),
];

/// Does the damage `DAMAGE[index]`, and then verifies the filesystem's state.
pub(crate) fn run(s: &mut CaseSession<'_>, index: usize) -> CaseResult {
    s.open_file(F0, "f", 100)?;
    s.end_setup();
    let (_, damage) = DAMAGE[index];
    s.execute_unmodelled(&damage(s))?;
    s.observe()
}
