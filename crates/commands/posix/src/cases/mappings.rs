//! Cases that combine memory mappings with reads, writes, truncation and writeback.

use libc::{O_APPEND, O_RDWR};

use super::CaseList;
use super::data::{FILE_SIZE, RANGES};
use super::helpers::*;
use crate::call::FsCall;

pub(super) fn add(cases: &mut CaseList) {
    let page = brownout_sys::page_bytes();
    cases.rule = "a shared mapping and its file see each other's changes, both before and after \
        writeback: mmap(2), msync(2)";
    for (id, at, len) in RANGES.into_iter().take(9) {
        for variant in [
            "store-msync",
            "store-unmap",
            "store-after-close",
            "store-append-descriptor",
            "store-in-hole",
            "load-after-write",
            "store-private",
        ] {
            cases.add(format!("mmap/{variant}-{id}"), move |s| {
                let (size, at, len) =
                    (FILE_SIZE.bytes(s.block()), at.bytes(s.block()), len.bytes(s.block()));
                s.open_file(F0, "f", if variant == "store-in-hole" { 0 } else { size })?;
                let flags =
                    if variant == "store-append-descriptor" { O_RDWR | O_APPEND } else { O_RDWR };
                s.setup([
                    truncate(F0, size),
                    open(F1, "f", flags),
                    FsCall::Mmap {
                        fd: F1,
                        at: 0,
                        len: size,
                        shared: variant != "store-private",
                        writable: true,
                    },
                ])?;
                let (store, load) = (s.store(at, len), FsCall::Load { at: 0, len: size });
                let calls = match variant {
                    "store-unmap" => vec![store],
                    "store-after-close" => vec![FsCall::Close(F1), store, FsCall::Msync],
                    "load-after-write" => vec![load.clone(), s.pwrite(F0, at, len), load],
                    _ => vec![store, FsCall::Msync, load],
                };
                s.test_all(calls.into_iter().chain([FsCall::Munmap, FsCall::Evict(F0)]))
            });
        }
    }
    cases.rule = "past the end of its file a mapping reads as zeros to the end of the page, and \
        then raises SIGBUS: mmap(2)";
    for (id, size) in [("inside-a-page", page + 100), ("at-a-page", 2 * page), ("to-nothing", 0)] {
        for (how, by_path) in [("ftruncate", false), ("truncate", true)] {
            cases.add(format!("mmap/{how}-{id}"), move |s| {
                s.open_file(F0, "f", 4 * page)?;
                let (dirty, whole) = (s.store(0, 4 * page), FsCall::Load { at: 0, len: 4 * page });
                s.setup([map(F0, 4 * page), dirty])?;
                let cut = if by_path {
                    FsCall::Truncate { target: path("f"), size: size.cast_signed() }
                } else {
                    truncate(F0, size)
                };
                let tail = FsCall::Load { at: 0, len: size.next_multiple_of(page) };
                s.test_all([
                    cut,
                    tail,
                    FsCall::ProbePage { at: 3 * page },
                    truncate(F0, 4 * page),
                    whole,
                    FsCall::Munmap,
                    FsCall::Evict(F0),
                ])
            });
        }
    }
    cases.add("mmap/file-grows-into-it", move |s| {
        s.open_file(F0, "f", 100).and_then(|()| s.setup([map(F0, 3 * page)]))?;
        let calls = [
            FsCall::Load { at: 0, len: page },
            s.pwrite(F0, 2 * page, 50),
            FsCall::Load { at: 0, len: 3 * page },
            s.store(page, 50),
            FsCall::Msync,
        ];
        s.test_all(calls)
    });
    cases.rule = "a hole punched in a mapped file reads as zeros through the mapping: fallocate(2)";
    cases.add("mmap/hole-is-punched-under-it", |s| {
        let block = s.block();
        s.open_file(F0, "f", 4 * block)?;
        let calls = [
            map(F0, 4 * block),
            s.store(block, 2 * block),
            allocate(F0, super::fallocate::PUNCH, block + 9, 2 * block),
            FsCall::Load { at: 0, len: 4 * block },
            FsCall::Munmap,
            FsCall::Evict(F0),
        ];
        s.test_all(calls)
    });
    cases.rule = "a mapping stays usable after its file is unlinked: mmap(2)";
    cases.add("mmap/of-an-unlinked-file", move |s| {
        s.open_file(F0, "f", 2 * page)
            .and_then(|()| s.setup([FsCall::Evict(F0), map(F0, 2 * page), FsCall::Close(F0)]))?;
        let calls = [
            FsCall::Unlink("f".to_owned()),
            s.store(10, 10),
            FsCall::Msync,
            FsCall::Load { at: 0, len: 2 * page },
        ];
        s.test_all(calls)
    });
}
