//! The table of all checks. Its rows travel as data, and the page's script shows a screenful at a time.

use std::collections::{BTreeMap, HashMap};
use std::io;

use brownout_base::{Check, Status, layout};
use maud::{Markup, PreEscaped, html};

use super::{class, text};

/// Past so many rows those that passed or were skipped are only counted, and past twice as many all are.
const MOST_ROWS: usize = 200_000;
const MOST_GROUPS_SHOWN: usize = 300;
const STATUSES: [Status; 6] = [
    Status::Fail,
    Status::CouldNotRun,
    Status::Warn,
    Status::Expected,
    Status::Skipped,
    Status::Pass,
];

#[derive(Default)]
pub(super) struct Index {
    /// An id, the place of its status, and the places among `texts` of its message, what was expected, what was observed and its detail.
    rows: Vec<(String, usize, [usize; 4])>,
    /// Most checks say what many others do.
    texts: HashMap<String, usize>,
    /// By the first part of their ids, how many checks have each status.
    groups: BTreeMap<String, [u64; STATUSES.len()]>,
    has_comparisons: bool,
    left_out: u64,
}

impl Index {
    pub(super) fn add(&mut self, check: &Check) {
        let (id, detail) = (text(&check.id), &check.detail);
        let status = STATUSES.iter().position(|status| *status == check.status).unwrap_or(0);
        self.groups.entry(id.split('/').next().unwrap_or_default().to_owned()).or_default()
            [status] += 1;
        let is_dull = matches!(check.status, Status::Pass | Status::Skipped);
        if self.rows.len() >= if is_dull { MOST_ROWS } else { 2 * MOST_ROWS } {
            self.left_out += 1;
            return;
        }
        self.has_comparisons |= detail.comparison.is_some();
        let (expected, observed) = detail.comparison.clone().unwrap_or_default();
        let notes: Vec<(&str, &str)> =
            detail.notes.iter().map(|(label, note)| (&**label, &**note)).collect();
        let more = layout(&detail.excerpt, &notes).trim_matches('\n').to_owned();
        let places = [text(&check.message), text(&expected), text(&observed), more].map(|said| {
            let next = self.texts.len();
            *self.texts.entry(said).or_insert(next)
        });
        self.rows.push((id, status, places));
    }

    pub(super) fn render(self) -> io::Result<Markup> {
        let mut texts = vec![""; self.texts.len()];
        self.texts.iter().for_each(|(said, &place)| texts[place] = said);
        // In JSON a `<` is always inside a string, and without one nothing can end the element.
        let data = serde_json::to_string(&(STATUSES.map(Status::label), texts, &self.rows))?
            .replace('<', "\\u003c");
        let present: Vec<usize> = (0..STATUSES.len())
            .filter(|&place| self.groups.values().any(|counts| counts[place] > 0))
            .collect();
        let mut groups = Vec::from_iter(&self.groups);
        groups.sort_by_key(|(_, counts)| {
            counts.iter().position(|count| *count > 0).map(|place| place.min(4))
        });
        groups.truncate(MOST_GROUPS_SHOWN);
        Ok(html! {
            @if groups.len() > 1 {
                details {
                    summary { "By group: the call, or the first part of the id" }
                    div.scroll tabindex="0" role="region" aria-label="Checks by group" { table {
                        thead { tr { th { "Group" } @for &place in &present { th.number { (STATUSES[place].label()) } } } }
                        tbody { @for (name, counts) in &groups { tr {
                            th scope="row" { (name) }
                            @for &place in &present {
                                @if counts[place] == 0 { td {} } @else { td.number.(class(STATUSES[place])) { (counts[place]) } }
                            }
                        } } }
                    } }
                }
            }
            noscript { p { "The table of all checks needs JavaScript. The JSON report has them too." } }
            div #index hidden {
                div.filters {
                    label { "Search " input #search type="search" placeholder="press /" autocomplete="off"; }
                    label { "Group " select #group { option value="" { "all" } @for name in self.groups.keys().take(MOST_ROWS / 100) { option value=(format!("/{name}")) { (name) } } } }
                    label { "Status " select #status { option value="" { "all" } @for &place in &present { option value=(place) { (STATUSES[place].label()) } } } }
                }
                table #table {
                    thead { tr {
                        th { "Status" } th { "Check" } th { "What was seen" }
                        @if self.has_comparisons { th { "Expected" } th { "Observed" } }
                    } }
                    tbody #rows {}
                }
                div.filters {
                    button #earlier type="button" { "Previous" }
                    button #later type="button" { "Next" }
                    span #shown role="status" {}
                }
            }
            @if self.left_out > 0 { p.dim { (self.left_out) " more are counted and not listed. The JSON report has all." } }
            script #data type="application/json" { (PreEscaped(data)) }
        })
    }
}
