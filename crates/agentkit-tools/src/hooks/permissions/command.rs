//! One simple command, in the forms that rules are matched against.

use super::programs;

/// Variables that cannot make a program run other code, so allow rules see past them.
const HARMLESS_VARIABLES: [&str; 14] = [
    "CI",
    "COLUMNS",
    "FORCE_COLOR",
    "LANG",
    "LC_ALL",
    "NODE_ENV",
    "NO_COLOR",
    "PYTHONDONTWRITEBYTECODE",
    "PYTHONUNBUFFERED",
    "RUST_BACKTRACE",
    "RUST_LOG",
    "TERM",
    "TZ",
    "CARGO_TERM_COLOR",
];
/// Shell syntax. As a command's name, it shows that the parser has misread the script.
const RESERVED_WORDS: [&str; 19] = [
    "!", "{", "}", "[[", "case", "coproc", "do", "done", "elif", "else", "esac", "fi", "for",
    "function", "if", "select", "then", "until", "while",
];
const MAX_WRAPPERS: usize = 8;

#[derive(Clone, Default)]
pub(super) struct Word {
    pub(super) source: String,
    /// The word without its quotes, unless the shell would expand something in it.
    pub(super) value: Option<String>,
}

#[derive(Default)]
pub(super) struct Command {
    /// The `NAME=value` words before it.
    pub(super) assignments: Vec<String>,
    pub(super) words: Vec<Word>,
}

impl Word {
    pub(super) fn text(&self) -> &str {
        self.value.as_deref().unwrap_or(&self.source)
    }

    /// The word without quotes that make no difference.
    fn plain(&self) -> &str {
        let is_plain = |value: &&str| {
            !value.is_empty()
                && !value.contains(|c: char| c.is_whitespace() || "\"'\\$`*?~".contains(c))
        };
        self.value.as_deref().filter(is_plain).unwrap_or(&self.source)
    }
}

impl Command {
    /// The words, and then those that remain as each wrapper such as `timeout 5` is taken off.
    fn layers(&self) -> impl Iterator<Item = &[Word]> {
        std::iter::successors(Some(&*self.words), |words| wrapped(words)).take(MAX_WRAPPERS + 1)
    }

    pub(super) fn innermost(&self) -> &[Word] {
        self.layers().last().unwrap_or_default()
    }

    pub(super) fn as_written(&self) -> String {
        let words = self.words.iter().map(|word| word.source.as_str());
        self.assignments.iter().map(String::as_str).chain(words).collect::<Vec<_>>().join(" ")
    }

    /// A deny or ask rule applies if it matches any of these.
    pub(super) fn forms_to_restrict(&self) -> Vec<String> {
        let mut forms = vec![self.as_written()];
        for words in self.layers().flat_map(programs::possible_commands) {
            let (program, arguments) = programs::plain_form(words);
            let plain = format!("{program} {}", join(arguments, Word::text)).trim_end().into();
            forms.extend([join(words, |word| &word.source), join(words, Word::text), plain]);
        }
        forms
    }

    /// An allow rule applies if it matches any of these. A rule for a wrapper alone, such as
    /// `timeout *`, does not allow what the wrapper runs.
    pub(super) fn forms_to_allow(&self) -> Vec<String> {
        let words = self.innermost();
        let is_harmless = |assignment: &String| {
            assignment.split_once('=').is_some_and(|(name, _)| HARMLESS_VARIABLES.contains(&name))
        };
        let forms = [join(words, |word| &word.source), join(words, Word::plain)];
        let with_variables = |form: &String| format!("{} {form}", self.assignments.join(" "));
        let mut allowed: Vec<_> = match self.assignments.as_slice() {
            [] => Vec::new(),
            _ => forms.iter().map(|form| with_variables(form).trim_end().to_owned()).collect(),
        };
        if self.assignments.iter().all(is_harmless) {
            allowed.extend(forms);
        }
        allowed
    }

    /// Whether the program that it runs cannot be told from its text.
    pub(super) fn is_opaque(&self) -> bool {
        let words = self.innermost();
        let is_unknown = |name: Option<&str>| {
            name.is_none_or(|name| {
                RESERVED_WORDS.contains(&name) || name.contains('=') || name.starts_with('-')
            })
        };
        wrapped(words).is_some()
            || words.first().is_some_and(|word| is_unknown(word.value.as_deref()))
    }

    /// If it changes the shell's folder: the new one, if that is known.
    pub(super) fn new_folder(&self) -> Option<Option<&str>> {
        let (program, arguments) = self.innermost().split_first()?;
        ["cd", "pushd"].contains(&program.text()).then(|| match arguments {
            [folder] => folder.value.as_deref().filter(|folder| !folder.starts_with(['-', '+'])),
            _ => None,
        })
    }
}

fn join(words: &[Word], form: impl Fn(&Word) -> &str) -> String {
    words.iter().map(form).collect::<Vec<_>>().join(" ")
}

/// The command that `words` runs, if it is a wrapper that changes nothing else. With an option that
/// is not known here, that option stays in front, and the command counts as opaque.
fn wrapped(words: &[Word]) -> Option<&[Word]> {
    let (program, mut rest) = words.split_first()?;
    let (flags, options): (&[&str], &[&str]) =
        match (program.value.as_deref()?, rest.first()?.text()) {
            ("timeout", _) => (
                &["--foreground", "--preserve-status", "--verbose", "-v"],
                &["--kill-after", "--signal", "-k", "-s"],
            ),
            ("nice", _) => (&[], &["--adjustment", "-n"]),
            ("stdbuf", _) => (&[], &["--input", "--output", "--error", "-i", "-o", "-e"]),
            ("command", "-v" | "-V") => return None,
            ("xargs", first) if first.starts_with('-') => return None,
            ("time" | "command", _) => (&["-p"], &[]),
            ("nohup" | "builtin" | "noglob" | "xargs" | "exec", _) => (&[], &[]),
            _ => return None,
        };
    while let [Word { value: Some(word), .. }, after @ ..] = rest {
        rest = match after {
            [Word { value: Some(_), .. }, after @ ..] if options.contains(&word.as_str()) => after,
            _ if options.contains(&word.as_str()) => break,
            _ if word == "--" || flags.contains(&word.as_str()) => after,
            _ if options.iter().any(|option| word.starts_with(option)) => after,
            _ => break,
        };
    }
    if program.text() == "timeout"
        && let [Word { value: Some(duration), .. }, after @ ..] = rest
        && !duration.starts_with('-')
    {
        rest = after;
    }
    Some(rest).filter(|rest| !rest.is_empty())
}
