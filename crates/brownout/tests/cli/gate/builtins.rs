//! Tests of the built-in gates, each on a correct tree and on trees with deliberate faults.

use super::TestRepo;
use crate::support::has_program;

impl TestRepo {
    /// Asserts that the gate fails while the file `name` contains `text`. The
    /// file is then restored.
    #[track_caller]
    fn assert_detects(&self, keys: &str, name: &str, text: &str) {
        let path = self.0.path("repo").join(name);
        let old = path.try_exists().unwrap().then(|| std::fs::read(&path).unwrap());
        self.write(name, text);
        self.gate(keys).fails_with(&["gate/g"]);
        old.map_or_else(|| std::fs::remove_file(&path), |old| std::fs::write(&path, old)).unwrap();
    }
}

#[test]
fn inventory_needs_each_file_listed_and_each_test_run() {
    let list = "| `io.c` | [x](../src/x/util.c) |\r\nAlso y/util.c.\n";
    let repo = TestRepo::new(&[
        ("src/io.c", ""),
        ("src/x/util.c", ""),
        ("src/y/util.c", ""),
        ("doc/list.md", list),
        ("test/seek.c", ""),
        ("run.sh", "cc \"$here/seek.c\" # not map.c\n"),
        ("Makefile", "o = io.o x/util.o y/util.o"),
    ]);
    let keys = "inventory = { files = 'src/**/*.c', lists = 'doc/list.md', tests = 'test/*.c', runners = '*.sh' }";
    repo.gate(keys).is("PASS");
    repo.assert_detects(keys, "src/o.c", "");
    repo.assert_detects(keys, "doc/list.md", "io.c util.c x/util.c");
    let stale = format!("{list}| **src/gone.c** | as src/*.c and src/<name>.c |");

    repo.assert_detects(keys, "doc/list.md", &stale);
    repo.assert_detects(keys, "doc/list.md", &format!("| gone.c |\n{list}"));
    let make = "inventory = { files = 'src/**/*.c', lists = 'objects.mk', by-stem = true }";
    let objects = "o = io.o x/util.o y/util.o \\\n made.o\n";
    repo.assert_detects(make, "objects.mk", objects);
    repo.write("objects.mk", &format!("{objects}made.c: ; ./generate"));
    repo.gate(make).is("PASS");
    let spelt = format!("{list} ./src/io.c, https://example.org/r/src/io.c, test/seek.c");
    repo.write("doc/all.md", &spelt);
    repo.gate("inventory = { files = '**/*.c', lists = 'doc/all.md' }").is("PASS");
    repo.assert_detects(keys, "test/map.c", "");
    repo.gate("inventory = { files = 'src/**/*.c', lists = 'Makefile', by-stem = true }")
        .is("PASS");
    repo.assert_could_not_run("inventory = { files = 'lib/*.c', lists = 'Makefile' }");
    repo.assert_could_not_run("inventory = { files = 'src/io.c', lists = 'doc/list.md' }");
    repo.write("doc/list.md", &format!("{list} planted_by_the_controlio.c"));
    repo.assert_could_not_run(keys);
    repo.1.snapshot();
}

