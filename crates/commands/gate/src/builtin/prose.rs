//! Text helpers for the built-in gates: splits documents into sentences, and strips code blocks and
//! comments.

use std::path::Path;

use brownout_report::LazyRegex;

use crate::matchers::has_extension;
use crate::text::count_newlines;

/// Matches a sentence boundary: a blank line, a full stop, or the start of a row, item or heading.
static BOUNDARY: LazyRegex =
    LazyRegex::new(r"\n[ \t\r]*\n|[.!?]\s|\|[ \t]*$|^[ \t]*(?:[|#]|[-*+] |\d+\. )");
static C_COMMENT: LazyRegex = LazyRegex::new(r#""(?:[^"\\\n]|\\.)*"|'\\?.'|(//.*|/\*(?s:.*?)\*/)"#);
static HASH_COMMENT: LazyRegex =
    LazyRegex::new(r#""(?:[^"\\\n]|\\.)*"|'[^'\n]*'|((?:^|[ \t])#.*)"#);

/// One sentence of a document, which may span lines, or one row of a table.
pub(super) struct Sentence<'a> {
    pub(super) text: &'a str,
    first_line: usize,
}

impl Sentence<'_> {
    /// The line number in the document of the sentence's byte offset `at`.
    pub(super) fn line(&self, at: usize) -> usize {
        self.first_line + count_newlines(&self.text[..at])
    }
}

pub(super) fn sentences(text: &str) -> Vec<Sentence<'_>> {
    let (mut sentences, mut start, mut first_line, mut is_row) = (Vec::new(), 0, 1, false);
    let ends = BOUNDARY.find_iter(text).filter_map(|found| {
        let (before, is_stop) =
            (&text[..found.start()], found.as_str().starts_with(['.', '!', '?']));
        if !is_stop {
            is_row = found.as_str().ends_with('|') && before.ends_with('\n');
        } else if ["e.g", "i.e", " cf", " vs"].iter().any(|word| before.ends_with(word)) {
            return None;
        }
        // This match may consume the first newline of a blank line, but the sentence ends here
        // anyway.
        (!is_stop || !is_row || found.as_str().ends_with(['\r', '\n'])).then_some(found.end())
    });
    for end in ends.chain([text.len()]) {
        sentences.push(Sentence { text: &text[start..end], first_line });
        first_line += count_newlines(&text[start..end]);
        start = end;
    }
    sentences
}

/// Splits Markdown into its prose and its fenced code blocks. Both keep their line numbers.
pub(super) fn split_code_blocks(text: &str) -> (String, String) {
    let (mut prose, mut code, mut fence) = (String::new(), String::new(), None);
    for line in text.lines() {
        let mark = ["```", "~~~"].into_iter().find(|mark| line.trim_start().starts_with(mark));
        // A fence that closes on the same line is an inline code span.
        let mark = mark.filter(|mark| !line.trim().trim_start_matches(['`', '~']).contains(mark));
        *(if fence.or(mark).is_some() { &mut code } else { &mut prose }) += line;
        prose.push('\n');
        code.push('\n');
        fence = if fence == mark { None } else { fence.or(mark) };
    }
    (prose, code)
}

/// Removes the comments from `text`, keeping line numbers. The extension of `path` selects C-style
/// or `#` comments.
pub(super) fn without_comments(path: &Path, text: &str) -> String {
    const C_STYLE_EXTENSIONS: [&str; 16] = [
        "c", "h", "cc", "cpp", "cxx", "hpp", "rs", "go", "java", "js", "ts", "kt", "swift", "zig",
        "cs", "scala",
    ];
    let is_c_style = has_extension(path, &C_STYLE_EXTENSIONS);
    let keep = |found: &regex::Captures<'_>| match found.get(1) {
        Some(comment) => "\n".repeat(count_newlines(comment.as_str())),
        None => found[0].to_owned(),
    };
    (if is_c_style { &C_COMMENT } else { &HASH_COMMENT }).replace_all(text, keep).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splitting_damaged_prose_never_panics() {
        let good = "One é. Two `a.b`!\n\n```c\nint f(void); /* x */ // y\n```\n| 1 | \"z\" |\n- Three. # w\n";
        brownout_testkit::fuzz(good, |text| {
            let parts = [
                split_code_blocks(text).0,
                without_comments("a.c".as_ref(), text),
                without_comments("a.sh".as_ref(), text),
            ];
            parts
                .iter()
                .all(|part| sentences(part).iter().map(|sentence| sentence.line(0)).max().is_some())
        });
    }
}
