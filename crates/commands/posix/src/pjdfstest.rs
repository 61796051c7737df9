//! `brownout pjdfstest`: runs a built checkout of pjdfstest, or reads a saved log of a run, and
//! classifies the failures by three manifests of known failures.

mod checkout;
mod manifest;
mod prove;
mod running;
mod self_test;
mod sharding;
mod summary;
mod tap;

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use brownout_base::{Check, Status};
use brownout_block::KernelLogWatch;
use brownout_report::Run;

use self::checkout::PjdfstestCheckout;
use self::manifest::FailureManifests;
pub use self::sharding::merge_pjdfstest;
use self::summary::PjdfstestSummary;
use crate::selection::SkipReason;
use crate::workspace::FsUnderTest;
use crate::{Error, FsLocation, IdSelection, PjdfstestOptions, PjdfstestProfile, PjdfstestSource};

const MAX_LOG_MIB: u64 = 256;

/// Runs `brownout pjdfstest`, and reports the results to `run`.
pub fn pjdfstest(options: &PjdfstestOptions, run: &Run) -> Result<(), Error> {
    let manifests = FailureManifests::load(&options.manifests)?;
    let mut summary = PjdfstestSummary::new(&manifests, run);
    // Overwrite the summary file first, so that an earlier run's summary is never mistaken for
    // ours.
    write_summary(options, "verdict: the run did not finish")?;
    match &options.source {
        PjdfstestSource::SelfTest => {
            self_test::run(run);
            return Ok(());
        }
        PjdfstestSource::ProveLog(path) => read_log(path, options, &mut summary, run)?,
        PjdfstestSource::Run(location, checkout) => {
            let Some(checkout) = PjdfstestCheckout::inspect(checkout.as_deref(), run)? else {
                return Ok(());
            };
            run_checkout(location, &checkout, options, &mut summary, run)?;
        }
    }
    write_summary(options, &summary.finish())
}

fn write_summary(options: &PjdfstestOptions, text: &str) -> Result<(), Error> {
    let write = |path: &std::path::PathBuf| {
        std::fs::write(path, format!("{text}\n"))
            .map_err(|cause| Error::Write { path: path.clone(), cause })
    };
    options.summary_file.as_ref().map_or(Ok(()), write)
}

/// Returns whether each of `ids` is selected. `--include` applies first, then `--exclude`, then the
/// profile.
fn select(
    ids: &[&str],
    profile: PjdfstestProfile,
    selection: &IdSelection,
    summary: &mut PjdfstestSummary<'_>,
    run: &Run,
) -> Result<Vec<bool>, Error> {
    let (filter, mut dropped) = (selection.filter()?, [0; 3]);
    let mut selects = |id: &&str| {
        let stage = match filter.skip_reason(id) {
            Some(SkipReason::NotIncluded) => 0,
            Some(SkipReason::Excluded) => 1,
            None if profile == PjdfstestProfile::Smoke && summary.is_in_a_manifest(id) => 2,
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
    selection.warn_unmatched(ids, run);
    summary.add_heading("profile", profile.name());
    summary.add_heading("selected", format!("{count} / {} test files", ids.len()));
    summary.add_heading("skipped by", reasons);
    Ok(selected)
}

fn read_log(
    path: &Path,
    options: &PjdfstestOptions,
    summary: &mut PjdfstestSummary<'_>,
    run: &Run,
) -> Result<(), Error> {
    let log =
        prove::read(&String::from_utf8_lossy(&brownout_report::read_bytes(path, MAX_LOG_MIB)?))
            .map_err(|cause| Error::ProveLog { path: path.to_owned(), cause })?;
    summary.add_heading("prove log", path.display());
    summary.is_whole_suite = false;
    // The files have already run, so the smoke profile would save no time.
    let selected = select(
        &log.files.iter().map(|(id, _)| id.as_str()).collect::<Vec<&str>>(),
        PjdfstestProfile::Full,
        &options.selection,
        summary,
        run,
    )?;
    summary.add_heading("prove summary", log.totals.join("; "));
    if !log.is_verbose {
        summary.add_heading(
            "caution",
            "without `prove -v`, a test file that tested nothing can appear to have passed",
        );
    }
    log.files
        .into_iter()
        .zip(selected)
        .filter(|(_, is_selected)| *is_selected)
        .for_each(|((id, result), _)| summary.add_result(&id, result));
    if log.has_bailed_out {
        run.check(Check::new(
            "run/cut-short",
            Status::CouldNotRun,
            "prove stopped early because a test file bailed out. Run the remaining files",
        ));
    }
    Ok(())
}

fn run_checkout(
    location: &FsLocation,
    checkout: &PjdfstestCheckout,
    options: &PjdfstestOptions,
    summary: &mut PjdfstestSummary<'_>,
    run: &Run,
) -> Result<(), Error> {
    summary.add_heading("pjdfstest", checkout.dir.display());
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
    let kernel = Mutex::new(KernelLogWatch::follow_if_permitted());
    let tested =
        FsUnderTest::with(location, options.timeout.min(running::CALL_TIMEOUT), 0, run, |fs| {
            summary.add_heading(
                "sandbox",
                format!("{} ({})", fs.env.work_dir.display(), fs.env.fs_type),
            );
            let files = sharding::begin(files, checkout, &fs.env, options, summary, run)?;
            running::run_all(fs, files, options, &kernel, summary, run)
        });
    kernel.into_inner().unwrap_or_else(PoisonError::into_inner).report(run);
    tested
}
