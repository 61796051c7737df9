//! The forms in which a failed observation is taken for a fact, and the honest form of each.

use std::ops::Range;

use syn::spanned::Spanned;
use syn::{Expr, ExprMethodCall, Pat};

use super::Visitor;
use crate::lint::finding::{Fault, Rule};
use crate::lint::meaning::{Meaning, bare, is_among, names};
use crate::lint::outcome::{Catch, catch, heeds, is_ok, refuses, swallows};

const PREDICATES: [&str; 4] = ["exists", "is_file", "is_dir", "is_symlink"];
/// Methods of a result that make a value of its error without looking at it.
const COLLAPSERS: [&str; 10] = [
    "or_else",
    "is_ok",
    "is_err",
    "is_ok_and",
    "ok",
    "unwrap_or",
    "unwrap_or_default",
    "unwrap_or_else",
    "map_or",
    "map_or_else",
];
const PASS_ON: &str = "take only NotFound for absence, and pass other errors on";
const NOT_FOUND: &str = "Err(error) if error.kind() == io::ErrorKind::NotFound";

/// Whether a macro's tokens are worth parsing.
pub(super) fn may_concern(call: &syn::Macro, text: &str) -> bool {
    let words = text.get(call.delimiter.span().join().byte_range()).unwrap_or_default();
    ["exists", "is_", "ok", "Ok", "Err", "_or", "flat", "sync", "mod "]
        .iter()
        .any(|word| words.contains(word))
}

/// The bytes of `.name(arguments)`.
fn tail(call: &ExprMethodCall) -> Range<usize> {
    call.dot_token.span.byte_range().start..call.paren_token.span.close().byte_range().end
}

fn range(node: &impl Spanned) -> Range<usize> {
    node.span().byte_range()
}

fn is_true(expr: &Expr) -> bool {
    matches!(expr, Expr::Lit(syn::ExprLit { lit: syn::Lit::Bool(word), .. }) if word.value)
}

/// The `let`s of a condition.
fn tests(condition: &Expr) -> Vec<&syn::ExprLet> {
    match condition {
        Expr::Let(test) => vec![test],
        Expr::Binary(both) if matches!(both.op, syn::BinOp::And(_)) => {
            [tests(&both.left), tests(&both.right)].concat()
        }
        _ => Vec::new(),
    }
}

