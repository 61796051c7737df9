//! Finds unsafe saves in the calls of a suite, as those calls arrive.
//!
//! This module finds a draft that is renamed before it is synced, and a synced file whose name never
//! is. [`removals`] finds a removal before its replacement is durable.
//!
//! A scratch file is one that the program creates and deletes within one request. Nothing is lost
//! with it, so most unsafe saves count only once their file is known not to be one.

mod files;
mod kills;
mod late_writes;
mod locks;
mod names;
mod operations;
mod removals;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::path::Path;
use std::time::SystemTime;

use brownout_record::{CallOrder, FileCall, FileEntry, FileId, FileStatus, OpenMode};

use self::files::{Contents, FileTable, TrackedFile};
use self::kills::KilledProcesses;
use self::late_writes::SaveIfGrown;
use self::locks::ReplacedLocks;
use self::names::{DraftSigns, Name, NameChange, may_be_data_lock};
use self::operations::is_one_request;
use self::removals::RemovalTracker;
use crate::attribution::{CodePlace, FileCaller, Role, Task};
use crate::findings::{Findings, SaveDefect, Step, UnsafeSave};

/// Past this many tracked files, the older half is forgotten.
pub(crate) const MAX_TRACKED_FILES: usize = 100_000;
const MAX_DEFERRED_DIRS: usize = 10_000;

/// Why a file is no longer tracked.
#[derive(Clone, Copy)]
enum UntrackReason<'a> {
    RemovedBy(&'a FileCaller),
    /// Another file has taken its name, which may still be synced.
    Replaced,
    /// The file stays as it is.
    Kept,
    /// The suite was stopped, so its name might yet have been synced.
    Unfinished,
}

/// A rename or a link.
struct RenameOrLink<'a> {
    step: Step,
    file: &'a FileStatus,
    /// The earlier name, if the file is known to have had one.
    from: Option<&'a Path>,
    to: &'a FileEntry,
    replaces_data: bool,
}

/// Follows the program's files, and collects its unsafe saves.
#[derive(Default)]
pub(crate) struct SaveTracker {
    files: FileTable,
    removals: RemovalTracker,
    locks: ReplacedLocks,
    kills: KilledProcesses,
    /// The unsynced names of replaced files, and how often each occurred. A later sync of their
    /// directory withdraws them.
    deferred: HashMap<FileId, Vec<(UnsafeSave, u64)>>,
    /// The places that have created a file which was then saved under another name.
    draft_places: HashSet<CodePlace>,
    /// When files with unsynced contents were last forgotten.
    forgot_at: Option<SystemTime>,
    /// The time of the latest call.
    now: u64,
    pub(crate) findings: Findings,
    /// The places at which the program wrote a file in place, with `O_TRUNC`.
    pub(crate) overwrites: BTreeSet<CodePlace>,
    /// A place at which the program saved a file that may have been forgotten.
    pub(crate) unjudged_save: Option<CodePlace>,
    /// A place whose process was killed before it could show whether it syncs a name.
    pub(crate) killed_save: Option<CodePlace>,
}

impl SaveTracker {
    /// Whether any file called `name` has been written in this run.
    pub(crate) fn has_written(&self, name: &OsStr) -> bool {
        self.removals.has_written(name)
    }

    /// Notes that `task` has opened a file called `name` in order to read it.
    pub(crate) fn read(&mut self, task: Task, name: &OsStr) {
        self.removals.read(&self.files, task, name, self.now);
    }

