//! The filesystem under test, from its mounting to the removal of the sandbox.

use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use brownout_base::{Check, Status};
use brownout_process::Scratch;
use brownout_report::Run;
use brownout_sys::Namespaces;

use crate::mount::Mount;
use crate::protocol::{Ground, Request, Sickness};
use crate::remote::{Lapse, Remote};
use crate::{Error, Place, sandbox};

/// How long a call may take on a filesystem that has already hung.
const SHORT_LIMIT: Duration = Duration::from_secs(5);

pub(crate) struct Site {
    pub(crate) ground: Ground,
    pub(crate) premises: Premises,
}

/// What must be cleared up, whether or not the filesystem turns out to work.
pub(crate) struct Premises {
    pub(crate) place: Place,
    limit: Duration,
    /// There is a new one after each wreck.
    sandboxes: Vec<PathBuf>,
    /// Whether the filesystem has stopped working for good.
    pub(crate) is_wrecked: bool,
    pub(crate) caretaker: Remote,
    /// Workers that were started ahead of need.
    pub(crate) spares: Vec<Remote>,
    pub(crate) mount: Option<Mount>,
    pub(crate) scratch: Scratch,
}

/// What came of an attempt to go on after trouble.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Recovery {
    /// It had not stopped working.
    Well,
    Remounted,
    Wrecked,
}

pub(crate) fn unguessable() -> Result<String, String> {
    brownout_report::fresh_seed()
        .map(|seed| format!("{:012x}", seed.0 >> 5))
        .map_err(|error| error.to_string())
}

impl Site {
    /// Gives `work` the filesystem at `place`, on which a call may take `limit`, and clears up whatever comes of that.
    /// So many `workers` start while the filesystem is mounted and measured.
    pub(crate) fn with(
        place: &Place,
        limit: Duration,
        workers: usize,
        run: &Run,
        work: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut premises = Premises::new(place, limit)?;
        premises.spares = (0..workers).map(|_| premises.hire().ahead()).collect();
        let ground = match premises
            .mount
            .as_mut()
            .map_or(Ok(()), Mount::mount)
            .and_then(|()| premises.survey())
        {
            Ok(ground) => ground,
            Err(error) => {
                premises.place.keep = false;
                return Err(premises.close(run, true).err().unwrap_or(error));
            }
        };
        let mut site = Self { ground, premises };
        let worked = work(&mut site);
        worked.and(site.premises.close(run, false))
    }

    pub(crate) fn examine(&mut self) -> Result<Option<String>, Error> {
        let found =
            self.premises.caretaker.ask::<Option<Sickness>>(&Request::Examine(&self.ground))?;
        Ok(found.map_or_else(
            |lapse| Some(lapse.to_string()),
            |sickness| sickness.map(|sickness| sickness.what),
        ))
    }

    /// Goes on after trouble if it can, in a new sandbox on a new mount if it must.
    pub(crate) fn recover(&mut self) -> Result<Recovery, Error> {
        self.premises.caretaker.limit = self.premises.limit.min(SHORT_LIMIT);
        let sickness = self.examine()?;
        self.premises.caretaker.limit = self.premises.limit;
        if sickness.is_none() {
            return Ok(Recovery::Well);
        }
        self.premises.is_wrecked = true;
        let Some(mount) = &mut self.premises.mount else { return Ok(Recovery::Wrecked) };
        match mount.abort().and_then(|()| mount.mount()).and_then(|()| self.premises.survey()) {
            Ok(ground) => (self.ground.yard, self.premises.is_wrecked) = (ground.yard, false),
            Err(
                Error::Mount(_)
                | Error::Unusable { .. }
                | Error::Keeper(brownout_process::KeeperError::Stuck),
            ) => return Ok(Recovery::Wrecked),
            Err(error) => return Err(error),
        }
        Ok(Recovery::Remounted)
    }

    /// What the daemon printed last.
    pub(crate) fn last_words(&self) -> String {
        self.premises.mount.as_ref().map(|mount| mount.log.last_words()).unwrap_or_default()
    }
}

impl Premises {
    pub(crate) fn new(place: &Place, limit: Duration) -> Result<Self, Error> {
        let is_inside = |path: &&PathBuf| {
            path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        };
        if let Some(sandbox) = place.sandbox.as_ref().filter(|path| !is_inside(path)) {
            return Err(Error::SandboxOutside(sandbox.clone()));
        }
        // Only what is not yet the filesystem under test is looked at from this process.
        let dir = if place.mounting.is_some() {
            place.dir.canonicalize()
        } else {
            std::path::absolute(&place.dir)
        };
        let dir = dir.map_err(|error| Error::Unusable {
            dir: place.dir.clone(),
            cause: error.to_string(),
        })?;
        let scratch = Scratch::new(&scratch_parent(&dir)).map_err(Error::Scratch)?;
        let mount = place
            .mounting
            .as_ref()
            .map(|mounting| Mount::new(mounting, &dir, scratch.path()))
            .transpose()?;
        let caretaker = Remote::new(scratch.path(), mount.as_ref().map(Mount::namespaces), limit);
        Ok(Self {
            place: Place { dir, ..place.clone() },
            limit,
            sandboxes: Vec::new(),
            is_wrecked: false,
            caretaker,
            spares: Vec::new(),
            mount,
            scratch,
        })
    }

