//! `brownout pjdfstest`: runs a built checkout of pjdfstest, or reads a saved log of a run, and
//! classifies the failures by three manifests of known failures.

mod checkout;
mod file_run;
mod manifest;
mod prove;
mod running;
mod self_test;
mod sharding;
mod summary;
mod tap;

use std::path::Path;
use std::time::Duration;

use brownout_base::Status;
use brownout_block::KernelLogWatch;
use brownout_report::Run;

use self::checkout::PjdfstestCheckout;
use self::manifest::FailureManifests;
pub use self::sharding::merge_pjdfstest;
use self::summary::PjdfstestSummary;
use crate::selection::SkipReason;
use crate::workspace::FsUnderTest;
use crate::{
    Error, FsLocation, IdSelection, KnownFailureSkipMode, PjdfstestOptions, PjdfstestResultSource,
};

const MAX_LOG_MIB: u64 = 256;
/// The time limit for brownout's own calls on the filesystem.
const CALL_TIMEOUT: Duration = Duration::from_secs(20);

/// Runs `brownout pjdfstest`, and reports the results to `run`.
pub fn pjdfstest(options: &PjdfstestOptions, run: &Run) -> Result<(), Error> {
    let manifests = FailureManifests::load(&options.manifests)?;
    let mut summary = PjdfstestSummary::new(&manifests, run);
    // Overwrite the summary file first, so that an earlier run's summary is never mistaken for
    // ours.
    write_summary(options, "verdict: the run did not finish")?;
    match &options.source {
        PjdfstestResultSource::SelfTest => {
            self_test::run(run);
            return Ok(());
        }
        PjdfstestResultSource::ProveLog(path) => read_log(path, options, &mut summary, run)?,
        PjdfstestResultSource::Run(location, checkout) => {
            let Some(checkout) = PjdfstestCheckout::inspect(checkout.as_deref(), run)? else {
                return Ok(());
            };
            run_checkout(location, &checkout, options, &mut summary, run)?;
        }
    }
    write_summary(options, &summary.finish())
}

fn write_summary(options: &PjdfstestOptions, text: &str) -> Result<(), Error> {
    let Some(path) = &options.summary_file else { return Ok(()) };
    Ok(std::fs::write(path, format!("{text}\n")).map_err(brownout_report::Error::writing(path))?)
}

/// Removes the `files` that are not selected. `--include` applies first, then `--exclude`, then the
/// profile.
fn select<T>(
    files: &mut Vec<T>,
    id_of: fn(&T) -> &str,
    profile: KnownFailureSkipMode,
    selection: &IdSelection,
    summary: &mut PjdfstestSummary<'_>,
) -> Result<(), Error> {
    let all: Vec<String> = files.iter().map(|file| id_of(file).to_owned()).collect();
    let filter = selection.filter()?;
    let (mut include, mut exclude, mut listed) = (0, 0, 0);
    files.retain(|file| {
        let id = id_of(file);
        match filter.skip_reason(id) {
            Some(SkipReason::NotIncluded) => include += 1,
            Some(SkipReason::Excluded) => exclude += 1,
            None if profile == KnownFailureSkipMode::Smoke && summary.is_in_a_manifest(id) => {
                listed += 1
            }
            None => return true,
        }
        summary.leave_out(id);
        false
    });
    let reasons = format!("include={include} exclude={exclude} profile={listed}");
    if files.is_empty() {
        return Err(Error::NothingSelected(format!("{} files (skipped by {reasons})", all.len())));
    }
    selection.warn_unmatched(&all.iter().map(String::as_str).collect::<Vec<_>>(), summary.run);
    summary.add_heading("profile", profile.name());
    summary.add_heading("selected", format!("{} / {} test files", files.len(), all.len()));
    summary.add_heading("skipped by", reasons);
    Ok(())
}

fn read_log(
    path: &Path,
    options: &PjdfstestOptions,
    summary: &mut PjdfstestSummary<'_>,
    run: &Run,
) -> Result<(), Error> {
    let mut log =
        prove::read(&String::from_utf8_lossy(&brownout_report::read_bytes(path, MAX_LOG_MIB)?))
            .map_err(|cause| Error::ProveLog { path: path.to_owned(), cause })?;
    summary.add_heading("prove log", path.display());
    summary.is_whole_suite = false;
    // The files have already run, so the smoke profile would save no time.
    select(&mut log.files, |(id, _)| id, KnownFailureSkipMode::Full, &options.selection, summary)?;
    summary.add_heading("prove summary", log.totals.join("; "));
    if !log.is_verbose {
        let caution = "without `prove -v`, a test file that tested nothing can appear to pass";
        summary.add_heading("caution", caution);
    }
    for (id, result) in log.files {
        summary.add_result(&id, result);
    }
    if log.has_bailed_out {
        let message = "prove stopped early because a test file bailed out. Run the remaining files";
        run.simple_check("run/cut-short", Status::CouldNotRun, message);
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
    let mut files: Vec<_> = checkout.files.iter().collect();
    select(&mut files, |file| &file.id, options.profile, &options.selection, summary)?;
    let mut kernel = KernelLogWatch::follow_if_permitted();
    let tested = FsUnderTest::with(location, options.timeout.min(CALL_TIMEOUT), 0, run, |fs| {
        let sandbox = format!("{} ({})", fs.env.work_dir.display(), fs.env.fs_type);
        summary.add_heading("sandbox", sandbox);
        let files = sharding::begin(files, checkout, &fs.env, options, summary, run)?;
        running::run_all(fs, files, options, &mut kernel, summary, run)
    });
    kernel.report(run);
    tested
}
