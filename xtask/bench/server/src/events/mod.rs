//! Replies as lists of server-sent events. `round` makes the ids in each reply differ.

mod chat;
mod claude;
mod responses;

use common::{Backend, tool};
use serde_json::{Value, json};

use crate::cache::Tokens;

/// `{"path":"/data/report.txt"}`, cut as a model would stream it.
const ARGUMENT_PIECES: [&str; 3] = [r#"{"path":"#, r#""/data/re"#, r#"port.txt"}"#];

/// Text, if it has any deltas, and then its calls.
pub struct Reply<'a> {
    pub round: usize,
    pub deltas: Vec<&'a str>,
    pub calls: Vec<Call>,
    /// The prompt's tokens, for the usage.
    pub tokens: Tokens,
}

impl Reply<'_> {
    fn empty(round: usize) -> Self {
        let tokens = Tokens { plain: 10, ..Tokens::default() };
        Self { round, deltas: Vec::new(), calls: Vec::new(), tokens }
    }

    pub fn events(&self, backend: Backend) -> Vec<String> {
        match backend {
            Backend::Claude => claude::events(self),
            Backend::Openai => responses::events(self),
            Backend::OpenaiChat => chat::events(self),
        }
    }
}

pub fn text<'a>(
    backend: Backend,
    round: usize,
    deltas: impl IntoIterator<Item = &'a str>,
) -> Vec<String> {
    Reply { deltas: deltas.into_iter().collect(), ..Reply::empty(round) }.events(backend)
}

/// The one call of a tool loop's round.
pub fn call_of_loop(backend: Backend, round: usize) -> Vec<String> {
    let argument_pieces = ARGUMENT_PIECES.map(String::from).into();
    let calls = vec![Call { serial: round, name: tool::NAME, argument_pieces }];
    Reply { calls, ..Reply::empty(round) }.events(backend)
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
    fn id(&self) -> String {
        format!("call_{}", self.serial)
    }
}

/// All of a prompt's tokens and their details, as both of OpenAI's protocols report them.
fn openai_input(Tokens { read, written, plain, .. }: Tokens) -> (usize, Value) {
    (read + written + plain, json!({"cached_tokens": read, "cache_write_tokens": written}))
}

/// An event whose name is also the first field of its data.
fn named(name: &str, fields: Value) -> String {
    let mut data = json!({"type": name});
    if let (Some(data), Value::Object(fields)) = (data.as_object_mut(), fields) {
        data.extend(fields);
    }
    format!("event: {name}\ndata: {data}\n\n")
}
