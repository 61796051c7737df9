//! The globs and regular expressions of a gate's configuration. Each is validated as it is parsed.

use std::fmt;
use std::marker::PhantomData;
use std::path::Path;

use brownout_base::ensure;
use globset::{GlobBuilder, GlobMatcher};
use regex::Regex;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, DeserializeOwned, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// A configuration value that may be written either as a plain string or in its full form.
#[derive(Clone, Debug, Default)]
pub(crate) struct StringOrFullForm<T>(pub(crate) T);

/// A configuration type that can be built from its shorthand string.
pub(crate) trait FromShorthand: DeserializeOwned {
    fn from_shorthand(text: &str) -> Result<Self, String>;

    /// Reads the value from a TOML table.
    fn from_table<'de, A: MapAccess<'de>>(table: A) -> Result<Self, A::Error> {
        Self::deserialize(MapAccessDeserializer::new(table))
    }
}

impl<'de, T: FromShorthand> Deserialize<'de> for StringOrFullForm<T> {
    // An untagged enum would hide which key was mistyped.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct StringOrMapVisitor<T>(PhantomData<T>);
        impl<'de, T: FromShorthand> Visitor<'de> for StringOrMapVisitor<T> {
            type Value = T;
            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("a string in quotes, a table or a list")
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
                T::from_shorthand(text).map_err(E::custom)
            }
            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
                T::from_table(map)
            }
            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<T, A::Error> {
                T::deserialize(SeqAccessDeserializer::new(list))
            }
        }
        deserializer.deserialize_any(StringOrMapVisitor(PhantomData)).map(StringOrFullForm)
    }
}

impl<T> std::ops::Deref for StringOrFullForm<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.0
    }
}

/// A set of paths, given as globs. A glob with a leading `!` excludes paths, and a directory stands
/// for everything under it.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub(crate) struct PathGlobs {
    pub(crate) included: Vec<GlobMatcher>,
    excluded: Vec<GlobMatcher>,
}

impl TryFrom<Vec<String>> for PathGlobs {
    type Error = globset::Error;
    fn try_from(texts: Vec<String>) -> Result<Self, Self::Error> {
        let mut globs = Self::default();
        for text in &texts {
            let (list, text) = match text.strip_prefix('!') {
                Some(text) => (&mut globs.excluded, text),
                None => (&mut globs.included, text.as_str()),
            };
            let text = text.trim_start_matches("./").trim_end_matches('/');
            list.push(GlobBuilder::new(text).literal_separator(true).build()?.compile_matcher());
        }
        Ok(globs)
    }
}

impl FromShorthand for PathGlobs {
    fn from_shorthand(text: &str) -> Result<Self, String> {
        Self::try_from(vec![text.to_owned()]).map_err(|error| error.to_string())
    }
}

/// Whether `glob` matches `path` or one of its parent directories.
pub(crate) fn covers(glob: &GlobMatcher, path: &Path) -> bool {
    path.ancestors().any(|path| !path.as_os_str().is_empty() && glob.is_match(path))
}

impl PathGlobs {
    pub(crate) fn matches(&self, path: &Path) -> bool {
        let any = |globs: &[GlobMatcher]| globs.iter().any(|glob| covers(glob, path));
        any(&self.included) && !any(&self.excluded)
    }
}

/// A regular expression that is known to match a sample line, so it cannot silently match nothing.
/// `^` and `$` match at the ends of each line.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "RawPattern")]
pub(crate) struct OutputPattern {
    pub(crate) regex: Regex,
    pub(crate) sample: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawPattern {
    pattern: String,
    sample: String,
}

impl TryFrom<RawPattern> for OutputPattern {
    type Error = String;
    fn try_from(RawPattern { pattern, sample }: RawPattern) -> Result<Self, String> {
        Self::new(&pattern, sample)
    }
}

impl OutputPattern {
    pub(crate) fn new(pattern: &str, sample: String) -> Result<Self, String> {
        let regex = brownout_report::line_regex(pattern)
            .map_err(|error| format!("the pattern is not a valid regular expression: {error}"))?;
        ensure!(
            regex.is_match(&sample),
            "the pattern `{pattern}` does not match its sample {sample:?}, so it might match nothing. Fix the pattern or the sample"
        );
        ensure!(
            !regex.is_match(""),
            "the pattern `{pattern}` matches empty output too. Make it narrower"
        );
        Ok(Self { regex, sample })
    }

    /// The line of `text` that contains the first match.
    pub(crate) fn first_matching_line<'a>(&self, text: &'a str) -> Option<&'a str> {
        let start = text[..self.regex.find(text)?.start()].rfind('\n').map_or(0, |end| end + 1);
        text[start..].lines().next()
    }
}

/// Whether `path` has one of `extensions`, in upper or lower case.
pub(crate) fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    let extension = path.extension().unwrap_or_default();
    extensions.iter().any(|known| extension.eq_ignore_ascii_case(known))
}
