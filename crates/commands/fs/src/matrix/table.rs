//! The results of `fs matrix` as a table for the HTML report: a row per cell, a column per repeat.

use brownout_base::{Figure, FigureData, Status, TableCell};

use super::MatrixCell;

const MAX_COLUMNS: usize = 6;

/// The status and the description of one repeat of a matrix cell.
pub(super) type RepeatResult = (Status, String);

/// The heading of the table, for cells that run `repeat` times.
pub(super) fn heading(repeat: u32) -> Vec<TableCell> {
    let repeats = (1..=repeat).take(MAX_COLUMNS).map(|number| format!("Repeat {number}").into());
    ["Cell".into(), "Recovered".into()].into_iter().chain(repeats).collect()
}

/// The row of `cell`. Empty `results` mean that the cell was skipped.
pub(super) fn row(cell: MatrixCell, results: &[RepeatResult]) -> Vec<TableCell> {
    let passed = results.iter().filter(|(status, _)| *status == Status::Pass).count();
    let total = match results.iter().map(|(status, _)| *status).max_by_key(|it| it.severity()) {
        Some(worst) => TableCell::colored(format!("{passed} of {}", results.len()), worst),
        None => TableCell::colored("skipped", Status::Skipped),
    };
    let mut row = vec![cell.name().into(), total];
    for (status, text) in results.iter().take(MAX_COLUMNS) {
        row.push(TableCell::colored(format!("{}: {text}", status.label()), *status));
    }
    row
}

pub(super) fn figure(rows: Vec<Vec<TableCell>>, implementations: &[String]) -> Figure {
    let names = implementations.join(" and by ");
    Figure::new("The crash matrix", FigureData::Table(rows)).with_caption(format!(
        "Each image is recovered by {names}. Expectations are not applied here."
    ))
}
