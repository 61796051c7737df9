//! Cases that read, write, truncate and seek.

use super::helpers::*;

/// An offset or length, as a number of filesystem blocks plus a number of bytes.
#[derive(Clone, Copy)]
pub(super) struct BlockOffset(pub(super) u64, pub(super) i64);

impl BlockOffset {
    pub(super) fn bytes(self, block: u64) -> u64 {
        (self.0 * block).saturating_add_signed(self.1)
    }
}

/// The size of the file that the [`RANGES`] refer to.
pub(super) const FILE_SIZE: BlockOffset = BlockOffset(6, 100);
/// The byte ranges that cases operate on: the name used in case ids, the offset and the length.
pub(super) const RANGES: [(&str, BlockOffset, BlockOffset); 12] = [
    ("first-byte", BlockOffset(0, 0), BlockOffset(0, 1)),
    ("start-of-a-block", BlockOffset(1, 0), BlockOffset(0, 100)),
    ("inside-a-block", BlockOffset(1, 700), BlockOffset(0, 100)),
    ("end-of-a-block", BlockOffset(2, -100), BlockOffset(0, 100)),
    ("across-blocks", BlockOffset(2, -50), BlockOffset(0, 100)),
    ("one-block", BlockOffset(1, 0), BlockOffset(1, 0)),
    ("several-blocks", BlockOffset(1, 0), BlockOffset(3, 0)),
    ("ragged-blocks", BlockOffset(1, -7), BlockOffset(3, 20)),
    ("whole-file", BlockOffset(0, 0), FILE_SIZE),
    ("across-the-end", BlockOffset(6, 0), BlockOffset(2, 0)),
    ("at-the-end", FILE_SIZE, BlockOffset(0, 300)),
    ("past-the-end", BlockOffset(8, 0), BlockOffset(1, 0)),
];

/// Opens a new file of [`FILE_SIZE`] as `F0`, and returns the offset and length of `range` in
/// bytes.
pub(super) fn open_for_range(
    s: &mut CaseSession<'_>,
    range: [BlockOffset; 2],
) -> CaseResult<[u64; 2]> {
    s.open_file(F0, "f", FILE_SIZE.bytes(s.block()))?;
    Ok(range.map(|offset| offset.bytes(s.block())))
}

