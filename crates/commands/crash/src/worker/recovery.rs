//! Runs a recovery under the recorder, with or without a fault.

use std::time::Duration;

use brownout_explore::{Exhibit, Judgement, Procedure, Rejection, Trial};
use brownout_model::{Fault, Mode};
use brownout_record::{Recording, Session};

use super::Worker;
use super::judging::Cast;
use crate::Error;
use crate::crew::essence;

impl Worker<'_> {
    /// Records a recovery from `exhibit`, which is known to succeed, up to when its server is ready.
    pub(crate) fn recorded_recovery(
        &mut self,
        exhibit: &Exhibit,
        mode: Mode,
        limit: Duration,
    ) -> Result<Recording, Error> {
        let (recording, failure) = self.try_recording(exhibit, mode.clone(), limit)?;
        let (recording, failure) = match failure {
            Some(_) => self.try_recording(exhibit, mode, limit.saturating_mul(2))?,
            None => (recording, None),
        };
        let Some(failure) = failure else { return Ok(recording) };
        let remedy = "This was under the recorder, on a state from which it had recovered without. If it needs longer, raise --timeout; \
                      if it has a leak sanitizer, turn that off.";
        Err(failure.into_error(remedy).into())
    }

    fn try_recording(
        &mut self,
        exhibit: &Exhibit,
        mode: Mode,
        limit: Duration,
    ) -> Result<(Recording, Option<Rejection>), Error> {
        self.stage(exhibit)?;
        let mut programs = Vec::new();
        let cast = Cast::recovery(&self.scenario.steps, &mut programs);
        let recorder =
            self.recorder(programs, &self.judging_env(), self.identify(&exhibit.tree)?, mode)?;
        let failure = self
            .recover(Some(&recorder.session), cast, limit)?
            .and_then(|judgement| judgement.rejection);
        // Its server's shutdown is in the trace, so that the trace can be proved. It is not surveyed.
        recorder.disarm();
        self.dismiss(&recorder.session)?;
        Ok((recorder.finish()?, failure))
    }

    /// Recovers from `exhibit` with `fault`. If that reports success the state is checked at once,
    /// and if not, after another recovery with no fault.
    pub(crate) fn faulted_recovery(
        &mut self,
        exhibit: &Exhibit,
        fault: &Fault,
        limit: Duration,
    ) -> Result<Trial, Error> {
        self.stage(exhibit)?;
        let mut programs = Vec::new();
        let [first, second] = [(); 2].map(|()| Cast::recovery(&self.scenario.steps, &mut programs));
        let start = self.identify(&exhibit.tree)?;
        let recorder =
            self.recorder(programs, &self.judging_env(), start, Mode::Inject(fault.clone()))?;
        let session = &recorder.session;
        let mut reported = self.recover(Some(session), first, limit)?;
        recorder.disarm();
        if let Some(hung) = reported
            .take_if(|judgement| judgement.rejection.as_ref().is_some_and(Rejection::is_hang))
        {
            recorder.close();
            return Ok(Trial {
                recording: essence(recorder.finish()?),
                reported: reported.is_some(),
                judgement: hung,
            });
        }
        let setback =
            if reported.is_some() { self.recover_again(session, second, limit)? } else { None };
        if session.falls_idle(Duration::ZERO)?
            && (self.scenario.steps.server.is_none() || setback.is_some())
        {
            let recording = recorder.finish()?;
            let judgement = setback.map_or_else(
                || self.check(exhibit, None, Cast::default(), Procedure::Full, limit),
                Ok,
            )?;
            return Ok(Trial {
                recording: essence(recording),
                reported: reported.is_some(),
                judgement,
            });
        }
        // What is still running is what the check must talk to, and the check is not recorded.
        recorder.close();
        let mut judgement = setback.map_or_else(
            || self.check(exhibit, Some(session), first, Procedure::Full, limit),
            Ok,
        )?;
        // A server can say that it is ready, and only then abort over the fault.
        if reported.is_none()
            && judgement.rejection.as_ref().is_some_and(|failure| failure.step == "server")
        {
            reported = Some(judgement);
            let setback = self.recover_again(session, second, limit)?;
            judgement = setback.map_or_else(
                || self.check(exhibit, Some(session), second, Procedure::Full, limit),
                Ok,
            )?;
        }
        self.dismiss(session)?;
        Ok(Trial {
            recording: essence(recorder.finish()?),
            reported: reported.is_some(),
            judgement,
        })
    }

    fn recover_again(
        &mut self,
        session: &Session,
        cast: Cast,
        limit: Duration,
    ) -> Result<Option<Judgement>, Error> {
        session.clear()?;
        self.forget_outcome()?;
        self.recover(Some(session), cast, limit)
    }
}
