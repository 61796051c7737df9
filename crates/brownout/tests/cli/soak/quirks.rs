//! Tests of quirks files and fingerprints.

use std::fs;

use super::{NBD_URI, failure_messages, planted};
use crate::snapshot::assert_snapshot;
use crate::support::TestEnv;

fn write_quirk(env: &TestEnv, status: &str, actions: &[&str]) {
    let actions: String = actions.iter().map(|action| format!("action {action}\n")).collect();
    fs::write(
        env.path("brownout.quirks"),
        format!("quirk q\nmatch name=nbd version=2\nbecause It is so.\n{actions}status {status}\n"),
    )
    .unwrap();
}

#[test]
fn a_quirk_excuses_only_when_it_is_confirmed_or_forced() {
    let env = TestEnv::new();
    planted::serve(&env, "no-trim", 2 << 20);
    let soak = |options: &str| env.soak(NBD_URI, &format!("-r 0,1K --operations 50{options}"));
    write_quirk(&env, "reported", &["expect discard EINVAL"]);
    soak("").fails_with(&["matrix/advertised"]).says("Apply it with -k q");
    soak(" -k q").is("PASS").says("q applies. It is so.");
    soak(" -k other").is("COULD-NOT-RUN").snapshot();
    write_quirk(&env, "confirmed", &["warn advertised"]);
    soak("").is("WARN");
    soak(" -K").is("FAIL");
    let with_cr = format!("# A comment\n{}", env.read("brownout.quirks")).replace('\n', "\r");
    fs::write(env.path("brownout.quirks"), with_cr).unwrap();
    soak("").is("WARN");
    write_quirk(&env, "confirmed", &["expect discard EIO"]);
    soak("").is("FAIL");
    write_quirk(&env, "confirmed", &["fly"]);
    soak("").is("COULD-NOT-RUN").snapshot();
}

#[test]
fn commands_that_a_quirk_forbids_are_never_sent_and_count_as_skipped() {
    let env = TestEnv::new();
    let disk = planted::serve(&env, "none", 2 << 20);
    write_quirk(
        &env,
        "confirmed",
        &["skip disc* CMD_UPDATE", "maxxfer 0x2000", "maxinflight 2", "tier 1", "skiptest zero"],
    );
    let ran = env.soak(NBD_URI, "-r 0,4K -Z").is("PASS").says("2 requests in flight");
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
fn a_later_run_is_compared_with_a_saved_fingerprint() {
    let (env, other) = (TestEnv::new(), TestEnv::new());
    planted::serve(&env, "none", 2 << 20);
    planted::serve(&other, "hangs-up", 2 << 20);
    env.soak(NBD_URI, "-r 0,4K -Z --save-fingerprint saved").is("PASS");
    let text = format!(
        "\u{feff}{}",
        env.read("saved").replace('\n', "\r\r\n\r\n").replace("pin ", "PIN ")
    );
    for env in [&env, &other] {
        fs::write(env.path("mailed"), &text).unwrap();
    }
    env.soak(NBD_URI, "-r 0,4K -Z --fingerprint mailed")
        .is("PASS")
        .says("answers matched the fingerprint of nbd 2.0");
    env.soak(NBD_URI, "-r 0,4K --fingerprint mailed").is("COULD-NOT-RUN").snapshot();
    let edited = |from: &str, to: &str| {
        let text = env.read("saved").replace(from, to).replace('\n', "\r");
        fs::write(env.path("edited"), text).unwrap();
        env.soak(NBD_URI, "-r 0,4K -Z --operations 50 --fingerprint edited")
    };
    edited("pin flush", "# flush").fails_with(&["fingerprint/flush"]).snapshot();
    edited("dialects: ", "dialects: structured ").fails_with(&["fingerprint/structured"]);
    edited("dialects: simple", "").fails_with(&["fingerprint/simple"]);
    env.soak(NBD_URI, "-r 0,4K --operations 50 --save-fingerprint fewer").is("PASS");
    env.soak(NBD_URI, "-r 0,4K -Z --operations 50 --fingerprint fewer").is("WARN").snapshot();
    assert_snapshot(&failure_messages(&other.soak(NBD_URI, "-r 0,4K -Z --fingerprint mailed")));
    fs::write(env.path("empty"), "").unwrap();
    env.soak(NBD_URI, "-r 0,4K --fingerprint empty").is("COULD-NOT-RUN").snapshot();
}

#[test]
fn saving_a_fingerprint_replaces_only_another_fingerprint() {
    let env = TestEnv::new();
    planted::serve(&env, "none", 2 << 20);
    let save = |text: &str| {
        fs::write(env.path("file"), text).unwrap();
        env.soak(NBD_URI, "-r 0,8 --operations 50 --exclude * --save-fingerprint file")
    };
    save("#!/bin/sh\n").is("COULD-NOT-RUN");
    assert_eq!(env.read("file"), "#!/bin/sh\n");
    save("# devsoak fingerprint\npin flush = works\n").is("PASS");
    save(&env.read("file")).is("PASS");
}

#[test]
fn a_quirk_cannot_turn_wrong_data_into_a_warning() {
    let env = TestEnv::new();
    planted::serve(&env, "lost-rewrite", 2 << 20);
    write_quirk(&env, "confirmed", &["warn payload"]);
    env.soak(NBD_URI, "-r 0,1K").fails_with(&["data/stale-generation"]).says("Only --expect");
}
