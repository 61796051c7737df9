//! Infers what kind of value an expression has, such as a path or the result of a filesystem call.
//! The inference uses only syntax and the names in scope.

use std::collections::HashMap;

use syn::{
    Expr, ExprCall, ExprMethodCall, GenericArgument, Ident, Item, Member, Pat, PathArguments,
    ReturnType, Stmt, Type, UseTree,
};

use self::ValueKind::{
    DirEntry, Entries, EntryResult, Filesystem, MaybeSync, Metadata, OtherFsResult, Paths,
    QueryResult, ReadDirOption, ReadDirResult, ResolveResult, SyncResult, Unknown,
};

/// Calls that query a path, and are distinctive enough to be recognised by name alone.
const QUERIES: [&str; 12] = [
    "metadata",
    "symlink_metadata",
    "try_exists",
    "read_link",
    "stat",
    "lstat",
    "fstat",
    "statx",
    "statat",
    "fstatat",
    "faccessat",
    "accessat",
];
/// Calls that return a path. Falling back to another path on an error asserts nothing false.
const RESOLVERS: [&str; 2] = ["canonicalize", "read_link"];
/// Calls that fail for a missing path. Their names are common, so they count only when they are
/// known to be filesystem calls.
const READERS: [&str; 11] = [
    "exists",
    "access",
    "open",
    "read",
    "read_to_string",
    "read_file",
    "open_file",
    "open_read",
    "open_dir",
    "canonicalize",
    "file_len",
];
/// Sync calls that are known to return a result that must be checked.
const SYNCS: [&str; 10] = [
    "sync_all",
    "sync_data",
    "fsync",
    "fdatasync",
    "syncfs",
    "msync",
    "sync_file_range",
    "fcntl_fullfsync",
    "full_fsync",
    "FlushFileBuffers",
];
const PATH_MAKERS: [&str; 7] =
    ["path", "to_path_buf", "as_path", "with_extension", "with_file_name", "into_path", "parent"];
/// Methods that pass on a result's error, or an iterator's items, without dropping any.
const PASS_THROUGH: [&str; 13] = [
    "map_err",
    "inspect_err",
    "inspect",
    "as_ref",
    "as_mut",
    "context",
    "with_context",
    "clone",
    "to_owned",
    "by_ref",
    "peekable",
    "fuse",
    "as_deref",
];
const WALK_OPTIONS: [&str; 14] = [
    "into_iter",
    "min_depth",
    "max_depth",
    "follow_links",
    "same_file_system",
    "contents_first",
    "sort_by",
    "sort_by_key",
    "sort_by_file_name",
    "filter_entry",
    "take",
    "skip",
    "chain",
    "iter",
];

/// The kind of value that a Rust expression is inferred to have, as far as the lint cares.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum ValueKind {
    #[default]
    Unknown,
    Path,
    /// A collection of paths, or an iterator over one.
    Paths,
    /// Metadata or a file type, whose `is_dir` cannot fail.
    Metadata,
    /// An object that has filesystem methods, such as a VFS.
    Filesystem,
    /// The result of a call that queries or reads a path, such as `metadata`.
    QueryResult,
    /// The result of a call that resolves a path, such as `canonicalize`.
    ResolveResult,
    /// The result of any other filesystem call.
    OtherFsResult,
    /// The result of `read_dir`.
    ReadDirResult,
    /// The `Option` from `read_dir(..).ok()`, whose dropped error has already been reported.
    ReadDirOption,
    /// An iterator over directory entries, each wrapped in a `Result`.
    Entries,
    /// One directory entry, wrapped in a `Result`.
    EntryResult,
    /// A directory entry that was read successfully.
    DirEntry,
    /// The result of a sync call, such as `sync_all`.
    SyncResult,
    /// The return value of a call whose name only suggests a sync. It may be `()`.
    MaybeSync,
}

impl ValueKind {
    /// The kind of the value inside this result's `Ok`.
    pub(super) fn unwrapped(self) -> Self {
        match self {
            Self::ReadDirResult | Self::ReadDirOption => Self::Entries,
            Self::EntryResult => Self::DirEntry,
            Self::QueryResult => Self::Metadata,
            Self::ResolveResult | Self::Path => Self::Path,
            _ => Self::Unknown,
        }
    }

    pub(super) fn is_sync(self) -> bool {
        matches!(self, Self::SyncResult | Self::MaybeSync)
    }