pub(super) fn add(cases: &mut CaseList) {
    for (id, at, len) in RANGES {
        cases.rule = "a read returns the bytes last written, returns zeros for a hole, and stops \
            at the end of the file: read(2), write(2)";
        for (verb, is_positioned, iovecs) in
            [("write", false, 1), ("pwrite", true, 1), ("writev", false, 3), ("pwritev", true, 7)]
        {
            cases.add(format!("{verb}/{id}"), move |s| {
                let [at, len] = open_for_range(s, [at, len])?;
                let given = is_positioned.then_some(at);
                let start = if is_positioned { 5 } else { at };
                s.test_all([
                    seek(F0, start, SEEK_SET),
                    Write { fd: F0, at: given, data: s.data(len), iovecs },
                    seek(F0, 0, SEEK_CUR),
                    Evict(F0),
                    seek(F0, start, SEEK_SET),
                    Read { fd: F0, at: given, len: len + 9, iovecs },
                    seek(F0, 0, SEEK_CUR),
                ])
            });
        }
        cases.rule = "truncated bytes are discarded, and read as zeros if the file grows again: \
            truncate(2)";
        for (verb, target) in [("truncate", path("f")), ("ftruncate", Fd(F0))] {
            cases.add(format!("{verb}/then-grow-over-{id}"), move |s| {
                let [at, len] = open_for_range(s, [at, len])?;
                let resize = |size: u64| Truncate { target: target.clone(), size: size as i64 };
                s.test_all([resize(at), resize(at + len), Evict(F0)])
            });
        }
        cases.add(format!("write/past-a-cut-at-{id}"), move |s| {
            let [at, len] = open_for_range(s, [at, len])?;
            s.test_all([truncate(F0, at), s.pwrite(F0, at + len, 1), Evict(F0)])
        });
        cases.rule = "copy_file_range(2) copies the requested bytes and no others";
        for (target, size) in [("empty", BlockOffset(0, 0)), ("longer", BlockOffset(7, 0))] {
            cases.add(format!("copy/{id}-into-{target}-file"), move |s| {
                let [at, len] = open_for_range(s, [at, len])?;
                s.open_file(F1, "g", size.bytes(s.block()))?;
                s.test_all([copy(F0, at, F1, at / 2, len), s.pwrite(F0, at, 10), Evict(F1)])
            });
        }
        cases.rule = "a reflinked file is a copy, and a write to either does not show in the \
            other: ioctl_ficlone(2)";
        cases.add(format!("reflink/then-write-{id}"), move |s| {
            let [at, len] = open_for_range(s, [at, len])?;
            s.open_file(F1, "g", 0)?;
            s.test(Reflink { from: F0, to: F1 })?;
            s.test_all([s.pwrite(F1, at, len), s.pwrite(F0, at / 2, len), Evict(F0), Evict(F1)])
        });
    }
    cases.rule = "O_DIRECT and buffered descriptors see each other's writes: open(2)";
    for (id, at, blocks) in
        [("overwrite", 1, 2), ("append", 4, 1), ("past-the-end", 6, 1), ("across-the-end", 3, 2)]
    {
        cases.add(format!("direct/{id}"), move |s| {
            let block = s.block();
            s.open_file(F0, "f", 4 * block)?;
            let read = Read { fd: F1, at: Some(0), len: 8 * block, iovecs: 1 };
            s.test_all([
                open(F1, "f", O_RDWR | O_DIRECT),
                read.clone(),
                s.pwrite(F1, at * block, blocks * block),
                s.pwrite(F0, at * block + 9, 30),
                read,
            ])
        });
    }
    add_appends(cases);
    cases.rule = "offsets and sizes beyond 2, 4 and 8 GiB do not overflow";
    let crossings: [(&str, CallsWith<u64>); 6] = [
        ("pwrite", |s, edge| vec![s.pwrite(F0, edge - 50, 100), s.pwrite(F0, edge + 1000, 100)]),
        ("truncate", |_, edge| {
            vec![
                Truncate { target: path("f"), size: edge.cast_signed() + 1 },
                truncate(F0, edge - 1),
            ]
        }),
        ("seek", |s, edge| {
            vec![seek(F0, edge + 1, SEEK_SET), s.write(F0, 1), seek(F0, 0, SEEK_END)]
        }),
        ("append", |s, edge| {
            vec![truncate(F0, edge - 1), open(F1, "f", O_WRONLY | O_APPEND), s.write(F1, 10)]
        }),
        ("mmap", |s, edge| {
            let map = Mmap { fd: F0, at: edge, len: 8192, shared: true, writable: true };
            vec![truncate(F0, edge + 9000), map, s.store(edge + 10, 100), Msync, Munmap]
        }),
        ("punch", |s, edge| {
            vec![s.pwrite(F0, edge, 3 * s.block()), allocate(F0, PUNCH, edge, s.block())]
        }),
    ];
    for (id, edge) in [("2-gib", 1_u64 << 31), ("4-gib", 1 << 32), ("8-gib", 1 << 33)] {
        for (verb, calls) in crossings {
            cases.add(format!("large/{verb}-at-{id}"), move |s| {
                s.need(Feature::LargeFiles)?;
                s.open_file(F0, "f", 5000)?;
                s.test_all(calls(s, edge).into_iter().chain([Evict(F0)]))
            });
        }
    }
    cases.rule = "a descriptor allows only the access that it was opened for, and negative sizes and \
         offsets are rejected";
    let uses: [(&str, CallBuilder<FsCall>); 6] = [
        ("read", |_| Read { fd: F0, at: None, len: 10, iovecs: 1 }),
        ("write", |s| s.write(F0, 10)),
        ("ftruncate", |_| truncate(F0, 10)),
        ("fallocate", |_| allocate(F0, 0, 0, 9000)),
        ("copy", |_| copy(F2, 0, F0, 0, 10)),
        ("mmap", |_| map(F0, 4096)),
    ];
    for (mode, flags) in
        [("read-only", O_RDONLY), ("write-only", O_WRONLY), ("append-only", O_WRONLY | O_APPEND)]
    {
        for (verb, call) in uses {
            cases.add(format!("{verb}/on-{mode}-descriptor"), move |s| {
                s.open_file(F1, "f", 5000)?;
                s.open_file(F2, "g", 100)?;
                s.setup([open(F0, "f", flags)])?;
                s.test(call(s))
            });
        }
    }
    let nothing = TestData { start: 0, len: 0 };
    let edge_cases = [
        ("truncate/negative", Truncate { target: path("f"), size: -1 }),
        ("ftruncate/negative", Truncate { target: Fd(F0), size: -999_999 }),
        ("lseek/before-the-start", FsCall::Seek { fd: F0, offset: -5001, whence: SEEK_END }),
        ("lseek/past-the-end", seek(F0, 70_000, SEEK_END)),
        ("write/nothing-past-the-end", Write { fd: F0, at: Some(9000), data: nothing, iovecs: 1 }),
        ("copy/overlapping", copy(F0, 0, F0, 100, 200)),
        ("copy/within-a-file", copy(F0, 0, F0, 4900, 200)),
        ("read/directory", Read { fd: F1, at: None, len: 10, iovecs: 1 }),
        ("fsync/directory", Evict(F1)),
        ("fdatasync/file", FsCall::Fdatasync(F0)),
        ("fdatasync/directory", FsCall::Fdatasync(F1)),
    ];
    for (id, call) in edge_cases {
        cases.add(id, move |s| {
            s.open_file(F0, "f", 5000)?;
            s.test_all([open(F1, ".", O_RDONLY), call.clone()])
        });
    }
    cases.rule = "a large write stores all of its bytes";
    for len in [65_537, 131_073, 1_000_000] {
        cases.add(format!("write/{len}-bytes"), move |s| {
            s.end_setup();
            s.open_file(F0, "f", len)?;
            s.test(Evict(F0))
        });
    }
}

