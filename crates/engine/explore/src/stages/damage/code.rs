//! Recognises the user's own programs in an extra directory, which must not be damaged.
//!
//! With `--here --data .` the recovery reads its own script from the crashed tree. A damaged script
//! says nothing about how the program treats damaged data.

use brownout_model::{ByteSpan, FileTree, TreePath};

/// The first bytes of a script, of an ELF file and of a Java class.
const CODE_MAGICS: [&[u8]; 3] = [b"#!", b"\x7fELF", b"\xca\xfe\xba\xbe"];
/// The extensions of the files that an interpreter loads.
pub const CODE_EXTENSIONS: [&str; 16] = [
    "sh", "bash", "awk", "py", "pyc", "js", "mjs", "cjs", "ts", "rb", "pl", "pm", "php", "lua",
    "java", "jar",
];

/// Whether `path` is in an extra directory, is code, and is the same in `tree` as in `start`.
pub(super) fn is_users_code(path: &TreePath, tree: &FileTree, start: &FileTree) -> bool {
    if !path.is_in_extra_dir() {
        return false;
    }
    let Some((content, first)) = tree.content_at(path).zip(start.content_at(path)) else {
        return false;
    };
    let head = content.read(ByteSpan::at(0, 4));
    let has_extension = |extension: &&str| {
        path.as_bytes().strip_suffix(extension.as_bytes()).is_some_and(|stem| stem.ends_with(b"."))
    };
    content.digest() == first.digest()
        && (CODE_MAGICS.iter().any(|magic| head.starts_with(magic))
            || CODE_EXTENSIONS.iter().any(has_extension))
}
