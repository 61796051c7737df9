//! Classifies the frames of a stack, and finds the one that a call is charged to.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use brownout_record::{CodeOwner, SourceFrame};

use super::processes::ExecutableKind;
use super::{CallSite, CodePlace, Project, Role, conventions, rust_tests};

const MAX_CALLERS: usize = 3;
const MAX_CACHED_FILES: usize = 20_000;
/// The files that interpreters give to code from their command line or stdin.
const INLINE_SCRIPTS: [&str; 4] = ["<string>", "<stdin>", "[eval]", "[stdin]"];

/// Whose call a stack shows.
#[derive(Clone, Debug)]
pub(super) enum StackOwner {
    Program {
        site: Arc<CallSite>,
        test_frames: Option<u64>,
    },
    /// `through` is the installed package that the tests called, if any.
    Tests {
        through: Option<Arc<str>>,
    },
    /// Code from an interpreter's command line, which belongs to whoever wrote that line.
    InlineScript,
    /// No frame decides. The site is the outermost frame of a dependency.
    Undecided(Option<Arc<CallSite>>),
}

/// Whose code one frame is in.
#[derive(Clone, Debug, PartialEq, Eq)]
enum FrameKind {
    Program,
    /// Code that is the program unless the project's own source calls it.
    Outside,
    Test,
    Runner,
    /// An installed Python or Node package.
    Package(Arc<str>),
    Dependency,
    InlineScript,
    Runtime,
}

/// What is known about one source file.
struct SourceFile {
    kind: FrameKind,
    /// The path to show.
    shown: String,
    is_in_project: bool,
    /// The lines that hold tests, in a file that otherwise holds the program.
    test_lines: Vec<RangeInclusive<u32>>,
}

/// Classifies frames, and remembers the source files that it has examined.
pub(super) struct FrameClassifier {
    pub(super) project: Project,
    files: HashMap<PathBuf, SourceFile>,
}

impl FrameClassifier {
    pub(super) fn new(project: Project) -> Self {
        Self { project, files: HashMap::new() }
    }

    /// Whose call `stack` shows, in a process that runs an `executable` of this kind.
    pub(super) fn owner(
        &mut self,
        stack: &[SourceFrame],
        executable: ExecutableKind,
    ) -> StackOwner {
        let mut frames: Vec<(FrameKind, CodePlace)> =
            stack.iter().map(|frame| self.classify(frame, executable)).collect();
        tracing::debug!(?frames, "a new stack");
        let mut library = frames
            .iter()
            .take_while(|(kind, _)| !matches!(kind, FrameKind::Program | FrameKind::Outside));
        let makes_temporary_dir = library.any(|(_, place)| {
            place.function.as_deref().is_some_and(conventions::makes_temporary_dir)
        });
        frames.retain(|(kind, _)| *kind != FrameKind::Runtime);
        let is_tests = |kind: &FrameKind| matches!(kind, FrameKind::Test | FrameKind::Runner);
        let end = frames.iter().position(|(kind, _)| is_tests(kind));
        let (called, callers) = frames.split_at(end.unwrap_or(frames.len()));
        let find = |wanted: &FrameKind| called.iter().position(|(kind, _)| kind == wanted);
        let package = called.iter().rev().find_map(|(kind, _)| match kind {
            FrameKind::Package(name) => Some(Arc::clone(name)),
            _ => None,
        });
        let is_from_runner = callers.first().is_some_and(|(kind, _)| *kind == FrameKind::Runner);
        let installed = package.clone().filter(|_| !self.project.has_scripts && !is_from_runner);
        let charged = find(&FrameKind::Program)
            .or_else(|| find(&FrameKind::Outside))
            .or_else(|| find(&FrameKind::Package(installed?)));
        let Some(charged) = charged else {
            return match (end, called.last()) {
                (Some(_), _) => StackOwner::Tests { through: package.filter(|_| !is_from_runner) },
                _ if find(&FrameKind::InlineScript).is_some() => StackOwner::InlineScript,
                (None, last) => StackOwner::Undecided(last.map(|(_, place)| {
                    Arc::new(CallSite { place: place.clone(), ..CallSite::default() })
                })),
            };
        };
        let (own_kind, place) = called[charged].clone();
        let own_callers = called[charged + 1..].iter().filter(|(kind, _)| *kind == own_kind);
        let tests: Vec<&CodePlace> =
            callers.iter().filter(|(kind, _)| *kind == FrameKind::Test).map(|(_, at)| at).collect();
        let mut hasher = DefaultHasher::new();
        tests.hash(&mut hasher);
        let site = CallSite {
            place,
            callers: own_callers.take(MAX_CALLERS).map(|(_, place)| place.clone()).collect(),
            test: tests.first().map(|&place| place.clone()),
            makes_temporary_dir,
        };
        let test_frames = site.test.is_some().then(|| hasher.finish());
        StackOwner::Program { site: Arc::new(site), test_frames }
    }

