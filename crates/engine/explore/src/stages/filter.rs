//! Applies `--phase-start`, `--phase-end` and `--only-path`, which restrict where crashes and
//! faults are tried.

use std::collections::{BTreeSet, HashSet};

use brownout_base::printable;
use brownout_model::{CrashRules, CrashScope, Durability, FaultSite, Timeline, TreePath};

use crate::globs::GlobList;
use crate::reporter::abbreviated_list;
use crate::{Error, ExploreOptions};

/// Restricts crashes and faults to the phase of the workload and the paths that the user chose.
#[derive(Clone)]
pub(super) struct CrashFilter {
    phase_start: Option<GlobList>,
    phase_end: Option<GlobList>,
    paths: Option<GlobList>,
    rules: CrashRules,
    /// The restriction as text for the report. Empty if nothing is restricted.
    pub(super) description: String,
}

/// Every path that an operation of `timeline` names.
fn touched_paths(timeline: &Timeline) -> impl Iterator<Item = &TreePath> {
    timeline.ops().flat_map(|op| [timeline.path(op)].into_iter().chain(timeline.new_path(op)))
}

impl CrashFilter {
    /// Fails if a glob matches nothing in `timeline`, or if no crash point is left.
    pub(super) fn new(
        options: &ExploreOptions,
        timeline: &Timeline,
        rules: CrashRules,
    ) -> Result<Self, Error> {
        let lines = || {
            timeline
                .trace()
                .acks
                .split(|&byte| byte == b'\n')
                .map(<[u8]>::trim_ascii)
                .filter(|line| !line.is_empty())
        };
        let marker = |subject: &'static str, glob: &String| {
            let globs = GlobList::for_lines(glob)?;
            if lines().any(|line| globs.matches_text(line)) {
                return Ok(globs);
            }
            let remedy = format!(
                "It must match a whole line, and the workload printed [{}]",
                abbreviated_list(lines().map(|line| format!("\"{}\"", printable(line))))
            );
            Err(Error::NoMatch {
                subject,
                glob: glob.clone(),
                matches: "no line of the workload's output",
                remedy,
            })
        };
        let changed = || touched_paths(timeline).filter(|path| !path.as_bytes().is_empty());
        for glob in &options.paths {
            let globs = GlobList::new([glob])?;
            if !changed().any(|path| globs.matches_path(path)) {
                let remedy = format!(
                    "The workload changed {}",
                    abbreviated_list(changed().collect::<BTreeSet<&TreePath>>())
                );
                return Err(Error::NoMatch {
                    subject: "--only-path",
                    glob: glob.clone(),
                    matches: "no path that the workload changes",
                    remedy,
                });
            }
        }
        let clauses = [
            options.phase_start.as_ref().map(|glob| format!("from the line {glob:?}")),
            options.phase_end.as_ref().map(|glob| format!("up to the line {glob:?}")),
            (!options.paths.is_empty())
                .then(|| format!("on the paths {}", options.paths.join(", "))),
        ];
        let filter = Self {
            phase_start: options
                .phase_start
                .as_ref()
                .map(|glob| marker("--phase-start", glob))
                .transpose()?,
            phase_end: options
                .phase_end
                .as_ref()
                .map(|glob| marker("--phase-end", glob))
                .transpose()?,
            paths: (!options.paths.is_empty())
                .then(|| GlobList::new(&options.paths))
                .transpose()?,
            rules,
            description: clauses.into_iter().flatten().collect::<Vec<String>>().join(" "),
        };
        let has_point = filter.workload_scope(timeline).points(timeline).next().is_some();
        if has_point { Ok(filter) } else { Err(Error::EmptyFilter) }
    }

    fn phase_scope(&self, timeline: &Timeline) -> CrashScope {
        let mut scope = CrashScope::default();
        if self.phase_start.is_some() || self.phase_end.is_some() {
            let marks = |marker: &Option<GlobList>, line: &[u8]| {
                marker.as_ref().is_some_and(|globs| globs.matches_text(line))
            };
            scope.keep_phases(
                timeline,
                self.phase_start.is_none(),
                |line| marks(&self.phase_start, line),
                |line| marks(&self.phase_end, line),
            );
        }
        scope
    }

    fn restrict_to_paths(&self, mut scope: CrashScope, timeline: &Timeline) -> CrashScope {
        if let Some(paths) = &self.paths {
            scope.keep_paths(&Durability::new(timeline, self.rules), |path| {
                paths.matches_path(path)
            });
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
            let renames = timeline
                .ops()
                .filter(|&op| timeline.new_path(op).is_some_and(|path| paths.matches_path(path)));
            related.extend(renames.map(|op| timeline.path(op).clone()));
            related.extend(
                touched_paths(timeline)
                    .filter(|path| paths.matches_path(path))
                    .map(TreePath::parent),
            );
        }
        move |site| {
            let is_on = |paths: &GlobList| {
                site.path
                    .as_ref()
                    .is_some_and(|(path, _)| paths.matches_path(path) || related.contains(path))
            };
            phases.has_point(site.point) && self.paths.as_ref().is_none_or(is_on)
        }
    }
}
