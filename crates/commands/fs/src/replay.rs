//! `brownout replay` for the findings of `fs`.

use std::path::PathBuf;

use brownout_report::{Evidence, Run};
use brownout_vm::GuestOptions;

use crate::{Error, FsOptions, FsPlan, crash, fuzz, rerun};

/// Replays the finding `number`, or every finding, against the current driver. `guest` overrides
/// the guest that was stored with the finding.
///
/// # Errors
/// If the evidence cannot be read, or the replay stops before it has a verdict.
pub fn replay(
    evidence: &Evidence,
    number: Option<u32>,
    scratch: Option<PathBuf>,
    guest: Option<GuestOptions>,
    run: &Run,
) -> Result<(), Error> {
    evidence.with_findings(number, |evidence, chosen| {
        for check in chosen {
            let json = check.replay.clone().unwrap_or_default();
            let text = json.to_string();
            for schema in [crash::SCHEMA, fuzz::SCHEMA, rerun::SCHEMA] {
                brownout_report::require_version(text.as_bytes(), schema, evidence.dir())?;
            }
            let stored = match json["schema"].as_str() {
                Some(rerun::SCHEMA) => rerun::replay_plan(json),
                Some(fuzz::SCHEMA) => fuzz::replay_plan(json, evidence.dir()).map(|plan| (plan, 1)),
                _ => crash::replay_plan(json).map(|plan| (plan, 1)),
            };
            let (plan, repeat) = stored.map_err(|cause| {
                Error::Replay(format!("the stored finding is corrupt: {cause}"))
            })?;
            run.note("replaying", format!("{} on {}", check.id, plan.filesystem.given));
            let plan = FsPlan { guest: guest.clone().or(plan.guest), ..plan };
            crate::run_fs(&FsOptions { plan, repeat, scratch: scratch.clone() }, run)?;
        }
        Ok(())
    })
}