    /// Whether this is the result of looking at the filesystem, whose error could be mistaken for
    /// absence.
    pub(super) fn is_observation(self) -> bool {
        matches!(self, Self::QueryResult | Self::ResolveResult | Self::ReadDirResult)
    }
}

pub(super) fn is_one_of(name: &Ident, names: &[&str]) -> bool {
    names.iter().any(|known| name == known)
}

/// Whether the last segment of `path` is one of `names`.
pub(super) fn ends_with_one_of(path: &syn::Path, names: &[&str]) -> bool {
    path.segments.last().is_some_and(|last| is_one_of(&last.ident, names))
}

/// Strips parentheses, borrows, `.await` and single-expression blocks from `expr`.
pub(super) fn strip_wrappers(mut expr: &Expr) -> &Expr {
    loop {
        expr = match expr {
            Expr::Paren(inner) => &inner.expr,
            Expr::Group(inner) => &inner.expr,
            Expr::Reference(inner) => &inner.expr,
            Expr::Await(inner) => &inner.base,
            Expr::Block(syn::ExprBlock { block, .. })
            | Expr::Unsafe(syn::ExprUnsafe { block, .. }) => match &block.stmts[..] {
                [Stmt::Expr(inner, None)] => inner,
                _ => return expr,
            },
            _ => return expr,
        };
    }
}

/// The last two segments of a path expression: `fs` and `metadata` for `std::fs::metadata`.
pub(super) fn last_segments(expr: &Expr) -> Option<(Option<&Ident>, &Ident)> {
    let Expr::Path(path) = strip_wrappers(expr) else { return None };
    let mut parts = path.path.segments.iter().rev().map(|segment| &segment.ident);
    parts.next().map(|last| (parts.next(), last))
}

/// Whether `expr` calls a function that has one of `names`.
pub(super) fn is_call_of(expr: &Expr, names: &[&str]) -> bool {
    let Expr::Call(call) = expr else { return false };
    last_segments(&call.func).is_some_and(|(_, name)| is_one_of(name, names))
}

pub(super) fn kind_of_type(ty: &Type) -> ValueKind {
    let kind_of_path = |path: &syn::Path| {
        let Some(last) = path.segments.last() else { return Unknown };
        let inner = match &last.arguments {
            PathArguments::AngleBracketed(all) => all.args.iter().find_map(|argument| {
                if let GenericArgument::Type(ty) = argument { Some(kind_of_type(ty)) } else { None }
            }),
            _ => None,
        };
        let name = last.ident.to_string();
        let is_filesystem =
            ["Fs", "FS", "Vfs", "FileSystem", "Filesystem"].iter().any(|end| name.ends_with(end));
        match (name.as_str(), inner.unwrap_or_default()) {
            ("Path" | "PathBuf" | "Utf8Path" | "Utf8PathBuf", _) => ValueKind::Path,
            ("Metadata" | "FileType", _) => Metadata,
            ("Vec" | "VecDeque" | "BTreeSet" | "HashSet", ValueKind::Path) => Paths,
            ("ReadDir", _) => Entries,
            ("DirEntry", _) => DirEntry,
            ("Result", DirEntry) => EntryResult,
            ("Result", Metadata) => QueryResult,
            ("Result", Entries) => ReadDirResult,
            ("Arc" | "Rc" | "Box" | "Cow" | "AsRef", inner)
            | ("Option", inner @ ValueKind::Path) => inner,
            _ if is_filesystem => Filesystem,
            _ => Unknown,
        }
    };
    match ty {
        Type::Reference(inner) => kind_of_type(&inner.elem),
        Type::Paren(inner) => kind_of_type(&inner.elem),
        Type::Slice(inner) if kind_of_type(&inner.elem) == ValueKind::Path => Paths,
        Type::Path(ty) => kind_of_path(&ty.path),
        Type::TraitObject(syn::TypeTraitObject { bounds, .. })
        | Type::ImplTrait(syn::TypeImplTrait { bounds, .. }) => match bounds.first() {
            Some(syn::TypeParamBound::Trait(bound)) => kind_of_path(&bound.path),
            _ => Unknown,
        },
        _ => Unknown,
    }
}

/// The kind that a name such as `log_path` suggests, when nothing else is known about the value.
fn kind_of_name(name: &str) -> ValueKind {
    match name.rsplit('_').next() {
        Some("path" | "dir" | "directory") => ValueKind::Path,
        Some("paths" | "dirs") => Paths,
        Some("fs" | "vfs" | "filesystem") => Filesystem,
        _ => Unknown,
    }
}

