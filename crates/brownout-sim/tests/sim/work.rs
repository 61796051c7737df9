//! Tests of the work counters. This test program does not install the counting allocator.

use brownout_sim::work::{Counted, Work};
use brownout_sim::{Fs, RealFs, SimFs};

use crate::{assert_contains, panic_message};

#[test]
fn both_backends_give_the_same_json_receipt() {
    fn receipt(fs: impl Fs, dir: &std::path::Path) -> String {
        let (fs, path) = (Counted::new(fs), dir.join("f"));
        fs.write(&path, "before").unwrap();
        let work = || {
            fs.publish(&path, "four")
                .and(fs.read(&path))
                .and(fs.exists(&path))
                .and(fs.read_dir(dir))
                .and(fs.remove_file(&path))
        };
        let (done, receipt) = fs.measure(work);
        assert!(done.is_ok() && fs.receipt().get(Work::Opens) == Some(3));
        #[cfg(feature = "serde")]
        assert_eq!(serde_json::to_string(&receipt).unwrap(), receipt.to_json());
        receipt.to_json()
    }
    let dir = tempfile::tempdir().unwrap();
    let json = receipt(SimFs::new(), "/".as_ref());
    assert_eq!(json, receipt(RealFs, dir.path()));
    let wanted = serde_json::json!({
        "schema": "brownout.receipt/1", "opens_count": 2, "probes_count": 1, "listings_count": 1, "reads_count": 1, "read_bytes": 4,
        "writes_count": 1, "written_bytes": 4, "file_syncs_count": 1, "directory_syncs_count": 1, "renames_count": 1,
        "links_count": 0, "removes_count": 1, "allocations_count": null, "allocated_bytes": null
    });
    assert_eq!(serde_json::from_str::<serde_json::Value>(&json).unwrap(), wanted);
}

#[test]
fn a_budget_fails_when_it_is_exceeded_empty_or_not_counted() {
    let fs = Counted::new(SimFs::new());
    let (_, receipt) = fs.measure(|| [fs.exists("a"), fs.exists("a")]);
    receipt.assert_within(&[(Work::Probes, 2), (Work::Opens, 0)]);
    assert_contains(
        panic_message(|| receipt.assert_within(&[(Work::Probes, 1)])),
        "Probes is 2, over the budget of 1",
    );
    assert_contains(panic_message(|| receipt.assert_within(&[])), "an empty budget cannot fail");
    assert_contains(
        panic_message(|| receipt.assert_within(&[(Work::Allocations, 1000)])),
        "`#[global_allocator]`",
    );
}
