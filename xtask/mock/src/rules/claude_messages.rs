//! Claude's rules for messages and their blocks.

use std::collections::HashSet;

use serde_json::Value;

use super::claude::{Model, is_new_version, no_extras};
use super::{Verdict, among, has, is_name};
use crate::request::{Request, list, string};
use crate::seal::{blocks, is_thinking};

/// Neighbouring messages of one role, which the server takes as one.
struct Turn<'a> {
    index: usize,
    role: &'a str,
    blocks: Vec<&'a Value>,
}

impl Turn<'_> {
    /// The value of `key` in each block whose type passes `wanted`.
    fn ids(&self, wanted: impl Fn(&str) -> bool, key: &str) -> Vec<&str> {
        let blocks = self.blocks.iter().filter(|block| wanted(string(&block["type"])));
        blocks.map(|block| string(&block[key])).collect()
    }
}

pub(super) fn check(request: &Request) -> Verdict {
    let messages = request.messages();
    let contents: Vec<_> = messages.iter().map(|message| blocks(&message["content"])).collect();
    for (index, each) in list(&request.json["system"]).iter().enumerate() {
        block(request, "system", each, &format!("system.{index}"))?;
    }
    let mut turns: Vec<Turn> = Vec::new();
    for (index, (message, content)) in messages.iter().zip(&contents).enumerate() {
        let role = string(&message["role"]);
        let next = messages.get(index + 1);
        no_extras(message, "role content", &format!("messages.{index}."))?;
        let system_fits = next.is_none_or(|next| next["role"] == "assistant")
            && Model::of(request).is_none_or(|model| model.version >= 48)
            && turns.last().is_some_and(|turn| turn.role == "user");
        require!(
            18,
            among(role, "user assistant") || (role == "system" && system_fits),
            "messages.{index}: Unexpected role \"{role}\""
        );
        require!(
            9,
            !content.is_empty() || (role == "assistant" && next.is_none()),
            "messages.{index}: all messages must have non-empty content"
        );
        let declined = content.iter().rposition(|block| block["type"] == "fallback").unwrap_or(0);
        require!(
            42,
            !content[..declined]
                .iter()
                .any(|block| is_thinking(block) || block["type"] == "tool_use"),
            "messages.{index}: thinking and `tool_use` blocks cannot precede a `fallback` block"
        );
        for (position, each) in content.iter().enumerate() {
            block(request, role, each, &format!("messages.{index}.content.{position}"))?;
        }
        match turns.last_mut().filter(|turn| turn.role == role) {
            Some(turn) => turn.blocks.extend(content.iter()),
            None => turns.push(Turn { index, role, blocks: content.iter().collect() }),
        }
    }
    pairs(&turns)?;
    ending(request, &turns)
}

fn block(request: &Request, role: &str, block: &Value, path: &str) -> Verdict {
    let kind = string(&block["type"]);
    let (fields, roles) = match kind {
        "text" => ("text citations", "user assistant system"),
        "image" => ("source", "user"),
        "document" => ("source title context citations", "user assistant"),
        "tool_use" => ("id name input caller", "assistant"),
        "tool_result" => ("tool_use_id content is_error", "user"),
        "tool_addition" => ("tool", "system"),
        "tool_reference" => ("tool_name", "user"),
        "thinking" => ("thinking signature", "assistant"),
        "redacted_thinking" => ("data", "assistant"),
        "server_tool_use" | "mcp_tool_use" | "search_result" | "compaction" | "fallback" => {
            return Ok(());
        }
        _ => {
            require!(
                2,
                kind.ends_with("_tool_result"),
                "{path}: Input tag '{kind}' is not expected"
            );
            return Ok(());
        }
    };
    no_extras(block, &format!("type cache_control {fields}"), &format!("{path}."))?;
    require!(2, among(role, roles), "{path}: `{kind}` blocks cannot be in `{role}` messages");
    match kind {
        "text" => {
            let blank = string(&block["text"]).trim().is_empty();
            require!(9, !blank, "{path}: text content blocks must be non-empty");
            let cited = role == "user" && !list(&block["citations"]).is_empty();
            require!(14, !(cited && is_new_version(request)), "{path}: user text has citations");
        }
        "document" => {
            require!(
                14,
                role == "user" || !is_new_version(request),
                "{path}: an assistant's document"
            );
            let formatted = has(&request.json["output_config"], "format");
            let cited = block["citations"]["enabled"] == true;
            require!(
                17,
                !(cited && formatted),
                "{path}: citations cannot go with output_config.format"
            );
        }
        "tool_use" => {
            require!(
                5,
                is_name(string(&block["id"]), usize::MAX),
                "{path}.tool_use.id: String should match pattern"
            );
            require!(
                5,
                block["input"].is_object(),
                "{path}.tool_use.input: Input should be a valid dictionary"
            );
            require!(
                6,
                !string(&block["name"]).is_empty(),
                "{path}.tool_use.name: String is too short"
            );
        }
        "tool_result" => {
            let content = &block["content"];
            if block["is_error"] == true {
                let empty = string(content).is_empty() && list(content).is_empty();
                require!(
                    8,
                    !empty,
                    "{path}.tool_result: content cannot be empty if `is_error` is true"
                );
                let text = list(content).iter().all(|inner| inner["type"] == "text");
                require!(
                    8,
                    text,
                    "{path}.tool_result: all content must be type `text` if `is_error` is true"
                );
            }
            let references = list(content).iter().filter(|inner| inner["type"] == "tool_reference");
            require!(
                43,
                [0, list(content).len()].contains(&references.count()),
                "{path}.tool_result: tool references cannot be mixed with other content"
            );
            for inner in list(content) {
                self::block(request, role, inner, &format!("{path}.tool_result.content"))?;
            }
        }
        "thinking" => {
            require!(
                11,
                !string(&block["signature"]).is_empty(),
                "{path}.thinking.signature: Field required"
            );
        }
        _ => {}
    }
    Ok(())
}

