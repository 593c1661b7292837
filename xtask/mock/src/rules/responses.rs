//! The rules of OpenAI Responses.

use std::collections::HashSet;

use serde_json::Value;

use super::openai::{self, Model, no_unknown};
use super::{Verdict, among, has};
use crate::request::{Request, list, string};
use crate::seal::open;

const FIELDS: &str = "model input instructions store include tools tool_choice parallel_tool_calls \
    max_output_tokens reasoning text temperature top_p truncation prompt_cache_key \
    prompt_cache_options context_management service_tier stream metadata moderation user \
    previous_response_id safety_identifier max_tool_calls";
const NEED_AN_ID: &str = "web_search_call file_search_call code_interpreter_call \
    image_generation_call mcp_call mcp_list_tools mcp_approval_request program program_output \
    clock_call clock_call_output video_metadata_call video_read_call";
const NEED_AN_OUTPUT: &str = "function_call apply_patch_call computer_call shell_call";

pub(super) fn check(request: &Request) -> Verdict {
    let body = &request.json;
    no_unknown(body, FIELDS, "")?;
    openai::settings(request, &body["reasoning"]["effort"])?;
    let never_reasons = Model::of(request).is_some_and(|model| model.efforts.is_empty());
    require!(33, !(never_reasons && has(body, "reasoning")), "Unsupported parameter: 'reasoning'.");
    let encrypted = list(&body["include"]).iter().any(|each| each == "reasoning.encrypted_content");
    require!(
        33,
        !(never_reasons && encrypted),
        "Encrypted content is not supported with this model."
    );
    let limit = body["max_output_tokens"].as_u64();
    require!(
        28,
        limit.is_none_or(|limit| limit >= 16),
        "Invalid 'max_output_tokens': expected at least 16."
    );
    require!(
        30,
        openai::is_recent(request)
            || !request.additions().any(|added| added["name"] == body["tool_choice"]["name"]),
        "Tool choice not found in 'tools' parameter."
    );
    let tools = list(&body["tools"]).iter().chain(request.additions());
    for tool in tools.filter(|tool| tool["type"] == "function") {
        no_unknown(tool, "type name description parameters strict defer_loading", "tools[].")?;
        openai::declaration(tool, "parameters")?;
    }
    if body["text"]["format"]["type"] == "json_schema" {
        openai::declaration(&body["text"]["format"], "schema")?;
    }
    let items = request.messages();
    require!(
        19,
        body["input"].is_string() || !items.is_empty(),
        "Missing required parameter: 'input'."
    );
    let mut ids = HashSet::new();
    for (index, each) in items.iter().enumerate() {
        item(request, each, index)?;
        if let Some(id) = each["id"].as_str() {
            require!(27, ids.insert(id), "Duplicate item found with id {id}.");
        }
    }
    // Calls made in a stored response are not in the input.
    if has(body, "previous_response_id") { Ok(()) } else { pairs(items) }
}

