//! Replies as lists of server-sent events. `round` makes the ids in each reply differ.

mod chat;
mod claude;
mod responses;

use common::{Backend, tool};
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

pub struct Call {
    /// Unique in its conversation. The call's ids end with it.
    pub serial: usize,
    pub name: &'static str,
    pub argument_pieces: Vec<String>,
}

impl Call {
    /// The one call of a tool loop's round.
    pub fn of_loop(round: usize) -> Self {
        let argument_pieces = ARGUMENT_PIECES.map(String::from).into();
        Self { serial: round, name: tool::NAME, argument_pieces }
    }

    fn id(&self) -> String {
        format!("call_{}", self.serial)
    }
}

pub fn tool_calls(backend: Backend, round: usize, calls: &[Call]) -> Vec<String> {
    match backend {
        Backend::Claude => claude::tool_calls(round, calls),
        Backend::Openai => responses::tool_calls(round, calls),
        Backend::OpenaiChat => chat::tool_calls(calls),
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
