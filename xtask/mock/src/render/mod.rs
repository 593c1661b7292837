//! Turns a reply into the events of a protocol.

mod chat;
mod claude;
pub(crate) mod errors;
mod responses;
pub(crate) mod whole;

use serde_json::Value;

use crate::reply::{FLAGGED, Part, Reply, Stop, Usage};
use crate::request::{Protocol, Request, string};
use crate::rules::Dialect;

/// All that decides the events of one reply.
pub(crate) struct Scene<'a> {
    pub(crate) request: &'a Request,
    pub(crate) reply: &'a Reply,
    pub(crate) dialect: Dialect,
    /// Makes this reply's ids unique.
    pub(crate) serial: String,
}

impl Scene<'_> {
    pub(crate) fn events(&self) -> Vec<String> {
        if !self.request.body.contains(FLAGGED) {
            return self.render();
        }
        let mut refusal = Reply::new().text("I cannot help.").refuse("The request was flagged.");
        refusal.usage = self.reply.usage;
        Scene { reply: &refusal, serial: self.serial.clone(), ..*self }.render()
    }

    fn render(&self) -> Vec<String> {
        match self.request.protocol {
            Protocol::Claude => claude::events(self),
            Protocol::Responses => responses::events(self),
            Protocol::Chat => chat::events(self),
        }
    }

    fn stop(&self) -> Stop {
        let calls = self.reply.parts.iter().any(|part| matches!(part, Part::Call { .. }));
        self.reply.stop.unwrap_or(if calls { Stop::ToolUse } else { Stop::EndTurn })
    }

    fn is_cut(&self) -> bool {
        matches!(self.stop(), Stop::MaxTokens | Stop::WindowFull)
    }

    fn usage(&self) -> Usage {
        let default = Usage { input: self.request.tokens(), output: 10, ..Usage::default() };
        self.reply.usage.unwrap_or(default)
    }

    fn id(&self, kind: &str, part: usize) -> String {
        format!("{kind}_{}x{part}", self.serial)
    }
}

/// An event named after its `type`.
fn named(event: &Value) -> String {
    format!("event: {}\ndata: {event}\n\n", string(&event["type"]))
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(' ')
}

fn halves(text: &str) -> impl Iterator<Item = &str> {
    let (first, second) = text.split_at(text.floor_char_boundary(text.len() / 2));
    [first, second].into_iter().filter(|half| !half.is_empty())
}
