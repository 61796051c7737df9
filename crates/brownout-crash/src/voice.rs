//! Reporting on behalf of one scenario.

use std::fmt::Display;

use brownout_core::{Check, Run, Status};

/// Reports to a run, with a prefix on every id.
#[derive(Clone, Copy)]
pub(crate) struct Voice<'a> {
    pub(crate) run: &'a Run,
    pub(crate) prefix: &'a str,
}

impl Voice<'_> {
    pub(crate) fn check(self, check: Check) {
        self.run.check(Check { id: format!("{}/{}", self.prefix, check.id), ..check });
    }

    /// Reports a check that has no detail.
    pub(crate) fn say(self, id: &str, status: Status, message: impl Display) {
        self.check(Check::new(id, status, message));
    }

    pub(crate) fn count(self, name: &str, value: u64) {
        self.run.count(name, value);
    }
}

/// What the ids of a scenario begin with, if it has the `name` in a project and if not.
pub(crate) fn prefix(name: Option<&str>) -> String {
    name.map_or("crash".to_owned(), |name| format!("crash/{name}"))
}

/// `count` and `noun`, in the plural if need be.
pub(crate) fn counted(count: u64, noun: &str) -> String {
    match (count, noun.strip_suffix('y')) {
        (1, _) => format!("1 {noun}"),
        (_, Some(stem)) if !stem.ends_with('a') => format!("{count} {stem}ies"),
        _ => format!("{count} {noun}s"),
    }
}

/// The first few of `items`, and how many more there are.
pub(crate) fn some_of<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    const MOST_SHOWN: usize = 5;
    let mut items = items.into_iter();
    let shown: Vec<String> = items.by_ref().take(MOST_SHOWN).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
