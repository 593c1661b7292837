//! Claude's rules for a request's settings and tools.

use std::collections::HashSet;

use serde_json::Value;

use super::{
    Verdict, among, claude_images, claude_messages, claude_sources, has, is_name, schema,
    unknown_field,
};
use crate::request::{Request, list, string};

const FIELDS: &str = "model messages max_tokens system tools tool_choice thinking output_config \
    stop_sequences cache_control metadata service_tier stream temperature top_p top_k container";
const BETA_FIELDS: [(&str, &str); 4] = [
    ("fallbacks", "server-side-fallback"),
    ("context_management", "compact-2026-01-12"),
    ("compaction", "compact-2026-09-04"),
    ("output_format", "structured-outputs"),
];
const TOOL_FIELDS: &str =
    "type name description input_schema strict cache_control eager_input_streaming defer_loading";

/// What a model of the vendor's takes.
pub(super) struct Model {
    /// Ten times the version: 46 for 4.6.
    pub(super) version: u8,
    thinking_types: &'static str,
    efforts: &'static str,
    forced_choice: bool,
}

impl Model {
    pub(super) fn of(request: &Request) -> Option<Self> {
        const ALL: &str = "low medium high xhigh max";
        // A starred type is taken only at effort `high` or lower.
        const MODELS: [(&str, u8, &str, &str, bool); 12] = [
            ("opus-5-6 sonnet-5-6 fable-5-2 mythos-5-2", 56, "adaptive", ALL, false),
            ("opus-5-5 fable-5-1 mythos-5-1", 55, "adaptive", ALL, false),
            ("sonnet-5-5", 55, "adaptive between_tools*", ALL, false),
            ("haiku-5-5", 55, "adaptive disabled*", ALL, true),
            ("fable-5 mythos-5", 50, "adaptive", ALL, true),
            ("opus-5", 50, "adaptive disabled*", ALL, true),
            ("sonnet-5", 50, "adaptive disabled", ALL, true),
            ("opus-4-8", 48, "adaptive disabled", ALL, true),
            ("opus-4-7", 47, "adaptive disabled", ALL, true),
            ("opus-4-6 sonnet-4-6", 46, "adaptive enabled disabled", "low medium high max", true),
            ("opus-4-5", 45, "enabled disabled", "low medium high", true),
            ("haiku-4-5 sonnet-4-5", 45, "enabled disabled", "", true),
        ];
        let name = request.model().strip_prefix("claude-")?;
        let undated = name.split("-202").next()?;
        let (_, version, thinking_types, efforts, forced_choice) =
            MODELS.into_iter().find(|(names, ..)| among(undated, names))?;
        Some(Self { version, thinking_types, efforts, forced_choice })
    }
}

pub(super) fn check(request: &Request) -> Verdict {
    let body = &request.json;
    let fields = if crate::request::vertex_model(&request.target).is_some() {
        require!(1, body["anthropic_version"].is_string(), "anthropic_version: Field required");
        FIELDS.replacen("model", "anthropic_version", 1)
    } else {
        let version = request.header("anthropic-version");
        require!(1, version.is_some(), "anthropic-version: header is required");
        FIELDS.to_owned()
    };
    require!(1, !request.model().is_empty(), "model: Field required");
    require!(1, body["max_tokens"].is_u64(), "max_tokens: Field required");
    require!(1, !request.messages().is_empty(), "messages: at least one message is required");
    let betas = request.header("anthropic-beta").unwrap_or_default();
    let enabled = BETA_FIELDS.iter().filter(|(_, beta)| betas.contains(beta));
    let known = enabled.fold(fields, |known, (field, _)| known + " " + field);
    no_extras(body, &known, "")?;
    no_extras(&body["output_config"], "effort format", "output_config.")?;
    no_extras(&body["output_config"]["format"], "type schema", "output_config.format.")?;
    require!(
        2,
        !has(&body["thinking"], "block_binding") || betas.contains("thinking-binding-controls"),
        "thinking.block_binding: Extra inputs are not permitted"
    );
    tools(request)?;
    added_tools(request, betas)?;
    thinking(request)?;
    sampling(request)?;
    cache_marks(request)?;
    claude_messages::check(request)?;
    claude_sources::check(request)?;
    container(request)?;
    claude_images::check(request)
}

