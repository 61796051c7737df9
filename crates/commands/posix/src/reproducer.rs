//! Decides whether a reproducer tells the filesystem under test from a sound one.
//!
//! The model adopts the mode and the owner that `stat` shows, even when they are wrong, and judges
//! later calls by them. After an ignored `chmod`, it may therefore expect an answer that a sound
//! filesystem would not give to the same calls. A program of those calls proves nothing.

use serde::{Deserialize, Serialize};

use crate::answer::{Answer, Reply, describe, errno_name};
use crate::call::Call;
use crate::defect::Defect;

/// An access control list, whose value depends on the file's mode, fits in this many bytes.
const KEPT_BYTES: usize = 256;

/// The last call of a replay on a reference, and its answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LastAnswer {
    call: Call,
    /// The answer in a few words.
    pub(crate) summary: String,
    errno: Option<i32>,
    /// The mode, the owner and the group, if the call was a `stat`.
    permissions: Option<[u32; 3]>,
    /// The start of the bytes that the call returned.
    bytes: Vec<u8>,
}

impl LastAnswer {
    pub(crate) fn new(call: &Call, answer: &Answer) -> Self {
        let (mut permissions, mut bytes) = (None, Vec::new());
        match answer {
            Ok(Reply::Stat(stat)) => permissions = Some([stat.mode & 0o7777, stat.uid, stat.gid]),
            Ok(Reply::Bytes(all)) => bytes.extend(all.iter().take(KEPT_BYTES)),
            _ => {}
        }
        let errno = answer.as_ref().err().copied();
        Self { call: call.clone(), summary: describe(answer), errno, permissions, bytes }
    }

    /// Whether `defect` is a wrong result, and this is the same result of the same call.
    pub(crate) fn has_result_of(&self, defect: &Defect) -> bool {
        defect.mismatch.field == "result"
            && defect.last().is_some_and(|step| step.call == self.call && step.errno == self.errno)
    }

    /// Whether this answers the call that went wrong in `defect`, in the way that was expected.
    ///
    /// The reference has satisfied the model, so only fields that depend on permissions can differ.
    pub(crate) fn is_expected_by(&self, defect: &Defect) -> bool {
        let wrong = &defect.mismatch;
        if defect.last().is_none_or(|step| step.call != self.call) {
            return false;
        }
        if wrong.field == "result" {
            let result = self.errno.map_or("success".to_owned(), errno_name);
            return wrong.expected.split(" or ").any(|expected| expected == result);
        }
        match (wrong.field.as_str(), self.permissions) {
            // The model often leaves the set-id and sticky bits open.
            ("mode", Some([mode, ..])) => {
                format!("{mode:04o}") != wrong.got
                    && wrong.expected.ends_with(&format!("{:03o}", mode & 0o777))
            }
            ("owner", Some([_, uid, _])) => uid.to_string() == wrong.expected,
            ("group", Some([.., gid])) => gid.to_string() == wrong.expected,
            ("value", _) => match wrong.position.and_then(|at| self.bytes.get(at as usize)) {
                Some(byte) => wrong.expected.starts_with(&format!("{byte:02x}")),
                None => self.errno.is_none(),
            },
            _ => self.errno.is_none(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Mismatch;
    use crate::session::Step;

    #[test]
    fn a_reproducer_needs_the_expected_result_of_the_same_call_on_the_reference() {
        let call = Call::Unlink("d/x".to_owned());
        let defect = Defect {
            mismatch: Mismatch {
                field: "result".to_owned(),
                expected: "EACCES or EPERM".to_owned(),
                got: "success".to_owned(),
                is_fatal: true,
                position: None,
            },
            steps: vec![Step { call: call.clone(), is_observation: false, errno: None }],
            is_in_setup: false,
            is_by_model: true,
            began: Default::default(),
        };
        let is_valid = |call: &Call, answer| LastAnswer::new(call, &answer).is_expected_by(&defect);
        assert!(is_valid(&call, Err(libc::EPERM)));
        assert!(!is_valid(&call, Ok(Reply::Number(0))));
        assert!(!is_valid(&call, Err(libc::ENOENT)));
        assert!(!is_valid(&Call::Rmdir("d".to_owned()), Err(libc::EPERM)));
    }
}
