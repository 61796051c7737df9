//! Full volumes.

use super::lab;
use crate::posix::FaultFs;

#[test]
fn ext4_keeps_all_that_it_accepted_and_its_reserve_and_freezes() {
    let Some(lab) = lab(&[]) else { return };
    let ran = lab.fs("full ext4 --size 48M", &[]).is("PASS");
    for id in [
        "root/read-back",
        "root/mapping",
        "root/reclaim",
        "user/read-back",
        "user/reserve",
        "freeze",
    ] {
        assert!(ran.ids("pass").contains(&format!("full/{id}").as_str()), "{id}\n{}", ran.text);
    }
    assert!(ran.count("files_intact_count") > 0 && ran.count("files_damaged_count") == 0);
}

#[test]
fn a_reserve_that_is_not_there_fails() {
    let Some(lab) = lab(&[]) else { return };
    lab.describe("ext4", r#"mkfs = 'mkfs.ext4 -q -b 4096 -m 0 "$BROWNOUT_DEVICE"'"#);
    lab.fs("full own.toml --size 48M", &[]).finds(&["full/user/reserve"]);
}

#[test]
fn a_driver_that_reports_at_a_sync_that_it_has_lost_accepted_data_fails() {
    let Some(faultfs) = FaultFs::new() else { return };
    faultfs.describe("defers-no-space");
    let ran = faultfs.0.fs("full own.toml --size 32M", &[]).is("FAIL");
    assert!(ran.ids("fail").contains(&"full/root/read-back"), "{}", ran.text);
}

#[test]
fn a_reclaim_command_that_is_not_what_frees_the_space_is_no_pass() {
    let Some(lab) = lab(&[]) else { return };
    lab.describe("ext4", "reclaim = 'true'\nneeds-reclaim = true\nlacks = ['freeze']");
    let ran = lab.fs("full own.toml --size 48M", &[]).is("COULD-NOT-RUN");
    assert!(ran.ids("could-not-run").contains(&"full/root/reclaim-control"), "{}", ran.text);
}

#[test]
fn a_driver_that_accepts_what_has_no_room_fails() {
    let Some(faultfs) = FaultFs::new() else { return };
    faultfs.describe("hides-no-space");
    let ran = faultfs.0.fs("full own.toml --size 32M", &[]).is("FAIL");
    assert!(
        ran.ids("fail").contains(&"full/root/read-back") && ran.count("files_damaged_count") > 0,
        "{}",
        ran.text
    );
}
