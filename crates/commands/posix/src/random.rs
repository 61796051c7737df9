//! Seeded sequences of operations, which the model judges like any case.

use brownout_base::{Random, Seed};
use libc::*;
use serde::{Deserialize, Serialize};

use crate::call::{Call, Fd, Kind, Listing, Target, Value};
use crate::session::{Flow, Session, Stop, Watch};

/// The largest file and the largest transfer of a sequence on data.
const LARGE: [u64; 2] = [256 << 10, 64 << 10];
/// And of one on names, which looks at everything after each step.
const SMALL: [u64; 2] = [9000, 3000];
/// A sequence on data looks at everything this often, and otherwise only at the size.
const LOOK_EVERY: u64 = 500;
const OPEN_FILES: u64 = 3;

/// Which operations a sequence is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mix {
    /// Sequences on names and on data, in turn.
    All,
    /// Making, moving, linking and removing, with files held open meanwhile.
    Names,
    /// Reads, writes, mappings, truncation, every mode of `fallocate`, copies and seeks.
    Data,
    /// Reads, writes, mapped reads, mapped writes and truncations in equal parts, as fsx makes by default.
    Fsx,
}

impl Mix {
    /// Every mix.
    pub const ALL: [Self; 4] = [Self::All, Self::Names, Self::Data, Self::Fsx];

