//! Tests of `brownout run` and its project file.

use std::fs;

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
    env.run(&["run", "carefull"]).is("COULD-NOT-RUN").says("The nearest is \"careful\"");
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
    fs::write(env.path("brownout.toml"), &file).unwrap();
    env.run(&["run", "heedless", "--profile", "thorough"]).is("PASS");
    fs::write(env.path("brownout.toml"), file + "[scenario.heedless.thorough]\ninject = 'eio'\n")
        .unwrap();
    env.run(&["run", "heedless", "--profile", "thorough"]).is("FAIL");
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
    env.run(&["run"]).is("COULD-NOT-RUN").says("brownout.toml");
    let start = "version = 1\n[scenario.a]\nworkload = 'true'\n";
    for (file, words) in [
        (
            format!("{start}chek = 'x'"),
            "line 4: the key \"chek\" is unknown. The nearest valid key is \"check\"",
        ),
        (
            format!("{start}\nMax_States = 3"),
            "line 5: the key \"Max_States\" is unknown. The nearest valid key is \"max-states\"",
        ),
        (
            format!("{start}[profile.thorough]\ndeep = 2"),
            "line 5: the key \"deep\" is unknown. The nearest valid key is \"depth\"",
        ),
        (format!("{start}[profile.thorogh]"), "The nearest valid key is \"thorough\""),
        (format!("{start}roles.cache = 'x'"), "The nearest valid key is \"derived-cache\""),
        (format!("{start}[scenarios.b]"), "The nearest valid key is \"scenario\""),
        (format!("{start}depth = 9"), "line 4: depth: it must be from 1 to 8"),
        (format!("{start}inject = ['eio', 'fire']"), "line 4: inject: \"fire\" is not one of"),
        (format!("{start}check = 1"), "line 4: check: expected a string, found integer"),
        (format!("{start}serve = 'x'"), "line 2: the scenario \"a\" must have both"),
        (format!("{start}[scenario.'../b']"), "line 4: a scenario's name"),
        (format!("{start}check = "), "line 4"),
        (format!("{start}x = {}", "[".repeat(100_000)), "line 4"),
        (start.replace("= 1", "= 2"), "use a newer brownout"),
        ("version = 1".to_owned(), "there is no scenario"),
        (String::new(), "version = 1"),
    ] {
        fs::write(env.path("brownout.toml"), file).unwrap();
        env.run(&["run"]).is("COULD-NOT-RUN").says(words);
    }
}
