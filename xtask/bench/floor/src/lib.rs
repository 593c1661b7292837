//! What the two floors share. Neither checks for faults, and both send a history shaped like
//! Anthropic's on every protocol.

use anyhow::Result;
use common::{API_KEY, Args, PROMPT, tool};
use serde_json::{Value, json};

#[derive(Clone)]
pub struct Endpoint {
    client: reqwest::Client,
    url: String,
}

impl Endpoint {
    pub fn new(args: &Args) -> Result<Self> {
        let url = format!("{}{}", args.base_url, args.backend.endpoint());
        Ok(Self { client: reqwest::Client::builder().build()?, url })
    }

    pub async fn post(&self, body: Vec<u8>) -> Result<reqwest::Response> {
        Ok(self.client.post(&self.url).bearer_auth(API_KEY).body(body).send().await?)
    }
}

pub fn prompt() -> Value {
    json!({"role": "user", "content": PROMPT})
}

/// Calls the tool, and returns the two messages that the round adds to the history.
pub fn tool_round(path: &str) -> [Value; 2] {
    [
        json!({"role": "assistant", "content": [
            {"type": "tool_use", "id": "call_1", "name": tool::NAME, "input": {"path": path}},
        ]}),
        json!({"role": "user", "content": [
            {"type": "tool_result", "tool_use_id": "call_1", "content": tool::call(path)},
        ]}),
    ]
}
