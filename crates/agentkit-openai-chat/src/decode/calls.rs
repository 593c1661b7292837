//! Joins the fragments of tool calls. Servers leave out, repeat and reuse both indexes and ids.

use std::collections::{HashMap, VecDeque};

use agentkit_core::{
    Block, Native, Result, ToolUse,
    http::malformed_event,
    kit::{self, Arguments, Text, canonical_arguments},
    provider::ProviderEvent,
};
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
    arguments: Arguments,
    /// The position of the first call that nothing but the arguments tells this one from. If they
    /// turn out equal, this is that call sent again, so the reader sees nothing of it until the end.
    may_repeat: Option<usize>,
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
            kit::room_for_block(at)?;
            let may_repeat = latest.and_then(|latest| self.original(latest, index, id, name));
            self.0.push(PartialToolCall { index, may_repeat, ..PartialToolCall::default() });
        }
        let lacks_id = |call: &PartialToolCall| {
            call.id.is_empty() || (call.given_id.is_empty() && !id.is_empty())
        };
        let new_id = self
            .0
            .get(at)
            .is_some_and(lacks_id)
            .then(|| kit::unique_call_id(id, at, |id| self.0.iter().any(|call| call.id == id)));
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
        call.arguments.push(&arguments);
        if call.may_repeat.is_none()
            && let Some(delta) = call.arguments.take_unshown(arguments.0)
        {
            out.push_back(ProviderEvent::tool_input_delta(&call.id, &call.name, delta));
        }
        Ok(())
    }

    /// The position of the call that a new one, which follows `latest`, has the labels of. Where a
    /// server sends neither indexes nor ids, two equal calls are two calls.
    fn original(&self, latest: usize, index: Option<i64>, id: &str, name: &str) -> Option<usize> {
        let previous = self.0.get(latest).filter(|call| !call.has_other_id(id))?;
        let at = previous.may_repeat.unwrap_or(latest);
        let first = self.0.get(at).filter(|call| call.name == name && !call.has_other_id(id))?;
        (index.is_some() || !first.given_id.is_empty()).then_some(at)
    }

    /// Takes a signature that came beside the calls and not inside one.
    pub(super) fn sign(&mut self, extra_content: &RawValue) {
        if let Some(call) = self.0.first_mut() {
            call.extra_content.get_or_insert_with(|| extra_content.to_owned());
        }
    }

    pub(super) fn any_is_cut(&self) -> bool {
        self.0.iter().any(|call| call.arguments.is_cut())
    }

    /// The calls, each once. The reader gets the arguments that were held back.
    pub(super) fn finish(self, out: &mut VecDeque<ProviderEvent>) -> Vec<Block> {
        let any_may_repeat = self.0.iter().any(|call| call.may_repeat.is_some());
        let (mut blocks, mut seen) = (Vec::<Block>::new(), HashMap::new());
        for (at, call) in self.0.into_iter().enumerate() {
            if call.name.is_empty() && call.arguments.is_empty() {
                continue;
            }
            let (arguments, shown) = call.arguments.finish();
            let native = (call.extra_content)
                .map(|extra| Native::new(BLOCK_FORMAT, format!(r#"{{"extra_content":{extra}}}"#)));
            if any_may_repeat {
                let identity = (call.may_repeat.unwrap_or(at), canonical_arguments(&arguments));
                let first = *seen.entry(identity).or_insert(blocks.len());
                if let Some(original) = blocks.get_mut(first) {
                    original.native = original.native.take().or(native);
                    continue;
                }
            }
            if let Some(rest) = arguments.get(shown..).filter(|rest| !rest.is_empty()) {
                out.push_back(ProviderEvent::tool_input_delta(&call.id, &call.name, rest));
            }
            let mut block = Block::tool_use(ToolUse::new(call.id, call.name, arguments));
            block.native = native;
            blocks.push(block);
        }
        blocks
    }
}

impl PartialToolCall {
    fn has_other_id(&self, id: &str) -> bool {
        !id.is_empty() && !self.given_id.is_empty() && id != self.given_id
    }

    /// Whether a fragment in this call's place continues it, or starts another.
    fn goes_on_with(&self, index: Option<i64>, id: &str, name: &str, arguments: &str) -> bool {
        let other_id = self.has_other_id(id);
        if name.is_empty() {
            // Some servers make up a new id for every fragment.
            !other_id || (index.is_some() && !self.arguments.is_whole())
        } else if other_id {
            false
        } else if self.name.is_empty() {
            true
        } else if name == self.name {
            let fills_in =
                id.is_empty() && !self.given_id.is_empty() && self.arguments.is_placeholder();
            fills_in || !(arguments.trim_start().starts_with('{') && self.arguments.is_whole())
        } else {
            // The name itself can come in pieces.
            index.is_some() && id.is_empty() && self.arguments.is_empty()
        }
    }
}
