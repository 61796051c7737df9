//! Bounds how deep the parser can recurse, before it tries.

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// Tokens that can each open a level, between the top of the file and any point of it.
const MOST: usize = 20_000;
/// Nested macros are parsed once for each level.
const MOST_DELIMITERS: usize = 256;

/// What has been seen of one group's tokens.
struct Level {
    tokens: proc_macro2::token_stream::IntoIter,
    /// The depth at which the group starts.
    base: usize,
    /// Tokens since the last one that must end an expression, a type or a pattern.
    run: usize,
    /// Whether a comma may be within generics or a closure's parameters.
    is_open: bool,
    last: char,
}

/// The line at which `tokens` nest too deeply.
pub(super) fn excess(text: &str, tokens: &TokenStream) -> Option<usize> {
    // The walk costs a copy of each token, which a file that is too small to nest deeply is spared.
    if text.len() < MOST && text.matches('!').count() < MOST_DELIMITERS {
        return None;
    }
    let level = |tokens: TokenStream, base: usize| Level {
        tokens: tokens.into_iter(),
        base,
        run: 0,
        is_open: false,
        last: ' ',
    };
    let mut levels = vec![level(tokens.clone(), 0)];
    while let Some(this) = levels.last_mut() {
        let Some(token) = this.tokens.next() else {
            levels.pop();
            continue;
        };
        let sign = match &token {
            TokenTree::Punct(punct) => punct.as_char(),
            TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => '}',
            TokenTree::Ident(word) if word != "else" && word != "as" => 'a',
            _ => ' ',
        };
        let is_end = matches!((this.last, sign), (_, ';') | ('=', '>') | ('}', 'a' | '#'))
            || sign == ',' && !this.is_open;
        (this.run, this.is_open) =
            if is_end { (0, false) } else { (this.run + 1, this.is_open || "<|".contains(sign)) };
        this.last = sign;
        let depth = this.base + this.run;
        if depth > MOST || levels.len() > MOST_DELIMITERS {
            return Some(token.span().start().line);
        }
        if let TokenTree::Group(group) = token {
            levels.push(level(group.stream(), depth));
        }
    }
    None
}
