//! Memory, disk and work.

use super::{CANDIDATE, GATE, Project, one};
use crate::support::{has, is_root};

const MIB: u64 = 1 << 20;
const ONE_PAIR: (&str, &str) = ("pairs = 6", "pairs = 1");

fn memory(more: &str) -> String {
    format!("[memory]\ninterval = '5ms'\nmost-gap = '30s'\n{more}\n[[scenario]]")
}

/// The candidate touches 64 MiB before its phase, keeps 16, and touches `$BROWNOUT_SIZE` for a moment inside.
fn hungry() -> Option<Project> {
    let project = Project::new().filter(|_| has("cc"))?;
    project.compile("hungry");
    Some(project)
}

fn candidates(project: &Project, metric: &str) -> Vec<u64> {
    let rows = project.rows("measure");
    rows.iter()
        .filter(|row| row["arm"] == "candidate")
        .map(|row| {
            row["metrics"][metric].as_u64().unwrap_or_else(|| panic!("{metric}: {row}")) / MIB
        })
        .collect()
}

#[test]
fn a_phase_has_its_own_peak_and_growth_with_size_fails_a_slope() {
    let Some(project) = hungry() else { return };
    let (sizes, slope) = (
        ("\"1MB\", \"2MiB\"", "'8MiB', '32MiB'"),
        (GATE, "metric = 'rss_incremental_peak_bytes'\nslope-at-most = 0.5"),
    );
    let marks = ("\"./harness\"", "'./harness; cat $BROWNOUT_BEGIN; sleep 0.3; cat $BROWNOUT_END'");
    let edits = [
        ONE_PAIR,
        sizes,
        slope,
        marks,
        ("[[scenario]]", &memory("")),
        (CANDIDATE, "./harness; ./hungry\""),
    ];
    project
        .all(&edits)
        .finds(&["resource/save/rss_incremental_peak_bytes/slope-at-most", "admission"]);
    let [small, large] = candidates(&project, "rss_incremental_peak_bytes")[..] else { panic!() };
    assert!((7..=9).contains(&small) && (31..=33).contains(&large), "{small} {large}");
    for (metric, least) in
        [("rss_baseline_bytes", 16), ("rss_final_bytes", 16), ("rss_lifetime_peak_bytes", 64)]
    {
        assert!(
            candidates(&project, metric).iter().all(|mib| (least..least + 8).contains(mib)),
            "{metric}"
        );
    }
    let unmarked = [&edits[..5], &[(CANDIDATE, "./harness; cat $BROWNOUT_BEGIN\"")]].concat();
    project.all(&unmarked).is("COULD-NOT-RUN").says("and not $BROWNOUT_END");
    project
        .all(&edits[..5])
        .is("FAIL")
        .says("is null, and a gate needs it: the command did not read $BROWNOUT_BEGIN");
}

#[test]
fn our_cgroup_keeps_domains_apart_and_an_oom_kill_is_a_hard_failure() {
    let Some(project) = hungry().filter(|_| is_root()) else { return };
    if !crate::support::available(
        std::path::Path::new("/sys/fs/cgroup/memory").exists(),
        "a memory cgroup of version 1",
    ) {
        return;
    }
    let run = |more: &str, command: &str| {
        let gate = (GATE, "metric = 'cgroup_oom_kills_count'\nat-most = 0");
        project.all(&one(&[
            ONE_PAIR,
            gate,
            ("\"1MB\"", "'32MiB'"),
            ("[[scenario]]", &memory(more)),
            (CANDIDATE, command),
        ]))
    };
    run("cgroup = true", "./harness; head -c 8M /dev/urandom > $BROWNOUT_DIR/big; ./hungry\"")
        .is("PASS");
    for (metric, least) in [
        ("incremental_peak", 30),
        ("lifetime_peak", 70),
        ("file_sampled_peak", 7),
        ("anon_sampled_peak", 15),
    ] {
        let most = if metric.starts_with("anon") { 52 } else { least + 8 };
        assert!(
            (least..most).contains(&candidates(&project, &format!("cgroup_{metric}_bytes"))[0]),
            "{metric}"
        );
    }
    let ran = run("cgroup = true\nlimit = '40MiB'", "./harness; ./hungry; true\"")
        .is("FAIL")
        .says("(OOM)");
    assert_eq!(ran.note("resource/save/32MiB/memory", "class"), "hard failure");
}

/// No test may turn the machine's swap on, so the files of a version 2 cgroup stand in for a container's.
#[test]
fn swap_in_a_named_cgroup_is_a_hard_failure_and_a_peak_that_stays_is_null() {
    let Some(project) = Project::new() else { return };
    project.sh("mkdir box; cd box; echo 5000000 > memory.current; echo 999000000 > memory.peak; echo 0 > memory.swap.current
        echo 'oom_kill 4' > memory.events; printf 'anon 3145728\nfile_dirty 7\nfile 2097152\n' > memory.stat");
    let run = |more: &str| {
        let command =
            format!("./harness; cat $BROWNOUT_BEGIN; sleep 0.3; cat $BROWNOUT_END; {more}\"");
        let gate = (GATE, "metric = 'op_ns'\nat-most = 600");
        project
            .freeze(&one(&[
                ONE_PAIR,
                gate,
                ("[[scenario]]", &memory("cgroup = true")),
                (CANDIDATE, &command),
            ]))
            .bench("--all --cgroup box")
    };
    run("").is("PASS");
    assert_eq!(
        ["anon", "file"]
            .map(|domain| candidates(&project, &format!("cgroup_{domain}_sampled_peak_bytes"))),
        [[3], [2]]
    );
    assert_eq!(
        project.rows("measure")[1]["metrics"]["cgroup_phase_peak_bytes"]["reason"],
        "the cgroup's peak did not fall when it was reset"
    );
    let ran = run("echo 4096 > box/memory.swap.current").is("FAIL").says("4 KiB went to swap");
    assert_eq!(ran.note("resource/save/1MB/memory", "class"), "hard failure");
}

#[test]
fn budgets_of_work_and_disk_fail_on_one_more_sync_or_a_larger_store() {
    let Some(project) = Project::new() else { return };
    let gates = (
        GATE,
        "metric = 'work_file_syncs_count'\nregression-percent = 0\n[[gate]]\nmetric = 'disk_of_store_bytes'\nat-most = '64KiB'",
    );
    let run = |more: &str| {
        project.all(&one(&[
            ("pairs = 6", "pairs = 2\nseeds = [1, 2]"),
            gates,
            ("[[scenario]]", "[disk]\nstore = 'out'\n[[scenario]]"),
            (CANDIDATE, &format!("./harness; {more}\"")),
        ]))
    };
    run("head -c 1M /dev/urandom > $BROWNOUT_DIR/spool").is("PASS");
    assert_eq!(project.rows("work")[0]["metrics"]["work_written_bytes"], 6);
    run("[ $BROWNOUT_SEED = 1 ] || sync $BROWNOUT_DIR/out")
        .finds(&["resource/save/1MB/work_file_syncs_count/regression", "admission"]);
    run("head -c 1M /dev/urandom >> $BROWNOUT_DIR/out")
        .finds(&["resource/save/1MB/disk_of_store_bytes/at-most", "admission"]);
}
