//! `posix --on`: the suite, on a new volume of a described filesystem.

use brownout_core::{Check, Run, Status};
use brownout_volume::{Disk, Dock, Filesystem, KernelLog, Volume};

use crate::{Error, Place, PosixOptions, posix};

const USUAL_BYTES: u64 = 1 << 30;

/// Does what `options` ask on a new volume of `filesystem`, which must then unmount and satisfy its checker.
///
/// # Errors
/// Why the run came to no verdict.
pub fn posix_on(filesystem: &Filesystem, options: &PosixOptions, run: &Run) -> Result<(), Error> {
    let log = KernelLog::follow();
    let tested = test_volume(filesystem, options, run);
    log.report(run);
    tested
}

fn test_volume(filesystem: &Filesystem, options: &PosixOptions, run: &Run) -> Result<(), Error> {
    let size = filesystem.size_for(&filesystem.describe()?, USUAL_BYTES);
    let scratch = brownout_volume::scratch(&std::env::temp_dir())?;
    let dock = Dock::enter(scratch.path(), |_| {})?;
    let mut volume =
        Volume::new(&dock, filesystem, vec![Disk::create(&dock, &dock.path("image"), size)?])?;
    run.begin_case("volume/before");
    volume.format()?;
    volume.try_checker(&dock)?.into_iter().for_each(|warning| run.check(warning));
    volume.mount()?;
    run.begin_case("");
    let place = Place { dir: volume.dir.clone(), ..options.place.clone() };
    posix(&PosixOptions { place, ..options.clone() }, run)?;
    if run.resumes().is_some() {
        let message = "the cases before the interruption ran on another volume, which no checker saw. The kernel's log of that time is not read";
        run.check(Check::new("volume/earlier", Status::Warn, message));
    }
    run.begin_case("volume/afterwards");
    let checked = if volume.description.has_checker() { ", and checks clean" } else { "" };
    run.check(match volume.unmount().and_then(|()| volume.check()) {
        Ok(()) => {
            Check::new("volume/afterwards", Status::Pass, format!("the volume unmounts{checked}"))
        }
        Err(error @ brownout_volume::Error::Step { .. }) => {
            Check::new("volume/afterwards", Status::Fail, error)
        }
        Err(error) => return Err(error.into()),
    });
    Ok(())
}
