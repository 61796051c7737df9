//! Walks a file's syntax tree, tracks the names in scope, and applies the lint's rules outside test
//! code.

mod rules;

use std::ops::Range;
use std::path::PathBuf;

use proc_macro2::{Delimiter, Span, TokenStream, TokenTree};
use syn::ext::IdentExt;
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::{Attribute, Block, Expr, FnArg, Ident, Meta, Pat, Stmt, Token};

use super::files::ModuleDeclaration;
use super::finding::RuleViolation;
use super::handling::{is_macro_in, propagates};
use super::infer::{SymbolTable, ValueKind, ends_with_one_of, is_one_of};

/// What one walk over a Rust file's syntax tree collected.
#[derive(Default)]
pub(super) struct LintWalkResult {
    pub(super) violations: Vec<RuleViolation>,
    pub(super) modules: Vec<ModuleDeclaration>,
    /// The byte range of each piece of test code. It is empty if the file has no exceptions.
    pub(super) tests: Vec<Range<usize>>,
}

pub(super) fn visit(file: &syn::File, text: &str, has_exceptions: bool) -> LintWalkResult {
    let mut visitor = LintVisitor { text, has_exceptions, ..LintVisitor::default() };
    visitor.symbols.declare(&file.items);
    visitor.with_attributes(&file.attrs, file, |visitor| visit::visit_file(visitor, file));
    visitor.result
}

/// The syntax visitor that applies the lint's rules to one file.
#[derive(Default)]
struct LintVisitor<'a> {
    text: &'a str,
    has_exceptions: bool,
    result: LintWalkResult,
    symbols: SymbolTable,
    function: Option<Ident>,
    /// The first token of the statement that is being visited.
    statement: Option<Span>,
    /// The path of the enclosing inline modules.
    module_path: PathBuf,
    /// Whether the walk is inside test code, where it only collects module declarations.
    is_test: bool,
    /// Calls such as `exists()` whose value is used as a `Result`, so they cannot be the methods of
    /// `Path`.
    fallible_calls: Vec<*const syn::ExprMethodCall>,
}

/// Whether the `cfg` predicate `condition` can hold only in a test build.
fn is_test_only(condition: &Meta) -> bool {
    let Meta::List(list) = condition else { return condition.path().is_ident("test") };
    let Ok(parts) = list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated) else {
        return false;
    };
    if list.path.is_ident("cfg") || list.path.is_ident("all") {
        return parts.iter().any(is_test_only);
    }
    list.path.is_ident("any") && !parts.is_empty() && parts.iter().all(is_test_only)
}

fn is_test(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        let markers = ["test", "rstest", "test_case", "bench"];
        let is_marked = ends_with_one_of(attribute.path(), &markers);
        is_marked || attribute.path().is_ident("cfg") && is_test_only(&attribute.meta)
    })
}

/// The value of `attribute`, if it is `#[path = ".."]`.
fn path_attribute(attribute: &Attribute) -> Option<String> {
    let Meta::NameValue(pair) = &attribute.meta else { return None };
    let Expr::Lit(syn::ExprLit { lit: syn::Lit::Str(text), .. }) = &pair.value else { return None };
    pair.path.is_ident("path").then(|| text.value())
}

/// The first token of `expr`. This avoids `Spanned::span`, which converts the whole expression to
/// tokens.
fn start_of(mut expr: &Expr) -> Option<Span> {
    loop {
        expr = match expr {
            Expr::MethodCall(call) => &call.receiver,
            Expr::Call(call) => &call.func,
            Expr::Field(field) => &field.base,
            Expr::Try(inner) => &inner.expr,
            Expr::Await(inner) => &inner.base,
            Expr::Binary(binary) => &binary.left,
            Expr::Assign(binary) => &binary.left,
            Expr::Path(path) => return path.path.segments.first().map(|first| first.ident.span()),
            Expr::If(branch) => return Some(branch.if_token.span),
            Expr::Match(branch) => return Some(branch.match_token.span),
            Expr::ForLoop(looped) => return Some(looped.for_token.span),
            Expr::While(looped) => return Some(looped.while_token.span),
            Expr::Return(exit) => return Some(exit.return_token.span),
            _ => return None,
        };
    }
}

