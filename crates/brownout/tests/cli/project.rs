//! `brownout run` and its project file.

use std::fs;

use crate::support::{CHECK, Lab, NO_DIRECTORY_SYNC, SAFE, SETUP};

fn project() -> Lab {
    let lab = Lab::new();
    lab.script("check", CHECK);
    lab.script("save", "[ \"$WAY\" ] && eval \"$WAY\"");
    let scenario = |name: &str, way: &str| {
        format!(
            "[scenario.{name}]\nsetup = '{SETUP}'\nworkload = ['./save']\ncheck = './check'\nenv.WAY = '{way}'\n"
        )
    };
    let scenarios = [
        scenario("careful", &format!("set -e; {SAFE}")),
        scenario("hasty", NO_DIRECTORY_SYNC),
        scenario("heedless", SAFE),
    ];
    fs::write(lab.path("brownout.toml"), format!("version = 1\n{}", scenarios.concat())).unwrap();
    lab
}

#[test]
fn every_scenario_runs_under_its_name_and_replays() {
    let lab = project();
    lab.run(&["run", "--evidence", "evidence"]).finds(&["crash/hasty/lost-rename/f"]);
    lab.run(&["verify", "evidence"]).is("PASS");
    lab.run(&["replay", "evidence", "1"]).finds(&["crash/hasty/lost-rename/f"]);
    lab.run(&["crash", "--trace", "evidence/heedless", "--inject", "enospc"]).is("FAIL");
    lab.run(&["run", "carefull"]).is("COULD-NOT-RUN").says("The nearest is \"careful\"");
}

#[test]
fn the_thorough_profile_injects_faults_unless_the_file_says_otherwise() {
    let lab = project();
    lab.run(&["run", "careful", "heedless"]).is("PASS");
    lab.run(&["run", "careful", "--profile", "thorough"])
        .is("PASS")
        .says("faults into the workload");
    lab.run(&["run", "heedless", "--profile", "thorough"]).is("FAIL");
    let file = lab.read("brownout.toml") + "[profile.thorough]\ninject = []\n";
    fs::write(lab.path("brownout.toml"), &file).unwrap();
    lab.run(&["run", "heedless", "--profile", "thorough"]).is("PASS");
    fs::write(lab.path("brownout.toml"), file + "[scenario.heedless.thorough]\ninject = 'eio'\n")
        .unwrap();
    lab.run(&["run", "heedless", "--profile", "thorough"]).is("FAIL");
}

#[test]
fn a_scenario_that_cannot_run_does_not_hide_the_others_and_one_left_out_is_not_stale() {
    let lab = project();
    fs::create_dir(lab.path("elsewhere")).unwrap();
    let file = lab.read("brownout.toml").replacen("['./save']", "'false'", 1).replace("./", "../");
    fs::write(lab.path("elsewhere/p.toml"), format!("\u{feff}{}", file.replace('\n', "\r\n\r\n")))
        .unwrap();
    let ran =
        lab.run(&["run", "--config", "elsewhere/p.toml"]).finds(&["crash/hasty/lost-rename/f"]);
    assert_eq!(ran.ids("could-not-run"), ["crash/careful/error"]);

    fs::write(
        lab.path("known.toml"),
        "version = 1\n[[expect]]\nid = 'crash/hasty/*'\nreason = 'known'\n",
    )
    .unwrap();
    lab.run(&["run", "--expect", "known.toml"]).is("PASS");
    lab.run(&["run", "careful", "--expect", "known.toml"]).is("PASS");
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let lab = Lab::new();
    lab.run(&["run"]).is("COULD-NOT-RUN").says("brownout.toml");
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
        fs::write(lab.path("brownout.toml"), file).unwrap();
        lab.run(&["run"]).is("COULD-NOT-RUN").says(words);
    }
}
