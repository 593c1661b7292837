//! Tells that a request did not fit the context window: by the words of an error, or by the count of
//! a server that cuts the prompt without one.

use crate::data::{block::BlockKind, error::Error, error::ErrorKind, error::Result, usage::Usage};
use crate::provider::Request;

/// Words that say that something is over its limit, or what it must stay under.
const EXCESS: &[&str] = &[
    "exceed",
    "too long",
    "too large",
    "too many",
    "longer than",
    "larger than",
    "greater than",
    "more than",
    "less than",
    "<=",
    "maximum",
    "overflow",
    "reduce the",
    "range of",
    "token count",
];
/// These mark a limit on the pace of requests, which a shorter one does not cure.
const PACE: &[&str] = &[
    "per second",
    "per min",
    "per hour",
    "per day",
    "per month",
    "daily",
    "monthly",
    "rate limit",
    "quota",
    "please wait",
];
/// The words that may stand between what is measured and its measure.
const FILLERS: &[&str] = &[
    "the", "your", "of", "in", "is", "was", "are", "too", "has", "have", "contains", "must",
    "less", "than", "exceeds", "max", "maximum",
];
const INPUTS: &[&str] = &["prompt", "input", "inputs", "messages", "conversation"];
const MEASURES: &[&str] = &["token", "tokens", "length", "long"];
const WINDOW_SETTINGS: &[&str] =
    &["n_ctx", "context_length", "context_window", "max_model_len", "max_seq_len", "prompt_tokens"];
/// What else a bare limit on tokens or on a length can be about.
const OTHER_SUBJECTS: &[&str] = &[
    "output",
    "completion",
    "max_tokens",
    "max_new_tokens",
    "thinking",
    "budget",
    "stop",
    "tool",
    "schema",
    "image",
];

/// Whether a message, in lower case, says that the input or the context is over its limit. Each
/// server words that in its own way, so this looks for the subject and the excess, and for no phrase.
pub(super) fn is_described_by(message: &str) -> bool {
    let says = |parts: &[&str]| parts.iter().any(|part| message.contains(part));
    if !says(EXCESS) || says(PACE) {
        return false;
    }
    let words: Vec<&str> = (message.split(|c: char| !c.is_ascii_alphabetic() && c != '_'))
        .filter(|word| !word.is_empty() && !FILLERS.contains(word))
        .collect();
    let has_other_subject = says(OTHER_SUBJECTS);
    let is_subject = |pair: &[&str; 2]| match *pair {
        ["context", "window" | "length" | "size" | "limit"] => true,
        ["model" | "sequence", "length"] | ["token", "limit"] | ["many", "tokens"] => {
            !has_other_subject
        }
        [a, b] => [(a, b), (b, a)].iter().any(|(a, b)| INPUTS.contains(a) && MEASURES.contains(b)),
    };
    let is_setting = |word: &&str| WINDOW_SETTINGS.iter().any(|setting| word.starts_with(setting));
    words.array_windows().any(is_subject) || words.iter().any(is_setting)
}

/// No window is smaller, so a shorter prompt is never cut.
const SMALLEST_WINDOW: u64 = 1024;
/// No tokenizer averages more bytes for a token of letters and digits.
const MOST_BYTES_PER_TOKEN: usize = 16;
/// Prose has between 4 and 5.
const USUAL_BYTES_PER_TOKEN: u64 = 5;

/// Fails if a server has counted fewer tokens than `request` can have, which is the only sign that
/// Ollama gives of cutting a prompt.
pub(super) fn check_uncut(request: &Request, usage: Usage) -> Result<()> {
    let Some(counted) = usage.input_tokens.filter(|count| *count > 0) else { return Ok(()) };
    let (mut bytes, mut fewest_tokens) = (0, 0);
    let mut measure = |text: &str| {
        let words = text.split(|c: char| !c.is_alphanumeric());
        fewest_tokens += words.map(|w| w.len().div_ceil(MOST_BYTES_PER_TOKEN) as u64).sum::<u64>();
        bytes += text.len() as u64;
    };
    // A chat template may leave out all else, such as reasoning and the tools' schemas.
    measure(request.instructions.as_deref().unwrap_or_default());
    for block in request.messages.iter().flat_map(|message| &message.content) {
        match &block.kind {
            BlockKind::Text { text } => measure(text),
            BlockKind::ToolResult { tool_result } => measure(&tool_result.text()),
            _ => {}
        }
    }
    // A cut leaves the window or half of it, and up to three tokens more. Those are powers of two.
    let ends_at_window = counted >= SMALLEST_WINDOW && (counted & !3).is_power_of_two();
    let is_cut = fewest_tokens > counted.saturating_add(counted / 10).max(SMALLEST_WINDOW)
        || ends_at_window && bytes / USUAL_BYTES_PER_TOKEN > counted;
    if !is_cut {
        return Ok(());
    }
    let message = format!(
        "the server cut the prompt to its context window: it counted {counted} tokens for {bytes} \
         bytes of text; send less, or raise OLLAMA_CONTEXT_LENGTH on the server"
    );
    Err(Error::new(ErrorKind::ContextOverflow, message).with_status(200).with_usage(usage))
}