fn add_appends(cases: &mut CaseList) {
    cases.rule = "with O_APPEND each write goes to the current end of the file: open(2)";
    let names = [
        ("one-name", "f", None),
        ("two-hard-links", "g", Some(link("f", "g"))),
        ("a-symbolic-link", "h", Some(symlink("f", "h"))),
    ];
    for (id, second, add_name) in names {
        for len in [1, 3000] {
            let add_name = add_name.clone();
            cases.add(format!("append/{len}-bytes-in-turn-through-{id}"), move |s| {
                s.create_file("f", 0)?;
                s.setup(add_name.clone())?;
                let flags = O_WRONLY | O_APPEND;
                s.setup([open(F0, "f", flags), open(F1, second, flags)])?;
                s.test_all([F0, F1, F0, F1, F0, F1].map(|fd| s.write(fd, len)))
            });
        }
    }
    let changes: [(&str, CallBuilder<FsCall>); 3] = [
        ("seek", |_| seek(F0, 3, SEEK_SET)),
        ("truncation", |_| truncate(F1, 20)),
        ("growth", |s| s.pwrite(F1, 9000, 10)),
    ];
    for (id, change) in changes {
        cases.add(format!("append/after-{id}"), move |s| {
            s.open_file(F1, "f", 100)?;
            s.setup([open(F0, "f", O_RDWR | O_APPEND)])?;
            let between = change(s);
            s.test_all([s.write(F0, 10), between, s.write(F0, 10), seek(F0, 0, SEEK_CUR)])
        });
    }
}
