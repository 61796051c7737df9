//! Tests that the data directory and an extra directory, here `@w`, share no order.

use brownout_model::PersistenceModel::{self, Ext4, Xfs};

use crate::script::assert_outcomes;

#[test]
fn each_device_has_its_own_log() {
    for model in [Ext4, Xfs] {
        assert_outcomes(
            "extra @w | create a; create @w/b; create c",
            model,
            &["/w/", "/w/ /w/b=", "/w/ a=", "/w/ /w/b= a=", "/w/ a= c=", "/w/ /w/b= a= c="],
        );
        let script = "extra @w | create a; create @w/b; fsync @w/b; fsync @w";
        assert_outcomes(script, model, &["/w/ /w/b=", "/w/ /w/b= a="]);
        let script = "extra @w | mkdir @w/d; create a; fsync a; fsync .";
        assert_outcomes(script, model, &["/w/ a=", "/w/ /w/d/ a="]);
        // A commit on one device does not use up the other's log.
        let script = "extra @w | create a; create @w/b; create c; fsync c; fsync @w/b";
        assert_outcomes(script, model, &["/w/ /w/b= a= c="]);
    }
}

#[test]
fn syncfs_covers_one_device_and_sync_covers_all() {
    let changes = "extra @w; create a; create @w/b | truncate a 1; truncate @w/b 1";
    for model in PersistenceModel::ALL {
        let outcomes = |syncs: &str, expected: &[&str]| {
            assert_outcomes(&format!("{changes}; {syncs}"), model, expected)
        };
        outcomes("syncfs @w", &["/w/ /w/b=0x1 a=", "/w/ /w/b=0x1 a=0x1"]);
        outcomes("syncfs a", &["/w/ /w/b= a=0x1", "/w/ /w/b=0x1 a=0x1"]);
        outcomes("syncfs @w; syncfs .", &["/w/ /w/b=0x1 a=0x1"]);
        outcomes("sync", &["/w/ /w/b=0x1 a=0x1"]);
    }
}
