//! Walks a file outside its tests, keeps the names in scope, and applies the rules.

mod rules;

use std::path::PathBuf;

use proc_macro2::{Delimiter, Span, TokenStream, TokenTree};
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::{Attribute, Block, Expr, FnArg, Ident, Meta, Pat, Stmt, Token};

use super::files::Module;
use super::finding::Fault;
use super::meaning::{Meaning, Names, is_among};
use super::outcome::passes_on;

#[derive(Default)]
pub(super) struct Seen {
    pub(super) faults: Vec<Fault>,
    pub(super) modules: Vec<Module>,
    /// The first and last token of each piece of test code.
    pub(super) tests: Vec<[Span; 2]>,
}

pub(super) fn visit(file: &syn::File, text: &str) -> Seen {
    let mut visitor = Visitor {
        text,
        seen: Seen::default(),
        names: Names::default(),
        function: None,
        statement: None,
        inline: PathBuf::new(),
        is_test: false,
        handled: Vec::new(),
    };
    visitor.names.declare(&file.items);
    visitor.unless_test(&file.attrs, file, |visitor| visit::visit_file(visitor, file));
    visitor.seen
}

struct Visitor<'a> {
    text: &'a str,
    seen: Seen,
    names: Names,
    function: Option<Ident>,
    /// The first token of the statement or the arm that is being read.
    statement: Option<Span>,
    /// The inline modules that are open.
    inline: PathBuf,
    /// Test code is walked only for the modules that it declares.
    is_test: bool,
    /// Calls such as `exists()` whose value is used as a result, so that they are not the standard ones.
    handled: Vec<*const syn::ExprMethodCall>,
}

/// Whether `condition` can hold only in a test build.
fn needs_test(condition: &Meta) -> bool {
    let Meta::List(list) = condition else { return condition.path().is_ident("test") };
    let Ok(parts) = list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated) else {
        return false;
    };
    match () {
        () if list.path.is_ident("cfg") || list.path.is_ident("all") => {
            parts.iter().any(needs_test)
        }
        () => list.path.is_ident("any") && !parts.is_empty() && parts.iter().all(needs_test),
    }
}

fn is_test(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        let is_marked =
            attribute.path().segments.last().is_some_and(|last| {
                is_among(&last.ident, &["test", "rstest", "test_case", "bench"])
            });
        is_marked || attribute.path().is_ident("cfg") && needs_test(&attribute.meta)
    })
}

/// Where `expr` starts, found without printing all of it.
fn start_of(mut expr: &Expr) -> Option<Span> {
    loop {
        expr = match expr {
            Expr::MethodCall(call) => &call.receiver,
            Expr::Call(call) => &call.func,
            Expr::Field(field) => &field.base,
            Expr::Try(inner) => &inner.expr,
            Expr::Await(inner) => &inner.base,
            Expr::Binary(both) => &both.left,
            Expr::Assign(both) => &both.left,
            Expr::Path(path) => return path.path.segments.first().map(|first| first.ident.span()),
            Expr::If(choice) => return Some(choice.if_token.span),
            Expr::Match(choice) => return Some(choice.match_token.span),
            Expr::ForLoop(each) => return Some(each.for_token.span),
            Expr::While(each) => return Some(each.while_token.span),
            Expr::Return(exit) => return Some(exit.return_token.span),
            _ => return None,
        };
    }
}

