//! Damages copies of a valid image on purpose, to verify that a filesystem checker rejects them.

use brownout_base::{Check, Status};
use brownout_model::{ByteSpan, FileContent};

use crate::{Error, FsDescription};

/// The damage that a checker must notice, in the order in which it is tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FsckControlDamage {
    /// Every bit of the filesystem's headers is inverted.
    CorruptHeaders,
    /// Everything but the headers is zeroed.
    OnlyHeaders,
}

impl FsDescription {
    /// Verifies that the checker rejects damaged copies of a volume whose disks hold `undamaged`.
    /// `accepts` runs the checker on one copy.
    ///
    /// Returns a could-not-run check if the checker accepts a copy that has only its headers left.
    pub fn verify_checker_rejects<E: From<Error>>(
        &self,
        undamaged: &[FileContent],
        mut accepts: impl FnMut(FsckControlDamage, Vec<FileContent>) -> Result<bool, E>,
    ) -> Result<Option<Check>, E> {
        let corrupt = undamaged.iter().map(|image| self.with_corrupt_headers(image)).collect();
        if accepts(FsckControlDamage::CorruptHeaders, corrupt)? {
            return Err(Error::CheckerAcceptsDamage.into());
        }
        let only_headers = undamaged.iter().map(|image| self.with_only_headers(image)).collect();
        let Some(only_headers) = only_headers else { return Ok(None) };
        Ok(accepts(FsckControlDamage::OnlyHeaders, only_headers)?
            .then(|| self.shallow_checker_result()))
    }

    fn header_spans(&self, image: &FileContent) -> impl Iterator<Item = ByteSpan> {
        let whole = ByteSpan::at(0, image.size());
        self.headers.iter().filter_map(move |header| header.span().overlap(whole))
    }

    /// Returns a copy of `image` with every bit of the filesystem's headers inverted.
    pub fn with_corrupt_headers(&self, image: &FileContent) -> FileContent {
        let mut damaged = image.clone();
        for span in self.header_spans(image) {
            let bytes: Vec<u8> = image.read(span).into_iter().map(|byte| !byte).collect();
            damaged.write(span.start, &bytes.into());
        }
        damaged
    }

    /// Returns a copy of `image` with one bit flipped in each of the description's `checksums`.
    /// `None` if every checksum field is zero, which means that the filesystem was made without
    /// them.
    pub fn with_wrong_checksums(&self, image: &FileContent) -> Option<FileContent> {
        let mut damaged = None;
        for &offset in &self.checksums {
            if offset.saturating_add(4) > image.size() {
                continue;
            }
            let field = image.read(ByteSpan::at(offset, 4));
            if field != [0; 4] {
                let copy = damaged.get_or_insert_with(|| image.clone());
                copy.write(offset, &vec![field[0] ^ 1].into());
            }
        }
        damaged
    }

    /// Returns a copy of `image` that is zeroed except for the headers and the bytes before the
    /// first header. `None` if that changes nothing.
    pub fn with_only_headers(&self, image: &FileContent) -> Option<FileContent> {
        let mut damaged = FileContent::default();
        damaged.set_size(image.size());
        // Keep the start of the disk, or a checker may scan the whole disk for a backup superblock.
        let start = self.header_spans(image).map(|span| span.start).min()?;
        for span in self.header_spans(image).chain([ByteSpan::at(0, start)]) {
            for (offset, piece) in image.fragments(span) {
                damaged.write(offset, &piece);
            }
        }
        (damaged.digest() != image.digest()).then_some(damaged)
    }

    /// The could-not-run result for a checker that accepts [`Self::with_only_headers`], and so
    /// cannot be trusted.
    pub fn shallow_checker_result(&self) -> Check {
        let name = &self.name;
        let message = format!(
            "the checker for {name} accepted an image with everything but its headers zeroed, so it may read only the headers. \
             Set `check` in the description to a command that reads the whole volume"
        );
        Check::new(format!("control/shallow-checker/{name}"), Status::CouldNotRun, message)
    }
}
