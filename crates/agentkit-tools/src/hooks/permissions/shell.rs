//! Finds the commands and redirections of a script, with tree-sitter's grammar for Bash.
//!
//! That grammar is made for editors, and in a few places reads a script otherwise than Bash does.
//! Wherever that could hide a command, the script counts as opaque.

use std::{cell::Cell, ops::ControlFlow};

use tree_sitter::{Node, ParseOptions, ParseState, Parser, Tree};

use super::command::{Command, Word};

/// Linux refuses a longer argument, so Bash could not be given such a script.
const MAX_SCRIPT_BYTES: usize = 128 << 10;
/// The most bytes that the grammar may read, counting those that it reads again.
const MAX_PARSED_BYTES: usize = 32 * MAX_SCRIPT_BYTES;
const PIECE_BYTES: usize = 128;
const MAX_DEPTH: usize = 1000;
/// The most words of one script, counting nested ones again for each command around them.
const MAX_WORD_BYTES: usize = 8 * MAX_SCRIPT_BYTES;
const HARMLESS_FILES: [&str; 4] = ["/dev/null", "/dev/stdin", "/dev/stdout", "/dev/stderr"];

#[derive(Default)]
pub(super) struct Script {
    /// Every simple command, those in substitutions and subshells included.
    pub(super) commands: Vec<Command>,
    pub(super) redirects: Vec<Redirect>,
    /// Whether it may run a command that is not in `commands`.
    pub(super) is_opaque: bool,
    /// Whether it has syntax, such as arithmetic, that can change or evaluate variables. No rule
    /// for a single command allows that.
    pub(super) is_unusual: bool,
}

pub(super) struct Redirect {
    /// `None` if the shell would expand something in it.
    pub(super) target: Option<String>,
    pub(super) writes: bool,
}

impl Script {
    pub(super) fn parse(text: &str) -> Self {
        let Some(tree) = syntax_tree(text) else {
            return Self { is_opaque: true, ..Self::default() };
        };
        let mut reader = Reader { text, script: Self::default(), word_bytes: 0 };
        let root = tree.root_node();
        // The grammar takes some control characters for spaces, and Bash does not.
        let has_controls = text.contains(|c: char| c.is_control() && c != '\n' && c != '\t');
        reader.script.is_opaque = root.has_error() || has_controls || reader.source(root) != text;
        let mut pending = vec![(root, "", 0)];
        while let Some((node, parent, depth)) = pending.pop() {
            if depth > MAX_DEPTH || reader.word_bytes > MAX_WORD_BYTES {
                reader.script.is_opaque = true;
                continue;
            }
            let children = children(node);
            reader.read(node, parent, &children);
            pending.extend(children.into_iter().rev().map(|child| (child, node.kind(), depth + 1)));
        }
        reader.script
    }
}

/// `None` if the script is too long, or too much work.
///
/// In a here-document, the grammar reads a line again from its start for each `$` in it. So the text
/// is handed over in small pieces, which are counted, and the parse stops once they are too many.
fn syntax_tree(text: &str) -> Option<Tree> {
    let mut parser = Parser::new();
    parser.set_language(&tree_sitter_bash::LANGUAGE.into()).ok()?;
    let bytes = Some(text.as_bytes()).filter(|bytes| bytes.len() <= MAX_SCRIPT_BYTES)?;
    let pieces = Cell::new(0);
    let mut piece = |offset: usize, _| {
        pieces.set(pieces.get() + 1);
        let rest = bytes.get(offset..).unwrap_or_default();
        rest.get(..PIECE_BYTES).unwrap_or(rest)
    };
    let mut check = |_: &ParseState| match pieces.get() > MAX_PARSED_BYTES / PIECE_BYTES {
        true => ControlFlow::Break(()),
        false => ControlFlow::Continue(()),
    };
    parser.parse_with_options(
        &mut piece,
        None,
        Some(ParseOptions::new().progress_callback(&mut check)),
    )
}

struct Reader<'a> {
    text: &'a str,
    script: Script,
    word_bytes: usize,
}

