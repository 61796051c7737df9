//! Mappings against reads, writes, truncation and writeback.

use libc::{O_APPEND, O_RDWR};

use super::Catalogue;
use super::data::{RANGES, SIZE};
use super::kit::*;
use crate::call::Call;

pub(super) fn add(cases: &mut Catalogue) {
    let page = brownout_sys::page_bytes();
    cases.rule = "a shared mapping and the file are the same bytes, in both directions and once written back: mmap(2), msync(2)";
    for (id, at, len) in RANGES.into_iter().take(9) {
        for way in [
            "store-msync",
            "store-unmap",
            "store-after-close",
            "store-append-descriptor",
            "store-in-hole",
            "load-after-write",
            "store-private",
        ] {
            cases.add(format!("mmap/{way}-{id}"), move |s| {
                let (size, at, len) = (SIZE.of(s.block()), at.of(s.block()), len.of(s.block()));
                s.open_file(F0, "f", if way == "store-in-hole" { 0 } else { size })?;
                let flags =
                    if way == "store-append-descriptor" { O_RDWR | O_APPEND } else { O_RDWR };
                s.all([
                    truncate(F0, size),
                    open(F1, "f", flags),
                    Call::Map {
                        fd: F1,
                        at: 0,
                        len: size,
                        shared: way != "store-private",
                        writable: true,
                    },
                ])?;
                let (store, load) = (s.store(at, len), Call::Load { at: 0, len: size });
                let calls = match way {
                    "store-unmap" => vec![store],
                    "store-after-close" => vec![Call::Close(F1), store, Call::Msync],
                    "load-after-write" => vec![load.clone(), s.pwrite(F0, at, len), load],
                    _ => vec![store, Call::Msync, load],
                };
                s.tests(calls.into_iter().chain([Call::Unmap, Call::Evict(F0)]))
            });
        }
    }
    cases.rule = "past the end of its file a mapping reads as zeros to the end of the page, and then raises SIGBUS: mmap(2)";
    for (id, size) in [("inside-a-page", page + 100), ("at-a-page", 2 * page), ("to-nothing", 0)] {
        for (how, by_path) in [("ftruncate", false), ("truncate", true)] {
            cases.add(format!("mmap/{how}-{id}"), move |s| {
                s.open_file(F0, "f", 4 * page)?;
                let (dirty, whole) = (s.store(0, 4 * page), Call::Load { at: 0, len: 4 * page });
                s.all([map(F0, 4 * page), dirty])?;
                let cut = if by_path {
                    Call::Truncate { target: path("f"), size: size.cast_signed() }
                } else {
                    truncate(F0, size)
                };
                let tail = Call::Load { at: 0, len: size.next_multiple_of(page) };
                s.tests([
                    cut,
                    tail,
                    Call::Touch { at: 3 * page },
                    truncate(F0, 4 * page),
                    whole,
                    Call::Unmap,
                    Call::Evict(F0),
                ])
            });
        }
    }
    cases.add("mmap/file-grows-into-it", move |s| {
        s.open_file(F0, "f", 100).and_then(|()| s.all([map(F0, 3 * page)]))?;
        let calls = [
            Call::Load { at: 0, len: page },
            s.pwrite(F0, 2 * page, 50),
            Call::Load { at: 0, len: 3 * page },
            s.store(page, 50),
            Call::Msync,
        ];
        s.tests(calls)
    });
    cases.rule = "a hole that is punched under a mapping shows in it: fallocate(2)";
    cases.add("mmap/hole-is-punched-under-it", |s| {
        let block = s.block();
        s.open_file(F0, "f", 4 * block)?;
        let calls = [
            map(F0, 4 * block),
            s.store(block, 2 * block),
            allocate(F0, super::space::PUNCH, block + 9, 2 * block),
            Call::Load { at: 0, len: 4 * block },
            Call::Unmap,
            Call::Evict(F0),
        ];
        s.tests(calls)
    });
    cases.rule = "a mapping outlives its file's name: mmap(2)";
    cases.add("mmap/of-an-unlinked-file", move |s| {
        s.open_file(F0, "f", 2 * page)
            .and_then(|()| s.all([Call::Evict(F0), map(F0, 2 * page), Call::Close(F0)]))?;
        let calls = [
            Call::Unlink("f".to_owned()),
            s.store(10, 10),
            Call::Msync,
            Call::Load { at: 0, len: 2 * page },
        ];
        s.tests(calls)
    });
}
