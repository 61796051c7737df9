//! Runs one case: makes each call on the real filesystem, and has the model verify its result.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use libc::{
    EACCES, EFBIG, EILSEQ, EINVAL, ENODEV, ENOLCK, ENOSYS, ENOTTY, EOPNOTSUPP, EPERM, EXDEV,
};
use serde::{Deserialize, Serialize};

use crate::c_source::expression;
use crate::call::{FileRef, FsCall, TestData};
use crate::call_page::{CurrentCallSharedPage, MonotonicTime};
use crate::call_result::{CallOutput, CallResult, errno_name};
use crate::defect::CaseDefect;
use crate::execute::CallExecutor;
use crate::feature::Feature;
use crate::identity::TestUser;
use crate::mismatch::{Mismatch, ResultField};
use crate::model::PosixModel;
use crate::protocol::TestSandboxConfig;
use crate::reproducer::LastCallResult;

/// The errors with which a filesystem reports an unsupported operation.
const UNSUPPORTED: [i32; 2] = [EOPNOTSUPP, ENOSYS];
/// Other errors that mean "unsupported", but only during the feature's probe.
const PROBE_REFUSALS: [i32; 9] =
    [EILSEQ, EPERM, EACCES, EINVAL, ENOTTY, EXDEV, ENODEV, EFBIG, ENOLCK];

/// Which features the user has declared, and which the filesystem is known to lack.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct KnownFeatures {
    pub(crate) promised: BTreeSet<Feature>,
    pub(crate) declared_absent: BTreeSet<Feature>,
    /// The features that are declared absent or were found to be absent, each with the reason.
    pub(crate) absent: BTreeMap<Feature, String>,
}

/// Why a case ended early.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum CaseStop {
    /// A fatal mismatch means that the model no longer knows the filesystem's state.
    FatalMismatch,
    /// The case needs a feature that is known to be absent.
    MissingFeature(Feature),
    /// The filesystem has just rejected this feature. The string says how.
    Unsupported(Feature, String),
    /// The case was not started, because it crashed the guest's kernel in an earlier boot.
    KernelCrashed,
    /// The filesystem ran out of space or inodes.
    NoSpace,
    /// The case cannot continue: a call that it depends on failed in an allowed way, or it asked
    /// for a call that the model cannot verify.
    Invalid(String),
}

/// The result of a step in a case. An error ends the case early.
pub(crate) type CaseResult<T = ()> = Result<T, CaseStop>;

/// When a session inspects every file that the case has created.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FileInspectionSchedule {
    Always,
    /// Only at the end, because inspecting a file can refresh a stale cache and so hide a defect.
    AtEnd,
    Never,
}

/// A call that a session has made, and its errno if it failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CaseStep {
    pub(crate) call: FsCall,
    /// Whether brownout added the call to inspect the state, rather than the case asking for it.
    pub(crate) is_observation: bool,
    pub(crate) errno: Option<i32>,
}

/// The model and steps of a finished session, whose files can be verified again after a remount.
pub(crate) struct RemountCheckState {
    model: PosixModel,
    steps: Vec<CaseStep>,
}

/// One run of one case, with its executor, its model and the steps made so far.
pub(crate) struct CaseSession<'a> {
    pub(crate) env: &'a TestSandboxConfig,
    page: &'a CurrentCallSharedPage,
    pub(crate) model: PosixModel,
    executor: CallExecutor<'a>,
    pub(crate) observe_mode: FileInspectionSchedule,
    /// The feature that this case probes, if it is a probe.
    pub(crate) probed_feature: Option<Feature>,
    is_setup_done: bool,
    pub(crate) steps: Vec<CaseStep>,
    pub(crate) defects: Vec<CaseDefect>,
    pub(crate) features_used: BTreeSet<Feature>,
    pattern_offset: Cell<u16>,
    started: MonotonicTime,
    /// Whether `last_result` is recorded.
    pub(crate) keeps_last_result: bool,
    pub(crate) last_result: Option<LastCallResult>,
}

