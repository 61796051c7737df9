//! The languages that `brownout init` knows: how each is detected, and its starter.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use brownout_report::{read_text, shell_word};
use walkdir::{DirEntry, WalkDir};

/// The starter's directory. With its hyphen, Python's packaging tools do not take it for a package.
const STARTER_DIR: &str = "crash-test";
/// Directories that hold dependencies or generated files, and so say nothing of the language.
const SKIPPED_DIRS: [&str; 7] =
    ["node_modules", "target", "vendor", "build", "dist", "venv", STARTER_DIR];
/// Detection looks at no more directory entries than this.
const MAX_ENTRIES: usize = 20_000;
const MAX_DEPTH: usize = 8;

/// The language of a project, which decides its starter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant is the name of a language")]
pub enum ProjectLanguage {
    Python,
    Go,
    Node,
    Rust,
    Java,
    C,
    Shell,
}

/// A starter program, with the shell commands that build and run it.
pub(super) struct Starter {
    /// The directory for `files`, relative to the project.
    pub(super) dir: PathBuf,
    /// The name and the contents of each file. The first is the program.
    pub(super) files: Vec<(&'static str, &'static str)>,
    /// The compiler or the interpreter.
    pub(super) tool: &'static str,
    /// Compiles the program into `dir/build`. It runs in the project's directory.
    pub(super) build: Option<String>,
    /// Runs the program from any directory.
    pub(super) run: String,
}

/// The name and the contents of a file in `starters`.
macro_rules! starter_file {
    ($name:literal) => {
        ($name, include_str!(concat!("../../../starters/", $name)))
    };
}

fn has_file(dir: &Path, name: &str) -> bool {
    // brownout: allow(exists) it only chooses a starter
    dir.join(name).is_file()
}

impl ProjectLanguage {
    /// Every language.
    pub const ALL: [Self; 7] =
        [Self::Python, Self::Go, Self::Node, Self::Rust, Self::Java, Self::C, Self::Shell];

    /// The language's name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Python => "python",
            Self::Go => "go",
            Self::Node => "node",
            Self::Rust => "rust",
            Self::Java => "java",
            Self::C => "c",
            Self::Shell => "shell",
        }
    }

    /// The usual command that runs a test suite in this language.
    pub fn test_command(self) -> &'static [&'static str] {
        match self {
            Self::Python => &["pytest"],
            // A cached result would run no test.
            Self::Go => &["go", "test", "-count=1", "./..."],
            Self::Node => &["npm", "test"],
            Self::Rust => &["cargo", "test"],
            Self::Java if has_file(Path::new("."), "gradlew") => &["./gradlew", "test"],
            Self::Java => &["mvn", "test"],
            Self::C | Self::Shell => &["make", "test"],
        }
    }

    /// The manifests that mark a project in this language, and the extensions of its source files.
    fn markers(self) -> (&'static [&'static str], &'static [&'static str]) {
        match self {
            Self::Python => {
                (&["pyproject.toml", "setup.py", "requirements.txt", "Pipfile"], &["py"])
            }
            Self::Go => (&["go.mod", "go.work"], &["go"]),
            Self::Node => (&["package.json"], &["js", "mjs", "cjs", "ts"]),
            Self::Rust => (&["Cargo.toml"], &["rs"]),
            Self::Java => (&["pom.xml", "build.gradle", "build.gradle.kts"], &["java", "kt"]),
            Self::C => (&["CMakeLists.txt", "meson.build", "configure.ac"], &["c", "cc", "cpp"]),
            Self::Shell => (&[], &["sh"]),
        }
    }

    /// Of the languages that have a manifest in `dir`, returns the one with the most source files.
    /// If none has a manifest, the source files alone decide.
    pub fn detect(dir: &Path) -> Self {
        let is_own = |entry: &DirEntry| {
            let name = entry.file_name().to_string_lossy();
            entry.depth() == 0 || !(name.starts_with('.') || SKIPPED_DIRS.contains(&&*name))
        };
        let mut counts = Self::ALL.map(|_| 0_usize);
        let walk = WalkDir::new(dir).max_depth(MAX_DEPTH).sort_by_file_name().into_iter();
        // brownout: allow(dropped-entries) the result is only a default
        for entry in walk.filter_entry(is_own).take(MAX_ENTRIES).flatten() {
            let extension = entry.path().extension().and_then(OsStr::to_str).unwrap_or_default();
            for (language, count) in Self::ALL.iter().zip(&mut counts) {
                *count += usize::from(language.markers().1.contains(&extension));
            }
        }
        let (mut best, mut best_score) = (Self::Shell, (false, 0));
        for (language, count) in Self::ALL.into_iter().zip(counts) {
            let score = (language.markers().0.iter().any(|name| has_file(dir, name)), count);
            if score > best_score {
                (best, best_score) = (language, score);
            }
        }
        best
    }

    /// The starter for the project in `project`.
    pub(super) fn starter(self, project: &Path) -> Starter {
        let mut path = PathBuf::from(STARTER_DIR);
        if self == Self::Rust
            && let Some(member) = member_of_wildcard_workspace(project)
        {
            path = member.join(STARTER_DIR);
        }
        let dir = shell_word(&path);
        let full = format!("\"$BROWNOUT_PROJECT\"/{dir}");
        let (mut files, tool, build, run) = match self {
            Self::Python => {
                let has_venv = has_file(project, ".venv/bin/python");
                let python = if has_venv { "./.venv/bin/python" } else { "python3" };
                let run = format!("{python} -B {full}/starter.py");
                (vec![starter_file!("starter.py")], python, None, run)
            }
            Self::Go => {
                let build = format!("go build -o {dir}/build/starter {dir}/starter.go");
                (
                    vec![starter_file!("starter.go")],
                    "go",
                    Some(build),
                    format!("{full}/build/starter"),
                )
            }
            Self::Node => (
                vec![starter_file!("starter.mjs")],
                "node",
                None,
                format!("node {full}/starter.mjs"),
            ),
            Self::Rust => {
                // Cargo would leave out of brownout's own package a directory with a Cargo.toml.
                let manifest = ("Cargo.toml", starter_file!("manifest.toml").1);
                let build = format!("cd {dir} && cargo build --quiet --target-dir build");
                let run = format!("{full}/build/debug/starter");
                (vec![starter_file!("starter.rs"), manifest], "cargo", Some(build), run)
            }
            Self::Java => {
                let classes = ["target/classes", "build/classes/java/main"];
                let build =
                    format!("javac -g -cp {} -d {dir}/build {dir}/Starter.java", classes.join(":"));
                let classes = classes.map(|path| format!("\"$BROWNOUT_PROJECT\"/{path}")).join(":");
                // The JVM's performance data would be a write outside the data directory.
                let run = format!("java -XX:-UsePerfData -cp {full}/build:{classes} Starter");
                (vec![starter_file!("Starter.java")], "javac", Some(build), run)
            }
            Self::C => {
                let build = format!(
                    "mkdir -p {dir}/build && cc -g -DBROWNOUT_STARTER -o {dir}/build/starter {dir}/starter.c"
                );
                (
                    vec![starter_file!("starter.c")],
                    "cc",
                    Some(build),
                    format!("{full}/build/starter"),
                )
            }
            Self::Shell => {
                (vec![starter_file!("starter.sh")], "sh", None, format!("sh {full}/starter.sh"))
            }
        };
        if build.is_some() {
            files.push((".gitignore", "/build\n"));
        }
        Starter { dir: path, files, tool, build, run }
    }
}

