//! Quirks: known misbehaviour of particular targets, read from a file in devsoak's format.
//!
//! A [`Quirk`] has conditions that identify a target, and actions such as skipping a command.
//! [`ActiveQuirks`] holds the actions that apply to the target of this run. The serialized names of
//! these types' fields and variants are hashed into saved fingerprints, so they must not change.

mod parse;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::target::{IoOp, TargetError, TargetIdentity};
use crate::{Error, QuirkSource};

const DEFAULT_FILE_NAMES: [&str; 2] = ["brownout.quirks", "devsoak.quirks"];

/// devsoak's names for Amiga commands, each with the name of the equivalent command here.
const AMIGA_COMMANDS: [(&str, &str); 9] = [
    ("cmd_read", "read"),
    ("cmd_write", "write"),
    ("cmd_update", "flush"),
    ("cmd_clear", "cache"),
    ("td_format", "zero"),
    ("td_getgeometry", "geometry"),
    ("td_eject", "eject"),
    ("hd_scsicmd", "scsi"),
    ("abortio", "abort"),
];

/// How certain a quirk is. Only a confirmed quirk applies without `-k`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum QuirkStatus {
    Confirmed,
    Reported,
    Suspected,
}

/// One condition on a quirk's `match` line, which the target's identity must satisfy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum QuirkCondition {
    Name(String),
    Id(String),
    /// The key (`version`, `revision` or `kick`), and the lowest and highest values that match.
    Number(String, u64, u64),
    /// A condition that brownout does not understand, which never matches.
    Unknown(String),
}

/// What a quirk changes in a run. Names of commands, errors and tests are in lower case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum QuirkAction {
    Skip(String),
    Expect(String, String),
    Warn(String),
    SkipTest(String),
    Align(usize),
    #[serde(rename = "MostInFlight")]
    MaxInFlight(usize),
    #[serde(rename = "MostTransfer")]
    MaxTransfer(u32),
    Tier(u8),
    /// `nochip` or `chipbuffers`, which concern Amiga memory and have no effect here.
    Memory(String),
}

/// One entry of a quirks file: which targets it matches, and what to do differently for them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Quirk {
    id: String,
    conditions: Vec<QuirkCondition>,
    because: String,
    actions: Vec<QuirkAction>,
    #[serde(rename = "standing")]
    status: QuirkStatus,
}

/// Loads the quirks from `source`, and returns them with the path of their file. It is an error if
/// an id in `forced` names none of them.
pub(crate) fn load(
    source: &QuirkSource,
    forced: &[String],
) -> Result<(Vec<Quirk>, Option<PathBuf>), Error> {
    let path = match source {
        QuirkSource::Ignored => return Ok((Vec::new(), None)),
        QuirkSource::File(path) => Some(path.clone()),
        QuirkSource::Search => {
            let program = std::env::current_exe()?;
            let dirs = [Some(Path::new("")), program.parent()].into_iter().flatten();
            // brownout: allow(error-as-fact) an unreadable path is chosen, so reading it shows why
            dirs.flat_map(|dir| DEFAULT_FILE_NAMES.map(|name| dir.join(name)))
                .find(|path| path.try_exists().unwrap_or(true))
        }
    };
    let quirks = path.as_ref().map_or(Ok(Vec::new()), |path| {
        let parsed = parse::parse(&brownout_report::read_text(path)?);
        parsed.map_err(|(line, cause)| Error::Syntax { path: path.clone(), line, cause })
    })?;
    match forced.iter().find(|id| !quirks.iter().any(|quirk| quirk.id.eq_ignore_ascii_case(id))) {
        Some(id) => Err(Error::NoSuchQuirk(id.clone())),
        None => Ok((quirks, path)),
    }
}

impl QuirkCondition {
    fn matches(&self, identity: &TargetIdentity, kernel: u64) -> bool {
        match self {
            Self::Name(name) => identity.name.eq_ignore_ascii_case(name),
            Self::Id(part) => identity.id.to_lowercase().contains(&part.to_lowercase()),
            Self::Number(key, min, max) => (*min..=*max).contains(match key.as_str() {
                "version" => &identity.version,
                "revision" => &identity.revision,
                _ => &kernel,
            }),
            Self::Unknown(_) => false,
        }
    }
}

