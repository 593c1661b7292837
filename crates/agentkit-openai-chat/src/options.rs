//! Turns options into request fields, and refuses what the server or model is known to refuse.

use agentkit_core::{
    Effort, Result, ToolChoice,
    kit::{Vendor, unsupported},
    provider::Request,
};
use agentkit_openai::kit::{self as openai, Model};
use serde_json::{Value, json};

use crate::{
    DEFAULT_MODEL,
    server::{Reasoning, Server},
};

const MAX_OPENAI_STOPS: usize = 4;

/// `id` is the vendor's for the model. `choice` and `has_tools` describe the tools as they are sent.
pub(crate) fn fields(
    request: &Request,
    id: &str,
    server: &Server,
    vendor: Vendor<'_>,
    choice: Option<&ToolChoice>,
    has_tools: bool,
) -> Result<Value> {
    let (options, model) = (&request.options, Model::find(id));
    let mut fields = json!({ "model": request.model, "stream": true });
    if server.stream_options {
        fields["stream_options"] = json!({ "include_usage": true });
    }
    if let Some(tokens) = options.max_tokens {
        let name =
            if server.max_completion_tokens { "max_completion_tokens" } else { "max_tokens" };
        fields[name] = tokens.into();
    }
    if let Some(temperature) = options.temperature {
        if temperature > 2.0 {
            let message = format!("`temperature` is {temperature}; Chat Completions takes 0 to 2");
            return Err(unsupported(message));
        }
        fields["temperature"] = temperature.into();
    }
    if let Some(stops) = options.stop_sequences.as_ref().filter(|stops| !stops.is_empty()) {
        check_stops(id, model, stops.len())?;
        fields["stop"] = json!(stops);
    }
    let effort = match model {
        Some(model) => known_effort(request, model, vendor, has_tools)?,
        None => options.effort,
    };
    let lacks_max = !server.max_effort || openai::is_own_model(id);
    let effort =
        effort.map(|asked| if asked == Effort::Max && lacks_max { Effort::XHigh } else { asked });
    reasoning(&mut fields, server, effort, options.budget_tokens)?;
    if let Some(choice) = choice {
        let stopped = [&fields["thinking"], vendor.get("thinking")];
        let thinks = server.reasoning == Reasoning::Switched
            && stopped.iter().all(|thinking| thinking["type"] != "disabled");
        fields["tool_choice"] = tool_choice(server, choice, thinks)?;
    }
    Ok(fields)
}

fn check_stops(name: &str, model: Option<Model>, count: usize) -> Result<()> {
    if model.is_some_and(|model| !model.stop_sequences) {
        return Err(unsupported(format!("{name} takes no `stop_sequences`; unset them")));
    }
    if count > MAX_OPENAI_STOPS && openai::is_own_model(name) {
        let message =
            format!("{name} takes up to {MAX_OPENAI_STOPS} `stop_sequences`, not {count}");
        return Err(unsupported(message));
    }
    Ok(())
}

/// The effort to send to one of OpenAI's models, most of which call tools here only without
/// reasoning.
fn known_effort(
    request: &Request,
    model: Model,
    vendor: Vendor<'_>,
    has_tools: bool,
) -> Result<Option<Effort>> {
    let (name, own) = (&request.model, request.options.effort);
    let by_vendor = vendor.get("reasoning_effort");
    let asked = own.or_else(|| serde::Deserialize::deserialize(by_vendor).ok().flatten());
    let must_not_reason = has_tools && !model.tools_while_reasoning;
    let can_stop = model.efforts.contains(&Effort::None);
    if must_not_reason && (!can_stop || asked.is_some_and(|effort| effort != Effort::None)) {
        let other_way = if can_stop { "unset `effort`" } else { "choose gpt-6.1-terra" };
        return Err(unsupported(format!(
            "{name} cannot call tools while it reasons on Chat Completions; use the `openai` \
             backend, or {other_way}"
        )));
    }
    let stops = (must_not_reason || name == DEFAULT_MODEL) && model.reasons_by_default;
    let default = (stops && by_vendor.is_null()).then_some(Effort::None);
    model.check(name, asked.or(default), request.options.temperature.is_some())?;
    Ok(own.or(default).filter(|_| model.can_reason()))
}

fn reasoning(
    fields: &mut Value,
    server: &Server,
    effort: Option<Effort>,
    budget: Option<u32>,
) -> Result<()> {
    match (server.reasoning, effort, budget) {
        (_, None, None) => {}
        (Reasoning::Object, None, Some(tokens)) => {
            fields["reasoning"] = json!({ "max_tokens": tokens });
        }
        (Reasoning::Object, Some(_), Some(_)) => {
            return Err(unsupported("this server takes `effort` or `budget_tokens`; unset one"));
        }
        (_, _, Some(_)) => {
            return Err(unsupported("this server takes no `budget_tokens`; set `effort` instead"));
        }
        (Reasoning::Object, Some(effort), None) => {
            fields["reasoning"] = json!({ "effort": effort })
        }
        (Reasoning::Switched, Some(Effort::None), None) => {
            fields["thinking"] = json!({ "type": "disabled" });
        }
        (_, Some(effort), None) => fields["reasoning_effort"] = json!(effort),
    }
    Ok(())
}

fn tool_choice(server: &Server, choice: &ToolChoice, thinks: bool) -> Result<Value> {
    match choice {
        ToolChoice::Required | ToolChoice::Tool(_) if !server.forced_tool_choice => {
            Err(unsupported(
                "this server ignores a forced `tool_choice`; use auto, and ask for the call in the \
             prompt",
            ))
        }
        ToolChoice::Required | ToolChoice::Tool(_) if thinks => Err(unsupported(
            "this server takes no forced `tool_choice` while the model thinks; set `effort` to \
             none, or use auto",
        )),
        ToolChoice::Tool(name) if server.named_tool_choice => {
            Ok(json!({ "type": "function", "function": { "name": name } }))
        }
        ToolChoice::Required | ToolChoice::Tool(_) => Ok(server.required_choice.as_ref().into()),
        mode => Ok(json!(mode)),
    }
}
