//! Responses through OpenAI's Batch API.

use agentkit_core::Result;
use agentkit_core::kit::{List, Members, batch::BatchApi, batch::refuse_host};
use serde_json::value::RawValue;

use super::{OpenAi, host::BEDROCK};
use crate::kit::{self as openai, OpenAiBatches};

pub(crate) fn api(provider: &OpenAi) -> Result<BatchApi> {
    // Only the hosts of other vendors have a span name.
    match provider.span_name {
        Some(openai::AZURE) => Err(refuse_host("azure")),
        Some(BEDROCK) => Err(refuse_host("bedrock-openai")),
        Some(vendor) => Err(refuse_host(vendor)),
        None => {
            let batches = OpenAiBatches { endpoint: "/v1/responses", events };
            Ok(BatchApi::new(&provider.endpoint, 1, batches))
        }
    }
}

/// The decoder takes the response's own `status` over the name of the last event.
fn events(reply: &str) -> serde_json::Result<Vec<String>> {
    let output: List<&RawValue> = serde_json::from_str::<Members<'_>>(reply)?.parse("output")?;
    let items = output.0.iter().enumerate().map(|(index, item)| {
        format!(r#"{{"type":"response.output_item.done","output_index":{index},"item":{item}}}"#)
    });
    Ok(items.chain([format!(r#"{{"type":"response.completed","response":{reply}}}"#)]).collect())
}
