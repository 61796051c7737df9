//! Cases for every mode of `fallocate`, and for `SEEK_DATA` and `SEEK_HOLE`.

use super::data::{RANGES, open_for_range};
use super::helpers::*;

pub(super) fn add(cases: &mut CaseList) {
    cases.rule = "each mode of fallocate(2) changes the contents and size exactly as documented";
    let modes = [
        ("allocate", 0),
        ("keep-size", FALLOC_FL_KEEP_SIZE),
        ("punch", PUNCH),
        ("zero", FALLOC_FL_ZERO_RANGE),
        ("zero-keep-size", FALLOC_FL_ZERO_RANGE | FALLOC_FL_KEEP_SIZE),
        ("collapse", FALLOC_FL_COLLAPSE_RANGE),
        ("insert", FALLOC_FL_INSERT_RANGE),
        ("unshare", FALLOC_FL_UNSHARE_RANGE),
    ];
    for (name, mode) in modes {
        for (id, at, len) in RANGES {
            for (cache, is_synced) in [("dirty", false), ("synced", true)] {
                cases.add(format!("fallocate/{name}-{id}-{cache}"), move |s| {
                    let [at, len] = open_for_range(s, [at, len])?;
                    s.setup(is_synced.then_some(Evict(F0)))?;
                    // Growing the file exposes any stale data beyond its old end.
                    s.test_all([
                        allocate(F0, mode, at, len),
                        Evict(F0),
                        truncate(F0, 10 * s.block()),
                    ])
                });
            }
        }
        let invalid = [("no-bytes", 0, 0), ("negative-offset", -1, 1), ("negative-length", 0, -1)];
        for (id, at, len) in invalid {
            cases.add(format!("fallocate/{name}-{id}"), move |s| {
                s.open_file(F0, "f", 100)?;
                s.test(FsCall::Fallocate { fd: F0, mode, at, len })
            });
        }
    }
    cases.add("fallocate/punch-without-keep-size", |s| {
        s.open_file(F0, "f", 100)?;
        s.test(allocate(F0, FALLOC_FL_PUNCH_HOLE, 0, 10))
    });
    cases.add("fallocate/on-fifo", |s| {
        s.create("x", Fifo)?;
        s.test_all([open(F0, "x", O_RDWR | O_NONBLOCK), allocate(F0, 0, 0, 10)])
    });
    cases.rule =
        "newly allocated space reads as zeros, even if it held a deleted file's data: fallocate(2)";
    cases.add("fallocate/over-a-removed-file", |s| {
        let len = 8 * s.block().min(1 << 16);
        s.open_file(F1, "old", len)?;
        s.setup([Evict(F1), Close(F1), unlink("old")])?;
        s.open_file(F0, "f", 0)?;
        s.test_all([allocate(F0, 0, 0, len), s.pwrite(F0, len / 2 + 9, 10), Evict(F0)])
    });
    cases.rule = "SEEK_DATA skips only zeros, SEEK_HOLE stops only at zeros or the end of the \
        file, and both reject an offset past the end: lseek(2)";
    let layouts: [(&str, CallsWith<u64>); 9] = [
        ("empty", |_, _| vec![]),
        ("dense", |s, block| vec![s.pwrite(F0, 0, 3 * block)]),
        ("all-hole", |_, block| vec![truncate(F0, 4 * block)]),
        ("hole-between", |s, block| {
            vec![s.pwrite(F0, 0, block), s.pwrite(F0, 3 * block, block + 9)]
        }),
        ("hole-first", |s, block| vec![s.pwrite(F0, 3 * block + 9, 9)]),
        ("hole-last", |s, block| vec![s.pwrite(F0, 0, 9), truncate(F0, 4 * block + 9)]),
        ("punched", |s, block| {
            vec![s.pwrite(F0, 0, 4 * block), allocate(F0, PUNCH, block, 2 * block)]
        }),
        ("preallocated", |s, block| {
            vec![allocate(F0, 0, 0, 4 * block), s.pwrite(F0, 2 * block, 9)]
        }),
        ("mapped", |s, block| {
            vec![truncate(F0, 4 * block), map(F0, 4 * block), s.store(2 * block, 9), Munmap]
        }),
    ];
    for (layout, calls) in layouts {
        for (cache, is_synced) in [("dirty", false), ("synced", true)] {
            cases.add(format!("lseek/{layout}-{cache}"), move |s| {
                let block = s.block();
                s.need(Feature::Sparse)?;
                s.open_file(F0, "f", 0)?;
                s.setup(calls(s, block))?;
                s.setup(is_synced.then_some(Evict(F0)))?;
                let offsets = (0..=5).flat_map(|blocks| [blocks * block, blocks * block + 9]);
                s.test_all(offsets.flat_map(|at| [SEEK_DATA, SEEK_HOLE].map(|to| seek(F0, at, to))))
            });
        }
    }
}
