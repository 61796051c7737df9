//! What an expression stands for, as far as its spelling and the names before it can say.

use std::collections::HashMap;

use syn::{
    Expr, ExprCall, ExprMethodCall, GenericArgument, Ident, Item, Member, Pat, PathArguments,
    ReturnType, Stmt, Type,
};

/// Calls that look at a path, and are known by their names alone.
const PROBES: [&str; 12] = [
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
/// Calls whose `Ok` is a path, so that falling back to another path claims nothing.
const RESOLVERS: [&str; 2] = ["canonicalize", "read_link"];
/// Calls that fail for a path that is not there, if they are known to be a filesystem's.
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
/// Syncs that are known to return a result.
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
/// Methods that leave an error as it is, or an iterator's items.
const KEEPERS: [&str; 13] = [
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Meaning {
    #[default]
    Unknown,
    Path,
    /// A collection of paths, or an iterator over one.
    Paths,
    /// Metadata or a file type, whose `is_dir` cannot fail.
    Facts,
    /// An object with a filesystem's methods.
    Filesystem,
    /// The result of looking at a path.
    Probe,
    /// That of resolving one.
    Resolution,
    /// That of any other call of the filesystem.
    Operation,
    /// That of opening a directory to list it.
    Listing,
    /// That result as an option, whose lost error has been reported.
    MaybeListing,
    /// An iterator over results, one for each entry.
    Entries,
    /// One of those results.
    Entry,
    /// An entry that was read.
    Listed,
    /// The result of a sync.
    Sync,
    /// What a call returns whose name only sounds like a sync. It may be `()`.
    MaybeSync,
}

impl Meaning {
    /// That of what its `Ok` holds.
    pub(super) fn unwrapped(self) -> Self {
        match self {
            Self::Listing | Self::MaybeListing => Self::Entries,
            Self::Entry => Self::Listed,
            Self::Probe => Self::Facts,
            Self::Resolution | Self::Path => Self::Path,
            _ => Self::Unknown,
        }
    }

    pub(super) fn is_sync(self) -> bool {
        matches!(self, Self::Sync | Self::MaybeSync)
    }

    pub(super) fn is_observation(self) -> bool {
        matches!(self, Self::Probe | Self::Resolution | Self::Listing)
    }
}

pub(super) fn is_among(name: &Ident, names: &[&str]) -> bool {
    names.iter().any(|known| name == known)
}

/// `expr` without its parentheses, borrows, `.await` and blocks of one expression.
pub(super) fn bare(mut expr: &Expr) -> &Expr {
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

/// The last two parts of a path such as `std::fs::metadata`.
pub(super) fn names(expr: &Expr) -> Option<(Option<&Ident>, &Ident)> {
    let Expr::Path(path) = bare(expr) else { return None };
    let mut parts = path.path.segments.iter().rev().map(|segment| &segment.ident);
    parts.next().map(|last| (parts.next(), last))
}

pub(super) fn of_type(ty: &Type) -> Meaning {
    let of_path = |path: &syn::Path| {
        let Some(last) = path.segments.last() else { return Meaning::Unknown };
        let inner = match &last.arguments {
            PathArguments::AngleBracketed(all) => all.args.iter().find_map(|argument| {
                if let GenericArgument::Type(ty) = argument { Some(of_type(ty)) } else { None }
            }),
            _ => None,
        };
        let name = last.ident.to_string();
        match (name.as_str(), inner.unwrap_or_default()) {
            ("Path" | "PathBuf" | "Utf8Path" | "Utf8PathBuf", _) => Meaning::Path,
            ("Metadata" | "FileType", _) => Meaning::Facts,
            ("Vec" | "VecDeque" | "BTreeSet" | "HashSet", Meaning::Path) => Meaning::Paths,
            ("ReadDir", _) => Meaning::Entries,
            ("DirEntry", _) => Meaning::Listed,
            ("Result", Meaning::Listed) => Meaning::Entry,
            ("Result", Meaning::Facts) => Meaning::Probe,
            ("Result", Meaning::Entries) => Meaning::Listing,
            ("Arc" | "Rc" | "Box" | "Cow" | "AsRef", inner) | ("Option", inner @ Meaning::Path) => {
                inner
            }
            _ if ["Fs", "FS", "Vfs", "FileSystem", "Filesystem"]
                .iter()
                .any(|end| name.ends_with(end)) =>
            {
                Meaning::Filesystem
            }
            _ => Meaning::Unknown,
        }
    };
    match ty {
        Type::Reference(inner) => of_type(&inner.elem),
        Type::Paren(inner) => of_type(&inner.elem),
        Type::Slice(inner) if of_type(&inner.elem) == Meaning::Path => Meaning::Paths,
        Type::Path(ty) => of_path(&ty.path),
        Type::TraitObject(syn::TypeTraitObject { bounds, .. })
        | Type::ImplTrait(syn::TypeImplTrait { bounds, .. }) => match bounds.first() {
            Some(syn::TypeParamBound::Trait(bound)) => of_path(&bound.path),
            _ => Meaning::Unknown,
        },
        _ => Meaning::Unknown,
    }
}

/// What the name of a value suggests, when nothing else is known of it.
fn of_name(name: &Ident) -> Meaning {
    let name = name.to_string();
    match name.rsplit('_').next() {
        Some("path" | "dir" | "directory") => Meaning::Path,
        Some("paths" | "dirs") => Meaning::Paths,
        Some("fs" | "vfs" | "filesystem") => Meaning::Filesystem,
        _ => Meaning::Unknown,
    }
}

fn of_sync(name: &Ident) -> Meaning {
    if is_among(name, &SYNCS) {
        return Meaning::Sync;
    }
    let name = name.to_string();
    let is_of_storage = |rest: &str| {
        ["dir", "parent", "file", "wal", "disk"].iter().any(|word| rest.contains(word))
    };
    let is_like = name == "sync"
        || name.starts_with("fsync_")
        || name.strip_prefix("sync_").is_some_and(is_of_storage);
    if is_like { Meaning::MaybeSync } else { Meaning::Unknown }
}

/// What the names in scope stand for.
#[derive(Default)]
pub(super) struct Names {
    /// Each name's bindings, the innermost last.
    locals: HashMap<Ident, Vec<Meaning>>,
    /// The order in which they were bound.
    bound: Vec<Ident>,
    fields: HashMap<Ident, Meaning>,
    /// What the file's own functions return, and whether that is a `Result`.
    functions: HashMap<Ident, (Meaning, bool)>,
    /// Those that were imported from a module `fs`.
    imported: Vec<Ident>,
}

impl Names {
    /// Learns the fields, the functions and the imports of `items`.
    pub(super) fn declare(&mut self, items: &[Item]) {
        for item in items {
            match item {
                Item::Struct(item) => {
                    for (name, meaning) in item
                        .fields
                        .iter()
                        .filter_map(|field| Some((field.ident.clone()?, of_type(&field.ty))))
                    {
                        let known = self.fields.entry(name).or_insert(meaning);
                        *known = if *known == meaning { meaning } else { Meaning::Unknown };
                    }
                }
                Item::Fn(item) => self.declare_function(&item.sig),
                Item::Impl(item) => item.items.iter().for_each(|item| {
                    if let syn::ImplItem::Fn(item) = item {
                        self.declare_function(&item.sig)
                    }
                }),
                Item::Mod(item) => item.content.iter().for_each(|(_, items)| self.declare(items)),
                Item::Use(item) => self.import(&item.tree, false),
                _ => {}
            }
        }
    }

    fn import(&mut self, tree: &syn::UseTree, is_of_fs: bool) {
        match tree {
            syn::UseTree::Path(path) => self.import(&path.tree, path.ident == "fs"),
            syn::UseTree::Group(group) => {
                group.items.iter().for_each(|tree| self.import(tree, is_of_fs))
            }
            syn::UseTree::Name(name) if is_of_fs && !self.imported.contains(&name.ident) => {
                self.imported.push(name.ident.clone())
            }
            _ => {}
        }
    }

    fn declare_function(&mut self, signature: &syn::Signature) {
        let returned = match &signature.output {
            ReturnType::Type(_, ty) => (
                of_type(ty),
                matches!(&**ty, Type::Path(ty) if ty.path.segments.last().is_some_and(|last| last.ident == "Result")),
            ),
            ReturnType::Default => (Meaning::Unknown, false),
        };
        let known = self.functions.entry(signature.ident.clone()).or_insert(returned);
        *known = (
            if known.0 == returned.0 { returned.0 } else { Meaning::Unknown },
            known.1 || returned.1,
        );
    }

    /// Whether the file has a function `name`, and if so whether one returns a `Result`.
    pub(super) fn is_fallible(&self, name: &Ident) -> Option<bool> {
        self.functions.get(name).map(|&(_, is_fallible)| is_fallible)
    }

    pub(super) fn depth(&self) -> usize {
        self.bound.len()
    }

    /// Forgets what was bound since `depth`.
    pub(super) fn leave(&mut self, depth: usize) {
        for name in self.bound.drain(depth..) {
            self.locals.get_mut(&name).and_then(Vec::pop);
        }
    }

    /// Binds the names in `pattern`, which matches a value that has `meaning`.
    pub(super) fn bind(&mut self, pattern: &Pat, meaning: Meaning) {
        let mut unknown = |all: &syn::punctuated::Punctuated<Pat, syn::Token![,]>| {
            all.iter().for_each(|part| self.bind(part, Meaning::Unknown))
        };
        match pattern {
            Pat::Tuple(tuple) => unknown(&tuple.elems),
            Pat::Slice(slice) => unknown(&slice.elems),
            Pat::Ident(name) => {
                self.locals.entry(name.ident.clone()).or_default().push(meaning);
                self.bound.push(name.ident.clone());
            }
            Pat::Type(typed) => self.bind(
                &typed.pat,
                Some(of_type(&typed.ty)).filter(|&own| own != Meaning::Unknown).unwrap_or(meaning),
            ),
            Pat::Reference(inner) => self.bind(&inner.pat, meaning),
            Pat::Paren(inner) => self.bind(&inner.pat, meaning),
            Pat::Guard(inner) => self.bind(&inner.pat, meaning),
            Pat::Struct(all) => {
                all.fields.iter().for_each(|field| self.bind(&field.pat, Meaning::Unknown))
            }
            Pat::TupleStruct(variant) => {
                let inner = match meaning {
                    _ if variant.path.is_ident("Ok") => meaning.unwrapped(),
                    Meaning::Entry | Meaning::Path if variant.path.is_ident("Some") => meaning,
                    Meaning::MaybeListing => Meaning::Entries,
                    _ => Meaning::Unknown,
                };
                variant.elems.iter().for_each(|part| self.bind(part, inner));
            }
            _ => {}
        }
    }

    pub(super) fn of(&self, expr: &Expr) -> Meaning {
        self.of_within(expr, 32)
    }

    /// Only the last `reach` calls of a chain are read, or a long chain would cost its square.
    fn of_within(&self, expr: &Expr, reach: u8) -> Meaning {
        let Some(reach) = reach.checked_sub(1) else { return Meaning::Unknown };
        let or_name = |known: Option<&Meaning>, name: &Ident| {
            known
                .copied()
                .filter(|&known| known != Meaning::Unknown)
                .unwrap_or_else(|| of_name(name))
        };
        match bare(expr) {
            Expr::Path(path) => path.path.get_ident().map_or(Meaning::Unknown, |name| {
                or_name(self.locals.get(name).and_then(|all| all.last()), name)
            }),
            Expr::Field(syn::ExprField { member: Member::Named(name), .. }) => {
                self.fields.get(name).copied().unwrap_or_else(|| of_name(name))
            }
            Expr::Try(inner) => self.of_within(&inner.expr, reach).unwrapped(),
            Expr::Call(call) => self.of_call(call, reach),
            Expr::MethodCall(call) => self.of_method(call, reach),
            // `match read_dir(..) { Ok(entries) => entries, Err(..) => return .. }`
            Expr::Match(choice) => {
                let is_taken = |arm: &syn::Arm| {
                    matches!(&arm.pat, Pat::TupleStruct(ok) if ok.path.is_ident("Ok"))
                        && matches!(&*arm.body, Expr::Path(path) if path.path.get_ident().is_some())
                };
                if choice.arms.iter().any(is_taken) {
                    self.of_within(&choice.expr, reach).unwrapped()
                } else {
                    Meaning::Unknown
                }
            }
            _ => Meaning::Unknown,
        }
    }

    /// Of a call that is not known to be the standard library's.
    fn of_function(&self, name: &Ident, is_of_fs: bool) -> Meaning {
        match () {
            () if name == "read_dir" => Meaning::Listing,
            () if is_among(name, &RESOLVERS) => Meaning::Resolution,
            () if is_of_fs && (is_among(name, &PROBES) || is_among(name, &READERS)) => {
                Meaning::Probe
            }
            () => match (of_sync(name), self.functions.get(name)) {
                (Meaning::Unknown, _) if is_of_fs => Meaning::Operation,
                (Meaning::Unknown, Some(&(meaning, _))) => meaning,
                (Meaning::MaybeSync, Some((_, true))) => Meaning::Sync,
                (_, Some((_, false))) if !is_of_fs => Meaning::Unknown,
                (meaning, _) => meaning,
            },
        }
    }

    fn of_call(&self, call: &ExprCall, reach: u8) -> Meaning {
        let Some((owner, name)) = names(&call.func) else { return Meaning::Unknown };
        let is_of = |owners: &[&str]| owner.is_some_and(|owner| is_among(owner, owners));
        if is_of(&["Path", "PathBuf", "Utf8Path", "Utf8PathBuf"])
            && is_among(name, &["new", "from"])
        {
            return Meaning::Path;
        }
        if let (true, Some(Expr::Closure(work))) =
            (is_among(name, &["spawn_blocking", "block_in_place", "unblock"]), call.args.first())
        {
            return Some(self.of_within(&work.body, reach.min(4)))
                .filter(|&inner| inner == Meaning::Sync)
                .map_or(Meaning::Unknown, |_| Meaning::MaybeSync);
        }
        if is_of(&["WalkDir"]) {
            return Meaning::Entries;
        }
        let has_path = || {
            call.args
                .first()
                .is_some_and(|first| self.of_within(first, reach.min(4)) == Meaning::Path)
        };
        let is_of_fs = is_of(&["fs", "fs_err", "File", "Path", "unistd", "stat"])
            || owner.is_none() && self.imported.contains(name)
            || is_among(name, &PROBES)
                && (owner.is_none() && !self.functions.contains_key(name) && !call.args.is_empty()
                    || has_path());
        self.of_function(name, is_of_fs)
    }

    fn of_method(&self, call: &ExprMethodCall, reach: u8) -> Meaning {
        let (name, receiver) = (&call.method, self.of_within(&call.receiver, reach));
        let argument = || {
            call.args.first().map_or(Meaning::Unknown, |first| self.of_within(first, reach.min(4)))
        };
        let closure = || match call.args.first() {
            Some(Expr::Closure(closure)) => self.of_within(&closure.body, reach.min(4)),
            Some(function) => names(function).map_or(Meaning::Unknown, |(_, name)| of_sync(name)),
            None => Meaning::Unknown,
        };
        let is_result = !matches!(
            receiver,
            Meaning::Unknown
                | Meaning::Path
                | Meaning::Paths
                | Meaning::Facts
                | Meaning::Filesystem
                | Meaning::Entries
                | Meaning::Listed
        );
        match receiver {
            _ if is_among(name, &KEEPERS) => receiver,
            _ if is_among(name, &["unwrap", "expect"]) => receiver.unwrapped(),
            _ if name == "and_then" && closure().is_sync() => closure(),
            Meaning::Listing if is_among(name, &["map", "and_then"]) => Meaning::Probe,
            _ if is_result && is_among(name, &["map", "and_then", "and"]) => receiver,
            // `read_dir(..).into_iter().flatten()` is the entries, or none. Each step that drops an error is found by itself.
            Meaning::Listing if name == "ok" => Meaning::MaybeListing,
            Meaning::Listing | Meaning::MaybeListing if name == "into_iter" => receiver,
            Meaning::Listing | Meaning::MaybeListing if name == "flatten" => Meaning::Entries,
            Meaning::Entries if is_among(name, &WALK_OPTIONS) => receiver,
            Meaning::Entries if is_among(name, &["next", "next_entry"]) => Meaning::Entry,
            Meaning::Paths if is_among(name, &["iter", "into_iter", "filter", "rev", "cloned"]) => {
                receiver
            }
            Meaning::Listed if name == "file_type" => Meaning::Probe,
            _ if name == "file_type" => Meaning::Facts,
            _ if name == "join" && (receiver == Meaning::Path || call.args.len() == 1)
                || is_among(name, &PATH_MAKERS) && call.args.len() < 2 && name != "parent" =>
            {
                Meaning::Path
            }
            Meaning::Path if name == "parent" => receiver,
            // A `metadata()` of anything else is more often a field's getter, but then it is no `Result`.
            _ if is_among(name, &["metadata", "symlink_metadata", "try_exists"])
                && self.is_fallible(name) != Some(false) =>
            {
                Meaning::Probe
            }
            Meaning::Filesystem => self.of_function(name, true),
            _ if name == "open" && is_options(&call.receiver) => Meaning::Probe,
            _ if name == "canonicalize" && receiver != Meaning::Path => Meaning::Unknown,
            _ => self.of_function(
                name,
                (is_among(name, &PROBES) || name == "exists") && argument() == Meaning::Path,
            ),
        }
    }
}

/// Whether `expr` builds `OpenOptions` that create nothing.
fn is_options(mut expr: &Expr) -> bool {
    while let Expr::MethodCall(call) = bare(expr) {
        if is_among(&call.method, &["create", "create_new"]) {
            return false;
        }
        expr = &call.receiver;
    }
    matches!(bare(expr), Expr::Call(call) if names(&call.func).is_some_and(|(owner, name)| name == "options" || owner.is_some_and(|owner| owner == "OpenOptions")))
}
