//! What an image is claimed to hold, as text. The format is `docs/fixtures.md`.

mod listing;
mod verify;

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fmt;
use std::mem::discriminant;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};

pub(crate) use self::verify::{Digest, digest_of};
use crate::Error;

const VERSION: &str = "1";
const MOST_MIB: u64 = 512;
const IN_PATH: &AsciiSet = &CONTROLS.add(b'%').add(b'\\');
const IN_WORD: &AsciiSet = &IN_PATH.add(b' ');

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Claim {
    Md5(Digest),
    /// Of 512 bytes.
    Blocks(u64),
    Link(PathBuf),
    /// The mode with the type, the links, the owner, the group and the inode. Any may be left open.
    Stat([Option<u64>; 5]),
    /// Reading it must fail.
    Corrupt,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Manifest {
    pub(crate) image: Option<String>,
    /// The subvolume to mount.
    pub(crate) label: String,
    pub(crate) writer: String,
    /// Whether mounting must fail.
    pub(crate) is_refused: bool,
    /// KiB in all, used and available, and inodes in use.
    pub(crate) statfs: Option<[u64; 4]>,
    /// How many names there are.
    pub(crate) entries: Option<u64>,
    pub(crate) rows: Vec<(PathBuf, Claim)>,
}

/// The first word of `line`, and what follows the space after it.
fn word(line: &[u8]) -> (&[u8], &[u8]) {
    let line = line.trim_ascii_start();
    let end = line.iter().position(u8::is_ascii_whitespace).unwrap_or(line.len());
    (&line[..end], line.get(end + 1..).unwrap_or_default())
}

fn number(word: &[u8], radix: u32) -> Result<u64, String> {
    let text = String::from_utf8_lossy(word);
    u64::from_str_radix(&text, radix).map_err(|_| format!("{text:?} is no number"))
}

/// Undoes what `md5sum` does to a name that has a backslash or a line's end in it.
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

/// Reads one line after another.
#[derive(Default)]
struct Reader {
    manifest: Manifest,
    /// Whether names are percent-encoded.
    has_version: bool,
    /// Whether the version line ends in blanks, which shows that an editor has added some.
    is_padded: bool,
    /// Each row whose path ends in blanks, and that path without them.
    trimmed: Vec<(usize, PathBuf)>,
}

impl Reader {
    fn bytes(&self, text: &[u8]) -> PathBuf {
        OsStr::from_bytes(&if self.has_version {
            percent_decode(text).collect()
        } else {
            text.to_vec()
        })
        .into()
    }

    fn add(&mut self, path: &[u8], claim: Claim) -> Result<(), String> {
        let trimmed = path.trim_ascii_end();
        if trimmed.len() < path.len() {
            self.trimmed.push((self.manifest.rows.len(), self.path(trimmed)?));
        }
        self.manifest.rows.push((self.path(path)?, claim));
        Ok(())
    }

    /// Removes the blanks that end a path, unless other rows show that they are part of the name:
    /// the manifest makes the same claim for the name without them, or it spells the name with them
    /// throughout, as brownout's own manifests do, including in a `stat` row.
    fn finish(mut self) -> Manifest {
        if self.trimmed.is_empty() {
            return self.manifest;
        }
        let rows = &self.manifest.rows;
        let claims: HashSet<_> =
            rows.iter().map(|(path, claim)| (path, discriminant(claim))).collect();
        let paths: HashSet<_> = rows.iter().map(|(path, _)| path).collect();
        let stat = discriminant(&Claim::Stat([None; 5]));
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

    fn path(&self, path: &[u8]) -> Result<PathBuf, String> {
        let path = self.bytes(path);
        if path.as_os_str().is_empty()
            || !path
                .components()
                .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        {
            return Err("it needs a path from the volume's root, with no `..` and no `/` in front"
                .to_owned());
        }
        let rest = path.strip_prefix(".").ok().filter(|rest| !rest.as_os_str().is_empty());
        Ok(rest.unwrap_or(&path).to_owned())
    }

    fn comment(&mut self, line: &[u8]) -> Result<(), String> {
        let (key, mut rest) = word(line);
        let text = String::from_utf8_lossy(rest).trim().to_owned();
        let mut next = || {
            let first;
            (first, rest) = word(rest);
            first
        };
        let claim = match &key.to_ascii_lowercase()[..] {
            b"blocks" => Claim::Blocks(number(next(), 10)?),
            b"link" => Claim::Link(self.bytes(next())),
            b"corrupt" => Claim::Corrupt,
            b"stat" => {
                let mut field = |radix: u32| {
                    Some(next())
                        .filter(|word| *word != b"-")
                        .map(|word| number(word, radix))
                        .transpose()
                };
                Claim::Stat([field(8)?, field(10)?, field(10)?, field(10)?, field(10)?])
            }
            other => {
                let manifest = &mut self.manifest;
                match other {
                    b"manifest-version" if text == VERSION => {
                        self.has_version = true;
                        self.is_padded = line.trim_ascii_end() != line;
                    }
                    b"manifest-version" => {
                        return Err(format!("its version is {text}. Use a newer brownout"));
                    }
                    b"image" if text.is_empty() || text.contains('/') => {
                        return Err("an image's name has no `/`".to_owned());
                    }
                    b"image" => manifest.image = Some(text),
                    b"label" => manifest.label = text,
                    b"writer" => manifest.writer = text,
                    b"refuse" => manifest.is_refused = true,
                    b"entries" => manifest.entries = Some(number(next(), 10)?),
                    b"statfs" => {
                        manifest.statfs = Some([
                            number(next(), 10)?,
                            number(next(), 10)?,
                            number(next(), 10)?,
                            number(next(), 10)?,
                        ])
                    }
                    _ => {}
                }
                return Ok(());
            }
        };
        self.add(rest, claim)
    }

    /// As GNU's `md5sum` or BSD's `md5` prints it.
    fn hash(&mut self, line: &[u8]) -> Result<(), String> {
        let (is_escaped, line) =
            line.strip_prefix(b"\\").map_or((false, line), |rest| (true, rest));
        let (hash, path) = match line
            .trim_ascii_end()
            .strip_prefix(b"MD5 (")
            .and_then(|rest| rest.split_at_checked(rest.len().checked_sub(36)?))
        {
            Some((path, hash)) => (&hash[4..], path),
            None => {
                let (hash, path) = word(line);
                (hash, path.strip_prefix(b" ").or(path.strip_prefix(b"*")).unwrap_or(path))
            }
        };
        let mut digest = Digest::default();
        hex::decode_to_slice(hash, &mut digest)
            .map_err(|_| "it is neither a comment nor an MD5 and a path")?;
        self.add(&if is_escaped { unescape(path) } else { path.to_vec() }, Claim::Md5(digest))
    }
}

impl Manifest {
    /// `path` is for messages.
    pub(crate) fn parse(text: &[u8], path: &Path) -> Result<Self, Error> {
        let mut reader = Reader::default();
        for (text, line) in text.split(|&byte| byte == b'\n').zip(1..) {
            let text = text.strip_suffix(b"\r").unwrap_or(text).trim_ascii_start();
            match text.strip_prefix(b"#") {
                _ if text.is_empty() => Ok(()),
                Some(comment) => reader.comment(comment),
                None => reader.hash(text),
            }
            .map_err(|cause| Error::Manifest { path: path.to_owned(), line, cause })?;
        }
        Ok(reader.finish())
    }

    pub(crate) fn load(path: &Path) -> Result<Self, Error> {
        let text = brownout_report::read_bytes(path, MOST_MIB)?;
        Self::parse(&brownout_report::with_line_feeds(text), path)
    }

    pub(crate) fn hashes(&self) -> impl Iterator<Item = (&Path, Digest)> {
        self.rows.iter().filter_map(|(path, claim)| {
            if let Claim::Md5(digest) = claim { Some((&**path, *digest)) } else { None }
        })
    }

    /// Whether its image was damaged on purpose.
    pub(crate) fn is_damaged(&self) -> bool {
        self.is_refused || self.rows.iter().any(|(_, claim)| *claim == Claim::Corrupt)
    }

    /// How many claims of each kind it makes.
    pub(crate) fn summary(&self) -> String {
        let of = |is: fn(&Claim) -> bool| self.rows.iter().filter(|(_, claim)| is(claim)).count();
        let kinds = [
            (self.hashes().count(), "hashes"),
            (of(|claim| matches!(claim, Claim::Blocks(_))), "blocks"),
            (of(|claim| matches!(claim, Claim::Link(_))), "links"),
            (of(|claim| matches!(claim, Claim::Stat(_))), "stat"),
            (of(|claim| *claim == Claim::Corrupt), "corrupt"),
            (self.statfs.iter().len(), "statfs"),
            (self.is_refused.into(), "refuse"),
        ];
        kinds
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, kind)| format!("{kind} {count}"))
            .collect::<Vec<String>>()
            .join(", ")
    }
}

