//! Runs one case: makes each call on the real filesystem, and has the model verify its result.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::c_source::expression;
use crate::call::{FileRef, FsCall, TestData};
use crate::call_result::{CallOutput, CallResult, errno_name};
use crate::execute::CallExecutor;
use crate::feature::Feature;
use crate::heartbeat::{HeartbeatPage, MonotonicTime};
use crate::identity::{Credentials, TestUser};
use crate::model::{FsParamsInfo, Mismatch, PosixModel};
use crate::reproducer::LastCallResult;

/// The errors with which a filesystem reports an unsupported operation.
const UNSUPPORTED: [i32; 2] = [libc::EOPNOTSUPP, libc::ENOSYS];
/// Other errors that mean "unsupported", but only during the feature's probe.
const PROBE_REFUSALS: [i32; 9] = [
    libc::EILSEQ,
    libc::EPERM,
    libc::EACCES,
    libc::EINVAL,
    libc::ENOTTY,
    libc::EXDEV,
    libc::ENODEV,
    libc::EFBIG,
    libc::ENOLCK,
];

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
pub(crate) enum ObserveMode {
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

/// A mismatch, and the point in a session at which it occurred.
#[derive(Clone)]
pub(crate) struct MismatchRecord {
    pub(crate) mismatch: Mismatch,
    /// The number of steps up to and including the wrong call.
    pub(crate) steps: usize,
    pub(crate) is_in_setup: bool,
    /// When the wrong call started.
    pub(crate) started: MonotonicTime,
    /// Whether the model found the mismatch, rather than the case's own code.
    pub(crate) is_from_model: bool,
}

/// The settings that all sessions on one filesystem share.
#[derive(Clone, Copy)]
pub(crate) struct CaseConfig<'a> {
    pub(crate) params: FsParamsInfo,
    pub(crate) features: &'a KnownFeatures,
    pub(crate) invoker: &'a Credentials,
    pub(crate) heartbeat: &'a HeartbeatPage,
}

/// One run of one case, with its executor, its model and the steps made so far.
pub(crate) struct CaseSession<'a> {
    pub(crate) config: CaseConfig<'a>,
    pub(crate) model: PosixModel,
    executor: CallExecutor<'a>,
    pub(crate) observe_mode: ObserveMode,
    /// The feature that this case probes, if it is a probe.
    pub(crate) probed_feature: Option<Feature>,
    is_setup_done: bool,
    pub(crate) steps: Vec<CaseStep>,
    pub(crate) mismatches: Vec<MismatchRecord>,
    pub(crate) features_used: BTreeSet<Feature>,
    pattern_offset: u16,
    started: MonotonicTime,
    /// Whether `last_result` is recorded.
    pub(crate) keeps_last_result: bool,
    pub(crate) last_result: Option<LastCallResult>,
}

impl<'a> CaseSession<'a> {
    /// Starts a session in the working directory, which must be empty.
    pub(crate) fn new(config: CaseConfig<'a>, observe_mode: ObserveMode) -> Result<Self, i32> {
        let root = CallExecutor::new(config.invoker, config.heartbeat)
            .execute(&FsCall::Stat(FileRef::NoFollow(".".to_owned())))?;
        let CallOutput::Stat(root) = root else { return Err(libc::EINVAL) };
        Ok(Self {
            observe_mode,
            is_setup_done: false,
            ..Self::resume(
                config,
                PosixModel::new(config.params, config.invoker, &root),
                Vec::new(),
            )
        })
    }

    /// Continues a session after `steps`, which left the working directory in the state of `model`.
    pub(crate) fn resume(config: CaseConfig<'a>, model: PosixModel, steps: Vec<CaseStep>) -> Self {
        let (executor, (mismatches, features_used, started)) =
            (CallExecutor::new(config.invoker, config.heartbeat), Default::default());
        Self {
            config,
            model,
            executor,
            observe_mode: ObserveMode::Never,
            probed_feature: None,
            is_setup_done: true,
            steps,
            mismatches,
            features_used,
            pattern_offset: 0,
            started,
            keeps_last_result: false,
            last_result: None,
        }
    }

    /// Closes every open file, and returns what is needed to resume the session.
    pub(crate) fn end(self) -> (PosixModel, Vec<CaseStep>) {
        (self.model, self.steps)
    }

    /// Marks the end of the case's setup. Later calls are the calls under test.
    pub(crate) fn end_setup(&mut self) {
        self.is_setup_done = true;
    }

    pub(crate) fn has_feature(&self, feature: Feature) -> bool {
        !self.config.features.absent.contains_key(&feature)
    }

    pub(crate) fn need(&mut self, feature: Feature) -> CaseResult {
        self.features_used.insert(feature);
        if self.has_feature(feature) { Ok(()) } else { Err(CaseStop::MissingFeature(feature)) }
    }

    /// Returns `len` bytes of test data that differ from the session's earlier data.
    pub(crate) fn data(&mut self, len: u64) -> TestData {
        self.pattern_offset = self.pattern_offset.wrapping_add(1009);
        TestData { start: self.pattern_offset, len }
    }

