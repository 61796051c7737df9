//! Cases that apply every ordered pair of operations to one file. The worst defects appear only
//! when two features interact.

use libc::{
    FALLOC_FL_COLLAPSE_RANGE, FALLOC_FL_INSERT_RANGE, FALLOC_FL_KEEP_SIZE, FALLOC_FL_ZERO_RANGE,
    O_APPEND, O_CREAT, O_DIRECT, O_RDWR, O_SYNC, O_TMPFILE, O_TRUNC, O_WRONLY, SEEK_SET,
    XATTR_CREATE,
};

use super::CaseList;
use super::fallocate::PUNCH;
use super::helpers::*;
use super::locks::lock_file;
use crate::call::{FdSlot, FileRef, FsCall, LockKind, LockMode};
use crate::identity::TestUser;
use crate::session::{CaseResult, CaseSession};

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
enum NameUse {
    None,
    Opens,
    Changes,
    Removes,
}

/// One operation of a `pair/*` case: its name in case ids, its use of the file's name, and its
/// code.
type PairOp = (&'static str, NameUse, fn(&mut CaseSession<'_>, &mut PairFile) -> CaseResult);

const PAIR_OPS: [PairOp; 27] = [
    ("overwrite", NameUse::None, |s, file| write(s, file, s.block() - 50)),
    ("extend", NameUse::None, |s, file| write(s, file, s.model.size_of(file.fd))),
    ("write-past-end", NameUse::None, |s, file| {
        write(s, file, s.model.size_of(file.fd) + s.block() + 7)
    }),
    ("append", NameUse::Opens, |s, file| write_reopened(s, file, O_WRONLY | O_APPEND, 0, 100)),
    ("direct", NameUse::Opens, |s, file| {
        write_reopened(s, file, O_WRONLY | O_DIRECT, s.block(), s.block())
    }),
    ("rewrite", NameUse::Opens, |s, file| {
        write_reopened(s, file, O_WRONLY | O_TRUNC, 0, 3 * s.block() + 1)
    }),
    ("shrink", NameUse::None, |s, file| {
        s.test(truncate(file.fd, s.model.size_of(file.fd) * 2 / 3))
    }),
    ("grow", NameUse::None, |s, file| {
        s.test(truncate(file.fd, s.model.size_of(file.fd) + 2 * s.block()))
    }),
    ("punch-part", NameUse::None, |s, file| s.test(allocate(file.fd, PUNCH, s.block(), 100))),
    ("punch-blocks", NameUse::None, |s, file| {
        s.test(allocate(file.fd, PUNCH, s.block(), 2 * s.block()))
    }),
    ("zero", NameUse::None, |s, file| {
        s.test(allocate(file.fd, FALLOC_FL_ZERO_RANGE, s.block() / 2, 2 * s.block()))
    }),
    ("collapse", NameUse::None, |s, file| {
        s.test(allocate(file.fd, FALLOC_FL_COLLAPSE_RANGE, s.block(), s.block()))
    }),
    ("insert", NameUse::None, |s, file| {
        s.test(allocate(file.fd, FALLOC_FL_INSERT_RANGE, s.block(), s.block()))
    }),
    ("allocate", NameUse::None, |s, file| {
        s.test(allocate(file.fd, 0, s.block(), s.model.size_of(file.fd) + s.block()))
    }),
    ("reserve", NameUse::None, |s, file| {
        s.test(allocate(file.fd, FALLOC_FL_KEEP_SIZE, s.model.size_of(file.fd), 3 * s.block()))
    }),
    ("mmap", NameUse::None, write_mapped),
    ("copy", NameUse::None, |s, file| {
        copy_in(s, file, |from, to| FsCall::Copy { from, from_at: 9, to, to_at: 4000, len: 5000 })
    }),
    ("reflink", NameUse::None, |s, file| copy_in(s, file, |from, to| FsCall::Reflink { from, to })),
    ("evict", NameUse::None, |s, file| s.test(FsCall::Evict(file.fd))),
    ("xattr", NameUse::None, |s, file| {
        let call = s.set_xattr(FileRef::Fd(file.fd), "user.a", 30, XATTR_CREATE);
        s.test(call)
    }),
    ("chmod", NameUse::None, |s, file| {
        s.test(FsCall::Chmod { target: FileRef::Fd(file.fd), mode: 0o600 + file.position as u32 })
    }),
    ("chown", NameUse::None, |s, file| {
        s.test(FsCall::Chown {
            target: FileRef::Fd(file.fd),
            uid: Some(TestUser::REGULAR + file.position as u32),
            gid: None,
        })
    }),
    ("lock", NameUse::None, |s, file| {
        s.test(lock_file(file.fd, LockKind::Ofd, LockMode::Exclusive))
    }),
    ("rename", NameUse::Changes, |s, file| {
        let old = std::mem::replace(&mut file.name, format!("renamed{}", file.position));
        s.test(rename(&old, &file.name))
    }),
    ("link", NameUse::Changes, |s, file| {
        let old = std::mem::replace(&mut file.name, format!("linked{}", file.position));
        s.test(link(&old, &file.name))
    }),
    ("unlink", NameUse::Removes, |s, file| s.test(FsCall::Unlink(file.name.clone()))),
    ("replace", NameUse::Removes, |s, file| {
        s.create_file("rival", 10).and_then(|()| s.test(rename("rival", &file.name)))
    }),
];

