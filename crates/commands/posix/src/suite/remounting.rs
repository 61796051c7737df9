//! Looks again at what cases have left, once every cache is gone.

use brownout_base::{Check, Status};

use super::Suite;
use super::crew::Attempt;
use super::plan::Entry;
use crate::Error;
use crate::feature::Feature;
use crate::protocol::{Leave, Request};
use crate::site::Recovery;

const ID: &str = "feature/persistence";

impl Suite<'_> {
    /// Unmounts and mounts again. If that fails it is reported, and the run goes on without remounts if it can.
    fn remount(&mut self) -> Result<bool, Error> {
        let remounted = match (&mut self.volume, &mut self.site.premises.mount) {
            (Some(volume), _) => volume.remount(),
            (None, Some(mount)) => mount.unmount().and_then(|()| mount.mount()),
            (None, None) => return Ok(false),
        };
        let error = match remounted {
            Ok(()) => return Ok(true),
            Err(error @ (Error::Mount(_) | Error::Volume(brownout_block::Error::Step { .. }))) => {
                error
            }
            Err(error) => return Err(error),
        };
        self.book.say(Check::new(
            "mount/remount",
            Status::Fail,
            format!("the filesystem cannot be mounted again: {error}"),
        ));
        self.forget_persistence("mount/remount failed")?;
        Ok(false)
    }

    fn forget_persistence(&mut self, reason: &str) -> Result<(), Error> {
        self.site.ground.features.absent.insert(Feature::Persistence, reason.to_owned());
        self.crew.0.clear();
        if self.site.recover()? == Recovery::Wrecked {
            self.halt = Some("the filesystem could not be mounted again. Repair it, or declare persistence absent".to_owned());
        }
        Ok(())
    }

    /// Finds out whether anything at all outlives a remount.
    pub(super) fn probe_persistence(&mut self) -> Result<(), Error> {
        let (ground, is_mounted_by_us) =
            (&mut self.site.ground, self.site.premises.mount.is_some());
        let excuse = match ground.kind.as_str() {
            _ if self.volume.is_some() => None,
            _ if !is_mounted_by_us => Some("there is no --mount command"),
            "tmpfs" | "ramfs" => Some("it keeps its files in memory"),
            _ => None,
        };
        if let Some(excuse) = excuse {
            ground.features.absent.entry(Feature::Persistence).or_insert(excuse.to_owned());
        }
        if ground.features.absent.contains_key(&Feature::Persistence) || self.halt.is_some() {
            [ID, "mount/remount"].into_iter().for_each(|id| self.run.leave_out_id(id));
            return Ok(());
        }
        if !self.remount()? {
            return Ok(());
        }
        let found = self
            .site
            .premises
            .caretaker
            .ask::<Result<bool, String>>(&Request::Exists(self.site.ground.yard.clone()))?;
        let wrong = match found.unwrap_or_else(|lapse| Err(lapse.to_string())) {
            Ok(true) => return Ok(()),
            Ok(false) => "is gone".to_owned(),
            Err(cause) => format!("cannot be seen ({cause})"),
        };
        let check = Check::new(ID, Status::Fail, format!("a directory {wrong} after a remount"));
        self.book
            .say(check.note("if that is meant", "declare persistence absent in --capabilities"));
        self.forget_persistence(&format!("{ID} failed"))
    }

    /// Remounts, and adds to each of `done` what has become of its files.
    pub(super) fn recheck(&mut self, done: &mut [(Entry, Attempt)]) -> Result<(), Error> {
        let is_kept =
            |attempt: &Attempt| attempt.trial.stop.is_none() && attempt.trial.left.is_some();
        if !done.iter().any(|(_, attempt)| is_kept(attempt)) || !self.remount()? {
            return Ok(());
        }
        let leave = Leave { failed: self.options.place.keep, passed: false };
        for (_, attempt) in done.iter_mut().filter(|(_, attempt)| is_kept(attempt)) {
            let trial = &mut attempt.trial;
            let request =
                Request::Recheck(&self.site.ground, trial.left.take().unwrap_or_default(), leave);
            let Attempt { trial: mut again, lapse, .. } =
                Attempt::new(self.crew.0[attempt.worker].ask(&request)?, 0);
            attempt.is_rechecked = again.calls > 0;
            trial.defects.append(&mut again.defects);
            (trial.calls, trial.sickness, trial.left, attempt.lapse) =
                (trial.calls + again.calls, again.sickness, again.left, lapse);
            if attempt.trouble().is_some() {
                break;
            }
        }
        Ok(())
    }
}