    /// Applies a `call` that `actor` has made.
    pub(crate) fn apply(&mut self, actor: &FileCaller, call: &FileCall, order: CallOrder) {
        self.now = order.ended;
        let step = |call, path: &Path, to: Option<&Path>| Step {
            number: order.ended,
            call,
            path: path.to_owned(),
            to: to.map(Path::to_owned),
            actor: actor.clone(),
        };
        self.judge_late_writes(actor, call);
        match call {
            FileCall::Opened { file, entry, mode } => {
                let path = entry.as_ref().map_or(Path::new(""), |entry| &entry.path);
                let call = if mode.created { "create" } else { "open" };
                self.opened(step(call, path, None), file, entry.as_ref(), *mode);
            }
            FileCall::MadeDir { file, entry } => {
                let mode = OpenMode { created: true, ..OpenMode::default() };
                self.opened(step("mkdir", &entry.path, None), file, Some(entry), mode);
            }
            FileCall::Renamed { file, from, to, replaced, exchanged } => {
                let replaces_data =
                    replaced.is_some_and(|old| *exchanged || (!old.is_dir && old.stamp.size > 0));
                let rename = |file, from, to| {
                    let (from, to): (&FileEntry, &FileEntry) = (from, to);
                    let step = step("rename", &from.path, Some(&to.path));
                    RenameOrLink { step, file, from: Some(&from.path), to, replaces_data }
                };
                match replaced {
                    // Renaming one link of a file onto another does nothing.
                    Some(old) if old.id == file.id => return,
                    Some(old) if *exchanged => {
                        self.named(rename(old, to, from));
                        // An exchange is atomic, so the old version may be removed at once.
                        if let Some(old) = self.files.get_mut(old.id) {
                            old.previous_name = None;
                        }
                    }
                    Some(old) => self.name_removed(old.id, to, order, UntrackReason::Replaced),
                    None => {}
                }
                self.named(rename(file, from, to));
            }
            FileCall::Linked { file, to } if actor.is_judged() => {
                let from = self.files.get(file.id).and_then(|file| file.entry.clone());
                let from = from.as_ref().map(|entry| &*entry.path);
                let step = match from {
                    Some(from) => step("link", from, Some(&to.path)),
                    None => step("link", &to.path, None),
                };
                self.named(RenameOrLink { step, file, from, to, replaces_data: false });
            }
            FileCall::Linked { .. } => {}
            FileCall::Removed { file, entry } => {
                if actor.is_judged() && file.is_dir {
                    self.removals.removed_dir(step("rmdir", &entry.path, None), entry);
                } else if actor.is_judged() {
                    let step = step("unlink", &entry.path, None);
                    self.locks.note_removed(&entry.path);
                    match self.removals.removed(&self.files, step, file, entry) {
                        Some((new, save)) if new.stamp.size > 0 => self.suspect(new.id, save),
                        Some((new, save)) => {
                            if let Some(tracked) = self.files.get_mut(new.id) {
                                tracked.if_grown.get_or_insert(SaveIfGrown { size: 0, save });
                            }
                        }
                        None => {}
                    }
                }
                self.name_removed(file.id, entry, order, UntrackReason::RemovedBy(actor));
                if file.is_dir {
                    self.report_deferred(file.id);
                }
            }
            FileCall::Synced { file, .. } if file.is_dir => {
                self.files.sync_dir(file.id, order.began);
                self.deferred.remove(&file.id);
            }
            FileCall::Synced { call, file, path, contents } => {
                if actor.is_judged() {
                    self.files.track(file, self.now).last_sync = Some(step(call, path, None));
                }
                if let Some(tracked) = self.files.get_mut(file.id) {
                    tracked.sync(file.stamp, *contents);
                }
            }
            FileCall::SyncedAll { device, time } => {
                self.files.sync_filesystem(*device, order.began, *time);
                self.deferred.retain(|dir, _| device.is_some_and(|device| device != dir.device));
            }
            FileCall::TimeSet { file, after } => {
                let is_durable = self.files.has_durable_contents(file);
                match self.files.get_mut(file.id) {
                    Some(TrackedFile { contents: Contents::Synced, .. }) | None => {}
                    Some(tracked) if is_durable => tracked.contents = Contents::SyncedAt(*after),
                    Some(tracked) => {
                        (tracked.contents, tracked.dirtied_at) = (Contents::Unsynced, self.now)
                    }
                }
            }
        }
        if self.files.len() > MAX_TRACKED_FILES {
            self.forget_oldest();
        }
    }

