//! Detects a driver that one corrupted image has disabled, so that later images are not wasted.
//!
//! A driver that has marked itself as failed refuses every later image, which then tests nothing.
//! So each series of refusals and errors must end with proof that the driver still works: it reads
//! another image without error, or else the seed image. Failing that, the series is retested one
//! image at a time, and the driver is restarted after each image that disables it.

use std::mem::take;
use std::sync::atomic::Ordering;

use brownout_base::{Check, Status};

use super::{FuzzResult, Fuzzer};
use crate::disk_session::DiskSession;
use crate::{Error, Result};

/// The seed image is retested after this many refusals and errors in a row.
const MAX_REFUSALS: usize = 8;

impl Fuzzer<'_> {
    /// Tests images in `session` until none is left.
    pub(super) fn test_images(&self, session: &mut DiskSession<'_>) -> Result<()> {
        let indices = std::iter::repeat_with(|| self.next.fetch_add(1, Ordering::Relaxed))
            .take_while(|&index| index < self.end)
            .filter(|&index| self.context.plan.assignment.is_pending(index));
        let mut refused = Vec::new();
        for index in indices {
            let result = self.test_image(session, index)?;
            self.progress.advance();
            match result {
                FuzzResult::Accepted => refused.clear(),
                FuzzResult::Refused | FuzzResult::Errors => refused.push(index),
                // A finding restarts the driver, so the seed image would say nothing about the
                // earlier refusals.
                FuzzResult::Finding => self.retest_one_by_one(session, &take(&mut refused))?,
            }
            if refused.len() == MAX_REFUSALS {
                self.confirm_refusals(session, &take(&mut refused))?;
            }
        }
        self.confirm_refusals(session, &refused)
    }

    /// Tests the seed image after a series of `refused` images. If it is refused too, retests the
    /// series one image at a time.
    fn confirm_refusals(&self, session: &mut DiskSession<'_>, refused: &[u64]) -> Result<()> {
        if refused.is_empty() || self.accepts(session, &self.mutator.seed)? {
            return Ok(());
        }
        self.restart(session)?;
        self.retest_one_by_one(session, refused)?;
        // Report the refusal of the seed image even if no single image reproduces it.
        self.report_wedged(refused);
        Ok(())
    }

    /// Tests each image in `indices`, followed by the seed image.
    fn retest_one_by_one(&self, session: &mut DiskSession<'_>, indices: &[u64]) -> Result<()> {
        for &index in indices {
            self.test_image(session, index)?;
            if !self.accepts(session, &self.mutator.seed)? {
                self.restart(session)?;
                self.report_wedged(&[index]);
            }
        }
        Ok(())
    }

    /// Restarts the engine and its guest, and verifies that the driver accepts the seed image
    /// again.
    fn restart(&self, session: &mut DiskSession<'_>) -> Result<()> {
        session.shut_down()?;
        if self.accepts(session, &self.mutator.seed)? {
            return Ok(());
        }
        Err(Error::control_failed(
            "the seed image is now refused or gives errors, even after a restart. Check whether the description's commands keep state between images",
        ))
    }

    /// Reports, once per run, that the seed image was refused after the images with these
    /// `indices`.
    fn report_wedged(&self, indices: &[u64]) {
        let message = "after a damaged image, the undamaged seed image was refused or gave errors until the driver was restarted";
        let images: Vec<String> = indices.iter().map(|&index| self.describe_image(index)).collect();
        let check =
            Check::new("fuzz/wedged", Status::Fail, message).note("image", images.join("\n"));
        if self.context.is_new_finding(&check) {
            self.context.run.check(check);
        }
    }
}
