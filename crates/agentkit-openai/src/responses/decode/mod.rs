//! Reads the stream of one reply.

mod events;
mod item;

use std::collections::VecDeque;

use agentkit_core::{
    Message, Native, Origin, Result, Role, StopReason, ToolUse, Usage,
    http::{Decoder, error_from_body, malformed_event},
    kit::{self, Members, Repeats},
    provider::{self, ProviderEvent},
};

use self::{
    events::{Event, Outline, Response},
    item::{Item, Kind},
};
use super::{RESTART_FORMAT, input::waiting_for_client};
use crate::kit::Counts;

type Events = VecDeque<ProviderEvent>;

/// What an event means for the reply.
#[derive(Clone, Copy)]
enum Step {
    Delta(Kind),
    Refusal,
    Arguments,
    Added,
    Done,
    End(&'static str),
    Error,
}

impl Step {
    #[inline]
    fn of(kind: &str) -> Option<Self> {
        Some(match kind {
            "response.output_text.delta" => Self::Delta(Kind::Message),
            "response.function_call_arguments.delta" => Self::Delta(Kind::Call),
            "response.reasoning_summary_text.delta" | "response.reasoning_text.delta" => {
                Self::Delta(Kind::Reasoning)
            }
            "response.refusal.delta" => Self::Refusal,
            "response.function_call_arguments.done" => Self::Arguments,
            "response.output_item.added" => Self::Added,
            "response.output_item.done" => Self::Done,
            "response.completed" => Self::End("completed"),
            "response.incomplete" => Self::End("incomplete"),
            "response.failed" => Self::End("failed"),
            "error" | "response.error" => Self::Error,
            _ => return None,
        })
    }
}

pub(crate) struct Reply {
    origin: Option<Origin>,
    max_tokens: Option<u32>,
    /// Whether the request had to leave out all earlier reasoning.
    restarted: bool,
    items: Vec<Item>,
    repeats: Repeats,
}

impl Decoder for Reply {
    fn decode(&mut self, name: Option<&str>, data: &str, out: &mut Events) -> Result<()> {
        if let Some((at, text)) = self.repeats.read(data)
            && let Some(item) = self.items.get_mut(at)
        {
            item.append(text, out);
            return Ok(());
        }
        self.parse(name, data, out)
    }
}

/// An event of a kind that is not read may have any shape.
#[cold]
fn misfit(name: Option<&str>, data: &str, fault: &serde_json::Error) -> Result<()> {
    let outline = serde_json::from_str::<Outline<'_>>(data).ok();
    let kind = outline.as_ref().and_then(|outline| outline.kind.as_deref()).or(name);
    match kind.and_then(Step::of) {
        Some(Step::Error) => Err(error_from_body(200, data)),
        None if outline.is_some() || data.trim() == "[DONE]" => Ok(()),
        _ => Err(malformed_event(fault, data)),
    }
}

fn key<'a>(item: &Members<'a>) -> std::borrow::Cow<'a, str> {
    item.text("id").or_else(|| item.text("call_id")).unwrap_or_default()
}

impl Reply {
    pub(crate) fn new(origin: Origin, max_tokens: Option<u32>, restarted: bool) -> Self {
        // Most replies have one item, and a server holds thousands of replies.
        let (items, repeats) = (Vec::with_capacity(1), Repeats::default());
        Self { origin: Some(origin), max_tokens, restarted, items, repeats }
    }

