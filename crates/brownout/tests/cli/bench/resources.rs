//! Tests of the memory, disk space and work metrics.

use super::{BenchProject, CANDIDATE, GATE, one_case};
use crate::support::{has_program, is_root};

const MIB: u64 = 1 << 20;
const ONE_PAIR: (&str, &str) = ("pairs = 6", "pairs = 1");

fn memory_table(more: &str) -> String {
    format!("[memory]\ninterval = '5ms'\nmost-gap = '30s'\n{more}\n[[scenario]]")
}

/// A project with `hungry.c` compiled. That program touches 64 MiB before its phase, keeps 16 MiB,
/// and briefly touches `$BROWNOUT_SIZE` bytes inside the phase.
fn hungry_project() -> Option<BenchProject> {
    let project = BenchProject::new().filter(|_| has_program("cc"))?;
    project.compile("hungry");
    Some(project)
}

/// The candidate's values of `metric`, in whole MiB.
fn candidate_mib(project: &BenchProject, metric: &str) -> Vec<u64> {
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
    let Some(project) = hungry_project() else { return };
    let (sizes, slope) = (
        ("\"1MB\", \"2MiB\"", "'8MiB', '32MiB'"),
        (GATE, "metric = 'rss_incremental_peak_bytes'\nslope-at-most = 0.5"),
    );
    let baseline =
        ("\"./harness\"", "'./harness; cat $BROWNOUT_BEGIN; sleep 0.3; cat $BROWNOUT_END'");
    let edits = [
        ONE_PAIR,
        sizes,
        slope,
        baseline,
        ("[[scenario]]", &memory_table("")),
        (CANDIDATE, "./harness; ./hungry\""),
    ];
    project
        .run_all(&edits)
        .fails_with(&["resource/save/rss_incremental_peak_bytes/slope-at-most", "admission"]);
    let [small, large] = candidate_mib(&project, "rss_incremental_peak_bytes")[..] else {
        panic!()
    };
    assert!((7..=9).contains(&small) && (31..=33).contains(&large), "{small} {large}");
    for (metric, min_mib) in
        [("rss_baseline_bytes", 16), ("rss_final_bytes", 16), ("rss_lifetime_peak_bytes", 64)]
    {
        assert!(
            candidate_mib(&project, metric).iter().all(|mib| (min_mib..min_mib + 8).contains(mib)),
            "{metric}"
        );
    }
    let unmarked = [&edits[..5], &[(CANDIDATE, "./harness; cat $BROWNOUT_BEGIN\"")]].concat();
    project.run_all(&unmarked).is("COULD-NOT-RUN").says("but not $BROWNOUT_END");
    project
        .run_all(&edits[..5])
        .is("FAIL")
        .says("is null, but a gate needs its value: the command did not read $BROWNOUT_BEGIN");
}

#[test]
fn a_cgroup_reports_each_kind_of_memory_and_an_oom_kill_is_a_hard_failure() {
    let Some(project) = hungry_project().filter(|_| is_root()) else { return };
    if !crate::support::is_available(
        std::path::Path::new("/sys/fs/cgroup/memory").exists(),
        "a memory cgroup of version 1",
    ) {
        return;
    }
    let run = |more: &str, command: &str| {
        let gate = (GATE, "metric = 'cgroup_oom_kills_count'\nat-most = 0");
        project.run_all(&one_case(&[
            ONE_PAIR,
            gate,
            ("\"1MB\"", "'32MiB'"),
            ("[[scenario]]", &memory_table(more)),
            (CANDIDATE, command),
        ]))
    };
    run("cgroup = true", "./harness; head -c 8M /dev/urandom > $BROWNOUT_DIR/big; ./hungry\"")
        .is("PASS");
    for (metric, min_mib) in [
        ("incremental_peak", 30),
        ("lifetime_peak", 70),
        ("file_sampled_peak", 7),
        ("anon_sampled_peak", 15),
    ] {
        let max_mib = if metric.starts_with("anon") { 52 } else { min_mib + 8 };
        assert!(
            (min_mib..max_mib)
                .contains(&candidate_mib(&project, &format!("cgroup_{metric}_bytes"))[0]),
            "{metric}"
        );
    }
    let ran = run("cgroup = true\nlimit = '40MiB'", "./harness; ./hungry; true\"")
        .is("FAIL")
        .says("(OOM)");
    assert_eq!(ran.note("resource/save/32MiB/memory", "class"), "hard failure");
}

/// A test may not enable swap on the machine, so plain files imitate a container's v2 cgroup.
#[test]
fn swap_in_a_named_cgroup_is_a_hard_failure_and_a_peak_that_cannot_be_reset_is_null() {
    let Some(project) = BenchProject::new() else { return };
    project.sh("mkdir box; cd box; echo 5000000 > memory.current; echo 999000000 > memory.peak; echo 0 > memory.swap.current
        echo 'oom_kill 4' > memory.events; printf 'anon 3145728\nfile_dirty 7\nfile 2097152\n' > memory.stat");
    let run = |more: &str| {
        let command =
            format!("./harness; cat $BROWNOUT_BEGIN; sleep 0.3; cat $BROWNOUT_END; {more}\"");
        let gate = (GATE, "metric = 'op_ns'\nat-most = 600");
        project
            .commit_family(&one_case(&[
                ONE_PAIR,
                gate,
                ("[[scenario]]", &memory_table("cgroup = true")),
                (CANDIDATE, &command),
            ]))
            .bench("--all --cgroup box")
    };
    run("").is("PASS");
    assert_eq!(
        ["anon", "file"]
            .map(|domain| candidate_mib(&project, &format!("cgroup_{domain}_sampled_peak_bytes"))),
        [[3], [2]]
    );
    assert_eq!(
        project.rows("measure")[1]["metrics"]["cgroup_phase_peak_bytes"]["reason"],
        "the cgroup's peak did not fall when it was reset"
    );
    let ran = run("echo 4096 > box/memory.swap.current")
        .is("FAIL")
        .says("4 KiB of memory was swapped out");
    assert_eq!(ran.note("resource/save/1MB/memory", "class"), "hard failure");
}

#[test]
fn work_and_disk_gates_fail_on_one_more_sync_or_a_larger_store() {
    let Some(project) = BenchProject::new() else { return };
    let gates = (
        GATE,
        "metric = 'work_file_syncs_count'\nregression-percent = 0\n[[gate]]\nmetric = 'disk_of_store_bytes'\nat-most = '64KiB'",
    );
    let run = |more: &str| {
        project.run_all(&one_case(&[
            ("pairs = 6", "pairs = 2\nseeds = [1, 2]"),
            gates,
            ("[[scenario]]", "[disk]\nstore = 'out'\n[[scenario]]"),
            (CANDIDATE, &format!("./harness; {more}\"")),
        ]))
    };
    run("head -c 1M /dev/urandom > $BROWNOUT_DIR/spool").is("PASS");
    assert_eq!(project.rows("work")[0]["metrics"]["work_written_bytes"], 6);
    run("[ $BROWNOUT_SEED = 1 ] || sync $BROWNOUT_DIR/out")
        .fails_with(&["resource/save/1MB/work_file_syncs_count/regression", "admission"]);
    run("head -c 1M /dev/urandom >> $BROWNOUT_DIR/out")
        .fails_with(&["resource/save/1MB/disk_of_store_bytes/at-most", "admission"]);
}
