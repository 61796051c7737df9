//! Benchmarks of `brownout-sim`: exploring crash states, copying a `SimFs`, and the overhead of
//! `RealFs`.

use std::hint::black_box;
use std::os::unix::fs::FileExt;
use std::{fs, io};

use brownout_sim::{Crash, CrashTest, File, Fs, RealFs, SimFs};

use crate::{dir, store, timed};

pub(crate) fn time_exploration() {
    const RUNS: u64 = 50;
    let check = |(), fs: &SimFs| if store::is_store(fs)? { Ok(()) } else { Err("no store".into()) };
    let test = CrashTest::new(
        |fs| Ok(store::workload(fs, |commit| fs.acknowledge(commit))?),
        |_| Ok(()),
        check,
    );
    let test = test.setup(|fs| Ok(store::setup(fs)?)).integrity_only().inject([]).depth(1).seed(1);
    timed(RUNS * test.run().states(), || (0..RUNS).for_each(|_| drop(black_box(test.run()))));
}

pub(crate) fn time_copies(is_fork: bool, files: u32) {
    const COPIES: u64 = 20_000;
    let fs = SimFs::new();
    (0..files).for_each(|number| fs.write(number.to_string(), [1; 10_000]).unwrap());
    fs.sync_everything();
    drop(fs.crash(Crash::LoseAll));
    fs.write("0", "new").and(fs.rename("0", "1")).unwrap();
    let copy = || if is_fork { fs.fork() } else { fs.crash(Crash::LoseAll) };
    timed(COPIES, || (0..COPIES).for_each(|_| drop(black_box(copy()))));
}

/// Times positioned I/O, a file's create-rename-remove cycle, and metadata calls, through `RealFs`
/// or `std::fs`.
pub(crate) fn time_calls(uses_real_fs: bool) {
    const ROUNDS: u64 = 1000;
    let (dir, page) = (dir(), [7; 4096]);
    let (a, b) = (dir.join("a"), dir.join("b"));
    let file = fs::File::create_new(dir.join("pages")).unwrap();
    let with_real_fs = || -> io::Result<()> {
        File::write_all_at(&file, &page, 0).and(File::read_exact_at(&file, &mut [0; 4096], 0))?;
        RealFs.write(&a, page).and(RealFs.rename(&a, &b)).and(RealFs.sync_dir(&dir))?;
        RealFs.read(&b).and(RealFs.remove_file(&b))?;
        RealFs.exists(&a).and(RealFs.metadata(&dir)).and(RealFs.read_dir(&dir)).map(drop)
    };
    let with_std = || -> io::Result<()> {
        FileExt::write_all_at(&file, &page, 0).and(FileExt::read_exact_at(
            &file,
            &mut [0; 4096],
            0,
        ))?;
        fs::write(&a, page).and(fs::rename(&a, &b)).and(fs::File::open(&dir)?.sync_all())?;
        fs::read(&b).and(fs::remove_file(&b))?;
        let entries = fs::exists(&a).and(fs::metadata(&dir)).and(fs::read_dir(&dir))?;
        let kinds = entries
            .map(|entry| entry.and_then(|entry| Ok((entry.file_name(), entry.file_type()?))));
        kinds.collect::<io::Result<Vec<_>>>().map(drop)
    };
    timed(ROUNDS, || {
        (0..ROUNDS).for_each(|_| if uses_real_fs { with_real_fs() } else { with_std() }.unwrap())
    });
}
