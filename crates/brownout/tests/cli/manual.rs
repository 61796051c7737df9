//! Tests of the man pages and shell completions.

use crate::snapshot::assert_snapshot;
use crate::support::*;

fn stdout(env: &TestEnv, arguments: &[&str]) -> String {
    let output = env.command(BROWNOUT).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn man_pages_and_completions_have_every_visible_command_and_no_hidden_command() {
    let env = TestEnv::new();
    let help = stdout(&env, &["--help"]);
    assert_snapshot(&help);
    let listed = help.lines().take_while(|line| *line != "Options:");
    let commands: Vec<&str> =
        listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next()).collect();

    stdout(&env, &["__manual", "man/man1"]);
    for command in &commands {
        assert!(env.read(&format!("man/man1/brownout-{command}.1")).contains(".SH SYNOPSIS"));
    }
    // The help lists its commands by group, so check that no command is missing from the groups.
    let main_page = env.read("man/man1/brownout.1");
    assert_eq!(main_page.matches("\nbrownout\\-").count(), commands.len(), "{main_page}");
    assert!(env.read("man/man1/brownout-fs-crash.1").contains(r"\-\-max\-states"));
    assert!(!main_page.contains("__"));
    let mut pages = std::fs::read_dir(env.path("man/man1")).unwrap();
    assert!(pages.all(|page| !page.unwrap().file_name().to_string_lossy().contains("__")));

    for shell in ["bash", "zsh", "fish"] {
        let script = stdout(&env, &["completions", shell]);
        assert!(commands.iter().all(|command| script.contains(command)), "{shell}");
        assert!(script.contains("max-states"), "{shell}");
        assert!(![" __demo", "'__demo", "\"__demo"].iter().any(|word| script.contains(word)));
    }

    env.run_command(env.command(BROWNOUT).args(["completions", "csh"]))
        .is("COULD-NOT-RUN")
        .says("fish");
    env.run_command(env.command(BROWNOUT).args(["__manual", "man/man1/brownout.1"]))
        .is("COULD-NOT-RUN")
        .says("cannot write manual pages");
}
