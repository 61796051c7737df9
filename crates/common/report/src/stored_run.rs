//! `brownout report` and `brownout verify`: the commands that need only an evidence directory.

use std::path::Path;

use brownout_base::{Check, Status, Verdict};

use crate::Error;
use crate::event::StoredEvent;
use crate::event_log::{EventLog, unfinished_check};
use crate::evidence::{Evidence, SealStatus, verify_seal};
use crate::reporter::terminal;
use crate::run::{Run, RunOptions, write_reports_and_verdict};

/// Prints and writes the reports of the run stored in `dir`, and returns that run's verdict.
pub fn report(dir: &Path, mut options: RunOptions) -> Verdict {
    let evidence = match Evidence::open(dir) {
        Ok(evidence) => evidence,
        Err(error) => return Run::execute(options, |_| Err(error)),
    };
    let mut header = evidence.header().clone();
    header.deny_warnings |= options.deny_warnings;
    terminal::print(&StoredEvent::Started(header.clone()), None);
    let mut log = load_event_log(&evidence, |event| terminal::print(event, Some(dir)));
    write_reports_and_verdict(&header, &mut log, &mut options.outputs, Some(dir))
}

/// Builds the event log of a stored run, calling `on_event` for each event. An unfinished run gets
/// a could-not-run check at the end.
pub(crate) fn load_event_log(
    evidence: &Evidence,
    mut on_event: impl FnMut(&StoredEvent),
) -> EventLog {
    let (mut log, unfinished) = (EventLog::default(), StoredEvent::Check(unfinished_check()));
    let (events, end) = match evidence.events() {
        [events @ .., StoredEvent::Finished { .. }] => (events, None),
        events => (events, Some(&unfinished)),
    };
    for event in events.iter().chain(end) {
        on_event(event);
        log.push(event);
    }
    log
}

/// Checks that the files in `dir` still match their manifest. The stored run's verdict is ignored.
pub fn verify(dir: &Path, run: &Run) -> Result<(), Error> {
    let SealStatus::Present { sha256, file_count, changed, added } = verify_seal(dir)? else {
        return Err(Error::Unsealed(dir.to_owned()));
    };
    let differences = [changed, added].concat();
    let id = "evidence/intact";
    if differences.is_empty() {
        let message = format!("the evidence is intact: all {file_count} files match the manifest");
        run.check(Check::new(id, Status::Pass, message).note("manifest sha256", sha256));
    } else {
        let message = format!("the evidence was changed: {}", differences.join("; "));
        run.simple_check(id, Status::Fail, message);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reporting_damaged_evidence_never_panics() {
        let out = tempfile::tempdir().unwrap();
        for run in ["crash", "soak", "bench"] {
            brownout_testkit::fuzz_file(&format!("{run}/events.jsonl"), |path| {
                let Ok(evidence) = Evidence::open(&path.with_file_name("")) else { return false };
                let [json, junit, html] =
                    ["json", "xml", "html"].map(|name| Some(out.path().join(name)));
                for path in [&json, &junit, &html].into_iter().flatten() {
                    drop(std::fs::remove_file(path));
                }
                let log = &load_event_log(&evidence, |_| {});
                let report =
                    crate::event_log::RunReport { header: evidence.header(), log, evidence: None };
                crate::ReportPaths { json, junit, html }.write(&report).is_ok()
            });
        }
        brownout_testkit::fuzz_file(
            "crash/manifest.json",
            |path| matches!(verify_seal(&path.with_file_name("")), Ok(SealStatus::Present { changed, .. }) if changed.is_empty()),
        );
    }
}
