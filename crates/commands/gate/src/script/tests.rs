//! Runs scripts with and without probes, under each installed shell.

use std::process::Command;

use brownout_base::{Rng, Seed};

use super::*;

const ANY: ScriptFailureScope<'static> = ScriptFailureScope::AnyStatement;

struct ScriptRun {
    /// The shell's exit status and stdout.
    visible: (Option<i32>, String),
    dropped: Option<IgnoredFailure>,
}

/// Runs `script` in a directory with the files `a` and `bad`. Without a `policy`, no probes are
/// inserted.
fn run(shell: &str, script: &str, policy: Option<ScriptFailureScope<'_>>) -> ScriptRun {
    let dir = tempfile::Builder::new().prefix("it's a dir").tempdir().unwrap();
    fs::write(dir.path().join("a"), "ok\n").unwrap();
    fs::write(dir.path().join("bad"), "bad\n").unwrap();
    let probed = policy.map(|it| ProbedScript::new(script, it, dir.path()).expect(script));
    let text = probed.as_ref().map_or(script, |probed| &probed.text);
    let mut command = Command::new(shell);
    command.args(["-c", text, "sh", "a", "b"]).current_dir(&dir).env("LC_ALL", "C");
    let (output, log) = (command.output().unwrap(), dir.path().join("output"));
    fs::write(&log, &output.stderr).unwrap();
    ScriptRun {
        visible: (output.status.code(), String::from_utf8(output.stdout).unwrap()),
        dropped: probed.and_then(|probed| probed.ignored_failure(&log).unwrap()),
    }
}

fn shells() -> impl Iterator<Item = &'static str> {
    let is_installed = |name: &&str| brownout_sys::find_program(name.as_ref(), ".".as_ref());
    ["sh", "bash"].into_iter().filter(move |name| is_installed(name).is_some())
}

/// Asserts that each script behaves the same with and without probes, and is classified as
/// `expected`.
fn assert_all(expected: &str, scripts: &[&str]) {
    for (script, shell) in scripts.iter().flat_map(|it| shells().map(move |shell| (it, shell))) {
        let ran = run(shell, script, Some(ANY));
        assert_eq!(ran.visible, run(shell, script, None).visible, "{shell}: {script}");
        let classification = match ran.dropped {
            _ if ran.visible.0 != Some(0) => "fails by itself",
            None => "passes",
            Some(IgnoredFailure { advice: None, .. }) => "drops a failure",
            Some(_) => "ambiguous",
        };
        assert_eq!(classification, expected, "{shell}: {script}");
    }
}

#[test]
fn a_script_that_fails_under_plain_sh_still_fails() {
    assert_all(
        "fails by itself",
        &[
            "dirty() { diff a bad | grep -q '^>'; }; if dirty; then exit 1; fi; grep -qx ok a",
            "grep -qx ok a || exit 1; diff a bad | grep -q '^>' && exit 1 || exit 0",
            "set +e; diff a bad | grep -q '^>'; [ $? -eq 0 ] && exit 1; exit 0",
            "! yes | grep -q y",
            "false; status=$?; echo cleaned; exit $status",
            "test a = b && echo c",
        ],
    );
}

#[test]
fn a_clearly_dropped_failure_is_found() {
    assert_all(
        "drops a failure",
        &[
            "false\ntrue",
            "false; echo $?",
            "! true\n! false",
            "true && false\ntrue",
            "sh -c 'exit 3' | cat | cat",
            "true | false 2>&1 |\n cat # comment\ntrue",
            "false | cat || exit 4",
            "false | head -n 1 && true",
            "set -e; { false; true; } | cat",
            "set +e; false; set -e; false | cat",
            "for f; do ! test $f = a; done",
            "for f in a b; do test $f = b | cat; done; true",
            "for f in bad a; do grep -qx ok $f; done && echo fine",
            "for f in bad a; do grep -qx ok $f; done || exit 1",
            "while read -r f; do :; done <missing; true",
            "f() { ! true; true; }; f",
            "f() { false; true; }; for check in f; do $check; done",
            "check() { grep -qx ok bad; grep -qx ok a; }; check || exit 1",
            "(grep -qx ok bad; grep -qx ok a) || exit 1",
            "{ grep -qx ok bad; grep -qx ok a; } 2>&1 | tee /dev/null && echo fine",
            "grep -qx ok bad & grep -qx ok a; wait",
            "if true; then false | cat; fi",
            "case a in (b) ;; a|c) ! true; true;; esac",
            "echo x | while read -r f; do exit 1; done; true",
            "x=$(false); true",
            "n=$(grep -c TODO missing); true",
            "echo Broken pipe >&2; false | cat",
            "grep -q x <<'E' | cat\n' ) \"\nE\ntrue",
        ],
    );
}

#[test]
fn a_failure_that_may_be_a_condition_is_ambiguous() {
    assert_all(
        "ambiguous",
        &[
            "false && true\ntrue",
            "grep -qx ok bad && echo fine; grep -qx ok a",
            "for f in bad a; do grep -qx ok $f && echo fine; done",
            "check() { false; true; }; if ! check; then exit 1; fi",
            "f() { false | cat; }; f || true; f",
            "false | cat; status=$?; exit $status",
            "log() { [ -n '' ] && echo \"$1\"; }; log start; true",
            "out=$(false); test -z \"$out\"",
            "sh -c 'trap \"\" PIPE; while echo x; do :; done 2>&-; exit 1' | grep -q x",
        ],
    );
}

