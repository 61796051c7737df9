//! Decides whether a test itself called the library that is above it on a stack.
//!
//! The program leaves no frame between the two if it returns the library's promise, or inherits,
//! embeds or exports the library's function. So the stack is not enough, and the sources decide.

mod outline;
mod statements;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use self::outline::Outline;
use self::statements::Language;
use super::{Project, Role, conventions, rust_tests};

const MAX_CACHED_FILES: usize = 2_000;

/// A call into a library, with only the library's frames above it.
pub(super) struct LibraryCall<'a> {
    /// The installed Python or Node package, if the library is one.
    pub(super) package: Option<&'a str>,
    /// The full name of the library's outermost function, without generic arguments.
    pub(super) function: &'a str,
    /// The source file of the test or the runner that is next on the stack.
    pub(super) file: &'a Path,
    pub(super) line: Option<u32>,
    pub(super) is_from_runner: bool,
}

/// A library, as the source of its callers names it.
struct Library<'a> {
    /// The name by which it is imported.
    module: &'a str,
    /// The crates, packages and types in the path of the function that was called.
    qualifiers: Vec<&'a str>,
}

impl<'a> Library<'a> {
    fn of(call: &LibraryCall<'a>, language: Language) -> Option<Self> {
        let function = call.function;
        let module = match language {
            Language::Python | Language::JavaScript => {
                return Some(Self { module: call.package?, qualifiers: Vec::new() });
            }
            Language::Rust => function.split_once("::")?.0,
            Language::Java => function.rsplitn(3, '.').nth(2)?,
            Language::Go => {
                let last = function.rfind('/').unwrap_or(0);
                &function[..last + function[last..].find('.')?]
            }
        };
        // Go writes a dot in the last part of an import path as `%2e`.
        let module = module.split("%2e").next()?;
        let parts = function.rsplit(|letter: char| !statements::is_word_letter(letter));
        Some(Self { module, qualifiers: parts.skip(1).collect() })
    }

    /// Whether `module` is this library, a part of it, or a package that holds it.
    fn is_imported_as(&self, module: &str) -> bool {
        let is_inside = |inner: &str, outer: &str| {
            inner
                .strip_prefix(outer)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '/']))
        };
        !module.is_empty() && (is_inside(module, self.module) || is_inside(self.module, module))
    }

    fn is_among(&self, modules: &HashSet<String>) -> bool {
        modules.iter().any(|module| self.is_imported_as(module))
    }
}

/// What the project's sources in one language import.
#[derive(Default)]
struct ProjectImports {
    program: HashSet<String>,
    tests: HashSet<String>,
    /// Whether the project was too large to read in full.
    is_partial: bool,
}

impl ProjectImports {
    fn read(project: &Project, language: Language) -> Self {
        let (files, is_partial) = project.files();
        let mut imports = Self { is_partial, ..Self::default() };
        for relative in files.iter().filter(|file| Language::of(file) == Some(language)) {
            let path = project.root.join(relative);
            let is_test = match project.chosen_role(&[&relative.to_string_lossy()]) {
                Some(role) => role == Role::Tests,
                None => conventions::is_test_path(relative),
            };
            let test_lines = match language {
                Language::Rust if !is_test => rust_tests::test_lines(&path),
                _ => Vec::new(),
            };
            for (line, module) in Outline::read(&path, language).imports() {
                if is_test || test_lines.iter().any(|lines| lines.contains(&line)) {
                    imports.tests.insert(module);
                } else {
                    imports.program.insert(module);
                }
            }
        }
        imports
    }
}

/// The sources that have been read so far. Each is read only once a stack needs it.
#[derive(Default)]
pub(super) struct LibraryCallers {
    outlines: HashMap<PathBuf, (Outline, HashSet<String>)>,
    imports: HashMap<Language, ProjectImports>,
}

impl LibraryCallers {
    /// Whether the test behind `call` may have reached the library through the program.
    pub(super) fn may_be_program(&mut self, project: &Project, call: &LibraryCall<'_>) -> bool {
        let Some(language) = Language::of(call.file) else { return false };
        let Some(library) = Library::of(call, language) else { return false };
        // Only in JavaScript can the test's own frame be missing too.
        if call.is_from_runner && language != Language::JavaScript {
            return false;
        }
        if self.outlines.len() > MAX_CACHED_FILES {
            self.outlines.clear();
        }
        let (outline, own_imports) =
            self.outlines.entry(call.file.to_owned()).or_insert_with(|| {
                let outline = Outline::read(call.file, language);
                let modules = outline.imports().into_iter().map(|(_, module)| module).collect();
                (outline, modules)
            });
        if (call.is_from_runner && library.is_among(own_imports))
            || call.line.is_some_and(|line| outline.calls_only(&library, line))
        {
            return false;
        }
        let imports =
            self.imports.entry(language).or_insert_with(|| ProjectImports::read(project, language));
        // A package that nobody imports is a dependency of another, which may be the program's.
        let is_indirect = call.package.is_some()
            && !library.is_among(&imports.tests)
            && !library.is_among(own_imports);
        imports.is_partial || library.is_among(&imports.program) || is_indirect
    }
}
