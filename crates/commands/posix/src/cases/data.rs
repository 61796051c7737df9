//! Reading, writing, sizing and seeking.

use libc::{
    FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE, O_APPEND, O_DIRECT, O_RDONLY, O_RDWR, O_WRONLY,
    SEEK_CUR, SEEK_END, SEEK_SET,
};

use super::Catalogue;
use super::kit::*;
use crate::call::{Call, Target};
use crate::feature::Feature;

/// An offset or a length: so many of the filesystem's blocks, and so many bytes.
#[derive(Clone, Copy)]
pub(super) struct Blocks(pub(super) u64, pub(super) i64);

impl Blocks {
    pub(super) fn of(self, block: u64) -> u64 {
        (self.0 * block).saturating_add_signed(self.1)
    }
}

/// How long the file is that [`RANGES`] are in.
pub(super) const SIZE: Blocks = Blocks(6, 100);
/// Each with its name in ids, its offset and its length.
pub(super) const RANGES: [(&str, Blocks, Blocks); 12] = [
    ("first-byte", Blocks(0, 0), Blocks(0, 1)),
    ("start-of-a-block", Blocks(1, 0), Blocks(0, 100)),
    ("inside-a-block", Blocks(1, 700), Blocks(0, 100)),
    ("end-of-a-block", Blocks(2, -100), Blocks(0, 100)),
    ("across-blocks", Blocks(2, -50), Blocks(0, 100)),
    ("one-block", Blocks(1, 0), Blocks(1, 0)),
    ("several-blocks", Blocks(1, 0), Blocks(3, 0)),
    ("ragged-blocks", Blocks(1, -7), Blocks(3, 20)),
    ("whole-file", Blocks(0, 0), SIZE),
    ("across-the-end", Blocks(6, 0), Blocks(2, 0)),
    ("at-the-end", SIZE, Blocks(0, 300)),
    ("past-the-end", Blocks(8, 0), Blocks(1, 0)),
];

