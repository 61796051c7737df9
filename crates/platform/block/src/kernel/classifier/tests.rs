//! Tests of the classifier on abridged reports. `planted.txt` was captured from Linux 6.1, and the
//! other reports follow the kernel's format strings.

use super::*;

fn classify(log: &str) -> Vec<KernelReport> {
    let mut classifier = LogClassifier::default();
    for line in log.lines() {
        classifier.push_line(line);
    }
    classifier.end_report();
    classifier.take_reports()
}

#[test]
fn each_kind_of_report_is_classified_and_located() {
    let calls = "Call Trace:\n <TASK>\n dump_stack_lvl+0x44/0x5c\n ? guess+0x1/0x2\n __schedule+0x34d/0x9e0\n my_read.cold+0x12/0x80 [myfs]";
    for (kind, first) in [
        ("warning", "WARNING: CPU: 0 PID: 94 at fs/myfs/lock.c:12 my_read+0x1/0x2 [myfs]"),
        ("warning", "WARNING: fs/myfs/lock.c:12 at my_read+0x1/0x2 [myfs], CPU#1: mount/94"),
        ("bug", "kernel BUG at fs/myfs/read.c:77!\ninvalid opcode: 0000 [#1] PREEMPT SMP NOPTI"),
        ("bug", "kernel BUG at fs/myfs/read.c:77!\nOops: invalid opcode: 0000 [#1] SMP NOPTI"),
        ("bug", "BUG: sleeping function called from invalid context at mm/slab.h:723"),
        (
            "bug",
            "BUG myfs_inode (Tainted: G    O): Objects remaining in myfs_inode on __kmem_cache_shutdown()",
        ),
        (
            "oops",
            "BUG: kernel NULL pointer dereference, address: 0000000000000008\nOops: 0000 [#1] PREEMPT SMP NOPTI",
        ),
        ("oops", "BUG: unable to handle page fault for address: ffffc90000000000"),
        (
            "oops",
            "general protection fault, probably for non-canonical address 0xdead000000000100: 0000 [#1] SMP",
        ),
        ("oops", "stack segment: 0000 [#1] PREEMPT SMP NOPTI"),
        ("lockdep", "INFO: trying to register non-static key."),
        ("oops", "divide error: 0000 [#1] PREEMPT SMP NOPTI"),
        ("panic", "Kernel panic - not syncing: VFS: Unable to mount root fs on unknown-block(0,0)"),
        ("hung-task", "INFO: task umount:412 blocked for more than 120 seconds."),
        ("hung-task", "INFO: task sync:412 blocked in I/O wait for more than 122 seconds."),
        ("lockup", "watchdog: CPU1: Watchdog detected hard LOCKUP on cpu 0"),
        ("lockup", "rcu: INFO: rcu_sched detected stalls on CPUs/tasks:"),
        (
            "oops",
            "Unable to handle kernel NULL pointer dereference at virtual address 8\nInternal error: Oops: 96000004 [#1] SMP",
        ),
        ("lockup", "watchdog: BUG: soft lockup - CPU#0 stuck for 26s! [mount:94]"),
        ("lockdep", "WARNING: possible circular locking dependency detected"),
        ("lockdep", "WARNING: inconsistent lock state"),
        ("lockdep", "WARNING: suspicious RCU usage"),
        ("lockdep", "[ BUG: Invalid wait context ]"),
        ("lockdep", "BUG: MAX_LOCKDEP_CHAINS too low!"),
        ("kasan", "BUG: KASAN: slab-out-of-bounds in my_read+0x12/0x80 [myfs]"),
        ("ubsan", "UBSAN: shift-out-of-bounds in fs/myfs/super.c:31:9"),
        (
            "kmemleak",
            "unreferenced object 0xffff888003e2c000 (size 32):\n  backtrace:\n    [<00000000a1b2c3d4>] kmalloc_trace+0x26/0x90",
        ),
    ] {
        let signatures: Vec<String> =
            classify(&format!("{first}\n{calls}")).iter().map(KernelReport::signature).collect();
        assert_eq!(signatures, [format!("{kind}/my_read")], "{first}");
    }
}

