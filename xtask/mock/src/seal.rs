//! Opaque values that the server issues and later verifies. Each holds its own proof.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value, json};

use crate::request::{Request, list, string, unmarked};

pub(crate) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// `payload` with a proof that it was issued for `subject`. The punctuation is that of base64,
/// which a client that re-encodes the value would damage.
pub(crate) fn seal(payload: &str, subject: &str) -> String {
    format!("{payload}+/{:x}==", hash((payload, subject)))
}

/// The payload, if `sealed` was issued for `subject`.
pub(crate) fn open<'a>(sealed: &'a str, subject: &str) -> Option<&'a str> {
    let (payload, _) = sealed.rsplit_once("+/")?;
    (seal(payload, subject) == sealed).then_some(payload)
}

/// The circumstances in which Claude produced a thinking block.
pub(crate) struct Binding {
    /// Names this block.
    pub(crate) id: u64,
    pub(crate) model: u64,
    pub(crate) prefix: Prefix,
    /// Whether other content stood between this block and earlier thinking of the same reply.
    pub(crate) apart: bool,
}

impl Binding {
    pub(crate) fn sign(&self, thinking: &str) -> String {
        let Prefix { content, thoughts, last_thought } = self.prefix;
        let fields = [self.id, self.model, content, thoughts, last_thought, self.apart.into()];
        seal(&fields.map(|field| format!("{field:x}")).join("/"), thinking)
    }

    /// Reads a `thinking` or `redacted_thinking` block, unless it was altered.
    pub(crate) fn of(block: &Value) -> Option<Self> {
        let signature = string(block.get("signature").unwrap_or(&block["data"]));
        let payload = open(signature, string(&block["thinking"]))?;
        let mut fields = payload.split('/').map(|field| u64::from_str_radix(field, 16).ok());
        let mut next = || fields.next().flatten();
        let (id, model) = (next()?, next()?);
        let prefix = Prefix { content: next()?, thoughts: next()?, last_thought: next()? };
        Some(Self { id, model, prefix, apart: next()? == 1 })
    }
}

/// A digest of a Claude request up to some block. Thinking is counted apart from the rest, because
/// it may be removed from the start.
#[derive(Clone, Copy)]
pub(crate) struct Prefix {
    pub(crate) content: u64,
    pub(crate) thoughts: u64,
    pub(crate) last_thought: u64,
}

impl Prefix {
    pub(crate) fn before_messages(request: &Request) -> Self {
        let system = blocks(&request.json["system"]).iter().map(unmarked).collect::<Vec<_>>();
        let tools = request.prefix_tools().map(unmarked).collect::<Vec<_>>();
        Self { content: hash((system, tools)), thoughts: 0, last_thought: 0 }
    }

    pub(crate) fn whole(request: &Request) -> Self {
        let mut prefix = Self::before_messages(request);
        for message in request.messages() {
            for block in blocks(&message["content"]).iter() {
                prefix.add(string(&message["role"]), block);
            }
        }
        prefix
    }

    pub(crate) fn add(&mut self, role: &str, block: &Value) {
        if is_thinking(block) {
            self.add_thought(Binding::of(block).map_or(0, |binding| binding.id));
        } else {
            self.content = hash((self.content, role, unmarked(block)));
        }
    }

    pub(crate) fn add_thought(&mut self, id: u64) {
        self.thoughts += 1;
        self.last_thought = id;
    }
}

pub(crate) fn is_thinking(block: &Value) -> bool {
    matches!(string(&block["type"]), "thinking" | "redacted_thinking")
}

/// Claude's content as blocks: a string stands for one text block.
pub(crate) fn blocks(content: &Value) -> std::borrow::Cow<'_, [Value]> {
    match content.as_str() {
        Some(text) => vec![json!({"type": "text", "text": text})].into(),
        None => list(content).into(),
    }
}
