//! Keeps secrets out of what is stored and shown.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use toml::{Table, Value};

const MASK: &str = "[redacted]";
/// A shorter value is masked only where its name stands beside it, as it would be found everywhere.
const SHORTEST: usize = 6;
const ENDING: &str = r"(?:password|passwd|passphrase|secret|token|credentials?|(?:api|access|secret|private)[_-]?key)";

pub(crate) fn compile(pattern: &str) -> Regex {
    #[allow(
        clippy::expect_used,
        reason = "the patterns are constants, or hold a few escaped names"
    )]
    Regex::new(pattern).expect("a valid pattern")
}

static NAME: LazyLock<Regex> = LazyLock::new(|| compile(&format!("(?i){ENDING}$")));

/// Each has what leads up to a secret, and then the secret, unless that is a variable.
fn patterns(names: &[String]) -> Vec<Regex> {
    let named: String = names.iter().map(|name| format!(r"|\b{}=", regex::escape(name))).collect();
    let lead = format!(
        r"{ENDING}=|--[a-z-]*{ENDING} +|bearer +|authorization: *basic +|-{ENDING}: *{named}"
    );
    vec![
        compile(&format!(r#"(?i)({lead})('[^']+'|"[^"$][^"]*"|[^\s'"$;&|][^\s'";&|]*)"#)),
        compile(r"(://[^/:@\s]*:)([^/@\s$][^/@\s]*)(@)"),
    ]
}

pub(crate) struct Redactor {
    /// The names that the family calls secret.
    names: Vec<String>,
    values: BTreeSet<String>,
    patterns: Vec<Regex>,
}

impl Redactor {
    /// It knows the secrets in our environment, in `env` and in `commands`.
    pub(crate) fn new<'a>(
        names: &[String],
        env: impl Iterator<Item = (&'a String, &'a String)>,
        commands: impl Iterator<Item = &'a str>,
    ) -> Self {
        let mut this =
            Self { names: names.to_vec(), values: BTreeSet::new(), patterns: patterns(names) };
        let ours = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        let mut texts: Vec<String> = commands.map(str::to_owned).collect();
        for (name, value) in ours.chain(env.map(|(name, value)| (name.clone(), value.clone()))) {
            if this.is_secret(&name) && (value.len() >= SHORTEST || this.names.contains(&name)) {
                this.values.insert(value);
            } else {
                texts.push(value);
            }
        }
        for (text, pattern) in texts
            .iter()
            .filter(|text| may_hold_one(text))
            .flat_map(|text| this.patterns.iter().map(move |pattern| (text, pattern)))
        {
            let found = pattern
                .captures_iter(text)
                .map(|found| found[2].trim_matches(['"', '\'']).to_owned());
            this.values.extend(found.filter(|value| value.len() >= SHORTEST));
        }
        this.values.remove("");
        this
    }

    fn is_secret(&self, name: &str) -> bool {
        self.names.iter().any(|secret| secret == name) || NAME.is_match(name)
    }

    /// `text`, without the values that are known.
    pub(crate) fn output(&self, text: &str) -> String {
        // From the last, so that a value goes before one that it starts with.
        self.values.iter().rev().fold(text.to_owned(), |text, value| text.replace(value, MASK))
    }

    /// `text`, without those or anything that stands where a secret would.
    pub(crate) fn command(&self, text: &str) -> String {
        let mask = |found: &Captures<'_>| {
            format!("{}{MASK}{}", &found[1], found.get(3).map_or("", |end| end.as_str()))
        };
        self.output(
            &self.patterns.iter().fold(text.to_owned(), |text, pattern| {
                pattern.replace_all(&text, mask).into_owned()
            }),
        )
    }

    /// A family's text. If it holds a secret it is written anew, with no comments.
    pub(crate) fn family(&self, text: &str) -> String {
        let Ok(table) = text.parse::<Table>().map(Value::Table) else { return self.command(text) };
        let mut masked = table.clone();
        self.mask(&mut masked, "", "");
        if masked == table { text.to_owned() } else { toml::to_string(&masked).unwrap_or_default() }
    }

    fn mask(&self, value: &mut Value, parent: &str, key: &str) {
        let is_command = ["env", "identities", "steps"].contains(&parent) || key == "command";
        match value {
            Value::String(text) if parent == "env" && self.is_secret(key) => {
                *text = MASK.to_owned()
            }
            Value::String(text) if is_command => *text = self.command(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.mask(item, parent, key)),
            Value::Table(table) => {
                table.iter_mut().for_each(|(inner, item)| self.mask(item, key, inner))
            }
            _ => {}
        }
    }
}

/// Most of an environment does not, and this is far quicker than the patterns.
fn may_hold_one(text: &str) -> bool {
    text.contains(['=', ' ', '@']) && text.len() < 1 << 16
}

/// Masks the secrets in a command line, before it is stored.
pub fn redact_arguments(arguments: &mut [String]) {
    let redactor = Redactor::new(&[], [].into_iter(), arguments.iter().map(String::as_str));
    arguments.iter_mut().for_each(|argument| *argument = redactor.command(argument));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_go_and_the_shape_of_a_command_stays() {
        let mut words = [
            "PGPASSWORD='a b c d' psql --password hunter22; x",
            "curl -H 'Authorization: Bearer abc.def' pg://me:pw@db/x",
            "llm --max-tokens 100 --token $TOKEN hunter22",
        ]
        .map(str::to_owned);
        redact_arguments(&mut words);
        let masked = [
            "PGPASSWORD=[redacted] psql --password [redacted]; x",
            "curl -H 'Authorization: Bearer [redacted]' pg://me:[redacted]@db/x",
            "llm --max-tokens 100 --token $TOKEN [redacted]",
        ];
        assert_eq!(words, masked);
    }
}
