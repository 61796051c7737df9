//! Quirks and fingerprints.

use std::fs;

use super::{NBD, planted};
use crate::support::Lab;

fn quirk(lab: &Lab, status: &str, actions: &[&str]) {
    let actions: String = actions.iter().map(|action| format!("action {action}\n")).collect();
    fs::write(
        lab.path("brownout.quirks"),
        format!("quirk q\nmatch name=nbd version=2\nbecause It is so.\n{actions}status {status}\n"),
    )
    .unwrap();
}

#[test]
fn a_quirk_excuses_only_when_it_is_confirmed_or_forced() {
    let lab = Lab::new();
    planted::serve(&lab, "no-trim", 2 << 20);
    let soak = |options: &str| lab.soak(NBD, &format!("-r 0,1K --operations 200{options}"));
    quirk(&lab, "reported", &["expect discard EINVAL"]);
    soak("").finds(&["matrix/advertised"]).says("Apply it with -k q");
    soak(" -k q").is("PASS").says("q applies. It is so.");
    soak(" -k other").is("COULD-NOT-RUN").says("no quirk has that id");
    quirk(&lab, "confirmed", &["warn advertised"]);
    soak("").is("WARN");
    soak(" -K").is("FAIL");
    let with_cr = format!("# A comment\n{}", lab.read("brownout.quirks")).replace('\n', "\r");
    fs::write(lab.path("brownout.quirks"), with_cr).unwrap();
    soak("").is("WARN");
    quirk(&lab, "confirmed", &["expect discard EIO"]);
    soak("").is("FAIL");
    quirk(&lab, "confirmed", &["fly"]);
    soak("").is("COULD-NOT-RUN").says("line 4");
}

#[test]
fn what_a_quirk_forbids_is_never_sent_and_is_counted() {
    let lab = Lab::new();
    let disk = planted::serve(&lab, "none", 2 << 20);
    quirk(
        &lab,
        "confirmed",
        &["skip disc* CMD_UPDATE", "maxxfer 0x2000", "maxinflight 2", "tier 1", "skiptest zero"],
    );
    let ran = lab.soak(NBD, "-r 0,4K -Z").is("PASS").says("2 requests in flight");
    for id in
        ["command/discard", "command/flush", "matrix/zero", "matrix/past-end", "matrix/random-cmd"]
    {
        assert!(ran.ids("skipped").contains(&id), "{id}");
    }
    assert_eq!(ran.count("tests_skipped_count"), ran.ids("skipped").len() as u64);
    for &(command, _, offset, len) in &disk.lock().unwrap().requests {
        assert!(
            matches!(command, 0 | 1 | 6) && len <= 0x2000 && offset < 2 << 20,
            "{command} {offset} {len}"
        );
    }
}

#[test]
fn a_fingerprint_holds_a_later_run_to_its_answers() {
    let (lab, other) = (Lab::new(), Lab::new());
    planted::serve(&lab, "none", 2 << 20);
    planted::serve(&other, "hangs-up", 2 << 20);
    lab.soak(NBD, "-r 0,4K -Z --save-fingerprint saved").is("PASS");
    let text = format!(
        "\u{feff}{}",
        lab.read("saved").replace('\n', "\r\r\n\r\n").replace("pin ", "PIN ")
    );
    [&lab, &other].into_iter().for_each(|lab| fs::write(lab.path("mailed"), &text).unwrap());
    lab.soak(NBD, "-r 0,4K -Z --fingerprint mailed")
        .is("PASS")
        .says("answers as in the fingerprint of nbd 2.0");
    lab.soak(NBD, "-r 0,4K --fingerprint mailed").is("COULD-NOT-RUN").says("random-cmd");
    let edited = |from: &str, to: &str| {
        let text = lab.read("saved").replace(from, to).replace('\n', "\r");
        fs::write(lab.path("edited"), text).unwrap();
        lab.soak(NBD, "-r 0,4K -Z --operations 50 --fingerprint edited")
    };
    edited("pin flush", "# flush").finds(&["fingerprint/flush"]).says("now has flush");
    edited("dialects: ", "dialects: structured ").finds(&["fingerprint/structured"]);
    edited("dialects: simple", "").finds(&["fingerprint/simple"]);
    lab.soak(NBD, "-r 0,4K --operations 50 --save-fingerprint fewer").is("PASS");
    lab.soak(NBD, "-r 0,4K -Z --operations 50 --fingerprint fewer").is("WARN").says("random-cmd");
    other
        .soak(NBD, "-r 0,4K -Z --fingerprint mailed")
        .is("FAIL")
        .says("past-end.simple is disconnect, and was EINVAL");
    fs::write(lab.path("empty"), "").unwrap();
    lab.soak(NBD, "-r 0,4K --fingerprint empty").is("COULD-NOT-RUN").says("is no fingerprint");
}

#[test]
fn a_quirk_cannot_turn_wrong_data_into_a_warning() {
    let lab = Lab::new();
    planted::serve(&lab, "lost-rewrite", 2 << 20);
    quirk(&lab, "confirmed", &["warn payload"]);
    lab.soak(NBD, "-r 0,1K").finds(&["data/stale-generation"]).says("Only --expect");
}
