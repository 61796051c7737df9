//! The work that a trace is said to have done.

use brownout_model::*;

use crate::script::*;

#[test]
fn work_is_added_up_and_syncs_that_saved_nothing_are_singled_out() {
    let script = "create old | create a; fsync a; write a 0 x 10; fsync a; fsync a; fdatasync a; rename a b; fsync .; \
                  unlink old; sync; fsync .";
    let expected = Receipt {
        writes: 1,
        written_bytes: 10,
        file_syncs: 4,
        directory_syncs: 2,
        filesystem_syncs: 1,
        renames: 1,
        removes: 1,
        idle_syncs: vec![(OpId(4), 2), (OpId(10), 1)],
    };
    assert_eq!(Receipt::new(&Timeline::new(trace(script)).unwrap()), expected);
}
