//! Chat Completions through OpenAI's Batch API.

use agentkit_core::{Result, kit::batch::BatchApi, kit::batch::refuse_host};
use agentkit_openai::kit::{self as openai, OpenAiBatches};
use serde_json::Value;

use crate::OpenAiChat;

pub(crate) fn api(provider: &OpenAiChat) -> Result<BatchApi> {
    match (provider.host, provider.span_name) {
        (Some(host), _) => Err(refuse_host(&format!("{host:?}").to_lowercase())),
        (None, "openai") => {
            let batches = OpenAiBatches { endpoint: "/v1/chat/completions", events };
            Ok(BatchApi::new(&provider.endpoint, 2, batches))
        }
        (None, openai::AZURE) => Err(refuse_host("azure")),
        (None, vendor) => Err(refuse_host(vendor)),
    }
}

/// A completion is one chunk whose delta is the whole message.
fn events(reply: &str) -> serde_json::Result<Vec<String>> {
    let mut chunk: Value = serde_json::from_str(reply)?;
    if let Some(Value::Object(choice)) = chunk.pointer_mut("/choices/0")
        && let Some(mut message) = choice.remove("message")
    {
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
        for (index, call) in
            calls.into_iter().flatten().filter_map(Value::as_object_mut).enumerate()
        {
            call.insert("index".into(), index.into());
        }
        choice.insert("delta".into(), message);
    }
    Ok(vec![chunk.to_string(), "[DONE]".into()])
}
