//! Tests with `plantedfs`, an out-of-tree kernel module that has deliberate bugs.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use super::guest_env;
use crate::support::{TestEnv, has_program, is_available};

const DESCRIPTION: &str = "version = 1\nname = 'plantedfs'\ntype = 'plantedfs'\npack = 'false'\nheaders = [{ offset = 0, length = 8 }]";

/// Returns a test directory that has `plantedfs.ko`, and the kernel release that it is built for.
fn env_with_module() -> Option<(TestEnv, String)> {
    static MODULE: OnceLock<Vec<u8>> = OnceLock::new();
    let env = guest_env().filter(|_| has_program("make") && has_program("addr2line"))?;
    let package =
        env.command("dpkg-deb").args(["-f", "kernel.deb", "Package"]).output().unwrap().stdout;
    let release = String::from_utf8(package).unwrap().trim().replace("linux-image-", "");
    let headers = format!("/usr/src/linux-headers-{release}");
    is_available(Path::new(&headers).exists(), &headers).then_some(())?;
    let module = MODULE.get_or_init(|| build_module(&env, &headers));
    fs::write(env.path("plantedfs.ko"), module).unwrap();
    Some((env, release))
}

fn build_module(env: &TestEnv, headers: &str) -> Vec<u8> {
    fs::write(env.path("plantedfs.c"), include_str!("../../programs/plantedfs/plantedfs.c"))
        .unwrap();
    fs::write(env.path("Kbuild"), "obj-m := plantedfs.o\nccflags-y := -g\n").unwrap();
    let made = env
        .command("make")
        .args(["-C", headers, &format!("M={}", env.path_string("")), "modules"])
        .output()
        .unwrap();
    assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    fs::read(env.path("plantedfs.ko")).unwrap()
}

#[test]
fn a_warning_a_panic_and_a_hang_are_each_traced_to_their_byte_and_the_run_goes_on() {
    let Some((env, _)) = env_with_module() else { return };
    fs::write(env.path("own.toml"), DESCRIPTION).unwrap();
    fs::write(env.path("seed.img"), format!("PLANTED!wph{}", "-".repeat(30))).unwrap();
    let line = "fs fuzz own.toml --module plantedfs.ko --from seed.img --images 8 --seed 694 --timeout 1s --evidence e";
    let ran = env.run_in_guest(line, &[]).is("FAIL").says("plantedfs.c:17").says("byte 9 is wrong");
    let bugs = [
        ("warning/planted_warning", "8:77>"),
        ("panic/planted_panic", "9:70>"),
        ("hang/planted_hang", "10:68>"),
    ];
    for (id, change) in bugs {
        let needed = ran.note(&format!("fuzz/{id}"), "it needs");
        assert!(needed.starts_with(change) && !needed.contains(' '), "{}", ran.text);
    }
    assert_eq!((ran.ids("fail").len(), ran.count("images_count")), (3, 8));
    assert!(
        ran.ids("skipped").contains(&"kernel/kasan")
            && env.read("e/console.log").contains("byte 8 is wrong")
    );
    assert_eq!(env.read("e/images.txt").lines().count(), 8);
    env.run(&["replay", "e", "1"]).fails_with(&ran.ids("fail")[..1]);
}

#[test]
fn bugs_at_load_test_and_unload_are_found_and_a_mismatched_module_is_refused() {
    let Some((env, release)) = env_with_module() else { return };
    fs::write(
        env.path("known.toml"),
        "version = 1\n[[expect]]\nid = 'kernel/warning/*'\nreason = 'planted'",
    )
    .unwrap();
    let more = [
        "--module",
        "plantedfs.ko warns_at_load=1 is_sticky=1 panics_in=vfs_symlink",
        "--before-load",
        "test ! -e /sys/module/plantedfs",
    ];
    let ran = env.run_in_guest(
        "posix --on ext4 --include rmdir/* --exclude */*/* --expect known.toml --seed 7 --evidence e",
        &more,
    );
    let ran = ran.fails_with(&["kernel/panic/planted_trap", "kernel/rmmod/plantedfs"]);
    let ran = ran.says("loading the modules").says("the case feature/symlinks ran");
    assert!(
        ran.ids("expected").len() == 1 && ran.ids("pass").iter().any(|id| id.starts_with("rmdir/"))
    );

    assert!(env.read("e/results.jsonl").contains("rmdir/"));

    let mut module = fs::read(env.path("plantedfs.ko")).unwrap();
    let magic = format!("vermagic={release}");
    let at = module.windows(magic.len()).position(|bytes| bytes == magic.as_bytes()).unwrap();
    module[at + "vermagic=".len()] = b'1';
    fs::write(env.path("other.ko"), module).unwrap();
    let both = format!("built for Linux 1{}, but the guest kernel is {release}", &release[1..]);
    env.run_in_guest("fs fuzz ext4 --module other.ko", &[]).is("COULD-NOT-RUN").says(&both);
}
