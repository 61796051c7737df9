//! The phase and the paths to which crashes and faults are restricted.

use std::collections::{BTreeSet, HashSet};

use brownout_base::printable;
use brownout_model::{Durability, Focus, Rules, Sighting, Timeline, TreePath};

use crate::globs::Globs;
use crate::voice::some_of;
use crate::{Error, Exploring};

#[derive(Clone)]
pub(super) struct Aim {
    start: Option<Globs>,
    end: Option<Globs>,
    paths: Option<Globs>,
    rules: Rules,
    /// The restriction in words. It is empty if there is none.
    pub(super) description: String,
}

/// Every path that an operation of `timeline` names.
fn touched(timeline: &Timeline) -> impl Iterator<Item = &TreePath> {
    timeline.ops().flat_map(|op| [timeline.path(op)].into_iter().chain(timeline.new_path(op)))
}

impl Aim {
    /// Refuses a glob that nothing in `timeline` matches.
    pub(super) fn new(
        exploring: &Exploring,
        timeline: &Timeline,
        rules: Rules,
    ) -> Result<Self, Error> {
        let lines = || {
            timeline
                .trace()
                .acks
                .split(|&byte| byte == b'\n')
                .map(<[u8]>::trim_ascii)
                .filter(|line| !line.is_empty())
        };
        let marker = |what: &'static str, glob: &String| {
            let globs = Globs::for_lines(glob)?;
            if lines().any(|line| globs.match_text(line)) {
                return Ok(globs);
            }
            let remedy = format!(
                "It must match a whole line, and the workload printed [{}]",
                some_of(lines().map(|line| format!("\"{}\"", printable(line))))
            );
            Err(Error::NoMatch { what, glob: glob.clone(), matches: "no printed line", remedy })
        };
        let changed = || touched(timeline).filter(|path| !path.as_bytes().is_empty());
        for glob in &exploring.paths {
            let globs = Globs::new([glob])?;
            if !changed().any(|path| globs.cover(path)) {
                let remedy = format!(
                    "The workload changed {}",
                    some_of(changed().collect::<BTreeSet<&TreePath>>())
                );
                return Err(Error::NoMatch {
                    what: "--only-path",
                    glob: glob.clone(),
                    matches: "nothing that changes",
                    remedy,
                });
            }
        }
        let words = [
            exploring.phase_start.as_ref().map(|glob| format!("from a line {glob:?}")),
            exploring.phase_end.as_ref().map(|glob| format!("up to a line {glob:?}")),
            (!exploring.paths.is_empty())
                .then(|| format!("at the paths {}", exploring.paths.join(", "))),
        ];
        let aim = Self {
            start: exploring
                .phase_start
                .as_ref()
                .map(|glob| marker("--phase-start", glob))
                .transpose()?,
            end: exploring
                .phase_end
                .as_ref()
                .map(|glob| marker("--phase-end", glob))
                .transpose()?,
            paths: (!exploring.paths.is_empty())
                .then(|| Globs::new(&exploring.paths))
                .transpose()?,
            rules,
            description: words.into_iter().flatten().collect::<Vec<String>>().join(" "),
        };
        let has_point = aim.workload(timeline).points(timeline).next().is_some();
        if has_point { Ok(aim) } else { Err(Error::EmptyFocus) }
    }

    fn phases(&self, timeline: &Timeline) -> Focus {
        let mut focus = Focus::default();
        if self.start.is_some() || self.end.is_some() {
            let marks = |marker: &Option<Globs>, line: &[u8]| {
                marker.as_ref().is_some_and(|globs| globs.match_text(line))
            };
            focus.keep_phases(
                timeline,
                self.start.is_none(),
                |line| marks(&self.start, line),
                |line| marks(&self.end, line),
            );
        }
        focus
    }

    fn narrowed(&self, mut focus: Focus, timeline: &Timeline) -> Focus {
        if let Some(paths) = &self.paths {
            focus.keep_paths(&Durability::new(timeline, self.rules), |path| paths.cover(path));
        }
        focus
    }

    /// Where a run of the workload is crashed.
    pub(super) fn workload(&self, timeline: &Timeline) -> Focus {
        self.narrowed(self.phases(timeline), timeline)
    }

    /// Where a recovery is. It has no phases.
    pub(super) fn recovery(&self, timeline: &Timeline) -> Focus {
        self.narrowed(Focus::default(), timeline)
    }

    /// Which calls of the run that `timeline` records may fail. Those of a recovery have no phase.
    pub(super) fn calls(
        &self,
        timeline: &Timeline,
        is_workload: bool,
    ) -> impl Fn(&Sighting) -> bool {
        let phases = if is_workload { self.phases(timeline) } else { Focus::default() };
        // A file relies on its directory, and on the temporary file that becomes it.
        let mut kin: HashSet<TreePath> = HashSet::new();
        if let Some(paths) = &self.paths {
            let renames = timeline
                .ops()
                .filter(|&op| timeline.new_path(op).is_some_and(|path| paths.cover(path)));
            kin.extend(renames.map(|op| timeline.path(op).clone()));
            kin.extend(touched(timeline).filter(|path| paths.cover(path)).map(TreePath::parent));
        }
        move |seen| {
            let on = |paths: &Globs| {
                seen.path.as_ref().is_some_and(|(path, _)| paths.cover(path) || kin.contains(path))
            };
            phases.has_point(seen.point) && self.paths.as_ref().is_none_or(on)
        }
    }
}
