//! Classifies what a branch does with an error: handles it, passes it on, or swallows it.

use syn::visit::{self, Visit};
use syn::{Block, Expr, Ident, Lit, Macro, Pat, Stmt};

use self::ErrorPatternCoverage::{All, Partial};
use super::infer::{ends_with_one_of, is_call_of, is_one_of, last_segments, strip_wrappers};
use crate::text::identifiers;

const PANIC_MACROS: [&str; 7] =
    ["panic", "bail", "unreachable", "todo", "unimplemented", "assert", "ensure"];
const LOG_MACROS: [&str; 10] =
    ["trace", "debug", "info", "warn", "error", "log", "event", "println", "eprintln", "dbg"];
const EMPTY_CONSTRUCTORS: [&str; 3] = ["new", "default", "empty"];

/// Which errors a Rust pattern matches.
pub(super) enum ErrorPatternCoverage<'a> {
    /// The pattern matches no errors, or only some.
    Partial,
    /// The pattern matches every error, and may bind it to a name.
    All(Option<&'a Ident>),
}

pub(super) fn error_coverage(pattern: &Pat) -> ErrorPatternCoverage<'_> {
    let is_variant = |name: &Ident| name.to_string().starts_with(char::is_uppercase);
    match pattern {
        Pat::Wild(_) | Pat::Rest(_) => All(None),
        Pat::Ident(name) if name.subpat.is_none() && !is_variant(&name.ident) => {
            All(Some(&name.ident))
        }
        Pat::Paren(inner) => error_coverage(&inner.pat),
        Pat::Reference(inner) => error_coverage(&inner.pat),
        Pat::Or(all) => {
            let mut cases = all.cases.iter().map(error_coverage);
            cases.find(|case| matches!(case, All(_))).unwrap_or(Partial)
        }
        Pat::TupleStruct(variant) if variant.path.is_ident("Err") => {
            variant.elems.first().map_or(Partial, error_coverage)
        }
        _ => Partial,
    }
}

/// Whether `pattern` is `Ok(..)`, or `Some(Ok(..))` as when matching the next directory entry.
pub(super) fn is_ok_pattern(pattern: &Pat) -> bool {
    match pattern {
        Pat::TupleStruct(variant) => {
            variant.path.is_ident("Ok")
                || variant.path.is_ident("Some") && variant.elems.iter().any(is_ok_pattern)
        }
        Pat::Guard(inner) => is_ok_pattern(&inner.pat),
        Pat::Type(inner) => is_ok_pattern(&inner.pat),
        _ => false,
    }
}

/// Whether `expr` is a fallback that hides an error: a boolean, zero, "absent", "empty" or success.
fn is_fallback(expr: &Expr) -> bool {
    let is_absence = |name: &Ident| {
        let name = name.to_string();
        ["None", "Ok", "Success", "Empty", "New", "Fresh"].contains(&name.as_str())
            || ["Absent", "Missing", "NotFound", "NotExist", "NonExist", "NotPresent", "Gone"]
                .iter()
                .any(|word| name.contains(word))
    };
    match strip_wrappers(expr) {
        Expr::Lit(literal) => match &literal.lit {
            Lit::Bool(_) => true,
            Lit::Int(number) => number.base10_digits() == "0",
            _ => false,
        },
        Expr::Tuple(tuple) => tuple.elems.iter().all(is_fallback),
        Expr::Path(_) => last_segments(expr).is_some_and(|(_, name)| is_absence(name)),
        Expr::Call(call) => {
            last_segments(&call.func).is_some_and(|(_, name)| match call.args.first() {
                // Returning a partial result, as in `Ok(names)`, also reports success.
                Some(inner) if name == "Ok" => is_fallback(inner) || is_bare_name(inner),
                // `create` would truncate the file that could not be opened.
                Some(_) => is_absence(name) || name == "create",
                None => is_one_of(name, &EMPTY_CONSTRUCTORS),
            })
        }
        Expr::Macro(call) => call.mac.path.is_ident("vec") && call.mac.tokens.is_empty(),
        Expr::Return(exit) => {
            exit.expr.as_deref().is_none_or(|value| is_fallback(value) || is_bare_name(value))
        }
        Expr::Continue(_) | Expr::Break(_) => true,
        Expr::Assign(assignment) => {
            matches!(&*assignment.right, Expr::Lit(syn::ExprLit { lit: Lit::Bool(word), .. }) if !word.value)
        }
        Expr::Block(inner) => ends_in_fallback(&inner.block),
        _ => false,
    }
}

fn is_bare_name(expr: &Expr) -> bool {
    matches!(last_segments(expr), Some((None, _)))
}

