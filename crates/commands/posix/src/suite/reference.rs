//! Filesystems that are known to be good, on which each failure is tried too.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::defect::Defect;
use crate::protocol::{Ground, Item, Leave, Request, Trial};
use crate::session::Stop;
use crate::site::Premises;
use crate::{Error, Place, PosixOptions};

const KNOWN_GOOD: [&str; 4] = ["tmpfs", "ext4", "xfs", "btrfs"];
/// They are on the machine's own disks, and never held to a limit that was meant for the filesystem under test.
const LIMIT: Duration = Duration::from_secs(60);

pub(super) struct References {
    /// The type of the one under test. Another mount of it would share its defects.
    tested: String,
    /// Directories that have not been looked at yet, the first choice last.
    untried: Vec<PathBuf>,
    open: Vec<Reference>,
}

struct Reference {
    ground: Ground,
    premises: Premises,
}

/// How something went on a reference.
pub(super) struct Opinion {
    /// Such as `tmpfs at /dev/shm`.
    pub(super) name: String,
    pub(super) trial: Trial,
}

impl Opinion {
    /// Whether the reference fails in the same way as the filesystem under test.
    pub(super) fn shares_defect(&self) -> bool {
        !self.trial.defects.is_empty()
    }
}

impl Reference {
    fn open(dir: &Path) -> Result<Self, Error> {
        let mut premises = Premises::new(
            &Place { dir: dir.to_owned(), sandbox: None, mounting: None, keep: false },
            LIMIT,
        )?;
        match premises.survey() {
            Ok(ground) => Ok(Self { ground, premises }),
            Err(error) => premises.remove_sandboxes().and(Err(error)),
        }
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        // There is nobody left to tell.
        let _ = self.premises.remove_sandboxes();
    }
}

impl References {
    pub(super) fn new(options: &PosixOptions, tested: &str) -> Result<Self, Error> {
        let open = |dir: &PathBuf| {
            Reference::open(dir).map_err(|error| match error {
                Error::Unusable { dir, cause } => Error::Reference { dir, cause },
                other => other,
            })
        };
        let untried = if options.reference.is_some() {
            Vec::new()
        } else {
            vec![std::env::temp_dir(), "/dev/shm".into()]
        };
        Ok(Self {
            tested: tested.to_owned(),
            untried,
            open: options.reference.iter().map(open).collect::<Result<_, _>>()?,
        })
    }

    fn open_another(&mut self) -> Result<bool, Error> {
        while let Some(dir) = self.untried.pop() {
            match Reference::open(&dir) {
                Ok(found)
                    if KNOWN_GOOD.contains(&found.ground.kind.as_str())
                        && found.ground.kind != self.tested =>
                {
                    self.open.push(found);
                    return Ok(true);
                }
                Ok(_) | Err(Error::Unusable { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(false)
    }

    /// Tries `item` on the reference at `index`. It has no opinion of `defect` if it lacks a feature or room, or goes wrong in another way.
    fn ask_one(
        &mut self,
        index: usize,
        item: &Item,
        defect: &Defect,
        tested: &Ground,
    ) -> Result<Option<Opinion>, Error> {
        let Reference { ground, premises } = &mut self.open[index];
        // The same calls are made only if the same features are left out.
        ground.features.absent.clone_from(&tested.features.absent);
        // A feature whose probe is the defect is absent only because of it.
        for feature in defect.steps.iter().filter_map(|step| step.call.needs()) {
            ground.features.absent.remove(&feature);
        }
        let trial = premises
            .caretaker
            .ask::<Trial>(&Request::Try(ground, item.clone(), Leave::default()))?
            .ok();
        let has_run = |trial: &Trial| {
            trial.sickness.is_none()
                && matches!(trial.stop, None | Some(Stop::Lost))
                && (trial.defects.is_empty()
                    || trial.defects.iter().any(|found| found.is_like(defect, &tested.me)))
        };
        Ok(trial.filter(has_run).map(|trial| Opinion {
            name: format!("{} at {}", ground.kind, premises.place.dir.display()),
            trial,
        }))
    }

    /// The opinion of the first that has one.
    pub(super) fn ask(
        &mut self,
        item: &Item,
        defect: &Defect,
        tested: &Ground,
    ) -> Result<Option<Opinion>, Error> {
        let mut index = 0;
        while index < self.open.len() || self.open_another()? {
            if let Some(opinion) = self.ask_one(index, item, defect, tested)? {
                return Ok(Some(opinion));
            }
            index += 1;
        }
        Ok(None)
    }
}