    fn opened(&mut self, step: Step, file: &FileStatus, entry: Option<&FileEntry>, mode: OpenMode) {
        if mode.created {
            // An untraced process has deleted an earlier file with this identity.
            self.retire(file.id, UntrackReason::Kept);
            self.removals.note_written(&step.path, self.now);
        }
        let is_judged = step.actor.is_judged();
        if !is_judged && self.files.get(file.id).is_none() {
            return;
        }
        let is_new = mode.created || mode.truncated;
        let was_durable = !is_new && self.files.has_durable_contents(file);
        let tracked = self.files.track(file, self.now);
        if mode.is_synchronous && (is_new || was_durable || file.stamp.size == 0) {
            tracked.contents = Contents::Synced;
        } else if was_durable {
            tracked.contents = Contents::SyncedAt(file.stamp);
        } else if is_new {
            (tracked.contents, tracked.dirtied_at) = (Contents::Unsynced, self.now);
        }
        if !is_judged {
            return;
        }
        if mode.is_synchronous {
            tracked.last_sync = Some(Step { call: "O_SYNC", ..step.clone() });
        }
        let task = step.actor.task;
        let is_own = tracked.written.as_ref().is_some_and(|(first, _)| first.actor.task == task);
        if mode.has_truncate_flag && !mode.is_exclusive && step.actor.role == Role::Program {
            if mode.truncated && !is_own {
                self.overwrites.insert(step.place().clone());
            } else if !tracked.overwrites.contains(step.place()) {
                // The file may yet turn out to be a draft or a scratch file.
                tracked.overwrites.push(step.place().clone());
            }
        }
        match &mut tracked.written {
            Some((_, first)) if is_own || !mode.truncated => {
                first.appends |= mode.appends;
                first.is_synchronous = mode.is_synchronous;
            }
            written => *written = Some((step.clone(), mode)),
        }
        let Some(entry) = entry else {
            return self.removals.note_output(task, file.id, step.number);
        };
        self.removals.note_opened(task, &entry.path, mode);
        if tracked.entry.is_none() {
            self.files.set_name(file.id, entry.clone(), mode.created.then(|| step.clone()));
        }
        if !file.is_dir && is_new {
            self.removals.note_output(task, file.id, step.number);
            if let Some(save) = self.removals.name_reused(&step, entry) {
                self.suspect(file.id, save);
            }
        }
    }

    /// Applies a rename or a link.
    fn named(&mut self, naming: RenameOrLink<'_>) {
        let RenameOrLink { step, file, from, to, replaces_data } = naming;
        // What the program renames may have been written at any time.
        self.removals.note_written(&to.path, if step.actor.is_judged() { 0 } else { self.now });
        let inside =
            if file.is_dir { self.files.move_children(file.id, &to.path) } else { Vec::new() };
        if !step.actor.is_judged() {
            return self.files.set_name(file.id, to.clone(), None);
        }
        let is_forgotten = self.files.get(file.id).is_none()
            && self.forgot_at.is_some_and(|time| file.stamp.modified <= time);
        let tracked = self.files.track(file, self.now);
        let is_link = step.call == "link";
        let is_fresh =
            tracked.written.as_ref().is_some_and(|(first, _)| first.actor.task == step.actor.task);
        let signs = DraftSigns {
            has_first_name: tracked.last_change.is_none(),
            is_exclusive: tracked.mode().is_exclusive,
            appends: tracked.mode().appends,
            is_replacement: replaces_data || (is_fresh && !is_link),
        };
        let change = match from {
            Some(from) => Name::of(from).change_to(&Name::of(&to.path), signs),
            None if signs.is_exclusive => NameChange::Save,
            None => NameChange::Move,
        };
        if is_link && change == NameChange::SetAside {
            return;
        }
        (tracked.last_change, tracked.previous_name) = (Some(change), from.map(Name::of));
        if change == NameChange::Save {
            // The earlier name was only a draft's.
            tracked.suspicions.retain(|save| !save.flaw.is_unsynced_rename());
            tracked.has_replaced |= replaces_data;
            if replaces_data && !file.is_dir && may_be_data_lock(&to.path) {
                tracked.is_data = true;
                self.locks.note_replaced(&to.path);
            }
            self.draft_places
                .extend(tracked.written.as_ref().map(|(first, _)| first.place().clone()));
        }
        let unsynced = (change != NameChange::SetAside).then(|| step.clone());
        self.files.set_name(file.id, to.clone(), unsynced);
        if change != NameChange::Save || self.files.get(file.id).is_some_and(TrackedFile::is_lock) {
            return;
        }
        if is_forgotten {
            self.unjudged_save = Some(step.place().clone());
        }
        let mut unsynced = None;
        let drafts: Vec<FileStatus> =
            inside.iter().filter_map(|&id| self.files.current_status(id)).chain([*file]).collect();
        for draft in &drafts {
            unsynced = unsynced.or_else(|| self.unsynced_draft(draft, &step));
            if let Some(tracked) = self.files.get_mut(draft.id) {
                tracked.overwrites.clear();
                tracked.if_grown =
                    SaveIfGrown::of_draft(tracked, draft, &step).filter(|_| unsynced.is_none());
            }
        }
        for save in unsynced.into_iter().chain(self.removals.name_reused(&step, to)) {
            self.suspect(file.id, save);
        }
    }