pub(super) fn add(cases: &mut Catalogue) {
    for (id, at, len) in RANGES {
        cases.rule = "a read gives the bytes that were last written, zeros in a gap, and stops at the end: read(2), write(2)";
        for (verb, is_positioned, pieces) in
            [("write", false, 1), ("pwrite", true, 1), ("writev", false, 3), ("pwritev", true, 7)]
        {
            cases.add(format!("{verb}/{id}"), move |s| {
                let (at, len) = (at.of(s.block()), len.of(s.block()));
                s.open_file(F0, "f", SIZE.of(s.block()))?;
                let (given, start) =
                    (is_positioned.then_some(at), if is_positioned { 5 } else { at });
                let calls = [
                    seek(F0, start, SEEK_SET),
                    Call::Write { fd: F0, at: given, data: s.data(len), pieces },
                    seek(F0, 0, SEEK_CUR),
                    Call::Evict(F0),
                    seek(F0, start, SEEK_SET),
                    Call::Read { fd: F0, at: given, len: len + 9, pieces },
                    seek(F0, 0, SEEK_CUR),
                ];
                s.tests(calls)
            });
        }
        cases.rule = "what a truncation cuts off is gone, and reads as zeros if the file grows again: truncate(2)";
        for (verb, target) in [("truncate", path("f")), ("ftruncate", Target::Fd(F0))] {
            cases.add(format!("{verb}/then-grow-over-{id}"), move |s| {
                let (at, len) = (at.of(s.block()), len.of(s.block()));
                s.open_file(F0, "f", SIZE.of(s.block()))?;
                let resize =
                    |size: u64| Call::Truncate { target: target.clone(), size: size.cast_signed() };
                s.tests([resize(at), resize(at + len), Call::Evict(F0)])
            });
        }
        cases.add(format!("write/past-a-cut-at-{id}"), move |s| {
            s.open_file(F0, "f", SIZE.of(s.block()))?;
            let calls = [
                truncate(F0, at.of(s.block())),
                s.pwrite(F0, at.of(s.block()) + len.of(s.block()), 1),
                Call::Evict(F0),
            ];
            s.tests(calls)
        });
        cases.rule = "copy_file_range(2) copies those bytes and no others";
        for (target, size) in [("empty", Blocks(0, 0)), ("longer", Blocks(7, 0))] {
            cases.add(format!("copy/{id}-into-{target}-file"), move |s| {
                let (at, len) = (at.of(s.block()), len.of(s.block()));
                s.open_file(F0, "f", SIZE.of(s.block()))
                    .and_then(|()| s.open_file(F1, "g", size.of(s.block())))?;
                let calls = [
                    Call::Copy { from: F0, from_at: at, to: F1, to_at: at / 2, len },
                    s.pwrite(F0, at, 10),
                    Call::Evict(F1),
                ];
                s.tests(calls)
            });
        }
        cases.rule = "a reflinked file is a copy, and a write to either does not show in the other: ioctl_ficlone(2)";
        cases.add(format!("reflink/then-write-{id}"), move |s| {
            let (at, len) = (at.of(s.block()), len.of(s.block()));
            s.open_file(F0, "f", SIZE.of(s.block())).and_then(|()| s.open_file(F1, "g", 0))?;
            let calls = [
                Call::Reflink { from: F0, to: F1 },
                s.pwrite(F1, at, len),
                s.pwrite(F0, at / 2, len),
                Call::Evict(F0),
                Call::Evict(F1),
            ];
            s.tests(calls)
        });
    }
    cases.rule =
        "O_DIRECT sees what other descriptors have written, and they see what it has: open(2)";
    for (id, at, blocks) in
        [("overwrite", 1, 2), ("append", 4, 1), ("past-the-end", 6, 1), ("across-the-end", 3, 2)]
    {
        cases.add(format!("direct/{id}"), move |s| {
            let block = s.block();
            s.open_file(F0, "f", 4 * block)?;
            let read = Call::Read { fd: F1, at: Some(0), len: 8 * block, pieces: 1 };
            let calls = [
                open(F1, "f", O_RDWR | O_DIRECT),
                read.clone(),
                s.pwrite(F1, at * block, blocks * block),
                s.pwrite(F0, at * block + 9, 30),
                read,
            ];
            s.tests(calls)
        });
    }
    appends(cases);
    cases.rule = "an offset past 2 or 4 GiB is kept whole";
    for (id, edge) in [("2-gib", 1_u64 << 31), ("4-gib", 1 << 32), ("8-gib", 1 << 33)] {
        for verb in ["pwrite", "truncate", "seek", "append", "mmap", "punch"] {
            cases.add(format!("large/{verb}-at-{id}"), move |s| {
                s.need(Feature::LargeFiles).and_then(|()| s.open_file(F0, "f", 5000))?;
                let calls = match verb {
                    "pwrite" => vec![s.pwrite(F0, edge - 50, 100), s.pwrite(F0, edge + 1000, 100)],
                    "truncate" => vec![
                        Call::Truncate { target: path("f"), size: edge.cast_signed() + 1 },
                        truncate(F0, edge - 1),
                    ],
                    "seek" => {
                        vec![seek(F0, edge + 1, SEEK_SET), s.write(F0, 1), seek(F0, 0, SEEK_END)]
                    }
                    "append" => vec![
                        truncate(F0, edge - 1),
                        open(F1, "f", O_WRONLY | O_APPEND),
                        s.write(F1, 10),
                    ],
                    "mmap" => vec![
                        truncate(F0, edge + 9000),
                        Call::Map { fd: F0, at: edge, len: 8192, shared: true, writable: true },
                        s.store(edge + 10, 100),
                        Call::Msync,
                        Call::Unmap,
                    ],
                    _ => vec![
                        s.pwrite(F0, edge, 3 * s.block()),
                        allocate(F0, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, edge, s.block()),
                    ],
                };
                s.tests(calls.into_iter().chain([Call::Evict(F0)]))
            });
        }
    }
    cases.rule =
        "a descriptor does only what it was opened for, and a size or an offset is never negative";
    for (mode, flags) in
        [("read-only", O_RDONLY), ("write-only", O_WRONLY), ("append-only", O_WRONLY | O_APPEND)]
    {
        for verb in ["read", "write", "ftruncate", "fallocate", "copy", "mmap"] {
            cases.add(format!("{verb}/on-{mode}-descriptor"), move |s| {
                s.open_file(F1, "f", 5000)
                    .and_then(|()| s.open_file(F2, "g", 100))
                    .and_then(|()| s.all([open(F0, "f", flags)]))?;
                let call = match verb {
                    "read" => Call::Read { fd: F0, at: None, len: 10, pieces: 1 },
                    "write" => s.write(F0, 10),
                    "ftruncate" => truncate(F0, 10),
                    "fallocate" => allocate(F0, 0, 0, 9000),
                    "copy" => Call::Copy { from: F2, from_at: 0, to: F0, to_at: 0, len: 10 },
                    _ => map(F0, 4096),
                };
                s.test(call)
            });
        }
    }
    let odd = [
        ("truncate/negative", Call::Truncate { target: path("f"), size: -1 }),
        ("ftruncate/negative", Call::Truncate { target: Target::Fd(F0), size: -999_999 }),
        ("lseek/before-the-start", Call::Seek { fd: F0, offset: -5001, whence: SEEK_END }),
        ("lseek/past-the-end", seek(F0, 70_000, SEEK_END)),
        (
            "write/nothing-past-the-end",
            Call::Write {
                fd: F0,
                at: Some(9000),
                data: crate::call::Data { start: 0, len: 0 },
                pieces: 1,
            },
        ),
        ("copy/overlapping", Call::Copy { from: F0, from_at: 0, to: F0, to_at: 100, len: 200 }),
        ("copy/within-a-file", Call::Copy { from: F0, from_at: 0, to: F0, to_at: 4900, len: 200 }),
        ("read/directory", Call::Read { fd: F1, at: None, len: 10, pieces: 1 }),
        ("fsync/directory", Call::Evict(F1)),
        ("fdatasync/file", Call::SyncData(F0)),
        ("fdatasync/directory", Call::SyncData(F1)),
    ];
    for (id, call) in odd {
        cases.add(id, move |s| {
            s.open_file(F0, "f", 5000)
                .and_then(|()| s.tests([open(F1, ".", O_RDONLY), call.clone()]))
        });
    }
    cases.rule = "a large transfer is whole";
    for len in [65_537, 131_073, 1_000_000] {
        cases.add(format!("write/{len}-bytes"), move |s| {
            s.begin();
            s.open_file(F0, "f", len).and_then(|()| s.test(Call::Evict(F0)))
        });
    }
}

