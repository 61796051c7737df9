//! Recognises damage that a well-known checker reports in its output while it exits with 0.
//!
//! The rules go by the program's name in the `check` command, so they apply to a user's own
//! description as well as to the built-in ones.

/// How one family of checkers reports damage.
struct Rule {
    programs: &'static [&'static str],
    /// A paragraph of output that contains any of these reports damage,
    damage: &'static [&'static str],
    /// unless it also contains one of these.
    harmless: &'static [&'static str],
}

const RULES: [Rule; 4] = [
    // Problems found before pass 1, such as a wrong group descriptor checksum, do not affect the
    // exit status. The superblock's free counts are normally stale after a crash.
    Rule {
        programs: &["e2fsck", "fsck.ext2", "fsck.ext3", "fsck.ext4"],
        damage: &["? no", "IGNORED."],
        harmless: &["count wrong (", "Optimize? no", "in the future"],
    },
    // It exits with 0 if another copy of the damaged metadata block is intact.
    Rule {
        programs: &["btrfs", "btrfsck"],
        damage: &["checksum verify failed", "parent transid verify failed"],
        harmless: &[],
    },
    // With --dry-run it repairs these in memory, and then finds the volume consistent.
    Rule {
        programs: &["fsck.f2fs"],
        damage: &[
            "Set data summary",
            "Set node summary",
            "Mismatch hash_code",
            "Can't find a valid F2FS superblock",
        ],
        harmless: &[],
    },
    // Version 1.5 prints errors and exits with 0.
    Rule { programs: &["fsck.erofs"], damage: &["<E>"], harmless: &[] },
];

/// The first line of `output` in which the checker that `command` runs reports damage.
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
    fn damage_is_told_from_what_is_normal_after_a_crash() {
        let stale = "Pass 5: Checking group summary information\nFree blocks count wrong (6643, counted=6640).\nFix? no\n\n";
        let damaged = "One or more block group descriptor checksums are invalid.  Fix? no";
        let e2fsck = r#"/sbin/e2fsck -fn "$BROWNOUT_DEVICE""#;
        assert_eq!(reported_damage(e2fsck, stale), None);
        assert_eq!(reported_damage(e2fsck, &format!("{damaged}\n\n{stale}")), Some(damaged));
        assert_eq!(reported_damage("my-e2fsck-like -n", damaged), None);
    }
}
