//! Turns system calls into operations.
//!
//! A call is looked at twice. On entry, its descriptors and paths are resolved, and most calls turn
//! out not to concern the data directory. One that does leaves an [`Intent`], and when it returns
//! successfully that becomes operations in the log.

mod aio;
mod attrs;
mod data;
mod flags;
mod inject;
mod mappings;
mod names;
mod reads;
mod sight;
mod syncs;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use brownout_dirtree::Identity;
use brownout_model::{Inode, Mode, Point, Reading, Tree};
use brownout_sys::ptrace::{Registers, Syscall, Tid};

use self::inject::{Injector, Strike, Tamper};
use crate::calls::{self, Call, Source};
use crate::log::{Caller, Log};
use crate::outside::OutsideWatch;
use crate::session::Watcher;
use crate::stacks::{Origins, Stack};
use crate::tracee::{Description, Tracee, found};
use crate::{RecordError, Recording};

/// The most `fdinfo` files that are kept open.
const MOST_DESCRIPTIONS: usize = 128;
/// A larger write may well be cut short, so it is read once its length is known.
const MOST_EARLY_BYTES: u64 = 1 << 20;

/// What a call that is under way will have done if it succeeds.
pub(crate) enum Intent {
    Name(names::Intent),
    Data(data::Intent),
    Attr(attrs::Intent),
    Sync(syncs::Intent),
    Map(mappings::Intent),
    Aio(aio::Intent),
    /// It will change nothing, provided that no other call gets in ahead of it.
    Nothing,
}

/// A call that is under way.
pub(crate) struct Pending {
    call: &'static str,
    intent: Option<Intent>,
    /// What a fault does as it returns.
    tamper: Option<Tamper>,
}

/// What another thread can tell the observer.
#[derive(Default)]
pub(crate) struct Switches {
    /// Inject no more faults.
    pub(crate) disarmed: AtomicBool,
    /// Look at no more calls.
    pub(crate) closed: AtomicBool,
}

/// A call that has returned.
#[derive(Clone, Copy)]
struct Return {
    tracee: Tracee,
    call: &'static str,
    registers: Registers,
}

impl Return {
    fn value(self) -> u64 {
        self.registers.result as u64
    }

    fn has_failed(self) -> bool {
        (-4095..0).contains(&self.registers.result)
    }
}

/// All that the observer learned.
pub(crate) struct Observed {
    /// It has no acknowledged bytes yet.
    pub(crate) recording: Recording,
    pub(crate) tree: Tree,
    pub(crate) acked: usize,
}

pub(crate) struct Observer {
    log: Log,
    origins: Origins,
    outside: OutsideWatch,
    mapped: mappings::Mapped,
    rings: aio::Rings,
    mode: Mode,
    switches: Arc<Switches>,
    injector: Injector,
    reading: Reading,
    /// When each file of the data directory was first read.
    first_reads: BTreeMap<Inode, Point>,
    /// The data directory, as the programs see it.
    dir: PathBuf,
    /// The device that the data directory is on.
    device: u64,
    stdout: Option<Identity>,
    /// What the programs were given as their stdin.
    stdins: Vec<Identity>,
    acked: usize,
    refused_ring: bool,
    /// Whether some acknowledgement came from a process that seems only to pass them on.
    relayed: bool,
    threads: HashSet<Tid>,
    /// Those of them that have changed the data directory.
    changers: HashSet<Tid>,
    descriptions: HashMap<(Tid, i32), File>,
}

impl Observer {
    pub(crate) fn new(
        log: Log,
        dir: PathBuf,
        device: u64,
        stdout: Option<Identity>,
        mode: Mode,
        switches: Arc<Switches>,
    ) -> Self {
        Self {
            log,
            origins: Origins::default(),
            outside: OutsideWatch::default(),
            mapped: mappings::Mapped::default(),
            rings: aio::Rings::default(),
            mode,
            switches,
            injector: Injector::default(),
            reading: Reading::default(),
            first_reads: BTreeMap::new(),
            dir,
            device,
            stdout,
            stdins: Vec::new(),
            acked: 0,
            refused_ring: false,
            relayed: false,
            threads: HashSet::new(),
            changers: HashSet::new(),
            descriptions: HashMap::new(),
        }
    }

    fn is_closed(&self) -> bool {
        self.switches.closed.load(Ordering::SeqCst)
    }

