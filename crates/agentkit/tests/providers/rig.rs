use std::{path::PathBuf, sync::Arc};

use agentkit::{
    Block, Claude, Message, OpenAi, OpenAiChat, Provider, QueryOptions, Result, Role,
    ToolDefinition, ToolResult,
    http::HttpOptions,
    provider::{ProviderEvent, Reply, Request},
};
use agentkit_mock::{Mock, Protocol};
use futures::StreamExt;
use serde_json::{Value, json};

pub const MODEL: &str = "test-model";

pub fn provider(protocol: Protocol, mock: &Mock) -> Arc<dyn Provider> {
    let (url, http) = (mock.url(), HttpOptions::new().max_retries(0));
    match protocol {
        Protocol::Claude => Arc::new(Claude::builder().base_url(url).http(http).build().unwrap()),
        Protocol::Responses => {
            Arc::new(OpenAi::builder().base_url(url).http(http).build().unwrap())
        }
        Protocol::Chat => Arc::new(OpenAiChat::builder().base_url(url).http(http).build().unwrap()),
    }
}

/// A server that answers anything valid.
pub fn agreeable() -> Mock {
    Mock::answer(|_| agentkit_mock::Reply::new().text("Fine."))
}

pub fn prompt() -> Request {
    Request::new(MODEL, vec![Message::user("Hello")])
}

pub fn with_options(model: &str, options: QueryOptions) -> Request {
    let mut request = Request::new(model, vec![Message::user("Hello")]);
    request.options = options.into();
    request.tools = [tool("first"), tool("second")].into();
    request
}

pub fn tool(name: &str) -> ToolDefinition {
    ToolDefinition::new(name, "A tool.", json!({"type": "object", "properties": {}}))
}

/// The prompt, a stored and reloaded reply, and the results of its calls or another prompt.
pub fn follow_up(reply: &Message) -> Request {
    let reply: Message = serde_json::from_str(&serde_json::to_string(reply).unwrap()).unwrap();
    let results = reply.tool_uses().map(|call| ToolResult::new(call, [Block::text("Done.")]));
    let mut next = Message::new(Role::User, results.map(Block::tool_result));
    if next.content.is_empty() {
        next = Message::user("Go on.");
    }
    Request::new(MODEL, vec![Message::user("Hello"), reply, next])
}

/// What the deltas of a call added up to, and how it ended.
#[derive(Debug)]
pub struct Outcome {
    pub text: String,
    pub thinking: String,
    pub end: Result<Reply>,
}

pub async fn call(provider: &dyn Provider, request: Request) -> Outcome {
    let (mut stream, mut text, mut thinking) =
        (provider.generate(request), String::new(), String::new());
    let end = loop {
        match stream.next().await.expect("a stream ends with a reply or an error") {
            Ok(ProviderEvent::TextDelta(delta)) => text += &delta,
            Ok(ProviderEvent::ThinkingDelta(delta)) => thinking += &delta,
            Ok(ProviderEvent::Done(reply)) => break Ok(*reply),
            Ok(_) => {}
            Err(error) => break Err(error),
        }
    };
    assert!(stream.next().await.is_none());
    Outcome { text, thinking, end }
}

/// The body that `request` becomes, which the strict server has accepted.
pub async fn sent(provider: &dyn Provider, mock: &Mock, request: Request) -> Result<Value> {
    let end = call(provider, request).await.end;
    mock.assert_valid();
    end.map(|_| mock.last().json.clone())
}

/// The folders of the recordings under `path`. A test that calls this is ignored by default.
pub fn recorded(path: &str) -> Vec<PathBuf> {
    let root = std::env::var_os("AGENTKIT_STREAMS").filter(|root| !root.is_empty());
    let folder = PathBuf::from(root.expect("set AGENTKIT_STREAMS to the recordings")).join(path);
    let entries = std::fs::read_dir(&folder).unwrap_or_else(|e| panic!("{folder:?}: {e}"));
    let mut cases: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    assert!(!cases.is_empty(), "{folder:?} holds no recording");
    cases.sort();
    cases
}

pub fn read_json(path: PathBuf) -> Option<Value> {
    Some(serde_json::from_slice(&std::fs::read(path).ok()?).unwrap())
}

/// Every string in `value`, with the keys that lead to it.
pub fn strings(value: &Value) -> Vec<(String, &str)> {
    match value {
        Value::String(text) => vec![(String::new(), text)],
        Value::Array(elements) => elements.iter().flat_map(strings).collect(),
        Value::Object(members) => (members.iter())
            .flat_map(|(key, value)| {
                strings(value).into_iter().map(move |(path, text)| (format!("/{key}{path}"), text))
            })
            .collect(),
        _ => Vec::new(),
    }
}
