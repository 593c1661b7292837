//! The model behind all three mocks: it has limits of its own, and otherwise follows a script.

use std::collections::VecDeque;

use agentkit::Value;
use agentkit_mock::{FLAGGED, Fault, Reply, Request};

use super::{forgetful::Forgetful, recall};
use crate::rig::says;

pub const PLAIN_PROMPT: &str = "Hello.";

/// The largest request that the server takes.
pub const MAX_BYTES: usize = 60_000;
/// Well under agentkit's estimate, as for a small image.
const IMAGE_TOKENS: usize = 100;

/// How a reply ends, which decides how a turn that ends with it may be reported.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Ending {
    /// A whole answer with this text.
    Answer(String),
    /// The output limit or the window cut it.
    Cut,
    Refusal,
    /// It asks for tools, or it is an error or a broken stream. No turn may complete with it.
    #[default]
    Unfinished,
}

#[derive(Default)]
pub struct Model {
    pub window: usize,
    /// The status and body with which this server reports an overflow.
    pub overflow: (u16, Value),
    /// The next replies. After them, every request gets a plain answer.
    pub replies: VecDeque<(Reply, Ending)>,
    /// The next replies to the summariser.
    pub summaries: VecDeque<Reply>,
    /// The ending of the latest reply that was not a summary.
    pub latest: Ending,
    pub forgetful: Option<Forgetful>,
    /// Whether it fetches a cleared result before its next plain answer.
    pub recalls: bool,
}

impl Model {
    pub fn answer(&mut self, request: &Request) -> Reply {
        let is_summary = request.tools().is_empty();
        let (reply, ending) = if request.body.len() > MAX_BYTES {
            (Reply::error(Fault::TooLarge), Ending::Unfinished)
        } else if tokens(request) > self.window {
            (Reply::raw(self.overflow.0, self.overflow.1.to_string()), Ending::Unfinished)
        } else if request.body.contains(FLAGGED) {
            // The mock puts its refusal in place of this reply.
            (Reply::new(), Ending::Refusal)
        } else if is_summary {
            let scripted = self.summaries.pop_front();
            return match &mut self.forgetful {
                Some(forgetful) => forgetful.summary(request, scripted),
                None => scripted.unwrap_or_else(|| says("Much happened.")),
            };
        } else if let Some(again) =
            self.forgetful.as_mut().and_then(|model| model.ask_again(request))
        {
            (again, Ending::Unfinished)
        } else if let Some(scripted) = self.replies.pop_front() {
            scripted
        } else if std::mem::take(&mut self.recalls)
            && let Some(fetch) = recall::fetch(request)
        {
            (fetch, Ending::Unfinished)
        } else {
            answer(request.index)
        };
        if !is_summary {
            self.latest = ending;
        }
        reply
    }
}

/// A whole answer, which is also valid typed output.
pub fn answer(number: usize) -> (Reply, Ending) {
    let text = format!(r#"{{"answer": "number {number} from its start to its end"}}"#);
    (says(&text), Ending::Answer(text))
}

fn tokens(request: &Request) -> usize {
    let images = request.body.split("iVBORw0KGg").skip(1);
    let sizes: Vec<usize> = images.map(|rest| rest.find('"').unwrap()).collect();
    (request.body.len() - sizes.iter().sum::<usize>()) / 4 + sizes.len() * IMAGE_TOKENS
}
