//! Decides whether a reproducer distinguishes the filesystem under test from a correct filesystem.
//!
//! The model adopts the mode and owner that `stat` shows, even when they are wrong, and verifies
//! later calls against them. After an ignored `chmod`, it may therefore expect a result that a
//! correct filesystem would not return for the same calls. A program of those calls proves nothing.

use serde::{Deserialize, Serialize};

use crate::call::FsCall;
use crate::call_result::{CallOutput, CallResult, describe, errno_name};
use crate::defect::CaseDefect;
use crate::mismatch::ResultField;
use crate::session::CaseStep;

/// How much of a returned buffer is kept. It is enough for an ACL, whose value depends on the mode.
const KEPT_BYTES: usize = 256;

/// The last call of a replay on a reference filesystem, and its result.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LastCallResult {
    call: FsCall,
    /// The result in a few words.
    pub(crate) summary: String,
    errno: Option<i32>,
    /// The mode, the owner and the group, if the call was a `stat`.
    permissions: Option<[u32; 3]>,
    /// The start of the bytes that the call returned.
    bytes: Vec<u8>,
}

impl LastCallResult {
    pub(crate) fn new(call: &FsCall, result: &CallResult) -> Self {
        let (mut permissions, mut bytes) = (None, Vec::new());
        match result {
            Ok(CallOutput::Stat(stat)) => {
                permissions = Some([stat.mode & 0o7777, stat.uid, stat.gid])
            }
            Ok(CallOutput::Bytes(all)) => bytes.extend(all.iter().take(KEPT_BYTES)),
            _ => {}
        }
        let errno = result.as_ref().err().copied();
        Self { call: call.clone(), summary: describe(result), errno, permissions, bytes }
    }

    /// Whether `defect` is an unexpected success or errno, and the reference returned the same for
    /// the same call.
    pub(crate) fn has_result_of(&self, defect: &CaseDefect) -> bool {
        let is_same = |step: &CaseStep| step.call == self.call && step.errno == self.errno;
        defect.mismatch.field == ResultField::Errno && defect.last_step().is_some_and(is_same)
    }

    /// Whether the reference returned what `defect` expected from the call that went wrong.
    ///
    /// The reference has satisfied the model, so only fields that depend on permissions can differ.
    pub(crate) fn is_expected_by(&self, defect: &CaseDefect) -> bool {
        let mismatch = &defect.mismatch;
        if defect.last_step().is_none_or(|step| step.call != self.call) {
            return false;
        }
        match (&mismatch.field, self.permissions) {
            (ResultField::Errno, _) => {
                let status = self.errno.map_or("success".to_owned(), errno_name);
                mismatch.expected.split(" or ").any(|expected| expected == status)
            }
            // The model often leaves the set-id and sticky bits unspecified.
            (ResultField::Mode, Some([mode, ..])) => {
                format!("{mode:04o}") != mismatch.got
                    && mismatch.expected.ends_with(&format!("{:03o}", mode & 0o777))
            }
            (ResultField::Owner, Some([_, uid, _])) => uid.to_string() == mismatch.expected,
            (ResultField::Group, Some([.., gid])) => gid.to_string() == mismatch.expected,
            (ResultField::XattrValue, _) => {
                match mismatch.position.and_then(|at| self.bytes.get(at as usize)) {
                    Some(byte) => mismatch.expected.starts_with(&format!("{byte:02x}")),
                    None => self.errno.is_none(),
                }
            }
            _ => self.errno.is_none(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mismatch::Mismatch;

    #[test]
    fn a_reproducer_needs_the_expected_result_of_the_same_call_on_the_reference() {
        let call = FsCall::Unlink("d/x".to_owned());
        let defect = CaseDefect {
            mismatch: Mismatch::new(ResultField::Errno, "EACCES or EPERM", "success"),
            steps: vec![CaseStep { call: call.clone(), is_observation: false, errno: None }],
            is_in_setup: false,
            is_from_model: true,
            started: Default::default(),
        };
        let is_valid =
            |call: &FsCall, result| LastCallResult::new(call, &result).is_expected_by(&defect);
        assert!(is_valid(&call, Err(libc::EPERM)));
        assert!(!is_valid(&call, Ok(CallOutput::Number(0))));
        assert!(!is_valid(&call, Err(libc::ENOENT)));
        assert!(!is_valid(&FsCall::Rmdir("d".to_owned()), Err(libc::EPERM)));
    }
}