pub(super) fn no_extras(object: &Value, known: &str, path: &str) -> Verdict {
    if let Some(field) = unknown_field(object, known) {
        require!(2, false, "{path}{field}: Extra inputs are not permitted");
    }
    Ok(())
}

pub(super) fn is_new_version(request: &Request) -> bool {
    request.header("anthropic-version") >= Some("2026-10-21")
}

fn tools(request: &Request) -> Verdict {
    let body = &request.json;
    let mut names = HashSet::new();
    let mut strict = Vec::new();
    let inline = request.additions().filter_map(|added| added["tool"].get("definition"));
    for (index, tool) in list(&body["tools"]).iter().chain(inline).enumerate() {
        let name = string(&tool["name"]);
        require!(6, is_name(name, 128), "tools.{index}.name: String should match pattern");
        require!(6, names.insert(name), "tools: Tool names must be unique.");
        if has(tool, "type") && tool["type"] != "custom" {
            continue;
        }
        no_extras(tool, TOOL_FIELDS, &format!("tools.{index}.custom."))?;
        let schema = &tool["input_schema"];
        require!(
            7,
            schema["type"] == "object",
            "tools.{index}.custom.input_schema.type: Field required"
        );
        require!(
            7,
            !["oneOf", "allOf", "anyOf"].iter().any(|key| has(schema, key)),
            "tools.{index}.custom.input_schema: does not support oneOf, allOf, or anyOf \
             at the top level"
        );
        for key in schema["properties"].as_object().into_iter().flat_map(|named| named.keys()) {
            require!(
                7,
                is_name(&key.replace('.', "_"), 64),
                "tools.{index}.custom.input_schema.properties: Property keys should match pattern"
            );
        }
        require!(
            7,
            schema::is_draft_2020_12(schema),
            "tools.{index}.custom.input_schema: JSON schema is invalid. It must match JSON Schema \
             draft 2020-12"
        );
        strict.extend((tool["strict"] == true).then_some(schema));
    }
    if let Some(name) = body["tool_choice"]["name"].as_str() {
        require!(6, names.contains(name), "Tool '{name}' not found in provided tools");
    }
    let is_large = request.target == request.protocol.path()
        && among(request.model(), "claude-opus-5-6 claude-sonnet-5-6");
    let most = if is_large { 256 } else { 20 };
    require!(16, strict.len() <= most, "Too many strict tools ({})", strict.len());
    strict.extend(body["output_config"]["format"].get("schema"));
    schema::claude(&strict, !is_large)
}

fn added_tools(request: &Request, betas: &str) -> Verdict {
    let declared = list(&request.json["tools"]);
    require!(
        43,
        declared.is_empty() || request.prefix_tools().next().is_some(),
        "At least one tool must have defer_loading=false. All tools cannot be deferred."
    );
    require!(
        43,
        !declared.iter().any(|tool| tool["defer_loading"] == true && has(tool, "cache_control")),
        "Tools with defer_loading cannot use prompt caching."
    );
    let is_declared = |name: &Value| declared.iter().any(|tool| tool["name"] == *name);
    let is_inline = betas.contains("inline-tools-2026-09-15");
    for added in request.additions() {
        if added["type"] == "tool_reference" {
            let name = &added["tool_name"];
            require!(43, is_declared(name), "Tool reference {name} not found in available tools");
            continue;
        }
        let lacks_it = request.model() == "claude-sonnet-5"
            || Model::of(request).is_some_and(|model| model.version < 48);
        require!(43, !lacks_it, "tool_addition/tool_removal is not supported on this model");
        let tool = &added["tool"];
        let has_beta = is_inline
            || tool["type"] == "tool_reference"
                && betas.contains("mid-conversation-tool-changes-2026-07-01");
        require!(43, has_beta, "Input tag 'tool_addition' is not expected without its beta");
        require!(
            43,
            tool["type"] == "tool_definition" || is_declared(&tool["name"]),
            "tool_addition/tool_removal references unknown tool {}",
            tool["name"]
        );
    }
    Ok(())
}

fn container(request: &Request) -> Verdict {
    let resumed = request.messages().last().is_some_and(|last| {
        last["role"] == "assistant" || list(&last["content"]).iter().any(|b| has(b, "tool_use_id"))
    });
    let container = &request.json["container"];
    require!(
        41,
        !resumed
            || request.running_code().is_none()
            || container.get("id").unwrap_or(container).is_string(),
        "container_id is required when there are pending tool uses generated by code execution \
         with tools."
    );
    Ok(())
}