    /// The unsafe save, if the program wrote `draft` and `rename` names it before it is durable.
    fn unsynced_draft(&self, draft: &FileStatus, rename: &Step) -> Option<UnsafeSave> {
        let tracked = self.files.get(draft.id)?;
        let (written, _) = tracked.written.as_ref()?;
        if draft.is_dir
            || draft.stamp.size == 0
            || tracked.is_lock()
            || self.files.has_durable_contents(draft)
        {
            return None;
        }
        let sync = tracked.last_sync.as_ref().filter(|sync| sync.number > written.number);
        let flaw = match (tracked.contents, sync) {
            (Contents::Partly(_), _) => SaveDefect::PartlySynced,
            (_, Some(_)) => SaveDefect::WrittenAfterSync,
            _ => SaveDefect::NeverSynced,
        };
        Some(UnsafeSave::new(flaw, rename, &written.path, [Some(written), sync]))
    }

    /// Counts `save` now if the file `id` is no scratch file, and otherwise once that is known.
    fn suspect(&mut self, id: FileId, save: UnsafeSave) {
        const MAX_SUSPICIONS: usize = 64;
        match self.files.get_mut(id) {
            Some(file) if !file.has_replaced && file.suspicions.len() < MAX_SUSPICIONS => {
                file.suspicions.push(save)
            }
            _ => self.report(save, 1),
        }
    }

    /// Counts `save`, unless its file turns out to be a lock.
    fn report(&mut self, save: UnsafeSave, count: u64) {
        match self.locks.findings_of(save.charged.destination()) {
            Some(findings) => findings.add(save, count),
            None => self.findings.add(save, count),
        }
    }

    /// Stops tracking `id` if `entry` was its name.
    fn name_removed(
        &mut self,
        id: FileId,
        entry: &FileEntry,
        order: CallOrder,
        fate: UntrackReason<'_>,
    ) {
        let Some(file) = self.files.get(id) else { return };
        let is_its_name = file.entry.as_ref().is_none_or(|own| {
            own.dir == entry.dir && own.path.file_name() == entry.path.file_name()
        });
        // Another thread may have created a file with the same identity before this call returned.
        if is_its_name && file.first_seen < order.began {
            self.retire(id, fate);
        }
    }

    /// Stops tracking `id`, and counts its unsafe saves.
    fn retire(&mut self, id: FileId, fate: UntrackReason<'_>) {
        if self.files.get(id).is_some_and(|file| file.if_grown.is_some())
            && let Some(file) = self.files.current_status(id)
        {
            self.judge_growth(&file);
        }
        let Some(mut file) = self.files.remove(id) else { return };
        let mut suspicions = std::mem::take(&mut file.suspicions);
        let creation = file.written.as_ref().map(|(step, _)| step);
        let is_scratch_of = |step: &Step| match fate {
            UntrackReason::RemovedBy(remover)
                if remover.role == Role::Program && !file.has_replaced =>
            {
                is_one_request(&step.actor, remover)
                    || (step.actor.task == remover.task && self.is_temporary(&file, remover.task))
            }
            _ => false,
        };
        let is_scratch = creation.is_some_and(is_scratch_of);
        suspicions.retain(|save| {
            let is_by_creator =
                creation.is_some_and(|step| step.actor.task == save.charged.actor.task);
            !(is_scratch_of(&save.charged) || (is_scratch && is_by_creator))
        });
        for save in suspicions {
            self.report(save, 1);
        }
        if !file.overwrites.is_empty()
            && !is_scratch
            && !file.is_lock()
            && file.entry.as_ref().is_some_and(|entry| !self.is_unused_draft(&file, entry, fate))
        {
            self.overwrites.extend(file.overwrites.iter().cloned());
        }
        let Some((sync, entry)) = file.last_sync.as_ref().zip(file.entry.as_ref()) else { return };
        if is_scratch
            || matches!(fate, UntrackReason::Unfinished)
            || file.is_lock()
            || self.is_unused_draft(&file, entry, fate)
        {
            return;
        }
        for dir in self.files.ancestors(entry.dir) {
            if let Some(dir) = self.files.get_mut(dir) {
                dir.last_sync.get_or_insert_with(|| sync.clone());
            }
        }
        let Some(naming) = &file.unsynced_name else { return };
        let flaw = if file.is_dir { SaveDefect::UnsyncedDirName } else { SaveDefect::UnsyncedName };
        let creation = creation.filter(|step| step.number != naming.number);
        let save = UnsafeSave::new(flaw, naming, naming.destination(), [creation, Some(sync)]);
        let Some(save) = self.kills.hold(save) else { return };
        if matches!(fate, UntrackReason::Replaced) && self.deferred.len() < MAX_DEFERRED_DIRS {
            let deferred = self.deferred.entry(entry.dir).or_default();
            match deferred.iter_mut().find(|(other, _)| other.charged.place() == naming.place()) {
                Some((_, count)) => *count += 1,
                None => deferred.push((save, 1)),
            }
        } else {
            self.report(save, 1);
        }
    }

