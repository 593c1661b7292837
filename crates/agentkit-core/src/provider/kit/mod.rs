//! The source of the public module `kit`: its exports, and the rules for blocks and attachments.

#[cfg(feature = "batch")]
pub mod batch;
mod cache;
mod calls;
pub(crate) mod json;
mod repeats;
mod settings;
mod sources;
mod strict;
mod vendor;

use std::borrow::Cow;

use base64::{Engine, engine::general_purpose::STANDARD};

pub use self::cache::{Additions, Declarations, OptionalForm};
pub use self::calls::{
    Arguments, CallIds, IdFormat, call_arguments, call_name, canonical_arguments, result_text,
    unique_call_id,
};
pub use self::json::{Count, Lenient, List, Members, Name, Text, Writer, room_for_block};
pub use self::repeats::Repeats;
pub use self::settings::{ModelIds, Preset, Settings, is_model, is_within};
pub use self::sources::Sources;
pub use self::strict::{
    NotStrict, Strict, Subset, is_simple_pattern, rewrite::inline_references, tool_schema,
};
pub use self::vendor::{Vendor, instructions, tool_choice};
use super::Request;
pub use super::http::cloud::{Bedrock, url_part};
use crate::data::{
    block::Block, block::Media, block::Native, error::Error, error::ErrorKind, error::Result,
    message::StopReason,
};
pub use crate::util::ids::stable_hash;

const EXPLANATION_FORMAT: &str = "agentkit.explanation";

/// The error for something that a protocol, server or model cannot do.
pub fn unsupported(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unsupported, message)
}

/// The error for a block that its message's role cannot hold.
pub fn misplaced_block(role: &str) -> Error {
    unsupported(format!(
        "a message of the {role} holds a block that this role cannot send; images, documents and \
         tool results go in user messages, and tool calls in assistant messages"
    ))
}

/// The error for a request in which no message is left to send.
pub fn no_messages() -> Error {
    Error::invalid_request("the request has no message with content; give a prompt")
}

/// Whether a server has refused the signed or encrypted reasoning of an earlier reply. That is bound
/// to an account or a prefix, so a session can outlive it. Gateways pass on any vendor's words.
pub fn refuses_reasoning(error: &Error) -> bool {
    let message = error.message().to_ascii_lowercase();
    let says = |text| message.contains(text);
    let is_altered = says("signature") || says("invalid `data`") || says("cannot be modified");
    error.kind() == ErrorKind::InvalidRequest
        && (says("invalid_encrypted_content")
            || is_altered && (says("thinking") || says("thought")))
}

/// The stop reason of a reply that nothing cut short. Servers disagree on what they call it.
pub fn natural_stop(has_calls: bool) -> StopReason {
    if has_calls { StopReason::TOOL_USE } else { StopReason::END_TURN }
}

/// A block's native JSON, if it is in `format`.
pub fn native<'a>(block: &'a Block, format: &str) -> Option<&'a str> {
    block.native.as_ref().filter(|native| native.format == format).map(|native| &*native.json)
}

/// Reads native JSON.
///
/// # Errors
/// `InvalidRequest` if it is not what a provider wrote.
pub fn replay_data<'a, T: serde::Deserialize<'a>>(json: &'a str) -> Result<T> {
    serde_json::from_str(json).map_err(|fault| {
        Error::invalid_request(format!(
            "a block's `native` data is damaged ({fault}); restore it or set it to `None`"
        ))
    })
}

/// Bytes as Base64.
pub fn base64(data: &[u8]) -> String {
    STANDARD.encode(data)
}

/// The URL of an image or document: a data URL for one that is in the message.
pub fn media_url(media: &Media) -> Cow<'_, str> {
    match media {
        Media::Url { url } => url.into(),
        Media::Data { media_type, data } => {
            let mut url = format!("data:{media_type};base64,");
            STANDARD.encode_string(data, &mut url);
            url.into()
        }
    }
}

/// Rejects an image of a type that no vendor reads.
///
/// # Errors
/// `Unsupported`, naming the types that work.
pub fn check_image(image: &Media) -> Result<()> {
    const TYPES: [&str; 4] = ["image/jpeg", "image/png", "image/gif", "image/webp"];
    match image {
        Media::Data { media_type, .. } if !TYPES.contains(&media_type.as_str()) => {
            let types = TYPES.join(", ");
            Err(unsupported(format!("an image has type {media_type:?}; use one of {types}")))
        }
        _ => Ok(()),
    }
}

/// Whether a block is text that has only white space, which servers refuse.
pub fn is_blank(block: &Block) -> bool {
    block.as_text().is_some_and(|text| text.trim_start().is_empty())
}

/// Whether a block is an image or a document.
pub fn is_attachment(block: &Block) -> bool {
    block.media().is_some()
}

/// Applies `check` to the attachments of a new prompt. Elsewhere a note replaces one that the
/// server cannot take, so that a session can go on, or move to such a server.
///
/// # Errors
/// The first that `check` gives.
pub fn check_prompt(request: &Request, check: impl Fn(&Block) -> Result<()>) -> Result<()> {
    let blocks = request.messages.last().into_iter().flat_map(|prompt| &prompt.content);
    blocks.filter(|block| is_attachment(block)).try_for_each(check)
}

/// A server's explanation of a refusal. The reader sees it as text, but the model did not write it,
/// so no encoder sends it back.
pub fn explanation(text: String) -> Block {
    Block::text(text).with_native(Native::new(EXPLANATION_FORMAT, "{}"))
}

/// Whether [`explanation`] made this block.
pub fn is_explanation(block: &Block) -> bool {
    native(block, EXPLANATION_FORMAT).is_some()
}

/// Warns that the schema called `name` goes without strict mode. Only a request that ends in a
/// prompt logs it, since the later requests of a turn would say the same.
pub fn log_not_strict(request: &Request, name: &str, reason: strict::NotStrict) {
    if request.messages.last().is_none_or(|message| message.is_prompt()) {
        tracing::warn!(schema = name, reason, "a schema is sent without strict mode");
    }
}

/// Tells the model why a part of a tool's result or of an earlier prompt is missing. The caller
/// cannot change either, so failing the turn would help nobody.
pub fn left_out(reason: &Error) -> String {
    format!("[An attachment was left out: {reason}]")
}
