//! The manifest of a fixture: a text file that lists what an image must contain. `docs/fixtures.md`
//! describes the format.

mod listing;
mod verify;

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fmt;
use std::mem::discriminant;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};

use self::PathClaim::{Blocks, Corrupt, Link, Md5, Stat};
pub(crate) use self::verify::{HASH_CONTROL, Md5Digest, md5_of};
use crate::{Error, Result};

const VERSION: &str = "1";
const MAX_MANIFEST_MIB: u64 = 512;
const PATH_ESCAPES: &AsciiSet = &CONTROLS.add(b'%').add(b'\\');
const WORD_ESCAPES: &AsciiSet = &PATH_ESCAPES.add(b' ');

/// One fact that a manifest states about a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum PathClaim {
    Md5(Md5Digest),
    /// The number of 512-byte blocks that the file occupies.
    Blocks(u64),
    Link(PathBuf),
    /// The mode with the file type, link count, uid, gid and inode number. `None` matches anything.
    Stat([Option<u64>; 5]),
    /// Reading the file must fail.
    Corrupt,
}

/// The expected contents of a filesystem image.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct FixtureManifest {
    pub(crate) image: Option<String>,
    /// The subvolume to mount.
    pub(crate) subvolume: String,
    pub(crate) writer: String,
    /// Whether mounting must fail.
    pub(crate) must_be_refused: bool,
    /// The total, used and available KiB, and the number of inodes in use.
    pub(crate) statfs: Option<[u64; 4]>,
    /// The number of directory entries in the whole tree.
    pub(crate) entries: Option<u64>,
    pub(crate) rows: Vec<(PathBuf, PathClaim)>,
}

/// Splits `line` into its first word and the text after the following space.
fn split_word(line: &[u8]) -> (&[u8], &[u8]) {
    let line = line.trim_ascii_start();
    let end = line.iter().position(u8::is_ascii_whitespace).unwrap_or(line.len());
    (&line[..end], line.get(end + 1..).unwrap_or_default())
}

fn parse_number(word: &[u8], radix: u32) -> Result<u64, String> {
    let text = String::from_utf8_lossy(word);
    u64::from_str_radix(&text, radix).map_err(|_| format!("{text:?} is not a number"))
}

/// Reverses the escaping that `md5sum` applies to a name with a backslash or a line break.
fn unescape(name: &[u8]) -> Vec<u8> {
    let mut bytes = name.iter().copied();
    let unescaped = std::iter::from_fn(|| match bytes.next()? {
        b'\\' => bytes.next().map(|byte| match byte {
            b'n' => b'\n',
            b'r' => b'\r',
            other => other,
        }),
        byte => Some(byte),
    });
    unescaped.collect()
}

/// Parses a manifest line by line.
#[derive(Default)]
struct ManifestParser {
    manifest: FixtureManifest,
    /// Whether a version line has been seen, which means that paths are percent-encoded.
    has_version: bool,
    /// Whether the version line has trailing whitespace, which shows that an editor added some.
    is_padded: bool,
    /// For each row whose path has trailing whitespace: its index, and the trimmed path.
    trimmed: Vec<(usize, PathBuf)>,
}

impl ManifestParser {
    fn decode(&self, text: &[u8]) -> PathBuf {
        let bytes = if self.has_version { percent_decode(text).collect() } else { text.to_vec() };
        OsStr::from_bytes(&bytes).into()
    }

    fn add(&mut self, path: &[u8], claim: PathClaim) -> Result<(), String> {
        let trimmed = path.trim_ascii_end();
        if trimmed.len() < path.len() {
            self.trimmed.push((self.manifest.rows.len(), self.parse_path(trimmed)?));
        }
        self.manifest.rows.push((self.parse_path(path)?, claim));
        Ok(())
    }

    /// Trims trailing whitespace from each path, unless other rows show that it is part of the
    /// name. They do if the manifest makes the same claim for the trimmed name too, or if it always
    /// spells the name with the whitespace, including in a `stat` row, as brownout's own manifests
    /// do.
    fn finish(mut self) -> FixtureManifest {
        if self.trimmed.is_empty() {
            return self.manifest;
        }
        let rows = &self.manifest.rows;
        let claims: HashSet<_> =
            rows.iter().map(|(path, claim)| (path, discriminant(claim))).collect();
        let paths: HashSet<_> = rows.iter().map(|(path, _)| path).collect();
        let stat = discriminant(&Stat([None; 5]));
        let is_exact = self.has_version && !self.is_padded;
        self.trimmed.retain(|(row, trimmed)| {
            let (path, claim) = &rows[*row];
            let has_twin = claims.contains(&(trimmed, discriminant(claim)));
            let is_consistent = claims.contains(&(path, stat)) && !paths.contains(trimmed);
            !(has_twin || is_exact && is_consistent)
        });
        for (row, trimmed) in self.trimmed {
            self.manifest.rows[row].0 = trimmed;
        }
        self.manifest
    }

