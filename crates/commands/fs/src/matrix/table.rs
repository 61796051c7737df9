//! The results of `fs matrix` as a table for the HTML report: a row per cell, a column per repeat.

use brownout_base::{Figure, FigureData, Status, TableCell};

use super::WriterInterruptionKind;

const MAX_COLUMNS: u32 = 6;

/// The status and the description of one repeat of a matrix cell.
pub(super) type RepeatResult = (Status, String);

/// Builds the table of `fs matrix` results for the HTML report.
pub(super) struct MatrixTable {
    columns: usize,
    rows: Vec<Vec<TableCell>>,
}

impl MatrixTable {
    pub(super) fn new(repeat: u32) -> Self {
        let repeats = (1..=repeat.min(MAX_COLUMNS)).map(|number| format!("Repeat {number}"));
        let heading = ["Cell".to_owned(), "Recovered".to_owned()].into_iter().chain(repeats);
        Self {
            columns: repeat.min(MAX_COLUMNS) as usize,
            rows: vec![heading.map(TableCell::from).collect()],
        }
    }

    /// Adds the row of `cell`. Empty `results` mean that the cell was skipped.
    pub(super) fn add(&mut self, cell: WriterInterruptionKind, results: Vec<RepeatResult>) {
        let passed = results.iter().filter(|(status, _)| *status == Status::Pass).count();
        let total = match results.iter().map(|(status, _)| *status).max_by_key(|it| it.severity()) {
            Some(worst) => TableCell::colored(format!("{passed} of {}", results.len()), worst),
            None => TableCell::colored("skipped", Status::Skipped),
        };
        let mut row = vec![cell.name().into(), total];
        for (status, text) in results.into_iter().take(self.columns) {
            row.push(TableCell::colored(format!("{}: {text}", status.label()), status));
        }
        self.rows.push(row);
    }

    pub(super) fn into_figure(self, implementations: &[String]) -> Figure {
        let caption = format!(
            "Each image is recovered by {}. Expectations are not applied here.",
            implementations.join(" and by ")
        );
        Figure::new("The crash matrix", FigureData::Table(self.rows)).with_caption(caption)
    }
}
