//! Keeps the fault that one damaged image causes from deciding the fate of the next.
//!
//! A driver that has marked itself as failed refuses every later image, and tests nothing. So each
//! series of refusals and errors must end with evidence that the driver still works: an image that
//! it reads without error, or else the seed. Without that, the series is tried again one image at
//! a time, and the driver is restarted after each image that disables it.

use brownout_base::{Check, Status};

use super::mutation::listed;
use super::{Fate, Fuzzer};
use crate::Error;
use crate::site::Site;

/// The seed is tried after this many refusals and errors in a row.
const MAX_REFUSALS: usize = 8;

impl Fuzzer<'_> {
    /// Tries the images with these `indices` on `site`.
    pub(super) fn try_images(
        &self,
        site: &mut Site<'_>,
        indices: impl Iterator<Item = u64>,
    ) -> Result<(), Error> {
        let mut refused = Vec::new();
        for index in indices {
            let fate = self.try_image(site, index)?;
            self.progress.advance();
            match fate {
                Fate::Accepted => refused.clear(),
                Fate::Refused | Fate::Errors => refused.push(index),
                // The driver has been restarted, so the seed can no longer vouch for the series.
                Fate::Finding => self.try_singly(site, &std::mem::take(&mut refused))?,
            }
            if refused.len() == MAX_REFUSALS {
                self.confirm_refusals(site, &std::mem::take(&mut refused))?;
            }
        }
        self.confirm_refusals(site, &refused)
    }

    /// Tries the seed after the images that were `refused`, and those again if it is refused too.
    fn confirm_refusals(&self, site: &mut Site<'_>, refused: &[u64]) -> Result<(), Error> {
        if refused.is_empty() || self.accepts(site, &self.mutator.seed)? {
            return Ok(());
        }
        self.restart(site)?;
        self.try_singly(site, refused)?;
        // The seed was refused once, even if no single image makes that happen again.
        self.report_wedged(refused);
        Ok(())
    }

    /// Tries each of `indices`, and the seed after it.
    fn try_singly(&self, site: &mut Site<'_>, indices: &[u64]) -> Result<(), Error> {
        for &index in indices {
            self.try_image(site, index)?;
            if !self.accepts(site, &self.mutator.seed)? {
                self.restart(site)?;
                self.report_wedged(&[index]);
            }
        }
        Ok(())
    }

    /// Starts a new agent, and in a guest a new boot, which must accept the seed.
    fn restart(&self, site: &mut Site<'_>) -> Result<(), Error> {
        site.close()?;
        if self.accepts(site, &self.mutator.seed)? {
            return Ok(());
        }
        Err(Error::Blind(
            "the seed image is now refused or gives errors, even after a restart. Check what the description's commands keep from one image to the next".to_owned(),
        ))
    }

    /// Reports, once in a run, that the seed was refused after the images with these `indices`.
    fn report_wedged(&self, indices: &[u64]) {
        if !self.tally().told.insert(("wedged".to_owned(), false)) {
            return;
        }
        let message = "after a damaged image, the undamaged seed was refused or gave errors until the driver was restarted";
        let images: Vec<String> = indices
            .iter()
            .map(|&index| format!("{index}, with {}", listed(&self.changes(index))))
            .collect();
        let check =
            Check::new("fuzz/wedged", Status::Fail, message).note("image", images.join("\n"));
        self.progress.aside(|| self.stage.run.check(check));
    }
}
