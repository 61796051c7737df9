use std::fs::{File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};

use brownout_model::{Change, Inode, Name, Place};
use brownout_process::Scratch;
use brownout_sys::Spool;

use super::*;
use crate::{Ownership, snapshot};

fn read(dir: &Path) -> Tree {
    snapshot(dir, Ownership::Ours, &mut Spool::new(&std::env::temp_dir())).unwrap().tree
}

fn sample(dir: &Path) -> Tree {
    fs::create_dir_all(dir.join("d/locked")).unwrap();
    fs::create_dir_all(dir.join("e/deep")).unwrap();
    fs::write(dir.join("d/f"), "inside").unwrap();
    fs::write(dir.join("e/deep/big"), vec![9; 300_000]).unwrap();
    fs::write(dir.join("g"), "plain").unwrap();
    fs::write(dir.join(OsStr::from_bytes(b"odd \n\xff")), vec![7; 200_000]).unwrap();
    fs::hard_link(dir.join("d/f"), dir.join("d/locked/twin")).unwrap();
    File::create(dir.join("sparse")).unwrap().write_all_at(b"x", 1 << 33).unwrap();
    symlink("/nowhere", dir.join("link")).unwrap();
    fs::set_permissions(dir.join("g"), Permissions::from_mode(0o400)).unwrap();
    fs::set_permissions(dir.join("d/locked"), Permissions::from_mode(0o500)).unwrap();
    read(dir)
}

/// `tree`, and relatives of it.
fn family(tree: &Tree) -> Vec<Tree> {
    let inode = |path: &str| tree.lookup(path.as_bytes()).unwrap();
    let place = |dir: Inode, name: &str| Place { dir, name: Name::new(name.as_bytes()).unwrap() };
    let changes = [
        Change::SyncAll,
        Change::Write { inode: inode("e/deep/big"), offset: 70_000, data: "new".into() },
        Change::Resize { inode: inode("e/deep/big"), size: 100 },
        Change::Write { inode: inode("d/f"), offset: 1, data: "N".into() },
        Change::Unlink { place: place(inode("d"), "f") },
        Change::Link { inode: inode("e/deep/big"), place: place(Inode::ROOT, "second") },
        Change::Exchange { from: place(Inode::ROOT, "d"), to: place(Inode::ROOT, "e") },
        Change::Rename { from: place(Inode::ROOT, "link"), to: place(Inode::ROOT, "g") },
    ];
    let changed = |change: &Change| {
        let mut changed = tree.clone();
        changed.apply(change).unwrap();
        changed
    };
    changes.iter().map(changed).collect()
}

fn poke(path: &Path, offset: u64) -> io::Result<()> {
    File::options().write(true).open(path)?.write_all_at(b"junk", offset)
}

#[test]
fn it_repairs_whatever_a_check_did_and_writes_through_no_link() {
    let scratch = Scratch::new(&std::env::temp_dir()).unwrap();
    let [source, root, outside] =
        ["source", "root", "outside"].map(|name| scratch.path().join(name));
    let trees = family(&sample(&source));
    fs::create_dir_all(outside.join("locked")).unwrap();
    fs::write(outside.join("f"), "precious").unwrap();
    let untouched = read(&outside).digest();
    let replace = |name: &str| Some(root.join(name)).inspect(|path| remove(path).unwrap()).unwrap();
    let vandals: [&dyn Fn() -> io::Result<()>; 10] = [
        &|| Ok(()),
        &|| symlink(&outside, replace("d")),
        &|| symlink(outside.join("f"), replace("g")),
        &|| fs::hard_link(outside.join("f"), replace("g")),
        &|| poke(&root.join("sparse"), 1 << 20),
        &|| poke(&root.join("d/locked/twin"), 0),
        &|| poke(&root.join("e/deep/big"), 9),
        &|| fs::create_dir(root.join("e/new")).and_then(|()| fs::write(root.join("e/new/f"), "x")),
        &|| {
            fs::rename(root.join("e"), root.join("away"))
                .and_then(|()| fs::create_dir(root.join("e")))
        },
        &|| remove(&root).and_then(|()| symlink(&outside, &root)),
    ];
    fs::create_dir(&root).unwrap();
    let mut mirror = Mirror::new(&root);
    for (vandal, tree) in
        vandals.iter().flat_map(|vandal| trees.iter().map(move |tree| (vandal, tree)))
    {
        mirror.lay_out(&trees[0]).unwrap();
        assert!(crate::difference(&root, &trees[0], 0).unwrap().is_none());
        vandal().unwrap();
        mirror.lay_out(tree).unwrap();
        let difference = crate::difference(&root, tree, 0).unwrap();
        assert!(difference.is_none(), "{difference:?}");
        assert_eq!(read(&outside).digest(), untouched);
    }
    assert!(mirror.watch.is_some(), "an audit failed");
}

#[test]
fn a_write_that_inotify_misses_is_found_by_the_audit() {
    let scratch = Scratch::new(&std::env::temp_dir()).unwrap();
    let [source, root, alias] = ["source", "root", "alias"].map(|name| scratch.path().join(name));
    let (tree, mut mirror) = (sample(&source), Mirror::new(&root));
    mirror.lay_out(&tree).unwrap();
    fs::hard_link(root.join("e/deep/big"), &alias).unwrap();
    poke(&alias, 0).unwrap();
    mirror.lay_out(&tree).unwrap();
    assert_eq!(read(&root).digest(), tree.digest());
}

#[test]
fn told_where_a_file_was_written_it_looks_nowhere_else() {
    let scratch = Scratch::new(&std::env::temp_dir()).unwrap();
    let [source, root] = ["source", "root"].map(|name| scratch.path().join(name));
    let (tree, mut mirror, big) = (sample(&source), Mirror::new(&root), root.join("e/deep/big"));
    mirror.lay_out(&tree).unwrap();
    poke(&big, 5).and_then(|()| poke(&big, 200_000)).unwrap();
    let told: RangeSet<u64> = std::iter::once(5..9).collect();
    mirror.note_written([((&fs::metadata(&big).unwrap()).into(), told)].into());
    mirror.lay_out(&tree).unwrap();
    let difference = crate::difference(&root, &tree, 0).unwrap().unwrap();
    assert_eq!(difference.what, "differs from the trace at byte 200000");
}
