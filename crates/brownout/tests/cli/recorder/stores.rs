//! The order of stores to a mapping, on a program that sets a record's mark first or last.

use crate::support::*;

/// A record with its mark has its body, and an acknowledged record has its mark.
const HAS_WHOLE_RECORD: &str = r#"case $(head -c 3 log | tr '\0' -) in Mbb) ;; -??) [ ! -s "$BROWNOUT_ACKS" ] ;; *) exit 1 ;; esac"#;
const TOO_EARLY: &str = "crash/gap-after-write/log";

/// A test directory in which `stores.c` has been compiled.
struct Stores {
    env: TestEnv,
    program: String,
}

impl Stores {
    fn new() -> Self {
        let env = TestEnv::new();
        Self { program: env.compile("stores"), env }
    }

    #[track_caller]
    fn run(&self, options: &[&str], arguments: &[&str]) -> RunOutput {
        let setup = format!("head -c {} /dev/zero > log", 2 * brownout_sys::page_bytes());
        let common = ["crash", "--setup", &setup, "--check", HAS_WHOLE_RECORD];
        self.env.run(&[&common, options, &["--", &self.program], arguments].concat())
    }
}

#[test]
fn a_mark_that_is_stored_too_early_is_found_with_a_tested_fix() {
    let stores = Stores::new();
    stores.run(&[], &["append"]).is("PASS").says("exhaustive");
    let ran = stores.run(&["--evidence", "evidence"], &["append", "mark-first"]);
    ran.fails_with(&[TOO_EARLY]).snapshot();
    stores.env.run(&["replay", "evidence", "1"]).is("FAIL");
    stores.env.run(&["crash", "--trace", "evidence"]).is("FAIL").says("unsafe order of stores");
}

#[test]
fn the_stores_of_a_forked_child_are_watched() {
    Stores::new().run(&[], &["in_child", "mark-first"]).fails_with(&[TOO_EARLY]);
}

#[test]
fn an_asynchronous_msync_of_a_watched_mapping_syncs_nothing() {
    Stores::new().run(&[], &["without_sync"]).fails_with(&["crash/lost-write/log"]);
}

#[test]
fn a_run_with_too_many_stores_is_not_called_exhaustive() {
    let stores = Stores::new();
    let recorded = stores.run(&["--evidence", "evidence"], &["after_loop"]);
    for ran in [recorded, stores.env.run(&["crash", "--trace", "evidence"])] {
        assert!(!ran.is("PASS").says("not seen one by one").text.contains("exhaustive"));
    }
}

#[test]
fn a_loop_with_too_many_stores_does_not_hide_those_that_follow_it() {
    let stores = Stores::new();
    let ran = stores.run(&[], &["after_loop", "mark-first"]);
    // The end of the loop is found with a hardware breakpoint, which not every machine has.
    let has_breakpoints =
        stores.env.command(&stores.program).arg("--breakpoint").status().unwrap().success();
    match has_breakpoints {
        true => ran.fails_with(&[TOO_EARLY]),
        false => ran.is("PASS").says("not seen one by one"),
    };
}

#[test]
fn the_program_does_not_notice_that_its_stores_are_watched() {
    let ran = Stores::new().run(&["--max-states", "150"], &["after_hazards", "mark-first"]);
    ran.fails_with(&[TOO_EARLY]);
}
