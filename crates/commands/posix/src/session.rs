//! One run of one case: its calls, made for real and followed by the model.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::answer::{Answer, Reply, errno_name};
use crate::call::{Call, Data, Target};
use crate::execute::Executor;
use crate::feature::Feature;
use crate::identity::{Credentials, Who};
use crate::model::{Facts, Mismatch, Model};
use crate::pulse::{Moment, Pulse};
use crate::reproducer::LastAnswer;
use crate::source::expression;

/// How a filesystem says that it lacks something.
const UNSUPPORTED: [i32; 2] = [libc::EOPNOTSUPP, libc::ENOSYS];
/// And how else it may, when it is first asked.
const REFUSALS: [i32; 9] = [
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

/// What is known of a filesystem's features.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Features {
    pub(crate) promised: BTreeSet<Feature>,
    pub(crate) declared_absent: BTreeSet<Feature>,
    /// Those, and those that were found to be, each with the reason.
    pub(crate) absent: BTreeMap<Feature, String>,
}

/// Why a case ended early.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Stop {
    /// There has been a fatal mismatch.
    Lost,
    /// It needs what is known to be absent.
    Blocked(Feature),
    /// It has just been refused this, in these words.
    Unsupported(Feature, String),
    /// It was not begun, as an earlier boot of this guest went down in it.
    Felled,
    /// The filesystem has run out of room.
    Full,
    /// It asks for what makes no sense. That is brownout's mistake.
    Invalid(String),
}

pub(crate) type Flow<T = ()> = Result<T, Stop>;

/// When the whole state is looked at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Watch {
    Always,
    /// Looking can refresh a cache, and so hide what is wrong with it.
    AtEnd,
    Never,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Step {
    pub(crate) call: Call,
    pub(crate) is_observation: bool,
    pub(crate) errno: Option<i32>,
}

#[derive(Clone)]
pub(crate) struct Finding {
    pub(crate) mismatch: Mismatch,
    /// How many steps lead up to it.
    pub(crate) steps: usize,
    pub(crate) is_in_setup: bool,
    /// When the last of them began.
    pub(crate) began: Moment,
    /// Whether the model found it, so that its steps alone find it again.
    pub(crate) is_by_model: bool,
}

/// What is the same for every session on one filesystem.
#[derive(Clone, Copy)]
pub(crate) struct Terms<'a> {
    pub(crate) facts: Facts,
    pub(crate) features: &'a Features,
    pub(crate) me: &'a Credentials,
    pub(crate) pulse: &'a Pulse,
}

pub(crate) struct Session<'a> {
    pub(crate) terms: Terms<'a>,
    pub(crate) model: Model,
    executor: Executor<'a>,
    pub(crate) watch: Watch,
    /// The feature that is being tried for the first time.
    pub(crate) probes: Option<Feature>,
    has_begun: bool,
    pub(crate) steps: Vec<Step>,
    pub(crate) findings: Vec<Finding>,
    pub(crate) needs: BTreeSet<Feature>,
    patterns: u16,
    began: Moment,
    /// Whether `last_answer` is recorded.
    pub(crate) keeps_last_answer: bool,
    pub(crate) last_answer: Option<LastAnswer>,
}

impl<'a> Session<'a> {
    /// One in the working directory, which is empty.
    pub(crate) fn new(terms: Terms<'a>, watch: Watch) -> Result<Self, i32> {
        let root =
            Executor::new(terms.me, terms.pulse).make(&Call::Stat(Target::Link(".".to_owned())))?;
        let Reply::Stat(root) = root else { return Err(libc::EINVAL) };
        Ok(Self {
            watch,
            has_begun: false,
            ..Self::resume(terms, Model::new(terms.facts, terms.me, &root), Vec::new())
        })
    }

    /// One that goes on from `steps`, which left the working directory as `model` says.
    pub(crate) fn resume(terms: Terms<'a>, model: Model, steps: Vec<Step>) -> Self {
        let (executor, (findings, needs, began)) =
            (Executor::new(terms.me, terms.pulse), Default::default());
        Self {
            terms,
            model,
            executor,
            watch: Watch::Never,
            probes: None,
            has_begun: true,
            steps,
            findings,
            needs,
            patterns: 0,
            began,
            keeps_last_answer: false,
            last_answer: None,
        }
    }

    /// Closes all that is open.
    pub(crate) fn end(self) -> (Model, Vec<Step>) {
        (self.model, self.steps)
    }

    /// Says that the set-up is over.
    pub(crate) fn begin(&mut self) {
        self.has_begun = true;
    }

    pub(crate) fn has(&self, feature: Feature) -> bool {
        !self.terms.features.absent.contains_key(&feature)
    }

    pub(crate) fn need(&mut self, feature: Feature) -> Flow {
        self.needs.insert(feature);
        if self.has(feature) { Ok(()) } else { Err(Stop::Blocked(feature)) }
    }

    /// `len` bytes that are unlike any that it gave before.
    pub(crate) fn data(&mut self, len: u64) -> Data {
        self.patterns = self.patterns.wrapping_add(1009);
        Data { start: self.patterns, len }
    }

