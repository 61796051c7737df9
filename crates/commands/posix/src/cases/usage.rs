//! Cases for space accounting: the block counts that `stat` and `statfs` report.

use super::helpers::*;
use super::{CaseList, CasePhase};
use crate::call::{FdSlot, FileRef, FsCall};
use crate::call_result::{CallOutput, StatfsInfo};
use crate::feature::Feature;
use crate::session::{CaseResult, CaseSession, CaseStop};

const HOLE_BYTES: u64 = 16 << 20;

fn statfs(s: &mut CaseSession<'_>) -> CaseResult<StatfsInfo> {
    match s.call_ok(FsCall::Statfs)? {
        CallOutput::Statfs(space) => Ok(space),
        other => Err(CaseStop::Invalid(format!("statfs returned {other:?}"))),
    }
}

/// Writes a new file that always has the same 1 MiB of data, and returns the bytes that it consumed
/// according to `statfs`.
fn write_cost(s: &mut CaseSession<'_>, fd: FdSlot, name: &str) -> CaseResult<u64> {
    let before = statfs(s)?;
    let write = FsCall::Write {
        fd,
        at: Some(0),
        data: crate::call::TestData { start: 0, len: 1 << 20 },
        iovecs: 1,
    };
    s.open_file(fd, name, 0).and_then(|()| s.setup([write, FsCall::Evict(fd)]))?;
    Ok(before.blocks[1].saturating_sub(statfs(s)?.blocks[1]).saturating_mul(before.block_bytes))
}

pub(super) fn probe_dedup(s: &mut CaseSession<'_>) -> CaseResult {
    if !s.config.features.promised.contains(&Feature::Dedup) {
        return Err(CaseStop::Unsupported(
            Feature::Dedup,
            "it is tested only if --capabilities promises it".to_owned(),
        ));
    }
    s.end_setup();
    let first = write_cost(s, F2, "first")?;
    s.require(
        first >= 1 << 19,
        "space",
        "the first 1 MiB file to consume space",
        format_args!("{first} bytes"),
    )?;
    let second = write_cost(s, FdSlot(3), "second")?;
    s.require(
        second < first / 2,
        "space",
        format_args!("an identical file to consume less than half of {first} bytes"),
        second,
    )
}

/// Makes `call` on the new file `F1`, and returns the bytes that the file then uses according to
/// `stat` and to `statfs`.
fn bytes_used_after(s: &mut CaseSession<'_>, call: FsCall) -> CaseResult<[u64; 2]> {
    let before = statfs(s)?;
    s.test_all([call, FsCall::Evict(F1)])?;
    let used = before.blocks[1].saturating_sub(statfs(s)?.blocks[1]);
    Ok([s.stat(FileRef::Fd(F1))?.allocated_bytes, used.saturating_mul(before.block_bytes)])
}

pub(super) fn probe_sparse(s: &mut CaseSession<'_>) -> CaseResult {
    let [allocated, used] = bytes_used_after(s, truncate(F1, HOLE_BYTES))?;
    // Many filesystems derive `st_blocks` from the size. In that case trust `statfs`, provided that
    // it does count written data.
    let is_hole = allocated < HOLE_BYTES / 2
        || (used < HOLE_BYTES / 2 && write_cost(s, F2, "dense")? >= 1 << 19);
    s.precondition(
        is_hole,
        Feature::Sparse,
        "a hole of 16 MiB to use no space",
        format_args!("{allocated} bytes"),
    )
}

pub(super) fn add(cases: &mut CaseList) {
    cases.rule = "the counts that statfs(2) returns are consistent";
    cases.add("statfs/counts", |s| {
        s.end_setup();
        let StatfsInfo {
            block_bytes: unit_bytes,
            blocks: [all, free, available],
            inodes: [files, free_files],
            name_max,
        } = statfs(s)?;
        s.require(
            unit_bytes > 0 && available <= free && free <= all,
            "blocks",
            "available <= free <= all",
            format_args!("{available}, {free} and {all} of {unit_bytes} bytes"),
        )?;
        s.require(
            free > 0 || all == 0,
            "blocks",
            "some free blocks, because files can be written",
            "none",
        )?;
        s.require(
            free_files <= files || files == 0,
            "files",
            "free <= all",
            format_args!("{free_files} and {files}"),
        )?;
        s.require(name_max >= 14, "longest name", "at least 14", name_max)
    });

    cases.rule = "a file with data has a nonzero st_blocks, because archivers otherwise treat it \
        as a hole: inode(7)";
    cases.add("stat/blocks-of-a-written-file", |s| {
        let write = s.open_file(F1, "f", 0).map(|()| s.pwrite(F1, 0, 200_000))?;
        let [allocated, _] = bytes_used_after(s, write)?;
        s.require(allocated > 0, "blocks", "a nonzero st_blocks for 200,000 bytes", "none")
    });
    cases.phase = CasePhase::Exclusive;
    cases.rule =
        "fallocate(2) reserves space, so that a later write to the range cannot fail with ENOSPC";
    for (id, mode) in [("allocate", 0), ("keep-size", libc::FALLOC_FL_KEEP_SIZE)] {
        cases.add(format!("fallocate/{id}-takes-space"), move |s| {
            s.open_file(F1, "f", 0)?;
            let [allocated, used] = bytes_used_after(s, allocate(F1, mode, 0, 1 << 20))?;
            s.require(
                allocated.max(used) >= 1 << 19,
                "space",
                "1 MiB to be allocated",
                format_args!("{allocated} bytes"),
            )
        });
    }
}