impl Visitor<'_> {
    fn report(
        &mut self,
        rule: Rule,
        at: Range<usize>,
        message: String,
        help: &str,
        fix: Option<(Range<usize>, String)>,
    ) {
        if !self.is_test {
            let statement = self.statement.map_or(at.start, |start| start.byte_range().start);
            let function = self.function.as_ref().map_or("item".to_owned(), ToString::to_string);
            self.seen.faults.push(Fault {
                rule,
                at,
                statement,
                function,
                message,
                help: help.to_owned(),
                fix,
            });
        }
    }

    /// The code at `at` on one line, or `_` if it is too long to repeat.
    fn quoted(&self, at: Range<usize>) -> String {
        let words =
            self.text.get(at).filter(|code| code.len() < 200).unwrap_or("_").split_whitespace();
        words.collect::<Vec<&str>>().join(" ").replace(" .", ".")
    }

    fn handle(&mut self, expr: &Expr) {
        if let Expr::MethodCall(call) = bare(expr) {
            self.handled.push(call);
        }
    }

    pub(super) fn expression(&mut self, expr: &Expr) {
        match expr {
            Expr::MethodCall(call) => self.method(call),
            // An `exists()` that is followed by `?` returns a result.
            Expr::Try(syn::ExprTry { expr: inner, .. })
            | Expr::Await(syn::ExprAwait { base: inner, .. }) => {
                if matches!(&**inner, Expr::MethodCall(call) if is_among(&call.method, &PREDICATES))
                {
                    self.handle(inner);
                }
            }
            Expr::Path(_) => {
                if let Some((Some(owner), name)) = names(expr)
                    && is_among(name, &PREDICATES)
                    && is_among(owner, &["Path", "PathBuf"])
                {
                    self.report(
                        Rule::Exists,
                        range(expr),
                        format!("`{name}` takes a failed look at a path for an answer"),
                        "use `Path::try_exists` or `fs::metadata`, and pass its error on",
                        None,
                    );
                }
            }
            Expr::Call(call) if names(&call.func).is_some_and(|(_, name)| name == "drop") => {
                call.args.iter().for_each(|value| self.dropped(value, true))
            }
            Expr::Assign(both) if matches!(*both.left, Expr::Infer(_)) => {
                self.dropped(&both.right, true)
            }
            Expr::Match(choice) => self.arms(choice),
            Expr::If(choice) => self.condition(choice),
            Expr::While(each) => {
                for test in tests(&each.cond) {
                    if is_ok(&test.pat) && self.names.of(&test.expr) == Meaning::Entry {
                        self.branch(Meaning::Entry, range(&test.pat), "this loop", None);
                    }
                }
            }
            _ => {}
        }
    }

    fn method(&mut self, call: &ExprMethodCall) {
        let name = &call.method;
        if self.handled.pop_if(|handled| std::ptr::eq(*handled, call)).is_some() {
            return;
        }
        if is_among(name, &PREDICATES) && call.args.is_empty() {
            return self.predicate(call);
        }
        let is_collapser = is_among(name, &COLLAPSERS);
        if (is_collapser || is_among(name, &["unwrap", "expect", "map_err", "context"]))
            && matches!(&*call.receiver, Expr::MethodCall(inner) if is_among(&inner.method, &PREDICATES))
        {
            self.handle(&call.receiver);
        }
        if is_collapser {
            self.collapse(call);
        } else if is_among(
            name,
            &["flatten", "filter_map", "flat_map", "map_while", "filter", "find_map"],
        ) {
            self.thin(call);
        }
    }

    fn predicate(&mut self, call: &ExprMethodCall) {
        let name = &call.method;
        let is_of_path = match self.names.of(&call.receiver) {
            Meaning::Path => true,
            Meaning::Unknown => name == "exists" && self.names.is_fallible(name).is_none(),
            _ => false,
        };
        if !is_of_path {
            return;
        }
        let message = format!("`{name}()` takes a failed look at a path for an answer");
        if name == "exists" {
            return self.report(
                Rule::Exists,
                tail(call),
                message,
                "pass the error on",
                Some((tail(call), ".try_exists()?".to_owned())),
            );
        }
        let (look, path) = (
            if name == "is_symlink" { "symlink_metadata" } else { "metadata" },
            self.quoted(range(&call.receiver)),
        );
        let honest = format!(
            "match {path}.{look}() {{ Ok(found) => found.{name}(), {NOT_FOUND} => false, Err(error) => return Err(error) }}"
        );
        self.report(Rule::Exists, tail(call), message, &format!("{PASS_ON}:\n{honest}"), None);
    }

    /// `result.is_ok()` and its kin.
    fn collapse(&mut self, call: &ExprMethodCall) {
        let (name, meaning) = (&call.method, self.names.of(&call.receiver));
        if is_among(name, &["unwrap_or_else", "map_or_else", "or_else"]) {
            let Some(Expr::Closure(fallback)) = call.args.first() else { return };
            let error = fallback
                .inputs
                .first()
                .and_then(|input| if let Catch::All(name) = catch(input) { name } else { None });
            if heeds(&fallback.body, error) || name == "or_else" && !swallows(&fallback.body, error)
            {
                return;
            }
        }
        let is_test = is_among(name, &["is_ok", "is_err", "is_ok_and"]);
        let message = format!("`{name}()` takes a failed observation for a fact");
        match meaning {
            // A filter that is true for an error keeps it.
            Meaning::Entry
                if name == "is_err"
                    || name == "map_or" && call.args.first().is_some_and(is_true) => {}
            Meaning::Entry => {
                let fix = (name == "ok").then(|| (tail(call), "?".to_owned()));
                self.report(
                    Rule::DroppedEntries,
                    tail(call),
                    format!("`{name}()` drops an entry that could not be read"),
                    "pass the error on",
                    fix,
                );
            }
            Meaning::Sync | Meaning::MaybeSync if name.to_string().starts_with("unwrap_or") => {
                self.discarded(tail(call), "pass the error on", Some((tail(call), "?".to_owned())))
            }
            Meaning::Resolution if !is_test && name != "ok" => {}
            meaning if meaning.is_observation() => {
                let is_boolean = matches!(bare(&call.receiver), Expr::MethodCall(inner) if inner.method == "try_exists")
                    || matches!(bare(&call.receiver), Expr::Call(inner) if names(&inner.func).is_some_and(|(_, name)| is_among(name, &["exists", "try_exists"])));
                if is_boolean && !is_test {
                    return self.report(
                        Rule::ErrorAsFact,
                        tail(call),
                        message,
                        "pass the error on",
                        Some((tail(call), "?".to_owned())),
                    );
                }
                let (found, absent) = match () {
                    () if name == "is_ok" => ("Ok(_) => true", "false"),
                    () if name == "is_err" => ("Ok(_) => false", "true"),
                    () if name == "ok" => ("Ok(found) => Some(found)", "None"),
                    () => ("Ok(found) => ..", ".."),
                };
                let honest = format!(
                    "match {} {{ {found}, {NOT_FOUND} => {absent}, Err(error) => return Err(error) }}",
                    self.quoted(range(&call.receiver))
                );
                self.report(
                    Rule::ErrorAsFact,
                    tail(call),
                    message,
                    &format!("{PASS_ON}:\n{honest}"),
                    None,
                );
            }
            _ => {}
        }
    }

    /// `entries.flatten()` and its kin. A closure that calls `ok()` is found when it is walked.
    fn thin(&mut self, call: &ExprMethodCall) {
        let is_dropper = match call.args.first() {
            None => true,
            Some(Expr::Closure(closure)) => {
                matches!((closure.inputs.first(), names(&closure.body)), (Some(Pat::Ident(given)), Some((None, name))) if given.ident == *name)
            }
            Some(function) => names(function)
                .is_some_and(|(_, name)| is_among(name, &["ok", "is_ok", "identity", "into_iter"])),
        };
        let (rule, message, fix) = match is_dropper.then(|| self.names.of(&call.receiver)) {
            Some(Meaning::Entries) => (
                Rule::DroppedEntries,
                "drops the entries that could not be read",
                ".collect::<Result<Vec<_>, _>>()?.into_iter()",
            ),
            Some(Meaning::Listing) => {
                let message = format!(
                    "`{}()` takes a directory that could not be read for an empty one",
                    call.method
                );
                return self.report(Rule::DroppedEntries, tail(call), message, PASS_ON, None);
            }
            _ => return,
        };
        self.report(
            rule,
            tail(call),
            format!("`{}()` {message}", call.method),
            "pass the first error on",
            Some((tail(call), fix.to_owned())),
        );
    }

    fn discarded(&mut self, at: Range<usize>, help: &str, fix: Option<(Range<usize>, String)>) {
        self.report(
            Rule::DiscardedSync,
            at,
            "the result of a sync is discarded".to_owned(),
            help,
            fix,
        );
    }

    /// `value` is thrown away, and on purpose if `is_meant`.
    pub(super) fn dropped(&mut self, value: &Expr, is_meant: bool) {
        let (result, is_meant) = match bare(value) {
            Expr::MethodCall(call) if is_among(&call.method, &["ok", "err", "is_ok", "is_err"]) => {
                (&*call.receiver, true)
            }
            Expr::MethodCall(_) | Expr::Call(_) => (value, is_meant),
            Expr::Path(_) if is_meant => (value, true),
            _ => return,
        };
        let meaning = match bare(result) {
            Expr::MethodCall(call)
                if call.method == "map"
                    && matches!(call.args.first(), Some(Expr::Closure(each)) if self.names.of(&each.body) == Meaning::Sync) =>
            {
                Meaning::Sync
            }
            _ => self.names.of(result),
        };
        if meaning == Meaning::Sync || meaning == Meaning::MaybeSync && is_meant {
            let (at, call) = (range(value), self.quoted(range(result)));
            self.discarded(at, &format!("pass the error on: `{call}?;`"), None);
        }
    }

    pub(super) fn binding(&mut self, pattern: &Pat, init: &syn::LocalInit, meaning: Meaning) {
        let plain = if let Pat::Type(typed) = pattern { &typed.pat } else { pattern };
        match (plain, &init.diverge) {
            (Pat::Wild(_), _) => self.dropped(&init.expr, true),
            (Pat::Ident(name), _) if name.ident.to_string().starts_with('_') => {
                self.dropped(&init.expr, true)
            }
            (_, Some((word, other)))
                if is_ok(pattern)
                    && meaning != Meaning::Operation
                    && !meaning.is_sync()
                    && swallows(other, None) =>
            {
                self.branch(meaning, word.span.byte_range(), "this `else`", None);
            }
            _ => {}
        }
    }

    /// Reports `what`, which takes every error of a result that has `meaning`.
    fn branch(
        &mut self,
        meaning: Meaning,
        at: Range<usize>,
        what: &str,
        fix: Option<(Range<usize>, String)>,
    ) {
        let honest = format!("{PASS_ON}:\n{NOT_FOUND} => ..,\nErr(error) => return Err(error),");
        match meaning {
            Meaning::Entry => self.report(
                Rule::DroppedEntries,
                at,
                format!("{what} drops an entry that could not be read"),
                "pass the error on with `?`",
                None,
            ),
            Meaning::Sync | Meaning::MaybeSync => {
                self.discarded(at, "pass the error on with `?`", None)
            }
            meaning if meaning.is_observation() || meaning == Meaning::Operation => {
                let help = if fix.is_some() { PASS_ON } else { &honest };
                self.report(
                    Rule::WildcardError,
                    at,
                    format!("{what} takes every error for absence or success"),
                    help,
                    fix,
                );
            }
            _ => {}
        }
    }

    fn arms(&mut self, choice: &syn::ExprMatch) {
        // Such an arm takes what could not be looked at for what is not there.
        let is_too_wide = |arm: &&syn::Arm| {
            let pattern = self.quoted(range(&arm.pat));
            ["NotFound", "PermissionDenied"].iter().all(|kind| pattern.contains(kind))
                && !pattern.replace("matches!", "").contains('!')
                && swallows(&arm.body, None)
        };
        if let Some(arm) = choice.arms.iter().find(is_too_wide) {
            self.branch(self.names.of(&choice.expr), range(&arm.pat), "this arm", None);
        }
        let first = choice.arms.iter().find_map(|arm| {
            if let Catch::All(error) = catch(&arm.pat) { Some((arm, error)) } else { None }
        });
        let Some((arm, error)) = first else { return };
        let is_of_result =
            |arm: &syn::Arm| is_ok(&arm.pat) || self.quoted(range(&arm.pat)).contains("Err(");
        let meaning = self.names.of(&choice.expr);
        if meaning == Meaning::Unknown
            || !swallows(&arm.body, error)
            || !choice.arms.iter().any(is_of_result)
        {
            return;
        }
        // A sync that is answered with false, or whose error is logged, has been heard.
        if meaning.is_sync()
            && (self.quoted(range(&arm.body)).contains("false")
                || error.is_some_and(|name| !name.to_string().starts_with('_')))
        {
            return;
        }
        // `_` also stands for the errors that earlier arms have left, so those must pass none on.
        let is_guarded = |earlier: &syn::Arm| matches!(&earlier.pat, Pat::Guard(guarded) if !is_ok(&guarded.pat) && self.quoted(range(&guarded.guard)).contains(['!']));
        if choice.arms.iter().take_while(|earlier| !std::ptr::eq(*earlier, arm)).any(is_guarded) {
            return;
        }
        let (at, body) = (range(&arm.pat), self.quoted(range(&arm.body)));
        let indent =
            self.text[..at.start].rsplit('\n').next().filter(|before| before.trim().is_empty());
        let fix =
            indent.filter(|_| body.len() < 60 && body != "_" && error.is_none()).map(|indent| {
                let rest = if matches!(&arm.pat, Pat::TupleStruct(_)) {
                    String::new()
                } else {
                    format!("Ok(_) => {body},\n{indent}")
                };
                (
                    at.start..range(&arm.body).end,
                    format!(
                        "{rest}{NOT_FOUND} => {body},\n{indent}Err(error) => return Err(error)"
                    ),
                )
            });
        self.branch(meaning, at, "this arm", fix);
    }

    fn condition(&mut self, choice: &syn::ExprIf) {
        for test in tests(&choice.cond) {
            let meaning = self.names.of(&test.expr);
            let other = choice.else_branch.as_ref().map(|(_, other)| &**other);
            let is_swallowed = match is_ok(&test.pat) {
                true => {
                    (meaning.is_observation() || meaning == Meaning::Entry)
                        && other.is_none_or(|other| swallows(other, None))
                }
                false => {
                    matches!(catch(&test.pat), Catch::All(None))
                        && meaning.is_observation()
                        && !refuses(&choice.then_branch)
                }
            };
            if is_swallowed {
                self.branch(meaning, range(&test.pat), "this `if let`", None);
            }
        }
    }

    /// `matches!(subject, pattern)`.
    pub(super) fn matching(&mut self, subject: &Expr, pattern: &Pat, is_guarded: bool) {
        if self.names.of(subject).is_observation()
            && (is_ok(pattern) || !is_guarded && matches!(catch(pattern), Catch::All(_)))
        {
            self.report(
                Rule::ErrorAsFact,
                range(pattern),
                "`matches!` takes a failed observation for a fact".to_owned(),
                PASS_ON,
                None,
            );
        }
    }
}
