//! Walks a directory tree in a fixed order, with one directory listing per level in memory.

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io;
use std::path::Path;

use brownout_process::heartbeat;

const MAX_DEPTH: usize = 1000;

pub(crate) fn sorted_names(dir: &Path) -> io::Result<Vec<OsString>> {
    let names = fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name()));
    let mut names: Vec<OsString> = names.collect::<io::Result<_>>()?;
    names.sort_unstable();
    Ok(names)
}

/// Calls `visit` for each entry under `root`, in sorted order, each directory before its contents.
/// `visit` and `to_error` get paths relative to `root`.
pub(crate) fn walk<E>(
    root: &Path,
    to_error: &dyn Fn(&Path, io::Error) -> E,
    visit: &mut dyn FnMut(&Path, &Metadata) -> Result<(), E>,
) -> Result<(), E> {
    let list = |dir: &Path| match sorted_names(&root.join(dir)) {
        Ok(names) => Ok((dir.to_owned(), names.into_iter())),
        Err(cause) => Err(to_error(dir, cause)),
    };
    let mut levels = vec![list(Path::new(""))?];
    while let Some((dir, names)) = levels.last_mut() {
        let Some(path) = names.next().map(|name| dir.join(name)) else {
            levels.pop();
            continue;
        };
        let metadata = fs::symlink_metadata(root.join(&path)).map_err(|it| to_error(&path, it))?;
        visit(&path, &metadata)?;
        heartbeat();
        if metadata.is_dir() {
            if levels.len() > MAX_DEPTH {
                let cause = io::Error::other("directories are nested more than 1,000 deep");
                return Err(to_error(&path, cause));
            }
            levels.push(list(&path)?);
        }
    }
    Ok(())
}
