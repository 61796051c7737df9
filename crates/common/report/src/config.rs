//! The loader for every TOML file that brownout reads: project files, expectations, filesystem
//! descriptions, gates, benchmark families and capability lists.
//!
//! Each file's layout is a serde type. The loader checks the format version, and gives each error a
//! line number and, for a misspelt key, a suggestion.

use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Spanned;

use crate::Error;

/// An error in a configuration file: its byte offset, and a description.
#[derive(Debug)]
pub struct ConfigError(pub usize, pub String);

impl ConfigError {
    /// Returns a closure for `map_err` that places an error's description at `value`.
    pub fn at<T>(value: &Spanned<T>) -> impl FnOnce(String) -> Self {
        move |cause| Self(value.span().start, cause)
    }
}

impl From<toml::de::Error> for ConfigError {
    fn from(error: toml::de::Error) -> Self {
        let mut message = error.message().to_owned();
        // serde writes: unknown field `given`, expected one of `a`, `b`.
        if let Some(rest) = error.message().strip_prefix("unknown field `")
            && let Some((given, valid)) = rest.rsplit_once("`, expected one of ")
        {
            let nearest = nearest_name(given, valid.split('`').skip(1).step_by(2));
            message += &format!(". Did you mean `{nearest}`?");
        }
        Self(error.span().map_or(0, |span| span.start), message)
    }
}

/// A TOML value that is either one string or an array of strings.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a string, or an array of strings")]
pub enum OneOrMany {
    /// A bare string.
    One(String),
    /// An array.
    Many(Vec<String>),
}

impl OneOrMany {
    /// Returns the strings, treating a bare string as an array of one.
    pub fn into_vec(self) -> Vec<String> {
        match self {
            Self::One(text) => vec![text],
            Self::Many(texts) => texts,
        }
    }
}

/// Returns the name in `valid` that is most similar to the misspelt name `given`.
pub fn nearest_name<'a>(given: &str, valid: impl Iterator<Item = &'a str>) -> &'a str {
    let given: String = given.to_lowercase().replace('_', "-").chars().take(100).collect();
    let similarity = |name: &str| {
        strsim::normalized_damerau_levenshtein(&given, name) + strsim::jaro_winkler(&given, name)
    };
    valid.max_by(|a, b| similarity(a).total_cmp(&similarity(b))).unwrap_or_default()
}

/// Parses a TOML file of format version 1, then passes the result to `validate`. The `version` key
/// may be omitted unless `needs_version` is set. `path` is used only in error messages.
pub fn parse_toml<T: DeserializeOwned>(
    text: &str,
    path: &Path,
    needs_version: bool,
    validate: impl FnOnce(&T) -> Result<(), ConfigError>,
) -> Result<T, Error> {
    // The TOML parser would keep carriage returns inside a multi-line command.
    let text = text.replace("\r\n", "\n");
    let parse = || {
        check_version(&text, needs_version)?;
        let parsed = toml::from_str(&text)?;
        validate(&parsed)?;
        Ok(parsed)
    };
    parse().map_err(|ConfigError(offset, cause)| {
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        Error::Malformed { path: path.to_owned(), line, cause }
    })
}

/// Reads only the `version` key, so that a newer file is not rejected for its unknown keys.
fn check_version(text: &str, needs_version: bool) -> Result<(), ConfigError> {
    #[derive(Deserialize)]
    struct VersionField {
        version: Option<Spanned<u32>>,
    }
    let (offset, cause) = match toml::from_str::<VersionField>(text)?.version {
        None if needs_version => {
            (0, "the `version` key is missing. Start the file with `version = 1`, in lower case")
        }
        Some(version) if *version.get_ref() != 1 => {
            (version.span().start, "this brownout reads only version 1. Use a newer brownout")
        }
        _ => return Ok(()),
    };
    Err(ConfigError(offset, cause.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Deserialize)]
    #[serde(deny_unknown_fields, rename_all = "kebab-case")]
    struct Example {
        #[serde(rename = "version")]
        _version: Option<u32>,
        #[serde(rename = "max-states")]
        _max_states: Option<u32>,
        run: String,
    }

    fn parse(text: &str) -> Result<Example, String> {
        parse_toml(text, "f".as_ref(), false, |_| Ok(())).map_err(|error| error.to_string())
    }

    #[test]
    fn a_byte_order_mark_and_crlf_line_ends_change_nothing() {
        assert_eq!(parse("\u{feff}version = 1\r\nrun = '''a\r\nb'''\r\n").unwrap().run, "a\nb");
    }

    #[test]
    fn a_misspelt_key_gets_its_line_and_a_suggestion() {
        let error = parse("run = 'a'\r\n\r\nMax_States = 1").unwrap_err();
        assert!(
            error.contains("line 3") && error.ends_with("Did you mean `max-states`?"),
            "{error}"
        );
    }

    #[test]
    fn a_newer_version_is_reported_before_an_unknown_key() {
        assert!(parse("future = true\nversion = 2").unwrap_err().contains("newer brownout"));
    }
}