#[test]
fn citations_must_resolve_and_contain_their_symbols() {
    let doc = "\u{feff}| `open_file()` | io.c:2 | Opens it. Once. |\r\n| `close_file` | `src/io.c:3-4` |\r\n\r\n\
        `other` is elsewhere. The call `Io::close_file`\nis at ../src/io.c:4, at 12:30, on http://a.c:80 and example.org:443.\n\n\
        See io.c:1 and up/theirs.c:9.\n```\ngone.c:1: error\n```\n";
    let repo = TestRepo::new(&[("src/io.c", "\nopen_file(\n\nclose_file(\n"), ("doc/a.md", doc)]);
    let keys = "citations = { docs = 'doc/*.md', foreign = 'up' }";
    repo.gate(keys).is("PASS");
    repo.assert_detects(keys, "src/io.c", "\n\nopen_file(\nclose_file(\n");
    repo.write("doc/b.md", "`open_file` returns `int` at io.c:4");
    let source = "\nopen_file(\n\nint close_file(\n";
    repo.assert_detects(keys, "src/io.c", source);
    repo.write("doc/b.md", "");
    repo.assert_detects(keys, "src/io.c", "\nreopen_file(\n\nclose_file(\n");
    repo.assert_detects(keys, "doc/b.md", "\nio.c:5");
    repo.assert_detects(keys, "doc/b.md", "io.c:0 io.c:99999999999999999999999");
    repo.assert_detects(keys, "doc/b.md", "gone.c:1");
    repo.assert_detects(keys, "doc/b.md", "`close_file` is io.c:2 and `open_file` is io.c:4");
    repo.assert_detects(
        keys,
        "doc/b.md",
        "io.c:2,9 and [x](io.c#L9). `pub fn open_file<T>()` is, e.g. at io.c:1",
    );
    repo.assert_detects(keys, "lib/io.c", "");
    repo.write("src/common.c", &"err = 0;\n".repeat(11));
    repo.write("doc/b.md", "`open_file` sets `err` at common.c:3");
    repo.gate(keys).is("PASS");
    repo.write("doc/b.md", "");
    repo.write("doc/a.md", "Nothing.");
    repo.assert_could_not_run(keys);
    repo.1.snapshot();
}

#[test]
fn history_needs_real_commits_and_one_current_version() {
    let repo =
        TestRepo::new(&[("README.md", "The tree is at 0.10.0.\n"), ("CHANGELOG.md", "abc1234")]);
    let keys = "history = { changelog = 'CHANGELOG.md', subjects = true, versions = [{ files = '*.md', pattern = 'is at ([0-9.]+)', sample = 'is at 1.2' }] }";
    repo.assert_could_not_run(keys);
    if !has_program("git") {
        return;
    }
    let hash = repo.sh(
        "git init -q; git commit -q --allow-empty -m 'Open files'; git rev-parse --short=12 HEAD",
    );
    repo.sh("git commit -q --allow-empty -m Next");
    let stray = repo.sh("git commit-tree -m 'Open files' HEAD^{tree} -p HEAD");
    let log = format!("## 0.9.0 (20261227)\n| 0.10.0 | `{hash}` | Open files, defaced |\n");
    repo.write("CHANGELOG.md", &log);
    repo.gate(keys).is("PASS");
    repo.assert_detects(keys, "CHANGELOG.md", &format!("{log}| 0.8.0 | | Lost |"));
    repo.assert_detects(keys, "CHANGELOG.md", &log.replace(&hash, &stray));
    repo.assert_detects(keys, "CHANGELOG.md", &log.replace("Open", "Shut"));
    repo.assert_detects(keys, "CHANGELOG.md", &log.replace("0.9.0", "0.10.0"));
    repo.assert_detects(keys, "CHANGELOG.md", &format!("{log}# store 1.0.0-rc.10\n# 1.0.0-rc.9"));
    repo.assert_detects(
        keys,
        "CHANGELOG.md",
        &format!("{log}[x](https://example.org/a/commit/abc1234)"),
    );
    repo.assert_detects(keys, "status.md", "It is at 0.9.0");
    repo.write("README.md", "Reworded.");
    repo.assert_could_not_run(keys);
    repo.sh("git clone -q --depth 1 \"file://$PWD\" ../shallow; rm -rf .git; mv ../shallow/.git .");
    repo.assert_could_not_run(keys);
    repo.write("CHANGELOG.md", "## 1.0");
    repo.sh("rm -rf .git; git init -q");
    repo.assert_could_not_run(keys);
    repo.sh("git commit -q --allow-empty -m First");
    repo.assert_could_not_run(keys);
    repo.1.snapshot();
}

