//! Cases that apply every ordered pair of operations to one file. The worst defects appear only
//! when two features interact.

use self::FileNameEffect::{Changes, Ignores, Opens, Removes};
use super::helpers::*;

/// The descriptor and name through which an operation reaches the test file.
struct PairFile {
    fd: FdSlot,
    name: String,
    /// 0 for the first operation of a pair and 1 for the second, so that the two use different
    /// names and values.
    position: usize,
}

/// How an operation depends on, or affects, the test file's name.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FileNameEffect {
    Ignores,
    Opens,
    Changes,
    Removes,
}

/// One operation of a `pair/*` case: its name in case ids, its use of the file's name, and its
/// code.
type PairOp = (&'static str, FileNameEffect, fn(&mut CaseSession<'_>, &mut PairFile) -> CaseResult);

const PAIR_OPS: [PairOp; 27] = [
    ("overwrite", Ignores, |s, file| write(s, file, s.block() - 50)),
    ("extend", Ignores, |s, file| write(s, file, s.model.size_of(file.fd))),
    ("write-past-end", Ignores, |s, file| write(s, file, s.model.size_of(file.fd) + s.block() + 7)),
    ("append", Opens, |s, file| write_reopened(s, file, O_WRONLY | O_APPEND, 0, 100)),
    ("direct", Opens, |s, file| write_reopened(s, file, O_WRONLY | O_DIRECT, s.block(), s.block())),
    ("rewrite", Opens, |s, file| write_reopened(s, file, O_WRONLY | O_TRUNC, 0, 3 * s.block() + 1)),
    ("shrink", Ignores, |s, file| s.test(truncate(file.fd, s.model.size_of(file.fd) * 2 / 3))),
    ("grow", Ignores, |s, file| {
        s.test(truncate(file.fd, s.model.size_of(file.fd) + 2 * s.block()))
    }),
    ("punch-part", Ignores, |s, file| s.test(allocate(file.fd, PUNCH, s.block(), 100))),
    ("punch-blocks", Ignores, |s, file| s.test(allocate(file.fd, PUNCH, s.block(), 2 * s.block()))),
    ("zero", Ignores, |s, file| {
        s.test(allocate(file.fd, FALLOC_FL_ZERO_RANGE, s.block() / 2, 2 * s.block()))
    }),
    ("collapse", Ignores, |s, file| {
        s.test(allocate(file.fd, FALLOC_FL_COLLAPSE_RANGE, s.block(), s.block()))
    }),
    ("insert", Ignores, |s, file| {
        s.test(allocate(file.fd, FALLOC_FL_INSERT_RANGE, s.block(), s.block()))
    }),
    ("allocate", Ignores, |s, file| {
        s.test(allocate(file.fd, 0, s.block(), s.model.size_of(file.fd) + s.block()))
    }),
    ("reserve", Ignores, |s, file| {
        s.test(allocate(file.fd, FALLOC_FL_KEEP_SIZE, s.model.size_of(file.fd), 3 * s.block()))
    }),
    ("mmap", Ignores, write_mapped),
    ("copy", Ignores, |s, file| copy_in(s, file, |from, to| copy(from, 9, to, 4000, 5000))),
    ("reflink", Ignores, |s, file| copy_in(s, file, |from, to| Reflink { from, to })),
    ("evict", Ignores, |s, file| s.test(Evict(file.fd))),
    ("xattr", Ignores, |s, file| s.test(s.set_xattr(Fd(file.fd), "user.a", 30, XATTR_CREATE))),
    ("chmod", Ignores, |s, file| {
        s.test(Chmod { target: Fd(file.fd), mode: 0o600 + file.position as u32 })
    }),
    ("chown", Ignores, |s, file| {
        let uid = Some(REGULAR + file.position as u32);
        s.test(Chown { target: Fd(file.fd), uid, gid: None })
    }),
    ("lock", Ignores, |s, file| s.test(lock_file(file.fd, FileLockApi::Ofd, LockMode::Exclusive))),
    ("rename", Changes, |s, file| {
        let old = std::mem::replace(&mut file.name, format!("renamed{}", file.position));
        s.test(rename(&old, &file.name))
    }),
    ("link", Changes, |s, file| {
        let old = std::mem::replace(&mut file.name, format!("linked{}", file.position));
        s.test(link(&old, &file.name))
    }),
    ("unlink", Removes, |s, file| s.test(FsCall::Unlink(file.name.clone()))),
    ("replace", Removes, |s, file| {
        s.create_file("rival", 10)?;
        s.test(rename("rival", &file.name))
    }),
];