/// A member of the Cargo workspace in `project`, if the workspace has `members = ["*"]`. A new
/// directory at the top of such a workspace would break its build.
fn member_of_wildcard_workspace(project: &Path) -> Option<PathBuf> {
    // A manifest that cannot be read does not build either.
    let manifest: toml::Table = read_text(&project.join("Cargo.toml")).ok()?.parse().ok()?;
    let members = manifest.get("workspace")?.get("members")?.as_array()?;
    if !members.iter().any(|member| matches!(member.as_str(), Some("*" | "./*" | "*/"))) {
        return None;
    }
    let entries = WalkDir::new(project).min_depth(1).max_depth(1).sort_by_file_name();
    // brownout: allow(dropped-entries) any member will do
    let member = entries.into_iter().flatten().find(|it| has_file(it.path(), "Cargo.toml"))?;
    Some(member.file_name().into())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn project(files: &str) -> tempfile::TempDir {
        let dir = tempfile::tempdir().unwrap();
        for name in files.split_whitespace() {
            let path = dir.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "[workspace]\nmembers = ['*']\n").unwrap();
        }
        dir
    }

    #[test]
    fn a_manifest_outranks_source_files_and_dependencies_do_not_count() {
        for (files, language) in [
            ("README", ProjectLanguage::Shell),
            ("Makefile a.c b.c gen.py", ProjectLanguage::C),
            ("go.mod a.py b.py", ProjectLanguage::Go),
            (
                "package.json setup.py a.js src/a.py node_modules/b.js .x/c.js",
                ProjectLanguage::Python,
            ),
            ("pom.xml", ProjectLanguage::Java),
        ] {
            assert_eq!(ProjectLanguage::detect(project(files).path()), language, "{files}");
        }
    }

    #[test]
    fn the_rust_starter_does_not_become_a_member_of_a_wildcard_workspace() {
        let dir = project("Cargo.toml core/Cargo.toml");
        assert_eq!(ProjectLanguage::Rust.starter(dir.path()).dir, Path::new("core/crash-test"));
    }
}