    /// The name that users give it.
    pub fn name(self) -> &'static str {
        ["all", "names", "data", "fsx"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Sequence {
    pub(crate) seed: u64,
    pub(crate) number: u64,
    pub(crate) mix: Mix,
    pub(crate) operations: u64,
}

/// The sequences that have `operations` in all.
pub(crate) fn sequences(seed: Seed, mix: Mix, operations: u64) -> impl Iterator<Item = Sequence> {
    (1..).scan(operations, move |left, number| {
        let mix = if mix == Mix::All { [Mix::Data, Mix::Names][number as usize % 2] } else { mix };
        let operations = (*left).min(if mix == Mix::Names { 200 } else { 2000 });
        *left -= operations;
        (operations > 0).then_some(Sequence { seed: seed.0, number, mix, operations })
    })
}

impl Sequence {
    pub(crate) fn id(self) -> String {
        format!("random/{}-{}", self.mix.name(), self.number)
    }

    pub(crate) fn run(self, session: &mut Session<'_>) -> Flow {
        let mut player = Player { random: Random::new(Seed(self.seed), &self.id()), session };
        player.session.begin();
        let files = if self.mix == Mix::Data { 2 } else { u64::from(self.mix == Mix::Fsx) };
        if files > 0 {
            player.session.watch = Watch::Never;
        }
        for slot in 0..files as usize {
            player.session.ok(Call::Open {
                fd: Fd(slot),
                path: format!("f{slot}"),
                flags: O_RDWR | O_CREAT,
                mode: 0o644,
            })?;
        }
        let mut done = 0;
        while done < self.operations {
            let fd = Fd(player.random.below(if files == 0 { OPEN_FILES } else { files }) as usize);
            let calls = match self.mix {
                Mix::Fsx => player.on_data(fd, 5, LARGE),
                Mix::Data => player.on_data(fd, 16, LARGE),
                _ => player.on_names(fd),
            };
            done += u64::from(player.play(calls, (files > 0).then_some(fd))?);
            if files > 0 && (done % LOOK_EVERY == LOOK_EVERY - 1 || done == self.operations) {
                player.session.observe()?;
            }
        }
        Ok(())
    }
}

struct Player<'a, 'b> {
    session: &'a mut Session<'b>,
    random: Random,
}

impl Player<'_, '_> {
    /// Makes the `calls` of one operation, and then looks at the size of `changed`. Says whether it could be made here.
    fn play(&mut self, calls: Vec<Call>, changed: Option<Fd>) -> Flow<bool> {
        let (mut is_made, changes) = (
            false,
            calls
                .iter()
                .any(|call| !call.only_looks() && !matches!(call, Call::Map { .. } | Call::Unmap)),
        );
        for call in calls {
            match self.session.call(call) {
                Err(Stop::Lost) => return Err(Stop::Lost),
                made => is_made |= made.is_ok(),
            }
        }
        if let Some(fd) = changed.filter(|_| changes) {
            self.session.look_at(vec![Call::Stat(Target::Fd(fd))])?;
        }
        Ok(is_made)
    }

    /// One of the first `kinds` of operation on `fd`.
    fn on_data(&mut self, fd: Fd, kinds: u64, [most_size, most_len]: [u64; 2]) -> Vec<Call> {
        let (size, block) = (self.session.model.size_of(fd), self.session.terms.facts.block_bytes);
        let (at, inside, kind) =
            (self.random.below(most_size), self.random.below(size), self.random.below(kinds));
        let len = (1 + self.random.below(most_len)).min(most_size - at);
        let (within, data) = (len.min(size - inside), self.session.data(len));
        let page = brownout_sys::page_bytes();
        let map = |at: u64, len: u64, writable: bool| Call::Map {
            fd,
            at: at - at % page,
            len: at % page + len,
            shared: true,
            writable,
        };
        let allocate = |mode: i32, at: u64, len: u64| Call::Allocate {
            fd,
            mode,
            at: at.cast_signed(),
            len: len.cast_signed(),
        };
        let resize =
            |size: u64| Call::Truncate { target: Target::Fd(fd), size: size.cast_signed() };
        let (other, blocks) =
            (Fd(usize::from(fd == Fd(0))), (inside - inside % block, len.next_multiple_of(block)));
        match kind {
            0 => vec![Call::Read { fd, at: Some(inside), len, pieces: 1 }],
            1 => vec![Call::Write { fd, at: Some(at), data, pieces: 1 }],
            2 => vec![resize(at)],
            3 if within > 0 => vec![
                map(inside, within, false),
                Call::Load { at: inside, len: within },
                Call::Unmap,
            ],
            4 => {
                let growth = (at + len > size).then(|| resize(at + len));
                growth
                    .into_iter()
                    .chain([map(at, len, true), Call::Store { at, data }, Call::Msync, Call::Unmap])
                    .collect()
            }
            5 => vec![allocate(FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, inside, len)],
            6 => vec![allocate(FALLOC_FL_ZERO_RANGE | (self.random.below(2) as i32), at, len)],
            7 => vec![allocate(self.random.below(2) as i32, at, len)],
            8 => vec![allocate(FALLOC_FL_COLLAPSE_RANGE, blocks.0, blocks.1)],
            9 if size + blocks.1 <= most_size => {
                vec![allocate(FALLOC_FL_INSERT_RANGE, blocks.0, blocks.1)]
            }
            10 => vec![Call::Copy {
                from: other,
                from_at: self.random.below(most_size / 2),
                to: fd,
                to_at: at,
                len,
            }],
            11 if self.random.chance(20) => vec![resize(0), Call::Reflink { from: other, to: fd }],
            12 => [SEEK_DATA, SEEK_HOLE]
                .map(|whence| Call::Seek { fd, offset: inside.cast_signed(), whence })
                .into(),
            13 => vec![
                Call::Seek { fd, offset: at.cast_signed(), whence: SEEK_SET },
                Call::Write { fd, at: None, data, pieces: 3 },
            ],
            14 => vec![Call::Read { fd, at: None, len, pieces: 2 }],
            15 if self.random.chance(20) => vec![Call::Evict(fd)],
            _ => Vec::new(),
        }
    }

    /// There are few, so that calls meet. None has `..`, so no link can lead out.
    fn path(&mut self) -> String {
        let dir = self.random.pick(&["", "", "", "", "d/", "d/", "a/", "d/d/"]).unwrap_or(&"");
        format!("{dir}{}", self.random.pick(&["a", "b", "c", "d"]).unwrap_or(&"a"))
    }

    fn on_names(&mut self, fd: Fd) -> Vec<Call> {
        let (path, other, name) =
            (self.path(), self.path(), format!("user.{}", self.random.below(3)));
        let is_open = self.session.model.is_open(fd);
        let target = if is_open && self.random.chance(30) {
            Target::Fd(fd)
        } else {
            Target::Path(path.clone())
        };
        let flag = |random: &mut Random, flag: i32| if random.chance(20) { flag } else { 0 };
        vec![match self.random.below(26) {
            0..=5 if is_open => return self.on_data(fd, 6, SMALL),
            6 | 7 if is_open => Call::Close(fd),
            0..=7 => {
                let flags = [O_EXCL, O_TRUNC, O_APPEND]
                    .into_iter()
                    .fold(O_RDWR | O_CREAT | O_NONBLOCK, |flags, more| {
                        flags | flag(&mut self.random, more)
                    });
                Call::Open { fd, path, flags, mode: 0o644 }
            }
            8 | 9 => Call::Mkdir { path, mode: 0o755 },
            10 => Call::Rmdir(path),
            11 | 12 => Call::Unlink(path),
            13..=15 => Call::Rename { from: path, to: other, flags: 0 },
            16 => Call::Rename { from: path, to: other, flags: 1 << self.random.below(2) },
            17 | 18 => Call::Link { from: Target::Link(path), to: other },
            19 => Call::Symlink { target: other, path },
            20 => Call::Mknod { path, kind: Kind::Fifo, mode: 0o644 },
            21 => Call::Chmod { target, mode: 0o700 | self.random.below(0o100) as u32 },
            22 => Call::Truncate { target, size: self.random.below(SMALL[0]).cast_signed() },
            23 => Call::SetXattr {
                target,
                name,
                value: Value::Data(self.session.data(self.random.below(40))),
                flags: self.random.below(3) as u32,
            },
            24 => Call::RemoveXattr { target, name },
            _ => {
                let (fd, dir) = (Fd(OPEN_FILES as usize), path.clone());
                return vec![
                    Call::Open { fd, path, flags: O_DIRECTORY | O_NONBLOCK, mode: 0 },
                    Call::List { fd, dir, room: 64, how: Listing::Seeking },
                    Call::Close(fd),
                ];
            }
        }]
    }
}
