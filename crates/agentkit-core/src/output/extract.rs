//! Finds the JSON in a final reply.
//!
//! A model that nothing constrains puts words and a code fence around its answer, and a server
//! with no reasoning parser leaves the reasoning in the text. Such an answer is read only if it has
//! one meaning. Unfinished JSON is never completed, and no part of it is taken for the whole.

use serde_json::{Deserializer, Value};

use crate::data::message::Message;

/// The tags that chat templates put around reasoning, in any case.
pub(super) const REASONING_TAGS: [(&str, &str); 5] = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),
    ("<reasoning>", "</reasoning>"),
    ("[think]", "[/think]"),
];
const FENCE: &str = "```";

/// # Errors
/// Why the reply has no JSON answer, in words for the model.
pub(crate) fn parse(reply: &Message) -> Result<Value, String> {
    let text = reply.text();
    if let Ok(value) = parse_whole(&text) {
        return Ok(value);
    }
    let Some((answer, pieces)) = after_reasoning(&text) else {
        return Err("it is not JSON: the reasoning is never closed, and no answer follows".into());
    };
    // The earlier blocks of a reply can be commentary.
    let last_block = reply.content.iter().rev().find_map(|block| block.as_text());
    if let Some(Ok(value)) = last_block.map(parse_whole) {
        return Ok(value);
    }
    parse_whole(answer).or_else(|fault| only_answer(pieces, &fault))
}

/// Parses text that is JSON, or one code fence that holds JSON.
fn parse_whole(text: &str) -> serde_json::Result<Value> {
    let fenced = text.trim().strip_prefix(FENCE).and_then(|text| text.strip_suffix(FENCE));
    serde_json::from_str(fenced.map_or(text, |inner| inner.trim_start_matches("json")))
}

/// An object, or an array that starts with one, within other text.
struct Piece {
    json: serde_json::Result<Value>,
    setting: Setting,
}

#[derive(Clone, Copy, PartialEq)]
enum Setting {
    /// It fills a code fence.
    Fenced,
    /// It starts a line or follows a colon, and ends its line.
    Apart,
    /// It is part of a sentence, so it may be only an example.
    Inline,
}

/// Returns the text after the last reasoning, and the JSON outside all reasoning. `None` if the
/// text ends within reasoning. A tag inside a JSON string is not a tag.
fn after_reasoning(text: &str) -> Option<(&str, Vec<Piece>)> {
    let (mut answer, mut pieces) = (text, Vec::new());
    // While reasoning is open, how many pieces came before it.
    let mut before_reasoning = None;
    let mut next = 0;
    while let Some(start) = text[next..].find(['{', '[', '<']).map(|offset| next + offset) {
        let (before, rest) = (&answer[..answer.len() - (text.len() - start)], &text[start..]);
        let is_here =
            |tag: &str| rest.get(..tag.len()).is_some_and(|s| s.eq_ignore_ascii_case(tag));
        next = start + 1;
        if let Some((_, close)) = REASONING_TAGS.iter().find(|(_, close)| is_here(close)) {
            // Without an opening tag, which a template can consume, all so far was reasoning.
            pieces.truncate(before_reasoning.take().unwrap_or(0));
            next = start + close.len();
            answer = &text[next..];
        } else if REASONING_TAGS.iter().any(|(open, _)| is_here(open)) && starts_line(before) {
            before_reasoning.get_or_insert(pieces.len());
        } else if looks_like_json(rest) {
            let mut values = Deserializer::from_str(rest).into_iter::<Value>();
            let json = values.next()?;
            let after = json.is_ok().then(|| &rest[values.byte_offset()..]);
            next = after.map_or(next, |after| text.len() - after.len());
            pieces.push(Piece { json, setting: setting(before, after) });
        }
    }
    before_reasoning.is_none().then_some((answer, pieces))
}

/// Tells JSON, whole or broken, from a `{placeholder}` or a `[link]`.
fn looks_like_json(text: &str) -> bool {
    let mut characters = text.chars().filter(|character| !character.is_whitespace());
    matches!(
        (characters.next(), characters.next()),
        (Some('{'), Some('"' | '}')) | (Some('['), Some('{'))
    ) || text.starts_with('{') && has_bare_key(&text[1..])
}

/// Whether an object starts as JavaScript or Python would write it, which is broken JSON.
fn has_bare_key(members: &str) -> bool {
    let is_key = |character: char| character.is_alphanumeric() || "_'".contains(character);
    members.trim_start().trim_start_matches(is_key).starts_with(':')
}

pub(super) fn starts_line(before: &str) -> bool {
    let before = before.trim_end_matches([' ', '\t', '\u{feff}']);
    before.is_empty() || before.ends_with('\n')
}

/// Whether JSON that follows `before` starts a code fence or a line, or follows a colon.
#[cfg(feature = "json-schema")]
pub(super) fn is_set_apart(before: &str) -> bool {
    setting(before, None) != Setting::Inline
}

/// `after` is `None` for broken JSON, whose end is not known.
fn setting(before: &str, after: Option<&str>) -> Setting {
    let before_label = before.trim_end().trim_end_matches(char::is_alphanumeric);
    let opens_fence = before_label.trim_end_matches(' ').ends_with(FENCE);
    if opens_fence && after.is_none_or(|after| after.trim_start().starts_with(FENCE)) {
        return Setting::Fenced;
    }
    let ends_line = after.map(|after| after.trim_start_matches([' ', '\t', '\r']));
    let ends_line = ends_line.is_none_or(|after| after.is_empty() || after.starts_with('\n'));
    // After `":` it is a member of an object whose start is missing.
    let follows_colon = before.trim_end().strip_suffix(':').is_some_and(|s| !s.ends_with('"'));
    if ends_line && (starts_line(before) || follows_colon) {
        Setting::Apart
    } else {
        Setting::Inline
    }
}

/// The value on which all the pieces agree. Beside a code fence, those within sentences are ignored.
fn only_answer(mut pieces: Vec<Piece>, fault: &serde_json::Error) -> Result<Value, String> {
    if pieces.iter().any(|piece| piece.setting == Setting::Fenced) {
        pieces.retain(|piece| piece.setting != Setting::Inline);
    }
    if pieces.iter().all(|piece| piece.setting == Setting::Inline) {
        return Err(format!("it is not JSON: {fault}"));
    }
    let values: serde_json::Result<Vec<_>> = pieces.into_iter().map(|piece| piece.json).collect();
    let mut values = values.map_err(|fault| format!("it is not JSON: {fault}"))?;
    values.dedup();
    match <[Value; 1]>::try_from(values) {
        Ok([value]) => Ok(value),
        Err(_) => Err("it holds several different JSON values, and must be only one".into()),
    }
}
