//! Recognises damage that a well-known filesystem checker prints while still exiting with 0.
//!
//! Rules are selected by the program name in a description's `check` command, so they apply to
//! users' descriptions as well as to the built-in descriptions.

/// How one family of filesystem checkers reports damage in its output.
struct FsckOutputPatterns {
    programs: &'static [&'static str],
    /// Phrases that mark a paragraph of output as a report of damage.
    damage: &'static [&'static str],
    /// Phrases that mark a paragraph as harmless, even if it has a `damage` phrase.
    harmless: &'static [&'static str],
}

const RULES: [FsckOutputPatterns; 4] = [
    // Problems found before pass 1, such as a wrong group descriptor checksum, do not affect the
    // exit status. The superblock's free counts are normally stale after a crash.
    FsckOutputPatterns {
        programs: &["e2fsck", "fsck.ext2", "fsck.ext3", "fsck.ext4"],
        damage: &["? no", "IGNORED."],
        harmless: &["count wrong (", "Optimize? no", "in the future"],
    },
    // `btrfs check` exits with 0 if another copy of the damaged metadata block is intact.
    FsckOutputPatterns {
        programs: &["btrfs", "btrfsck"],
        damage: &["checksum verify failed", "parent transid verify failed"],
        harmless: &[],
    },
    // With --dry-run, fsck.f2fs repairs these in memory, and then finds the volume consistent.
    FsckOutputPatterns {
        programs: &["fsck.f2fs"],
        damage: &[
            "Set data summary",
            "Set node summary",
            "Mismatch hash_code",
            "Can't find a valid F2FS superblock",
        ],
        harmless: &[],
    },
    // fsck.erofs 1.5 prints errors and exits with 0.
    FsckOutputPatterns { programs: &["fsck.erofs"], damage: &["<E>"], harmless: &[] },
];

/// Returns the first line of `output` that reports damage, if `command` runs a known checker.
pub(crate) fn reported_damage<'a>(command: &str, output: &'a str) -> Option<&'a str> {
    let is_separator = |letter: char| !letter.is_alphanumeric() && !"._-".contains(letter);
    let runs = |program: &&str| command.split(is_separator).any(|word| word == *program);
    let has_any = |text: &str, phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
    RULES.iter().filter(|rule| rule.programs.iter().any(runs)).find_map(|rule| {
        output
            .split("\n\n")
            .filter(|paragraph| !has_any(paragraph, rule.harmless))
            .flat_map(str::lines)
            .find(|line| has_any(line, rule.damage))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stale_free_counts_are_not_reported_as_damage() {
        let stale = "Pass 5: Checking group summary information\nFree blocks count wrong (6643, counted=6640).\nFix? no\n\n";
        let damaged = "One or more block group descriptor checksums are invalid.  Fix? no";
        let e2fsck = r#"/sbin/e2fsck -fn "$BROWNOUT_DEVICE""#;
        assert_eq!(reported_damage(e2fsck, stale), None);
        assert_eq!(reported_damage(e2fsck, &format!("{damaged}\n\n{stale}")), Some(damaged));
        assert_eq!(reported_damage("my-e2fsck-like -n", damaged), None);
    }
}
