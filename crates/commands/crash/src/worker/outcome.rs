//! What a step says by how it ends, and by what it writes to `$BROWNOUT_OUTCOME`.

use brownout_explore::{Class, Manner, Rejection};
use brownout_sys::Ending;

use crate::Error;

/// That of a `step` which has failed.
pub(crate) fn rejection(step: &'static str, ending: Ending, said: String) -> Rejection {
    let manner = match ending {
        Ending::Exited(1..126) => Manner::Objected,
        Ending::Exited(..128) => Manner::Exited,
        Ending::Exited(_) | Ending::Signalled(_) => Manner::Aborted,
        Ending::TimedOut(_) => Manner::Hung,
    };
    Rejection::ended(step, manner, ending, said)
}

/// The class that the last line of `text` gives, if there is one.
pub(super) fn class_in(text: &str) -> Result<Option<Class>, Error> {
    let Some(line) =
        text.trim_start_matches('\u{feff}').lines().map(str::trim).rfind(|line| !line.is_empty())
    else {
        return Ok(None);
    };
    let (word, kind) =
        line.split_once([' ', '\t', ':']).map_or((line, ""), |(word, rest)| (word, rest.trim()));
    match line.to_ascii_lowercase().replace([' ', '_'], "-").as_str() {
        "committed" => Ok(Some(Class::Committed)),
        "rolled-back" => Ok(Some(Class::RolledBack)),
        _ if word.eq_ignore_ascii_case("refused") && !kind.is_empty() => {
            Ok(Some(Class::Refused(kind.to_owned())))
        }
        _ => Err(Error::Outcome(line.to_owned())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outcome_is_read_as_scripts_write_it() {
        let parse = |text| class_in(text).ok();
        assert_eq!(parse(" \n"), Some(None));
        assert_eq!(parse("\u{feff}Committed\r\n\r\n"), Some(Some(Class::Committed)));
        assert_eq!(parse("committed\nrolled back"), Some(Some(Class::RolledBack)));
        assert_eq!(parse("REFUSED: Bad Marker\n"), Some(Some(Class::Refused("Bad Marker".into()))));
        assert_eq!((parse("refused"), parse("done")), (None, None));
    }

    #[test]
    fn no_damaged_outcome_panics() {
        brownout_testkit::fuzz("rolled back\nrefused: Bad 1\n", |text| class_in(text).is_ok());
    }
}
