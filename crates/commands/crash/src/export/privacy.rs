//! Removes from an exported report what identifies the user or the machine.

use brownout_report::{LazyRegex, SecretRedactor};

use crate::command::UserCommand;
use crate::scenario::Scenario;

/// A home directory in the usual place. The evidence may come from another user or machine.
/// Group 1 is what can precede an absolute path: punctuation, the slashes of a URL, an option such
/// as `-I`, an escape such as `\n`, or a terminal's colour code.
static USUAL_HOME: LazyRegex = LazyRegex::new(concat!(
    r"(^|[^\w./~)}*-]|//|\B-[A-Za-z]*|\\[nrt0]|\[[0-9;]*m)",
    r"(?:(?:/var)?/home/[\w.@-]+|/root\b)"
));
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
            (std::env::home_dir(), "~"),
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
        let mut text = self.secrets.redact_shared_text(text);
        for (path, replacement) in &self.paths {
            text = replace_path(&text, path, replacement);
        }
        USUAL_HOME.replace_all(&text, "${1}~").into_owned()
    }

    /// The filtered text of `command`, without its program's directory.
    pub(super) fn command(&self, command: &UserCommand) -> String {
        let text = self.secrets.redact_command(&command.display());
        self.text(&PROGRAM_DIR.replace(&text, "${1}${2}"))
    }
}

/// `text` with `replacement` for each `path` that is not the start of a longer name.
fn replace_path(text: &str, path: &str, replacement: &str) -> String {
    let mut pieces = text.split(path);
    let mut replaced = pieces.next().unwrap_or_default().to_owned();
    for rest in pieces {
        let name = rest.trim_start_matches(['.', '-', '_']);
        let is_longer = name.starts_with(char::is_alphanumeric);
        replaced.extend([if is_longer { path } else { replacement }, rest]);
    }
    replaced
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

    #[test]
    fn a_home_is_hidden_after_any_punctuation() {
        let mut filter = PrivacyFilter::new(&Scenario::default());
        filter.paths = vec![("/home/al".to_owned(), "~")];
        for before in ["2>", "x;", "a|", "a&", "@", "{", "cc -I", "${A:-", "sqlite:///", r"a\n"] {
            assert_eq!(filter.text(&format!("{before}/home/alice/x")), format!("{before}~/x"));
        }
        assert_eq!(filter.text("../../home/al/x in /home/al."), "../..~/x in ~.");
        for kept in ["mysql://root@db", "$DATA/home/page", "my-app/root"] {
            assert_eq!(filter.text(kept), kept);
        }
    }

    #[test]
    fn a_password_that_is_only_in_the_output_is_masked() {
        let filter = PrivacyFilter::new(&Scenario::default());
        for text in [
            "cannot connect to postgres://app:s3cretpw@db/x",
            "password=s3cretpw",
            "Password: s3cretpw",
            "api_key = 's3cretpw'",
            r#"{"token":"s3cretpw"}"#,
            r#""{\"token\": \"s3cretpw\"}""#,
        ] {
            let masked = filter.text(text);
            assert!(masked.contains("[redacted]") && !masked.contains("s3cretpw"), "{masked}");
        }
        assert_eq!(filter.text("in db::token::parse"), "in db::token::parse");
    }
}