    /// What `call` will have done to the data directory if it succeeds.
    fn intent(&mut self, tid: Tid, call: Call) -> Result<Option<Intent>, RecordError> {
        let tracee = Tracee(tid);
        self.note_reaped()?;
        Ok(match call {
            Call::Open { .. }
            | Call::OpenHow { .. }
            | Call::Make(_)
            | Call::Bind { .. }
            | Call::Link { .. }
            | Call::Unlink(_)
            | Call::Rename { .. } => self.enter_name(tracee, call)?.map(Intent::Name),
            Call::Write { .. } | Call::Copy { .. } | Call::Reshape(_) | Call::Allocate { .. } => {
                self.enter_data(tracee, call)?.map(Intent::Data)
            }
            Call::Resize { .. } => {
                Some(self.enter_data(tracee, call)?.map_or(Intent::Nothing, Intent::Data))
            }
            Call::Attr { target, sets_time } => Some(
                self.enter_attr(tracee, target, sets_time)?.map_or(Intent::Nothing, Intent::Attr),
            ),
            Call::Sync { .. }
            | Call::SyncAll
            | Call::SyncFilesystem(_)
            | Call::Hint { .. }
            | Call::SyncMapping(_) => self.enter_sync(tracee, call)?.map(Intent::Sync),
            Call::Map { fd, writable } => self.enter_map(tracee, fd, writable)?.map(Intent::Map),
            Call::MakeWritable(addresses) => {
                self.make_writable(tracee, addresses)?;
                None
            }
            Call::Submit { context, count, list } => {
                self.enter_submit(tracee, context, count, list)?.map(Intent::Aio)
            }
            Call::DestroyContext(context) => self.enter_destroy(tracee, context)?.map(Intent::Aio),
            Call::Read { .. }
            | Call::MapPrivately(_)
            | Call::Look(_)
            | Call::Close(_)
            | Call::Grow { .. } => None,
            Call::SetUpRing => {
                // What a ring does cannot be seen. Programs that can do without it take this hint.
                self.refused_ring = true;
                found(tid.skip_call(-i64::from(libc::ENOSYS)))?;
                None
            }
        })
    }

    /// Lets the call named `call` go ahead, to stop again as it returns.
    fn proceed(
        &mut self,
        tid: Tid,
        call: &'static str,
        intent: Option<&mut Intent>,
    ) -> io::Result<()> {
        let Some(Intent::Data(data::Intent::Write { source, early, .. })) = intent else {
            return tid.finish_call();
        };
        // Writes are most of any trace. Their stack and bytes keep still during the call, so they
        // are read meanwhile, and the thread need not wait for that when it returns.
        let (tracee, registers) = (Tracee(tid), tid.registers()?);
        tid.finish_call()?;
        if let Source::Buffer { len: len @ ..=MOST_EARLY_BYTES, .. } = *source {
            *early = Some((
                self.caller(Return { tracee, call, registers }, call)?,
                tracee.gather(*source, len)?,
            ));
        }
        Ok(())
    }

    /// Logs what a call did, now that it has returned.
    fn fulfil(&mut self, done: Return, intent: Intent) -> Result<(), RecordError> {
        match intent {
            Intent::Sync(intent) => self.leave_sync(done, intent),
            Intent::Aio(intent) => self.leave_aio(done, intent),
            Intent::Data(intent) if done.has_failed() => self.leave_failed_data(done, &intent),
            _ if done.has_failed() => Ok(()),
            Intent::Nothing => Ok(()),
            Intent::Name(intent) => self.leave_name(done, intent),
            Intent::Data(intent) => self.leave_data(done, intent),
            Intent::Attr(intent) => self.leave_attr(done, intent),
            Intent::Map(intent) => self.leave_map(done, intent),
        }
    }

    /// The caller of a change, which a finding may have to point at.
    fn caller(&mut self, done: Return, call: &'static str) -> io::Result<Caller> {
        self.changers.insert(done.tracee.0);
        let stack = self.origins.stack(done.tracee, done.registers)?;
        Ok(Caller { call, origin: self.origins.intern(done.tracee, call, stack)? })
    }

    /// The caller of what is never at fault, so that its stack is not worth taking.
    fn process(&mut self, tracee: Tracee, call: &'static str) -> io::Result<Caller> {
        Ok(Caller { call, origin: self.origins.intern(tracee, call, Stack::default())? })
    }

    fn description(&mut self, tracee: Tracee, fd: i32) -> io::Result<Option<Description>> {
        if let Some(info) = self.descriptions.get(&(tracee.0, fd)) {
            return found(Tracee::description(info));
        }
        let Some(info) = found(File::open(tracee.proc(format_args!("fdinfo/{fd}"))))? else {
            return Ok(None);
        };
        if self.descriptions.len() == MOST_DESCRIPTIONS {
            self.descriptions.clear();
        }
        found(Tracee::description(self.descriptions.entry((tracee.0, fd)).or_insert(info)))
    }
}

