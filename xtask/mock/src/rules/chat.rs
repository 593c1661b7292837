//! The rules of Chat Completions, and of the servers that speak a dialect of it.

use serde_json::Value;

use super::openai::{self, Model, no_unknown};
use super::{Dialect, Verdict, among, has};
use crate::request::{Request, list, string};
use crate::seal::open;

const FIELDS: &str = "model messages stream max_tokens stop temperature top_p tools tool_choice \
    parallel_tool_calls response_format reasoning_effort prompt_cache_key frequency_penalty \
    presence_penalty n metadata";
const OPENAI_FIELDS: &str = "max_completion_tokens seed stream_options prompt_cache_options store \
    logprobs top_logprobs service_tier user verbosity web_search_options";

pub(super) fn check(request: &Request, dialect: Dialect) -> Verdict {
    let body = &request.json;
    openai::settings(request, &body["reasoning_effort"])?;
    let tools = list(&body["tools"]);
    for tool in tools {
        openai::declaration(&tool["function"], "parameters")?;
    }
    if body["response_format"]["type"] == "json_schema" {
        openai::declaration(&body["response_format"]["json_schema"], "schema")?;
    }
    for key in ["tools", "tool_choice", "parallel_tool_calls"] {
        require!(
            37,
            !has(body, key) || !tools.is_empty(),
            "'{key}' is only allowed when tools are specified."
        );
    }
    require!(
        37,
        !has(body, "stream_options") || body["stream"] == true,
        "'stream_options' is only allowed when 'stream' is enabled."
    );
    require!(37, !request.messages().is_empty(), "Invalid 'messages': empty array.");
    for (index, each) in request.messages().iter().enumerate() {
        message(each, index, request.model(), dialect)?;
    }
    pairs(request.messages(), dialect)?;
    match dialect {
        Dialect::OpenAi => Model::of(request).map_or(Ok(()), |model| openai_model(body, model)),
        Dialect::DeepSeek => deepseek(request),
        Dialect::Gemini => gemini(request),
        Dialect::Mistral => mistral(request),
        Dialect::Groq | Dialect::Ollama => Ok(()),
    }
}

fn message(message: &Value, index: usize, model: &str, dialect: Dialect) -> Verdict {
    let (role, content) = (string(&message["role"]), &message["content"]);
    let kinds = match (role, dialect) {
        ("user", Dialect::DeepSeek) if model == "deepseek-flash" => "text image_url",
        (_, Dialect::DeepSeek) => "text",
        ("user", Dialect::Mistral) => "text image_url document_url",
        ("user", Dialect::Gemini | Dialect::Groq) => "text image_url",
        ("user", _) => "text image_url file",
        ("assistant", Dialect::Mistral) => "text thinking",
        ("assistant", _) => "text refusal",
        _ => "text",
    };
    let known = among(role, "system user assistant tool")
        || (role == "developer" && dialect == Dialect::OpenAi);
    require!(37, known, "Invalid value: '{role}' at 'messages[{index}].role'.");
    for part in list(content) {
        let kind = string(&part["type"]);
        require!(
            37,
            among(kind, kinds),
            "messages[{index}]: unknown variant `{kind}`, expected one of: {kinds}"
        );
        openai::file(&part["file"])?;
        openai::image(&part["image_url"]["url"])?;
    }
    let calls = list(&message["tool_calls"]);
    require!(
        37,
        !has(message, "tool_calls") || !calls.is_empty(),
        "Invalid 'messages[{index}].tool_calls': empty array."
    );
    require!(
        37,
        content.is_string()
            || !list(content).is_empty()
            || !calls.is_empty()
            || has(message, "refusal"),
        "Invalid value for 'messages[{index}].content': expected a string, got {content}."
    );
    for call in calls {
        require!(
            37,
            call["function"]["arguments"].is_string(),
            "Invalid type for 'messages[{index}].tool_calls[].function.arguments'."
        );
        require!(
            30,
            super::is_name(string(&call["function"]["name"]), 128),
            "Invalid 'messages[{index}].tool_calls[].function.name'."
        );
    }
    Ok(())
}

