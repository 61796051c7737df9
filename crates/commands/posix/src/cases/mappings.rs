//! Cases that combine memory mappings with reads, writes, truncation and writeback.

use super::data::{FILE_SIZE, RANGES};
use super::helpers::*;

/// How a case uses a range of its mapping.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scenario {
    Synced,
    Unmapped,
    Closed,
    Appending,
    InHole,
    Written,
    Private,
}

pub(super) fn add(cases: &mut CaseList) {
    let page = brownout_sys::page_bytes();
    cases.rule = "a shared mapping and its file see each other's changes, both before and after \
        writeback: mmap(2), msync(2)";
    for (id, at, len) in RANGES.into_iter().take(9) {
        for (variant, scenario) in [
            ("store-msync", Scenario::Synced),
            ("store-unmap", Scenario::Unmapped),
            ("store-after-close", Scenario::Closed),
            ("store-append-descriptor", Scenario::Appending),
            ("store-in-hole", Scenario::InHole),
            ("load-after-write", Scenario::Written),
            ("store-private", Scenario::Private),
        ] {
            cases.add(format!("mmap/{variant}-{id}"), move |s| {
                let [size, at, len] = [FILE_SIZE, at, len].map(|offset| offset.bytes(s.block()));
                s.open_file(F0, "f", if scenario == Scenario::InHole { 0 } else { size })?;
                let flags = O_RDWR | if scenario == Scenario::Appending { O_APPEND } else { 0 };
                let shared = scenario != Scenario::Private;
                let map = Mmap { fd: F1, at: 0, len: size, shared, writable: true };
                s.setup([truncate(F0, size), open(F1, "f", flags), map])?;
                let (store, load) = (s.store(at, len), Load { at: 0, len: size });
                let calls = match scenario {
                    Scenario::Unmapped => vec![store],
                    Scenario::Closed => vec![Close(F1), store, Msync],
                    Scenario::Written => vec![load.clone(), s.pwrite(F0, at, len), load],
                    _ => vec![store, Msync, load],
                };
                s.test_all(calls.into_iter().chain([Munmap, Evict(F0)]))
            });
        }
    }
    cases.rule = "past the end of its file a mapping reads as zeros to the end of the page, and \
        then raises SIGBUS: mmap(2)";
    for (id, size) in [("inside-a-page", page + 100), ("at-a-page", 2 * page), ("to-nothing", 0)] {
        for (verb, target) in [("ftruncate", Fd(F0)), ("truncate", path("f"))] {
            cases.add(format!("mmap/{verb}-{id}"), move |s| {
                s.open_file(F0, "f", 4 * page)?;
                s.setup([map(F0, 4 * page), s.store(0, 4 * page)])?;
                s.test_all([
                    Truncate { target: target.clone(), size: size.cast_signed() },
                    Load { at: 0, len: size.next_multiple_of(page) },
                    FsCall::ProbePage { at: 3 * page },
                    truncate(F0, 4 * page),
                    Load { at: 0, len: 4 * page },
                    Munmap,
                    Evict(F0),
                ])
            });
        }
    }
    cases.add("mmap/file-grows-into-it", move |s| {
        s.open_file(F0, "f", 100)?;
        s.setup([map(F0, 3 * page)])?;
        s.test_all([Load { at: 0, len: page }, s.pwrite(F0, 2 * page, 50)])?;
        s.test_all([Load { at: 0, len: 3 * page }, s.store(page, 50), Msync])
    });
    cases.rule = "a hole punched in a mapped file reads as zeros through the mapping: fallocate(2)";
    cases.add("mmap/hole-is-punched-under-it", |s| {
        let block = s.block();
        s.open_file(F0, "f", 4 * block)?;
        s.test_all([
            map(F0, 4 * block),
            s.store(block, 2 * block),
            allocate(F0, PUNCH, block + 9, 2 * block),
            Load { at: 0, len: 4 * block },
            Munmap,
            Evict(F0),
        ])
    });
    cases.rule = "a mapping stays usable after its file is unlinked: mmap(2)";
    cases.add("mmap/of-an-unlinked-file", move |s| {
        s.open_file(F0, "f", 2 * page)?;
        s.setup([Evict(F0), map(F0, 2 * page), Close(F0)])?;
        s.test_all([unlink("f"), s.store(10, 10), Msync, Load { at: 0, len: 2 * page }])
    });
}
