//! The requests that the vendors refuse.
//!
//! Each rule has a number, by which the tests tell that the right one refused a request: 1 to 18
//! are Claude's, 19 to 29 those of Responses, 30 to 33 those of both OpenAI protocols, and 34 to 40
//! those of Chat Completions. 41 and 42 are Claude's rules for containers and for its own fallback,
//! 43 those for tools that are deferred or added later, and 45 those for sources and citations.
//! 44 is OpenAI's for cache breakpoints.
//! 0 is a request that this server cannot answer at all.

/// Refuses the request under a rule unless the condition holds.
macro_rules! require {
    ($rule:expr, $condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::rules::Violation::new($rule, format!($($message)+)));
        }
    };
}

mod chat;
mod claude;
mod claude_images;
mod claude_messages;
mod claude_sources;
mod claude_thinking;
mod openai;
mod responses;
mod schema;

use serde_json::Value;

use crate::request::{Protocol, Request};

/// Whose Chat Completions the server speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dialect {
    /// OpenAI's, with `reasoning_content` as on llama.cpp where a reply has thinking.
    #[default]
    OpenAi,
    /// DeepSeek's: text only, and reasoning must return with calls.
    DeepSeek,
    /// Gemini's: calls have no index, and carry a signature that must return.
    Gemini,
    /// Mistral's: no unknown fields, short call ids, and no user message after a tool's.
    Mistral,
    /// Groq's: no PDFs.
    Groq,
    /// Ollama's. On all three protocols, it cuts a prompt that is over the context limit to that
    /// size, and says so only by its count.
    Ollama,
}

/// A rule that a request broke.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// The [`index`](Request::index) of the request.
    pub request: usize,
    /// The rule's number in this crate's `rules` module.
    pub rule: u8,
    /// What the server answered.
    pub message: String,
}

impl Violation {
    pub(crate) fn new(rule: u8, message: String) -> Self {
        Self { request: 0, rule, message }
    }
}

type Verdict = Result<(), Violation>;

/// Applies every rule but the verification of signatures and encrypted content, so that it can
/// also judge a conversation held with another server.
///
/// # Errors
/// The first rule that `request` breaks.
pub fn check(request: &Request, dialect: Dialect) -> Result<(), Violation> {
    require!(0, Protocol::of_target(&request.target).is_some(), "no endpoint {}", request.target);
    require!(0, request.json.is_object(), "the body is not a JSON object");
    match request.protocol {
        Protocol::Claude => claude::check(request),
        Protocol::Responses => responses::check(request),
        Protocol::Chat => chat::check(request, dialect),
    }
}

/// Verifies the opaque values that this server issued, and that it can answer.
pub(crate) fn verify(request: &Request, dialect: Dialect) -> Verdict {
    require!(0, request.json["stream"] == true, "this server only streams");
    match request.protocol {
        Protocol::Claude => claude_thinking::verify(request),
        Protocol::Responses => responses::verify(request),
        Protocol::Chat => chat::verify(request, dialect),
    }
}

/// Whether `word` is one of the space-separated `words`.
fn among(word: &str, words: &str) -> bool {
    words.split(' ').any(|each| each == word)
}

/// The first field of `object` that is not among the space-separated `known`.
fn unknown_field<'a>(object: &'a Value, known: &str) -> Option<&'a str> {
    object.as_object()?.keys().map(String::as_str).find(|key| !among(key, known))
}

fn has(object: &Value, key: &str) -> bool {
    !object[key].is_null()
}

pub(crate) fn is_name(name: &str, longest: usize) -> bool {
    (1..=longest).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}
