//! Parses the text of a quirks file.

use super::{Quirk, QuirkAction, QuirkCertainty, QuirkCondition, VersionKey};
use crate::parse_count;

const KEYWORDS: [&str; 5] = ["quirk", "match", "because", "action", "status"];

fn parse_condition(text: &str) -> Result<QuirkCondition, String> {
    let Some(at) = text.find(['=', '<', '>', '~']) else {
        return Err(format!("{text:?} is not a condition. Write KEY=VALUE, with no spaces"));
    };
    let value = text[at..].trim_start_matches(['=', '<', '>', '~']);
    let relation = &text[at..text.len() - value.len()];
    let key = match (text[..at].to_ascii_lowercase().as_str(), relation) {
        ("name", "=") => return Ok(QuirkCondition::Name(value.to_owned())),
        ("id", "~") => return Ok(QuirkCondition::Id(value.to_owned())),
        ("version", _) => VersionKey::Version,
        ("revision", _) => VersionKey::Revision,
        ("kick", _) => VersionKey::Kick,
        _ => return Ok(QuirkCondition::Unknown(text.to_owned())),
    };
    let bounds = match (relation, parse_count(value)) {
        ("=", number) => Some((number.clone()?, number?)),
        ("<=", max) => Some((0, max?)),
        (">=", min) => Some((min?, u64::MAX)),
        ("<", limit) => limit?.checked_sub(1).map(|max| (0, max)),
        (">", limit) => limit?.checked_add(1).map(|min| (min, u64::MAX)),
        _ => return Ok(QuirkCondition::Unknown(text.to_owned())),
    };
    let (min, max) = bounds.unwrap_or((1, 0));
    Ok(QuirkCondition::Number(key, min, max))
}

fn parse_actions(text: &str) -> Result<Vec<QuirkAction>, String> {
    let text = text.to_ascii_lowercase();
    let words: Vec<&str> = text.split_whitespace().collect();
    let each = |names: &[&str], action: fn(String) -> QuirkAction| {
        names.iter().map(|&name| action(name.to_owned())).collect()
    };
    let number = |text: &str, min: u64, max: u64| {
        let number = Some(parse_count(text)?).filter(|number| (min..=max).contains(number));
        number.ok_or_else(|| format!("{text} is out of range: it must be from {min} to {max}"))
    };
    Ok(match words.as_slice() {
        ["skip", names @ ..] if !names.is_empty() => each(names, QuirkAction::Skip),
        ["warn", names @ ..] if !names.is_empty() => each(names, QuirkAction::Warn),
        ["skiptest", names @ ..] if !names.is_empty() => each(names, QuirkAction::SkipTest),
        ["expect", command, error] => {
            vec![QuirkAction::Expect((*command).to_owned(), (*error).to_owned())]
        }
        ["align", bytes] => match number(bytes, 1, 4096)? {
            bytes if bytes.is_power_of_two() => vec![QuirkAction::Align(bytes as usize)],
            _ => return Err("the alignment must be a power of two".to_owned()),
        },
        ["maxinflight", max] => vec![QuirkAction::MaxInFlight(number(max, 1, 1 << 16)? as usize)],
        ["maxxfer", max] => vec![QuirkAction::MaxTransfer(number(max, 1, u32::MAX.into())? as u32)],
        ["tier", max] => vec![QuirkAction::Tier(number(max, 0, 3)? as u8)],
        ["norandomcmd"] => vec![QuirkAction::SkipTest("random-cmd".to_owned())],
        [name @ ("nochip" | "chipbuffers")] => vec![QuirkAction::Memory((*name).to_owned())],
        _ => {
            return Err(format!(
                "{text:?} is not an action. Use skip CMD.., expect CMD ERROR, warn TEST, skiptest TEST, align N, \
                 maxinflight N, maxxfer BYTES, tier N, norandomcmd, nochip or chipbuffers"
            ));
        }
    })
}

fn parse_line(quirks: &mut Vec<Quirk>, keyword: &str, rest: &str) -> Result<(), String> {
    if keyword == "quirk" {
        let is_taken = quirks.iter().any(|quirk| quirk.id.eq_ignore_ascii_case(rest));
        if is_taken || rest.split_whitespace().count() != 1 {
            return Err("a quirk's id must be one word, and unique in the file".to_owned());
        }
        quirks.push(Quirk { id: rest.to_owned(), ..Quirk::default() });
        return Ok(());
    }
    let quirk = quirks.last_mut().ok_or("an entry must start with `quirk ID`")?;
    match (keyword, rest.to_ascii_lowercase().as_str()) {
        ("match", _) => {
            for condition in rest.split_whitespace() {
                quirk.conditions.push(parse_condition(condition)?);
            }
        }
        ("because", _) if quirk.because.is_empty() => quirk.because = rest.to_owned(),
        ("because", _) => quirk.because += &format!(" {rest}"),
        ("action", _) => quirk.actions.extend(parse_actions(rest)?),
        ("status", "confirmed") => quirk.status = QuirkCertainty::Confirmed,
        ("status", "reported") => quirk.status = QuirkCertainty::Reported,
        ("status", "suspected") => quirk.status = QuirkCertainty::Suspected,
        ("status", _) => return Err("the status must be confirmed, reported or suspected".into()),
        _ => {
            return Err(format!(
                "a line must start with one of {}. To continue a `because` line, indent the next line",
                KEYWORDS.join(", ")
            ));
        }
    }
    Ok(())
}

/// Parses a quirks file. An error is the line number and the cause.
pub(super) fn parse(text: &str) -> Result<Vec<Quirk>, (usize, String)> {
    // `reason_indent` is the indentation of the `because` line that may still be continued. A whole
    // entry can be indented, for example when it is pasted from a report.
    let (mut quirks, mut reason_indent) = (Vec::new(), None);
    // A stray CR also ends a line, so that a comment never hides the line after it.
    let lines = text.lines().enumerate();
    let lines = lines.flat_map(|(index, line)| line.split('\r').map(move |part| (index, part)));
    for (index, raw_line) in lines {
        let (line, indent) = (raw_line.trim(), raw_line.len() - raw_line.trim_start().len());
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let (keyword, rest) = if reason_indent.is_some_and(|open| indent > open) {
            ("because".to_owned(), line)
        } else {
            let (keyword, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
            reason_indent = keyword.eq_ignore_ascii_case("because").then_some(indent);
            let uncommented = rest.split(" #").next().unwrap_or(rest);
            let rest = if reason_indent.is_some() { rest } else { uncommented };
            (keyword.to_ascii_lowercase(), rest.trim())
        };
        parse_line(&mut quirks, &keyword, rest).map_err(|cause| (index + 1, cause))?;
    }
    Ok(quirks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_indented_line_continues_the_reason_even_if_it_starts_with_a_keyword() {
        let text =
            "# note\r\nQUIRK\ta\r\nbecause no\r\n  match key\r\n\r\nStatus Confirmed # seen\r\n";
        for text in [text.to_owned(), text.replace('\n', "\n    ")] {
            let quirks = parse(&text).unwrap();
            assert_eq!(
                (&*quirks[0].because, quirks[0].status),
                ("no match key", QuirkCertainty::Confirmed)
            );
        }
    }

    #[test]
    fn a_syntax_error_gives_its_line_number() {
        for line in [
            "action skip",
            "action align 3",
            "action fly",
            "match name",
            "match version<x",
            "status sure",
            "quirk A",
            "so",
        ] {
            assert_eq!(parse(&format!("quirk a\n\n{line}")).unwrap_err().0, 3, "{line}");
        }
    }
}
