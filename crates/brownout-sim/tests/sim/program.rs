//! Generates seeded random sequences of filesystem calls, for comparing two backends.

use std::fs::TryLockError;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use brownout_base::{Rng, Seed};
use brownout_sim::{File, FileType, Fs, OpenOptions};

pub(crate) struct RandomProgram<'a, F: Fs> {
    fs: &'a F,
    root: PathBuf,
    random: Rng,
    /// Whether the program also makes unusual calls that are likely to fail.
    has_edge_cases: bool,
    /// The open files, each with whether it is a directory.
    files: Vec<(F::File, bool)>,
}

impl<'a, F: Fs> RandomProgram<'a, F> {
    pub(crate) fn new(fs: &'a F, root: &Path, seed: u64, has_edge_cases: bool) -> Self {
        Self {
            fs,
            root: root.to_owned(),
            random: Rng::new(Seed(seed), "program"),
            has_edge_cases,
            files: Vec::new(),
        }
    }

    /// A path that ends strictly below the directory that it starts from, so that `..` after it
    /// cannot escape.
    fn name(&mut self) -> String {
        let (dirs, names) = (["", "", "", "d/", "d/", "e/", "d/e/", "a/"], ["a", "b", "d", "e"]);
        let [dirs, names] =
            if self.has_edge_cases { [&dirs[..], &names[..]] } else { [&dirs[..4], &names[..2]] };
        format!("{}{}", self.random.pick(dirs).unwrap(), self.random.pick(names).unwrap())
    }

    fn path(&mut self) -> PathBuf {
        let (name, other) = (self.name(), self.name());
        let odd = if self.has_edge_cases { self.random.below(24) } else { u64::MAX };
        self.root.join(match odd {
            0 => format!("{name}/"),
            1 => format!("{name}/."),
            2 => format!("{name}/.."),
            3 => format!("{name}/..//{other}"),
            4 => format!("./{name}"),
            _ => name,
        })
    }

    fn open(&mut self) -> io::Result<String> {
        let (path, has_edge_cases) = (self.path(), self.has_edge_cases);
        let mut flag =
            |percent, usual| if has_edge_cases { self.random.chance(percent) } else { usual };
        let options =
            OpenOptions::new().read(flag(70, true)).write(flag(70, true)).create(flag(50, true));
        let options = options
            .append(flag(15, false))
            .create_new(flag(10, false))
            .truncate(self.random.chance(20));
        let file = self.fs.open_with(&path, options)?;
        self.files.push((file, self.fs.metadata(&path)?.is_dir()));
        Ok(String::new())
    }

    fn on_file(&mut self) -> io::Result<String> {
        let (index, reach) = (
            self.random.below(self.files.len() as u64) as usize,
            if self.has_edge_cases { 9000 } else { 500 },
        );
        let (offset, len) = (self.random.below(reach), self.random.below(reach / 3) as usize);
        let (mut bytes, choice) =
            (self.random.bytes(len), self.random.below(if self.has_edge_cases { 15 } else { 7 }));
        let (file, is_dir) = &mut self.files[index];
        let locked = |result: Result<(), TryLockError>| Ok(format!("{result:?}"));
        match choice {
            0 | 1 => file.write(&bytes).map(show),
            2 | 3 => file.write_at(&bytes, offset).map(show),
            4 => file.set_len(offset).map(show),
            5 => file.sync_all().map(show),
            6 => file.sync_data().map(show),
            7 => file.read(&mut bytes).map(|len| show(&bytes[..len])),
            8 => file.read_at(&mut bytes, offset).map(|len| show(&bytes[..len])),
            // The size of a directory depends on the filesystem, so it is not compared.
            9 if !*is_dir => file
                .seek(
                    [SeekFrom::Start(offset), SeekFrom::End(-(len as i64)), SeekFrom::Current(-9)]
                        [len % 3],
                )
                .map(show),
            10 if !*is_dir => file.size().map(show),
            11 => locked(file.try_lock()),
            12 => locked(file.try_lock_shared()),
            13 => file.unlock().map(show),
            _ => Ok(show(self.files.swap_remove(index).1)),
        }
    }

    /// Makes one random call, and returns a description of the call and its result.
    pub(crate) fn step(&mut self) -> String {
        let (fs, path, other) = (self.fs, self.path(), self.path());
        let (name, choice) =
            (self.name(), self.random.below(if self.has_edge_cases { 30 } else { 16 }));
        let result = match choice {
            0..=6 if !self.files.is_empty() => self.on_file(),
            0..=8 => self.open(),
            // With both a bad trailing slash and a bad target, Linux versions differ on which error
            // they report.
            9..=11 if [&path, &other].iter().any(|path| show(path).ends_with("/\"")) => {
                fs.rename(&path, &other).map(show).map_err(|error| match error.kind() {
                    io::ErrorKind::DirectoryNotEmpty => io::ErrorKind::NotADirectory.into(),
                    _ => error,
                })
            }
            9..=11 => fs.rename(&path, &other).map(show),
            12 => fs.remove_file(&path).map(show),
            13 => fs.hard_link(&path, &other).map(show),
            14 => fs.sync_dir(path.parent().unwrap()).map(show),
            15 => fs.create_dir(self.root.join("d")).map(show),
            16 => fs.create_dir(&path).map(show),
            17 => fs.create_dir_all(&path).map(show),
            18 => fs.remove_dir(&path).map(show),
            19 => fs
                .symlink(
                    self.random
                        .pick(&[self.root.join(&name), format!("{name}/").into(), name.into()])
                        .unwrap(),
                    &path,
                )
                .map(show),
            20 => fs.read_link(&path).map(show),
            21 => fs
                .metadata(&path)
                .map(|found| show((found.file_type(), found.is_file().then_some(found.len())))),
            22 => fs.symlink_metadata(&path).map(|found| show(found.file_type())),
            23 => fs.read_dir(&path).map(|entries| show(entries.len())),
            24 => fs.read(&path).map(show),
            25 => fs.publish(&path, name).map(show),
            26 => fs.exists(&path).map(show),
            27 => fs.sync_dir(&path).map(show),
            28 => fs.write(self.root.join("n".repeat(255 + name.len() % 4 / 3)), "").map(show),
            _ => fs.remove_file(&path).map(show),
        };
        format!("{choice} {path:?} {other:?}: {:?}", result.map_err(|error| error.kind()))
    }
}

fn show(value: impl std::fmt::Debug) -> String {
    format!("{value:?}")
}

/// The names, types and contents of everything under `dir`, as one line.
pub(crate) fn listing(fs: &impl Fs, dir: &Path) -> String {
    let mut entries = fs.read_dir(dir).unwrap();
    entries.sort_by(|a, b| a.file_name().cmp(b.file_name()));
    let describe = |entry: &brownout_sim::DirEntry| {
        let path = dir.join(entry.file_name());
        let body = match entry.file_type() {
            FileType::Dir => listing(fs, &path),
            FileType::Symlink => show(fs.read_link(&path).unwrap()),
            _ => fs.read(&path).unwrap().escape_ascii().to_string(),
        };
        format!("{:?} {:?} [{body}] ", entry.file_name(), entry.file_type())
    };
    entries.iter().map(describe).collect()
}