fn pairs(turns: &[Turn]) -> Verdict {
    let mut seen = HashSet::new();
    let mut awaited: Vec<&str> = Vec::new();
    let mut server_calls: Vec<&str> = Vec::new();
    for (position, turn) in turns.iter().enumerate() {
        let index = turn.index;
        let leading = turn.blocks.iter().take_while(|block| block["type"] == "tool_result");
        let leading: Vec<_> = leading.map(|block| string(&block["tool_use_id"])).collect();
        if let Some(id) = awaited.iter().find(|id| !leading.contains(id)) {
            return unanswered(index, id);
        }
        for id in turn.ids(|kind| kind == "tool_result", "tool_use_id") {
            require!(
                4,
                awaited.contains(&id),
                "messages.{index}: unexpected `tool_use_id` found in `tool_result` blocks: {id}"
            );
            awaited.retain(|each| *each != id);
        }
        awaited = turn.ids(|kind| kind == "tool_use", "id");
        for id in &awaited {
            require!(5, seen.insert(*id), "messages.{index}: `tool_use` ids must be unique");
        }

        server_calls.extend(turn.ids(|kind| kind.ends_with("_tool_use"), "id"));
        for id in turn.ids(|kind| kind.ends_with("_tool_result"), "tool_use_id") {
            require!(
                4,
                server_calls.contains(&id),
                "messages.{index}: unexpected `tool_use_id` found in a server tool result: {id}"
            );
            server_calls.retain(|each| *each != id);
        }
        // A server tool may still be running when the turn pauses or waits for a client's tool.
        let over = turn.role == "assistant" && awaited.is_empty() && position + 1 < turns.len();
        require!(
            4,
            !over || server_calls.is_empty(),
            "messages.{index}: a server tool use was found without its result block"
        );
    }
    awaited.first().map_or(Ok(()), |id| unanswered(turns.last().map_or(0, |turn| turn.index), id))
}

fn unanswered(index: usize, id: &str) -> Verdict {
    let message = "`tool_use` ids were found without `tool_result` blocks immediately after";
    Err(super::Violation::new(3, format!("messages.{index}: {message}: {id}")))
}

fn ending(request: &Request, turns: &[Turn]) -> Verdict {
    let Some(last) = turns.last() else { return Ok(()) };
    let resumes = |kind: &str| kind.ends_with("_tool_use") || kind == "compaction";
    if last.role == "assistant" && last.ids(resumes, "id").is_empty() {
        let old = Model::of(request).is_some_and(|model| model.version < 46);
        require!(10, old, "This model does not support assistant message prefill.");
        let text = last.blocks.last().map_or("", |block| string(&block["text"]));
        require!(
            10,
            text.trim_end() == text,
            "final assistant content cannot end with trailing whitespace"
        );
        require!(
            17,
            !has(&request.json["output_config"], "format"),
            "prefill cannot go with output_config.format"
        );
    }
    // The open tool turn is all that follows the last user message without results.
    let is_prompt = |turn: &Turn| {
        turn.role == "user" && turn.blocks.iter().any(|block| block["type"] != "tool_result")
    };
    let opening = turns.get(turns.iter().rposition(is_prompt).map_or(0, |prompt| prompt + 1));
    if let Some(turn) = opening.filter(|_| last.role == "user") {
        require!(
            11,
            request.json["thinking"]["type"] != "enabled"
                || turn.blocks.first().is_some_and(|block| is_thinking(block)),
            "messages.{}.content.0.type: When `thinking` is enabled, a final `assistant` message \
             must start with a thinking block",
            turn.index
        );
    }
    Ok(())
}