#[test]
fn provenance_needs_a_row_for_each_file_and_identical_copies() {
    let table = "\u{feff}File,Kind,Origin,Licence\r\n\r\nsrc/a.c, Carried ,sys/a.c,BSD\r\n,,,\r\n./src/b.c,ours\r\n";
    let repo = TestRepo::new(&[
        ("src/a.c", "same"),
        ("src/b.c", ""),
        ("origins.csv", table),
        ("../up/sys/a.c", "same"),
    ]);
    let keys = "provenance = { files = 'src', table = 'origins.csv', originals = '../up' }";
    repo.gate(keys).is("PASS");
    repo.assert_detects(keys, "src/c.c", "");
    repo.assert_detects(keys, "src/a.c", "\u{feff}same");
    repo.assert_detects(keys, "origins.csv", &format!("{table}src/gone.c,ours\n"));
    repo.assert_detects(keys, "origins.csv", &format!("{table}src/b.c,ours\n"));
    repo.assert_detects(keys, "origins.csv", &table.replace("Carried", "caried"));
    repo.assert_detects(keys, "origins.csv", &table.replace("sys/", "gone/"));
    repo.assert_could_not_run(&keys.replace("../up", "../gone"));
    let by_hash = "provenance = { files = 'src/a*', table = 'origins.csv' }";
    repo.assert_could_not_run(by_hash);
    repo.sh("printf 'file,kind,origin,sha256\\nsrc/a.c,carried,x,%.64s' \"$(sha256sum src/a.c)\" > origins.csv");
    repo.assert_could_not_run(by_hash);
    repo.assert_detects(by_hash, "src/a.c", "other");
    repo.1.snapshot();
    if has_program("git") {
        let commit = repo.sh("cd ../up; git init -q; git add .; git commit -qm one; echo later > sys/a.c; git rev-parse HEAD");
        let pinned =
            format!("file,kind,origin,commit\nsrc/a.c,carried,sys/a.c,{commit}\nsrc/b.c,ours");
        repo.write("origins.csv", &pinned);
        repo.gate(keys).is("PASS");
        repo.assert_detects(keys, "src/a.c", "later\n");
    }
    let repo = TestRepo::new(&[("src/a.c", ""), ("origins.csv", &table.replace(',', ";"))]);
    repo.assert_could_not_run(keys);
    repo.sh("rm origins.csv");
    repo.assert_could_not_run(keys);
    repo.1.snapshot();
}

#[test]
fn absence_fails_when_a_symbol_called_unimplemented_is_defined() {
    let doc = "`igetv()` and `Store::compact` are not\ncarried. ->iterate is not written. `old()` was not implemented at abc1234.\nQuotas are not implemented.\n";
    let code = "/* int igetv(void) {} */\nint igetv(void);\nint old(void) {\n\tif (igetv()) {\n\t\tops->iterate = 0;\n\t}\n}\n";
    let repo = TestRepo::new(&[
        ("a.md", doc),
        ("src/a.c", code),
        ("src/log.rs", "impl Log { fn compact() { if igetv() {} } }"),
    ]);
    let keys = "absence = { docs = '*.md', sources = 'src' }";
    repo.gate(keys).is("PASS");
    repo.assert_detects(keys, "src/b.c", "static int\nigetv(struct a *b,\n void (*c)(int))\n{\n}");
    repo.assert_detects(keys, "src/b.c", "struct ops o = {\n\t.iterate\t= go,\n};");
    repo.assert_detects(keys, "src/b.rs", "impl Store {\n    pub fn compact(&self) {}\n}");
    repo.assert_detects(
        keys,
        "b.md",
        "The `old()` function is **not** currently implemented. `compact` is not written to disk.",
    );
    repo.assert_detects(keys, "src/b.py", "def igetv():\n    pass");
    repo.write("a.md", "All is done.");
    repo.assert_could_not_run(keys);
    repo.1.snapshot();
}