    /// Whether the name of `file` looks temporary, or it is in a temporary directory of `task`.
    fn is_temporary(&self, file: &TrackedFile, task: Task) -> bool {
        let Some(entry) = &file.entry else { return true };
        let mut dirs =
            self.files.ancestors(entry.dir).into_iter().filter_map(|dir| self.files.get(dir));
        Name::of(&entry.path).is_temporary()
            || dirs.any(|dir| {
                dir.written.as_ref().is_some_and(|(made, _)| {
                    made.actor.task == task
                        && (made.actor.site.makes_temporary_dir
                            || Name::of(&made.path).is_temporary())
                })
            })
    }

    /// Whether `file` is a draft that never got its final name, as after a save that failed, or
    /// a temporary directory.
    fn is_unused_draft(
        &self,
        file: &TrackedFile,
        entry: &FileEntry,
        fate: UntrackReason<'_>,
    ) -> bool {
        let name = Name::of(&entry.path);
        let is_from_draft_place =
            file.written.as_ref().is_some_and(|(step, _)| self.draft_places.contains(step.place()));
        let is_discarded = matches!(fate, UntrackReason::RemovedBy(actor) if actor.is_judged());
        let is_unique = file.mode().is_exclusive || (file.is_dir && name.is_random_temporary());
        let is_temporary_dir = file.is_dir
            && file.written.as_ref().is_some_and(|(step, _)| step.actor.site.makes_temporary_dir);
        let is_draft = name.is_temporary() && (is_from_draft_place || is_discarded || is_unique);
        file.last_change.is_none() && (is_draft || is_temporary_dir)
    }

    fn report_deferred(&mut self, dir: FileId) {
        for (save, count) in self.deferred.remove(&dir).unwrap_or_default() {
            self.report(save, count);
        }
    }

    fn forget_oldest(&mut self) {
        for id in self.files.oldest_first().into_iter().take(MAX_TRACKED_FILES / 2) {
            let is_unsynced = self.files.get(id).is_some_and(|file| {
                !file.is_dir
                    && file.last_change.is_none()
                    && matches!(file.contents, Contents::Unsynced)
            });
            if is_unsynced {
                self.forgot_at = Some(SystemTime::now());
            }
            self.retire(id, UntrackReason::Kept);
        }
    }

    /// Counts the unsafe saves of the files that remain. `is_complete` says whether the suite ran
    /// to its end.
    pub(crate) fn finish(&mut self, is_complete: bool) {
        let dirs: Vec<FileId> = self.deferred.keys().copied().filter(|_| is_complete).collect();
        for dir in dirs {
            self.report_deferred(dir);
        }
        for id in self.files.oldest_first() {
            self.retire(
                id,
                if is_complete { UntrackReason::Kept } else { UntrackReason::Unfinished },
            );
        }
        self.judge_killed_saves();
        self.locks.finish(&mut self.findings);
    }
}
