//! Decides which calls go wrong: by the user's rules, and by the one fault that a test is trying.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use brownout_base::{Random, Seed};
use brownout_model::FaultKind::{self as Kind, *};
use brownout_model::{Change, FaultKinds, Firing, Mode, Point, Sighting, TreePath, shape};

use super::fault::{Effect, Fault, Injection, Progress};
use crate::Call;

/// A lasting fault is put in the trace only this often.
const MOST_LOGGED: u32 = 20;
const CHANCE_STEPS: u64 = 1 << 53;

/// A call that is about to be made.
pub(super) struct Attempt {
    pub(super) call: Call,
    /// Its name in reports.
    pub(super) name: &'static str,
    pub(super) path: TreePath,
    /// For a rename or a link, where from.
    pub(super) source: Option<TreePath>,
    pub(super) by_name: bool,
    /// How many bytes it would move, or names it would make.
    pub(super) len: usize,
    pub(super) caller: &'static Location<'static>,
    pub(super) point: Point,
}

/// What can go wrong with a real `call`, through the standard library.
pub(super) fn kinds(call: Call, by_name: bool, len: usize) -> FaultKinds {
    let own: &[Kind] = match (call, len) {
        (Call::Lock, _) => return FaultKinds::default(),
        (Call::Read, 0) => &[Eintr, Enomem],
        (Call::Read, 1) => &[Eintr, Enomem, CorruptRead],
        (Call::Read, _) => &[Eintr, Enomem, CorruptRead, ShortRead],
        (Call::Write, ..2) => &[Eintr, Enospc, Edquot],
        (Call::Write, _) => &[Eintr, Enospc, Edquot, ShortWrite],
        (Call::SetLen, _) => &[],
        (Call::SyncFile, _) => &[Enospc, Edquot, LyingFileSync],
        (Call::SyncDir, _) => &[Enospc, Edquot, LyingDirSync],
        (Call::Open | Call::CreateDir | Call::Rename | Call::HardLink | Call::Symlink, 1..) => {
            &[Enomem, Enospc, Edquot]
        }
        _ => &[Enomem],
    };
    let is_lookup =
        by_name && !matches!(call, Call::Read | Call::Write | Call::SetLen | Call::SyncFile);
    own.iter().copied().chain([Eio]).chain(is_lookup.then_some(Eacces)).collect()
}

struct Rule {
    fault: Fault,
    progress: Arc<Progress>,
    random: Random,
    /// How many calls it could have struck.
    seen: u64,
}

impl Rule {
    fn wants(&mut self, attempt: &Attempt, kinds: FaultKinds) -> bool {
        let Fault { like, calls, paths, first, chance, .. } = &self.fault;
        let is_named = |path: &TreePath| {
            paths.iter().any(|globs| globs.cover(path) || globs.match_text(path.as_bytes()))
        };
        let fits = like.is_none_or(|kind| kinds.has(kind))
            && (calls.is_empty() || calls.contains(&attempt.call))
            && (paths.is_empty()
                || is_named(&attempt.path)
                || attempt.source.as_ref().is_some_and(is_named));
        self.seen += u64::from(fits);
        fits && self.seen >= *first
            && (self.random.below(CHANCE_STEPS) as f64) < chance * CHANCE_STEPS as f64
    }
}

/// What a test has asked of one run.
pub(super) struct Errand {
    pub(super) mode: Mode,
    process: Arc<str>,
    pub(super) sightings: Vec<Sighting>,
    pub(super) firing: Option<Firing>,
    /// How many calls have been like the fault's.
    fitting: u32,
}

impl Errand {
    /// There is none unless `mode` concerns faults.
    pub(super) fn new(mode: Mode, process: &str) -> Option<Box<Self>> {
        matches!(mode, Mode::Survey | Mode::Inject(_)).then(|| {
            Box::new(Self {
                mode,
                process: process.into(),
                sightings: Vec::new(),
                firing: None,
                fitting: 0,
            })
        })
    }

    fn strike(&mut self, attempt: &Attempt, kinds: FaultKinds) -> Option<(Effect, Option<Change>)> {
        let sighting = || Sighting {
            process: Arc::clone(&self.process),
            call: attempt.name,
            path: Some((attempt.path.clone(), shape(&attempt.path).into())),
            kinds,
            callers: BuildHasherDefault::<DefaultHasher>::new().hash_one(attempt.caller),
            point: attempt.point,
        };
        let fault = match &self.mode {
            Mode::Inject(fault) if kinds.has(fault.kind) => fault,
            Mode::Survey if !kinds.is_empty() => {
                let seen = sighting();
                self.sightings.push(seen);
                return None;
            }
            _ => return None,
        };
        let fits = (fault.spreads() && self.firing.is_some() && attempt.call == Call::Write)
            || (fault.address.call == attempt.name && fault.fits(&sighting()));
        self.fitting += u32::from(fits);
        let repeat = self.fitting.checked_sub(fault.address.occurrence).filter(|_| fits)?;
        self.firing = Some(Firing { recurs: repeat > 0 });
        let record =
            || Change::Fault { path: Some(attempt.path.clone()), effect: fault.kind.effect() };
        (repeat == 0 || fault.lasting)
            .then(|| (Effect::of(fault.kind), (repeat < MOST_LOGGED).then(record)))
    }
}

#[derive(Default)]
pub(super) struct Injector {
    rules: Vec<Rule>,
    /// How many rules there have been.
    armed: u64,
    pub(super) errand: Option<Box<Errand>>,
}

impl Injector {
    pub(super) fn is_idle(&self) -> bool {
        self.rules.is_empty() && self.errand.is_none()
    }

    pub(super) fn arm(&mut self, fault: Fault, seed: Seed) -> Injection {
        self.armed += 1;
        let (progress, random) =
            (Arc::<Progress>::default(), Random::new(seed, &format!("fault {}", self.armed)));
        self.rules.push(Rule { fault, progress: Arc::clone(&progress), random, seen: 0 });
        Injection(progress)
    }

    /// What befalls `attempt`, if anything, and what the trace should say of that.
    pub(super) fn strike(&mut self, attempt: Attempt) -> Option<(Effect, Option<Change>)> {
        let kinds = kinds(attempt.call, attempt.by_name, attempt.len);
        let mut struck = self.errand.as_mut().and_then(|errand| errand.strike(&attempt, kinds));
        self.rules.retain(|rule| !rule.progress.is_over.load(Ordering::SeqCst));
        for rule in &mut self.rules {
            if rule.wants(&attempt, kinds) && struck.is_none() {
                rule.progress.fired.fetch_add(1, Ordering::SeqCst);
                rule.progress.is_over.fetch_or(!rule.fault.lasting, Ordering::SeqCst);
                struck = Some((rule.fault.effect, None));
            }
        }
        struck
    }
}
