//! Responses through OpenAI's Batch API.

use std::any::Any;

use agentkit_core::{
    Result,
    batch::{openai::OpenAiBatches, service},
    wire::{List, Members, openai},
};
use serde_json::value::RawValue;

use crate::OpenAi;

pub(crate) fn api(provider: &OpenAi) -> Result<Box<dyn Any>> {
    // Only the hosts of other vendors have a span name.
    match provider.span_name {
        Some(openai::AZURE) => Err(service::refuse_host("azure")),
        Some("aws.bedrock") => Err(service::refuse_host("bedrock-openai")),
        Some(vendor) => Err(service::refuse_host(vendor)),
        None => {
            let batches = OpenAiBatches { endpoint: "/v1/responses", events };
            Ok(service::api(&provider.endpoint, 1, batches))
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