#[test]
fn real_reports_of_planted_bugs_are_located_in_the_planted_functions() {
    let found: Vec<String> =
        classify(include_str!("planted.txt")).iter().map(KernelReport::signature).collect();
    let kinds = ["lockdep/bad_order", "kasan/bad_kasan", "ubsan/bad_ubsan", "bug/bad_sleep"];
    assert_eq!(found, [&kinds[..], &["hung-task/bad_hung", "kmemleak/bad_leak"]].concat());
}

#[test]
fn driver_errors_about_a_damaged_volume_are_not_bugs() {
    let log = "EXT4-fs error (device vda): ext4_lookup:1855: inode #12: comm cat: iget: checksum invalid\n\
        EXT4-fs warning (device vda): ext4_dirblock_csum_verify:406: No space for directory leaf checksum\n\
        XFS (vda): WARNING: Reset corrupted AGFL on AG 0. 4 blocks leaked. Please unmount and run xfs_repair.\n\
        XFS (vda): Internal error xfs_trans_cancel at line 1097 of file fs/xfs/xfs_trans.c.  Caller xfs_create+0x2b5/0x530 [xfs]\n\
        Call Trace:\n dump_stack_lvl+0x44/0x5c\n\
        BTRFS warning (device vda): checksum verify failed on logical 30605312 mirror 1\n\
        myfs: loading out-of-tree module taints kernel.\n\
        Disabling lock debugging due to kernel taint";
    assert_eq!(classify(log), []);
}

#[test]
fn a_warning_includes_its_message_and_an_oops_includes_its_panic() {
    let log = "earlier\n------------[ cut here ]------------\nbad count\nWARNING: CPU: 0 PID: 1 at a.c:1 f+0x1/0x2\n\
        ---[ end trace 0000000000000000 ]---\nlater\nOops: 0002 [#1]\nRIP: 0010:g+0x5/0x9\n---[ end trace 0000000000000000 ]---\n\
        Kernel panic - not syncing: Fatal exception";
    let reports = classify(log);
    assert_eq!(
        reports.iter().map(KernelReport::signature).collect::<Vec<_>>(),
        ["warning/f", "oops/g"]
    );
    assert_eq!(
        (reports[0].trace[0].as_str(), reports[0].trace.len(), reports[1].trace.len()),
        ("bad count", 3, 4)
    );
}

#[test]
fn an_oops_after_a_non_fatal_bug_is_a_separate_report() {
    let log = "BUG: scheduling while atomic: mount/94/0x00000002\n f+0x1/0x2\n\
        Oops: general protection fault: 0000 [#1]\nRIP: 0010:g+0x5/0x9";
    assert_eq!(
        classify(log).iter().map(KernelReport::signature).collect::<Vec<_>>(),
        ["bug/f", "oops/g"]
    );
}

#[test]
fn classifying_a_damaged_log_never_panics() {
    brownout_testkit::fuzz(include_str!("planted.txt"), |text| {
        !Vec::from_iter(classify(text).iter().map(|report| report.to_check("kernel"))).is_empty()
    });
}

#[test]
fn a_plain_warning_does_not_explain_why_lockdep_has_stopped() {
    let after = |line: &str| {
        let mut classifier = LogClassifier::default();
        classifier.push_line(line);
        classifier.note_lockdep_stopped();
        classifier.take_reports().iter().map(KernelReport::signature).collect::<Vec<_>>()
    };
    let warning = "WARNING: CPU: 0 PID: 94 at fs/myfs/lock.c:12 my_read+0x1/0x2 [myfs]";
    assert_eq!(after(warning), ["warning/my_read", "lockdep/debug_locks"]);
    assert_eq!(after("WARNING: inconsistent lock state"), ["lockdep/unknown"]);
}
