//! Rejects a file that nests deeply enough to overflow the parser's stack, before it is parsed.

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The maximum number of tokens that could each open a nesting level, between the top of the file
/// and any point in it.
const MAX_DEPTH: usize = 20_000;
/// The maximum depth of brackets. It is low because nested macros are parsed again at each level.
const MAX_BRACKET_DEPTH: usize = 256;

/// The state of the scan inside one bracketed group of tokens.
struct TokenNestingState {
    tokens: proc_macro2::token_stream::IntoIter,
    /// The depth at which the group starts.
    base: usize,
    /// The number of tokens since the last one that must end an expression, a type or a pattern.
    run: usize,
    /// Whether a `<` or `|` has been seen, so that a comma may be inside generics or closure
    /// parameters.
    is_open: bool,
    last: char,
}

/// The first line at which `tokens` nest too deeply, if there is one.
pub(super) fn first_too_deep_line(text: &str, tokens: &TokenStream) -> Option<usize> {
    // The scan copies every token, so skip it for a file that is too small to nest deeply.
    let bangs = || text.bytes().filter(|&byte| byte == b'!').count();
    if text.len() < MAX_DEPTH && bangs() < MAX_BRACKET_DEPTH {
        return None;
    }
    let level = |tokens: TokenStream, base: usize| TokenNestingState {
        tokens: tokens.into_iter(),
        base,
        run: 0,
        is_open: false,
        last: ' ',
    };
    let mut levels = vec![level(tokens.clone(), 0)];
    while let Some(current) = levels.last_mut() {
        let Some(token) = current.tokens.next() else {
            levels.pop();
            continue;
        };
        let sign = match &token {
            TokenTree::Punct(punct) => punct.as_char(),
            TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => '}',
            TokenTree::Ident(word) if word != "else" && word != "as" => 'a',
            _ => ' ',
        };
        let is_end = matches!((current.last, sign), (_, ';') | ('=', '>') | ('}', 'a' | '#'))
            || sign == ',' && !current.is_open;
        (current.run, current.is_open) = if is_end {
            (0, false)
        } else {
            (current.run + 1, current.is_open || "<|".contains(sign))
        };
        current.last = sign;
        let depth = current.base + current.run;
        if depth > MAX_DEPTH || levels.len() > MAX_BRACKET_DEPTH {
            return Some(token.span().start().line);
        }
        if let TokenTree::Group(group) = token {
            levels.push(level(group.stream(), depth));
        }
    }
    None
}