fn ends_in_fallback(block: &Block) -> bool {
    match block.stmts.last() {
        None => true,
        Some(
            Stmt::Expr(last @ (Expr::Return(_) | Expr::Continue(_) | Expr::Break(_)), _)
            | Stmt::Expr(last, None),
        ) => is_fallback(last),
        Some(_) => false,
    }
}

/// A syntax visitor that looks for any sign that an error is inspected or passed on.
struct HandlingFinder<'a> {
    error: Option<&'a Ident>,
    is_handled: bool,
}

impl<'ast> Visit<'ast> for HandlingFinder<'_> {
    fn visit_expr(&mut self, expr: &'ast Expr) {
        if let Some((owner, name)) = last_segments(expr) {
            self.is_handled |= name == "Err"
                || is_one_of(name, &["exit", "abort"])
                || owner.is_none() && self.error == Some(name);
        }
        if !self.is_handled {
            visit::visit_expr(self, expr);
        }
    }

    /// A macro that only logs the error does not count, because the code then continues as if there
    /// were none.
    fn visit_macro(&mut self, call: &'ast Macro) {
        let is_log = is_macro_in(call, &LOG_MACROS);
        let uses_error = |word: &str| !is_log && self.error.is_some_and(|error| error == word);
        self.is_handled |= is_macro_in(call, &PANIC_MACROS)
            || identifiers(&call.tokens.to_string())
                .any(|word| word == "NotFound" || uses_error(word));
    }
}

/// Whether `body`, a branch that binds an error as `error`, hides it behind a fallback value.
pub(super) fn swallows_error(body: &Expr, error: Option<&Ident>) -> bool {
    is_fallback(body) && !handles_error(body, error) || always_falls_back(body, error)
}

/// Whether every path through `body` ends in a fallback value, and at most logs before that.
/// Branching on the error's kind does not change the answer.
fn always_falls_back(body: &Expr, error: Option<&Ident>) -> bool {
    let block_falls_back = |block: &Block| {
        block.stmts.iter().all(|statement| match statement {
            Stmt::Macro(call) => is_macro_in(&call.mac, &LOG_MACROS),
            Stmt::Expr(Expr::Macro(call), _) if is_macro_in(&call.mac, &LOG_MACROS) => true,
            Stmt::Expr(inner, _) => always_falls_back(inner, error),
            _ => false,
        })
    };
    match strip_wrappers(body) {
        Expr::Block(inner) => block_falls_back(&inner.block),
        Expr::If(branch) => {
            block_falls_back(&branch.then_branch)
                && branch.else_branch.iter().all(|(_, other)| always_falls_back(other, error))
        }
        Expr::Match(branch) => branch.arms.iter().all(|arm| always_falls_back(&arm.body, error)),
        other => is_fallback(other) && !handles_error(other, error),
    }
}

pub(super) fn is_macro_in(call: &Macro, names: &[&str]) -> bool {
    ends_with_one_of(&call.path, names)
}

/// Whether `statement` returns the result called `name` to the caller, directly or with `?`.
pub(super) fn propagates(statement: &Stmt, name: &Ident) -> bool {
    let (mut value, mut is_returned) = match statement {
        Stmt::Expr(value, end) => (value, end.is_none()),
        Stmt::Local(syn::Local { init: Some(init), .. }) => (&*init.expr, false),
        _ => return false,
    };
    loop {
        (value, is_returned) = match strip_wrappers(value) {
            Expr::Try(syn::ExprTry { expr, .. })
            | Expr::Return(syn::ExprReturn { expr: Some(expr), .. }) => (expr, true),
            Expr::MethodCall(call)
                if is_one_of(&call.method, &["map", "map_err", "and_then", "context"]) =>
            {
                (&call.receiver, is_returned)
            }
            other => return is_returned && last_segments(other) == Some((None, name)),
        };
    }
}

/// Whether `body` uses the error, returns an `Err`, panics or exits.
pub(super) fn handles_error(body: &Expr, error: Option<&Ident>) -> bool {
    let mut finder = HandlingFinder { error, is_handled: false };
    finder.visit_expr(body);
    finder.is_handled
}

/// Whether `block` ends by returning an error or panicking, whatever the original error was.
pub(super) fn ends_in_error(block: &Block) -> bool {
    let is_error = |value: &Expr| is_call_of(strip_wrappers(value), &["Err"]);
    match block.stmts.last() {
        Some(Stmt::Expr(Expr::Return(exit), _)) => exit.expr.as_deref().is_some_and(is_error),
        Some(Stmt::Expr(last, None)) if is_error(last) => true,
        Some(
            Stmt::Macro(syn::StmtMacro { mac, .. })
            | Stmt::Expr(Expr::Macro(syn::ExprMacro { mac, .. }), _),
        ) => is_macro_in(mac, &PANIC_MACROS),
        _ => false,
    }
}
