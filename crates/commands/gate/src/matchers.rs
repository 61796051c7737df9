//! Globs and patterns, as a configuration gives them. Each is checked as it is read.

use std::fmt;
use std::marker::PhantomData;
use std::path::Path;

use globset::{GlobBuilder, GlobMatcher};
use regex::{Regex, RegexBuilder};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// A value that may be written in short, as a string.
#[derive(Clone, Debug, Default)]
pub(crate) struct Short<T>(pub(crate) T);

/// What the short form means.
pub(crate) trait FromText: Sized {
    fn from_text(text: &str) -> Result<Self, String>;
}

impl<'de, T: FromText + Deserialize<'de>> Deserialize<'de> for Short<T> {
    // An untagged enum would hide which key was mistyped.
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Either<T>(PhantomData<T>);
        impl<'de, T: FromText + Deserialize<'de>> Visitor<'de> for Either<T> {
            type Value = T;
            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str("a string in quotes, or its longer form")
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
                T::from_text(text).map_err(E::custom)
            }
            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map))
            }
            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<T, A::Error> {
                T::deserialize(SeqAccessDeserializer::new(list))
            }
        }
        from.deserialize_any(Either(PhantomData)).map(Short)
    }
}

impl<T> std::ops::Deref for Short<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.0
    }
}

/// Paths that some glob matches, less those that one with a leading `!` does. A directory stands for all beneath it.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub(crate) struct Globs {
    pub(crate) wanted: Vec<GlobMatcher>,
    refused: Vec<GlobMatcher>,
}

impl TryFrom<Vec<String>> for Globs {
    type Error = globset::Error;
    fn try_from(texts: Vec<String>) -> Result<Self, Self::Error> {
        let mut globs = Self::default();
        for text in &texts {
            let (list, text) = match text.strip_prefix('!') {
                Some(text) => (&mut globs.refused, text),
                None => (&mut globs.wanted, text.as_str()),
            };
            let text = text.trim_start_matches("./").trim_end_matches('/');
            list.push(GlobBuilder::new(text).literal_separator(true).build()?.compile_matcher());
        }
        Ok(globs)
    }
}

impl FromText for Globs {
    fn from_text(text: &str) -> Result<Self, String> {
        Self::try_from(vec![text.to_owned()]).map_err(|error| error.to_string())
    }
}

pub(crate) fn covers(glob: &GlobMatcher, path: &Path) -> bool {
    path.ancestors().any(|path| !path.as_os_str().is_empty() && glob.is_match(path))
}

impl Globs {
    pub(crate) fn has(&self, path: &Path) -> bool {
        let any = |globs: &[GlobMatcher]| globs.iter().any(|glob| covers(glob, path));
        any(&self.wanted) && !any(&self.refused)
    }
}

/// A regular expression that has been seen to match its sample. `^` and `$` are the ends of a line.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Sampled")]
pub(crate) struct Pattern {
    pub(crate) regex: Regex,
    pub(crate) sample: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Sampled {
    pattern: String,
    sample: String,
}

impl TryFrom<Sampled> for Pattern {
    type Error = String;
    fn try_from(Sampled { pattern, sample }: Sampled) -> Result<Self, String> {
        Self::new(&pattern, sample)
    }
}

impl Pattern {
    pub(crate) fn new(pattern: &str, sample: String) -> Result<Self, String> {
        let regex = RegexBuilder::new(pattern).multi_line(true).crlf(true).build();
        let regex = regex.map_err(|error| format!("correct the pattern: {error}"))?;
        if !regex.is_match(&sample) {
            return Err(format!(
                "the pattern `{pattern}` does not match its sample {sample:?}, so it might match nothing. Correct one of them"
            ));
        }
        if regex.is_match("") {
            return Err(format!(
                "the pattern `{pattern}` matches empty output too. Make it narrower"
            ));
        }
        Ok(Self { regex, sample })
    }

    /// The line in which it first matches `text`.
    pub(crate) fn line_in<'a>(&self, text: &'a str) -> Option<&'a str> {
        let start = text[..self.regex.find(text)?.start()].rfind('\n').map_or(0, |end| end + 1);
        text[start..].lines().next()
    }
}

/// One of brownout's own patterns.
#[allow(clippy::expect_used, reason = "each is a constant that the tests use")]
pub(crate) fn compile(pattern: &str) -> Regex {
    RegexBuilder::new(pattern).multi_line(true).crlf(true).build().expect("a valid pattern")
}
