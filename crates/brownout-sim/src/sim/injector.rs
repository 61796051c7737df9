//! Decides which calls fail. It applies the faults that the user armed, and the single fault that a
//! crash test is injecting into this run.

use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use brownout_base::{Rng, Seed};
use brownout_model::FaultKind::{self as Kind, *};
use brownout_model::{
    Change, CrashPoint, FaultAction, FaultKindSet, FaultSite, FaultTrigger, RecorderFaultMode,
    Transfer, TreePath, path_shape,
};

use super::fault::{Fault, InjectedEffect, Injection, InjectionState};
use super::repeatable_hash;
use crate::Call;

const CHANCE_STEPS: u64 = 1 << 53;

/// The effect of a fault that has fired, and the record of it for the trace.
type FiredFault = (InjectedEffect, Option<Change>);

/// A filesystem call that is about to be made, and that a fault may hit.
pub(super) struct SimCall {
    pub(super) call: Call,
    /// The call's name in reports, such as `fsync`.
    pub(super) name: &'static str,
    pub(super) path: TreePath,
    /// The source path of a rename or a link.
    pub(super) source: Option<TreePath>,
    pub(super) by_name: bool,
    /// How many bytes the call would move, or how many names it would create.
    pub(super) len: usize,
    pub(super) transfer: Transfer,
    pub(super) caller: &'static Location<'static>,
    pub(super) point: CrashPoint,
}

/// The kinds of fault that a real `call` can have, as seen through the standard library.
pub(super) fn possible_faults(call: Call, by_name: bool, len: usize) -> FaultKindSet {
    let own: &[Kind] = match (call, len) {
        (Call::Lock, _) => return FaultKindSet::default(),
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

/// A fault that the user armed with [`SimFs::inject`](super::SimFs::inject).
struct ArmedFault {
    fault: Fault,
    state: Arc<InjectionState>,
    random: Rng,
    /// How many calls have matched the fault so far.
    matched: u64,
}

impl ArmedFault {
    fn should_fire(&mut self, pending: &SimCall, kinds: FaultKindSet) -> bool {
        let Fault { kind: kind_filter, calls, paths, first, chance, .. } = &self.fault;
        let is_named = |path: &TreePath| {
            paths.iter().any(|glob| glob.matches_path(path) || glob.matches_text(path.as_bytes()))
        };
        let fits = kind_filter.is_none_or(|kind| kinds.contains(kind))
            && (calls.is_empty() || calls.contains(&pending.call))
            && (paths.is_empty()
                || is_named(&pending.path)
                || pending.source.as_ref().is_some_and(is_named));
        self.matched += u64::from(fits);
        fits && self.matched >= *first
            && (self.random.below(CHANCE_STEPS) as f64) < chance * CHANCE_STEPS as f64
    }
}

/// A crash test's request for one run: either to list its fault sites, or to inject one fault.
pub(super) struct FaultRequest {
    pub(super) mode: RecorderFaultMode,
    process: Arc<str>,
    pub(super) fault_sites: Vec<FaultSite>,
    pub(super) trigger: FaultTrigger,
}

impl FaultRequest {
    /// Returns `None` unless `mode` lists fault sites or injects a fault.
    pub(super) fn new(mode: RecorderFaultMode, process: &str) -> Option<Box<Self>> {
        if !matches!(mode, RecorderFaultMode::ListFaultSites | RecorderFaultMode::Inject(_)) {
            return None;
        }
        let (process, trigger) = (process.into(), FaultTrigger::default());
        Some(Box::new(Self { mode, process, fault_sites: Vec::new(), trigger }))
    }

    fn inject(&mut self, pending: &SimCall, kinds: FaultKindSet) -> Option<FiredFault> {
        let site = || FaultSite {
            process: Arc::clone(&self.process),
            call: pending.name,
            path: Some((pending.path.clone(), path_shape(&pending.path).into())),
            kinds,
            transfer: pending.transfer,
            callers: repeatable_hash(pending.caller),
            point: pending.point,
        };
        let fault = match &self.mode {
            RecorderFaultMode::Inject(fault) if kinds.contains(fault.kind) => fault,
            RecorderFaultMode::ListFaultSites if !kinds.is_empty() => {
                self.fault_sites.push(site());
                return None;
            }
            _ => return None,
        };
        if fault.selector.call != pending.name && !self.trigger.is_disk_full(fault) {
            return None;
        }
        let action = self.trigger.action(fault, &site())?;
        let effect = match action {
            FaultAction::Apply => InjectedEffect::of(fault.kind, fault.form),
            FaultAction::CutWrite(len) => InjectedEffect::Cut(len),
        };
        let record =
            || Change::Fault { path: Some(pending.path.clone()), effect: action.effect(fault) };
        Some((effect, self.trigger.should_log(fault).then(record)))
    }
}

/// All the faults that may hit the calls of one simulated filesystem.
#[derive(Default)]
pub(super) struct FaultInjector {
    armed: Vec<ArmedFault>,
    /// How many faults have ever been armed. Each gets its own random stream.
    armed_count: u64,
    pub(super) request: Option<Box<FaultRequest>>,
}

impl FaultInjector {
    pub(super) fn is_idle(&self) -> bool {
        self.armed.is_empty() && self.request.is_none()
    }

    pub(super) fn arm(&mut self, fault: Fault, seed: Seed) -> Injection {
        self.armed_count += 1;
        let state = Arc::<InjectionState>::default();
        let random = Rng::new(seed, &format!("fault {}", self.armed_count));
        self.armed.push(ArmedFault { fault, state: Arc::clone(&state), random, matched: 0 });
        Injection(state)
    }

    /// The fault that hits `pending`, if any.
    pub(super) fn inject(&mut self, pending: SimCall) -> Option<FiredFault> {
        let kinds = possible_faults(pending.call, pending.by_name, pending.len);
        let mut fired = self.request.as_mut().and_then(|request| request.inject(&pending, kinds));
        self.armed.retain(|armed| !armed.state.is_disarmed.load(Ordering::SeqCst));
        for armed in &mut self.armed {
            if armed.should_fire(&pending, kinds) && fired.is_none() {
                let earlier = armed.state.fired.fetch_add(1, Ordering::SeqCst);
                armed.state.is_disarmed.fetch_or(!armed.fault.lasting, Ordering::SeqCst);
                let effect = match (armed.fault.effect, earlier) {
                    (InjectedEffect::Corrupt(_), 1..) => InjectedEffect::CorruptAimed(earlier - 1),
                    (effect, _) => effect,
                };
                fired = Some((effect, None));
            }
        }
        fired
    }
}
