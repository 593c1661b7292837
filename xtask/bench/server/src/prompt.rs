//! A request as the vendors' prompt caches see it: a row of blocks, some with a mark at their end.
//!
//! The tools come first, then the output format, the instructions and the messages.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use anyhow::{Result, ensure};
use common::Backend;
use serde_json::Value;

/// Both are fitted to the sizes that Claude reported for the traces of `bill-real`.
const BYTES_PER_TOKEN: usize = 3;
const TOKENS_PER_BLOCK: usize = 10;
const MAX_MARKS: usize = 4;
/// Fields that tell blocks apart, and are not billed.
const IDS: [&str; 5] = ["id", "call_id", "tool_use_id", "tool_call_id", "status"];

/// How long a prefix stays cached after its last use, and the price of writing it.
#[derive(Clone, Copy)]
pub struct Lifetime {
    pub time: Duration,
    pub price: f64,
}

impl Lifetime {
    /// `ttl` is the request's word for it, or null.
    pub fn named(backend: Backend, ttl: &Value) -> Self {
        let (minutes, price) = match (backend, ttl.as_str()) {
            (Backend::Claude, Some("1h")) => (60, 2.0),
            (Backend::Claude, _) => (5, 1.25),
            (_, Some("12h")) => (720, 2.5),
            _ => (30, 1.25),
        };
        Self { time: Duration::from_mins(minutes), price }
    }
}

/// A prompt up to the end of one of its blocks.
#[derive(Clone, Copy)]
pub struct Prefix {
    pub hash: u64,
    pub tokens: usize,
    pub mark: Option<Lifetime>,
}

pub struct Prompt {
    pub backend: Backend,
    pub prefixes: Vec<Prefix>,
    /// OpenAI keeps a cache for each `prompt_cache_key`.
    pub key: String,
    pub has_tools: bool,
    /// Each tool result's call id and text.
    pub results: Vec<(String, String)>,
    hasher: DefaultHasher,
    /// OpenAI has one lifetime for all of a request's marks.
    lifetime: Lifetime,
    /// Claude's tools that are outside the prompt until a block refers to them.
    deferred: HashMap<String, String>,
}

/// What [`Prompt::visit`] finds in a block.
#[derive(Default)]
struct Block {
    text: String,
    mark: Option<Lifetime>,
}

impl Prompt {
    pub fn read(backend: Backend, request: &Value) -> Result<Self> {
        let mut prompt = Self {
            backend,
            prefixes: Vec::new(),
            key: request["prompt_cache_key"].to_string(),
            has_tools: !list(&request["tools"]).is_empty(),
            results: Vec::new(),
            hasher: DefaultHasher::new(),
            lifetime: Lifetime::named(backend, &request["prompt_cache_options"]["ttl"]),
            deferred: HashMap::new(),
        };
        prompt.depend_on(&request["model"]);
        list(&request["tools"]).iter().for_each(|tool| prompt.add_definition(tool));
        let formats = [&request["output_config"], &request["text"]].map(|holder| &holder["format"]);
        for format in formats.into_iter().chain([&request["response_format"]]).flat_map(list) {
            prompt.add_definition(format);
        }
        match backend {
            Backend::Claude => prompt.read_claude(request)?,
            Backend::Openai => prompt.read_openai(request, "input"),
            Backend::OpenaiChat => prompt.read_openai(request, "messages"),
        }
        Ok(prompt)
    }

    pub fn tokens(&self) -> usize {
        self.prefixes.last().map_or(0, |prefix| prefix.tokens)
    }

    fn read_claude(&mut self, request: &Value) -> Result<()> {
        list(&request["system"]).iter().for_each(|block| self.add(block));
        for setting in [&request["tool_choice"], &request["thinking"]] {
            self.depend_on(setting);
        }
        self.depend_on(&request["output_config"]["effort"]);
        list(&request["messages"]).iter().for_each(|message| self.add_message(message));
        if let (Some(last), Some(mark)) = (self.prefixes.last_mut(), request.get("cache_control")) {
            last.mark = Some(Lifetime::named(Backend::Claude, &mark["ttl"]));
        }
        let marks = self.prefixes.iter().filter(|prefix| prefix.mark.is_some()).count();
        ensure!(marks <= MAX_MARKS, "the request has {marks} cache marks");
        Ok(())
    }

