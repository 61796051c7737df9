//! Holds what `stat` says of a file against what it should be.

use super::Model;
use super::judge::Judge;
use super::node::{Due, Id};
use crate::answer::{Reply, Stat, kind_name};
use crate::call::{Kind, Target};
use crate::clock::{CLOCK_SLACK_NS, clock_ns};

const SECOND: i128 = 1_000_000_000;
/// The start of 1980, in any time zone. FAT has no earlier time.
const FAT_EPOCH: std::ops::Range<i128> = 315_446_400 * SECOND..315_619_200 * SECOND;
const TIMES: [&str; 3] = ["atime", "mtime", "ctime"];

fn shown(time: i128) -> String {
    format!("{}.{:09}", time.div_euclid(SECOND), time.rem_euclid(SECOND))
}

/// A mismatch: the field, what was expected, and what was there.
type Wrong = Option<(&'static str, String, String)>;

fn unless(holds: bool, field: &'static str, words: impl FnOnce() -> (String, String)) -> Wrong {
    (!holds).then(words).map(|(expected, got)| (field, expected, got))
}

impl Model {
    pub(super) fn stat(&mut self, judge: &mut Judge<'_>, target: &Target) -> Option<()> {
        let id = judge.given(self.find(target))?;
        let Reply::Stat(found) = judge.settle()? else { return None };
        let (node, mode) = (&self[id], found.mode & 0o7777);
        if Kind::of(found.mode) != Some(node.kind) {
            return judge.fatal("type", node.kind.name(), kind_name(found.mode));
        }
        let size = match node.kind {
            Kind::File => node.content.size,
            Kind::Symlink => node.target.len() as u64,
            _ => found.size,
        };
        let subdirectories =
            node.entries.values().filter(|&&child| self[child].is_dir()).count() as u64;
        // A directory's count of 1 says that it is not kept.
        let links = match node.is_dir() {
            true if found.links == 1 => 1,
            true if node.links > 0 => 2 + subdirectories,
            _ => node.links,
        };
        // A file that is gone may have given its number to another.
        let is_twin = |other: &super::node::Node| {
            other.ino == Some(found.ino) && other.links > 0 && !std::ptr::eq(other, node)
        };
        let wrongs = [
            unless((mode ^ node.mode) & !node.open_bits == 0, "mode", || {
                (format!("{:04o}", node.mode), format!("{mode:04o}"))
            }),
            unless(found.uid == node.uid, "owner", || {
                (node.uid.to_string(), found.uid.to_string())
            }),
            unless(found.gid == node.gid || Some(found.gid) == node.other_gid, "group", || {
                (node.gid.to_string(), found.gid.to_string())
            }),
            unless(found.links == links, "link count", || {
                (links.to_string(), found.links.to_string())
            }),
            unless(found.size == size, "size", || (size.to_string(), found.size.to_string())),
            unless(!node.kind.is_device() || found.device == node.device, "device", || {
                (format!("{:?}", node.device), format!("{:?}", found.device))
            }),
            unless(node.ino.is_none_or(|ino| ino == found.ino), "inode number", || {
                ("the one that it had".to_owned(), "another".to_owned())
            }),
            unless(node.ino.is_some() || !self.nodes.iter().any(is_twin), "inode number", || {
                ("one of its own".to_owned(), "another file's".to_owned())
            }),
        ];
        let (times, epoch) = (self.wrong_times(id, found), self.epoch);
        let node = &mut self[id];
        for (field, expected, got) in wrongs.into_iter().chain(times).flatten() {
            if !node.muted.contains(&field) {
                node.muted.push(field);
                judge.slight(field, expected, got);
            }
        }
        // Permission is decided by what is there, right or wrong.
        (node.mode, node.open_bits, node.uid, node.gid, node.other_gid) =
            (mode, 0, found.uid, found.gid, None);
        (node.ino, node.seen, node.due) =
            (node.ino.or(Some(found.ino)), Some((found.times, epoch)), [Due::Same; 3]);
        Some(())
    }

    fn wrong_times(&self, id: Id, found: &Stat) -> [Wrong; 3] {
        let (node, facts) = (&self[id], self.facts);
        let ticks = [facts.access_tick_ns, facts.tick_ns, facts.tick_ns].map(i128::from);
        std::array::from_fn(|which| {
            let (field, got) = (TIMES[which], found.times[which]);
            let (seen, epoch) = node.seen.filter(|_| self.checks_times)?;
            match node.due[which] {
                // Whether a read sets the time of access is a mount option, and the suite itself reads.
                Due::Same if which > 0 => unless(got == seen[which], field, || {
                    (format!("it to stay {}", shown(seen[which])), shown(got))
                }),
                Due::Later if got > clock_ns() + i128::from(facts.lead_ns) + CLOCK_SLACK_NS => {
                    Some((
                        field,
                        "the time of the call".to_owned(),
                        format!("{}, which is yet to come", shown(got)),
                    ))
                }
                // The suite waits only for the step of the other two.
                Due::Later if epoch < self.epoch => {
                    unless(got + ticks[which] - ticks[2] > seen[2], field, || {
                        (format!("a time after {}", shown(seen[2])), shown(got))
                    })
                }
                Due::Set(set) => {
                    let is_clamped = (i128::from(i32::MAX) * SECOND..=set).contains(&got)
                        || (set < 0 && (set..=0).contains(&got));
                    let is_beyond = !(0..=i128::from(i32::MAX) * SECOND).contains(&set);
                    unless(
                        (0..ticks[which]).contains(&(set - got))
                            || (is_beyond && is_clamped)
                            || (set < got && FAT_EPOCH.contains(&got)),
                        field,
                        || (shown(set), shown(got)),
                    )
                }
                _ => None,
            }
        })
    }

    /// The time that this machine's clock must pass, for any time that is then set to be later than all that have been seen.
    pub(crate) fn next_tick(&self) -> i128 {
        let latest = self.nodes.iter().filter_map(|node| Some(node.seen?.0[2])).max().unwrap_or(0);
        // Its own clock may be coarser than the times that it can be given.
        let step = [SECOND, SECOND / 100, SECOND / 1000]
            .into_iter()
            .find(|step| latest % step == 0)
            .unwrap_or(1);
        latest + step.max(self.facts.tick_ns.into()) - 1 - i128::from(self.facts.lead_ns)
    }
}
