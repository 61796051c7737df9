#[path = "../../../model/tests/model/oracle.rs"]
mod oracle;
#[allow(dead_code, reason = "the model's tests use the rest")]
#[path = "../../../model/tests/model/script.rs"]
mod script;

use brownout_model::{PersistenceModel, Timeline};

use self::oracle::{findings, is_saved, three_saves};
use super::{DamageDetection, FindingText, explain};

#[test]
fn each_kind_of_cause_has_a_headline_an_excerpt_and_a_fix() {
    let mut lines = Vec::new();
    for steps in [
        "create t; write t 0 X 600; fsync t; rename t f; ack",
        "create t; write t 0 X 300; write t 300 X 300; rename t f; ack",
        "create t; write t 0 X 600; fsync t; ack; rename t f; fsync .",
        "truncate f 0; write f 0 X 600; fsync f; ack",
        "write f 0 X 600; ack",
    ] {
        let script = three_saves(steps);
        let timeline = Timeline::new(script::trace(&script)).unwrap();
        let found = findings(&script, PersistenceModel::Posix, is_saved);
        lines.push(format!("# {steps}"));
        for finding in &found {
            let FindingText { headline, excerpt, fix_text, possible_on, .. } =
                explain(&timeline, finding, &found, DamageDetection::Undetected);
            lines.push(headline);
            lines.extend(excerpt);
            lines.push(format!("  fix: {fix_text}\n  possible on: {possible_on}\n"));
        }
    }
    insta::assert_snapshot!(lines.join("\n"));
}