impl Visitor<'_> {
    fn scoped(&mut self, walk: impl FnOnce(&mut Self)) {
        let depth = self.names.depth();
        walk(self);
        self.names.leave(depth);
    }

    fn unless_test(
        &mut self,
        attributes: &[Attribute],
        whole: &impl Spanned,
        walk: impl FnOnce(&mut Self),
    ) {
        let was_test = self.is_test;
        if !was_test && is_test(attributes) {
            self.is_test = true;
            if super::exceptions::are_in(self.text) {
                self.seen.tests.push([whole.span(); 2]);
            }
        }
        walk(self);
        self.is_test = was_test;
    }

    fn function(&mut self, attributes: &[Attribute], signature: &syn::Signature, body: &Block) {
        self.unless_test(attributes, body, |this| {
            let outer = this.function.replace(signature.ident.clone());
            this.scoped(|this| {
                for input in &signature.inputs {
                    if let FnArg::Typed(typed) = input {
                        this.names.bind(&typed.pat, super::meaning::of_type(&typed.ty));
                    }
                }
                this.visit_block(body);
            });
            this.function = outer;
        });
    }

    fn statements(&mut self, all: &[Stmt]) {
        self.scoped(|this| {
            for (at, statement) in all.iter().enumerate() {
                this.visit_stmt(statement);
                // A result that is passed on in the end may be looked at freely before that.
                if let Stmt::Local(syn::Local {
                    pat: pattern @ Pat::Ident(name),
                    init: Some(init),
                    ..
                }) = statement
                    && this.names.of(&init.expr).is_observation()
                    && all[at + 1..].iter().take(50).any(|later| passes_on(later, &name.ident))
                {
                    this.names.bind(pattern, Meaning::Unknown);
                }
            }
        });
    }

    /// Reads what it can of a macro's `tokens`: all as arguments or statements, or else each block in them.
    fn tokens(&mut self, tokens: TokenStream) {
        if let Ok(arguments) =
            Punctuated::<Expr, Token![,]>::parse_terminated.parse2(tokens.clone())
        {
            arguments.iter().for_each(|argument| self.visit_expr(argument));
        } else if let Ok(statements) = Block::parse_within.parse2(tokens.clone()) {
            self.statements(&statements);
        } else {
            for token in tokens {
                if let TokenTree::Group(group) = token
                    && group.delimiter() == Delimiter::Brace
                {
                    self.tokens(group.stream());
                }
            }
        }
    }

    /// Walks `expr`, and if it is a closure, with a first parameter that has `meaning`.
    fn argument(&mut self, expr: &Expr, meaning: Meaning) {
        let Expr::Closure(closure) = expr else { return self.visit_expr(expr) };
        self.scoped(|this| {
            let meanings = [meaning].into_iter().chain(std::iter::repeat(Meaning::Unknown));
            closure
                .inputs
                .iter()
                .zip(meanings)
                .for_each(|(input, meaning)| this.names.bind(input, meaning));
            this.visit_expr(&closure.body);
        });
    }
}

