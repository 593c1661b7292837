//! Puts a request together.

use std::sync::{Mutex, PoisonError};

use agentkit_core::{
    Error, ErrorKind, Origin, Result, ToolChoice, ToolDefinition,
    http::{Attempt, BaseUrl, Protocol, error_from_body},
    kit::{
        self, Additions, Bedrock, Declarations, ModelIds, OptionalForm, Vendor, Writer, unsupported,
    },
    provider::Request,
};
use serde_json::{Value, json};

use super::{
    NAME, RESTART_FORMAT,
    decode::Reply,
    host::{self, Host},
    input::{self, Input},
};
use crate::kit::{self as openai, Encoder, Mark, Model};

const MIN_OUTPUT_TOKENS: u32 = 16;
const MAX_REMEMBERED_MODELS: usize = 64;
/// The history is always sent whole, so the server must not add one of its own.
const RESERVED: [&str; 4] = ["input", "instructions", "previous_response_id", "conversation"];

pub(crate) struct Responses {
    host: String,
    ids: ModelIds,
    on_bedrock: bool,
    has_server_tools: bool,
    /// Unlisted models, such as Azure deployments, that refused to include encrypted reasoning.
    never_reason: Mutex<Vec<String>>,
    breakpoints: OptionalForm,
    late_tools: OptionalForm,
}

impl Responses {
    pub(crate) fn new(
        url: &BaseUrl,
        cloud: Option<Host>,
        has_server_tools: bool,
        ids: ModelIds,
    ) -> Self {
        let on_bedrock = cloud == Some(Host::Bedrock);
        Self {
            host: url.host(),
            ids,
            on_bedrock,
            has_server_tools,
            never_reason: Mutex::default(),
            breakpoints: openai::breakpoints(),
            late_tools: OptionalForm::new(&["additional_tools"]),
        }
    }

    /// Whether to ask for encrypted reasoning. It remembers a model that has just refused it.
    fn may_reason(&self, model: &str, rejected: Option<&Error>) -> bool {
        let mut never_reason = self.never_reason.lock().unwrap_or_else(PoisonError::into_inner);
        if never_reason.iter().any(|name| name == model) {
            return false;
        }
        let refused = rejected.is_some_and(refuses_include);
        if refused && never_reason.len() < MAX_REMEMBERED_MODELS {
            never_reason.push(model.to_owned());
        }
        !refused
    }
}

impl Protocol for Responses {
    fn prepare(&self, request: &Request, rejected: Option<&Error>) -> Result<Attempt> {
        let vendor = Vendor::of(request, NAME);
        let id = self.ids.vendor_id(&request.model);
        let mut fields =
            fields(request, Model::find(id), vendor, self.may_reason(&request.model, rejected))?;
        let has_breakpoints = openai::has_breakpoints(id);
        let mark = (has_breakpoints && self.breakpoints.is_usable(request, rejected))
            .then_some(Mark::Breakpoint);
        mark.into_iter().for_each(|mark| mark.set_mode(&mut fields, request, vendor));
        // With breakpoints each key has a cache of its own, and sessions would share no instructions.
        if let Some(key) = request.cache_key.as_deref()
            && !has_breakpoints
            && vendor.get("prompt_cache_key").is_null()
        {
            fields["prompt_cache_key"] = key.into();
        }
        let mut head = vendor.open_body(fields, &["tools"], &RESERVED)?;
        let mut json = Writer(&mut head);
        let vendor_tools = vendor.tools(request)?;
        if !self.has_server_tools {
            host::refuse_server_tools(vendor_tools)?;
        }
        let can_add = openai::is_own_model(id) && self.late_tools.is_usable(request, rejected);
        let Declarations { first, added } = Declarations::of(request, can_add, has_breakpoints);
        if !first.is_empty() || !vendor_tools.is_empty() {
            json.list("tools");
            first.into_iter().for_each(|tool| write_tool(&mut json, request, tool));
            vendor_tools.iter().fold(&mut json, Writer::value).end_list();
        }
        let mut additions = Additions::default();
        for (position, tool) in added {
            write_tool(&mut additions.push(position), request, tool);
        }
        // Another server may ignore the output format, or keep it from the model.
        let shown = request.output.as_deref().filter(|_| self.host != openai::HOST);
        match kit::instructions(request, shown) {
            // `instructions` cannot hold a mark.
            Some(text) if mark.is_some() => {
                json.list("input").typed("message").field("role", "developer");
                Mark::write_text(mark, &mut json, "content", "input_text", &text);
                json.end().0.push(b',');
            }
            // These models put `instructions` after the input, where it is never cached.
            Some(text) if ["gpt-6.2", "gpt-6.3"].iter().any(|m| id.starts_with(m)) => {
                json.list("input").typed("message").field("role", "system");
                json.field("content", text).end().0.push(b',');
            }
            text => {
                json.optional("instructions", text).list("input");
            }
        }

        kit::check_prompt(request, input::check_attachment)?;
        let restarts = rejected.is_some_and(kit::refuses_reasoning);
        let origin = Origin::new(NAME, &self.host, &request.model);
        let reasoning_from = openai::reasoning_from(request, RESTART_FORMAT, restarts);
        let fresh =
            Encoder::new(Input::new(origin.clone(), reasoning_from, additions), request, mark);
        let (input, added) = request.encode_messages(fresh, |encoder, bytes| {
            (bytes, encoder.form.added_tools(usize::MAX))
        })?;
        if input.is_empty() {
            return Err(kit::no_messages());
        }
        let decoder = Reply::new(origin, request.options.max_tokens, restarts);
        let tail = added.map_or("]}".into(), |item| format!(",{item}]}}").into_bytes().into());
        Ok(Attempt::new([head.into(), input, tail], decoder))
    }