/// Whether `pattern`, which may end in `*`, matches `name` or its Amiga equivalent.
fn name_matches(pattern: &str, name: &str) -> bool {
    let aliases = AMIGA_COMMANDS
        .iter()
        .filter(|&&(_, local_name)| local_name == name)
        .map(|&(amiga, _)| amiga);
    aliases.chain([name]).any(|name| {
        pattern.strip_suffix('*').map_or(name == pattern, |start| name.starts_with(start))
    })
}

/// The quirk actions that apply to this run's target, each with the id of its quirk.
#[derive(Debug, Default)]
pub(crate) struct ActiveQuirks(Vec<(String, QuirkAction)>);

impl ActiveQuirks {
    /// Selects the quirks that apply to `identity`. `known` lists the valid names of commands and
    /// tests. `notify` receives a line about each quirk that the user should know of.
    pub(crate) fn select(
        quirks: &[Quirk],
        forced: &[String],
        identity: &TargetIdentity,
        known: &[&str],
        mut notify: impl FnMut(String),
    ) -> Self {
        let (kernel, mut active) =
            (TargetIdentity::new("", &brownout_sys::kernel_release(), "").version, Vec::new());
        for Quirk { id, conditions, because, actions, status } in quirks {
            let is_forced = forced.iter().any(|forced| forced.eq_ignore_ascii_case(id));
            let unknown =
                conditions.iter().find(|condition| matches!(condition, QuirkCondition::Unknown(_)));
            if let Some(QuirkCondition::Unknown(text)) = unknown {
                notify(format!(
                    "{id} can never apply: {text} is not a condition on name, id, version, revision or kick"
                ));
            } else if !conditions.iter().all(|condition| condition.matches(identity, kernel)) {
                is_forced
                    .then(|| notify(format!("{id} is not applied: it does not match this target")));
            } else if !is_forced && *status != QuirkStatus::Confirmed {
                let status =
                    if *status == QuirkStatus::Reported { "reported" } else { "suspected" };
                notify(format!(
                    "{id} matches this target, but its status is only {status}. Apply it with -k {id}"
                ));
            } else {
                let unused = actions.iter().filter_map(|action| match action {
                    QuirkAction::Skip(name)
                    | QuirkAction::Expect(name, _)
                    | QuirkAction::Warn(name)
                    | QuirkAction::SkipTest(name) => Some(name.as_str())
                        .filter(|pattern| !known.iter().any(|name| name_matches(pattern, name))),
                    QuirkAction::Memory(name) => Some(name),
                    _ => None,
                });
                let unused = unused.collect::<Vec<&str>>().join(" ");
                let unused = if unused.is_empty() {
                    unused
                } else {
                    format!("\nThese names have no effect here: {unused}")
                };
                notify(format!("{id} applies. {because}{unused}"));
                active.extend(actions.iter().map(|action| (id.clone(), action.clone())));
            }
        }
        Self(active)
    }

    /// The id of the first active quirk with an action that satisfies `predicate`.
    fn find_quirk(&self, predicate: impl Fn(&QuirkAction) -> bool) -> Option<&str> {
        self.0.iter().find(|(_, action)| predicate(action)).map(|(id, _)| id.as_str())
    }

    /// The id of the quirk, if any, that skips the command or dialect `name`.
    pub(crate) fn skips(&self, name: &str) -> Option<&str> {
        self.find_quirk(
            |action| matches!(action, QuirkAction::Skip(pattern) if name_matches(pattern, name)),
        )
    }

    pub(crate) fn skips_test(&self, name: &str, tier: u8) -> Option<&str> {
        self.find_quirk(|action| match action {
            QuirkAction::SkipTest(pattern) => name_matches(pattern, name),
            QuirkAction::Tier(max) => tier > *max,
            _ => false,
        })
    }

    /// The id of the quirk, if any, that turns a failure of the test `name` into a warning.
    pub(crate) fn warns(&self, name: &str) -> Option<&str> {
        self.find_quirk(
            |action| matches!(action, QuirkAction::Warn(pattern) if name_matches(pattern, name)),
        )
    }