impl<'ast> Visit<'ast> for Visitor<'_> {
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
        self.unless_test(attributes, item, |this| visit::visit_item(this, item));
    }

    fn visit_item_mod(&mut self, module: &'ast syn::ItemMod) {
        let named = module.attrs.iter().find_map(|attribute| match &attribute.meta {
            Meta::NameValue(syn::MetaNameValue {
                path,
                value: Expr::Lit(syn::ExprLit { lit: syn::Lit::Str(text), .. }),
                ..
            }) if path.is_ident("path") => Some(text.value()),
            _ => None,
        });
        let has_path = named.is_some();
        let path = self
            .inline
            .join(named.unwrap_or_else(|| syn::ext::IdentExt::unraw(&module.ident).to_string()));
        let Some((_, items)) = &module.content else {
            return self.seen.modules.push(Module { path, has_path, is_test: self.is_test });
        };
        let outer = std::mem::replace(&mut self.inline, path);
        items.iter().for_each(|item| self.visit_item(item));
        self.inline = outer;
    }

    fn visit_item_fn(&mut self, item: &'ast syn::ItemFn) {
        self.function(&item.attrs, &item.sig, &item.block);
    }

    fn visit_impl_item_fn(&mut self, item: &'ast syn::ImplItemFn) {
        self.function(&item.attrs, &item.sig, &item.block);
    }

    fn visit_trait_item_fn(&mut self, item: &'ast syn::TraitItemFn) {
        item.default.iter().for_each(|body| self.function(&item.attrs, &item.sig, body));
    }

    fn visit_block(&mut self, block: &'ast Block) {
        if !self.is_test {
            let outer = self.statement;
            self.statements(&block.stmts);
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
        self.unless_test(attributes, statement, |this| {
            if let Stmt::Expr(expr, Some(_)) = statement {
                this.dropped(expr, false);
            }
            visit::visit_stmt(this, statement);
        });
    }

    fn visit_local(&mut self, local: &'ast syn::Local) {
        let Some(init) = &local.init else { return self.names.bind(&local.pat, Meaning::Unknown) };
        let meaning = self.names.of(&init.expr);
        self.binding(&local.pat, init, meaning);
        visit::visit_local_init(self, init);
        self.names.bind(&local.pat, meaning);
    }

    fn visit_expr(&mut self, expr: &'ast Expr) {
        if !self.is_test {
            self.expression(expr);
            visit::visit_expr(self, expr);
        }
    }

    fn visit_expr_method_call(&mut self, call: &'ast syn::ExprMethodCall) {
        self.visit_expr(&call.receiver);
        let has_closure = call.args.iter().any(|argument| matches!(argument, Expr::Closure(_)));
        let given = match if has_closure { self.names.of(&call.receiver) } else { Meaning::Unknown }
        {
            Meaning::Entries if call.method != "filter_entry" => Meaning::Entry,
            Meaning::Paths if call.method != "fold" => Meaning::Path,
            result
                if is_among(
                    &call.method,
                    &["map", "and_then", "is_ok_and", "map_or", "is_some_and", "filter"],
                ) =>
            {
                result.unwrapped()
            }
            _ => Meaning::Unknown,
        };
        call.args.iter().for_each(|argument| self.argument(argument, given));
    }

    fn visit_expr_closure(&mut self, closure: &'ast syn::ExprClosure) {
        self.scoped(|this| {
            closure.inputs.iter().for_each(|input| this.names.bind(input, Meaning::Unknown));
            this.visit_expr(&closure.body);
        });
    }

    fn visit_expr_let(&mut self, test: &'ast syn::ExprLet) {
        self.visit_expr(&test.expr);
        self.names.bind(&test.pat, self.names.of(&test.expr));
    }

    fn visit_expr_if(&mut self, choice: &'ast syn::ExprIf) {
        self.scoped(|this| {
            this.visit_expr(&choice.cond);
            this.visit_block(&choice.then_branch);
        });
        choice.else_branch.iter().for_each(|(_, other)| self.visit_expr(other));
    }

    fn visit_expr_while(&mut self, each: &'ast syn::ExprWhile) {
        self.scoped(|this| visit::visit_expr_while(this, each));
    }

    fn visit_expr_for_loop(&mut self, each: &'ast syn::ExprForLoop) {
        self.visit_expr(&each.expr);
        let item = match self.names.of(&each.expr) {
            Meaning::Entries => Meaning::Entry,
            Meaning::Paths => Meaning::Path,
            _ => Meaning::Unknown,
        };
        self.scoped(|this| {
            this.names.bind(&each.pat, item);
            this.visit_block(&each.body);
        });
    }

    fn visit_expr_match(&mut self, choice: &'ast syn::ExprMatch) {
        self.visit_expr(&choice.expr);
        let meaning = self.names.of(&choice.expr);
        for arm in choice.arms.iter().filter(|arm| !is_test(&arm.attrs)) {
            self.scoped(|this| {
                this.names.bind(&arm.pat, meaning);
                if let Pat::Guard(guarded) = &arm.pat {
                    this.visit_expr(&guarded.guard);
                }
                this.visit_expr(&arm.body);
            });
        }
    }

    fn visit_macro(&mut self, call: &'ast syn::Macro) {
        if self.is_test
            || is_among(
                &call.path.segments[call.path.segments.len() - 1].ident,
                &["macro_rules", "quote", "stringify"],
            )
            || !rules::may_concern(call, self.text)
        {
            return;
        }
        if call.path.is_ident("matches") {
            let both = |input: syn::parse::ParseStream<'_>| {
                let (subject, _, pattern): (Expr, Token![,], Pat) =
                    (input.parse()?, input.parse()?, Pat::parse_multi_with_leading_vert(input)?);
                let guard: Option<Expr> =
                    input.parse::<Option<Token![if]>>()?.map(|_| input.parse()).transpose()?;
                input.parse::<Option<Token![,]>>().map(|_| (subject, pattern, guard))
            };
            if let Ok((subject, pattern, guard)) = call.parse_body_with(both) {
                self.matching(&subject, &pattern, guard.is_some());
                self.scoped(|this| {
                    this.visit_expr(&subject);
                    this.names.bind(&pattern, this.names.of(&subject));
                    guard.iter().for_each(|guard| this.visit_expr(guard));
                });
            }
        } else {
            self.tokens(call.tokens.clone());
        }
    }
}