    fn read_openai(&mut self, request: &Value, field: &str) {
        let mut implicit = None;
        for item in list(&request[field]) {
            self.add_message(item);
            let kind = item["role"].as_str().or(item["type"].as_str());
            if matches!(kind, Some("user" | "tool" | "function_call_output")) {
                implicit = self.prefixes.len().checked_sub(1);
            }
        }
        let implicit = implicit.filter(|_| request["prompt_cache_options"]["mode"] != "explicit");
        if let Some(at) = implicit {
            self.prefixes[at].mark = Some(self.lifetime);
        }
        // Only the last marks are written.
        let marked = self.prefixes.iter_mut().filter(|prefix| prefix.mark.is_some());
        marked.rev().skip(MAX_MARKS).for_each(|prefix| prefix.mark = None);
        // gpt-6.2 puts this field after the input, outside the cached prefix.
        list(&request["instructions"]).iter().for_each(|block| self.add(block));
    }

    /// Makes every longer prefix depend on `value`, which is not billed.
    fn depend_on(&mut self, value: &Value) {
        value.to_string().hash(&mut self.hasher);
    }

    fn add_definition(&mut self, definition: &Value) {
        let mut definition = definition.clone();
        let mark = definition.as_object_mut().and_then(|all| all.shift_remove("cache_control"));
        let text = definition.to_string();
        if definition["defer_loading"] == true {
            self.deferred.insert(definition["name"].to_string(), text);
        } else {
            let mark = mark.map(|mark| Lifetime::named(self.backend, &mark["ttl"]));
            self.push(Block { text, mark });
        }
    }

    fn add_message(&mut self, message: &Value) {
        self.depend_on(&message["role"]);
        if message.get("content").is_none() || message["role"] == "tool" {
            return self.add(message);
        }
        let blocks = list(&message["content"]).iter().chain(list(&message["tool_calls"]));
        blocks.for_each(|block| self.add(block));
    }

    fn add(&mut self, value: &Value) {
        let mut block = Block::default();
        self.visit(value, &mut block);
        let call = value.get("tool_use_id").or(value.get("tool_call_id"));
        let call = call.or(value.get("output").and(value.get("call_id")));
        if let Some(id) = call.and_then(Value::as_str) {
            self.results.push((id.to_owned(), block.text.clone()));
        }
        self.push(block);
    }

    /// Collects the billed text, so that a string and a list of one text part are the same.
    fn visit(&mut self, value: &Value, block: &mut Block) {
        match value {
            Value::String(text) => block.text.push_str(text),
            Value::Array(parts) => parts.iter().for_each(|part| self.visit(part, block)),
            Value::Object(fields) => {
                for (name, field) in fields.iter().filter(|(_, field)| !field.is_null()) {
                    match name.as_str() {
                        "type" | "role" => {}
                        "cache_control" => {
                            block.mark = Some(Lifetime::named(self.backend, &field["ttl"]));
                        }
                        "prompt_cache_breakpoint" => block.mark = Some(self.lifetime),
                        "input" | "tools" | "definition" => block.text += &field.to_string(),
                        "tool_name" | "name"
                            if value["type"] == "tool_reference"
                                && let Some(tool) = self.deferred.get(&field.to_string()) =>
                        {
                            block.text += tool;
                        }
                        name if IDS.contains(&name) => self.depend_on(field),
                        _ => self.visit(field, block),
                    }
                }
            }
            _ => {}
        }
    }

    fn push(&mut self, Block { text, mark }: Block) {
        text.hash(&mut self.hasher);
        let tokens = self.tokens() + TOKENS_PER_BLOCK + text.len().div_ceil(BYTES_PER_TOKEN);
        self.prefixes.push(Prefix { hash: self.hasher.finish(), tokens, mark });
    }
}

/// A list, where any other value but null stands for a list of one.
fn list(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        Value::Null => &[],
        one => std::slice::from_ref(one),
    }
}
