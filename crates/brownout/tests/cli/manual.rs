//! Manual pages and shell completions.

use crate::support::*;

fn stdout(lab: &Lab, arguments: &[&str]) -> String {
    let output = lab.command(BROWNOUT).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn pages_and_completions_have_each_command_that_the_help_lists_and_no_hidden_one() {
    let lab = Lab::new();
    let help = stdout(&lab, &["--help"]);
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands: Vec<&str> = listed
        .take_while(|line| !line.is_empty())
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !["", "help"].contains(name))
        .collect();
    assert!(commands.contains(&"crash") && commands.contains(&"completions"), "{help}");

    stdout(&lab, &["__manual", "man/man1"]);
    for command in &commands {
        assert!(lab.read(&format!("man/man1/brownout-{command}.1")).contains(".SH SYNOPSIS"));
    }
    assert!(lab.read("man/man1/brownout-fs-crash.1").contains(r"\-\-max\-states"));
    assert!(!lab.read("man/man1/brownout.1").contains("__"));
    let mut pages = std::fs::read_dir(lab.path("man/man1")).unwrap();
    assert!(pages.all(|page| !page.unwrap().file_name().to_string_lossy().contains("__")));

    for shell in ["bash", "zsh", "fish"] {
        let script = stdout(&lab, &["completions", shell]);
        assert!(commands.iter().all(|command| script.contains(command)), "{shell}");
        assert!(script.contains("max-states"), "{shell}");
        assert!(![" __demo", "'__demo", "\"__demo"].iter().any(|word| script.contains(word)));
    }

    lab.finish(lab.command(BROWNOUT).args(["completions", "csh"])).is("COULD-NOT-RUN").says("fish");
    lab.finish(lab.command(BROWNOUT).args(["__manual", "man/man1/brownout.1"]))
        .is("COULD-NOT-RUN")
        .says("cannot write manual pages");
}