    /// The id of the quirk, if any, that accepts `error` as the reply to `op`.
    pub(crate) fn expects(&self, op: IoOp, error: TargetError) -> Option<&str> {
        let matches_error = |expected: &str| match expected {
            "ioerr_nocmd" | "-3" => error.is_unsupported() || error.is(rustix::io::Errno::INVAL),
            "ioerr_badlength" | "-4" | "ioerr_badaddress" | "-5" => error.is_invalid(),
            "enotsup" => error.is(rustix::io::Errno::OPNOTSUPP),
            _ => {
                expected.parse().map(TargetError::Errno) == Ok(error)
                    || name_matches(expected, &error.to_string().to_lowercase())
            }
        };
        self.find_quirk(|action| matches!(action, QuirkAction::Expect(command, expected) if name_matches(command, op.name()) && matches_error(expected)))
    }

    fn values<T>(&self, pick: impl Fn(&QuirkAction) -> Option<T>) -> impl Iterator<Item = T> {
        self.0.iter().filter_map(move |(_, action)| pick(action))
    }

    pub(crate) fn alignment(&self) -> Option<usize> {
        self.values(
            |action| if let QuirkAction::Align(bytes) = action { Some(*bytes) } else { None },
        )
        .max()
    }

    pub(crate) fn max_in_flight(&self) -> Option<usize> {
        self.values(
            |action| if let QuirkAction::MaxInFlight(max) = action { Some(*max) } else { None },
        )
        .min()
    }

    pub(crate) fn max_transfer_bytes(&self) -> Option<u32> {
        self.values(
            |action| if let QuirkAction::MaxTransfer(max) = action { Some(*max) } else { None },
        )
        .min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select_quirks(text: &str, forced: &[&str]) -> (ActiveQuirks, String) {
        let (forced, mut notes) =
            (forced.iter().map(|&id| id.to_owned()).collect::<Vec<String>>(), String::new());
        let identity = TargetIdentity::new("Loop", "6.12.3", "Acme Disk");
        let quirks = parse::parse(text).unwrap();
        (
            ActiveQuirks::select(&quirks, &forced, &identity, &["flush", "zero"], |line| {
                notes += &line
            }),
            notes,
        )
    }

    #[test]
    fn a_quirk_applies_if_all_of_it_matches_and_it_is_confirmed_or_forced() {
        for (conditions, status, forced, applies) in [
            ("name=LOOP version>=6 revision<13\nmatch id~ME kick>0", "status confirmed", "", true),
            ("name=loop\nmatch version<6", "status confirmed", "", false),
            ("version=6 revision>12", "status confirmed", "q", false),
            ("version<0", "status confirmed", "", false),
            ("board=a2091", "status confirmed", "q", false),
            ("name=loop", "status reported", "", false),
            ("name=loop", "", "", false),
            ("name=loop", "", "Q", true),
        ] {
            let (active, _) = select_quirks(
                &format!("quirk q\nmatch {conditions}\naction skip CMD_UP*\n{status}"),
                &[forced],
            );
            assert_eq!(active.skips("flush").is_some(), applies, "{conditions}");
            assert_eq!(active.skips("zero"), None);
        }
    }

    #[test]
    fn the_strictest_of_two_quirks_wins() {
        let text = "quirk a\naction align 4\naction maxxfer 0x8000\naction tier 2\naction maxinflight 1\n\
            quirk b\naction align 2\naction maxxfer 4096\naction tier 1\naction maxinflight 3\n\
            action expect TD_FORMAT IOERR_NOCMD\naction nochip\naction skip TD_SEEK64";
        let (active, notes) = select_quirks(text, &["a", "b"]);
        assert_eq!(active.alignment(), Some(4));
        assert_eq!((active.max_transfer_bytes(), active.max_in_flight()), (Some(4096), Some(1)));
        assert_eq!([1, 2].map(|tier| active.skips_test("any", tier)), [None, Some("b")]);
        assert_eq!(
            [95, 5].map(|errno| active.expects(IoOp::Zero, TargetError::Errno(errno))),
            [Some("b"), None]
        );
        assert!(notes.ends_with("have no effect here: nochip td_seek64"), "{notes}");
    }

    #[test]
    fn no_damaged_file_of_quirks_panics() {
        brownout_testkit::fuzz(&brownout_testkit::sample("brownout.quirks"), |text| {
            parse::parse(text).map(|_| select_quirks(text, &[])).is_ok()
        });
    }
}