    pub(crate) fn namespaces(&self) -> Option<Namespaces> {
        self.mount.as_ref().map(Mount::namespaces)
    }

    pub(crate) fn hire(&self) -> Remote {
        Remote::new(self.scratch.path(), self.namespaces(), self.limit)
    }

    /// Makes a sandbox, and measures the filesystem in it.
    pub(crate) fn survey(&mut self) -> Result<Ground, Error> {
        let dir = self.place.dir.clone();
        let home =
            self.place.sandbox.as_ref().map_or_else(|| dir.clone(), |sandbox| dir.join(sandbox));
        let sandbox = home.join(sandbox::new_name(self.place.keep).map_err(Error::Worker)?);
        self.sandboxes.push(sandbox.clone());
        let opened = self.caretaker.ask::<Result<Ground, String>>(&Request::Open {
            dir: dir.clone().into(),
            sandbox: sandbox.into(),
        })?;
        self.is_wrecked |= opened.is_err();
        opened
            .unwrap_or_else(|lapse| Err(lapse.to_string()))
            .map_err(|cause| Error::Unusable { dir, cause })
    }

    /// Removes this run's sandboxes, and those that killed runs left beside them. Returns each of
    /// its own that is left, with the reason.
    pub(crate) fn remove_sandboxes(&mut self) -> Result<Vec<(PathBuf, String)>, Error> {
        self.caretaker.is_clearing_up = true;
        if self.is_wrecked || brownout_sys::interrupt::requested() {
            self.caretaker.limit = self.limit.min(SHORT_LIMIT);
        } else if let Some(own) = self.sandboxes.last() {
            // Whatever stays is left to the next run. It is no finding of this one.
            let request = Request::RemoveAbandoned(own.clone().into());
            drop(self.caretaker.ask::<()>(&request)?);
        }
        let mut left = Vec::new();
        for sandbox in std::mem::take(&mut self.sandboxes) {
            let removed = self
                .caretaker
                .ask::<Result<(), String>>(&Request::Remove(sandbox.clone().into()))?;
            self.is_wrecked |= removed.is_err();
            left.extend(
                removed
                    .unwrap_or_else(|lapse: Lapse| Err(lapse.to_string()))
                    .err()
                    .map(|cause| (sandbox, cause)),
            );
        }
        Ok(left)
    }

    /// With `is_quiet`, what goes wrong in this is not news.
    fn close(mut self, run: &Run, is_quiet: bool) -> Result<(), Error> {
        let is_quiet = is_quiet || self.is_wrecked;
        let is_there = self.mount.as_ref().map_or(Ok(true), Mount::is_mounted)?;
        if self.place.keep {
            self.sandboxes.iter().for_each(|sandbox| run.note("kept", sandbox.display()));
        } else if is_there {
            let is_interrupted = brownout_sys::interrupt::requested();
            for (sandbox, cause) in
                self.remove_sandboxes()?.into_iter().filter(|_| !is_quiet || run.has_failed())
            {
                let message = format!("{} could not be removed: {cause}", sandbox.display());
                // Files that cannot be removed are a defect, unless the run was cut short.
                if run.has_failed() || is_interrupted {
                    run.note("left", message)
                } else {
                    run.check(Check::new("sandbox/removal", Status::Fail, message))
                }
            }
        }
        let Some(mount) = &mut self.mount else { return Ok(()) };
        match if self.is_wrecked || !is_there { mount.abort() } else { mount.unmount() } {
            Err(Error::Mount(error)) if !is_quiet => {
                run.check(Check::new("mount/unmount", Status::Fail, error))
            }
            Err(Error::Mount(_)) | Ok(()) => {}
            Err(error) => return Err(error),
        }
        if self.place.keep || run.has_evidence() || run.has_failed() {
            let dir = run.evidence_dir()?;
            run.note(
                "mount log",
                mount.save_log(&dir).map_err(|cause| Error::Write { path: dir, cause })?.display(),
            );
        }
        Ok(())
    }
}

/// Where temporary files go, unless that is under `dir`, which may be mounted over or may hang.
fn scratch_parent(dir: &Path) -> PathBuf {
    let usual = std::env::temp_dir();
    [usual.clone(), "/tmp".into(), "/dev/shm".into()]
        .into_iter()
        .find(|parent| !parent.starts_with(dir) && parent.is_dir())
        .unwrap_or(usual)
}