fn sync_kind(name: &str) -> ValueKind {
    if SYNCS.contains(&name) {
        return SyncResult;
    }
    let mentions_storage = |rest: &str| {
        ["dir", "parent", "file", "wal", "disk"].iter().any(|word| rest.contains(word))
    };
    let sounds_like_sync = name == "sync"
        || name.starts_with("fsync_")
        || name.strip_prefix("sync_").is_some_and(mentions_storage);
    if sounds_like_sync { MaybeSync } else { Unknown }
}

/// The inferred kinds of the locals, fields and functions that are in scope.
#[derive(Default)]
pub(super) struct SymbolTable {
    /// The kind of the innermost binding of each local name.
    locals: HashMap<Ident, ValueKind>,
    /// Each binding in order, with the kind that it shadows, so that a scope can be unwound.
    bound: Vec<(Ident, Option<ValueKind>)>,
    /// The keys are strings, because an `Ident` is formatted again each time that it is hashed.
    fields: HashMap<String, ValueKind>,
    /// The kind that each of the file's functions returns, and whether it is a `Result`.
    functions: HashMap<String, (ValueKind, bool)>,
    /// The names imported from a module called `fs`.
    imported: Vec<Ident>,
}

impl SymbolTable {
    /// Records the struct fields, function signatures and imports in `items`.
    pub(super) fn declare(&mut self, items: &[Item]) {
        for item in items {
            match item {
                Item::Struct(item) => {
                    for field in &item.fields {
                        let Some(name) = &field.ident else { continue };
                        let kind = kind_of_type(&field.ty);
                        let known = self.fields.entry(name.to_string()).or_insert(kind);
                        *known = if *known == kind { kind } else { Unknown };
                    }
                }
                Item::Fn(item) => self.declare_function(&item.sig),
                Item::Impl(item) => {
                    for item in &item.items {
                        if let syn::ImplItem::Fn(item) = item {
                            self.declare_function(&item.sig);
                        }
                    }
                }
                Item::Mod(syn::ItemMod { content: Some((_, items)), .. }) => self.declare(items),
                Item::Use(item) => self.import(&item.tree, false),
                _ => {}
            }
        }
    }

    fn import(&mut self, tree: &UseTree, is_fs: bool) {
        match tree {
            UseTree::Path(path) => self.import(&path.tree, path.ident == "fs"),
            UseTree::Group(group) => group.items.iter().for_each(|tree| self.import(tree, is_fs)),
            UseTree::Name(name) if is_fs && !self.imported.contains(&name.ident) => {
                self.imported.push(name.ident.clone())
            }
            _ => {}
        }
    }

    fn declare_function(&mut self, signature: &syn::Signature) {
        let returned = match &signature.output {
            ReturnType::Type(_, ty) => (
                kind_of_type(ty),
                matches!(&**ty, Type::Path(ty) if ends_with_one_of(&ty.path, &["Result"])),
            ),
            ReturnType::Default => (Unknown, false),
        };
        let known = self.functions.entry(signature.ident.to_string()).or_insert(returned);
        *known = (if known.0 == returned.0 { returned.0 } else { Unknown }, known.1 || returned.1);
    }

    /// Whether this file defines a function called `name`.
    pub(super) fn has_function(&self, name: &Ident) -> bool {
        self.functions.contains_key(&name.to_string())
    }

    pub(super) fn depth(&self) -> usize {
        self.bound.len()
    }

    /// Forgets the locals that were bound since [`Self::depth`] returned `depth`.
    pub(super) fn leave(&mut self, depth: usize) {
        for (name, shadowed) in self.bound.drain(depth..).rev() {
            match shadowed {
                Some(kind) => self.locals.insert(name, kind),
                None => self.locals.remove(&name),
            };
        }
    }

