//! The results of `fs matrix` as a table for the HTML report: a row per cell, a column per repeat.

use brownout_base::{Figure, FigureData, Status, TableCell as Entry};

use super::MatrixCell;

const MAX_COLUMNS: u32 = 6;

/// The status and the description of one repeat of a matrix cell.
pub(super) type RepeatResult = (Status, String);

/// Builds the table of `fs matrix` results for the HTML report.
pub(super) struct MatrixTable {
    columns: usize,
    rows: Vec<Vec<Entry>>,
}

impl MatrixTable {
    pub(super) fn new(repeat: u32) -> Self {
        let repeats = (1..=repeat.min(MAX_COLUMNS)).map(|number| format!("Repeat {number}"));
        let heading = ["Cell".to_owned(), "Recovered".to_owned()].into_iter().chain(repeats);
        Self {
            columns: repeat.min(MAX_COLUMNS) as usize,
            rows: vec![heading.map(Entry::from).collect()],
        }
    }

    /// Adds the row of `cell`. Empty `results` mean that the cell was skipped.
    pub(super) fn add(&mut self, cell: MatrixCell, results: Vec<RepeatResult>) {
        let count = |wanted: Status| results.iter().filter(|(status, _)| *status == wanted).count();
        let worst = [Status::Fail, Status::CouldNotRun, Status::Pass]
            .into_iter()
            .find(|status| count(*status) > 0);
        let all = worst.map_or(Entry::colored("skipped", Status::Skipped), |worst| {
            Entry::colored(format!("{} of {}", count(Status::Pass), results.len()), worst)
        });
        let each = results.into_iter().take(self.columns);
        let each = each
            .map(|(status, text)| Entry::colored(format!("{}: {text}", status.label()), status));
        self.rows.push([cell.name().into(), all].into_iter().chain(each).collect());
    }

    pub(super) fn into_figure(self, implementations: &[String]) -> Figure {
        let caption = format!(
            "Each image is recovered by {}. Expectations are not applied here.",
            implementations.join(" and by ")
        );
        Figure::new("The crash matrix", FigureData::Table(self.rows)).with_caption(caption)
    }
}