    /// Makes `call`, which may fail if the model allows that, and then inspects its effects.
    pub(crate) fn call(&mut self, call: FsCall) -> CaseResult<CallResult> {
        let is_other_user =
            call == FsCall::SetUser(TestUser::Regular) && self.config.invoker.is_privileged;
        call.required_feature()
            .or(is_other_user.then_some(Feature::OtherUsers))
            .map_or(Ok(()), |feature| self.need(feature))?;
        if !self.model.can_verify(&call) {
            return Err(CaseStop::Invalid(format!(
                "{} is not valid in the current state",
                expression(&call, self.config.invoker)
            )));
        }
        let result = self.execute(call, false)?;
        let last = &self.steps[self.steps.len() - 1].call;
        if self.observe_mode == ObserveMode::Always && (result.is_err() || !last.is_read_only()) {
            self.observe_with(self.model.observations(&last.changed_paths()))?;
        }
        Ok(result)
    }

    /// Like [`Self::call`], but ends the case if the call fails.
    pub(crate) fn call_ok(&mut self, call: FsCall) -> CaseResult<CallOutput> {
        let made = self.steps.len();
        self.call(call)?.map_err(|errno| {
            CaseStop::Invalid(format!(
                "{} failed with {}",
                expression(&self.steps[made].call, self.config.invoker),
                errno_name(errno)
            ))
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
        calls.into_iter().try_for_each(|call| {
            if self.model.can_verify(&call) { self.execute(call, true).map(drop) } else { Ok(()) }
        })
    }

    fn execute(&mut self, call: FsCall, is_observation: bool) -> CaseResult<CallResult> {
        self.started = self.config.heartbeat.begin_call(&expression(&call, self.config.invoker));
        let result = self.executor.execute(&call);
        let (mut mismatches, errno) =
            (self.model.apply(&call, &result), result.as_ref().err().copied());
        mismatches.retain(|mismatch| !self.is_waived(&mismatch.field));
        if self.keeps_last_result {
            self.last_result = Some(LastCallResult::new(&call, &result));
        }
        if let Some(errno) = errno.filter(|_| !mismatches.is_empty() && !is_observation) {
            let is_refusal = |_: &Feature| {
                self.is_setup_done
                    && (PROBE_REFUSALS.contains(&errno) || UNSUPPORTED.contains(&errno))
            };
            let lacking = self.probed_feature.filter(is_refusal).or(call
                .required_feature()
                .filter(|_| UNSUPPORTED.contains(&errno) && self.model.is_optional(&call)));
            if let Some(feature) =
                lacking.filter(|feature| !self.config.features.promised.contains(feature))
            {
                return Err(CaseStop::Unsupported(
                    feature,
                    format!(
                        "{} fails with {}",
                        expression(&call, self.config.invoker),
                        errno_name(errno)
                    ),
                ));
            }
        }
        self.steps.push(CaseStep { call, is_observation, errno });
        mismatches
            .into_iter()
            .try_for_each(|mismatch| self.record_mismatch(mismatch, true))
            .map(|()| result)
    }

    /// Whether a mismatch in `field` is ignored, because the filesystem does not store modes or
    /// owners.
    fn is_waived(&self, field: &str) -> bool {
        match field {
            "mode" => !self.has_feature(Feature::Modes),
            "owner" | "group" => self.config.features.declared_absent.contains(&Feature::Owners),
            _ => false,
        }
    }

    /// Makes `call` without telling the model.
    pub(crate) fn execute_unmodelled(&mut self, call: &FsCall) -> CaseResult {
        self.executor.execute(call).map(drop).map_err(|errno| {
            CaseStop::Invalid(format!(
                "{} failed with {}",
                expression(call, self.config.invoker),
                errno_name(errno)
            ))
        })
    }

    /// Waits for the filesystem's clock to pass every timestamp seen so far, and verifies
    /// timestamps from then on.
    pub(crate) fn wait_for_clock(&mut self) -> CaseResult {
        self.observe()?;
        self.call_ok(FsCall::WaitForClock { after: self.model.next_tick() })
            .map(|_| self.model.checks_times = true)
    }

    fn record_mismatch(&mut self, mismatch: Mismatch, is_from_model: bool) -> CaseResult {
        let is_fatal = mismatch.is_fatal;
        // A case's own requirement refers to its last call, and not to the observations that
        // followed.
        let own = self
            .steps
            .iter()
            .rposition(|step| is_from_model || !step.is_observation)
            .map_or(0, |last| last + 1);
        self.mismatches.push(MismatchRecord {
            mismatch,
            steps: own,
            is_in_setup: !self.is_setup_done,
            started: self.started,
            is_from_model,
        });
        if is_fatal { Err(CaseStop::FatalMismatch) } else { Ok(()) }
    }

    /// Verifies something about the last call that the model cannot predict.
    pub(crate) fn require(
        &mut self,
        holds: bool,
        field: &'static str,
        expected: impl Display,
        got: impl Display,
    ) -> CaseResult {
        let mismatch = || Mismatch {
            field: field.to_owned(),
            expected: expected.to_string(),
            got: got.to_string(),
            is_fatal: true,
            position: None,
        };
        if holds { Ok(()) } else { self.record_mismatch(mismatch(), false) }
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
        match holds || self.config.features.promised.contains(&feature) {
            true => self.require(holds, "precondition", expected, got),
            false => Err(CaseStop::Unsupported(feature, format!("expected {expected}, got {got}"))),
        }
    }
}
