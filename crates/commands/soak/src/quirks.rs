//! Quirks: known misbehaviour of particular targets, read from a file in devsoak's format.
//!
//! A [`Quirk`] has conditions that identify a target, and actions such as skipping a command.
//! [`ActiveQuirks`] holds the actions that apply to the target of this run. The serialized names of
//! these types' fields and variants are hashed into saved fingerprints, so they must not change.

mod parse;

use std::path::{Path, PathBuf};

use rustix::io::Errno;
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Default, Serialize, Deserialize)]
enum QuirkCertainty {
    Confirmed,
    Reported,
    #[default]
    Suspected,
}

/// The number that a condition tests. `Kick`, an Amiga's ROM version, is the kernel's version here.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum VersionKey {
    Version,
    Revision,
    Kick,
}

/// One condition on a quirk's `match` line, which the target's identity must satisfy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum QuirkCondition {
    Name(String),
    Id(String),
    /// The key, and the lowest and highest values that match.
    Number(VersionKey, u64, u64),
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
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Quirk {
    id: String,
    conditions: Vec<QuirkCondition>,
    because: String,
    actions: Vec<QuirkAction>,
    #[serde(rename = "standing")]
    status: QuirkCertainty,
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
    let mut quirks = Vec::new();
    if let Some(path) = &path {
        let syntax_error = |(line, cause)| Error::Syntax { path: path.clone(), line, cause };
        quirks = parse::parse(&brownout_report::read_text(path)?).map_err(syntax_error)?;
    }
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
            Self::Number(key, min, max) => (*min..=*max).contains(match key {
                VersionKey::Version => &identity.version,
                VersionKey::Revision => &identity.revision,
                VersionKey::Kick => &kernel,
            }),
            Self::Unknown(_) => false,
        }
    }
}

/// Whether `pattern`, which may end in `*`, matches `name` or its Amiga equivalent.
fn name_matches(pattern: &str, name: &str) -> bool {
    let matches = |name: &str| {
        pattern.strip_suffix('*').map_or(name == pattern, |start| name.starts_with(start))
    };
    matches(name) || AMIGA_COMMANDS.iter().any(|&(amiga, ours)| ours == name && matches(amiga))
}

impl QuirkAction {
    /// The name in this action, if it matches none of the `known` commands and tests.
    fn unused_name(&self, known: &[&str]) -> Option<&str> {
        match self {
            Self::Skip(name) | Self::Expect(name, _) | Self::Warn(name) | Self::SkipTest(name) => {
                (!known.iter().any(|known| name_matches(name, known))).then_some(name)
            }
            Self::Memory(name) => Some(name),
            _ => None,
        }
    }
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
        let kernel = TargetIdentity::new("", &brownout_sys::kernel_release(), "").version;
        let mut active = Vec::new();
        for Quirk { id, conditions, because, actions, status } in quirks {
            let is_forced = forced.iter().any(|forced| forced.eq_ignore_ascii_case(id));
            let unknown =
                conditions.iter().find(|condition| matches!(condition, QuirkCondition::Unknown(_)));
            if let Some(QuirkCondition::Unknown(text)) = unknown {
                notify(format!(
                    "{id} can never apply: {text} is not a condition on name, id, version, revision or kick"
                ));
            } else if !conditions.iter().all(|condition| condition.matches(identity, kernel)) {
                if is_forced {
                    notify(format!("{id} is not applied: it does not match this target"));
                }
            } else if !is_forced && *status != QuirkCertainty::Confirmed {
                let status =
                    if *status == QuirkCertainty::Reported { "reported" } else { "suspected" };
                notify(format!(
                    "{id} matches this target, but its status is only {status}. Apply it with -k {id}"
                ));
            } else {
                let unused: Vec<_> =
                    actions.iter().filter_map(|it| it.unused_name(known)).collect();
                let mut line = format!("{id} applies. {because}");
                if !unused.is_empty() {
                    line += &format!("\nThese names have no effect here: {}", unused.join(" "));
                }
                notify(line);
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
        self.find_quirk(|it| matches!(it, QuirkAction::Skip(glob) if name_matches(glob, name)))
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
        self.find_quirk(|it| matches!(it, QuirkAction::Warn(glob) if name_matches(glob, name)))
    }

    /// The id of the quirk, if any, that accepts `error` as the reply to `op`.
    pub(crate) fn expects(&self, op: IoOp, error: TargetError) -> Option<&str> {
        let matches_error = |expected: &str| match expected {
            "ioerr_nocmd" | "-3" => error.is_unsupported() || error.is(Errno::INVAL),
            "ioerr_badlength" | "-4" | "ioerr_badaddress" | "-5" => error.is_invalid(),
            "enotsup" => error.is(Errno::OPNOTSUPP),
            _ => {
                expected.parse().map(TargetError::Errno) == Ok(error)
                    || name_matches(expected, &error.to_string().to_lowercase())
            }
        };
        self.find_quirk(|action| match action {
            QuirkAction::Expect(command, expected) => {
                name_matches(command, op.name()) && matches_error(expected)
            }
            _ => false,
        })
    }

    /// The strictest of each limit that the active quirks set.
    pub(crate) fn limits(&self) -> QuirkLimits {
        let mut limits = QuirkLimits { alignment: 1, in_flight: usize::MAX, transfer_bytes: None };
        for (_, action) in &self.0 {
            match *action {
                QuirkAction::Align(bytes) => limits.alignment = limits.alignment.max(bytes),
                QuirkAction::MaxInFlight(max) => limits.in_flight = limits.in_flight.min(max),
                QuirkAction::MaxTransfer(max) => {
                    limits.transfer_bytes = Some(limits.transfer_bytes.unwrap_or(max).min(max))
                }
                _ => {}
            }
        }
        limits
    }
}

/// The minimum buffer alignment, and the maximum load, that quirks allow.
pub(crate) struct QuirkLimits {
    pub(crate) alignment: usize,
    pub(crate) in_flight: usize,
    pub(crate) transfer_bytes: Option<u32>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select_quirks(text: &str, forced: &[&str]) -> (ActiveQuirks, String) {
        let forced: Vec<String> = forced.iter().map(|&id| id.to_owned()).collect();
        let identity = TargetIdentity::new("Loop", "6.12.3", "Acme Disk");
        let (quirks, mut notes) = (parse::parse(text).unwrap(), String::new());
        let notify = |line: String| notes += &line;
        (ActiveQuirks::select(&quirks, &forced, &identity, &["flush", "zero"], notify), notes)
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
            let text = format!("quirk q\nmatch {conditions}\naction skip CMD_UP*\n{status}");
            let (active, _) = select_quirks(&text, &[forced]);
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
        let QuirkLimits { alignment, in_flight, transfer_bytes } = active.limits();
        assert_eq!((alignment, in_flight, transfer_bytes), (4, 1, Some(4096)));
        assert_eq!([1, 2].map(|tier| active.skips_test("any", tier)), [None, Some("b")]);
        let expects = |errno| active.expects(IoOp::Zero, TargetError::Errno(errno));
        assert_eq!([95, 5].map(expects), [Some("b"), None]);
        assert!(notes.ends_with("have no effect here: nochip td_seek64"), "{notes}");
    }

    #[test]
    fn no_damaged_file_of_quirks_panics() {
        brownout_testkit::fuzz(&brownout_testkit::sample("brownout.quirks"), |text| {
            parse::parse(text).map(|_| select_quirks(text, &[])).is_ok()
        });
    }
}