    fn parse_path(&self, path: &[u8]) -> Result<PathBuf, String> {
        let path = self.decode(path);
        if path.as_os_str().is_empty() || !brownout_sys::is_plain_relative(&path) {
            return Err("the path must be relative to the volume's root, with no `..`".to_owned());
        }
        let rest = path.strip_prefix(".").ok().filter(|rest| !rest.as_os_str().is_empty());
        Ok(rest.unwrap_or(&path).to_owned())
    }

    fn parse_comment(&mut self, line: &[u8]) -> Result<(), String> {
        let (key, mut rest) = split_word(line);
        let text = String::from_utf8_lossy(rest).trim().to_owned();
        let mut next = || {
            let first;
            (first, rest) = split_word(rest);
            first
        };
        let claim = match &key.to_ascii_lowercase()[..] {
            b"blocks" => Blocks(parse_number(next(), 10)?),
            b"link" => Link(self.decode(next())),
            b"corrupt" => Corrupt,
            b"stat" => {
                let mut field = |radix: u32| match next() {
                    b"-" => Ok(None),
                    word => parse_number(word, radix).map(Some),
                };
                Stat([field(8)?, field(10)?, field(10)?, field(10)?, field(10)?])
            }
            other => {
                let manifest = &mut self.manifest;
                match other {
                    b"manifest-version" if text == VERSION => {
                        self.has_version = true;
                        self.is_padded = line.trim_ascii_end() != line;
                    }
                    b"manifest-version" => {
                        return Err(format!(
                            "version {text} is not supported. Use a newer brownout"
                        ));
                    }
                    b"image" if text.is_empty() || text.contains('/') => {
                        return Err("the image name must not be empty or contain `/`".to_owned());
                    }
                    b"image" => manifest.image = Some(text),
                    b"label" => manifest.subvolume = text,
                    b"writer" => manifest.writer = text,
                    b"refuse" => manifest.must_be_refused = true,
                    b"entries" => manifest.entries = Some(parse_number(next(), 10)?),
                    b"statfs" => {
                        let mut number = || parse_number(next(), 10);
                        manifest.statfs = Some([number()?, number()?, number()?, number()?]);
                    }
                    _ => {}
                }
                return Ok(());
            }
        };
        self.add(rest, claim)
    }

    /// Parses a hash line in the format of GNU `md5sum` or BSD `md5`.
    fn parse_hash(&mut self, line: &[u8]) -> Result<(), String> {
        let (is_escaped, line) =
            line.strip_prefix(b"\\").map_or((false, line), |rest| (true, rest));
        let bsd = line.trim_ascii_end().strip_prefix(b"MD5 (");
        let (hash, path) =
            match bsd.and_then(|rest| rest.split_at_checked(rest.len().checked_sub(36)?)) {
                Some((path, hash)) => (&hash[4..], path),
                None => {
                    let (hash, path) = split_word(line);
                    (hash, path.strip_prefix(b" ").or(path.strip_prefix(b"*")).unwrap_or(path))
                }
            };
        let mut digest = Md5Digest::default();
        hex::decode_to_slice(hash, &mut digest)
            .map_err(|_| "expected a comment, or an MD5 hash and a path")?;
        self.add(&if is_escaped { unescape(path) } else { path.to_vec() }, Md5(digest))
    }
}

impl FixtureManifest {
    /// Parses the manifest `text`. `path` is used only in error messages.
    pub(crate) fn parse(text: &[u8], path: &Path) -> Result<Self> {
        let mut parser = ManifestParser::default();
        for (text, line) in text.split(|&byte| byte == b'\n').zip(1..) {
            let text = text.strip_suffix(b"\r").unwrap_or(text).trim_ascii_start();
            match text.strip_prefix(b"#") {
                _ if text.is_empty() => Ok(()),
                Some(comment) => parser.parse_comment(comment),
                None => parser.parse_hash(text),
            }
            .map_err(|cause| Error::Manifest { path: path.to_owned(), line, cause })?;
        }
        Ok(parser.finish())
    }

    pub(crate) fn load(path: &Path) -> Result<Self> {
        let text = brownout_report::read_bytes(path, MAX_MANIFEST_MIB)?;
        Self::parse(&brownout_report::convert_bare_crs(text), path)
    }

    pub(crate) fn hashes(&self) -> impl Iterator<Item = (&Path, Md5Digest)> {
        self.rows.iter().filter_map(|(path, claim)| {
            if let Md5(digest) = claim { Some((&**path, *digest)) } else { None }
        })
    }

    /// Whether the manifest describes a deliberately damaged image.
    pub(crate) fn is_damaged(&self) -> bool {
        self.must_be_refused || self.rows.iter().any(|(_, claim)| *claim == Corrupt)
    }

