//! Finds the statements, pipelines and commands of a POSIX shell script.
//!
//! The parser follows the shell's grammar only far enough to know where each of these starts and
//! ends, and it expands nothing. It also skips common bash extensions, for systems where `sh` is
//! bash.

use std::ops::Range;

const MAX_DEPTH: usize = 64;
/// Reserved words that end a list of statements.
const CLOSERS: [&str; 8] = ["then", "elif", "else", "fi", "do", "done", "esac", "}"];
/// The redirection operators, longest first so that the first match is the whole operator.
const REDIRECTIONS: [&str; 11] = ["<<<", "<<-", "<<", ">>", "<&", ">&", "<>", ">|", "&>", "<", ">"];

/// A shell statement: one or more pipelines joined by `&&` and `||`.
pub(super) struct ShellStatement<'a> {
    pub(super) span: Range<usize>,
    pub(super) pipelines: Vec<ShellPipeline<'a>>,
    pub(super) is_background: bool,
}

/// A shell pipeline: one or more commands joined by `|`.
pub(super) struct ShellPipeline<'a> {
    pub(super) span: Range<usize>,
    pub(super) is_negated: bool,
    /// Whether the operator before this pipeline is `||`.
    pub(super) follows_or: bool,
    pub(super) commands: Vec<ShellCommand<'a>>,
}

/// A simple or compound shell command, or a function definition.
#[derive(Default)]
pub(super) struct ShellCommand<'a> {
    pub(super) span: Range<usize>,
    /// The words of a simple command, without its redirections.
    pub(super) words: Vec<&'a str>,
    /// The lists inside a compound command, without the conditions of `if`, `while` and `until`.
    pub(super) bodies: Vec<Vec<ShellStatement<'a>>>,
    /// The conditions of `if`, `while` and `until`.
    pub(super) conditions: Vec<Vec<ShellStatement<'a>>>,
    pub(super) is_loop: bool,
    pub(super) is_redirected: bool,
    /// The function's name, if this command is a function definition.
    pub(super) function: Option<&'a str>,
}

struct ShellParser<'a> {
    text: &'a str,
    offset: usize,
    depth: usize,
    /// The delimiter of each here-document that starts after this line, and whether it strips
    /// leading tabs.
    here_documents: Vec<(String, bool)>,
}

/// Returns the script's statements, or the offset at which its syntax is not understood.
pub(super) fn parse(text: &str) -> Result<Vec<ShellStatement<'_>>, usize> {
    let mut parser = ShellParser { text, offset: 0, depth: 0, here_documents: Vec::new() };
    parser.list().filter(|_| parser.rest().is_empty()).ok_or(parser.offset)
}

fn is_separator(character: char) -> bool {
    " \t\n;&|<>()".contains(character)
}