impl<'a> CaseSession<'a> {
    /// Starts a session in the working directory, which must be empty.
    pub(crate) fn new(
        env: &'a TestSandboxConfig,
        page: &'a CurrentCallSharedPage,
        mode: FileInspectionSchedule,
    ) -> Result<Self, i32> {
        let root = CallExecutor::new(&env.invoker)
            .execute(&FsCall::Stat(FileRef::NoFollow(".".to_owned())))?;
        let CallOutput::Stat(root) = root else { return Err(EINVAL) };
        let model = PosixModel::new(env.params, &env.invoker, &root);
        let session = Self::resume(env, page, RemountCheckState { model, steps: Vec::new() });
        Ok(Self { observe_mode: mode, is_setup_done: false, ..session })
    }

    /// Continues a session whose files are in the working directory.
    pub(crate) fn resume(
        env: &'a TestSandboxConfig,
        page: &'a CurrentCallSharedPage,
        saved: RemountCheckState,
    ) -> Self {
        Self {
            env,
            page,
            model: saved.model,
            executor: CallExecutor::new(&env.invoker),
            observe_mode: FileInspectionSchedule::Never,
            probed_feature: None,
            is_setup_done: true,
            steps: saved.steps,
            defects: Vec::new(),
            features_used: BTreeSet::new(),
            pattern_offset: Cell::new(0),
            started: MonotonicTime::default(),
            keeps_last_result: false,
            last_result: None,
        }
    }

    /// Closes every open file, and returns what is needed to resume the session.
    pub(crate) fn end(self) -> RemountCheckState {
        RemountCheckState { model: self.model, steps: self.steps }
    }

    /// Marks the end of the case's setup. Later calls are the calls under test.
    pub(crate) fn end_setup(&mut self) {
        self.is_setup_done = true;
    }

    pub(crate) fn has_feature(&self, feature: Feature) -> bool {
        !self.env.features.absent.contains_key(&feature)
    }

    pub(crate) fn need(&mut self, feature: Feature) -> CaseResult {
        self.features_used.insert(feature);
        if self.has_feature(feature) { Ok(()) } else { Err(CaseStop::MissingFeature(feature)) }
    }

    /// Returns `len` bytes of test data that differ from the session's earlier data.
    pub(crate) fn data(&self, len: u64) -> TestData {
        self.pattern_offset.set(self.pattern_offset.get().wrapping_add(1009));
        TestData { start: self.pattern_offset.get(), len }
    }

    fn describe_failure(&self, call: &FsCall, errno: i32) -> String {
        format!("{} fails with {}", expression(call, &self.env.invoker), errno_name(errno))
    }

    /// Makes `call`, which may fail if the model allows that, and then inspects its effects.
    pub(crate) fn call(&mut self, call: FsCall) -> CaseResult<CallResult> {
        if let Some(feature) = call.required_feature() {
            self.need(feature)?;
        } else if call == FsCall::SetUser(TestUser::Regular) && self.env.invoker.is_privileged {
            self.need(Feature::OtherUsers)?;
        }
        if !self.model.can_verify(&call) {
            let call = expression(&call, &self.env.invoker);
            return Err(CaseStop::Invalid(format!("{call} is not valid in the current state")));
        }
        let result = self.execute(call, false)?;
        let last = &self.steps[self.steps.len() - 1].call;
        if self.observe_mode == FileInspectionSchedule::Always
            && (result.is_err() || !last.is_read_only())
        {
            self.observe_with(self.model.observations(&last.changed_paths()))?;
        }
        Ok(result)
    }

    /// Like [`Self::call`], but ends the case if the call fails.
    pub(crate) fn call_ok(&mut self, call: FsCall) -> CaseResult<CallOutput> {
        let made = self.steps.len();
        let result = self.call(call)?;
        result.map_err(|errno| {
            CaseStop::Invalid(self.describe_failure(&self.steps[made].call, errno))
        })
    }

    /// Like [`Self::call`], but first marks the end of the setup.
    pub(crate) fn test(&mut self, call: FsCall) -> CaseResult {
        self.end_setup();
        self.call(call).map(drop)
    }

    pub(crate) fn observe(&mut self) -> CaseResult {
        self.observe_with(self.model.observations(&[]))
    }

    pub(crate) fn observe_with(&mut self, calls: Vec<FsCall>) -> CaseResult {
        for call in calls {
            if self.model.can_verify(&call) {
                // The model has already verified the result.
                let _ = self.execute(call, true)?;
            }
        }
        Ok(())
    }

