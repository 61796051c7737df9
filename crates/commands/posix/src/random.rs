//! Generates seeded sequences of random operations, which the model verifies like any case.

use brownout_base::{Rng, Seed};
use libc::*;
use serde::{Deserialize, Serialize};

use crate::call::{FdSlot, FileKind, FileRef, FsCall, ListMode, XattrValue};
use crate::cases::helpers::{allocate, copy, open, seek, truncate};
use crate::session::{CaseResult, CaseSession, CaseStop, FileInspectionSchedule};

/// The maximum file size and transfer size in a `data` or `fsx` sequence.
const DATA_LIMITS: [u64; 2] = [256 << 10, 64 << 10];
/// The same limits in a `names` sequence. They are lower because every step reads every file.
const NAMES_LIMITS: [u64; 2] = [9000, 3000];
/// The number of operations between full observations in a `data` or `fsx` sequence. In between,
/// only `fstat` is verified.
const OBSERVE_INTERVAL: u64 = 500;
const OPEN_FILES: u64 = 3;

/// The kinds of operation in a random sequence, as `--mix` selects them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RandomMix {
    /// Alternates between `Names` and `Data` sequences.
    All,
    /// Creates, renames, links and removes files, while holding some open.
    Names,
    /// Reads, writes, mappings, truncation, every mode of `fallocate`, copies and seeks.
    Data,
    /// Reads, writes, mapped reads, mapped writes and truncations in equal parts, which is the
    /// default mix of fsx.
    Fsx,
}

impl RandomMix {
    /// Every value of `--mix`.
    pub const ALL: [Self; 4] = [Self::All, Self::Names, Self::Data, Self::Fsx];

    /// The value of `--mix` that selects this mix.
    pub fn name(self) -> &'static str {
        ["all", "names", "data", "fsx"][self as usize]
    }
}

/// The parameters that determine one sequence of random operations.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct RandomSequenceParams {
    pub(crate) seed: u64,
    pub(crate) number: u64,
    pub(crate) mix: RandomMix,
    pub(crate) operations: u64,
}

/// Divides a total of `operations` into sequences.
pub(crate) fn sequences(
    seed: Seed,
    mix: RandomMix,
    operations: u64,
) -> impl Iterator<Item = RandomSequenceParams> {
    (1..).scan(operations, move |left, number| {
        let mix = match mix {
            RandomMix::All if number % 2 == 0 => RandomMix::Data,
            RandomMix::All => RandomMix::Names,
            mix => mix,
        };
        let operations = (*left).min(if mix == RandomMix::Names { 200 } else { 2000 });
        *left -= operations;
        (operations > 0).then_some(RandomSequenceParams { seed: seed.0, number, mix, operations })
    })
}

impl RandomSequenceParams {
    pub(crate) fn id(self) -> String {
        format!("random/{}-{}", self.mix.name(), self.number)
    }

    pub(crate) fn run(self, session: &mut CaseSession<'_>) -> CaseResult {
        let mut runner = SequenceRunner { random: Rng::new(Seed(self.seed), &self.id()), session };
        runner.session.end_setup();
        let files =
            if self.mix == RandomMix::Data { 2 } else { u64::from(self.mix == RandomMix::Fsx) };
        if files > 0 {
            runner.session.observe_mode = FileInspectionSchedule::Never;
        }
        for slot in 0..files as usize {
            runner.session.call_ok(open(FdSlot(slot), &format!("f{slot}"), O_RDWR | O_CREAT))?;
        }
        let mut done = 0;
        while done < self.operations {
            let fd =
                FdSlot(runner.random.below(if files == 0 { OPEN_FILES } else { files }) as usize);
            let calls = match self.mix {
                RandomMix::Fsx => runner.data_operation(fd, 5, DATA_LIMITS),
                RandomMix::Data => runner.data_operation(fd, 16, DATA_LIMITS),
                _ => runner.name_operation(fd),
            };
            done += u64::from(runner.run_operation(calls, (files > 0).then_some(fd))?);
            if files > 0
                && (done % OBSERVE_INTERVAL == OBSERVE_INTERVAL - 1 || done == self.operations)
            {
                runner.session.observe()?;
            }
        }
        Ok(())
    }
}

/// Chooses random operations and runs them in a session.
struct SequenceRunner<'a, 'b> {
    session: &'a mut CaseSession<'b>,
    random: Rng,
}

impl SequenceRunner<'_, '_> {
    /// Makes the `calls` of one operation, and then verifies `fstat` of `changed`. Returns whether
    /// any of the calls could be made in the current state.
    fn run_operation(&mut self, calls: Vec<FsCall>, changed: Option<FdSlot>) -> CaseResult<bool> {
        let changes = calls.iter().any(|call| {
            !call.is_read_only() && !matches!(call, FsCall::Mmap { .. } | FsCall::Munmap)
        });
        let mut is_made = false;
        for call in calls {
            match self.session.call(call) {
                Err(CaseStop::FatalMismatch) => return Err(CaseStop::FatalMismatch),
                made => is_made |= made.is_ok(),
            }
        }
        if let Some(fd) = changed.filter(|_| changes) {
            self.session.observe_with(vec![FsCall::Stat(FileRef::Fd(fd))])?;
        }
        Ok(is_made)
    }

