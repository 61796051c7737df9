//! How much space files take, by `stat` and by `statfs`.

use super::kit::*;
use super::{Catalogue, Phase};
use crate::answer::{Reply, Space};
use crate::call::{Call, Fd, Target};
use crate::feature::Feature;
use crate::session::{Flow, Session, Stop};

const HOLE_BYTES: u64 = 16 << 20;

fn space(s: &mut Session<'_>) -> Flow<Space> {
    match s.ok(Call::Statfs)? {
        Reply::Space(space) => Ok(space),
        other => Err(Stop::Invalid(format!("statfs gave {other:?}"))),
    }
}

/// How much space a new file with the same megabyte as ever takes, by `statfs`.
fn cost(s: &mut Session<'_>, fd: Fd, name: &str) -> Flow<u64> {
    let before = space(s)?;
    let write = Call::Write {
        fd,
        at: Some(0),
        data: crate::call::Data { start: 0, len: 1 << 20 },
        pieces: 1,
    };
    s.open_file(fd, name, 0).and_then(|()| s.all([write, Call::Evict(fd)]))?;
    Ok(before.blocks[1].saturating_sub(space(s)?.blocks[1]).saturating_mul(before.unit_bytes))
}

pub(super) fn dedup(s: &mut Session<'_>) -> Flow {
    if !s.terms.features.promised.contains(&Feature::Dedup) {
        return Err(Stop::Unsupported(
            Feature::Dedup,
            "it is tested only where it is promised".to_owned(),
        ));
    }
    s.begin();
    let first = cost(s, F2, "first")?;
    s.require(
        first >= 1 << 19,
        "space",
        "the first megabyte to take space",
        format_args!("{first} bytes"),
    )?;
    let second = cost(s, Fd(3), "second")?;
    s.require(
        second < first / 2,
        "space",
        format_args!("its copy to take far less than {first} bytes"),
        second,
    )
}

/// How much space the new file `F1` takes after `call`, by its own count and by that of `statfs`.
fn taken(s: &mut Session<'_>, call: Call) -> Flow<[u64; 2]> {
    let before = space(s)?;
    s.tests([call, Call::Evict(F1)])?;
    let used = before.blocks[1].saturating_sub(space(s)?.blocks[1]);
    Ok([s.stat(Target::Fd(F1))?.stored_bytes, used.saturating_mul(before.unit_bytes)])
}

pub(super) fn sparse(s: &mut Session<'_>) -> Flow {
    let [stored, used] = taken(s, truncate(F1, HOLE_BYTES))?;
    // Many reckon a file's blocks from its size. Then `statfs` is believed, if it is seen to count.
    let is_hole =
        stored < HOLE_BYTES / 2 || (used < HOLE_BYTES / 2 && cost(s, F2, "dense")? >= 1 << 19);
    s.premise(
        is_hole,
        Feature::Sparse,
        "a hole of 16 MiB to take no space",
        format_args!("{stored} bytes"),
    )
}

pub(super) fn add(cases: &mut Catalogue) {
    cases.rule = "the counts of statfs(2) are consistent";
    cases.add("statfs/counts", |s| {
        s.begin();
        let Space {
            unit_bytes,
            blocks: [all, free, available],
            files: [files, free_files],
            name_max,
        } = space(s)?;
        s.require(
            unit_bytes > 0 && available <= free && free <= all,
            "blocks",
            "available <= free <= all",
            format_args!("{available}, {free} and {all} of {unit_bytes} bytes"),
        )?;
        s.require(
            free > 0 || all == 0,
            "blocks",
            "some to be free, since files can be written",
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

    cases.rule = "a file with data has blocks, or archivers take it for a hole: inode(7)";
    cases.add("stat/blocks-of-a-written-file", |s| {
        let write = s.open_file(F1, "f", 0).map(|()| s.pwrite(F1, 0, 200_000))?;
        let [stored, _] = taken(s, write)?;
        s.require(stored > 0, "blocks", "some for 200,000 bytes", "none")
    });
    cases.phase = Phase::Alone;
    cases.rule = "fallocate(2) reserves the space, so that writing there cannot run out of it";
    for (id, mode) in [("allocate", 0), ("keep-size", libc::FALLOC_FL_KEEP_SIZE)] {
        cases.add(format!("fallocate/{id}-takes-space"), move |s| {
            s.open_file(F1, "f", 0)?;
            let [stored, used] = taken(s, allocate(F1, mode, 0, 1 << 20))?;
            s.require(
                stored.max(used) >= 1 << 19,
                "space",
                "a megabyte to be taken",
                format_args!("{stored} bytes"),
            )
        });
    }
}
