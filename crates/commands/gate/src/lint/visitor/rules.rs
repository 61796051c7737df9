//! The lint's rules: the code patterns that hide an I/O error, and the fix to suggest for each.

use std::ops::Range;

use syn::spanned::Spanned;
use syn::{Expr, ExprMethodCall, Pat};

use super::LintVisitor;
use crate::lint::finding::LintRule::{
    DiscardedSync, DroppedEntries, ErrorAsFact, Exists, WildcardError,
};
use crate::lint::finding::{FixAdvice, LintRule, RuleViolation};
use crate::lint::handling::ErrorPatternCoverage::{All, Partial};
use crate::lint::handling::{
    ends_in_error, error_coverage, handles_error, is_ok_pattern, swallows_error,
};
use crate::lint::infer::{ValueKind, is_call_of, is_one_of, last_segments, strip_wrappers};

const PREDICATES: [&str; 4] = ["exists", "is_file", "is_dir", "is_symlink"];
/// Methods of `Result` that turn an error into an ordinary value.
const ERROR_ERASERS: [&str; 10] = [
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
/// Iterator adapters that can drop the errors among their items.
const ADAPTERS: [&str; 6] =
    ["flatten", "filter_map", "flat_map", "map_while", "filter", "find_map"];
const PROPAGATE: &str = "propagate the error";
const PROPAGATE_HELP: &str = "treat only NotFound as absence, and propagate other errors";
const NOT_FOUND_ARM: &str = "Err(error) if error.kind() == io::ErrorKind::NotFound";

/// A cheap text search for whether a macro call could contain anything that the lint looks for.
pub(super) fn is_worth_parsing(call: &syn::Macro, text: &str) -> bool {
    let words = text.get(call.delimiter.span().join().byte_range()).unwrap_or_default();
    ["exists", "is_", "ok", "Ok", "Err", "_or", "flat", "sync", "mod "]
        .iter()
        .any(|word| words.contains(word))
}

/// The byte range of `.name(arguments)` in a method call.
fn call_range(call: &ExprMethodCall) -> Range<usize> {
    call.dot_token.span.byte_range().start..call.paren_token.span.close().byte_range().end
}

/// Advice to replace `.name(arguments)` in a method call.
fn replace_call(call: &ExprMethodCall, text: &str, replacement: &str) -> FixAdvice {
    FixAdvice { text: text.to_owned(), fix: Some((call_range(call), replacement.to_owned())) }
}

/// Advice to match on `subject` with the arm `ok_arm`, and to yield `absent` only for `NotFound`.
fn match_instead(subject: &str, ok_arm: &str, absent: &str) -> FixAdvice {
    let arms = format!("{ok_arm}, {NOT_FOUND_ARM} => {absent}, Err(error) => return Err(error)");
    FixAdvice::new(format!("{PROPAGATE_HELP}:\nmatch {subject} {{ {arms} }}"))
}

fn byte_range(node: &impl Spanned) -> Range<usize> {
    node.span().byte_range()
}

fn is_true(expr: &Expr) -> bool {
    matches!(expr, Expr::Lit(syn::ExprLit { lit: syn::Lit::Bool(word), .. }) if word.value)
}

/// The `let` expressions in the condition of an `if` or a `while`.
fn let_expressions(condition: &Expr) -> Vec<&syn::ExprLet> {
    match condition {
        Expr::Let(let_expr) => vec![let_expr],
        Expr::Binary(binary) if matches!(binary.op, syn::BinOp::And(_)) => {
            [let_expressions(&binary.left), let_expressions(&binary.right)].concat()
        }
        _ => Vec::new(),
    }
}

impl LintVisitor<'_> {
    fn report(&mut self, rule: LintRule, range: Range<usize>, message: String, help: FixAdvice) {
        if !self.is_test {
            let statement_start = self.statement.map_or(range.start, |it| it.byte_range().start);
            let function = self.function.as_ref().map_or("item".to_owned(), ToString::to_string);
            let violation = RuleViolation { rule, range, statement_start, function, message, help };
            self.result.violations.push(violation);
        }
    }

    /// Reports a method call. `problem` continues a sentence that starts with the method's name.
    fn report_call(
        &mut self,
        rule: LintRule,
        call: &ExprMethodCall,
        problem: &str,
        help: FixAdvice,
    ) {
        self.report(rule, call_range(call), format!("`{}()` {problem}", call.method), help);
    }

    /// The source text of `node` on one line, or `_` if it is too long to quote.
    fn source_text(&self, node: &impl Spanned) -> String {
        let code = self.text.get(byte_range(node)).filter(|code| code.len() < 200).unwrap_or("_");
        Vec::from_iter(code.split_whitespace()).join(" ").replace(" .", ".")
    }

    /// If `expr` is a call such as `exists()`, notes that it returns a `Result`.
    fn mark_fallible(&mut self, expr: &Expr) {
        if let Expr::MethodCall(call) = expr
            && is_one_of(&call.method, &PREDICATES)
        {
            self.fallible_calls.push(call);
        }
    }

    pub(super) fn check_expression(&mut self, expr: &Expr) {
        match expr {
            Expr::MethodCall(call) => self.check_method_call(call),
            // An `exists()` that is followed by `?` returns a result.
            Expr::Try(syn::ExprTry { expr: inner, .. })
            | Expr::Await(syn::ExprAwait { base: inner, .. }) => self.mark_fallible(inner),
            Expr::Path(_) => {
                if let Some((Some(owner), name)) = last_segments(expr)
                    && is_one_of(name, &PREDICATES)
                    && is_one_of(owner, &["Path", "PathBuf"])
                {
                    let message = format!("`{name}` takes a failed look at a path for an answer");
                    let help = "use `Path::try_exists` or `fs::metadata`, and propagate its error";
                    self.report(Exists, byte_range(expr), message, FixAdvice::new(help));
                }
            }
            Expr::Call(call) if is_call_of(expr, &["drop"]) => {
                for value in &call.args {
                    self.check_discarded(value, true);
                }
            }
            Expr::Assign(binary) if matches!(*binary.left, Expr::Infer(_)) => {
                self.check_discarded(&binary.right, true)
            }
            Expr::Match(branch) => self.check_match(branch),
            Expr::If(branch) => self.check_if_let(branch),
            Expr::While(looped) => {
                for let_expr in let_expressions(&looped.cond) {
                    let kind = self.symbols.kind_of(&let_expr.expr);
                    if is_ok_pattern(&let_expr.pat) && kind == ValueKind::EntryResult {
                        self.report_branch(kind, byte_range(&let_expr.pat), "this loop", None);
                    }
                }
            }
            _ => {}
        }
    }

    fn check_method_call(&mut self, call: &ExprMethodCall) {
        let name = &call.method;
        if self.fallible_calls.pop_if(|handled| std::ptr::eq(*handled, call)).is_some() {
            return;
        }
        if is_one_of(name, &PREDICATES) && call.args.is_empty() {
            return self.check_predicate(call);
        }
        let erases_error = is_one_of(name, &ERROR_ERASERS);
        if erases_error || is_one_of(name, &["unwrap", "expect", "map_err", "context"]) {
            self.mark_fallible(&call.receiver);
        }
        if erases_error {
            self.check_error_eraser(call);
        } else if is_one_of(name, &ADAPTERS) {
            self.check_adapter(call);
        }
    }

    fn check_predicate(&mut self, call: &ExprMethodCall) {
        let name = &call.method;
        let help = match self.symbols.kind_of(&call.receiver) {
            ValueKind::Unknown if self.symbols.has_function(name) => return,
            ValueKind::Path | ValueKind::Unknown if name == "exists" => {
                replace_call(call, PROPAGATE, ".try_exists()?")
            }
            ValueKind::Path => {
                let query = if name == "is_symlink" { "symlink_metadata" } else { "metadata" };
                let subject = format!("{}.{query}()", self.source_text(&call.receiver));
                match_instead(&subject, &format!("Ok(found) => found.{name}()"), "false")
            }
            _ => return,
        };
        self.report_call(Exists, call, "takes a failed look at a path for an answer", help);
    }

    /// Checks a call that turns an error into a value, such as `result.is_ok()` or
    /// `result.unwrap_or(..)`.
    fn check_error_eraser(&mut self, call: &ExprMethodCall) {
        let (name, kind) = (&call.method, self.symbols.kind_of(&call.receiver));
        if kind == ValueKind::Unknown {
            return;
        }
        if is_one_of(name, &["unwrap_or_else", "map_or_else", "or_else"]) {
            let Some(Expr::Closure(fallback)) = call.args.first() else { return };
            let error = match fallback.inputs.first().map(error_coverage) {
                Some(All(name)) => name,
                _ => None,
            };
            if handles_error(&fallback.body, error)
                || name == "or_else" && !swallows_error(&fallback.body, error)
            {
                return;
            }
        }
        let is_boolean_test = is_one_of(name, &["is_ok", "is_err", "is_ok_and"]);
        let propagate = replace_call(call, PROPAGATE, "?");
        match kind {
            // A filter that is true for an error keeps the error, so nothing is dropped.
            ValueKind::EntryResult
                if name == "is_err"
                    || name == "map_or" && call.args.first().is_some_and(is_true) => {}
            ValueKind::EntryResult => {
                let help = if name == "ok" { propagate } else { FixAdvice::new(PROPAGATE) };
                let problem = "drops an entry that could not be read";
                self.report_call(DroppedEntries, call, problem, help);
            }
            _ if kind.is_sync() && name.to_string().starts_with("unwrap_or") => {
                self.report_discarded_sync(call_range(call), propagate)
            }
            ValueKind::ResolveResult if !is_boolean_test && name != "ok" => {}
            kind if kind.is_observation() => {
                let is_boolean = match strip_wrappers(&call.receiver) {
                    Expr::MethodCall(inner) => inner.method == "try_exists",
                    other => is_call_of(other, &["exists", "try_exists"]),
                };
                let subject = self.source_text(&call.receiver);
                let help = match name.to_string().as_str() {
                    _ if is_boolean && !is_boolean_test => propagate,
                    "is_ok" => match_instead(&subject, "Ok(_) => true", "false"),
                    "is_err" => match_instead(&subject, "Ok(_) => false", "true"),
                    "ok" => match_instead(&subject, "Ok(found) => Some(found)", "None"),
                    _ => match_instead(&subject, "Ok(found) => ..", ".."),
                };
                self.report_call(ErrorAsFact, call, "takes a failed observation for a fact", help);
            }
            _ => {}
        }
    }

    /// Checks an iterator adapter that drops errors, such as `entries.flatten()`. A closure that
    /// calls `ok()` is reported separately, when its body is visited.
    fn check_adapter(&mut self, call: &ExprMethodCall) {
        let drops_errors = match call.args.first() {
            None => true,
            Some(Expr::Closure(closure)) => {
                matches!((closure.inputs.first(), last_segments(&closure.body)), (Some(Pat::Ident(given)), Some((None, name))) if given.ident == *name)
            }
            Some(function) => last_segments(function).is_some_and(|(_, name)| {
                is_one_of(name, &["ok", "is_ok", "identity", "into_iter"])
            }),
        };
        match drops_errors.then(|| self.symbols.kind_of(&call.receiver)) {
            Some(ValueKind::Entries) => {
                let fix = ".collect::<Result<Vec<_>, _>>()?.into_iter()";
                let help = replace_call(call, "propagate the first error", fix);
                let problem = "drops the entries that could not be read";
                self.report_call(DroppedEntries, call, problem, help);
            }
            Some(ValueKind::ReadDirResult) => {
                let problem = "takes a directory that could not be read for an empty one";
                self.report_call(DroppedEntries, call, problem, FixAdvice::new(PROPAGATE_HELP));
            }
            _ => {}
        }
    }

    fn report_discarded_sync(&mut self, range: Range<usize>, help: FixAdvice) {
        self.report(DiscardedSync, range, "the result of a sync is discarded".to_owned(), help);
    }

    /// Checks an expression whose value is discarded. `is_explicit` is set for `let _ =` and
    /// `drop(..)`.
    pub(super) fn check_discarded(&mut self, value: &Expr, is_explicit: bool) {
        let (result, is_explicit) = match strip_wrappers(value) {
            Expr::MethodCall(call)
                if is_one_of(&call.method, &["ok", "err", "is_ok", "is_err"]) =>
            {
                (&*call.receiver, true)
            }
            Expr::MethodCall(_) | Expr::Call(_) => (value, is_explicit),
            Expr::Path(_) if is_explicit => (value, true),
            _ => return,
        };
        let kind = match strip_wrappers(result) {
            Expr::MethodCall(call)
                if call.method == "map"
                    && matches!(call.args.first(), Some(Expr::Closure(closure)) if self.symbols.kind_of(&closure.body) == ValueKind::SyncResult) =>
            {
                ValueKind::SyncResult
            }
            _ => self.symbols.kind_of(result),
        };
        if kind == ValueKind::SyncResult || kind == ValueKind::MaybeSync && is_explicit {
            let help = FixAdvice::new(format!("{PROPAGATE}: `{}?;`", self.source_text(result)));
            self.report_discarded_sync(byte_range(value), help);
        }
    }

    pub(super) fn check_let(&mut self, pattern: &Pat, init: &syn::LocalInit, kind: ValueKind) {
        let untyped = if let Pat::Type(typed) = pattern { &typed.pat } else { pattern };
        match (untyped, &init.diverge) {
            (Pat::Wild(_), _) => self.check_discarded(&init.expr, true),
            (Pat::Ident(name), _) if name.ident.to_string().starts_with('_') => {
                self.check_discarded(&init.expr, true)
            }
            (_, Some((word, other)))
                if is_ok_pattern(pattern)
                    && kind != ValueKind::OtherFsResult
                    && !kind.is_sync()
                    && swallows_error(other, None) =>
            {
                self.report_branch(kind, word.span.byte_range(), "this `else`", None);
            }
            _ => {}
        }
    }

    /// Reports the branch described by `what`, which swallows every error of a result of this
    /// `kind`.
    fn report_branch(
        &mut self,
        kind: ValueKind,
        range: Range<usize>,
        what: &str,
        fix: Option<(Range<usize>, String)>,
    ) {
        let propagate = FixAdvice::new("propagate the error with `?`");
        if kind == ValueKind::EntryResult {
            let message = format!("{what} drops an entry that could not be read");
            self.report(DroppedEntries, range, message, propagate);
        } else if kind.is_sync() {
            self.report_discarded_sync(range, propagate);
        } else if kind.is_observation() || kind == ValueKind::OtherFsResult {
            let mut text = PROPAGATE_HELP.to_owned();
            if fix.is_none() {
                text += &format!(":\n{NOT_FOUND_ARM} => ..,\nErr(error) => return Err(error),");
            }
            let message = format!("{what} takes every error for absence or success");
            self.report(WildcardError, range, message, FixAdvice { text, fix });
        }
    }

    fn check_match(&mut self, branch: &syn::ExprMatch) {
        let kind = self.symbols.kind_of(&branch.expr);
        if kind == ValueKind::Unknown {
            return;
        }
        // An arm that matches both NotFound and PermissionDenied treats an unreadable path as a
        // missing one.
        let is_too_wide = |arm: &&syn::Arm| {
            let pattern = self.source_text(&arm.pat);
            ["NotFound", "PermissionDenied"].iter().all(|kind| pattern.contains(kind))
                && !pattern.replace("matches!", "").contains('!')
                && swallows_error(&arm.body, None)
        };
        if let Some(arm) = branch.arms.iter().find(is_too_wide) {
            self.report_branch(kind, byte_range(&arm.pat), "this arm", None);
        }
        let first = branch.arms.iter().find_map(|arm| match error_coverage(&arm.pat) {
            All(error) => Some((arm, error)),
            Partial => None,
        });
        let Some((arm, error)) = first else { return };
        let matches_result =
            |arm: &syn::Arm| is_ok_pattern(&arm.pat) || self.source_text(&arm.pat).contains("Err(");
        if !swallows_error(&arm.body, error) || !branch.arms.iter().any(matches_result) {
            return;
        }
        // A sync error counts as handled if the arm yields false or binds the error, as it does to
        // log it.
        if kind.is_sync()
            && (self.source_text(&arm.body).contains("false")
                || error.is_some_and(|name| !name.to_string().starts_with('_')))
        {
            return;
        }
        // If an earlier arm has a negated guard, such as `kind() != NotFound`, it takes the real
        // errors.
        let is_guarded = |earlier: &syn::Arm| matches!(&earlier.pat, Pat::Guard(guarded) if !is_ok_pattern(&guarded.pat) && self.source_text(&guarded.guard).contains(['!']));
        if branch.arms.iter().take_while(|earlier| !std::ptr::eq(*earlier, arm)).any(is_guarded) {
            return;
        }
        let (range, body) = (byte_range(&arm.pat), self.source_text(&arm.body));
        let indent =
            self.text[..range.start].rsplit('\n').next().filter(|before| before.trim().is_empty());
        let mut fix = None;
        if let (Some(indent), None) = (indent, error)
            && body.len() < 60
            && body != "_"
        {
            let mut arms =
                format!("{NOT_FOUND_ARM} => {body},\n{indent}Err(error) => return Err(error)");
            if !matches!(&arm.pat, Pat::TupleStruct(_)) {
                arms = format!("Ok(_) => {body},\n{indent}{arms}");
            }
            fix = Some((range.start..byte_range(&arm.body).end, arms));
        }
        self.report_branch(kind, range, "this arm", fix);
    }

    fn check_if_let(&mut self, branch: &syn::ExprIf) {
        for let_expr in let_expressions(&branch.cond) {
            let kind = self.symbols.kind_of(&let_expr.expr);
            let other = branch.else_branch.as_ref().map(|(_, other)| &**other);
            let is_swallowed = if is_ok_pattern(&let_expr.pat) {
                (kind.is_observation() || kind == ValueKind::EntryResult)
                    && other.is_none_or(|other| swallows_error(other, None))
            } else {
                matches!(error_coverage(&let_expr.pat), All(None))
                    && kind.is_observation()
                    && !ends_in_error(&branch.then_branch)
            };
            if is_swallowed {
                self.report_branch(kind, byte_range(&let_expr.pat), "this `if let`", None);
            }
        }
    }

    /// Checks `matches!(subject, pattern)`.
    pub(super) fn check_matches_macro(&mut self, subject: &Expr, pattern: &Pat, is_guarded: bool) {
        if self.symbols.kind_of(subject).is_observation()
            && (is_ok_pattern(pattern) || !is_guarded && matches!(error_coverage(pattern), All(_)))
        {
            let message = "`matches!` takes a failed observation for a fact".to_owned();
            self.report(ErrorAsFact, byte_range(pattern), message, FixAdvice::new(PROPAGATE_HELP));
        }
    }
}
