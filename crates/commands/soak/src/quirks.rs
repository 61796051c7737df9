//! Known behaviours of particular targets, in devsoak's format, and what they add up to for one run.

mod parse;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::target::{Identity, Op, Refusal};
use crate::{Error, QuirkSource};

const USUAL_NAMES: [&str; 2] = ["brownout.quirks", "devsoak.quirks"];

/// The Amiga's names for the commands that we have too.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Standing {
    Confirmed,
    Reported,
    Suspected,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Condition {
    Name(String),
    Id(String),
    /// A key, and the least and the greatest value that match.
    Number(String, u64, u64),
    /// It never matches.
    Unknown(String),
}

/// Names are in lower case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Action {
    Skip(String),
    Expect(String, String),
    Warn(String),
    SkipTest(String),
    Align(usize),
    MostInFlight(usize),
    MostTransfer(u32),
    Tier(u8),
    /// It is about the Amiga's kinds of memory.
    Memory(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Quirk {
    id: String,
    conditions: Vec<Condition>,
    because: String,
    actions: Vec<Action>,
    standing: Standing,
}

/// The quirks of `source`, and their file. Each id in `forced` must be among them.
pub(crate) fn load(
    source: &QuirkSource,
    forced: &[String],
) -> Result<(Vec<Quirk>, Option<PathBuf>), Error> {
    let path = match source {
        QuirkSource::Ignored => return Ok((Vec::new(), None)),
        QuirkSource::File(path) => Some(path.clone()),
        QuirkSource::Usual => {
            let program = std::env::current_exe()?;
            let dirs = [Some(Path::new("")), program.parent()].into_iter().flatten();
            // brownout: allow(error-as-fact) one that cannot be looked at is chosen, so that reading it says why
            dirs.flat_map(|dir| USUAL_NAMES.map(|name| dir.join(name)))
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

impl Condition {
    fn holds(&self, identity: &Identity, kernel: u64) -> bool {
        match self {
            Self::Name(name) => identity.name.eq_ignore_ascii_case(name),
            Self::Id(part) => identity.id.to_lowercase().contains(&part.to_lowercase()),
            Self::Number(key, least, most) => (*least..=*most).contains(match key.as_str() {
                "version" => &identity.version,
                "revision" => &identity.revision,
                _ => &kernel,
            }),
            Self::Unknown(_) => false,
        }
    }
}

/// Whether `pattern`, which may end in `*`, names `name`, in our words or the Amiga's.
fn names(pattern: &str, name: &str) -> bool {
    let aliases = AMIGA_COMMANDS.iter().filter(|&&(_, ours)| ours == name).map(|&(amiga, _)| amiga);
    aliases.chain([name]).any(|name| {
        pattern.strip_suffix('*').map_or(name == pattern, |start| name.starts_with(start))
    })
}

/// The actions that apply to one target, each with its quirk's id.
#[derive(Debug, Default)]
pub(crate) struct Effects(Vec<(String, Action)>);

impl Effects {
    /// `known` are the names of the commands and the tests. `say` hears of each quirk that the user should know of.
    pub(crate) fn of(
        quirks: &[Quirk],
        forced: &[String],
        identity: &Identity,
        known: &[&str],
        mut say: impl FnMut(String),
    ) -> Self {
        let (kernel, mut effects) =
            (Identity::new("", &brownout_sys::kernel_release(), "").version, Vec::new());
        for Quirk { id, conditions, because, actions, standing } in quirks {
            let is_forced = forced.iter().any(|forced| forced.eq_ignore_ascii_case(id));
            let unknown =
                conditions.iter().find(|condition| matches!(condition, Condition::Unknown(_)));
            if let Some(Condition::Unknown(text)) = unknown {
                say(format!(
                    "{id} can never apply: {text} is no condition on name, id, version, revision or kick"
                ));
            } else if !conditions.iter().all(|condition| condition.holds(identity, kernel)) {
                is_forced
                    .then(|| say(format!("{id} is not applied: it does not match this target")));
            } else if !is_forced && *standing != Standing::Confirmed {
                let standing =
                    if *standing == Standing::Reported { "reported" } else { "suspected" };
                say(format!("{id} matches, and is only {standing}. Apply it with -k {id}"));
            } else {
                let idle = actions.iter().filter_map(|action| match action {
                    Action::Skip(name)
                    | Action::Expect(name, _)
                    | Action::Warn(name)
                    | Action::SkipTest(name) => Some(name.as_str())
                        .filter(|pattern| !known.iter().any(|name| names(pattern, name))),
                    Action::Memory(name) => Some(name),
                    _ => None,
                });
                let idle = idle.collect::<Vec<&str>>().join(" ");
                let idle = if idle.is_empty() {
                    idle
                } else {
                    format!("\nThese mean nothing here: {idle}")
                };
                say(format!("{id} applies. {because}{idle}"));
                effects.extend(actions.iter().map(|action| (id.clone(), action.clone())));
            }
        }
        Self(effects)
    }

    /// The id of a quirk that has such an action.
    fn blame(&self, is_it: impl Fn(&Action) -> bool) -> Option<&str> {
        self.0.iter().find(|(_, action)| is_it(action)).map(|(id, _)| id.as_str())
    }

    /// The quirk that skips the command or dialect `name`.
    pub(crate) fn skips(&self, name: &str) -> Option<&str> {
        self.blame(|action| matches!(action, Action::Skip(pattern) if names(pattern, name)))
    }

    pub(crate) fn skips_test(&self, name: &str, tier: u8) -> Option<&str> {
        self.blame(|action| match action {
            Action::SkipTest(pattern) => names(pattern, name),
            Action::Tier(most) => tier > *most,
            _ => false,
        })
    }

    /// The quirk that makes a failure of the test `name` a warning.
    pub(crate) fn warns(&self, name: &str) -> Option<&str> {
        self.blame(|action| matches!(action, Action::Warn(pattern) if names(pattern, name)))
    }

    /// The quirk that makes `refusal` a right answer to `op`.
    pub(crate) fn expects(&self, op: Op, refusal: Refusal) -> Option<&str> {
        let is_meant = |error: &str| match error {
            "ioerr_nocmd" | "-3" => {
                refusal.is_unsupported() || refusal.is(rustix::io::Errno::INVAL)
            }
            "ioerr_badlength" | "-4" | "ioerr_badaddress" | "-5" => refusal.is_invalid(),
            "enotsup" => refusal.is(rustix::io::Errno::OPNOTSUPP),
            _ => {
                error.parse().map(Refusal::Errno) == Ok(refusal)
                    || names(error, &refusal.to_string().to_lowercase())
            }
        };
        self.blame(|action| matches!(action, Action::Expect(command, error) if names(command, op.name()) && is_meant(error)))
    }

    fn numbers<T>(&self, pick: impl Fn(&Action) -> Option<T>) -> impl Iterator<Item = T> {
        self.0.iter().filter_map(move |(_, action)| pick(action))
    }

    pub(crate) fn alignment(&self) -> Option<usize> {
        self.numbers(|action| if let Action::Align(bytes) = action { Some(*bytes) } else { None })
            .max()
    }

    pub(crate) fn most_in_flight(&self) -> Option<usize> {
        self.numbers(
            |action| if let Action::MostInFlight(most) = action { Some(*most) } else { None },
        )
        .min()
    }

    pub(crate) fn most_transfer_bytes(&self) -> Option<u32> {
        self.numbers(
            |action| if let Action::MostTransfer(most) = action { Some(*most) } else { None },
        )
        .min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn effects(text: &str, forced: &[&str]) -> (Effects, String) {
        let (forced, mut said) =
            (forced.iter().map(|&id| id.to_owned()).collect::<Vec<String>>(), String::new());
        let identity = Identity::new("Loop", "6.12.3", "Acme Disk");
        let quirks = parse::parse(text).unwrap();
        (Effects::of(&quirks, &forced, &identity, &["flush", "zero"], |line| said += &line), said)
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
            let (effects, _) = effects(
                &format!("quirk q\nmatch {conditions}\naction skip CMD_UP*\n{status}"),
                &[forced],
            );
            assert_eq!(effects.skips("flush").is_some(), applies, "{conditions}");
            assert_eq!(effects.skips("zero"), None);
        }
    }

    #[test]
    fn the_strictest_of_two_quirks_wins() {
        let text = "quirk a\naction align 4\naction maxxfer 0x8000\naction tier 2\naction maxinflight 1\n\
            quirk b\naction align 2\naction maxxfer 4096\naction tier 1\naction maxinflight 3\n\
            action expect TD_FORMAT IOERR_NOCMD\naction nochip\naction skip TD_SEEK64";
        let (effects, said) = effects(text, &["a", "b"]);
        assert_eq!(effects.alignment(), Some(4));
        assert_eq!(
            (effects.most_transfer_bytes(), effects.most_in_flight()),
            (Some(4096), Some(1))
        );
        assert_eq!([1, 2].map(|tier| effects.skips_test("any", tier)), [None, Some("b")]);
        assert_eq!(
            [95, 5].map(|errno| effects.expects(Op::Zero, Refusal::Errno(errno))),
            [Some("b"), None]
        );
        assert!(said.ends_with("mean nothing here: nochip td_seek64"), "{said}");
    }

    #[test]
    fn no_damaged_file_of_quirks_panics() {
        brownout_testkit::fuzz(&brownout_testkit::sample("brownout.quirks"), |text| {
            parse::parse(text).map(|_| effects(text, &[])).is_ok()
        });
    }
}
