//! Removes from an exported report what identifies the user or the machine.

use brownout_report::{LazyRegex, SecretRedactor};

use crate::command::UserCommand;
use crate::scenario::Scenario;

/// A home directory in the usual place. The evidence may come from another user or machine.
static USUAL_HOME: LazyRegex =
    LazyRegex::new(r#"(^|[\s'"`=:(\[<,]|file://)(?:(?:/var)?/home/[\w.@-]+|/root\b)"#);
/// The directory of a command's program, which brownout adds to a relative path such as `./check`.
static PROGRAM_DIR: LazyRegex = LazyRegex::new(r#"\A(?:(')/[^']*/|(")/[^"]*/|/[^\s;&|<>]*/)"#);

/// Hides home directories, brownout's scratch space, and passwords and tokens.
pub(super) struct PrivacyFilter {
    /// Each absolute path to hide, with the text that replaces it.
    paths: Vec<(String, &'static str)>,
    secrets: SecretRedactor,
}

impl PrivacyFilter {
    pub(super) fn new(scenario: &Scenario) -> Self {
        let mut paths = Vec::new();
        for (path, replacement) in [
            (Some(scenario.data_dir.clone()), "$DATA"),
            (scenario.data_dir.parent().map(Into::into), "$SCRATCH"),
            (scenario.dirs.here.clone(), "$PWD"),
            (std::env::home_dir().filter(|home| !home.starts_with("/home")), "~"),
        ] {
            if let Some(path) = path.filter(|path| path.components().count() > 2) {
                let text = path.to_string_lossy();
                paths.push((text.trim_end_matches('/').to_owned(), replacement));
            }
        }
        let mut env = Vec::new();
        for (name, value) in &scenario.env {
            env.push((name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned()));
        }
        let commands: Vec<String> =
            scenario.named_commands().iter().map(|(_, command)| command.display()).collect();
        let secrets = SecretRedactor::new(
            &[],
            env.iter().map(|(name, value)| (name, value)),
            commands.iter().map(String::as_str),
        );
        Self { paths, secrets }
    }

    /// Filters `text`, which is brownout's own or the output of a command.
    pub(super) fn text(&self, text: &str) -> String {
        let mut text = self.secrets.redact_output(text);
        for (path, replacement) in &self.paths {
            text = text.replace(path, replacement);
        }
        USUAL_HOME.replace_all(&text, "${1}~").into_owned()
    }

    /// The filtered text of `command`, without its program's directory.
    pub(super) fn command(&self, command: &UserCommand) -> String {
        let text = self.secrets.redact_command(&command.display());
        self.text(&PROGRAM_DIR.replace(&text, "${1}${2}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn homes_scratch_space_and_secrets_are_hidden() {
        let env = vec![("API_TOKEN".into(), "hunter22".into())];
        let data_dir = "/tmp/brownout-abcdef/data".into();
        let filter = PrivacyFilter::new(&Scenario { env, data_dir, ..Scenario::default() });
        assert_eq!(
            filter.text("\"/home/al.b/x.py\" /tmp/brownout-abcdef/data/db hunter22 db/root/home/a"),
            "\"~/x.py\" $DATA/db [redacted] db/root/home/a"
        );
        let command = ["/srv/my app/save", "/root/in", "--password=abc"].map(Into::into).into();
        assert_eq!(filter.command(&UserCommand(command)), "'save' ~/in '--password=[redacted]'");
    }
}
