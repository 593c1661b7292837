//! Patterns with lookaround or backreferences, which boon's linear-time engine cannot run.

use fancy_regex::{Regex, RegexBuilder};

use super::run::{TooComplex, Work};

/// The engine does not tell how often it backtracked. A match is therefore tried under each of
/// these limits in turn, and the check is charged for the limits that it needed.
const BACKTRACK_LIMITS: [usize; 4] = [1 << 8, 1 << 12, 1 << 16, 1 << 20];
/// How many backtracks, and how many scanned bytes, count as one step of a check.
const BACKTRACKS_PER_STEP: usize = 16;
const BYTES_PER_STEP: usize = 1024;

pub(super) struct Backtracking {
    pub(super) source: String,
    engines: Vec<(usize, Regex)>,
}

impl Backtracking {
    /// `None` if `source` is not a valid pattern.
    pub(super) fn new(source: &str) -> Option<Self> {
        let pattern = from_ecma(source);
        let engines = BACKTRACK_LIMITS.iter().map(|&limit| {
            Some((limit, RegexBuilder::new(&pattern).backtrack_limit(limit).build().ok()?))
        });
        Some(Self { source: source.to_owned(), engines: engines.collect::<Option<_>>()? })
    }

    pub(super) fn is_match(&self, text: &str, work: &mut Work) -> Result<bool, TooComplex> {
        for (limit, engine) in &self.engines {
            // After each backtrack, a lookahead may scan the rest of the text again.
            let scanned = text.len().saturating_mul(text.len().min(*limit));
            work.spend(limit / BACKTRACKS_PER_STEP + scanned / BYTES_PER_STEP)?;
            if let Ok(matches) = engine.is_match(text) {
                return Ok(matches);
            }
        }
        Err(TooComplex)
    }
}

/// Rewrites what Rust's syntax reads differently from ECMA-262's, which JSON Schema uses: there
/// `\d`, `\w` and `\b` know only ASCII, and `[`, `&` and `~` are plain characters in a class.
fn from_ecma(source: &str) -> String {
    const BOUNDARY: &str = r"(?:(?<=\w)(?!\w)|(?<!\w)(?=\w))";
    let (mut pattern, mut in_class) = (String::new(), false);
    let mut characters = source.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => match characters.next() {
                Some('d') => pattern += "[0-9]",
                Some('D') => pattern += "[^0-9]",
                Some('w') => pattern += "[A-Za-z0-9_]",
                Some('W') => pattern += "[^A-Za-z0-9_]",
                Some('b') if !in_class => pattern += &from_ecma(BOUNDARY),
                Some('B') if !in_class => pattern += &format!("(?!{})", from_ecma(BOUNDARY)),
                Some(plain @ ('<' | '>')) => pattern.push(plain),
                escaped => pattern.extend(['\\'].into_iter().chain(escaped)),
            },
            '[' | '&' | '~' if in_class => pattern.extend(['\\', character]),
            _ => {
                in_class = character == '[' || in_class && character != ']';
                pattern.push(character);
            }
        }
    }
    pattern
}
