use super::*;

fn decoded(number: i64, arguments: [u64; 6]) -> Option<Call> {
    decode(&Syscall { number: Some(number), arguments, instruction: 0 }).map(|(_, call)| call)
}

#[test]
fn an_offset_of_minus_one_means_the_position_only_for_pwritev2() {
    let arguments = [3, 0x1000, 2, u64::MAX, 0, RWF_DSYNC as u64];
    let call = decoded(SYS_pwritev2, arguments);
    assert!(matches!(call, Some(Write { fd: 3, offset: None, flags: RWF_DSYNC, .. })));
    let call = decoded(SYS_pwritev, arguments);
    assert!(matches!(call, Some(Write { offset: Some(u64::MAX), flags: 0, .. })));
}

#[test]
fn the_flags_of_mmap_decide_whether_it_can_change_a_file() {
    let mmap = |protection: i32, flags: i32| {
        decoded(SYS_mmap, [0, 4096, protection as u64, flags as u64, 5, 0])
    };
    assert!(matches!(mmap(PROT_WRITE, MAP_SHARED), Some(MapShared { fd: 5, writable: true })));
    assert!(matches!(mmap(PROT_READ, MAP_SHARED), Some(MapShared { writable: false, .. })));
    assert!(matches!(mmap(PROT_WRITE, MAP_PRIVATE), Some(MapPrivate(5))));
    assert!(matches!(mmap(PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS), Some(MapMemory)));
}

#[test]
fn sync_file_range_awaits_a_range_only_if_it_waits() {
    let awaited = |len: u64, flags: u32| match decoded(
        SYS_sync_file_range,
        [3, 512, len, flags.into(), 0, 0],
    ) {
        Some(SyncFileRange { awaited, .. }) => awaited,
        other => panic!("{other:?}"),
    };
    assert_eq!(awaited(10, SYNC_FILE_RANGE_WRITE), None);
    assert_eq!(awaited(10, SYNC_FILE_RANGE_WAIT_AFTER), Some(ByteSpan::at(512, 10)));
    assert_eq!(
        awaited(0, SYNC_FILE_RANGE_WAIT_BEFORE),
        Some(ByteSpan { start: 512, ..ByteSpan::ALL })
    );
}

#[test]
fn only_the_listed_ioctls_and_calls_are_decoded() {
    let request = |request: u32| decoded(SYS_ioctl, [3, request.into(), 4, 0, 0, 0]);
    assert!(matches!(request(FICLONE as u32), Some(Reflink(3, ReflinkSource::Fd(4)))));
    assert!(matches!(request(FS_IOC_FSSETXATTR), Some(Attr(_, AttrKind::InodeFlags))));
    assert!(request(TCGETS as u32).is_none());
    assert!(decoded(SYS_getpid, [0; 6]).is_none() && decoded(ABSENT, [0; 6]).is_none());
}

#[test]
fn every_call_that_a_mode_stops_at_can_be_decoded() {
    for mode in
        [RecorderFaultMode::Plain, RecorderFaultMode::Baseline, RecorderFaultMode::ListFaultSites]
    {
        for rule in seccomp_rules(&mode) {
            assert!(
                decoded(rule.number(), [0, FICLONE as u32 as u64, 0, 0, 0, 0]).is_some(),
                "{rule:?}"
            );
        }
    }
}

#[test]
fn an_iocb_decodes_like_the_equivalent_system_call() {
    let iocb = |opcode: u64| {
        decode_iocb([0, (RWF_DSYNC as u64) << 32, 7 << 32 | opcode, 0x1000, 9, 512, 0, 0])
    };
    assert!(matches!(iocb(1), Some(Write { fd: 7, offset: Some(512), flags: RWF_DSYNC, .. })));
    assert!(matches!(iocb(3), Some(Sync { fd: 7, scope: SyncScope::Data })));
    assert!(iocb(0).is_none(), "a read changes nothing");
}