    /// Binds the names in `pattern`, which matches a value of the given `kind`.
    pub(super) fn bind(&mut self, pattern: &Pat, kind: ValueKind) {
        let mut unknown = |all: &syn::punctuated::Punctuated<Pat, syn::Token![,]>| {
            all.iter().for_each(|part| self.bind(part, Unknown))
        };
        match pattern {
            Pat::Tuple(tuple) => unknown(&tuple.elems),
            Pat::Slice(slice) => unknown(&slice.elems),
            // A binding of unknown kind matters only if it may shadow another. Hashing an `Ident`
            // allocates, so skip the rest.
            Pat::Ident(name) if kind != Unknown || !self.locals.is_empty() => {
                let shadowed = self.locals.insert(name.ident.clone(), kind);
                self.bound.push((name.ident.clone(), shadowed));
            }
            Pat::Type(typed) => match kind_of_type(&typed.ty) {
                Unknown => self.bind(&typed.pat, kind),
                declared => self.bind(&typed.pat, declared),
            },
            Pat::Reference(inner) => self.bind(&inner.pat, kind),
            Pat::Paren(inner) => self.bind(&inner.pat, kind),
            Pat::Guard(inner) => self.bind(&inner.pat, kind),
            Pat::Struct(all) => all.fields.iter().for_each(|field| self.bind(&field.pat, Unknown)),
            Pat::TupleStruct(variant) => {
                let inner = match kind {
                    _ if variant.path.is_ident("Ok") => kind.unwrapped(),
                    EntryResult | ValueKind::Path if variant.path.is_ident("Some") => kind,
                    ReadDirOption => Entries,
                    _ => Unknown,
                };
                variant.elems.iter().for_each(|part| self.bind(part, inner));
            }
            _ => {}
        }
    }

    pub(super) fn kind_of(&self, expr: &Expr) -> ValueKind {
        self.kind_within(expr, 32)
    }

    /// Infers the kind of `expr` from at most the last `reach` calls of a chain. Without that
    /// limit, a long chain would take quadratic time.
    fn kind_within(&self, expr: &Expr, reach: u8) -> ValueKind {
        let Some(reach) = reach.checked_sub(1) else { return Unknown };
        let local_kind = |name: &Ident| match self.locals.get(name) {
            None | Some(Unknown) => kind_of_name(&name.to_string()),
            Some(&known) => known,
        };
        match strip_wrappers(expr) {
            Expr::Path(path) => path.path.get_ident().map_or(Unknown, local_kind),
            Expr::Field(syn::ExprField { member: Member::Named(name), .. }) => {
                let name = name.to_string();
                self.fields.get(&name).copied().unwrap_or_else(|| kind_of_name(&name))
            }
            Expr::Try(inner) => self.kind_within(&inner.expr, reach).unwrapped(),
            Expr::Call(call) => self.call_kind(call, reach),
            Expr::MethodCall(call) => self.method_kind(call, reach),
            // `match read_dir(..) { Ok(entries) => entries, Err(..) => return .. }`
            Expr::Match(branch) if branch.arms.iter().any(unwraps_ok) => {
                self.kind_within(&branch.expr, reach).unwrapped()
            }
            _ => Unknown,
        }
    }

    /// The kind that a call to `name` returns. `is_fs_call` says whether it is known to be a
    /// filesystem call.
    fn function_kind(&self, name: &Ident, is_fs_call: bool) -> ValueKind {
        let text = name.to_string();
        match (sync_kind(&text), self.functions.get(&text)) {
            _ if name == "read_dir" => ReadDirResult,
            _ if is_one_of(name, &RESOLVERS) => ResolveResult,
            _ if is_fs_call && (is_one_of(name, &QUERIES) || is_one_of(name, &READERS)) => {
                QueryResult
            }
            (Unknown, _) if is_fs_call => OtherFsResult,
            (Unknown, Some(&(kind, _))) => kind,
            (MaybeSync, Some((_, true))) => SyncResult,
            (_, Some((_, false))) if !is_fs_call => Unknown,
            (kind, _) => kind,
        }
    }

    fn call_kind(&self, call: &ExprCall, reach: u8) -> ValueKind {
        let Some((owner, name)) = last_segments(&call.func) else { return Unknown };
        let has_owner = |owners: &[&str]| owner.is_some_and(|owner| is_one_of(owner, owners));
        if has_owner(&["Path", "PathBuf", "Utf8Path", "Utf8PathBuf"])
            && is_one_of(name, &["new", "from"])
        {
            return ValueKind::Path;
        }
        if let (true, Some(Expr::Closure(work))) =
            (is_one_of(name, &["spawn_blocking", "block_in_place", "unblock"]), call.args.first())
        {
            let is_sync = self.kind_within(&work.body, reach.min(4)) == SyncResult;
            return if is_sync { MaybeSync } else { Unknown };
        }
        if has_owner(&["WalkDir"]) {
            return Entries;
        }
        let has_path = || self.first_argument_kind(call.args.first(), reach) == ValueKind::Path;
        let is_fs_call = has_owner(&["fs", "fs_err", "File", "Path", "unistd", "stat"])
            || owner.is_none() && self.imported.contains(name)
            || is_one_of(name, &QUERIES)
                && (owner.is_none() && !self.has_function(name) && !call.args.is_empty()
                    || has_path());
        self.function_kind(name, is_fs_call)
    }

