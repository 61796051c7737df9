//! The outcomes observed on real filesystems: one test for each row of the table in
//! `docs/models.md`.
//!
//! A model must allow every observed outcome. Where its rules guarantee an outcome, it must allow
//! no other.

use brownout_model::PersistenceModel;

use crate::script::outcomes;

/// `columns` lists the trees observed on ext4, XFS and Btrfs. A leading `!` means that the model
/// must allow no others.
#[track_caller]
fn assert_row(script: &str, columns: [&str; 3]) {
    for (model, column) in [PersistenceModel::Ext4, PersistenceModel::Xfs, PersistenceModel::Btrfs]
        .into_iter()
        .zip(columns)
    {
        let allowed = outcomes(script, model);
        let seen: Vec<&str> = column.trim_start_matches('!').split(" or ").collect();
        for tree in &seen {
            assert!(allowed.contains(*tree), "{model} must allow {tree:?}, and allows {allowed:?}");
        }
        assert!(
            !column.starts_with('!') || allowed.len() == seen.len(),
            "{model} allows too much: {allowed:?}"
        );
        assert!(allowed.is_subset(&outcomes(script, PersistenceModel::Posix)));
    }
}

#[test]
fn each_model_is_shown_by_its_name() {
    assert_eq!(
        PersistenceModel::ALL.map(|model| model.to_string()),
        ["posix", "ext4", "xfs", "btrfs"]
    );
}

#[test]
fn create_under_new_directories_write_fsync_the_file() {
    assert_row(
        "mkdir d; mkdir d/e; create d/e/f; write d/e/f 0 a 9; fsync d/e/f",
        ["!d/ d/e/ d/e/f=a9"; 3],
    );
}

#[test]
fn create_write_fsync_the_directory() {
    assert_row("create f; write f 0 a 9; fsync .", ["f="; 3]);
}

#[test]
fn write_fsync_rename() {
    assert_row("create t | write t 0 a 9; fsync t; rename t f", ["t=a9"; 3]);
}

#[test]
fn write_rename_over_an_existing_file_fsync_the_directory() {
    assert_row(
        "create f; write f 0 o 5 | create t; write t 0 a 9; rename t f; fsync .",
        ["f=a9 or f=0x9", "f=", "f="],
    );
}

#[test]
fn write_rename_to_a_new_name_fsync_the_directory() {
    assert_row("create t; write t 0 a 9; rename t f; fsync .", ["f="; 3]);
}

#[test]
fn rename_or_link_fsync_the_file() {
    assert_row("create t | rename t f; fsync f", ["!f="; 3]);
    assert_row("create t | link t f; fsync f", ["!f= t="; 3]);
}

#[test]
fn rename_fdatasync_the_file() {
    assert_row("create t | rename t f; fdatasync f", ["t=", "f=", "!f="]);
}

#[test]
fn unlink_then_create_and_fsync_a_file_in_another_directory() {
    assert_row(
        "create x; mkdir d | unlink x; create d/f; fsync d/f",
        ["!d/ d/f=", "!d/ d/f=", "d/ d/f= x="],
    );
}

#[test]
fn unlink_fsync_an_unrelated_clean_file() {
    assert_row("create x; create y | unlink x; fsync y", ["x= y= or y=", "x= y=", "x= y="]);
}

#[test]
fn unlink_fsync_an_unrelated_clean_directory() {
    assert_row("create x; mkdir d | unlink x; fsync d", ["!d/", "d/ x=", "d/ x="]);
}

#[test]
fn move_across_directories_fsync_the_new_one() {
    assert_row(
        "mkdir a; mkdir b; create a/x | rename a/x b/x; fsync b",
        ["!a/ b/ b/x=", "!a/ b/ b/x=", "a/ a/x= b/ b/x="],
    );
}

#[test]
fn move_across_directories_fsync_the_old_one() {
    assert_row("mkdir a; mkdir b; create a/x | rename a/x b/x; fsync a", ["!a/ b/ b/x="; 3]);
}

#[test]
fn truncate_and_write_then_create_and_fsync_another_file() {
    assert_row(
        "create f; write f 0 o 5 | truncate f 0; write f 0 a 9; create g; fsync g",
        ["f=a9 g=", "f=a9 g=", "f=o5 g="],
    );
}

#[test]
fn append_then_create_and_fsync_another_file() {
    assert_row(
        "create f; write f 0 o 4096 | write f 4096 a 600; create g; fsync g",
        ["f=o4096 g="; 3],
    );
}

#[test]
fn append_inside_the_last_block_then_create_and_fsync_another_file() {
    assert_row(
        "create f; write f 0 o 5 | write f 5 a 9; create g; fsync g",
        ["f=o5.0x9 g=", "f=o5 g=", "f=o5 g="],
    );
}

#[test]
fn overwrite_sync_file_range() {
    assert_row("create f; write f 0 o 5 | write f 0 a 5; sync_file_range f", ["f=o5"; 3]);
}

#[test]
fn move_a_directory_then_write_and_fsync_a_file_in_it() {
    assert_row(
        "mkdir a; create a/f | rename a c; write c/f 0 a 9; fsync c/f",
        ["!c/ c/f=a9", "!c/ c/f=a9", "a/ a/f=a9"],
    );
}

#[test]
fn rename_append_then_sync_a_range_elsewhere_in_the_file() {
    let script = "create a; create f; write f 0 o 4096 | rename a b; write f 4096 t 4";
    assert_row(&format!("{script}; write f 0 n 3; msync f 0 3"), ["a= f=n3.o4093"; 3]);
    assert_row(
        &format!("{script}; msync f 4096 4"),
        ["!b= f=o4096.t4", "!b= f=o4096.t4", "a= f=o4096.t4"],
    );
}

#[test]
fn collapse_then_overwrite() {
    let script =
        "create f; write f 0 o 4096; write f 4096 p 4096 | collapse f 0 4096; write f 0 n 3";
    let seen = "!f=o4096.p4096 or f=o4096.n3.p4093 or f=p4096 or f=n3.p4093";
    assert_row(script, [seen; 3]);
    assert_row(&format!("{script}; msync f 0 3"), ["!f=n3.p4093"; 3]);
}

#[test]
fn rename_in_a_directory_that_has_the_dirsync_flag() {
    let script = "create a | rename a b; flagged .";
    let allowed =
        PersistenceModel::ALL.map(|model| Vec::from_iter(outcomes(script, model)).join(" or "));
    assert_eq!(allowed, ["b=", "b=", "a= or b=", "a= or b="]);
}