    fn execute(&mut self, call: FsCall, is_observation: bool) -> CaseResult<CallResult> {
        self.started = self.page.begin_call(&expression(&call, &self.env.invoker));
        let result = self.executor.execute(&call);
        let errno = result.as_ref().err().copied();
        let mut mismatches = self.model.apply(&call, &result);
        mismatches.retain(|mismatch| !self.is_waived(&mismatch.field));
        if self.keeps_last_result {
            self.last_result = Some(LastCallResult::new(&call, &result));
        }
        if let Some(errno) = errno.filter(|_| !mismatches.is_empty() && !is_observation)
            && let Some(feature) = self.rejected_feature(&call, errno)
            && !self.env.features.promised.contains(&feature)
        {
            return Err(CaseStop::Unsupported(feature, self.describe_failure(&call, errno)));
        }
        self.steps.push(CaseStep { call, is_observation, errno });
        for mismatch in mismatches {
            self.record_mismatch(mismatch, true)?;
        }
        Ok(result)
    }

    /// The feature that the filesystem reports as unsupported by failing `call` with `errno`.
    fn rejected_feature(&self, call: &FsCall, errno: i32) -> Option<Feature> {
        let is_unsupported = UNSUPPORTED.contains(&errno);
        match self.probed_feature {
            Some(probed)
                if self.is_setup_done && (is_unsupported || PROBE_REFUSALS.contains(&errno)) =>
            {
                Some(probed)
            }
            _ if is_unsupported && self.model.is_optional(call) => call.required_feature(),
            _ => None,
        }
    }

    /// Whether `field` is ignored, because the filesystem does not store modes or owners.
    fn is_waived(&self, field: &ResultField) -> bool {
        let declared_absent = &self.env.features.declared_absent;
        match field {
            ResultField::Mode => !self.has_feature(Feature::Modes),
            ResultField::Owner | ResultField::Group => declared_absent.contains(&Feature::Owners),
            _ => false,
        }
    }

    /// Makes `call` without telling the model.
    pub(crate) fn execute_unmodelled(&mut self, call: &FsCall) -> CaseResult {
        let result = self.executor.execute(call).map(drop);
        result.map_err(|errno| CaseStop::Invalid(self.describe_failure(call, errno)))
    }

    /// Waits for the filesystem's clock to pass every timestamp seen so far, and verifies
    /// timestamps from then on.
    pub(crate) fn wait_for_clock(&mut self) -> CaseResult {
        self.observe()?;
        self.call_ok(FsCall::WaitForClock { after: self.model.next_tick() })?;
        self.model.checks_times = true;
        Ok(())
    }

    fn record_mismatch(&mut self, mismatch: Mismatch, is_from_model: bool) -> CaseResult {
        let is_fatal = mismatch.is_fatal;
        // A case's own requirement refers to its last call, not to the observations after it.
        let last = self.steps.iter().rposition(|step| is_from_model || !step.is_observation);
        let steps = self.steps[..last.map_or(0, |last| last + 1)].to_vec();
        let (is_in_setup, started) = (!self.is_setup_done, self.started);
        self.defects.push(CaseDefect { mismatch, steps, is_in_setup, is_from_model, started });
        if is_fatal { Err(CaseStop::FatalMismatch) } else { Ok(()) }
    }

    /// Verifies something about the last call that the model cannot predict.
    pub(crate) fn require(
        &mut self,
        holds: bool,
        field: impl Into<ResultField>,
        expected: impl Display,
        got: impl Display,
    ) -> CaseResult {
        if holds {
            Ok(())
        } else {
            self.record_mismatch(Mismatch::new(field, expected, got), false)
        }
    }

    /// Ends the case unless its precondition `holds`. That is a failure if `feature` was promised,
    /// and otherwise a skip.
    pub(crate) fn precondition(
        &mut self,
        holds: bool,
        feature: Feature,
        expected: &str,
        got: impl Display,
    ) -> CaseResult {
        if !holds && !self.env.features.promised.contains(&feature) {
            return Err(CaseStop::Unsupported(feature, format!("expected {expected}, got {got}")));
        }
        self.require(holds, ResultField::Precondition, expected, got)
    }
}