impl LintVisitor<'_> {
    fn scoped(&mut self, walk: impl FnOnce(&mut Self)) {
        let depth = self.symbols.depth();
        walk(self);
        self.symbols.leave(depth);
    }

    /// Runs `walk`, treating what it visits as test code if `attributes` mark it so.
    fn with_attributes(
        &mut self,
        attributes: &[Attribute],
        whole: &impl Spanned,
        walk: impl FnOnce(&mut Self),
    ) {
        let was_test = self.is_test;
        if !was_test && is_test(attributes) {
            self.is_test = true;
            if self.has_exceptions {
                self.result.tests.push(whole.span().byte_range());
            }
        }
        walk(self);
        self.is_test = was_test;
    }

    fn function(&mut self, attributes: &[Attribute], signature: &syn::Signature, body: &Block) {
        self.with_attributes(attributes, body, |this| {
            let outer = this.function.replace(signature.ident.clone());
            this.scoped(|this| {
                for input in &signature.inputs {
                    if let FnArg::Typed(typed) = input {
                        this.symbols.bind(&typed.pat, super::infer::kind_of_type(&typed.ty));
                    }
                }
                this.visit_block(body);
            });
            this.function = outer;
        });
    }

    fn visit_statements(&mut self, all: &[Stmt]) {
        self.scoped(|this| {
            for (index, statement) in all.iter().enumerate() {
                this.visit_stmt(statement);
                // A result that is eventually returned to the caller may be inspected freely before
                // that.
                if let Stmt::Local(syn::Local { pat: pattern, init: Some(init), .. }) = statement
                    && let Pat::Ident(name) = pattern
                    && this.symbols.kind_of(&init.expr).is_observation()
                    && all[index + 1..].iter().take(50).any(|later| propagates(later, &name.ident))
                {
                    this.symbols.bind(pattern, ValueKind::Unknown);
                }
            }
        });
    }

    /// Visits as much of a macro's `tokens` as parses: as arguments, as statements, or else block
    /// by block.
    fn visit_macro_tokens(&mut self, tokens: TokenStream) {
        if let Ok(arguments) =
            Punctuated::<Expr, Token![,]>::parse_terminated.parse2(tokens.clone())
        {
            arguments.iter().for_each(|argument| self.visit_expr(argument));
        } else if let Ok(statements) = Block::parse_within.parse2(tokens.clone()) {
            self.visit_statements(&statements);
        } else {
            for token in tokens {
                if let TokenTree::Group(group) = token
                    && group.delimiter() == Delimiter::Brace
                {
                    self.visit_macro_tokens(group.stream());
                }
            }
        }
    }

    /// Visits a closure whose first parameter has the given `kind`.
    fn visit_closure(&mut self, closure: &syn::ExprClosure, kind: ValueKind) {
        self.scoped(|this| {
            let kinds = [kind].into_iter().chain(std::iter::repeat(ValueKind::Unknown));
            for (input, kind) in closure.inputs.iter().zip(kinds) {
                this.symbols.bind(input, kind);
            }
            this.visit_expr(&closure.body);
        });
    }
}