    fn first_argument_kind(&self, first: Option<&Expr>, reach: u8) -> ValueKind {
        first.map_or(Unknown, |first| self.kind_within(first, reach.min(4)))
    }

    fn method_kind(&self, call: &ExprMethodCall, reach: u8) -> ValueKind {
        let (name, receiver) = (&call.method, self.kind_within(&call.receiver, reach));
        let has_path = || self.first_argument_kind(call.args.first(), reach) == ValueKind::Path;
        let closure = || match call.args.first() {
            Some(Expr::Closure(closure)) => self.kind_within(&closure.body, reach.min(4)),
            Some(function) => {
                last_segments(function).map_or(Unknown, |(_, name)| sync_kind(&name.to_string()))
            }
            None => Unknown,
        };
        let is_result = !matches!(
            receiver,
            Unknown | ValueKind::Path | Paths | Metadata | Filesystem | Entries | DirEntry
        );
        match receiver {
            _ if is_one_of(name, &PASS_THROUGH) => receiver,
            _ if is_one_of(name, &["unwrap", "expect"]) => receiver.unwrapped(),
            _ if name == "and_then" && closure().is_sync() => closure(),
            ReadDirResult if is_one_of(name, &["map", "and_then"]) => QueryResult,
            _ if is_result && is_one_of(name, &["map", "and_then", "and"]) => receiver,
            // `read_dir(..).into_iter().flatten()` yields the entries, or nothing. Each step that
            // drops an error is reported separately.
            ReadDirResult if name == "ok" => ReadDirOption,
            ReadDirResult | ReadDirOption if name == "into_iter" => receiver,
            ReadDirResult | ReadDirOption if name == "flatten" => Entries,
            Entries if is_one_of(name, &WALK_OPTIONS) => receiver,
            Entries if is_one_of(name, &["next", "next_entry"]) => EntryResult,
            Paths if is_one_of(name, &["iter", "into_iter", "filter", "rev", "cloned"]) => receiver,
            DirEntry if name == "file_type" => QueryResult,
            _ if name == "file_type" => Metadata,
            _ if name == "join" && (receiver == ValueKind::Path || call.args.len() == 1)
                || is_one_of(name, &PATH_MAKERS) && call.args.len() < 2 && name != "parent" =>
            {
                ValueKind::Path
            }
            ValueKind::Path if name == "parent" => receiver,
            // A `metadata()` that this file defines without a `Result` is only a getter.
            _ if is_one_of(name, &["metadata", "symlink_metadata", "try_exists"])
                && self
                    .functions
                    .get(&name.to_string())
                    .is_none_or(|&(_, is_result)| is_result) =>
            {
                QueryResult
            }
            Filesystem => self.function_kind(name, true),
            _ if name == "open" && is_open_options(&call.receiver) => QueryResult,
            _ if name == "canonicalize" && receiver != ValueKind::Path => Unknown,
            _ if is_one_of(name, &QUERIES) || name == "exists" => {
                self.function_kind(name, has_path())
            }
            _ => self.function_kind(name, false),
        }
    }
}

/// Whether `arm` has the form `Ok(..) => name`.
fn unwraps_ok(arm: &syn::Arm) -> bool {
    matches!(&arm.pat, Pat::TupleStruct(ok) if ok.path.is_ident("Ok"))
        && matches!(&*arm.body, Expr::Path(path) if path.path.get_ident().is_some())
}

/// Whether `expr` builds `OpenOptions` that do not create the file.
fn is_open_options(mut expr: &Expr) -> bool {
    while let Expr::MethodCall(call) = strip_wrappers(expr) {
        if is_one_of(&call.method, &["create", "create_new"]) {
            return false;
        }
        expr = &call.receiver;
    }
    matches!(strip_wrappers(expr), Expr::Call(call) if last_segments(&call.func).is_some_and(|(owner, name)| name == "options" || owner.is_some_and(|owner| owner == "OpenOptions")))
}
