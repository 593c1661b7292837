//! A model of the vendors' prompt caches. Nothing expires, and a token is four bytes of JSON.
//!
//! Both vendors cache prefixes of the tools, the instructions and the messages, in that order.
//! Claude writes only the prefixes that end at a mark, and looks for one only near a mark. OpenAI
//! writes every prefix, and finds it only under the same routing key.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Result, ensure};
use common::Backend;
use serde_json::{Value, json};

const BYTES_PER_TOKEN: usize = 4;
const MIN_CACHED_TOKENS: usize = 1024;
const MAX_MARKS: usize = 4;
/// How many blocks Claude checks for each mark, the marked one included.
const LOOK_BACK: usize = 20;

/// A prompt up to the end of one of its blocks.
#[derive(Clone, Copy)]
struct Prefix {
    hash: u64,
    tokens: usize,
    is_marked: bool,
}

#[derive(Default)]
pub struct Prompt {
    prefixes: Vec<Prefix>,
    hasher: DefaultHasher,
    pub tools: usize,
    pub results: usize,
}

impl Prompt {
    pub fn read(backend: Backend, mut request: Value) -> Result<Self> {
        let mut prompt = Self::default();
        prompt.depend_on(&request, &["model", "prompt_cache_key"]);
        let tools = blocks(request["tools"].take());
        prompt.tools = tools.len();
        prompt.extend(tools);
        match backend {
            Backend::Claude => prompt.read_claude(request)?,
            Backend::Openai => {
                prompt.extend(blocks(request["instructions"].take()));
                prompt.extend(blocks(request["input"].take()));
            }
            Backend::OpenaiChat => prompt.extend(blocks(request["messages"].take())),
        }
        if backend != Backend::Claude {
            prompt.prefixes.iter_mut().for_each(|prefix| prefix.is_marked = true);
        }
        Ok(prompt)
    }

    fn read_claude(&mut self, mut request: Value) -> Result<()> {
        self.extend(blocks(request["system"].take()));
        self.depend_on(&request, &["tool_choice", "thinking", "output_config"]);
        for mut message in blocks(request["messages"].take()) {
            self.depend_on(&message, &["role"]);
            self.extend(blocks(message["content"].take()));
        }
        if let Some(last) = self.prefixes.last_mut() {
            last.is_marked |= !request["cache_control"].is_null();
        }
        let marks = self.prefixes.iter().filter(|prefix| prefix.is_marked).count();
        ensure!(marks <= MAX_MARKS, "the request has {marks} cache marks");
        Ok(())
    }

    /// Makes every longer prefix depend on these fields, which are not billed.
    fn depend_on(&mut self, object: &Value, fields: &[&str]) {
        fields.iter().for_each(|field| object[field].to_string().hash(&mut self.hasher));
    }

    fn extend(&mut self, blocks: Vec<Value>) {
        for mut block in blocks {
            let mark = block.as_object_mut().and_then(|block| block.shift_remove("cache_control"));
            let kind = block["type"].as_str().or(block["role"].as_str());
            self.results +=
                usize::from(matches!(kind, Some("tool_result" | "function_call_output" | "tool")));
            let text = block.to_string();
            text.hash(&mut self.hasher);
            self.prefixes.push(Prefix {
                hash: self.hasher.finish(),
                tokens: self.tokens() + text.len().div_ceil(BYTES_PER_TOKEN),
                is_marked: mark.is_some_and(|mark| !mark.is_null()),
            });
        }
    }

    pub fn tokens(&self) -> usize {
        self.prefixes.last().map_or(0, |prefix| prefix.tokens)
    }
}

/// A list, where a string stands for one block of text.
fn blocks(value: Value) -> Vec<Value> {
    match value {
        Value::Array(blocks) => blocks,
        Value::String(text) => vec![json!({"type": "text", "text": text})],
        _ => Vec::new(),
    }
}

/// How a prompt's tokens are billed.
#[derive(PartialEq, Debug)]
pub struct Tokens {
    pub read: usize,
    pub written: usize,
    pub plain: usize,
}

impl Tokens {
    /// In tokens at the plain price. The multiples are those of Claude's five-minute cache, and
    /// are used for OpenAI too.
    pub fn price(&self) -> f64 {
        0.1 * self.read as f64 + 1.25 * self.written as f64 + self.plain as f64
    }
}

#[derive(Default)]
pub struct Cache(HashSet<u64>);

impl Cache {
    pub fn send(&mut self, prompt: &Prompt) -> Tokens {
        let marks: Vec<_> = (prompt.prefixes.iter().enumerate())
            .filter(|(_, prefix)| prefix.is_marked && prefix.tokens >= MIN_CACHED_TOKENS)
            .collect();
        let searched =
            marks.iter().flat_map(|(at, _)| prompt.prefixes[..=*at].iter().rev().take(LOOK_BACK));
        let found = searched.filter(|prefix| self.0.contains(&prefix.hash));
        let read = found.map(|prefix| prefix.tokens).max().unwrap_or(0);
        let cached = marks.last().map_or(0, |(_, prefix)| prefix.tokens);
        self.0.extend(marks.iter().map(|(_, prefix)| prefix.hash));
        Tokens { read, written: cached - read, plain: prompt.tokens() - cached }
    }
}