impl<'ast> Visit<'ast> for LintVisitor<'_> {
    fn visit_attribute(&mut self, _: &'ast Attribute) {}

    fn visit_type(&mut self, _: &'ast syn::Type) {}

    fn visit_item(&mut self, item: &'ast syn::Item) {
        let attributes = match item {
            syn::Item::Mod(item) => &item.attrs[..],
            syn::Item::Impl(item) => &item.attrs,
            syn::Item::Trait(item) => &item.attrs,
            syn::Item::Macro(item) => &item.attrs,
            syn::Item::Const(item) => &item.attrs,
            syn::Item::Static(item) => &item.attrs,
            _ => &[],
        };
        self.with_attributes(attributes, item, |this| visit::visit_item(this, item));
    }

    fn visit_item_mod(&mut self, module: &'ast syn::ItemMod) {
        let named = module.attrs.iter().find_map(path_attribute);
        let has_path = named.is_some();
        let name = named.unwrap_or_else(|| module.ident.unraw().to_string());
        let path = self.module_path.join(name);
        let Some((_, items)) = &module.content else {
            let declaration = ModuleDeclaration { path, has_path, is_test: self.is_test };
            return self.result.modules.push(declaration);
        };
        let outer = std::mem::replace(&mut self.module_path, path);
        items.iter().for_each(|item| self.visit_item(item));
        self.module_path = outer;
    }

    fn visit_item_fn(&mut self, item: &'ast syn::ItemFn) {
        self.function(&item.attrs, &item.sig, &item.block);
    }

    fn visit_impl_item_fn(&mut self, item: &'ast syn::ImplItemFn) {
        self.function(&item.attrs, &item.sig, &item.block);
    }

    fn visit_trait_item_fn(&mut self, item: &'ast syn::TraitItemFn) {
        if let Some(body) = &item.default {
            self.function(&item.attrs, &item.sig, body);
        }
    }

    fn visit_block(&mut self, block: &'ast Block) {
        if !self.is_test {
            let outer = self.statement;
            self.visit_statements(&block.stmts);
            self.statement = outer;
        }
    }

    fn visit_stmt(&mut self, statement: &'ast Stmt) {
        let (attributes, start): (&[Attribute], _) = match statement {
            Stmt::Local(local) => (&local.attrs, Some(local.let_token.span)),
            Stmt::Macro(call) => (&call.attrs, Some(call.mac.bang_token.span)),
            Stmt::Expr(Expr::Block(inner), _) => (&inner.attrs, None),
            Stmt::Expr(Expr::If(inner), _) => (&inner.attrs, Some(inner.if_token.span)),
            Stmt::Expr(expr @ Expr::MethodCall(inner), _) => (&inner.attrs, start_of(expr)),
            Stmt::Expr(expr, _) => (&[], start_of(expr)),
            Stmt::Item(_) => (&[], None),
        };
        self.statement = start;
        self.with_attributes(attributes, statement, |this| {
            if let Stmt::Expr(expr, Some(_)) = statement {
                this.check_discarded(expr, false);
            }
            visit::visit_stmt(this, statement);
        });
    }

    fn visit_local(&mut self, local: &'ast syn::Local) {
        let Some(init) = &local.init else {
            return self.symbols.bind(&local.pat, ValueKind::Unknown);
        };
        let kind = self.symbols.kind_of(&init.expr);
        self.check_let(&local.pat, init, kind);
        visit::visit_local_init(self, init);
        self.symbols.bind(&local.pat, kind);
    }

    fn visit_expr(&mut self, expr: &'ast Expr) {
        if !self.is_test {
            self.check_expression(expr);
            visit::visit_expr(self, expr);
        }
    }

    fn visit_expr_method_call(&mut self, call: &'ast syn::ExprMethodCall) {
        self.visit_expr(&call.receiver);
        let has_closure = call.args.iter().any(|argument| matches!(argument, Expr::Closure(_)));
        let unwrapping = ["map", "and_then", "is_ok_and", "map_or", "is_some_and", "filter"];
        let receiver =
            if has_closure { self.symbols.kind_of(&call.receiver) } else { ValueKind::Unknown };
        let parameter_kind = match receiver {
            ValueKind::Entries if call.method != "filter_entry" => ValueKind::EntryResult,
            ValueKind::Paths if call.method != "fold" => ValueKind::Path,
            result if is_one_of(&call.method, &unwrapping) => result.unwrapped(),
            _ => ValueKind::Unknown,
        };
        for argument in &call.args {
            match argument {
                Expr::Closure(closure) => self.visit_closure(closure, parameter_kind),
                other => self.visit_expr(other),
            }
        }
    }

    fn visit_expr_closure(&mut self, closure: &'ast syn::ExprClosure) {
        self.visit_closure(closure, ValueKind::Unknown);
    }

    fn visit_expr_let(&mut self, let_expr: &'ast syn::ExprLet) {
        self.visit_expr(&let_expr.expr);
        self.symbols.bind(&let_expr.pat, self.symbols.kind_of(&let_expr.expr));
    }

    fn visit_expr_if(&mut self, branch: &'ast syn::ExprIf) {
        self.scoped(|this| {
            this.visit_expr(&branch.cond);
            this.visit_block(&branch.then_branch);
        });
        if let Some((_, other)) = &branch.else_branch {
            self.visit_expr(other);
        }
    }

    fn visit_expr_while(&mut self, looped: &'ast syn::ExprWhile) {
        self.scoped(|this| visit::visit_expr_while(this, looped));
    }

    fn visit_expr_for_loop(&mut self, looped: &'ast syn::ExprForLoop) {
        self.visit_expr(&looped.expr);
        let item = match self.symbols.kind_of(&looped.expr) {
            ValueKind::Entries => ValueKind::EntryResult,
            ValueKind::Paths => ValueKind::Path,
            _ => ValueKind::Unknown,
        };
        self.scoped(|this| {
            this.symbols.bind(&looped.pat, item);
            this.visit_block(&looped.body);
        });
    }

    fn visit_expr_match(&mut self, branch: &'ast syn::ExprMatch) {
        self.visit_expr(&branch.expr);
        let kind = self.symbols.kind_of(&branch.expr);
        for arm in branch.arms.iter().filter(|arm| !is_test(&arm.attrs)) {
            self.scoped(|this| {
                this.symbols.bind(&arm.pat, kind);
                if let Pat::Guard(guarded) = &arm.pat {
                    this.visit_expr(&guarded.guard);
                }
                this.visit_expr(&arm.body);
            });
        }
    }

    fn visit_macro(&mut self, call: &'ast syn::Macro) {
        let is_template = is_macro_in(call, &["macro_rules", "quote", "stringify"]);
        if self.is_test || is_template || !rules::is_worth_parsing(call, self.text) {
            return;
        }
        if call.path.is_ident("matches") {
            let parse_arguments = |input: syn::parse::ParseStream<'_>| {
                let (subject, _, pattern): (Expr, Token![,], Pat) =
                    (input.parse()?, input.parse()?, Pat::parse_multi_with_leading_vert(input)?);
                let guard: Option<Expr> =
                    input.parse::<Option<Token![if]>>()?.map(|_| input.parse()).transpose()?;
                input.parse::<Option<Token![,]>>().map(|_| (subject, pattern, guard))
            };
            if let Ok((subject, pattern, guard)) = call.parse_body_with(parse_arguments) {
                self.check_matches_macro(&subject, &pattern, guard.is_some());
                self.scoped(|this| {
                    this.visit_expr(&subject);
                    this.symbols.bind(&pattern, this.symbols.kind_of(&subject));
                    if let Some(guard) = &guard {
                        this.visit_expr(guard);
                    }
                });
            }
        } else {
            self.visit_macro_tokens(call.tokens.clone());
        }
    }
}
