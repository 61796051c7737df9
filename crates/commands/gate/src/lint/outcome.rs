//! What the branch that takes an error goes on to do.

use syn::visit::{self, Visit};
use syn::{Block, Expr, Ident, Lit, Macro, Pat, Stmt};

use super::meaning::{bare, is_among, names};

const PANICS: [&str; 7] =
    ["panic", "bail", "unreachable", "todo", "unimplemented", "assert", "ensure"];
const PRINTERS: [&str; 10] =
    ["trace", "debug", "info", "warn", "error", "log", "event", "println", "eprintln", "dbg"];
const EMPTY_MAKERS: [&str; 3] = ["new", "default", "empty"];

/// How a pattern treats errors.
pub(super) enum Catch<'a> {
    /// It takes none, or only some.
    Narrow,
    /// It takes every one, perhaps under a name.
    All(Option<&'a Ident>),
}

pub(super) fn catch(pattern: &Pat) -> Catch<'_> {
    match pattern {
        Pat::Wild(_) | Pat::Rest(_) => Catch::All(None),
        Pat::Ident(name)
            if name.subpat.is_none()
                && name.ident.to_string().starts_with(|letter: char| !letter.is_uppercase()) =>
        {
            Catch::All(Some(&name.ident))
        }
        Pat::Paren(inner) => catch(&inner.pat),
        Pat::Reference(inner) => catch(&inner.pat),
        Pat::Or(all) => all
            .cases
            .iter()
            .map(catch)
            .find(|case| matches!(case, Catch::All(_)))
            .unwrap_or(Catch::Narrow),
        Pat::TupleStruct(variant) if variant.path.is_ident("Err") => {
            variant.elems.first().map_or(Catch::Narrow, catch)
        }
        _ => Catch::Narrow,
    }
}

/// Whether `pattern` is `Ok(..)`, or `Some(Ok(..))` as the next of some entries.
pub(super) fn is_ok(pattern: &Pat) -> bool {
    match pattern {
        Pat::TupleStruct(variant) => {
            variant.path.is_ident("Ok")
                || variant.path.is_ident("Some") && variant.elems.iter().any(is_ok)
        }
        Pat::Guard(inner) => is_ok(&inner.pat),
        Pat::Type(inner) => is_ok(&inner.pat),
        _ => false,
    }
}

/// Whether `expr` is a constant that says false, absent, empty or done.
fn is_claim(expr: &Expr) -> bool {
    let is_absence = |name: &Ident| {
        let name = name.to_string();
        ["None", "Ok", "Success", "Empty", "New", "Fresh"].contains(&name.as_str())
            || ["Absent", "Missing", "NotFound", "NotExist", "NonExist", "NotPresent", "Gone"]
                .iter()
                .any(|word| name.contains(word))
    };
    match bare(expr) {
        Expr::Lit(literal) => match &literal.lit {
            Lit::Bool(_) => true,
            Lit::Int(number) => number.base10_digits() == "0",
            _ => false,
        },
        Expr::Tuple(tuple) => tuple.elems.iter().all(is_claim),
        Expr::Path(_) => names(expr).is_some_and(|(_, name)| is_absence(name)),
        Expr::Call(call) => names(&call.func).is_some_and(|(_, name)| match call.args.first() {
            // What has been gathered so far, as `Ok(names)`, is a success too.
            Some(inner) if name == "Ok" => {
                is_claim(inner) || names(inner).is_some_and(|(owner, _)| owner.is_none())
            }
            // It would truncate the file that could not be opened.
            Some(_) => is_absence(name) || name == "create",
            None => is_among(name, &EMPTY_MAKERS),
        }),
        Expr::Macro(call) => call.mac.path.is_ident("vec") && call.mac.tokens.is_empty(),
        Expr::Return(exit) => exit.expr.as_deref().is_none_or(|value| {
            is_claim(value) || names(value).is_some_and(|(owner, _)| owner.is_none())
        }),
        Expr::Continue(_) | Expr::Break(_) => true,
        Expr::Assign(both) => {
            matches!(&*both.right, Expr::Lit(syn::ExprLit { lit: Lit::Bool(word), .. }) if !word.value)
        }
        Expr::Block(inner) => ends_in_claim(&inner.block),
        _ => false,
    }
}