fn pairs(messages: &[Value], dialect: Dialect) -> Verdict {
    const UNANSWERED: &str = "An assistant message with 'tool_calls' must be followed by tool \
        messages responding to each 'tool_call_id'";
    let longest = if dialect == Dialect::OpenAi { 40 } else { usize::MAX };
    let mut awaited: Vec<&str> = Vec::new();
    for message in messages {
        if message["role"] == "tool" {
            let id = string(&message["tool_call_id"]);
            require!(
                36,
                awaited.contains(&id),
                "Messages with role 'tool' must be a response to a preceding \
                 message with 'tool_calls': {id}"
            );
            awaited.retain(|each| *each != id);
            continue;
        }
        require!(36, awaited.is_empty(), "{UNANSWERED}: {awaited:?}");
        awaited = list(&message["tool_calls"]).iter().map(|call| string(&call["id"])).collect();
        for id in &awaited {
            require!(
                36,
                (1..=longest).contains(&id.len()),
                "Invalid tool call id '{id}': wrong length."
            );
        }
    }
    require!(36, awaited.is_empty(), "{UNANSWERED}: {awaited:?}");
    Ok(())
}

fn openai_model(body: &Value, model: Model) -> Verdict {
    no_unknown(body, &format!("{FIELDS} {OPENAI_FIELDS}"), "")?;
    require!(
        33,
        body["reasoning_effort"] != "max",
        "Unsupported value: 'max' is not supported here."
    );
    require!(
        34,
        !(has(body, "tools")
            && model.tools_exclude_reasoning
            && model.reasons(&body["reasoning_effort"])),
        "Function tools with reasoning_effort are not supported for this model."
    );
    require!(
        35,
        !has(body, "max_tokens") || model.efforts.is_empty(),
        "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    );
    Ok(())
}

/// The assistant messages with calls since the user last spoke.
fn open_steps(request: &Request) -> impl Iterator<Item = &Value> {
    let turn = request.messages().iter().rev().take_while(|message| message["role"] != "user");
    turn.filter(|message| has(message, "tool_calls"))
}

fn deepseek(request: &Request) -> Verdict {
    let body = &request.json;
    require!(
        38,
        body["response_format"]["type"] != "json_schema",
        "This response_format type is unavailable now"
    );
    if body["thinking"]["type"] == "disabled" {
        return Ok(());
    }
    require!(38, !request.forces_tool(), "Thinking mode does not support this tool_choice");
    require!(
        38,
        open_steps(request).all(|step| step["reasoning_content"].is_string()),
        "The `reasoning_content` in the thinking mode must be passed back to the API."
    );
    Ok(())
}

fn signature(call: &Value) -> Option<&str> {
    call["extra_content"]["google"]["thought_signature"].as_str()
}

fn gemini(request: &Request) -> Verdict {
    require!(
        39,
        open_steps(request).all(|step| signature(&step["tool_calls"][0]).is_some()),
        "Function call is missing a thought_signature in functionCall parts."
    );
    Ok(())
}

fn mistral(request: &Request) -> Verdict {
    let body = &request.json;
    no_unknown(body, &format!("{FIELDS} random_seed safe_prompt prompt_mode"), "")?;
    require!(
        40,
        !(has(body, "response_format") && request.forces_tool()),
        "A response format cannot go with a forced tool choice."
    );
    let mut previous = "";
    for message in request.messages() {
        no_unknown(message, "role content tool_calls tool_call_id name prefix", "messages[].")?;
        let role = string(&message["role"]);
        // A recording shows a Ministral model taking this order.
        require!(
            40,
            (previous, role) != ("tool", "user") || request.model().starts_with("ministral"),
            "Unexpected role 'user' after role 'tool'"
        );
        previous = role;
        for call in list(&message["tool_calls"]) {
            no_unknown(call, "id type function index", "messages[].tool_calls[].")?;
            let id = string(&call["id"]);
            let fits = id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
            require!(
                40,
                fits,
                "Tool call id was {id} but must be a-z, A-Z, 0-9, with a length of 9."
            );
        }
    }
    Ok(())
}

pub(super) fn verify(request: &Request, dialect: Dialect) -> Verdict {
    for call in request.messages().iter().flat_map(|message| list(&message["tool_calls"])) {
        let Some(signature) = signature(call) else { continue };
        let genuine =
            signature == "skip_thought_signature_validator" || open(signature, "").is_some();
        require!(39, dialect == Dialect::Gemini && genuine, "Corrupted thought signature.");
    }
    Ok(())
}