    fn classify(
        &mut self,
        frame: &SourceFrame,
        executable: ExecutableKind,
    ) -> (FrameKind, CodePlace) {
        let path = without_generics(frame.function.as_deref().unwrap_or_default());
        let binary = frame.address.rsplit_once("+0x").map(|(binary, _)| binary);
        let mut place = CodePlace { function: short_name(&path), ..CodePlace::default() };
        let is_chosen =
            |file: &PathBuf| self.project.chosen_role(&[&file.to_string_lossy()]).is_some();
        let is_runtime =
            frame.owner == CodeOwner::Runtime && !frame.file.as_ref().is_some_and(is_chosen);
        let kind = match &frame.file {
            _ if conventions::is_runner_function(&path) => FrameKind::Runner,
            _ if is_runtime => FrameKind::Runtime,
            _ if binary.is_some_and(conventions::is_interpreter) => FrameKind::Runtime,
            Some(source) => {
                let file = self.source_file(source, frame.owner);
                (place.file, place.line) = (file.shown.clone(), frame.line);
                place.is_project_source = file.is_in_project;
                let line = frame.line.unwrap_or(0);
                let is_c = source.extension().is_some_and(|extension| extension == "c");
                let is_test = file.test_lines.iter().any(|lines| lines.contains(&line))
                    || (is_c && path.starts_with("test_"))
                    || is_doctest(&path);
                if is_test { FrameKind::Test } else { file.kind.clone() }
            }
            None => {
                place.file = binary.unwrap_or(&frame.address).to_owned();
                self.sourceless_kind(&path, binary, frame.owner, executable)
            }
        };
        (kind, place)
    }

    /// Classifies a frame of which only the `function` and the `binary` may be known.
    fn sourceless_kind(
        &self,
        function: &str,
        binary: Option<&str>,
        owner: CodeOwner,
        executable: ExecutableKind,
    ) -> FrameKind {
        let library = binary.filter(|binary| binary.contains(".so"));
        let has_tests = executable == ExecutableKind::TestsAndProgram && library.is_none();
        match self.project.chosen_role(&[function, library.unwrap_or_default()]) {
            Some(Role::Tests) => return FrameKind::Test,
            Some(_) => return FrameKind::Program,
            None => {}
        }
        if conventions::is_test_function(function)
            || is_doctest(function)
            || (has_tests && function == "main")
        {
            return FrameKind::Test;
        }
        let is_own = match (library, function.split_once("::")) {
            (Some(library), _) => self.project.has_library(library),
            (None, Some((package, _))) if self.project.has_name(package) => true,
            // In a project with a manifest, any other Rust crate is a dependency.
            (None, Some(_)) if self.project.has_any_name() => false,
            (None, _) if binary.is_none() => owner == CodeOwner::Project,
            (None, _) => {
                executable == ExecutableKind::Program || (has_tests && !function.is_empty())
            }
        };
        if is_own { FrameKind::Outside } else { FrameKind::Dependency }
    }

    fn source_file(&mut self, path: &Path, owner: CodeOwner) -> &SourceFile {
        if self.files.len() > MAX_CACHED_FILES {
            self.files.clear();
        }
        self.files.entry(path.to_owned()).or_insert_with(|| examine(&self.project, path, owner))
    }
}