fn ends_in_claim(block: &Block) -> bool {
    match block.stmts.last() {
        None => true,
        Some(
            Stmt::Expr(last @ (Expr::Return(_) | Expr::Continue(_) | Expr::Break(_)), _)
            | Stmt::Expr(last, None),
        ) => is_claim(last),
        Some(_) => false,
    }
}

/// Looks for a sign that an error is told apart or passed on.
struct Care<'a> {
    error: Option<&'a Ident>,
    is_shown: bool,
}

impl<'ast> Visit<'ast> for Care<'_> {
    fn visit_expr(&mut self, expr: &'ast Expr) {
        if let Some((owner, name)) = names(expr) {
            self.is_shown |= name == "Err"
                || is_among(name, &["exit", "abort"])
                || owner.is_none() && self.error == Some(name);
        }
        if !self.is_shown {
            visit::visit_expr(self, expr);
        }
    }

    /// One that only prints the error still goes on as if there were none.
    fn visit_macro(&mut self, call: &'ast Macro) {
        let words = call.tokens.to_string();
        let mut words = words.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        let is_kept =
            |word: &str| !is_of(call, &PRINTERS) && self.error.is_some_and(|error| error == word);
        self.is_shown |=
            is_of(call, &PANICS) || words.any(|word| word == "NotFound" || is_kept(word));
    }
}

/// Whether `body`, which has an error under the name `error`, only claims that there is nothing, or that all is well.
pub(super) fn swallows(body: &Expr, error: Option<&Ident>) -> bool {
    is_claim(body) && !heeds(body, error) || only_claims(body, error)
}

/// Whether every way through `body` ends in a claim, and at most prints before that. It may look at the error's kind.
fn only_claims(body: &Expr, error: Option<&Ident>) -> bool {
    let of_block = |block: &Block| {
        block.stmts.iter().all(|statement| match statement {
            Stmt::Macro(call) => is_of(&call.mac, &PRINTERS),
            Stmt::Expr(Expr::Macro(call), _) if is_of(&call.mac, &PRINTERS) => true,
            Stmt::Expr(inner, _) => only_claims(inner, error),
            _ => false,
        })
    };
    match bare(body) {
        Expr::Block(inner) => of_block(&inner.block),
        Expr::If(choice) => {
            of_block(&choice.then_branch)
                && choice.else_branch.iter().all(|(_, other)| only_claims(other, error))
        }
        Expr::Match(choice) => choice.arms.iter().all(|arm| only_claims(&arm.body, error)),
        other => is_claim(other) && !heeds(other, error),
    }
}

fn is_of(call: &Macro, names: &[&str]) -> bool {
    call.path.segments.last().is_some_and(|last| is_among(&last.ident, names))
}

/// Whether `statement` hands the result `name` to the caller.
pub(super) fn passes_on(statement: &Stmt, name: &Ident) -> bool {
    let (mut value, mut is_handed) = match statement {
        Stmt::Expr(value, end) => (value, end.is_none()),
        Stmt::Local(syn::Local { init: Some(init), .. }) => (&*init.expr, false),
        _ => return false,
    };
    loop {
        (value, is_handed) = match bare(value) {
            Expr::Try(syn::ExprTry { expr, .. })
            | Expr::Return(syn::ExprReturn { expr: Some(expr), .. }) => (expr, true),
            Expr::MethodCall(call)
                if is_among(&call.method, &["map", "map_err", "and_then", "context"]) =>
            {
                (&call.receiver, is_handed)
            }
            other => return is_handed && names(other) == Some((None, name)),
        };
    }
}

pub(super) fn heeds(body: &Expr, error: Option<&Ident>) -> bool {
    let mut care = Care { error, is_shown: false };
    care.visit_expr(body);
    care.is_shown
}

/// Whether `block` gives up with an error of its own, whatever the cause was.
pub(super) fn refuses(block: &Block) -> bool {
    let is_error = |value: &Expr| matches!(bare(value), Expr::Call(call) if names(&call.func).is_some_and(|(_, name)| name == "Err"));
    match block.stmts.last() {
        Some(Stmt::Expr(Expr::Return(exit), _)) => exit.expr.as_deref().is_some_and(is_error),
        Some(Stmt::Expr(last, None)) if is_error(last) => true,
        Some(
            Stmt::Macro(syn::StmtMacro { mac, .. })
            | Stmt::Expr(Expr::Macro(syn::ExprMacro { mac, .. }), _),
        ) => mac.path.segments.last().is_some_and(|last| is_among(&last.ident, &PANICS)),
        _ => false,
    }
}
