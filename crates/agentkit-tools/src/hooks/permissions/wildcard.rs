//! A pattern in which `*` stands for any text.

/// The literal texts between the stars.
#[derive(Clone)]
pub(super) struct Wildcard {
    parts: Vec<String>,
    /// Whether it ended in ` *` or `:*`, which stand for any arguments, or none.
    takes_arguments: bool,
}

/// A backslash before one of these makes it plain text.
const ESCAPED: [char; 4] = ['*', '(', ')', '\\'];

impl Wildcard {
    pub(super) fn new(pattern: &str) -> Self {
        // A rule that was pasted from a web page may have no-break spaces.
        let pattern = &pattern.replace(|c: char| c.is_whitespace() && !c.is_ascii(), " ");
        let command = pattern.strip_suffix(":*").or_else(|| pattern.strip_suffix(" *"));
        let (mut parts, mut part) = (Vec::new(), String::new());
        let mut characters = command.unwrap_or(pattern).trim().chars().peekable();
        while let Some(character) = characters.next() {
            match character {
                '*' => parts.push(std::mem::take(&mut part)),
                '\\' => part.push(characters.next_if(|c| ESCAPED.contains(c)).unwrap_or('\\')),
                _ => part.push(character),
            }
        }
        parts.push(part);
        Self { parts, takes_arguments: command.is_some() }
    }

    /// The pattern that matches only `text`.
    pub(super) fn escape(text: &str) -> String {
        text.replace('\\', r"\\").replace('*', r"\*")
    }

    pub(super) fn is_exact(&self) -> bool {
        self.parts.len() == 1 && !self.takes_arguments
    }

    /// Whether it spans several commands or a redirection, as `curl * | sh` does.
    pub(super) fn has_operators(&self) -> bool {
        self.parts.iter().any(|part| part.contains(['|', '&', ';', '<', '>', '\n']))
    }

    pub(super) fn matches(&self, text: &str) -> bool {
        let Some((first, others)) = self.parts.split_first() else { return false };
        let Some(rest) = text.strip_prefix(first) else { return false };
        let Some((last, middle)) = others.split_last() else {
            return rest.is_empty() || self.takes_arguments && rest.starts_with(' ');
        };
        // The earliest place of each part leaves the most room for those after it.
        let rest = middle.iter().try_fold(rest, |rest, part| Some(rest.split_once(part)?.1));
        rest.is_some_and(|rest| {
            rest.ends_with(last) || self.takes_arguments && rest.contains(&format!("{last} "))
        })
    }
}

/// `text` with one space for each run of spaces and tabs.
pub(super) fn single_spaced(text: &str) -> String {
    let words = text.split(|c: char| c.is_whitespace() && c != '\n');
    words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
}
