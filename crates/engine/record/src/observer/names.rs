//! Calls that make, move or remove names.

use std::fs::{self, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use brownout_dirtree::{Found, Ownership, basic_attrs, kind_of, read_all, read_sync_flags};
use brownout_model::{Change, Inode, Kind, Name, Place, SyncScope};

use super::{Observer, Return};
use crate::RecordError;
use crate::calls::{At, Call, OPEN_CHANGES, UNNAMED};
use crate::log::Caller;
use crate::tracee::{Tracee, found};

/// A file that is moved in is logged as writes of at most this size.
const IMPORT_BYTES: u64 = 16 << 20;

/// A name that a call gives: how we reach it, and where it is if that is in the data directory.
pub(crate) struct Named {
    path: PathBuf,
    place: Option<Place>,
}

pub(crate) enum Intent {
    Create(Named),
    CreateUnnamed {
        inside: bool,
    },
    Truncate(Inode),
    /// An open that makes and empties nothing, provided that no other call gets in ahead of it.
    Reopen,
    Make(Named),
    Link {
        inode: Option<Inode>,
        to: Named,
    },
    Unlink(Named),
    Rename {
        from: Named,
        to: Named,
        exchange: bool,
    },
}

impl Intent {
    /// Whether it makes a regular file in the data directory.
    pub(super) fn creates_inside(&self) -> bool {
        matches!(self, Self::Create(Named { place: Some(_), .. }))
    }
}

impl Observer {
    fn named(&self, tracee: Tracee, path: PathBuf) -> io::Result<Named> {
        let dir = path
            .parent()
            .map(|dir| tracee.stat(dir, true))
            .transpose()?
            .flatten()
            .and_then(|dir| self.log.inode(&dir));
        let name = path.file_name().and_then(|name| Name::new(name.as_encoded_bytes()));
        Ok(Named { place: dir.zip(name).map(|(dir, name)| Place { dir, name }), path })
    }

    fn named_at(&self, tracee: Tracee, at: At) -> io::Result<Option<Named>> {
        tracee.path(at)?.map(|path| self.named(tracee, path)).transpose()
    }

    pub(super) fn enter_name(
        &mut self,
        tracee: Tracee,
        call: Call,
    ) -> Result<Option<Intent>, RecordError> {
        let intent = match call {
            Call::Open { flags, .. } if flags & OPEN_CHANGES == 0 => None,
            Call::Open { at, flags } => {
                self.enter_open(tracee, tracee.followed_path(at)?, flags)?
            }
            Call::OpenHow { at, how } => match found(tracee.words(how))? {
                Some([flags, _, resolve]) if flags as i32 & OPEN_CHANGES != 0 => {
                    let path = if resolve & libc::RESOLVE_IN_ROOT == 0 {
                        tracee.followed_path(at)
                    } else {
                        tracee.rooted_path(at)
                    };
                    self.enter_open(tracee, path?, flags as i32)?
                }
                _ => None,
            },
            Call::Make(at) => self.named_at(tracee, at)?.map(Intent::Make),
            Call::Bind { pointer, len } => socket_path(tracee, pointer, len)?
                .map(|path| self.named(tracee, path))
                .transpose()?
                .map(Intent::Make),
            Call::Link { from, to } => {
                let inode =
                    tracee.target(from)?.and_then(|(metadata, ..)| self.log.inode(&metadata));
                self.named_at(tracee, to)?.map(|to| Intent::Link { inode, to })
            }
            Call::Unlink(at) => self.named_at(tracee, at)?.map(Intent::Unlink),
            Call::Rename { from, to, flags } => {
                (self.named_at(tracee, from)?.zip(self.named_at(tracee, to)?)).map(|(from, to)| {
                    Intent::Rename { from, to, exchange: flags & libc::RENAME_EXCHANGE != 0 }
                })
            }
            _ => None,
        };
        let inside = match &intent {
            Some(
                Intent::Create(to)
                | Intent::Make(to)
                | Intent::Link { to, .. }
                | Intent::Unlink(to),
            ) => to.place.is_some(),
            Some(Intent::Rename { from, to, .. }) => from.place.is_some() || to.place.is_some(),
            Some(Intent::Truncate(_)) => true,
            Some(Intent::CreateUnnamed { .. } | Intent::Reopen) | None => false,
        };
        if inside {
            self.note_stores(None)?;
        }
        Ok(intent)
    }

    fn enter_open(
        &mut self,
        tracee: Tracee,
        path: Option<PathBuf>,
        flags: i32,
    ) -> io::Result<Option<Intent>> {
        let Some(path) = path.filter(|_| flags & libc::O_PATH == 0) else {
            return Ok(None);
        };
        Ok(match tracee.stat(&path, true)? {
            Some(dir) if flags & UNNAMED != 0 => {
                Some(Intent::CreateUnnamed { inside: self.log.inode(&dir).is_some() })
            }
            Some(file) if file.is_file() && flags & libc::O_TRUNC != 0 => {
                let inode = self.log.inode(&file);
                if inode.is_none() {
                    self.outside.written(&file, &path, false);
                }
                Some(inode.map_or(Intent::Reopen, Intent::Truncate))
            }
            None if flags & libc::O_CREAT != 0 => Some(Intent::Create(self.named(tracee, path)?)),
            // Opening a pipe can wait for another process, so it must not be waited for.
            Some(special) if !special.is_file() && flags & libc::O_EXCL == 0 => None,
            _ => Some(Intent::Reopen),
        })
    }

    pub(super) fn leave_name(&mut self, done: Return, intent: Intent) -> Result<(), RecordError> {
        let first = self.log.now();
        self.log_name(done, intent)?;
        self.follow_departures()?;
        self.sync_flagged_directories(done, first)
    }

    fn log_name(&mut self, done: Return, intent: Intent) -> Result<(), RecordError> {
        let descriptor = || done.tracee.descriptor(done.value() as i32);
        match intent {
            Intent::Create(named) => self.made(done, "create", named),
            Intent::Reopen => Ok(()),
            Intent::Make(named) => self.made(done, done.call, named),
            Intent::CreateUnnamed { inside } => match found(fs::metadata(descriptor()))? {
                Some(metadata) if inside => {
                    self.create(done, "create", &descriptor(), &metadata, None, Kind::File)
                }
                metadata => {
                    metadata.inspect(|metadata| self.log.disown(metadata));
                    Ok(())
                }
            },
            Intent::Truncate(inode) => self.truncate(done, inode, 0),
            Intent::Link { inode: Some(inode), to: Named { place: Some(place), .. } } => {
                self.record(done, Change::Link { inode, place })
            }
            Intent::Link { to, .. } => self.arrive(done, to),
            Intent::Unlink(named) => self.depart(done, named),
            Intent::Rename {
                from: Named { place: Some(from), .. },
                to: Named { place: Some(to), .. },
                exchange,
            } => {
                // Renaming a file onto another of its own names does nothing.
                if self
                    .log
                    .tree()
                    .entry(&from)
                    .is_some_and(|moved| Some(moved) == self.log.tree().entry(&to))
                {
                    return Ok(());
                }
                self.record(
                    done,
                    if exchange {
                        Change::Exchange { from, to }
                    } else {
                        Change::Rename { from, to }
                    },
                )
            }
            Intent::Rename { from, to, exchange } => {
                if exchange { self.arrive(done, from) } else { self.depart(done, from) }?;
                self.arrive(done, to)
            }
        }
    }

    fn record(&mut self, done: Return, change: Change) -> Result<(), RecordError> {
        let caller = self.caller(done, done.call)?;
        self.log.push(change, caller).map(drop)
    }

    fn made(
        &mut self,
        done: Return,
        call: &'static str,
        Named { path, place }: Named,
    ) -> Result<(), RecordError> {
        let Some(metadata) = done.tracee.stat(&path, false)? else { return Ok(()) };
        if place.is_none() {
            self.log.disown(&metadata);
            self.outside.synced(&metadata);
            self.outside.named(&path);
            return Ok(());
        }
        self.create(done, call, &path, &metadata, place, kind_of(&path, &metadata)?)
    }

    fn create(
        &mut self,
        done: Return,
        call: &'static str,
        path: &Path,
        metadata: &Metadata,
        place: Option<Place>,
        kind: Kind,
    ) -> Result<(), RecordError> {
        let caller = self.caller(done, call)?;
        let inode = self.log.adopt(metadata);
        let mut attrs = basic_attrs(metadata);
        // Which flags a new inode inherits from its directory depends on the filesystem.
        let may_inherit = place.as_ref().is_none_or(|place| self.log.sync_flags(place.dir).any());
        if may_inherit && matches!(kind, Kind::File | Kind::Dir) {
            attrs.sync_flags = found(read_sync_flags(path))?.unwrap_or_default();
        }
        self.log.push(Change::Create { inode, place, kind, attrs }, caller).map(drop)
    }

    fn depart(&mut self, done: Return, named: Named) -> Result<(), RecordError> {
        match named.place {
            Some(place) => self.record(done, Change::Unlink { place }),
            None => {
                self.outside.named(&named.path);
                Ok(())
            }
        }
    }

    /// Something that the log may not know now has the name `named`.
    fn arrive(&mut self, done: Return, named: Named) -> Result<(), RecordError> {
        let Some(place) = named.place else {
            self.outside.named(&named.path);
            return Ok(());
        };
        let (caller, importer) = (self.caller(done, done.call)?, self.caller(done, "move in")?);
        let inode = self.import(done, &named.path, importer)?;
        match self.log.tree().entry(&place) {
            None => self.log.push(Change::Link { inode, place }, caller).map(drop),
            Some(old) if old == inode => Ok(()),
            // It is given a name in a directory that nothing leads to, and renamed from there, so
            // that the replacement is atomic as the real one was.
            Some(_) => {
                let dir = self.log.tree().next_inode();
                self.log.push(
                    Change::Create {
                        inode: dir,
                        place: None,
                        kind: Kind::Dir,
                        attrs: Default::default(),
                    },
                    importer,
                )?;
                let from = Place { dir, name: place.name.clone() };
                self.log.push(Change::Link { inode, place: from.clone() }, importer)?;
                self.log.push(Change::Sync { inode: dir, scope: SyncScope::Already }, importer)?;
                self.log.push(Change::Rename { from, to: place }, caller).map(drop)
            }
        }
    }

    /// Logs the making of what is at `path`, which came from outside, with no name for it yet. It
    /// is as durable as the workload left it there.
    fn import(&mut self, done: Return, path: &Path, caller: Caller) -> Result<Inode, RecordError> {
        let (mut inodes, mut clean, mut mapped) = (Vec::new(), Vec::new(), Vec::new());
        for Found { parent, metadata, kind, attrs, content } in
            read_all(path, Ownership::Ours, &mut self.log.spool)?
        {
            let place = parent.map(|(dir, name)| Place { dir: inodes[dir], name });
            if let Some(inode) = self.log.inode(&metadata) {
                place
                    .map(|place| self.log.push(Change::Link { inode, place }, caller).map(drop))
                    .transpose()?;
                inodes.push(inode);
                continue;
            }
            let followed = self.take_outside(&metadata);
            let (content, dirty) = match &followed {
                Some(followed) => (followed.durable.clone(), false),
                None => {
                    (content, self.outside.is_dirty(&metadata) || self.log.left_unsynced(&metadata))
                }
            };
            let inode = self.log.adopt(&metadata);
            self.log.push(Change::Create { inode, place, kind, attrs }, caller)?;
            for run in content.allocated().into_iter().flat_map(|run| run.chunks(IMPORT_BYTES)) {
                self.log.write(inode, run.start, &content.read(run), caller)?;
            }
            if self.log.size(inode) != content.size() {
                self.log.push(Change::Resize { inode, size: content.size() }, caller)?;
            }
            clean.extend((!dirty).then_some(inode));
            mapped.extend(followed.map(|followed| (inode, followed)));
            inodes.push(inode);
        }
        for inode in clean {
            self.log.push(Change::Sync { inode, scope: SyncScope::Already }, caller)?;
        }
        for (inode, followed) in mapped {
            self.watch_arrived(done, inode, followed)?;
        }
        Ok(inodes[0])
    }
}

/// The path in a `sockaddr_un`, if the address is one and is not abstract.
fn socket_path(tracee: Tracee, pointer: u64, len: u64) -> io::Result<Option<PathBuf>> {
    let mut address = vec![0; (len as u32 as usize).min(size_of::<libc::sockaddr_un>())];
    found(tracee.read(pointer, &mut address))?;
    let path = address
        .strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes())
        .and_then(|path| path.split(|&byte| byte == 0).next());
    Ok(path
        .filter(|path| !path.is_empty())
        .map(|path| tracee.resolve(libc::AT_FDCWD, path.to_vec())))
}
