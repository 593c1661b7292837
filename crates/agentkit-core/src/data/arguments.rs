//! Reads the arguments of a tool call, also in the nearly right forms that have only one meaning.

use serde_json::{Map, Result, Value};

pub(super) fn parse(arguments: &str) -> Result<Value> {
    let text = arguments.trim();
    if text.is_empty() || text == "null" {
        return Ok(Value::Object(Map::new()));
    }
    let value = parse_once(text)?;
    let encoded_twice = value.as_str().and_then(|inner| parse_once(inner).ok());
    Ok(encoded_twice.filter(Value::is_object).unwrap_or(value))
}

/// Reports the fault of the text as it was written, since that is what the model can correct.
fn parse_once(text: &str) -> Result<Value> {
    serde_json::from_str(text)
        .or_else(|fault| serde_json::from_str(&escape_raw_whitespace(text)).map_err(|_| fault))
}

/// Escapes the line breaks and tabs inside strings. One right after a backslash stays an error.
fn escape_raw_whitespace(text: &str) -> String {
    let (mut escaped, mut in_string, mut after_backslash) = (String::new(), false, false);
    for character in text.chars() {
        let is_content = in_string && !after_backslash;
        match character {
            '\n' if is_content => escaped.push_str("\\n"),
            '\r' if is_content => escaped.push_str("\\r"),
            '\t' if is_content => escaped.push_str("\\t"),
            other => escaped.push(other),
        }
        in_string ^= character == '"' && !after_backslash;
        after_backslash = is_content && character == '\\';
    }
    escaped
}