    fn error(&self, status: u16, body: &str) -> Error {
        if self.on_bedrock { Bedrock::error(status, body) } else { error_from_body(status, body) }
    }

    fn can_recover(&self, error: &Error) -> bool {
        kit::refuses_reasoning(error)
            || refuses_include(error)
            || self.breakpoints.is_refused_by(error)
            || self.late_tools.is_refused_by(error)
    }
}

fn refuses_include(error: &Error) -> bool {
    error.kind() == ErrorKind::InvalidRequest
        && error.message().contains("Encrypted content is not supported")
}

fn fields(
    request: &Request,
    model: Option<Model>,
    vendor: Vendor<'_>,
    may_reason: bool,
) -> Result<Value> {
    let options = &request.options;
    check(request, model, vendor)?;
    let mut fields = json!({ "model": request.model, "stream": true });
    if may_reason && model.is_none_or(Model::can_reason) {
        fields["include"] = json!(["reasoning.encrypted_content"]);
    }
    if vendor.get("store").is_null() {
        fields["store"] = false.into();
    }
    if let Some(tokens) = options.max_tokens {
        fields["max_output_tokens"] = tokens.into();
    }
    if let Some(temperature) = options.temperature {
        fields["temperature"] = temperature.into();
    }
    if let Some(effort) = options.effort.filter(|_| model.is_none_or(Model::can_reason)) {
        fields["reasoning"] = json!({ "effort": effort });
    }
    if let Some(choice) = kit::tool_choice(request, vendor)? {
        fields["tool_choice"] = match choice {
            ToolChoice::Tool(name) => json!({ "type": "function", "name": name }),
            mode => json!(mode),
        };
    }
    if let Some(output) = &request.output {
        let strict = openai::strict_schema(request, &output.name, &output.schema);
        fields["text"]["format"] = json!({
            "type": "json_schema",
            "name": output.name,
            "strict": strict.is_some(),
            "schema": strict.as_ref().unwrap_or(&output.schema),
        });
    }
    Ok(fields)
}

fn check(request: &Request, model: Option<Model>, vendor: Vendor<'_>) -> Result<()> {
    let options = &request.options;
    let fault = if options.stop_sequences.as_ref().is_some_and(|stops| !stops.is_empty()) {
        "the Responses API has no `stop_sequences`; unset them, or use `openai-chat`".into()
    } else if options.budget_tokens.is_some() {
        "the Responses API has no `budget_tokens`; set `effort` instead".into()
    } else if let Some(tokens) = options.max_tokens.filter(|tokens| *tokens < MIN_OUTPUT_TOKENS) {
        format!("`max_tokens` is {tokens}; the Responses API takes {MIN_OUTPUT_TOKENS} or more")
    } else if let Some(temperature) = options.temperature.filter(|value| *value > 2.0) {
        format!("`temperature` is {temperature}; the Responses API takes 0 to 2")
    } else {
        let by_vendor = || serde::Deserialize::deserialize(&vendor.get("reasoning")["effort"]).ok();
        return model.map_or(Ok(()), |model| {
            let effort = options.effort.or_else(by_vendor);
            model.check(&request.model, effort, options.temperature.is_some())
        });
    };
    Err(unsupported(fault))
}

/// `strict` is always sent: without it the server turns it on, and makes every property required.
fn write_tool(json: &mut Writer<'_>, request: &Request, tool: &ToolDefinition) {
    json.typed("function").field("name", &tool.name);
    json.optional("description", Some(&tool.description).filter(|text| !text.is_empty()));
    match openai::strict_parameters(request, tool) {
        Some(schema) => json.field("parameters", schema).field("strict", true),
        None => json
            .field("parameters", openai::plain_parameters(&tool.input_schema))
            .field("strict", false),
    };
    json.end();
}