fn children(node: Node<'_>) -> Vec<Node<'_>> {
    node.children(&mut node.walk()).collect()
}

impl<'a> Reader<'a> {
    fn source(&self, node: Node<'_>) -> &'a str {
        self.text.get(node.byte_range()).unwrap_or_default()
    }

    fn read(&mut self, node: Node<'_>, parent: &str, children: &[Node<'_>]) {
        // In a string, the grammar counts the spaces before an expansion as a part of it.
        let source = self.source(node).trim_start_matches([' ', '\t', '\n']);
        let is_sound = match node.kind() {
            _ if !node.is_named() => true,
            "command" | "declaration_command" | "unset_command" => self.command(children),
            "test_command" => self.test(source),
            "variable_assignment" if parent == "command" || parent == "declaration_command" => true,
            "variable_assignment" => self.assignment(source),
            "for_statement" => {
                let name = node.child_by_field_name("variable").map(|name| self.source(name));
                self.script.is_unusual |= !name.is_some_and(is_local_name);
                true
            }
            "file_redirect" => self.redirect(children),
            "heredoc_redirect" => self.here_document(node, children),
            "comment" => {
                let before = self.text.get(..node.start_byte()).unwrap_or_default();
                let before = before.trim_end_matches("\\\n");
                let is_after_space = before.is_empty() || before.ends_with([' ', '\t', '\n']);
                is_after_space && !before.ends_with("\\ ") && !before.ends_with("\\\t")
            }
            // Between backquotes, Bash looks for the end before it reads quotes or escapes.
            "command_substitution" => {
                source.strip_prefix('`').is_none_or(|inner| {
                    !inner.strip_suffix('`').unwrap_or(inner).contains(['`', '\\', '#', '\n'])
                }) && !source.starts_with("$`")
                    && !source.starts_with("$((")
            }
            "expansion" => {
                let inner = source.trim_start_matches("${").trim_end_matches('}');
                let name = inner.split_once(":-").map_or(inner, |(name, _)| name);
                self.script.is_unusual |= !name.chars().all(|c| c.is_alphanumeric() || c == '_');
                !inner.contains(['`', '(', '\'', '\\', '\n'])
            }
            "word" | "regex" | "extglob_pattern" => {
                !has_unescaped(self.source(node), "`$(;&|<>\n'\" \t")
            }
            "string" => !has_substitution(&self.text_around_expansions(node, children)),
            "simple_expansion" => source.strip_prefix('$').is_some_and(|name| {
                name.len() == 1 && !name.contains([' ', '\t', '\n'])
                    || name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            }),
            "raw_string" | "ansi_c_string" => !source.starts_with('$') || !source.contains("\\\\'"),
            "compound_statement" => {
                self.script.is_unusual |= source.starts_with("((");
                true
            }
            "program"
            | "list"
            | "pipeline"
            | "subshell"
            | "redirected_statement"
            | "negated_command"
            | "if_statement"
            | "elif_clause"
            | "else_clause"
            | "while_statement"
            | "do_group"
            | "case_statement"
            | "case_item"
            | "command_name"
            | "concatenation"
            | "string_content"
            | "number"
            | "variable_name"
            | "special_variable_name"
            | "process_substitution"
            | "herestring_redirect"
            | "file_descriptor"
            | "heredoc_start"
            | "heredoc_body"
            | "heredoc_content"
            | "heredoc_end"
            | "variable_assignments"
            | "brace_expression"
            | "test_operator"
            | "unary_expression"
            | "binary_expression" => true,
            _ => {
                self.script.is_unusual = true;
                !source.contains('\'') || !has_substitution(source)
            }
        };
        self.script.is_opaque |= !is_sound || !self.has_plain_gaps(node, children);
    }

    /// A string's text without the parts that the grammar has recognised as expansions.
    fn text_around_expansions(&self, node: Node<'_>, children: &[Node<'_>]) -> String {
        let kinds = ["command_substitution", "expansion", "arithmetic_expansion"];
        let (mut text, mut start) = (String::new(), node.start_byte());
        for child in children.iter().filter(|child| kinds.contains(&child.kind())) {
            text += self.text.get(start..child.start_byte()).unwrap_or_default();
            start = child.end_byte();
        }
        text + self.text.get(start..node.end_byte()).unwrap_or_default()
    }

    /// Whether the text between `children` is what Bash, too, takes for the space between them.
    fn has_plain_gaps(&self, node: Node<'_>, children: &[Node<'_>]) -> bool {
        let kind = node.kind();
        let is_one_line = ["command", "redirected_statement", "file_redirect", "concatenation"]
            .contains(&kind)
            || ["declaration_command", "unset_command", "herestring_redirect"].contains(&kind)
            || ["variable_assignment", "variable_assignments", "simple_expansion"].contains(&kind);
        let is_plain = |(left, right): (&Node<'_>, &Node<'_>)| {
            let gap = self.text.get(left.end_byte()..right.start_byte()).unwrap_or("?");
            if left.kind() != "heredoc_start" && self.is_before_lost_dash(left.end_byte()) {
                return right.kind() == "heredoc_redirect";
            }
            let spaces = gap.replace("\\\n", "");
            let is_space = |c: char| c == ' ' || c == '\t' || c == '\n' && !is_one_line;
            // A line that is continued without a space joins two words into one.
            spaces.chars().all(is_space) && (gap.is_empty() || !spaces.is_empty())
        };
        ["string", "heredoc_body"].contains(&kind)
            || children.iter().zip(children.iter().skip(1)).all(is_plain)
    }

    /// The grammar drops the `-` of `python3 - <<END`.
    fn is_before_lost_dash(&self, position: usize) -> bool {
        self.text.get(position..).is_some_and(|rest| rest.starts_with(" - <<"))
    }

    fn command(&mut self, children: &[Node<'_>]) -> bool {
        let mut command = Command::default();
        let mut is_sound = true;
        let mut previous_end = None;
        for &child in children {
            match child.kind() {
                "file_redirect" | "herestring_redirect" | "comment" => continue,
                "variable_assignment" if command.words.is_empty() => {
                    command.assignments.push(self.source(child).to_owned());
                }
                kind => {
                    // Words that touch are one word to Bash.
                    is_sound &= kind != "subshell" && previous_end != Some(child.start_byte());
                    command.words.push(self.word(child));
                }
            }
            previous_end = Some(child.end_byte());
            self.word_bytes += child.byte_range().len();
        }
        if previous_end.is_some_and(|end| self.is_before_lost_dash(end)) {
            command.words.push(Word { source: "-".into(), value: Some("-".into()) });
        }
        is_sound &= !command.is_opaque();
        self.script.commands.push(command);
        is_sound
    }

    /// `[ ... ]` and `[[ ... ]]` are matched as they are written.
    fn test(&mut self, source: &str) -> bool {
        let word = |text: &str| Word { source: text.to_owned(), value: None };
        let words = source.split_whitespace().map(word).collect();
        self.script.commands.push(Command { assignments: Vec::new(), words });
        self.word_bytes += source.len();
        // `[` is an ordinary command, so in it these are operators of the shell.
        source.starts_with("[[") || !has_unescaped(source, "<>|&;\n")
    }

    /// An assignment on its own needs a rule, unless its variable is one of the script's own.
    fn assignment(&mut self, source: &str) -> bool {
        if !source.split_once('=').is_some_and(|(name, _)| is_local_name(name)) {
            let assignments = vec![source.to_owned()];
            self.script.commands.push(Command { assignments, words: Vec::new() });
            self.word_bytes += source.len();
        }
        true
    }

    fn redirect(&mut self, children: &[Node<'_>]) -> bool {
        let mut parts = children.iter().filter(|child| child.kind() != "file_descriptor");
        let operator = parts.next().map(|operator| operator.kind()).unwrap_or_default();
        let Some(&target) = parts.next() else { return operator.ends_with('-') };
        let value = self.word(target).value;
        let names_no_file = value.as_deref().is_some_and(|value| {
            let is_descriptor = value == "-" || value.bytes().all(|byte| byte.is_ascii_digit());
            HARMLESS_FILES.contains(&value) || operator.ends_with('&') && is_descriptor
        });
        if !names_no_file && target.kind() != "process_substitution" {
            // Bash opens a connection for these names.
            let is_network = value.as_deref().is_some_and(|value| value.starts_with("/dev/"));
            let writes = operator.contains('>') || is_network;
            self.script.redirects.push(Redirect { target: value, writes });
        }
        // The grammar takes the command's further arguments for more targets.
        parts.next().is_none() && !operator.ends_with('-')
    }

    /// Whether the document ends where Bash ends it, and has no substitution.
    fn here_document(&self, node: Node<'_>, children: &[Node<'_>]) -> bool {
        let child = |kind: &str| children.iter().find(|child| child.kind() == kind);
        let (Some(&start), Some(body), Some(end)) =
            (child("heredoc_start"), child("heredoc_body"), child("heredoc_end"))
        else {
            return false;
        };
        let written = self.source(start);
        let delimiter = written.trim_matches(['\'', '"', '\\']);
        let is_simple = delimiter.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '-');
        let after_start = self.text.get(start.end_byte()..).unwrap_or_default();
        let Some((first_line, rest)) = after_start.split_once('\n') else { return false };
        let strips_tabs = child("<<-").is_some();
        let mut length = 0;
        let is_ended = rest.split('\n').any(|line| {
            length += line.len() + 1;
            delimiter == if strips_tabs { line.trim_start_matches('\t') } else { line }
        });
        let body_start = start.end_byte() + first_line.len() + 1;
        let document = rest.get(..length.saturating_sub(1)).unwrap_or_default();
        let is_expanded = written == delimiter;
        let is_whole_word = after_start.starts_with([' ', '\t', '\n']);
        // What follows the delimiter on its line must have ended there.
        let is_on_first_line = |child: &Node<'_>| {
            child.start_byte() >= body.start_byte() || child.end_byte() < body_start
        };
        is_simple
            && is_whole_word
            && is_ended
            && end.end_byte() == body_start + document.len()
            && children.iter().all(is_on_first_line)
            && node.child_by_field_name("argument").is_none()
            && !first_line.contains("<<")
            && !(is_expanded && (has_substitution(document) || document.contains("\\\n")))
    }

    fn word(&self, node: Node<'_>) -> Word {
        let source = self.source(node);
        Word { source: source.to_owned(), value: unquoted(source) }
    }
}