/// Classifies the source file at `path`. `owner` is what the recorder takes it for.
fn examine(project: &Project, path: &Path, owner: CodeOwner) -> SourceFile {
    let text = path.to_string_lossy();
    let package = conventions::installed_package(&text);
    let inside = if path.is_absolute() { project.relative(path) } else { project.source_of(&text) };
    // The project itself may be unpacked inside a directory of installed packages.
    let is_installed = |inside: &PathBuf| {
        conventions::installed_package(&format!("/{}", inside.display())).is_some()
    };
    let (relative, package) = match (inside.filter(|inside| !is_installed(inside)), package) {
        (None, Some((name, rest))) => (project.source_of(rest), Some((name, rest))),
        (relative, _) => (relative, None),
    };
    let shown = match (&relative, package) {
        (Some(relative), _) => relative.to_string_lossy().into_owned(),
        (None, Some((_, rest))) => rest.to_owned(),
        (None, None) => {
            text.rmatch_indices('/').nth(1).map_or(&*text, |(at, _)| &text[at + 1..]).to_owned()
        }
    };
    let name = package.map_or("", |(name, _)| name);
    let is_test = conventions::is_test_path(Path::new(&shown));
    let kind = match project.chosen_role(&[&shown, &text, name]) {
        Some(Role::Tests) => FrameKind::Test,
        Some(_) => FrameKind::Program,
        None if INLINE_SCRIPTS.iter().any(|inline| text.ends_with(inline)) => {
            FrameKind::InlineScript
        }
        None if text.starts_with('<') => FrameKind::Runtime,
        // A virtual environment's launcher may be inside the project.
        None if owner == CodeOwner::Dependency
            && path.parent().is_some_and(|dir| dir.ends_with("bin")) =>
        {
            FrameKind::Runtime
        }
        None if relative.is_some() && conventions::is_vendored(Path::new(&shown)) => {
            FrameKind::Dependency
        }
        None if relative.is_some() || project.has_name(name) => {
            if is_test {
                FrameKind::Test
            } else {
                FrameKind::Program
            }
        }
        None if conventions::is_runner_package(name) => FrameKind::Runner,
        None if conventions::is_command_line_package(name) => FrameKind::Dependency,
        None if package.is_some() => FrameKind::Package(name.into()),
        None if owner == CodeOwner::Dependency || conventions::is_vendored(path) => {
            FrameKind::Dependency
        }
        None if is_test => FrameKind::Test,
        None => FrameKind::Outside,
    };
    let test_lines = match &relative {
        _ if !text.ends_with(".rs") || !matches!(kind, FrameKind::Program | FrameKind::Outside) => {
            Vec::new()
        }
        Some(relative) => rust_tests::test_lines(&project.root.join(relative)),
        None => rust_tests::test_lines(path),
    };
    SourceFile { kind, shown, is_in_project: relative.is_some(), test_lines }
}

fn is_doctest(function: &str) -> bool {
    function.starts_with("rust_out::")
        || function.starts_with("doctest_bundle")
        || function.contains("_doctest_main_")
}

/// `function` without its generic arguments. `<a::B as c::D>::e` becomes `a::B::e`.
fn without_generics(function: &str) -> String {
    // Python calls a file's top level `<module>`.
    if function.starts_with('<') && !function.contains("::") {
        return function.to_owned();
    }
    let (mut plain, mut depth) = (String::new(), 0_usize);
    // A trait's name is skipped as if it were a generic argument that the type's bracket closes.
    let function = match function.strip_prefix('<') {
        Some(rest) => rest.trim_start_matches('&').replacen(" as ", "<", 1),
        None => function.to_owned(),
    };
    for letter in function.chars() {
        match letter {
            '<' | '[' => depth += 1,
            '>' | ']' => depth = depth.saturating_sub(1),
            _ if depth == 0 => plain.push(letter),
            _ => {}
        }
    }
    plain
}

/// The last name in `function` that its author wrote. Closures are numbered, so they are left out.
fn short_name(function: &str) -> Option<String> {
    let is_generated = |part: &&str| {
        let number = part.strip_prefix("func").unwrap_or(part);
        part.starts_with('{') || number.bytes().all(|byte| byte.is_ascii_digit())
    };
    function.rsplit([':', '.']).find(|part| !is_generated(part)).map(str::to_owned)
}

#[cfg(test)]
mod tests;
