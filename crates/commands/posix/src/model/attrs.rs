//! The calls on modes, owners and times.

use libc::{EACCES, EINVAL, EPERM, S_ISGID, S_ISVTX};

use super::Model;
use super::judge::Judge;
use super::node::{Due, SET_ID, WRITE};
use super::resolve::Follow;
use crate::call::{Kind, Target, Time};

const SECOND: i64 = 1_000_000_000;

impl Model {
    pub(super) fn access(&mut self, judge: &mut Judge<'_>, path: &str, mode: u32) -> Option<()> {
        let id = judge.given(self.lookup(path, Follow::Always))?;
        judge.must(!self.may(id, mode), &[EACCES]);
        judge.settle().map(drop)
    }

    pub(super) fn chmod(
        &mut self,
        judge: &mut Judge<'_>,
        target: &Target,
        mode: u32,
    ) -> Option<()> {
        let id = judge.given(self.find(target))?;
        judge.must(!self.owns(id), &[EPERM]);
        judge.settle()?;
        let (is_privileged, is_member) =
            (self.caller.is_privileged, self.caller.is_in(self[id].gid));
        let node = &mut self[id];
        node.mode = mode;
        // The sticky bit has a meaning only on a directory.
        node.open_bits = if is_privileged || node.is_dir() { 0 } else { mode & S_ISVTX };
        match node.kind {
            _ if is_privileged || is_member => {}
            Kind::File => node.clear_bits(S_ISGID),
            _ => node.open_bits |= mode & S_ISGID,
        }
        node.changed();
        Some(())
    }

    pub(super) fn chown(
        &mut self,
        judge: &mut Judge<'_>,
        target: &Target,
        uid: Option<u32>,
        gid: Option<u32>,
    ) -> Option<()> {
        let id = judge.given(self.find(target))?;
        let (node, asks_nothing) = (&self[id], uid.is_none() && gid.is_none());
        let is_allowed = self.owns(id)
            && uid.is_none_or(|uid| uid == node.uid)
            && gid.is_none_or(|gid| gid == node.gid || self.caller.is_in(gid));
        judge.must(!(self.caller.is_privileged || is_allowed || asks_nothing), &[EPERM]);
        judge.may(!self.owns(id), &[EPERM]);
        judge.settle()?;
        let node = &mut self[id];
        (node.uid, node.gid) = (uid.unwrap_or(node.uid), gid.unwrap_or(node.gid));
        node.other_gid = node.other_gid.filter(|_| gid.is_none());
        node.clear_bits(if asks_nothing { 0 } else { node.potent_bits() });
        node.open_bits |= node.mode & SET_ID;
        if asks_nothing {
            node.due[2] = Due::Any
        } else {
            node.changed()
        }
        Some(())
    }

    pub(super) fn utimes(
        &mut self,
        judge: &mut Judge<'_>,
        target: &Target,
        times: [Time; 2],
    ) -> Option<()> {
        let is_malformed =
            |time: &Time| matches!(time, Time::At(_, rest) if !(0..SECOND).contains(rest));
        judge.must(times.iter().any(is_malformed), &[EINVAL]);
        // POSIX has a time that does not fit refused, and Linux has it clamped.
        judge.may(times.iter().any(|time| matches!(time, Time::At(seconds, _) if !(0..=i32::MAX.into()).contains(seconds))), &[EINVAL]);
        let id = judge.given(self.find(target))?;
        match times {
            [Time::Omit, Time::Omit] => {}
            [Time::Now, Time::Now] => judge.must(!self.owns(id) && !self.may(id, WRITE), &[EACCES]),
            _ => judge.must(!self.owns(id), &[EPERM]),
        }
        judge.settle()?;
        let node = &mut self[id];
        for (due, time) in node.due.iter_mut().zip(times) {
            match time {
                Time::Now => *due = Due::Later,
                Time::At(seconds, rest) => {
                    *due = Due::Set(i128::from(seconds) * i128::from(SECOND) + i128::from(rest))
                }
                Time::Omit => {}
            }
        }
        if times == [Time::Omit; 2] {
            node.due[2] = Due::Any
        } else {
            node.changed()
        }
        Some(())
    }
}
