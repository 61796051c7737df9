//! What commands did to a directory, as the kernel tells it.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;

use brownout_model::{Name, TreePath};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

/// What may have happened to a path. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Touch {
    /// It was open for writing. A store through a mapping shows as no more than this.
    Opened,
    /// Its bytes or attributes changed.
    Changed,
    /// It is not the same file.
    Replaced,
}

pub(super) type Touches = BTreeMap<TreePath, Touch>;

pub(super) struct Watch {
    events: OwnedFd,
    dirs: HashMap<i32, TreePath>,
}

impl Watch {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            events: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
            dirs: HashMap::new(),
        })
    }

    /// Watches the entries of the directory `real`, which is `path` in the tree.
    pub(super) fn add(&mut self, real: &Path, path: &TreePath) -> io::Result<()> {
        let writes = WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::CLOSE_WRITE;
        let names = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        let itself = WatchFlags::DELETE_SELF | WatchFlags::MOVE_SELF | WatchFlags::DONT_FOLLOW;
        self.dirs
            .insert(inotify::add_watch(&self.events, real, writes | names | itself)?, path.clone());
        Ok(())
    }

    /// All that has been touched since the last call.
    pub(super) fn drain(&mut self) -> io::Result<Touches> {
        let (mut touches, mut buffer) = (Touches::new(), [MaybeUninit::uninit(); 1 << 14]);
        let mut events = inotify::Reader::new(&self.events, &mut buffer);
        loop {
            let event = match events.next() {
                Err(Errno::AGAIN) => return Ok(touches),
                event => event?,
            };
            // The event that says that some were dropped has no directory, and so stands for the root.
            let dir = self.dirs.get(&event.wd()).cloned().unwrap_or_default();
            let path = event
                .file_name()
                .and_then(|name| Name::new(name.to_bytes()))
                .map_or(dir.clone(), |name| dir.join(&name));
            let touch = match event.events() - ReadFlags::ISDIR {
                ReadFlags::CLOSE_WRITE => Touch::Opened,
                ReadFlags::MODIFY | ReadFlags::ATTRIB => Touch::Changed,
                _ => Touch::Replaced,
            };
            touches.entry(path).and_modify(|known| *known = touch.max(*known)).or_insert(touch);
            if event.events().contains(ReadFlags::IGNORED) {
                self.dirs.remove(&event.wd());
            }
        }
    }
}
