//! The rules that Responses and Chat Completions share.

use serde_json::Value;

use super::{Verdict, among, has, is_name, schema, unknown_field};
use crate::images::Header;
use crate::request::{Request, list, string};

/// What a model of the vendor's takes.
#[derive(Clone, Copy)]
pub(super) struct Model {
    reasons_by_default: bool,
    /// Empty for a model that never reasons.
    pub(super) efforts: &'static str,
    /// Whether Chat Completions gives it tools only while it does not reason.
    pub(super) tools_exclude_reasoning: bool,
}

impl Model {
    pub(super) fn of(request: &Request) -> Option<Self> {
        const RECENT: &str = "none low medium high xhigh";
        // By prefix; the first match counts.
        const MODELS: [(&str, bool, &str, bool); 9] = [
            (
                "gpt-6.3-astra gpt-6.2-astra gpt-6-astra gpt-6.2-sol gpt-6.1-sol",
                true,
                "low medium high xhigh max",
                true,
            ),
            (
                "gpt-6.1-terra gpt-6-sol gpt-6-luna gpt-5.6",
                true,
                "none low medium high xhigh max",
                true,
            ),
            ("gpt-5.5", true, RECENT, false),
            ("gpt-5.4", false, RECENT, true),
            ("gpt-5.2 gpt-5.3", false, RECENT, false),
            ("gpt-5.1", false, "none low medium high", false),
            ("gpt-5", true, "minimal low medium high", false),
            ("o1 o3 o4", true, "low medium high", false),
            ("gpt-4.1 gpt-4o", false, "", false),
        ];
        let matches = |names: &str| names.split(' ').any(|name| request.model().starts_with(name));
        let (_, reasons_by_default, efforts, tools_exclude_reasoning) =
            MODELS.into_iter().find(|(names, ..)| matches(names))?;
        Some(Self { reasons_by_default, efforts, tools_exclude_reasoning })
    }

    pub(super) fn reasons(self, effort: &Value) -> bool {
        effort.as_str().map_or(self.reasons_by_default, |effort| effort != "none")
    }
}

pub(super) fn settings(request: &Request, effort: &Value) -> Verdict {
    let body = &request.json;
    require!(19, !request.model().is_empty(), "Missing required parameter: 'model'.");
    let in_range = body["temperature"].as_f64().is_none_or(|t| (0.0..=2.0).contains(&t));
    require!(32, in_range, "Invalid 'temperature': expected a value from 0 to 2.");
    require!(
        19,
        string(&body["prompt_cache_key"]).len() <= 64,
        "Invalid 'prompt_cache_key': string too long."
    );
    let choice = &body["tool_choice"];
    if let Some(name) = choice.get("function").unwrap_or(choice)["name"].as_str() {
        require!(
            30,
            request.tools().contains(&name),
            "Tool choice '{name}' not found in 'tools' parameter."
        );
    }
    let Some(model) = Model::of(request) else { return Ok(()) };
    breakpoints(request)?;
    if let Some(effort) = effort.as_str() {
        require!(
            33,
            among(effort, model.efforts),
            "Unsupported value: '{effort}' is not supported with this model."
        );
    }
    for key in ["temperature", "top_p"] {
        require!(
            32,
            !(has(body, key) && model.reasons(effort)),
            "Unsupported parameter: '{key}' is not supported with this model."
        );
    }
    Ok(())
}

/// Whether the model is GPT-5.6 or later.
pub(super) fn is_recent(request: &Request) -> bool {
    ["gpt-5.6", "gpt-6"].iter().any(|start| request.model().starts_with(start))
}

fn breakpoints(request: &Request) -> Verdict {
    let is_recent = is_recent(request);
    let options = &request.json["prompt_cache_options"];
    require!(
        44,
        is_recent || options.is_null(),
        "prompt_cache_options is not supported on this model"
    );
    let mode = options["mode"].as_str().unwrap_or("implicit");
    require!(
        44,
        among(mode, "implicit explicit"),
        "Invalid 'prompt_cache_options.mode': '{mode}'."
    );
    for item in request.messages() {
        require!(
            44,
            !has(item, "prompt_cache_breakpoint"),
            "Unknown parameter: 'prompt_cache_breakpoint'. It belongs on a content part."
        );
        let parts = list(&item["content"]).iter().chain(list(&item["output"]));
        for part in parts.filter(|part| has(part, "prompt_cache_breakpoint")) {
            require!(44, is_recent, "prompt_cache_breakpoint is not supported on this model");
            require!(
                44,
                part["prompt_cache_breakpoint"]["mode"] == "explicit"
                    && !among(string(&part["type"]), "output_text refusal"),
                "Invalid 'prompt_cache_breakpoint': it must be explicit, and on an input part."
            );
        }
    }
    Ok(())
}

/// A function tool or an output format, whose schema is under `key`.
pub(super) fn declaration(declared: &Value, key: &str) -> Verdict {
    let name = string(&declared["name"]);
    require!(
        30,
        is_name(name, 64),
        "Invalid 'name': '{name}' does not match pattern '^[a-zA-Z0-9_-]{{1,64}}$'."
    );
    let schema = &declared[key];
    let object = schema["type"] == "object" || schema.as_object().is_none_or(|map| map.is_empty());
    require!(31, object, "Invalid schema for '{name}': schema must be of 'type: \"object\"'.");
    if declared["strict"] == true {
        schema::openai(schema)
    } else if key == "parameters" {
        schema::has_items(schema)
    } else {
        Ok(())
    }
}

pub(super) fn no_unknown(object: &Value, known: &str, path: &str) -> Verdict {
    if let Some(field) = unknown_field(object, known) {
        require!(19, false, "Unknown parameter: '{path}{field}'.");
    }
    Ok(())
}

pub(super) fn file(file: &Value) -> Verdict {
    if let Some(data) = file["file_data"].as_str() {
        require!(
            29,
            data.starts_with("data:application/pdf;base64,"),
            "The file type you uploaded is not supported."
        );
        require!(29, has(file, "filename"), "Missing required parameter: 'filename'.");
    }
    Ok(())
}

pub(super) fn image(url: &Value) -> Verdict {
    let header = string(url).split_once(";base64,").and_then(|(_, data)| Header::read(data));
    require!(
        29,
        header.is_none_or(|header| !header.damaged),
        "The image data you provided does not represent a valid image."
    );
    Ok(())
}
