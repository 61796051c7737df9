//! Tests of `fs full`.

use super::root_env;
use crate::posix::FaultFs;
use crate::snapshot::assert_snapshot;

#[test]
fn ext4_passes_the_fill_reserve_and_freeze_tests() {
    let Some(env) = root_env(&[]) else { return };
    let ran = env.fs("full ext4 --size 32M", &[]).is("PASS");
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
fn a_missing_root_reserve_fails() {
    let Some(env) = root_env(&[]) else { return };
    let mkfs = r#"mkfs = 'mkfs.ext4 -q -b 4096 -m 0 "$BROWNOUT_DEVICE"'"#;
    env.write_description("ext4", &format!("{mkfs}\nlacks = ['freeze']"));
    let ran = env.fs("full own.toml --size 32M", &[]).fails_with(&["full/user/reserve"]);
    assert_snapshot(&ran.checks(&["full/user/reserve"]));
}

#[test]
fn losing_accepted_data_fails_even_if_a_sync_reports_enospc() {
    let Some(faultfs) = FaultFs::new() else { return };
    faultfs.write_description("defers-no-space");
    let ran = faultfs.0.fs("full own.toml --size 32M", &[]).is("FAIL");
    assert!(ran.ids("fail").contains(&"full/root/read-back"), "{}", ran.text);
}

#[test]
fn an_unnecessary_reclaim_command_gives_could_not_run() {
    let Some(env) = root_env(&[]) else { return };
    env.write_description("ext4", "reclaim = 'true'\nneeds-reclaim = true\nlacks = ['freeze']");
    let ran = env.fs("full own.toml --size 32M", &[]).is("COULD-NOT-RUN");
    assert!(ran.ids("could-not-run").contains(&"full/root/reclaim-control"), "{}", ran.text);
}

#[test]
fn a_driver_that_hides_enospc_fails() {
    let Some(faultfs) = FaultFs::new() else { return };
    faultfs.write_description("hides-no-space");
    let ran = faultfs.0.fs("full own.toml --size 32M", &[]).is("FAIL");
    assert!(
        ran.ids("fail").contains(&"full/root/read-back") && ran.count("files_damaged_count") > 0,
        "{}",
        ran.text
    );
}
