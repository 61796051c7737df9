//! Which changes are pending, and how requested losses become a valid crash.

use brownout_model::*;

use crate::script::*;

fn loss(op: u32, part: LostPart) -> Loss {
    Loss { op: OpId(op), part }
}

fn bytes(op: u32, start: u64, end: u64) -> Loss {
    loss(op, LostPart::Bytes(ByteSpan { start, end }))
}

fn lost(script: &str, point: u32, wanted: &[Loss]) -> Vec<Loss> {
    let timeline = Timeline::new(trace(script)).unwrap();
    DurabilityPoints::new(&timeline, CrashRules::default()).crash(CrashPoint(point), wanted).lost
}

#[test]
fn bytes_are_lost_in_whole_sectors_that_have_been_written_and_neighbours_are_joined() {
    let script = "create f; write f 0 o 2048 | write f 0 a 2048";
    assert_eq!(lost(script, 0, &[bytes(0, 0, 512)]), []);
    assert_eq!(
        lost(script, 1, &[bytes(0, 1600, 1601), bytes(0, 512, 513), bytes(0, 0, 1)]),
        [bytes(0, 0, 1024), bytes(0, 1536, 2048)]
    );
}

#[test]
fn a_truncation_can_zero_only_the_rest_of_its_last_block() {
    let asked = |end| {
        let script = "create f; write f 0 o 5000 | truncate f 96";
        lost(script, 1, &[loss(0, LostPart::SizeAfterZeroing(end))])[0].part
    };
    assert_eq!(
        [96, 512, 4096, 4097].map(asked),
        [
            LostPart::Size(5000),
            LostPart::SizeAfterZeroing(512),
            LostPart::SizeAfterZeroing(4096),
            LostPart::Size(5000)
        ]
    );
}

fn pending(script: &str, model: PersistenceModel) -> Vec<Loss> {
    let timeline = Timeline::new(trace(script)).unwrap();
    DurabilityPoints::new(&timeline, model.into()).pending(timeline.end())
}

#[test]
fn nothing_is_pending_once_it_is_synced_or_durably_deleted() {
    assert_eq!(lost("create f | write f 0 a 9; fsync f", 2, &[bytes(0, 0, 9)]), []);
    assert_eq!(pending("create f | write f 0 a 512; msync f 0 512", PersistenceModel::Posix), []);
    assert_eq!(pending("create j; write j 0 a 9; unlink j; fsync .", PersistenceModel::Posix), []);
}

#[test]
fn each_model_limits_which_truncated_bytes_reappear_when_a_file_regrows() {
    let script = "create f; write f 0 o 9000 | truncate f 500; truncate f 9000";
    let shown = |model| {
        let losses = pending(script, model).into_iter();
        losses.filter(|loss| matches!(loss.part, LostPart::Bytes(_))).collect::<Vec<_>>()
    };
    assert_eq!(shown(PersistenceModel::Posix), [bytes(0, 500, 9000)]);
    assert_eq!(shown(PersistenceModel::Xfs), [bytes(0, 500, 4096)]);
    assert_eq!(shown(PersistenceModel::Ext4), []);
}

#[test]
fn fdatasync_commits_the_log_only_if_the_data_cannot_be_read_without_it() {
    for model in [PersistenceModel::Ext4, PersistenceModel::Xfs] {
        let is_committed = |write: &str| {
            let start = "create f; write f 8192 o 9";
            pending(&format!("{start} | create g; {write}; fdatasync f"), model).is_empty()
        };
        assert!(is_committed("write f 8201 a 1"), "{model}: an append");
        assert!(is_committed("write f 0 a 1"), "{model}: a hole");
        assert!(!is_committed("write f 8192 a 1"), "{model}: an overwrite");
    }
}

#[test]
fn each_change_of_a_long_trace_is_listed_as_pending_once() {
    let script: String = (0..150).map(|n| format!("create f{n};")).collect();
    let each: Vec<Loss> = (0..150).map(|op| loss(op, LostPart::Whole)).collect();
    assert_eq!(pending(&script, PersistenceModel::Posix), each);
}

#[test]
fn fdatasync_still_commits_the_log_for_what_a_range_sync_left_out() {
    let script = "create f; write f 0 o 9 | create g; write f 8192 a 1; write f 0 a 1; msync f 0 1";
    for model in [PersistenceModel::Ext4, PersistenceModel::Xfs] {
        assert!(pending(script, model).contains(&loss(0, LostPart::Whole)), "{model}");
        assert_eq!(pending(&format!("{script}; fdatasync f"), model), [], "{model}");
    }
}
