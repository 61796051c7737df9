//! Tests of `brownout run` and its project file.

use std::fs;

use crate::snapshot::assert_snapshot;
use crate::support::{CHECK, NO_DIRECTORY_SYNC, SAFE_SAVE, SETUP, TestEnv};

fn project() -> TestEnv {
    let env = TestEnv::new();
    env.script("check", CHECK);
    env.script("save", "[ \"$WAY\" ] && eval \"$WAY\"");
    let scenario = |name: &str, way: &str| {
        format!(
            "[scenario.{name}]\nsetup = '{SETUP}'\nworkload = ['./save']\ncheck = './check'\nenv.WAY = '{way}'\n"
        )
    };
    let scenarios = [
        scenario("careful", &format!("set -e; {SAFE_SAVE}")),
        scenario("hasty", NO_DIRECTORY_SYNC),
        scenario("heedless", SAFE_SAVE),
    ];
    fs::write(env.path("brownout.toml"), format!("version = 1\n{}", scenarios.concat())).unwrap();
    env
}

#[test]
fn every_scenario_runs_under_its_name_and_replays() {
    let env = project();
    env.run(&["run", "--evidence", "evidence"]).fails_with(&["crash/hasty/lost-rename/f"]);
    env.run(&["verify", "evidence"]).is("PASS");
    env.run(&["replay", "evidence", "1"]).fails_with(&["crash/hasty/lost-rename/f"]);
    env.run(&["crash", "--trace", "evidence/heedless", "--inject", "enospc"]).is("FAIL");
    env.run(&["run", "carefull"]).is("COULD-NOT-RUN").snapshot();
}

#[test]
fn the_thorough_profile_injects_faults_unless_the_file_says_otherwise() {
    let env = project();
    env.run(&["run", "careful", "heedless"]).is("PASS");
    env.run(&["run", "careful", "--profile", "thorough"])
        .is("PASS")
        .says("faults into the workload");
    env.run(&["run", "heedless", "--profile", "thorough"]).is("FAIL");
    let file = env.read("brownout.toml") + "[profile.thorough]\ninject = []\n";
    fs::write(env.path("brownout.toml"), file).unwrap();
    env.run(&["run", "heedless", "--profile", "thorough"]).is("PASS");
}

#[test]
fn a_broken_scenario_does_not_stop_others_and_an_unselected_one_is_not_stale() {
    let env = project();
    fs::create_dir(env.path("elsewhere")).unwrap();
    let file = env.read("brownout.toml").replacen("['./save']", "'false'", 1).replace("./", "../");
    fs::write(env.path("elsewhere/p.toml"), format!("\u{feff}{}", file.replace('\n', "\r\n\r\n")))
        .unwrap();
    let ran = env
        .run(&["run", "--config", "elsewhere/p.toml"])
        .fails_with(&["crash/hasty/lost-rename/f"]);
    assert_eq!(ran.ids("could-not-run"), ["crash/careful/error"]);

    fs::write(
        env.path("known.toml"),
        "version = 1\n[[expect]]\nid = 'crash/hasty/*'\nreason = 'known'\n",
    )
    .unwrap();
    env.run(&["run", "--expect", "known.toml"]).is("PASS");
    env.run(&["run", "careful", "--expect", "known.toml"]).is("PASS");
}

#[test]
fn a_project_file_error_gives_its_line_number() {
    let env = TestEnv::new();
    let mut errors = vec![env.run(&["run"]).is("COULD-NOT-RUN").problems()];
    let start = "version = 1\n[scenario.a]\nworkload = 'true'\n";
    let mistakes = [
        "chek = 'x'",
        "\nMax_States = 3",
        "[profile.thorough]\ndeep = 2",
        "[profile.thorogh]",
        "[profile.quick.thorough]",
        "roles.cache = 'x'",
        "[scenarios.b]",
        "depth = 9",
        "timeout = 0",
        "inject = ['eio', 'fire']",
        "check = 1",
        "only-paths = 1",
        "env.'a=b' = 'c'",
        "serve = 'x'",
        "[scenario.'../b']",
        "[scenario.b]",
        "check = ",
        &format!("x = {}", "[".repeat(100_000)),
    ];
    let files = mistakes.map(|mistake| format!("{start}{mistake}"));
    for file in files.into_iter().chain([start.replace("= 1", "= 2"), String::new()]) {
        fs::write(env.path("brownout.toml"), file).unwrap();
        errors.push(env.run(&["run"]).is("COULD-NOT-RUN").problems());
    }
    assert_snapshot(&errors.join("\n"));
}

#[test]
fn run_and_gate_accept_the_same_file_without_a_version() {
    let env = TestEnv::new();
    let file = "[scenario.a]\nworkload = 'echo a > t; sync t; mv t f; sync .'\n\
                [[gate]]\nname = 'g'\nrun = 'true'\ncontrol = 'false'\n";
    fs::write(env.path("brownout.toml"), file).unwrap();
    env.run(&["run"]).is("PASS");
    env.run(&["gate"]).is("PASS");
}
