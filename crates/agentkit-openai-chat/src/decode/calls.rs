//! Joins the fragments of tool calls. Servers leave out, repeat and reuse both indexes and ids.

use std::collections::VecDeque;

use agentkit_core::{
    Block, Native, Result, ToolUse,
    http::malformed_event,
    provider::ProviderEvent,
    wire::{self, Text},
};
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::chunk::Fragment;
use crate::BLOCK_FORMAT;

#[derive(Default)]
pub(super) struct Calls(Vec<PartialToolCall>);

#[derive(Default)]
struct PartialToolCall {
    index: Option<i64>,
    /// The id as the server sent it.
    given_id: String,
    id: String,
    name: String,
    arguments: String,
    extra_content: Option<Box<RawValue>>,
}

impl Calls {
    pub(super) fn add(
        &mut self,
        fragment: Fragment<'_>,
        data: &str,
        out: &mut VecDeque<ProviderEvent>,
    ) -> Result<()> {
        let (index, id) = (fragment.index, fragment.id.as_deref().unwrap_or_default());
        let function = fragment.function.unwrap_or_default();
        let name = function.name.as_deref().unwrap_or_default();
        let arguments = match function.arguments.map_or("", RawValue::get) {
            quoted if quoted.starts_with('"') => {
                serde_json::from_str(quoted).map_err(|fault| malformed_event(fault, data))?
            }
            json => Text(json.into()),
        };
        let in_place =
            |call: &PartialToolCall| index.is_none() || call.index.is_none() || call.index == index;
        let by_id = self.0.iter().rposition(|c| !id.is_empty() && c.given_id == id && in_place(c));
        let latest = by_id.or_else(|| self.0.iter().rposition(in_place));
        let continued = latest.filter(|at| {
            self.0.get(*at).is_some_and(|call| call.goes_on_with(index, id, name, &arguments))
        });
        let at = continued.unwrap_or(self.0.len());
        if continued.is_none() {
            wire::room_for_block(at)?;
            self.0.push(PartialToolCall { index, ..PartialToolCall::default() });
        }
        let lacks_id = |call: &PartialToolCall| {
            call.id.is_empty() || (call.given_id.is_empty() && !id.is_empty())
        };
        let new_id =
            self.0.get(at).is_some_and(lacks_id).then(|| {
                wire::unique_call_id(id, at, |id| self.0.iter().any(|call| call.id == id))
            });
        let Some(call) = self.0.get_mut(at) else { return Ok(()) };
        if let Some(new_id) = new_id {
            (call.given_id, call.id) = (id.to_owned(), new_id);
        }
        if call.name != name {
            call.name.push_str(name);
        }
        if let Some(extra) = fragment.extra_content {
            call.extra_content = Some(extra.to_owned());
        }
        if !arguments.is_empty() {
            call.arguments.push_str(&arguments);
            out.push_back(ProviderEvent::tool_input_delta(&call.id, &call.name, arguments.0));
        }
        Ok(())
    }

    /// Takes a signature that came beside the calls and not inside one.
    pub(super) fn sign(&mut self, extra_content: &RawValue) {
        if let Some(call) = self.0.first_mut() {
            call.extra_content.get_or_insert_with(|| extra_content.to_owned());
        }
    }

    pub(super) fn any_is_cut(&self) -> bool {
        self.0.iter().any(|call| !call.arguments.is_empty() && !is_json(&call.arguments))
    }

    pub(super) fn into_blocks(self) -> impl Iterator<Item = Block> {
        let is_real = |call: &PartialToolCall| !call.name.is_empty() || !call.arguments.is_empty();
        self.0.into_iter().filter(is_real).map(|call| {
            let mut block = Block::tool_use(ToolUse::new(call.id, call.name, call.arguments));
            block.native = (call.extra_content)
                .map(|extra| Native::new(BLOCK_FORMAT, format!(r#"{{"extra_content":{extra}}}"#)));
            block
        })
    }
}

impl PartialToolCall {
    fn is_whole(&self) -> bool {
        self.arguments.trim_end().ends_with('}') && is_json(&self.arguments)
    }

    /// Whether a fragment in this call's place continues it, or starts another.
    fn goes_on_with(&self, index: Option<i64>, id: &str, name: &str, arguments: &str) -> bool {
        let other_id = !id.is_empty() && !self.given_id.is_empty() && id != self.given_id;
        if name.is_empty() {
            // Some servers make up a new id for every fragment.
            !other_id || (index.is_some() && !self.is_whole())
        } else if other_id {
            false
        } else if self.name.is_empty() {
            true
        } else if name == self.name {
            !(arguments.trim_start().starts_with('{') && self.is_whole())
        } else {
            // The name itself can come in pieces.
            index.is_some() && id.is_empty() && self.arguments.is_empty()
        }
    }
}

fn is_json(text: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(text).is_ok()
}
