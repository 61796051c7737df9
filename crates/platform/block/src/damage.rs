//! The damaged copies of a sound image that a checker must reject.

use brownout_base::{Check, Status};
use brownout_model::{Content, Span};

use crate::Description;

impl Description {
    fn header_spans(&self, image: &Content) -> impl Iterator<Item = Span> {
        let whole = Span::at(0, image.size());
        self.headers.iter().filter_map(move |header| header.span().overlap(whole))
    }

    /// `image`, with each bit of its headers turned over.
    pub fn beheaded(&self, image: &Content) -> Content {
        let mut damaged = image.clone();
        for span in self.header_spans(image) {
            let bytes: Vec<u8> = image.read(span).into_iter().map(|byte| !byte).collect();
            damaged.write(span.start, &bytes.into());
        }
        damaged
    }

    /// `image`, with one bit changed in each of the description's `checksums`. None if the image
    /// has no such checksum: a field of zeros means that it was made without them.
    pub fn with_wrong_checksums(&self, image: &Content) -> Option<Content> {
        let mut damaged = None;
        for &offset in &self.checksums {
            if offset.saturating_add(4) > image.size() {
                continue;
            }
            let field = image.read(Span::at(offset, 4));
            if field != [0; 4] {
                let copy = damaged.get_or_insert_with(|| image.clone());
                copy.write(offset, &vec![field[0] ^ 1].into());
            }
        }
        damaged
    }

    /// `image`, with zeros for all but its headers and what comes before the first. None if it has nothing else.
    pub fn gutted(&self, image: &Content) -> Option<Content> {
        let mut damaged = Content::default();
        damaged.set_size(image.size());
        // Without its very start, a checker may search the whole disk for another.
        let start = self.header_spans(image).map(|span| span.start).min()?;
        for span in self.header_spans(image).chain([Span::at(0, start)]) {
            image.pieces(span).iter().for_each(|(offset, piece)| damaged.write(*offset, piece));
        }
        (damaged.digest() != image.digest()).then_some(damaged)
    }

    /// The result for a checker that accepts what [`Self::gutted`] gives, and so cannot be trusted.
    pub fn shallow_checker(&self) -> Check {
        let name = &self.name;
        let message = format!(
            "the checker of {name} accepts a copy that has only its headers left, so it may read nothing else. \
             Give `check` a command that reads all of a volume"
        );
        Check::new(format!("control/shallow-checker/{name}"), Status::CouldNotRun, message)
    }
}
