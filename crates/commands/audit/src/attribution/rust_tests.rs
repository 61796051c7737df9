//! Finds the test code inside a Rust source file, by its attributes and its indentation.

use std::ops::RangeInclusive;
use std::path::Path;

/// The lines of the Rust file at `path` that only tests compile, counted from 1.
pub(super) fn test_lines(path: &Path) -> Vec<RangeInclusive<u32>> {
    if is_test_module(path) { vec![1..=u32::MAX] } else { test_items(&read_source(path)) }
}

/// The text of `path`. A file that cannot be read has no tests, so its saves are still reported.
fn read_source(path: &Path) -> String {
    let bytes = brownout_report::read_bytes(path, 32).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Whether the parent module declares the module in `path` only for tests.
fn is_test_module(path: &Path) -> bool {
    let module = match path.parent() {
        Some(dir) if path.ends_with("mod.rs") => dir.to_owned(),
        _ => path.with_extension(""),
    };
    let Some((dir, name)) = module.parent().zip(module.file_name()) else { return false };
    let declaration = format!("mod {};", name.to_string_lossy());
    let parents =
        [dir.join("lib.rs"), dir.join("main.rs"), dir.join("mod.rs"), dir.with_extension("rs")];
    parents.iter().any(|parent| {
        let text = read_source(parent);
        let items = test_items(&text);
        (1..).zip(text.lines()).any(|(number, line)| {
            line.trim_end().ends_with(&declaration)
                && items.iter().any(|item| item.contains(&number))
        })
    })
}

fn is_test_attribute(line: &str) -> bool {
    let attribute = line.split([']', '(']).next().unwrap_or_default();
    line.starts_with("#[cfg(test)]")
        || line.starts_with("#[cfg(all(test,")
        || attribute == "#[test"
        || (attribute.starts_with("#[") && attribute.ends_with("::test"))
}

/// The lines of each item of `text` that has a test's attribute.
fn test_items(text: &str) -> Vec<RangeInclusive<u32>> {
    let (mut items, mut start) = (Vec::new(), None);
    for (number, line) in (1..).zip(text.lines()) {
        let code = line.split(" //").next().unwrap_or_default().trim();
        let indent = line.len() - line.trim_start().len();
        if code == "#![cfg(test)]" && indent == 0 {
            return vec![1..=u32::MAX];
        } else if start.is_none() && is_test_attribute(code) {
            start = Some((number, indent));
        }
        // An item, a field or a statement ends at the indentation at which it began.
        if let Some((first, first_indent)) = start
            && indent <= first_indent
            && code.ends_with(['}', ';', ','])
            && !code.starts_with("//")
        {
            items.push(first..=number);
            start = None;
        }
    }
    items
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_test_item_ends_where_its_indentation_does() {
        let text = "#[cfg(test)]\nuse a::b;\nfn save() {\n}\n#[cfg(test)]\nmod checks {\n    fn a() {\n    }\n\n}\n\
                    fn load() {}\n#[tokio::test(flavor = \"x\")]\nasync fn t() {}\n#[cfg(not(test))]\nfn b() {}";
        for text in [text.to_owned(), text.replace('\n', "\r\n")] {
            assert_eq!(test_items(&text), [1..=2, 5..=10, 12..=13]);
        }
    }
}
