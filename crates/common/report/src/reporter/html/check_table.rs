//! Builds the HTML report's table of all checks. The rows are embedded as JSON, and the page's
//! script displays them one page at a time.

use std::collections::{BTreeMap, HashMap};
use std::io;

use brownout_base::{Check, Status, format_detail};
use maud::{Markup, PreEscaped, html};

use super::{css_class, sanitize};

/// Beyond this many rows, passed and skipped checks are counted but not listed. Beyond twice as
/// many, no further check is listed.
const MAX_ROWS: usize = 200_000;
const MAX_GROUPS_SHOWN: usize = 300;
const STATUSES: [Status; 6] = [
    Status::Fail,
    Status::CouldNotRun,
    Status::Warn,
    Status::Expected,
    Status::Skipped,
    Status::Pass,
];

/// The data for the searchable table of all checks in the HTML report.
#[derive(Default)]
pub(super) struct CheckTable {
    /// For each check: its id, the index of its status in `STATUSES`, and the indices in `texts` of
    /// its message, expected value, observed value and detail.
    rows: Vec<(String, usize, [usize; 4])>,
    /// Each distinct text with its index. Texts are stored once, because many checks share them.
    texts: HashMap<String, usize>,
    /// The number of checks with each status, grouped by the first component of the check id.
    groups: BTreeMap<String, [u64; STATUSES.len()]>,
    has_comparisons: bool,
    omitted: u64,
}

impl CheckTable {
    pub(super) fn add(&mut self, check: &Check) {
        let (id, detail) = (sanitize(&check.id), &check.detail);
        let status = STATUSES.iter().position(|status| *status == check.status).unwrap_or(0);
        self.groups.entry(id.split('/').next().unwrap_or_default().to_owned()).or_default()
            [status] += 1;
        let is_routine = matches!(check.status, Status::Pass | Status::Skipped);
        if self.rows.len() >= if is_routine { MAX_ROWS } else { 2 * MAX_ROWS } {
            self.omitted += 1;
            return;
        }
        self.has_comparisons |= detail.comparison.is_some();
        let (expected, observed) = detail.comparison.clone().unwrap_or_default();
        let notes: Vec<(&str, &str)> =
            detail.notes.iter().map(|(label, note)| (&**label, &**note)).collect();
        let detail_text = format_detail(&detail.excerpt, &notes).trim_matches('\n').to_owned();
        let texts =
            [sanitize(&check.message), sanitize(&expected), sanitize(&observed), detail_text];
        let indices = texts.map(|text| {
            let next = self.texts.len();
            *self.texts.entry(text).or_insert(next)
        });
        self.rows.push((id, status, indices));
    }

    pub(super) fn render(self) -> io::Result<Markup> {
        let mut texts = vec![""; self.texts.len()];
        for (text, &index) in &self.texts {
            texts[index] = text;
        }
        // In JSON, `<` occurs only inside strings. Escaping it prevents a premature `</script>`.
        let data = serde_json::to_string(&(STATUSES.map(Status::label), texts, &self.rows))?
            .replace('<', "\\u003c");
        let present: Vec<usize> = (0..STATUSES.len())
            .filter(|&index| self.groups.values().any(|counts| counts[index] > 0))
            .collect();
        let mut groups = Vec::from_iter(&self.groups);
        groups.sort_by_key(|(_, counts)| {
            counts.iter().position(|count| *count > 0).map(|index| index.min(4))
        });
        groups.truncate(MAX_GROUPS_SHOWN);
        Ok(html! {
            @if groups.len() > 1 {
                details {
                    summary { "By group: the call, or the first part of the id" }
                    div.scroll tabindex="0" role="region" aria-label="Checks by group" { table {
                        thead { tr { th { "Group" } @for &index in &present { th.number { (STATUSES[index].label()) } } } }
                        tbody { @for (name, counts) in &groups { tr {
                            th scope="row" { (name) }
                            @for &index in &present {
                                @if counts[index] == 0 { td {} } @else { td.number.(css_class(STATUSES[index])) { (counts[index]) } }
                            }
                        } } }
                    } }
                }
            }
            noscript { p { "The table of all checks needs JavaScript. The JSON report has them too." } }
            div #index hidden {
                div.filters {
                    label { "Search " input #search type="search" placeholder="press /" autocomplete="off"; }
                    label { "Group " select #group { option value="" { "all" } @for name in self.groups.keys().take(MAX_ROWS / 100) { option value=(format!("/{name}")) { (name) } } } }
                    label { "Status " select #status { option value="" { "all" } @for &index in &present { option value=(index) { (STATUSES[index].label()) } } } }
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
            @if self.omitted > 0 { p.dim { (self.omitted) " more checks are counted but not listed. The JSON report lists them all." } }
            script #data type="application/json" { (PreEscaped(data)) }
        })
    }
}