impl<'a> ShellParser<'a> {
    fn rest(&self) -> &'a str {
        &self.text[self.offset..]
    }

    fn take(&mut self, token: &str) -> bool {
        let is_next = self.rest().starts_with(token);
        if is_next {
            self.offset += token.len();
        }
        is_next
    }

    fn take_char(&mut self) -> Option<char> {
        let character = self.rest().chars().next()?;
        self.offset += character.len_utf8();
        Some(character)
    }

    fn take_line(&mut self) -> &'a str {
        let line = self.rest().split('\n').next().unwrap_or_default();
        self.offset += line.len();
        line
    }

    /// Skips blanks, escaped newlines and a comment.
    fn skip_blanks(&mut self) {
        while self.take(" ") || self.take("\t") || self.take("\\\n") {}
        if self.rest().starts_with('#') {
            self.take_line();
        }
    }

    /// Skips blanks, comments and newlines, including any here-documents that follow a newline.
    fn skip_lines(&mut self) {
        self.skip_blanks();
        while self.take("\n") {
            for (delimiter, strips_tabs) in std::mem::take(&mut self.here_documents) {
                loop {
                    let line = self.take_line();
                    let line = if strips_tabs { line.trim_start_matches('\t') } else { line };
                    if !self.take("\n") || line == delimiter {
                        break;
                    }
                }
            }
            self.skip_blanks();
        }
    }

    /// The text up to the next separator, without consuming it. That is enough to recognise a
    /// reserved word.
    fn peek_word(&self) -> &'a str {
        self.rest().split(is_separator).next().unwrap_or_default()
    }

    fn keyword(&mut self, word: &str) -> Option<()> {
        self.skip_lines();
        (self.peek_word() == word && self.take(word)).then_some(())
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.depth += 1;
        let parsed = if self.depth > MAX_DEPTH { None } else { parse(self) };
        self.depth -= 1;
        parsed
    }

    /// Parses a list and the `)` after it.
    fn parenthesised(&mut self) -> Option<Vec<ShellStatement<'a>>> {
        self.list().filter(|_| self.take(")"))
    }

    /// Skips past `closer`, which ends the current quotation or expansion.
    fn skip_to(&mut self, closer: char, is_quoted: bool) -> Option<()> {
        self.nested(|parser| {
            loop {
                match parser.take_char()? {
                    character if character == closer => return Some(()),
                    '\\' => drop(parser.take_char()),
                    _ if closer == '`' => {}
                    '(' if closer == ')' => parser.skip_to(')', is_quoted)?,
                    character => parser.skip_quoted(character, is_quoted)?,
                }
            }
        })
    }

    /// If `opener`, the character just consumed, begins a quotation or an expansion, skips to its
    /// end.
    fn skip_quoted(&mut self, opener: char, is_quoted: bool) -> Option<()> {
        match opener {
            '\\' => drop(self.take_char()),
            '\'' if !is_quoted => self.offset += self.rest().find('\'')? + 1,
            '"' | '`' => self.skip_to(opener, true)?,
            '$' if self.take("{") => self.skip_to('}', is_quoted)?,
            '$' if self.rest().starts_with("((") && self.take("(") => self.skip_to(')', false)?,
            '$' if self.take("(") => drop(self.parenthesised()?),
            _ => {}
        }
        Some(())
    }

    fn word(&mut self) -> Option<&'a str> {
        self.skip_blanks();
        let start = self.offset;
        loop {
            let is_array = self.text[start..self.offset].ends_with('=') && self.take("(");
            if is_array || self.offset == start && (self.take("<(") || self.take(">(")) {
                self.skip_to(')', false)?;
            } else if self.rest().starts_with(|character| !is_separator(character)) {
                let character = self.take_char()?;
                self.skip_quoted(character, false)?;
            } else {
                return (self.offset > start).then(|| &self.text[start..self.offset]);
            }
        }
    }

    fn list(&mut self) -> Option<Vec<ShellStatement<'a>>> {
        self.nested(|parser| {
            let mut statements = Vec::new();
            loop {
                parser.skip_lines();
                let is_end = parser.rest().is_empty() || parser.rest().starts_with([')', ';']);
                if is_end || CLOSERS.contains(&parser.peek_word()) {
                    return Some(statements);
                }
                statements.push(parser.statement()?);
            }
        })
    }

    fn statement(&mut self) -> Option<ShellStatement<'a>> {
        let (start, mut pipelines, mut follows_or) = (self.offset, Vec::new(), false);
        loop {
            pipelines.push(self.pipeline(follows_or)?);
            follows_or = self.take("||");
            if !follows_or && !self.take("&&") {
                break;
            }
            self.skip_lines();
        }
        let is_background = self.take("&");
        if !self.rest().starts_with(";;") && !self.rest().starts_with(";&") {
            self.take(";");
        }
        Some(ShellStatement { span: start..pipelines.last()?.span.end, pipelines, is_background })
    }

    fn pipeline(&mut self, follows_or: bool) -> Option<ShellPipeline<'a>> {
        let (start, is_negated) = (self.offset, self.keyword("!").is_some());
        let mut commands = vec![self.command()?];
        while !self.rest().starts_with("||") && (self.take("|&") || self.take("|")) {
            self.skip_lines();
            commands.push(self.command()?);
        }
        let span = start..commands.last()?.span.end;
        Some(ShellPipeline { span, is_negated, follows_or, commands })
    }

    /// Parses a command with its redirections, and skips the blanks after it.
    fn command(&mut self) -> Option<ShellCommand<'a>> {
        self.skip_blanks();
        let start = self.offset;
        let mut command = ShellCommand::default();
        self.compound(&mut command)?;
        let is_simple = self.offset == start;
        loop {
            command.span = start..self.offset;
            self.skip_blanks();
            let is_substitution = self.rest().starts_with("<(") || self.rest().starts_with(">(");
            let redirection =
                REDIRECTIONS.into_iter().find(|operator| !is_substitution && self.take(operator));
            if let Some(operator) = redirection {
                let target = self.word()?;
                command.is_redirected = true;
                if matches!(operator, "<<" | "<<-") {
                    let delimiter = target.replace(['\'', '"', '\\'], "");
                    self.here_documents.push((delimiter, operator == "<<-"));
                }
            } else if is_simple && self.take("(")
                || matches!(command.words[..], ["function", _]) && self.peek_word() == "{"
            {
                self.skip_blanks();
                self.take(")");
                self.skip_lines();
                let body = self.nested(Self::command)?;
                let function = Some(*command.words.last()?);
                return Some(ShellCommand { span: start..body.span.end, function, ..body });
            } else if !is_simple && CLOSERS.contains(&self.peek_word()) {
                return Some(command);
            } else if is_substitution || !self.peek_word().is_empty() {
                command.words.push(self.word()?);
            } else {
                return (!command.span.is_empty()).then_some(command);
            }
        }
    }

    /// Parses a compound command, if one starts here, into `command`.
    fn compound(&mut self, command: &mut ShellCommand<'a>) -> Option<()> {
        let ShellCommand { bodies, conditions, is_loop, .. } = command;
        if self.take("(") {
            bodies.push(self.parenthesised()?);
            return Some(());
        }
        let keyword = self.peek_word();
        if keyword == "[[" {
            while !self.take(" ]]") {
                let character = self.take_char()?;
                self.skip_quoted(character, false)?;
            }
        }
        if !["{", "if", "while", "until", "for", "case"].contains(&keyword) {
            return Some(());
        }
        self.take(keyword);
        let closer = match keyword {
            "{" => {
                bodies.push(self.list()?);
                "}"
            }
            "if" => {
                while bodies.is_empty() || self.keyword("elif").is_some() {
                    conditions.push(self.list()?);
                    self.keyword("then")?;
                    bodies.push(self.list()?);
                }
                if self.keyword("else").is_some() {
                    bodies.push(self.list()?);
                }
                "fi"
            }
            "case" => {
                self.word()?;
                self.keyword("in")?;
                while self.keyword("esac").is_none() {
                    bodies.push(self.case_item()?);
                }
                return Some(());
            }
            _ => {
                *is_loop = true;
                match keyword {
                    "for" => self.for_header()?,
                    _ => conditions.push(self.list()?),
                }
                self.keyword("do")?;
                bodies.push(self.list()?);
                "done"
            }
        };
        self.keyword(closer)
    }

    fn for_header(&mut self) -> Option<()> {
        self.skip_blanks();
        if self.take("(") {
            self.skip_to(')', false)?;
        } else {
            self.word()?;
            if self.keyword("in").is_some() {
                while self.word().is_some() {}
            }
        }
        self.skip_blanks();
        self.take(";");
        Some(())
    }

    fn case_item(&mut self) -> Option<Vec<ShellStatement<'a>>> {
        self.take("(");
        loop {
            self.word()?;
            self.skip_blanks();
            if !self.take("|") {
                break;
            }
        }
        self.take(")").then_some(())?;
        let body = self.list()?;
        let _ = self.take(";;&") || self.take(";;") || self.take(";&");
        Some(body)
    }
}