/// The variables that change what programs do are in upper case, or have a prefix and `_`.
fn is_local_name(name: &str) -> bool {
    let is_lower_case =
        name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_');
    is_lower_case && !name.ends_with("_proxy") && !name.starts_with("npm_")
}

/// The characters of `text` that no backslash escapes.
fn unescaped(text: &str) -> impl Iterator<Item = char> {
    let mut characters = text.chars();
    std::iter::from_fn(move || match characters.next()? {
        '\\' => characters.next().map(|_| '_'),
        character => Some(character),
    })
}

fn has_unescaped(text: &str, characters: &str) -> bool {
    unescaped(text).any(|character| characters.contains(character))
}

fn has_substitution(text: &str) -> bool {
    let text: String = unescaped(&text.replace("\\\n", "")).collect();
    text.contains('`') || text.contains("$(") || text.contains("$[")
}

/// A word without its quotes. `None` if it has a variable, a substitution, a glob or a list in
/// braces. A `~` stays in front only where the shell would replace it.
fn unquoted(source: &str) -> Option<String> {
    let mut value = String::new();
    let mut quote = None;
    let mut characters = source.chars().peekable();
    while let Some(character) = characters.next() {
        match (quote, character) {
            (Some(open), _) if character == open => quote = None,
            (Some('\''), _) => value.push(character),
            (_, '$' | '`') | (None, '*' | '?' | '[' | '(') => return None,
            (None, '{') if characters.peek() != Some(&'}') => return None,
            (None, '\'' | '"') => quote = Some(character),
            (_, '\\') => match characters.next()? {
                '\n' => {}
                next if quote.is_none() || "$`\"\\".contains(next) => value.push(next),
                next => value.extend(['\\', next]),
            },
            _ => value.push(character),
        }
    }
    let is_home = source == "~" || source.starts_with("~/");
    if source.starts_with('~') && !is_home {
        return None;
    }
    let is_literal = !is_home && value.starts_with(['~', '$']) && value.contains('/');
    Some(if is_literal { format!("./{value}") } else { value })
}