fn write(s: &mut CaseSession<'_>, file: &PairFile, at: u64) -> CaseResult {
    let call = s.pwrite(file.fd, at, 100);
    s.test(call)
}

fn write_reopened(
    s: &mut CaseSession<'_>,
    file: &PairFile,
    flags: i32,
    at: u64,
    len: u64,
) -> CaseResult {
    let calls =
        [open(F2, &file.name, flags), seek(F2, at, SEEK_SET), s.write(F2, len), FsCall::Close(F2)];
    s.test_all(calls)
}

/// Writes through a mapping and leaves the file mapped, so that the next operation runs on a mapped
/// file.
fn write_mapped(s: &mut CaseSession<'_>, file: &mut PairFile) -> CaseResult {
    let size = s.model.size_of(file.fd);
    let unmap = s.model.can_verify(&FsCall::Munmap).then_some(FsCall::Munmap);
    let calls = [
        map(file.fd, size),
        FsCall::Load { at: 0, len: size },
        s.store(size / 3, size / 2),
        FsCall::Msync,
    ];
    s.test_all(unmap.into_iter().chain(calls))
}

/// Creates a source file, and copies or clones it into the test file with `call`.
fn copy_in(
    s: &mut CaseSession<'_>,
    file: &PairFile,
    call: fn(FdSlot, FdSlot) -> FsCall,
) -> CaseResult {
    s.open_file(F2, &format!("donor{}", file.position), 2 * s.block())?;
    s.test_all([call(F2, file.fd), FsCall::Close(F2)])
}

/// Verifies the file through any remaining mapping, and then again after its cached pages are
/// dropped.
fn finish(s: &mut CaseSession<'_>) -> CaseResult {
    let load = FsCall::Load { at: 0, len: s.model.size_of(F0).min(2 * s.block()) };
    let last_calls = [load, FsCall::Munmap]
        .into_iter()
        .filter(|call| s.model.can_verify(call))
        .collect::<Vec<FsCall>>();
    s.test_all(last_calls.into_iter().chain([FsCall::Evict(F0)]))
}

pub(super) fn add(cases: &mut CaseList) {
    cases.rule = "two operations on one file each have the same effect as they would alone";
    let pair_file =
        |fd: FdSlot, name: &str, position: usize| PairFile { fd, name: name.to_owned(), position };
    for (first, first_name_use, before) in PAIR_OPS {
        for (second, name_use, after) in PAIR_OPS {
            if first_name_use != NameUse::Removes || name_use == NameUse::None {
                cases.add(format!("pair/{first}-then-{second}"), move |s| {
                    let mut file = pair_file(F0, "f", 0);
                    s.open_file(F0, "f", 4 * s.block() + 100)
                        .and_then(|()| before(s, &mut file))?;
                    after(s, &mut PairFile { position: 1, ..file }).and_then(|()| finish(s))
                });
            }
            if [first_name_use, name_use]
                .iter()
                .all(|name_use| matches!(name_use, NameUse::None | NameUse::Opens))
            {
                cases.add(format!("pair/{first}-then-{second}-through-a-hard-link"), move |s| {
                    s.open_file(F0, "f", 4 * s.block() + 100)
                        .and_then(|()| s.setup([link("f", "g"), open(F1, "g", O_RDWR)]))?;
                    before(s, &mut pair_file(F0, "f", 0))
                        .and_then(|()| after(s, &mut pair_file(F1, "g", 1)))
                        .and_then(|()| finish(s))
                });
            }
        }
        for (variant, name, flags) in [
            ("append", "f", O_CREAT | O_APPEND),
            ("sync", "f", O_CREAT | O_SYNC),
            ("tmpfile", ".", O_TMPFILE),
        ] {
            if first_name_use == NameUse::None {
                cases.add(format!("pair/opened-{variant}-then-{first}"), move |s| {
                    let calls = [open(F0, name, O_RDWR | flags), s.write(F0, 4 * s.block() + 100)];
                    s.setup(calls)
                        .and_then(|()| before(s, &mut pair_file(F0, name, 0)))
                        .and_then(|()| finish(s))
                });
            }
        }
    }
}
