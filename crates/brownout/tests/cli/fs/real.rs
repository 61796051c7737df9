//! `crash --on`.

use super::lab;
use crate::support::{CHECK, NO_DIRECTORY_SYNC, SAFE};

#[test]
fn a_real_filesystem_confirms_a_finding_with_an_image_and_passes_its_fix() {
    let Some(lab) = lab(&["mkfs.xfs", "mkfs.btrfs"]) else { return };
    for name in ["ext4", "xfs", "btrfs"] {
        let ran = lab.save(&["--on", name], SAFE).is("PASS");
        assert!(
            ran.count("images_mounted_count") > 0 && ran.count("states_outside_model_count") == 0
        );
    }
    let ran = lab
        .save(&["--on", "ext4", "--size", "32M", "--evidence", "e"], NO_DIRECTORY_SYNC)
        .finds(&["crash/lost-rename/f"]);
    let image = ran.note("crash/lost-rename/f", "real image").split(',').next().unwrap();
    let look = format!("cp {image} copy; mkdir m; mount -o loop copy m && grep -x old m/data/f");
    assert!(
        lab.command("unshare")
            .args(["--mount", "sh", "-c", &look])
            .output()
            .unwrap()
            .status
            .success()
    );
    lab.run(&["replay", "e"]).is("FAIL");
}

#[test]
fn a_loss_that_no_model_allows_is_blamed_on_the_filesystem() {
    let Some(lab) = lab(&[]) else { return };
    lab.save(&["--on", "ext4", "--size", "32M", "--mount-options", "nobarrier"], SAFE)
        .finds(&["crash/outside-the-model"]);
}

#[test]
fn the_power_can_fail_after_a_workload_that_syncs_nothing() {
    let Some(lab) = lab(&[]) else { return };
    std::fs::create_dir(lab.path("from")).unwrap();
    std::fs::write(lab.path("from/f"), "old").unwrap();
    let options = ["--on", "ext4", "--size", "32M", "--from", "from", "--check", CHECK];
    lab.crash(&options, "rm f; echo new > f; echo saved").is("FAIL").says("f holds ''");
}
