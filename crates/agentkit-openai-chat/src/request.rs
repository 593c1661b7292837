//! Puts a request together.

use std::borrow::Cow;

use agentkit_core::{
    Error, Origin, Result, ToolChoice, ToolDefinition,
    http::{Attempt, Protocol},
    kit::{self, ModelIds, Vendor, Writer},
    provider::{OutputFormat, Request},
};
use agentkit_openai::kit as openai;
use serde_json::{Value, json};

use crate::{NAME, RESTART_FORMAT, Server, decode::Reply, messages::Encoder, options};

pub(crate) struct Completions {
    pub(crate) host: String,
    /// `None` for a server that is neither named nor recognised.
    pub(crate) server: Option<Server>,
    pub(crate) ids: ModelIds,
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
            json.object().field("role", "system").field("content", text).end().0.push(b',');
        }

        let origin = Origin::new(NAME, &self.host, &request.model);
        let restarts = rejected.is_some();
        let reasoning_from = openai::reasoning_from(request, RESTART_FORMAT, restarts);
        let fresh = Encoder::new(origin.clone(), server.clone(), reasoning_from);
        kit::check_prompt(request, |block| fresh.check(block))?;
        let messages = request.encode_messages(fresh, |_, bytes| bytes)?;
        if messages.is_empty() {
            return Err(kit::no_messages());
        }
        Ok(Attempt::new([head.into(), messages, "]}".into()], Reply::new(origin, restarts)))
    }

    fn can_recover(&self, error: &Error) -> bool {
        kit::refuses_reasoning(error)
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