fn item(request: &Request, item: &Value, index: usize) -> Verdict {
    let kind = item["type"].as_str().unwrap_or("message");
    let stateless = request.json["store"] == false;
    require!(19, !has(item, "created_by"), "Unknown parameter: 'input[{index}].created_by'.");
    let (fields, id_prefix) = match kind {
        "message" => ("role content status phase", "msg"),
        "reasoning" => ("summary content encrypted_content", "rs"),
        "function_call" => ("call_id name arguments namespace status", "fc"),
        "function_call_output" => ("call_id output status", "fc"),
        "additional_tools" => ("role tools", "at"),
        _ => {
            require!(
                24,
                !(kind == "item_reference" && stateless),
                "Items are not persisted when `store` is set to false."
            );
            let hosted =
                kind.ends_with("_call") || kind.ends_with("_output") || kind.starts_with("mcp_");
            require!(
                19,
                hosted || among(kind, "compaction item_reference program"),
                "Invalid value: '{kind}' at 'input[{index}]'."
            );
            require!(
                19,
                has(item, "id") || !among(kind, NEED_AN_ID),
                "Missing required parameter: 'input[{index}].id'."
            );
            return Ok(());
        }
    };
    no_unknown(item, &format!("type id {fields}"), &format!("input[{index}]."))?;
    let id = string(&item["id"]);
    require!(
        27,
        id.len() <= 64 && string(&item["call_id"]).len() <= 64,
        "Invalid 'input[{index}]': an id is too long."
    );
    require!(
        27,
        !has(item, "id") || id.starts_with(id_prefix),
        "Invalid 'input[{index}].id': expected an ID that begins with '{id_prefix}'."
    );
    match kind {
        "reasoning" => {
            require!(
                25,
                item["summary"].is_array(),
                "Missing required parameter: 'input[{index}].summary'."
            );
            require!(
                24,
                has(item, "encrypted_content") || !stateless,
                "Item '{id}' not found. Items are not persisted when `store` is set to false."
            );
            let next = request.messages().get(index + 1);
            // The item is known by its id, so the same text in the short form does not count.
            let by_model = |next: &Value| {
                has(next, "id") && next["role"] != "user" && next["type"] != "function_call_output"
            };
            require!(
                22,
                next.is_some_and(by_model),
                "Item '{id}' of type 'reasoning' was provided without its required following item."
            );
        }
        "function_call" => {
            require!(
                19,
                item["arguments"].is_string(),
                "Invalid type for 'input[{index}].arguments': expected a string."
            );
            require!(
                27,
                !string(&item["call_id"]).is_empty(),
                "Invalid 'input[{index}].call_id': empty string."
            );
            require!(
                30,
                super::is_name(string(&item["name"]), 128),
                "Invalid 'input[{index}].name': string does not match pattern."
            );
        }
        "additional_tools" => {
            let is_valid = item["role"] == "developer" && !list(&item["tools"]).is_empty();
            require!(19, is_valid, "Invalid 'input[{index}]': expected a developer's tools.");
        }
        "function_call_output" => content(&item["output"], "input_text input_image input_file")?,
        _ if item["role"] == "assistant" => content(&item["content"], "output_text refusal")?,
        _ => content(&item["content"], "input_text input_image input_file")?,
    }
    Ok(())
}

fn content(content: &Value, kinds: &str) -> Verdict {
    require!(
        19,
        content.is_string() || content.is_array(),
        "Missing required parameter: 'content'."
    );
    for part in list(content) {
        let kind = string(&part["type"]);
        require!(
            26,
            among(kind, kinds),
            "Invalid value: '{kind}'. Supported values are: '{}'.",
            kinds.replace(' ', "' and '")
        );
        openai::file(part)?;
        openai::image(&part["image_url"])?;
    }
    Ok(())
}

fn pairs(items: &[Value]) -> Verdict {
    let mut awaited = Vec::new();
    for item in items {
        let id = string(&item["call_id"]);
        let kind = string(&item["type"]);
        if among(kind, NEED_AN_OUTPUT) {
            awaited.push(id);
        } else if kind.strip_suffix("_output").is_some_and(|call| among(call, NEED_AN_OUTPUT)) {
            require!(
                21,
                awaited.contains(&id),
                "No tool call found for function call output with call_id {id}."
            );
            awaited.retain(|each| *each != id);
        }
    }
    require!(
        20,
        awaited.is_empty(),
        "No tool output found for function call {}.",
        awaited.join(", ")
    );
    Ok(())
}

pub(super) fn verify(request: &Request) -> Verdict {
    let mut previous = "";
    for item in request.messages() {
        let id = string(&item["id"]);
        if item["type"] == "reasoning" {
            let sealed = open(string(&item["encrypted_content"]), id);
            require!(
                25,
                sealed.is_some(),
                "invalid_encrypted_content: the content of item {id} could not be verified."
            );
        }
        if let Some((_, reasoning)) = id.split_once("_after_") {
            require!(
                23,
                previous == reasoning,
                "Item '{id}' was provided without its required 'reasoning' item: '{reasoning}'."
            );
        }
        previous = id;
    }
    Ok(())
}