impl Watcher for Observer {
    type Pending = Pending;
    type Learned = Observed;

    fn enter(&mut self, tid: Tid, syscall: Syscall) -> Result<Option<Pending>, RecordError> {
        let entry = calls::entry(syscall.number.ok_or(RecordError::Foreign)?, &syscall.arguments);
        let Some(entry) = entry.filter(|_| !self.is_closed()) else { return Ok(None) };
        let (tracee, call) = (Tracee(tid), (entry.decode)(&syscall.arguments));
        let mut intent = self.intent(tid, call)?;
        let strike = match self.mode {
            Mode::Plain => None,
            Mode::First => {
                self.count(tracee, call, syscall.arguments, intent.as_ref()).map(|()| None)?
            }
            Mode::Survey | Mode::Inject(_) => {
                self.inject(tracee, entry.name, call, syscall.arguments)?
            }
        };
        let tamper = match strike {
            Some(Strike::Skipped(done)) => {
                // A sync that fails has consequences, and one that lies has none.
                let failed = intent.filter(|_| done.registers.result < 0);
                return failed.map_or(Ok(()), |intent| self.fulfil(done, intent)).map(|()| None);
            }
            Some(Strike::Tampered(tamper)) => Some(tamper),
            None if intent.is_none() => return Ok(None),
            None if self.is_needless_sync(tracee, call)? => {
                let Some((intent, registers)) = intent
                    .zip(found(tid.registers().and_then(|now| tid.skip_call(0).map(|()| now)))?)
                else {
                    return Ok(None);
                };
                let done = Return {
                    tracee,
                    call: entry.name,
                    registers: Registers { result: 0, ..registers },
                };
                return self.fulfil(done, intent).map(|()| None);
            }
            None => None,
        };
        found(self.proceed(tid, entry.name, intent.as_mut()))?;
        Ok(Some(Pending { call: entry.name, intent, tamper }))
    }

    fn leave(
        &mut self,
        tid: Tid,
        Pending { call, intent, tamper }: Pending,
        registers: Registers,
    ) -> Result<(), RecordError> {
        let done = Return { tracee: Tracee(tid), call, registers };
        found(tamper.map_or(Ok(()), |tamper| tamper.finish(done)))?;
        intent.map_or(Ok(()), |intent| self.fulfil(done, intent))
    }

    fn finish(mut self) -> Result<Observed, RecordError> {
        if !self.is_closed() {
            self.note_stores(None)?;
        }
        let stamps = std::mem::take(&mut self.log.stamps);
        let (mut trace, tree) = self.log.into_parts();
        trace.origins = self.origins.resolve();
        if matches!(self.mode, Mode::First) {
            trace.first_reads = Some(self.first_reads.into_iter().collect());
        }
        let recording = Recording {
            trace,
            stamps,
            outside: self.outside.finish(),
            refused_ring: self.refused_ring,
            relayed: self.relayed,
            reading: self.reading,
            sightings: self.injector.sightings,
            firing: self.injector.firing,
        };
        Ok(Observed { recording, tree, acked: self.acked })
    }

    /// Syncs overlap, as they really do, and so does any call that may be waiting for another process.
    fn is_exclusive(call: &Pending) -> bool {
        match &call.intent {
            None | Some(Intent::Sync(_)) => false,
            Some(Intent::Data(intent)) => !intent.may_block(),
            Some(Intent::Aio(intent)) => intent.concerns_data(),
            Some(_) => true,
        }
    }

    fn is_complete(call: &Pending) -> bool {
        call.tamper.is_none()
            && matches!(call.intent, Some(Intent::Data(data::Intent::Write { early: Some(_), .. })))
    }

    fn program_held(&mut self, first: Tid) -> io::Result<()> {
        self.stdins.extend(Tracee(first).stat_descriptor(0)?.as_ref().map(Identity::from));
        Ok(())
    }

    fn thread_started(&mut self, tid: Tid) {
        self.threads.insert(tid);
    }

    fn thread_exiting(&mut self) -> Result<(), RecordError> {
        self.note_reaped()
    }

    fn forget(&mut self, tid: Tid, gone: bool) {
        self.descriptions.retain(|(owner, _), _| *owner != tid);
        self.origins.forget(tid);
        self.end_requests_of(tid);
        if gone {
            self.threads.remove(&tid);
            self.changers.remove(&tid);
        }
    }
}