fn appends(cases: &mut Catalogue) {
    cases.rule = "with O_APPEND each write goes to the end of the file as it is then: open(2)";
    for (id, second) in [("one-name", "f"), ("two-hard-links", "g"), ("a-symbolic-link", "h")] {
        for len in [1, 3000] {
            cases.add(format!("append/{len}-bytes-in-turn-through-{id}"), move |s| {
                s.file("f", 0)?;
                s.all(
                    [("g", link("f", "g")), ("h", symlink("f", "h"))]
                        .into_iter()
                        .filter(|(name, _)| *name == second)
                        .map(|(_, call)| call),
                )?;
                s.all([open(F0, "f", O_WRONLY | O_APPEND), open(F1, second, O_WRONLY | O_APPEND)])?;
                let calls = [F0, F1, F0, F1, F0, F1].map(|fd| s.write(fd, len));
                s.tests(calls)
            });
        }
    }
    for id in ["seek", "truncation", "growth"] {
        cases.add(format!("append/after-{id}"), move |s| {
            s.open_file(F1, "f", 100).and_then(|()| s.all([open(F0, "f", O_RDWR | O_APPEND)]))?;
            let between = match id {
                "seek" => seek(F0, 3, SEEK_SET),
                "truncation" => truncate(F1, 20),
                _ => s.pwrite(F1, 9000, 10),
            };
            let calls = [s.write(F0, 10), between, s.write(F0, 10), seek(F0, 0, SEEK_CUR)];
            s.tests(calls)
        });
    }
}