impl fmt::Display for Manifest {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "# manifest-version {VERSION}")?;
        let texts = [
            ("image", self.image.clone()),
            ("writer", Some(self.writer.clone())),
            ("entries", self.entries.map(|count| count.to_string())),
            (
                "statfs",
                self.statfs.map(|numbers| numbers.map(|number| number.to_string()).join(" ")),
            ),
        ];
        texts.iter().try_for_each(|(key, text)| {
            text.iter().try_for_each(|text| writeln!(out, "# {key} {text}"))
        })?;
        self.rows.iter().try_for_each(|(path, claim)| {
            let path = percent_encode(path.as_os_str().as_bytes(), IN_PATH);
            match claim {
                Claim::Md5(digest) => writeln!(out, "{}  {path}", hex::encode(digest)),
                Claim::Blocks(blocks) => writeln!(out, "# blocks {blocks} {path}"),
                Claim::Link(target) => writeln!(
                    out,
                    "# link {} {path}",
                    percent_encode(target.as_os_str().as_bytes(), IN_WORD)
                ),
                Claim::Stat(fields) => writeln!(out, "# stat {} {path}", stat_text(*fields)),
                Claim::Corrupt => writeln!(out, "# corrupt {path}"),
            }
        })
    }
}

fn stat_text([mode, rest @ ..]: [Option<u64>; 5]) -> String {
    let fields = [mode.map(|mode| format!("{mode:o}"))]
        .into_iter()
        .chain(rest.map(|field| field.map(|field| field.to_string())));
    fields.map(|field| field.unwrap_or("-".to_owned())).collect::<Vec<String>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Manifest, Error> {
        Manifest::parse(text.as_bytes(), Path::new("m"))
    }

    #[test]
    fn any_name_reads_back() {
        let odd = || PathBuf::from(OsStr::from_bytes(b" a\n%41\\ \xff"));
        let claims = [
            Claim::Md5([7; 16]),
            Claim::Blocks(8),
            Claim::Link(odd()),
            Claim::Stat([Some(0o100644), None, Some(1), Some(2), None]),
            Claim::Corrupt,
        ];
        let manifest = Manifest {
            statfs: Some([1, 2, 3, 4]),
            rows: claims.map(|claim| (odd(), claim)).into(),
            ..Manifest::default()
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
    fn each_tools_listing_means_the_same_and_no_path_leaves_the_volume() {
        let hash = "ab".repeat(16);
        for line in [
            format!("{hash}  ./a b"),
            format!("{hash} *a b\r"),
            format!("{} a b", hash.to_uppercase()),
            format!("MD5 (a b) = {hash}"),
            format!("\\{hash}  a b"),
        ] {
            assert_eq!(
                parse(&line).unwrap().rows,
                [("a b".into(), Claim::Md5([0xab; 16]))],
                "{line}"
            );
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
