//! The I/O counts of a trace.

use brownout_model::*;

use crate::script::*;

#[test]
fn a_receipt_counts_operations_and_lists_redundant_syncs() {
    let script = "create old | create a; fsync a; write a 0 x 10; fsync a; fsync a; fdatasync a; rename a b; fsync .; \
                  unlink old; sync; fsync .";
    let expected = TraceIoCounts {
        writes: 1,
        written_bytes: 10,
        file_syncs: 4,
        directory_syncs: 2,
        filesystem_syncs: 1,
        renames: 1,
        removes: 1,
        redundant_syncs: vec![(OpId(4), 2), (OpId(10), 1)],
    };
    assert_eq!(TraceIoCounts::new(&Timeline::new(trace(script)).unwrap()), expected);
}
