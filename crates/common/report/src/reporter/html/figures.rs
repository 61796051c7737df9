//! Draws figures as HTML and SVG. The data may come from untrusted evidence, so no value is assumed
//! to be in range.

use std::collections::BTreeSet;

use brownout_base::{Figure, FigureData, TableCell};
use maud::{Markup, html};

use super::{chart, css_class, sanitize, timeline};

const MAP_COLUMNS: u64 = 64;
const MAP_ROWS: u64 = 16;
const MAP_CELL: u64 = 14;
const MAX_MARKS_LISTED: usize = 200;

pub(super) fn draw(Figure { title, caption, drawing }: &Figure) -> Markup {
    let title = sanitize(title);
    html! {
        figure {
            h3 { (title) }
            @match drawing {
                FigureData::Table(rows) => (table(&title, rows)),
                FigureData::Timeline { steps, crash } => (timeline::draw(&title, steps, *crash)),
                FigureData::Chart(data) => (chart::draw(&title, data)),
                FigureData::Map { range, marks } => (sector_map(&title, *range, marks)),
            }
            @if !caption.is_empty() { figcaption { (sanitize(caption)) } }
        }
    }
}

pub(super) fn row(cells: [&str; 3]) -> Vec<TableCell> {
    cells.map(TableCell::from).into()
}

pub(super) fn table(title: &str, rows: &[Vec<TableCell>]) -> Markup {
    html! {
        div.scroll tabindex="0" role="region" aria-label=(title) { table {
            thead { tr { @for cell in rows.first().into_iter().flatten() { th { (sanitize(&cell.text)) } } } }
            tbody { @for row in rows.iter().skip(1) { tr {
                @for cell in row { td class=[cell.tone.map(css_class)] { (sanitize(&cell.text)) } }
            } } }
        } }
    }
}

fn sector_map(title: &str, [first, end]: [u64; 2], marks: &[([u64; 2], String)]) -> Markup {
    let count = end.saturating_sub(first).max(1);
    let cell_sectors = count.div_ceil(MAP_COLUMNS * MAP_ROWS);
    let cells = count.div_ceil(cell_sectors);
    let mut cell_findings = vec![BTreeSet::<&str>::new(); cells as usize];
    for ([from, to], id) in marks.iter().filter(|([from, to], _)| *to > first && *from < end) {
        let cell =
            |sector: u64| (sector.saturating_sub(first) / cell_sectors).min(cells - 1) as usize;
        for ids in cell_findings.iter_mut().take(cell(to - 1) + 1).skip(cell(*from)) {
            ids.insert(id);
        }
    }
    let start = |cell: u64| first.saturating_add(cell.saturating_mul(cell_sectors));
    let mut rows = vec![row(["First sector", "Sectors", "Finding"])];
    for ([from, to], id) in marks.iter().take(MAX_MARKS_LISTED) {
        rows.push(row([&from.to_string(), &to.saturating_sub(*from).to_string(), id]));
    }
    let (margin, height) = (110, cells.div_ceil(MAP_COLUMNS) * MAP_CELL);
    let bad = cell_findings.iter().filter(|ids| !ids.is_empty()).count();
    html! {
        svg role="img" aria-label=(format!("{title}: {bad} of {cells} squares have a finding"))
            viewBox=(format!("0 0 {} {height}", margin + MAP_COLUMNS * MAP_CELL)) {
            @for (ids, cell) in cell_findings.iter().zip(0..) {
                @let (x, y) = (margin + cell % MAP_COLUMNS * MAP_CELL, cell / MAP_COLUMNS * MAP_CELL);
                @if x == margin && (cell / MAP_COLUMNS).is_multiple_of(2) { text.end x=(margin - 8) y=(y + 11) { (start(cell)) } }
                rect.sector.bad[!ids.is_empty()] x=(x) y=(y) width=(MAP_CELL - 2) height=(MAP_CELL - 2) {
                    @if !ids.is_empty() {
                        title { "from sector " (start(cell)) ": " (sanitize(&Vec::from_iter(ids.iter().copied()).join(", "))) }
                    }
                }
            }
        }
        p.legend { "Each square is " (brownout_base::pluralize(cell_sectors, "sector")) ". " (bad) " of " (cells) " have a finding." }
        @if !marks.is_empty() { (table(title, &rows)) }
    }
}