fn thinking(request: &Request) -> Verdict {
    let body = &request.json;
    let kind = string(&body["thinking"]["type"]);
    let effort = string(&body["output_config"]["effort"]);
    if kind == "enabled" {
        let budget = body["thinking"]["budget_tokens"].as_u64();
        require!(12, budget >= Some(1024), "thinking.enabled.budget_tokens: must be at least 1024");
        require!(
            12,
            budget < body["max_tokens"].as_u64(),
            "`max_tokens` must be greater than `thinking.budget_tokens`"
        );
        require!(
            12,
            !request.forces_tool(),
            "Thinking may not be enabled when tool_choice forces tool use."
        );
    }
    require!(
        12,
        effort.is_empty() || among(effort, "low medium high xhigh max"),
        "output_config.effort: '{effort}' is no effort level"
    );
    let Some(model) = Model::of(request) else { return Ok(()) };
    let cap = if model.version == 45 { 64_000 } else { 128_000 };
    require!(
        1,
        body["max_tokens"].as_u64() <= Some(cap),
        "max_tokens: exceeds the maximum of {cap}"
    );
    let starred = among(&format!("{kind}*"), model.thinking_types) && !among(effort, "xhigh max");
    require!(
        12,
        kind.is_empty() || among(kind, model.thinking_types) || starred,
        "\"thinking.type.{kind}\" is not supported for this model"
    );
    require!(
        12,
        effort.is_empty() || among(effort, model.efforts),
        "This model does not support effort level '{effort}'."
    );
    require!(
        12,
        model.forced_choice || !request.forces_tool(),
        "tool_choice: forcing tool use is not supported for this model"
    );
    Ok(())
}

fn sampling(request: &Request) -> Verdict {
    let [temperature, top_p, top_k] =
        ["temperature", "top_p", "top_k"].map(|key| request.json[key].as_f64());
    require!(
        13,
        !is_new_version(request) || temperature.or(top_p).or(top_k).is_none(),
        "`temperature`, `top_p` and `top_k` are not supported in this API version"
    );
    require!(13, temperature.is_none_or(|t| (0.0..=1.0).contains(&t)), "temperature: range: 0..1");
    require!(
        13,
        temperature.and(top_p).is_none(),
        "`temperature` and `top_p` cannot both be specified"
    );
    let plain = temperature.is_none_or(|t| t == 1.0) && top_k.is_none();
    if Model::of(request).is_some_and(|model| model.version >= 47) {
        require!(
            13,
            plain && top_p.is_none_or(|p| p >= 0.99),
            "`temperature` is deprecated for this model."
        );
    }
    if among(string(&request.json["thinking"]["type"]), "enabled adaptive") {
        require!(
            13,
            plain && top_p.is_none_or(|p| p >= 0.95),
            "`temperature` may only be set to 1 when thinking is enabled"
        );
    }
    Ok(())
}

fn cache_marks(request: &Request) -> Verdict {
    let body = &request.json;
    let content = request.messages().iter().flat_map(|message| list(&message["content"]));
    let blocks: Vec<_> =
        list(&body["tools"]).iter().chain(list(&body["system"])).chain(content).collect();
    let is_long = |holder: &Value| holder["cache_control"]["ttl"] == "1h";
    let mut marks = Vec::new();
    for block in &blocks {
        let inside = list(&block["content"]).iter().any(|inner| has(inner, "cache_control"));
        require!(15, !inside, "cache_control may not be specified within `tool_result.content`");
        if has(block, "cache_control") {
            let markable = !crate::seal::is_thinking(block) && block["text"] != "";
            require!(15, markable, "cache_control cannot be set for thinking or empty text blocks");
            marks.push(is_long(block));
        }
    }
    if has(body, "cache_control") {
        match blocks.last().filter(|last| has(last, "cache_control")) {
            Some(last) => {
                require!(
                    15,
                    is_long(last) == is_long(body),
                    "cache_control: the last block's ttl differs"
                );
            }
            None => marks.push(is_long(body)),
        }
    }
    require!(15, marks.len() <= 4, "A maximum of 4 blocks with cache_control may be provided.");
    require!(
        15,
        marks.is_sorted_by(|earlier, later| earlier >= later),
        "a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block"
    );
    Ok(())
}