    fn parse(&mut self, name: Option<&str>, data: &str, out: &mut Events) -> Result<()> {
        let event: Event<'_> = match serde_json::from_str(data) {
            Ok(event) => event,
            Err(fault) => return misfit(name, data, &fault),
        };
        let step = match event.kind.as_deref().or(name) {
            None if event.error.is_some() => Some(Step::Error),
            kind => kind.and_then(Step::of),
        };
        let Some(step) = step else { return Ok(()) };
        let missing = |field| malformed_event(format_args!("no `{field}`"), data);
        match step {
            Step::Delta(_) | Step::Refusal => {
                let kind = if let Step::Delta(kind) = step { kind } else { Kind::Message };
                let text = event.delta.ok_or_else(|| missing("delta"))?;
                let key = event.item_id.as_deref().unwrap_or_default();
                let found = self.find(kind, event.output_index, key);
                if let Some(at) = found.filter(|_| event.kind.is_some()) {
                    self.repeats.learn(data, "\"delta\":", &text, at);
                }
                let item = self.item(found, kind, event.output_index, key)?;
                item.refused |= matches!(step, Step::Refusal);
                item.append(text.0, out);
            }
            Step::Arguments => {
                let key = event.item_id.as_deref().unwrap_or_default();
                let found = self.find(Kind::Call, event.output_index, key);
                if let Some(item) = found.and_then(|at| self.items.get_mut(at)) {
                    item.fill(event.arguments.unwrap_or_default().0, out);
                }
            }
            Step::Added => {
                let item = event.item.ok_or_else(|| missing("item"))?;
                if !self.repeats_call(event.output_index, &item) {
                    self.adopt(None, event.output_index, &item)?;
                }
            }
            Step::Done => {
                let item = event.item.ok_or_else(|| missing("item"))?;
                let found = self.find(Kind::of(&item), event.output_index, &key(&item));
                let known = self.adopt(found, event.output_index, &item)?;
                known.complete(item, out).map_err(|fault| malformed_event(fault, data))?;
            }
            Step::End(status) => {
                self.finish(
                    status,
                    *event.response.ok_or_else(|| missing("response"))?,
                    data,
                    out,
                )?;
            }
            Step::Error => return Err(error_from_body(200, data)),
        }
        Ok(())
    }

    /// The open item that an event is about. Some servers send no index, and others change an
    /// item's id with every event.
    #[inline]
    fn find(&self, kind: Kind, index: Option<u64>, key: &str) -> Option<usize> {
        let last = |fits: &dyn Fn(&Item) -> bool| {
            self.items.iter().rposition(|item| item.kind == kind && fits(item))
        };
        let by_index = index.and_then(|_| last(&|item| item.index == index && !item.is_done()));
        by_index
            .or_else(|| last(&|item| !key.is_empty() && *item.key == *key && item.index == index))
            .or_else(|| last(&|item| !key.is_empty() && *item.key == *key && !item.is_done()))
            .or_else(|| last(&|item| !item.is_done() && item.index.and(index).is_none()))
    }

    /// Whether `item` announces a call again, at the same index and under the same ids. A second
    /// item for it would run the tool twice.
    fn repeats_call(&self, index: Option<u64>, item: &Members<'_>) -> bool {
        let Some(id) = item.text("call_id").filter(|_| index.is_some()) else { return false };
        let key = key(item);
        let mut same_place = self.items.iter().filter(|i| i.index == index && *i.key == *key);
        same_place.any(|known| !known.is_done() && known.call.as_ref().is_some_and(|c| c.id == id))
    }

    /// The item at `found`, or a new one.
    #[inline]
    fn item(
        &mut self,
        found: Option<usize>,
        kind: Kind,
        index: Option<u64>,
        key: &str,
    ) -> Result<&mut Item> {
        match found {
            Some(at) if at < self.items.len() => Ok(&mut self.items[at]),
            _ => {
                kit::room_for_block(self.items.len())?;
                Ok(self.items.push_mut(Item::new(kind, index, key)))
            }
        }
    }

    /// As [`item`](Self::item), for an event that describes the item. A call gets its id here.
    fn adopt(
        &mut self,
        found: Option<usize>,
        index: Option<u64>,
        item: &Members<'_>,
    ) -> Result<&mut Item> {
        let kind = Kind::of(item);
        let call = (kind == Kind::Call).then(|| {
            let given = item.text("call_id").or_else(|| item.text("id")).unwrap_or_default();
            let others = self.items.iter().enumerate().filter(|(at, _)| Some(*at) != found);
            let calls = others.filter_map(|(_, other)| other.call.as_ref());
            let position = found.unwrap_or(self.items.len());
            let id = kit::unique_call_id(&given, position, |id| calls.clone().any(|c| c.id == id));
            Box::new(ToolUse::new(id, item.text("name").unwrap_or_default(), ""))
        });
        let known = self.item(found, kind, index, &key(item))?;
        if known.call.is_none() || item.text("call_id").is_some() {
            known.call = call.or(known.call.take());
        }
        Ok(known)
    }

    /// Completes, from the last event's output, the items that never came whole.
    fn settle(&mut self, response: &Response<'_>, data: &str, out: &mut Events) -> Result<()> {
        let output = response.output.as_ref().map_or(&[][..], |output| &output.0);
        if output.len() <= self.items.len() && self.items.iter().all(|item| item.settled) {
            return Ok(());
        }
        let malformed = |fault| malformed_event(fault, data);
        // Ids and indexes can differ from the stream's, but the order within a kind does not.
        let mut next = [0; 4];
        let mut place = 0;
        for item in output {
            let item: Members<'_> = serde_json::from_str(item.get()).map_err(malformed)?;
            let (kind, key) = (Kind::of(&item), key(&item));
            let mut later = self.items.iter().enumerate().skip(next[kind as usize]);
            let same_id = later.clone().find(|(_, i)| i.kind == kind && *i.key == *key);
            let found = same_id.or_else(|| later.find(|(_, i)| i.kind == kind)).map(|(at, _)| at);
            if found.and_then(|at| self.items.get(at)).is_none_or(|known| !known.settled) {
                self.adopt(found, None, &item)?.complete(item, out).map_err(malformed)?;
            }
            let at = found.unwrap_or(place);
            if found.is_none() {
                // It goes after the item that it follows in the output.
                self.items.get_mut(place..).unwrap_or_default().rotate_right(1);
                next.iter_mut().filter(|next| **next > place).for_each(|next| *next += 1);
            }
            next[kind as usize] = at + 1;
            place = place.max(at + 1);
        }
        Ok(())
    }

    fn finish(
        &mut self,
        status: &str,
        response: Response<'_>,
        data: &str,
        out: &mut Events,
    ) -> Result<()> {
        let usage = response.usage.0.as_ref().map(Counts::usage);
        out.extend(usage.map(ProviderEvent::usage));
        let usage = usage.unwrap_or_default();
        let has_status = |wanted| status == wanted || response.status.as_deref() == Some(wanted);
        if has_status("failed") || has_status("cancelled") {
            let said = response.error.map_or("the response failed", |error| error.get());
            return Err(error_from_body(200, said));
        }
        self.settle(&response, data, out)?;
        if self.items.iter().any(|item| item.kind == Kind::Call && item.call.is_none()) {
            return Err(malformed_event("arguments came for a call that was never named", data));
        }
        let reason =
            response.incomplete_details.as_ref().and_then(|details| details.text("reason"));
        let stop_reason = match reason.as_deref().filter(|_| has_status("incomplete")) {
            Some("max_output_tokens") => StopReason::MAX_TOKENS,
            Some("content_filter") => StopReason::REFUSAL,
            Some(other) => StopReason::new(other),
            None if has_status("incomplete") || self.was_cut(usage) => StopReason::MAX_TOKENS,
            None if self.items.iter().any(|item| item.refused) => StopReason::REFUSAL,
            None => kit::natural_stop(self.items.iter().any(|item| item.kind == Kind::Call)),
        };
        let mut message =
            Message::new(Role::Assistant, self.items.drain(..).flat_map(Item::into_blocks));
        if matches!(stop_reason.as_str(), "end_turn" | "tool_use")
            && let Some((_, kind)) = waiting_for_client(&message.content).pop()
        {
            return Err(kit::unsupported(format!(
                "the model's `{kind}` waits for the client, and agentkit answers only its own tools; \
                 remove that tool from the vendor options, or let the server run it without approval"
            )));
        }
        message.origin = self.origin.take();
        message.native = self.restarted.then(|| Native::new(RESTART_FORMAT, "{}"));
        let mut reply = provider::Reply::new(message, usage, stop_reason);
        (reply.id, reply.model) = (response.id.0, response.model.0);
        out.push_back(ProviderEvent::Done(reply.into()));
        Ok(())
    }

    /// llama.cpp, known by its missing indexes, calls a reply completed when the limit cut it.
    fn was_cut(&self, usage: Usage) -> bool {
        let at_limit = self.max_tokens.is_some_and(|most| usage.output_tokens >= Some(most.into()));
        self.items.iter().any(|item| item.cut)
            || (at_limit && self.items.iter().all(|item| item.index.is_none()))
    }
}
