//! Puts a request together.

use std::borrow::Cow;

use agentkit_core::{
    Error, Origin, Result, ToolChoice, ToolDefinition,
    http::{Attempt, Protocol},
    kit::{self, ModelIds, OptionalForm, Vendor, Writer},
    provider::{OutputFormat, Request},
};
use agentkit_openai::kit::{self as openai, Encoder, Mark};
use serde_json::{Value, json};

use crate::{NAME, RESTART_FORMAT, Server, decode::Reply, messages::Messages, options};

pub(crate) struct Completions {
    pub(crate) host: String,
    /// `None` for a server that is neither named nor recognised.
    pub(crate) server: Option<Server>,
    pub(crate) ids: ModelIds,
    pub(crate) breakpoints: OptionalForm,
}

impl Protocol for Completions {
    fn prepare(&self, request: &Request, rejected: Option<&Error>) -> Result<Attempt> {
        let id = self.ids.vendor_id(&request.model);
        let mut server = self.server.clone().unwrap_or_else(|| {
            if openai::is_own_model(id) { Server::openai() } else { Server::generic() }
        });
        server.images |= server.image_models.contains(&id);
        let vendor = Vendor::of(request, NAME);
        let choice = kit::tool_choice(request, vendor)?;
        // A server that ignores the choice is given nothing else to choose.
        let offers = |name: Option<&str>| match choice.filter(|_| !server.named_tool_choice) {
            Some(ToolChoice::None) => false,
            Some(ToolChoice::Tool(chosen)) => name == Some(chosen),
            _ => true,
        };
        let tools = request.tools.iter().filter(|tool| offers(Some(&tool.name)));
        let vendor_tools = vendor.tools(request)?.iter();
        let vendor_tools = vendor_tools.filter(|tool| offers(tool["function"]["name"].as_str()));
        let has_tools = tools.clone().next().is_some() || vendor_tools.clone().next().is_some();

        let choice = choice.filter(|_| has_tools);
        let mut fields = options::fields(request, id, &server, vendor, choice, has_tools)?;
        let (mark, key_field) = caching(id, &server, vendor);
        let mark = mark.filter(|_| self.breakpoints.is_usable(request, rejected));
        mark.into_iter().for_each(|mark| mark.set_mode(&mut fields, request, vendor));
        if let Some((name, key)) = key_field.zip(request.cache_key.as_deref())
            && vendor.get(name).is_null()
        {
            fields[name] = key.into();
        }
        let mut shown = request.output.as_deref();
        if let Some(output) = shown.filter(|_| server.json_with_tools || !has_tools) {
            fields["response_format"] = response_format(request, output, &server);
            shown = shown.filter(|_| server.schema_in_instructions || !server.json_schema);
        } else if let Some(output) = shown {
            kit::log_not_strict(request, &output.name, "the server takes no format beside tools");
        }
        // Servers refuse this option in a request without tools.
        let handled: &[_] = if has_tools { &["tools"] } else { &["tools", "parallel_tool_calls"] };
        if !vendor.get("n").is_null() && vendor.get("n") != 1 {
            return Err(vendor.fault("n", "asks for several replies, but only one is read"));
        }
        let mut head = vendor.open_body(fields, handled, &["messages"])?;
        let mut json = Writer(&mut head);
        if has_tools {
            json.list("tools");
            tools.for_each(|tool| write_tool(&mut json, request, tool, &server));
            vendor_tools.fold(&mut json, Writer::value).end_list();
        }
        json.list("messages");
        if let Some(text) = kit::instructions(request, shown) {
            Mark::write_text(mark, json.object().field("role", "system"), "content", "text", &text);
            json.end().0.push(b',');
        }

        let origin = Origin::new(NAME, &self.host, &request.model);
        let restarts = rejected.is_some_and(kit::refuses_reasoning);
        let reasoning_from = openai::reasoning_from(request, RESTART_FORMAT, restarts);
        let form = Messages::new(origin.clone(), server.clone(), reasoning_from);
        kit::check_prompt(request, |block| form.check(block))?;
        let messages =
            request.encode_messages(Encoder::new(form, request, mark), |_, bytes| bytes)?;
        if messages.is_empty() {
            return Err(kit::no_messages());
        }
        Ok(Attempt::new([head.into(), messages, "]}".into()], Reply::new(origin, restarts)))
    }

    fn can_recover(&self, error: &Error) -> bool {
        kit::refuses_reasoning(error) || self.breakpoints.is_refused_by(error)
    }
}

/// The mark that the model's cache needs, and the field that takes the cache key.
fn caching(id: &str, server: &Server, vendor: Vendor<'_>) -> (Option<Mark>, Option<&'static str>) {
    if server.is_router {
        let mark = match id.trim_start_matches('~').split_once('/') {
            // Ours could break the caller's own mark, by its lifetime.
            Some(("anthropic", _)) if vendor.get("cache_control").is_null() => {
                Some(Mark::CacheControl)
            }
            Some(("openai", id)) if openai::has_breakpoints(id) => Some(Mark::Breakpoint),
            _ => None,
        };
        // It keeps a conversation on the upstream server that has its cache.
        return (mark, Some("session_id"));
    }
    match server.prompt_cache_key {
        // With breakpoints each key has a cache of its own, and sessions would share no instructions.
        true if openai::has_breakpoints(id) => (Some(Mark::Breakpoint), None),
        takes_key => (None, takes_key.then_some("prompt_cache_key")),
    }
}

fn response_format(request: &Request, output: &OutputFormat, server: &Server) -> Value {
    if !server.json_schema {
        kit::log_not_strict(request, &output.name, "the server takes no `json_schema` format");
        return json!({ "type": "json_object" });
    }
    let strict = openai::strict_schema(request, &output.name, &output.schema);
    let schema = strict.as_ref().unwrap_or(&output.schema);
    json!({
        "type": "json_schema",
        "json_schema": { "name": output.name, "strict": strict.is_some(), "schema": schema },
    })
}

fn write_tool(json: &mut Writer<'_>, request: &Request, tool: &ToolDefinition, server: &Server) {
    json.typed("function").key("function").object().field("name", &tool.name);
    json.optional("description", Some(&tool.description).filter(|text| !text.is_empty()));
    if tool.strict && !server.strict_tools {
        kit::log_not_strict(request, &tool.name, "the server takes no strict tools");
    }
    let strict = server.strict_tools.then(|| openai::strict_parameters(request, tool)).flatten();
    let is_strict = strict.is_some();
    let mut schema = strict.map_or(Cow::Borrowed(&tool.input_schema), Cow::Owned);
    if !server.schema_references {
        schema = Cow::Owned(kit::inline_references(&schema));
    }
    json.field("parameters", openai::plain_parameters(&schema));
    json.optional("strict", is_strict.then_some(true));
    json.end().end();
}
