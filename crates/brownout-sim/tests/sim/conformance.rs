//! Runs the conformance cases on correct backends, and on backends with deliberate bugs.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use brownout_sim::conformance::{Results, Status, Suite};
use brownout_sim::work::Counted;
use brownout_sim::{
    AnyFs, Call, Contract, Crash, DirEntry, Fault, Fs, Metadata, Model, OpenOptions, RealFs,
    SimFile, SimFs,
};

use crate::{assert_contains, panic_message};

fn fresh(model: Model) -> io::Result<(SimFs, PathBuf)> {
    let fs = SimFs::new().with_model(model);
    fs.create_dir("case")?;
    fs.sync_everything();
    Ok((fs, "case".into()))
}

fn fail(fs: &SimFs, call: Call, path: &Path, kind: ErrorKind) -> io::Result<()> {
    fs.inject(Fault::error(kind).on(call).path(path.to_str().unwrap()));
    Ok(())
}

fn ids(results: &Results, status: Status) -> Vec<&'static str> {
    results.cases().iter().filter(|case| case.status == status).map(|case| case.id).collect()
}

#[test]
fn the_simulation_passes_every_case_that_its_model_has() {
    let run = |model| {
        Suite::new(move || fresh(model))
            .crash_with(|fs, n| Ok(fs.crash(Crash::Seeded(n))))
            .fail_with(fail)
            .run()
    };
    [Model::Posix, Model::Ext4, Model::Xfs, Model::Btrfs]
        .into_iter()
        .for_each(|model| run(model).assert_all_pass());
    let windows = run(Model::Windows);
    windows.assert_no_failure();
    assert!(
        ids(&windows, Status::Unsupported).iter().all(|id| id.starts_with("dir-sync/")),
        "{windows}"
    );
}

#[test]
fn cases_that_need_hooks_are_unsupported_on_a_wrapped_real_backend() {
    let scratch = tempfile::tempdir().unwrap();
    let results = Suite::new(|| {
        Ok((
            AnyFs::new(Counted::new(std::sync::Arc::new(&RealFs))),
            tempfile::tempdir_in(&scratch)?.keep(),
        ))
    })
    .run();
    results.assert_no_failure();
    assert_eq!(
        [Status::Pass, Status::Unsupported].map(|status| ids(&results, status).len()),
        [22, 19],
        "{results}"
    );
    assert_contains(panic_message(|| results.assert_all_pass()), "UNSUPPORTED  observe/denied");
}

#[test]
fn a_selection_that_runs_no_case_does_not_pass() {
    let suite = || Suite::new(|| fresh(Model::Posix));
    assert_contains(panic_message(|| suite().only("nothing/").run()), "no case begins with");
    assert_contains(
        panic_message(|| suite().only("crash/").run().assert_no_failure()),
        "no case could be tried",
    );
    let inert = suite().fail_with(|_, _, _, _| Ok(())).only("observe/denied").run();
    assert_eq!(inert.status("observe/denied"), Some(Status::Unsupported));
}

/// A simulated filesystem with the deliberate bug that the string names.
struct BuggyFs(SimFs, &'static str);

macro_rules! delegate {
    ($($method:ident($($path:ident),+) -> $output:ty),+) => {$(
        fn $method(&self, $($path: impl AsRef<Path>),+) -> io::Result<$output> {
            self.0.$method($($path),+)
        }
    )+};
}

impl Fs for BuggyFs {
    type File = SimFile;

    delegate!(
        symlink_metadata(path) -> Metadata, read_dir(path) -> Vec<DirEntry>, read_link(path) -> PathBuf, create_dir(path) -> (),
        hard_link(original, link) -> (), symlink(target, link) -> (), remove_file(path) -> (), remove_dir(path) -> ()
    );

    fn open_with(&self, path: impl AsRef<Path>, options: OpenOptions) -> io::Result<SimFile> {
        self.0.open_with(path, options)
    }

    fn metadata(&self, path: impl AsRef<Path>) -> io::Result<Metadata> {
        self.0
            .metadata(path)
            .map_err(|error| if self.1 == "blind" { ErrorKind::NotFound.into() } else { error })
    }

    fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
        if self.1 == "removes first" && self.0.exists(&from)? {
            drop(self.0.remove_file(&to));
        }
        self.0.rename(from, to)
    }

    fn sync_dir(&self, path: impl AsRef<Path>) -> io::Result<()> {
        if self.1 == "no sync" { self.0.read_dir(path).map(drop) } else { self.0.sync_dir(path) }
    }

    fn contract(&self) -> Contract {
        let mut contract = Contract::POSIX;
        (contract.names_need_no_sync, contract.writes_need_no_sync) =
            (self.1 == "claims", self.1 == "claims");
        contract
    }
}

fn failures(bug: &'static str, crash: Option<fn(u64) -> Crash>) -> Vec<&'static str> {
    let suite = Suite::new(|| fresh(Model::Posix).map(|(fs, dir)| (BuggyFs(fs, bug), dir)))
        .fail_with(|fs, call, path, kind| fail(&fs.0, call, path, kind));
    let suite = match crash {
        Some(crash) => suite.crash_with(move |fs, n| Ok(BuggyFs(fs.0.crash(crash(n)), bug))),
        None => suite,
    };
    ids(&suite.run(), Status::Fail)
}

#[test]
fn each_bug_fails_its_own_cases() {
    let of = |bug| failures(bug, Some(Crash::Seeded));
    assert_eq!(of("none"), [""; 0]);
    assert_eq!(of("blind"), ["observe/denied", "observe/interrupted", "observe/timed-out"]);
    assert_eq!(
        of("removes first"),
        ["rename/onto-itself", "crash/replace-is-old-or-new", "replace/failure-keeps-the-old"]
    );
    assert!(
        ["create", "rename", "unlink"]
            .iter()
            .all(|kept| of("no sync").contains(&&*format!("dir-sync/keeps-{kept}")))
    );
}

#[test]
fn a_stronger_contract_must_be_claimed_and_proved() {
    let (both, gentle) =
        (["contract/names", "contract/writes"], Some((|_| Crash::LoseNothing) as fn(u64) -> Crash));
    assert_eq!(failures("claims", None), both);
    assert_eq!(failures("claims", Some(Crash::Seeded)), both);
    assert_eq!(failures("none", gentle), both);
    assert_eq!(failures("claims", gentle), [""; 0]);
}
