//! Cases for space accounting: the block counts that `stat` and `statfs` report.

use super::helpers::*;
use crate::call_result::StatfsInfo;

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
    let data = TestData { start: 0, len: 1 << 20 };
    let write = Write { fd, at: Some(0), data, iovecs: 1 };
    s.open_file(fd, name, 0)?;
    s.setup([write, Evict(fd)])?;
    Ok(before.blocks[1].saturating_sub(statfs(s)?.blocks[1]).saturating_mul(before.block_bytes))
}

pub(super) fn probe_dedup(s: &mut CaseSession<'_>) -> CaseResult {
    if !s.env.features.promised.contains(&Feature::Dedup) {
        let reason = "it is tested only if --capabilities promises it";
        return Err(CaseStop::Unsupported(Feature::Dedup, reason.to_owned()));
    }
    s.end_setup();
    let first = write_cost(s, F2, "first")?;
    let expected = "the first 1 MiB file to consume space";
    s.require(first >= 1 << 19, "space", expected, format!("{first} bytes"))?;
    let second = write_cost(s, FdSlot(3), "second")?;
    let expected = format!("an identical file to consume less than half of {first} bytes");
    s.require(second < first / 2, "space", expected, second)
}

/// Makes `call` on the new file `F1`, and returns the bytes that the file then uses according to
/// `stat` and to `statfs`.
fn bytes_used_after(s: &mut CaseSession<'_>, call: FsCall) -> CaseResult<[u64; 2]> {
    let before = statfs(s)?;
    s.test_all([call, Evict(F1)])?;
    let used = before.blocks[1].saturating_sub(statfs(s)?.blocks[1]);
    Ok([s.stat(Fd(F1))?.allocated_bytes, used.saturating_mul(before.block_bytes)])
}

pub(super) fn probe_sparse(s: &mut CaseSession<'_>) -> CaseResult {
    let [allocated, used] = bytes_used_after(s, truncate(F1, HOLE_BYTES))?;
    // Many filesystems derive `st_blocks` from the size. In that case trust `statfs`, provided that
    // it does count written data.
    let is_hole = allocated < HOLE_BYTES / 2
        || (used < HOLE_BYTES / 2 && write_cost(s, F2, "dense")? >= 1 << 19);
    let expected = "a hole of 16 MiB to use no space";
    s.precondition(is_hole, Feature::Sparse, expected, format!("{allocated} bytes"))
}

pub(super) fn add(cases: &mut CaseList) {
    cases.rule = "the counts that statfs(2) returns are consistent";
    cases.add("statfs/counts", |s| {
        s.end_setup();
        let StatfsInfo { block_bytes, blocks, inodes, name_max } = statfs(s)?;
        let ([all, free, available], [files, free_files]) = (blocks, inodes);
        let is_ordered = block_bytes > 0 && available <= free && free <= all;
        let got = format!("{available}, {free} and {all} of {block_bytes} bytes");
        s.require(is_ordered, "blocks", "available <= free <= all", got)?;
        let expected = "some free blocks, because files can be written";
        s.require(free > 0 || all == 0, "blocks", expected, "none")?;
        let got = format!("{free_files} and {files}");
        s.require(free_files <= files || files == 0, "files", "free <= all", got)?;
        s.require(name_max >= 14, "longest name", "at least 14", name_max)
    });

    cases.rule = "a file with data has a nonzero st_blocks, because archivers otherwise treat it \
        as a hole: inode(7)";
    cases.add("stat/blocks-of-a-written-file", |s| {
        s.open_file(F1, "f", 0)?;
        let write = s.pwrite(F1, 0, 200_000);
        let [allocated, _] = bytes_used_after(s, write)?;
        s.require(allocated > 0, "blocks", "a nonzero st_blocks for 200,000 bytes", "none")
    });
    cases.phase = SuitePhase::Exclusive;
    cases.rule =
        "fallocate(2) reserves space, so that a later write to the range cannot fail with ENOSPC";
    for (id, mode) in [("allocate", 0), ("keep-size", FALLOC_FL_KEEP_SIZE)] {
        cases.add(format!("fallocate/{id}-takes-space"), move |s| {
            s.open_file(F1, "f", 0)?;
            let [allocated, used] = bytes_used_after(s, allocate(F1, mode, 0, 1 << 20))?;
            let got = format!("{allocated} bytes");
            s.require(allocated.max(used) >= 1 << 19, "space", "1 MiB to be allocated", got)
        });
    }
}
