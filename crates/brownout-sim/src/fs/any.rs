//! [`AnyFs`], a filesystem whose concrete type has been erased.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use super::{Contract, DirEntry, File, Fs, Metadata, OpenOptions};

/// A type-erased filesystem, for where you would otherwise use `Arc<dyn Fs>`. Clones share the same
/// filesystem.
///
/// ```
/// use brownout_sim::{AnyFs, RealFs};
///
/// struct Engine {
///     fs: AnyFs,
/// }
/// let engine = Engine { fs: AnyFs::new(RealFs) };
/// ```
#[derive(Clone)]
pub struct AnyFs(Arc<dyn Erased>);

impl AnyFs {
    /// Wraps `fs`.
    pub fn new(fs: impl Fs + 'static) -> Self {
        Self(Arc::new(fs))
    }
}

impl fmt::Debug for AnyFs {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("AnyFs").finish_non_exhaustive()
    }
}

/// Declares a dyn-compatible copy of [`Fs`], and implements each of the two traits with the other.
macro_rules! erase {
    ($($method:ident($($path:ident),+) -> $output:ty),+) => {
        trait Erased: Send + Sync {
            #[track_caller]
            fn open_with(&self, path: &Path, options: OpenOptions) -> io::Result<Box<dyn File>>;
            fn contract(&self) -> Contract;
            $(#[track_caller] fn $method(&self, $($path: &Path),+) -> io::Result<$output>;)+
        }

        impl<F: Fs> Erased for F {
            fn open_with(&self, path: &Path, options: OpenOptions) -> io::Result<Box<dyn File>> {
                Ok(Box::new(Fs::open_with(self, path, options)?))
            }

            fn contract(&self) -> Contract {
                Fs::contract(self)
            }

            $(fn $method(&self, $($path: &Path),+) -> io::Result<$output> {
                Fs::$method(self, $($path),+)
            })+
        }

        impl Fs for AnyFs {
            type File = Box<dyn File>;

            fn open_with(&self, path: impl AsRef<Path>, options: OpenOptions) -> io::Result<Box<dyn File>> {
                self.0.open_with(path.as_ref(), options)
            }

            fn contract(&self) -> Contract {
                self.0.contract()
            }

            $(fn $method(&self, $($path: impl AsRef<Path>),+) -> io::Result<$output> {
                self.0.$method($($path.as_ref()),+)
            })+
        }
    };
}

erase!(
    metadata(path) -> Metadata, symlink_metadata(path) -> Metadata, read_dir(path) -> Vec<DirEntry>,
    read_link(path) -> PathBuf, create_dir(path) -> (), rename(from, to) -> (),
    hard_link(original, link) -> (), symlink(target, link) -> (), remove_file(path) -> (),
    remove_dir(path) -> (), sync_dir(path) -> (), read(path) -> Vec<u8>
);
