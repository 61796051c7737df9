//! Reads a quirks file.

use super::{Action, Condition, Quirk, Standing};
use crate::parse_count;

const KEYWORDS: [&str; 5] = ["quirk", "match", "because", "action", "status"];

fn condition(text: &str) -> Result<Condition, String> {
    let at = text.find(['=', '<', '>', '~']);
    let (key, rest) = text.split_at(
        at.ok_or_else(|| format!("{text:?} is no condition. Write KEY=VALUE, with no space"))?,
    );
    let value = rest.trim_start_matches(['=', '<', '>', '~']);
    let (key, relation) = (key.to_ascii_lowercase(), &rest[..rest.len() - value.len()]);
    Ok(match (key.as_str(), relation) {
        ("name", "=") => Condition::Name(value.to_owned()),
        ("id", "~") => Condition::Id(value.to_owned()),
        ("version" | "revision" | "kick", "=" | "<" | "<=" | ">" | ">=") => {
            let number = parse_count(value)?;
            let bounds = match relation {
                "=" => Some((number, number)),
                "<=" => Some((0, number)),
                ">=" => Some((number, u64::MAX)),
                "<" => number.checked_sub(1).map(|most| (0, most)),
                _ => number.checked_add(1).map(|least| (least, u64::MAX)),
            };
            let (least, most) = bounds.unwrap_or((1, 0));
            Condition::Number(key, least, most)
        }
        _ => Condition::Unknown(text.to_owned()),
    })
}

fn actions(text: &str) -> Result<Vec<Action>, String> {
    let text = text.to_ascii_lowercase();
    let words: Vec<&str> = text.split_whitespace().collect();
    let each = |names: &[&str], action: fn(String) -> Action| {
        names.iter().map(|&name| action(name.to_owned())).collect()
    };
    let number = |text: &str, least: u64, most: u64| {
        let number = Some(parse_count(text)?).filter(|number| (least..=most).contains(number));
        number.ok_or_else(|| format!("{text} is not from {least} to {most}"))
    };
    Ok(match words.as_slice() {
        ["skip", names @ ..] if !names.is_empty() => each(names, Action::Skip),
        ["warn", names @ ..] if !names.is_empty() => each(names, Action::Warn),
        ["skiptest", names @ ..] if !names.is_empty() => each(names, Action::SkipTest),
        ["expect", command, error] => {
            vec![Action::Expect((*command).to_owned(), (*error).to_owned())]
        }
        ["align", bytes] => match number(bytes, 1, 4096)? {
            bytes if bytes.is_power_of_two() => vec![Action::Align(bytes as usize)],
            _ => return Err("an alignment is a power of two".to_owned()),
        },
        ["maxinflight", most] => vec![Action::MostInFlight(number(most, 1, 1 << 16)? as usize)],
        ["maxxfer", most] => vec![Action::MostTransfer(number(most, 1, u32::MAX.into())? as u32)],
        ["tier", most] => vec![Action::Tier(number(most, 0, 3)? as u8)],
        ["norandomcmd"] => vec![Action::SkipTest("random-cmd".to_owned())],
        [name @ ("nochip" | "chipbuffers")] => vec![Action::Memory((*name).to_owned())],
        _ => {
            return Err(format!(
                "{text:?} is no action. Use skip CMD.., expect CMD ERROR, warn TEST, skiptest TEST, align N, \
                 maxinflight N, maxxfer BYTES, tier N, norandomcmd, nochip or chipbuffers"
            ));
        }
    })
}

fn take(quirks: &mut Vec<Quirk>, keyword: &str, rest: &str) -> Result<(), String> {
    if keyword == "quirk" {
        if rest.split_whitespace().count() != 1
            || quirks.iter().any(|quirk| quirk.id.eq_ignore_ascii_case(rest))
        {
            return Err("a quirk needs an id of one word that no other has".to_owned());
        }
        let (conditions, because, actions) = Default::default();
        quirks.push(Quirk {
            id: rest.to_owned(),
            conditions,
            because,
            actions,
            standing: Standing::Suspected,
        });
        return Ok(());
    }
    let quirk = quirks.last_mut().ok_or("an entry starts with `quirk ID`")?;
    match (keyword, rest.to_ascii_lowercase().as_str()) {
        ("match", _) => quirk
            .conditions
            .extend(rest.split_whitespace().map(condition).collect::<Result<Vec<_>, _>>()?),
        ("because", _) => {
            quirk.because += &(if quirk.because.is_empty() { "" } else { " " }.to_owned() + rest)
        }
        ("action", _) => quirk.actions.extend(actions(rest)?),
        ("status", "confirmed") => quirk.standing = Standing::Confirmed,
        ("status", "reported") => quirk.standing = Standing::Reported,
        ("status", "suspected") => quirk.standing = Standing::Suspected,
        ("status", _) => return Err("a status is confirmed, reported or suspected".to_owned()),
        _ => {
            return Err(format!(
                "a line starts with one of {}. Indent the rest of a reason",
                KEYWORDS.join(", ")
            ));
        }
    }
    Ok(())
}

/// An error has its line's number.
pub(super) fn parse(text: &str) -> Result<Vec<Quirk>, (usize, String)> {
    // How far the `because` that is still open was indented. An entry may be indented as a whole, as one that is pasted is.
    let (mut quirks, mut reason_indent) = (Vec::new(), None);
    // A stray CR also ends a line, so that a comment never hides the line after it.
    let lines = text.lines().enumerate();
    let lines = lines.flat_map(|(index, line)| line.split('\r').map(move |part| (index, part)));
    for (index, whole) in lines {
        let (line, indent) = (whole.trim(), whole.len() - whole.trim_start().len());
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let (keyword, rest) = if reason_indent.is_some_and(|open| indent > open) {
            ("because".to_owned(), line)
        } else {
            let (keyword, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
            reason_indent = keyword.eq_ignore_ascii_case("because").then_some(indent);
            let rest = if reason_indent.is_some() {
                rest
            } else {
                rest.split(" #").next().unwrap_or(rest)
            };
            (keyword.to_ascii_lowercase(), rest.trim())
        };
        take(&mut quirks, &keyword, rest).map_err(|cause| (index + 1, cause))?;
    }
    Ok(quirks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_indented_line_goes_on_with_the_reason_whatever_its_first_word() {
        let text =
            "# note\r\nQUIRK\ta\r\nbecause no\r\n  match key\r\n\r\nStatus Confirmed # seen\r\n";
        for text in [text.to_owned(), text.replace('\n', "\n    ")] {
            let quirks = parse(&text).unwrap();
            assert_eq!(
                (&*quirks[0].because, quirks[0].standing),
                ("no match key", Standing::Confirmed)
            );
        }
    }

    #[test]
    fn a_mistake_names_its_line() {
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