fn write(s: &mut CaseSession<'_>, file: &PairFile, at: u64) -> CaseResult {
    s.test(s.pwrite(file.fd, at, 100))
}

fn write_reopened(
    s: &mut CaseSession<'_>,
    file: &PairFile,
    flags: i32,
    at: u64,
    len: u64,
) -> CaseResult {
    s.test_all([open(F2, &file.name, flags), seek(F2, at, SEEK_SET), s.write(F2, len), Close(F2)])
}

/// Writes through a mapping and leaves the file mapped, so that the next operation runs on a mapped
/// file.
fn write_mapped(s: &mut CaseSession<'_>, file: &mut PairFile) -> CaseResult {
    let size = s.model.size_of(file.fd);
    if s.model.can_verify(&Munmap) {
        s.test(Munmap)?;
    }
    s.test_all([map(file.fd, size), Load { at: 0, len: size }, s.store(size / 3, size / 2), Msync])
}

/// Creates a source file, and copies or clones it into the test file with `call`.
fn copy_in(
    s: &mut CaseSession<'_>,
    file: &PairFile,
    call: fn(FdSlot, FdSlot) -> FsCall,
) -> CaseResult {
    s.open_file(F2, &format!("donor{}", file.position), 2 * s.block())?;
    s.test_all([call(F2, file.fd), Close(F2)])
}

/// Verifies the file through any remaining mapping, and then again after its cached pages are
/// dropped.
fn finish(s: &mut CaseSession<'_>) -> CaseResult {
    let load = Load { at: 0, len: s.model.size_of(F0).min(2 * s.block()) };
    for call in [load, Munmap] {
        if s.model.can_verify(&call) {
            s.test(call)?;
        }
    }
    s.test(Evict(F0))
}

pub(super) fn add(cases: &mut CaseList) {
    cases.rule = "two operations on one file each have the same effect as they would alone";
    let pair_file =
        |fd: FdSlot, name: &str, position: usize| PairFile { fd, name: name.to_owned(), position };
    for (first, first_name_use, before) in PAIR_OPS {
        for (second, name_use, after) in PAIR_OPS {
            if first_name_use != Removes || name_use == Ignores {
                cases.add(format!("pair/{first}-then-{second}"), move |s| {
                    let mut file = pair_file(F0, "f", 0);
                    s.open_file(F0, "f", 4 * s.block() + 100)?;
                    before(s, &mut file)?;
                    after(s, &mut PairFile { position: 1, ..file })?;
                    finish(s)
                });
            }
            if matches!((first_name_use, name_use), (Ignores | Opens, Ignores | Opens)) {
                cases.add(format!("pair/{first}-then-{second}-through-a-hard-link"), move |s| {
                    s.open_file(F0, "f", 4 * s.block() + 100)?;
                    s.setup([link("f", "g"), open(F1, "g", O_RDWR)])?;
                    before(s, &mut pair_file(F0, "f", 0))?;
                    after(s, &mut pair_file(F1, "g", 1))?;
                    finish(s)
                });
            }
        }
        for (variant, name, flags) in [
            ("append", "f", O_CREAT | O_APPEND),
            ("sync", "f", O_CREAT | O_SYNC),
            ("tmpfile", ".", O_TMPFILE),
        ] {
            if first_name_use == Ignores {
                cases.add(format!("pair/opened-{variant}-then-{first}"), move |s| {
                    s.setup([open(F0, name, O_RDWR | flags), s.write(F0, 4 * s.block() + 100)])?;
                    before(s, &mut pair_file(F0, name, 0))?;
                    finish(s)
                });
            }
        }
    }
}