    /// Chooses an operation on `fd` from the first `kinds` kinds of data operation.
    fn data_operation(
        &mut self,
        fd: FdSlot,
        kinds: u64,
        [max_size, max_len]: [u64; 2],
    ) -> Vec<FsCall> {
        let size = self.session.model.size_of(fd);
        let block = self.session.env.params.block_bytes;
        let at = self.random.below(max_size);
        let inside = self.random.below(size);
        let kind = self.random.below(kinds);
        let len = (1 + self.random.below(max_len)).min(max_size - at);
        let within = len.min(size - inside);
        let data = self.session.data(len);
        let page = brownout_sys::page_bytes();
        let map = |at: u64, len: u64, writable: bool| {
            let (at, len) = (at - at % page, at % page + len);
            FsCall::Mmap { fd, at, len, shared: true, writable }
        };
        let other = FdSlot(usize::from(fd == FdSlot(0)));
        let (block_at, block_len) = (inside - inside % block, len.next_multiple_of(block));
        match kind {
            0 => vec![FsCall::Read { fd, at: Some(inside), len, iovecs: 1 }],
            1 => vec![FsCall::Write { fd, at: Some(at), data, iovecs: 1 }],
            2 => vec![truncate(fd, at)],
            3 if within > 0 => {
                let load = FsCall::Load { at: inside, len: within };
                vec![map(inside, within, false), load, FsCall::Munmap]
            }
            4 => {
                let store = FsCall::Store { at, data };
                let mut calls = vec![map(at, len, true), store, FsCall::Msync, FsCall::Munmap];
                if at + len > size {
                    calls.insert(0, truncate(fd, at + len));
                }
                calls
            }
            5 => vec![allocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, inside, len)],
            6 => vec![allocate(fd, FALLOC_FL_ZERO_RANGE | (self.random.below(2) as i32), at, len)],
            7 => vec![allocate(fd, self.random.below(2) as i32, at, len)],
            8 => vec![allocate(fd, FALLOC_FL_COLLAPSE_RANGE, block_at, block_len)],
            9 if size + block_len <= max_size => {
                vec![allocate(fd, FALLOC_FL_INSERT_RANGE, block_at, block_len)]
            }
            10 => vec![copy(other, self.random.below(max_size / 2), fd, at, len)],
            11 if self.random.chance(20) => {
                vec![truncate(fd, 0), FsCall::Reflink { from: other, to: fd }]
            }
            12 => vec![seek(fd, inside, SEEK_DATA), seek(fd, inside, SEEK_HOLE)],
            13 => vec![seek(fd, at, SEEK_SET), FsCall::Write { fd, at: None, data, iovecs: 3 }],
            14 => vec![FsCall::Read { fd, at: None, len, iovecs: 2 }],
            15 if self.random.chance(20) => vec![FsCall::Evict(fd)],
            _ => Vec::new(),
        }
    }

    /// Chooses from only a few paths, so that operations collide. No path contains `..`, so no
    /// symlink can point outside the case's directory.
    fn path(&mut self) -> String {
        let dir = self.random.pick(&["", "", "", "", "d/", "d/", "a/", "d/d/"]).unwrap_or(&"");
        format!("{dir}{}", self.random.pick(&["a", "b", "c", "d"]).unwrap_or(&"a"))
    }

    fn name_operation(&mut self, fd: FdSlot) -> Vec<FsCall> {
        let (path, other) = (self.path(), self.path());
        let name = format!("user.{}", self.random.below(3));
        let is_open = self.session.model.is_open(fd);
        let uses_fd = is_open && self.random.chance(30);
        let target = if uses_fd { FileRef::Fd(fd) } else { FileRef::Path(path.clone()) };
        vec![match self.random.below(26) {
            0..=5 if is_open => return self.data_operation(fd, 6, NAMES_LIMITS),
            6 | 7 if is_open => FsCall::Close(fd),
            0..=7 => {
                let mut flags = O_RDWR | O_CREAT | O_NONBLOCK;
                for flag in [O_EXCL, O_TRUNC, O_APPEND] {
                    if self.random.chance(20) {
                        flags |= flag;
                    }
                }
                open(fd, &path, flags)
            }
            8 | 9 => FsCall::Mkdir { path, mode: 0o755 },
            10 => FsCall::Rmdir(path),
            11 | 12 => FsCall::Unlink(path),
            13..=15 => FsCall::Rename { from: path, to: other, flags: 0 },
            16 => FsCall::Rename { from: path, to: other, flags: 1 << self.random.below(2) },
            17 | 18 => FsCall::Link { from: FileRef::NoFollow(path), to: other },
            19 => FsCall::Symlink { target: other, path },
            20 => FsCall::Mknod { path, kind: FileKind::Fifo, mode: 0o644 },
            21 => FsCall::Chmod { target, mode: 0o700 | self.random.below(0o100) as u32 },
            22 => {
                FsCall::Truncate { target, size: self.random.below(NAMES_LIMITS[0]).cast_signed() }
            }
            23 => FsCall::SetXattr {
                target,
                name,
                value: XattrValue::Data(self.session.data(self.random.below(40))),
                flags: self.random.below(3) as u32,
            },
            24 => FsCall::RemoveXattr { target, name },
            _ => {
                let (fd, dir) = (FdSlot(OPEN_FILES as usize), path.clone());
                return vec![
                    FsCall::Open { fd, path, flags: O_DIRECTORY | O_NONBLOCK, mode: 0 },
                    FsCall::List { fd, dir, buf_len: 64, mode: ListMode::Seeking },
                    FsCall::Close(fd),
                ];
            }
        }]
    }
}
