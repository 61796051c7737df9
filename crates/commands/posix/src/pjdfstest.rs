//! `brownout pjdfstest`: runs a built checkout of pjdfstest, or reads a log of one, and sorts its failures by three manifests.

mod checkout;
mod manifest;
mod prove;
mod running;
mod self_test;
mod sharing;
mod summary;
mod tap;

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use brownout_base::{Check, Status};
use brownout_block::KernelLog;
use brownout_report::Run;

use self::checkout::Checkout;
use self::manifest::Manifests;
pub use self::sharing::merge_pjdfstest;
use self::summary::Summary;
use crate::selection::Omission;
use crate::site::Site;
use crate::{Error, PjdfstestOptions, Place, Profile, Selection, Subject};

const MOST_LOG_MIB: u64 = 256;

/// Does what `options` ask.
pub fn pjdfstest(options: &PjdfstestOptions, run: &Run) -> Result<(), Error> {
    let manifests = Manifests::load(&options.manifests)?;
    let mut summary = Summary::new(&manifests, run);
    // First, so that a summary that an earlier run left is never taken for this one's.
    write_report(options, "verdict: the run did not finish")?;
    match &options.subject {
        Subject::SelfTest => {
            self_test::run(run);
            return Ok(());
        }
        Subject::Log(path) => read_log(path, options, &mut summary, run)?,
        Subject::Run(place, checkout) => {
            let Some(checkout) = Checkout::inspect(checkout.as_deref(), run)? else {
                return Ok(());
            };
            run_checkout(place, &checkout, options, &mut summary, run)?;
        }
    }
    write_report(options, &summary.finish())
}

fn write_report(options: &PjdfstestOptions, text: &str) -> Result<(), Error> {
    let write = |path: &std::path::PathBuf| {
        std::fs::write(path, format!("{text}\n"))
            .map_err(|cause| Error::Write { path: path.clone(), cause })
    };
    options.report.as_ref().map_or(Ok(()), write)
}

/// Says of each of `ids` whether it is selected, by `--include`, then `--exclude`, then the profile.
fn select(
    ids: &[&str],
    profile: Profile,
    selection: &Selection,
    summary: &mut Summary<'_>,
    run: &Run,
) -> Result<Vec<bool>, Error> {
    let (filter, mut dropped) = (selection.filter()?, [0; 3]);
    let mut selects = |id: &&str| {
        let stage = match filter.omits(id) {
            Some(Omission::NotIncluded) => 0,
            Some(Omission::Excluded) => 1,
            None if profile == Profile::Smoke && summary.is_in_a_manifest(id) => 2,
            None => return true,
        };
        dropped[stage] += 1;
        summary.leave_out(id);
        false
    };
    let selected: Vec<bool> = ids.iter().map(&mut selects).collect();
    let count = selected.iter().filter(|is_selected| **is_selected).count();
    let reasons = format!("include={} exclude={} profile={}", dropped[0], dropped[1], dropped[2]);
    if count == 0 {
        return Err(Error::NothingSelected(format!("{} files (skipped by {reasons})", ids.len())));
    }
    selection.warn_of_idle(ids, run);
    summary.head("profile", profile.name());
    summary.head("selected", format!("{count} / {} test files", ids.len()));
    summary.head("skipped by", reasons);
    Ok(selected)
}

fn read_log(
    path: &Path,
    options: &PjdfstestOptions,
    summary: &mut Summary<'_>,
    run: &Run,
) -> Result<(), Error> {
    let log =
        prove::read(&String::from_utf8_lossy(&brownout_report::read_bytes(path, MOST_LOG_MIB)?))
            .map_err(|cause| Error::ProveLog { path: path.to_owned(), cause })?;
    summary.head("prove log", path.display());
    summary.is_whole_suite = false;
    // They have run already, so the profile has nothing to spare.
    let selected = select(
        &log.files.iter().map(|(id, _)| id.as_str()).collect::<Vec<&str>>(),
        Profile::Full,
        &options.selection,
        summary,
        run,
    )?;
    summary.head("prove summary", log.totals.join("; "));
    if !log.is_verbose {
        summary.head(
            "caution",
            "without `prove -v`, a file that tested nothing can look like one that passed",
        );
    }
    log.files
        .into_iter()
        .zip(selected)
        .filter(|(_, is_selected)| *is_selected)
        .for_each(|((id, outcome), _)| summary.take(&id, outcome));
    if log.has_bailed_out {
        run.check(Check::new(
            "run/cut-short",
            Status::CouldNotRun,
            "prove stopped at a file that bailed out, and ran none after it. Run the rest",
        ));
    }
    Ok(())
}

fn run_checkout(
    place: &Place,
    checkout: &Checkout,
    options: &PjdfstestOptions,
    summary: &mut Summary<'_>,
    run: &Run,
) -> Result<(), Error> {
    summary.head("pjdfstest", checkout.dir.display());
    let selected = select(
        &checkout.files.iter().map(|file| file.id.as_str()).collect::<Vec<&str>>(),
        options.profile,
        &options.selection,
        summary,
        run,
    )?;
    let files = checkout
        .files
        .iter()
        .zip(selected)
        .filter(|(_, is_selected)| *is_selected)
        .map(|(file, _)| file)
        .collect();
    let kernel = Mutex::new(KernelLog::follow_if_permitted());
    let tested = Site::with(place, options.timeout.min(running::CALL_LIMIT), 0, run, |site| {
        summary.head("sandbox", format!("{} ({})", site.ground.yard.display(), site.ground.kind));
        let files = sharing::begin(files, checkout, &site.ground, options, summary, run)?;
        running::run_all(site, files, options, &kernel, summary, run)
    });
    kernel.into_inner().unwrap_or_else(PoisonError::into_inner).report(run);
    tested
}
