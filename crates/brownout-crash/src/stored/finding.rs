//! A finding's crash, as its check stores it. Its version is that of the trace beside it.

use brownout_core::{Check, Evidence};
use brownout_model::{Crash, Loss, OpId, Part, Point, Span};
use serde::{Deserialize, Serialize};

use crate::Error;

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredCrash {
    /// How many operations had happened.
    point: u32,
    /// Each operation's index from 0, and what of it was lost.
    lost: Vec<(u32, StoredPart)>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum StoredPart {
    Whole,
    OldName,
    Bytes(u64, u64),
    Size(u64),
}

impl StoredCrash {
    pub(crate) fn value(crash: &Crash) -> serde_json::Value {
        let part = |part: Part| match part {
            Part::Whole => StoredPart::Whole,
            Part::OldName => StoredPart::OldName,
            Part::Bytes(span) => StoredPart::Bytes(span.start, span.end),
            Part::Size(size) => StoredPart::Size(size),
        };
        serde_json::json!(Self {
            point: crash.point.0,
            lost: crash.lost.iter().map(|loss| (loss.op.0, part(loss.part))).collect()
        })
    }

    pub(crate) fn read(check: &Check, evidence: &Evidence) -> Result<Crash, Error> {
        let damaged = |error: serde_json::Error| brownout_core::Error::Damaged {
            dir: evidence.dir().to_owned(),
            cause: format!("{}: {error}", check.id),
        };
        let stored: Self =
            serde_json::from_value(check.replay.clone().unwrap_or_default()).map_err(damaged)?;
        let part = |part: StoredPart| match part {
            StoredPart::Whole => Part::Whole,
            StoredPart::OldName => Part::OldName,
            StoredPart::Bytes(start, end) => Part::Bytes(Span { start, end }),
            StoredPart::Size(size) => Part::Size(size),
        };
        Ok(Crash {
            point: Point(stored.point),
            lost: stored
                .lost
                .into_iter()
                .map(|(op, lost)| Loss { op: OpId(op), part: part(lost) })
                .collect(),
        })
    }
}