    /// Makes `call`, which may fail if that is right, and looks at what it has done.
    pub(crate) fn call(&mut self, call: Call) -> Flow<Answer> {
        let is_another = call == Call::As(Who::User) && self.terms.me.is_privileged;
        call.needs()
            .or(is_another.then_some(Feature::OtherUsers))
            .map_or(Ok(()), |feature| self.need(feature))?;
        if !self.model.admits(&call) {
            return Err(Stop::Invalid(format!(
                "{} cannot be made here",
                expression(&call, self.terms.me)
            )));
        }
        let answer = self.make(call, false)?;
        let last = &self.steps[self.steps.len() - 1].call;
        if self.watch == Watch::Always && (answer.is_err() || !last.only_looks()) {
            self.look_at(self.model.observations(&last.names()))?;
        }
        Ok(answer)
    }

    /// As [`Self::call`], for one that the case cannot go on without.
    pub(crate) fn ok(&mut self, call: Call) -> Flow<Reply> {
        let made = self.steps.len();
        self.call(call)?.map_err(|errno| {
            Stop::Invalid(format!(
                "{} gave {}",
                expression(&self.steps[made].call, self.terms.me),
                errno_name(errno)
            ))
        })
    }

    /// As [`Self::call`], for one that the case is about.
    pub(crate) fn test(&mut self, call: Call) -> Flow {
        self.begin();
        self.call(call).map(drop)
    }

    pub(crate) fn observe(&mut self) -> Flow {
        self.look_at(self.model.observations(&[]))
    }

    pub(crate) fn look_at(&mut self, calls: Vec<Call>) -> Flow {
        calls.into_iter().try_for_each(|call| {
            if self.model.admits(&call) { self.make(call, true).map(drop) } else { Ok(()) }
        })
    }

    fn make(&mut self, call: Call, is_observation: bool) -> Flow<Answer> {
        self.began = self.terms.pulse.announce(&expression(&call, self.terms.me));
        let answer = self.executor.make(&call);
        let (mut mismatches, errno) =
            (self.model.take(&call, &answer), answer.as_ref().err().copied());
        mismatches.retain(|mismatch| !self.is_waived(&mismatch.field));
        if self.keeps_last_answer {
            self.last_answer = Some(LastAnswer::new(&call, &answer));
        }
        if let Some(errno) = errno.filter(|_| !mismatches.is_empty() && !is_observation) {
            let is_refusal = |_: &Feature| {
                self.has_begun && (REFUSALS.contains(&errno) || UNSUPPORTED.contains(&errno))
            };
            let lacking = self.probes.filter(is_refusal).or(call
                .needs()
                .filter(|_| UNSUPPORTED.contains(&errno) && self.model.is_optional(&call)));
            if let Some(feature) =
                lacking.filter(|feature| !self.terms.features.promised.contains(feature))
            {
                return Err(Stop::Unsupported(
                    feature,
                    format!("{} gives {}", expression(&call, self.terms.me), errno_name(errno)),
                ));
            }
        }
        self.steps.push(Step { call, is_observation, errno });
        mismatches.into_iter().try_for_each(|mismatch| self.note(mismatch, true)).map(|()| answer)
    }

    /// A filesystem that keeps no modes, or no owners, may show any.
    fn is_waived(&self, field: &str) -> bool {
        match field {
            "mode" => !self.has(Feature::Modes),
            "owner" | "group" => self.terms.features.declared_absent.contains(&Feature::Owners),
            _ => false,
        }
    }

    /// Makes `call` without telling the model.
    pub(crate) fn sabotage(&mut self, call: &Call) -> Flow {
        self.executor.make(call).map(drop).map_err(|errno| {
            Stop::Invalid(format!("{} gave {}", expression(call, self.terms.me), errno_name(errno)))
        })
    }

    /// Waits for the filesystem's clock to pass every time that it has shown, and holds times to the rules from then on.
    pub(crate) fn tick(&mut self) -> Flow {
        self.observe()?;
        self.ok(Call::Tick { after: self.model.next_tick() })
            .map(|_| self.model.checks_times = true)
    }

    fn note(&mut self, mismatch: Mismatch, is_by_model: bool) -> Flow {
        let is_fatal = mismatch.is_fatal;
        // What a case requires is of its own last call, and not of a look that followed.
        let own = self
            .steps
            .iter()
            .rposition(|step| is_by_model || !step.is_observation)
            .map_or(0, |last| last + 1);
        self.findings.push(Finding {
            mismatch,
            steps: own,
            is_in_setup: !self.has_begun,
            began: self.began,
            is_by_model,
        });
        if is_fatal { Err(Stop::Lost) } else { Ok(()) }
    }

    /// Requires of the last call what the model does not know.
    pub(crate) fn require(
        &mut self,
        holds: bool,
        field: &'static str,
        expected: impl Display,
        got: impl Display,
    ) -> Flow {
        let mismatch = || Mismatch {
            field: field.to_owned(),
            expected: expected.to_string(),
            got: got.to_string(),
            is_fatal: true,
            position: None,
        };
        if holds { Ok(()) } else { self.note(mismatch(), false) }
    }

    /// Ends the case unless what it rests on `holds`. That is a failure only if `feature` was promised.
    pub(crate) fn premise(
        &mut self,
        holds: bool,
        feature: Feature,
        expected: &str,
        got: impl Display,
    ) -> Flow {
        match holds || self.terms.features.promised.contains(&feature) {
            true => self.require(holds, "premise", expected, got),
            false => Err(Stop::Unsupported(feature, format!("expected {expected}, got {got}"))),
        }
    }
}
