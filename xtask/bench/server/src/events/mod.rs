//! Replies as lists of server-sent events. `round` makes the ids in each reply differ.

mod chat;
mod claude;
mod responses;

use common::Backend;
use serde_json::{Value, json};

/// `{"path":"/data/report.txt"}`, cut as a model would stream it.
const ARGUMENT_PIECES: [&str; 3] = [r#"{"path":"#, r#""/data/re"#, r#"port.txt"}"#];

pub fn text<'a>(
    backend: Backend,
    round: usize,
    deltas: impl IntoIterator<Item = &'a str>,
) -> Vec<String> {
    let deltas: Vec<_> = deltas.into_iter().collect();
    match backend {
        Backend::Claude => claude::text(round, &deltas),
        Backend::Openai => responses::text(round, &deltas),
        Backend::OpenaiChat => chat::text(&deltas),
    }
}

/// The number of events that [`text`] puts before the first delta.
pub fn before_text(backend: Backend) -> usize {
    match backend {
        Backend::Claude => 2,
        Backend::Openai => 3,
        Backend::OpenaiChat => 1,
    }
}

pub fn tool_call(backend: Backend, round: usize) -> Vec<String> {
    let call_id = format!("call_{round}");
    match backend {
        Backend::Claude => claude::tool_call(round, &call_id),
        Backend::Openai => responses::tool_call(round, &call_id),
        Backend::OpenaiChat => chat::tool_call(&call_id),
    }
}

/// An event whose name is also the first field of its data.
fn named(name: &str, fields: Value) -> String {
    let mut data = json!({"type": name});
    if let (Some(data), Value::Object(fields)) = (data.as_object_mut(), fields) {
        data.extend(fields);
    }
    format!("event: {name}\ndata: {data}\n\n")
}
