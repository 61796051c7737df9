//! `pjdfstest --self-test`: runs the log parser and the manifests on input whose results are known.

use brownout_base::{Check, Status};
use brownout_report::Run;

use super::manifest::{BUCKETS, FailureManifests, parse};
use super::prove;
use super::tap::TestFileResult;

const LOG: &str = "\
/src/tests/link/00.t ..... \n1..2\nok 1\nnot ok 2 - tried 'link a b', expected 0, got EPERM\nFailed 1/2 subtests
/src/tests/rename/12.t ... \n1..3\nok 1\nFailed 2/3 subtests
/src/tests/chown/05.t .... \n1..2\nok 1\nok 2\nDubious, test returned 1 (wstat 256, 0x100)\nAll 2 subtests passed
/src/tests/open/02.t ..... \n1..2\nnot ok 1\nok 2\nFailed 1/2 subtests
/src/tests/link/01.t ..... \n1..2\nok 1\nnot ok 2 # TODO later\nok
/src/tests/chflags/00.t .. \n1..1\nok 1\nok

Test Summary Report
-------------------
/src/tests/link/00.t   (Wstat: 0 Tests: 2 Failed: 1)\n  Failed test:  2
/src/tests/rename/12.t (Wstat: 0 Tests: 1 Failed: 0)\n  Parse errors: Bad plan.  You planned 3 tests but ran 1.
/src/tests/chown/05.t  (Wstat: 256 (exited 1) Tests: 2 Failed: 0)\n  Non-zero exit status: 1
/src/tests/open/02.t   (Wstat: 0 Tests: 2 Failed: 1)\n  Failed test:  1
Files=6, Tests=10,  1 wallclock secs
Result: FAIL
";
/// `link/00.t` is in two manifests, to verify that the first takes precedence.
const MANIFESTS: [&str; 3] = [
    "# no hard links\nlink/*\n",
    "# its set-up makes a link\nrename/12.t\nlink/00.t\n",
    "# it changes user\nchown/0[3-5].t\n",
];
const EXPECTED: [(&str, &str); 6] = [
    ("link/00.t", BUCKETS[0]),
    ("rename/12.t", BUCKETS[1]),
    ("chown/05.t", BUCKETS[2]),
    ("open/02.t", "unexpected fails"),
    ("link/01.t", "passed"),
    ("chflags/00.t", "tested nothing"),
];

pub(super) fn run(run: &Run) {
    let entries =
        (0..3).flat_map(|bucket| parse(MANIFESTS[bucket], bucket, "built-in").unwrap_or_default());
    let manifests = FailureManifests::new(Vec::new(), entries.collect());
    let files = prove::read(LOG).map(|log| log.files).unwrap_or_default();
    for (id, wanted) in EXPECTED {
        let got = match files.iter().find(|(file, _)| file == id).map(|(_, result)| result) {
            Some(TestFileResult::Failed { .. }) => {
                manifests.first_match(id).map_or("unexpected fails", |entry| BUCKETS[entry.bucket])
            }
            Some(TestFileResult::Passed(_)) => "passed",
            Some(TestFileResult::Skipped(_)) => "tested nothing",
            Some(TestFileResult::Unjudged(_)) | None => "not read",
        };
        let (status, message) = if got == wanted {
            (Status::Pass, format!("{id} is classified as: {got}"))
        } else {
            (Status::Fail, format!("{id}: expected {wanted}, got {got}"))
        };
        run.check(Check::new(format!("self-test/{id}"), status, message));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_corrupt_log_or_manifest_does_not_cause_a_panic() {
        brownout_testkit::fuzz(LOG, |text| prove::read(text).is_ok());
        brownout_testkit::fuzz(&MANIFESTS.concat(), |text| parse(text, 0, "m").is_ok());
        let tap = "1..3 # why\nok 1 - a\nnot ok 2 # TODO b\nok 3 # skip\n";
        brownout_testkit::fuzz(tap, |text| {
            matches!(
                super::super::tap::TapParser::read(text).result(None),
                TestFileResult::Passed(_)
            )
        });
    }
}
