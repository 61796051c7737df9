//! Masks passwords, tokens and other secrets in the commands and output that `bench` stores or
//! shows, and in exported findings.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use toml::{Table, Value};

use crate::compile_regex;

const MASK: &str = "[redacted]";
/// A shorter secret is masked only next to its name, because it would match unrelated text.
const MIN_SECRET_LEN: usize = 6;
/// Matches the end of a variable or option name that suggests a secret.
const SECRET_SUFFIX: &str = r"(?:password|passwd|passphrase|secret|token|credentials?|(?:api|access|secret|private)[_-]?key)";

static SECRET_NAME: LazyLock<Regex> =
    LazyLock::new(|| compile_regex(&format!("(?i){SECRET_SUFFIX}\\z")));

/// A secret as JSON, YAML or a log gives it. Group 1 is the text before the secret.
static SECRET_FIELD: LazyLock<Regex> = LazyLock::new(|| {
    let value = r#"'[^'\n]+'|\\?"[^"$\n][^"\n]*"|[^\s'"$;&|:=\\][^\s'";&|]*"#;
    compile_regex(&format!(r#"(?i)({SECRET_SUFFIX}(?:\\?["'])? *[:=] *)(?:{value})"#))
});

/// Patterns that find secrets in a command. Group 1 is the text before the secret, and group 2 is
/// the secret. A shell variable such as `$TOKEN` does not match.
fn patterns(names: &[String]) -> Vec<Regex> {
    let named: String = names.iter().map(|name| format!(r"|\b{}=", regex::escape(name))).collect();
    let prefix = format!(
        r"{SECRET_SUFFIX}=|--[a-z-]*{SECRET_SUFFIX} +|bearer +|authorization: *basic +|-{SECRET_SUFFIX}: *{named}"
    );
    vec![
        compile_regex(&format!(r#"(?i)({prefix})('[^']+'|"[^"$][^"]*"|[^\s'"$;&|][^\s'";&|]*)"#)),
        compile_regex(r"(://[^/:@\s]*:)([^/@\s$][^/@\s]*)(@)"),
    ]
}

/// Replaces secrets with `[redacted]`, both by their known values and by their position in a
/// command.
pub struct SecretRedactor {
    /// The variable names that the user has declared secret.
    names: Vec<String>,
    values: BTreeSet<String>,
    patterns: Vec<Regex>,
}

impl SecretRedactor {
    /// Collects the secret values in brownout's own environment, in `env` and in `commands`.
    pub fn new<'a>(
        names: &[String],
        env: impl Iterator<Item = (&'a String, &'a String)>,
        commands: impl Iterator<Item = &'a str>,
    ) -> Self {
        let mut this =
            Self { names: names.to_vec(), values: BTreeSet::new(), patterns: patterns(names) };
        let process_env = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        let mut texts: Vec<String> = commands.map(str::to_owned).collect();
        let env = env.map(|(name, value)| (name.clone(), value.clone()));
        for (name, value) in process_env.chain(env) {
            if this.is_secret(&name) && (value.len() >= MIN_SECRET_LEN || names.contains(&name)) {
                this.values.insert(value);
            } else {
                texts.push(value);
            }
        }
        for text in texts.iter().filter(|text| may_contain_secret(text)) {
            for found in this.patterns.iter().flat_map(|pattern| pattern.captures_iter(text)) {
                let value = found[2].trim_matches(['"', '\'']);
                if value.len() >= MIN_SECRET_LEN {
                    this.values.insert(value.to_owned());
                }
            }
        }
        this.values.remove("");
        this
    }

    fn is_secret(&self, name: &str) -> bool {
        self.names.iter().any(|secret| secret == name) || SECRET_NAME.is_match(name)
    }

    /// Masks every known secret value in `text`.
    pub fn redact_output(&self, text: &str) -> String {
        // Go in reverse order, so that a secret is masked before any secret that is its prefix.
        self.values.iter().rev().fold(text.to_owned(), |text, value| text.replace(value, MASK))
    }

    /// Masks the known secret values in a command, and anything in the position of a secret.
    pub fn redact_command(&self, text: &str) -> String {
        let mask = |found: &Captures<'_>| {
            format!("{}{MASK}{}", &found[1], found.get(3).map_or("", |end| end.as_str()))
        };
        let mut text = text.to_owned();
        for pattern in &self.patterns {
            text = pattern.replace_all(&text, mask).into_owned();
        }
        self.redact_output(&text)
    }

    /// Masks what [`Self::redact_command`] does, and also fields such as `password: x`. This can hide
    /// harmless words, so it is for text that the user will publish.
    pub fn redact_shared_text(&self, text: &str) -> String {
        SECRET_FIELD.replace_all(&self.redact_command(text), format!("${{1}}{MASK}")).into_owned()
    }

    /// Masks the secrets in a benchmark family's TOML text. If there are any, the text is serialised again
    /// and loses its comments.
    pub fn redact_family(&self, text: &str) -> String {
        let Ok(table) = text.parse::<Table>().map(Value::Table) else {
            return self.redact_command(text);
        };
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
            Value::String(text) if is_command => *text = self.redact_command(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.mask(item, parent, key)),
            Value::Table(table) => {
                table.iter_mut().for_each(|(inner, item)| self.mask(item, key, inner))
            }
            _ => {}
        }
    }
}

/// A cheap test that rules out most environment values before the slower patterns run.
fn may_contain_secret(text: &str) -> bool {
    text.contains(['=', ' ', '@']) && text.len() < 1 << 16
}

/// Masks the secrets in a command line, before it is stored.
pub fn redact_arguments(arguments: &mut [String]) {
    let redactor = SecretRedactor::new(&[], [].into_iter(), arguments.iter().map(String::as_str));
    for argument in arguments {
        *argument = redactor.redact_command(argument);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_masked_and_the_rest_of_a_command_is_kept() {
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