#[test]
fn a_script_that_handles_its_failures_passes() {
    assert_all(
        "passes",
        &[
            "yes | head -n 1; yes | grep -q y",
            "(trap '' PIPE; yes) | grep -q y",
            "seq 200000 | xargs -n 100 echo | head -n 1",
            "! true | false\n! grep x /dev/null | grep -v y; echo end",
            "if false | cat; then echo a; elif ! true; then echo b; else echo c; fi",
            "dirty() { diff a bad | grep -q '^>'; }; if dirty; then echo dirty; fi",
            "false || true; false | cat || true; { false || true; } | wc -l",
            "g() { false; true; }; f() { g; true; }; f || true",
            "false; test $? = 1",
            "set +e; false; ! true; false | cat; echo end",
            "set +e; grep -v ok a | wc -l | grep -qx 0",
            "n=$(grep -c TODO a); [ \"$n\" -eq 0 ]",
            "if true; then n=$(grep -c TODO a); fi; true",
            "sleep 600 & kill $!; wait $!; true",
            "trap 'false; true' EXIT; grep -qx ok a",
            "clean() { false; true; }; trap clean EXIT; grep -qx ok a",
            "[ -n '' ] && export X=1; [ -f .env ] && . ./.env; true",
            "grep -q bad a && { rc=1; echo bad; }; true",
            "if true; then [ -n '' ] && X=1; fi; true",
            "grep -q x /dev/null && exit 1\nfalse && { echo bad; exit 1; }; false && bad=1; echo end",
            "die() { echo $1; exit 1; }\nfalse && die bad\necho end",
            "for f; do test $f = c && exit 1; done; echo end",
            "for f do test $f = a && continue; echo $f; done | sort",
            "test \"$(grep x /dev/null | wc -l)\" = 0; n=`false | wc -l`; echo $n",
            "while ! true; do :; done; until true; do :; done; true & wait",
            "sleep 600 & kill -KILL $!; wait",
            "echo 'a | b' \"c; ${x:-d}\" \\| $(( (1|2) << 1 )) $(case a in a) echo ')';; esac) a#b | cat",
            "cat <<-E | cat; cat <<F\n\t! a | b\n\tE\n$1 && b\nF\necho é \\\n end | cat\n\n# end",
            "{ echo a; } >f; (cat f) 2>&1 | cat; { { echo b; } }; echo done fi }",
            "",
        ],
    );
}

/// A random list of statements that prints the statuses it sees to descriptor 3. The list has no
/// races: nothing writes to a pipe, and each later member of a pipeline first waits for end of
/// input.
fn random_list(random: &mut Rng, depth: u32) -> String {
    let command = |random: &mut Rng| {
        let kind = random.below(if depth == 0 { 8 } else { 16 });
        let mut list = || random_list(random, depth - 1);
        match kind {
            0 | 1 => "true".to_owned(),
            2 => "false".to_owned(),
            3 | 4 => "echo $? >&3".to_owned(),
            5 => "[ $? = 0 ]".to_owned(),
            6 => "x=$(exit 3)".to_owned(),
            7 => ["exit", "exit 4", "set -e", "set +e", "f", "f"][random.below(6) as usize].into(),
            8 => format!("{{ {{ {}; }} }}", list()),
            9 => format!("( {} )", list()),
            10 => format!("if {}; then {}; fi", list(), list()),
            11 => format!("for i in 1 2; do {}; done", list()),
            12 => format!("case a in a) {};; esac 2>&1", list()),
            13 => format!("{{ {{ {}; }} & wait; }}", list()),
            _ => format!("{{ {}; }} | {{ while read -r x; do :; done; {}; }}", list(), list()),
        }
    };
    let mut text = String::new();
    for index in 0..=random.below(3) {
        if index > 0 {
            text += ["; ", "\n", " && ", " || "][random.below(4) as usize];
        }
        if random.chance(10) {
            text += "! ";
        }
        text += &command(random);
    }
    text
}

#[test]
fn probes_change_no_status_that_a_random_script_can_see() {
    let mut dropped = 0;
    for seed in 0..150 {
        let random = &mut Rng::new(Seed(seed), "script");
        let options = if random.chance(30) { "set -e; " } else { "" };
        let (function, body) = (random_list(random, 1), random_list(random, 2));
        let script = format!("exec 3>&1; {options}f() {{ f() {{ :; }}; {function}; }}\n{body}");
        for shell in shells() {
            let ran = run(shell, &script, Some(ANY));
            assert_eq!(ran.visible, run(shell, &script, None).visible, "{shell}: {script}");
            dropped += u32::from(ran.dropped.is_some());
        }
    }
    assert!(dropped > 15, "the probes recorded a failure in only {dropped} runs");
}

#[test]
fn only_the_set_up_is_observed_in_a_script_that_is_expected_to_fail() {
    let policy = Some(ScriptFailureScope::LastStatement { checker: Some("expr") });
    for (script, has_dropped) in [
        ("false; false", true),
        ("false | cat\nfalse", true),
        ("true; false | cat", false),
        ("expr 0; expr 0; true", false),
    ] {
        assert_eq!(run("sh", script, policy).dropped.is_some(), has_dropped, "{script}");
    }
}

#[test]
fn probing_a_damaged_script_never_panics() {
    let dir = tempfile::tempdir().unwrap();
    let good =
        "f() { ! a é | b; }\nfor x in \"$(c)\"; do case $x in a) d <<E && e;; esac; done\nE\n";
    brownout_testkit::fuzz(good, |text| ProbedScript::new(text, ANY, dir.path()).is_ok());
    assert!(ProbedScript::new(&"$(".repeat(100_000), ANY, dir.path()).is_err());
}
