//! Repairs what a server writes before rmcp parses it. rmcp skips a message that it cannot parse,
//! and the call would then wait until its time ran out.

use std::fmt::Display;

use agentkit_core::{Value, json};
use rmcp::{
    model::{ErrorCode, ServerJsonRpcMessage},
    transport::async_rw::DEFAULT_MAX_LINE_LENGTH,
};
use serde_json::Deserializer;
use tokio::{
    io::{self, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream},
    process::ChildStdout,
};

/// The code of the error that stands for an unreadable answer. JSON-RPC gives it no meaning.
pub(super) const UNREADABLE: ErrorCode = ErrorCode(-31_700);
/// How many `{` of one line are tried as the start of a message.
const MAX_STARTS: usize = 16;
const PIPE_BYTES: usize = 64 << 10;
const ANSWER_KEYS: [&str; 4] = ["jsonrpc", "id", "result", "error"];

/// A program's output with one well-formed message on each line.
pub(super) fn output(stdout: ChildStdout) -> DuplexStream {
    let (reader, writer) = io::duplex(PIPE_BYTES);
    tokio::spawn(copy_messages(BufReader::new(stdout), writer));
    reader
}

async fn copy_messages(mut from: BufReader<ChildStdout>, mut to: DuplexStream) -> io::Result<()> {
    let mut is_oversized = false;
    loop {
        let mut text = Vec::new();
        let mut limited = (&mut from).take(DEFAULT_MAX_LINE_LENGTH as u64);
        if limited.read_until(b'\n', &mut text).await? == 0 {
            return Ok(());
        }
        // Indented JSON goes on until a line that is not indented.
        let mut goes_on = text.trim_ascii() == b"{";
        while goes_on {
            let start = text.len();
            limited.read_until(b'\n', &mut text).await?;
            goes_on = matches!(text.get(start), Some(b' ' | b'\t'));
        }
        // rmcp finds the id of an oversized answer, and fails its call.
        if is_oversized || limited.limit() == 0 {
            is_oversized = !text.ends_with(b"\n");
            to.write_all(&text).await?;
            continue;
        }
        for message in messages(&String::from_utf8_lossy(&text)) {
            to.write_all((message + "\n").as_bytes()).await?;
        }
    }
}

/// The messages in a line or an event, without the log text around them.
pub(super) fn messages(text: &str) -> Vec<String> {
    let text = without_lone_surrogates(text.trim_start_matches('\u{FEFF}').trim());
    let (mut messages, mut rest) = (Vec::new(), text.as_str());
    let mut follows_log = false;
    for _ in 0..MAX_STARTS {
        let Some((before, json)) = rest.find('{').map(|start| rest.split_at(start)) else { break };
        follows_log |= before.contains(|c: char| !c.is_whitespace() && c != '[' && c != ',');
        let mut values = Deserializer::from_str(json).into_iter::<Value>();
        let length = match values.next() {
            // After log text, a request is likely to be the server's echo of ours.
            Some(Ok(value)) if value.get("method").is_some() => {
                messages.extend((!follows_log).then(|| value.to_string()));
                values.byte_offset()
            }
            Some(Ok(value)) => {
                messages.extend(answer(value));
                values.byte_offset()
            }
            // A log may quote only the start of an answer that is still to come.
            Some(Err(cause)) if !follows_log || !cause.is_eof() && json.ends_with('}') => {
                if let Some(id) = id_of_broken_answer(json) {
                    messages.push(unreadable(&id, cause));
                    break;
                }
                1
            }
            _ => 1,
        };
        rest = json.get(length..).unwrap_or_default();
    }
    messages
}

/// `value` as a well-formed answer, or `None` if it is a line of a log in JSON.
fn answer(mut value: Value) -> Option<String> {
    let id = value.get("id")?.clone();
    let has_other_keys = value.as_object()?.keys().any(|key| !ANSWER_KEYS.contains(&key.as_str()));
    if value.get("jsonrpc").is_none() && has_other_keys {
        return None;
    }
    let answer = match value["error"].take() {
        Value::Null if value.get("result").is_none() => {
            return value.get("jsonrpc").map(|_| unreadable(&id, "it has no `result` or `error`"));
        }
        Value::Null => json!({"jsonrpc": "2.0", "id": id, "result": value["result"].take()}),
        error => {
            let message = error["message"].as_str().or(error.as_str());
            let message = message.map_or_else(|| error.to_string(), str::to_owned);
            let code = error["code"].as_f64().map_or(ErrorCode::INTERNAL_ERROR.0, |n| n as i32);
            let error = json!({"code": code, "message": message, "data": error["data"]});
            json!({"jsonrpc": "2.0", "id": id, "error": error})
        }
    };
    let answer = answer.to_string();
    Some(match serde_json::from_str::<ServerJsonRpcMessage>(&answer) {
        Ok(_) => answer,
        Err(cause) => unreadable(&id, cause),
    })
}

pub(super) fn unreadable(id: &Value, cause: impl Display) -> String {
    let message = format!("its answer cannot be read: {cause}");
    let error = json!({"code": UNREADABLE.0, "message": message});
    json!({"jsonrpc": "2.0", "id": id, "error": error}).to_string()
}

/// The id stands before or after the result, which may hold other ids.
fn id_of_broken_answer(json: &str) -> Option<Value> {
    let (first_key, _) = json.get(1..)?.trim_start().strip_prefix('"')?.split_once('"')?;
    if !ANSWER_KEYS.contains(&first_key) || !json.contains("\"jsonrpc\"") {
        return None;
    }
    let body = ["\"result\"", "\"error\""].iter().filter_map(|key| json.find(key)).min();
    let (before, body) = json.split_at(body?);
    if before.contains("\"method\"") {
        return None;
    }
    let (_, after) = before.split_once("\"id\"").or_else(|| body.rsplit_once("\"id\""))?;
    let id = after.trim_start().strip_prefix(':')?;
    Deserializer::from_str(id).into_iter().next()?.ok()
}

/// JavaScript writes half of a surrogate pair when it cuts a string inside an emoji.
fn without_lone_surrogates(json: &str) -> String {
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let (mut result, mut rest) = (String::with_capacity(json.len()), json);
    while let Some((before, escape)) = rest.find('\\').map(|start| rest.split_at(start)) {
        let (length, is_lone) = match (unit(escape), escape.get(6..).and_then(unit)) {
            (Some(0xD800..0xDC00), Some(0xDC00..0xE000)) => (12, false),
            (Some(0xD800..0xE000), _) => (6, true),
            _ => (escape.ceil_char_boundary(2), false),
        };
        let (escape, after) = escape.split_at(length);
        result.extend([before, if is_lone { "\u{FFFD}" } else { escape }]);
        rest = after;
    }
    result + rest
}
