//! The matrix as a table for the HTML page: a row for each cell, and a column for each cut.

use brownout_base::{Cell as Entry, Drawing, Figure, Status};

use super::Cell;

const MOST_COLUMNS: u32 = 6;

/// How one cut went, in a status and in words.
pub(super) type Square = (Status, String);

pub(super) struct Grid {
    columns: usize,
    rows: Vec<Vec<Entry>>,
}

impl Grid {
    pub(super) fn new(repeat: u32) -> Self {
        let cuts = (1..=repeat.min(MOST_COLUMNS)).map(|cut| format!("Cut {cut}"));
        let heading = ["Cell".to_owned(), "Recovered".to_owned()].into_iter().chain(cuts);
        Self {
            columns: repeat.min(MOST_COLUMNS) as usize,
            rows: vec![heading.map(Entry::from).collect()],
        }
    }

    /// With no `squares`, the cell does not apply.
    pub(super) fn add(&mut self, cell: Cell, squares: Vec<Square>) {
        let count = |wanted: Status| squares.iter().filter(|(status, _)| *status == wanted).count();
        let worst = [Status::Fail, Status::CouldNotRun, Status::Pass]
            .into_iter()
            .find(|status| count(*status) > 0);
        let all = worst.map_or(Entry::toned("skipped", Status::Skipped), |worst| {
            Entry::toned(format!("{} of {}", count(Status::Pass), squares.len()), worst)
        });
        let each = squares.into_iter().take(self.columns);
        let each = each
            .map(|(status, words)| Entry::toned(format!("{}: {words}", status.label()), status));
        self.rows.push([cell.name().into(), all].into_iter().chain(each).collect());
    }

    pub(super) fn into_figure(self, readers: &[String]) -> Figure {
        let caption = format!(
            "Each image is recovered by {}. Expectations are not applied here.",
            readers.join(" and by ")
        );
        Figure::new("The crash matrix", Drawing::Table(self.rows)).captioned(caption)
    }
}
