//! Runs stored findings again.

use std::path::PathBuf;

use brownout_report::{Evidence, Run};
use brownout_vm::GuestOptions;

use crate::{Error, FsOptions, Plan, crash, fuzz, rerun};

/// Tries stored findings on the filesystem as it is now: in `guest`, or else where they were found. With no `number`, all are.
///
/// # Errors
/// Why a replay came to no verdict.
pub fn replay(
    evidence: &Evidence,
    number: Option<u32>,
    scratch: Option<PathBuf>,
    guest: Option<GuestOptions>,
    run: &Run,
) -> Result<(), Error> {
    evidence.with_findings(number, |evidence, chosen| {
        chosen.iter().try_for_each(|check| {
            let json = check.replay.clone().unwrap_or_default();
            for schema in [crash::SCHEMA, fuzz::SCHEMA, rerun::SCHEMA] {
                brownout_report::require_version(
                    json.to_string().as_bytes(),
                    schema,
                    evidence.dir(),
                )?;
            }
            let stored = match json["schema"].as_str() {
                Some(rerun::SCHEMA) => rerun::stored_plan(json),
                Some(fuzz::SCHEMA) => fuzz::stored_plan(json, evidence.dir()).map(|plan| (plan, 1)),
                _ => crash::stored_plan(json).map(|plan| (plan, 1)),
            };
            let (plan, repeat) = stored
                .map_err(|cause| Error::Replay(format!("the finding is damaged: {cause}")))?;
            run.note("replaying", format!("{} on {}", check.id, plan.filesystem.given));
            let plan = Plan { guest: guest.clone().or(plan.guest), ..plan };
            crate::fs(&FsOptions { plan, repeat, scratch: scratch.clone() }, run)
        })
    })
}
