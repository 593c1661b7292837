//! Finds the JSON in a reply.

use crate::data::message::Message;

/// The JSON of a reply. It can follow commentary in an earlier block, and a model that nothing
/// constrains often fences it.
pub(crate) fn parse(reply: &Message) -> Result<serde_json::Value, String> {
    let parse = |text: &str| {
        let fenced = text.trim().strip_prefix("```").and_then(|text| text.strip_suffix("```"));
        serde_json::from_str(fenced.map_or(text, |inner| inner.trim_start_matches("json")))
    };
    parse(&reply.text()).or_else(|fault| {
        let last = reply.content.iter().rev().find_map(|block| block.as_text());
        last.and_then(|last| parse(last).ok()).ok_or(format!("it is not JSON: {fault}"))
    })
}
