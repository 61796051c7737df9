//! Cases that list directories: with small buffers, with seeks, and while the directory changes.

use super::helpers::*;
use crate::call::ListMode;

fn list(buf_len: usize, mode: ListMode) -> FsCall {
    FsCall::List { fd: F0, dir: "d".to_owned(), buf_len, mode }
}

/// How a case reads its directory, and what it changes meanwhile.
#[derive(Clone, Copy)]
enum Scenario {
    Plain,
    Seeking,
    Removing,
    Rewound,
    WhileAdding,
    WhileRemoving,
}

const SCENARIOS: [(&str, Scenario); 6] = [
    ("plain", Scenario::Plain),
    ("seeking", Scenario::Seeking),
    ("removing", Scenario::Removing),
    ("rewound", Scenario::Rewound),
    ("while-adding", Scenario::WhileAdding),
    ("while-removing-others", Scenario::WhileRemoving),
];

pub(super) fn add(cases: &mut CaseList) {
    cases.rule = "an entry that exists throughout a listing is returned exactly once, however \
        the directory is read or changed: readdir(3)";
    let sizes =
        [(0, 1, 64), (5, 1, 64), (100, 3, 64), (600, 4, 1024), (600, 4, 32_768), (60, 200, 512)];
    for (count, width, buf_len) in sizes {
        cases.is_costly = count > 5;
        let scenarios = if count == 0 { &SCENARIOS[..1] } else { &SCENARIOS };
        for &(id, scenario) in scenarios {
            cases.add(format!("listing/{id}-{count}-entries-in-{buf_len}-bytes"), move |s| {
                let width = width.min(s.env.params.name_max - "new".len());
                let bulk = |prefix: &str, stride, removes| FsCall::Bulk {
                    prefix: prefix.to_owned(),
                    count,
                    width,
                    stride,
                    removes,
                };
                s.create_dir("d", 0o755)?;
                s.setup([bulk("d/e", 1, false), open(F0, "d", O_DIRECTORY)])?;
                let first = list(buf_len, ListMode::OneBatch);
                let rest = list(buf_len, ListMode::ToEnd);
                s.test_all(match scenario {
                    Scenario::Plain => vec![rest],
                    Scenario::Seeking => vec![list(buf_len.min(1024), ListMode::Seeking)],
                    Scenario::Removing => {
                        vec![list(buf_len, ListMode::Removing), Close(F0), rmdir("d")]
                    }
                    Scenario::Rewound => {
                        let (add, remove) = (bulk("d/new", 4, false), bulk("d/e", 3, true));
                        vec![rest.clone(), add, remove, seek(F0, 0, SEEK_SET), rest]
                    }
                    Scenario::WhileAdding => vec![first, bulk("d/a", 2, false), rest],
                    Scenario::WhileRemoving => vec![first, bulk("d/e", 2, true), rest],
                })
            });
        }
    }
    cases.is_costly = false;
    cases.rule = "d_ino matches st_ino, and d_type is correct or DT_UNKNOWN: readdir(3)";
    for kind in FileKind::ALL {
        for (id, moves) in [("new", false), ("renamed", true)] {
            cases.add(format!("listing/entry-of-{id}-{}", kind.name()), move |s| {
                s.create_dir("d", 0o755)?;
                s.create_file("d/x", 0)?;
                s.create(if moves { "y" } else { "d/y" }, kind)?;
                if moves {
                    s.setup([rename("y", if kind == Dir { "d/y" } else { "d/x" })])?;
                }
                s.observe()?;
                s.test_all([open(F0, "d", O_DIRECTORY), list(4096, ListMode::ToEnd)])
            });
        }
    }
    cases.rule = "an open directory can be listed after it is renamed, and is empty once it is \
        removed: rmdir(2)";
    cases.add("listing/of-a-moved-dir", |s| {
        s.create_fixture("d", FileFixture::NonEmptyDir)?;
        s.test_all([open(F0, "d", O_DIRECTORY), rename("d", "e"), list(4096, ListMode::ToEnd)])
    });
    cases.add("open-file/fstat-of-a-removed-dir", |s| {
        s.create_dir("d", 0o755)?;
        s.test_all([open(F0, "d", O_DIRECTORY), rmdir("d")])
    });
    cases.add("listing/of-a-removed-dir", |s| {
        s.create_dir("d", 0o755)?;
        s.setup([open(F0, "d", O_DIRECTORY)])?;
        // The previous case covers `fstat` of a removed directory, so do not report that again.
        s.observe_mode = FileInspectionSchedule::Never;
        s.test_all([rmdir("d"), list(4096, ListMode::ToEnd)])
    });
}
