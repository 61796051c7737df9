//! `brownout report` and `brownout verify`: the commands that need only an evidence directory.

use std::path::Path;

use brownout_base::{Check, Status, Verdict};

use crate::Error;
use crate::event::Event;
use crate::evidence::{Evidence, Seal, inspect};
use crate::report::{Log, unfinished};
use crate::reporter::terminal;
use crate::run::{Run, RunOptions, conclude};

/// Shows the run whose evidence is in `dir` again, and returns its verdict.
pub fn report(dir: &Path, mut options: RunOptions) -> Verdict {
    let evidence = match Evidence::open(dir) {
        Ok(evidence) => evidence,
        Err(error) => return Run::execute(options, |_| Err(error)),
    };
    let mut start = evidence.start().clone();
    start.deny_warnings |= options.deny_warnings;
    terminal::print(&Event::Started(start.clone()), None);
    let mut log = log_of(&evidence, |event| terminal::print(event, Some(dir)));
    conclude(&start, &mut log, &mut options.outputs, Some(dir))
}

/// The events of a stored run, each of which is `shown`. One that did not finish could not run.
pub(crate) fn log_of(evidence: &Evidence, mut shown: impl FnMut(&Event)) -> Log {
    let (mut log, unfinished) = (Log::default(), Event::Check(unfinished()));
    let (events, end) = match evidence.events() {
        [events @ .., Event::Finished { .. }] => (events, None),
        events => (events, Some(&unfinished)),
    };
    for event in events.iter().chain(end) {
        shown(event);
        log.push(event);
    }
    log
}

/// Judges whether the evidence in `dir` is as its run left it, whatever that run found.
pub fn verify(dir: &Path, run: &Run) -> Result<(), Error> {
    let Seal::Present { sha256, file_count, changed, added } = inspect(dir)? else {
        return Err(Error::Unsealed(dir.to_owned()));
    };
    let differences = [changed, added].concat();
    run.check(if differences.is_empty() {
        let message = format!("the evidence is intact: all {file_count} files match the manifest");
        Check::new("evidence/intact", Status::Pass, message).note("manifest sha256", sha256)
    } else {
        Check::new(
            "evidence/intact",
            Status::Fail,
            format!("the evidence was changed: {}", differences.join("; ")),
        )
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_evidence_panics_on_its_way_to_a_report() {
        let out = tempfile::tempdir().unwrap();
        for run in ["crash", "soak", "bench"] {
            brownout_testkit::fuzz_file(&format!("{run}/events.jsonl"), |path| {
                let Ok(evidence) = Evidence::open(&path.with_file_name("")) else { return false };
                let [json, junit, html] =
                    ["json", "xml", "html"].map(|name| Some(out.path().join(name)));
                [&json, &junit, &html]
                    .into_iter()
                    .flatten()
                    .for_each(|path| drop(std::fs::remove_file(path)));
                let log = &log_of(&evidence, |_| {});
                let report = crate::report::Report { start: evidence.start(), log, evidence: None };
                crate::Outputs { json, junit, html }.write(&report).is_ok()
            });
        }
        brownout_testkit::fuzz_file(
            "crash/manifest.json",
            |path| matches!(inspect(&path.with_file_name("")), Ok(Seal::Present { changed, .. }) if changed.is_empty()),
        );
    }
}
