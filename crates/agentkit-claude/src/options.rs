//! Turns options into request fields, and refuses what the model is known to refuse.

use agentkit_core::{
    Effort, Result, ToolChoice,
    kit::{self, Vendor, unsupported},
    provider::Request,
};
use serde_json::{Value, json};

use crate::models::{self, Model};

const MIN_BUDGET: u32 = 1024;
const FIRST_VERSION_WITHOUT_SAMPLING: &str = "2026-10-21";

pub(crate) fn fields(
    request: &Request,
    model: Option<Model>,
    vendor: Vendor<'_>,
    version: &str,
) -> Result<Value> {
    let (name, options) = (&request.model, &request.options);
    let max_tokens = options.max_tokens.unwrap_or(models::default_max_tokens(model));
    if let Some(cap) = model.map(|model| model.output_cap).filter(|cap| max_tokens > *cap) {
        return Err(unsupported(format!("`max_tokens` is {max_tokens}; {name} takes up to {cap}")));
    }
    let mut fields = json!({ "model": name, "max_tokens": max_tokens, "stream": true });
    if let Some(thinking) = thinking(request, model, vendor, max_tokens)? {
        fields["thinking"] = thinking;
    }
    if let Some(effort) = effort(request, model)? {
        fields["output_config"] = json!({ "effort": effort });
    }
    if let Some(stops) = options.stop_sequences.as_ref().filter(|stops| !stops.is_empty()) {
        fields["stop_sequences"] = json!(stops);
    }
    let thinking = fields["thinking"]["type"].as_str().or(vendor.get("thinking")["type"].as_str());
    let (thinks, has_budget) =
        (thinking.is_some_and(|kind| kind != "disabled"), thinking == Some("enabled"));
    if let Some(temperature) = options.temperature {
        check_temperature(name, model, temperature, thinks, version)?;
        fields["temperature"] = temperature.into();
    }
    if let Some(choice) = kit::tool_choice(request, vendor)? {
        fields["tool_choice"] = tool_choice(name, model, choice, has_budget)?;
    }
    Ok(fields)
}

fn thinking(
    request: &Request,
    model: Option<Model>,
    vendor: Vendor<'_>,
    max_tokens: u32,
) -> Result<Option<Value>> {
    let name = &request.model;
    let fault = match (request.options.budget_tokens, request.options.effort) {
        (Some(_), Some(Effort::None)) => {
            "`budget_tokens` asks for thinking and `effort` none forbids it; unset one".into()
        }
        (Some(_), _) if model.is_some_and(|model| !model.budget) => {
            format!("{name} takes no `budget_tokens`; set `effort` instead")
        }
        (Some(budget), _) if !(MIN_BUDGET..max_tokens).contains(&budget) => format!(
            "`budget_tokens` is {budget}; it must be at least {MIN_BUDGET}, and below `max_tokens` \
             ({max_tokens})"
        ),
        (Some(budget), _) => {
            return Ok(Some(json!({ "type": "enabled", "budget_tokens": budget })));
        }
        (None, Some(Effort::None)) if model.is_some_and(|model| !model.can_stop_thinking) => {
            format!("{name} always thinks, so `effort` cannot be none; the least is low")
        }
        (None, Some(Effort::None)) => return Ok(Some(json!({ "type": "disabled" }))),
        (None, effort) => {
            // On these models an effort alone would bring no reasoning.
            let asleep = model.is_some_and(|model| model.adaptive && !model.thinks_by_default);
            let wake = asleep && effort.is_some() && vendor.get("thinking")["type"].is_null();
            return Ok(wake.then(|| json!({ "type": "adaptive" })));
        }
    };
    Err(unsupported(fault))
}

fn effort(request: &Request, model: Option<Model>) -> Result<Option<Effort>> {
    let Some(effort) = request.options.effort.filter(|effort| *effort != Effort::None) else {
        return Ok(None);
    };
    let cure = match model.map(|model| model.efforts) {
        Some([]) => "set `budget_tokens` instead".into(),
        Some(levels) if !levels.contains(&effort) => {
            let levels: Vec<_> = levels.iter().map(|level| level.as_str()).collect();
            format!("use one of {}", levels.join(", "))
        }
        None if effort == Effort::Minimal => "the least is low".into(),
        _ => return Ok(Some(effort)),
    };
    Err(unsupported(format!("{} has no `effort` {}; {cure}", request.model, effort.as_str())))
}

fn check_temperature(
    name: &str,
    model: Option<Model>,
    temperature: f64,
    thinks: bool,
    version: &str,
) -> Result<()> {
    let fault = match model {
        _ if version >= FIRST_VERSION_WITHOUT_SAMPLING => {
            format!("API version {version} takes no `temperature`; unset it, or use 2023-06-01")
        }
        _ if temperature > 1.0 => {
            format!("`temperature` is {temperature}; the Messages API takes 0 to 1")
        }
        _ if temperature == 1.0 => return Ok(()),
        Some(model) if !model.temperature => {
            format!("{name} takes no `temperature` but the default; unset it")
        }
        Some(_) if thinks => {
            format!("{name} takes no `temperature` while it thinks; unset it, or the thinking")
        }
        _ => return Ok(()),
    };
    Err(unsupported(fault))
}

fn tool_choice(
    name: &str,
    model: Option<Model>,
    choice: &ToolChoice,
    has_budget: bool,
) -> Result<Value> {
    let forced = match choice {
        ToolChoice::Auto => return Ok(json!({ "type": "auto" })),
        ToolChoice::None => return Ok(json!({ "type": "none" })),
        ToolChoice::Required => json!({ "type": "any" }),
        ToolChoice::Tool(tool) => json!({ "type": "tool", "name": tool }),
        other => return Err(unsupported(format!("`tool_choice` {other:?} is not supported"))),
    };
    match model {
        Some(model) if !model.forced_choice => Err(unsupported(format!(
            "{name} takes no forced `tool_choice`; use auto, and ask for the call in the prompt"
        ))),
        Some(_) if has_budget => Err(unsupported(format!(
            "{name} takes no forced `tool_choice` together with `budget_tokens`; unset one"
        ))),
        _ => Ok(forced),
    }
}
