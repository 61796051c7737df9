//! Reads documents by the sentence, and code without its comments.

use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

use crate::matchers::compile;

/// A blank line, the end of a sentence, or the start of a row, an item or a heading.
static BREAK: LazyLock<Regex> =
    LazyLock::new(|| compile(r"\n[ \t\r]*\n|[.!?]\s|\|[ \t]*$|^[ \t]*(?:[|#]|[-*+] |\d+\. )"));
static C_COMMENT: LazyLock<Regex> =
    LazyLock::new(|| compile(r#""(?:[^"\\\n]|\\.)*"|'\\?.'|(//.*|/\*(?s:.*?)\*/)"#));
static HASH_COMMENT: LazyLock<Regex> =
    LazyLock::new(|| compile(r#""(?:[^"\\\n]|\\.)*"|'[^'\n]*'|((?:^|[ \t])#.*)"#));

/// A sentence, which may be wrapped, or a row of a table.
pub(super) struct Sentence<'a> {
    pub(super) text: &'a str,
    first_line: usize,
}

impl Sentence<'_> {
    /// The document's line that holds its byte `at`.
    pub(super) fn line(&self, at: usize) -> usize {
        self.first_line + lines_in(&self.text[..at])
    }
}

pub(super) fn lines_in(text: &str) -> usize {
    text.bytes().filter(|&byte| byte == b'\n').count()
}

pub(super) fn sentences(text: &str) -> Vec<Sentence<'_>> {
    let (mut sentences, mut start, mut first_line, mut is_row) = (Vec::new(), 0, 1, false);
    let ends = BREAK.find_iter(text).filter_map(|found| {
        let is_stop = found.as_str().starts_with(['.', '!', '?']);
        if is_stop
            && ["e.g", "i.e", " cf", " vs"].iter().any(|word| text[..found.start()].ends_with(word))
        {
            return None;
        }
        if !is_stop {
            is_row = found.as_str().ends_with('|') && text[..found.start()].ends_with('\n');
        }
        // The stop's own newline may be the first of a blank line, which ends a sentence anyway.
        (!is_stop || !is_row || found.as_str().ends_with(['\r', '\n'])).then_some(found.end())
    });
    for end in ends.chain([text.len()]) {
        sentences.push(Sentence { text: &text[start..end], first_line });
        first_line += lines_in(&text[start..end]);
        start = end;
    }
    sentences
}

/// `text` with its fenced blocks left blank, and those blocks.
pub(super) fn without_fences(text: &str) -> (String, String) {
    let (mut prose, mut code, mut fence) = (String::new(), String::new(), None);
    for line in text.lines() {
        let mark = ["```", "~~~"].into_iter().find(|mark| line.trim_start().starts_with(mark));
        // One that closes on its own line is a span.
        let mark = mark.filter(|mark| !line.trim().trim_start_matches(['`', '~']).contains(mark));
        *(if fence.or(mark).is_some() { &mut code } else { &mut prose }) += line;
        [&mut prose, &mut code].into_iter().for_each(|text| text.push('\n'));
        fence = if fence == mark { None } else { fence.or(mark) };
    }
    (prose, code)
}

/// The file `path`, which holds `text`, without its comments. Its lines keep their numbers.
pub(super) fn without_comments(path: &Path, text: &str) -> String {
    const LIKE_C: [&str; 16] = [
        "c", "h", "cc", "cpp", "cxx", "hpp", "rs", "go", "java", "js", "ts", "kt", "swift", "zig",
        "cs", "scala",
    ];
    let is_like_c = path
        .extension()
        .is_some_and(|end| LIKE_C.iter().any(|known| end.eq_ignore_ascii_case(known)));
    let keep = |found: &regex::Captures<'_>| match found.get(1) {
        Some(comment) => "\n".repeat(lines_in(comment.as_str())),
        None => found[0].to_owned(),
    };
    (if is_like_c { &C_COMMENT } else { &HASH_COMMENT }).replace_all(text, keep).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_prose_panics() {
        let good = "One é. Two `a.b`!\n\n```c\nint f(void); /* x */ // y\n```\n| 1 | \"z\" |\n- Three. # w\n";
        brownout_testkit::fuzz(good, |text| {
            let parts = [
                without_fences(text).0,
                without_comments("a.c".as_ref(), text),
                without_comments("a.sh".as_ref(), text),
            ];
            parts
                .iter()
                .all(|part| sentences(part).iter().map(|sentence| sentence.line(0)).max().is_some())
        });
    }
}
