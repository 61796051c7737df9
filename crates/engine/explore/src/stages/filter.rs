//! Applies `--phase-start`, `--phase-end` and `--only-path`, which restrict where crashes and
//! faults are tried.

use std::collections::{BTreeSet, HashSet};

use brownout_base::{abbreviated_list, printable};
use brownout_model::{CrashRules, CrashScope, DurabilityPoints, FaultSite, Timeline, TreePath};

use crate::globs::GlobList;
use crate::invariants::touched_paths;
use crate::{Error, ExploreOptions, Result};

/// Restricts crashes and faults to the phase of the workload and the paths that the user chose.
#[derive(Default)]
pub(super) struct CrashFilter {
    phase_start: Option<GlobList>,
    phase_end: Option<GlobList>,
    paths: Option<GlobList>,
    rules: CrashRules,
    /// The restriction as clauses for the report, each after a space. Empty if nothing is
    /// restricted.
    pub(super) description: String,
}

/// The globs for the phase marker `glob`, which must match a line of the workload's output.
fn phase_marker(option: &str, glob: &str, timeline: &Timeline) -> Result<GlobList> {
    let lines = timeline.trace().acks.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    let lines = lines.filter(|line| !line.is_empty());
    let globs = GlobList::for_lines(glob)?;
    if lines.clone().any(|line| globs.matches_text(line)) {
        return Ok(globs);
    }
    let printed = abbreviated_list(lines.map(|line| format!("\"{}\"", printable(line))));
    Err(Error::NoMatch {
        problem: format!("{option} {glob:?} matches no line of the workload's output"),
        remedy: format!("It must match a whole line, and the workload printed [{printed}]"),
    })
}

impl CrashFilter {
    /// Fails if a glob matches nothing in `timeline`, or if no crash point is left.
    pub(super) fn new(
        options: &ExploreOptions,
        timeline: &Timeline,
        rules: CrashRules,
    ) -> Result<Self> {
        let mut filter = Self { rules, ..Self::default() };
        let changed = || touched_paths(timeline).filter(|path| !path.as_bytes().is_empty());
        for glob in &options.paths {
            let globs = GlobList::new([glob])?;
            if !changed().any(|path| globs.matches_path(path)) {
                let changed = abbreviated_list(changed().collect::<BTreeSet<&TreePath>>());
                let problem =
                    format!("--only-path {glob:?} matches no path that the workload changes");
                let remedy = format!("The workload changed {changed}");
                return Err(Error::NoMatch { problem, remedy });
            }
        }
        if let Some(glob) = &options.phase_start {
            filter.phase_start = Some(phase_marker("--phase-start", glob, timeline)?);
            filter.description += &format!(" from the line {glob:?}");
        }
        if let Some(glob) = &options.phase_end {
            filter.phase_end = Some(phase_marker("--phase-end", glob, timeline)?);
            filter.description += &format!(" up to the line {glob:?}");
        }
        if !options.paths.is_empty() {
            filter.paths = Some(GlobList::new(&options.paths)?);
            filter.description += &format!(" on the paths {}", options.paths.join(", "));
        }
        let has_point = filter.workload_scope(timeline).points(timeline).next().is_some();
        if has_point { Ok(filter) } else { Err(Error::EmptyFilter) }
    }

    fn phase_scope(&self, timeline: &Timeline) -> CrashScope {
        let mut scope = CrashScope::default();
        if self.phase_start.is_some() || self.phase_end.is_some() {
            let marks = |marker: &Option<GlobList>, line: &[u8]| {
                marker.as_ref().is_some_and(|globs| globs.matches_text(line))
            };
            let starts = |line: &[u8]| marks(&self.phase_start, line);
            let ends = |line: &[u8]| marks(&self.phase_end, line);
            scope.keep_phases(timeline, self.phase_start.is_none(), starts, ends);
        }
        scope
    }

    fn restrict_to_paths(&self, mut scope: CrashScope, timeline: &Timeline) -> CrashScope {
        if let Some(paths) = &self.paths {
            let durability = DurabilityPoints::new(timeline, self.rules);
            scope.keep_paths(&durability, |path| paths.matches_path(path));
        }
        scope
    }

    /// The crash points and losses to try in a run of the workload.
    pub(super) fn workload_scope(&self, timeline: &Timeline) -> CrashScope {
        self.restrict_to_paths(self.phase_scope(timeline), timeline)
    }

    /// The crash points and losses to try in a recovery. Phases do not apply to a recovery.
    pub(super) fn recovery_scope(&self, timeline: &Timeline) -> CrashScope {
        self.restrict_to_paths(CrashScope::default(), timeline)
    }

    /// Whether the user chose `path`, or did not restrict the paths.
    pub(super) fn is_chosen_path(&self, path: &TreePath) -> bool {
        self.paths.as_ref().is_none_or(|paths| paths.matches_path(path))
    }

    /// A predicate for the calls in `timeline` that may be given a fault. Phases apply only to the
    /// workload.
    pub(super) fn fault_predicate(
        &self,
        timeline: &Timeline,
        is_workload: bool,
    ) -> impl Fn(&FaultSite) -> bool {
        let phases = if is_workload { self.phase_scope(timeline) } else { CrashScope::default() };
        // A file also depends on its directory, and on a temporary file that is renamed to it.
        let mut related: HashSet<TreePath> = HashSet::new();
        if let Some(paths) = &self.paths {
            let is_chosen = |path: &&TreePath| paths.matches_path(path);
            let renames =
                timeline.ops().filter(|&op| timeline.new_path(op).filter(is_chosen).is_some());
            related.extend(renames.map(|op| timeline.path(op).clone()));
            related.extend(touched_paths(timeline).filter(is_chosen).map(TreePath::parent));
        }
        move |site| {
            let is_on_chosen_path = match (&self.paths, &site.path) {
                (Some(globs), Some((path, _))) => {
                    globs.matches_path(path) || related.contains(path)
                }
                (globs, _) => globs.is_none(),
            };
            phases.has_point(site.point) && is_on_chosen_path
        }
    }
}