    /// The number of claims of each kind, as text for a report.
    pub(crate) fn summary(&self) -> String {
        let count_of =
            |is: fn(&PathClaim) -> bool| self.rows.iter().filter(|(_, claim)| is(claim)).count();
        let kinds = [
            (self.hashes().count(), "hashes"),
            (count_of(|claim| matches!(claim, Blocks(_))), "blocks"),
            (count_of(|claim| matches!(claim, Link(_))), "links"),
            (count_of(|claim| matches!(claim, Stat(_))), "stat"),
            (count_of(|claim| *claim == Corrupt), "corrupt"),
            (self.statfs.iter().len(), "statfs"),
            (self.must_be_refused.into(), "refuse"),
        ];
        let present = kinds.iter().filter(|(count, _)| *count > 0);
        let parts: Vec<String> = present.map(|(count, kind)| format!("{kind} {count}")).collect();
        if parts.is_empty() { "no claims".to_owned() } else { parts.join(", ") }
    }
}

impl fmt::Display for FixtureManifest {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "# manifest-version {VERSION}")?;
        if let Some(image) = &self.image {
            writeln!(out, "# image {image}")?;
        }
        writeln!(out, "# writer {}", self.writer)?;
        if let Some(entries) = self.entries {
            writeln!(out, "# entries {entries}")?;
        }
        if let Some([size, used, available, inodes]) = self.statfs {
            writeln!(out, "# statfs {size} {used} {available} {inodes}")?;
        }
        for (path, claim) in &self.rows {
            let path = percent_encode(path.as_os_str().as_bytes(), PATH_ESCAPES);
            match claim {
                Md5(digest) => writeln!(out, "{}  {path}", hex::encode(digest))?,
                Blocks(blocks) => writeln!(out, "# blocks {blocks} {path}")?,
                Link(target) => {
                    let target = percent_encode(target.as_os_str().as_bytes(), WORD_ESCAPES);
                    writeln!(out, "# link {target} {path}")?;
                }
                Stat(fields) => writeln!(out, "# stat {} {path}", format_stat(*fields))?,
                Corrupt => writeln!(out, "# corrupt {path}")?,
            }
        }
        Ok(())
    }
}

fn format_stat([mode, rest @ ..]: [Option<u64>; 5]) -> String {
    let mut words = vec![mode.map_or("-".to_owned(), |mode| format!("{mode:o}"))];
    words.extend(rest.map(|field| field.map_or("-".to_owned(), |field| field.to_string())));
    words.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<FixtureManifest> {
        FixtureManifest::parse(text.as_bytes(), Path::new("m"))
    }

    #[test]
    fn a_name_with_unusual_bytes_round_trips() {
        let odd = || PathBuf::from(OsStr::from_bytes(b" a\n%41\\ \xff"));
        let claims = [
            Md5([7; 16]),
            Blocks(8),
            Link(odd()),
            Stat([Some(0o100644), None, Some(1), Some(2), None]),
            Corrupt,
        ];
        let manifest = FixtureManifest {
            statfs: Some([1, 2, 3, 4]),
            rows: claims.map(|claim| (odd(), claim)).into(),
            ..FixtureManifest::default()
        };
        assert_eq!(parse(&manifest.to_string()).unwrap(), manifest);
    }

    #[test]
    fn trailing_blanks_are_ignored_unless_other_rows_show_that_the_name_has_them() {
        let hash = "ab".repeat(16);
        let own = format!("# manifest-version 1\n{hash}  a\n# stat - - - - - a\n");
        for (text, expected) in [
            (format!("{hash}  a \t\r\nMD5 (b) = {hash} \n# blocks 1 a \n"), &["a", "b", "a"][..]),
            (own.replace('\n', "  \n"), &["a", "a"]),
            (own.replace("  a\n", "  a \n"), &["a", "a"]),
            (own.replace("- a\n", "- a \n"), &["a", "a"]),
            (own.replace(" a\n", " a \n"), &["a ", "a "]),
            (format!("{hash}  a\n{hash}  a \n"), &["a", "a "]),
            (format!("# manifest-version 1\n{hash}  a%20 \n"), &["a "]),
        ] {
            let rows = parse(&text).unwrap().rows;
            let paths: Vec<&str> = rows.iter().map(|(path, _)| path.to_str().unwrap()).collect();
            assert_eq!(paths, expected, "{text:?}");
        }
    }

    #[test]
    fn gnu_and_bsd_hash_lines_parse_alike_and_bad_lines_are_rejected() {
        let hash = "ab".repeat(16);
        for line in [
            format!("{hash}  ./a b"),
            format!("{hash} *a b\r"),
            format!("{} a b", hash.to_uppercase()),
            format!("MD5 (a b) = {hash}"),
            format!("\\{hash}  a b"),
        ] {
            assert_eq!(parse(&line).unwrap().rows, [("a b".into(), Md5([0xab; 16]))], "{line}");
        }
        for line in [
            format!("{hash}  ../a"),
            format!("{hash}  /a"),
            hash,
            "# blocks x a".into(),
            "# image ../a".into(),
            "MD5 (".into(),
        ] {
            assert!(parse(&line).is_err(), "{line}");
        }
    }

    #[test]
    fn no_damaged_manifest_panics() {
        brownout_testkit::fuzz(&brownout_testkit::sample("fixture.manifest"), |text| {
            parse(text).map(|read| read.to_string()).is_ok()
        });
    }
}
