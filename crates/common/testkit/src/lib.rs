//! Helpers for testing brownout's file formats: stored samples, fuzzing and published schemas.
//!
//! - [`sample`] reads a file that release 0.1 wrote, from `formats/0.1`.
//! - [`fuzz`], [`fuzz_file`] and [`damaged_copies`] feed a parser damaged input. The damage is
//!   seeded, and `BROWNOUT_FUZZ_CASES` overrides the number of cases.
//! - [`assert_schema_published`] compares a type with its published JSON schema.
#![allow(clippy::unwrap_used, clippy::panic, reason = "only tests call it")]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use brownout_base::{Rng, Seed};

/// Numbers at the limits of the integer and float types, and of brownout's own formats.
const EDGE_NUMBERS: &str = "0 1 2 -1 7 255 511 512 65536 2147483648 4294967295 4294967296 9007199254740993 \
    1125899906842623 9223372036854775807 18446744073709551615 18446744073709551616 1e308 0.0 nan inf";
/// Tokens that are special to some parser, and characters that are multi-byte or change length when
/// their case changes.
const SPECIAL_TOKENS: &str = "\" ' \\ [ ] { } ( ) , = # % : / .. * ` < > - + . \0 \r \n \t \u{feff} é İ ß 𝄞 null true \"\" [] {}";

fn case_count(default: u64) -> u64 {
    std::env::var("BROWNOUT_FUZZ_CASES").map_or(default, |text| text.parse().unwrap())
}

fn damage_bytes(bytes: &mut Vec<u8>, random: &mut Rng) {
    if bytes.is_empty() {
        return;
    }
    let [at, other] = [(); 2].map(|()| random.below(bytes.len() as u64) as usize);
    let end = bytes.len().min(at + 1 + random.below(8) as usize);
    match random.below(7) {
        0 => bytes[at] ^= 1 << random.below(8),
        1 => bytes[at] = random.below(256) as u8,
        2 => bytes[at..end].fill(0xff),
        3 => bytes[at..end].fill(0),
        4 => bytes[at] = bytes[at].wrapping_add(*random.pick(&[1, 0xff]).unwrap()),
        5 => bytes.extend_from_within(at.min(other)..at.max(other)),
        _ => drop(bytes.drain(at.min(other)..at.max(other))),
    }
}

/// Yields copies of the binary input `good`, each with a few random changes.
pub fn damaged_copies(good: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let mut random = Rng::new(Seed(1), "mangle");
    (0..case_count(20_000)).map(move |_| {
        let mut bytes = good.to_vec();
        for _ in 0..=random.below(3) {
            damage_bytes(&mut bytes, &mut random);
        }
        bytes
    })
}

/// Changes one line or token of `text`. Most changes keep the syntax valid, so that they reach the
/// code behind the parser.
fn damage_text(text: &str, random: &mut Rng) -> String {
    let class = |byte: &u8| {
        (byte.is_ascii_digit(), byte.is_ascii_alphabetic() || *byte == b'_', *byte < 128)
    };
    let is_one_token = |a: &u8, b: &u8| class(a) == class(b) && class(a) != (false, false, true);
    let choice = random.below(10);
    let mut parts: Vec<&[u8]> = match choice {
        0..3 => text.split_inclusive('\n').map(str::as_bytes).collect(),
        _ => text.as_bytes().chunk_by(is_one_token).collect(),
    };
    if parts.is_empty() {
        return String::new();
    }
    let [at, other] = [(); 2].map(|()| random.below(parts.len() as u64) as usize);
    let mut one_of = |words: &'static str| *random.pick(&Vec::from_iter(words.split(' '))).unwrap();
    match choice {
        0 | 3 => drop(parts.remove(at)),
        1 => parts.insert(at, parts[other]),
        2 => parts.swap(at, other),
        4 => parts[at] = parts[other],
        5 => parts.insert(at, one_of(SPECIAL_TOKENS).as_bytes()),
        6 => parts[at] = one_of(SPECIAL_TOKENS).as_bytes(),
        _ => {
            let number = (at..parts.len()).chain(0..at).find(|&at| parts[at][0].is_ascii_digit());
            parts[number.unwrap_or(at)] = one_of(EDGE_NUMBERS).as_bytes();
        }
    }
    String::from_utf8(parts.concat()).unwrap()
}

/// Calls `parse` on damaged copies of the text `good`. `parse` returns whether it accepts the text.
///
/// # Panics
/// If `parse` panics, showing the input. Also if it rejects `good`, because most of the parser
/// would then go untested.
pub fn fuzz(good: &str, mut parse: impl FnMut(&str) -> bool) {
    assert!(parse(good), "the undamaged text was rejected:\n{good}");
    let mut random = Rng::new(Seed(1), "fuzz");
    for _ in 0..case_count(500) {
        let mut text = good.to_owned();
        for _ in 0..=random.below(3) {
            text = damage_text(&text, &mut random);
        }
        if random.chance(10) {
            text = text.chars().take(random.below(text.len() as u64 + 1) as usize).collect();
        }
        assert!(
            catch_unwind(AssertUnwindSafe(|| parse(&text))).is_ok(),
            "the parser panicked on:\n{text}"
        );
    }
}

/// The path of the stored sample `name`.
pub fn sample_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../formats/0.1").join(name)
}

/// The text of the stored sample `name`.
pub fn sample(name: &str) -> String {
    std::fs::read_to_string(sample_path(name)).unwrap()
}

/// Like [`fuzz`], but passes `parse` the path of a damaged copy of the stored sample `name`. The
/// sample's sibling files, except `manifest.json`, are copied beside it.
pub fn fuzz_file(name: &str, mut parse: impl FnMut(&Path) -> bool) {
    let (dir, from) = (tempfile::tempdir().unwrap(), sample_path(name));
    for entry in from.with_file_name("").read_dir().unwrap().map(Result::unwrap) {
        if entry.file_type().unwrap().is_file() && entry.file_name() != "manifest.json" {
            std::fs::copy(entry.path(), dir.path().join(entry.file_name())).unwrap();
        }
    }
    let path = dir.path().join(from.file_name().unwrap());
    fuzz(&sample(name), |text| {
        // Remove the file first: some filesystems flush a file that is truncated and rewritten.
        drop(std::fs::remove_file(&path));
        std::fs::write(&path, text).unwrap();
        parse(&path)
    });
}

/// Asserts that the published schema `name` matches `T`. With `BROWNOUT_PUBLISH` set, it first
/// rewrites the schema file.
///
/// # Panics
/// If the schema file differs from the schema of `T`.
pub fn assert_schema_published<T: schemars::JsonSchema>(name: &str, title: &str) {
    let mut schema = schemars::schema_for!(T);
    schema.insert("title".to_owned(), title.into());
    let path = sample_path("../schemas").join(name).with_extension("json");
    let text = format!("{:#}\n", schema.as_value());
    if std::env::var_os("BROWNOUT_PUBLISH").is_some() {
        std::fs::write(&path, &text).unwrap();
    }
    let advice = "If the change only adds optional fields, run this test with BROWNOUT_PUBLISH=1";
    assert!(std::fs::read_to_string(&path).unwrap() == text, "{title} has changed. {advice}");
}
